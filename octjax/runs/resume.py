"""Decides whether a command may start or resume the run in a folder."""

import difflib
import dis
import hashlib
import inspect
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import pandas as pd
from flax.traverse_util import flatten_dict

from octjax import __version__
from octjax.data.store import Store
from octjax.errors import InputError, warn
from octjax.files import whole_file, write_whole
from octjax.hosts import by_leader, gather
from octjax.locks import locked
from octjax.runs.data_changes import store_changes
from octjax.runs.run import FORMAT_VERSION, Run

LOCK = ".lock"
FREE_TO_CHANGE = (
    "log_every",
    "checkpoint_every",
    "validate_every",
    "max_skipped_in_a_row",
    "monitor",
    "cache",
    "remat",
    "microbatch_size",
    "sharding",
    "overlap_collectives",
    "variants",
    "computed",
    "profile",
    "start_path",
    "relative_paths",
    "allow_overlap",
    "shared_ids",
    "subgroups",
    "task.codes",  # `labels_digest` shows whether the labels differ
    "outcome",  # the tasks that follow it are recorded too
    "study.seeds",
    "study.resamples",
    "study.margin",
)
FREE_TO_ADD = ("encoders",)
UNRECORDED = {"optimizer.name": "adamw", "optimizer.cosine": True, "precision": "float32"}
UNRECORDED |= {"optimizer.decay_kernels_only": False}
UNRECORDED |= {"readout.scans": 20_000, "readout.shrinkage": 0.3, "readout.viewed": 1.0}
UNRECORDED |= {"objective.gap_scale": 1.0, "objective.same_view": False}
"""The value that a run had if its record lacks the key."""


@contextmanager
def claim(
    workdir: Path,
    config: dict[str, Any],
    store: Store,
    seen: pd.DataFrame,
    supplied: Mapping[str, object],
    moved: Mapping[str, str] | None = None,
) -> Iterator[Run]:
    """Locks the folder, and records a run that learns from the scans `seen` with the `supplied` objects.

    `moved` has the new path of each of the old record's paths that has moved.
    """
    record = {
        **config,
        "octjax": {
            "format_version": FORMAT_VERSION,
            "versions": {"octjax": __version__}
            | {name: version(name) for name in ("jax", "flax", "optax", "orbax-checkpoint", "numpy")},
            "store": {"fingerprint": store.fingerprint, "cohort": store.cohort, "simulated": store.simulated}
            | {"changes": len(store.history)},
            "supplied": {role: describe(thing) for role, thing in supplied.items()},
        },
    }
    text = json.dumps(_without_infinity(record), indent=2, default=str)
    if len(set(gather(hashlib.sha256(text.encode()).hexdigest()))) > 1:
        raise InputError(
            "The hosts differ in their config, store or versions. Give each the same command and files."
        )
    run = Run(workdir)
    with ExitStack() as held:
        by_leader(lambda: _take(run, text, store, seen, moved or {}, held))
        if not all(gather((run.path / Run.RECORD).exists())):
            raise InputError(f"Some hosts cannot see {run.path}. Put the workdir on a shared file system.")
        yield run
        gather(None)  # so that no host goes on before the results are written


def _take(
    run: Run, record: str, store: Store, seen: pd.DataFrame, moved: Mapping[str, str], held: ExitStack
) -> None:
    workdir = run.path
    if (workdir / Run.RECORD).exists():
        _ = run.record  # refuses another program's folder before anything is written in it
    elif workdir.exists() and (workdir.is_file() or any(path.name[0] != "." for path in workdir.iterdir())):
        raise InputError(f"{workdir} exists and is not a run. Choose a new or empty folder as the workdir.")
    workdir.mkdir(parents=True, exist_ok=True)
    refusal = f"Another process is working in {workdir}. Stop it, or choose another workdir."
    held.enter_context(locked(workdir / LOCK, workdir, refusal))
    if run.has_results():
        _check_same_run(run, json.loads(record), store, seen, moved)
        if run.step and not (workdir / Run.CHECKPOINTS).exists():
            raise InputError(
                f"{workdir} has lost its {Run.CHECKPOINTS}, so it cannot be resumed, and starting again "
                "would replace its encoder. Choose another workdir."
            )
    write_whole(workdir / Run.RECORD, f"{record}\n".encode())
    with whole_file(workdir / Run.TRAINED_ON) as file:
        seen.to_parquet(file, index=False)


def describe(thing: object) -> list[str]:
    """Returns an object's settings and its classes' code, as lines that change when it is edited."""
    settings = {} if isinstance(thing, type) else vars(thing)
    lines = [f"{name} = {value!r}" for name, value in sorted(settings.items())]
    for cls in (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]:
        if cls.__module__ in ("octjax.models.backbone", "octjax.models.adjustable"):
            continue  # older records lack these interfaces
        lines.append(f"class {cls.__name__}")
        if cls.__module__.partition(".")[0] in ("octjax", "flax"):
            continue
        # Method by method, as a notebook keeps the source of functions but not of classes.
        for name, member in vars(cls).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if name.startswith("__") and name not in ("__init__", "__post_init__", "__call__"):
                continue
            if isinstance(function, FunctionType):
                lines += _code(function)
            else:
                lines.append(f"    {name} = {member!r}")
    return [re.sub(r" at 0x[0-9a-f]+", "", line) for line in lines]


def _code(function: FunctionType) -> list[str]:
    try:
        return inspect.getsource(function).splitlines()
    except OSError:  # typed at a prompt, or made by `dataclass`
        values = [op.argrepr for op in dis.get_instructions(function) if "code object" not in op.argrepr]
        return [f"    def {function.__name__}: {' '.join(filter(None, values))}"]


def _check_same_run(
    run: Run, new: dict[str, Any], store: Store, seen: pd.DataFrame, moved: Mapping[str, str]
) -> None:
    old = run.record
    was, now = old.pop("octjax"), new.pop("octjax")
    if old.get("method") != new.get("method"):
        raise InputError(
            f"{run.path} holds a run of {old.get('method')}, not of {new.get('method')}. "
            "Choose another workdir."
        )
    before, after = (UNRECORDED | flatten_dict(record, sep=".") for record in (old, new))
    custom = {key for key in before.keys() - after.keys() if f"custom.{key}" in after}
    before = {f"custom.{key}" if key in custom else key: value for key, value in before.items()}
    before = {
        key: moved.get(value, value) if isinstance(value, str) else value for key, value in before.items()
    }
    if before.get("start_digest") and before["start_digest"] == after.get("start_digest"):
        before["start_from"] = after.get("start_from")  # They are the same weights, wherever they now lie.
    lengthened = new.get("steps", 0) > old.get("steps", 0)
    ignored = (*FREE_TO_CHANGE, "steps", "epochs", "rounds") if lengthened else FREE_TO_CHANGE
    differences = [
        f"config.{key}: {before.get(key)!r} → {after.get(key)!r}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
        and (key in before or not key.endswith(".protocol"))  # `as_begun` names that of an older forecast
        and {key, key.partition(".")[0]}.isdisjoint(ignored if key in before else ignored + FREE_TO_ADD)
    ]
    if was["store"]["fingerprint"] != now["store"]["fingerprint"]:
        differences.append(
            f"the store's scans, their order, roles or splits (fingerprint {was['store']['fingerprint']} → "
            f"{now['store']['fingerprint']})"
        )
    for role in sorted(was["supplied"].keys() | now["supplied"].keys()):
        code = (side["supplied"].get(role, []) for side in (was, now))
        differences += difflib.unified_diff(*code, f"{role}, then", f"{role}, now", n=1, lineterm="")  # type: ignore
    if differences:
        changes = store_changes(run, was["store"], store, seen)
        remedy = "Undo the change to resume it, or choose another workdir."
        if changes and (run.path / Run.ENCODER).exists():
            remedy += (
                f" Its encoder can still be evaluated, or trained on with --config.start_from={run.path}."
            )
        raise InputError(
            f"{run.path} holds a different run, so it cannot be resumed:\n  "
            + "\n  ".join(differences)
            + "".join(f"\n{line}" for line in [*changes, remedy])
        )
    if lengthened:
        warn(
            f"steps rises from {old['steps']:,} to {new['steps']:,}. The warm-up, the cosine and any moving "
            "average are stretched over the new length, so the learning rate jumps back up, and the result "
            f"will differ from a run of {new['steps']:,} steps from the start."
        )


def _without_infinity(value: Any) -> Any:
    """JSON has no infinity; in a config, None means the same."""
    if isinstance(value, dict):
        return {key: _without_infinity(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and math.isinf(value) else value
