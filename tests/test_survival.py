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
        found = survival.cumulative_incidence(days, event, weights).at(grid)[:, 0]
        assert 1 - found == pytest.approx(curve.to_numpy())


@pytest.mark.parametrize("horizon", [180, 365])
def test_the_auroc_and_brier_score_at_a_horizon_equal_scikit_survivals_on_untied_times(cohort, horizon):
    peer = pytest.importorskip("sksurv.metrics")
    cohort = cohort[0] - np.random.default_rng(1).uniform(0, 30, 400), *cohort[1:]
    for weights, (days, event, risks) in resampled(cohort):
        # The peer weights every event, even after the horizon, and refuses one on the last day.
        outcome = np.rec.fromarrays([event & (days < days.max()), days], "?,f8")
        auroc = peer.cumulative_dynamic_auc(outcome, outcome, risks, [horizon])[0]
        brier = peer.brier_score(outcome, outcome, 1 - risks, [horizon])[1]
        assert survival.time_dependent_auroc(*cohort, horizon, weights) == pytest.approx(auroc)
        assert survival.brier(*cohort, horizon, weights) == pytest.approx(brier)


def test_the_cumulative_incidence_equals_scikit_survivals(cohort):
    peer = pytest.importorskip("sksurv.nonparametric")
    days, event, risks = cohort
    status = np.where(~event & (risks > 0.2) & (days % 90 > 0), survival.COMPETING, event)
    for weights, (drawn_days, drawn_status) in resampled((days, status)):
        grid, expected = peer.cumulative_incidence_competing_risks(drawn_status, drawn_days)
        assert survival.cumulative_incidence(days, status, weights).at(grid)[:, 0] == pytest.approx(
            expected[1]
        )
        case, weighted = (
            survival.known_by(days, status, 360)[0],
            survival.censoring_weights(days, status, 360, weights),
        )
        assert case @ weighted / weights.sum() == pytest.approx(expected[1][grid <= 360][-1])


@pytest.mark.parametrize("gap", [90, 180])
def test_the_brier_score_is_right_where_events_and_censoring_share_their_days(gap):
    rng = np.random.default_rng(0)
    hazard = np.exp(rng.normal(size=100_000)) / 1_000
    found, last = (
        gap * np.ceil(rng.exponential(1 / hazard) / gap),
        gap * rng.geometric(gap / 500, len(hazard)),
    )
    risks, ones = -np.expm1(-360 * hazard), np.ones((len(hazard), 1))
    brier = survival.brier(np.minimum(found, last), found <= last, risks, 360, ones)
    assert brier == pytest.approx((risks * (1 - risks)).mean(), rel=0.01)


def test_the_c_index_compares_only_spans_that_do_not_overlap_and_puts_competing_events_last():
    # The spans are (0, 10], (5, 20] and (10, 30]. The last scan's eye dies on day 2.
    days, free, status = np.array([[10.0, 20, 30, 2], [0, 5, 10, 2], [1, 1, 1, 2]])
    found = survival.c_index(days, status, np.array([3.0, 4, 1, 2]), np.arange(4), np.ones((4, 1)), free)
    assert found == pytest.approx(3 / 4)  # of the pairs 0-2, 0-3, 1-3 and 2-3, the last is wrong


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


def test_scores_beyond_all_follow_up_or_without_an_event_are_undefined(cohort):
    (days, event, risks), ones = cohort, np.ones((400, 1))
    for metric in survival.time_dependent_auroc, survival.brier:
        assert np.isnan(metric(days, event, risks, 800, ones)).all()
    assert np.isnan(survival.c_index(days, event & False, risks, np.arange(400), ones))
