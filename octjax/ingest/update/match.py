"""Tells which listed scans a store has already, so that a whole manifest can be given again.

A row with a stored scan's path, frame, patient, eye and day is that scan, and is not decoded, unless its file
may be another one. Any other row is decoded, and then recognised by its patient and pixels.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.errors import InputError, some, warn
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.tables.opening import Sources
from octjax.ingest.tables.read import Listing
from octjax.ingest.update.blocklist import find_digests
from octjax.ingest.update.transaction import SPACING_AGREES_WITHIN
from octjax.storage.roles import FILE_ROLES, SPACING_ROLES, protocols, source_paths, source_slices
from octjax.storage.store import Store

_VISIT = ["patient_id", "eye", "day"]
_FILE = ["path", "frame", *_VISIT]
MOST_DECODED = 100


class ScanMatcher:
    """Finds the store's row of each listed scan that it has. A stored scan answers for one listed scan."""

    def __init__(self, store: Store, listing: Listing) -> None:
        self._store, self._listing, self._options = store, listing, listing.options
        self._stored = _keys(store.scans, store.origins["source_path"])
        self._keys = _keys(listing.scans, source_paths(listing.scans, listing.names))
        self.rows = pd.Series(dtype="int64")
        """The store's row, by the listed row."""
        self.archived = pd.Index([], "int64")
        """The listed rows whose volumes are stored, but whose files are gone."""
        self.read_at = store.origins["read_at"].to_numpy(copy=True)
        """When each stored scan's file was last seen to hold its pixels."""

    def by_path(self) -> None:
        """Recognises the rows that are listed as they were stored."""
        listed, record = self._listing.scans, self._store.recorded
        # Each month's folder may have its own 1.png. The first release kept only the folder's name.
        moved = find_digests(folder_digests(listed, self._listing.names), record.folders or ()).isna()
        if record.folders is None:
            moved &= listed["day"].isna() & (self._listing.cohort != record.cohort)
        modified = listed["_file"].map(_modified, "ignore").astype(float)

        found = self._match(self._keys, _FILE)
        touched = modified[found.index] > self.read_at[found.to_numpy()]
        doubtful = (moved[found.index] | touched) & (modified[found.index] > 0)
        read = decode_scans(listed.loc[found.index[doubtful]], self._options)["pixel_hash"]
        same = read == self._store.scans["pixel_hash"][found[read.index]].set_axis(read.index)
        same = same.reindex(found.index)  # missing where it was not read
        self.read_at[found[same.eq(True) & ~moved[found.index]].to_numpy()] = self._listing.began
        if paths := list(listed["path"][found.index][same.eq(False) & ~moved[found.index]]):
            fault = (
                f"{len(paths):,} files have changed since they were stored ({some(paths)}). If they are new "
                "scans, give them names or dates of their own."
            )
            _stop_at_edit(fault, self._store, self._options)
        dated = listed["day"][found.index].notna()
        self.rows = found[~moved[found.index] | same.eq(True) | (same.isna() & dated)]

        # A file that has since been archived has no header to give its frames, patient or date.
        gone = self._keys[(modified == 0) & ~moved].drop(self.rows.index, errors="ignore")
        pairs = gone.reset_index(names="row").merge(self._stored, on="path", suffixes=("", "_stored"))
        for role in _VISIT:
            pairs = pairs[pairs[role].isna() | (pairs[role] == pairs[f"{role}_stored"])]
        self.archived = pd.Index(pairs["row"].unique())

    def by_pixels(self, decoded: pd.DataFrame) -> None:
        """Recognises the files that have moved, and those whose eye or day the source has since changed."""
        keys = self._keys.loc[decoded.index].assign(pixel_hash=decoded["pixel_hash"])
        self.rows = pd.concat([self.rows, self._match(keys, ["pixel_hash", *_VISIT])])
        edited = self._match(keys, ["pixel_hash", "path", "patient_id"])
        self.rows = pd.concat([self.rows, edited])
        if paths := list(decoded["path"][edited.index]):
            fault = f"{len(paths):,} scans are stored with another eye or time: {some(paths)}."
            _stop_at_edit(fault, self._store, self._options)

        # One file may serve two patients. But a source that lists the store again has changed these ids.
        renamed = self._match(keys, ["pixel_hash", "path"])
        if len(renamed) and (len(self.rows) or len(renamed) == len(decoded) > 1):
            was = self._store.scans["patient_id"][renamed.to_numpy()]
            now = decoded.loc[renamed.index, ["path", "patient_id"]].to_numpy()
            examples = [f"{path!r} ({old!r}, not {new!r})" for old, (path, new) in zip(was, now, strict=True)]
            raise InputError(
                f"{len(renamed):,} scans are stored as another patient's: {some(examples)}. Mend the source, "
                f"or correct the store by preparing the source again with --splits-from {self._store.path}.",
                "other-patient",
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
    stored, roles = store.scans.loc[listed.index], ["split", "site", "mask_path", "layers_path", "protocol"]
    old, new = (
        x.reindex(columns=roles).astype("str").assign(slice=source_slices(x)) for x in (stored, listed)
    )
    edited = new.notna() & (old != new)
    # A mask's path may be written from another folder, so only a new one counts. A blank protocol is filled.
    edited[["mask_path", "layers_path"]] &= old[["mask_path", "layers_path"]].isna()
    edited["protocol"] &= protocols(stored).notna()
    edited["spacing"] = _other_spacing(stored, listed, options)
    for role, rows in edited.items():
        if paths := list(stored["path"][rows]):
            fault = f"The source has a new {role} for {len(paths):,} stored scans ({some(paths)})."
            if role == "split":
                warn(f"{fault} It is ignored, as nobody may change split.", "kept-splits")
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
    decoded = decode_scans(listed.loc[rows], options)
    if options.spacing_um:  # All stored pixels have that spacing, and another source's shows in the picture.
        same = (decoded["pixel_hash"] == stored["pixel_hash"][decoded.index]).to_numpy()
    else:
        now = decoded[list(SPACING_ROLES)]
        same = np.isclose(now, old.loc[decoded.index], rtol=SPACING_AGREES_WITHIN).all(axis=1)
    return kinds.isin(kinds[decoded.index[~same]]).reindex(listed.index, fill_value=False)


def folder_digests(scans: pd.DataFrame, sources: list[str]) -> pd.Series:
    """Returns a digest of the folder where each row's path starts, whose name might be a patient's."""
    listed = scans.dropna(subset=["_file", "path"])
    ends = (path.removeprefix("./").lstrip("/") for path in source_paths(listed, sources).tolist())
    pairs = zip(listed["_file"].tolist(), ends, strict=True)
    starts = [file.removesuffix(end) if file.endswith(end) else "/" for file, end in pairs]
    found = {start: hashlib.sha256(os.fsencode(Path(start).resolve())).hexdigest() for start in set(starts)}
    return pd.Series([found[start][:16] for start in starts], listed.index, "str").reindex(scans.index)


def with_site_in_paths(store: Store, scans: pd.DataFrame, sources: Sources) -> pd.DataFrame:
    """Gives the paths of a single site its name, if the store's have theirs, as those of several sites do."""
    if not isinstance(sources, Mapping) or len(sources) > 1:
        return scans
    named = store.scans["path"].str.partition(":")[0] == store.scans["site"]
    return _prefixed(scans, pd.Series(True, scans.index), str(*sources)) if named.any() else scans


def with_own_paths(store: Store, new: pd.DataFrame, sources: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Renames the new scans whose path is that of another scan. Returns them, and any name put in front."""
    ours, theirs = (_keys(side, side["path"])[["path", "frame", "pixel_hash"]] for side in (new, store.scans))
    same_name = ours.merge(theirs[["path", "frame"]].drop_duplicates())
    others = same_name.merge(theirs.drop_duplicates(), how="left_anti")
    if not (taken := new["path"].isin(others["path"])).any():
        return new, []
    unused = len(sources) == 1 and sources[0] not in (*store.recorded.sources, *store.recorded.added)
    name = sources[0] if unused else f"added {len(store.changes) + 1}"
    warn(
        f"{taken.sum():,} new scans have the path of another scan in the store "
        f"({some(list(new['path'][taken]))}), so theirs now start with {name + ':'!r}. A table that labels "
        "scans by path must have that too.",
        "same-path",
    )
    return _prefixed(new, taken, name), [name]


def _prefixed(scans: pd.DataFrame, rows: pd.Series, name: str) -> pd.DataFrame:
    own_patient = rows & (scans["patient_id"] == scans["path"])  # as with --patient-per-image
    masks = {role: rows for role in FILE_ROLES if role in scans} | {"patient_id": own_patient}
    return scans.assign(
        **{role: scans[role].mask(mask, f"{name}:" + scans[role]) for role, mask in masks.items()}
    )
