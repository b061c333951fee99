"""Recognises withdrawn patients by digests, as a store must not hold their ids.

Ids are short, so a quick digest gives one away to whoever tries them all. A store therefore keeps *slow*
digests, `SALT:HEX`: scrypt of the quick digest, with a salt of that store's. Format 1 kept the quick ones.
Only those of pixels stay quick, as nobody can guess them. Since a try is slow, callers say which ids are
known to be those of other patients, and only the rest are tried.
"""

import hashlib
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache, partial

import pandas as pd

from octjax.common.progress import progress
from octjax.common.threads import in_order
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options
from octjax.ingest.tables.read import Listing
from octjax.storage.store import Store, fingerprint
from octjax.storage.store_record import StoreRecord, Withdrawn

SIMILAR_IDS_REMEDY = (
    "Pass --similar-ids same if ids that differ only in leading zeros or case mean the same, "
    "or --similar-ids different."
)
WORK = 2**14
"""scrypt's cost, with which a try takes 16 MB and some tens of milliseconds. Each salt starts with it."""
_SHOWN_FROM = 100  # digests, which take seconds


def plain_ids(ids: pd.Series) -> pd.Series:
    """Returns one spelling for 007, 7 and 7.0, or ab1 and AB1. Never change it: stores keep digests."""
    return (
        ids.str.lower()
        .str.replace("[ \u00a0]+", " ", regex=True)
        .str.replace(r"(^|/)0*(\d+?)(?:\.0)?$", r"\1\2", regex=True)
    )


def with_withdrawn(
    record: StoreRecord, ids: pd.Series, pixel_hashes: pd.Series, paths: pd.Series
) -> Withdrawn:
    """Returns the store's digests, and those of these ids, pixels and paths."""
    parts = {"ids": ids, "plain_ids": plain_ids(ids), "pixels": pixel_hashes, "paths": paths}
    digests = {name: frozenset(quick_digests(part.dropna())) for name, part in parts.items()}
    numbering = frozenset([record.options.patient_ids or "global"])
    return slowed(record.withdrawn | Withdrawn(**digests, numbering=numbering))


def slowed(withdrawn: Withdrawn) -> Withdrawn:
    """Makes any quick digests slow, by the salt that the others have or else a new one."""
    salt = min(_salts(withdrawn.ids), default=_new_salt())
    guessable = "ids", "plain_ids", "paths"
    return replace(
        withdrawn, **{name: frozenset(_slow_digests(getattr(withdrawn, name), salt)) for name in guessable}
    )


def with_slow_folders(record: StoreRecord) -> StoreRecord:
    """Makes the digests of a store's folders slow once someone has withdrawn, as one may be theirs."""
    if not (record.withdrawn.ids and record.folders):
        return record
    return replace(
        record, folders=tuple(sorted(set(_slow_digests(record.folders, _salts(record.withdrawn.ids)[0]))))
    )


def resembles_withdrawn(ids: pd.Series, withdrawn: Withdrawn) -> pd.Series:
    return find_digests(quick_digests(plain_ids(ids)), withdrawn.plain_ids).notna()


def is_withdrawn(ids: pd.Series, withdrawn: Withdrawn) -> pd.Series:
    return _stored_digests(ids, withdrawn).notna()


def _stored_digests(ids: pd.Series, withdrawn: Withdrawn) -> pd.Series:
    return find_digests(quick_digests(ids.where(resembles_withdrawn(ids, withdrawn))), withdrawn.ids)


def without_withdrawn(
    listing: Listing, withdrawn: Withdrawn, known: pd.DataFrame, options: Options
) -> Listing:
    """Returns the listed scans of other patients, with no group named for a withdrawn one.

    `known` has the `patient_id` and `group_id` of patients who have not withdrawn.
    """
    if not withdrawn.ids:
        return listing
    listed = listing.scans
    ids, per_site = listed["patient_id"], options.patient_ids == "per-site"
    forms = [ids]
    if per_site and "global" in withdrawn.numbering:
        forms.append(ids.str.partition("/")[2])
    if not per_site and "per-site" in withdrawn.numbering:
        forms.append(listed["site"] + "/" + ids)
    others = pd.concat([form.isin(known["patient_id"]) for form in forms], axis=1).any(axis=1)
    found = pd.concat([_by_id(form.mask(others), withdrawn, options) for form in forms], axis=1).any(axis=1)
    if found.any():
        warn(f"Left out {found.sum():,} scans of {ids[found].nunique():,} patients who have withdrawn.")
    scans = listed[~found].reset_index(drop=True)
    doubtful = ~scans["group_id"].isin([*known["patient_id"], *known["group_id"]])
    return replace(
        listing, scans=scans.assign(group_id=renamed_groups(scans["group_id"], doubtful, withdrawn))
    )


def _by_id(ids: pd.Series, withdrawn: Withdrawn, options: Options) -> pd.Series:
    found, alike = is_withdrawn(ids, withdrawn), resembles_withdrawn(ids, withdrawn)
    if options.similar_ids is None and (alike & ~found).any():
        examples = some([repr(patient) for patient in ids[alike & ~found].unique()])
        raise InputError(f"These ids look like those of withdrawn patients: {examples}. {SIMILAR_IDS_REMEDY}")
    return found if options.similar_ids == "different" else alike


def withdrawn_by_pixels(scans: pd.DataFrame, withdrawn: Withdrawn, known: pd.Series) -> pd.Series:
    """Returns a mask of withdrawn patients' scans, and of all the scans of a new id that has one."""
    copies = pd.Series(False, scans.index)
    for name in ("pixel_hash", "source_hash") if withdrawn.pixels else ():
        copies |= quick_digests(scans[name]).isin(withdrawn.pixels)
    ids = scans["patient_id"]
    found = copies | (ids.isin(ids[copies]) & ~ids.isin(known))
    if copies.any():
        listed = scans.loc[copies, ["path", "patient_id"]].to_numpy()
        examples = some([f"{path!r} (patient {patient!r})" for path, patient in listed])
        warn(
            f"Left out {found.sum():,} scans, as {copies.sum():,} have a withdrawn patient's pixels: "
            f"{examples}. A new id with such a scan is taken for that patient. If it is someone else, "
            "remove that scan from the source, and add the rest again."
        )
    return found


def renamed_groups(groups: pd.Series, doubtful: pd.Series, withdrawn: Withdrawn) -> pd.Series:
    """Renames those `doubtful` groups that are named for a withdrawn patient, as a twin's may be."""
    digests = _stored_digests(groups.where(doubtful), withdrawn)
    return groups.mask(digests.notna(), digests.map(_group_name, "ignore"))


def _group_name(digest: str) -> str:
    return f"group-{digest.rpartition(':')[2][:12]}"


def with_slow_digests(store: Store) -> Store:
    """Returns a store of format 1 without the quick digests of its withdrawn ids, ready to be changed."""
    before = store.recorded.withdrawn
    if not before.ids or _salts(before.ids):
        return store
    withdrawn = slowed(before)
    after = _slow_digests(before.ids, _salts(withdrawn.ids)[0])
    names = dict(zip(map(_group_name, before.ids), map(_group_name, after), strict=True))
    groups = {patient: tuple(names.get(x, x) for x in own) for patient, own in store.recorded.groups.items()}
    record = with_slow_folders(replace(store.recorded, withdrawn=withdrawn, groups=groups))
    if not store.scans["group_id"].isin(names).any():
        return replace(store, recorded=record)
    # The fingerprints cover such a group's name, and so would give the id away too.
    scans = store.scans.assign(group_id=store.scans["group_id"].replace(names))
    changes = tuple(replace(change, fingerprint_before="") for change in store.changes)
    return replace(
        store, scans=scans, recorded=replace(record, fingerprint=fingerprint(scans)), changes=changes
    )


def quick_digests(values: pd.Series) -> pd.Series:
    found = {
        value: hashlib.sha256(f"withdrawn {value}".encode()).hexdigest()[:32]
        for value in values.dropna().unique()
    }
    return values.map(found).astype("str")


def _salts(digests: Iterable[str]) -> list[str]:
    return sorted({digest.partition(":")[0] for digest in digests if ":" in digest})


def _new_salt() -> str:
    return f"{WORK}-{secrets.token_hex(16)}"


def _slow_digests(digests: Iterable[str], salt: str) -> list[str]:
    """Returns the slow digest of each quick one. One that is slow already stays as it is."""
    given, found = list(digests), []
    with progress("Checking withdrawals", len(given), quiet=len(given) < _SHOWN_FROM) as advance:
        for digest in in_order(partial(_scrypt, salt), given):
            found.append(digest)
            advance()
    return found


@lru_cache(maxsize=2**16)
def _scrypt(salt: str, digest: str) -> str:
    if ":" in digest:
        return digest
    work = int(salt.partition("-")[0])
    return f"{salt}:{hashlib.scrypt(digest.encode(), salt=salt.encode(), n=work, r=8, p=1, dklen=16).hex()}"


def find_digests(digests: pd.Series, stored: Collection[str]) -> pd.Series:
    """Returns each of these quick digests as it is `stored`, slow or quick, or else a blank."""
    tried, stored = list(digests.dropna().unique()), set(stored)
    forms = [tried, *(_slow_digests(tried, salt) for salt in _salts(stored))]
    found = {one: form for each in forms for one, form in zip(tried, each, strict=True) if form in stored}
    return digests.map(found).astype("str")
