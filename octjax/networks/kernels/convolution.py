"""A convolution: XLA's own, or as a matrix product with the image's windows, which CPUs run faster."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.kernels.products import product
from octjax.runtime.compiler import computed_once, linear
from octjax.runtime.variants import Variants

Image = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size channels features"]
Windows = Float[Array, "batch rows columns size size channels"]


class Window(NamedTuple):
    size: int
    stride: int
    padding: int

    def steps(self, length: int) -> int:
        return (length + 2 * self.padding - self.size) // self.stride + 1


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


def unfold(x: Image, window: Window) -> Windows:
    """Returns every window of the zero-padded image (im2col)."""
    return linear(partial(_unfold, window), partial(fold, window, x.shape[1:3]), x)


@partial(jax.jit, static_argnums=0)
def _unfold(window: Window, x: Image) -> Windows:
    (batch, height, width, channels), (size, stride, padding) = x.shape, window
    rows, columns = window.steps(height), window.steps(width)
    x = computed_once(jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)]))
    grid = np.meshgrid(np.arange(rows), np.arange(columns) * channels, indexing="ij")
    corners = (np.stack(grid, -1) * stride).astype(np.int32)
    # A window's row is one stretch of memory, however few the channels.
    numbers = jax.lax.GatherDimensionNumbers((0, 3, 4), (), (1, 2))
    sizes = (batch, size, size * channels)
    stretches = jax.lax.gather(jax.lax.collapse(x, 2), corners, numbers, sizes, mode="promise_in_bounds")
    return stretches.reshape(batch, rows, columns, size, size, channels)


@partial(jax.jit, static_argnums=(0, 1))
def fold(window: Window, shape: tuple[int, int], windows: Windows) -> Image:
    """The transpose of `unfold`. Each pixel gathers from the windows that hold it, so nothing scatters."""
    (batch, rows, columns, *_, channels), (size, stride, padding) = windows.shape, window
    cells = [-(-(length + padding) // stride) for length in shape]

    def part(down: int, across: int) -> Array:
        """Returns each window's square of stride × stride pixels at this cell offset, padded into place."""
        top, left = down * stride, across * stride
        square = windows[:, :, :, top : top + stride, left : left + stride]
        edges = [(0, 0), (down, cells[0] - rows - down), (across, cells[1] - columns - across)]
        edges += [(0, stride - square.shape[3]), (0, stride - square.shape[4]), (0, 0)]
        return jax.lax.pad(square, square.dtype.type(0), [(*edge, 0) for edge in edges]).swapaxes(2, 3)

    reach = range(-(-size // stride))
    total = computed_once(jnp.asarray(sum(part(down, across) for down in reach for across in reach)))
    image = total.reshape(batch, cells[0] * stride, cells[1] * stride, channels)
    return image[:, padding : padding + shape[0], padding : padding + shape[1]]
