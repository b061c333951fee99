"""Anatomy and disease joined into a cross-section: stacked bands, and the things that lie within them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter

from octjax.simulation.anatomy import (
    CHOROID_ROWS,
    REFERENCE_AGE,
    Anatomy,
    Offset,
    Profile,
    bell,
    healthy_thickness_um,
)
from octjax.simulation.disease import Course, Lesions, lesions

Drape = Callable[[Profile, float], Profile]


class Optics(NamedTuple):
    grey: float | Profile  # As displayed, from 0 to 1, where nothing above casts a shadow.
    absorption_per_mm: float | Profile = 0.0
    mottle: float | Profile = 0.0  # The deviation, in grey, of the tissue's own texture.


# From the vitreous downwards.
BANDS = {
    "nerve_fibre": Optics(0.72, 0.5, 0.04),
    "ganglion": Optics(0.34, 0.2, 0.025),
    "inner_plexiform": Optics(0.44, 0.2, 0.025),
    "inner_nuclear": Optics(0.23, 0.1, 0.025),
    "outer_plexiform": Optics(0.42, 0.2, 0.04),
    "outer_nuclear": Optics(0.16, 0.1, 0.012),
    "limiting_membrane": Optics(0.55, 0.2, 0.03),
    "myoid": Optics(0.2, 0.1, 0.01),
    "ellipsoid": Optics(0.98, 0.5, 0.05),
    "outer_segments": Optics(0.36, 0.2, 0.03),
    "interdigitation": Optics(0.78, 0.5, 0.06),
    "subretinal_fluid": Optics(0.04, 0.0, 0.01),
    "fibrosis": Optics(0.6, 1.5, 0.08),
    "pigment_epithelium": Optics(1.0, 22.0, 0.05),
    "deposit": Optics(0.56, 1.3, 0.045),
    "bruch": Optics(0.9, 1.0, 0.04),
    "choroid": Optics(0.7, 2.0, 0.08),
    "sclera": Optics(0.66, 4.2, 0.035),
}
PHOTORECEPTORS = ("limiting_membrane", "myoid", "ellipsoid", "outer_segments", "interdigitation")

# The eleven labelled surfaces are the tops of these bands.
SURFACES = (
    "nerve_fibre",
    "ganglion",
    "inner_plexiform",
    "inner_nuclear",
    "outer_plexiform",
    "outer_nuclear",
    "limiting_membrane",
    "ellipsoid",
    "pigment_epithelium",
    "deposit",
    "choroid",
)


class Slab(NamedTuple):
    """Tissue between two depths. Where slabs overlap, their optics add."""

    top_um: Profile
    bottom_um: Profile
    optics: Optics


@dataclass(frozen=True)
class Section:
    """The tissue in a B-scan or a volume. Depths count down from the bottom of Bruch's membrane."""

    slabs: list[Slab]
    surfaces_um: Float[np.ndarray, "11 *slices columns"]
    lesions: dict[str, list[Slab]]
    """The slabs of the classes 1, 2 and 3 of a mask."""


def cross_section(
    eye: Anatomy, course: Course, x_um: Profile, z_um: Offset = 0.0, *, years: float, age: float
) -> Section:
    """Returns the tissue under an even row or grid of columns, `years` after the first visit, at `age`."""
    found = lesions(course, x_um, years, z_um)
    places = np.stack(np.broadcast_arrays(x_um, z_um))
    steps_um = [np.hypot(*np.diff(places, axis=axis).reshape(2, -1)[:, 0]) for axis in range(1, places.ndim)]
    draped = partial(_draped, np.array(steps_um))
    thickness = _diseased_thickness_um(healthy_thickness_um(eye, x_um, age, z_um), found, draped)
    thickness["sclera"] = np.full_like(x_um, 2000)
    edges = np.cumsum([np.zeros_like(x_um), *(thickness[name] for name in BANDS)], axis=0)
    edges -= edges[list(BANDS).index("choroid")]
    optics = _optics(eye, found, course.roughness(4 * x_um, 4 * z_um), age)
    bands = {name: Slab(edges[i], edges[i + 1], optics[name]) for i, name in enumerate(BANDS)}
    detail, cysts = _lesion_detail(course, found, bands, x_um, z_um)
    slabs = [*bands.values(), *_healthy_detail(eye, bands, x_um, z_um, draped), *detail]
    if course.precursors:
        slabs.append(
            _foci(course.precursors.focus_radius_um(x_um, years, z_um), bands["outer_nuclear"].top_um + 12)
        )
    marked = {"deposit": [bands["deposit"]], "subretinal_fluid": [bands["subretinal_fluid"]], "cyst": cysts}
    return Section(slabs, np.stack([bands[name].top_um for name in SURFACES]), marked)


def _draped(steps_um: np.ndarray, profile: Profile, stiffness_um: float) -> Profile:
    """Returns the shape of a sheet that is laid over `profile`."""
    return gaussian_filter(profile, stiffness_um / steps_um, mode="nearest")


def _diseased_thickness_um(healthy: dict[str, Profile], found: Lesions, draped: Drape) -> dict[str, Profile]:
    bands = dict(healthy)
    bands["deposit"] = np.hypot(found.drusen_um, found.detachment_um)
    bands["fibrosis"] = found.fibrosis_um
    # Fluid pools in the hollows beside a mound, under a smooth roof.
    floor_um = bands["deposit"] + bands["fibrosis"]
    pooled_um = (draped(floor_um, 200) - floor_um) * np.minimum(found.subretinal_fluid_um / 40, 1)
    bands["subretinal_fluid"] = np.maximum(found.subretinal_fluid_um + pooled_um, 0)
    bands["pigment_epithelium"] = healthy["pigment_epithelium"] * (1 - 0.95 * found.atrophy)
    squeezed = 1 - 0.45 * np.tanh(found.drusen_um / 90)
    for name in PHOTORECEPTORS:
        bands[name] = healthy[name] * squeezed * (1 - 0.95 * found.photoreceptor_loss)

    # The nuclear layer gives way to bumps and sinks into gaps, so the inner retina stays smooth.
    lift_um = floor_um + bands["subretinal_fluid"]
    lift_um += sum(bands[name] - healthy[name] for name in (*PHOTORECEPTORS, "pigment_epithelium"))
    nuclear_um = healthy["outer_nuclear"] * (1 - 0.9 * draped(found.photoreceptor_loss, 70))
    give_um = lift_um - draped(lift_um, 170) + 0.2 * draped(found.drusen_um, 170)
    bands["outer_nuclear"] = np.maximum(nuclear_um - give_um, 0.2 * nuclear_um) + 0.7 * found.oedema_um
    # Where it is lost as well, the layer above sags into the gap.
    sunken = np.maximum(found.photoreceptor_loss - draped(found.photoreceptor_loss, 400), 0)
    bands["inner_nuclear"] = healthy["inner_nuclear"] * (1 + 2 * sunken) + 0.3 * found.oedema_um
    bands["choroid"] = healthy["choroid"] * (1 - 0.25 * draped(found.atrophy, 300))
    return bands


def _optics(eye: Anatomy, found: Lesions, patchiness: Profile, age: float) -> dict[str, Optics]:
    optics = dict(BANDS)
    # Photoreceptors reflect well only while they stand in order, and a little less with age.
    disorder = found.drusen_um / 110 + (found.subretinal_fluid_um + found.detachment_um) / 120
    order = np.exp(-disorder) * (1 - found.photoreceptor_loss) * (1 - 0.004 * (age - REFERENCE_AGE))
    for name in ("limiting_membrane", "ellipsoid", "interdigitation"):
        optics[name] = BANDS[name]._replace(grey=0.36 + (BANDS[name].grey - 0.36) * order)
    # Stressed epithelium lets light through in streaks.
    stress = np.tanh((found.drusen_um + found.detachment_um) / 120)
    epithelium = BANDS["pigment_epithelium"]
    pigment = np.maximum(1 + (0.04 + 0.3 * stress) * patchiness, 0)
    absorption_per_mm = epithelium.absorption_per_mm * pigment
    optics["pigment_epithelium"] = epithelium._replace(absorption_per_mm=absorption_per_mm)
    choroid = BANDS["choroid"]
    streaks = np.maximum(eye.pigment + found.atrophy * (0.25 * patchiness - 0.2), 0)
    optics["choroid"] = choroid._replace(absorption_per_mm=choroid.absorption_per_mm * streaks)
    return optics


def _within(band: Slab, centre: float | Profile, half_height: Profile, optics: Optics) -> Slab:
    """Returns a slab inside `band`. Its centre and half-height are shares of the band's thickness."""
    thickness_um = band.bottom_um - band.top_um
    top_um, bottom_um = (band.top_um + (centre + side * half_height) * thickness_um for side in (-1, 1))
    return Slab(top_um, bottom_um, optics)


def _healthy_detail(
    eye: Anatomy, bands: dict[str, Slab], x_um: Profile, z_um: Offset, draped: Drape
) -> list[Slab]:
    slabs = []
    for vessels, (pitch_um, depth, half_height) in zip(eye.choroid_vessels, CHOROID_ROWS, strict=True):
        # They wind up and down the macula, and each row leans its own way.
        size, offset = vessels(
            x_um
            + z_um * vessels.offset[0]
            + 2 * pitch_um * np.sin(z_um / 700) * np.cos(x_um / (4 * pitch_um))
        )
        slabs.append(_within(bands["choroid"], depth + 0.09 * offset, half_height * size, Optics(-0.24)))

    if eye.vessel_tree:
        radius_um, offset = eye.vessel_tree.half_height_um(x_um, z_um), np.zeros_like(x_um)
    else:
        size, offset = eye.retinal_vessels(x_um)
        radius_um = 26 * size * np.clip((np.abs(x_um) - 400) / 1500, 0, 1)  # The fovea has no vessels.
    centre_um = bands["ganglion"].top_um + radius_um + 4 * (offset + 1)
    slabs.append(Slab(centre_um - radius_um, centre_um + radius_um, Optics(0.3, 16.0)))

    if eye.hyaloid_gap_um:
        # The vitreous comes away around the fovea before it lets go of the fovea itself.
        inner_um, r_um = bands["nerve_fibre"].top_um, np.hypot(x_um, z_um)
        gap_um = eye.hyaloid_gap_um * (1 - bell(r_um, 1300) * (eye.hyaloid_gap_um < 120))
        hyaloid_um = np.minimum(inner_um, draped(inner_um, 500) + 50 * bell(r_um, 600) - gap_um)
        grey = np.maximum(0.13 + 0.04 * eye.unevenness[0](x_um, z_um), 0)
        slabs.append(Slab(hyaloid_um - 9, hyaloid_um, Optics(grey, 0.0, 0.04)))
    return slabs


def _lesion_detail(
    course: Course, found: Lesions, bands: dict[str, Slab], x_um: Profile, z_um: Offset
) -> tuple[list[Slab], list[Slab]]:
    """Returns all the slabs that lesions add to the bands, and those among them that are cysts."""
    slabs, cavities = [], []
    swelling = np.clip((found.oedema_um - 15) / 60, 0, 1)
    for cysts, name in zip(course.cysts, ("inner_nuclear", "outer_nuclear"), strict=True):
        size, offset = cysts(x_um, z_um)
        # Swollen tissue is brighter than the cavities in it.
        slabs.append(bands[name]._replace(optics=Optics(0.1 * swelling)))
        cavity = Optics(0.03 - BANDS[name].grey - 0.1 * swelling)
        cavities.append(_within(bands[name], 0.47 + 0.05 * offset, 0.42 * size * swelling, cavity))
        slabs.append(cavities[-1])

    # Pigment migrates into the retina above tall drusen, as bright foci that cast shadows.
    size, offset = course.foci(x_um, z_um)
    radius_um = 18 * size * np.clip((found.drusen_um + 0.5 * found.detachment_um - 55) / 25, 0, 1)
    return [*slabs, _foci(radius_um, bands["limiting_membrane"].top_um - 16 + 14 * offset)], cavities


def _foci(radius_um: Profile, centre_um: Profile) -> Slab:
    return Slab(centre_um - radius_um, centre_um + radius_um, Optics(0.6, 10.0))
