"""Every metric of a model on some scans, with resamples of their patients."""

import numpy as np

from octjax.statistics import Draws, patient_weights
from octjax.targets.base import Outputs, Predictions
from octjax.targets.calibration import Calibration
from octjax.targets.kinds import Labels


def score_rows(
    labels: Labels,
    rows: np.ndarray,
    patients: np.ndarray,
    outputs: Outputs,
    calibration: Calibration | None,
    resamples: int,
    seed: int,
) -> dict[str, Draws]:
    """Scores each of these rows by itself, given its patient and the model's outputs for it."""
    codes, folds = np.unique(patients, return_inverse=True)[1], np.zeros(len(rows), int)
    predictions = Predictions.make(rows, codes, labels.targets[rows], outputs, folds, [calibration])
    return labels.scores(predictions, patient_weights(codes, resamples, seed))
