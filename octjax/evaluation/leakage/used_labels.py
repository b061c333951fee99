"""Records the labels that an evaluation or a study used, and compares them with the store's labels later.

`labels.parquet` has a row for each scan, with a digest of the scan and of its label for each task. So scans
may be added or withdrawn without seeming to change the labels of the others.
"""

import hashlib
import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from octjax.common.files import whole_file
from octjax.common.wording import counted
from octjax.errors import InputError, some, warn
from octjax.evaluation.scoring.renaming import renamed
from octjax.inference.sources import way_to
from octjax.storage.migrations.results import labels_from_format_1
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.storage.summary import INSIDE, OUTSIDE
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels

_UNCHANGED = "When this page was made, it had the same labels"


class LabelStatus(NamedTuple):
    """What the report says of one store's labels. It names no path and no patient."""

    text: str
    changed: bool = False


class LabelledStore(BaseModel):
    paths: list[str]
    """Where it was: from the run, and then absolute."""
    date: str
    """Of its last update, if it had one."""


class LabelsRecord(BaseModel):
    """What `labels.parquet` holds besides its rows."""

    format_version: Literal[2] = 2
    tasks: dict[str, Task]
    renames: dict[str, dict[str, str]]
    """Each task's, which apply to the outside cohorts."""
    stores: dict[str, LabelledStore]

    def digests(self, name: str, cohort: str, store: Store) -> np.ndarray:
        """Returns a digest of each scan's label for one task."""
        task, renames = self.tasks[name], {} if cohort == INSIDE else self.renames.get(name, {})
        targets = read_labels(task, renamed(store, task, renames)).targets
        rows = np.where(np.isnan(targets), np.inf, targets).astype("<f4")  # NaN has many spellings in bytes.
        return np.array([zlib.crc32(row.tobytes()) for row in rows], np.int64)


class _Used(NamedTuple):
    record: LabelsRecord
    table: pd.DataFrame


def save_labels(
    run: Run,
    stores: Mapping[str, Store],
    tasks: Mapping[str, Task],
    renames: Mapping[str, dict[str, str]] | None = None,
) -> None:
    places = {
        cohort: LabelledStore(
            paths=[way_to(path := store.path.resolve(), run.path), str(path)], date=_date(store)
        )
        for cohort, store in stores.items()
    }
    record = LabelsRecord(tasks=dict(tasks), renames=dict(renames or {}), stores=places)
    tables = {
        cohort: pd.DataFrame(
            {f"label {x}": record.digests(x, cohort, store) for x in tasks}, _scan_digests(store)
        )
        for cohort, store in stores.items()
    }
    table = pd.concat(tables, names=["cohort"]).reset_index()
    table.attrs = record.model_dump()
    with whole_file(run.path / Run.LABELS) as file:
        table.to_parquet(file, index=False)


def warn_of_new_labels(run: Run, stores: Mapping[str, Store]) -> None:
    """Says what has changed, before a second command in the same folder replaces the results."""
    if (used := _read(run)) is not None:
        for cohort in stores.keys() & used.record.stores.keys():
            if (status := _compare(used, cohort, stores[cohort])) and status.changed:
                warn(
                    f"{run.path} holds earlier results, which will be replaced. {status.text}",
                    "replaced-results",
                )


def label_statuses(run: Run, compare: bool) -> list[LabelStatus]:
    """Says which labels were used and, with `compare`, whether each store still has them."""
    if (used := _read(run)) is None:
        return [LabelStatus("The labels that were used are not recorded, so the store's may now differ.")]
    statuses, unopened = [], LabelStatus(f"{_UNCHANGED}.")
    for cohort, recorded in used.record.stores.items():
        version = f", as it stood after its update of {recorded.date}" if recorded.date else ""
        status = _look_up(run, used, cohort) if compare else unopened
        opening = "" if status.changed else f"The labels came from {_title(cohort)}{version}. "
        statuses.append(LabelStatus(opening + status.text, status.changed))
    return statuses


def _look_up(run: Run, used: _Used, cohort: str) -> LabelStatus:
    for path in used.record.stores[cohort].paths:
        try:
            store = open_store((run.path / path).resolve())
        except (InputError, OSError):
            continue
        if status := _compare(used, cohort, store):
            return status
    return LabelStatus("It could not be opened where it was, so its present labels are unknown.")


def _compare(used: _Used, cohort: str, store: Store) -> LabelStatus | None:
    """Returns None for a store that has none of the scans, and so is another one."""
    then, scans = used.table[used.table["cohort"] == cohort].set_index("scan"), _scan_digests(store)
    if (kept := then.index.intersection(scans)).empty:
        return None
    changes = []
    for name in used.record.tasks:
        try:
            now = pd.Series(used.record.digests(name, cohort, store), scans)
        except InputError:
            changes.append(f"{name}, which can no longer be read")
            continue
        if count := (now[kept] != then[f"label {name}"][kept]).sum():
            changes.append(f"{name}, for {count:,} of {len(kept):,} scans")
    counts = {"gained": len(scans) - len(kept), "lost": len(then) - len(kept)}
    moves = " and ".join(f"{verb} {counted(n, 'scan')}" for verb, n in counts.items() if n)
    since = f" The store has since {moves}." if moves else ""
    if not changes:
        return LabelStatus(f"{_UNCHANGED}{' for the scans that it kept' * bool(moves)}.{since}")
    text = f"The labels in {_title(cohort)} have changed since these results were computed: "
    updated = f" The store's last update was on {date}." if (date := _date(store)) else ""
    return LabelStatus(f"{text}{some(changes, '; ')}.{since}{updated}", changed=True)


def _read(run: Run) -> _Used | None:
    try:
        stored = (table := pd.read_parquet(run.path / Run.LABELS)).attrs
        return _Used(
            LabelsRecord(**stored if "format_version" in stored else labels_from_format_1(stored)), table
        )
    except (OSError, ValueError, KeyError):
        return None


def _scan_digests(store: Store) -> pd.Index:
    keys = store.scans["patient_id"] + "/" + store.scans["pixel_hash"]
    keys += "/" + keys.groupby(keys).cumcount().astype(str)  # a patient may have one picture twice
    return pd.Index([hashlib.sha256(key.encode()).hexdigest()[:16] for key in keys], name="scan")


def _date(store: Store) -> str:
    """An entry's own words stay out of the report, as they may name a file or a patient."""
    return store.changes[-1].date if store.changes else ""


def _title(cohort: str) -> str:
    titles = {INSIDE: "the store", OUTSIDE: "the outside cohort's store"}
    return titles.get(cohort, f"the store of the outside cohort {cohort}")
