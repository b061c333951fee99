"""An infant's retinal vessels, and how plus disease bends and widens them.

A point is a complex number in mm from the optic disc, with the fovea along the real axis. An eye is
described in those terms whichever side it is on, and only the camera mirrors a right eye.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Complex, Float

Points = Complex[np.ndarray, "points"]
Values = Float[np.ndarray, "points"]

STEP_MM, FOVEA_MM = 0.1, 4.3
TRUNK_WIDTH_MM = {"artery": 0.105, "vein": 0.135}
BEND_WAVELENGTH_MM = {"artery": 1.9, "vein": 2.5}
BEND_SHARE = {"artery": 1.0, "vein": 0.75}
DILATION = {"artery": 0.12, "vein": 0.19}  # The logarithm of the widening, for each grade.
THINNEST_MM, BRANCH_GAP_MM = 0.065, 1.15  # A vessel forks only when this wide, with this much room.
# Temporal and nasal trunks: sector, direction and gap from artery to vein, in degrees; relative width.
TRUNKS = (((16, 112), 72, 15, 1.0), ((112, 176), 142, 26, 0.78))


@dataclass(frozen=True)
class Segments:
    """Short straight pieces of vessel."""

    start: Points
    end: Points
    width_mm: Values


@dataclass(frozen=True)
class Vessel:
    """One vessel, from its origin on the disc or on another vessel to its tip."""

    path: Points
    bends: Points  # How each point moves for 1 mm of tortuosity.
    width_mm: Values
    dilation: Values


@dataclass(frozen=True)
class Tree:
    """An eye's vessels, and the traits in which they differ from other eyes' at the same severity."""

    calibre: float
    tortuosity_offset: float  # In grades.
    dilation_offset: float
    vessels: list[Vessel]

    def at(self, severity: float) -> Segments:
        """The vessels at a severity from 0 to 3."""
        tortuosity_mm = 0.025 + 0.062 * max(severity + self.tortuosity_offset, 0) ** 1.4
        path, bends, width_mm, dilation = (
            np.concatenate([getattr(vessel, name) for vessel in self.vessels])
            for name in ("path", "bends", "width_mm", "dilation")
        )
        points = path + min(tortuosity_mm, 0.34) * bends
        width_mm = width_mm * np.exp(dilation * (severity + self.dilation_offset - 0.5))
        tips = np.cumsum([len(vessel.path) for vessel in self.vessels]) - 1
        starts = np.delete(np.arange(len(points)), tips)
        return Segments(points[starts], points[starts + 1], self.calibre * width_mm[starts])


def draw_fellow_trees(rng: np.random.Generator) -> list[Tree]:
    """Draws the vessels of two eyes, whose traits correlate at 0.8 and whose branches are independent."""
    shared = rng.normal(size=4)
    trees = []
    for _ in range(2):
        arcade, calibre, tortuosity, dilation = np.sqrt(0.8) * shared + np.sqrt(0.2) * rng.normal(size=4)
        vessels: list[Vessel] = []
        for half, (sector, degrees, apart, share) in product((1, -1), TRUNKS):
            # A quadrant's artery and vein run side by side, either of them nearer the fovea.
            middle = degrees + rng.uniform(-8, 8)
            directions = middle + rng.permutation([-1, 1]) * apart * rng.uniform(0.2, 0.8)
            for (kind, width_mm), direction in zip(TRUNK_WIDTH_MM.items(), directions, strict=True):
                grower = _Grower(rng, vessels, kind, half, arcade_mm=3.7 * np.exp(0.14 * arcade))
                grower.grow(0.2, direction, direction, sector, width_mm * share * rng.lognormal(0, 0.07))
        trees.append(Tree(np.exp(0.07 * calibre), 0.4 * tortuosity, 0.4 * dilation, vessels))
    return trees


@dataclass(frozen=True)
class _Grower:
    """Grows a trunk and its branches outwards in polar coordinates, which `_place` curls into arcades.

    Each branch takes over a part of its parent's sector, so branches fill the retina and seldom cross.
    """

    rng: np.random.Generator
    vessels: list[Vessel]
    kind: str
    half: int  # Below the fovea (1) or above it (-1).
    arcade_mm: float  # The arcades turn towards the fovea over this distance.

    def grow(
        self,
        radius_mm: float,
        from_degrees: float,
        to_degrees: float,
        sector: tuple[float, float],
        width_mm: float,
        origin: tuple[complex, complex] | None = None,
    ) -> None:
        rng = self.rng
        usual_reach_mm = np.interp(to_degrees, [20, 45, 65, 100, 150], [5, 7.5, 12, 10, 7.5])
        reach_mm = usual_reach_mm * rng.uniform(0.9, 1.1)
        length_mm = min(reach_mm - radius_mm, 130 * width_mm * rng.uniform(0.5, 1.1) if origin else np.inf)
        if length_mm < 0.6:
            return
        out_mm = np.arange(0, length_mm, STEP_MM)
        turn_mm = np.radians(abs(to_degrees - from_degrees)) * radius_mm * rng.uniform(0.5, 1.0) + 0.5
        degrees = to_degrees + (from_degrees - to_degrees) * np.exp(-out_mm / turn_mm)
        path = self._place(radius_mm + out_mm, degrees)
        # The fovea has no vessels.
        path = path[np.minimum.accumulate(np.abs(path - FOVEA_MM)) > 0.8]
        if len(path) < 8:
            return
        widths_mm = width_mm * (1 - 0.5 * (np.arange(len(path)) / len(path)) ** 1.5)
        vessel = self._add(path, widths_mm, origin)

        low, high = sector
        at = round(rng.uniform(0.7, 2.2) / STEP_MM)
        while at < len(path) - 10 and widths_mm[at] > THINNEST_MM:
            fork = vessel.path[at], vessel.bends[at]
            branch_mm = widths_mm[at] * rng.uniform(0.62, 0.9)
            # The branch takes the outer part of the wider flank.
            if (to_degrees - low) * rng.lognormal(0, 0.4) > high - to_degrees:
                taken = (low, low := low + (to_degrees - low) * rng.uniform(0.4, 0.65))
            else:
                taken = (edge := high - (high - to_degrees) * rng.uniform(0.4, 0.65), high)
                high = edge
            target = taken[0] + (taken[1] - taken[0]) * rng.uniform(0.3, 0.7)
            ahead = self._place(radius_mm + out_mm[at] + 2, np.array([target, to_degrees]))
            if abs(ahead[0] - ahead[1]) > BRANCH_GAP_MM:
                self.grow(radius_mm + out_mm[at], degrees[at], target, taken, branch_mm, fork)
            elif rng.random() < 0.4:
                self._twig(np.angle(path[at + 1] - path[at]), 0.85 * branch_mm, fork)
            at += round(rng.uniform(1.0, 2.8) / STEP_MM)

    def _place(self, radius_mm: Values, degrees: Values) -> Points:
        curl = 1 - 1.2 / (1 + (radius_mm / self.arcade_mm) ** 1.15)
        # The arcades curl most, and vessels that run straight to the fovea or the nose not at all.
        degrees = degrees - curl * 68 * np.sin(np.pi * (degrees / 180) ** 0.85) ** 1.6
        return radius_mm * np.exp(1j * self.half * np.radians(degrees))

    def _twig(self, heading: float, width_mm: float, origin: tuple[complex, complex]) -> None:
        """Adds a short branch that leaves steeply and curves forwards."""
        along = np.linspace(0, 1, round(self.rng.uniform(0.7, 2.0) / STEP_MM))
        angle = self.rng.choice([-1, 1]) * self.rng.uniform(0.6, 1.3)
        path = np.cumsum(STEP_MM * np.exp(1j * (heading + angle * (1 - 0.5 * along))))
        self._add(path, width_mm * (1 - 0.35 * along), origin)

    def _add(self, path: Points, width_mm: Values, origin: tuple[complex, complex] | None) -> Vessel:
        steps = np.append(path[1:] - path[:-1], path[-1] - path[-2])
        along_mm = np.cumsum(np.abs(steps)) - np.abs(steps)
        forwards = steps / np.abs(steps)
        wavelengths_mm = np.array([[6.0], [2.8], [2.3], [3.7], [5.0]]) * self.rng.lognormal(0, 0.25, (5, 1))
        waves = np.sin(2 * np.pi * (along_mm / wavelengths_mm + self.rng.random((5, 1))))
        # Thin vessels bend more tightly, and no vessel bends evenly.
        wavelength_mm = BEND_WAVELENGTH_MM[self.kind] * np.sqrt(width_mm / TRUNK_WIDTH_MM[self.kind])
        turns = np.cumsum(np.abs(steps) / wavelength_mm * np.exp(0.35 * waves[2] + 0.2 * waves[3]))
        phase = 2 * np.pi * (turns + self.rng.random())
        depth = BEND_SHARE[self.kind] * wavelength_mm / BEND_WAVELENGTH_MM[self.kind] * (1 + 0.45 * waves[4])
        # The movement along the vessel rounds a zigzag into meanders.
        bends = forwards * depth * (1j * np.sin(phase) - 0.18 * np.sin(2 * phase))
        wander = 1j * forwards * (0.14 * waves[0] + 0.05 * waves[1])
        start, start_bend = origin or (path[0], 0)
        tied = np.exp(-along_mm / 0.5)
        vessel = Vessel(
            path=path + (start - path[0]) + (1 - tied) * wander,
            bends=tied * start_bend + (1 - tied) * bends,
            width_mm=width_mm,
            dilation=DILATION[self.kind] * np.sqrt(width_mm / TRUNK_WIDTH_MM[self.kind]),
        )
        self.vessels.append(vessel)
        return vessel
