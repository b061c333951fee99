"""The weighted mean of models: all at once, or one site at a time."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike


def fedavg(stacked: Any, weights: ArrayLike) -> Any:
    """Σ_k w_k·x_k / Σ_k w_k over the leading axis of every leaf (McMahan et al.), in at least float32.

    A site of weight 0 is left out, even if its values are not finite. Where that axis is sharded, the sum is
    a collective.
    """
    weights = jnp.asarray(weights)

    def mean(leaf: ArrayLike) -> Array:
        leaf = jnp.asarray(leaf)
        if weights.ndim != 1 or leaf.shape[:1] != weights.shape:
            raise ValueError(
                f"fedavg takes a weight for each site on a leaf's first axis, but the weights are shaped "
                f"{weights.shape} and a leaf {leaf.shape}."
            )
        exact = weights.astype(jnp.promote_types(leaf.dtype, jnp.float32))
        shares = (exact / exact.sum()).reshape(-1, *[1] * (leaf.ndim - 1))
        # Not a matrix product, which accelerators would round to fewer bits.
        return jnp.where(shares == 0, 0, shares * leaf.astype(exact.dtype)).sum(axis=0)

    return jax.tree.map(mean, stacked)


class RunningMean:
    """Holds one model however many are added. Until one is, `mean` is the stand-in, with a weight of 0."""

    def __init__(self, stand_in: Any) -> None:
        self.mean, self.weight = stand_in, 0.0

    def add(self, tree: Any, weight: float) -> None:
        self.mean = _move(tree, self.mean, weight / (self.weight + weight)) if self.weight else tree
        self.weight += weight


_move = jax.jit(optax.incremental_update)
