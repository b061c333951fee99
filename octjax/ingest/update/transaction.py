"""Changes a store whole or not at all, while other processes read it.

New files are written to the store's .change/ folder, and the change takes effect when its history appears
there (see `data/store.py`). No byte that a reader may have mapped is overwritten: an array is either replaced
by another file, or grows at its end. The next writer finishes or undoes what a killed one left.
"""

import datetime
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.data.checked_rows import CheckedRows, row_checksum
from octjax.data.store import (
    CHANGE_FOLDER,
    CHECKSUMS_FILE,
    FORMAT_VERSION,
    HISTORY_FILE,
    RECORD_FILE,
    SCANS_FILE,
    open_store,
)
from octjax.files import sync, write_whole
from octjax.ingest.staging import workspace
from octjax.ingest.update.blocklist import with_slow_digests
from octjax.ingest.writing import ARRAYS, array_header, write_array, write_record, write_tables


class Change:
    """A change to `store` that is being written. Nobody sees any of it before `commit`."""

    def __init__(self, path: Path) -> None:
        self.store = with_slow_digests(open_store(path))
        self._folder = path / CHANGE_FOLDER
        self._shapes = dict(self.store.record["shapes"])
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
        self._written[kind] = checksums = self._checksums(kind)
        with file.open("r+b") as opened:
            opened.seek(old.offset + old.nbytes)
            for row in rows:
                opened.write(row.tobytes())
                checksums.append(row_checksum(row))
        sync(file)
        self._shapes[kind] = (len(checksums), *old.shape[1:])

    def commit(
        self, scans: pd.DataFrame, sentence: str, record: dict[str, Any] | None, labels: Sequence[str] = ()
    ) -> None:
        """Makes the change. `record` is None if only labels change, and `labels` names those that do."""
        write_tables(self._folder, scans, {kind: self._checksums(kind) for kind in self._shapes})
        write_record(self._folder, scans, self._shapes, self.store.record if record is None else record)
        for file in filter(Path.is_file, self._folder.iterdir()):
            sync(file)
            like = self.store.path / file.name
            shutil.copymode(like if like.exists() else like.with_name(SCANS_FILE), file)
        entry = {
            "date": datetime.date.today().isoformat(),
            "change": sentence,
            "fingerprint_before": self.store.fingerprint,
            "labels": list(labels),
        }
        text = json.dumps([*self.store.history, entry], indent=2) + "\n"
        write_whole(self._folder / HISTORY_FILE, text.encode())

    def _checksums(self, kind: str) -> list[int]:
        if kind in self._written:
            return self._written[kind]
        array = getattr(self.store, kind)
        if self.store.record["format_version"] == FORMAT_VERSION:
            assert isinstance(array, CheckedRows)
            return array.checksums
        return list(map(row_checksum, array))  # Format 1 has none, so its first change reads all its rows.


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
        for name in (*(f"{kind}.npy" for kind in ARRAYS), SCANS_FILE, CHECKSUMS_FILE, RECORD_FILE):
            if (folder / name).exists():
                (folder / name).replace(path / name)
        _fit_arrays(path, committed=True)
        (folder / HISTORY_FILE).replace(path / HISTORY_FILE)
    else:
        _fit_arrays(path, committed=False)
    shutil.rmtree(folder)


def _fit_arrays(path: Path, committed: bool) -> None:
    """Gives each array the shape in the record: it takes in the rows that were appended, or cuts them off."""
    shapes = json.loads((path / RECORD_FILE).read_bytes())["shapes"]
    for kind in ARRAYS:
        file = path / f"{kind}.npy"
        if kind not in shapes:
            if committed:
                file.unlink(missing_ok=True)
            continue
        array, shape = np.lib.format.open_memmap(file, mode="r"), tuple(shapes[kind])
        if committed and array.shape != shape:
            with file.open("r+b") as opened:
                opened.write(array_header(array.dtype, shape))
            sync(file)
        if file.stat().st_size > (end := array.offset + math.prod(shape) * array.itemsize):
            os.truncate(file, end)
