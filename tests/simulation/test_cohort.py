import numpy as np
import pandas as pd
import pytest
from scipy.stats import kruskal

from octjax.simulation.cohort import draw_scans

EYE = ["patient", "eye"]


@pytest.fixture(scope="module")
def scans(patients):
    rng = np.random.default_rng(1)
    rows = [
        {"patient": number, "eye": scan.eye.side, "day": scan.day, "date": patient.iso_date(scan.day)}
        | {"late": scan.day / 365.25 >= scan.eye.course.late_years, "tilt": scan.acquisition.tilt}
        | scan.labels
        for number, patient in enumerate(patients[:250])
        for scan in draw_scans(rng, patient)
    ]
    return pd.DataFrame(rows)


def test_every_kind_of_eye_has_a_useful_share(scans):
    shares = scans["late_type"].fillna(scans["stage"]).value_counts(normalize=True)
    assert set(shares.index) == {"healthy", "early", "intermediate", "dry", "wet"}
    assert shares.min() > 0.07


def test_visits_are_irregular_and_mostly_one_to_six_months_apart(scans):
    gaps = scans.drop_duplicates([*EYE, "day"]).groupby(EYE)["day"].diff().dropna()
    assert 0.7 < gaps.between(30, 183).mean() < 0.95
    assert gaps.value_counts(normalize=True).max() < 0.05


def test_some_scans_are_retaken_with_the_same_labels(scans):
    visits = scans.groupby([*EYE, "day"])
    assert 0.02 < (visits.size() == 2).mean() < 0.08
    assert (visits["tilt"].nunique() == visits.size()).all()
    assert (visits[["stage", "acuity_letters"]].nunique(dropna=False) == 1).all(axis=None)


def test_patients_drop_out_some_after_one_visit(scans):
    followed_days = scans.groupby(EYE)["day"].max()
    assert 0.05 < (followed_days == 0).mean() < 0.25
    assert followed_days.between(1, 365).mean() > 0.15 and (followed_days > 3 * 365).mean() > 0.1
    assert set(scans.groupby("patient")["eye"].nunique()) == {1, 2}


@pytest.mark.parametrize("label", ["stage", "acuity_letters", "follow_up_end"])
def test_some_labels_are_missing(scans, label):
    assert 0 < scans[label].isna().mean() < 0.3


def test_conversion_is_the_first_scan_with_late_disease_and_follow_up_ends_at_the_last(scans):
    assert scans.loc[scans["follow_up_end"].isna(), "conversion_date"].isna().all()
    known = scans.dropna(subset="follow_up_end")
    assert (known["follow_up_end"] == known.groupby(EYE)["date"].transform("max")).all()
    assert ((known["date"] >= known["conversion_date"].fillna("9999")) == known["late"]).all()
    converted = known.dropna(subset="conversion_date")
    assert (
        (converted["date"] == converted["conversion_date"]).groupby([converted[c] for c in EYE]).any().all()
    )
    assert (converted["date"] < converted["conversion_date"]).any()


def test_stage_and_late_type_agree_with_the_disease(scans):
    staged = scans.dropna(subset="stage")
    assert ((staged["stage"] == "late") == staged["late"]).all()
    assert (scans["late_type"].notna() == (scans["stage"] == "late")).all()


def test_acuity_falls_with_stage(scans):
    letters = scans.groupby("stage")["acuity_letters"].mean()
    assert letters["healthy"] > letters["intermediate"] > letters["late"] + 15
    assert scans["acuity_letters"].dropna().between(0, 95).all()


def test_the_hour_says_nothing_of_the_stage_or_the_patient(scans):
    visits = scans.drop_duplicates(["patient", "day"])
    for column in ("stage", "patient"):
        assert kruskal(*(hours for _, hours in visits.groupby(column)["hour"])).pvalue > 0.01
