"""Layers set up to behave as PyTorch's do, where Flax's defaults differ.

No network here takes a `train` flag: it trains when its `batch_stats` are mutable, and not otherwise.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike


def parameter_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Parameters stay at least float32, whatever the activations are."""
    return jnp.promote_types(dtype, jnp.float32)


def recomputed(block: type[nn.Module], remat: bool) -> Any:
    """With `remat`, the backward pass keeps only the block's input, and computes the rest again."""
    return nn.remat(block) if remat else block


def batch_norm(parent: nn.Module, name: str, *, affine: bool = True) -> nn.BatchNorm:
    return nn.BatchNorm(
        use_running_average=not parent.is_mutable_collection("batch_stats"),
        momentum=0.9,
        epsilon=1e-5,
        use_scale=affine,
        use_bias=affine,
        dtype=parent.dtype,
        param_dtype=parameter_dtype(parent.dtype),
        # Forced, it would hold float64 running statistics in float32.
        force_float32_reductions=parameter_dtype(parent.dtype) == jnp.float32,
        name=name,
    )


def conv(parent: nn.Module, name: str, features: int, kernel: int, stride: int = 1) -> nn.Conv:
    return nn.Conv(
        features,
        (kernel, kernel),
        strides=stride,
        padding=(kernel - stride + 1) // 2,  # "SAME" pads unevenly at stride 2
        use_bias=False,
        kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal"),
        dtype=parent.dtype,
        param_dtype=parameter_dtype(parent.dtype),
        name=name,
    )
