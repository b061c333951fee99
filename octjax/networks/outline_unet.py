"""A U-Net with any number of outputs for each pixel, by itself or as the decoder of a backbone."""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from octjax.networks.backbone import FeatureMap, Images, Network
from octjax.networks.batch_norm import BatchNorm
from octjax.networks.layers import conv, parameter_dtype, recomputed
from octjax.networks.unet import Level, fold, unfold

BLOCK = 2
"""Squares of pixels go in and come out as channels, so no layer works at full size."""
LAYOUTS = {
    "outliner": (48, 96, 144, 192, 288),
    "outliner_small": (16, 32, 48, 64, 96),
    "outliner_tiny": (4, 8),  # for trying a pipeline in seconds
}
"""The channels at each level. A `width` replaces the first, and the others follow in proportion."""


class OutlineUNet(Network):
    """It always has a path of its own from the pixels, as a backbone's maps are too coarse for an edge."""

    prior: tuple[float, ...] = (0.0,)
    """The logit that each output starts with."""

    layouts = LAYOUTS

    @property
    def size_multiple(self) -> int:
        return BLOCK * 2 ** (len(self.layout) - 1)

    @nn.compact
    def __call__(self, images: Images, maps: Sequence[FeatureMap] = ()) -> tuple[Array, FeatureMap]:
        """Returns the logits and the deepest map. Each of `maps` joins the level nearest its own scale."""
        widths = [x * (self.width or self.layout[0]) // self.layout[0] for x in self.layout]
        level_of = [round(math.log2(images.shape[1] / BLOCK / x.shape[1])) for x in maps]
        x, skips, layers = fold(images, BLOCK), [], recomputed(Level, self.remat)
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
            x = skips[level] + unfold(conv(self, f"enlarge{level}", 4 * width, 1)(x), 2)
            x = layers(width, self.dtype, self.variants, name=f"up{level}")(x)

        exact = parameter_dtype(self.dtype)
        logits = nn.Dense(BLOCK**2 * len(self.prior), dtype=exact, param_dtype=exact, name="logits")(x)
        return unfold(logits, BLOCK) + jnp.array(self.prior, exact)[None, None, None], deepest


def outline_logits(
    images: Images, multiple: int, unet: Callable[..., tuple[Array, Array]], backbone: Callable | None
) -> Float[Array, "batch height width outputs"]:
    """Applies the U-Net, and any backbone's `forward_intermediates`, to images of any size."""
    _, rows, columns, _ = images.shape
    padded = jnp.pad(images, [(0, 0), (0, -rows % multiple), (0, -columns % multiple), (0, 0)], "edge")
    return unet(padded, backbone(padded)[1] if backbone else ())[0][:, :rows, :columns]
