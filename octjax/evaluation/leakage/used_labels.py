"""Records the labels that an evaluation or a study used, and compares them with the store's labels later.

`labels.parquet` has a row for each scan, with a digest of the scan and of its label for each task. So scans
may be added or withdrawn without seeming to change the labels of the others.
"""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.files import whole_file
from octjax.errors import InputError, some, warn
from octjax.evaluation.scoring.renaming import Renames, renamed
from octjax.evaluation.sources import way_to
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels

_UNCHANGED = "When this page was made, it had the same labels"


@dataclass(frozen=True)
class LabelStatus:
    """What the report says of one store's labels. It names no path and no patient."""

    text: str
    changed: bool = False


def save_labels(
    run: Run,
    stores: Mapping[str, Store],
    tasks: Mapping[str, Task],
    renames: Mapping[str, Renames] | None = None,
) -> None:
    """`renames` are each task's, and apply to the outside cohorts."""
    renames = {name: dict(classes) for name, classes in (renames or {}).items()}
    tables = {
        cohort: _digests(store, tasks, _renames_in(cohort, renames)) for cohort, store in stores.items()
    }
    table = pd.concat(tables, names=["cohort"]).reset_index()
    table.attrs = {
        "tasks": {name: asdict(task) for name, task in tasks.items()},
        "renames": renames,
        "stores": {
            cohort: {
                "paths": [way_to(store.path.resolve(), run.path), str(store.path.resolve())],
                "date": _date(store),
            }
            for cohort, store in stores.items()
        },
    }
    with whole_file(run.path / Run.LABELS) as file:
        table.to_parquet(file, index=False)


def warn_of_new_labels(run: Run, stores: Mapping[str, Store]) -> None:
    """Says what has changed, before a second command in the same folder replaces the results."""
    if (used := _read(run)) is not None:
        for cohort in stores.keys() & used.attrs["stores"].keys():
            if (status := _compare(used, cohort, stores[cohort])) and status.changed:
                warn(f"{run.path} holds earlier results, which will be replaced. {status.text}")


def label_statuses(run: Run, compare: bool) -> list[LabelStatus]:
    """Says which labels were used and, with `compare`, whether each store still has them."""
    if (used := _read(run)) is None:
        return [LabelStatus("The labels that were used are not recorded, so the store's may now differ.")]
    statuses, unopened = [], LabelStatus(f"{_UNCHANGED}.")
    for cohort, recorded in used.attrs["stores"].items():
        version = f", as it stood after its update of {recorded['date']}" if recorded["date"] else ""
        status = _look_up(run, used, cohort) if compare else unopened
        opening = "" if status.changed else f"The labels came from {_title(cohort)}{version}. "
        statuses.append(LabelStatus(opening + status.text, status.changed))
    return statuses


def _look_up(run: Run, used: pd.DataFrame, cohort: str) -> LabelStatus:
    for path in used.attrs["stores"][cohort]["paths"]:
        try:
            store = open_store((run.path / path).resolve())
        except (InputError, OSError):
            continue
        if status := _compare(used, cohort, store):
            return status
    return LabelStatus("It could not be opened where it was, so its present labels are unknown.")


def _compare(used: pd.DataFrame, cohort: str, store: Store) -> LabelStatus | None:
    """Returns None for a store that has none of the scans, and so is another one."""
    then, scans = used[used["cohort"] == cohort].set_index("scan"), _scan_digests(store)
    if (kept := then.index.intersection(scans)).empty:
        return None
    changes, renames = [], _renames_in(cohort, used.attrs.get("renames", {}))
    for name, fields in used.attrs["tasks"].items():
        try:
            now = pd.Series(_label_digests(store, Task.recorded(fields), renames.get(name, {})), scans)
        except InputError:
            changes.append(f"{name}, which can no longer be read")
            continue
        if count := (now[kept] != then[f"label {name}"][kept]).sum():
            changes.append(f"{name}, for {count:,} of {len(kept):,} scans")
    counts = {"gained": len(scans) - len(kept), "lost": len(then) - len(kept)}
    moves = " and ".join(f"{verb} {n:,} scan{'s' * (n > 1)}" for verb, n in counts.items() if n)
    since = f" The store has since {moves}." if moves else ""
    if not changes:
        return LabelStatus(f"{_UNCHANGED}{' for the scans that it kept' * bool(moves)}.{since}")
    text = f"The labels in {_title(cohort)} have changed since these results were computed: "
    updated = f" The store's last update was on {date}." if (date := _date(store)) else ""
    return LabelStatus(f"{text}{some(changes, '; ')}.{since}{updated}", changed=True)


def _read(run: Run) -> pd.DataFrame | None:
    try:
        return pd.read_parquet(run.path / Run.LABELS)
    except (OSError, ValueError):
        return None


def _digests(store: Store, tasks: Mapping[str, Task], renames: Mapping[str, Renames]) -> pd.DataFrame:
    columns: dict[str, Any] = {
        f"label {name}": _label_digests(store, task, renames.get(name, {})) for name, task in tasks.items()
    }
    return pd.DataFrame(columns, _scan_digests(store))


def _scan_digests(store: Store) -> pd.Index:
    keys = store.scans["patient_id"] + "/" + store.scans["pixel_hash"]
    keys += "/" + keys.groupby(keys).cumcount().astype(str)  # a patient may have one picture twice
    return pd.Index([hashlib.sha256(key.encode()).hexdigest()[:16] for key in keys], name="scan")


def _label_digests(store: Store, task: Task, renames: Renames) -> np.ndarray:
    targets = read_labels(task, renamed(store, task, renames)).targets
    # NaN has many spellings in bytes.
    rows = np.where(np.isnan(targets), np.inf, targets).astype("<f4")
    return np.array([zlib.crc32(row.tobytes()) for row in rows], np.int64)


def _renames_in(cohort: str, renames: Mapping[str, Renames]) -> Mapping[str, Renames]:
    return {} if cohort == "test" else renames


def _date(store: Store) -> str:
    """An entry's own words stay out of the report, as they may name a file or a patient."""
    return store.changes[-1].date if store.changes else ""


def _title(cohort: str) -> str:
    titles = {"test": "the store", "outside": "the outside cohort's store"}
    return titles.get(cohort, f"the store of the outside cohort {cohort}")
