"""Retinas of a few formulae, with only a first and a last surface. They owe nothing to `octjax simulate`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.inference.model import Request
from octjax.inference.segmented_folder import write_folder
from octjax.targets.segmentation import Masks, Segmentation, Surfaces
from octjax.targets.segmentation.base import Segmented
from octjax.targets.segmentation.maps import Raster

RETINA = Surfaces(("ILM", "BM"), (True, True))

PITS = {
    "bell": lambda r: np.exp(-(r**2)),
    "cone": lambda r: np.maximum(1 - r / 1.6, 0),
    "flat floor": lambda r: 1 / (1 + r**4),
    "raised rim": lambda r: 1.4 * np.exp(-(r**2)) - 0.4 * np.exp(-((r / 2.6) ** 2)),
}


@dataclass(frozen=True)
class Phantom:
    """Places are complex numbers, in µm to the right and downwards."""

    pit: str = "bell"
    depth_um: float = 100.0
    width_um: float = 600.0
    oval: float = 1.0
    """The pit's width over its height."""
    slope: complex = 0j
    """The thickness that is gained in a mm."""
    vessels: int = 0
    oedema_um: float = 0.0
    oedema_at: complex = 0j
    slices: int = 25
    columns: int = 128
    field_um: float = 6_000.0
    row_um: float = 5.0
    noise: float = 0.0
    seed: int = 0

    @classmethod
    def draw(cls, rng: np.random.Generator, **fixed: object) -> "Phantom":
        drawn = cls(
            pit=rng.choice(list(PITS)),
            depth_um=rng.uniform(25, 150),
            width_um=rng.uniform(350, 1_000),
            oval=rng.uniform(0.85, 1.25),
            slope=complex(*rng.normal(0, 4, 2)),
            vessels=rng.choice([0, 8]),
            columns=rng.choice([64, 128, 256]),
            field_um=rng.choice([4_500, 6_000, 8_000]),
            row_um=rng.uniform(3.5, 8),
            noise=rng.choice([0, 12]),
            seed=rng.integers(1 << 30),
        )
        return replace(drawn, **fixed)

    @property
    def spacings_um(self) -> dict[str, float]:
        across = {"spacing_x_um": self.columns, "spacing_z_um": self.slices - 1}
        return {"spacing_y_um": self.row_um} | {name: self.field_um / n for name, n in across.items()}

    def scan(self, fovea: complex = 0j, degrees: float = 0.0, seed: int = 0) -> np.ndarray:
        """Returns slices × rows × columns, in which the retina, and nothing else, is brighter than 127."""
        _, column_um, slice_um = self.spacings_um.values()
        down, right = (np.arange(n) - (n - 1) / 2 for n in (self.slices, self.columns))
        seen = right[None] * column_um + 1j * slice_um * down[:, None]
        at = (seen - fovea) * np.exp(-1j * np.radians(degrees))
        pit = PITS[self.pit](np.hypot(at.real, at.imag * self.oval) / self.width_um)
        thickness_um = 300 + (at * self.slope.conjugate()).real / 1e3 - self.depth_um * pit
        thickness_um += self.oedema_um * np.exp(-((abs(at - self.oedema_at) / 900) ** 2))

        light, own, rng = np.ones(at.shape), np.random.default_rng(self.seed), np.random.default_rng(seed)
        for angle, offset, wave in own.uniform([0, 700, 500], [2 * np.pi, 2_500, 1_200], (self.vessels, 3)):
            along = at * np.exp(1j * angle)
            light -= 0.2 * np.exp(-(((along.imag - offset - 200 * np.sin(along.real / wave)) / 60) ** 2))
        base_um = 680 + rng.normal(0, 0.005) * seen.real - 3e-6 * abs(seen) ** 2
        above_um = base_um[:, None] - self.row_um * np.arange(800 // self.row_um)[None, :, None]
        tissue = (above_um > 0) & (above_um < thickness_um[:, None])
        grey = np.where(tissue, np.where(above_um < 40, 240 * light[:, None], 170), 20)
        grey = grey + self.noise * rng.standard_normal(grey.shape, np.float32)
        return np.where(tissue, grey.clip(128, 255), grey.clip(0, 127)).astype(np.uint8)

    def saved(self, folder: Path, day: int, scan: np.ndarray, patient: str = "p") -> dict[str, Any]:
        """Returns the manifest's row for one of its scans."""
        np.save(path := folder / f"{patient}-{day}.npy", scan)
        row = {"path": str(path), "patient_id": patient, "eye": "R", "day": day, "first_slice": "superior"}
        return row | {"protocol": "Macular Cube"} | self.spacings_um


def measure(
    target: Segmentation,
    source: Any,
    out: Path,
    raster: Raster,
    size: tuple[int, int] = (80, 25),
    draw: Any = lambda *_: None,
    **options: Any,
) -> pd.DataFrame:
    """Writes what `predict` does, with a stand-in for the network: the tissue is what is bright."""

    def read(image: np.ndarray) -> Segmented:
        bright = image[..., 0] > 127
        if isinstance(target, Masks):
            return Segmented(bright.astype(np.uint8), np.ones(bright.shape))
        top = bright.argmax(axis=0)
        return Segmented(np.array([top, top + bright.sum(axis=0)]) - 0.5, np.ones((2, len(top))))

    request = Request(source, options, out, True, (), raster, draw)
    return write_folder(target, {"size": size}, lambda images: map(read, images), None, request)
