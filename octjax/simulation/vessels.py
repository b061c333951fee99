"""The retinal vessels of a simulated macula, whose shadows mark the same places at every visit."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

DISC_UM = 4500 - 400j
"""Places are complex numbers here: `x_um + 1j * z_um`."""
STEP_UM = 12.0
AVASCULAR_UM = 400.0
FLATNESS = 0.55
"""A vessel's height over its width."""


@dataclass(frozen=True)
class VesselTree:
    """Arteries and veins that arch from the optic disc round the macula, and their branches."""

    centres: KDTree
    radius_um: Float[np.ndarray, "centres"]

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "VesselTree":
        vessels = []
        for side, widest_um in ((-1, 50), (-1, 65), (1, 50), (1, 65)):
            along = np.linspace(0, 1, 900)
            arch_um = side * rng.uniform(2300, 3300) * np.sin(2.2 * along**0.62)
            arcade = _winding(rng, DISC_UM - 8500 * along + 1j * arch_um)
            vessels.append((arcade, widest_um * (1 - 0.45 * along)))
            for start in arcade[rng.integers(100, 200) :: 130]:
                inwards = np.exp(1j * rng.normal(np.angle(start), 0.5)) * rng.uniform(300, 1300)
                outwards = start * 1.6 * np.exp(1j * rng.normal(0, 0.2))
                for end in (inwards, outwards):
                    points = round(abs(end - start) / STEP_UM)
                    branch = _winding(rng, np.linspace(start, end, points))
                    vessels.append((branch, np.linspace(rng.uniform(28, 40), 14, points)))
        places, radius_um = map(np.concatenate, zip(*vessels, strict=True))
        kept = abs(places) > AVASCULAR_UM
        return cls(KDTree(np.stack([places.real, places.imag], axis=-1)[kept]), radius_um[kept])

    def half_height_um(self, x_um: np.ndarray, z_um: np.ndarray | float) -> np.ndarray:
        """Returns half the height of the vessel at each place, which is 0 between vessels."""
        places = np.stack(np.broadcast_arrays(x_um, z_um), axis=-1)
        distance_um, nearest = self.centres.query(places, distance_upper_bound=self.radius_um.max())
        return FLATNESS * np.sqrt(
            np.maximum(self.radius_um.take(nearest, mode="clip") ** 2 - distance_um**2, 0)
        )


def _winding(rng: np.random.Generator, path: np.ndarray) -> np.ndarray:
    """Bends a path from side to side. It starts where it did."""
    steps = np.gradient(path)
    length_um = np.cumsum(abs(steps))[:, None]
    wavelengths_um = rng.uniform((700, 1800), (1400, 4000))
    aside_um = np.sin(2 * np.pi * length_um / wavelengths_um) @ (wavelengths_um * rng.normal(0, 0.035, 2))
    return path + 1j * aside_um * steps / abs(steps)
