"""Simulates a clinic: its patients, their visits, the scans taken and the labels recorded."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from octjax.simulation.anatomy import Anatomy, draw_fellow_eyes
from octjax.simulation.disease import Course, draw_fellow_courses, letters_lost
from octjax.simulation.scanner import SITES, Acquisition, Site, columns_um, draw_acquisition, scan
from octjax.simulation.tissue import cross_section
from octjax.storage.roles import DAYS_PER_YEAR

ENROLMENT_START, ENROLMENT_DAYS = date(2016, 1, 1), 4 * 365
LONGEST_FOLLOW_UP_DAYS = 4 * 365
RECALL_DAYS = {35: 0.1, 61: 0.15, 91: 0.3, 122: 0.25, 168: 0.2}  # Each interval's share of patients.

MALE, ONE_EYE_ONLY, NO_OUTCOME_RECORD = 0.4, 0.25, 0.04  # Probabilities per patient.
DROP_OUT, MISSED_VISIT = 0.14, 0.08  # Probabilities per visit.
EYE_SKIPPED, RETAKE, NO_STAGE, NO_ACUITY = 0.08, 0.05, 0.15, 0.2  # Probabilities per eye at a visit.


@dataclass(frozen=True)
class Eye:
    side: str
    anatomy: Anatomy
    course: Course
    best_letters: float  # Acuity at 75 without AMD.
    days: list[int]  # When it is scanned, from the patient's first visit.


@dataclass(frozen=True)
class Patient:
    site: Site
    first_visit: date
    first_age: float
    sex: str
    outcome_recorded: bool
    hours: dict[int, float]  # The time of each day's visit.
    eyes: list[Eye]

    def age(self, day: int) -> float:
        return self.first_age + day / DAYS_PER_YEAR

    def iso_date(self, day: int) -> str:
        return (self.first_visit + timedelta(days=day)).isoformat()


@dataclass(frozen=True)
class Scan:
    eye: Eye
    day: int
    take: int
    acquisition: Acquisition
    labels: dict[str, Any]  # Manifest columns; None is a blank.


def draw_patient(rng: np.random.Generator) -> Patient:
    male = rng.random() < MALE
    courses = draw_fellow_courses(rng)
    days = _draw_visit_days(rng)
    eyes = []
    for side, anatomy, course in zip("RL", draw_fellow_eyes(rng, male=male), courses, strict=True):
        scanned = [day for day in days if day == 0 or rng.random() >= EYE_SKIPPED]
        eyes.append(Eye(side, anatomy, course, rng.normal(83, 4), scanned))
    if rng.random() < ONE_EYE_ONLY:
        del eyes[rng.integers(2)]
    # AMD comes with age.
    mean_age = 70 if all(course.stage(0) == "healthy" for course in courses) else 77
    return Patient(
        site=SITES[rng.choice(len(SITES), p=[site.share for site in SITES])],
        first_visit=ENROLMENT_START + timedelta(days=int(rng.integers(ENROLMENT_DAYS))),
        first_age=float(np.clip(rng.normal(mean_age, 8), 50, 97)),
        sex="M" if male else "F",
        outcome_recorded=rng.random() >= NO_OUTCOME_RECORD,
        hours={day: rng.uniform(8, 17) for day in days},
        eyes=eyes,
    )


def _draw_visit_days(rng: np.random.Generator) -> list[int]:
    """Draws the days of the visits, independently of the disease, so that censoring is not informative."""
    recall_days = rng.choice(list(RECALL_DAYS), p=list(RECALL_DAYS.values()))
    days = [0]
    while rng.random() >= DROP_OUT:
        gap_days = recall_days * rng.lognormal(0, 0.22) * (2 if rng.random() < MISSED_VISIT else 1)
        if days[-1] + gap_days > LONGEST_FOLLOW_UP_DAYS:
            break
        days.append(days[-1] + round(gap_days))
    return days


def draw_scans(rng: np.random.Generator, patient: Patient) -> Iterator[Scan]:
    for eye in patient.eyes:
        for day in eye.days:
            stage = None if rng.random() < NO_STAGE else eye.course.stage(day / DAYS_PER_YEAR)
            letters = draw_letters(rng, patient, eye, day)
            labels = visit_labels(patient, eye, day, stage, None if rng.random() < NO_ACUITY else letters)
            for take in range(2 if rng.random() < RETAKE else 1):
                yield Scan(eye, day, take, draw_acquisition(rng, patient.site), labels)


def draw_letters(rng: np.random.Generator, patient: Patient, eye: Eye, day: int) -> int:
    """Draws the acuity that is measured at a visit."""
    lost = letters_lost(eye.course, day / DAYS_PER_YEAR)
    expected = eye.best_letters - 0.25 * (patient.age(day) - 75) - lost
    return min(max(round(expected + rng.normal(0, 3)), 0), 95)


def visit_labels(
    patient: Patient, eye: Eye, day: int, stage: str | None, letters: int | None
) -> dict[str, Any]:
    return {
        "stage": stage,
        "late_type": eye.course.late_type if stage == "late" else None,
        "acuity_letters": letters,
        "age": round(patient.age(day), 1),
        "sex": patient.sex,
        **_outcome(patient, eye),
        "hour": round(patient.hours[day], 2),
    }


def _outcome(patient: Patient, eye: Eye) -> dict[str, str | None]:
    """Returns the dates of the first scan that shows late AMD and of the last scan, as a clinic would."""
    if not patient.outcome_recorded:
        return {"conversion_date": None, "follow_up_end": None}
    late = (patient.iso_date(day) for day in eye.days if eye.course.stage(day / DAYS_PER_YEAR) == "late")
    return {"conversion_date": next(late, None), "follow_up_end": patient.iso_date(eye.days[-1])}


def render(
    rng: np.random.Generator, patient: Patient, planned: Scan, size: tuple[int, int]
) -> tuple[UInt8[np.ndarray, "rows columns"], Float[np.ndarray, "11 columns"]]:
    """Returns a scan's image and surfaces. `rng` supplies only speckle and noise."""
    eye, day = planned.eye, planned.day
    x_um = columns_um(planned.acquisition, eye.side, size)
    section = cross_section(eye.anatomy, eye.course, x_um, years=day / DAYS_PER_YEAR, age=patient.age(day))
    return scan(rng, eye.anatomy, section, planned.acquisition, x_um, rows=size[0])
