"""A prepared cohort on disk: resized pixels and a table of scans, row for row.

images.npy      uint8, scans × height × width × channels
masks.npy       uint8, scans × height × width (optional)
layers.npy      float32, scans × surfaces × width, in pixel rows; NaN where unknown (optional)
scans.parquet   roles and labels
origins.parquet each scan's path in its source, when its file was read, and whether it is a volume's centre
checksums.npy   the CRC-32 of each row of each array
store.json      format version, fingerprint, hashes of the last three files, and how the store was made
history.json    the changes since then, if any

A change is written to the folder .change/ in the store. It takes effect when its history.json appears there.
From then on, a file in .change/ stands for the store's file of that name, until it has been moved into place.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from octjax.common.files import local_path
from octjax.errors import InputError
from octjax.storage import notebook
from octjax.storage.checked_rows import CheckedRows, has_checksum
from octjax.storage.migrations.store import from_format_1, has_pixel_hash, record_from_format_1
from octjax.storage.roles import any_simulated, label_columns, protocols
from octjax.storage.splits import SPLITS
from octjax.storage.store_record import FORMAT_VERSION, HistoryEntry, StoreRecord

RECORD_FILE = "store.json"
SCANS_FILE = "scans.parquet"
ORIGINS_FILE = "origins.parquet"
CHECKSUMS_FILE = "checksums.npy"
TABLE_FILES = (SCANS_FILE, ORIGINS_FILE, CHECKSUMS_FILE)
HISTORY_FILE = "history.json"
CHANGE_FOLDER = ".change"
FINGERPRINTED = ("pixel_hash", "patient_id", "eye", "day", "slice", "site", "group_id", "split")
DTYPES = {"images": np.uint8, "masks": np.uint8, "layers": np.float32}


@dataclass(frozen=True, eq=False, repr=False)
class Store:
    """Made by `octjax.prepare` and opened by `octjax.open_store`.

    The arrays are read-only memory maps, which raise `InputError` if indexing reads a damaged row.
    """

    path: Path
    """The store's folder."""
    scans: pd.DataFrame
    """The table of scans, with their roles and labels."""
    images: np.ndarray
    """The pixels, row for row with `scans`: uint8, scans × height × width × channels."""
    masks: np.ndarray | None
    """The same for the masks, or None."""
    layers: np.ndarray | None
    """The same for the surfaces, as scans × surfaces × width in rows of pixels, or None."""
    recorded: StoreRecord
    """The contents of `store.json`."""
    changes: tuple[HistoryEntry, ...] = ()
    """The changes since it was prepared, oldest first."""
    origins: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Each scan's `source_path`, `read_at` (in seconds since 1970) and `central`, for adding scans later."""

    @property
    def record(self) -> dict[str, Any]:
        """The contents of `store.json`, whose keys may change."""
        return json.loads(self.recorded.as_json())

    @property
    def history(self) -> list[dict[str, Any]]:
        """Its changes, oldest first. Each is a dict with a `date`, and a sentence as `change`."""
        return list(map(asdict, self.changes))

    @property
    def fingerprint(self) -> str:
        """A digest of the pixels, their order and the roles that decide pairs and splits, but not labels."""
        rows, known = self.recorded.fingerprint, self.recorded.protocol_fingerprint
        return rows if known is None else hashlib.sha256(f"{rows}{known}".encode()).hexdigest()[:32]

    @property
    def cohort(self) -> str:
        """Stores with one cohort name mean the same person by the same patient id."""
        return self.recorded.cohort

    @property
    def spacing_um(self) -> tuple[float, float] | None:
        """The axial and lateral size of a stored pixel, if it is known and all scans share it."""
        return self.recorded.spacing_um

    @property
    def surfaces(self) -> int:
        """How many layer surfaces a scan has."""
        return 0 if self.layers is None else self.layers.shape[1]

    @property
    def simulated(self) -> bool:
        """Whether any scan is simulated."""
        return any_simulated(self.scans)

    def __len__(self) -> int:
        return len(self.scans)

    def __repr__(self) -> str:
        return f"Store {self.path}" + "".join(f"\n  {name:<9}{text}" for name, text in self._facts().items())

    def _repr_html_(self) -> str:
        return notebook.store_card(f"Store {self.path}", self._facts(), self.images)

    def _facts(self) -> dict[str, str]:
        splits, sites = self.scans["split"].value_counts(), self.scans["site"].value_counts().sort_index()
        arrays = [name for name in ("masks", "layers") if getattr(self, name) is not None]
        facts = {
            "scans": f"{len(self):,} of {'×'.join(map(str, self.images.shape[1:]))}"
            + ", simulated" * self.simulated,
            "patients": f"{self.scans['patient_id'].nunique():,}",
            "splits": ", ".join(f"{name} {splits.get(name, 0):,}" for name in SPLITS),
            "sites": ", ".join(f"{name} {count:,}" for name, count in sites.items()),
            "labels": ", ".join([*label_columns(self.scans), *arrays]) or "none",
            "changed": f"{self.changes[-1].date}: {self.changes[-1].change}" if self.changes else "",
        }
        return {name: text for name, text in facts.items() if text}


def fingerprint(scans: pd.DataFrame) -> str:
    """Stores are checked by this formula and runs resume by it, so it cannot change."""
    return _digest([scans[name] for name in FINGERPRINTED])


def protocol_fingerprint(scans: pd.DataFrame) -> str | None:
    known = protocols(scans)
    return _digest([known]) if known.notna().any() else None


def _digest(columns: list[pd.Series]) -> str:
    # Hashed as JSON, which is the same in every version of pandas and Arrow.
    digest = hashlib.sha256()
    for column in columns:
        digest.update(json.dumps(column.to_numpy(object, na_value=None).tolist()).encode())
    return digest.hexdigest()[:32]


def file_hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def is_store(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / RECORD_FILE).is_file()


def open_store(path: str | os.PathLike[str] | Store) -> Store:
    """Opens the folder that `prepare` wrote, and checks that it is whole."""
    if isinstance(path, Store):
        return path
    path = local_path(path)
    if not is_store(path):
        cause = f"is not a store: it has no {RECORD_FILE}" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {cause}. Make a store with `octjax prepare SOURCE --out STORE`.", "not-a-store"
        )

    # A reader takes no lock, as it may have no right to write. It starts again if the store changed under it.
    while True:
        version = _version(path)
        try:
            store = _open(path, version)
        except InputError:
            if _version(path) == version:
                raise
        else:
            if _version(path) == version:
                return store


class _Version(NamedTuple):
    moving: bool
    """Whether a change has taken effect, but its files are not all in place."""
    history: bytes | None
    record: bytes | None
    """A store that is overwritten may differ in this alone."""


def _version(path: Path) -> _Version:
    def read(file: Path) -> bytes | None:
        with suppress(FileNotFoundError):
            return file.read_bytes()
        return None

    change = path / CHANGE_FOLDER
    if (history := read(change / HISTORY_FILE)) is not None:
        return _Version(True, history, read(change / RECORD_FILE) or read(path / RECORD_FILE))
    return _Version(False, read(path / HISTORY_FILE), read(path / RECORD_FILE))


def read_record(path: Path, version: _Version | None = None) -> StoreRecord:
    """Reads only the record, of a store that may be changing or too damaged to open."""
    with _reading(path / RECORD_FILE):
        stored = json.loads((version or _version(path)).record or b"")
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has store format {stored['format_version']}, but this octjax reads formats up to "
                f"{FORMAT_VERSION}. Upgrade octjax to open it.",
                "later-format",
            )
        return (
            record_from_format_1(stored) if stored["format_version"] == 1 else StoreRecord.from_dict(stored)
        )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turns the errors of the libraries that read a store's file into a message that it is damaged."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        EOFError,
        SyntaxError,
        TokenError,
    ) as error:
        remedy = "Copy the store again, or prepare it anew."
        raise InputError(f"{file} is truncated or damaged ({error}). {remedy}", "damaged-store") from error


def _open(path: Path, version: _Version) -> Store:
    def read(reader: Callable[[Path], Any], name: str) -> Any:
        if version.moving:
            with suppress(FileNotFoundError):
                return reader(path / CHANGE_FOLDER / name)
        return reader(path / name)

    def table(reader: Callable[[io.BytesIO], Any], name: str) -> Any:
        with _reading(path / name):
            contents = read(Path.read_bytes, name)
            if not old and file_hash(contents) != recorded.file_hashes[name]:
                raise ValueError(
                    "it is not what octjax wrote; labels are changed with `prepare STORE --labels`"
                )
            return reader(io.BytesIO(contents))

    recorded, arrays = read_record(path, version), {}
    old = recorded.format_version == 1
    with _reading(path / HISTORY_FILE):
        history = [] if version.history is None else json.loads(version.history)
        changes = tuple(HistoryEntry(**entry) for entry in history)
    scans, checksums = table(pd.read_parquet, SCANS_FILE), None if old else table(np.load, CHECKSUMS_FILE)
    for kind, shape in recorded.shapes.items():
        with _reading(file := path / f"{kind}.npy"):
            array = read(partial(np.lib.format.open_memmap, mode="r"), file.name)
            if version.moving and len(array) < shape[0]:  # Rows were appended, and the header is behind.
                array = np.memmap(file, array.dtype, "r", array.offset, shape)
            if array.shape != shape:
                raise ValueError(f"its shape is {array.shape}, not {shape}")
            if array.dtype != DTYPES[kind] or not array.flags.c_contiguous:
                raise ValueError("its header is not what octjax wrote")
            if checksums is not None:
                array = CheckedRows.of(array, file, checksums[kind], has_checksum)
            elif kind == "images":
                array = CheckedRows.of(array, file, scans["pixel_hash"].to_numpy(), has_pixel_hash)
            arrays[kind] = array
    with _reading(path / SCANS_FILE):
        if old:
            recorded, scans, origins = from_format_1(path, json.loads(version.record or b""), scans)
        else:
            origins = table(pd.read_parquet, ORIGINS_FILE)
        expected = recorded.fingerprint, recorded.protocol_fingerprint
        if (fingerprint(scans), protocol_fingerprint(scans)) != expected:
            raise ValueError("its rows are not the ones that were prepared")
    images, masks, layers = arrays["images"], arrays.get("masks"), arrays.get("layers")
    return Store(path, scans, images, masks, layers, recorded, changes, origins)
