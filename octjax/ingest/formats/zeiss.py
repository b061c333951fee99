"""Zeiss Cirrus cubes (.img). The file holds raw pixels, and all metadata is in its name, such as:

P123_Macular Cube 512x128_4-23-2021_10-5-30_OD_sn4567_cube_z.img
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from octjax.errors import BadFile
from octjax.ingest.formats.series import Series, read_date
from octjax.ingest.limits import check_image
from octjax.ingest.options import Options
from octjax.storage.volumes import RASTER, pattern_of

DEPTH = 1024
DEPTHS = (DEPTH, 1536, 2048, 3072)  # The others are tried only with a declared shape.
ANGIOGRAPHY_SIDES = (245, 350)  # Of the 3 mm and 6 mm cubes, whose names give only the millimetres.

_WHEN = r"_(?P<month>\d+)-(?P<day>\d+)-(?P<year>\d{4})_[\d-]+_(?P<eye>O[DS])_"
_NAME = re.compile(rf"(?P<patient_id>.+)_(?P<protocol>[^_]+){_WHEN}")
# Where a copy has turned spaces into underscores, only the scan's first word shows where the id ends.
_FIRST_WORD = r"(?i:macular|optic|anterior|angio|montage|onh_|hd_)"
_NAME_WITHOUT_SPACES = re.compile(rf"(?P<patient_id>\S+?)_(?P<protocol>{_FIRST_WORD}\S*){_WHEN}")
_SHAPE = re.compile(r"(?i)cube[ _-]*(\d+) ?x ?(\d+)(?!\d| ?mm)")
_OTHER_FILES = {
    "lslo": "a fundus picture",
    "iris": "an iris picture",
    "hidef": "a pair of high-definition lines",
    "flowcube": "an angiogram's flow",
    "noise": "a record of noise",
}


def is_cube(path: Path) -> bool:
    """Whether a file is an export's cube, motion-corrected if possible, and not a fundus or iris picture."""
    corrected = path.with_name(path.name.replace("_cube_raw", "_cube_z"))
    return "_cube_z" in path.name or ("_cube_raw" in path.name and not corrected.exists())


def is_named(path: Path) -> bool:
    """Whether a file still has the name that Cirrus gave it."""
    return _NAME.match(path.name) is not None


def describe(path: Path, options: Options) -> list[Series]:
    frames = len(_open(path, options.cube_shape))
    name = _NAME_WITHOUT_SPACES.match(path.name) or _NAME.match(path.name)
    if name is None:
        doubts = {"patient_id": "lacks the name that Cirrus gave it, which alone tells the patient"}
        return [Series(frames, doubts=doubts)]
    year, month, day = (int(name[part]) for part in ("year", "month", "day"))
    date, doubts = read_date(year, day, month) if month > 12 else read_date(year, month, day)
    if month > 12 and date:
        doubts = {"day_first": "the name's date starts with the day, and so may those of other names"}
    # The centres of two cubes of one place pair, however densely each was scanned.
    protocol = re.sub(r"(?<=[a-z])(?=[A-Z(])", " ", _SHAPE.sub("Cube", name["protocol"]).replace("_", " "))
    protocol += ", flow" if "_flowcube" in path.name.lower() else ""
    eye = "R" if name["eye"] == "OD" else "L"
    facts = frames, name["patient_id"], eye, date
    return [Series(*facts, protocol=protocol, doubts=doubts, pattern=pattern_of(RASTER, protocol))]


def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
    cube = _open(path, options.cube_shape)
    for frame in frames:
        yield np.array(cube[frame, ::-1, ::-1])  # B-scans are stored from their last pixel to their first.


def _open(path: Path, cube_shape: tuple[int, int] | None) -> np.ndarray:
    size, named = path.stat().st_size, _SHAPE.search(path.name)
    shapes = [(int(named[2]), DEPTH, int(named[1]))] if named else []
    if cube_shape:
        shapes += [(int(cube_shape[1]), depth, int(cube_shape[0])) for depth in DEPTHS]
    known = [(side, DEPTH, side) for side in ANGIOGRAPHY_SIDES if "angio" in path.name.lower()]
    for frames, depth, width in (*shapes, *known):
        if frames * depth * width == size:
            check_image(depth, width, frames)
            return np.memmap(path, np.uint8, "r", shape=(frames, depth, width))

    if other := re.search(rf"_({'|'.join(_OTHER_FILES)})(?:_z|_raw)?$", path.stem.lower()):
        raise BadFile(f"is {_OTHER_FILES[other[1]]}, by its name. Use the file that ends in _cube_z.img.")
    if not shapes:
        raise BadFile(
            f"has a name that does not tell the shape of its {size:,} bytes. Pass the A-scans by the "
            "B-scans, like --cube-shape 512x128, or restore the name that Cirrus gave it."
        )
    remedy = "Copy it again, or give its true shape with --cube-shape."
    raise BadFile(f"has {size:,} bytes, not the {math.prod(shapes[0]):,} of its cube. {remedy}")
