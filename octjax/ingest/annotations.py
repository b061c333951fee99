"""Reads the masks and layer surfaces that belong to a scan."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from octjax.errors import InputError, some
from octjax.ingest.colours import WHITE, hex_colour
from octjax.ingest.formats.pictures import open_picture
from octjax.ingest.options import Options

MAX_MASK_CLASSES = 32
"""A mask with more values, up to nearly white, is taken for black and white with blurred edges."""
MAX_SURFACES = 64
IGNORED = 255
"""How a store holds the pixels of --mask-ignore."""
_NAME_THEM = "Name those of the classes 0, 1, 2, ... as in --mask-colours black,red,lime."


class Mask(NamedTuple):
    classes: np.ndarray
    colours: dict[int, str | None]
    """The colour that the file gave each class, or None for a plain number. Empty if the user named them."""


def read_mask(path: Path, shape: tuple[int, int], options: Options) -> Mask:
    """Reads class numbers from named colours, palette indices or grey values."""
    with open_picture(path) as picture:
        lossy = picture.format == "JPEG"
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.size[::-1] != shape:
            raise InputError(
                f"is {picture.height}×{picture.width}, but its scan is {shape[0]}×{shape[1]}. Resize it."
            )
        plain = picture.mode in ("P", "L", "I", "I;16")
        values, palette = np.asarray(picture if plain else picture.convert("RGB")), picture.getpalette()
        if "A" in picture.mode and not np.ptp(values) and np.ptp(np.asarray(picture.getchannel("A"))):
            raise InputError("is drawn only in its transparency. Save it as white on black.")
        ignore, ignored = options.mask_ignore, np.zeros(shape, bool)
        if isinstance(ignore, str):
            ignored = _packed(picture) == int(ignore[1:], 16)
        elif ignore is not None:
            ignored = (np.atleast_3d(values) == ignore).all(axis=-1)
        if ignore is not None and lossy:
            raise InputError("is a JPEG, which blurs the value of --mask-ignore. Save it as PNG.")
        if options.mask_colours:
            mask = Mask(_by_colour(_packed(picture), options.mask_colours, ignored), {})
        else:
            mask = _by_number(values * ~(ignored[..., None] if values.ndim == 3 else ignored), lossy, palette)
    return mask._replace(classes=np.where(ignored, IGNORED, mask.classes).astype(np.uint8))


def _packed(picture: Image.Image) -> np.ndarray:
    """Returns each pixel's colour as one number. What is transparent is black."""
    pixels = np.asarray(picture.convert("RGBA"), np.int32)
    return pixels[..., :3] @ [1 << 16, 1 << 8, 1] * (pixels[..., 3] > 0)


def _by_colour(packed: np.ndarray, colours: tuple[str, ...], ignored: np.ndarray) -> np.ndarray:
    classes = np.where(ignored, 0, -1)
    for number, colour in enumerate(colours):
        classes[packed == int(colour[1:], 16)] = number
    if unknown := Counter(packed[classes < 0].tolist()):
        found = [f"#{colour:06x}" for colour, _ in unknown.most_common()]
        raise InputError(
            f"has colours that --mask-colours lacks: {some(found)}. "
            "Add them, with the background first, or save the mask as PNG without smoothed edges."
        )
    return classes


def _by_number(values: np.ndarray, lossy: bool, palette: list[int] | None) -> Mask:
    """White, or a single colour, is class 1."""
    if values.ndim == 3:
        if not lossy and (values.min(axis=-1) != values.max(axis=-1)).any():
            colours = [hex_colour(x.tolist()) for x in np.unique(values[values.any(axis=-1)], axis=0)]
            if len(colours) > 1:
                raise InputError(f"has several colours: {some(colours)}. {_NAME_THEM}")
            return Mask(values.max(axis=-1) > 0, {1: colours[0]})
        values = values.max(axis=-1)

    white = 65535 if values.max() > 255 else 255
    present = np.unique(values).tolist()
    if lossy or (len(present) > MAX_MASK_CLASSES and present[-1] > white / 2):
        return Mask(values > white / 2, {})
    classes = np.where(values == white, 1, values)
    if (1 in present and white in present) or classes.min() < 0 or classes.max() > 255:
        raise InputError(
            f"has the values {present}. Number the classes 0, 1, 2, ..., or use black and white. If "
            f"{present[-1]} marks pixels to leave out, pass --mask-ignore {present[-1]}."
        )
    shown = {
        x: hex_colour(palette[3 * x :][:3]) if palette else WHITE if x == white else None for x in present
    }
    # A palette that gives two classes one colour says nothing of them.
    counts = Counter(shown.values())
    return Mask(
        classes, {1 if x == white else x: one if counts[one] == 1 else None for x, one in shown.items()}
    )


def read_layers(path: Path, width: int) -> np.ndarray:
    """Reads an array of surfaces × columns, in pixel rows of the scan, with NaN for an unknown surface."""
    try:
        rows = np.lib.format.open_memmap(path, mode="r")  # Never unpickles, and reads nothing yet.
    except ValueError as error:
        raise InputError(
            f"is not a whole .npy file of numbers ({error}). Write it with numpy.save."
        ) from error
    right_shape = rows.ndim == 2 and rows.shape[1] == width and 0 < len(rows) <= MAX_SURFACES
    if rows.dtype.kind not in "fiu" or not right_shape:
        raise InputError(
            f"holds {rows.dtype} of shape {rows.shape}. It needs numbers: up to {MAX_SURFACES} surfaces × "
            f"the scan's {width} columns."
        )
    return np.where(np.isfinite(rows), rows, np.nan).astype(float)
