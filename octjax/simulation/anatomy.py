"""Simulates a healthy eye: the traits that stay the same between visits, and small effects of age and sex.

Throughout the simulator `x_um` is the distance from the fovea, positive towards the nose. An eye is
described in those terms whichever side it is on, and only the scanner mirrors a left eye. `z_um` is the
distance below the fovea, as the fundus is seen. It is 0 for a single B-scan.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter

from octjax.simulation.vessels import VesselTree

Profile = Float[np.ndarray, "*slices columns"]
Offset = Profile | float

# Structures are drawn a little beyond the 6 mm scan, whose centre moves between visits.
REACH_UM = 3600.0

GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples stagger rows so that no pattern repeats.
REFERENCE_AGE = 75.0
GRAIN_SHAPE = (96, 304)
GRAIN_CELL_UM = (10.0, 24.0)

# Rows of choroidal vessels, small under Bruch's membrane and large by the sclera: the distance between
# vessels in µm, then the row's depth and half-height as shares of the choroid's thickness.
CHOROID_ROWS = ((85, 0.2, 0.09), (140, 0.36, 0.16), (220, 0.56, 0.24), (320, 0.72, 0.28))


def bell(x_um: Profile, width_um: float) -> Profile:
    """Returns a Gaussian curve that is 1 at zero and 1/e at `width_um`."""
    return np.exp(-((x_um / width_um) ** 2))


def dome(offset: np.ndarray) -> np.ndarray:
    """Returns a mound of height 1 over -1 < offset < 1, which flattens out to 0 at both ends."""
    return np.maximum(1 - offset**2, 0) ** 1.5


@dataclass(frozen=True)
class Ripple:
    """A smooth random surface with mean 0 and deviation 1."""

    radians_per_um: Float[np.ndarray, "waves"]
    phases: Float[np.ndarray, "waves"]

    @classmethod
    def draw(cls, rng: np.random.Generator, wavelength_um: float, waves: int = 8) -> "Ripple":
        wavelengths_um = wavelength_um * rng.lognormal(0, 0.5, waves)
        return cls(2 * np.pi / wavelengths_um, rng.uniform(0, 2 * np.pi, waves))

    def __call__(self, x_um: Profile, z_um: Offset = 0.0) -> Profile:
        # Downwards, each wave has its neighbour's length, and every other one runs the opposite way.
        downwards = np.roll(self.radians_per_um, 1) * (-1) ** np.arange(len(self.phases))
        waves = np.sin(
            x_um[..., None] * self.radians_per_um + self.phases + np.multiply.outer(z_um, downwards)
        )
        return waves.sum(axis=-1) * np.sqrt(2 / len(self.phases))


@dataclass(frozen=True)
class Beads:
    """Staggered rows of ellipsoids that do not overlap: cysts, foci or, in one row, vessels cut across."""

    edges_um: Float[np.ndarray, "cells+1"]  # Each ellipse is centred in its own cell.
    fill: Float[np.ndarray, "cells"]  # The share of the cell's width that it takes; 0 in an empty cell.
    size: Float[np.ndarray, "cells"]  # Its relative height, up to 1.
    offset: Float[np.ndarray, "cells"]  # How far it lies above or below the row, from -1 to 1.

    @classmethod
    def draw(
        cls, rng: np.random.Generator, pitch_um: float, fill: tuple[float, float], occupied: float = 1.0
    ) -> "Beads":
        cells = round(2 * REACH_UM / pitch_um)
        edges = np.append(0, rng.uniform(0.4, 1.6, cells).cumsum())
        return cls(
            edges_um=REACH_UM * (2 * edges / edges[-1] - 1),
            fill=rng.uniform(*fill, cells) * (rng.random(cells) < occupied),
            size=np.diff(edges) / 3.2 + rng.uniform(0.1, 0.5, cells),
            offset=rng.uniform(-1, 1, cells),
        )

    def __call__(self, x_um: Profile, z_um: Offset = 0.0) -> tuple[Profile, Profile]:
        """Returns the relative height of the ellipsoid in each column (0 between them), and its offset."""
        pitch_um = 2 * REACH_UM / len(self.fill)
        row = np.round(z_um / pitch_um)
        x_um = x_um + row * GOLDEN_RATIO * 2 * REACH_UM
        x_um = x_um - 2 * REACH_UM * np.round(x_um / (2 * REACH_UM))
        cell = np.searchsorted(self.edges_um[1:-1], x_um)
        left, right = self.edges_um[cell], self.edges_um[cell + 1]
        across = (2 * x_um - left - right) / np.maximum((right - left) * self.fill[cell], 1e-6)
        down = 2 * (z_um / pitch_um - row) / np.maximum(self.fill[cell], 1e-6)
        return self.size[cell] * np.sqrt(np.maximum(1 - across**2 - down**2, 0)), self.offset[cell]


@dataclass(frozen=True)
class Anatomy:
    """One eye. Its measurements are close to the fellow eye's, but its vessels and texture are not."""

    inner_scale: float  # Thickness of the nerve fibre to outer plexiform layers, against the average eye.
    outer_scale: float  # Likewise for the photoreceptors' nuclei.
    nerve_fibre_scale: float
    pit_width_um: float
    pit_floor: float  # The share of the inner layers that runs on through the fovea.
    choroid_um: float  # Under the fovea, at the reference age.
    sag_um: float  # How far the curve of the globe lifts the retina 3 mm from the fovea.
    pigment: float  # Scales the light that the choroid absorbs.
    hyaloid_gap_um: float  # From the retina to the back of the vitreous; 0 where that is not seen.
    contour: Ripple
    choroid_contour: Ripple
    unevenness: tuple[Ripple, ...]
    retinal_vessels: Beads
    choroid_vessels: tuple[Beads, ...]
    grain: Float[np.ndarray, "depth width"]  # Mottling of the tissue, which unlike speckle stays put.
    vessel_tree: VesselTree | None = None  # In a volume, it takes the place of `retinal_vessels`.


def draw_fellow_eyes(rng: np.random.Generator, *, male: bool) -> tuple[Anatomy, Anatomy]:
    shared = rng.standard_normal(9)
    return _draw_eye(rng, shared, male), _draw_eye(rng, shared, male)


def _draw_eye(rng: np.random.Generator, shared: np.ndarray, male: bool) -> Anatomy:
    # Each trait correlates at 0.9 between fellow eyes.
    traits = np.sqrt(0.9) * shared + np.sqrt(0.1) * rng.standard_normal(len(shared))
    inner, outer, fibres, width, floor, choroid, sag, pigment, hyaloid = traits.clip(-2.5, 2.5)
    grain = gaussian_filter(rng.standard_normal(GRAIN_SHAPE, np.float32), 0.6, mode="wrap")
    return Anatomy(
        inner_scale=1 + 0.06 * inner + 0.03 * male,
        outer_scale=1 + 0.08 * outer + 0.04 * male,
        nerve_fibre_scale=1 + 0.15 * fibres,
        pit_width_um=570 + 75 * width - 45 * male,
        pit_floor=0.05 * np.exp(0.6 * floor),
        choroid_um=225 * np.exp(0.27 * choroid),
        sag_um=105 + 70 * sag,
        pigment=np.exp(0.2 * pigment),
        hyaloid_gap_um=max(0, 170 * (hyaloid - 0.6)),
        contour=Ripple.draw(rng, 6000),
        choroid_contour=Ripple.draw(rng, 2500),
        unevenness=tuple(Ripple.draw(rng, wavelength_um) for wavelength_um in (900, 800, 500, 450)),
        retinal_vessels=Beads.draw(rng, 330, fill=(0.12, 0.3), occupied=0.4),
        choroid_vessels=tuple(Beads.draw(rng, row[0], (0.6, 0.98), occupied=0.85) for row in CHOROID_ROWS),
        grain=grain / grain.std(),
    )


def healthy_thickness_um(eye: Anatomy, x_um: Profile, age: float, z_um: Offset = 0.0) -> dict[str, Profile]:
    """The thickness of each band of a healthy eye."""
    years = age - REFERENCE_AGE
    r_um = np.hypot(x_um, z_um)
    pit = 1 - (1 - eye.pit_floor) * bell(r_um, eye.pit_width_um)
    inner = eye.inner_scale * pit
    neurons = inner * (1 - 0.003 * years)
    rim = bell(r_um - 950, 1150) * (1 + 0.08 * np.tanh(x_um / 800))
    # Nerve fibres gather towards the optic disc and along the arcades, and few cross the temporal side.
    fibres = 11 + 46 * (np.maximum(x_um, 0) / 3000) ** 1.2 + (35 + x_um / 200) * (z_um / 3000) ** 2
    cones = bell(r_um, 330)
    uneven = [ripple(x_um, z_um) for ripple in eye.unevenness]
    flat = np.ones_like(x_um)
    choroid = eye.choroid_um * np.exp(-0.013 * years) * (0.55 + 0.45 * bell(np.hypot(x_um + 400, z_um), 3000))
    return {
        "nerve_fibre": 3 + neurons * eye.nerve_fibre_scale * fibres * (1 + 0.06 * uneven[0]),
        "ganglion": neurons * (22 + 34 * rim) * (1 + 0.03 * uneven[1]),
        "inner_plexiform": neurons * (28 + 14 * rim) * (1 - 0.03 * uneven[1]),
        "inner_nuclear": inner * (27 + 14 * rim) * (1 + 0.05 * uneven[2]),
        "outer_plexiform": inner * (22 + 6 * rim) * (1 + 0.09 * uneven[3]),
        "outer_nuclear": eye.outer_scale * (50 + 20 * bell(r_um, 2000) + 36 * bell(r_um, 560))
        - 2 * uneven[3],
        "limiting_membrane": 6 * flat,
        "myoid": 16 + 5 * cones,
        "ellipsoid": 13 * flat,
        "outer_segments": 12 + 13 * cones,
        "interdigitation": 14 * flat,
        "pigment_epithelium": 20 * flat,
        "bruch": (5 + 0.03 * years) * flat,
        "choroid": choroid * (1 + 0.07 * eye.choroid_contour(x_um, z_um)),
    }
