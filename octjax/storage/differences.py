"""Compares a command with the run that it would resume."""

import difflib
from collections.abc import Mapping
from typing import Any

import pandas as pd
from flax.traverse_util import flatten_dict

from octjax.errors import InputError, warn
from octjax.storage.data_changes import store_changes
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
            "Choose another workdir."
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
