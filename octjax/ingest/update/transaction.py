"""Changes a store whole or not at all, while other processes read it.

New files are written to the store's .change/ folder, and the change takes effect when its history appears
there (see `storage/store.py`). No byte that a reader may have mapped is overwritten: an array is either
replaced by another file, or grows at its end. The next writer finishes or undoes what a killed one left.
"""

import datetime
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.common.files import sync, write_whole
from octjax.ingest.staging import workspace
from octjax.ingest.update.blocklist import with_slow_digests
from octjax.ingest.writing import ARRAYS, array_header, write_array, write_record, write_tables
from octjax.storage.checked_rows import row_checksum, row_checksums
from octjax.storage.store import (
    CHANGE_FOLDER,
    HISTORY_FILE,
    RECORD_FILE,
    SCANS_FILE,
    TABLE_FILES,
    open_store,
    read_record,
)
from octjax.storage.store_record import HistoryEntry, StoreRecord


class Change:
    """A change to `store` that is being written. Nobody sees any of it before `commit`."""

    def __init__(self, path: Path) -> None:
        self.store = with_slow_digests(open_store(path))
        self._folder = path / CHANGE_FOLDER
        self._shapes = dict(self.store.recorded.shapes)
        self._written: dict[str, list[int]] = {}  # the checksums of the arrays that change
        self.scratch = self._folder / "scratch"
        self.scratch.mkdir(parents=True)
        shutil.copymode(path, self._folder)

    def replace(self, kind: str, rows: Iterable[np.ndarray | None]) -> None:
        """Gives the array `kind` these rows. If all are None, the store no longer has that array."""
        self._shapes.pop(kind, None)
        shape, self._written[kind] = write_array(self._folder / f"{kind}.npy", rows)
        if shape:
            self._shapes[kind] = shape

    def append(self, kind: str, rows: Iterable[np.ndarray]) -> None:
        old, file = getattr(self.store, kind), self.store.path / f"{kind}.npy"
        # A linked file is another folder's too, such as a backup's, which must stay as it is.
        if (
            file.is_symlink()
            or file.stat().st_nlink > 1
            or len(array_header(old.dtype, old.shape)) != old.offset
        ):
            self.replace(kind, (row for part in (old, rows) for row in part))
            return
        self._written[kind] = checksums = row_checksums(old)
        with file.open("r+b") as opened:
            opened.seek(old.offset + old.nbytes)
            for row in rows:
                opened.write(row.tobytes())
                checksums.append(row_checksum(row))
        sync(file)
        self._shapes[kind] = (len(checksums), *old.shape[1:])

    def commit(
        self,
        scans: pd.DataFrame,
        sentence: str,
        labels: Sequence[str] = (),
        record: StoreRecord | None = None,
        origins: pd.DataFrame | None = None,
    ) -> None:
        """Makes the change. `labels` names those that change. The record and origins stay unless given."""
        store = self.store
        checksums = {
            kind: self._written.get(kind) or row_checksums(getattr(store, kind)) for kind in self._shapes
        }
        write_tables(self._folder, scans, store.origins if origins is None else origins, checksums)
        write_record(self._folder, scans, self._shapes, record or store.recorded)
        for file in filter(Path.is_file, self._folder.iterdir()):
            sync(file)
            like = store.path / file.name
            shutil.copymode(like if like.exists() else like.with_name(SCANS_FILE), file)
        entry = HistoryEntry(datetime.date.today().isoformat(), sentence, store.fingerprint, list(labels))
        text = json.dumps([asdict(each) for each in (*store.changes, entry)], indent=2) + "\n"
        write_whole(self._folder / HISTORY_FILE, text.encode())


@contextmanager
def changing(path: Path) -> Iterator[Change]:
    """Locks a store against other writers, and yields a change to it."""
    with workspace(path.resolve()):
        _settle(path)
        try:
            yield Change(path)
        finally:
            _settle(path)


def _settle(path: Path) -> None:
    """Finishes a change that has taken effect, or undoes one that has not. It is safe to repeat."""
    for file in path.glob(f".{SCANS_FILE}*.partial"):  # An earlier octjax left it, and it names patients.
        file.unlink()
    if not (folder := path / CHANGE_FOLDER).exists():
        return
    if (folder / HISTORY_FILE).exists():
        for name in (*(f"{kind}.npy" for kind in ARRAYS), *TABLE_FILES, RECORD_FILE):
            if (folder / name).exists():
                (folder / name).replace(path / name)
        _fit_arrays(path, committed=True)
        (folder / HISTORY_FILE).replace(path / HISTORY_FILE)
    else:
        _fit_arrays(path, committed=False)
    shutil.rmtree(folder)


def _fit_arrays(path: Path, committed: bool) -> None:
    """Gives each array the shape in the record: it takes in the rows that were appended, or cuts them off."""
    shapes = read_record(path).shapes
    for kind in ARRAYS:
        file = path / f"{kind}.npy"
        if kind not in shapes:
            if committed:
                file.unlink(missing_ok=True)
            continue
        array, shape = np.lib.format.open_memmap(file, mode="r"), shapes[kind]
        if committed and array.shape != shape:
            with file.open("r+b") as opened:
                opened.write(array_header(array.dtype, shape))
            sync(file)
        if file.stat().st_size > (end := array.offset + math.prod(shape) * array.itemsize):
            os.truncate(file, end)
