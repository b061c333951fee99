"""Regression probes solved exactly: one eigendecomposition serves every output and every penalty."""

import numpy as np
from jaxtyping import Float

from octjax.evaluation.probes.problems import Problem
from octjax.training.tasks.predictor import Probe

PENALTIES = np.logspace(-5, 3, 9)
"""Relative to the features' mean variance."""
IMPUTATION_ROUNDS = 20


def ridge(features: Float[np.ndarray, "views scans features"], problem: Problem) -> Probe:
    """Least squares with the L2 penalty that gives the least absolute error on validation."""
    views = features[1:] if len(features) > 1 else features[:1]
    x = views[:, problem.train].reshape(-1, features.shape[2]).astype(float)
    y = problem.targets[-len(views) :, problem.train]
    y = np.broadcast_to(y, (len(views), *y.shape[1:])).reshape(len(x), -1)
    centre = x.mean(axis=0)
    x -= centre
    variances, axes = _principal_axes(x)
    # From here single precision is enough, and layer surfaces have thousands of outputs.
    scores = (x @ axes).astype(np.float32)
    held_out = ((features[0, problem.validation] - centre) @ axes).astype(np.float32)
    shrinkages = 1 / (len(x) * (variances + PENALTIES[:, None] * variances.sum() / x.shape[1]))

    unknown = np.isnan(y)
    counts = (~unknown).sum(axis=0)
    column_means = np.where(counts > 0, np.nansum(y, axis=0) / np.maximum(counts, 1), np.nanmean(y))
    y = np.where(unknown, column_means, y).astype(np.float32)
    wanted = problem.targets[0, problem.validation]
    known = ~np.isnan(wanted)

    def error(coefficients: np.ndarray, mean: np.ndarray) -> float:
        return abs(held_out @ coefficients + mean - wanted).sum(where=known)

    # Unknown targets take the fit's own values, which converges to the fit on the known ones alone.
    for _ in range(IMPUTATION_ROUNDS):
        mean = y.mean(axis=0)
        covariance = scores.T @ (y - mean)
        candidates = [shrinkage[:, None] * covariance for shrinkage in shrinkages.astype(np.float32)]
        best = candidates[np.argmin([error(candidate, mean) for candidate in candidates])]
        if not unknown.any():
            break
        y = np.where(unknown, scores @ best + mean, y)
    weights = axes @ best
    return Probe(weights, mean - centre @ weights)


def _principal_axes(x: Float[np.ndarray, "rows features"]) -> tuple[np.ndarray, np.ndarray]:
    """The variances and unit directions of centred rows, from the smaller of their two Gram matrices."""
    wide = len(x) < x.shape[1]
    squares, vectors = np.linalg.eigh(x @ x.T if wide else x.T @ x)
    kept = squares > 1e-10 * squares[-1]
    squares, vectors = squares[kept], vectors[:, kept]
    return squares / len(x), x.T @ vectors / np.sqrt(squares) if wide else vectors
