"""Layers set up to behave as PyTorch's do, where Flax's defaults differ.

No network here takes a `train` flag: it trains when its `batch_stats` are mutable, and not otherwise.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.kernels import winograd
from octjax.networks.kernels.convolution import Image, Window, convolve
from octjax.runtime.variants import Variants

TRANSFORMED = "transformed"
"""A collection of what follows from the weights alone. Filled once, it spares later batches that work."""
_KAIMING = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def parameter_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Parameters stay at least float32, whatever the activations are."""
    return jnp.promote_types(dtype, jnp.float32)


def recomputed(block: type[nn.Module], remat: bool) -> Any:
    """With `remat`, the backward pass keeps only the block's input, and computes the rest again."""
    return nn.remat(block) if remat else block


def transformed(layer: nn.Module, name: str, compute: Callable[[], Array]) -> Array:
    """Returns the layer's array of this name in `TRANSFORMED`, or else computes it."""
    if layer.has_variable(TRANSFORMED, name):
        return layer.get_variable(TRANSFORMED, name)
    array = compute()
    if layer.is_mutable_collection(TRANSFORMED) and not layer.is_initializing():
        layer.put_variable(TRANSFORMED, name, array)
    return array


class Conv(nn.Module):
    """A square convolution without a bias."""

    features: int
    window: Window
    dtype: DTypeLike
    variants: Variants

    @nn.compact
    def kernel(self, channels: int) -> Float[Array, "size size channels features"]:
        shape = (self.window.size, self.window.size, channels, self.features)
        return self.param("kernel", _KAIMING, shape, parameter_dtype(self.dtype))

    def __call__(self, x: Image) -> Image:
        kernel = self.kernel(x.shape[-1])
        # With few pixels for each weight, transforming the kernel in every step costs more than bfloat16.
        few = self.dtype != kernel.dtype and math.prod(x.shape[:3]) < 4 * x.shape[-1]
        direct = few and self.is_mutable_collection("batch_stats")
        if direct or not ("matmul_convolution" in self.variants and winograd.suits(self.window, kernel)):
            return convolve(x, kernel, self.window, self.dtype, self.variants)
        weights = transformed(self, "weights", lambda: winograd.transform_kernel(kernel, x))
        # bfloat16 is too coarse for the transforms, which save more than it would.
        return winograd.convolve(x.astype(kernel.dtype), weights)


def conv(parent: nn.Module, name: str, features: int, kernel: int, stride: int = 1) -> Conv:
    window = Window(kernel, stride, padding=(kernel - stride + 1) // 2)  # "SAME" pads unevenly at stride 2
    return Conv(features, window, parent.dtype, parent.variants, name=name)
