import numpy as np
import pytest
from sklearn import metrics as peer

from octjax import metrics

rng = np.random.default_rng(0)
CLASSES = rng.integers(3, size=200)
TRUTH = CLASSES == 2
SCORES = (rng.normal(size=200) + TRUTH).round(1)  # with ties
RISKS = rng.dirichlet(np.ones(3), size=200)
WEIGHTS = np.column_stack([np.ones(200), rng.poisson(1, (200, 4))]).astype(np.float32)


def weighted(metric, *arguments, **options):
    return [metric(*arguments, sample_weight=column, **options) for column in WEIGHTS.T]


def test_ranking_metrics_are_scikit_learns_under_any_weights():
    np.testing.assert_allclose(
        metrics.auroc(TRUTH, SCORES, WEIGHTS), weighted(peer.roc_auc_score, TRUTH, SCORES), rtol=1e-6
    )
    np.testing.assert_allclose(
        metrics.average_precision(TRUTH, SCORES, WEIGHTS),
        weighted(peer.average_precision_score, TRUTH, SCORES),
        rtol=1e-6,
    )
    np.testing.assert_allclose(
        metrics.one_against_rest(metrics.auroc, CLASSES, RISKS, WEIGHTS),
        weighted(peer.roc_auc_score, CLASSES, RISKS, multi_class="ovr"),
        rtol=1e-6,
    )


def test_ranking_metrics_are_the_same_under_as_many_weightings_as_a_bootstrap_has():
    for metric in (metrics.auroc, metrics.average_precision):
        many = metric(TRUTH, SCORES, np.tile(WEIGHTS, 200))
        np.testing.assert_allclose(many, np.tile(metric(TRUTH, SCORES, WEIGHTS), 200), rtol=1e-12)


def test_other_metrics_are_scikit_learns_under_any_weights():
    found_and_expected = [
        (
            metrics.brier(TRUTH[:, None].astype(float), RISKS[:, :1], WEIGHTS),
            weighted(peer.brier_score_loss, TRUTH, RISKS[:, 0]),
        ),
        (metrics.brier(np.eye(3)[CLASSES], RISKS, WEIGHTS), weighted(peer.brier_score_loss, CLASSES, RISKS)),
        (
            metrics.mean_absolute_error(RISKS, np.eye(3)[CLASSES], WEIGHTS),
            weighted(peer.mean_absolute_error, RISKS, np.eye(3)[CLASSES]),
        ),
    ]
    for found, expected in found_and_expected:
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_unknown_targets_do_not_count_in_the_error():
    targets, predicted = np.array([[1, np.nan], [2, 4]]), np.array([[0, 99], [2, 2.0]])
    assert metrics.mean_absolute_error(targets, predicted, np.ones((2, 1))) == [1.0]


@pytest.mark.parametrize("truth", [True, False])
def test_one_class_is_undefined(truth):
    alike = np.full(200, truth)
    assert np.isnan(metrics.auroc(alike, SCORES, WEIGHTS)).all()
    assert np.isnan(metrics.average_precision(alike, SCORES, WEIGHTS)).all()


def test_no_threshold_beats_the_best():
    def accuracy(threshold):
        return peer.balanced_accuracy_score(TRUTH, threshold <= SCORES)

    assert accuracy(metrics.best_threshold(TRUTH, SCORES)) == max(map(accuracy, np.unique(SCORES)))
