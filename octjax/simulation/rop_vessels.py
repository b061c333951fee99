"""An infant's retinal vessels, and how plus disease bends and widens them.

A point is a complex number in mm from the optic disc, with the fovea along the real axis. An eye is
described in those terms whichever side it is on, and only the camera turns a right eye round.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Complex, Float

Points = Complex[np.ndarray, "points"]
Values = Float[np.ndarray, "points"]

STEP_MM, FOVEA_MM = 0.08, 4.3
TRUNK_WIDTH_MM = {"artery": 0.105, "vein": 0.135}
BEND_WAVELENGTH_MM = {"artery": 1.55, "vein": 2.1}
BEND_SHARE = {"artery": 1.0, "vein": 0.75}
DILATION = {"artery": 0.15, "vein": 0.23}  # The logarithm of the widening, for each grade.
THINNEST_MM = 0.052
# The sector that a trunk serves and where it starts in it, in degrees from the fovea; its relative width.
TRUNKS = (((22, 112), 74, 1.0), ((112, 176), 138, 0.78))


@dataclass(frozen=True)
class Segments:
    """Short straight pieces of vessel."""

    start: Points
    end: Points
    width_mm: Values


@dataclass(frozen=True)
class Vessel:
    """From its origin, on the disc or on another vessel, to its tip."""

    path: Points
    bends: Points  # How each point moves for 1 mm of tortuosity.
    width_mm: Values
    dilation: Values


@dataclass(frozen=True)
class Build:
    """What makes one infant's vessels unlike another's at the same severity."""

    arcade_mm: float  # The arcades turn towards the fovea over this distance.
    calibre: float
    tortuosity_offset: float  # In grades.
    dilation_offset: float


@dataclass(frozen=True)
class Tree:
    build: Build
    vessels: list[Vessel]

    def at(self, severity: float) -> Segments:
        """The vessels at a severity from 0 to 3."""
        tortuosity_mm = 0.025 + 0.06 * max(severity + self.build.tortuosity_offset, 0) ** 1.4
        path, bends, width_mm, dilation = (
            np.concatenate([getattr(vessel, name) for vessel in self.vessels])
            for name in ("path", "bends", "width_mm", "dilation")
        )
        points = path + min(tortuosity_mm, 0.33) * bends
        width_mm = width_mm * np.exp(dilation * (severity + self.build.dilation_offset - 0.5))
        tips = np.cumsum([len(vessel.path) for vessel in self.vessels]) - 1
        starts = np.delete(np.arange(len(points)), tips)
        return Segments(points[starts], points[starts + 1], self.build.calibre * width_mm[starts])


def draw_fellow_trees(rng: np.random.Generator) -> list[Tree]:
    """Two eyes whose builds correlate at 0.8, each with its own branches."""
    shared = rng.normal(size=4)
    trees = []
    for _ in range(2):
        arcade, calibre, tortuosity, dilation = np.sqrt(0.8) * shared + np.sqrt(0.2) * rng.normal(size=4)
        build = Build(3.7 * np.exp(0.14 * arcade), np.exp(0.05 * calibre), 0.33 * tortuosity, 0.33 * dilation)
        vessels: list[Vessel] = []
        for kind, trunk_mm in TRUNK_WIDTH_MM.items():
            for half in (1, -1):
                for sector, degrees, share in TRUNKS:
                    grower = _Grower(rng, vessels, kind, half, build.arcade_mm)
                    degrees += rng.normal(0, 9)
                    grower.grow(0.12, degrees, degrees, sector, trunk_mm * share * rng.lognormal(0, 0.07))
        trees.append(Tree(build, vessels))
    return trees


@dataclass(frozen=True)
class _Grower:
    """Grows a trunk and its branches outwards in polar coordinates, which `_place` curls into arcades.

    Each branch takes over a part of its parent's sector, so branches fill the retina and seldom cross.
    """

    rng: np.random.Generator
    vessels: list[Vessel]
    kind: str
    half: int  # 1 below the fovea, -1 above.
    arcade_mm: float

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
        reach_mm = np.interp(to_degrees, [20, 45, 65, 100, 150], [5, 7.5, 12, 10, 7.5]) * rng.uniform(
            0.9, 1.1
        )
        length_mm = min(reach_mm - radius_mm, 130 * width_mm * rng.uniform(0.5, 1.1) if origin else np.inf)
        if length_mm < 0.6:
            return
        out_mm = np.arange(0, length_mm, STEP_MM / 1.2)
        turn_mm = np.radians(abs(to_degrees - from_degrees)) * radius_mm * rng.uniform(0.5, 1.0) + 0.5
        degrees = to_degrees + (from_degrees - to_degrees) * np.exp(-out_mm / turn_mm)
        path = self._place(radius_mm + out_mm, degrees)
        # The fovea has no vessels.
        path = path[np.minimum.accumulate(np.abs(path - FOVEA_MM)) > 0.8]
        if len(path) < 8:
            return
        widths_mm = width_mm * (1 - 0.5 * np.linspace(0, 1, len(path)) ** 1.5)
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
            if np.radians(abs(target - degrees[at])) * (radius_mm + out_mm[at]) > 0.55:
                self.grow(radius_mm + out_mm[at], degrees[at], target, taken, branch_mm, fork)
            elif rng.random() < 0.6:
                self._twig(np.angle(path[at + 1] - path[at]), 0.85 * branch_mm, fork)
            at += round(rng.uniform(0.8, 2.6) / STEP_MM)

    def _place(self, radius_mm: Values, degrees: Values) -> Points:
        temporal = np.clip((150 - degrees) / 70, 0, 1)
        squeeze = 1.2 / (1 + (radius_mm / self.arcade_mm) ** 1.15)
        return radius_mm * np.exp(1j * self.half * np.radians(degrees) * squeeze**temporal)

    def _twig(self, heading: float, width_mm: float, origin: tuple[complex, complex]) -> None:
        """A short branch that leaves steeply and curves forwards."""
        along = np.linspace(0, 1, round(self.rng.uniform(0.7, 2.0) / STEP_MM))
        angle = self.rng.choice([-1, 1]) * self.rng.uniform(0.6, 1.3)
        path = np.cumsum(STEP_MM * np.exp(1j * (heading + angle * (1 - 0.5 * along))))
        self._add(path, width_mm * (1 - 0.35 * along), origin)

    def _add(self, path: Points, width_mm: Values, origin: tuple[complex, complex] | None) -> Vessel:
        steps = np.diff(path, append=2 * path[-1] - path[-2])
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
