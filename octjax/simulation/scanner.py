"""Simulates the scanner: it places an eye in the frame at one visit, and turns its tissue into pixels."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, UInt8
from scipy.ndimage import gaussian_filter

from octjax.simulation.anatomy import GRAIN_CELL_UM, Anatomy, Offset, Profile, Ripple
from octjax.simulation.tissue import Optics, Section, Slab

# The field of view is that of Holland et al.'s scans, at every image size.
REFERENCE_SIZE = (208, 256)
REFERENCE_SPACING_UM = (7.0, 23.4)
MARGIN_UM = 40.0
GRAIN_STAGGER = 117


@dataclass(frozen=True)
class Site:
    name: str
    share: float  # Of the patients.
    gain: float
    gamma: float
    floor: float  # The grey of the empty vitreous.
    noise: float  # The deviation of the detector's noise, in grey.
    looks: float  # Speckle patterns averaged into a pixel of the reference size.
    blur_um: tuple[float, float]  # The deviation of the beam's spread, in depth and across.
    depth_um: float  # Where the operators put Bruch's membrane.


SITES = (
    Site(
        "A", 0.45, gain=0.95, gamma=0.95, floor=0.07, noise=0.016, looks=40, blur_um=(3.8, 12), depth_um=800
    ),
    Site(
        "B", 0.35, gain=1.05, gamma=1.15, floor=0.03, noise=0.028, looks=25, blur_um=(3.4, 11), depth_um=730
    ),
    Site("C", 0.20, gain=0.85, gamma=0.9, floor=0.12, noise=0.038, looks=16, blur_um=(4.8, 15), depth_um=860),
)


@dataclass(frozen=True)
class Acquisition:
    """The imaging conditions, which are drawn anew for each scan."""

    site: Site
    shift_x_um: float
    shift_y_um: float
    tilt: float  # Depth gained per unit of distance across.
    sag_um: float  # Added to the eye's own, since curvature depends on the distance to the scanner.
    motion: Ripple
    gain: float
    vignette: float  # The change in gain from the centre to one edge, as the pupil clips the beam.
    noise: float
    defocus: float
    # Only a volume has these.
    shift_z_um: float = 0.0
    tilt_z: float = 0.0
    rotation_deg: float = 0.0  # About the fovea, and clockwise as the fundus is seen.


def draw_acquisition(rng: np.random.Generator, site: Site) -> Acquisition:
    haze = min(rng.exponential(), 4)  # Most scans are good and a few are poor: dim, noisy and soft.
    return Acquisition(
        site=site,
        shift_x_um=np.clip(rng.normal(0, 130), -450, 450),
        shift_y_um=rng.normal(0, 75),
        tilt=np.clip(rng.normal(0, 0.035), -0.1, 0.1),
        sag_um=rng.normal(0, 25),
        motion=Ripple.draw(rng, 900),
        gain=site.gain * rng.lognormal(0.06, 0.07) * np.exp(-0.1 * haze),
        vignette=rng.normal(0, 0.1),
        noise=site.noise * rng.lognormal(0, 0.15) * (1 + 0.15 * haze),
        defocus=1 + 0.1 * haze,
    )


def registered(rng: np.random.Generator, first: Acquisition) -> Acquisition:
    """Draws a follow-up scan that the scanner has aligned with the `first`. Its quality is drawn anew."""
    return replace(
        draw_acquisition(rng, first.site),
        shift_x_um=rng.normal(first.shift_x_um, 15),
        shift_y_um=rng.normal(first.shift_y_um, 5),
        tilt=rng.normal(first.tilt, 0.002),
        sag_um=rng.normal(first.sag_um, 5),
    )


def spacing_um(size: tuple[int, int]) -> tuple[float, float]:
    """A pixel's height and width."""
    (rows, columns), (y_um, x_um) = REFERENCE_SIZE, REFERENCE_SPACING_UM
    return y_um * (rows / size[0]), x_um * (columns / size[1])


def columns_um(acquisition: Acquisition, side: str, size: tuple[int, int]) -> Profile:
    """Returns each column's distance from the fovea. The nose is to the right in a right eye's scan."""
    across_um = (np.arange(size[1]) - (size[1] - 1) / 2) * spacing_um(size)[1] - acquisition.shift_x_um
    return across_um if side == "R" else -across_um


def scan(
    rng: np.random.Generator,
    eye: Anatomy,
    section: Section,
    acquisition: Acquisition,
    x_um: Profile,
    rows: int,
    z_um: Offset = 0.0,
) -> tuple[UInt8[np.ndarray, "*slices rows columns"], Float[np.ndarray, "*slices 11 columns"]]:
    """Returns the B-scan or volume, and its surfaces in pixel rows, where 0 is the centre of the top row."""
    row_um, _ = spacing_um((rows, x_um.shape[-1]))
    bruch_um = _place(eye, section, acquisition, x_um, z_um, rows * row_um)
    # Each row of the grain is the one before it, moved aside.
    grain_columns = np.floor(x_um / GRAIN_CELL_UM[1]) + GRAIN_STAGGER * np.floor(z_um / GRAIN_CELL_UM[1])
    grain_columns = grain_columns.astype(int) % eye.grain.shape[1]
    images = np.empty((*x_um.shape[:-1], rows, x_um.shape[-1]), np.uint8)
    for at in np.ndindex(x_um.shape[:-1]):
        slabs = [
            Slab(top[at], bottom[at], Optics(*(x[at] if isinstance(x, np.ndarray) else x for x in optics)))
            for top, bottom, optics in section.slabs
        ]
        images[at] = _b_scan(rng, slabs, eye.grain[:, grain_columns[at]], acquisition, bruch_um[at], rows)
    surfaces = ((section.surfaces_um + bruch_um) / row_um - 0.5).astype(np.float32)
    return images, np.moveaxis(surfaces, 0, -2)


def _b_scan(
    rng: np.random.Generator,
    slabs: list[Slab],
    grain: Float[np.ndarray, "depth columns"],
    acquisition: Acquisition,
    bruch_um: Profile,
    rows: int,
) -> UInt8[np.ndarray, "rows columns"]:
    site, columns = acquisition.site, len(bruch_um)
    row_um, column_um = spacing_um((rows, columns))
    grey, absorption_per_mm, mottle = _paint(slabs, bruch_um, rows, row_um)

    below_um = (np.arange(rows)[:, None] + 0.5) * row_um - bruch_um
    grain_rows = np.floor(below_um / GRAIN_CELL_UM[0]).astype(int) % len(grain)
    # A larger pixel averages more of the grain, the speckle and the noise away.
    area = max(row_um * column_um / np.prod(REFERENCE_SPACING_UM).item(), 1.0)
    grey += mottle * grain[grain_rows, np.arange(columns)] / area**0.5

    # Shadows under vessels and the bright choroid under atrophy both come from this one sum.
    absorbed = (absorption_per_mm.cumsum(axis=0) - absorption_per_mm) * (row_um / 1000)
    across = np.linspace(-1, 1, columns, dtype=np.float32)
    light = float(acquisition.gain) * np.exp(acquisition.vignette * across - 0.1 * across**2 - absorbed)
    looks = site.looks * area
    # Speckle is drawn before the blur, which gives its grains their size.
    speckle = rng.standard_gamma(looks, grey.shape, np.float32) / looks
    blur = np.multiply(site.blur_um, acquisition.defocus) / (row_um, column_um)
    signal = gaussian_filter(np.maximum(grey, 0) * light * speckle, blur, mode="nearest") ** site.gamma
    noise = rng.standard_normal(grey.shape, np.float32) * float(acquisition.noise / area**0.5)
    return np.rint(255 * np.clip(site.floor + signal + noise, 0, 1)).astype(np.uint8)


def _place(
    eye: Anatomy, section: Section, acquisition: Acquisition, x_um: Profile, z_um: Offset, height_um: float
) -> Profile:
    """Returns the depth of Bruch's membrane below the top of the frame."""
    bruch_um = acquisition.site.depth_um + acquisition.shift_y_um + acquisition.tilt * x_um
    bruch_um += acquisition.tilt_z * z_um
    bruch_um -= (eye.sag_um + acquisition.sag_um) * (np.hypot(x_um, z_um) / 3000) ** 2
    bruch_um += 14 * eye.contour(x_um, z_um) + 1.5 * acquisition.motion(x_um, z_um)
    # The operator keeps the retina in the frame.
    highest_um, lowest_um = (bruch_um + section.surfaces_um[0]).min(), bruch_um.max()
    return bruch_um + np.clip(0, MARGIN_UM - highest_um, height_um - MARGIN_UM - lowest_um)


def _paint(
    slabs: list[Slab], bruch_um: Profile, rows: int, row_um: float
) -> Float[np.ndarray, "3 rows columns"]:
    """Returns the slabs' grey, absorption and mottle, each averaged over the height of every pixel.

    A slab is a step up at its top and a step down at its bottom. Each step is shared between the two rows
    round it, and a running sum down the column fills in the rest, however many slabs there are.
    """
    columns = len(bruch_um)
    steps = np.empty((3, 2, len(slabs), columns))
    for i, slab in enumerate(slabs):
        for field, value in enumerate(slab.optics):
            steps[field, 0, i] = value
    steps[:, 1] = -steps[:, 0]
    depth_um = np.array([[slab.top_um for slab in slabs], [slab.bottom_um for slab in slabs]]) + bruch_um
    fraction, row = np.modf(np.clip(depth_um / row_um, 0, rows))
    pixel = row.astype(int) * columns + np.arange(columns)
    pixels, shares = np.stack([pixel, pixel + columns]).ravel(), np.stack([1 - fraction, fraction])
    fields = [np.bincount(pixels, (shares * step).ravel(), (rows + 2) * columns) for step in steps]
    return np.array(fields, np.float32).reshape(3, rows + 2, columns)[:, :rows].cumsum(axis=1)
