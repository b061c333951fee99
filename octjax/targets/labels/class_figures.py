"""The numbers behind the report's figures of a model that predicts classes."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from octjax import metrics
from octjax.common.drawing import as_json_list
from octjax.targets.base import Outputs, Predictions
from octjax.targets.labels.class_scores import Codes, pooled_outputs

CURVE_POINTS = np.linspace(0, 1, 201)
CALIBRATION_BINS = 8
TREATMENT_THRESHOLDS = np.arange(1, 100) / 100


def curves(codes: Codes, predictions: Predictions) -> dict[str, Any] | None:
    """Returns the ROC, precision-recall and calibration curves. The first two average the classes."""
    risks, sensitivity, precision = predictions.risks, [], []
    risk, came_true = risks.max(axis=1), codes == (predictions.decisions if risks.shape[1] > 1 else 1)
    for fold in (predictions.folds == number for number in np.unique(predictions.folds)):
        for hits, false_alarms in _operating_points(codes[fold], predictions.outputs[fold]):
            recall, false_rate = hits / hits[-1], false_alarms / false_alarms[-1]
            sensitivity.append(np.interp(CURVE_POINTS, np.r_[0, false_rate], np.r_[0, recall]))
    if not sensitivity:
        return None
    for hits, false_alarms in (sides := _operating_points(codes, pooled_outputs(predictions))):
        reached = np.searchsorted(hits / hits[-1], CURVE_POINTS.clip(1e-9))
        precision.append((hits / (hits + false_alarms))[reached])
    # Equal risks would be cut into bins by the order of their rows.
    bin_count = min(CALIBRATION_BINS, len(np.unique(risk)))
    bins = np.array_split(np.argsort(risk, kind="stable"), bin_count)
    return {
        "sensitivity": as_json_list(np.mean(sensitivity, axis=0)),
        "precision": as_json_list(np.mean(precision, axis=0)),
        "prevalence": float(np.mean([hits[-1] / len(codes) for hits, _ in sides])),
        "risk": as_json_list([risk[rows].mean() for rows in bins]),
        "observed": as_json_list([came_true[rows].mean() for rows in bins]),
    }


def _operating_points(codes: Codes, logits: Outputs) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the hits and false alarms of the positive class, or of each class against the rest."""
    by_class = {1: logits[:, 0]} if logits.shape[1] == 1 else dict(enumerate(log_softmax(logits, axis=1).T))
    sides = [(codes == code, scores) for code, scores in by_class.items()]
    return [metrics.operating_points(truth, x)[1:] for truth, x in sides if 0 < truth.mean() < 1]


def confusion(codes: Codes, decisions: Codes, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the counts with a row for each true class, and a column for each predicted one."""
    counts = np.bincount(codes * len(names) + decisions, minlength=len(names) ** 2)
    return {"classes": list(names), "counts": counts.reshape(len(names), -1).tolist()}


def decision_curve(truth: metrics.Truth, risks: metrics.Scores) -> dict[str, Any]:
    """Returns the net benefit of following the model, and of treating everyone (Vickers and Elkin)."""
    return {
        "thresholds": as_json_list(TREATMENT_THRESHOLDS),
        "model": as_json_list(metrics.net_benefit(truth, risks, TREATMENT_THRESHOLDS)),
        "all": as_json_list(metrics.net_benefit(truth, np.ones(len(truth)), TREATMENT_THRESHOLDS)),
    }
