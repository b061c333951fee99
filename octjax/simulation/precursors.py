"""The visible changes that precede wet AMD in the trial, and the hazard that they carry.

Each sign has a level that rises from 0 to 1 along a logistic curve, as the eye's disease advances.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from octjax.simulation.shapes import Beads, Profile, bell, dome

# For bright foci, thinning and the lift: the severity at which the sign is half grown in the average eye.
HALF_GROWN_AT = np.array([0.6, 0.9, 1.8])
ONSET_DEVIATION = 0.5
STEEPNESS = 1.2
MOST_THINNING, HIGHEST_LIFT_UM = 0.6, 55.0

# The log of the yearly hazard is linear in the drusen's cross-section and in the three levels.
BASE_HAZARD_PER_YEAR = 0.004
LOG_HAZARD_PER_MM2 = 6.0
LOG_HAZARD_PER_LEVEL = np.array([2.1, 2.1, 2.6])


@dataclass(frozen=True)
class Precursors:
    """One eye's signs. Severity has a mean of 0 and a deviation of 1 at entry, and then rises steadily."""

    entry_severity: float
    severity_per_year: float
    half_grown_at: Float[np.ndarray, "3"]
    centre_um: float
    radius_um: float
    foci: Beads

    @classmethod
    def draw(cls, rng: np.random.Generator, entry_severity: float, severity_per_year: float) -> "Precursors":
        return cls(
            entry_severity,
            severity_per_year,
            half_grown_at=rng.normal(HALF_GROWN_AT, ONSET_DEVIATION),
            centre_um=float(np.clip(rng.normal(0, 450), -1000, 1000)),
            radius_um=rng.uniform(900, 1500),
            foci=Beads.draw(rng, 230, (0.25, 0.45)),
        )

    def levels(self, years: float | np.ndarray) -> Float[np.ndarray, "*times 3"]:
        severity = self.entry_severity + self.severity_per_year * np.asarray(years)
        return expit(STEEPNESS * (severity[..., None] - self.half_grown_at))

    def focus_radius_um(self, x_um: Profile, years: float) -> Profile:
        """Foci appear one after another, from the centre of the lesion outwards, and then stay."""
        size, offset = self.foci(x_um)
        level = self.levels(years)[0] * bell(x_um - self.centre_um, 1.5 * self.radius_um)
        return 24 * size * np.clip((level - 0.45 * (offset + 1)) / 0.2, 0, 1)

    def thinning(self, x_um: Profile, years: float) -> Profile:
        """Returns the share of the photoreceptors that is lost."""
        return MOST_THINNING * self.levels(years)[1] * bell(x_um - self.centre_um, 1.3 * self.radius_um)

    def lift_um(self, x_um: Profile, years: float) -> Profile:
        """Returns the height of a wide, shallow lift of the pigment epithelium, without fluid."""
        plateau = np.tanh(2 * dome((x_um - self.centre_um) / self.radius_um))
        return HIGHEST_LIFT_UM * self.levels(years)[2] * plateau

    def hazard_per_year(self, drusen_area_um2: np.ndarray, years: float | np.ndarray) -> np.ndarray:
        log_ratio = LOG_HAZARD_PER_MM2 * drusen_area_um2 / 1e6 + self.levels(years) @ LOG_HAZARD_PER_LEVEL
        return BASE_HAZARD_PER_YEAR * np.exp(log_ratio)
