"""A readout: features pooled from several depths of a backbone, and then whitened.

A class token or a mean says little of a small lesion, whereas the maximum and the spread over positions keep
it. `octjax/training/tasks/whitening.py` fits the affine map, which no gradient step changes.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from octjax.networks.layers import parameter_dtype

FeatureMap = Float[Array, "batch rows columns features"]
NAME = "readout"
"""Its place among a backbone's `batch_stats`."""
_EPSILON = 1e-6  # a square root has no gradient at zero


def statistics(maps: Sequence[FeatureMap]) -> Float[Array, "batch statistics"]:
    """Returns each map's mean, maximum and standard deviation over positions, joined in that order."""
    pooled = []
    for cells in maps:
        cells = cells.astype(parameter_dtype(cells.dtype))
        pooled += [cells.mean((1, 2)), cells.max((1, 2)), jnp.sqrt(cells.var((1, 2)) + _EPSILON)]
    return jnp.concatenate(pooled, axis=1)


class Readout(nn.Module):
    """Gives (statistics(maps) - mean) @ matrix."""

    features: int

    def __call__(self, maps: Sequence[FeatureMap]) -> Float[Array, "batch features"]:
        pooled = statistics(maps)
        mean, matrix = self._affine(pooled.shape[1])
        return jnp.matmul(pooled - mean[None], matrix, precision="highest")

    def parts(self, maps: Sequence[FeatureMap]) -> tuple[FeatureMap, Float[Array, "batch features"]]:
        """Returns what each cell of the last map adds to the features, and the rest, which no cell adds."""
        mean, matrix = self._affine(3 * sum(cells.shape[3] for cells in maps))
        starts = np.cumsum([3 * cells.shape[3] for cells in maps[:-1]], dtype=int)
        total = jnp.zeros((*maps[-1].shape[:3], self.features))
        for cells, rows_of_matrix in zip(maps, jnp.split(matrix, starts), strict=True):
            down, across = (_shares(cells.shape[axis], total.shape[axis]) for axis in (1, 2))
            added = jnp.matmul(_statistics_by_cell(cells), rows_of_matrix, precision="highest")
            total += jnp.einsum("yr,brcf,xc->byxf", down, added, across, precision="highest")
        rest = -jnp.matmul(mean, matrix, precision="highest")
        return total, jnp.broadcast_to(rest, (len(total), self.features))

    @nn.compact
    def _affine(self, inputs: int) -> tuple[Array, Array]:
        mean = self.variable("batch_stats", "mean", jnp.zeros, inputs, jnp.float32)
        matrix = self.variable("batch_stats", "matrix", jnp.zeros, (inputs, self.features), jnp.float32)
        return mean.value, matrix.value


def _statistics_by_cell(cells: FeatureMap) -> FeatureMap:
    """Returns terms whose sums over the cells are the three statistics.

    A maximum is the mean plus an excess, which goes to the cell that has it. A cell's share of a standard
    deviation is its share of the variance.
    """
    flat = cells.astype(parameter_dtype(cells.dtype)).reshape(len(cells), -1, cells.shape[3])
    count, centred = flat.shape[1], flat - flat.mean(axis=1, keepdims=True)
    excess = jax.nn.one_hot(centred.argmax(axis=1), count, axis=1) * centred
    variance = (jnp.square(centred) + _EPSILON) / count
    spread = variance * jax.lax.rsqrt(variance.sum(axis=1, keepdims=True))
    terms = jnp.concatenate([flat / count, flat / count + excess, spread], axis=2)
    return terms.reshape(*cells.shape[:3], -1)


def _shares(fine: int, coarse: int) -> Float[np.ndarray, "coarse fine"]:
    """Shares each cell of a finer map between the two nearest of a map with a stride 2ⁿ times as long."""
    places = np.minimum(np.arange(fine) / 2 ** round(np.log2(fine / coarse)), coarse - 1)
    return np.maximum(1 - abs(places[None] - np.arange(coarse)[:, None]), 0)
