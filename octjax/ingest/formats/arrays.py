"""Scans and volumes that were saved as arrays: NIfTI, NumPy's .npy and .npz, and MATLAB's .mat."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from octjax.errors import InputError
from octjax.ingest.formats.array_files import (
    MATLAB,
    NIFTI,
    NUMPY,
    Stored,
    arranged,
    choose,
    listed,
    open_arrays,
)
from octjax.ingest.formats.series import PixelRange, Series, to_uint8
from octjax.ingest.limits import check_image
from octjax.ingest.options import AXES, Options

SCAN_NAMES = r"(?:oct_?)?(?:images?|imgs?|volume|vol|cube|b_?scans?|scans?)|oct"
PIXEL_UM = (0.5, 100.0)
"""A depth outside these is a placeholder, such as the 1 mm that tools write where they know no spacing."""
FEWEST_LEVELS = 17
SMALLEST_JUDGED = 16
BANDED_SHARE, BANDED_RATIO = 0.25, 5.0
"""A scan lies on its side if its columns' means hold this share of its variance, and this many times as
much as its rows' means do."""


def describe(path: Path, options: Options) -> list[Series]:
    stored, axes = open_scan(path, options)
    spacing_um, step_um, voxel_um = None, None, _voxel_um(stored, axes)
    if PIXEL_UM[0] <= voxel_um.get("y", 0) <= PIXEL_UM[1]:
        spacing_um = round(voxel_um["y"], 4), round(voxel_um["x"], 4)
        # Where only the B-scans' own spacing is known, tools put the slices 1 mm apart.
        step_um = round(voxel_um["z"], 4) if 0 < voxel_um.get("z", 0) < 1e3 else None
    frames = stored.sides[axes.index("z")] if "z" in axes else 1
    return [Series(frames, spacing_um=spacing_um, slice_step_um=step_um)]


def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
    stored, axes = open_scan(path, options)
    volume = arranged(stored.load(), axes, "zyxc")[..., :3]
    if volume.dtype.kind not in "iuf":
        raise InputError(f"holds {volume.dtype} values. A scan needs grey levels.")
    if volume.dtype.kind != "f" and not options.pixel_range and 0 < (high := volume.max()) < FEWEST_LEVELS:
        raise InputError(f"has no value above {high}, as a mask has. List it as a scan's mask_path.")
    if "c" not in axes:
        volume = volume[..., 0]
        if not options.volume_axes:
            _check_upright(volume[len(volume) // 2], axes)
    native = None if options.pixel_range else _native_range(volume)
    for frame in frames:
        yield to_uint8(np.array(volume[frame], order="C"), options.pixel_range, native)


def open_scan(path: Path, options: Options) -> tuple[Stored, str]:
    """Returns a file's scan, and the letters of its axes that are longer than 1."""
    found = open_arrays(path, "scan", options.variables)
    if not (pictures := [one for one in found if len(one.sides) > 1]):
        raise InputError(f"holds {listed(found)}, and so no picture or volume.")
    stored = choose(pictures, SCAN_NAMES, "scan")
    if options.volume_axes:
        axes = "".join(AXES[name] for name in options.volume_axes)
        axes = axes.replace("z", "") if len(axes) > len(stored.sides) else axes
    else:
        axes = likely_axes(stored)
    sizes = dict(zip(axes, stored.sides, strict=False))
    if len(axes) != len(stored.sides) or sizes.get("c", 3) not in (3, 4):
        example = {2: "yx", 3: "yxz" if stored.kind == MATLAB else "zyx"}.get(len(stored.sides), "zyxc")
        raise InputError(
            f"has the shape {stored.shape}, whose axes are in doubt. Save one grey or RGB volume in a file, "
            f"and name its axes in order, as in {_flag(example)}."
        )
    check_image(sizes["y"], sizes["x"], sizes.get("z", 1))
    return stored, axes


def likely_axes(stored: Stored) -> str:
    """Follows the format's custom, unless the voxels' sizes or the shape plainly say otherwise."""
    sides = stored.sides
    if stored.kind == NIFTI:
        grey = sum(side > 1 for side in stored.shape[:3])
        voxel_um = [um for um, side in zip(stored.voxel_um, stored.shape, strict=False) if side > 1]
        if (
            grey == 3
            and sorted(voxel_um)[1] < max(voxel_um)
            and sides[np.argmax(voxel_um)] < 2 * min(sides[:3])
        ):
            across: int | None = int(np.argmax(voxel_um))
        else:
            across = _slice_axis(sides[:3], usual=2) if grey == 3 else grey
        if across is None or grey < 2:
            return ""
        # An OCT's pixels are finest in depth. ITK puts the columns first, and NumPy the slices and rows.
        first, second = (um for axis, um in enumerate(voxel_um) if axis != across)
        axes = "yx" if first < 0.9 * second or (across == 0 and second >= 0.9 * first) else "xy"
        return axes[:across] + "z" * (grey == 3) + axes[across:] + "c" * (len(sides) > grey)
    if len(sides) == 4:
        return "yxcz" if stored.kind == MATLAB else "zyxc"
    if len(sides) == 3 and sides[2] in (3, 4) and min(sides[:2]) > 4:
        # MATLAB keeps colours where it keeps slices.
        if re.search(r"(?i)images|imgs|vol|cube|scans", stored.name) or (stored.kind, sides[2]) == (
            MATLAB,
            4,
        ):
            return "yxz"
        return "yxc" if stored.kind == NUMPY else ""
    if len(sides) == 3:
        return {0: "zyx", 2: "yxz", None: ""}[_slice_axis(sides, usual=2 if stored.kind == MATLAB else 0)]
    return "yx"


def _slice_axis(sides: Sequence[int], usual: int) -> int | None:
    """Returns the `usual` end, unless an axis is half as long. Only the other end is then plain enough."""
    if 2 * min(sides) > sides[usual]:
        return usual
    return 2 - usual if 2 * sides[2 - usual] <= sides[1] else None


def _voxel_um(stored: Stored, axes: str) -> dict[str, float]:
    voxel_um = [um for um, side in zip(stored.voxel_um, stored.shape, strict=False) if side > 1]
    return dict(zip(axes, voxel_um, strict=False))


def _check_upright(scan: np.ndarray, axes: str) -> None:
    """A B-scan's layers run across it. One that is turned is refused, as a doubtful one would be missed."""
    pixels = np.nan_to_num(scan.astype(np.float32))
    by_column, by_row = pixels.mean(axis=0).var(), pixels.mean(axis=1).var()
    if min(scan.shape) >= SMALLEST_JUDGED and by_column > max(
        BANDED_SHARE * pixels.var(), BANDED_RATIO * by_row
    ):
        turned = axes.translate(str.maketrans("yx", "xy"))
        raise InputError(
            f"seems to lie on its side, as its layers would run from top to bottom. Pass {_flag(turned)}, or "
            f"{_flag(axes)} if they do."
        )


def _flag(axes: str) -> str:
    names = {letter: name for name, letter in AXES.items()}
    return "--volume-axes " + ",".join(names[axis] for axis in axes)


def _native_range(volume: np.ndarray) -> PixelRange:
    """An array has no depth in bits. It may plainly hold fractions of white, or bytes in a wider type."""
    if volume.dtype == np.uint8:
        return None
    low, high = volume.min(), volume.max()
    if low >= 0 and high <= 1 and volume.dtype.kind == "f":
        return 0, 1
    if low >= 0 and high <= 255 and (high > 127 or volume.dtype.kind != "f"):  # Floats may be decibels.
        return 0, 255
    return (0, 65535) if volume.dtype.kind == "u" and volume.dtype.itemsize == 2 else None
