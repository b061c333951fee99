"""Risks and their scores, on the eyes of `benchmarks/experiments/risks.py`, whose hazard is known."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logit

from octjax import survival
from octjax.errors import InputError
from octjax.federation.core.bins import make_bins, stand_ins
from octjax.statistics import estimate, patient_weights
from octjax.storage.task import Task
from octjax.targets.base import Predictions
from octjax.targets.calibration import Calibration, Goal
from octjax.targets.kinds import read_labels, resolve
from octjax.targets.survival import hazards
from octjax.training.tasks.base import ScanOutputs

benchmark = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/experiments/risks.py"))
)
Scenario = benchmark.Scenario


def cohort(label, scenario, eyes=12_000, **task):
    """Returns the labels of the first scans, with their table and the feature that sets their hazard."""
    scans, features = benchmark.simulate(scenario, eyes, seed=0)
    store = benchmark.as_store(scans)
    task |= {"competing_label": "death"} if scenario.death else {}
    labels = read_labels(resolve(replace(Task.parse(label), **task), store), store)
    rows = np.flatnonzero(labels.known & (scans["visit"] == "first"))
    return labels.take(rows), scans.iloc[rows], features[rows, :1].astype(float)


def head(labels, feature):
    """Returns outputs that rank well, but whose risks are far off."""
    size = labels.head_size
    return np.pad(2 * feature + 1, ((0, 0), (0, size - 1)))


def test_the_fit_to_spans_equals_lifelines():
    lifelines = pytest.importorskip("lifelines")
    labels, _, _ = cohort("conversion@time", Scenario((1, 13), growth=0.5), 1_500)
    days, event, free, _ = labels.targets.T.astype(float) / [[365.25], [1], [365.25], [1]]
    peer = lifelines.PiecewiseExponentialFitter(hazards.EDGES_YEARS[1:5])
    peer.fit_interval_censoring(free.clip(1e-9), np.where(event, days, np.inf))

    @jax.jit
    @jax.value_and_grad
    def loss(logs):
        outputs = jax.numpy.pad(logs / hazards.INTERVAL_SCALE, (1, 1))[None].repeat(len(days), axis=0)
        return hazards.negative_log_likelihood(outputs, labels.targets).mean()

    fitted = minimize(lambda x: [np.asarray(y, float) for y in loss(x)], np.zeros(5), jac=True, tol=1e-7)
    assert np.exp(-fitted.x) == pytest.approx(peer.params_.to_numpy(), rel=5e-3)
    assert -fitted.fun * len(days) == pytest.approx(peer.log_likelihood_, rel=1e-5)


@pytest.mark.parametrize("label", ["conversion@183", "conversion@time:183"])
@pytest.mark.parametrize(
    "scenario", [Scenario(None), Scenario((12, 12)), Scenario((1, 13), death=0.2)], ids=str
)
def test_calibrated_risks_and_their_scores_are_the_true_ones(label, scenario, monkeypatch):
    monkeypatch.setattr(survival, "c_index", lambda *_: np.ones(1))  # which is slow for so many
    labels, scans, feature = cohort(label, scenario)
    outputs, truth, rows = head(labels, feature), scans["true 183"].to_numpy(), np.arange(len(scans))
    calibration = labels.target.calibrate(labels.targets, outputs)
    assert calibration.risks(outputs).mean() == pytest.approx(truth.mean(), rel=0.05)

    made = Predictions.make(rows, rows, labels.targets, outputs, 0 * rows, [calibration])
    ordered = np.sort(truth)
    auroc = ordered @ np.cumsum(1 - ordered) / (truth.sum() * (1 - truth).sum())
    for shift in 0, 1:
        risks = 1 / (1 + np.exp(-logit(truth) - shift))
        found = labels.scores(made._replace(risks=risks[:, None]), np.ones((len(rows), 1)))
        found = {name.removesuffix("@183"): draws[0] for name, draws in found.items()}
        assert found["brier"] == pytest.approx((truth - 2 * truth * risks + risks**2).mean(), rel=0.05)
        assert found["calibration_intercept"] == pytest.approx(-shift, abs=0.07)
        assert found["calibration_slope"] == pytest.approx(1, abs=0.1)
        assert found["auroc"] == pytest.approx(auroc, abs=0.015)


@pytest.mark.parametrize("label", ["conversion@365", "conversion@time"])
def test_a_consortiums_bins_give_the_risks_that_its_scans_would(label):
    labels, _, feature = cohort(label, Scenario((1, 13), growth=0.5, death=0.2), 3_000)
    outputs = head(labels, feature)
    outputs[:, 1:7] += np.linspace(0, 6, outputs[:, 1:7].shape[1])  # a hazard that rises
    bins = make_bins(labels.target, ScanOutputs(labels.targets, outputs, labels.patients), 10, spreads=False)
    exact, binned = (
        labels.target.calibrate(labels.targets, outputs),
        labels.target.calibrate(*stand_ins([bins])),
    )
    assert binned.risks(outputs).mean(axis=0) == pytest.approx(exact.risks(outputs).mean(axis=0), rel=0.02)


@pytest.mark.parametrize("label", ["conversion@365", "conversion@time:365"])
def test_risks_are_right_where_eyes_at_high_risk_are_followed_for_longer(label):
    rng, (scans, features) = np.random.default_rng(1), benchmark.simulate(Scenario(None), 12_000, seed=0)
    hazard = 0.3 * np.exp(features[:, 0]) / 365
    days, end = (np.ceil(rng.exponential(x)) for x in (1 / hazard, 400 * np.exp(features[:, 0])))
    store = benchmark.as_store(
        scans.assign(conversion=np.where(days <= end, days, np.nan), follow_up_end=end)
    )
    labels = read_labels(resolve(Task.parse(label), store), store)
    outputs = head(labels, features[:, :1].astype(float))
    risks = labels.target.calibrate(labels.targets, outputs).risks(outputs)
    assert risks.mean() == pytest.approx(-np.expm1(-365 * hazard).mean(), rel=0.05)


def test_a_perfect_ranking_of_few_events_leaves_room_for_errors():
    labels, _, _ = cohort("conversion@time", Scenario(None), 20)
    rows, outputs = np.arange(len(labels.targets)), head(labels, -labels.targets[:, :1] / 1_000)
    calibration = hazards.HazardCalibration(1.0, 0.0, 0.0, horizons_days=list(labels.target.horizons))
    made = Predictions.make(rows, rows, labels.targets, outputs, 0 * rows, [calibration])
    scores = labels.scores(made, patient_weights(rows, 400, 0))
    for name in "c_index", "auroc@365":
        value, low, high = estimate(scores[name])
        assert value == high == pytest.approx(1) and low < 0.95


@pytest.mark.parametrize("column", ["conversion", "follow_up_end"])
def test_999_is_not_taken_for_a_time(column):
    scans, _ = benchmark.simulate(Scenario(None), 200, seed=0)
    coded, task = scans["patient_id"].isin(scans["patient_id"].unique()[:5]), Task.parse("conversion@365")
    store, blank = (
        benchmark.as_store(scans.assign(**{column: scans[column].mask(coded, x)})) for x in (9999, np.nan)
    )
    with pytest.raises(InputError, match=f"--codes {column}=9999"):
        resolve(task, store)
    found = read_labels(resolve(replace(task, codes=f"{column}=9999"), store), store)
    np.testing.assert_array_equal(found.targets, read_labels(resolve(task, blank), blank).targets)


def test_a_window_beyond_all_follow_up_is_extrapolated_and_says_so():
    labels, scans, feature = cohort("conversion@365", Scenario(None, years=(0.5, 0.9)))
    calibration = labels.target.calibrate(labels.targets, 2 * feature + 1)
    assert calibration.risks(2 * feature + 1).mean() == pytest.approx(scans["true 365"].mean(), rel=0.05)
    assert "extrapolated" in calibration.caution


def test_a_threshold_reaches_its_sensitivity_among_all_who_convert():
    labels, scans, feature = cohort("conversion@365", Scenario((1, 13)))
    calibration = labels.target.calibrate(labels.targets, feature, goal=Goal("sensitivity", 0.8))
    assert np.average(calibration.decide(feature), weights=scans["true 365"]) == pytest.approx(0.8, abs=0.02)


def test_without_censoring_a_window_is_calibrated_and_scored_as_emres_classifier():
    rng = np.random.default_rng(0)
    scans, features = benchmark.simulate(Scenario(None), 2_000, seed=0)
    days = np.ceil(rng.exponential(900 * np.exp(-features[:, 0])))
    store = benchmark.as_store(scans.assign(conversion=np.where(days < 800, days, np.nan), follow_up_end=800))
    rows, outputs, found = np.arange(2_000), features[:, :1].astype(float), []
    for protocol in None, "emre":
        labels = read_labels(resolve(Task("conversion", window_days=365, protocol=protocol), store), store)
        calibration: Calibration = labels.target.calibrate(labels.targets, outputs)
        made = Predictions.make(rows, rows, labels.targets, outputs, 0 * rows, [calibration])
        found.append(pd.DataFrame(labels.scores(made, np.ones((2_000, 1)))))
    pd.testing.assert_frame_equal(*found, atol=1e-5)


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_evaluate_gives_the_true_mean_risk_with_uneven_visits_and_death():
    for row in benchmark.evaluate(Scenario((1, 13), death=0.2), 6_000, seed=0, protocol=None):
        assert row["risk"] == pytest.approx(row["true_risk"], abs=0.025)
