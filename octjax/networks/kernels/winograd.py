"""3×3 convolutions of stride 1 with about a quarter of the multiplications (Lavin and Gray).

Along one axis, a tile of m outputs is Aᵀ[(G·kernel) ⊙ (Bᵀ·inputs)], from m + 2 inputs. Over both axes and all
channels, that is (m + 2)² matrix products between two cheap transforms.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from octjax.networks.kernels.convolution import Image, Window
from octjax.networks.kernels.products import product
from octjax.runtime.compiler import computed_once, linear

# With these points for the polynomials, float32 results are off by about 1e-6 of their size.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5, 3.0)
_TILES = (2, 3, 4, 5)

Weights = Float[Array, "points points channels features"]
Spectrum = Float[Array, "points points batch rows columns channels"]


class Axis(NamedTuple):
    """An axis of `length` pixels, cut into `tiles` tiles of `tile` outputs each."""

    length: int
    tile: int
    tiles: int

    @classmethod
    def cheapest(cls, length: int) -> "Axis":
        axes = [cls(length, tile, -(-length // tile)) for tile in _TILES]
        return min(axes, key=lambda axis: axis.tiles * (axis.tile + 2))


def suits(window: Window, kernel: Array) -> bool:
    """Whether to use Winograd. With few channels it costs more than it saves."""
    return window == (3, 1, 1) and min(kernel.shape[2:]) >= 16


def transform_kernel(kernel: Float[Array, "3 3 channels features"], x: Image) -> Weights:
    """Returns the weights for images of the size of `x`."""
    return linear(partial(_from_kernel, _axes(x)), partial(_to_kernel, _axes(x)), kernel)


def convolve(x: Image, weights: Weights) -> Image:
    """Returns the 3×3 convolution of `x`, padded with one pixel of zeros, from transformed weights."""
    axes = _axes(x)
    inputs = linear(partial(_from_inputs, axes), partial(_to_inputs, axes), x)
    # With more axes than three, XLA would copy an operand to transpose it for the backward pass.
    products = product(
        jax.lax.collapse(jax.lax.collapse(inputs, 2, 5), 0, 2), jax.lax.collapse(weights, 0, 2), x.dtype
    )
    products = products.reshape(*inputs.shape[:-1], -1)
    return linear(partial(_to_outputs, axes), partial(_from_outputs, axes), products)


def _axes(x: Image) -> tuple[Axis, Axis]:
    return Axis.cheapest(x.shape[1]), Axis.cheapest(x.shape[2])


class _Matrices(NamedTuple):
    """The three transforms, each with a row for each interpolation point."""

    inputs: np.ndarray  # Bᵀ
    kernel: np.ndarray  # G
    outputs: np.ndarray  # A


@cache
def _matrices(tile: int) -> _Matrices:
    def powers(count: int) -> np.ndarray:
        """Returns the Vandermonde matrix of the points, of which the last is infinity."""
        return np.vstack([np.vander(_POINTS[: tile + 1], count, increasing=True), np.eye(count)[-1]])

    return _Matrices(np.linalg.inv(powers(tile + 2)).T, powers(3), powers(tile))


@partial(jax.jit, static_argnums=0)
def _from_inputs(axes: tuple[Axis, Axis], x: Image) -> Spectrum:
    return _split(x, axes, [_matrices(axis.tile).inputs for axis in axes])


@partial(jax.jit, static_argnums=0)
def _to_inputs(axes: tuple[Axis, Axis], spectrum: Spectrum) -> Image:
    return _merge(spectrum, axes, [_matrices(axis.tile).inputs for axis in axes])


@partial(jax.jit, static_argnums=0)
def _from_outputs(axes: tuple[Axis, Axis], y: Image) -> Spectrum:
    return _split(y, axes, [_matrices(axis.tile).outputs for axis in axes])


@partial(jax.jit, static_argnums=0)
def _to_outputs(axes: tuple[Axis, Axis], spectrum: Spectrum) -> Image:
    return _merge(spectrum, axes, [_matrices(axis.tile).outputs for axis in axes])


@partial(jax.jit, static_argnums=0)
def _from_kernel(axes: tuple[Axis, Axis], kernel: Array) -> Array:
    down, across = (_matrices(axis.tile).kernel for axis in axes)
    mixed_down = computed_once(_mix(down, jnp.unstack(kernel), 0))
    return computed_once(_mix(across, jnp.unstack(mixed_down, axis=1), 0))


@partial(jax.jit, static_argnums=0)
def _to_kernel(axes: tuple[Axis, Axis], weights: Array) -> Array:
    down, across = (_matrices(axis.tile).kernel.T for axis in axes)
    return computed_once(_mix(down, jnp.unstack(computed_once(_mix(across, jnp.unstack(weights), 1))), 0))


def _split(x: Image, axes: Sequence[Axis], matrices: Sequence[np.ndarray]) -> Spectrum:
    """Multiplies each tile by a matrix along each axis. Tiles of inputs overlap by two pixels."""
    margin = (matrices[0].shape[1] - axes[0].tile) // 2
    padding = [(margin, axis.tile * axis.tiles - axis.length + margin) for axis in axes]
    x = computed_once(jnp.pad(x, [(0, 0), *padding, (0, 0)]))
    for dimension, axis, matrix in zip((-3, -2), axes, matrices, strict=True):
        span = (axis.tiles - 1) * axis.tile + 1
        pixels = [jax.lax.slice_in_dim(x, k, k + span, axis.tile, dimension) for k in range(matrix.shape[1])]
        x = computed_once(_mix(matrix, pixels, 0))
    return x


def _merge(x: Spectrum, axes: Sequence[Axis], matrices: Sequence[np.ndarray]) -> Image:
    """The transpose of `_split`."""
    for dimension, axis, matrix in zip((-2, -3), axes[::-1], matrices[::-1], strict=True):
        margin = (matrix.shape[1] - axis.tile) // 2
        points = jnp.unstack(x)
        x = _mix(matrix.T[margin : margin + axis.tile], points, dimension)
        if margin and axis.tiles > 1:
            for source, target, shift in (0, axis.tile - 1, -1), (-1, 0, 1):
                overlap = np.outer(np.eye(axis.tile)[target], matrix.T[source])
                moves = [(0, 0, 0)] * points[0].ndim
                moves[dimension] = shift, -shift, 0
                x += _mix(overlap, [jax.lax.pad(p, p.dtype.type(0), moves) for p in points], dimension)
        x = jax.lax.collapse(computed_once(x), dimension - 1, dimension + 1)
        x = jax.lax.slice_in_dim(x, 0, axis.length, 1, dimension)
    return x


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Returns Σₖ matrix[:, k]·parts[k] along a new axis. As a sum of products, it is one vector loop."""
    axis %= parts[0].ndim + 1
    shape = [-1 if dimension == axis else 1 for dimension in range(parts[0].ndim + 1)]
    terms = [
        column.reshape(shape).astype(part.dtype) * jnp.expand_dims(part, axis)
        for column, part in zip(matrix.T, parts, strict=True)
        if abs(column).max() > 1e-12
    ]
    return sum(terms[1:], terms[0])
