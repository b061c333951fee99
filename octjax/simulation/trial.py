"""Simulates a trial like that of Emre et al.: one eye with intermediate AMD, scanned monthly for two years.

An eye leaves the trial at the visit that shows wet AMD, since it would be treated from then on.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

import numpy as np

from octjax.simulation import cohort
from octjax.simulation.anatomy import draw_fellow_eyes
from octjax.simulation.cohort import Eye, Patient, Scan
from octjax.simulation.disease import LARGE_DRUSE_UM, SPEED_LOG_DEVIATION, Course, Precursors, draw_course
from octjax.simulation.scanner import SITES, draw_acquisition, registered
from octjax.storage.roles import DAYS_PER_YEAR

PATIENTS = 1_200
VISITS, VISIT_DAYS, VISIT_WINDOW_DAYS = 25, 30, 4
ENROLMENT_DAYS = 365
DROP_OUT, MISSED_VISIT = 0.005, 0.04  # Probabilities per visit.
SEVERITY_PER_YEAR = 0.7  # In the median eye.
# Drusen are as far on as in an eye of the clinic that has had them for this many years.
DRUSEN_YEARS_AT_ENTRY, DRUSEN_YEARS_PER_SEVERITY = 15.0, 3.0
RISK_YEARS = np.linspace(0, 2.1, 43)


def draw_patient(rng: np.random.Generator) -> Patient:
    male = rng.random() < cohort.MALE
    course = _draw_course(rng)
    days = _draw_visit_days(rng, course)
    side = str(rng.choice(["R", "L"]))
    eye = Eye(side, draw_fellow_eyes(rng, male=male)[0], course, rng.normal(83, 4), days)
    return Patient(
        site=SITES[0],
        first_visit=cohort.ENROLMENT_START + timedelta(days=int(rng.integers(ENROLMENT_DAYS))),
        first_age=float(np.clip(rng.normal(77, 8), 50, 97)),
        sex="M" if male else "F",
        outcome_recorded=True,
        hours={day: rng.uniform(8, 17) for day in days},
        eyes=[eye],
    )


def draw_scans(rng: np.random.Generator, patient: Patient) -> Iterator[Scan]:
    (eye,) = patient.eyes
    first = draw_acquisition(rng, patient.site)
    for day in eye.days:
        years = day / DAYS_PER_YEAR
        stage = eye.course.stage(years)
        labels = cohort.visit_labels(patient, eye, day, stage, cohort.draw_letters(rng, patient, eye, day))
        labels["true_hazard"] = (
            None if stage == "late" else round(float(hazard_per_year(eye.course, years)), 6)
        )
        yield Scan(eye, day, 0, registered(rng, first) if day else first, labels)


def hazard_per_year(course: Course, years: float | np.ndarray) -> np.ndarray:
    """Returns the hazard of wet AMD. It depends on nothing but what a scan at that time shows."""
    assert course.precursors is not None
    return course.precursors.hazard_per_year(course.drusen.area_um2(years), years)


def _draw_course(rng: np.random.Generator) -> Course:
    while True:  # Only an eye with a large druse is enrolled.
        severity, per_year = rng.standard_normal(), SEVERITY_PER_YEAR * rng.lognormal(0, SPEED_LOG_DEVIATION)
        drusen_years = DRUSEN_YEARS_AT_ENTRY + DRUSEN_YEARS_PER_SEVERITY * severity
        course = draw_course(rng, DRUSEN_YEARS_PER_SEVERITY * per_year, drusen_years, rng.uniform(10, 22))
        if course.drusen.width_um(0).max() > LARGE_DRUSE_UM:
            break
    signs = Precursors.draw(rng, severity, per_year)
    course = replace(course, precursors=signs, late_type="wet", onsets_um=np.full(3, signs.centre_um))
    # The eye converts when its cumulative hazard reaches a draw from the exponential distribution.
    hazard = hazard_per_year(course, RISK_YEARS)
    cumulative = np.append(0, np.cumsum(np.diff(RISK_YEARS) * (hazard[1:] + hazard[:-1]) / 2))
    return replace(
        course, late_years=float(np.interp(rng.exponential(), cumulative, RISK_YEARS, right=np.inf))
    )


def _draw_visit_days(rng: np.random.Generator, course: Course) -> list[int]:
    """Draws the days of the visits. Missing one, and dropping out, do not depend on the disease."""
    days = [0]
    for visit in range(1, VISITS):
        if days[-1] / DAYS_PER_YEAR >= course.late_years or rng.random() < DROP_OUT:
            break
        if rng.random() >= MISSED_VISIT:
            days.append(visit * VISIT_DAYS + int(rng.integers(-VISIT_WINDOW_DAYS, VISIT_WINDOW_DAYS + 1)))
    return days
