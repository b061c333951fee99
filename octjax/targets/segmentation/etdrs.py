"""The nine sectors of the ETDRS grid, on a map of a volume."""

import numpy as np
from jaxtyping import Float

SECTORS = (
    "central",
    *(
        f"{ring}_{side}"
        for ring in ("inner", "outer")
        for side in ("superior", "nasal", "inferior", "temporal")
    ),
)
RADII_UM = (500.0, 1_500.0, 3_000.0)
STEP_UM = 12.5
"""The map is sampled so finely, between its B-scans and its columns."""
LEAST_COVER = 0.8
"""A sector of which less was scanned has no mean. A raster of 20° covers over nine tenths of each."""


def sector_means(
    maps: Float[np.ndarray, "layers slices width"], slice_um: float, column_um: float, eye: str | None
) -> Float[np.ndarray, "layers 9"]:
    """Returns the mean of each map in each of `SECTORS`, about the map's centre.

    A map is seen as the fundus is: superior at the top, and so nasal to the right in a right eye. Without
    an `eye`, "R" or "L", the nasal and temporal sectors are NaN.
    """
    places = np.arange(-RADII_UM[-1] + STEP_UM / 2, RADII_UM[-1], STEP_UM)
    down, right = np.meshgrid(places, places, indexing="ij")
    ring = np.searchsorted(RADII_UM, np.hypot(down, right))
    nasal = right if eye == "R" else -right
    side = np.where(abs(down) > abs(right), np.where(down < 0, 0, 2), np.where(nasal > 0, 1, 3))
    # Points on the diagonals lie in two sectors, and are left out of both.
    used = (ring < len(RADII_UM)) & ((ring == 0) | (abs(down) != abs(right)))
    sector = np.where(ring == 0, 0, 4 * ring - 3 + side)[used]

    means = np.full((len(maps), len(SECTORS)), np.nan)
    for number, coarse in enumerate(maps):
        fine = _sampled(_sampled(coarse, places / slice_um).T, places / column_um).T[used]
        known, sums = (np.bincount(sector, x) for x in (~np.isnan(fine), np.nan_to_num(fine)))
        np.divide(sums, known, out=means[number], where=known >= LEAST_COVER * np.bincount(sector))
    if eye not in ("R", "L"):
        means[:, [name.endswith(("nasal", "temporal")) for name in SECTORS]] = np.nan
    return means


def _sampled(values: np.ndarray, from_middle: np.ndarray) -> np.ndarray:
    """Interpolates along the first axis, with NaN beyond its ends and beside a NaN."""
    places = from_middle + (len(values) - 1) / 2
    before = np.floor(places).astype(int).clip(0, len(values) - 2)
    part = np.where((places < 0) | (places > len(values) - 1), np.nan, places - before)[:, None]
    return (1 - part) * values[before] + part * values[before + 1]
