"""Recognises withdrawn patients by digests, as a store must not hold their ids.

Ids are short, so a quick digest gives one away to whoever tries them all. A store therefore keeps *slow*
digests, `SALT:HEX`: scrypt of the quick digest, with a salt of that store's. Format 1 kept the quick ones.
"""

import hashlib
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import pandas as pd

from octjax.data.store import Store, fingerprint
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options
from octjax.progress import progress
from octjax.threads import in_order

_SIMILAR = (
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


@dataclass(frozen=True)
class Withdrawn:
    """Digests by which withdrawn patients are recognised, without being named.

    All are slow but those of pixels, which nobody can guess. So callers say which ids are known to be those
    of other patients, and only the rest are tried.
    """

    ids: frozenset[str] = frozenset()
    plain_ids: frozenset[str] = frozenset()
    pixels: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    numbering: frozenset[str] = frozenset()
    """Whether the ids were "global" or "per-site". A store that replaces another may number otherwise."""

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Withdrawn":
        found = {name: frozenset(found) for name, found in record.get("withdrawn", {}).items()}
        return cls(**{"numbering": _numbering(record)} | found) if found else cls()

    def record(self) -> dict[str, Any]:
        # Sorted, so that the order does not tell which digests are one patient's.
        return {"withdrawn": {name: sorted(found) for name, found in vars(self).items()}} if self.ids else {}

    def __or__(self, other: "Withdrawn") -> "Withdrawn":
        return Withdrawn(**{name: found | getattr(other, name) for name, found in vars(self).items()})

    def adding(self, ids: pd.Series, pixel_hashes: pd.Series, paths: pd.Series, store: Store) -> "Withdrawn":
        digests = (frozenset(quick(part.dropna())) for part in (ids, plain_ids(ids), pixel_hashes, paths))
        return (self | replace(Withdrawn(*digests), numbering=_numbering(store.record))).slowed()

    def slowed(self) -> "Withdrawn":
        """Returns it with any quick digests made slow, by the salt that it has or else a new one."""
        salt = min(salts(self.ids), default=new_salt())
        guessable = "ids", "plain_ids", "paths"
        return replace(self, **{name: frozenset(slow(getattr(self, name), salt)) for name in guessable})

    def hidden(self, digests: list[str]) -> list[str]:
        """Makes the digests of a store's folders slow once someone has withdrawn, as one may be theirs."""
        return sorted(set(slow(digests, salts(self.ids)[0]))) if self.ids else digests

    def resembles(self, ids: pd.Series) -> pd.Series:
        return (
            find(quick(plain_ids(ids)), self.plain_ids).notna() if self.ids else pd.Series(False, ids.index)
        )

    def has(self, ids: pd.Series) -> pd.Series:
        return self._digests(ids).notna()

    def _digests(self, ids: pd.Series) -> pd.Series:
        return find(quick(ids.where(self.resembles(ids))), self.ids)

    def left_out_of(self, listed: pd.DataFrame, known: pd.DataFrame, options: Options) -> pd.DataFrame:
        """Returns the listed scans of other patients, with no group named for a withdrawn one.

        `known` has the `patient_id` and `group_id` of patients who have not withdrawn.
        """
        if not self.ids:
            return listed
        ids, per_site = listed["patient_id"], options.patient_ids == "per-site"
        forms = [ids]
        if per_site and "global" in self.numbering:
            forms.append(ids.str.partition("/")[2])
        if not per_site and "per-site" in self.numbering:
            forms.append(listed["site"] + "/" + ids)
        others = pd.concat([form.isin(known["patient_id"]) for form in forms], axis=1).any(axis=1)
        found = pd.concat([self._by_id(form.mask(others), options) for form in forms], axis=1).any(axis=1)
        if found.any():
            warn(f"Left out {found.sum():,} scans of {ids[found].nunique():,} patients who have withdrawn.")
        scans = listed[~found].reset_index(drop=True)
        groups = scans["group_id"]
        return scans.assign(
            group_id=self.unnamed(groups, ~groups.isin([*known["patient_id"], *known["group_id"]]))
        )

    def _by_id(self, ids: pd.Series, options: Options) -> pd.Series:
        found, alike = self.has(ids), self.resembles(ids)
        if options.similar_ids is None and (alike & ~found).any():
            examples = some([repr(patient) for patient in ids[alike & ~found].unique()])
            raise InputError(f"These ids look like those of withdrawn patients: {examples}. {_SIMILAR}")
        return found if options.similar_ids == "different" else alike

    def by_pixels(self, scans: pd.DataFrame, known: pd.Series) -> pd.Series:
        """Returns a mask of withdrawn patients' scans, and of all the scans of a new id that has one."""
        copies = pd.Series(False, scans.index)
        for name in ("pixel_hash", "source_hash") if self.pixels else ():
            copies |= quick(scans[name]).isin(self.pixels)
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

    def unnamed(self, groups: pd.Series, doubtful: pd.Series) -> pd.Series:
        """Renames those `doubtful` groups that are named for a withdrawn patient, as a twin's may be."""
        digests = self._digests(groups.where(doubtful))
        return groups.mask(digests.notna(), digests.map(_group_name, "ignore"))


def _group_name(digest: str) -> str:
    return f"group-{digest.rpartition(':')[2][:12]}"


def _numbering(record: dict[str, Any]) -> frozenset[str]:
    return frozenset([record["options"]["patient_ids"] or "global"])


def with_slow_digests(store: Store) -> Store:
    """Returns a store of format 1 without the quick digests of its withdrawn ids, ready to be changed."""
    before = Withdrawn.of(store.record)
    if not before.ids or salts(before.ids):
        return store
    withdrawn, record = before.slowed(), store.record
    slowed = slow(before.ids, salts(withdrawn.ids)[0])
    names = dict(zip(map(_group_name, before.ids), map(_group_name, slowed), strict=True))
    groups = {patient: [names.get(x, x) for x in own] for patient, own in record["groups"].items()}
    folders = record["folders"] and withdrawn.hidden(record["folders"])
    record = record | withdrawn.record() | {"groups": groups, "folders": folders}
    if not store.scans["group_id"].isin(names).any():
        return replace(store, record=record)
    # The fingerprints cover such a group's name, and so would give the id away too.
    scans = store.scans.assign(group_id=store.scans["group_id"].replace(names))
    history = [change | {"fingerprint_before": ""} for change in store.history]
    return replace(store, scans=scans, record=record | {"fingerprint": fingerprint(scans)}, history=history)


def quick(values: pd.Series) -> pd.Series:
    found = {
        value: hashlib.sha256(f"withdrawn {value}".encode()).hexdigest()[:32]
        for value in values.dropna().unique()
    }
    return values.map(found).astype("str")


def salts(digests: Iterable[str]) -> list[str]:
    return sorted({digest.partition(":")[0] for digest in digests if ":" in digest})


def new_salt() -> str:
    return f"{WORK}-{secrets.token_hex(16)}"


def slow(digests: Iterable[str], salt: str) -> list[str]:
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


def find(digests: pd.Series, stored: Collection[str]) -> pd.Series:
    """Returns each of these quick digests as it is `stored`, slow or quick, or else a blank."""
    tried, stored = list(digests.dropna().unique()), set(stored)
    forms = [tried, *(slow(tried, salt) for salt in salts(stored))]
    found = {one: form for each in forms for one, form in zip(tried, each, strict=True) if form in stored}
    return digests.map(found).astype("str")
