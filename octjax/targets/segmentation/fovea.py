"""Finds the fovea in a volume's maps of thickness, as the middle of a round pit.

The thinnest point will not do, as atrophy is thinner and fluid lifts the fovea. A pit is lower than its rim
on every side, and fluid disturbs that least in the inner layers.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from octjax.data.registration import Plane

FOUND, SURE = 0.5, 0.8
"""Below the first confidence a pit is not believed, and from the second no other is sought."""
REACH_UM, RIMS_UM = 1_800.0, (750.0, 1_250.0)
"""A pit is sought so far from the middle. The wider rim is for shallow pits, as after a premature birth."""
SPARSEST_UM = 600.0
"""With B-scans further apart, the central sector depends on where they happen to cut the pit."""
INNER_SHARE = 1 / 3
"""Of the retina's thickness. The layers down to the inner plexiform make up about so much."""
_STEP_UM = 75.0


class Fovea(NamedTuple):
    source: str = "not found"
    """Otherwise "layers", "another visit" or "manifest"."""
    place_um: complex = 0j
    confidence: float = 0.0

    @property
    def found(self) -> bool:
        return self.source != "not found"


def find_fovea(thickness: Plane) -> Fovea:
    """Takes the total thickness in µm, and then that of any layers from the top down."""
    if thickness.slice_um > SPARSEST_UM:
        return Fovea()
    total, *layers = thickness.values
    maps = [total]
    if layers:
        inner = np.cumsum(layers[:-1], axis=0)
        maps.insert(0, inner[abs(np.nansum(inner, axis=(1, 2)) - INNER_SHARE * np.nansum(total)).argmin()])
    best = Fovea()
    for values, rim_um in product(maps, RIMS_UM):
        if best.confidence >= SURE:
            break
        place, confidence = _pit(replace(thickness, values=values[None]), rim_um)
        if confidence > best.confidence:
            best = Fovea("layers", place, confidence) if confidence >= FOUND else Fovea(confidence=confidence)
    return best


def _pit(thickness: Plane, rim_um: float) -> tuple[complex, float]:
    """Returns the likeliest pit. Its confidence falls with any rival, and with a poor fit for its depth."""
    smooth = thickness.blurred(0, _STEP_UM / 2)
    even = smooth.resampled(_STEP_UM, _STEP_UM).blurred(_STEP_UM, _STEP_UM)
    places = even.places[abs(even.places) < REACH_UM]
    rim = even.at(places + rim_um * np.exp(2j * np.pi * np.arange(8) / 8)[:, None])[0]
    # The mean of opposite sides is blind to a slope, and its least leaves out valleys.
    depths = np.nan_to_num(((rim[:4] + rim[4:]) / 2).min(axis=0) - even.at(places)[0]).clip(0)
    likely = depths * np.exp(-((abs(places) / REACH_UM) ** 2))
    if not likely.any():
        return 0j, 0.0
    start, depth = places[likely.argmax()], depths[likely.argmax()]
    rival = likely[abs(places - start) > 1.2 * rim_um].max(initial=0) / likely.max()
    shift, misfit = _fit(smooth, start, 1.6 * max(rim_um, thickness.slice_um))
    clearness = (depth / np.hypot(misfit, 0.5)) ** 2
    return complex(start + shift), float((1 - rival) * clearness / (clearness + 25))


def _fit(thickness: Plane, start: complex, radius_um: float) -> tuple[complex, float]:
    """Fits a bell of any width and bluntness, on a tilted bowl. Returns its shift, and the error in µm."""
    from scipy.optimize import least_squares

    every = max(int(_STEP_UM / 2 / thickness.column_um), 1)
    places, values = (x[:, ::every] for x in (thickness.places - start, thickness.values[0]))
    near = (abs(places) < radius_um) & np.isfinite(values)
    mm, weights = places[near] / 1e3, 1 - abs(places[near] / radius_um) ** 2
    if len(mm) < 20:  # So few points would fit any shape.
        return 0j, np.inf
    ground, wanted = [np.ones(len(mm)), mm.real, mm.imag, abs(mm) ** 2], values[near] * weights

    def residuals(x: np.ndarray) -> np.ndarray:
        bell = np.exp(-((abs(mm - complex(x[0], x[1])) / x[2]) ** x[3]))
        terms = np.array([*ground, bell]).T * weights[:, None]
        return terms @ np.linalg.lstsq(terms, wanted)[0] - wanted

    reach = max(0.3, 0.6 * thickness.slice_um / 1e3)
    bounds = [-reach, -reach, 0.15, 1], [reach, reach, 1.5, 4]
    fit = least_squares(residuals, [0, 0, 0.5, 2], bounds=bounds, ftol=1e-4)
    return 1e3 * complex(*fit.x[:2]), float(np.linalg.norm(fit.fun) / np.linalg.norm(weights))
