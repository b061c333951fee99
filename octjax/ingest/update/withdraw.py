"""`--withdraw`: removes patients from a store and from the feature cache, and keeps them out."""

import logging
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import EXAMPLES, InputError, some, warn
from octjax.ingest.update import blocklist
from octjax.ingest.update.blocklist import id_pattern, known_patients, plain_ids
from octjax.ingest.update.earlier import EarlierStore, as_spelt_in, groups_of, names_by_patient
from octjax.ingest.update.transaction import Change, changing, is_linked
from octjax.storage import feature_files
from octjax.storage.roles import FILE_ROLES, label_columns, store_columns
from octjax.storage.store import DTYPES, Store
from octjax.storage.store_record import FORMAT_VERSION, Withdrawn

logger = logging.getLogger(__name__)
_SHORT_ID = r"\d{1,4}|.{1,2}"
# In a CSV, an id that a spreadsheet would run has an apostrophe, chr(39), in front.
_FIND_RUNS = (
    "import pathlib, sys, pandas; ids = [*sys.argv[1:], *(chr(39) + x for x in sys.argv[1:])]; "
    '[print(file.parent) for file in pathlib.Path().rglob("trained_on.parquet") '
    'if pandas.read_parquet(file)["patient_id"].isin(ids).any() or any('
    'pandas.read_csv(table, usecols=lambda name: name == "patient_id", dtype=str, na_filter=False)'
    '.isin(ids).any(axis=None) for table in file.parent.glob("predictions.csv"))]'
)


def withdraw_patients(path: Path, patients: list[str], similar_ids: str | None) -> None:
    """Removes the patients. It may be repeated, as after a kill, and then only clears the cache."""
    with changing(path) as change:
        store = change.store
        ids = _ids_in(store, patients, similar_ids)
        keys = feature_files.cache_keys(store)
        # Before, so that a kill leaves none behind; and after, as an evaluation may have written more.
        purged = feature_files.purge(keys)
        if (leaving := ids[ids.isin(known_patients(store.scans, store.recorded))]).empty:
            sentence = "These patients have been withdrawn already."
            if store.recorded.format_version < FORMAT_VERSION:
                change.commit(f"Brought the store up to format {FORMAT_VERSION}.")
        else:
            sentence = _remove(change, leaving)
    purged += feature_files.purge(keys)
    logger.info(f"{sentence} Deleted {purged:,} files of cached features.")
    named = shlex.join(ids) if len(ids) <= EXAMPLES else "PATIENT..."
    warn(
        "Runs that learnt from these patients still name them, and their weights may remember them. Runs "
        "that tested them name them in predictions.csv. To list all those below a folder, run this in it:\n"
        f"  python -c {shlex.quote(_FIND_RUNS)} {named}\n"
        f"{feature_files.advice(keys)} The source's files, other stores, exports, embeddings and predictions "
        "are not touched, and a job that is running keeps the scans that it has opened.",
        "withdrawal-traces",
    )


def _ids_in(store: Store, patients: list[str], similar_ids: str | None) -> pd.Series:
    """Returns the patients' ids as the store has them, and refuses any that it has never had."""
    known = known_patients(store.scans, store.recorded)
    ids = pd.Series(patients, dtype="str", name="patient_id").str.strip().str.normalize("NFC")
    if (similar_ids or store.recorded.options.similar_ids) == "same":
        ids = as_spelt_in(known, ids, "same")
    unknown = ids[~ids.isin(known)]
    unknown = unknown[blocklist.look_up(unknown, store.recorded.withdrawn)[0].isna()]
    if len(unknown):
        wanted, plain = plain_ids(unknown), plain_ids(known)
        alike = known[plain.isin(wanted) | plain.str.partition("/")[2].isin(wanted)].unique()
        hint = f"It has {some(list(map(repr, alike)))}" if len(alike) else f"Its ids are like {known[0]!r}"
        raise InputError(
            f"{store.path} has no patient {some(list(map(repr, unknown)))}, so nobody was withdrawn. {hint}.",
            "unknown-patient",
        )
    return ids.drop_duplicates()


def _remove(change: Change, ids: pd.Series) -> str:
    store, earlier = change.store, EarlierStore.of(change.store)
    gone = store.scans["patient_id"].isin(ids)
    if gone.all():
        raise InputError(
            f"No patient of {store.path} would be left. Delete the store instead, and the files of its "
            f"cached features, whose names start with {' or '.join(earlier.record.cached_as)}.",
            "empty-store",
        )
    staying, theirs = store.scans[~gone].reset_index(drop=True), store.scans[gone]
    only_theirs = theirs[~theirs["pixel_hash"].isin(staying["pixel_hash"])]
    pixels = only_theirs.filter(["pixel_hash", "source_hash"]).melt()["value"]
    paths = blocklist.file_names(theirs if _labels_name_scans(staying, store.scans) else theirs[:0])
    parts = {"ids": ids, "plain_ids": plain_ids(ids), "pixels": pixels, "paths": paths}
    digests = {name: frozenset(blocklist.quick_digests(part.dropna())) for name, part in parts.items()}
    numbering = frozenset([store.recorded.options.patient_ids or "global"])
    withdrawn = blocklist.slowed(store.recorded.withdrawn | Withdrawn(**digests, numbering=numbering))
    scans = store_columns(blocklist.without_withdrawn_paths(staying, withdrawn, staying, known=paths))
    labels = [name for name in label_columns(scans) if not scans[name].equals(staying[name])]

    names = earlier.names[~earlier.names["patient_id"].isin(ids)]
    names["group_id"] = blocklist.renamed_groups(names["group_id"], names["group_id"].isin(ids), withdrawn)
    scans["group_id"] = groups_of(scans, names)
    for kind, role in zip(DTYPES, FILE_ROLES, strict=True):
        if (array := getattr(store, kind)) is not None and gone.any():
            change.replace(kind, (array[row] for row in np.flatnonzero(~gone)) if role in scans else ())

    record = replace(
        earlier.record,
        time=store.recorded.time if scans["day"].notna().any() else None,
        groups=names_by_patient(names),
        shares=earlier.shares(),
        withdrawn=withdrawn,
    )
    _warn_of_what_stays(store, scans, theirs, ids)
    sentence = f"Withdrew {len(ids):,} patients, with {len(theirs):,} scans."
    record = blocklist.without_patients(record, list(ids))
    change.commit(sentence, labels, scans=scans, recorded=record, origins=store.origins[~gone])
    return sentence


def _labels_name_scans(scans: pd.DataFrame, stored: pd.DataFrame) -> bool:
    """Whether any label names a `stored` scan's file. One that repeats its own path names no other."""
    names = blocklist.file_names(stored)
    for cells in blocklist.text_labels(scans).values():
        naming = cells[cells.isin(names)]
        if not all(map(str.endswith, scans["path"][naming.index], naming)):
            return True
    return False


def _warn_of_what_stays(store: Store, scans: pd.DataFrame, theirs: pd.DataFrame, ids: pd.Series) -> None:
    if others := list(scans["patient_id"][scans["pixel_hash"].isin(theirs["pixel_hash"])].unique()):
        warn(
            f"Identical pixels stay in the store as scans of {some(list(map(repr, others)))}. If those ids "
            "are the same person's, withdraw them too.",
            "identical-pixels",
        )
    others = scans["patient_id"].drop_duplicates()
    if alike := list(others[plain_ids(others).isin(plain_ids(ids))]):
        warn(
            f"The store keeps {some(list(map(repr, alike)))}. If that is the same person, withdraw them too.",
            "withdrawal-traces",
        )
    # An id such as 12 is a word of many a date or note, and the value of many a number.
    pattern, counts = id_pattern(x for x in ids if not re.fullmatch(_SHORT_ID, x.rpartition("/")[2])), {}
    for name in label_columns(scans):
        values = scans[name].dropna().unique()
        if scans[name].dtype == "str":
            counts[name] = scans[name].isin([*ids, *filter(pattern.search, values)]).sum()
        else:
            counts[name] = scans[name].isin([x for x in values if pattern.fullmatch(as_text(x))]).sum()
    if listed := some([f'"{name}" ({count:,} scans)' for name, count in counts.items() if count]):
        warn(
            f"Other patients' scans have a withdrawn id in their {listed}. Correct it with --labels.",
            "withdrawal-traces",
        )
    if id_pattern(ids).search(store.cohort):
        warn(
            f"The cohort's name, {store.cohort!r}, has a withdrawn id in it. It stays, as runs refer to it.",
            "withdrawal-traces",
        )
    files = [store.path / f"{kind}.npy" for kind in store.recorded.shapes]
    if linked := [str(file) for file in files if is_linked(file)]:
        warn(
            f"Another folder shares {some(linked)} through a link, and keeps these patients' pixels.",
            "withdrawal-traces",
        )
