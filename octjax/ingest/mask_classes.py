"""Turns a page of a mask into class numbers, whether it holds numbers, greys, colours or transparency."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from octjax.errors import InputError, some
from octjax.ingest.blends import (
    FAINTEST_JPEG,
    FEWEST_BLENDS,
    even_pixels,
    has_second_colour,
    main_colours,
    nearest,
)
from octjax.ingest.colours import IGNORED, LONE, WHITE, colour_flag, hex_colour, levels_of
from octjax.ingest.options import Options

MAX_MASK_CLASSES = 32
"""Higher values are greys rather than class numbers, unless most of the numbers below them occur too."""
VOID = "#e0e0c0"
"""The colour of index 255 in PASCAL VOC's and labelme's palette."""
_CORNERS = ([0, 0, -1, -1], [0, -1, 0, -1])


class Page(NamedTuple):
    values: np.ndarray
    """height × width, or × 3 or 4 for colours and opacity."""
    palette: np.ndarray | None = None
    lossy: bool = False
    either_way: bool = False
    """Whether it is a TIFF that calls zero white. Some programs mean that, and others do not."""
    numbered: bool = False
    """Whether its stack holds class numbers."""


class Mask(NamedTuple):
    classes: np.ndarray
    colours: dict[int, str | None]
    """The colour that the file gave each class, or None for a plain number. Empty if the user named them."""


def has_class_numbers(pages: Sequence[Page]) -> bool:
    present = {x for page in pages if page.values.ndim == 2 for x in np.unique(page.values).tolist() if x > 0}
    whole = all(page.values.dtype != bool for page in pages) and all(x % 1 == 0 for x in present)
    return whole and _are_numbers(sorted(present - {255, 65535}))


def classify(page: Page, options: Options) -> Mask:
    values, ignored = _whole_numbers(page.values)
    ignore, named = options.mask_ignore, [one.split("+") for one in options.mask_colours or ()]
    if ignore is not None and page.lossy:
        raise InputError("is a JPEG, which blurs the value of --mask-ignore. Save it as PNG.")
    if page.either_way and _fills(values != (255 if named and WHITE in named[0] else 0)):
        values = 255 - values
    clear, values = _without_opacity(values)
    if values.ndim == 3 and (values == values[..., :1]).all():
        values = values[..., 0]
    if isinstance(ignore, str):
        ignored = ignored | (np.where(clear[..., None], 0, _rgb(values, page)) == levels_of(ignore)).all(-1)
    elif ignore is not None:
        ignored = ignored | (np.atleast_3d(values) == ignore).all(-1)
    if named:
        mask = Mask(_by_named(page, values, clear | ignored, named), {})
    else:
        mask = _by_itself(page, values, clear, ignored)
        in_corners = (mask.classes == x for x in set(mask.classes[_CORNERS].tolist()) - {0, IGNORED})
        if (ground := next(filter(_fills, in_corners), None)) is not None:
            found = _found(page, values, ~ignored)
            if ground.mean() <= 0.5:
                first = levels_of(_found(page, values, ground)[0])
                found.sort(key=lambda name: math.dist(levels_of(name), first))
            found = _in_order(found)
            raise InputError(
                f"has a class that fills the scan and its borders. If that is the background, pass "
                f"{colour_flag([*found, 'black'][: max(2, len(found))])}. If not, name the background first."
            )
    return mask._replace(classes=np.where(ignored, IGNORED, mask.classes).astype(np.uint8))


def _whole_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns integers, and where they are NaN. True is white, and so is a probability of 1."""
    missing = np.zeros(values.shape[:2], bool)
    if values.dtype == bool:
        return values * np.uint8(255), missing
    if values.dtype.kind != "f":
        return (values if values.dtype == np.uint8 else values.astype(np.int64)), missing
    missing = ~np.isfinite(values)
    values = np.where(missing, 0, values)
    fractions = (abs(values - values.round()) > 1e-3).any()  # NIfTI's scaling leaves smaller ones.
    if fractions and values.max() < 1.5:
        steps = len(np.unique(values)) < FEWEST_BLENDS + 2
        values = (255 * (values if steps else values >= 0.5)).round()
    elif fractions and values.max() <= MAX_MASK_CLASSES:
        raise InputError("has fractions between its class numbers. Resize masks by the nearest pixel.")
    return values.round().astype(np.int64), missing


def _without_opacity(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where the page is transparent, and its colours. A soft edge is cut at half."""
    if values.shape[2:] != (4,):
        return np.zeros(values.shape[:2], bool), values
    opacity = values[..., 3]
    if not opacity.any() and np.ptp(values[..., :3], axis=(0, 1)).any():
        raise InputError("is wholly transparent, but has colours underneath. Save it without transparency.")
    soft = len(np.unique(opacity)) >= FEWEST_BLENDS + 2
    # Classes may differ in opacity, so an edge is held against what lies beside it.
    least = ndimage.maximum_filter(opacity, 7) / 2 if soft else 0
    return (opacity <= least) | (opacity < 0.1 * opacity.max() * soft), values[..., :3]


def _rgb(values: np.ndarray, page: Page) -> np.ndarray:
    if page.palette is not None:
        return page.palette[values].astype(np.int16)
    values = values >> 8 if values.max() > 255 else values
    return np.broadcast_to(np.atleast_3d(values), (*values.shape[:2], 3)).astype(np.int16)


def _fills(drawn: np.ndarray) -> bool:
    """Whether it lies as a background does: all round the page, or on most of it and of its border."""
    border = np.concatenate([drawn[0], drawn[-1], drawn[:, 0], drawn[:, -1]])
    return bool(border.all() or (drawn[_CORNERS].sum() > 2 and min(border.mean(), drawn.mean()) > 0.5))


def _are_numbers(values: list[int]) -> bool:
    return bool(values) and values[-1] <= max(MAX_MASK_CLASSES, min(2 * len(values), 127))


def _by_itself(page: Page, values: np.ndarray, clear: np.ndarray, ignored: np.ndarray) -> Mask:
    """Reads class numbers, or else one class in any colour."""
    blank = clear | ignored
    values = np.where(blank if values.ndim == 2 else blank[..., None], 0, values)
    if clear.any() and page.palette is None:
        # Black is a pen's colour on a transparent sheet, unless it is the ground of other colours.
        black = ~blank & ~np.atleast_3d(values).any(axis=-1)
        if black.any() and (black == ~blank).all():
            return Mask(black, {LONE: "#000000"})
        if 0 < black.sum() < clear.sum():
            found = ["#000000", *_found(page, values, ~blank & ~black)]
            ground = next(name for name in (WHITE, "#808080", "#010101") if name not in found)
            raise InputError(f"has several colours: {some(found)}. {_name_them([ground, *found])}")
    if page.lossy:
        if 0 < values.max() < FAINTEST_JPEG:
            raise InputError("is a JPEG, which blurs small class numbers. Save the mask as PNG.")
        return _one_class(page, values)
    if values.ndim == 3:
        return _one_class(page, values)

    present = np.unique(values).tolist()
    if present[0] < 0:
        raise InputError(
            f"has the value {present[0]}. If it marks pixels to leave out, pass --mask-ignore {present[0]}."
        )
    white = 65535 if present[-1] > 255 else 255
    numbers = [x for x in present if 0 < x != white]
    shown: dict[int, str | None] = dict.fromkeys(present)
    if page.palette is not None and len(np.unique(page.palette[present], axis=0)) == len(present):
        # A palette says nothing if it gives two classes one colour, or each value its own grey.
        shown = {x: None if (page.palette[x] == x).all() else hex_colour(page.palette[x]) for x in present}
    indexed = any(shown[x] for x in numbers)
    # A palette, or a long run of numbers, may hold the shades of one class's soft edge.
    if len(numbers) > (FEWEST_BLENDS if indexed else MAX_MASK_CLASSES):
        with suppress(InputError):
            return _one_class(page, values)
    if not (indexed or _are_numbers(numbers) or shown.get(255) == VOID or (page.numbered and not numbers)):
        if present[-1] == white and not numbers:
            return Mask(values > 0, {LONE: WHITE})
        return _one_class(page._replace(palette=None), values)
    colours = {x: shown[x] for x in present if x != white} | dict.fromkeys([IGNORED] * (white in present))
    return Mask(np.where(values == white, IGNORED, values), colours)


def _one_class(page: Page, values: np.ndarray) -> Mask:
    """Cuts a single colour at half its strength, or else asks for the colours."""
    pixels = np.atleast_3d(values * (255 / values.max()) if values.max() > 255 else values)
    pixels = _rgb(values, page) if page.palette is not None else pixels.round().astype(np.int16)
    strength = pixels.max(axis=-1)
    strong = strength > strength.max() / 2
    if not strong.any():
        return Mask(strong, {})
    plain = strong & (pixels == pixels[strong][0]).all(axis=-1)
    if (plain == (strength > 0)).all():
        classes, colour, sure = plain, pixels[strong][0], True
    else:
        even = strong & even_pixels(pixels, page.lossy * 0.1 * strength.max())
        among, place = (even, 0.5) if (sure := bool(even.any())) else (strong, 0.95)
        colour = pixels[among][np.argsort(strength[among])[int(place * among.sum())]]
        if not sure and pixels.shape[2] == 1 and strength.max() > 200:  # Thin lines never reach white.
            colour = np.array([255])
        classes, foreign = nearest(pixels, np.stack([0 * colour, colour]), page.lossy, FEWEST_BLENDS)
        if foreign.any() or has_second_colour(pixels, colour):
            found = _found(page, values, strength >= 0)
            drawn = [name for name in _in_order(found) if name not in ("#000000", "0")]
            greys = "greys" if values.ndim == 2 and page.palette is None else "colours"
            raise InputError(f"has several {greys}: {some(drawn)}. {_name_them(found)}")
    name = hex_colour(np.resize(colour, 3)) if values.max() <= 255 else WHITE
    name = name if values.max() <= 255 or values.max() > 65000 else str(values.max())
    return Mask(classes, {LONE: name} if sure else {})


def _name_them(found: Sequence[str]) -> str:
    return f"Name those of the classes 0, 1, 2, ... in all masks, as in {colour_flag(_in_order(found))}."


def _in_order(found: Sequence[str]) -> list[str]:
    """The commonest is the background. Numbers keep their order."""
    return [found[0], *sorted(found[1:], key=lambda name: (len(name), name))]


def _by_named(page: Page, values: np.ndarray, blank: np.ndarray, named: list[list[str]]) -> np.ndarray:
    names = [name for one in named for name in one]
    if values.ndim == 2 and not any(name.startswith("#") for name in names):
        pixels, known = values[..., None].astype(np.int64), np.array([[int(name)] for name in names])
    else:
        pixels, known = _rgb(values, page), np.array([levels_of(name) for name in names])
    places, foreign = nearest(np.where(blank[..., None], known[0], pixels), known, page.lossy, 1)
    if foreign.any():
        lacking = some(_found(page, values, foreign))
        raise InputError(
            f"has colours that --mask-colours lacks: {lacking}. Add them, with the background first."
            + " Or save the mask as PNG, as JPEG blurs colours." * page.lossy
        )
    return np.repeat(np.arange(len(named)), list(map(len, named)))[places]


def _found(page: Page, values: np.ndarray, among: np.ndarray) -> list[str]:
    """Returns the main colours or numbers as --mask-colours takes them, the commonest first."""
    pixels = np.atleast_3d(values if page.palette is None else page.palette[values])
    kept = main_colours(pixels, among, page.lossy)
    plain = {0: "#000000", 255: WHITE} if {one[0] for one in kept} <= {0, 255} else {}
    return [hex_colour(one) if len(one) == 3 else plain.get(one[0], str(one[0])) for one in kept]
