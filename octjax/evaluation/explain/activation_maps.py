"""Class activation maps (Zhou et al.): what each part of a scan adds to the output of a linear head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from octjax.augment import Preprocessing, centre_crop
from octjax.common.progress import progress
from octjax.errors import InputError
from octjax.inference.labels import LabelModel
from octjax.inference.reference import Features
from octjax.networks.backbone import Backbone
from octjax.runtime.compiler import full_precision
from octjax.runtime.devices import DataMesh

SCANS_PER_DEVICE = 4
TOLERANCE = 1e-3
"""Parts may miss their sum by this share of the largest feature. Rounding gives a hundredth of that."""


@dataclass(frozen=True, eq=False)
class Axis:
    """Where the cells of a map lie along a scan's height or width. Pixel n reaches from n to n + 1."""

    pixels: int
    seen: range
    """The pixels that the preprocessing keeps."""
    centres: Float[np.ndarray, " cells"]

    @property
    def weights(self) -> Float[np.ndarray, "pixels cells"]:
        """Interpolates linearly between the centres. Pixels that the model does not see get nothing."""
        pixels, cells = np.arange(self.pixels), np.eye(len(self.centres))
        weights = np.stack([np.interp(pixels + 0.5, self.centres, cell) for cell in cells], axis=1)
        return weights * np.isin(pixels, self.seen)[:, None]


@dataclass(frozen=True, eq=False)
class ActivationMaps:
    """A scan's map and `constant` add up to its `outputs`, which is the head's output number `explained`.

    That is a logit before calibration, or a measurement before any squeezing into the probe's `span`.
    """

    maps: Float[np.ndarray, "scans rows columns"]
    constant: Float[np.ndarray, " scans"]
    outputs: Float[np.ndarray, " scans"]
    explained: Int[np.ndarray, " scans"]
    names: tuple[str, ...]
    """Of the head's outputs."""
    features: Features
    rows: Axis
    columns: Axis

    def on_scan(self, number: int) -> Float[np.ndarray, "height width"]:
        """Returns a scan's map with a value for each of its pixels."""
        return self.rows.weights @ self.maps[number] @ self.columns.weights.T


def activation_maps(
    model: LabelModel, images: UInt8[np.ndarray, "scans height width channels"]
) -> ActivationMaps:
    """Maps the head's only output or, of several classes, that of the class which it predicts.

    The constant is the output for the training scans' mean features, so that a map is the scan's departure
    from them. If the model does not record those, it is the head's bias. What no cell adds is spread evenly.
    """
    probe, statistics, names = model.head.probe, model.statistics, model.output_names
    weights = np.broadcast_to(probe.weights, (len(images), *probe.weights.shape))
    features, cells, axes = weighted_cells(model, images, weights)
    outputs = features @ probe.weights + probe.bias
    scans, explained = np.arange(len(images)), model.head.leading_output(outputs)
    constant = (probe.bias if statistics is None else statistics.mean @ probe.weights + probe.bias)[explained]
    maps = summing_to(outputs[scans, explained] - constant, cells[scans, :, :, explained])
    return ActivationMaps(maps, constant, outputs[scans, explained], explained, names, features, *axes)


def summing_to(
    totals: Float[np.ndarray, " scans"], maps: np.ndarray
) -> Float[np.ndarray, "scans rows columns"]:
    """Spreads evenly over each map what it lacks of its total."""
    return maps + ((totals - maps.sum(axis=(1, 2), dtype=float)) / maps[0].size)[:, None, None]


def weighted_cells(
    model: LabelModel, images: np.ndarray, weights: Float[np.ndarray, "scans features outputs"]
) -> tuple[Features, Float[np.ndarray, "scans rows columns outputs"], list[Axis]]:
    """Returns the scans' features, each cell's part of them times its scan's weights, and where cells lie."""
    encoder, mesh, batches = model.backbone, DataMesh(), []
    prepare = encoder.preprocessing_for(images.shape[1:3]).for_channels(encoder.channels)
    state = mesh.replicate(encoder.variables["encoder"])
    split, size = _compile(encoder.network, prepare), SCANS_PER_DEVICE * len(mesh.devices)
    with progress("Mapping", len(images)) as advance:
        for start in range(0, len(images), size):
            rows = np.arange(start, start + size)  # the last batch is padded, to share a compilation
            padded = rows.clip(max=len(images) - 1)
            batch = split(state, (images[padded], weights[padded].astype(np.float32)))
            batches.append([np.asarray(array)[rows < len(images)] for array in batch])
            advance(len(batches[-1][0]))
    features, cells, misses = map(np.concatenate, zip(*batches, strict=True))
    if not misses.max() <= TOLERANCE * np.abs(features).max():
        raise InputError(
            f"The features of {model.name} are not finite, or are not the sum of the parts that "
            f"{type(encoder.network).__name__}.pooled_parts gives, so no map would be true.",
            "untrue-map",
        )
    return features, cells, _axes(encoder.network, prepare, images.shape[1:3], cells.shape[1:3])


@lru_cache(maxsize=8)
def _compile(network: Backbone, prepare: Preprocessing) -> Callable[..., Any]:
    def split(variables: Any, batch: tuple[Array, Array]) -> Any:
        """Returns the features, the outputs of their cells, and by how much their parts miss them."""
        scans, weights = batch
        with full_precision():
            inputs = jax.vmap(prepare)(scans)
            features: Any = network.apply(variables, inputs)
            cells, rest = cast(Any, network.apply(variables, inputs, method="feature_parts"))
            misses = abs(cells.sum((1, 2)) + rest - features).max(axis=1)
            return features, cells @ weights[:, None], misses

    return DataMesh().jit(split, variants=network.variants)


def _axes(
    network: Backbone, prepare: Preprocessing, shape: tuple[int, ...], grid: tuple[int, ...]
) -> list[Axis]:
    """Takes the cells' centres back through the resize and the crop."""
    kept = centre_crop(np.moveaxis(np.indices(shape), 0, -1), prepare.crop)  # type: ignore[arg-type]
    axes = []
    for axis, size in enumerate(prepare.size):
        seen = range(kept[0, 0, axis], kept[-1, -1, axis] + 1)
        centres = seen.start + network.cell_centres(size, grid[axis]) * len(seen) / size
        axes.append(Axis(shape[axis], seen, centres))
    return axes
