"""Topcon's .fda and .fds files, through oct-converter.

The chunks of metadata are unpacked here, as oct-converter decodes the patient's name, and as ASCII only.
"""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from octjax.common.extras import require
from octjax.errors import BadFile
from octjax.ingest.formats.series import Series, read_date, spacing_from_mm, to_uint8
from octjax.ingest.limits import check_image
from octjax.ingest.options import Options
from octjax.storage.volumes import OTHER, pattern_of

JPEG, RAW, MOTION = b"@IMG_JPEG", b"@IMG_SCAN_03", b"@IMG_MOT_COMP_03"
# The chunks that may hold the B-scans. The first for each kind of file is the one that oct-converter takes.
BSCAN_CHUNKS = {"fda": (JPEG, MOTION, RAW), "fds": (RAW, MOTION)}

# The fields of each chunk that are needed, as layouts for `struct`.
_RAW_LAYOUT = "<B2I4xI5x"
_BSCANS = {JPEG: "<B8x3I4x", RAW: _RAW_LAYOUT, MOTION: _RAW_LAYOUT}  # pattern, width, height, frames
_PATIENT = {b"@PATIENT_INFO_02": "32s", b"@PATIENT_INFO": "32s"}  # id
_CAPTURE = {b"@CAPTURE_INFO_02": "<B105x3H", b"@CAPTURE_INFO": "<B3H"}  # eye, year, month, day
# fixation, width and height of the field in mm, axial µm
_SCAN = {b"@PARAM_SCAN_04": "<3xB8x3d", b"@PARAM_SCAN_02": "<8xB12x3d"}

PATTERNS = {0: "line", 1: "circle", 2: "3D", 3: "radial", 4: "cross", 6: "3D vertical", 7: "raster"}
CUBE = 2
FIXATIONS = {0: "centre", 1: "disc", 2: "macula", 3: "wide"}


class _Bscans(NamedTuple):
    chunk: bytes
    start: int
    pattern: int
    width: int
    height: int
    frames: int


def describe(path: Path, options: Options) -> list[Series]:
    reader, bscans = _open(path)
    patient_id, doubts = _patient_id(reader)
    eye, *captured = _unpack(reader, _CAPTURE) or (None,)
    date, date_doubts = read_date(*captured) if captured else (None, {})
    fixation, width_mm, height_mm, axial_um = _unpack(reader, _SCAN) or (None, 0, 0, 0)
    protocol = PATTERNS.get(bscans.pattern, f"pattern {bscans.pattern}")
    if fixation is not None:
        protocol += ", " + FIXATIONS.get(fixation, f"fixation {fixation}")
    series = Series(
        frames=bscans.frames,
        patient_id=patient_id,
        eye={0: "R", 1: "L"}.get(eye),
        date=date,
        spacing_um=spacing_from_mm(axial_um / 1000, width_mm / bscans.width),
        protocol=protocol,
        doubts=doubts | date_doubts,
        pattern=pattern_of(protocol) if bscans.pattern in PATTERNS else OTHER,
        slice_step_um=(1000 * height_mm / bscans.frames or None) if bscans.pattern == CUBE else None,
    )
    return [series]


def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
    reader, bscans = _open(path)
    if bscans.chunk == JPEG:
        volume = reader.read_oct_data_chunk()[0]
    else:  # Bare 16-bit pixels. oct-converter would load them all, and fails if the patient's sex is blank.
        volume = np.memmap(path, "<u2", "r", bscans.start, (bscans.frames, bscans.height, bscans.width))
    for frame in frames:
        yield to_uint8(np.asarray(volume[frame]), options.pixel_range, (0, np.iinfo(volume[frame].dtype).max))


def _patient_id(reader: Any) -> tuple[str | None, dict[str, str]]:
    (padded,) = _unpack(reader, _PATIENT) or (b"",)
    patient_id = padded.partition(b"\0")[0].decode("latin-1").strip()
    if not patient_id.isprintable():
        return None, {"patient_id": "has a patient id that cannot be read, as it is not text"}
    if not patient_id and b"@PATIENT_INFO_03" in reader.chunk_dict:
        return None, {"patient_id": "has a patient id that cannot be read, as @PATIENT_INFO_03 is encrypted"}
    return patient_id or None, {}


def _unpack(reader: Any, layouts: dict[bytes, str]) -> tuple[Any, ...]:
    """Returns the fields of the first of these chunks that the file has, or nothing."""
    for name, layout in layouts.items():
        if name in reader.chunk_dict:
            with reader.filepath.open("rb") as file:
                file.seek(reader.chunk_dict[name][0])
                return struct.unpack(layout, file.read(struct.calcsize(layout)))
    return ()


def _open(path: Path) -> tuple[Any, _Bscans]:
    kind = path.suffix.lower().removeprefix(".")
    module = require(f"oct_converter.readers.{kind}", "topcon", "Reading Topcon files")
    # oct-converter 0.7 reads bytes with `np.fromstring`, which NumPy 2.3 removed. Only it is patched.
    if module.np is np:
        module.np = SimpleNamespace(**{**vars(np), "fromstring": np.frombuffer})
    reader = getattr(module, kind.upper())(path)
    name = next((name for name in BSCAN_CHUNKS[kind] if name in reader.chunk_dict), None)
    if name is None:
        raise BadFile("holds no B-scans.")
    (start, size), header_bytes = reader.chunk_dict[name], struct.calcsize(_BSCANS[name])
    bscans = _Bscans(name, start + header_bytes, *_unpack(reader, {name: _BSCANS[name]}))
    check_image(bscans.height, bscans.width, bscans.frames)
    if name != JPEG and int(size) - header_bytes < 2 * bscans.frames * bscans.height * bscans.width:
        raise BadFile(f"has too few bytes in {name.decode()} for its 16-bit B-scans. Export it again.")
    return reader, bscans
