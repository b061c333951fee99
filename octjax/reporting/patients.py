"""Who was included and left out, and what the patients of each split are like."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from octjax.common.wording import counted
from octjax.reporting.results import TaskResults
from octjax.reporting.tables import own_split
from octjax.storage.summary import Counts, Split

_SPLITS = {"train": "training", "val": "validation", "all": "all folds"}


class FlowDiagram(NamedTuple):
    store: str
    left_out: list[str]
    included: str
    ends: dict[str, str]
    """What each split holds, by its name."""


def flow(results: TaskResults) -> FlowDiagram:
    tested, folds = results.tested, results.run.summary.folds
    excluded = (tested.flow or tested).excluded
    left_out = [f"{reason}, {counted(scans, 'scan')}" for reason, scans in excluded.items() if scans]
    if not tested.flow:  # The first release counted only the whole store and the tested scans.
        whole = results.run.summary.cohorts[results.cohort].splits["all"]
        included = whole.scans - sum(excluded.values())
        ends = {"Training and validation": counted(included - tested.scans, "scan"), "Test": _both(tested)}
        ends = {} if results.is_outside else ends
        return FlowDiagram(_both(whole), left_out, counted(included, "scan"), ends)
    left_out += [f"{counted(tested.flow.patients_lost, 'patient')} had no scan left"] * bool(left_out)
    splits = {name: _both(split) for name, split in tested.flow.splits.items()}
    ends = {_SPLITS.get(name, name).capitalize(): both for name, both in splits.items() if name != "all"}
    if folds and not results.is_outside:
        ends[f"Tested once each, in {folds} folds"] = splits["all"]
    return FlowDiagram(_both(tested.flow.store), left_out, _both(tested.flow.included), ends)


def pooling(results: TaskResults) -> str:
    """Says how the tested scans became visits, eyes or patients. It is empty if each scan is scored."""
    if (scored := results.tested.scored).per == "scan":
        return ""
    mixed = f" In {scored.mixed:,} of them, the scans' labels differ." * bool(scored.mixed)
    return f"Results in {results.place} are for {counted(scored.count, scored.per)}. {scored.pooling}{mixed}"


def their_classes(outside: TaskResults) -> pd.DataFrame:
    """Returns what each class of an outside store counts as, unless each simply counts as itself."""
    classes = outside.tested.their_classes
    rows = {one.theirs: [one.ours or "left out", one.scans, one.patients] for one in classes}
    rows = rows if any(one.ours != one.theirs for one in classes) else {}
    return pd.DataFrame.from_dict(rows, "index", columns=["counts as", "scans", "patients"])


def characteristics(cohorts: Sequence[TaskResults]) -> pd.DataFrame:
    """Returns a column for each split and each outside cohort, as a paper's first table has."""
    summary, splits = cohorts[0].run.summary, dict[str, Split]()
    if summary.validation:
        splits[own_split(summary.validation.inside.split)] = _as_split(summary.validation.inside)
    for results in cohorts:
        flow, outside = results.tested.flow, results.title * results.is_outside
        for name, split in (flow or summary.cohorts[results.cohort]).splits.items():
            # Without a flow, each split was counted whole, with or without labels.
            whole = f"whole {outside or 'store' if name == 'all' else _SPLITS.get(name, name)}"
            splits[outside or _SPLITS.get(name, name) if flow else whole] = split
        if not flow:
            splits[results.title] = _as_split(results.tested)
    columns = {title: _cells(split) for title, split in splits.items()}
    # A value that only a later split has still belongs with the others of its column.
    keys = list(dict.fromkeys(key for column in columns.values() for key in column))
    groups = list(dict.fromkeys(group for group, _ in keys))
    keys.sort(key=lambda key: (groups.index(key[0]), key[1].endswith(": missing")))
    # A count that a split lacks is 0 if the split has that column at all, and otherwise unknown.
    lacking = {(x, y): "0" if x and not y.endswith("(quartiles)") else "–" for x, y in keys}
    table = {
        title: [cells.get(key, lacking[key] if key[0] in splits[title].columns else "–") for key in keys]
        for title, cells in columns.items()
    }
    return pd.DataFrame(table, [title for _, title in keys])


def _as_split(counts: Any) -> Split:
    return Split(scans=counts.scans, patients=counts.patients or 0, eyes=0, classes=counts.classes)


def _cells(split: Split) -> dict[tuple[str, str], str]:
    """Returns the cells of one split, by the store's column that they are of, if any, and by their title."""
    counts = {"scans": split.scans, "known eyes": split.eyes, "known sites": split.sites}
    cells = {("", "patients"): f"{split.patients:,}" if split.patients else "unknown"}
    cells |= {("", title): f"{count:,}" for title, count in counts.items() if count}
    cells |= {("", f"{x.name}: scans (patients)"): f"{x.scans:,} ({x.patients:,})" for x in split.classes}
    for name, column in split.columns.items():
        if known := [f"{x:,.4g}" if abs(x) < 1e3 else f"{x:,.0f}" for x in column.quartiles if x is not None]:
            cells[name, f"{name}: median (quartiles)"] = "{1} ({0} to {2})".format(*known)
        counts = column.counts | ({"missing": column.missing} if column.missing else {})
        cells |= {(name, f"{name}: {x}"): f"{n:,} ({n / split.patients:.0%})" for x, n in counts.items()}
    return cells


def _both(counts: Counts) -> str:
    return f"{counted(counts.scans, 'scan')} of {counted(counts.patients, 'patient')}"
