"""Tells which listed scans a store has already, so that a whole manifest can be given again.

A row with a stored scan's path, frame, patient, eye and day is that scan, and is not decoded, unless its file
may be another one. Any other row is decoded, and then recognised by its patient and pixels.
"""

import os
import time

import pandas as pd

from octjax.data.store import Store
from octjax.errors import InputError, some
from octjax.ingest.changes.digests import find
from octjax.ingest.changes.edited_roles import stop_at_edit
from octjax.ingest.changes.paths import bare_paths, folders, source_names
from octjax.ingest.changes.read_times import read_times
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.sources.read import Listing

_VISIT = ["patient_id", "eye", "day"]
_FILE = ["path", "frame", *_VISIT]


class Recogniser:
    """Finds the store's row of each listed scan that it has. A stored scan answers for one listed scan."""

    def __init__(self, store: Store, listed: pd.DataFrame, listing: Listing) -> None:
        self._store, self._listed, self._listing = store, listed, listing
        self._stored, self._keys = _keys(store.scans, source_names(store)), _keys(listed, listing.names)
        self.rows = pd.Series(dtype="int64")
        """The store's row, by the listed row."""
        self.archived = pd.Index([], "int64")
        """The listed rows whose volumes are stored, but whose files are gone."""
        self.began, self.read_at = time.time(), read_times(store)
        """When this reading began, and when each stored scan's file was last seen to hold its pixels."""

    def by_path(self, options: Options) -> None:
        """Recognises the rows that are listed as they were stored."""
        listed, record = self._listed, self._store.record
        # Each month's folder may have its own 1.png. The first release kept only the folder's name.
        moved = find(folders(listed, self._listing.names), record["folders"] or []).isna()
        if record["folders"] is None:
            moved &= listed["day"].isna() & (self._listing.cohort != record["cohort"])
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
            stop_at_edit(fault, self._store, options)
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
            stop_at_edit(fault, self._store, options)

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


def _keys(scans: pd.DataFrame, sources: list[str]) -> pd.DataFrame:
    keys = scans.reindex(columns=[*_FILE, "pixel_hash"]).assign(path=bare_paths(scans, sources))
    # With --patient-per-image the id is the path, and has the same name in front.
    keys["patient_id"] = keys["patient_id"].mask(scans["patient_id"] == scans["path"], keys["path"])
    return keys.astype({"frame": float, "day": float, "eye": "str", "pixel_hash": "str"})


def _modified(file: str) -> float:
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of many files is slow)
    except OSError:
        return 0.0
    return max(status.st_mtime, status.st_ctime)  # A copy may keep its original's mtime, but not its ctime.
