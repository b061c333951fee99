"""ResNets (He et al.) as torchvision builds them, with the stride on the 3×3, and a small one for CPUs."""

from typing import NamedTuple

import flax.linen as nn
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.networks.backbone import Adjustable, FeatureMap, Images, Pooled
from octjax.networks.batch_norm import BatchNorm
from octjax.networks.kernels import folded, fused
from octjax.networks.layers import conv, parameter_dtype, recomputed
from octjax.runtime.variants import Variants


class Layout(NamedTuple):
    blocks: tuple[int, ...]
    bottleneck: bool = False
    width: int = 64
    patch_stem: bool = False  # one 4×4 convolution of stride 4, for the 7×7 and pooling that CPUs find slow
    widths: tuple[int, ...] | None = None  # of the stages' 3×3 convolutions, if they do not double


LAYOUTS = {
    "resnet18": Layout((2, 2, 2, 2)),
    "resnet34": Layout((3, 4, 6, 3)),
    "resnet50": Layout((3, 4, 6, 3), bottleneck=True),
    "resnet101": Layout((3, 4, 23, 3), bottleneck=True),
    "resnet152": Layout((3, 8, 36, 3), bottleneck=True),
    "resnet_small": Layout((1, 1, 1, 1), width=16, patch_stem=True),
    "resnet_tiny": Layout((1,), width=8),  # for trying a pipeline in seconds
}


class Block(nn.Module):
    """Convolutions given as (features, kernel, stride), added to their input."""

    convolutions: tuple[tuple[int, int, int], ...]
    dtype: DTypeLike
    variants: Variants
    groups: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x
        for number, shape in enumerate(self.convolutions, start=1):
            y = self._normalised(y, f"conv{number}", f"bn{number}", *shape)
            y = nn.relu(y) if number < len(self.convolutions) else y
        stride = max(stride for _, _, stride in self.convolutions)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = self._normalised(x, "downsample_conv", "downsample_bn", y.shape[-1], 1, stride)
        if self.variants & {"matmul_convolution", "onednn_convolution"}:
            # A CPU would add up all of a stage's earlier blocks again in each later one.
            by_winograd = self.convolutions[0][1] == 3 and not folded.applies(self)  # which takes float32
            return fused.stored_relu(x + y, y.dtype if by_winograd else self.dtype)
        return nn.relu(x + y)

    @nn.nowrap
    def _normalised(self, x: Array, name: str, bn: str, features: int, kernel: int, stride: int) -> Array:
        layer = conv(self, name, features, kernel, stride)
        norm = BatchNorm(self.dtype, self.groups, name=bn)
        if folded.applies(self):
            return folded.normalised(layer, norm, x)
        if "fused_resnet" in self.variants and kernel == 1 and features > x.shape[-1]:
            return fused.widen(layer, norm, x)
        widens = kernel == 1 and features >= 4 * x.shape[-1] and x.size > 8 * x.shape[-1] ** 2
        if "matmul_convolution" in self.variants and widens and self.groups == 1 and norm.learns:
            return fused.widen_by_products(layer, norm, x)
        return norm(layer(x))


class ResNet(Adjustable):
    """`width` is the first stage's channels."""

    layouts = LAYOUTS

    def forward_features(self, images: Images, groups: int = 1) -> FeatureMap:
        return self._stages(images, groups)[-1]

    def forward_intermediates(self, images: Images, groups: int = 1) -> tuple[Pooled, list[FeatureMap]]:
        """Returns the pooled features, and the maps of the last three stages, from one pass."""
        maps = self._stages(images, groups)[-3:]
        return maps[-1].mean(axis=(1, 2), dtype=parameter_dtype(self.dtype)), maps

    @nn.compact
    def _stages(self, images: Images, groups: int) -> list[FeatureMap]:
        layout, layers = self.layout, recomputed(Block, self.remat)
        width = layout.width
        stem = conv(self, "conv1", width, *((4, 4) if layout.patch_stem else (7, 2)))
        norm = BatchNorm(self.dtype, groups, name="bn1")
        if folded.applies(self):
            x = nn.relu(folded.normalised(stem, norm, images)).astype(self.dtype)
            x = x if layout.patch_stem else folded.max_pool(x)
        elif layout.patch_stem:
            x = nn.relu(norm(stem(images)))
        elif self.variants & {"fused_resnet", "matmul_convolution"}:
            x = fused.stem(stem, norm, images)
        else:
            x = nn.max_pool(nn.relu(norm(stem(images))), (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        maps = []
        for stage, blocks in enumerate(layout.blocks):
            features = layout.widths[stage] if layout.widths else width * 2**stage
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                basic = (features, 3, stride), (features, 3, 1)
                bottleneck = (features, 1, 1), (features, 3, stride), (4 * features, 1, 1)
                convolutions = bottleneck if layout.bottleneck else basic
                name = f"layer{stage + 1}_{block}"
                x = layers(convolutions, self.dtype, self.variants, groups, name=name)(x)
            maps.append(x)
        return maps

    @nn.nowrap
    def cell_centres(self, pixels: int, cells: int) -> Float[np.ndarray, " cells"]:
        """A padded convolution of stride 2 centres its outputs on the even pixels, and not between pixels."""
        stride = 2 ** (len(self.layout.blocks) + 1)
        return stride * np.arange(cells) + (2.0 if self.layout.patch_stem else 0.5)

    @nn.nowrap
    def depth(self, name: str) -> int:
        stages = enumerate(self.layout.blocks, start=1)
        names = [f"layer{stage}_{block}" for stage, blocks in stages for block in range(blocks)]
        layers = {layer: depth for depth, layer in enumerate(names, start=1)}
        return {"conv1": 0, "bn1": 0, **layers}.get(name, len(layers) + 1)
