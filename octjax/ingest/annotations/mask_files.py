"""Opens a file of masks, or draws the shapes in one of labelme's, and lays its pages as their scan lies."""

import base64
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, permutations
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageOps, ImageSequence

from octjax.errors import BadFile
from octjax.ingest.annotations.mask_classes import MAX_MASK_CLASSES, Page, has_class_numbers
from octjax.ingest.formats import array_files
from octjax.ingest.formats.array_files import MATLAB, NIFTI, NUMPY, Stored, arranged, fitting_axes
from octjax.ingest.formats.pictures import WHITE_IS_ZERO, open_picture
from octjax.ingest.limits import MAX_FRAMES, check_array, check_image
from octjax.ingest.options import Options
from octjax.storage.roles import IGNORED

MASK_NAMES = r".*(?:mask|label|seg|fluid|lesion|annot|truth).*|gt"
_OTHER_FORMATS = {
    (".nrrd", ".nhdr", ".mha", ".mhd"): "In 3D Slicer or ITK-SNAP, export the label map as NIfTI.",
    (".csv", ".tsv", ".txt", ".xlsx"): "List surfaces as layers_path, and save a mask as PNG or .npy.",
    (".webp", ".roi", ".zip", ".xml", ".xcf", ".psd"): "Export the mask itself, as PNG or TIFF.",
}

RESERVED = {"_background_": 0, "__ignore__": IGNORED}
LINE_PIXELS = 10
"""The width of a line, and of a point."""


class Fit(NamedTuple):
    """The scan that a mask or a tracing must fit."""

    shape: tuple[int, int]
    slices: int
    array_file: Path | None
    """The scan's file, if it is an array's too."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"z": self.slices, "y": self.shape[0], "x": self.shape[1]}

    def __str__(self) -> str:
        return f"{self.slices:,} slices of " * (self.slices > 1) + f"{self.shape[0]}×{self.shape[1]}"


def read_masks(path: Path, fit: Fit, options: Options) -> list[Page]:
    """Returns one page, or one for each of the scan's slices."""
    for suffixes, remedy in _OTHER_FORMATS.items():
        if path.suffix.lower() in suffixes:
            raise BadFile(f"is in a format that octjax does not read. {remedy}")
    if is_labelme(path):
        document = read_json(path)
        sides = zip(("imageHeight", "imageWidth"), fit.shape, strict=True)
        drawn_on = tuple(int(document.get(key) or side) for key, side in sides)
        if drawn_on != fit.shape:
            _refuse(drawn_on, fit)
        return [Page(draw(document, fit.shape, options.mask_labels or ()))]
    if array_files.kind_of(path):
        pages = _from_arrays(path, fit, options)
    else:
        pages = _from_tiff(path, fit) or _from_picture(path, fit)
    numbered = len(pages) > 1 and has_class_numbers(pages)
    return [page._replace(numbered=numbered) for page in pages]


def beside_scan(found: list[Stored], path: Path, fit: Fit, options: Options) -> list[Stored]:
    """Returns a file's arrays without the scan's own, which it may hold too."""
    if len(found) < 2 or path != fit.array_file:
        return found
    scan = array_files.open_scan(path, options)[0]
    return [one for one in found if one.name != scan.name]


def _from_arrays(path: Path, fit: Fit, options: Options) -> list[Page]:
    scan, scan_axes = array_files.open_scan(fit.array_file, options) if fit.array_file else (None, "")
    found = beside_scan(array_files.open_arrays(path, "mask", options.variables), path, fit, options)
    if scan and found:
        found[0] = _on_grid_of(scan, found[0])

    def orders(stored: Stored) -> list[str]:
        usual = ["yxz", "zyx", "yzx"] if stored.kind == MATLAB else ["zyx", "yxz", "yzx"]
        if stored.kind == NIFTI:  # Programs differ in whether its rows or its columns come first.
            usual = [array_files.likely_axes(stored).strip("c") or "xyz", *map("".join, permutations("xyz"))]
        if scan and (stored.kind == scan.kind or stored.sides == scan.sides[:3] != scan.sides[:2]):
            usual.insert(0, scan_axes.replace("c", ""))
        return usual

    if not (fitting := [one for one in found if _axes(one.sides, orders(one), fit)]):
        if len(found) == 1:
            _refuse(found[0].sides, fit)
        held = array_files.listed(found)
        raise BadFile(f"holds {held}, but its scan is {fit}. Save the mask as an array of that shape.")
    stored = array_files.choose(fitting, MASK_NAMES, "mask")
    array = stored.load()
    if stored.name.startswith(("manualFluid", "automaticFluid")):  # Duke's files number each cyst.
        array = np.minimum(array, 1)
    axes = _axes(stored.sides, orders(stored), fit)
    slices_last = len(stored.shape) == 3 and (stored.kind != NUMPY or fit.slices > 1)
    return [Page(values) for values in _pages(array, axes, fit, slices_last)]


def _on_grid_of(scan: Stored, mask: Stored) -> Stored:
    """Turns and pads a NIfTI mask to its NIfTI scan's voxels, where both say where they lie."""
    if scan.affine is None or mask.affine is None or not np.linalg.det(scan.affine):
        return mask
    to_scan = np.linalg.solve(scan.affine, mask.affine)
    whole, turn = to_scan.round().astype(int), to_scan.round()[:3, :3]
    sides, room = (np.array((*one.shape, 1)[:3]) for one in (mask, scan))
    ends = np.stack([whole[:3, 3], whole[:3, 3] + whole[:3, :3] @ (sides - 1)])
    before, after = ends.min(axis=0), room - 1 - ends.max(axis=0)
    on_grid = np.allclose(turn @ turn.T, np.eye(3)) and (abs(to_scan - whole)[:3] @ [*sides, 1] < 0.5).all()
    # A smaller mask that starts at the first voxel may as well have been given the scan's header.
    if on_grid and min(*before, *after) >= 0 and (before.any() or not after.any()):
        from nibabel import apply_orientation, io_orientation

        def load() -> np.ndarray:
            array = mask.load().reshape(*sides, *mask.shape[3:])
            margins = [*zip(before, after, strict=True), *[(0, 0)] * (array.ndim - 3)]
            return np.pad(apply_orientation(array, io_orientation(to_scan)), margins)

        return Stored(NIFTI, (*room.tolist(), *mask.shape[3:]), load, voxel_um=scan.voxel_um)
    if mask.affine[:3, 3].any() and not np.allclose(to_scan, np.eye(4), atol=1e-3):
        raise BadFile(
            "does not lie on its scan's voxels, by their headers. Export it with the scan as its reference."
        )
    return mask


def _axes(sides: Sequence[int], orders: Sequence[str], fit: Fit) -> str:
    """Returns the first order that fits: of a stack or a single mask, and only then with channels."""
    single = [order.replace("z", "") for order in orders]
    channels = [order[:at] + "c" + order[at:] for order in (*orders, *single) for at in (len(order), 0, 1, 2)]
    channels = [order for order in channels if "ycx" not in order and "xcy" not in order]
    return next(iter(fitting_axes(sides, [*orders, *single, *channels], fit.sizes)), "")


def _pages(array: np.ndarray, axes: str, fit: Fit, slices_last: bool = False) -> Iterator[np.ndarray]:
    """Yields values or colours. A channel for each class becomes class numbers."""
    if array.dtype.kind not in "biuf":
        raise BadFile(f"holds {array.dtype} values. Number the classes 0, 1, 2, ...")
    stack = arranged(array, axes, "zyxc")
    if (count := stack.shape[-1]) == 1:
        yield from stack[..., 0]
        return
    top = stack.max()
    with_background = all(np.allclose(page.sum(axis=-1), max(top, 1), rtol=0.02) for page in stack)
    # Pages that each hold a lesion look the same as classes that each have a channel.
    channels = "z" in axes or (axes.endswith("c") and not slices_last)
    coloured = count in (3, 4) and 1 < top <= 255 and (channels or (axes.endswith("c") and top > 127))
    if coloured and not (count == 4 and with_background and stack[..., :3].any()):
        yield from stack.astype(np.uint8)
        return
    if not (with_background or channels) or count >= IGNORED or 1 < top != 255:
        _refuse(array.squeeze().shape, fit)
    for page in stack:
        drawn = page > max(top, 1) / 2
        if with_background:
            yield page.argmax(axis=-1)
        elif count == 3 and (drawn == drawn[..., :1]).all():  # grey, saved as RGB
            yield page[..., 0]
        elif (drawn.sum(axis=-1) > 1).any():
            raise BadFile(f"has {count} channels that overlap. Give each pixel one class.")
        else:
            yield np.where(drawn.any(axis=-1), drawn.argmax(axis=-1) + 1, 0)


def _from_tiff(path: Path, fit: Fit) -> list[Page]:
    """Reads what was saved as one array, of any type and shape. Pillow knows more compressions."""
    import tifffile

    if path.suffix.lower() not in (".tif", ".tiff"):
        return []
    try:
        with tifffile.TiffFile(path) as file:
            whole = len(file.series) == 1
        # Pages that were written one by one are each recorded as an array of their own.
        file = tifffile.TiffFile(path, is_shaped=None if whole else False)
    except tifffile.TiffFileError:
        return []
    with file:
        first, kinds = file.pages.first, tifffile.PHOTOMETRIC
        if (
            len(file.series) != 1
            or first.photometric not in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB, kinds.PALETTE)
            or first.compression not in (1, 8, 32946)  # none, and deflate
            or first.predictor > 2
            or first.bitspersample not in (1, 8, 16, 32, 64)
            or first.tags.valueof("Orientation", 1) != 1
        ):
            return []
        series = file.series[0]
        sides = [side for side in series.shape if side != 1]
        if not (axes := _axes(sides, ["zyx", "yxz"], fit)):
            _refuse(sides[:-1] if series.axes.endswith("S") else sides, fit)
        check_array(sides, series.dtype.itemsize)
        array = series.asarray()
        palette = np.asarray(first.colormap).T >> 8 if first.photometric == kinds.PALETTE else None
    if axes.endswith("c") and sides[-1] == 2 and first.extrasamples[:1] in ((1,), (2,)):  # grey and alpha
        array = array[..., [0, 0, 0, 1]]
    inverted = first.photometric == kinds.MINISWHITE
    return [Page(values, palette, either_way=inverted) for values in _pages(array, axes, fit)]


def _from_picture(path: Path, fit: Fit) -> list[Page]:
    with open_picture(path) as picture:
        # A JPEG's further pictures are previews, and so are a TIFF's narrower ones.
        frames = islice(ImageSequence.Iterator(picture), 1 if picture.format == "MPO" else MAX_FRAMES)
        widths = [frame.width for frame in frames]
        count = 1 if all(width < widths[0] for width in widths[1:]) else len(widths)
        pages = []
        for number in range(count):
            picture.seek(number)
            if sorted(picture.size) != sorted(fit.shape) or count not in (1, fit.slices):
                _refuse([count] * (count > 1) + [picture.height, picture.width], fit)
            pages.append(_page(picture))
            if pages[-1].values.shape[:2] != fit.shape:
                _refuse(pages[-1].values.shape[:2], fit)
    return pages


def _page(picture: Any) -> Page:
    inverted = getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
    lossy = picture.format in ("JPEG", "MPO") or "jpeg" in str(picture.info.get("compression"))
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode == "P":
        values, palette = np.asarray(picture), np.zeros((256, 3), np.uint8)
        listed = np.reshape(picture.getpalette(), (-1, 3))
        palette[: len(listed)] = listed
        clear = picture.has_transparency_data and np.asarray(picture.convert("RGBA"))[..., 3] == 0
        if not values[clear].any():
            return Page(values, palette)
    elif picture.mode in ("1", "L") and not picture.has_transparency_data:
        values = np.asarray(picture.convert("L"))
        # Pillow has applied the tag, though many programs write it without meaning it.
        return Page(255 - values if inverted else values, lossy=lossy, either_way=inverted)
    elif picture.mode[0] in "IF":
        return Page(np.asarray(picture))
    return Page(np.asarray(picture.convert("RGBA")), lossy=lossy)


def _refuse(sides: Sequence[int], fit: Fit) -> NoReturn:
    said = f"is {'×'.join(map(str, sides))}, but its scan is {fit}."
    pairs = {tuple(sides[:2]), tuple(sides[-2:])}
    if fit.shape in pairs or (len(sides) > 2 and fit.shape[::-1] in pairs and fit.slices not in sides):
        raise BadFile(
            f"{said} A stack of masks needs a page for each slice of its volume. If the slices are separate "
            "files, list them all, each with its `slice`."
        )
    if fit.shape[::-1] in pairs:
        raise BadFile(f"{said} It seems transposed, or turned by a quarter. Save it as the scan lies.")
    raise BadFile(f"{said} Check that it was drawn on this scan, and export it at the scan's size.")


def is_labelme(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_json(path: Path) -> dict[str, Any]:
    document = json.loads(path.read_bytes())
    if not (isinstance(document, dict) and isinstance(document.get("shapes"), list)):
        raise BadFile(
            "is not one of labelme's files, the only JSON that is read. From CVAT and other tools, export "
            "the masks as PNG."
        )
    return document


def all_labels(files: Iterable[Path]) -> tuple[str, ...]:
    """Returns the files' labels in alphabetical order. Labels that are small numbers keep them."""
    labels: set[str] = set()
    for file in filter(is_labelme, files):
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # reported with its row
            labels |= {str(shape["label"]).strip() for shape in read_json(file)["shapes"]}
    labels -= {*RESERVED, ""}
    numbers = [str(number) for number in range(1, MAX_MASK_CLASSES + 1)]
    if labels and labels <= set(numbers):
        return tuple(numbers[: max(map(int, labels))])
    return tuple(sorted(labels))


def draw(document: dict[str, Any], shape: tuple[int, int], labels: Sequence[str]) -> np.ndarray:
    """Returns class numbers. A later shape covers an earlier one."""
    numbers = RESERVED | {label: number for number, label in enumerate(labels, 1)}
    picture = Image.new("L", shape[::-1])
    pen = ImageDraw.Draw(picture)
    for one in document["shapes"]:
        label, kind = str(one["label"]).strip(), one.get("shape_type") or "polygon"
        if label not in numbers:
            raise BadFile(
                f"has the label {label!r}, which is not among the classes ({', '.join(labels) or 'none'}). "
                f"Mend it, or make the store with --mask-labels {','.join([*labels, label])}."
            )
        points, number = [(float(x), float(y)) for x, y in one["points"]], numbers[label]
        if not all(abs(place) < 4 * max(shape) for point in points for place in point):
            raise BadFile(f"has a {kind} far outside its scan. Draw it again on this scan.")
        corners = [tuple(np.min(points, axis=0)), tuple(np.max(points, axis=0))]
        if kind in ("polygon", "oriented_rectangle"):
            pen.polygon(points, fill=number, outline=number)
        elif kind == "rectangle":
            pen.rectangle(corners, fill=number)
        elif kind in ("circle", "point"):
            pen.circle(points[0], math.dist(*points) if kind == "circle" else LINE_PIXELS / 2, fill=number)
        elif kind in ("line", "linestrip"):
            pen.line(points, fill=number, width=LINE_PIXELS)
        elif kind == "mask":
            with Image.open(io.BytesIO(base64.b64decode(one["mask"])), formats=["PNG"]) as patch:
                check_image(patch.height, patch.width)
                inside = Image.fromarray(np.asarray(patch.convert("L")) > 0)
            picture.paste(number, (int(corners[0][0]), int(corners[0][1])), inside)
        else:
            raise BadFile(f"has a shape of the kind {kind!r}, which outlines nothing. Delete it.")
    return np.asarray(picture)
