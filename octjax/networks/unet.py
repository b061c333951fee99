"""A U-Net (Ronneberger et al.) with BatchNorm and padded convolutions, and a small one for CPUs."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.backbone import Images, Network
from octjax.networks.batch_norm import BatchNorm
from octjax.networks.layers import conv, parameter_dtype, recomputed
from octjax.runtime.variants import Variants

BACKGROUND_PIXELS = 16
DARK = 0.05  # keeps the noise outside the field of view from counting as contrast
VESSEL_LOGIT = -2.5  # about 8% of a photograph is vessel


class Layout(NamedTuple):
    levels: int
    width: int
    block: int = 1  # squares of pixels that go in and come out as channels, so no layer works at full size


LAYOUTS = {
    "unet": Layout(5, 32),
    "unet_small": Layout(3, 16, block=2),
    "unet_tiny": Layout(2, 4, block=2),  # for trying a pipeline in seconds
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
    """Maps images of any size, from 0 to 1, to a logit a pixel. `width` is the first level's channels."""

    layouts = LAYOUTS

    @nn.compact
    def __call__(self, images: Images) -> Float[Array, "batch height width"]:
        levels, width, block = self.layout
        width, exact = self.width or width, parameter_dtype(self.dtype)
        _, rows, columns, _ = images.shape
        whole = max(BACKGROUND_PIXELS, block * 2 ** (levels - 1))
        x = jnp.pad(images, [(0, 0), (0, -rows % whole), (0, -columns % whole), (0, 0)], "reflect")
        x = fold(local_contrast(x), block)

        skips, layers = [], recomputed(Level, self.remat)
        for level in range(levels):
            if level:
                skips.append(x)
                x = conv(self, f"reduce{level}", width * 2**level, 2, 2)(x)
            x = layers(width * 2**level, self.dtype, self.variants, name=f"down{level}")(x)
        for level in reversed(range(levels - 1)):
            # A 2×2 transposed convolution, written as the matrix product that it is.
            x = unfold(conv(self, f"enlarge{level}", 4 * width * 2**level, 1)(x), 2)
            x = layers(width * 2**level, self.dtype, self.variants, name=f"up{level}")(
                jnp.concatenate([skips[level], x], -1)
            )

        prior = nn.initializers.constant(VESSEL_LOGIT)
        logits = nn.Dense(block**2, bias_init=prior, dtype=exact, param_dtype=exact, name="logits")(x)
        return unfold(logits, block)[:, :rows, :columns, 0]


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
