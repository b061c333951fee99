"""Reads a table of labels, such as an export of the health record, and joins it to scans.

A record is matched by patient, eye and nearest date, in a sorted merge whose time and memory grow with the
rows alone. Where it leaves the eye, the slice or the day blank, it holds for every value.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.common.text import single_spaced
from octjax.errors import EXAMPLES, InputError, some, warn
from octjax.ingest.checks.problems import Problems, shortened
from octjax.ingest.options import Options
from octjax.ingest.tables.columns import FAULTS, ColumnParser
from octjax.ingest.tables.files import read_table
from octjax.ingest.tables.patients import one_spelling, unified_ids
from octjax.ingest.tables.roles import (
    BOTH_EYES,
    TIMES,
    as_eye_words,
    assign_roles,
    check_headers,
    mapping,
    meaning,
    role_by_content,
    times_no_visit,
)
from octjax.storage.roles import PURPOSE, label_columns, named_columns, source_slices
from octjax.storage.splits import SPLITS

logger = logging.getLogger(__name__)

FLAG = "--label-column"

UNDATED = np.inf
"""The gap to a record without a day, so that any dated record in reach comes first."""
_Pool = tuple[pd.DataFrame, pd.DataFrame, bool]
"""Records that leave the same roles blank: the scans that they could label, themselves, and whether they are
dated. Both tables are sorted by `day`, and rows that agree in all else have the same `group`."""


@dataclass(frozen=True)
class Records:
    """A table of labels, with the roles that tie it to scans."""

    name: str
    rows: pd.DataFrame
    time: str | None
    labels: list[str]
    unused: dict[str, str] = field(default_factory=dict)
    """By header, the role that a column seems to hold, where the table gives no eye or no time."""
    of_single_scans: bool = False
    """Whether it is a sheet of `select` or `audit`, whose row is of one scan, and not of its whole file."""


def read_records(options: Options) -> Records:
    problems = Problems()
    table = read_table(str(options.labels), options.label_columns, options, problems)
    check_headers([table], options.label_columns, FLAG)
    roles, labels = assign_roles(table, options.label_columns, FLAG)
    if "protocol" in roles:  # It does not tie a record to a scan, so here it can only be a label.
        labels["protocol"] = roles.pop("protocol")
    if "patient_id" not in roles and "path" not in roles:
        raise InputError(
            f"{table.name} gives no patient_id; it has {table.headers()}. "
            f"Name its column with {FLAG} patient_id=HEADER.",
            "no-patient-id",
        )
    if not labels:
        raise InputError(
            f"{table.name} has no labels: all its columns ({table.headers()}) are roles.", "bad-table"
        )
    names = named_columns(options.keep_labels)
    if unknown := [name for name in names if name not in labels]:
        raise InputError(
            f"--keep-labels names {unknown[0]!r}, but the labels of {table.name} are {some(list(labels))}.",
            "unknown-column",
        )
    kept = {name: header for name, header in labels.items() if name in names or not names}

    # Read as a blank, a spoilt eye or time would make its record hold for all.
    for header in (roles[role] for role in ("eye", "slice", *TIMES) if role in roles):
        spoilt = table.blanked_in(header).loc[lambda cells: cells.str.fullmatch("|".join(FAULTS))]
        problems.add_cells(spoilt, "stands for a value. Write that out.")
    cells = table.cells.copy()
    if eye := roles.get("eye"):
        cells[eye] = cells[eye].mask(as_eye_words(single_spaced(cells[eye])).isin(BOTH_EYES))
    rows, time = ColumnParser(replace(table, cells=cells), roles, options, problems).parse(kept)
    problems.settle(rows.index, options.skip_bad)
    rows = rows[~problems.spoil(rows.index)].rename_axis("_origin").reset_index()

    has_eyes, unused = eye is not None and table.cells[eye].notna().any(), {}
    for header in labels.values() if not (has_eyes and time) else ():
        found = role_by_content(single_spaced(table.cells[header]))
        if found and not (has_eyes if found == "eye" else time):
            unused[header] = found
    sides = [header for header, role in unused.items() if role == "eye"]
    keys = [cells[roles[role]] for role in ("patient_id", "path", "site", "eye") if role in roles]
    by_eye = cells.groupby([*keys, *(cells[header] for header in sides)], dropna=False)
    unused = {
        header: role
        for header, role in unused.items()
        # A table of nothing but, say, each patient's study eye has no label that could go astray.
        if [header] != list(kept.values())
        and (role == "eye" or by_eye[header].nunique().max() > 1 or not times_no_visit(header, role, labels))
    }
    is_sheet = "suggested" in labels and "doubt" in labels
    is_sheet |= PURPOSE in labels and bool(table.cells[labels[PURPOSE]].isin(SPLITS).any())
    return Records(table.name, rows, time, list(kept), unused, is_sheet)


def join_labels(
    scans: pd.DataFrame, time: str | None, records: Records, options: Options, overwrite: bool = False
) -> pd.DataFrame:
    """Gives each scan, for each label, the value of its nearest record that has one.

    A record without an eye holds for both, and one without a time for all visits that have no other. Equally
    near records that disagree are a conflict, and so, without `overwrite`, is a record that disagrees with a
    label that the scan has.
    """
    pools, rows = _match(scans, time, records, options), records.rows
    labels, labelled, undated = {}, set(), []
    conflicts, changes = dict[str, tuple[int, list[str]]](), dict[str, tuple[int, list[str]]]()

    def of_scan(name: str, scan: int) -> str:
        path, patient = scans["path"][scan], scans["patient_id"][scan]
        return f'"{name}" of ' + (repr(path) if pd.notna(path) else f"patient {patient!r}")

    for name in records.labels:
        found = _nearest_records(pools, rows[name], options.tolerance_days)
        if len(tied := found[found.duplicated("scan", keep=False)].groupby("scan")["record"]):
            conflicts[name] = len(tied), []
            for scan, rivals in islice(tied, EXAMPLES):
                cited = " and ".join(f"{_quoted(rows[name][x])} ({rows['_origin'][x]})" for x in rivals)
                conflicts[name][1].append(f"{of_scan(name, scan)} could be {cited}.")

        record_of = found.drop_duplicates("scan").set_index("scan")["record"]
        new = rows[name][record_of].set_axis(record_of.index).reindex(scans.index)
        labelled.update(record_of.index)
        mixed = any(dated for *_, dated in pools) and rows[name][rows["day"].notna()].notna().any()
        if mixed and len(used := found["record"][found["gap_days"] == UNDATED].unique()):
            undated.append(f'"{name}" in row {_row_numbers(rows, used)}')
        # Labels do not change which scans pair, so they must not become the role of that name.
        column = "protocol_original" if name == "protocol" and name not in label_columns(scans) else name
        if column in scans:
            old, new = comparable(scans[column], new)
            new = one_spelling(new, options.similar_ids, known=old)
            if len(changed := scans.index[old.notna() & new.notna() & (old != new)]) and not overwrite:
                changes[name] = len(changed), []
                for scan in changed[:EXAMPLES]:
                    other = f"{rows['_origin'][record_of[scan]]} has {_quoted(new[scan])}"
                    changes[name][1].append(f"{of_scan(name, scan)} is {_quoted(old[scan])}, but {other}.")
            new = new.fillna(old)
        labels[column] = new.astype(float) if new.dtype == object else new

    if faults := conflicts or changes:
        remedy = "Mend one of the tables, or rename the column. On a store, --overwrite takes the new values."
        if conflicts:
            agreed = ",".join([name for name in records.labels if name not in conflicts][:3])
            choice = f", or take only the labels that you need, like --keep-labels {agreed}" * bool(agreed)
            remedy = f"Rows of {records.name} are equally near. Keep one of each{choice}."
        counts = some([f'{count:,} for "{name}"' for name, (count, _) in faults.items()])
        examples = [line for _, lines in faults.values() for line in lines][:EXAMPLES]
        raise InputError("\n".join([*examples, f"Scans affected: {counts}. {remedy}"]), "label-conflict")
    if undated and not options.labels_for_all_visits:
        raise InputError(
            f"{records.name} gives some labels both with and without a time: {some(undated, '; ')}. Give "
            "those rows their time or delete them, or pass --labels-for-all-visits if they hold for every "
            "visit that has no record of its own.",
            "mixed-time",
        )
    logger.info(f"{records.name} gives labels to {len(labelled):,} of {len(scans):,} scans.")
    return pd.DataFrame({**dict(scans.items()), **labels})


def comparable(old: pd.Series, new: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Converts both columns to text if either is text."""
    if (old.dtype == "str") == (new.dtype == "str"):
        return old, new
    return old.map(as_text, "ignore").astype("str"), new.map(as_text, "ignore").astype("str")


def _match(scans: pd.DataFrame, time: str | None, records: Records, options: Options) -> list[_Pool]:
    """Returns the scans and records that could match. Reports the records that match no scan."""
    rows = records.rows
    if "path" in rows and scans["path"].isin(rows["path"].dropna()).any():
        scan_keys, record_keys, by = scans["path"], rows["path"], "path"
    elif "patient_id" in rows:
        _check_unused_columns(scans, records, options)
        (scan_keys, record_keys), by = _patients(scans, records, options), "patient"
    else:
        raise InputError(
            f"No path of {records.name} is that of a scan, such as {scans['path'].iloc[0]!r}.",
            "unmatched-labels",
        )

    # Each step narrows the match by one more role, so that a record is lost for one reason.
    steps = {f"no scan has that {by}": "key"}
    # A file may hold many B-scans, and a table a row for each.
    roles = [role for role in ("eye", "slice", "day") if role in rows]
    if by == "path" and not records.of_single_scans:
        roles = [role for role in roles if rows.groupby("path")[role].nunique().max() > 1]
    roles = roles if by == "patient" or "frame" in scans else []
    for role in (role for role in roles if role != "day"):
        steps[f"the {'file' if by == 'path' else by} has no scan of that {role}"] = role
    if "day" in roles and records.time:
        if time in (None, "mixed") or (time == "date") != (records.time == "date"):
            scan_time = "no time" if time is None else f"time as {time}"
            raise InputError(
                f"{records.name} gives time as {records.time}, but the scans have {scan_time}. Give "
                "both dates or both time since baseline, or drop the column to join by patient and eye.",
                "mixed-time",
            )
        steps[f"no scan is within {options.tolerance_days:g} days (see --tolerance-days)"] = "day"

    of_scans = scans[["eye", "day"]].assign(key=scan_keys, slice=source_slices(scans))
    of_records = pd.DataFrame({"day": float("nan")}, rows.index)
    remaining, reasons = set(rows.index), []
    for reason, role in steps.items():
        of_records[role] = record_keys if role == "key" else rows[role]
        pools = list(_pools(of_scans, of_records))
        near = (_neighbours(these, those, options.tolerance_days) for those, these, _ in pools)
        matched = set().union(*(found["record"] for found in near))
        if lost := remaining - matched:
            reasons.append(f"{len(lost):,} as {reason}: row {_row_numbers(rows, lost)}")
        remaining = matched
    count = f"{len(rows) - len(remaining):,} of {len(rows):,}"
    report = f"{count} rows of {records.name} match no scan; {'; '.join(reasons)}."
    if not remaining:
        raise InputError(report, "unmatched-labels")
    if reasons:
        warn(report, "unmatched-labels")
    if by == "patient" and records.time and (blank := rows["day"].isna().sum()):
        logger.info(f"{blank:,} rows of {records.name} have no time, and so hold for all visits.")
    return pools


def _check_unused_columns(scans: pd.DataFrame, records: Records, options: Options) -> None:
    """Stops a join that would ignore a column of eyes or of times."""
    faults = []
    for header, role in records.unused.items():
        if options.labels_for_both_eyes if role == "eye" else options.labels_for_all_visits:
            continue
        column, reach = ("eye", "both eyes") if role == "eye" else ("day", "all visits")
        fault = (
            f'{records.name}: "{header}" seems to hold {meaning(role)}, but the join does not use it, so '
            f"each row would label {reach}."
        )
        otherwise = f"--labels-for-{reach.replace(' ', '-')} if the table really holds for {reach}."
        if scans[column].notna().any():
            faults.append(f"{fault} Pass {mapping(FLAG, role, header)}, or {otherwise}")
        elif scans["patient_id"].duplicated().any():  # A patient's only scan cannot be the wrong one.
            faults.append(f"{fault} Give the scans that role too, or pass {otherwise}")
    if faults:
        raise InputError(some(faults, between="\n"), "unclear-join")


def _patients(scans: pd.DataFrame, records: Records, options: Options) -> tuple[pd.Series, pd.Series]:
    """Returns the patient ids of the scans and of the records, with one spelling for each patient."""
    of_scans = scans.reindex(columns=["patient_id", "site"]).assign(_origin="a scan")
    if options.patient_ids == "per-site":
        if "site" not in records.rows:
            raise InputError(
                f"Patient ids are per site, so {records.name} needs a column named site.", "no-site"
            )
        of_scans["patient_id"] = [id_.removeprefix(f"{site}/") for id_, site, _ in of_scans.to_numpy()]
    both = pd.concat([of_scans, records.rows.filter(of_scans.columns)], ignore_index=True)
    ids = unified_ids(both, "patient_id", options)
    return ids[: len(scans)].set_axis(scans.index), ids[len(scans) :].set_axis(records.rows.index)


def _quoted(value: object) -> str:
    return shortened(repr(as_text(value)))


def _row_numbers(rows: pd.DataFrame, records: Iterable[int]) -> str:
    return some([origin.rpartition(" ")[2] for origin in rows["_origin"][sorted(records)]])


def _pools(scans: pd.DataFrame, records: pd.DataFrame) -> Iterator[_Pool]:
    """Takes tables with a `key` (a patient or a path), a `day`, and any of `eye` and `slice`."""
    optional = [role for role in records if role != "key"]
    for _, alike in records.groupby([records[role].isna() for role in optional]):
        keys = [role for role in records if role == "key" or (role != "day" and alike[role].notna().all())]
        both, dated = pd.concat([scans[[*keys, "day"]], alike[[*keys, "day"]]]), alike["day"].notna().all()
        rows = pd.DataFrame({"group": both.groupby(keys).ngroup(), "day": both["day"] if dated else 0.0})
        of_scans, of_records = (
            side.dropna().astype({"group": int, "day": float}).sort_values("day", kind="stable")
            for side in (rows.iloc[: len(scans)], rows.iloc[len(scans) :])
        )
        yield of_scans.reset_index(names="scan"), of_records.reset_index(names="record"), dated


def _nearest_records(pools: list[_Pool], values: pd.Series, tolerance_days: float) -> pd.DataFrame:
    """Returns `scan`, `record` and `gap_days` for each scan's nearest record that has one of `values`.

    A scan has several rows if its nearest records disagree.
    """
    codes, candidates = pd.Series(pd.factorize(values)[0], values.index), []
    for scans, records, dated in pools:
        records = records.assign(value=codes[records["record"]].to_numpy())
        # Two values are enough to show that the records of a day disagree.
        records = records[records["value"] >= 0].drop_duplicates(["group", "day", "value"])
        records = records.groupby(["group", "day"]).head(2)
        near = _neighbours(scans, records, tolerance_days)
        near = near.merge(records.rename(columns={"day": "other_day"}), on=["group", "other_day"])
        candidates.append(near if dated else near.assign(gap_days=UNDATED))
    found = pd.concat(candidates, ignore_index=True).sort_values(["scan", "record"])
    found = found[found["gap_days"] == found.groupby("scan")["gap_days"].transform("min")]
    return found.drop_duplicates(["scan", "value"])


def _neighbours(rows: pd.DataFrame, others: pd.DataFrame, tolerance_days: float) -> pd.DataFrame:
    """Gives each row the `other_day` of its group just before it, and that just after it, if in reach."""
    days = others[["group", "day"]].assign(other_day=others["day"])
    directions: Any = ("backward", "forward")
    near = pd.concat(pd.merge_asof(rows, days, on="day", by="group", direction=way) for way in directions)
    # Months and years are fractions of days, so equal gaps may differ in their last bit.
    near["gap_days"] = (near["day"] - near["other_day"]).abs().round(6)
    return near[near["gap_days"] <= tolerance_days]
