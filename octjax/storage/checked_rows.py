"""A store's memory-mapped array, which notices damaged rows when they are read."""

import hashlib
import mmap
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from octjax.errors import InputError

Intact = Callable[[np.ndarray, Any], bool]
"""Whether a row has the checksum that was recorded for it."""


class CheckedRows(np.memmap):
    """Checks each row against its checksum the first time that indexing reads it, and returns plain arrays.

    Opening a store therefore costs nothing, and later epochs nothing more. NumPy's functions do not index,
    so pass them `array[:]`.
    """

    # Copies and results of arithmetic are of this class too, but have nothing to check.
    _unchecked: np.ndarray | None = None
    _checksums: np.ndarray
    _intact: Intact
    _file: Path
    _mmap: mmap.mmap

    @classmethod
    def of(cls, array: np.ndarray, file: Path, checksums: np.ndarray, intact: Intact) -> "CheckedRows":
        checked = array.view(cls)
        checked._file, checked._checksums, checked._intact = file, checksums, intact
        checked._unchecked = np.ones(len(array), bool)
        return checked

    @property
    def digest(self) -> str:
        """A digest of the rows' checksums, or nothing for a copy."""
        if self._unchecked is None:
            return ""
        return hashlib.sha256(str(self._checksums.tolist()).encode()).hexdigest()

    def __getitem__(self, key: Any) -> Any:
        plain = self.view(np.ndarray)
        found, first = plain[key], (*key, ...)[0] if isinstance(key, tuple) else key
        if self._unchecked is not None:
            for row in self._rows(first):
                if self._unchecked[row] and not self._intact(plain[row], self._checksums[row]):
                    raise InputError(
                        f"{self._file} is damaged: row {row % len(self):,} is not what was prepared. "
                        "Copy the store again, or prepare it anew with --overwrite.",
                        "damaged-store",
                    )
                self._unchecked[row] = False
        return found

    def _rows(self, index: Any) -> Any:
        """Returns the rows that an index of the first axis reads."""
        if isinstance(index, slice):
            return range(len(self))[index]
        if (index := np.asarray(index)).dtype.kind in "iu" or not index.size:
            return index.ravel().tolist()
        return np.nonzero(index)[0] if index.dtype == bool and index.ndim else range(len(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


def release(array: np.ndarray) -> None:
    """Leaves the rows that were read to the system's cache, so that a pass over a store takes no memory."""
    if isinstance(array, CheckedRows) and array._unchecked is not None and sys.platform != "win32":
        array._mmap.madvise(mmap.MADV_DONTNEED)


def row_checksum(row: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(row).data)


def row_checksums(array: np.ndarray) -> list[int]:
    """Returns the checksum of each row. It reads the rows only if the store has none, as in format 1."""
    if isinstance(array, CheckedRows) and array._intact is has_checksum:
        return array._checksums.tolist()
    return list(map(row_checksum, array))


def has_checksum(row: np.ndarray, checksum: int) -> bool:
    return row_checksum(row) == checksum
