"""How a vision transformer knows where a patch lies: by a learnt grid, or by turning queries and keys."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Resampling = Literal["antialiased", "bicubic", "offset"]
Grid = Float[Array, "rows columns width"]
Angles = Float[Array, "tokens pairs"]
_OFFSET = 0.1


# Traced once, these two have one copy of their constants. Two networks share steps only on the same copy.
@partial(jax.jit, static_argnums=(1, 2))
def resample(positions: Grid, shape: tuple[int, int], how: Resampling) -> Grid:
    """Returns the positions on a grid of another shape, by one of three uses of PyTorch's `interpolate`.

    "antialiased" is timm's, and that of DINOv2 with registers. "bicubic" is Transformers'. "offset" is that
    of DINOv2's authors, who scale by (patches + 0.1) / learnt patches.
    """
    if how == "antialiased" or positions.shape[:2] == shape:
        return jax.image.resize(positions, (*shape, positions.shape[2]), "bicubic")
    offset = _OFFSET if how == "offset" else 0.0
    sides = zip(positions.shape, shape, strict=False)
    down, across = (_bicubic(old, new, offset, positions.dtype) for old, new in sides)
    return jnp.einsum("ir,rcw,jc->ijw", down, positions, across, precision="highest")


def _bicubic(old: int, new: int, offset: float, dtype: np.dtype) -> Float[np.ndarray, "new old"]:
    """Keys' kernel with a = -0.75 and repeated edges. JAX's has a = -0.5, and leaves the edges out."""
    centres = (np.arange(new) + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(dtype)


def rotary_periods(features: int, base: float = 100.0) -> tuple[float, ...]:
    """Returns DINOv3's periods for heads of this many features: a geometric series from 1 towards `base`."""
    return tuple((base ** np.arange(0, 1, 4 / features)).tolist())


@partial(jax.jit, static_argnums=(0, 1, 2))
def rotary_angles(shape: tuple[int, int], periods: tuple[float, ...], leading: int) -> Angles:
    """Returns 2π × coordinate / period, with coordinates from -1 to 1. The `leading` tokens get zeros."""
    axes = ((2 * np.arange(patches) + 1) / patches - 1 for patches in shape)
    coordinates = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    angles = 2 * np.pi * coordinates[..., None] / np.array(periods)
    return jnp.pad(angles.reshape(shape[0] * shape[1], -1), [(leading, 0), (0, 0)])


def rotate(x: Float[Array, "batch tokens heads features"], angles: Angles) -> Array:
    """Turns each feature of a head's first half with its twin in the second (Su et al., RoFormer)."""
    cos, sin = (function(angles)[None, : x.shape[1], None] for function in (jnp.cos, jnp.sin))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
