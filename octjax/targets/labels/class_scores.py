"""The scores that two classes and more have in common, under each weighting of the scans."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int
from scipy.special import expit, log_softmax, logit

from octjax import metrics
from octjax.metrics import Weights
from octjax.statistics import Draws, drawn_share, share, with_a_guess
from octjax.targets.base import Outputs, Predictions

Codes = Int[np.ndarray, " scans"]
Ranking = Callable[[metrics.Truth, metrics.Scores, Weights], Draws]


def over_classes(
    metric: Ranking, codes: Codes, logits: Outputs, weights: Weights, only: int | None = None
) -> Draws:
    """Returns a metric of the positive class, of `only` one against the rest, or its mean over classes."""
    if logits.shape[1] == 1:
        return metric(codes == 1, logits[:, 0], weights)
    scores = log_softmax(logits, axis=1)
    if only is None:
        return metrics.one_against_rest(metric, codes, scores, weights)
    return metric(codes == only, scores[:, only], weights)


def ranking(
    codes: Codes, predictions: Predictions, weights: Weights, only: int | None = None
) -> dict[str, Draws]:
    """Returns AUROC and average precision.

    Each fold has its own model, so AUROC is a mean over the folds in which it is defined. Average precision
    is too high where positives are few, as in a fold, so it is of all folds together.
    """
    folds = np.unique(predictions.folds)
    parts = [predictions.folds == fold for fold in folds] if len(folds) > 1 else [slice(None)]
    by_fold = [over_classes(metrics.auroc, codes[x], predictions.outputs[x], weights[x], only) for x in parts]
    auroc = np.ma.masked_invalid(by_fold).mean(axis=0).filled(np.nan)
    precision = over_classes(metrics.average_precision, codes, pooled_outputs(predictions), weights, only)
    if np.isfinite(precision[1:]).any():  # It rises in a resample, which has fewer positives.
        precision[1:] = (precision[1:] - max(np.nanmean(precision[1:]) - precision[0], 0)).clip(0)
    sides = codes if only is None else codes == only
    rare = sides == min(np.unique(sides), key=lambda side: (sides == side).sum())
    resting_on = predictions.patients[rare], weights[rare]
    return {
        "auroc": with_a_guess(auroc, 0.5, *resting_on),
        "average_precision": with_a_guess(precision, rare.mean(), *resting_on),
    }


def balanced_accuracy(codes: Codes, predictions: Predictions, weights: Weights) -> Draws:
    """Returns the mean sensitivity of the classes that occur. It needs two of them."""
    right, present = codes == predictions.decisions, np.unique(codes)
    found = np.mean([share(right, codes == code, predictions.patients, weights) for code in present], axis=0)
    return found if len(present) > 1 else np.nan * found


def pooled_outputs(predictions: Predictions) -> Outputs:
    """Returns outputs by which the scans of all folds can be ranked together: those of calibrated risks."""
    if len(np.unique(predictions.folds)) < 2:
        return predictions.outputs
    return np.log(predictions.risks.clip(np.finfo(float).tiny))


def calibration(truth: metrics.Truth, risks: metrics.Scores, weights: Weights) -> dict[str, Draws]:
    """Returns the slope and the intercept.

    Resamples cannot show errors that a good model did not happen to make. So each gets as much noise as
    brings its variance up to Wald's, which holds for independent scans.
    """
    given, logits = weights[:, 0].astype(float), logit(risks.clip(metrics.NEVER, 1 - metrics.NEVER))
    slope, intercept = metrics.calibration_line(truth, risks, weights, given)
    if weights.shape[1] > 1 and np.isfinite(intercept[0]):
        fitted, noise = expit(logits + intercept[0]), np.random.default_rng(0).normal(size=(2, len(slope)))
        given = given * drawn_share(weights)
        _widen(intercept, (given * fitted * (1 - fitted)).sum(), noise[0])
        if np.isfinite(slope[0]):
            line = slope[0] * (logits - np.average(logits, weights=given))
            fitted = expit(line + metrics.calibration_line(truth, expit(line), given[:, None], given)[1])
            if (spread := given * fitted * (1 - fitted)).sum() > 0:
                _widen(slope, spread @ (logits - np.average(logits, weights=spread)) ** 2, noise[1])
            # A slope that is far from 0 errs by a factor, so resamples beyond it go on a scale of logarithms.
            if np.isfinite(slope[1:]).any() and (bend := slope[0] / (slope[0] ** 2 + 4 * np.nanvar(slope))):
                beyond = bend * (slope - slope[0])
                slope = np.where(beyond > 0, slope[0] + np.expm1(beyond) / bend, slope)
    return {"calibration_slope": slope, "calibration_intercept": intercept}


def _widen(draws: Draws, information: float, noise: Draws) -> None:
    if information > 0 and np.isfinite(draws[1:]).any():
        draws[1:] += max(1 / information - np.nanvar(draws[1:]), 0) ** 0.5 * noise[1:]


def against_the_rest(code: int, codes: Codes, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
    """Returns the operating point and the calibration of one class."""
    truth, called = codes == code, predictions.decisions == code
    among = {"sensitivity": truth, "specificity": ~truth, "ppv": called, "npv": ~called}
    risks = predictions.risks[:, code if predictions.risks.shape[1] > 1 else 0]
    shares = {name: share(truth == called, x, predictions.patients, weights) for name, x in among.items()}
    return shares | calibration(truth, risks, weights)
