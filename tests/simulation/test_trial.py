import numpy as np
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax import survival
from octjax.simulation import trial
from octjax.simulation.disease import lesions

PATIENTS = trial.PATIENTS * 35 // 100  # as in a test split


@pytest.fixture(scope="module")
def eyes():
    rng = np.random.default_rng(0)
    return [trial.draw_patient(rng).eyes[0] for _ in range(PATIENTS)]


def test_enough_eyes_convert_and_the_true_hazard_ranks_and_counts_them(eyes):
    rows, expected = [], 0
    for number, eye in enumerate(eyes):
        days = np.array(eye.days)
        hazard, end = trial.hazard_per_year(eye.course, days / 365.25), eye.course.late_years * 365.25
        rows += [
            (days[-1] - day, end <= days[-1], x, number) for day, x in zip(days[:-1], hazard, strict=False)
        ]
        expected += np.trapezoid(hazard, days.clip(max=end) / 365.25)
    days, event, hazard, patients = map(np.array, zip(*rows, strict=True))
    converting = len(set(patients[event]))
    assert converting >= 100 and abs(converting - expected) < 3 * expected**0.5
    assert 0.8 <= survival.c_index(days, event, hazard, patients, np.ones((len(days), 1))) <= 0.88


def test_eyes_enter_with_intermediate_amd_and_every_sign_grows(eyes):
    assert {eye.course.stage(0) for eye in eyes} == {"intermediate"}
    x_um = np.linspace(-3000, 3000, 256)
    for course in [eye.course for eye in eyes if eye.course.late_years > 2][:10]:
        before, after = (lesions(course, x_um, years) for years in (0, 2))
        for sign in "drusen_um", "photoreceptor_loss", "detachment_um":
            assert getattr(after, sign).sum() > getattr(before, sign).sum()
        assert (
            course.precursors.focus_radius_um(x_um, 2) >= course.precursors.focus_radius_um(x_um, 0)
        ).all()


def test_the_manifest_has_the_clinics_columns_and_the_hazard_and_visits_are_registered(tmp_path, cli):
    assert cli(f"simulate oct --scenario trial --patients 3 --size 52x64 --out {tmp_path}/trial").code == 0
    table = pd.read_csv(tmp_path / "trial/manifest.csv", parse_dates=["date"])
    clinic = pd.read_csv(octjax.simulate("oct", tmp_path / "clinic", patients=1, size=(16, 16)))
    assert list(table) == [*clinic, "true_hazard"]
    assert table["true_hazard"].isna().equals(table["stage"] == "late")
    for _, eye in table.groupby("patient_id"):
        assert 26 <= eye["date"].diff().dt.days.median() <= 34
        bruch = np.stack([np.load(tmp_path / "trial" / path)[-1] for path in eye["layers_path"]])
        assert bruch.std(axis=0).max() < 0.5  # rows of 28 µm
    with refused("unknown-name", "rop", "scenario"):
        octjax.simulate("rop", tmp_path / "rop", scenario="trial")
