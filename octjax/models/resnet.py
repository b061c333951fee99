"""ResNets (He et al.) as torchvision builds them, with the stride on the 3×3, and a small one for CPUs."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.errors import InputError
from octjax.models.layers import batch_norm, conv, parameter_dtype, recomputed


class Layout(NamedTuple):
    blocks: tuple[int, ...]
    bottleneck: bool = False
    width: int = 64
    patch_stem: bool = False  # one 4×4 convolution of stride 4, for the 7×7 and pooling that CPUs find slow


LAYOUTS = {
    "resnet18": Layout((2, 2, 2, 2)),
    "resnet34": Layout((3, 4, 6, 3)),
    "resnet50": Layout((3, 4, 6, 3), bottleneck=True),
    "resnet_small": Layout((1, 1, 1, 1), width=16, patch_stem=True),
    "resnet_tiny": Layout((1,), width=8),  # for trying a pipeline in seconds
}


class Block(nn.Module):
    """Convolutions given as (features, kernel, stride), added to their input."""

    convolutions: tuple[tuple[int, int, int], ...]
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x
        for number, shape in enumerate(self.convolutions, start=1):
            y = batch_norm(self, f"bn{number}")(conv(self, f"conv{number}", *shape)(y))
            y = nn.relu(y) if number < len(self.convolutions) else y
        stride = max(stride for _, _, stride in self.convolutions)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = batch_norm(self, "downsample_bn")(conv(self, "downsample_conv", y.shape[-1], 1, stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Images to pooled features. `width` is the first stage's channels; by default, the layout's own."""

    architecture: str = "resnet50"
    width: int | None = None
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    def __post_init__(self) -> None:
        if self.architecture not in LAYOUTS:
            raise InputError(f"Unknown architecture {self.architecture!r}. Use one of {', '.join(LAYOUTS)}.")
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width channels"]) -> Float[Array, "batch features"]:
        layout = LAYOUTS[self.architecture]
        width = self.width or layout.width
        x = conv(self, "conv1", width, *((4, 4) if layout.patch_stem else (7, 2)))(images)
        x = nn.relu(batch_norm(self, "bn1")(x))
        if not layout.patch_stem:
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for stage, blocks in enumerate(layout.blocks):
            features = width * 2**stage
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                basic = (features, 3, stride), (features, 3, 1)
                bottleneck = (features, 1, 1), (features, 3, stride), (4 * features, 1, 1)
                convolutions = bottleneck if layout.bottleneck else basic
                x = recomputed(Block, self.remat)(convolutions, self.dtype, name=f"layer{stage + 1}_{block}")(
                    x
                )
        return x.mean(axis=(1, 2), dtype=parameter_dtype(self.dtype))

    @nn.nowrap
    def depth(self, name: str) -> int:
        """How deep `params[name]` lies: 0 for the stem, then one a block, then any head."""
        stages = enumerate(LAYOUTS[self.architecture].blocks, start=1)
        names = [f"layer{stage}_{block}" for stage, blocks in stages for block in range(blocks)]
        layers = {layer: depth for depth, layer in enumerate(names, start=1)}
        return {"conv1": 0, "bn1": 0, **layers}.get(name, len(layers) + 1)
