"""Turns a page of a mask into class numbers, whether it holds numbers, greys, colours or transparency.

Smoothed edges and JPEG leave blends between the classes' colours, which must be told from classes of their
own. A tolerance for them is a share of the gap between the two nearest classes.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from octjax.errors import BadFile, InputError, some
from octjax.ingest.annotations.colours import LONE, WHITE, colour_flag, hex_colour, levels_of
from octjax.ingest.options import Options
from octjax.storage.roles import IGNORED

MAX_MASK_CLASSES = 32
"""Higher values are greys rather than class numbers, unless most of the numbers below them occur too."""
VOID = "#e0e0c0"
"""The colour of index 255 in PASCAL VOC's and labelme's palette."""
_CORNERS = ([0, 0, -1, -1], [0, -1, 0, -1])

SMALLEST_GAP = 32
"""Values that lie closer are class numbers, with nothing between them."""
FAINTEST_JPEG = 48
"""Below this level, JPEG's noise is as large as the steps between classes."""
MOST_CLEAN_SHADES = 32
"""A picture with more is as noisy as a JPEG, and may have been one."""
FEWEST_BLENDS = 3
"""Smoothing leaves at least so many shades between two colours. Fewer may be thin classes of their own."""
_LUMA = np.array([0.299, 0.587, 0.114])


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
        raise BadFile("is a JPEG, which blurs the value of --mask-ignore. Save it as PNG.")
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
            raise BadFile(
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
        raise BadFile("has fractions between its class numbers. Resize masks by the nearest pixel.")
    return values.round().astype(np.int64), missing


def _without_opacity(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where the page is transparent, and its colours. A soft edge is cut at half."""
    if values.shape[2:] != (4,):
        return np.zeros(values.shape[:2], bool), values
    opacity = values[..., 3]
    if not opacity.any() and np.ptp(values[..., :3], axis=(0, 1)).any():
        raise BadFile("is wholly transparent, but has colours underneath. Save it without transparency.")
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
            raise BadFile(f"has several colours: {some(found)}. {_name_them([ground, *found])}")
    if page.lossy:
        if 0 < values.max() < FAINTEST_JPEG:
            raise BadFile("is a JPEG, which blurs small class numbers. Save the mask as PNG.")
        return _one_class(page, values)
    if values.ndim == 3:
        return _one_class(page, values)

    present = np.unique(values).tolist()
    if present[0] < 0:
        raise BadFile(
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
            raise BadFile(f"has several {greys}: {some(drawn)}. {_name_them(found)}")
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
        raise BadFile(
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


def nearest(
    pixels: np.ndarray, known: np.ndarray, lossy: bool, fewest_blends: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pixel's place in `known`, and where it is neither such a colour nor on an edge of some."""
    gap = min(np.linalg.norm(known[:n] - known[n], axis=1).min() for n in range(1, len(known)))
    if lossy and gap < FAINTEST_JPEG:
        raise BadFile("is a JPEG, which blurs values that lie so close. Save the mask as PNG.")
    found = np.stack([(pixels == colour).all(axis=-1) for colour in known])
    places, unknown = found.argmax(axis=0), np.asarray(~found.any(axis=0))
    if gap < SMALLEST_GAP or not unknown.any():
        return places, unknown

    others = pixels[unknown]
    noisy = lossy or len(_distinct(others)[0]) > MOST_CLEAN_SHADES
    near, far = (max(0.15 * gap, 40 * lossy), max(0.45 * gap, 110 * lossy)) if noisy else (0.02 * gap, 12)
    distances = _distances(others, known)
    found[:, unknown], distant = distances <= near, distances.min(axis=0) > near
    places[unknown] = _distances(others, known, lossy).argmin(axis=0)
    # An edge goes to a class that lies beside it, though its blend may have another's colour.
    beside = ndimage.maximum_filter(ndimage.binary_opening(found, np.ones((1, 2, 2))), (1, 5, 5))
    astray = ~np.take_along_axis(beside, places[None], 0)[0] & (beside.sum(axis=0) > 1)
    astray &= ~(found.any(axis=0) & lossy)
    places[astray] = (_distances(pixels[astray], known, lossy) + 1e6 * ~beside[:, astray]).argmin(axis=0)

    foreign = np.zeros_like(unknown)
    flat = even_pixels(pixels, lossy * 0.08 * gap)[unknown]
    foreign[unknown] = distant & (flat | _unmixable(others, known, far))
    if noisy:
        return places, foreign & (foreign.sum() > 3 + 0.01 * np.count_nonzero(places))
    # With few shades, each must lie on a slope, as a thin class of its own does not.
    level, blends = pixels.sum(axis=-1), len(_distinct(others[distant])[0])
    sloping = (ndimage.minimum_filter(level, 3) < level) & (level < ndimage.maximum_filter(level, 3))
    if blends < fewest_blends or (blends < 8 and sloping[unknown][distant].mean() < 0.75):
        foreign[unknown] = distant
    return places, foreign


def has_second_colour(pixels: np.ndarray, colour: np.ndarray) -> bool:
    """Whether lines that are too thin to be even anywhere have another hue, or another strength."""
    strength = pixels.max(axis=-1) / colour.max()
    enough = 3 + 0.1 * (strength > 0.5).sum()
    summit = ndimage.maximum_filter(strength, 5)
    # Thin lines of one class fade by degrees, but those of a darker class peak at one level.
    peaks = summit[(summit > 0.3) & (summit < 0.72) & (strength > 0.8 * summit)]
    if len(peaks) > enough and (abs(peaks - np.median(peaks)) < 0.06).mean() > 0.6:
        return True
    if pixels.shape[2] == 1:
        return (strength > 1.4).sum() > enough
    drawn = pixels[strength > 0.3]
    tints, tint = drawn - (drawn @ _LUMA)[:, None], colour - colour @ _LUMA
    along = (tints @ tint / max(tint @ tint, 1)).clip(0, 2)[:, None]
    stray = np.linalg.norm(tints - along * tint, axis=1) > max(25, 0.2 * np.linalg.norm(tint))
    return (stray | (drawn @ _LUMA > colour @ _LUMA + 80)).sum() > enough / 2


def even_pixels(pixels: np.ndarray, within: float) -> np.ndarray:
    """True where a pixel's eight neighbours have its colour."""
    spread = ndimage.maximum_filter(pixels, (3, 3, 1)) - ndimage.minimum_filter(pixels, (3, 3, 1))
    return spread.max(axis=-1) <= within


def main_colours(pixels: np.ndarray, among: np.ndarray, lossy: bool) -> list[np.ndarray]:
    """Returns the colours of the pixels `among`, the commonest first, and without their blends if noisy."""
    shades, where = _distinct(pixels[among].astype(int))
    if not lossy and len(shades) <= MOST_CLEAN_SHADES:
        order = np.argsort(-np.bincount(where), kind="stable")
        has_area = np.bincount(where, even_pixels(pixels, 0)[among])[order] > 0
        smoothed = has_area.sum() > 1 and (~has_area).sum() >= FEWEST_BLENDS
        return list(shades[order[has_area] if smoothed else order])
    even = pixels[among & even_pixels(pixels, FAINTEST_JPEG)].astype(int)
    left = even if len(even) and np.ptp(even, axis=0).max() > FAINTEST_JPEG else pixels[among].astype(int)
    kept: list[np.ndarray] = []
    while len(left) > 2 * bool(kept) and len(kept) < MOST_CLEAN_SHADES:
        where = _distinct(left // SMALLEST_GAP)[1]
        shade = np.median(left[where == np.bincount(where).argmax()], axis=0).astype(int)
        left = left[np.linalg.norm(left - shade, axis=1) > 70]
        rounded = np.minimum((shade + 64) // 128 * 128, 255)
        kept.append(np.where(abs(shade - rounded) < 24, rounded, shade))
    return kept


def _distances(pixels: np.ndarray, known: np.ndarray, lossy: bool = False) -> np.ndarray:
    """Returns colours × pixels. Brightness counts for more in a JPEG, which keeps it sharp."""
    distances = np.stack([np.linalg.norm(pixels - colour, axis=1) for colour in known])
    if lossy and pixels.shape[1] == 3:
        return np.hypot(distances, 4 * (pixels @ _LUMA - (known @ _LUMA)[:, None]))
    return distances


def _unmixable(pixels: np.ndarray, known: np.ndarray, within: float) -> np.ndarray:
    """True for each colour that no mixture of the known ones comes near."""
    from scipy.optimize import nnls

    step = max(1, int(within / 8))
    coarse, where = _distinct(pixels // step * step)
    mixing = np.vstack([known.T, np.full(len(known), 1e4)])  # The last row makes the shares add up to 1.
    return np.array([nnls(mixing, [*(shade + step // 2), 1e4])[1] for shade in coarse])[where] > within


def _distinct(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the different rows, and each row's place among them. Packed, they sort much faster."""
    packed = pixels.astype(np.int64) @ 256 ** np.arange(pixels.shape[1])
    _, first, where = np.unique(packed, return_index=True, return_inverse=True)
    return pixels[first], where
