"""BatchNorm with Flax's arithmetic and names. It can also normalise several interleaved batches at once."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.layers import parameter_dtype

MOMENTUM, EPSILON = 0.9, 1e-5
FIXED_STATS = "fixed_stats"
"""The collection that holds a frozen layer's statistics. Such a layer uses them in training too."""
PerGroup = Float[Array, "groups features"]


class BatchNorm(nn.Module):
    """Normalises row n with group n % groups. It equals a call for each group in turn, in one reduction."""

    dtype: DTypeLike
    groups: int = 1
    affine: bool = True

    def __call__(self, x: Array) -> Array:
        return self.normalise(x, *self.coefficients(x.shape[-1], lambda: self.moments(x)))

    @property
    def learns(self) -> bool:
        """Whether it normalises by the batch's own statistics."""
        return self.is_mutable_collection("batch_stats") and not self.has_variable(FIXED_STATS, "mean")

    @nn.compact
    def coefficients(
        self, features: int, measure: Callable[[], tuple[PerGroup, PerGroup]]
    ) -> tuple[PerGroup, PerGroup, PerGroup]:
        """Returns the mean to subtract, the gain and the bias.

        In training, `measure` gives the batch's means and variances, which update the running ones.
        """
        exact = parameter_dtype(self.dtype)
        collection = FIXED_STATS if self.has_variable(FIXED_STATS, "mean") else "batch_stats"
        running_mean = self.variable(collection, "mean", jnp.zeros, features, exact)
        running_variance = self.variable(collection, "var", jnp.ones, features, exact)
        if self.is_mutable_collection(collection):
            mean, variance = measure()
            variance = jnp.maximum(variance, 0)  # rounding can make it negative
            if not self.is_initializing():
                for running, groups in (running_mean, mean), (running_variance, variance):
                    for measured in groups:
                        running.value = MOMENTUM * running.value + (1 - MOMENTUM) * measured
        else:
            mean, variance = running_mean.value[None], running_variance.value[None]
        gain = jax.lax.rsqrt(variance + EPSILON)
        if not self.affine:
            return mean, gain, jnp.zeros_like(mean)
        scale = self.param("scale", nn.initializers.ones, (features,), exact)
        return mean, gain * scale[None], self.param("bias", nn.initializers.zeros, (features,), exact)[None]

    @nn.nowrap
    def moments(self, x: Array) -> tuple[PerGroup, PerGroup]:
        x = self.grouped(x).astype(parameter_dtype(self.dtype))
        mean = x.mean(axis=(0, 2))
        return mean, jnp.square(x).mean(axis=(0, 2)) - jnp.square(mean)

    @nn.nowrap
    def normalise(self, x: Array, mean: PerGroup, gain: PerGroup, bias: PerGroup) -> Array:
        y = _affine(self.grouped(x).astype(gain.dtype), *(each[None, :, None] for each in (mean, gain, bias)))
        return y.reshape(x.shape).astype(x.dtype)

    @nn.nowrap
    def grouped(self, x: Array) -> Float[Array, "batch groups pixels features"]:
        return x.reshape(len(x) // self.groups, self.groups, -1, x.shape[-1])


@jax.custom_jvp
def _affine(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return (x - mean) * gain + bias


@_affine.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """So grouped, the backward pass takes two sums over `x`, and keeps no centred copy of it."""
    (x, mean, gain, _), (d_x, d_mean, d_gain, d_bias) = primals, tangents
    return _affine(*primals), d_x * gain + x * d_gain + (d_bias - d_mean * gain - mean * d_gain)
