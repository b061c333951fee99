"""A convolution: XLA's own, or as matrix products, which CPUs run faster."""

import jax
from jaxtyping import Array, Float

from octjax.models.products import product
from octjax.models.variants import Variants
from octjax.models.windows import Image, Window, unfold


def convolve(
    x: Image, kernel: Float[Array, "size size channels features"], window: Window, variants: Variants
) -> Image:
    if "matmul_convolution" not in variants:
        strides, padding = (window.stride,) * 2, [(window.padding,) * 2] * 2
        return jax.lax.conv_general_dilated(
            x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
    windows = x if window == (1, 1, 0) else unfold(x, window)
    kernel = jax.lax.collapse(kernel, 0, 3)
    return (
        product(windows.reshape(-1, len(kernel)), kernel, x.dtype)
        .astype(x.dtype)
        .reshape(*windows.shape[:3], -1)
    )
