"""Fits a readout: a whitening learnt from pairs (Radenović et al.), in closed form and without labels.

It shrinks the directions in which two scans of a pair differ, such as gain, tilt and speckle, and keeps
those in which patients differ. Sites give only sums over their scans, so the same code serves a federation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from octjax.training.config.specs import ReadoutSpec

SUBSPACE_ITERATIONS = 4

Matrix = Float[np.ndarray, "statistics directions"]
Scatter = Callable[[Matrix, np.ndarray | None], np.ndarray]
Embedded = tuple[np.ndarray, Scatter]
"""The `moments` and the `scatter` of one set of `PairedStatistics`, or their sums over the sites."""


@dataclass(frozen=True, eq=False)
class PairedStatistics:
    """One site's pooled statistics. Its methods give sums, and nothing of a single scan."""

    scans: Float[np.ndarray, "scans statistics"]
    differences: Float[np.ndarray, "pairs statistics"]
    patients: int = 0

    def moments(self) -> Float[np.ndarray, "4 statistics"]:
        """Returns the sums of the scans' powers 0, 1 and 2, and whether they vary: NaN if not finite."""
        varies = np.where(np.isfinite(self.differences).all(axis=0), np.ptp(self.scans, axis=0) > 0, np.nan)
        return np.stack([*((self.scans.astype(float) ** power).sum(axis=0) for power in range(3)), varies])

    def scatter(self, matrix: Matrix, mean: np.ndarray | None) -> np.ndarray:
        """Returns the scans' scatter about the `mean`, times the matrix.

        Without a mean, it returns the scatter of the differences, in the matrix's directions.
        """
        if mean is None:
            projected = (self.differences @ matrix.astype(np.float32)).astype(float)
            return projected.T @ projected
        centred = self.scans - mean.astype(np.float32)
        return centred.T @ (centred @ matrix.astype(np.float32))


def most_directions(spec: ReadoutSpec, statistics: int) -> int:
    """Returns the most columns that a matrix has, when `fit_whitening` asks for a scatter."""
    assert spec.features
    return min(2 * spec.features, statistics)


def fit_whitening(
    moments: np.ndarray, scatter: Scatter, spec: ReadoutSpec, seed: int
) -> dict[str, np.ndarray]:
    """Returns a readout's `mean` and `matrix`. Its features have a mean of 0, and a mean variance of 1.

    There are fewer than `spec.features` if the statistics, or the scans, span fewer directions.
    """
    assert spec.features
    rng = np.random.default_rng(seed)
    counts, sums, squares = moments[:3]
    count, mean = int(counts[0]), sums / counts
    variance = squares / count - mean**2
    # A dead unit of a ReLU network has no variance to standardise by.
    scale = (np.maximum(variance, 0) + 1e-4 * variance.mean())[:, None] ** -0.5

    def covariance_times(matrix: Matrix) -> Matrix:
        return scatter(matrix, mean).astype(float) / count

    # The leading principal components of the standardised statistics.
    basis = rng.normal(size=(len(mean), min(most_directions(spec, len(mean)), count - 1)))
    for _ in range(SUBSPACE_ITERATIONS):
        stretched = (scale * covariance_times(scale * basis)).astype(np.float32)  # as the sites' sums are
        basis = _factors(scipy.linalg.qr, stretched, mode="economic")[0]
    basis = scale * basis

    within, directions = _factors(np.linalg.eigh, scatter(basis, None))
    # Views that change nothing, of scans without partners, leave no differences to whiten.
    white = basis @ directions / np.sqrt(within + (spec.shrinkage * within.mean() or 1))
    spread = _factors(np.linalg.eigh, white.T @ covariance_times(white))
    total, directions = (x[..., -spec.features :] for x in spread)
    # Each direction is weighted by how far patients spread along it, in units of the pairs' differences.
    weights = np.sqrt(np.maximum(total, 0))
    weights /= np.sqrt(np.mean(total * weights**2))
    # Probes standardise each feature, which would undo the weights. After a rotation, it changes little.
    rotation = _factors(np.linalg.qr, rng.normal(size=(len(total), len(total))))[0]
    matrix = white @ (directions * weights) @ rotation
    return {"mean": mean.astype(np.float32), "matrix": matrix.astype(np.float32)}


def _factors(decompose: Callable[..., Any], matrix: np.ndarray, **options: Any) -> Any:
    """Many threads wait on each other at every column, which takes minutes on a busy server."""
    with threadpool_limits(2, "blas"):
        return decompose(matrix, **options)
