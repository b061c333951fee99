"""A convolution: XLA's own, or as matrix products, which CPUs run faster."""

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.kernels.products import product
from octjax.networks.kernels.windows import Image, Window, unfold
from octjax.runtime.variants import Variants

Kernel = Float[Array, "size size channels features"]


def convolve(x: Image, kernel: Kernel, window: Window, dtype: DTypeLike, variants: Variants) -> Image:
    """As matrix products, only the factors are rounded to `dtype`. A CPU does all else in float32 anyway."""
    if "matmul_convolution" not in variants:
        strides, padding = (window.stride,) * 2, [(window.padding,) * 2] * 2
        return jax.lax.conv_general_dilated(
            x.astype(dtype),
            kernel.astype(dtype),
            strides,
            padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
    windows = x if window == (1, 1, 0) else unfold(x.astype(kernel.dtype), window)
    kernel = jax.lax.collapse(kernel, 0, 3)
    return product(windows.reshape(-1, len(kernel)), kernel, dtype).reshape(*windows.shape[:3], -1)
