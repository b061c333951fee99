"""`--withdraw`: removes patients from a store and from the feature cache, and keeps them out."""

import json
import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.data import feature_files
from octjax.data.feature_files import cache_keys
from octjax.data.roles import BASE_ROLES, NOT_LABELS, label_columns
from octjax.data.store import FORMAT_VERSION, RECORD_FILE, Store, is_store, open_store, read_record
from octjax.errors import EXAMPLES, InputError, some, warn
from octjax.ingest.options import Options
from octjax.ingest.sources.read import Listing
from octjax.ingest.update.blocklist import Withdrawn, plain_ids
from octjax.ingest.update.match import as_spelt_in, read_times, times_record
from octjax.ingest.update.redact import (
    naming,
    paths_in_labels,
    skipped_patients,
    unnamed_record,
    warn_of_ids_in_labels,
    without_paths,
    without_patients,
)
from octjax.ingest.update.splits import groups_of, names_record, shares_of, stored_names
from octjax.ingest.update.transaction import Change, changing
from octjax.ingest.writing import ARRAYS

logger = logging.getLogger(__name__)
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
        if (leaving := ids[ids.isin(_known(store))]).empty:
            sentence = "These patients have been withdrawn already."
            if store.record["format_version"] < FORMAT_VERSION:
                change.commit(store.scans, f"Brought the store up to format {FORMAT_VERSION}.", None)
        else:
            sentence = _remove(change, leaving, keys)
    purged += feature_files.purge(keys)
    logger.info(f"{sentence} Deleted {purged:,} files of cached features.")
    named = shlex.join(ids) if len(ids) <= EXAMPLES else "PATIENT..."
    warn(
        "Runs that learnt from these patients still name them, and their weights may remember them. Runs "
        "that tested them name them in predictions.csv. To list all those below a folder, run this in it:\n"
        f"  python -c {shlex.quote(_FIND_RUNS)} {named}\n"
        f"{feature_files.advice(keys)} The source's files, other stores, exports, embeddings and predictions "
        "are not touched, and a job that is running keeps the scans that it has opened."
    )


def _known(store: Store) -> pd.Series:
    return pd.Series([*store.scans["patient_id"].unique(), *skipped_patients(store.record)], dtype="str")


def _ids_in(store: Store, patients: list[str], similar_ids: str | None) -> pd.Series:
    """Returns the patients' ids as the store has them, and refuses any that it has never had."""
    known = _known(store)
    ids = pd.Series(patients, dtype="str", name="patient_id").str.strip().str.normalize("NFC")
    if (similar_ids or store.record["options"]["similar_ids"]) == "same":
        ids = as_spelt_in(known, ids, "same")
    unknown = ids[~ids.isin(known)]
    unknown = unknown[~Withdrawn.of(store.record).has(unknown)]
    if len(unknown):
        wanted, plain = plain_ids(unknown), plain_ids(known)
        alike = known[plain.isin(wanted) | plain.str.partition("/")[2].isin(wanted)].unique()
        hint = f"It has {some(list(map(repr, alike)))}" if len(alike) else f"Its ids are like {known[0]!r}"
        raise InputError(
            f"{store.path} has no patient {some(list(map(repr, unknown)))}, so nobody was withdrawn. {hint}."
        )
    return ids.drop_duplicates()


def _remove(change: Change, ids: pd.Series, keys: list[str]) -> str:
    store = change.store
    gone = store.scans["patient_id"].isin(ids)
    if gone.all():
        raise InputError(
            f"No patient of {store.path} would be left. Delete the store instead, and the files of its "
            f"cached features, whose names start with {' or '.join(keys)}."
        )
    scans, theirs = store.scans[~gone].reset_index(drop=True), store.scans[gone]
    hashes = [name for name in ("pixel_hash", "source_hash") if name in scans]
    only_theirs = theirs[~theirs["pixel_hash"].isin(scans["pixel_hash"])]
    pixels = pd.concat(only_theirs[name] for name in hashes)
    paths = paths_in_labels(scans, theirs)
    withdrawn = Withdrawn.of(store.record).adding(ids, pixels, paths, store)
    before, scans = scans, without_paths(scans, withdrawn, scans, known=paths)
    labels = [name for name in label_columns(scans) if not scans[name].equals(before[name])]

    names = stored_names(store).loc[lambda names: ~names["patient_id"].isin(ids)]
    names = names.assign(group_id=withdrawn.unnamed(names["group_id"], names["group_id"].isin(ids)))
    scans["group_id"] = groups_of(scans, names)
    optional = [
        name for name in NOT_LABELS if name in scans and name not in (*BASE_ROLES, *label_columns(scans))
    ]
    scans = scans.drop(columns=[name for name in optional if scans[name].isna().all()])
    for kind, role in zip(ARRAYS, ("path", "mask_path", "layers_path"), strict=True):
        if (array := getattr(store, kind)) is not None and gone.any():
            change.replace(kind, (array[row] for row in np.flatnonzero(~gone)) if role in scans else ())

    record = without_patients(store.record, list(ids)) | names_record(names) | withdrawn.record()
    record |= {"shares": shares_of(store), "cached_as": keys} | times_record(read_times(store)[~gone])
    record["folders"] = record["folders"] and withdrawn.hidden(record["folders"])
    record["time"] = record["time"] if scans["day"].notna().any() else None
    _warn_of_what_stays(store, scans, theirs, ids)
    sentence = f"Withdrew {len(ids):,} patients, with {len(theirs):,} scans."
    change.commit(scans, sentence, record, labels)
    return sentence


def _warn_of_what_stays(store: Store, scans: pd.DataFrame, theirs: pd.DataFrame, ids: pd.Series) -> None:
    if others := list(scans["patient_id"][scans["pixel_hash"].isin(theirs["pixel_hash"])].unique()):
        warn(
            f"Identical pixels stay in the store as scans of {some(list(map(repr, others)))}. If those ids "
            "are the same person's, withdraw them too."
        )
    others = scans["patient_id"].drop_duplicates()
    if alike := list(others[plain_ids(others).isin(plain_ids(ids))]):
        warn(
            f"The store keeps {some(list(map(repr, alike)))}. If that is the same person, withdraw them too."
        )
    warn_of_ids_in_labels(scans, ids)
    if naming(list(ids)).search(store.cohort):
        warn(f"The cohort's name, {store.cohort!r}, has a withdrawn id in it. It stays, as runs refer to it.")
    files = [store.path / f"{kind}.npy" for kind in store.record["shapes"]]
    if linked := [str(file) for file in files if file.is_symlink() or file.stat().st_nlink > 1]:
        warn(f"Another folder shares {some(linked)} through a link, and keeps these patients' pixels.")


class Replaced:
    """The steps of `prepare` that depend on the store at `out`, if there is one. It must be locked.

    `carried` is the store that the splits come from, whose withdrawals the `Carrier` keeps.
    """

    def __init__(self, out: Path, options: Options, carried: Store | None) -> None:
        self._out, self._options = out, options
        self._scans = pd.DataFrame(columns=["path", "patient_id", "group_id"], dtype="str")
        self._withdrawn, self._cached_as = Withdrawn(), list[str]()
        if not is_store(out := out.expanduser()):
            return
        try:
            store = open_store(out)
            record, self._scans, self._cached_as = store.record, store.scans, cache_keys(store)
        except InputError:
            record = _record_of_damaged(out)
            self._cached_as = record.get("cached_as", [])
        if carried is None or not carried.path.samefile(out):
            self._withdrawn = Withdrawn.of(record).slowed()

    def listing(self, listing: Listing) -> Listing:
        scans = self._withdrawn.left_out_of(listing.scans, self._scans, self._options)
        self._check_some(scans)
        return replace(listing, scans=scans)

    def kept(self, decoded: pd.DataFrame) -> pd.Series:
        """Returns a mask of the scans that are not a withdrawn patient's under another id."""
        kept = ~self._withdrawn.by_pixels(decoded, self._scans["patient_id"])
        self._check_some(decoded[kept])
        return kept

    def finish(self, scans: pd.DataFrame, record: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Returns the new store's table and record, which name nobody who has withdrawn."""
        record = record | {"cached_as": self._cached_as} | (Withdrawn.of(record) | self._withdrawn).record()
        return without_paths(scans, self._withdrawn, self._scans), unnamed_record(record, scans)

    def _check_some(self, scans: pd.DataFrame) -> None:
        if scans.empty and self._withdrawn.ids:
            raise InputError(
                f"Every patient of the source has withdrawn from {self._out}. If these are other people, "
                "choose another --out."
            )


def _record_of_damaged(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(read_record(path))
        if record["format_version"] <= FORMAT_VERSION:
            return record
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{path / RECORD_FILE} is damaged or of a later octjax, so who has withdrawn from that store is "
        "unknown, and they could come back. Choose another --out, and withdraw them there again."
    )
