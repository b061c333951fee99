"""Reads a table of labels, such as an export of the health record, and joins it to scans.

A record is matched by patient, eye and nearest date, in a sorted merge whose time and memory grow with the
rows alone. Where it leaves the eye, the slice or the day blank, it holds for every value.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.common.text import single_spaced
from octjax.errors import EXAMPLES, InputError, some, warn
from octjax.ingest.checks.problems import Problems, shortened
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.columns import parse_columns, refuse_faulty_cells
from octjax.ingest.tables.files import read_table
from octjax.ingest.tables.patients import one_spelling, per_site_ids, unify_similar_ids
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
from octjax.storage.roles import column_name, source_slices

logger = logging.getLogger(__name__)

FLAG = "--label-column"

UNDATED = np.inf
"""The gap to a record without a day, so that any dated record in reach comes first."""


@dataclass(frozen=True)
class Records:
    """A table of labels, with the roles that tie it to scans."""

    name: str
    rows: pd.DataFrame
    time: str | None
    labels: list[str]
    unused: dict[str, str] = field(default_factory=dict)
    """By header, the role that a column seems to hold, where the table gives no eye or no time."""


@dataclass(frozen=True)
class Pool:
    """Records that leave the same roles blank, and the scans that they could label, both sorted by day.

    A scan and a record agree in all but the day if they have the same `group`.
    """

    scans: pd.DataFrame
    records: pd.DataFrame
    dated: bool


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
            f"Name its column with {FLAG} patient_id=HEADER."
        )
    if not labels:
        raise InputError(f"{table.name} has no labels: all its columns ({table.headers()}) are roles.")
    kept = _kept_labels(table, labels, options)

    # Read as a blank, a spoilt eye or time would make its record hold for all.
    for header in (roles[role] for role in ("eye", "slice", *TIMES) if role in roles):
        refuse_faulty_cells(table, header, problems)
    cells = table.cells.copy()
    if eye := roles.get("eye"):
        cells[eye] = cells[eye].mask(as_eye_words(single_spaced(cells[eye])).isin(BOTH_EYES))
    parsed = parse_columns(replace(table, cells=cells), roles, kept, options, problems)
    problems.settle(parsed.rows.index, options.skip_bad)
    rows = parsed.rows[~problems.spoil(parsed.rows.index)].rename_axis("_origin").reset_index()

    has_eyes, unused = eye is not None and table.cells[eye].notna().any(), {}
    for header in labels.values() if not (has_eyes and parsed.time) else ():
        found = role_by_content(single_spaced(table.cells[header]))
        if found and not (has_eyes if found == "eye" else parsed.time):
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
    return Records(table.name, rows, parsed.time, list(kept), unused)


def _kept_labels(table: Table, labels: dict[str, str], options: Options) -> dict[str, str]:
    chosen = options.keep_labels
    names = [column_name(name) for name in (chosen.split(",") if isinstance(chosen, str) else chosen)]
    if unknown := [name for name in names if name not in labels]:
        raise InputError(
            f"--keep-labels names {unknown[0]!r}, but the labels of {table.name} are {some(list(labels))}."
        )
    return {name: header for name, header in labels.items() if name in names or not names}


def join_labels(
    scans: pd.DataFrame, time: str | None, records: Records, options: Options, overwrite: bool = False
) -> pd.DataFrame:
    """Gives each scan, for each label, the value of its nearest record that has one.

    A record without an eye holds for both, and one without a time for all visits that have no other. Equally
    near records that disagree are a conflict, and so, without `overwrite`, is a record that disagrees with a
    label that the scan has.
    """
    candidates = _match(scans, time, records, options)
    rows, labels, labelled, undated = records.rows, {}, set(), {}
    conflicts, changes = _Disagreements(), _Disagreements()
    for name in records.labels:
        found = nearest_records(candidates, rows[name], options.tolerance_days)
        tied = found[found.duplicated("scan", keep=False)]
        examples = [
            f'"{name}" of {_name(scans, scan)} could be '
            + " and ".join(_cited(rows, name, record) for record in tied["record"][tied["scan"] == scan])
            + "."
            for scan in tied["scan"].unique()[:EXAMPLES]
        ]
        conflicts.add(name, tied["scan"].nunique(), examples)

        record_of = found.drop_duplicates("scan").set_index("scan")["record"]
        new = rows[name][record_of].set_axis(record_of.index).reindex(scans.index)
        labelled.update(record_of.index)
        if any(pool.dated for pool in candidates) and rows[name][rows["day"].notna()].notna().any():
            undated[name] = found["record"][found["gap_days"] == UNDATED].unique()
        # Labels do not change which scans pair, so they must not become the role of that name.
        column = "protocol_original" if name == "protocol" else name
        if column in scans:
            old, new = _comparable(scans[column], new)
            new = one_spelling(new, options.similar_ids, known=old)
            changed = scans.index[old.notna() & new.notna() & (old != new)]
            examples = [
                f'"{name}" of {_name(scans, scan)} is {_quoted(old[scan])}, '
                f"but {rows['_origin'][record_of[scan]]} has {_quoted(new[scan])}."
                for scan in changed[:EXAMPLES]
            ]
            changes.add(name, len(changed), examples)
            new = new.fillna(old)
        labels[column] = new.astype(float) if new.dtype == object else new

    if conflicts.counts:
        agreed = [name for name in records.labels if name not in conflicts.counts]
        choice = f", or take only the labels that you need, like --keep-labels {','.join(agreed[:3])}"
        conflicts.refuse(f"Rows of {records.name} are equally near. Keep one of each{choice * bool(agreed)}.")
    if changes.counts and not overwrite:
        changes.refuse(
            "Mend one of the tables, or rename the column. On a store, --overwrite takes the new values."
        )
    spread = [f'"{name}" in row {_row_numbers(rows, used)}' for name, used in undated.items() if len(used)]
    if spread and not options.labels_for_all_visits:
        raise InputError(
            f"{records.name} gives some labels both with and without a time: {some(spread, '; ')}. Give "
            "those rows their time or delete them, or pass --labels-for-all-visits if they hold for every "
            "visit that has no record of its own."
        )
    logger.info(f"{records.name} gives labels to {len(labelled):,} of {len(scans):,} scans.")
    return pd.DataFrame({**dict(scans.items()), **labels})


class _Disagreements:
    """A count of scans for each label, and a few examples."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._examples: list[str] = []

    def add(self, label: str, count: int, examples: list[str]) -> None:
        if count:
            self.counts[label] = count
            self._examples += examples

    def refuse(self, remedy: str) -> None:
        counts = some([f'{count:,} for "{label}"' for label, count in self.counts.items()])
        raise InputError("\n".join([*self._examples[:EXAMPLES], f"Scans affected: {counts}. {remedy}"]))


def _match(scans: pd.DataFrame, time: str | None, records: Records, options: Options) -> list[Pool]:
    """Returns the scans and records that could match. Reports the records that match no scan."""
    rows = records.rows
    if "path" in rows and scans["path"].isin(rows["path"].dropna()).any():
        scan_keys, record_keys, by = scans["path"], rows["path"], "path"
    elif "patient_id" in rows:
        _check_unused_columns(scans, records, options)
        (scan_keys, record_keys), by = _patients(scans, records, options), "patient"
    else:
        raise InputError(f"No path of {records.name} is that of a scan, such as {scans['path'].iloc[0]!r}.")

    # Each step narrows the match by one more role, so that a record is lost for one reason.
    steps = {f"no scan has that {by}": ("key", record_keys)}
    # A file may hold many B-scans, and a table a row for each.
    roles = [role for role in ("eye", "slice", "day") if role in rows]
    roles = [role for role in roles if by == "patient" or rows.groupby("path")[role].nunique().max() > 1]
    roles = roles if by == "patient" or "frame" in scans else []
    for role in (role for role in roles if role != "day"):
        steps[f"the {'file' if by == 'path' else by} has no scan of that {role}"] = role, rows[role]
    if "day" in roles and records.time:
        if time in (None, "mixed") or (time == "date") != (records.time == "date"):
            scan_time = "no time" if time is None else f"time as {time}"
            raise InputError(
                f"{records.name} gives time as {records.time}, but the scans have {scan_time}. Give "
                "both dates or both time since baseline, or drop the column to join by patient and eye."
            )
        steps[f"no scan is within {options.tolerance_days:g} days (see --tolerance-days)"] = (
            "day",
            rows["day"],
        )

    of_scans = scans[["eye", "day"]].assign(key=scan_keys, slice=source_slices(scans))
    of_records = pd.DataFrame({"day": float("nan")}, rows.index)
    remaining, reasons = set(rows.index), []
    for reason, (role, values) in steps.items():
        of_records[role] = values
        candidates = list(pools(of_scans, of_records))
        matched = set().union(*(records_in_reach(pool, options.tolerance_days) for pool in candidates))
        if lost := remaining - matched:
            reasons.append(f"{len(lost):,} as {reason}: row {_row_numbers(rows, lost)}")
        remaining = matched
    count = f"{len(rows) - len(remaining):,} of {len(rows):,}"
    report = f"{count} rows of {records.name} match no scan; {'; '.join(reasons)}."
    if not remaining:
        raise InputError(report)
    if reasons:
        warn(report)
    if by == "patient" and records.time and (blank := rows["day"].isna().sum()):
        logger.info(f"{blank:,} rows of {records.name} have no time, and so hold for all visits.")
    return candidates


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
        raise InputError(some(faults, between="\n"))


def _patients(scans: pd.DataFrame, records: Records, options: Options) -> tuple[pd.Series, pd.Series]:
    """Returns the patient ids of the scans and of the records, with one spelling for each patient."""
    of_scans, of_records = scans["patient_id"], records.rows["patient_id"]
    if options.patient_ids == "per-site":
        if "site" not in records.rows:
            raise InputError(f"Patient ids are per site, so {records.name} needs a column named site.")
        bare = [id_.removeprefix(f"{site}/") for site, id_ in zip(scans["site"], of_scans, strict=True)]
        of_scans = pd.Series(bare, scans.index, "str")
    ids = pd.concat([of_scans, of_records], ignore_index=True).rename("patient_id")
    origins = pd.Series(["a scan"] * len(of_scans) + list(records.rows["_origin"]))
    if options.patient_ids == "per-site":
        sites = pd.concat([scans["site"], records.rows["site"]], ignore_index=True)
        ids = per_site_ids(ids, sites, origins, options.similar_ids)
    else:
        ids = unify_similar_ids(ids, origins, options.similar_ids)
    return ids[: len(of_scans)].set_axis(of_scans.index), ids[len(of_scans) :].set_axis(of_records.index)


def _comparable(old: pd.Series, new: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Converts both columns to text if either is text."""
    if (old.dtype == "str") == (new.dtype == "str"):
        return old, new
    return old.map(as_text, "ignore").astype("str"), new.map(as_text, "ignore").astype("str")


def _quoted(value: object) -> str:
    return shortened(repr(as_text(value)))


def _cited(rows: pd.DataFrame, label: str, record: int) -> str:
    return f"{_quoted(rows[label][record])} ({rows['_origin'][record]})"


def _row_numbers(rows: pd.DataFrame, records: Iterable[int]) -> str:
    return some([origin.rpartition(" ")[2] for origin in rows["_origin"][sorted(records)]])


def _name(scans: pd.DataFrame, scan: object) -> str:
    row = scans.loc[scan]
    return repr(row["path"]) if pd.notna(row["path"]) else f"patient {row['patient_id']!r}"


def pools(scans: pd.DataFrame, records: pd.DataFrame) -> Iterator[Pool]:
    optional = [role for role in records if role != "key"]
    for _, alike in records.groupby([records[role].isna() for role in optional]):
        given = [role for role in optional if alike[role].notna().all()]
        keys = ["key", *(role for role in given if role != "day")]
        both = pd.concat([scans[[*keys, "day"]], alike[[*keys, "day"]]])
        rows = pd.DataFrame(
            {
                "row": both.index,
                "group": both.groupby(keys).ngroup(),
                "day": both["day"] if "day" in given else 0.0,
            }
        )
        of_scans, of_records = (
            side.dropna().astype({"group": int, "day": float}).sort_values("day", kind="stable")
            for side in (rows.iloc[: len(scans)], rows.iloc[len(scans) :])
        )
        yield Pool(
            of_scans.rename(columns={"row": "scan"}),
            of_records.rename(columns={"row": "record"}),
            "day" in given,
        )


def records_in_reach(pool: Pool, tolerance_days: float) -> set[int]:
    return set(_neighbours(pool.records, pool.scans, tolerance_days)["record"])


def nearest_records(all_pools: list[Pool], values: pd.Series, tolerance_days: float) -> pd.DataFrame:
    """Returns `scan`, `record` and `gap_days` for each scan's nearest record that has one of `values`.

    A scan has several rows if its nearest records disagree.
    """
    codes = pd.Series(pd.factorize(values)[0], values.index)
    candidates = []
    for pool in all_pools:
        records = pool.records.assign(value=codes[pool.records["record"]].to_numpy())
        # Two values are enough to show that the records of a day disagree.
        records = records[records["value"] >= 0].drop_duplicates(["group", "day", "value"])
        records = records.groupby(["group", "day"]).head(2)
        near = _neighbours(pool.scans, records, tolerance_days)
        near = near.merge(records.rename(columns={"day": "other_day"}), on=["group", "other_day"])
        candidates.append(near if pool.dated else near.assign(gap_days=UNDATED))
    found = pd.concat(candidates, ignore_index=True).sort_values(["scan", "record"])
    found = found[found["gap_days"] == found.groupby("scan")["gap_days"].transform("min")]
    return found.drop_duplicates(["scan", "value"])[["scan", "record", "gap_days"]]


def _neighbours(rows: pd.DataFrame, others: pd.DataFrame, tolerance_days: float) -> pd.DataFrame:
    """Gives each row the `other_day` of its group just before it, and that just after it, if in reach."""
    days = others[["group", "day"]].assign(other_day=others["day"])
    directions: tuple[Literal["backward", "forward"], ...] = ("backward", "forward")
    near = pd.concat(pd.merge_asof(rows, days, on="day", by="group", direction=way) for way in directions)
    # Months and years are fractions of days, so equal gaps may differ in their last bit.
    near["gap_days"] = (near["day"] - near["other_day"]).abs().round(6)
    return near[near["gap_days"] <= tolerance_days]
