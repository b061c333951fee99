"""The file formats of scans. Each module has the same two functions:

describe(path, options) -> list[Series]           what the header says, without decoding pixels
read(path, frames, options) -> arrays             those frames as uint8, height × width (× 3)
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from octjax.common.extras import MissingExtra
from octjax.common.files import local_path
from octjax.errors import BadFile, InputError, some
from octjax.ingest.formats import array_files, dicom, heidelberg, pictures, topcon, zeiss
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.formats.series import Series
from octjax.ingest.options import Options

_BY_SUFFIX: dict[str, Any] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"), pictures),
    **dict.fromkeys((".dcm", ".dicom"), dicom),
    ".vol": heidelberg.Vol,
    ".e2e": heidelberg.E2e,
    **dict.fromkeys((".fda", ".fds"), topcon),
    ".img": zeiss,
}


def is_scan(path: Path) -> bool:
    """Whether a folder's file is a scan, rather than a report, an index or a note."""
    reader = _reader(path)
    if reader is dicom:
        return dicom.document_kind(path) is None
    return zeiss.is_cube(path) if reader is zeiss else reader is not None


def has_reader(path: Path) -> bool:
    """Whether a file is in one of these formats, even if it holds no scan."""
    return _reader(path) is not None


def name_others(files: Sequence[Path]) -> str:
    """Says what these files are, which are not scans. Each sentence starts with a space."""
    kinds = Counter(dicom.document_kind(file) for file in files if _reader(file) is dicom)
    counts = [f"{count:,} of {kind}" for kind, count in kinds.most_common()]
    sentences = f" The DICOM files among them hold no picture: {some(counts)}." if counts else ""
    if "Raw Data" in kinds:
        sentences += f" {dicom.EXPORT_THE_SCAN}"
    if any(_reader(file) is zeiss and not zeiss.is_named(file) for file in files):
        sentences += " To read a Cirrus cube that was renamed, list it in a manifest and pass --cube-shape."
    return sentences


def has_header(path: Path) -> bool:
    """Whether a file may hold several frames, or a header that names the patient and the eye."""
    right_format = path.suffix.lower() in pictures.PAGED_SUFFIXES or _reader(path) not in (None, pictures)
    return right_format and os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises on a name that is too long.


def heidelberg_xml_pictures(files: Iterable[Path]) -> set[Path]:
    """Returns the pictures that belong to an XML export in their folder, and so are not separate scans."""
    exports = {file.parent for file in files if _reader(file) is heidelberg.Xml}
    return {file for file in files if file.parent in exports and _reader(file) is pictures}


def describe(path: Path, options: Options) -> list[Series]:
    with reading(path):
        return (_reader(path) or pictures).describe(path, options)


def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
    with reading(path):
        yield from (_reader(path) or pictures).read(path, frames, options)


def has_surfaces(path: Path) -> bool:
    """Whether the file's format can hold the scanner's own segmentation."""
    return hasattr(_reader(path), "surfaces")


def read_surfaces(path: Path, names: Sequence[str]) -> np.ndarray:
    """Returns frames × `names` × columns, in rows of the scan, with NaN where the scanner drew none."""
    if not has_surfaces(path):
        raise BadFile("holds no surfaces that can be read. Only Heidelberg's .vol and XML exports do.")
    frames = _reader(path).surfaces(path)
    drawn = [rows for frame in frames for name, rows in frame.items() if name in names]
    missing = np.full(len(drawn[0]) if drawn else 0, np.nan)
    rows = np.array([[frame.get(name, missing) for name in names] for frame in frames], float)
    # What was not drawn is the largest float, or 0.
    rows[~((rows > 0) & (rows < 1e30))] = np.nan
    if np.isnan(rows).all():
        raise BadFile(f"has none of the surfaces {', '.join(names)}. Export it with its segmentation.")
    return rows


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a decoder raises into `BadFile`."""
    try:
        if not path.is_file():
            # A table's cell has been joined to its folder by now, so the address may start at any part.
            for start in range(len(path.parts)):
                local_path(Path(*path.parts[start:]))
            raise BadFile("is a folder, not a file." if path.is_dir() else f"is missing: there is no {path}.")
        yield
    except MissingExtra:
        raise
    except InputError as error:
        raise BadFile(str(error), error.code) from error
    except Exception as error:  # Decoders raise errors of many kinds on a damaged file.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise BadFile(f"cannot be read ({cause}). Copy or export it again.") from error


def _reader(path: Path) -> Any:
    if reader := array_files if kind_of(path) else _BY_SUFFIX.get(path.suffix.lower()):
        return reader
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(512)
    except (OSError, ValueError):
        return None
    if start[128:132] == b"DICM":  # DICOM files often have no extension, or a UID for a name.
        return dicom
    return heidelberg.Xml if path.suffix.lower() == ".xml" and b"<HEDX" in start else None
