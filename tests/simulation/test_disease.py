from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from octjax.simulation.disease import STAGES, Drusen, lesions, letters_lost

X_UM = np.linspace(-3000, 3000, 128)


def test_stage_follows_the_widest_druse(eyes):
    # Logistic growth from 25 to 425 µm at 1 a year: 425 / (1 + 16 exp(-t)) is 63 at 1.02 and 125 at 1.90.
    druse = Drusen(*np.array([[0.0], [0.0], [425.0], [0.2]]), growth_per_year=1.0)
    course = replace(eyes[0].course, drusen=druse, late_years=3.0)
    stages = [course.stage(years) for years in (-1, 1.0, 1.05, 1.88, 1.92, 2.99, 3.0)]
    assert stages == ["healthy", "healthy", "early", "early", "intermediate", "intermediate", "late"]


def test_disease_never_regresses(eyes):
    times = np.linspace(0, 4, 7)
    seen = set()
    for course in (eye.course for eye in eyes[:80]):
        stages = [STAGES.index(course.stage(years)) for years in times]
        assert stages == sorted(stages)
        assert np.diff([letters_lost(course, years) for years in times]).min() >= 0
        history = [vars(lesions(course, X_UM, years)) for years in times]
        for name in history[0]:
            growth = np.diff([found[name] for found in history], axis=0)
            if name == "drusen_um" and course.late_type == "dry":
                growth = growth[np.array(stages[1:]) < 3]  # Afterwards atrophy takes their place.
            assert (growth >= 0).all(), name
            seen |= {name} if growth.any() else set()
    assert seen == set(history[0])


def test_late_disease_shows_from_its_first_day_and_not_before(eyes):
    courses = [eye.course for eye in eyes if np.isfinite(eye.course.late_years)]
    assert {course.late_type for course in courses} == {"dry", "wet"}
    for course in courses:
        before, onset = (lesions(course, X_UM, course.late_years + shift) for shift in (-1 / 365, 0))
        assert course.stage(course.late_years - 1e-6) == "intermediate"
        assert not before.atrophy.any() and not before.subretinal_fluid_um.any()
        assert (onset.atrophy.max() == 1) == (course.late_type == "dry")
        assert (onset.subretinal_fluid_um.max() > 21) == (course.late_type == "wet")  # Three pixels.


def test_speed_differs_by_patient_and_is_correlated_between_fellow_eyes(fellows):
    right, left = np.log([[eye.course.drusen.growth_per_year for eye in pair] for pair in fellows]).T
    assert np.exp(np.ptp(np.percentile(right, [10, 90]))) > 2
    assert np.corrcoef(right, left)[0, 1] == pytest.approx(0.7, abs=0.1)
    assert abs(np.corrcoef(right, np.roll(left, 1))[0, 1]) < 0.2


def test_conversion_is_likelier_with_more_visible_drusen_but_not_certain(eyes):
    at_risk = [eye.course for eye in eyes if eye.course.stage(0) == "intermediate"]
    drusen = np.array([lesions(course, X_UM, 0).drusen_um.mean() for course in at_risk])
    converts = np.array([course.late_years <= 2 for course in at_risk])
    ranks = mannwhitneyu(drusen[converts], drusen[~converts], alternative="greater")
    assert ranks.pvalue < 0.001
    assert ranks.statistic / (converts.sum() * (~converts).sum()) < 0.9
    # In Emre et al.'s cohort 117 of 463 intermediate eyes converted within two years.
    assert converts.mean() == pytest.approx(117 / 463, abs=0.09)
