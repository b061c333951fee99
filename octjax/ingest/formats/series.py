"""What all formats share: the description of a volume, and the scaling of pixels to eight bits."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octjax.errors import BadFile
from octjax.ingest.tables.dates import is_placeholder
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.volumes import OTHER, RASTER, is_plausible, pattern_of

PixelRange = tuple[float, float] | None
"""The values of black and white, where the user has declared them."""

MOST_TILT = np.deg2rad(20)
"""A raster is often tilted a little, to follow the line from the fovea to the disc."""

FAINT_LEVELS = 17
"""Twelve-bit pixels, taken for sixteen-bit ones, span fewer grey levels than this."""
BLANK_LEVELS = 3
"""A picture is blank if scaling leaves it no more than this many of the 256 grey levels."""


@dataclass(frozen=True, slots=True)
class Series:
    """A volume or a single picture in a file. A field is None if the file does not record it."""

    frames: int
    patient_id: str | None = None
    eye: str | None = None
    date: datetime.date | None = None
    spacing_um: tuple[float, float] | None = None
    modality: str | None = None
    uid: str | None = None
    """Shared by the files of a volume that has a file for each slice; `number` orders those."""
    number: int | None = None
    protocol: str | None = None
    """Tells where and how the eye was scanned, in the same words at every visit."""
    other_kind: str | None = None
    """The class of a DICOM picture that is neither a B-scan nor a photograph, such as a screen capture."""
    birth: str | None = None
    """A digest of the date of birth, which shows that one id stands for several people."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """What is wrong with the header's value, by role. The user is told where the table gives no other."""
    pattern: str | None = None
    """As `pattern_of` gives it."""
    slice_step_um: float | None = None
    """The distance between two B-scans of a raster."""
    first_slice: str | None = None
    """The side at which a raster starts: "superior" or "inferior"."""

    def is_of(self, modality: str | None) -> bool:
        """Whether --modality lets it through."""
        return not modality or self.modality in (None, modality.upper())


def read_date(year: int, month: int, day: int) -> tuple[datetime.date | None, dict[str, str]]:
    """Returns a header's date, or else None and the reason, as `Series.doubts` has it."""
    try:
        date = datetime.date(year, month, day) if year else None
    except (ValueError, OverflowError):
        return None, {"day": "the header's date is not in the calendar, so the date is unknown"}
    if date is None or is_placeholder(date):
        return None, {"day": "the header's date is a placeholder, so the date is unknown"}
    return date, {}


def spacing_from_mm(axial_mm: float | None, lateral_mm: float | None) -> tuple[float, float] | None:
    """Returns a header's spacing in µm, or None if no scan of an eye has such a one."""
    spacing_um = 1000 * float(axial_mm or 0), 1000 * float(lateral_mm or 0)
    return spacing_um if all(map(is_plausible, SPACING_ROLES, spacing_um)) else None


def read_geometry(
    ends: Sequence[Sequence[float | None]], unit_um: float | None, *descriptions: str | None
) -> dict[str, Any]:
    """Returns the pattern, step and start of a `Series`, from the header's words and its B-scans' `ends`.

    Those are each B-scan's x and y on the fundus at its start and at its end, with y downwards.
    """
    points = np.array(ends, float).reshape(-1, 4) @ [[1, 0], [1j, 0], [0, 1], [0, 1j]]
    lines = points[:, 1] - points[:, 0]
    if not len(lines) or not abs(lines[0]) > 0:
        return {"pattern": pattern_of(*descriptions)}
    if not (np.allclose(lines, lines[0], rtol=0.01) and abs(np.angle(lines[0])) < MOST_TILT):
        return {"pattern": OTHER}
    if len(lines) == 1:
        return {"pattern": pattern_of(*descriptions)}
    down = ((points[:, 0] - points[0, 0]) * abs(lines[0]) / lines[0]).imag
    step = float(down[-1]) / (len(down) - 1)
    # A header may round the places to the pixels of its localiser.
    if not (step and np.allclose(down / step, np.arange(len(down)), atol=0.35)):
        return {"pattern": OTHER}
    return {
        "pattern": pattern_of(RASTER, *descriptions),
        "slice_step_um": unit_um and abs(step) * unit_um,
        "first_slice": "superior" if step > 0 else "inferior",
    }


def to_uint8(pixels: np.ndarray, declared: PixelRange, native: PixelRange = None) -> np.ndarray:
    """Maps black and white to 0 and 255: by the declared range, or else by the format's `native` one.

    A picture's own extremes are never used, since they would give each scan another contrast.
    """
    if pixels.dtype == np.uint8 and native in (None, (0, 255)):
        return pixels
    if not np.isfinite(pixels).all():
        raise BadFile("has pixels that are NaN or infinite. Replace them with the value of black.")
    span = declared or native
    if span is None:
        raise BadFile(
            f"has {pixels.dtype} pixels, here from {pixels.min():g} to {pixels.max():g}. "
            "Declare the values of black and white, like --pixel-range 0:1."
        )
    if declared and ((pixels < span[0]) | (pixels > span[1])).mean() > 0.5:
        raise BadFile(
            f"has pixels from {pixels.min():g} to {pixels.max():g}, most of them outside --pixel-range "
            f"{span[0]:g}:{span[1]:g}. Declare the values of black and white."
        )
    scaled = (pixels.astype(np.float32) - span[0]) * (255 / (span[1] - span[0]))
    grey = scaled.clip(0, 255).round().astype(np.uint8)
    faint = np.ptp(grey) < (BLANK_LEVELS if declared else FAINT_LEVELS)
    if faint and len(np.unique(pixels)) > len(np.unique(grey)):
        low, high = pixels.min(), pixels.max()
        white = 4095 if 2048 <= high <= 4095 else high
        raise BadFile(
            f"comes out blank: its pixels run from {low:g} to {high:g}, on a scale of {span[0]:g} to "
            f"{span[1]:g}. Declare the values of black and white that all files share, like --pixel-range "
            f"{min(low, 0):g}:{white:g}."
        )
    return grey
