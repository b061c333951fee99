"""The variant `fused_resnet`: the same layers and weights, with fewer passes over the largest activations.

`matmul_convolution` takes its stem too, and its widening in a form of its own.
"""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from octjax.networks.batch_norm import BatchNorm, PerGroup
from octjax.networks.kernels.convolution import Image, Window, convolve
from octjax.networks.kernels.products import gram, product
from octjax.networks.layers import Conv, parameter_dtype
from octjax.runtime.compiler import computed_once, linear, once_on_cpu


def widen(conv: Conv, norm: BatchNorm, x: Image) -> Image:
    """Returns norm(conv(x)) for a 1×1 convolution, taking the wide output's statistics from the narrow input.

    For y = xW, the mean is mean(x)·W and the variances are the diagonal of Wᵀ·cov(x)·W.
    """
    if not norm.learns:
        return norm(conv(x))
    exact, stride = parameter_dtype(norm.dtype), conv.window.stride
    kernel, x = conv.kernel(x.shape[-1])[0, 0].astype(exact), x[:, ::stride, ::stride]
    pixels = norm.grouped(x)
    # Centring first keeps a large mean from swamping the covariance.
    centre = jax.lax.stop_gradient(pixels.mean(axis=(0, 2), dtype=exact)).astype(x.dtype)
    pixels = pixels - centre[None, :, None]
    offset = jnp.matmul(pixels.mean(axis=(0, 2), dtype=exact), kernel, precision="highest")

    def measure() -> tuple[PerGroup, PerGroup]:
        products = jnp.einsum("bgpc,bgpd->gcd", pixels, pixels, preferred_element_type=exact)
        squares = (jnp.matmul(products, kernel, precision="highest") * kernel[None]).sum(axis=1)
        mean = jnp.matmul(centre.astype(exact), kernel, precision="highest") + offset
        return mean, squares / (pixels.shape[0] * pixels.shape[2]) - jnp.square(offset)

    _, gain, bias = norm.coefficients(conv.features, measure)
    y = jnp.einsum("bgpc,gcf->bgpf", pixels, (kernel[None] * gain[:, None]).astype(x.dtype))
    return (y + (bias - gain * offset)[None, :, None]).astype(x.dtype).reshape(*x.shape[:3], -1)


def widen_by_products(conv: Conv, norm: BatchNorm, x: Image) -> Image:
    """Equals `widen` for one group, in the products that a CPU is fast at."""
    exact, stride = parameter_dtype(norm.dtype), conv.window.stride
    kernel, x = conv.kernel(x.shape[-1])[0, 0], x[:, ::stride, ::stride]
    pixels = jax.lax.collapse(x, 0, 3).astype(exact)
    centre = pixels.mean(axis=0, keepdims=True)
    pixels = computed_once((pixels - centre).astype(conv.dtype))
    squares = (product(gram(pixels), kernel, exact) * kernel).sum(axis=0, keepdims=True)
    _, gain, bias = norm.coefficients(conv.features, lambda: (centre @ kernel, squares / len(pixels)))
    return (product(pixels, kernel * gain, conv.dtype) + bias).reshape(*x.shape[:3], -1)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def stored_relu(x: Array, dtype: DTypeLike) -> Array:
    """Returns relu(x), written to memory in `dtype`. The backward pass reads that, and not the terms of x."""
    return computed_once(nn.relu(x).astype(dtype))


@stored_relu.defjvp
def _(dtype: DTypeLike, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = stored_relu(primals[0], dtype)
    return y, jnp.where(y > 0, tangents[0].astype(dtype), 0)


def stem(conv: Conv, norm: BatchNorm, images: Image) -> Image:
    """Returns max_pool(relu(norm(conv(images)))). It pools first, leaving the rest a quarter of the pixels.

    Pooling and normalising commute where the gain is positive. A channel of negative gain is pooled negated.
    """
    if "matmul_convolution" not in conv.variants:
        y = _by_space_to_depth(conv, images)
    elif norm.is_mutable_collection("batch_stats") or "onednn_matmul" in conv.variants:
        y = conv(images)
    else:  # no gradient needs the windows, and YNNPACK convolves faster than they can be gathered
        exact = parameter_dtype(conv.dtype)
        y = convolve(images, conv.kernel(images.shape[-1]), conv.window, exact, frozenset())
    mean, gain, bias = norm.coefficients(conv.features, lambda: norm.moments(y))
    sign = jnp.where(gain[0] < 0, -1, 1).astype(y.dtype)[None, None, None]
    return nn.relu(norm.normalise(sign * max_pool(sign * y), mean, gain, bias))


def _by_space_to_depth(conv: Conv, x: Image) -> Image:
    """Computes the 7×7 of stride 2 as a 4×4 of stride 1 on 2×2 squares, whose channels suit matrix units."""

    def squares(x: Array) -> Array:
        batch, height, width, channels = x.shape
        x = x.reshape(batch, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
        return x.reshape(batch, height // 2, width // 2, -1)

    kernel, x = conv.kernel(x.shape[-1]), x.astype(conv.dtype)
    x = jnp.pad(x, [(0, 0), *((3, 3 + length % 2) for length in x.shape[1:3]), (0, 0)])
    kernel = jnp.pad(jnp.moveaxis(kernel, 3, 0), [(0, 0), (0, 1), (0, 1), (0, 0)])
    return convolve(
        squares(x), jnp.moveaxis(squares(kernel), 0, 3), Window(4, 1, 0), conv.dtype, conv.variants
    )


@jax.custom_jvp
def max_pool(x: Image) -> Image:
    """Max-pools 3×3 windows at stride 2. The gradient goes to each window's first maximum, as in XLA."""
    return reduce(jnp.maximum, _pool_slices(x))


@max_pool.defjvp
def _(primals: tuple[Image], tangents: tuple[Image]) -> tuple[Image, Image]:
    """Backwards, each square of 2×2 pixels gathers from the four windows that reach it. Nothing scatters."""
    [x], [tangent] = primals, tangents
    pooled, winner = once_on_cpu(max_pool(x)), jnp.int8(0)
    for place, pixels in reversed(list(enumerate(_pool_slices(x)))):
        winner = jnp.where(pixels == pooled, jnp.int8(place), winner)
    winner = once_on_cpu(jnp.pad(once_on_cpu(winner), [(0, 0), (0, 1), (0, 1), (0, 0)]))

    batch, rows, columns, channels = pooled.shape
    tangent = jnp.pad(tangent, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)])
    squares, parts = _gradient_once(tangent.reshape(batch, rows, 2, columns, 2, channels)), []
    for down, across in np.ndindex(2, 2):
        row, column = np.arange(2)[:, None] + 1 - 2 * down, np.arange(2) + 1 - 2 * across  # in that window
        places = np.where((row < 0) | (column < 0), -1, 3 * row + column).astype(np.int8)
        winners = winner[:, down : down + rows, None, across : across + columns, None]
        won = jnp.where(winners == places.reshape(1, 1, 2, 1, 2, 1), squares, 0).sum(axis=(2, 4))
        parts.append(jnp.pad(won, [(0, 0), (down, 1 - down), (across, 1 - across), (0, 0)]))
    return pooled, _gradient_once(reduce(jnp.add, parts))[:, :rows, :columns]


def _gradient_once(x: Array) -> Array:
    return linear(jnp.asarray, once_on_cpu, x)


def _pool_slices(x: Image) -> list[Image]:
    """Returns nine images, one for each position in the window, with that pixel of every window."""
    height, width = x.shape[1:3]
    x = once_on_cpu(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf))
    return [x[:, top : top + height : 2, left : left + width : 2] for top in range(3) for left in range(3)]
