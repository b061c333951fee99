from dataclasses import replace

import numpy as np
import optax
import pytest
import scipy.special
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score

import octjax
from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.probe_training import Problem
from octjax.storage.task import Task
from octjax.targets.calibration import calibrate
from octjax.targets.labels.classification import Binary, Multiclass
from octjax.targets.labels.regression import Regression
from octjax.training.config.evaluation_spec import Settings

rng = np.random.default_rng(0)
X = (rng.normal(size=(2_000, 24)) @ rng.normal(size=(24, 24)) / 5).astype(np.float32)
SIGNAL = X @ rng.normal(size=24) / 3
Y = (SIGNAL + rng.logistic(size=2_000) > 0.5).astype(np.float32)[None, :, None]
TRAIN, VALIDATION, TEST = np.arange(500), np.arange(500, 1_000), np.arange(1_000, 2_000)
BINARY = Binary(Task("label"))
PROBES = octjax.load_config("label_efficiency").probes
STANDARD, PAPER = Settings(**PROBES.standard), Settings(**PROBES.paper)


def fit(targets, settings=STANDARD, x=X, regression=False):
    kind = Regression if regression else Binary if targets.shape[2] == 1 else Multiclass
    return fit_probes(x[None], [Problem(targets, kind(Task("label")), TRAIN, VALIDATION)], settings, TRAIN)[0]


def auroc(scores):
    return roc_auc_score(Y[0, TEST, 0], scores[TEST])


@pytest.mark.parametrize("classes", [2, 3])
def test_run_to_convergence_a_probe_is_scikit_learns(classes):
    codes = Y[0, :, 0].astype(int) + (classes == 3) * (X[:, 0] > 1)
    settings = replace(STANDARD, penalties=(0.05,), validate_every=None, patience=None)
    probe = fit(Y if classes == 2 else np.eye(3, dtype=np.float32)[None, codes], settings)
    standardised = (X - X[TRAIN].mean(axis=0)) / X[TRAIN].std(axis=0)
    weights = np.full(len(TRAIN), 1 / (0.05 * len(TRAIN)))  # sets the penalty, whose name differs by version
    peer = LogisticRegression(tol=1e-8).fit(standardised[TRAIN], codes[TRAIN], sample_weight=weights)
    expected, found = peer.decision_function(standardised).reshape(len(X), -1), probe(X)
    assert abs(auroc(found[:, -1]) - auroc(expected[:, -1])) < 0.01
    if classes == 3:  # Logits are known only up to a constant.
        expected, found = (own - own.mean(axis=1, keepdims=True) for own in (expected, found))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_probe_is_the_same_alone_as_in_a_batch_and_stops_by_itself():
    other = np.roll(Y, 1, axis=1)  # noise, so it stops early
    problems = [
        Problem(Y, BINARY, TRAIN, VALIDATION),
        Problem(other, BINARY, TRAIN[:300], VALIDATION[:200]),
        Problem(Y, BINARY, TRAIN[::-1][:150], VALIDATION[100:]),
        # Five do not go evenly into the four devices.
        Problem(Y, BINARY, TRAIN[100:250], VALIDATION[100:]),
        Problem(Y, BINARY, TRAIN[::-1], VALIDATION),
    ]
    settings = replace(STANDARD, learning_rate=0.002, patience=100)
    together = fit_probes(X[None], problems, settings, TRAIN)
    for problem, batched in zip(problems, together, strict=True):
        [alone] = fit_probes(X[None], [problem], settings, TRAIN)
        assert alone.steps == batched.steps
        np.testing.assert_allclose(alone(X), batched(X), atol=1e-5)
    assert together[1].steps < together[0].steps


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_default_settings_converge_at_any_scale_of_features(scale):
    x = np.column_stack([(X + 3) * scale * np.geomspace(0.01, 1, 24), np.full(len(X), 7.0)]).astype(
        np.float32
    )
    peer = LogisticRegression().fit(X[TRAIN], Y[0, TRAIN, 0])
    assert auroc(fit(Y, x=x)(x)[:, 0]) > auroc(peer.decision_function(X)) - 0.01


def test_the_papers_settings_are_adamw_with_warm_up_and_a_cosine():
    settings = replace(PAPER, epochs=60, warmup=0.1, validate_every=None, validate_epochs=(), patience=None)
    targets = (10 + SIGNAL)[None, :, None].astype(np.float32)
    low, high = targets[0, TRAIN].min(), targets[0, TRAIN].max()
    x, y = np.column_stack([X[TRAIN], np.ones(500)]), 2 * (targets[0, TRAIN, 0] - low) / (high - low) - 1
    rates = 5e-4 * np.r_[np.arange(1, 7) / 6, (1 + np.cos(np.pi * np.arange(54) / 54)) / 2]
    optimizer, weights = optax.adamw(lambda count: rates[count], weight_decay=1e-2), np.zeros(25)
    state = optimizer.init(weights)
    for _ in rates:
        outputs = np.tanh(x @ weights)
        update, state = optimizer.update(x.T @ (2 * (outputs - y) * (1 - outputs**2)) / 500, state, weights)
        weights = weights + np.asarray(update)
    expected = low + (high - low) * (np.tanh(x @ weights) + 1) / 2
    np.testing.assert_allclose(fit(targets, settings, regression=True)(X[TRAIN])[:, 0], expected, rtol=1e-5)


def test_a_regression_is_least_squares_on_the_known_targets():
    whole = np.column_stack([SIGNAL, 50 + X[:, 0]]) + 0.01 * rng.normal(size=(len(X), 2))
    targets = np.where(rng.random(whole.shape) < [0, 0.2], np.nan, whole)
    probe = fit(targets[None].astype(np.float32), regression=True)
    for column in range(2):
        rows = TRAIN[~np.isnan(targets[TRAIN, column])]
        expected = LinearRegression().fit(X[rows], targets[rows, column]).predict(X[TEST])
        np.testing.assert_allclose(probe(X[TEST])[:, column], expected, atol=0.02)


def test_risks_inflated_by_a_class_weight_are_recalibrated():
    probe, truth = fit(Y, replace(STANDARD, positive_weight=5.0)), Y[0, TEST, 0]
    risks = calibrate(Y[0, VALIDATION], probe(X[VALIDATION])).risks(probe(X[TEST]))[:, 0]
    raw = scipy.special.expit(probe(X[TEST])[:, 0])
    assert raw.mean() > truth.mean() + 0.15 and abs(risks.mean() - truth.mean()) < 0.04
    assert brier_score_loss(truth, risks) < brier_score_loss(truth, raw)


def test_a_validation_set_without_errors_does_not_give_certainty():
    calibration = calibrate(np.array([[0.0], [0], [1], [1]]), np.array([[-9.0], [-9], [9], [9]]))
    np.testing.assert_allclose(calibration.risks(np.array([[-9.0], [9]]))[:, 0], [1 / 4, 3 / 4], atol=1e-4)
