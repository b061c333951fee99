"""The small networks that objectives put on top of an encoder."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.batch_norm import BatchNorm
from octjax.networks.layers import parameter_dtype

# PyTorch's default for a linear layer: uniform within ±1/√fan_in.
_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class MLP(nn.Module):
    """Layers of these sizes. A hidden layer is Dense, BatchNorm, ReLU."""

    sizes: tuple[int, ...]
    dtype: DTypeLike = jnp.float32
    hidden_bias: bool = True
    output_bias: bool = True
    standardise_output: bool = False  # ends in a BatchNorm without scale or bias
    init_std: float | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "batch inputs"], groups: int = 1) -> Float[Array, "batch outputs"]:
        for number, size in enumerate(self.sizes, start=1):
            hidden = number < len(self.sizes)
            x = nn.Dense(
                size,
                use_bias=self.hidden_bias if hidden else self.output_bias,
                kernel_init=_UNIFORM if self.init_std is None else nn.initializers.normal(self.init_std),
                dtype=self.dtype,
                param_dtype=parameter_dtype(self.dtype),
                name=f"dense{number}",
            )(x)
            if hidden:
                x = nn.relu(BatchNorm(self.dtype, groups, name=f"bn{number}")(x))
        if self.standardise_output:
            x = BatchNorm(self.dtype, groups, affine=False, name="output_bn")(x)
        return x


class Forecaster(nn.Module):
    """Moves features forward in time (Emre et al., eq. 3): r + ρ([r, dt]), or without `displace`, ρ itself.

    dt is 0 at `min_gap_days` and 1 at `max_gap_days`. The range is kept here so that it is saved with ρ.
    ρ gets dt times `gap_scale`.
    """

    hidden: tuple[int, ...]
    min_gap_days: float
    max_gap_days: float
    displace: bool = True
    dtype: DTypeLike = jnp.float32
    init_std: float | None = None
    gap_scale: float = 1.0

    @nn.compact
    def __call__(
        self, features: Float[Array, "batch features"], gap_days: Float[Array, " batch"]
    ) -> Float[Array, "batch features"]:
        dt = (gap_days - self.min_gap_days) / (self.max_gap_days - self.min_gap_days)
        sizes = (*self.hidden, features.shape[1])
        rho = MLP(sizes, self.dtype, hidden_bias=False, output_bias=False, init_std=self.init_std, name="rho")
        output = rho(jnp.column_stack([features, self.gap_scale * dt]))
        return features + output if self.displace else output.astype(features.dtype)
