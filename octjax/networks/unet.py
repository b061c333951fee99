"""A U-Net (Ronneberger et al.) with BatchNorm and padded convolutions, alone or as a backbone's decoder."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.backbone import FeatureMap, Images, Network
from octjax.networks.batch_norm import BatchNorm
from octjax.networks.layers import conv, parameter_dtype, recomputed
from octjax.runtime.variants import Variants, choose_variants

BACKGROUND_PIXELS = 16
DARK = 0.05  # keeps the noise outside the field of view from counting as contrast


class Layout(NamedTuple):
    widths: tuple[int, ...]
    """The channels at each level. A network's `width` replaces the first, and the others follow."""
    block: int = 2
    """Squares of pixels with this side go in and come out as channels, so no layer works at full size."""
    photographs: bool = False
    """If true, it sees local contrast, and its skips are concatenated where they would be added."""


LAYOUTS = {
    "outliner": Layout((48, 96, 144, 192, 288)),
    "outliner_small": Layout((16, 32, 48, 64, 96)),
    "outliner_tiny": Layout((4, 8)),  # for trying a pipeline in seconds, as is unet_tiny
    "unet": Layout((32, 64, 128, 256, 512), block=1, photographs=True),
    "unet_small": Layout((16, 32, 64), photographs=True),
    "unet_tiny": Layout((4, 8), photographs=True),
}


class Level(nn.Module):
    features: int
    dtype: DTypeLike
    variants: Variants

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for number in (1, 2):
            x = conv(self, f"conv{number}", self.features, 3)(x)
            x = nn.relu(BatchNorm(self.dtype, name=f"bn{number}")(x))
        return x


class UNet(Network):
    """It always has a path of its own from the pixels, as a backbone's maps are too coarse for an edge."""

    prior: tuple[float, ...] = (0.0,)
    """The logit that each output starts with."""

    layouts = LAYOUTS

    @property
    def normalisation(self) -> tuple[float, float]:
        """The mean and deviation of its input, without a backbone. Local contrast needs the plain levels."""
        return (0.0, 1.0) if self.layout.photographs else (0.25, 0.25)

    @nn.nowrap
    def with_variants(self, names: Iterable[str] | None) -> Self:
        # Only the layouts for photographs were timed as narrow, and only a ResNet has folded convolutions.
        chosen = choose_variants(
            names, self.dtype, self.width or self.layout.widths[0] * self.layout.photographs
        )
        return self.clone(variants=chosen - {"onednn_convolution"})

    @nn.compact
    def __call__(
        self, images: Images, backbone: Callable[[Images], Any] | None = None
    ) -> tuple[Float[Array, "batch height width outputs"], FeatureMap]:
        """Returns the logits of images of any size, and the deepest map.

        `backbone` is a `forward_intermediates`. Each of its maps joins the level nearest its own scale.
        """
        widths, block, photographs = self.layout
        widths = [x * (self.width or widths[0]) // widths[0] for x in widths]
        _, rows, columns, _ = images.shape
        whole = max(block * 2 ** (len(widths) - 1), BACKGROUND_PIXELS * photographs)
        margins = (0, 0), (0, -rows % whole), (0, -columns % whole), (0, 0)
        images = jnp.pad(images, margins, "reflect" if photographs else "edge")
        maps = backbone(images)[1] if backbone else ()
        level_of = [round(math.log2(images.shape[1] / block / x.shape[1])) for x in maps]

        x = fold(local_contrast(images) if photographs else images, block)
        skips, layers = [], recomputed(Level, self.remat)
        for level, width in enumerate(widths):
            if level:
                skips.append(x)
                x = conv(self, f"reduce{level}", width, 2, 2)(x)
            for number, cells in enumerate(maps):
                if level == min(max(level_of[number], 1), len(widths) - 1):
                    cells = conv(self, f"lateral{number}", width, 1)(cells)
                    cells = BatchNorm(self.dtype, name=f"lateral_bn{number}")(cells)
                    x += jax.image.resize(cells, x.shape, "linear")
            x = layers(width, self.dtype, self.variants, name=f"down{level}")(x)
        deepest = x
        for level, width in reversed(list(enumerate(widths[:-1]))):
            # A 2×2 transposed convolution, written as the matrix product that it is.
            x = unfold(conv(self, f"enlarge{level}", 4 * width, 1)(x), 2)
            x = jnp.concatenate([skips[level], x], -1) if photographs else skips[level] + x
            x = layers(width, self.dtype, self.variants, name=f"up{level}")(x)

        # The stored weights of the layouts for photographs have the prior in their bias.
        exact, prior = parameter_dtype(self.dtype), jnp.tile(jnp.array(self.prior), block**2)
        bias = nn.initializers.constant(prior * photographs)
        logits = nn.Dense(len(prior), bias_init=bias, dtype=exact, param_dtype=exact, name="logits")(x)
        logits = logits if photographs else logits + prior[None, None, None]
        return unfold(logits, block)[:, :rows, :columns], deepest


def local_contrast(images: Float[Array, "batch height width channels"]) -> Array:
    """(image - background) / background, which takes out a camera's colour and its uneven light."""
    batch, height, width, channels = images.shape
    coarse = (batch, height // BACKGROUND_PIXELS, width // BACKGROUND_PIXELS, channels)
    background = jax.image.resize(jax.image.resize(images, coarse, "linear"), images.shape, "linear")
    return jnp.tanh(4 * (images - background) / (background + DARK))


def fold(x: Array, block: int) -> Array:
    """Each square of block × block pixels becomes the channels of one."""
    batch, height, width, channels = x.shape
    squares = x.reshape(batch, height // block, block, width // block, block, channels).swapaxes(2, 3)
    return squares.reshape(batch, height // block, width // block, -1)


def unfold(x: Array, block: int) -> Array:
    batch, height, width, _ = x.shape
    squares = x.reshape(batch, height, width, block, block, -1).swapaxes(2, 3)
    return squares.reshape(batch, height * block, width * block, -1)
