"""Tells which listed scans and patients a store has already, so that a whole manifest can be given again.

A row with a stored scan's path, frame, patient, eye and day is that scan, and is not decoded, unless its file
may be another one. Any other row is decoded, and then recognised by its patient and pixels.
"""

import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.common.text import single_spaced
from octjax.errors import InputError, some, warn
from octjax.ingest.checks.problems import Problems
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.tables.opening import Sources
from octjax.ingest.tables.read import Listing
from octjax.ingest.update.blocklist import SIMILAR_IDS_REMEDY, find_digests, plain_ids
from octjax.ingest.writing import SPACING_AGREES_WITHIN
from octjax.storage.roles import FILE_ROLES, SPACING_ROLES, protocols, source_paths, source_slices
from octjax.storage.store import Store

_VISIT = ["patient_id", "eye", "day"]
_FILE = ["path", "frame", *_VISIT]
MOST_DECODED = 100


class ScanMatcher:
    """Finds the store's row of each listed scan that it has. A stored scan answers for one listed scan."""

    def __init__(self, store: Store, listed: pd.DataFrame, listing: Listing) -> None:
        self._store, self._listed, self._listing = store, listed, listing
        self._stored = _keys(store.scans, store.origins["source_path"])
        self._keys = _keys(listed, source_paths(listed, listing.names))
        self.rows = pd.Series(dtype="int64")
        """The store's row, by the listed row."""
        self.archived = pd.Index([], "int64")
        """The listed rows whose volumes are stored, but whose files are gone."""
        self.began, self.read_at = time.time(), store.origins["read_at"].to_numpy(copy=True)
        """When this reading began, and when each stored scan's file was last seen to hold its pixels."""

    def by_path(self, options: Options) -> None:
        """Recognises the rows that are listed as they were stored."""
        listed, record = self._listed, self._store.recorded
        # Each month's folder may have its own 1.png. The first release kept only the folder's name.
        moved = find_digests(folder_digests(listed, self._listing.names), record.folders or ()).isna()
        if record.folders is None:
            moved &= listed["day"].isna() & (self._listing.cohort != record.cohort)
        modified = listed["_file"].map(_modified, "ignore").astype(float)

        found = self._match(self._keys, _FILE)
        touched = modified[found.index] > self.read_at[found.to_numpy()]
        doubtful = (moved[found.index] | touched) & (modified[found.index] > 0)
        same = self._same(found[doubtful], options).reindex(found.index)  # missing where it was not read
        self.read_at[found[same.eq(True) & ~moved[found.index]].to_numpy()] = self.began
        if paths := list(listed["path"][found.index][same.eq(False) & ~moved[found.index]]):
            fault = (
                f"{len(paths):,} files have changed since they were stored ({some(paths)}). If they are new "
                "scans, give them names or dates of their own."
            )
            _stop_at_edit(fault, self._store, options)
        dated = listed["day"][found.index].notna()
        self.rows = found[~moved[found.index] | same.eq(True) | (same.isna() & dated)]

        # A file that has since been archived has no header to give its frames, patient or date.
        gone = self._keys[(modified == 0) & ~moved].drop(self.rows.index, errors="ignore")
        pairs = gone.reset_index(names="row").merge(self._stored, on="path", suffixes=("", "_stored"))
        for role in _VISIT:
            pairs = pairs[pairs[role].isna() | (pairs[role] == pairs[f"{role}_stored"])]
        self.archived = pd.Index(pairs["row"].unique())

    def by_pixels(self, decoded: pd.DataFrame, options: Options) -> None:
        """Recognises the files that have moved, and those whose eye or day the source has since changed."""
        keys = self._keys.loc[decoded.index].assign(pixel_hash=decoded["pixel_hash"])
        self.rows = pd.concat([self.rows, self._match(keys, ["pixel_hash", *_VISIT])])
        edited = self._match(keys, ["pixel_hash", "path", "patient_id"])
        self.rows = pd.concat([self.rows, edited])
        if paths := list(decoded["path"][edited.index]):
            fault = f"{len(paths):,} scans are stored with another eye or time: {some(paths)}."
            _stop_at_edit(fault, self._store, options)

        # One file may serve two patients. But a source that lists the store again has changed these ids.
        renamed = self._match(keys, ["pixel_hash", "path"])
        if len(renamed) and (len(self.rows) or len(renamed) == len(decoded) > 1):
            was = self._store.scans["patient_id"][renamed.to_numpy()]
            now = decoded.loc[renamed.index, ["path", "patient_id"]].to_numpy()
            examples = [f"{path!r} ({old!r}, not {new!r})" for old, (path, new) in zip(was, now, strict=True)]
            raise InputError(
                f"{len(renamed):,} scans are stored as another patient's: {some(examples)}. Mend the source, "
                f"or correct the store by preparing the source again with --splits-from {self._store.path}."
            )

    def _match(self, keys: pd.DataFrame, on: list[str]) -> pd.Series:
        free = (
            keys.drop(self.rows.index, errors="ignore"),
            self._stored.drop(self.rows.to_numpy(), errors="ignore"),
        )
        # Numbering the repeats pairs them off one to one.
        left, right = (
            side[on].assign(repeat=side.groupby(on, dropna=False).cumcount(), row=side.index) for side in free
        )
        pairs = left.merge(right, on=[*on, "repeat"])
        return pd.Series(pairs["row_y"].to_numpy(), pairs["row_x"].to_numpy(), "int64")

    def _same(self, rows: pd.Series, options: Options) -> pd.Series:
        """Whether each of these listed rows, if it can be read, has the pixels of its row in the store."""
        if rows.empty:
            return pd.Series(dtype=bool)
        listed = self._listed.loc[rows.index].reset_index(drop=True)
        decoded = decode_scans(listed, options, Problems(), keep=lambda _: None)
        read = rows.iloc[decoded.index]
        stored = self._store.scans["pixel_hash"].to_numpy()[read.to_numpy()]
        return pd.Series(decoded["pixel_hash"].to_numpy() == stored, read.index)


def _keys(scans: pd.DataFrame, paths: pd.Series) -> pd.DataFrame:
    keys = scans.reindex(columns=[*_FILE, "pixel_hash"]).assign(path=paths)
    # With --patient-per-image the id is the path, and has the same name in front.
    keys["patient_id"] = keys["patient_id"].mask(scans["patient_id"] == scans["path"], keys["path"])
    return keys.astype({"frame": float, "day": float, "eye": "str", "pixel_hash": "str"})


def _modified(file: str) -> float:
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of many files is slow)
    except OSError:
        return 0.0
    return max(status.st_mtime, status.st_ctime)  # A copy may keep its original's mtime, but not its ctime.


def check_edited_roles(store: Store, listed: pd.DataFrame, options: Options) -> None:
    """Stops if `listed`, which is indexed by the store's rows, would change a role of a stored scan."""
    stored = store.scans.loc[listed.index]

    def differs(old: pd.Series, new: pd.Series) -> pd.Series:
        return new.notna() & (old != new)

    edited = {role: differs(stored[role], listed[role]) for role in ("split", "site")}
    for role in ("mask_path", "layers_path"):
        if role in listed:  # Its path may be written from another folder, so only a new one counts.
            edited[role] = listed[role].notna() & stored.reindex(columns=[role])[role].isna()
    if "protocol" in listed:  # A blank one is filled in.
        edited["protocol"] = differs(protocols(stored), listed["protocol"]) & protocols(stored).notna()
    edited["slice"] = differs(source_slices(stored), source_slices(listed))
    edited["spacing"] = _other_spacing(stored, listed, options)
    for role, rows in edited.items():
        if paths := list(stored["path"][rows]):
            fault = f"The source has a new {role} for {len(paths):,} stored scans ({some(paths)})."
            if role == "split":
                warn(f"{fault} It is ignored, as nobody may change split.")
            else:
                _stop_at_edit(fault, store, options)


def _stop_at_edit(fault: str, store: Store, options: Options) -> None:
    remedy = f"To correct the store, prepare the source again with --splits-from {store.path}."
    options.stop_unless_accepted("stored-scans", f"{fault} {remedy}", "the store is right")


def _other_spacing(stored: pd.DataFrame, listed: pd.DataFrame, options: Options) -> pd.Series:
    """A store has the spacing of resized pixels, so one file is decoded for each ratio of the two."""
    given = listed.reindex(columns=SPACING_ROLES).astype(float).dropna()
    if given.empty:
        return pd.Series(False, listed.index)
    old = stored.reindex(columns=SPACING_ROLES).astype(float).loc[given.index]
    kinds = (old / given).round(6).groupby(list(SPACING_ROLES), dropna=False).ngroup()
    rows = kinds[kinds.isin(kinds.value_counts().index[:MOST_DECODED])].drop_duplicates().index
    decoded = decode_scans(listed.loc[rows].reset_index(drop=True), options, Problems(), keep=lambda _: None)
    decoded = decoded.set_axis(rows[decoded.index])
    if options.spacing_um:  # All stored pixels have that spacing, and another source's shows in the picture.
        same = (decoded["pixel_hash"] == stored["pixel_hash"][decoded.index]).to_numpy()
    else:
        now = decoded[list(SPACING_ROLES)]
        same = np.isclose(now, old.loc[decoded.index], rtol=SPACING_AGREES_WITHIN).all(axis=1)
    return kinds.isin(kinds[decoded.index[~same]]).reindex(listed.index, fill_value=False)


def match_patients(store: Store, names: pd.DataFrame, listing: Listing, options: Options) -> Listing:
    """Spells the listed ids as the store and its `names` do. It refuses ids that may be other people's."""
    scans = listing.scans.reset_index(drop=True)
    for role in ("patient_id", "group_id"):
        scans[role] = as_spelt_in(names[role], scans[role], options.similar_ids)

    if options.patient_ids is None:
        ours, theirs = (
            side[["patient_id", "site"]].dropna().drop_duplicates() for side in (store.scans, scans)
        )
        both = ours.merge(theirs, on="patient_id")
        if len(both := both[single_spaced(both["site_x"]) != single_spaced(both["site_y"])]):
            examples = some([f"{patient!r} ({old!r} and {new!r})" for patient, old, new in both.to_numpy()])
            raise InputError(
                f"These ids have one site in {store.path} and another in the source: {examples}. Pass "
                "--patient-ids global if an id is one person at every site. If each site numbers its own, "
                f"prepare all the sources with --patient-ids per-site --splits-from {store.path}."
            )
    per_site = store.recorded.options.patient_ids == "per-site"
    if per_site and scans["site"].isna().any() and store.scans["site"].notna().all():
        raise InputError(
            f"Each site of {store.path} numbers its own patients, so every scan needs its site. Add a "
            "column `site`, or give the source as SITE=SOURCE."
        )
    return replace(listing, scans=scans)


def as_spelt_in(known: pd.Series, ids: pd.Series, similar_ids: str | None) -> pd.Series:
    """Refuses, joins or keeps apart the ids that are not `known` ones, but look like them."""
    if similar_ids == "different":
        return ids
    known = known.drop_duplicates()
    others = ids.dropna().drop_duplicates().loc[lambda found: ~found.isin(known)]
    twins = plain_ids(others).map(dict(zip(plain_ids(known), known, strict=True))).dropna()
    spelling = dict(zip(others[twins.index], twins, strict=True))
    if spelling and similar_ids is None:
        examples = some([f"{new!r} and {old!r}" for new, old in spelling.items()], "; ")
        raise InputError(
            f"The source and the store spell a {ids.name} differently: {examples}. {SIMILAR_IDS_REMEDY}"
        )
    return ids.replace(spelling)


def folder_digests(scans: pd.DataFrame, sources: list[str]) -> pd.Series:
    """Returns a digest of the folder where each row's path starts, whose name might be a patient's."""
    listed = scans.dropna(subset=["_file", "path"])
    pairs = zip(listed["_file"].tolist(), source_paths(listed, sources).tolist(), strict=True)
    starts = pd.Series([_start(file, path) for file, path in pairs], listed.index, "str")
    found = {
        start: hashlib.sha256(os.fsencode(Path(start).resolve())).hexdigest() for start in starts.unique()
    }
    return starts.map(found).astype("str").str[:16].reindex(scans.index)


def _start(file: str, path: str) -> str:
    path = path.removeprefix("./").lstrip("/")
    return file.removesuffix(path) if file.endswith(path) else "/"


def with_site_in_paths(store: Store, listing: Listing, sources: Sources) -> Listing:
    """Gives the paths of a single site its name, if the store's have theirs, as those of several sites do."""
    if not isinstance(sources, Mapping) or len(sources) > 1:
        return listing
    if not (store.scans["path"].str.partition(":")[0] == store.scans["site"]).any():
        return listing
    scans = listing.scans
    return replace(listing, scans=_prefixed(scans, pd.Series(True, scans.index), str(*sources)))


def with_own_paths(store: Store, new: pd.DataFrame, sources: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Renames the new scans whose path is that of another scan. Returns them, and any name put in front."""

    def stored(on: list[str]) -> pd.Series:
        ours, theirs = (side.reindex(columns=on).fillna({"frame": -1}) for side in (new, store.scans))
        return pd.Series(pd.MultiIndex.from_frame(ours).isin(pd.MultiIndex.from_frame(theirs)), new.index)

    if not store.scans["path"].isin(new["path"]).any():
        return new, []
    taken = new["path"].isin(
        new["path"][stored(["path", "frame"]) & ~stored(["path", "frame", "pixel_hash"])]
    )
    if not taken.any():
        return new, []
    unused = len(sources) == 1 and sources[0] not in (*store.recorded.sources, *store.recorded.added)
    name = sources[0] if unused else f"added {len(store.changes) + 1}"
    warn(
        f"{taken.sum():,} new scans have the path of another scan in the store "
        f"({some(list(new['path'][taken]))}), so theirs now start with {name + ':'!r}. A table that labels "
        "scans by path must have that too."
    )
    return _prefixed(new, taken, name), [name]


def _prefixed(scans: pd.DataFrame, rows: pd.Series, name: str) -> pd.DataFrame:
    own_patient = rows & (scans["patient_id"] == scans["path"])  # as with --patient-per-image
    masks = {role: rows for role in FILE_ROLES if role in scans} | {"patient_id": own_patient}
    return scans.assign(
        **{role: scans[role].mask(mask, f"{name}:" + scans[role]) for role, mask in masks.items()}
    )
