"""Joins labels from the health record to scans: by patient, eye and nearest date."""

import logging
from collections.abc import Iterable

import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import EXAMPLES, InputError, some, warn
from octjax.ingest.matching import UNDATED, Pool, nearest_records, pools, records_in_reach
from octjax.ingest.options import Options
from octjax.ingest.problems import shortened
from octjax.ingest.tables.lookalikes import mapping, meaning
from octjax.ingest.tables.patients import one_spelling, per_site_ids, unify_similar_ids
from octjax.ingest.tables.records import FLAG, Records
from octjax.storage.roles import label_columns, source_slices

logger = logging.getLogger(__name__)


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
        column = "protocol_original" if name == "protocol" and name not in label_columns(scans) else name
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
