"""Registers the volumes of one eye, by their en-face images and the shape of a deep surface.

A place is a complex number, in µm from a volume's middle: its real part runs to the right along the B-scans,
and its imaginary part down the rows of a map.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

STEP_UM, COARSE_UM = 50.0, 100.0
"""Volumes are compared at points so far apart, after a search on the coarser grid."""
FEWEST_SLICES = 5
ANGLES_DEGREES = (0, -3, 3, -6, 6)
"""The search starts from the best of these turns."""
FURTHEST_UM, MOST_DEGREES = 2_500.0, 15.0
LEAST_MATCH = 0.3
"""With a lower correlation, a registration has failed. Different simulated eyes reach 0.2."""
VESSEL_UM, LESION_UM = 150.0, 600.0
"""Detail finer than the first is mostly vessels' shadows, and what is coarser than the second is light."""
_FAINTEST = np.array([0.005, 0.005, 1.5])
"""For each of the three views, a contrast that may be only rounding."""


@dataclass(frozen=True)
class Plane:
    """Values at each column of each B-scan of a raster, with NaN where they are unknown."""

    values: Float[np.ndarray, "channels slices columns"]
    slice_um: float
    column_um: float

    @property
    def places(self) -> np.ndarray:
        down, right = (np.arange(count) - (count - 1) / 2 for count in self.values.shape[1:])
        return right[None] * self.column_um + 1j * down[:, None] * self.slice_um

    def at(self, places: np.ndarray) -> np.ndarray:
        """Interpolates each channel linearly, with NaN beyond the raster and beside a NaN."""
        from scipy.ndimage import map_coordinates

        down, right = ((count - 1) / 2 for count in self.values.shape[1:])
        indices = np.array([places.imag / self.slice_um + down, places.real / self.column_um + right])
        return np.array([map_coordinates(x, indices, order=1, cval=np.nan) for x in self.values])

    def resampled(self, slice_um: float, column_um: float) -> "Plane":
        """Returns it on another grid with the same middle."""
        sides = zip(
            self.values.shape[1:], (self.slice_um / slice_um, self.column_um / column_um), strict=True
        )
        grid = Plane(np.empty((0, *(int((n - 1) * x) + 1 for n, x in sides))), slice_um, column_um)
        return replace(grid, values=self.at(grid.places))

    def blurred(self, down_um: float, across_um: float) -> Self:
        """Returns Gaussian means of the known values. What was unknown stays so."""
        from scipy.ndimage import gaussian_filter

        known, sigma = np.isfinite(self.values), (0, down_um / self.slice_um, across_um / self.column_um)
        sums, weights = (
            gaussian_filter(x, sigma, output=float, mode="constant", truncate=3.0)
            for x in (np.nan_to_num(self.values), known)
        )
        return replace(self, values=sums / np.where(known, weights, np.nan))


class Motion(NamedTuple):
    """Takes a place in one volume to the same tissue's place in another."""

    shift_um: complex = 0j
    turn: complex = 1 + 0j

    def __call__(self, places: Any) -> Any:
        return self.turn * places + self.shift_um

    def then(self, other: "Motion") -> "Motion":
        return Motion(other.turn * self.shift_um + other.shift_um, other.turn * self.turn)

    @property
    def inverse(self) -> "Motion":
        return Motion(-self.shift_um / self.turn, 1 / self.turn)

    @property
    def degrees(self) -> float:
        """Clockwise, on a map."""
        return float(np.angle(self.turn, deg=True))


class Registered(NamedTuple):
    motion: Motion | None  # None if it failed
    match: float  # the correlation of the two volumes' detail


def en_face(scan: UInt8[np.ndarray, "height width channels"]) -> Float[np.ndarray, "3 width"]:
    """Returns three views of each column: its mean, and the brightness and the row of its deep bright band.

    That band is the pigment epithelium, on which the vessels cast their shadows. It needs no segmentation.
    """
    from scipy.ndimage import uniform_filter1d

    binning = max(len(scan) // 100, 1)
    grey = np.asarray(Image.fromarray(np.atleast_3d(scan)[..., 0]).reduce((1, binning)), np.float32)
    smooth = uniform_filter1d(grey, grey.shape[1] // 64 * 2 + 1, axis=1)
    share = np.square(np.square(np.maximum(smooth - smooth.mean(axis=0, keepdims=True), 0))).cumsum(axis=0)
    share /= share[-1:] + 1e-9
    # The rows that hold the deeper part of the brightness, less its last specks.
    weights = np.diff(share.clip(0.5, 0.9), axis=0, prepend=np.float32(0.5)) / 0.4
    rows = np.arange(len(grey), dtype=np.float32)
    band = rows @ weights
    near = np.maximum(1 - np.square((rows[:, None] - band[None]) / (0.06 * len(grey) + 1)), 0)
    return np.array([grey.mean(axis=0), (near * grey).sum(axis=0) / near.sum(axis=0), binning * band])


def register_visits(visits: Sequence[Plane]) -> list[Registered]:
    """Takes one eye's `en_face` views in order of time, and returns each one's motion to the first.

    A visit that no longer looks like the first is tried against the latest that was registered.
    """
    details = [_detail(visit) for visit in visits]
    found, latest = [Registered(Motion(), 1.0)], 0
    for number, detail in enumerate(details[1:], 1):
        motion, match = _register(details[0], detail)
        if motion is None and latest and (via := _register(details[latest], detail)).motion:
            motion, match = via.motion.then(found[latest].motion or Motion()), via.match
        found.append(Registered(motion, match))
        latest = number if motion else latest
    return found


class _Detail(NamedTuple):
    plane: Plane
    every: int  # Its rows between two B-scans are interpolated.


def _detail(views: Plane) -> _Detail | None:
    """Keeps what belongs to the eye. Each B-scan has a gain, a depth, a tilt and a curvature of its own."""
    values = np.concatenate([np.log(views.values[:2] + 1.0), views.values[2:]], dtype=float)
    known = np.isfinite(values)
    if known.any(axis=(0, 2)).sum() < FEWEST_SLICES or values.shape[2] * views.column_um < LESION_UM:
        return None
    powers = np.vander(np.linspace(-1, 1, values.shape[2]), 3)
    weighted = powers.T[None, None] * known[:, :, None]
    fits = np.linalg.solve(weighted @ powers + 1e-9 * np.eye(3), weighted @ np.nan_to_num(values)[..., None])
    flat = replace(views, values=values - fits[..., 0] @ powers.T)
    flat = flat.blurred(max(STEP_UM - views.slice_um, 0) / 2, STEP_UM / 2)
    flat = flat.resampled(max(views.slice_um, STEP_UM), STEP_UM)

    every, smooth = round(flat.slice_um / STEP_UM), flat.blurred(0, VESSEL_UM)
    shadows = _along_vessels(_scaled(flat.values - smooth.values)[:2].mean(axis=0), every)
    fine = Plane(shadows[None], flat.slice_um / every, STEP_UM).blurred(20, 40)
    coarse = replace(flat, values=_scaled(smooth.values - flat.blurred(0, LESION_UM).values)[[0, 2]])
    # Lesions come and go, so what is coarse counts for less.
    both = np.concatenate([fine.values, 0.3 * coarse.at(fine.places * (1 - 1e-9))])
    return _Detail(replace(fine, values=both), every)


def _scaled(views: np.ndarray) -> np.ndarray:
    """Brings each view to a like contrast, and caps it so that no one lesion decides."""
    typical = np.array([np.median(abs(x[np.isfinite(x)])) if np.isfinite(x).any() else 0 for x in views])
    return np.tanh(views / (3 * np.hypot(typical, _FAINTEST))[:, None, None])


def _along_vessels(shadows: Float[np.ndarray, "slices columns"], every: int) -> np.ndarray:
    """Puts rows between the B-scans, along the slope on which four of them in turn are dark.

    Plain interpolation would cut a slanting vessel into dashes, which match best at whole slices' distances.
    """
    from scipy.ndimage import gaussian_filter1d
    from scipy.special import softmax

    slopes, columns = np.arange(-2 * every, 2 * every + 1)[:, None, None], np.arange(shadows.shape[1])

    def moved(values: np.ndarray, by: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, (columns + np.rint(by).astype(int)).clip(0, columns[-1]), axis=2)

    padded = np.pad(np.nan_to_num(shadows), [(1, 1), (0, 0)])[None].astype(np.float32)
    line = [moved(padded[:, n : n + len(shadows) - 1], (n - 1) * slopes) for n in range(4)]
    dark = np.minimum(line, 0)
    evidence = gaussian_filter1d(dark[1] * dark[2] + (dark[0] * dark[1] + dark[2] * dark[3]) / 2, 1.2, axis=2)
    weights = softmax(8 * evidence - (slopes / every) ** 2 / 2, axis=0)
    rows = np.repeat(shadows, every, axis=0)[: (len(shadows) - 1) * every + 1]
    for row, part in enumerate(np.arange(1, every) / every, 1):
        between = weights * ((1 - part) * line[1] + part * line[2])
        sums, total = (moved(x, -part * slopes).sum(axis=0) for x in (between, weights))
        rows[row::every] = np.where(np.isnan(shadows[1:] + shadows[:-1]), np.nan, sums / total)
    return rows


def _register(fixed: _Detail | None, moving: _Detail | None) -> Registered:
    if fixed is None or moving is None:
        return Registered(None, 0.0)
    if (found := _search(fixed, moving)).motion:
        return found
    # Oedema turns the dark pit into a bright mound, so the second try leaves out the coarse brightness.
    return _search(*(x._replace(plane=replace(x.plane, values=x.plane.values[::2])) for x in (fixed, moving)))


def _search(fixed: _Detail, moving: _Detail) -> Registered:
    """Searches by scikit-image's cross-correlation at a few turns, and then refines the best."""
    from skimage.registration import phase_cross_correlation

    sides_um = np.multiply(fixed.plane.values.shape[1:], (fixed.plane.slice_um, fixed.plane.column_um))
    canvas = Plane(
        np.empty((0, *((1.25 * sides_um // (8 * COARSE_UM)).astype(int) * 8 + 8))), COARSE_UM, COARSE_UM
    )
    first, second = (one.plane.blurred(0, COARSE_UM / 2) for one in (fixed, moving))
    reference, starts = np.nan_to_num(first.at(canvas.places)), []
    for turn in np.exp(1j * np.radians(ANGLES_DEGREES)):
        turned = np.nan_to_num(second.at(canvas.places / turn))
        if min(abs(reference).max(), abs(turned).max()) < 1e-3:
            return Registered(None, 0.0)
        (_, down, right), error, _ = phase_cross_correlation(reference, turned, normalization=None)
        starts.append((error, Motion(complex(right, down) * COARSE_UM, turn)))
    motion, match = _refined(fixed, moving, min(starts, key=lambda start: start[0])[1])
    plausible = abs(motion.shift_um) < FURTHEST_UM and abs(motion.degrees) < MOST_DEGREES
    return Registered(motion if plausible and match >= LEAST_MATCH else None, match)


def _refined(fixed: _Detail, moving: _Detail, start: Motion) -> tuple[Motion, float]:
    """Returns the motion under which each one's own B-scans best fit the other, and their correlation."""
    from scipy.optimize import least_squares

    ways, seen = [], []
    for (one, every), (other, _), way in (moving, fixed, start), (fixed, moving, start.inverse):
        scanned = Plane(one.values[:, ::every], one.slice_um * every, one.column_um)
        shared = np.isfinite(other.at(way(scanned.places)) + scanned.values).all(axis=0)
        wider = np.pad(np.nan_to_num(other.values), [(0, 0), (2, 2), (4, 4)], "edge")
        ways.append((replace(other, values=wider), scanned.places[shared]))
        seen.append(scanned.values[:, shared].ravel())
    if len(wanted := np.concatenate(seen)) < 100:
        return start, 0.0

    def motion(x: np.ndarray) -> Motion:
        """Takes changes in µm and in thousandths of a radian."""
        return Motion(start.shift_um + complex(x[0], x[1]), start.turn * np.exp(1j * x[2] / 1e3))

    def residuals(x: np.ndarray) -> np.ndarray:
        pairs = zip(ways, (motion(x), motion(x).inverse), strict=True)
        return (
            np.nan_to_num(np.concatenate([other.at(way(at)).ravel() for (other, at), way in pairs])) - wanted
        )

    def slopes(x: np.ndarray) -> np.ndarray:  # over steps that span the corners of the interpolation
        return np.array(
            [(residuals(x + d) - residuals(x - d)) / (2 * d.sum()) for d in np.diag([20, 20, 8])]
        ).T

    fit = least_squares(
        residuals, np.zeros(3), slopes, method="lm", ftol=1e-4, x_scale=[1, 1, 0.5], max_nfev=15
    )
    found = fit.fun + wanted
    return motion(fit.x), float(found @ wanted / (np.linalg.norm(found) * np.linalg.norm(wanted) + 1e-9))
