"""`--withdraw`: removes patients from a store and from the feature cache, and keeps them out."""

import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.errors import EXAMPLES, InputError, some, warn
from octjax.ingest.options import Options
from octjax.ingest.tables.read import Listing
from octjax.ingest.update.blocklist import (
    is_withdrawn,
    plain_ids,
    renamed_groups,
    slowed,
    with_withdrawn,
    withdrawn_by_pixels,
    without_withdrawn,
)
from octjax.ingest.update.match import as_spelt_in
from octjax.ingest.update.redact import (
    id_pattern,
    known_patients,
    paths_in_labels,
    warn_of_ids_in_labels,
    without_patients,
    without_withdrawn_paths,
)
from octjax.ingest.update.splits import groups_of, names_by_patient, shares_of, stored_names
from octjax.ingest.update.transaction import Change, changing
from octjax.ingest.writing import ARRAYS
from octjax.storage import feature_files
from octjax.storage.roles import BASE_ROLES, NOT_LABELS, label_columns
from octjax.storage.store import RECORD_FILE, Store, open_store, read_record
from octjax.storage.store_record import FORMAT_VERSION, Withdrawn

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
        if (leaving := ids[ids.isin(known_patients(store.scans, store.recorded))]).empty:
            sentence = "These patients have been withdrawn already."
            if store.recorded.format_version < FORMAT_VERSION:
                change.commit(store.scans, f"Brought the store up to format {FORMAT_VERSION}.")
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


def _ids_in(store: Store, patients: list[str], similar_ids: str | None) -> pd.Series:
    """Returns the patients' ids as the store has them, and refuses any that it has never had."""
    known = known_patients(store.scans, store.recorded)
    ids = pd.Series(patients, dtype="str", name="patient_id").str.strip().str.normalize("NFC")
    if (similar_ids or store.recorded.options.similar_ids) == "same":
        ids = as_spelt_in(known, ids, "same")
    unknown = ids[~ids.isin(known)]
    unknown = unknown[~is_withdrawn(unknown, store.recorded.withdrawn)]
    if len(unknown):
        wanted, plain = plain_ids(unknown), plain_ids(known)
        alike = known[plain.isin(wanted) | plain.str.partition("/")[2].isin(wanted)].unique()
        hint = f"It has {some(list(map(repr, alike)))}" if len(alike) else f"Its ids are like {known[0]!r}"
        raise InputError(
            f"{store.path} has no patient {some(list(map(repr, unknown)))}, so nobody was withdrawn. {hint}."
        )
    return ids.drop_duplicates()


def _remove(change: Change, ids: pd.Series, keys: tuple[str, ...]) -> str:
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
    withdrawn = with_withdrawn(store.recorded, ids, pixels, paths)
    before, scans = scans, without_withdrawn_paths(scans, withdrawn, scans, known=paths)
    labels = [name for name in label_columns(scans) if not scans[name].equals(before[name])]

    names = stored_names(store).loc[lambda names: ~names["patient_id"].isin(ids)]
    names = names.assign(group_id=renamed_groups(names["group_id"], names["group_id"].isin(ids), withdrawn))
    scans["group_id"] = groups_of(scans, names)
    optional = [
        name for name in NOT_LABELS if name in scans and name not in (*BASE_ROLES, *label_columns(scans))
    ]
    scans = scans.drop(columns=[name for name in optional if scans[name].isna().all()])
    for kind, role in zip(ARRAYS, ("path", "mask_path", "layers_path"), strict=True):
        if (array := getattr(store, kind)) is not None and gone.any():
            change.replace(kind, (array[row] for row in np.flatnonzero(~gone)) if role in scans else ())

    record = replace(
        store.recorded,
        time=store.recorded.time if scans["day"].notna().any() else None,
        groups=names_by_patient(names),
        shares=shares_of(store),
        cached_as=keys,
        withdrawn=withdrawn,
    )
    _warn_of_what_stays(store, scans, theirs, ids)
    sentence = f"Withdrew {len(ids):,} patients, with {len(theirs):,} scans."
    change.commit(scans, sentence, labels, without_patients(record, list(ids)), store.origins[~gone])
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
    if id_pattern(list(ids)).search(store.cohort):
        warn(f"The cohort's name, {store.cohort!r}, has a withdrawn id in it. It stays, as runs refer to it.")
    files = [store.path / f"{kind}.npy" for kind in store.recorded.shapes]
    if linked := [str(file) for file in files if file.is_symlink() or file.stat().st_nlink > 1]:
        warn(f"Another folder shares {some(linked)} through a link, and keeps these patients' pixels.")


@dataclass(frozen=True)
class Exclusion:
    """Keeps those who withdrew from a store out of a new one that replaces it or takes its splits."""

    path: Path
    withdrawn: Withdrawn
    scans: pd.DataFrame
    names: pd.DataFrame
    """The `patient_id` and `group_id` of those who have not withdrawn from it."""
    remedy: str = ""

    def listing(self, listing: Listing, options: Options) -> Listing:
        listing = without_withdrawn(listing, self.withdrawn, self.names, options)
        self._check_some(listing.scans)
        return listing

    def kept(self, decoded: pd.DataFrame) -> pd.Series:
        """Returns a mask of the scans that are not a withdrawn patient's under another id."""
        kept = ~withdrawn_by_pixels(decoded, self.withdrawn, self.names["patient_id"])
        self._check_some(decoded[kept])
        return kept

    def _check_some(self, scans: pd.DataFrame) -> None:
        if scans.empty and self.withdrawn.ids:
            raise InputError(f"Every patient of the source has withdrawn from {self.path}.{self.remedy}")


def read_replaced(out: Path) -> tuple[Exclusion, tuple[str, ...]]:
    """Returns who must stay out of the store that replaces the one at `out`, and that one's cache keys."""
    try:
        store = open_store(out)
        record, scans, keys = store.recorded, store.scans, feature_files.cache_keys(store)
    except InputError:
        try:
            record = read_record(out.expanduser())
        except InputError:
            raise InputError(
                f"{out / RECORD_FILE} is damaged or of a later octjax, so who has withdrawn from that store "
                "is unknown, and they could come back. Choose another --out, and withdraw them there again."
            ) from None
        scans, keys = pd.DataFrame(columns=["path", "patient_id", "group_id"], dtype="str"), record.cached_as
    remedy = " If these are other people, choose another --out."
    return Exclusion(out, slowed(record.withdrawn), scans, scans, remedy), keys
