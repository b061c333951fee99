"""How far a cohort's features lie from those that a model was fitted to. It needs no labels."""

from typing import Any

import numpy as np

from octjax.metrics import Weights
from octjax.statistics import share
from octjax.training.tasks.predictor import Features
from octjax.training.tasks.reference import PERCENTILES, FeatureStatistics, as_interval

EXPECTED_FAR_SHARE = (100 - PERCENTILES[-1]) / 100


def feature_shift(
    statistics: FeatureStatistics, features: Features, patients: np.ndarray, weights: Weights
) -> dict[str, Any]:
    """Compares these scans' features with the training scans'. `weights` resample their patients.

    A scan is far if it lies further from the training scans' mean than 95% of the held-out inside scans did.
    """
    distances = statistics.distances(features)
    far, codes = distances > statistics.percentiles[-1], np.unique(patients, return_inverse=True)[1]
    moved = (features.mean(axis=0, dtype=float) - statistics.mean) / statistics.std
    return {
        "far_share": as_interval(share(far, np.ones_like(far), codes, weights)),
        "expected_share": EXPECTED_FAR_SHARE,
        "mean_shift": float(np.sqrt(np.mean(moved**2))),
        "percentiles": list(PERCENTILES),
        "inside": list(statistics.percentiles),
        "outside": np.percentile(distances, PERCENTILES).tolist(),
    }
