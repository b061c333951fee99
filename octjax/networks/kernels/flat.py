"""The variant `flat_products`: a transformer's layers as matrix products in the layout that a CPU is fast at.

Only the products' factors are rounded to the network's precision. A CPU computes all else in float32 anyway.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.kernels.attention import Heads
from octjax.networks.kernels.products import product, swapped
from octjax.networks.layers import parameter_dtype
from octjax.runtime.compiler import linear

Tokens = Float[Array, "batch tokens width"]


class FlatDense(nn.Module):
    """Has the weights of Flax's `Dense`."""

    features: int
    use_bias: bool
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer

    def __call__(self, x: Tokens) -> Tokens:
        return self.in_parts(x)[0]

    @nn.compact
    def in_parts(self, *inputs: Tokens) -> list[Tokens]:
        """Returns an equal share of the features of each input. Their gradients then need no joining."""
        exact, parts = parameter_dtype(self.dtype), len(inputs)
        kernel = self.param("kernel", self.kernel_init, (inputs[0].shape[-1], self.features), exact)
        bias = jnp.zeros(self.features, exact)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), exact)
        return [
            (product(jax.lax.collapse(x, 0, 2), columns, self.dtype) + shift[None]).reshape(*x.shape[:2], -1)
            for x, columns, shift in zip(
                inputs, jnp.split(kernel, parts, 1), jnp.split(bias, parts), strict=True
            )
        ]


def attend(query: Heads, key: Heads, value: Heads, dtype: DTypeLike) -> Heads:
    """Returns softmax(q·k / √features)·v."""
    swap = partial(swapped, first=1, second=2)
    query = query * query.shape[-1] ** -0.5
    query, key, value = (linear(swap, swap, x.astype(dtype)) for x in (query, key, value))
    scores = product(query, key, dtype, transposed=True)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return linear(swap, swap, product(weights, value, dtype) / weights.sum(axis=-1, keepdims=True))
