"""Turns listed scans into a store's tables. `prepare`, `--add` and `inspect` share these steps."""

import pandas as pd

from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables.columns import with_bad_rows
from octjax.ingest.tables.labels import join_labels, read_records
from octjax.ingest.tables.read import Listing, central_rows
from octjax.storage.roles import BASE_ROLES, NOT_LABELS, label_columns, source_paths
from octjax.storage.splits import complete_splits, join_groups
from octjax.storage.store_record import SkippedRow


def add_labels(listing: Listing, options: Options, problems: Problems) -> pd.DataFrame:
    """Returns the listed scans, with the labels of `options.labels` joined to the rows without problems."""
    bad = problems.spoil(listing.scans["_origin"])
    if options.labels is None or bad.all():
        return listing.scans
    joined = join_labels(listing.scans[~bad], listing.time, read_records(options.labels, options), options)
    labels = {name: with_bad_rows(joined[name], listing.scans.index) for name in label_columns(joined)}
    return listing.scans.assign(**labels)


def finish_table(scans: pd.DataFrame, options: Options) -> pd.DataFrame:
    """Assigns groups and splits to valid scans, and returns them with the columns of a store."""
    scans = scans.reset_index(drop=True)
    scans["group_id"] = join_groups(scans)
    scans["split"] = complete_splits(scans, options.split, options.stratify, options.seed)
    return store_columns(scans)


def store_columns(scans: pd.DataFrame) -> pd.DataFrame:
    filled = [role for role in NOT_LABELS if role in scans and scans[role].notna().any()]
    roles = [role for role in NOT_LABELS if role in BASE_ROLES or role in filled]
    return scans[list(dict.fromkeys([*roles, *label_columns(scans)]))]


def origins_of(scans: pd.DataFrame, sources: list[str], read_at: float) -> pd.DataFrame:
    """Returns the table of origins of these listed scans, whose files were read at that time or later."""
    paths = source_paths(scans, sources)
    return pd.DataFrame({"source_path": paths, "read_at": read_at, "central": central_rows(scans)})


def modalities(scans: pd.DataFrame) -> set[str]:
    """Returns what the DICOM files among listed scans say that they are."""
    return set(scans["_modality"].dropna()) if "_modality" in scans else set()


def skipped_rows(listed: pd.DataFrame, problems: Problems) -> tuple[SkippedRow, ...]:
    bad = listed[problems.spoil(listed["_origin"])].drop_duplicates("_origin")
    return tuple(
        SkippedRow(line, None if pd.isna(patient) else patient)
        for origin, patient in bad[["_origin", "patient_id"]].to_numpy()
        for line in problems.lines(pd.Index([origin]))
    )
