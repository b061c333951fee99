"""The variant `merged_layers`: a transformer's block in fewer passes over its tokens, which bound a GPU.

A LayerNorm's scale and bias are merged into the weights after it, and a layer scale into those before it.
Their gradients then follow from the weights' own, and cost no sums over the tokens.
"""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.layers import parameter_dtype

Tokens = Float[Array, "batch tokens width"]


class Standardised(NamedTuple):
    """Tokens of mean 0 and variance 1, whose scale and bias are still to be applied."""

    tokens: Tokens
    scale: Array
    bias: Array


class MergedNorm(nn.Module):
    """Has the weights of Flax's `LayerNorm`."""

    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Tokens) -> Standardised:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], x.dtype)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], x.dtype)
        # The backward pass takes the moments again, so that XLA makes one kernel of either pass.
        standardise = jax.checkpoint(lambda x: _standardise(x, self.epsilon).astype(self.dtype))
        return Standardised(standardise(x), scale, bias)


class MergedDense(nn.Module):
    """Has the weights of Flax's `Dense`."""

    features: int
    use_bias: bool
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer

    def __call__(self, x: Tokens | Standardised, gain: Array | None = None) -> Tokens:
        return self.in_parts(x, 1, gain)[0]

    @nn.compact
    def in_parts(self, x: Tokens | Standardised, parts: int, gain: Array | None = None) -> list[Tokens]:
        """Returns equal shares of the features, each from a product of its own, so that none is copied."""
        exact, tokens = parameter_dtype(self.dtype), x.tokens if isinstance(x, Standardised) else x
        kernel = self.param("kernel", self.kernel_init, (tokens.shape[-1], self.features), exact)
        bias = jnp.zeros(self.features, exact)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), exact)
        if isinstance(x, Standardised):
            kernel, bias = x.scale[:, None] * kernel, bias + (x.bias[:, None] * kernel).sum(axis=0)
        if gain is not None:
            kernel, bias = kernel * gain[None], bias * gain
        rows = jax.lax.collapse(tokens, 0, 2).astype(self.dtype)
        kernels, biases = (jnp.split(each.astype(self.dtype), parts, -1) for each in (kernel, bias))
        return [
            (rows @ columns + shift[None]).reshape(*tokens.shape[:2], -1)
            for columns, shift in zip(kernels, biases, strict=True)
        ]


def by_patches(images: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """A convolution whose stride is its size, as one product. cuDNN is slow with so few channels."""
    (batch, height, width, _channels), patch = images.shape, len(kernel)
    patches = images.reshape(batch, height // patch, patch, width // patch, -1).swapaxes(2, 3)
    rows, kernel = patches.reshape(-1, kernel[..., 0].size), jax.lax.collapse(kernel, 0, 3)
    spare = -len(kernel) % 8  # cuBLAS's fast kernels need rows of whole 16 bytes
    product = jnp.pad(rows, [(0, 0), (0, spare)]) @ jnp.pad(kernel, [(0, spare), (0, 0)])
    return product.reshape(*patches.shape[:3], -1)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardise(x: Tokens, epsilon: float) -> Tokens:
    return _with_gain(x, epsilon)[0]


@_standardise.defjvp
def _(epsilon: float, primals: tuple[Tokens], tangents: tuple[Tokens]) -> tuple[Tokens, Tokens]:
    (y, gain), [dx] = _with_gain(*primals, epsilon), tangents
    return y, gain * (dx - dx.mean(axis=-1, keepdims=True) - y * (y * dx).mean(axis=-1, keepdims=True))


def _with_gain(x: Tokens, epsilon: float) -> tuple[Tokens, Array]:
    x = x - x.mean(axis=-1, keepdims=True)
    gain = jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon)
    return x * gain, gain


@jax.custom_jvp
def gelu(x: Array) -> Array:
    """GELU by tanh, which cuBLAS computes as it writes a product. It is within 0.0005 of the exact one."""
    return jax.nn.gelu(x, approximate=True)


@gelu.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """It shares no step with the forward pass, which XLA would then leave out of the product."""
    [x], [dx] = primals, tangents
    exact = x.astype(parameter_dtype(x.dtype))
    slope = jax.jvp(partial(jax.nn.gelu, approximate=True), (exact,), (jnp.ones_like(exact),))[1]
    return gelu(x), (slope * dx).astype(x.dtype)


def stored(x: Tokens) -> Tokens:
    """Returns the tokens, written to memory row by row.

    XLA would add up all earlier blocks again in each one, and may take the positions' layout for the tokens.
    """
    return jax.lax.optimization_barrier(with_layout_constraint(x, Layout((0, 1, 2))))
