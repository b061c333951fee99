"""Views that keep columns upright, so that a surface stays one row for each column."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from octjax.common.ranges import BelowOne, Fraction, NonNegative, Size

SWELL_CELLS = (10, 4)
"""A view has so many parts, down and across, that thicken or thin by themselves."""
WHITE_PROBABILITY = 0.25
"""Beyond a scan's top and bottom a view is black, or else white, as some exports fill their margins."""


class Warp(NamedTuple):
    """Where each pixel of a view comes from. The rows rise down every column."""

    rows: Float[Array, "height width"]
    columns: Int[Array, " width"]
    height: int
    """Of the scan."""

    def inside(self, rows: Array) -> Array:
        return (rows >= -0.5) & (rows <= self.height - 0.5)

    def take(self, array: Array, rows: Array) -> Array:
        return array[jnp.clip(rows.astype(int), 0, self.height - 1), self.columns[None]]


@dataclass(frozen=True)
class ColumnViews:
    """A window of the scan, at about its own scale. Each number is the most by which a view may differ."""

    size: Size
    """A scan that is smaller is taken whole."""
    shift: Fraction = 0.0  # up or down, as a share of the window's height
    tilt: NonNegative = 0.0  # in rows for each column
    bend: NonNegative = 0.0  # in rows for each column, at the window's edges
    zoom: BelowOne = 0.0  # of the height and of the width, each by itself
    swell: NonNegative = 0.0  # parts thicken or thin by up to e to this power, as in oedema or atrophy
    flip_probability: Fraction = 0.0
    brightness: BelowOne = 0.0
    contrast: BelowOne = 0.0
    gamma: NonNegative = 0.0  # the exponent is up to e to this power
    noise: NonNegative = 0.0  # a standard deviation, as a share of white

    def warp(self, key: Array, shape: tuple[int, ...], anchor: tuple[Array, Array]) -> Warp:
        """Draws a window that holds the anchor, a row and a column. Parts swell away from its row."""
        height, width = min(self.size[0], shape[0]), min(self.size[1], shape[1])
        numbers, field = (
            jax.random.uniform(part, size, minval=-1)
            for part, size in zip(jax.random.split(key), [(8,), SWELL_CELLS], strict=True)
        )
        down, across, shift, tilt, bend, tall, wide, flip = numbers

        offsets = jnp.arange(width) - (width - 1) / 2
        middle = jnp.clip(anchor[1] + 0.4 * width * across, (width - 1) / 2, shape[1] - (width + 1) / 2)
        step = jnp.where((flip + 1) / 2 < self.flip_probability, -1, 1) * (1 + self.zoom) ** wide
        columns = jnp.floor(middle + step * offsets + 0.5).astype(int) % (2 * shape[1])
        columns = jnp.minimum(columns, 2 * shape[1] - 1 - columns)  # mirrored at the edges

        top = jnp.clip(anchor[0] - height * (0.5 + 0.2 * down), 0, shape[0] - height).round()
        row = jnp.clip(anchor[0] - top + self.shift * height * shift, 0, height - 1).astype(int)
        swelling = jax.image.resize(self.swell * field, (height, width), "linear")
        depths = jnp.cumsum(jnp.exp(swelling) * (1 + self.zoom) ** tall, axis=0)
        curve = self.tilt * tilt * offsets + self.bend * bend * offsets**2 / width
        return Warp(depths - depths[row][None] + jnp.floor(anchor[0]) + curve[None], columns, shape[0])

    def apply(self, key: Array, warp: Warp, scan: Array) -> Float[Array, "height width channels"]:
        """Returns the view of a uint8 scan, from 0 to 1."""
        number_key, noise_key = jax.random.split(key)
        light, contrast, gamma, noise, fill = jax.random.uniform(number_key, (5,), minval=-1)
        above = jnp.floor(warp.rows)
        part = (warp.rows - above)[..., None]
        image = ((1 - part) * warp.take(scan, above) + part * warp.take(scan, above + 1)) / 255

        image = image ** jnp.exp(self.gamma * gamma) * (1 + self.brightness * light)
        image += self.contrast * contrast * (image - image.mean())
        grain = jax.random.uniform(noise_key, (*image.shape[:2], 1), minval=-(3**0.5), maxval=3**0.5)
        image += self.noise * jnp.maximum(noise, 0) * grain
        white = (fill + 1) / 2 < WHITE_PROBABILITY
        return jnp.where(warp.inside(warp.rows)[..., None], image.clip(0, 1), white)
