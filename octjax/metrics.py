"""Metrics, each under many weightings of the scans at once, which is what makes a bootstrap cheap.

Every function takes `weights` shaped scans × weightings and returns a value per weighting, equal to
scikit-learn's with that column as `sample_weight`. A value is NaN where the metric is undefined.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit, logit

Truth = Bool[np.ndarray, " scans"]
Scores = Float[np.ndarray, " scans"]
Weights = Float[np.ndarray, "scans weightings"]
Values = Float[np.ndarray, " weightings"]

NEVER = 1e-15  # a risk of 0 or 1 has no logit, and is moved in by this much
_ROUNDING = 1e-5  # of a sum in float32
_MOST_NEWTON_STEPS = 100
_BLOCK_NUMBERS = 2**21
_WIDE = 256  # weightings, from which adding whole rows beats NumPy's cumsum, which goes a column at a time


class Score(NamedTuple):
    metric: str
    value: float
    greater_is_better: bool = True

    @property
    def signed(self) -> float:
        """The value with the sign that makes more better. An undefined score is the worst."""
        return -np.inf if np.isnan(self.value) else self.value if self.greater_is_better else -self.value


class Metric(NamedTuple):
    name: str  # in CSV files and logs
    title: str  # for people; it may hold {unit}
    greater_is_better: bool = True
    headline: bool = True  # whether the table that compares encoders shows it

    def score(self, value: float) -> Score:
        return Score(self.name, float(value), self.greater_is_better)


def at_horizon(metric: str, days: float) -> str:
    """Names a metric of the risks by a horizon, such as "auroc@365"."""
    return f"{metric}@{days:g}"


def auroc(truth: Truth, scores: Scores, weights: Weights) -> Values:
    """The chance that a positive scan outscores a negative one; a tie counts half. Needs both classes."""
    positives, negatives = _ranked(scores, truth), _ranked(scores, ~truth)
    below, not_above = (np.searchsorted(scores[negatives], scores[positives], x) for x in ("left", "right"))

    def of(block: Weights) -> Values:
        up_to, counted = _running_totals(block[negatives]), block[positives]
        return _ratio(_total(counted * (up_to[below] + up_to[not_above])) / 2, _total(counted) * up_to[-1])

    return _in_blocks(of, weights)


def average_precision(truth: Truth, scores: Scores, weights: Weights) -> Values:
    """The mean, over positive scans, of the precision when the threshold is at that scan's score."""
    positives, negatives = _ranked(-scores, truth), _ranked(-scores, ~truth)
    reach = [np.searchsorted(-scores[among], -scores[positives], "right") for among in (positives, negatives)]

    def of(block: Weights) -> Values:
        counted, up_to = block[positives], _running_totals(block[negatives])
        hits, false_alarms = _running_totals(counted)[reach[0]], up_to[reach[1]]
        precision = hits / np.maximum(hits + false_alarms, np.finfo(np.float32).tiny)
        return _ratio(_total(counted * precision), _total(counted) * (up_to[-1] > 0))

    return _in_blocks(of, weights)


def one_against_rest(
    metric: Callable[[Truth, Scores, Weights], Values],
    classes: Int[np.ndarray, " scans"],
    scores: Float[np.ndarray, "scans classes"],
    weights: Weights,
) -> Values:
    """The plain mean of a binary metric over the classes that occur."""
    return np.mean([metric(classes == code, scores[:, code], weights) for code in np.unique(classes)], axis=0)


def kappa(
    classes: Int[np.ndarray, " scans"],
    predicted: Int[np.ndarray, " scans"],
    weights: Weights,
    linear: bool = False,
    quadratic: bool = False,
) -> Values:
    """Cohen's. A disagreement may count by the number of grades between the two codes, or by its square."""
    codes = np.arange(max(classes.max(initial=0), predicted.max(initial=0)) + 1)
    apart = abs(codes[:, None] - codes)
    cost = apart**2 if quadratic else apart if linear else apart > 0
    rows, columns = ((x == codes[:, None]).astype(weights.dtype) @ weights for x in (classes, predicted))
    observed = cost[classes, predicted].astype(weights.dtype) @ weights
    return 1 - _ratio(observed * _total(weights), np.einsum("ij,iw,jw->w", cost.astype(float), rows, columns))


def brier(
    targets: Float[np.ndarray, "scans outputs"], risks: Float[np.ndarray, "scans outputs"], weights: Weights
) -> Values:
    """The mean squared error of the risks: one column for two classes, or summed over a column a class."""
    return _ratio(((risks - targets) ** 2).sum(axis=1).astype(weights.dtype) @ weights, _total(weights))


def mean_absolute_error(
    targets: Float[np.ndarray, "scans outputs"],
    predicted: Float[np.ndarray, "scans outputs"],
    weights: Weights,
) -> Values:
    """Over all targets that are not NaN."""
    known = ~np.isnan(targets)
    errors = abs(predicted - targets).sum(axis=1, where=known)
    return _ratio(errors.astype(weights.dtype) @ weights, known.sum(axis=1).astype(weights.dtype) @ weights)


def r_squared(truth: Scores, predicted: Scores, weights: Weights) -> Values:
    """One minus the squared error, as a share of that of always predicting the mean."""
    centred = truth - truth.mean(dtype=float)
    total, first, second, error = _sums([centred**0, centred, centred**2, (predicted - truth) ** 2], weights)
    spread = second - _ratio(first**2, total)
    return 1 - _ratio(error, spread * (spread > _ROUNDING * second))


def limits_of_agreement(truth: Scores, predicted: Scores, weights: Weights) -> tuple[Values, Values, Values]:
    """Bland and Altman's: the mean of predicted − true, and that less and plus 1.96 standard deviations."""
    errors = predicted.astype(float) - truth
    centred = errors - errors.mean()
    total, first, second = _sums([centred**0, centred, centred**2], weights)
    bias = errors.mean() + _ratio(first, total)
    reach = 1.96 * np.sqrt(_ratio(np.maximum(second - _ratio(first**2, total), 0), total - 1))
    return bias, bias - reach, bias + reach


def calibration_line(
    truth: Truth, risks: Scores, weights: Weights, exact_at: Scores | None = None
) -> tuple[Values, Values]:
    """Cox's calibration slope and intercept, from logistic regressions of the truth on the risks' logits.

    The intercept is fitted with the slope held at 1. Both are exact under the weights `exact_at`, by default
    all 1, and are one Newton step from there for any other weighting. Where the risks part the classes, the
    slope is undefined.
    """
    x, undefined = logit(np.clip(risks, NEVER, 1 - NEVER)), np.full(weights.shape[1], np.nan)
    if truth.all() or not truth.any():
        return undefined, undefined
    plain = np.ones(len(x)) if exact_at is None else exact_at.astype(float)
    intercept = _logistic_regression(truth, np.ones((len(x), 1)), x, weights, plain)[:, 0]
    if x[truth].min() >= x[~truth].max() or x[truth].max() <= x[~truth].min():
        return undefined, intercept
    design = np.stack([np.ones(len(x)), (x - x.mean()) / x.std()], axis=1)
    return _logistic_regression(truth, design, 0 * x, weights, plain)[:, 1] / x.std(), intercept


def net_benefit(truth: Truth, risks: Scores, thresholds: Scores) -> Scores:
    """Of treating from each threshold t on: (true positives − false positives · t / (1 − t)) / scans."""
    hits, false_alarms = (
        among.sum() - np.searchsorted(np.sort(risks[among]), thresholds) for among in (truth, ~truth)
    )
    return (hits - false_alarms * thresholds / (1 - thresholds)) / len(truth)


def operating_points(truth: Truth, scores: Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct score from the top, with the numbers of positive and negative scans at or above it."""
    levels, level = np.unique(-scores, return_inverse=True)
    hits, false_alarms = (np.bincount(level[among], minlength=len(levels)) for among in (truth, ~truth))
    return -levels, hits.cumsum(), false_alarms.cumsum()


def best_threshold(truth: Truth, scores: Scores) -> float:
    """The cut with the best balanced accuracy, midway between two scores. Needs both classes."""
    levels, hits, false_alarms = operating_points(truth, scores)
    best = int(np.argmax(hits * false_alarms[-1] - false_alarms * hits[-1]))
    return float(levels[best : best + 2].mean())


def threshold_for_sensitivity(truth: Truth, scores: Scores, sensitivity: float) -> float:
    """The highest cut, midway between two scores, that finds at least this share of the positive scans."""
    levels, hits, _ = operating_points(truth, scores)
    first = int(np.argmax(hits / hits[-1] >= sensitivity))
    return float(levels[first : first + 2].mean())


def threshold_for_specificity(truth: Truth, scores: Scores, specificity: float) -> float:
    """The lowest cut, midway between two scores, that clears at least this share of the negative scans."""
    cut = -threshold_for_sensitivity(~truth, -scores, specificity)
    # A score at the cut is positive, so the cut must lie above it, by enough to show in a risk.
    return float(cut + 1e-3 * (np.ptp(scores) or 1) * (cut in scores))


def _logistic_regression(
    truth: Truth, design: Float[np.ndarray, "scans terms"], offset: Scores, weights: Weights, plain: Scores
) -> Float[np.ndarray, "weightings terms"]:
    """Returns the coefficients under the `plain` weights, moved by one Newton step under each weighting."""

    def loss(coefficients: np.ndarray) -> float:
        return (plain * np.logaddexp(0, np.where(truth, -1, 1) * (design @ coefficients + offset))).sum()

    def derivatives(coefficients: np.ndarray, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        risks, terms = expit(design @ coefficients + offset), design.shape[1]
        curvatures = [risks * (1 - risks) * one * other for one in design.T for other in design.T]
        sums = _sums([*((truth - risks) * design.T), *curvatures], weights).T
        return sums[:, :terms, None], sums[:, terms:].reshape(-1, terms, terms)

    fitted = np.zeros(design.shape[1])
    for _ in range(_MOST_NEWTON_STEPS):
        gradient, hessian = derivatives(fitted, plain[:, None])
        step, before = (np.linalg.pinv(hessian) @ gradient).ravel(), loss(fitted)
        while abs(step).max() > 1e-9 and loss(fitted + step) > before:
            step /= 2
        fitted += step
        if abs(step).max() <= 1e-9:
            break
    gradient, hessian = derivatives(fitted, weights)
    both_classes = _sums([truth, ~truth], weights).min(axis=0) > 0
    return np.where(both_classes[:, None], fitted + (np.linalg.pinv(hessian) @ gradient)[..., 0], np.nan)


def _sums(values: Sequence[np.ndarray], weights: Weights) -> Float[np.ndarray, "values weightings"]:
    """The weighted sum of each of several values of the scans, in one pass over the weights."""
    return (np.array(values, weights.dtype) @ weights).astype(float)


def _ranked(scores: Scores, among: Truth) -> Int[np.ndarray, " chosen"]:
    """The numbers of these scans, from the lowest score."""
    return np.flatnonzero(among)[np.argsort(scores[among])]


def _running_totals(weights: Weights) -> Float[np.ndarray, "scans+1 weightings"]:
    """The weight of the first 0, 1, 2, ... scans."""
    up_to = np.zeros((len(weights) + 1, weights.shape[1]), weights.dtype)
    if weights.shape[1] < _WIDE:
        np.cumsum(weights, axis=0, out=up_to[1:])
    else:
        for before, row, after in zip(up_to, weights, up_to[1:], strict=False):
            np.add(before, row, after)
    return up_to


def _in_blocks(metric: Callable[[Weights], Values], weights: Weights) -> Values:
    """Takes some weightings at a time, so that the running totals need little memory."""
    width = max(_BLOCK_NUMBERS // max(len(weights), 1), 16)
    return np.concatenate([metric(weights[:, n : n + width]) for n in range(0, weights.shape[1], width)])


def _total(weights: Weights) -> Values:
    return weights.sum(axis=0, dtype=np.float64)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0, dtype=np.float64)
