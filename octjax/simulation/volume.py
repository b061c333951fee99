"""Scans a simulated eye as a volume: a square raster of B-scans, from the top of the macula down.

In a scan, x runs to the right and z from the first slice to the last, both in µm from its middle.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from octjax.simulation.cohort import Patient, Scan
from octjax.simulation.disease import scattered
from octjax.simulation.scanner import REFERENCE_SIZE, REFERENCE_SPACING_UM, Acquisition, scan, spacing_um
from octjax.simulation.tissue import cross_section
from octjax.simulation.vessels import VesselTree
from octjax.storage.roles import DAYS_PER_YEAR

FIELD_UM = REFERENCE_SIZE[1] * REFERENCE_SPACING_UM[1]
POOR_FIXATION = 0.15  # The probability per scan.
# The deviation of the fovea from the middle of the scan, in each direction, and its limit.
FIXATION_UM, POOR_FIXATION_UM, WORST_FIXATION_UM = 130.0, 400.0, 900.0
ROTATION_DEG = 2.0


class Volume(NamedTuple):
    images: UInt8[np.ndarray, "slices rows columns"]
    surfaces: Float[np.ndarray, "slices 11 columns"]
    masks: UInt8[np.ndarray, "slices rows columns"]
    """1 is a deposit under the pigment epithelium, 2 is subretinal fluid, and 3 is a cyst."""
    fluid_mm3: float


def in_three_dimensions(rng: np.random.Generator, patient: Patient) -> Patient:
    """Gives each eye a tree of vessels, and scatters its lesions over the macula."""
    eyes = [
        replace(
            eye,
            anatomy=replace(eye.anatomy, vessel_tree=VesselTree.draw(rng)),
            course=scattered(rng, eye.course),
        )
        for eye in patient.eyes
    ]
    return replace(patient, eyes=eyes)


def with_fixation(rng: np.random.Generator, scans: Iterable[Scan]) -> Iterator[Scan]:
    """Draws where each scan lies on its eye, which no scanner tracks here, and adds that to its labels."""
    firsts: dict[str, Acquisition] = {}
    for planned in scans:
        deviation_um = POOR_FIXATION_UM if rng.random() < POOR_FIXATION else FIXATION_UM
        x_um, z_um = rng.normal(0, deviation_um, 2).clip(-WORST_FIXATION_UM, WORST_FIXATION_UM)
        taken = replace(
            planned.acquisition,
            shift_x_um=x_um,
            shift_z_um=z_um,
            tilt_z=np.clip(rng.normal(0, 0.02), -0.05, 0.05),
            rotation_deg=rng.normal(0, ROTATION_DEG),
        )
        first = firsts.setdefault(planned.eye.side, taken)
        truth = {
            "true_fovea_x_um": round(x_um, 1),
            "true_fovea_z_um": round(z_um, 1),
            "true_shift_x_um": round(x_um - first.shift_x_um, 1),
            "true_shift_z_um": round(z_um - first.shift_z_um, 1),
            "true_rotation_deg": round(taken.rotation_deg - first.rotation_deg, 3),
        }
        yield replace(planned, acquisition=taken, labels=planned.labels | truth)


def render(
    rng: np.random.Generator, patient: Patient, planned: Scan, size: tuple[int, int], slices: int
) -> Volume:
    """Returns a scan's volume, and the truth about it. `rng` supplies only speckle and noise."""
    eye, day, taken = planned.eye, planned.day, planned.acquisition
    row_um, column_um = spacing_um(size)
    across_um, down_um = ((np.arange(n) - (n - 1) / 2) * FIELD_UM / n for n in (size[1], slices))
    from_fovea = (across_um - taken.shift_x_um) + 1j * (down_um[:, None] - taken.shift_z_um)
    from_fovea *= np.exp(-1j * np.radians(taken.rotation_deg))
    x_um, z_um = from_fovea.real * (1 if eye.side == "R" else -1), from_fovea.imag
    section = cross_section(
        eye.anatomy, eye.course, x_um, z_um, years=day / DAYS_PER_YEAR, age=patient.age(day)
    )
    images, surfaces = scan(rng, eye.anatomy, section, taken, x_um, size[0], z_um)

    masks, rows = np.zeros_like(images), np.arange(size[0], dtype=np.float32)[:, None]
    for number, slabs in enumerate(section.lesions.values(), 1):
        for slab in slabs:
            top, bottom = ((surfaces[:, -1] + um / row_um).astype(np.float32)[:, None] for um in slab[:2])
            masks[(rows >= top) & (rows < bottom)] = number
    fluid = (*section.lesions["subretinal_fluid"], *section.lesions["cyst"])
    fluid_um = sum((slab.bottom_um - slab.top_um).sum() for slab in fluid)
    return Volume(images, surfaces, masks, float(fluid_um * column_um * FIELD_UM / slices / 1e9))
