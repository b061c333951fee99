"""Keeps withdrawn patients out of a store, its labels and its record, though it may not hold their ids.

Ids are short, so a quick digest gives one away to whoever tries them all. A store therefore keeps *slow*
digests, `SALT:HEX`: scrypt of the quick digest, with a salt of that store's. Format 1 kept the quick ones.
Only those of pixels stay quick, as nobody can guess them. Since a try is slow, callers say which ids are
known to be those of other patients, and only the rest are tried.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import pandas as pd

from octjax.common.threads import with_progress
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options
from octjax.storage.roles import label_columns
from octjax.storage.store import Store, fingerprint
from octjax.storage.store_record import SkippedRow, StoreRecord, Withdrawn

SIMILAR_IDS = (
    "Pass --similar-ids same if ids that differ only in leading zeros or case mean the same, "
    "or --similar-ids different."
)
WORK = 2**14
"""scrypt's cost, with which a try takes 16 MB and some tens of milliseconds. Each salt starts with it."""
MOST_WORDS = 12
"""The longest id that is looked for in a text. With --patient-per-image, an id is a path."""
_SHOWN_FROM = 100  # digests, which take seconds
_LIKE_A_PATH = r"\S/\S|\.[A-Za-z]\w{0,4}$"
_REMOVED = "the details were removed, as they may have named a patient who has withdrawn."
_OWN_NAME = r"(?:DataFrame|added) \d+"  # octjax numbered this source, so the number is no patient's.


def plain_ids(ids: pd.Series) -> pd.Series:
    """Returns one spelling for 007, 7 and 7.0, or ab1 and AB1. Never change it: stores keep digests."""
    spaced = ids.str.lower().str.replace("[ \u00a0]+", " ", regex=True)
    return spaced.str.replace(r"(^|/)0*(\d+?)(?:\.0)?$", r"\1\2", regex=True)


def quick_digests(values: pd.Series) -> pd.Series:
    found = {x: hashlib.sha256(f"withdrawn {x}".encode()).hexdigest()[:32] for x in values.dropna().unique()}
    return values.map(found).astype("str")


def _slow_digests(digests: Collection[str], salt: str) -> list[str]:
    """Returns the slow digest of each quick one. One that is slow already stays as it is."""
    return with_progress("Checking withdrawals", partial(_scrypt, salt), digests, len(digests) < _SHOWN_FROM)


@lru_cache(maxsize=2**16)
def _scrypt(salt: str, digest: str) -> str:
    if ":" in digest:
        return digest
    work = int(salt.partition("-")[0])
    return f"{salt}:{hashlib.scrypt(digest.encode(), salt=salt.encode(), n=work, r=8, p=1, dklen=16).hex()}"


def _salts(digests: Iterable[str]) -> list[str]:
    return sorted({digest.partition(":")[0] for digest in digests if ":" in digest})


def find_digests(digests: pd.Series, stored: Collection[str]) -> pd.Series:
    """Returns each of these quick digests as it is `stored`, slow or quick, or else a blank."""
    tried, stored = list(digests.dropna().unique()), set(stored)
    forms = [tried, *(_slow_digests(tried, salt) for salt in _salts(stored))]
    found = {one: form for each in forms for one, form in zip(tried, each, strict=True) if form in stored}
    return digests.map(found).astype("str")


def slowed(withdrawn: Withdrawn) -> Withdrawn:
    """Makes any quick digests slow, by the salt that the others have or else a new one."""
    salt = min(_salts(withdrawn.ids), default=f"{WORK}-{secrets.token_hex(16)}")
    guessable = {name: getattr(withdrawn, name) for name in ("ids", "plain_ids", "paths")}
    return replace(withdrawn, **{name: frozenset(_slow_digests(x, salt)) for name, x in guessable.items()})


def _with_slow_folders(record: StoreRecord) -> StoreRecord:
    """Makes the digests of a store's folders slow once someone has withdrawn, as one may be theirs."""
    if not (record.withdrawn.ids and record.folders):
        return record
    folders = _slow_digests(record.folders, _salts(record.withdrawn.ids)[0])
    return replace(record, folders=tuple(sorted(set(folders))))


def with_slow_digests(store: Store) -> Store:
    """Returns a store of format 1 without the quick digests of its withdrawn ids, ready to be changed."""
    before = store.recorded.withdrawn
    if not before.ids or _salts(before.ids):
        return store
    withdrawn = slowed(before)
    after = _slow_digests(before.ids, _salts(withdrawn.ids)[0])
    names = dict(zip(map(_group_name, before.ids), map(_group_name, after), strict=True))
    groups = {patient: tuple(names.get(x, x) for x in own) for patient, own in store.recorded.groups.items()}
    record = _with_slow_folders(replace(store.recorded, withdrawn=withdrawn, groups=groups))
    if not store.scans["group_id"].isin(names).any():
        return replace(store, recorded=record)
    # The fingerprints cover such a group's name, and so would give the id away too.
    scans = store.scans.assign(group_id=store.scans["group_id"].replace(names))
    changes = tuple(replace(change, fingerprint_before="") for change in store.changes)
    record = replace(record, fingerprint=fingerprint(scans))
    return replace(store, scans=scans, recorded=record, changes=changes)


def look_up(ids: pd.Series, withdrawn: Withdrawn) -> tuple[pd.Series, pd.Series]:
    """Returns the digest of each id that has withdrawn, and a mask of the ids that look like such a one."""
    alike = find_digests(quick_digests(plain_ids(ids)), withdrawn.plain_ids).notna()
    return find_digests(quick_digests(ids.where(alike)), withdrawn.ids), alike


def renamed_groups(groups: pd.Series, doubtful: pd.Series, withdrawn: Withdrawn) -> pd.Series:
    """Renames those `doubtful` groups that are named for a withdrawn patient, as a twin's may be."""
    digests = look_up(groups.where(doubtful), withdrawn)[0]
    return groups.mask(digests.notna(), digests.map(_group_name, "ignore"))


def _group_name(digest: str) -> str:
    return f"group-{digest.rpartition(':')[2][:12]}"


def without_withdrawn(
    listed: pd.DataFrame, withdrawn: Withdrawn, known: pd.DataFrame, options: Options
) -> pd.DataFrame:
    """Returns the listed scans of other patients, with no group named for a withdrawn one.

    `known` has the `patient_id` and `group_id` of patients who have not withdrawn.
    """
    if not withdrawn.ids:
        return listed
    ids, per_site = listed["patient_id"], options.patient_ids == "per-site"
    forms, found = [ids], pd.Series(False, listed.index)
    if ("global" if per_site else "per-site") in withdrawn.numbering:
        forms.append(ids.str.partition("/")[2] if per_site else listed["site"] + "/" + ids)
    others = pd.concat([form.isin(known["patient_id"]) for form in forms], axis=1).any(axis=1)
    for form in forms:
        digests, alike = look_up(form.mask(others), withdrawn)
        if options.similar_ids is None and len(doubtful := form[alike & digests.isna()].unique()):
            examples = some(list(map(repr, doubtful)))
            raise InputError(
                f"These ids look like those of withdrawn patients: {examples}. {SIMILAR_IDS}", "similar-ids"
            )
        found |= digests.notna() if options.similar_ids == "different" else alike
    if found.any():
        warn(
            f"Left out {found.sum():,} scans of {ids[found].nunique():,} patients who have withdrawn.",
            "withdrawn",
        )
    scans = listed[~found].reset_index(drop=True)
    unknown = ~scans["group_id"].isin([*known["patient_id"], *known["group_id"]])
    return scans.assign(group_id=renamed_groups(scans["group_id"], unknown, withdrawn))


def withdrawn_by_pixels(scans: pd.DataFrame, withdrawn: Withdrawn, known: pd.DataFrame) -> pd.Series:
    """Returns a mask of withdrawn patients' scans, and of all the scans of a new id that has one."""
    copies, ids = pd.Series(False, scans.index), scans["patient_id"]
    for name in ("pixel_hash", "source_hash") if withdrawn.pixels else ():
        copies |= quick_digests(scans[name]).isin(withdrawn.pixels)
    found = copies | (ids.isin(ids[copies]) & ~ids.isin(known["patient_id"]))
    if copies.any():
        listed = scans.loc[copies, ["path", "patient_id"]].to_numpy()
        examples = some([f"{path!r} (patient {patient!r})" for path, patient in listed])
        warn(
            f"Left out {found.sum():,} scans, as {copies.sum():,} have a withdrawn patient's pixels: "
            f"{examples}. A new id with such a scan is taken for that patient. If it is someone else, "
            "remove that scan from the source, and add the rest again.",
            "withdrawn",
        )
    return found


def file_names(*tables: pd.DataFrame) -> pd.Series:
    """Returns the ways in which a label may name these scans: by a path, or by any end of one."""
    paths = {path for scans in tables for path in scans["path"].dropna()}
    ends = {path[mark.end() :] for path in paths for mark in re.finditer("^|[/:]", path)}
    return pd.Series([end for end in ends if end and not end.isdecimal()], dtype="str")


def text_labels(scans: pd.DataFrame) -> dict[str, pd.Series]:
    """Returns the labels that are text, with forward slashes as paths have."""
    return {x: scans[x].str.replace("\\", "/") for x in label_columns(scans) if scans[x].dtype == "str"}


def without_withdrawn_paths(
    scans: pd.DataFrame, withdrawn: Withdrawn, stored: pd.DataFrame, *others: pd.DataFrame, known: Any = ()
) -> pd.DataFrame:
    """Blanks the labels that are a withdrawn scan's path, unless a scan in any of these tables has it too.

    Those that are `known` to be such paths need no slow digest, and nor do those that are `stored` already.
    """
    if not withdrawn.paths:
        return scans
    counts, kept, checked = {}, file_names(scans, stored, *others), text_labels(stored)
    for name, cells in text_labels(scans).items():
        paths = cells.str.contains(_LIKE_A_PATH) | cells.isin(kept).any()
        tried = cells.where(paths & ~cells.isin(kept) & ~cells.isin(checked.get(name, [])))
        found = find_digests(quick_digests(tried), withdrawn.paths).notna()
        if (found := found | (cells.isin(known) & ~cells.isin(kept))).any():
            scans, counts[name] = scans.assign(**{name: scans[name].mask(found)}), found.sum()
    if listed := some([f'"{name}" ({count:,} scans)' for name, count in counts.items()]):
        warn(f"Blanked the labels that hold the path of a withdrawn scan: {listed}.", "withdrawn")
    return scans


def redacted(record: StoreRecord, scans: pd.DataFrame, earlier: StoreRecord) -> StoreRecord:
    """Returns `record` as a withdrawal leaves it, though the store now knows those ids only by digest.

    The texts of the `earlier` record need no search. New errors of skipped rows have too many words to try,
    so they lose their details.
    """
    if not (withdrawn := record.withdrawn).ids:
        return record
    now, before = ({*x.sources, *x.added, x.options.root, x.options.labels} for x in (record, earlier))
    phrases = set()
    for text in map(str, filter(None, now - before)):
        found = list(re.finditer(r"[^\W_]+", text))
        phrases |= {text[x.start() : y.end()] for n, x in enumerate(found) for y in found[n : n + MOST_WORDS]}
    words = pd.Series(list(phrases), dtype="str")
    words = words if record.options.patient_per_image else words[~words.str.contains(r"[/\\]")]
    sites = scans["site"].dropna().unique() if "per-site" in withdrawn.numbering else []
    known, named = known_patients(scans, record), list[str]()
    for ids in (words, *(f"{site}/" + words for site in sites)):
        digests, alike = look_up(ids.mask(ids.isin(known)), withdrawn)
        named += list(ids[digests.notna() | (alike & ~words.str.isdecimal())])
    unchecked = {row.error for row in record.skipped} - {row.error for row in earlier.skipped}
    return without_patients(record, named, unchecked)


def known_patients(scans: pd.DataFrame, record: StoreRecord) -> pd.Series:
    """Returns the ids of the patients who have a scan in the store, or a row that was skipped."""
    skipped = [row.patient for row in record.skipped if row.patient is not None]
    return pd.Series([*scans["patient_id"].unique(), *skipped], dtype="str")


def without_patients(record: StoreRecord, ids: list[str], unchecked: Collection[str] = ()) -> StoreRecord:
    """Returns a record in which no skipped row, source, option or folder names these patients.

    The `unchecked` lines of skipped rows lose their details too.
    """
    names, skipped = id_pattern(ids), []
    for line, patient in record.skipped:
        # A file may be named for its patient in any way, so a row that could be anyone's loses its text.
        row = re.match(r".*?, row \d+", line)
        origin = row[0] if row and not names.search(row[0].rpartition(", row")[0]) else "A row or file"
        safe = patient is not None and line not in unchecked and not names.search(line.removeprefix(origin))
        if patient not in ids:
            skipped.append(SkippedRow(line if safe else f"{origin}: {_REMOVED}", patient))

    def hidden(text: Any) -> Any:
        named = isinstance(text, str | os.PathLike) and not re.fullmatch(_OWN_NAME, str(text))
        return names.sub("[withdrawn]", str(text)) if named else text

    options = record.options
    return replace(
        _with_slow_folders(record),
        sources=tuple(dict.fromkeys(map(hidden, record.sources))),
        added=tuple(dict.fromkeys(map(hidden, record.added))),
        options=replace(options, root=hidden(options.root), labels=hidden(options.labels)),
        skipped=tuple(dict.fromkeys(skipped)),  # A source that is added again reports its rows again.
    )


def id_pattern(patients: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for these ids in a text, with or without their site, but not inside a longer word."""
    ids = {form for patient in patients for form in (patient, patient.rpartition("/")[2]) if form}
    any_id = "|".join(map(re.escape, sorted(ids))) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?:{any_id})(?![^\W_])", re.IGNORECASE)
