"""Views of a scan whose truth moves with them: upright windows of a B-scan, or turned patches."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from octjax.augment import Views
from octjax.common.ranges import BelowOne, Fraction, NonNegative, Size

SWELL_CELLS = (10, 4)
"""A view has so many parts, down and across, that thicken or thin by themselves."""
WHITE_PROBABILITY = 0.25
"""Beyond a scan's top and bottom a view is black, or else white, as some exports fill their margins."""
CANDIDATES = 32
VESSEL_ODDS = 30.0
"""How much likelier a vessel's pixel is to be a patch's centre. A third of a photograph may be black."""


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
    """A window of the scan, at about its own scale. Each number is the most by which a view may differ.

    Columns stay upright, so that a surface stays one row for each column.
    """

    size: Size
    """The height and width of a window, at the store's scale. A scan that is smaller is taken whole."""
    shift: Fraction = 0.0
    """The largest move up or down, as a share of the window's height."""
    tilt: NonNegative = 0.0
    """The largest slope, in rows for each column."""
    bend: NonNegative = 0.0
    """The largest slope of a parabola at the window's sides, in rows for each column."""
    zoom: BelowOne = 0.0
    """Each axis is stretched by a factor within 1 ± this."""
    swell: NonNegative = 0.0
    """Parts thicken or thin by a factor whose logarithm is within ± this."""
    flip_probability: Fraction = 0.0
    """The chance of a flip from left to right."""
    brightness: BelowOne = 0.0
    """Brightness changes by a factor within 1 ± this."""
    contrast: BelowOne = 0.0
    """Contrast changes by a factor within 1 ± this."""
    gamma: NonNegative = 0.0
    """Grey levels are raised to a power whose logarithm is within ± this."""
    noise: NonNegative = 0.0
    """The largest deviation of the Gaussian noise that is added."""

    def with_truth(self, key: Array, scan: Array, truth: Array, target: Any) -> tuple[Array, Array]:
        """Returns a view of a uint8 scan, from 0 to 1, and its truth as the `target` moves it."""
        anchor_key, warp_key, light_key = jax.random.split(key, 3)
        warp = self.warp(warp_key, scan.shape, target.anchor(anchor_key, truth))
        return self.apply(light_key, warp, scan), target.move(warp, truth)

    def warp(self, key: Array, shape: tuple[int, ...], anchor: tuple[Array, Array]) -> Warp:
        """Draws a window that holds the anchor, a row and a column. Parts swell away from its row."""
        height, width = min(self.size[0], shape[0]), min(self.size[1], shape[1])
        numbers, swells = (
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
        swelling = jax.image.resize(self.swell * swells, (height, width), "linear")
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


@dataclass(frozen=True)
class Patches(Views):
    """A patch of a photograph at its own scale, which may be turned by any angle."""

    mean: float = field(default=0.0, init=False)  # The network brings its own.
    std: float = field(default=1.0, init=False)

    def with_truth(self, key: Array, scan: Array, mask: Array, target: Any) -> tuple[Array, Array]:
        """Returns a patch anywhere, but mostly on a vessel, and the share of vessel in each of its pixels."""
        place_key, view_key = jax.random.split(key)
        numbers = jax.random.uniform(place_key, (3, CANDIDATES))
        candidates = (numbers[:2] * np.array(mask.shape)[:, None]).astype(int)
        odds = jnp.where(mask[candidates[0], candidates[1]] > 0, VESSEL_ODDS, 1).cumsum()
        centre = candidates[:, (odds > numbers[2, 0] * odds[-1]).argmax()]
        # Only a window is turned, not the whole photograph. The centre crop then drops its empty corners.
        window = np.round(np.divide(self.size, self.centre_crop)).astype(int).tolist()
        rows, columns = (
            jax.lax.dynamic_slice_in_dim(np.pad(np.arange(length), extent // 2, "reflect"), start, extent)
            for length, extent, start in zip(mask.shape, window, centre, strict=True)
        )
        pixels = rows[:, None], columns[None]
        image, vessel = scan[pixels].astype(float) / 255, (mask[pixels] > 0).astype(float)
        draw = self.draw(view_key, image.shape)
        return self.apply(draw, image), self.move(draw, vessel[..., None])[..., 0]
