"""Tells a mask's classes from the blends that smoothed edges and JPEG leave between their colours.

Pixels are height × width × 1 or 3. A tolerance is a share of the gap between the two nearest classes.
"""

import numpy as np
from scipy import ndimage

from octjax.errors import InputError

SMALLEST_GAP = 32
"""Values that lie closer are class numbers, with nothing between them."""
FAINTEST_JPEG = 48
"""Below this level, JPEG's noise is as large as the steps between classes."""
MOST_CLEAN_SHADES = 32
"""A picture with more is as noisy as a JPEG, and may have been one."""
FEWEST_BLENDS = 3
"""Smoothing leaves at least so many shades between two colours. Fewer may be thin classes of their own."""
_LUMA = np.array([0.299, 0.587, 0.114])


def nearest(
    pixels: np.ndarray, known: np.ndarray, lossy: bool, fewest_blends: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pixel's place in `known`, and where it is neither such a colour nor on an edge of some."""
    gap = min(np.linalg.norm(known[:n] - known[n], axis=1).min() for n in range(1, len(known)))
    if lossy and gap < FAINTEST_JPEG:
        raise InputError("is a JPEG, which blurs values that lie so close. Save the mask as PNG.")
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
