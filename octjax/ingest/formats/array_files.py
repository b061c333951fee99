"""Scans and volumes that were saved as arrays: NIfTI, NumPy's .npy and .npz, and MATLAB's .mat.

Nothing is ever unpickled. An array's axes are written as letters: z for slices, y for rows, x for columns and
c for channels.
"""

import math
import re
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from octjax.common.extras import require
from octjax.errors import BadFile, some
from octjax.ingest.formats.series import PixelRange, Series, to_uint8
from octjax.ingest.limits import check_array, check_image
from octjax.ingest.options import AXES, Options

NUMPY, MATLAB, NIFTI = "NumPy", "MATLAB", "NIfTI"
KINDS = {".npy": NUMPY, ".npz": NUMPY, ".mat": MATLAB, ".nii": NIFTI, ".nii.gz": NIFTI}
MOST_COMPRESSED = 1100
"""Deflate makes nothing smaller than a 1,032nd of its size."""
_NUMBERS = re.compile(r"double|single|logical|u?int\d+")  # MATLAB's classes
_MICRONS = {"meter": 1e6, "mm": 1e3, "micron": 1.0, "unknown": 1e3}
_PARSING = threading.Lock()
"""NumPy reads a header with Python's parser, which before 3.11.8 fails if two threads are in it."""

SCAN_NAMES = r"(?:oct_?)?(?:images?|imgs?|volume|vol|cube|b_?scans?|scans?)|oct"
PIXEL_UM = (0.5, 100.0)
"""A depth outside these is a placeholder, such as the 1 mm that tools write where they know no spacing."""
FEWEST_LEVELS = 17
SMALLEST_JUDGED = 16
BANDED_SHARE, BANDED_RATIO = 0.25, 5.0
"""A scan lies on its side if its columns' means hold this share of its variance, and this many times as
much as its rows' means do."""


@dataclass(frozen=True)
class Stored:
    """An array in a file. It is read only by `load`, so that its shape can be checked first."""

    kind: str
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    name: str = ""
    voxel_um: tuple[float, ...] = ()
    affine: np.ndarray | None = None
    """From voxels to the world, if the file places them there."""

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape, without its axes of length 1."""
        return tuple(side for side in self.shape if side != 1)

    @property
    def sides_um(self) -> list[float]:
        """A voxel's size along each of the `sides`, as far as the file gives it."""
        return [um for um, side in zip(self.voxel_um, self.shape, strict=False) if side > 1]


def kind_of(path: Path) -> str | None:
    return KINDS.get(path.suffix.lower()) or KINDS.get("".join(path.suffixes[-2:]).lower())


def open_arrays(path: Path, role: str, variables: Sequence[str] | None) -> list[Stored]:
    """Returns the file's arrays of numbers, or the one that --variables names or joins for this role."""
    if not path.stat().st_size:
        raise BadFile("is empty. Copy or export it again.")
    found = list({NUMPY: _numpy, MATLAB: _matlab, NIFTI: _nifti}[str(kind_of(path))](path))
    wanted = dict(pair.split("=", 1) for pair in variables or ()).get(role)
    if wanted is None or (len(found) == 1 and not found[0].name):
        return found
    by_name = {one.name: one for one in found}
    if lacking := [name for name in wanted.split("+") if name not in by_name]:
        raise BadFile(f"has no array {lacking[0]!r}, but {listed(found)}. Check --variables.")
    first, *others = named = [by_name[name] for name in wanted.split("+")]
    if not others:
        return named
    if role != "layers" or any(one.sides != first.sides for one in others):
        raise BadFile(f"has {listed(named)}, but --variables joins only surfaces of one shape.")
    shape = (len(named), *first.sides)
    return [Stored(first.kind, shape, lambda: np.stack([one.load().squeeze() for one in named]), wanted)]


def listed(found: Sequence[Stored]) -> str:
    return some([f"{one.name} {one.shape}".strip() for one in found]) or "no array of numbers"


def choose(found: Sequence[Stored], usual: str, role: str) -> Stored:
    """Returns the only array, or else the only one whose name is `usual`."""
    likely = [one for one in found if re.fullmatch(usual, one.name.rpartition(".")[2], re.IGNORECASE)]
    if len(chosen := likely or found) > 1:
        raise BadFile(
            f"has several arrays that may be the {role}: {listed(chosen)}. Name one, as in "
            f"--variables {role}={chosen[0].name}."
            + " If each is a surface, name them from the top down, as in layers=ILM+RPE."
            * (role == "layers")
        )
    return chosen[0]


def fitting_axes(sides: Sequence[int], orders: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    """Returns those of `orders` that give each axis its size. A letter that `sizes` lacks takes any."""
    shown = dict.fromkeys("".join(axis for axis in order if sizes.get(axis) != 1) for order in orders)
    return [
        axes
        for axes in shown
        if len(axes) == len(sides)
        and all(sizes.get(axis, side) == side for axis, side in zip(axes, sides, strict=True))
    ]


def arranged(array: np.ndarray, axes: str, wanted: str) -> np.ndarray:
    """Returns a view with the axes `wanted`. `axes` names those of the array that are longer than 1."""
    present = array.squeeze().transpose([axes.index(axis) for axis in wanted if axis in axes])
    return present[tuple(slice(None) if axis in axes else None for axis in wanted)]


def _numpy(path: Path) -> Iterator[Stored]:
    def header(file: IO[bytes], size_bytes: int) -> tuple[int, ...] | None:
        plain = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if plain else np.lib.format.read_array_header_2_0
        with _PARSING:
            shape, _, dtype = read(file)
        if dtype.kind not in "biuf":
            return None
        check_array(shape, dtype.itemsize, size_bytes)
        return shape

    def member(name: str) -> np.ndarray:
        with _PARSING, np.load(path, allow_pickle=False) as archive:
            return archive[name]

    def mapped() -> np.ndarray:
        with _PARSING:
            return np.lib.format.open_memmap(path, mode="r")

    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            for entry in filter(lambda entry: entry.filename.endswith(".npy"), archive.infolist()):
                with archive.open(entry) as file:
                    if shape := header(file, entry.file_size):
                        yield Stored(NUMPY, shape, partial(member, entry.filename), entry.filename[:-4])
        return
    with path.open("rb") as file:
        is_npy = file.peek().startswith(np.lib.format.MAGIC_PREFIX)
        if not (is_npy and (shape := header(file, path.stat().st_size))):
            raise BadFile(
                "is not a whole .npy file of numbers. Pickled objects, such as a dictionary or a ragged "
                "list, are never loaded. Write one array of numbers with numpy.save."
            )
    yield Stored(NUMPY, shape, mapped)


def _matlab(path: Path) -> Iterator[Stored]:
    from scipy.io import matlab

    def load(name: str, **how: Any) -> Any:
        return matlab.loadmat(path, variable_names=[name], appendmat=False, **how)[name]

    def fields(name: str, value: Any) -> Iterator[Stored]:
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from fields(f"{name}.{key}", inner)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            yield Stored(MATLAB, value.shape, lambda: value, name)

    if matlab.matfile_version(path, appendmat=False)[0] == 2:
        yield from _matlab_hdf5(path)
        return
    for name, shape, kind in matlab.whosmat(path, appendmat=False):
        if _NUMBERS.fullmatch(kind):
            check_array(shape, 1, MOST_COMPRESSED * path.stat().st_size)
            yield Stored(MATLAB, shape, partial(load, name), name)
        elif kind == "struct" and math.prod(shape) == 1:
            yield from fields(name, load(name, simplify_cells=True))


def _matlab_hdf5(path: Path) -> list[Stored]:
    """Version 7.3 is HDF5, with each array's axes in reverse."""
    h5py, found = require("h5py", "matlab", "A .mat file of version 7.3"), []

    def load(name: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            return file[name][()].T

    def note(name: str, entry: Any) -> None:
        kind = np.bytes_(entry.attrs.get("MATLAB_class", "double")).decode()
        numbers = isinstance(entry, h5py.Dataset) and entry.dtype.kind in "biuf" and _NUMBERS.fullmatch(kind)
        # Cells' contents lie under #refs#, and an external or virtual array would be read from other files.
        if numbers and not (name.startswith("#") or entry.external or entry.is_virtual):
            check_array(entry.shape, entry.dtype.itemsize)
            found.append(Stored(MATLAB, entry.shape[::-1], partial(load, name), name.replace("/", ".")))

    with h5py.File(path, "r") as file:
        file.visititems(note)
    return found


def _nifti(path: Path) -> Iterator[Stored]:
    import nibabel

    image: Any = nibabel.load(path)
    header, dtype = image.header, image.get_data_dtype()
    packing = MOST_COMPRESSED if path.suffix.lower() == ".gz" else 1
    check_array(image.shape, dtype.itemsize, packing * path.stat().st_size)

    def load() -> np.ndarray:
        array = np.asarray(image.dataobj)
        return np.stack([array[colour] for colour in "RGB"], axis=-1) if dtype.names else array

    microns = _MICRONS.get(header.get_xyzt_units()[0], math.nan)
    voxel_um = tuple(float(zoom) * microns for zoom in header.get_zooms()[:3])
    affine = image.affine if header["qform_code"] or header["sform_code"] else None
    yield Stored(NIFTI, (*image.shape, *[3] * bool(dtype.names)), load, "", voxel_um, affine)


def describe(path: Path, options: Options) -> list[Series]:
    stored, axes = open_scan(path, options)
    spacing_um, step_um, voxel_um = None, None, dict(zip(axes, stored.sides_um, strict=False))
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
        raise BadFile(f"holds {volume.dtype} values. A scan needs grey levels.")
    if volume.dtype.kind != "f" and not options.pixel_range and 0 < (high := volume.max()) < FEWEST_LEVELS:
        raise BadFile(f"has no value above {high}, as a mask has. List it as a scan's mask_path.")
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
        raise BadFile(f"holds {listed(found)}, and so no picture or volume.")
    stored = choose(pictures, SCAN_NAMES, "scan")
    if options.volume_axes:
        axes = "".join(AXES[name] for name in options.volume_axes)
        axes = axes.replace("z", "") if len(axes) > len(stored.sides) else axes
    else:
        axes = likely_axes(stored)
    sizes = dict(zip(axes, stored.sides, strict=False))
    if len(axes) != len(stored.sides) or sizes.get("c", 3) not in (3, 4):
        example = {2: "yx", 3: "yxz" if stored.kind == MATLAB else "zyx"}.get(len(stored.sides), "zyxc")
        raise BadFile(
            f"has the shape {stored.shape}, whose axes are in doubt. Save one grey or RGB volume in a file, "
            f"and name its axes in order, as in {_flag(example)}."
        )
    check_image(sizes["y"], sizes["x"], sizes.get("z", 1))
    return stored, axes


def likely_axes(stored: Stored) -> str:
    """Follows the format's custom, unless the voxels' sizes or the shape plainly say otherwise."""
    sides = stored.sides
    if stored.kind == NIFTI:
        grey, voxel_um = sum(side > 1 for side in stored.shape[:3]), stored.sides_um
        one_coarsest = grey == 3 and sorted(voxel_um)[1] < max(voxel_um)
        if one_coarsest and sides[np.argmax(voxel_um)] < 2 * min(sides[:3]):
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
        named_as_several = re.search(r"(?i)images|imgs|vol|cube|scans", stored.name)
        if named_as_several or (stored.kind == MATLAB and sides[2] == 4):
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


def _check_upright(scan: np.ndarray, axes: str) -> None:
    """A B-scan's layers run across it. One that is turned is refused, as a doubtful one would be missed."""
    pixels = np.nan_to_num(scan.astype(np.float32))
    by_column, by_row = pixels.mean(axis=0).var(), pixels.mean(axis=1).var()
    banded = by_column > max(BANDED_SHARE * pixels.var(), BANDED_RATIO * by_row)
    if banded and min(scan.shape) >= SMALLEST_JUDGED:
        turned = axes.translate(str.maketrans("yx", "xy"))
        raise BadFile(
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
