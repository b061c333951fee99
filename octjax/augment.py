"""Views of a scan, written for one image and lifted by `vmap`. They follow torchvision's conventions.

Drawing a view's parameters is apart from applying them, so that a mask can move with its image.
On accelerators, cropping, resizing, flipping and blurring are matrix products; only rotation gathers pixels.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt8

from octjax.common.ranges import BelowHalf, Fraction, Interval, NonNegative, Range, Size, TwoShares
from octjax.runtime.compiler import computed_once, once_on_cpu

Image = Float[Array, "height width channels"]
Levels = float | tuple[float, ...]  # one for all channels, or one for each channel that a network takes
Odd = Annotated[int, Range("odd, at least 1", lambda x: x >= 1 and x % 2 == 1)]
LUMA = (0.299, 0.587, 0.114)


class Draw(NamedTuple):
    """The random choices of one view."""

    degrees: Array  # anticlockwise
    shift: Array  # (down, right) in pixels
    box: Array  # (top, left, height, width) in the centre crop
    flip: Array
    brightness: Array
    contrast: Array
    contrast_first: Array
    blur_sigma: Array  # 0 for none
    solarise: Array
    warp: Array | None = None  # a 2×2 matrix on (row, column), applied before the turn
    bend: Array | None = None  # pixels by which the sides sink, and the middle rises
    gamma: Array | None = None
    noise: tuple[Array, Array] | None = None  # its deviation, and the key that draws it


@dataclass(frozen=True)
class Preprocessing:
    """How a scan reaches a trained encoder: a centre crop, a resize, and (x / 255 - mean) / std."""

    size: Size
    crop: tuple[float, float] = (1.0, 1.0)
    mean: Levels = 0.0
    std: Levels = 1.0

    def __call__(self, scan: UInt8[Array, "height width channels"]) -> Image:
        image = centre_crop(scan.astype(float) / 255, self.crop)
        if image.shape[:2] != tuple(self.size):
            image = crop_by_products(image, (0, 0, *image.shape[:2]), False, size=self.size)
        return normalise(image, self.mean, self.std)

    def for_channels(self, channels: int) -> "Preprocessing":
        """Gives each channel a mean and a deviation, which also converts scans to that many channels."""
        mean, std = (tuple(np.broadcast_to(levels, channels).tolist()) for levels in (self.mean, self.std))
        return replace(self, mean=mean, std=std)

    def weak_views(self, **changes: Any) -> "Views":
        """Returns views that equal this preprocessing, apart from a random turn, shift or the like."""
        # No box of four times the area fits, so the whole centre crop is taken, whatever its shape.
        whole: dict[str, Any] = {"centre_crop": self.crop, "area": (4.0, 4.0), "aspect": (1e-3, 1e3)}
        return Views(self.size, jitter_probability=1.0, mean=self.mean, std=self.std, **whole, **changes)


@dataclass(frozen=True)
class Views:
    """A recipe for random views. Steps run in the order of the fields; lengths are fractions of the scan."""

    size: Size
    """The height and width of a view, in pixels."""
    bin_to: Size | None = None
    """Scans are first averaged down to this size, which saves work for small views."""
    jitter_first: bool = False
    """Whether brightness and contrast change before the geometry, and not after it."""
    zoom: BelowHalf = 0.0
    """Each axis is stretched by its own factor, within 1 ± this."""
    shear: BelowHalf = 0.0
    """The largest shear, in either direction."""
    vertical_flip_probability: Fraction = 0.0
    """The chance of a flip from top to bottom."""
    shift: Fraction = 0.0
    """The largest move along each axis, as a share of the scan."""
    rotation_degrees: NonNegative = 0.0
    """The largest turn, in either direction."""
    centre_crop: TwoShares = (1.0, 1.0)
    """The central shares of the height and width that are kept."""
    area: TwoShares = (1.0, 1.0)
    """The least and the greatest share of that centre crop that a random crop takes."""
    aspect: Interval = (3 / 4, 4 / 3)
    """The least and the greatest ratio of the random crop's width to its height."""
    flip_probability: Fraction = 0.0
    """The chance of a flip from left to right."""
    jitter_probability: Fraction = 0.0
    """The chance that brightness and contrast change."""
    brightness: Fraction = 0.0
    """Brightness changes by a factor within 1 ± this."""
    contrast: Fraction = 0.0
    """Contrast changes by a factor within 1 ± this."""
    blur_probability: Fraction = 0.0
    """The chance of a Gaussian blur."""
    blur_kernel: Odd = 21
    """The blur's width, in pixels of the view."""
    blur_sigma: Interval = (0.1, 2.0)
    """The least and the greatest deviation of the blur, in pixels of the view."""
    solarise_probability: Fraction = 0.0
    """The chance that bright pixels are inverted."""
    solarise_threshold: Fraction = 0.5
    """The grey level, from 0 to 1, from which pixels are then inverted."""
    mean: Levels = 0.0
    """It is subtracted from grey levels of 0 to 1."""
    std: Annotated[Levels, Range("above 0", lambda x: isinstance(x, float) and 0 < x < math.inf)] = 1.0
    """Grey levels are then divided by it."""
    # These follow how B-scans differ. The bend comes before the warp, and the other two before the blur.
    bend: BelowHalf = 0.0
    """The most by which the sides move up or down, along a parabola, while the middle moves the other way."""
    gamma: NonNegative = 0.0
    """Grey levels are raised to a power whose logarithm is within ± this."""
    noise: Fraction = 0.0
    """The largest deviation of the Gaussian noise that is added."""

    def __call__(self, key: Array, scan: UInt8[Array, "height width channels"]) -> Image:
        image = self.binned(scan)
        return self.apply(self.draw(key, image.shape), image)

    def binned(self, scan: UInt8[Array, "height width channels"]) -> Image:
        return bin_pixels(once_on_cpu(scan).astype(float) / 255, self.bin_to)

    @partial(jax.jit, static_argnums=(0, 2))  # so that these three are traced once for all that use them
    def draw(self, key: Array, shape: tuple[int, ...]) -> Draw:
        # One call to the generator, as each further one is more for the compiler to unroll.
        numbers, for_box, for_warp = jnp.split(jax.random.uniform(key, (38,)), [11, 33])
        turn, down, right, flip, jitter, bright, contrast, order, blur, sigma, solarise = numbers
        jittered = jitter < self.jitter_probability
        draw = Draw(
            degrees=self.rotation_degrees * (2 * turn - 1),
            shift=jnp.round(self.shift * jnp.array([shape[0] * (2 * down - 1), shape[1] * (2 * right - 1)])),
            box=_crop_box(for_box, _scaled(shape, self.centre_crop), self.area, self.aspect),
            flip=flip < self.flip_probability,
            brightness=1 + jittered * self.brightness * (2 * bright - 1),
            contrast=1 + jittered * self.contrast * (2 * contrast - 1),
            contrast_first=order < 0.5,
            blur_sigma=(blur < self.blur_probability) * _between(sigma, *self.blur_sigma),
            solarise=solarise < self.solarise_probability,
            warp=self._warp(for_warp) if self.zoom or self.shear or self.vertical_flip_probability else None,
        )
        if not (self.bend or self.gamma or self.noise):
            return draw
        bend, gamma, noise = jax.random.uniform(jax.random.fold_in(key, 1), (3,))
        return draw._replace(
            bend=shape[0] * self.bend * (2 * bend - 1) if self.bend else None,
            gamma=jnp.exp(self.gamma * (2 * gamma - 1)) if self.gamma else None,
            noise=(self.noise * noise, jax.random.fold_in(key, 2)) if self.noise else None,
        )

    def _warp(self, numbers: Array) -> Array:
        tall, wide = 1 + _between(numbers[:2], -self.zoom, self.zoom)
        down, across = _between(numbers[2:4], -self.shear, self.shear)
        upright = jnp.where(numbers[4] < self.vertical_flip_probability, -1, 1)
        return jnp.array([[upright * tall, down], [upright * across, wide]])

    @partial(jax.jit, static_argnums=0)
    def apply(self, draw: Draw, image: Image) -> Image:
        if self.jitter_first:
            image = self.move(draw, jitter(image, draw.brightness, draw.contrast, draw.contrast_first))
        else:
            image = jitter(self.move(draw, image), draw.brightness, draw.contrast, draw.contrast_first)
        if draw.gamma is not None:
            image = image**draw.gamma
        if draw.noise is not None:
            deviation, key = draw.noise
            image = jnp.clip(image + deviation * jax.random.normal(key, (*image.shape[:2], 1)), 0, 1)
        if self.blur_probability:
            image = blur(image, draw.blur_sigma, self.blur_kernel)
        if self.solarise_probability:
            image = jnp.where(draw.solarise & (image >= self.solarise_threshold), 1 - image, image)
        return normalise(image, self.mean, self.std)

    @partial(jax.jit, static_argnums=0)
    def move(self, draw: Draw, image: Image) -> Image:
        """The geometry alone. Apply it to a mask with its image's draw."""
        if self.rotation_degrees or self.shift or draw.warp is not None or draw.bend is not None:
            image = rotate(image, draw.degrees, draw.shift, draw.warp, self.centre_crop, draw.bend)
        else:
            image = centre_crop(image, self.centre_crop)
        return resized_crop(image, draw.box, self.size, draw.flip)


def normalise(image: Image, mean: Levels, std: Levels) -> Image:
    """(image - mean) / std. Given a value a channel, it returns that many channels, from grey or colour."""
    shift, scale = (jnp.reshape(jnp.asarray(levels), (1, 1, -1)) for levels in (mean, std))
    image = (image - shift) / scale
    return grey(image) if isinstance(mean, tuple) and len(mean) == 1 else image


def grey(image: Image) -> Float[Array, "height width 1"]:
    return image if image.shape[-1] == 1 else (image @ jnp.array(LUMA))[..., None]


def bin_pixels(image: Image, least: Size | None) -> Image:
    """Averages the largest square blocks that leave the image at least this large."""
    block = 1 if least is None else min(image.shape[0] // least[0], image.shape[1] // least[1])
    if block <= 1:
        return image
    height, width = image.shape[0] // block, image.shape[1] // block
    # Written as a sum of slices, which runs several times faster on CPUs than a reduction.
    pixels = (
        image[y : height * block : block, x : width * block : block]
        for y in range(block)
        for x in range(block)
    )
    return once_on_cpu(jnp.asarray(sum(pixels)) / block**2)


def jitter(image: Image, brightness: ArrayLike, contrast: ArrayLike, contrast_first: ArrayLike) -> Image:
    """Scales brightness, and contrast about the mean grey, in either order, clipping after each."""
    image = jnp.clip(image * jnp.where(contrast_first, 1, brightness), 0, 1)
    image = jnp.clip(contrast * image + (1 - contrast) * grey(image).mean(), 0, 1)
    return jnp.clip(image * jnp.where(contrast_first, brightness, 1), 0, 1)


def rotate(
    image: Image,
    degrees: ArrayLike,
    shift: Array,
    warp: Array | None = None,
    crop: tuple[float, float] = (1.0, 1.0),
    bend: Array | None = None,
) -> Image:
    """Bends, warps and turns anticlockwise about the centre, and shifts (down, right).

    It returns the centre `crop`. It is bilinear, and black outside the image.
    """
    height, width, channels = image.shape
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    rows, columns = (jnp.arange(span.start, span.stop) for span in _centre(image.shape, crop))
    y, x = rows[:, None] - middle_y - shift[0], columns[None] - middle_x - shift[1]
    cos, sin = once_on_cpu(jnp.cos(jnp.deg2rad(degrees))), once_on_cpu(jnp.sin(jnp.deg2rad(degrees)))
    y, x = cos * y + sin * x, cos * x - sin * y
    if warp is not None:
        (a, b), (c, d) = warp
        y, x = (d * y - b * x) / (a * d - b * c), (a * x - c * y) / (a * d - b * c)
    if bend is not None:
        y -= bend * (2 * (x / max(middle_x, 1)) ** 2 - 1)

    # In a black frame, every place has four neighbours, at fixed distances along the flattened image.
    stride = width + 3
    framed = once_on_cpu(jnp.pad(once_on_cpu(image), [(1, 2), (1, 2), (0, 0)])).reshape(-1, channels)
    y, x = jnp.clip(y + middle_y, -1, height), jnp.clip(x + middle_x, -1, width)
    first = once_on_cpu((jnp.floor(y).astype(jnp.int32) + 1) * stride + jnp.floor(x).astype(jnp.int32) + 1)
    down, across = (once_on_cpu(place - jnp.floor(place))[..., None] for place in (y, x))

    def neighbour(offset: int) -> Image:
        pixels = framed[offset : offset + len(framed) - stride - 1]
        return pixels.at[first].get(wrap_negative_indices=False, mode="promise_in_bounds")

    upper, lower = (_between(across, neighbour(row), neighbour(row + 1)) for row in (0, stride))
    return _between(down, upper, lower)


def centre_crop(image: Image, fraction: tuple[float, float]) -> Image:
    return image[_centre(image.shape, fraction)]


def _centre(shape: tuple[int, ...], fraction: tuple[float, float]) -> tuple[slice, slice]:
    height, width = _scaled(shape, fraction)
    top, left = round((shape[0] - height) / 2), round((shape[1] - width) / 2)
    return slice(top, top + height), slice(left, left + width)


def resized_crop(image: Image, box: Array, size: Size, flip: ArrayLike) -> Image:
    """The box (top, left, height, width), resized bilinearly with antialiasing, and mirrored if `flip`."""

    def by_products(image: Image, box: Array, flip: ArrayLike) -> Image:
        # XLA would spend seconds on tiling the box's draw together with the weights.
        return crop_by_products(image, jax.lax.optimization_barrier(box), flip, size=size)

    return jax.lax.platform_dependent(
        image, box, flip, cpu=partial(crop_by_sums, size=size), default=by_products
    )


def crop_by_products(image: Image, box: Array | tuple[int, ...], flip: ArrayLike, *, size: Size) -> Image:
    top, left, height, width = box
    rows = _resize_weights(jnp.arange(image.shape[0])[None] - top, height, size[0])
    columns = _resize_weights(jnp.arange(image.shape[1])[None] - left, width, size[1])
    return _transform(image, rows, jnp.where(flip, columns[::-1], columns))


def crop_by_sums(image: Image, box: Array, flip: ArrayLike, *, size: Size) -> Image:
    """Adds up only the few pixels that have a weight, as CPUs are slow at many small matrix products."""

    def along(axis: int, image: Image, mirror: ArrayLike) -> Image:
        start, extent, length, wanted = box[axis], box[2 + axis], image.shape[axis], size[axis]
        scale, taps = extent / wanted, math.ceil(2 * max(length / wanted, 1))
        first = jnp.floor((jnp.arange(wanted) + 0.5) * scale - jnp.maximum(scale, 1) + 0.5)
        # Computed twice, it could round differently for the sources and for their weights.
        pixels = computed_once(first)[:, None] + jnp.arange(taps)[None]
        sources, weights = (
            computed_once(jnp.where(mirror, weights[::-1], weights).T)
            for weights in (
                jnp.clip(pixels + start, 0, length - 1).astype(int),
                _resize_weights(pixels, extent, wanted),
            )
        )

        def add(tap: Array, total: Image) -> Image:
            gathered = jnp.take(image, sources[tap], axis, mode="clip")
            return total + jnp.expand_dims(weights[tap], (1 - axis, 2)) * gathered

        shape = (*image.shape[:axis], wanted, *image.shape[axis + 1 :])
        total = jnp.zeros(shape, jnp.result_type(image, weights))
        return computed_once(jax.lax.fori_loop(0, taps, add, total, unroll=taps <= 4))

    return along(1, along(0, computed_once(image), False), flip)


def blur(image: Image, sigma: ArrayLike, kernel: int) -> Image:
    """A Gaussian cut off at `kernel` pixels across, with the edges reflected."""

    def matrix(length: int) -> Array:
        def gaussian(distance: Array) -> Array:
            return jnp.exp(-0.5 * (distance / jnp.maximum(sigma, 1e-3)) ** 2) * (distance <= kernel // 2)

        i, j, last = jnp.arange(length)[:, None], jnp.arange(length)[None], length - 1
        weights = gaussian(abs(i - j)) + gaussian(i + j) * (j > 0) + gaussian(2 * last - i - j) * (j < last)
        return weights / weights.sum(axis=1, keepdims=True)

    return _transform(image, matrix(image.shape[0]), matrix(image.shape[1]))


def _resize_weights(pixels: Array, extent: ArrayLike, size: int) -> Float[Array, "size pixels"]:
    """Of pixels counted from the box's edge: triangles that widen with the reduction, so that all count."""
    scale, pixel = jnp.asarray(extent) / size, pixels + 0.5
    distance = abs(pixel - (jnp.arange(size)[:, None] + 0.5) * scale) / jnp.maximum(scale, 1)
    weights = jax.nn.relu(1 - distance) * ((pixel > 0) & (pixel < extent))
    return weights / weights.sum(axis=1, keepdims=True)


def _transform(image: Image, rows: Array, columns: Array) -> Image:
    return jnp.einsum("yh,hwc,xw->yxc", rows, image, columns)


def _crop_box(numbers: Array, size: Size, area: tuple[float, float], aspect: tuple[float, float]) -> Array:
    """The first of ten random boxes that fits; failing that, the largest central one of an allowed shape."""
    areas = size[0] * size[1] * _between(numbers[:10], *area)
    aspects = jnp.exp(_between(numbers[10:20], math.log(aspect[0]), math.log(aspect[1])))
    tries = jnp.round(jnp.sqrt(jnp.stack([areas / aspects, areas * aspects], axis=1)))
    whole = jnp.array(size)
    fits = ((tries >= 1) & (tries <= whole[None])).all(axis=1)
    largest = jnp.array([min(size[0], round(size[1] / aspect[0])), min(size[1], round(size[0] * aspect[1]))])
    extent = jnp.where(fits.any(), tries[fits.argmax()], largest)
    corner = jnp.where(fits.any(), jnp.floor(numbers[20:] * (whole - extent + 1)), (whole - extent) // 2)
    return jnp.concatenate([corner, extent])


def _between(uniform: Array, low: float | Array, high: float | Array) -> Array:
    return low + (high - low) * uniform


def _scaled(shape: tuple[int, ...], fraction: tuple[float, float]) -> Size:
    return max(1, round(shape[0] * fraction[0])), max(1, round(shape[1] * fraction[1]))
