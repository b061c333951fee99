"""Shares the optimiser's state, and if asked the weights, among the devices (Rajbhandari et al., 2020).

Within a step these functions find the mesh that `DataMesh.jit` set. Without one they change nothing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import flax.linen as nn
import jax
from jaxtyping import Array

Sharded = Literal["none", "optimizer", "weights"]
"""What each device holds only a share of. With the weights goes the optimiser's state."""
AXIS = "data"


def device_count() -> int:
    return max(jax.sharding.get_abstract_mesh().size, 1)


def partition(shape: tuple[int, ...], devices: int) -> jax.P:
    """Splits an array along its first axis that the devices divide. Vectors are too small to repay it."""
    axes = [axis for axis, length in enumerate(shape) if length % devices == 0]
    return jax.P(*[None] * axes[0], AXIS) if axes and len(shape) > 1 and devices > 1 else jax.P()


def split_along(x: Array, axis: int) -> Array:
    """Keeps `x`, and its gradient, split over the devices along an axis, if they divide it."""
    return x if x.shape[axis] % device_count() else _constrain(x, jax.P(*[None] * axis, AXIS))


def shard_gradients(gradients: Any, sharded: Sharded) -> Any:
    """Leaves each device the share of the gradients for which it holds the optimiser's state."""
    if sharded == "none":
        return gradients
    if sharded == "optimizer":  # or the compiler may split the backward pass by channel, and move images
        gradients = jax.tree.map(lambda x: _constrain(x, jax.P()), gradients)
    return jax.tree.map(lambda x: _constrain(x, partition(x.shape, device_count())), gradients)


def activations_stay() -> AbstractContextManager[None]:
    """Within it, layers take and give batches split by example, so sharded weights must come to them."""

    def stay(x: Any) -> Any:
        return split_along(x, 0) if isinstance(x, jax.Array) and x.ndim > 1 else x

    def intercept(call: Callable[..., Any], args: Any, kwargs: dict[str, Any], context: Any) -> Any:
        if context.method_name != "__call__" or not (args and isinstance(args[0], jax.Array)):
            return call(*args, **kwargs)
        return stay(call(stay(args[0]), *args[1:], **kwargs))

    return nn.intercept_methods(intercept)


def _constrain(x: Array, spec: jax.P) -> Array:
    return jax.lax.with_sharding_constraint(x, spec) if device_count() > 1 else x
