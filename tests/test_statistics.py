import numpy as np
import pytest
from interval_coverage import held_out, summarise
from scipy.stats import beta, norm, ttest_1samp

from octjax.metrics import auroc
from octjax.statistics import estimate, labels_to_match, mean_over_repeats, patient_weights, share


def test_intervals_over_patients_cover_the_truth_and_those_over_scans_do_not():
    """300 patients with 1 to 8 scans each, whose scores share 70% of their variance."""
    rng, trials = np.random.default_rng(0), 600
    separation = np.sqrt(2) * norm.ppf(0.8)
    covered = np.zeros(2)
    for trial in range(trials):
        patients = np.repeat(np.arange(300), rng.integers(1, 9, 300))
        truth = (rng.random(300) < 0.4)[patients]
        noise = np.sqrt(0.7) * rng.normal(size=300)[patients] + np.sqrt(0.3) * rng.normal(size=len(patients))
        for way, units in enumerate([patients, np.arange(len(patients))][: 1 + (trial < 60)]):
            _, low, high = estimate(
                auroc(truth, separation * truth + noise, patient_weights(units, 400, trial))
            )
            covered[way] += low <= 0.8 <= high
    assert 0.92 <= covered[0] / trials <= 0.98
    assert covered[1] / 60 < 0.85


def test_a_patients_scans_are_drawn_together_whatever_the_row_order():
    patients = np.array(["b", "a", "b", "c", "007"])
    weights = patient_weights(patients, 50, seed=3)
    assert (weights[:, 0] == 1).all() and (weights[0] == weights[2]).all()
    assert len(set(weights[1:, 1:].sum(axis=0))) == 1
    np.testing.assert_array_equal(patient_weights(patients[::-1], 50, seed=3), weights[::-1])


def test_an_interval_covers_the_spread_of_repeats_and_keeps_them_paired():
    repeats = np.linspace(0.6, 0.8, 5)[:, None] * np.ones(1_001)
    value, low, high = estimate(mean_over_repeats(repeats, [0]))
    students = np.ptp(ttest_1samp(repeats[:, 0], 0).confidence_interval())
    assert np.isclose(value, 0.7) and np.isclose(high - low, students, rtol=0.15)
    np.testing.assert_allclose(mean_over_repeats(repeats + 0.1, [0]) - mean_over_repeats(repeats, [0]), 0.1)


def test_an_interval_holds_its_own_value():
    assert estimate(np.r_[1, np.linspace(0.5, 0.9, 41)]) == pytest.approx((1, 0.51, 1))


def test_labels_needed_are_the_first_size_that_reaches_the_target():
    curve = np.array([[0.6, 0.9, 0.6], [0.8, 0.9, 0.7], [0.9, 0.9, 0.7]])
    assert labels_to_match(np.array([20, 100, 400]), curve, np.full(3, 0.8)).tolist() == [100, 20, np.inf]


def test_a_nearly_perfect_model_has_intervals_that_cover_the_truth():
    found = summarise(held_out(np.random.default_rng(0), 50, "two classes", 75, "nearly perfect"))
    assert min(one["coverage"] for one in found.values()) >= 0.9 and found["auroc"]["median_width"] < 0.1


def test_a_perfect_share_has_the_interval_of_its_patients_and_not_of_their_scans():
    patients, hits = np.repeat(np.arange(40), 10), np.ones(400, bool)
    weights = patient_weights(patients, 4_000, 0)
    value, low, high = estimate(share(hits, hits, patients, weights))
    drawn = weights[::10, 1].sum()
    assert value == high == 1 and low == pytest.approx(beta.ppf(0.025, drawn + 0.5, 0.5), abs=0.015)


def test_cross_validated_noise_seldom_excludes_chance():
    """Each fold's model is the difference of the other folds' class means, in 16 features of noise."""
    rng, patients, excluded = np.random.default_rng(0), np.arange(200), np.zeros(2)
    truth, folds = patients % 2 == 0, patients % 5
    resamples = [patient_weights(patients, 300, 0, count) for count in (5, 1)]
    for _ in range(300):
        x = rng.normal(size=(200, 16))
        models = np.array([(truth - 0.5)[folds != k] @ x[folds != k] for k in range(5)])
        scores = (x * models[folds]).sum(axis=1)
        for way, weights in enumerate(resamples):
            by_fold = [auroc(truth[folds == k], scores[folds == k], weights[folds == k]) for k in range(5)]
            _, low, high = estimate(np.nanmean(by_fold, axis=0))
            excluded[way] += not low <= 0.5 <= high
    assert 0 < excluded[0] / 300 < 0.06 and excluded[1] / 300 > 0.1
