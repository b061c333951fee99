"""A measurement, such as age or visual acuity."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Array

from octjax import metrics
from octjax.errors import InputError
from octjax.metrics import Metric, Weights
from octjax.statistics import Draws
from octjax.storage.store import Store
from octjax.storage.task import label_column
from octjax.targets.base import UNITS, Fit, Outputs, Pooling, Predictions, Target, Targets, by_unit

AGREEMENT_CELLS = 40
"""A Bland-Altman plot is counted in so many cells a side, so that its size does not grow with the cohort."""


def agreement(
    truth: metrics.Scores, predicted: metrics.Scores, weights: Weights
) -> tuple[Draws, Draws, Draws]:
    """Returns the bias and the two limits of agreement."""
    bias, _, upper = metrics.limits_of_agreement(truth, predicted, weights)
    # A sample's spread is more often too small than too large, so its resamples are turned about it.
    reach = upper - bias
    reach[1:] = np.divide(reach[0] ** 2, reach[1:], out=reach[1:].copy(), where=reach[1:] > 1e-3 * reach[0])
    return bias, bias - reach, bias + reach


class Measured(Target):
    """What a measurement and layer surfaces share."""

    metrics: ClassVar[tuple[Metric, ...]] = (Metric("mae", "MAE ({unit})", greater_is_better=False),)
    continuous = True

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        return (outputs - targets) ** 2

    def main_score(self, targets: Targets, outputs: Outputs, weights: Weights, patients: np.ndarray) -> Draws:
        return metrics.mean_absolute_error(targets, outputs, weights)


class Regression(Measured):
    kind = "regression"
    metrics = (
        *Measured.metrics,
        Metric("r2", "R²", headline=False),
        Metric("bias", "bias ({unit})", headline=False),
        Metric("lower_limit", "lower limit of agreement ({unit})", headline=False),
        Metric("upper_limit", "upper limit of agreement ({unit})", headline=False),
    )

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        column = label_column(store, self.task.label)
        if not pd.api.types.is_numeric_dtype(column) or np.isinf(column).any():
            raise InputError(
                f'{store.path}, column "{self.task.label}": a regression needs finite numbers in every cell.',
                "bad-label",
            )
        return column.to_numpy(np.float32, na_value=np.nan)[:, None], {"no label": int(column.isna().sum())}

    def effects(self) -> dict[str, int]:
        return {"difference": 0}

    def unit(self, store: Store) -> tuple[str, float]:
        return self.task.label, 1.0

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        truth, predicted = predictions.targets[:, 0], predictions.outputs[:, 0]
        limits = zip(
            ("bias", "lower_limit", "upper_limit"), agreement(truth, predicted, weights), strict=True
        )
        r2 = metrics.r_squared(truth, predicted, weights)
        if np.isfinite(r2[1:]).any():  # It falls in a resample, which is smaller.
            r2[1:] = (r2[1:] + max(r2[0] - np.nanmedian(r2[1:]), 0)).clip(max=1)
        return super().scores(predictions, weights) | {"r2": r2} | dict(limits)

    def pooling(self, how: str = "mean") -> Pooling:
        """The truth is a mean, so the prediction is always one too."""
        rule, truth = "prediction is the mean of its scans'.", "Its truth is the mean of their labels."
        return Pooling(UNITS, by_unit("mean"), "mean", rule, truth)

    def columns(self, outputs: Outputs, fit: Fit) -> dict[str, np.ndarray]:
        return {"predicted": outputs[:, 0]}

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        truth, predicted = predictions.targets[:, 0].astype(float), predictions.outputs[:, 0]
        counts, means, differences = np.histogram2d(
            (predicted + truth) / 2, predicted - truth, AGREEMENT_CELLS
        )
        lines = np.ravel(metrics.limits_of_agreement(truth, predicted, np.ones((len(truth), 1)))).tolist()
        plot = {"counts": counts.astype(int).tolist(), "mean_edges": means.tolist()}
        plot |= {"difference_edges": differences.tolist()}
        for name, line in zip(("bias", "lower", "upper"), lines, strict=True):
            plot[name] = None if np.isnan(line) else line
        return {"agreement": plot}
