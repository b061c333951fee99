"""Writes a store's files a scan at a time, and changes a store whole or not at all while others read it.

A change is written to the store's .change/ folder, and takes effect when its history appears there (see
`storage/store.py`). No byte that a reader may have mapped is overwritten: an array is either replaced by
another file, or grows at its end. The next writer finishes or undoes what a killed one left.
"""

import datetime
import io
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from octjax import __version__
from octjax.common.files import sync, write_whole
from octjax.ingest.decoding import Decoded
from octjax.ingest.staging import workspace
from octjax.ingest.update.blocklist import with_slow_digests
from octjax.storage import store as files
from octjax.storage.checked_rows import row_checksum, row_checksums
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.store_record import FORMAT_VERSION, HistoryEntry, StoreRecord

SPACING_AGREES_WITHIN = 0.01
_FILES = (*(f"{kind}.npy" for kind in files.DTYPES), *files.TABLE_FILES, files.RECORD_FILE)


class _GrowingArray:
    """An .npy file of unknown length. It is made at the first row that is not None.

    It uses plain writes, as a memory map would fill the memory, and crash on a full disk.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.checksums = path, list[int]()
        self.blank: np.ndarray | None = None
        self._file: BinaryIO | None = None
        self._waiting = 0  # blank rows that are not yet written

    @property
    def shape(self) -> tuple[int, ...]:
        """It is empty while there is no file."""
        return () if self.blank is None else (len(self.checksums), *self.blank.shape)

    def extend(self, rows: Iterable[np.ndarray | None]) -> None:
        """Appends rows. None is written as zeros, or as NaN in an array of floats."""
        for row in rows:
            if self.blank is None and row is not None:
                self.blank, self._file = blank_like(row), self.path.open("wb")
                self._file.write(_header(row.dtype, (0, *row.shape)))
                self.extend([None] * self._waiting)
            if self._file is None or self.blank is None:
                self._waiting += 1
            else:
                self._file.write((row := self.blank if row is None else row).tobytes())
                self.checksums.append(row_checksum(row))

    def close(self) -> None:
        if self._file is not None and self.blank is not None and not self._file.closed:
            with self._file:
                self._file.seek(0)
                self._file.write(_header(self.blank.dtype, self.shape))

    def take_back(self) -> Iterator[np.ndarray]:
        """Yields the rows that were written, from a file that makes way for another and is then deleted."""
        self.close()
        if self.blank is not None:
            with (earlier := self.path.rename(self.path.with_suffix(".earlier"))).open("rb") as file:
                file.seek(-len(self.checksums) * self.blank.nbytes, os.SEEK_END)
                while contents := file.read(self.blank.nbytes):
                    yield np.frombuffer(contents, self.blank.dtype).reshape(self.blank.shape)
            earlier.unlink()


class StoreWriter:
    """Writes the arrays of new scans to a folder, and then the rest of a store."""

    def __init__(self, folder: Path, channels: int | None) -> None:
        self._folder, self._channels = folder, channels or 1
        self._arrays = {kind: _GrowingArray(folder / f"{kind}.npy") for kind in files.DTYPES}

    def add(self, scan: Decoded) -> None:
        if scan.image.shape[-1] > self._channels:  # At the first scan in colour, the others get channels too.
            self._channels = 3
            self._rewrite("images", (grey.repeat(3, axis=-1) for grey in self._arrays["images"].take_back()))
        image = scan.image.repeat(self._channels // scan.image.shape[-1], axis=-1)
        for array, row in zip(self._arrays.values(), (image, scan.mask, scan.layers), strict=True):
            array.extend([row])

    def keep_only(self, kept: Sequence[bool]) -> None:
        for kind, array in self._arrays.items():
            self._rewrite(kind, compress(array.take_back(), kept))

    def _rewrite(self, kind: str, rows: Iterable[np.ndarray]) -> None:
        self._arrays[kind] = _GrowingArray(self._arrays[kind].path)
        self._arrays[kind].extend(rows)

    def finish(self, scans: pd.DataFrame, origins: pd.DataFrame, record: StoreRecord) -> None:
        self.close()
        shapes = {kind: array.shape for kind, array in self._arrays.items() if array.shape}
        checksums = {kind: self._arrays[kind].checksums for kind in shapes}
        _write_tables(self._folder, scans, origins, checksums, replace(record, shapes=shapes))

    def close(self) -> None:
        for array in self._arrays.values():
            array.close()


def blank_like(row: np.ndarray) -> np.ndarray:
    return np.full(row.shape, np.nan if row.dtype.kind == "f" else 0, row.dtype)


def _header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Returns an .npy file's header. NumPy pads it, so that rows can be added without moving the data."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _write_tables(
    folder: Path, scans: pd.DataFrame, origins: pd.DataFrame, sums: dict[str, list[int]], record: StoreRecord
) -> None:
    """Writes the tables of scans, origins and checksums, and the record with all that follows from them."""
    scans.to_parquet(folder / files.SCANS_FILE, index=False)
    origins.to_parquet(folder / files.ORIGINS_FILE, index=False)
    contents = io.BytesIO()  # NumPy's own error on a full disk has no number.
    np.save(contents, np.rec.fromarrays(list(sums.values()), [(kind, np.uint32) for kind in sums]))
    (folder / files.CHECKSUMS_FILE).write_bytes(contents.getvalue())
    spacings_um = scans.reindex(columns=SPACING_ROLES).to_numpy(float)
    middle = np.median(spacings_um, axis=0)
    shared = np.allclose(spacings_um, middle, rtol=SPACING_AGREES_WITHIN)
    record = replace(
        record,
        format_version=FORMAT_VERSION,
        octjax_version=__version__,
        fingerprint=files.fingerprint(scans),
        protocol_fingerprint=files.protocol_fingerprint(scans),
        file_hashes={name: files.file_hash((folder / name).read_bytes()) for name in files.TABLE_FILES},
        spacing_um=tuple(middle.tolist()) if shared else None,
    )
    (folder / files.RECORD_FILE).write_text(record.as_json(), encoding="utf-8")


def holds_only_a_store(folder: Path) -> bool:
    expected = {*_FILES, files.HISTORY_FILE, files.CHANGE_FOLDER, ".DS_Store"}
    return files.is_store(folder) and all(
        file.name in expected or file.match(f".{files.SCANS_FILE}*.partial") for file in folder.iterdir()
    )


def is_linked(file: Path) -> bool:
    """Whether a file is another folder's too, such as a backup's."""
    return file.is_symlink() or file.stat().st_nlink > 1


class Change:
    """A change to `store` that is being written. Nobody sees any of it before `commit`."""

    def __init__(self, path: Path) -> None:
        self.store = with_slow_digests(files.open_store(path))
        self._folder = path / files.CHANGE_FOLDER
        self._shapes = dict(self.store.recorded.shapes)
        self._written: dict[str, list[int]] = {}  # the checksums of the arrays that change
        self.scratch = self._folder / "scratch"
        self.scratch.mkdir(parents=True)
        shutil.copymode(path, self._folder)

    def replace(self, kind: str, rows: Iterable[np.ndarray | None]) -> None:
        """Gives the array `kind` these rows. If all are None, the store no longer has that array."""
        self._shapes.pop(kind, None)
        with closing(_GrowingArray(self._folder / f"{kind}.npy")) as array:
            array.extend(rows)
        if array.shape:
            self._shapes[kind], self._written[kind] = array.shape, array.checksums

    def append(self, kind: str, rows: Iterable[np.ndarray]) -> None:
        old, file = getattr(self.store, kind), self.store.path / f"{kind}.npy"
        if is_linked(file) or len(_header(old.dtype, old.shape)) != old.offset:
            return self.replace(kind, chain(old, rows))
        self._written[kind] = checksums = row_checksums(old)
        with file.open("r+b") as opened:
            opened.seek(old.offset + old.nbytes)
            for row in rows:
                opened.write(row.tobytes())
                checksums.append(row_checksum(row))
        sync(file)
        self._shapes[kind] = (len(checksums), *old.shape[1:])

    def commit(self, sentence: str, labels: Sequence[str] = (), **changed: Any) -> None:
        """Makes the change. `labels` names those that change, and the keywords are fields of the store."""
        store = replace(self.store, **changed)
        sums = {kind: self._written.get(kind) or row_checksums(getattr(store, kind)) for kind in self._shapes}
        record = replace(store.recorded, shapes=self._shapes)
        _write_tables(self._folder, store.scans, store.origins, sums, record)
        for file in filter(Path.is_file, self._folder.iterdir()):
            sync(file)
            like = store.path / file.name
            shutil.copymode(like if like.exists() else like.with_name(files.SCANS_FILE), file)
        entry = HistoryEntry(str(datetime.date.today()), sentence, self.store.fingerprint, list(labels))
        text = json.dumps([*store.history, asdict(entry)], indent=2) + "\n"
        write_whole(self._folder / files.HISTORY_FILE, text.encode())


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
    for file in path.glob(f".{files.SCANS_FILE}*.partial"):  # An earlier octjax left it, naming patients.
        file.unlink()
    if not (folder := path / files.CHANGE_FOLDER).exists():
        return
    committed = (folder / files.HISTORY_FILE).exists()
    for name in _FILES:
        if committed and (folder / name).exists():
            (folder / name).replace(path / name)
    # Each array gets the shape in the record: it takes in the rows that were appended, or cuts them off.
    shapes = files.read_record(path).shapes
    for kind in files.DTYPES:
        file = path / f"{kind}.npy"
        if kind in shapes:
            array = np.lib.format.open_memmap(file, mode="r")
            if committed and array.shape != shapes[kind]:
                with file.open("r+b") as opened:
                    opened.write(_header(array.dtype, shapes[kind]))
                sync(file)
            if file.stat().st_size > (end := array.offset + math.prod(shapes[kind]) * array.itemsize):
                os.truncate(file, end)
        elif committed:
            file.unlink(missing_ok=True)
    if committed:
        (folder / files.HISTORY_FILE).replace(path / files.HISTORY_FILE)
    shutil.rmtree(folder)
