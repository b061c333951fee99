"""Writes a store's files, a scan at a time."""

import io
import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from octjax import __version__
from octjax.ingest.decoding import Decoded
from octjax.storage.checked_rows import row_checksum
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.store import (
    CHANGE_FOLDER,
    CHECKSUMS_FILE,
    DTYPES,
    HISTORY_FILE,
    ORIGINS_FILE,
    RECORD_FILE,
    SCANS_FILE,
    TABLE_FILES,
    file_hash,
    fingerprint,
    is_store,
    protocol_fingerprint,
)
from octjax.storage.store_record import FORMAT_VERSION, StoreRecord

ARRAYS = tuple(DTYPES)
SPACING_AGREES_WITHIN = 0.01


class StoreWriter:
    """Appends scans with plain writes. A memory map would fill the memory, and crash on a full disk."""

    def __init__(self, folder: Path, channels: int | None) -> None:
        self._folder = folder
        self._channels = channels or 1
        self._arrays = {kind: _GrowingArray(folder / f"{kind}.npy") for kind in ARRAYS}

    def add(self, scan: Decoded) -> None:
        if scan.image.shape[-1] > self._channels:
            self._convert_to_colour()
        self._arrays["images"].append(scan.image.repeat(self._channels // scan.image.shape[-1], axis=-1))
        self._arrays["masks"].append(scan.mask)
        self._arrays["layers"].append(scan.layers)

    def finish(self, scans: pd.DataFrame, origins: pd.DataFrame, record: StoreRecord) -> None:
        self.close()
        arrays = {kind: array for kind, array in self._arrays.items() if array.shape}
        write_tables(self._folder, scans, origins, {kind: array.checksums for kind, array in arrays.items()})
        write_record(self._folder, scans, {kind: array.shape for kind, array in arrays.items()}, record)

    def keep_only(self, rows: np.ndarray) -> None:
        """Removes the other rows of what has been written."""
        self.close()
        for array in self._arrays.values():
            if array.shape:
                everything = array.path.rename(array.path.with_suffix(".all"))
                written = np.load(everything, mmap_mode="r")
                array.shape, array.checksums = write_array(array.path, (written[row] for row in rows))
                everything.unlink()

    def close(self) -> None:
        for array in self._arrays.values():
            array.close()

    def _convert_to_colour(self) -> None:
        """Rewrites the grey scans so far with three channels, at the first scan in colour."""
        grey, self._channels = self._arrays["images"], 3
        grey.close()
        self._arrays["images"] = _GrowingArray(grey.path)
        if grey.shape:
            earlier = grey.path.rename(grey.path.with_suffix(".grey"))
            with earlier.open("rb") as file:
                file.seek(grey.header_bytes)
                for _ in range(grey.shape[0]):
                    pixels = np.frombuffer(file.read(math.prod(grey.shape[1:])), np.uint8)
                    self._arrays["images"].append(pixels.reshape(grey.shape[1:]).repeat(3, axis=-1))
            earlier.unlink()


class _GrowingArray:
    """An .npy file of unknown length. It is made at the first row that is not None."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape: tuple[int, ...] = ()
        self.header_bytes = 0
        self.checksums: list[int] = []
        self._rows = 0
        self._file: BinaryIO | None = None

    def append(self, row: np.ndarray | None) -> None:
        """Appends a row. None is written as zeros, or as NaN in an array of floats."""
        if self._file is None and row is not None:
            self._blank = blank_like(row)
            self._file = self.path.open("wb")
            self._write_header(self._file)
            self.header_bytes = self._file.tell()
            for _ in range(self._rows):
                self._write(self._file, self._blank)
        if self._file is not None:
            self._write(self._file, self._blank if row is None else row)
        self._rows += 1

    def close(self) -> None:
        if self._file is not None and not self._file.closed:
            with self._file:
                self._file.seek(0)
                self._write_header(self._file)

    def _write(self, file: BinaryIO, row: np.ndarray) -> None:
        file.write(row.tobytes())
        self.checksums.append(row_checksum(row))

    def _write_header(self, file: BinaryIO) -> None:
        self.shape = (self._rows, *self._blank.shape)
        file.write(array_header(self._blank.dtype, self.shape))


def blank_like(row: np.ndarray) -> np.ndarray:
    return np.full(row.shape, np.nan if row.dtype.kind == "f" else 0, row.dtype)


def array_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Returns an .npy file's header. NumPy pads it, so that rows can be added without moving the data."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_array(path: Path, rows: Iterable[np.ndarray | None]) -> tuple[tuple[int, ...], list[int]]:
    """Writes rows as `_GrowingArray` does. Returns their shape (empty if no file was made) and checksums."""
    with closing(_GrowingArray(path)) as array:
        for row in rows:
            array.append(row)
    return array.shape, array.checksums


def write_tables(
    folder: Path, scans: pd.DataFrame, origins: pd.DataFrame, checksums: dict[str, list[int]]
) -> None:
    """Writes the tables of scans, of their origins, and of the checksums of each array's rows."""
    scans.to_parquet(folder / SCANS_FILE, index=False)
    origins.to_parquet(folder / ORIGINS_FILE, index=False)
    table = np.zeros(len(scans), [(kind, np.uint32) for kind in checksums])
    for kind, column in checksums.items():
        table[kind] = column
    contents = io.BytesIO()  # NumPy's own error on a full disk has no number.
    np.save(contents, table)
    (folder / CHECKSUMS_FILE).write_bytes(contents.getvalue())


def write_record(
    folder: Path, scans: pd.DataFrame, shapes: dict[str, tuple[int, ...]], record: StoreRecord
) -> None:
    """Writes `record`, with all that follows from the arrays and the tables, which must be written first."""
    record = replace(
        record,
        format_version=FORMAT_VERSION,
        octjax_version=__version__,
        fingerprint=fingerprint(scans),
        protocol_fingerprint=protocol_fingerprint(scans),
        file_hashes={name: file_hash((folder / name).read_bytes()) for name in TABLE_FILES},
        shapes=shapes,
        spacing_um=_common_spacing(scans),
    )
    (folder / RECORD_FILE).write_text(record.as_json(), encoding="utf-8")


def holds_only_a_store(folder: Path) -> bool:
    expected = {RECORD_FILE, *TABLE_FILES, HISTORY_FILE, CHANGE_FOLDER, ".DS_Store"}
    expected |= {f"{kind}.npy" for kind in ARRAYS}
    return is_store(folder) and all(
        file.name in expected or file.match(f".{SCANS_FILE}*.partial") for file in folder.iterdir()
    )


def _common_spacing(scans: pd.DataFrame) -> tuple[float, float] | None:
    spacings_um = scans.reindex(columns=SPACING_ROLES).to_numpy(float)
    middle = np.median(spacings_um, axis=0)
    return tuple(middle.tolist()) if np.allclose(spacings_um, middle, rtol=SPACING_AGREES_WITHIN) else None
