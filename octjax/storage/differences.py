"""Compares a command with the run that it would resume."""

import difflib
import dis
import inspect
import re
from collections.abc import Mapping
from itertools import dropwhile
from types import FunctionType
from typing import Any

import pandas as pd
from flax.traverse_util import flatten_dict

from octjax.errors import EXAMPLES, InputError, warn
from octjax.storage.run import Run
from octjax.storage.store import Store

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
    "bundled_defaults",
    "profile",
    "start_path",
    "relative_paths",
    "allow_overlap",
    "shared_ids",
    "subgroups",
    "task.codes",  # `labels_digest` shows whether the labels differ
    "outcome",  # the tasks that follow it are recorded too
    "study.epsilons",
    "study.seeds",
    "study.resamples",
    "study.margin",
)
FREE_TO_ADD = ("encoders",)


def check_same_run(
    run: Run, new: dict[str, Any], store: Store, seen: pd.DataFrame, moved: Mapping[str, str]
) -> None:
    old = run.record
    was, now = old.pop("octjax"), new.pop("octjax")
    if old.get("method") != new.get("method"):
        raise InputError(
            f"{run.path} holds a run of {old.get('method')}, not of {new.get('method')}. "
            "Choose another workdir.",
            "other-run",
        )
    before, after = (flatten_dict(record, sep=".") for record in (old, new))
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
        and (before.get(key), after.get(key)) not in (("", None), (None, ""))  # Both are unset text.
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
        changes = _store_changes(run, store, seen)
        remedy = "Undo the change to resume it, or choose another workdir."
        if changes and (run.path / Run.ENCODER).exists():
            remedy += (
                f" Its encoder can still be evaluated, or trained on with --config.start_from={run.path}."
            )
        raise InputError(
            f"{run.path} holds a different run, so it cannot be resumed:\n  "
            + "\n  ".join(differences)
            + "".join(f"\n{line}" for line in [*changes, remedy]),
            "changed-run",
        )
    if lengthened:
        warn(
            f"steps rises from {old['steps']:,} to {new['steps']:,}. The warm-up, the cosine and any moving "
            "average are stretched over the new length, so the learning rate jumps back up, and the result "
            f"will differ from a run of {new['steps']:,} steps from the start.",
            "longer-run",
        )


def _store_changes(run: Run, store: Store, seen: pd.DataFrame) -> list[str]:
    """Says how a store differs from the one that a run began with. It would now learn from `seen`."""
    then, lines = run.info.store, []
    # If no change began at the run's fingerprint, it is another store, whose history is beside the point.
    since = list(
        dropwhile(lambda one: one.fingerprint_before != then.fingerprint, store.changes[then.changes :])
    )
    if since:
        latest = f" The last {EXAMPLES} of {len(since):,} changes:" if len(since) > EXAMPLES else ""
        lines.append(f"{store.path} has changed since the run began.{latest}")
        lines += [f"  {change.date}: {change.change}" for change in since[-EXAMPLES:]]
    if then.fingerprint != store.fingerprint and (run.path / Run.TRAINED_ON).exists():
        before = pd.read_parquet(run.path / Run.TRAINED_ON)
        counts = []
        for column, noun in {"patient_id": "patients", "pixel_hash": "scans"}.items():
            old, new = set(before[column]), set(seen[column])
            counts.append(f"{len(old):,} {noun} ({len(old - new):,} now gone, {len(new - old):,} new)")
        lines.append(f"The run learnt from {' and '.join(counts)}.")
    return lines


def describe(thing: object) -> list[str]:
    """Returns the settings and code of a user's own object, as lines that change when it is edited."""
    settings = {} if isinstance(thing, type) else vars(thing)
    lines = [f"{name} = {value!r}" for name, value in sorted(settings.items())]
    for cls in (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]:
        if cls.__module__ == "octjax.networks.backbone":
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
