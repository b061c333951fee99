"""The course of age-related macular degeneration (AMD) in one eye: drusen, then atrophy or fluid.

`years` counts from the patient's first visit. The whole course is drawn in advance, so that the state
at any time is a pure function of it, and visits only look at it.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from octjax.simulation.anatomy import Beads, Offset, Profile, Ripple, bell, dome

# For bright foci, thinning and the lift: the severity at which the sign is half grown in the average eye.
HALF_GROWN_AT = np.array([0.6, 0.9, 1.8])
ONSET_DEVIATION = 0.5
STEEPNESS = 1.2
MOST_THINNING, HIGHEST_LIFT_UM = 0.6, 55.0

# The log of the yearly hazard is linear in the drusen's cross-section and in the three levels.
BASE_HAZARD_PER_YEAR = 0.004
LOG_HAZARD_PER_MM2 = 6.0
LOG_HAZARD_PER_LEVEL = np.array([2.1, 2.1, 2.6])

STAGES = ("healthy", "early", "intermediate", "late")
MEDIUM_DRUSE_UM, LARGE_DRUSE_UM = 63.0, 125.0

CONTROL_SHARE = 0.17
WET_SHARE = 0.55
SPEED_LOG_DEVIATION = 0.45
FELLOW_SPEED_CORRELATION = 0.7
NEWBORN_DRUSE_UM = 25.0
TALLEST_DRUSEN_UM = 170.0
DRUSE_GROWTH_PER_YEAR = 0.21
ATROPHY_SPREAD_UM_PER_YEAR = 160.0
# The hazard of late disease rises with the drusen's cross-section, and is half its ceiling at this area.
HAZARD_CEILING_PER_YEAR = 0.45
HALF_HAZARD_AREA_UM2 = 80_000.0
# Eyes are at risk from before the first visit, so that some arrive with late disease.
RISK_STEP_YEARS = 0.25
AT_RISK_YEARS = np.arange(-5, 4, RISK_STEP_YEARS)


@dataclass(frozen=True)
class Precursors:
    """One eye's signs. Severity has a mean of 0 and a deviation of 1 at entry, and then rises steadily."""

    entry_severity: float
    severity_per_year: float
    half_grown_at: Float[np.ndarray, "3"]
    centre_um: float
    radius_um: float
    foci: Beads
    centre_z_um: float = 0.0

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

    def distance_um(self, x_um: Profile, z_um: Offset) -> Profile:
        return np.hypot(x_um - self.centre_um, z_um - self.centre_z_um)

    def focus_radius_um(self, x_um: Profile, years: float, z_um: Offset = 0.0) -> Profile:
        """Foci appear one after another, from the centre of the lesion outwards, and then stay."""
        size, offset = self.foci(x_um, z_um)
        level = self.levels(years)[0] * bell(self.distance_um(x_um, z_um), 1.5 * self.radius_um)
        return 24 * size * np.clip((level - 0.45 * (offset + 1)) / 0.2, 0, 1)

    def thinning(self, x_um: Profile, years: float, z_um: Offset = 0.0) -> Profile:
        """Returns the share of the photoreceptors that is lost."""
        return (
            MOST_THINNING * self.levels(years)[1] * bell(self.distance_um(x_um, z_um), 1.3 * self.radius_um)
        )

    def lift_um(self, x_um: Profile, years: float, z_um: Offset = 0.0) -> Profile:
        """Returns the height of a wide, shallow lift of the pigment epithelium, without fluid."""
        plateau = np.tanh(2 * dome(self.distance_um(x_um, z_um) / self.radius_um))
        return HIGHEST_LIFT_UM * self.levels(years)[2] * plateau

    def hazard_per_year(self, drusen_area_um2: np.ndarray, years: float | np.ndarray) -> np.ndarray:
        log_ratio = LOG_HAZARD_PER_MM2 * drusen_area_um2 / 1e6 + self.levels(years) @ LOG_HAZARD_PER_LEVEL
        return BASE_HAZARD_PER_YEAR * np.exp(log_ratio)


@dataclass(frozen=True)
class Drusen:
    x_um: Float[np.ndarray, "drusen"]
    born_years: Float[np.ndarray, "drusen"]
    full_width_um: Float[np.ndarray, "drusen"]
    aspect: Float[np.ndarray, "drusen"]  # Height over width.
    growth_per_year: float
    z_um: Float[np.ndarray, "drusen"] | float = 0.0

    def width_um(self, years: float | np.ndarray) -> Float[np.ndarray, "*times drusen"]:
        """Returns each druse's width: 0 until it appears, then logistic growth from `NEWBORN_DRUSE_UM`."""
        age = np.asarray(years)[..., None] - self.born_years
        to_grow = (self.full_width_um / NEWBORN_DRUSE_UM - 1) * np.exp(-self.growth_per_year * age.clip(0))
        return (age >= 0) * self.full_width_um / (1 + to_grow)

    def height_um(
        self, x_um: Profile, years: float | np.ndarray, z_um: Offset = 0.0
    ) -> Float[np.ndarray, "*times_or_slices columns"]:
        width_um = self.width_um(years)[..., None, :]
        distance_um = np.hypot(x_um[..., None] - self.x_um, np.asarray(z_um)[..., None] - self.z_um)
        offset = 2 * distance_um / np.maximum(width_um, NEWBORN_DRUSE_UM)
        # Neighbours merge into a plateau; a plain sum would pile them into a spike.
        merged_um = np.linalg.norm(self.aspect * width_um * np.maximum(1 - offset**2, 0), axis=-1)
        return TALLEST_DRUSEN_UM * np.tanh(merged_um / TALLEST_DRUSEN_UM)

    def area_um2(self, years: float | np.ndarray) -> Float[np.ndarray, "*times"]:
        """The cross-section of the drusen, in a scan that cuts each through its middle."""
        x_um = np.linspace(-3000, 3000, 101)
        return np.trapezoid(replace(self, z_um=0.0).height_um(x_um, years), x_um)


@dataclass(frozen=True)
class Course:
    speed: float  # Of progression, relative to the median eye.
    drusen: Drusen
    late_years: float  # When late disease begins; infinite if it never does.
    late_type: str
    onsets_um: Float[np.ndarray, "3"]  # Where late disease begins, and where further atrophy follows.
    onset_delays_years: Float[np.ndarray, "3"]
    # The size that a wet lesion tends to.
    lesion_radius_um: float
    detachment_um: float
    subretinal_fluid_um: float
    fibrosis_um: float
    oedema_um: float
    fluid_side: float
    roughness: Ripple
    cysts: tuple[Beads, Beads]
    foci: Beads
    precursors: Precursors | None = None  # Only the trial's eyes have them.
    onsets_z_um: Float[np.ndarray, "3"] | float = 0.0

    def stage(self, years: float) -> str:
        if years >= self.late_years:
            return "late"
        widest_um = self.drusen.width_um(years).max()
        return STAGES[int(widest_um >= MEDIUM_DRUSE_UM) + int(widest_um > LARGE_DRUSE_UM)]


@dataclass(frozen=True)
class Lesions:
    """What disease has done to each column by a given time."""

    drusen_um: Profile
    atrophy: Profile  # The share of the pigment epithelium that is lost.
    photoreceptor_loss: Profile  # The share lost around atrophy, or before wet AMD.
    detachment_um: Profile  # New vessels and fibrous tissue under the pigment epithelium.
    fibrosis_um: Profile  # Bright material above it.
    subretinal_fluid_um: Profile
    oedema_um: Profile  # Swelling of the retina by cysts.


def draw_fellow_courses(rng: np.random.Generator) -> tuple[Course, Course]:
    # A retina clinic: most patients have had drusen for years, and some come for other reasons.
    drusen_years = rng.uniform(-25, 3) if rng.random() < CONTROL_SHARE else rng.uniform(3, 28)
    shared, per_eye = np.sqrt(FELLOW_SPEED_CORRELATION), np.sqrt(1 - FELLOW_SPEED_CORRELATION)
    speeds = np.exp(SPEED_LOG_DEVIATION * (shared * rng.standard_normal() + per_eye * rng.standard_normal(2)))
    count = rng.uniform(7, 24)
    right, left = (draw_course(rng, speed, drusen_years + rng.normal(0, 1.5), count) for speed in speeds)
    return right, left


def draw_course(rng: np.random.Generator, speed: float, drusen_years: float, mean_count: float) -> Course:
    """Draws one eye's course. The median eye takes `drusen_years` to reach its state at the first visit."""
    count = 3 + rng.poisson(mean_count)
    x_um = rng.normal(0, 1150, count).clip(-2700, 2700)
    drusen = Drusen(
        x_um=x_um,
        born_years=(np.append(0, rng.uniform(0, 16, count - 1)) - drusen_years) / speed,
        # The large, soft drusen gather under the fovea.
        full_width_um=(240 + 340 * bell(x_um, 1400)) * rng.lognormal(0, 0.3, count),
        aspect=rng.uniform(0.13, 0.24, count),
        growth_per_year=DRUSE_GROWTH_PER_YEAR * speed,
    )
    late_years = _draw_late_years(rng, drusen)
    return Course(
        speed=speed,
        drusen=drusen,
        late_years=late_years,
        late_type="wet" if rng.random() < WET_SHARE else "dry",
        onsets_um=x_um[_first_to_fail(drusen, late_years)].clip(-1800, 1800),
        onset_delays_years=np.append(0, rng.exponential(2.5, 2)) / speed,
        lesion_radius_um=rng.uniform(1100, 1900),
        detachment_um=rng.uniform(50, 210),
        subretinal_fluid_um=rng.uniform(60, 170),
        fibrosis_um=max(0, rng.uniform(-50, 110)),
        oedema_um=rng.uniform(80, 190) * (rng.random() < 0.6),
        fluid_side=rng.uniform(0.3, 0.8) * rng.choice([-1, 1]),
        roughness=Ripple.draw(rng, 750),
        cysts=(Beads.draw(rng, 130, (0.65, 0.95), 0.8), Beads.draw(rng, 240, (0.75, 0.97), 0.9)),
        foci=Beads.draw(rng, 210, (0.2, 0.4), occupied=0.4),
    )


def _first_to_fail(drusen: Drusen, late_years: float) -> np.ndarray:
    """Late disease begins over the three widest drusen."""
    return np.argsort(-drusen.width_um(min(late_years, AT_RISK_YEARS[-1])), kind="stable")[:3]


def scattered(rng: np.random.Generator, course: Course) -> Course:
    """Moves each lesion off the line through the fovea, for a volume. Its size and timing stay the same."""
    z_um = rng.normal(0, 1150, len(course.drusen.x_um)).clip(-2700, 2700)
    onsets_z_um = z_um[_first_to_fail(course.drusen, course.late_years)].clip(-1800, 1800)
    course = replace(course, drusen=replace(course.drusen, z_um=z_um), onsets_z_um=onsets_z_um)
    if course.precursors:
        signs = replace(course.precursors, centre_z_um=onsets_z_um[0])
        return replace(course, precursors=signs, onsets_z_um=signs.centre_z_um)
    return course


def _draw_late_years(rng: np.random.Generator, drusen: Drusen) -> float:
    """Draws when late AMD begins. The hazard depends only on visible drusen, and is 0 until one is large."""
    area_um2 = drusen.area_um2(AT_RISK_YEARS)
    at_risk = drusen.width_um(AT_RISK_YEARS).max(axis=1) > LARGE_DRUSE_UM
    hazard = at_risk * HAZARD_CEILING_PER_YEAR * area_um2 / (area_um2 + HALF_HAZARD_AREA_UM2)
    converts = rng.random(len(hazard)) < -np.expm1(-hazard * RISK_STEP_YEARS)
    return AT_RISK_YEARS[converts.argmax()] + rng.uniform(0, RISK_STEP_YEARS) if converts.any() else np.inf


def lesions(course: Course, x_um: Profile, years: float, z_um: Offset = 0.0) -> Lesions:
    drusen_um = course.drusen.height_um(x_um, years, z_um)
    none = np.zeros_like(x_um)
    signs = course.precursors
    thinning, lift_um = (
        (signs.thinning(x_um, years, z_um), signs.lift_um(x_um, years, z_um)) if signs else (none, none)
    )
    if years < course.late_years:
        return Lesions(drusen_um, none, thinning, lift_um, none, none, none)
    late_for_years = years - course.late_years

    if course.late_type == "dry":
        # Each patch appears 300 µm wide, so that an eye called late always shows it.
        patch_years = late_for_years - course.onset_delays_years
        radius_um = 150 + ATROPHY_SPREAD_UM_PER_YEAR * course.speed * patch_years
        from_onsets_um = np.hypot(
            x_um[..., None] - course.onsets_um, np.asarray(z_um)[..., None] - course.onsets_z_um
        )
        inside_um = (radius_um - from_onsets_um)[..., patch_years >= 0].max(axis=-1)
        atrophy = np.clip(0.5 + inside_um / 90, 0, 1)
        loss = np.clip(0.85 + inside_um / 260, 0, 1)
        # Drusen collapse before the epithelium over them dies.
        collapse = np.clip(0.9 + inside_um / 600, 0, 0.93)
        return Lesions(drusen_um * (1 - collapse), atrophy, loss, none, none, none, none)

    # Fluid arrives abruptly, and then grows; scarring comes later.
    grown = 1 - 0.55 * np.exp(-course.speed * late_for_years / 1.2)
    scarred = -np.expm1(-course.speed * late_for_years / 2)
    offset = (x_um - 0.6 * course.onsets_um[0]) / course.lesion_radius_um
    below = (z_um - 0.6 * np.ravel(course.onsets_z_um)[0]) / course.lesion_radius_um
    spread = np.sqrt(grown)
    rough = np.maximum(1 + 0.13 * course.roughness(x_um, z_um), 0)

    def mound(aside: float, radius: float) -> Profile:
        return dome(np.hypot(offset - aside, below) / (radius * spread))

    return Lesions(
        drusen_um=drusen_um,
        atrophy=none,
        photoreceptor_loss=thinning,
        detachment_um=np.maximum(course.detachment_um * grown * mound(0, 1) * rough, lift_um),
        fibrosis_um=course.fibrosis_um * scarred * mound(-0.2 * course.fluid_side, 0.6),
        subretinal_fluid_um=course.subretinal_fluid_um * grown * mound(course.fluid_side, 1),
        oedema_um=course.oedema_um * grown * mound(0, 1.3),
    )


def letters_lost(course: Course, years: float) -> float:
    """Acuity lost to disease, which depends on how much of it lies under the fovea."""
    x_um = np.linspace(-750, 750, 31)
    found = lesions(course, x_um, years)
    # Vision does not return when drusen collapse, so they count at the size they would have had.
    lost = 0.06 * course.drusen.height_um(x_um, years) + 42 * found.atrophy + 0.25 * found.fibrosis_um
    lost += 0.06 * (found.detachment_um + found.subretinal_fluid_um) + 0.12 * found.oedema_um
    return float(np.average(lost, weights=bell(x_um, 450)))
