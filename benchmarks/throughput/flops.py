"""The FLOPs of a step's model passes, by hand: two for each multiplication in a convolution or matrix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from octjax.networks import vit_layouts
from octjax.networks.resnet import LAYOUTS


def resnet(architecture: str, size: Sequence[int], channels: int = 1) -> tuple[int, int, int]:
    """For one image: the forward pass, the stem's part of it, and the number of features."""
    layout = LAYOUTS[architecture]

    def pixels(stride: int) -> int:
        return -(-size[0] // stride) * -(-size[1] // stride)

    stem = 2 * channels * layout.width * (pixels(4) * 4**2 if layout.patch_stem else pixels(2) * 7**2)
    total, inputs = stem, layout.width
    for stage, blocks in enumerate(layout.blocks):
        width, here = layout.width * 2**stage, pixels(4 * 2**stage)
        outputs = 4 * width if layout.bottleneck else width
        for block in range(blocks):
            before = pixels(2 * 2**stage) if stage and not block else here
            if layout.bottleneck:
                total += 2 * (before * inputs * width + here * (9 * width * width + width * outputs))
            else:
                total += 2 * here * 9 * (inputs * width + width * width)
            total += 2 * here * inputs * outputs * (inputs != outputs)
            inputs = outputs
    return total, stem, inputs


def vit(architecture: str, size: Sequence[int], channels: int = 1) -> tuple[int, int, int]:
    """As `resnet`. Of the last block, only what the class token needs is counted."""
    layout = vit_layouts.LAYOUTS[architecture]
    patches, width = (size[0] // layout.patch) * (size[1] // layout.patch), layout.width
    tokens, stem = patches + 1, 2 * patches * layout.patch**2 * channels * width
    keys_and_values = 4 * tokens * width**2
    query = round(4 * (1 + layout.mlp_ratio) * width**2) + 4 * tokens * width  # with its attention and MLP
    last = keys_and_values if layout.rotary else 4 * width**2 + 4 * tokens * width * (layout.heads - 1)
    return stem + (layout.blocks - 1) * (keys_and_values + tokens * query) + last + query, stem, width


def backbone(architecture: str, job: str, shape: Sequence[int]) -> int:
    """Of embedding one image of this shape, or of training on it."""
    forward, stem, _ = (resnet if architecture in LAYOUTS else vit)(architecture, shape[:2], shape[2])
    return trained(forward, stem) if job == "train" else forward


def trained(forward: int, stem: int = 0) -> int:
    """The backward pass costs twice the forward one, but the pixels need no gradient."""
    return 3 * forward - stem


def step(config: dict[str, Any]) -> int:
    """Of BYOL, SimCLR or TC, with two views for each pair. Views, losses and the update count as nothing."""

    def dense(*sizes: int) -> int:
        return sum(2 * inputs * outputs for inputs, outputs in pairwise(sizes))

    own = config["objective"]
    encoder, stem, features = resnet(config["encoder"]["architecture"], config["views"]["size"])
    projected = encoder + dense(features, *own["projector"])
    pair = 2 * trained(projected, stem)
    if "predictor" in own:  # and a target network, which only goes forward
        outputs = own["projector"][-1]
        pair += 2 * (trained(dense(outputs, *own["predictor"], outputs)) + projected)
    if "forecaster" in own:
        pair += trained(dense(features + 1, *own["forecaster"], features))
    return config["batch_size"] * pair
