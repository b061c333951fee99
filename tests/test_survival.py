"""The metrics of censored times, against lifelines and scikit-survival, with ties and heavy censoring."""

import numpy as np
import pytest

from octjax import survival
from octjax.statistics import patient_weights


@pytest.fixture(params=[0.6, 0.1], ids=["some censoring", "heavy censoring"])
def cohort(request):
    """Times are whole months and risks have one decimal, so both have many ties."""
    rng = np.random.default_rng(0)
    frailty = rng.normal(size=400)
    until_event = np.ceil(rng.exponential(8 / request.param * np.exp(-frailty)))
    followed = rng.integers(1, 25, 400)
    risks = (1 / (1 + np.exp(1 - frailty - rng.normal(size=400)))).round(1)
    return 30.0 * np.minimum(until_event, followed), until_event <= followed, risks


def resampled(cohort):
    """Yields the weights of a few resamples, each with the scans that it draws."""
    for weights in patient_weights(np.arange(400), 2, 0).T.astype(float):
        rows = np.repeat(np.arange(400), weights.astype(int))
        yield weights[:, None], [values[rows] for values in cohort]


def test_the_c_index_and_kaplan_meier_equal_lifelines(cohort):
    lifelines = pytest.importorskip("lifelines")
    (days, event, risks), grid = cohort, np.arange(0, 721, 15.0)
    for weights, (drawn_days, drawn_event, drawn_risks) in resampled(cohort):
        expected = lifelines.utils.concordance_index(drawn_days, -drawn_risks, drawn_event)
        assert survival.c_index(days, event, risks, np.arange(400), weights) == pytest.approx(expected)
        curve = lifelines.KaplanMeierFitter().fit(drawn_days, drawn_event).predict(grid)
        assert survival.kaplan_meier(days, event, weights).at(grid)[:, 0] == pytest.approx(curve.to_numpy())


@pytest.mark.parametrize("horizon", [180, 365])
def test_the_auroc_and_brier_score_at_a_horizon_equal_scikit_survivals(cohort, horizon):
    peer = pytest.importorskip("sksurv.metrics")
    for weights, (days, event, risks) in resampled(cohort):
        # The peer weights every event, even after the horizon, and refuses one on the last day.
        outcome = np.rec.fromarrays([event & (days < days.max()), days], "?,f8")
        auroc = peer.cumulative_dynamic_auc(outcome, outcome, risks, [horizon])[0]
        brier = peer.brier_score(outcome, outcome, 1 - risks, [horizon])[1]
        assert survival.time_dependent_auroc(*cohort, horizon, weights) == pytest.approx(auroc)
        assert survival.brier(*cohort, horizon, weights) == pytest.approx(brier)


def test_the_c_index_compares_no_two_scans_of_one_patient(cohort, monkeypatch):
    monkeypatch.setattr(survival, "_PAIRS_AT_ONCE", 3_000)  # so that a patient's scans span two blocks
    (days, event, risks), patients = cohort, np.random.default_rng(1).integers(12, size=400)
    weights = patient_weights(patients, 3, 0)
    earlier = (days[:, None] < days) | ((days[:, None] == days) & ~event)
    pairs = earlier & event[:, None] & (patients[:, None] != patients)
    credit = (risks[:, None] > risks) + (risks[:, None] == risks) / 2
    expected = [w @ (pairs * credit) @ w / (w @ pairs @ w) for w in weights.T]
    assert survival.c_index(days, event, risks, patients, weights) == pytest.approx(expected)
    assert np.isnan(survival.c_index(days, event, risks, 0 * patients, weights[:, :1]))


def test_a_risk_that_equals_kaplan_meiers_is_calibrated(cohort):
    (days, event, _), ones = cohort, np.ones((400, 1))
    risk = np.full(400, 1 - survival.kaplan_meier(days, event, ones).at(360)[0])
    assert survival.calibration_line(days, event, risk, 360, ones)[1] == pytest.approx(0, abs=1e-6)
    assert survival.calibration_line(days, event, risk / 2, 360, ones)[1] > 0.69


def test_scores_beyond_all_follow_up_or_without_an_event_are_undefined(cohort):
    (days, event, risks), ones = cohort, np.ones((400, 1))
    for metric in survival.time_dependent_auroc, survival.brier, survival.calibration_line:
        assert np.isnan(metric(days, event, risks, 800, ones)).all()
    assert np.isnan(survival.c_index(days, event & False, risks, np.arange(400), ones))
