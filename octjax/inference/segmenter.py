"""A trained U-Net with the scale that it learnt at: photographs in, vessel maps out."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, product, tee
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array

from octjax.augment import grey
from octjax.common.hosts import leader_only
from octjax.errors import InputError
from octjax.inference.batches import InBatches
from octjax.inference.weights_file import METADATA_KEY, SEGMENTER_KEY, warn_if_unfinished
from octjax.networks.architectures import describe_network
from octjax.networks.pretrained.shapes import check_shapes, expected_variables
from octjax.networks.pretrained.tensor_files import read_metadata, read_tensors, write_tensors
from octjax.networks.unet import UNet
from octjax.runtime.compiler import full_precision

FORMAT_VERSION = 1
VESSEL_FROM = 128
"""The grey of a probability of 0.5."""
MAX_TILE = 1280
MARGIN = 128
"""Of a tile, where another has the better view. Both are multiples of any U-Net's coarsest pixel."""


@dataclass(frozen=True, eq=False, repr=False)
class Segmenter:
    network: UNet
    variables: dict[str, Any]
    channels: int
    preparation: dict[str, Any]
    """The keywords of `prepare` that make new photographs like those that it learnt from."""

    def each(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields 255 × the probability of vessel, for each grey or colour photograph at the learnt scale.

        Any size goes in tiles of a fixed shape, so compilations are few and memory is bounded.
        """
        images, ahead = tee(images)
        segmented = self._in_batches(chain.from_iterable(map(self._cut, ahead)))
        for image in images:
            vessels = np.empty(image.shape[:2], np.uint8)
            for (top, rows), (left, columns) in product(*map(_tiles, image.shape, self._tile_size(image))):
                vessels[top:, left:][rows, columns] = next(segmented)[rows, columns]
            yield vessels

    def _tile_size(self, image: np.ndarray) -> list[int]:
        tile = [min(side, MAX_TILE) for side in self.preparation["size"]]
        # An image that overflows a small tile would be all margins.
        return [side if length <= side else MAX_TILE for side, length in zip(tile, image.shape, strict=False)]

    def _cut(self, image: np.ndarray) -> Iterator[np.ndarray]:
        height, width = tile = self._tile_size(image)
        for (top, _), (left, _) in product(*map(_tiles, image.shape, tile)):
            part = image[top : top + height, left : left + width]
            yield np.pad(part, [(0, height - part.shape[0]), (0, width - part.shape[1]), (0, 0)], "reflect")

    @cached_property
    def _in_batches(self) -> InBatches:
        return InBatches(_segmenting(self.network, self.channels), self.variables, self.network.variants)


def _tiles(length: int, tile: int) -> list[tuple[int, slice]]:
    """Along one axis: where each tile starts, and the part of it that is kept."""
    if length <= tile:
        return [(0, slice(0, length))]
    starts = range(0, length - 2 * MARGIN, tile - 2 * MARGIN)
    return [
        (start, slice(MARGIN if start else 0, length - start if start == starts[-1] else tile - MARGIN))
        for start in starts
    ]


@lru_cache(maxsize=8)
def _segmenting(network: UNet, channels: int) -> Callable[..., Array]:
    """Segmenters that differ only in their weights share one function, and so its compilations."""

    def segment(variables: dict[str, Any], pixels: Array) -> Array:
        images, shape = pixels.astype(float) / 255, (*pixels.shape[:3], channels)
        with full_precision(network.dtype):
            images = jax.vmap(grey)(images) if channels == 1 else jnp.broadcast_to(images, shape)
            logits: Any = network.apply(variables, images)
        return jnp.round(255 * jax.nn.sigmoid(logits)).astype(jnp.uint8)

    return segment


@leader_only
def save_segmenter(segmenter: Segmenter, path: Path, step: int, steps: int, dice: float | None) -> None:
    """Writes it as it is after `step` of a run's `steps`. The file names no patient and no path."""
    description = {
        "format_version": FORMAT_VERSION,
        SEGMENTER_KEY: describe_network(segmenter.network),
        "channels": segmenter.channels,
        "preparation": segmenter.preparation,
        "step": step,
        "steps": steps,
        "validation_dice": dice,
    }
    tensors = flatten_dict(jax.device_get(segmenter.variables), sep="/")
    write_tensors(path, tensors, {METADATA_KEY: json.dumps(description)})


def describe_segmenter(path: Path) -> dict[str, Any]:
    """What `save_segmenter` wrote beside the weights. Empty for any other file, or none."""
    try:
        description = json.loads(read_metadata(path)[METADATA_KEY])
        return description if SEGMENTER_KEY in description else {}
    except (KeyError, TypeError, ValueError):
        return {}


def load_segmenter(path: Path, dtype: DTypeLike) -> Segmenter:
    if not path.exists():
        raise InputError(f"{path.parent} has no trained U-Net yet. Run its command again to go on.")
    file, description = read_tensors(path), describe_segmenter(path)
    try:
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has U-Net format {description['format_version']}, but this octjax reads formats up "
                f"to {FORMAT_VERSION}. Upgrade octjax to open it."
            )
        network = UNet(**description[SEGMENTER_KEY], dtype=dtype)
        channels, preparation = description["channels"], description["preparation"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a U-Net's. Restore it from a copy.") from error
    expected = flatten_dict(expected_variables(network, (16, 16, channels))["encoder"], sep="/")
    check_shapes(expected, file.tensors, f"The weights in {path} do not fit {network.architecture}")
    warn_if_unfinished(path, description)
    return Segmenter(network, unflatten_dict(file.tensors, sep="/"), channels, preparation)
