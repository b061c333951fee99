"""Self-training: a probe of classes learns again from its own guesses at the unlabelled training scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import log_softmax, softmax
from threadpoolctl import threadpool_limits

from octjax.inference.labels import Probe
from octjax.inference.reference import Features
from octjax.targets.base import Outputs, Targets
from octjax.targets.calibration import Calibration
from octjax.targets.kinds import Labels
from octjax.training.tasks.subsets import Rows

Codes = Int[np.ndarray, " scans"]
ALIGNMENT, SHARPNESS = 0.5, 3.0
"""Guesses are divided by this power of each class's mean risk, so that rare classes are not lost, and are
then raised to that power (Berthelot et al.'s ReMixMatch)."""
PENALTY, LOGITS_PER_RISK = 0.5, 8.0
"""Of the ridge regression on the guesses, whose outputs are scaled to be averaged with the probe's logits."""


class Fits(NamedTuple):
    """The probes of any inner folds, and last the one that is kept."""

    probes: Sequence[Probe]
    learnt: Sequence[Rows]
    judge: Codes
    """The probe that each validation scan is held out from."""


def eye_codes(scans: pd.DataFrame) -> Codes:
    """Numbers the eyes. A patient's scans of an unknown eye count as one."""
    return scans.groupby(["patient_id", "eye"], dropna=False).ngroup().to_numpy()


def means_by(codes: Codes, values: Float[np.ndarray, "scans columns"]) -> Float[np.ndarray, "scans columns"]:
    """Gives each row the mean of the rows that have its code."""
    sums = np.stack([np.bincount(codes, column) for column in values.T], axis=1)
    return sums[codes] / np.bincount(codes)[codes, None]


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """Training scans whose features any probe may use. One decomposition serves all of a task's probes."""

    features: Features
    """Of all the store's scans, as are the `eyes` and `groups`."""
    rows: Rows
    centred: Features
    mean: Float[np.ndarray, " features"]
    solver: Float[np.ndarray, "features scans"]
    """Times any targets, it gives the weights of their ridge regression."""
    eyes: Codes
    groups: Codes

    @classmethod
    @threadpool_limits.wrap(2, "blas")
    def of(cls, features: Features, rows: Rows, scans: pd.DataFrame) -> "Unlabelled":
        x = features[rows] - (mean := features[rows].mean(axis=0, dtype=float))
        variance = x.var(axis=0)
        x[:, variance <= (1e-6 * mean) ** 2] = 0  # as a feature that varies only by rounding is left out
        penalties = np.diag(len(x) * PENALTY * np.where(x.any(axis=0), variance, 1))
        solver = np.linalg.solve(x.T @ x + penalties, x.T).astype(np.float32)
        codes = eye_codes(scans), scans["group_id"].factorize()[0]
        return cls(features, rows, x.astype(np.float32), mean, solver, *codes)

    def logits(self, probe: Probe) -> Float[np.ndarray, "scans outputs"]:
        return self.centred @ probe.weights.astype(np.float32) + probe(self.mean[None])

    def improve(
        self, fits: Fits, labels: Labels, rows: Rows, outputs: Outputs, calibration: Calibration
    ) -> tuple[Probe, Outputs, int] | None:
        """Returns the retrained probe, its held-out outputs, and the number of scans that it had no label of.

        It returns None unless those outputs score better than the first `outputs` of the validation `rows`.
        """
        added = len(np.setdiff1d(self.rows, fits.learnt[-1]))
        if not calibration.slope or 2 * added < len(fits.learnt[-1]):
            return None
        anew = np.empty_like(outputs)
        for number, (probe, learnt) in enumerate(zip(fits.probes, fits.learnt, strict=True)):
            held_out = rows[fits.judge == number]
            probe = self.retrain(probe, calibration, labels.targets, learnt, held_out)
            anew[fits.judge == number] = probe(self.features[held_out])
        better = labels.score(rows, anew).value > labels.score(rows, outputs).value
        return (probe, anew, added) if better else None

    def retrain(
        self, probe: Probe, calibration: Calibration, targets: Targets, learnt: Rows, held_out: Rows
    ) -> Probe:
        """Returns the mean of a calibrated probe and a ridge regression on its guesses.

        An eye's scans share one guess, or else the `targets` of those that the probe has `learnt` from. The
        patients of the rows that are `held_out` have no say.
        """
        binary, eyes = targets.shape[1] == 1, self.eyes[self.rows]
        weights, bias = calibration.slope * probe.weights, calibration.slope * probe.bias + calibration.offset
        logits, truth = self.logits(Probe(weights, bias)), targets[learnt]
        if binary:
            logits, truth = np.hstack([0 * logits, logits]), np.hstack([1 - truth, truth])
        usual = np.logaddexp.reduce(logs := log_softmax(logits, axis=1))
        guesses = softmax(SHARPNESS * (means_by(eyes, logs) - ALIGNMENT * usual), axis=1)
        known = np.full((self.eyes.max() + 1, truth.shape[1]), np.nan)
        known[self.eyes[learnt]] = means_by(self.eyes[learnt], truth)
        guesses = np.where(np.isnan(known[eyes]), guesses, known[eyes])

        fitted = self.solver @ (wanted := (guesses - (shares := guesses.mean(axis=0))).astype(np.float32))
        if (out := np.isin(self.groups[self.rows], self.groups[held_out])).any():  # by Woodbury's identity
            x, solver = self.centred[out], self.solver[:, out]
            fitted -= solver @ np.linalg.solve(np.eye(len(x)) - x @ solver, wanted[out] - x @ fitted)
        learns = LOGITS_PER_RISK * np.vstack([fitted, shares - self.mean @ fitted])
        learns = np.diff(learns) if binary else learns
        return replace(probe, weights=(weights + learns[:-1]) / 2, bias=(bias + learns[-1]) / 2)
