"""Runs networks over scans, a batch at a time. Several that share their first layers compute those once."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from octjax.augment import Preprocessing, Views
from octjax.common.progress import progress
from octjax.common.threads import in_order, one_ahead
from octjax.data.loader import read_rows
from octjax.networks import readout
from octjax.networks.backbone import Backbone
from octjax.networks.layers import TRANSFORMED
from octjax.runtime.compiler import each_example, full_precision
from octjax.runtime.devices import DataMesh
from octjax.storage.checked_rows import release

Variables = dict[str, Any]

SCANS_PER_DEVICE = [1, 8, 64, 256]  # the smallest that holds all scans, so a few are not padded to many
CPU_SCANS_PER_DEVICE = [1, 8, 16]  # larger batches only leave the cache
CPU_BATCH_BYTES = 8 * 256 * 256 * 4  # of one channel; with fewer, the products are inefficient
BYTES_PER_PIXEL = 3_000  # of an accelerator's memory: a card of 16 GB takes 64 scans of 256×256


class Output(NamedTuple):
    """A network's features or, with `statistics`, what a readout would whiten."""

    network: Backbone
    statistics: bool = False

    def __call__(self, variables: Variables, images: Array) -> Any:
        return self.network.apply(variables, images, method=_statistics if self.statistics else None)


def _statistics(network: Backbone, images: Array) -> Array:
    return readout.statistics(network.forward_intermediates(images)[1])


@lru_cache(maxsize=32)
def output_width(output: Output, shape: tuple[int, ...]) -> int:
    network = output.network.clone(variants=frozenset())  # the quickest to trace
    init = partial(network.init_with_output, method=_statistics if output.statistics else None)
    return jax.eval_shape(init, jax.random.key(0), jnp.zeros((1, *shape)))[0].shape[1]


def placed(network: Backbone, variables: Variables, shape: tuple[int, ...], mesh: DataMesh) -> Variables:
    """Returns the variables on the devices, with what follows from them alone for images of this shape."""
    if network.variants & {"matmul_convolution", "onednn_convolution"}:
        variables = _with_transformed(network, shape, variables)
    return mesh.replicate(variables)


@partial(jax.jit, static_argnums=(0, 1))
def _with_transformed(network: Backbone, shape: tuple[int, ...], variables: Variables) -> Variables:
    return {**variables, **network.apply(variables, jnp.zeros((1, *shape)), mutable=TRANSFORMED)[1]}


def differing_layers(variables: Variables, others: Variables) -> Variables:
    """Returns the layers of `variables` that `others` lacks, or has with other values."""

    def same(one: Any, other: Any) -> bool:
        (ours, layout), (theirs, other_layout) = map(jax.tree.flatten, (one, other))
        return layout == other_layout and all(map(np.array_equal, ours, theirs))  # type: ignore[operator]

    return {
        kind: {name: x for name, x in layers.items() if not same(x, others.get(kind, {}).get(name))}
        for kind, layers in variables.items()
    }


def batch_size(scans: int, size: tuple[int, int], mesh: DataMesh, dtype: DTypeLike = "float32") -> int:
    """Returns one of a few sizes of batch, so that there are few compilations."""
    device, pixels = mesh.local_devices[0], math.prod(size)
    if device.platform == "cpu":
        choices, most = CPU_SCANS_PER_DEVICE, CPU_BATCH_BYTES // (pixels * jnp.dtype(dtype).itemsize)
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", 12 * 2**30)
        choices, most = SCANS_PER_DEVICE, memory // (BYTES_PER_PIXEL * pixels)
    most = 1 << (max(most, 1).bit_length() - 1)
    sizes = [min(count, most) * len(mesh.devices) for count in choices]
    return next((size for size in sizes if size >= scans), sizes[-1])


def embed(
    outputs: Sequence[Output],
    variables: Sequence[Variables],
    prepare: Preprocessing | Views,
    images: np.ndarray,
    rows: np.ndarray,
    mesh: DataMesh,
    size: int,
    seed: int,
    quiet: bool,
) -> list[np.ndarray]:
    """Returns each output for `images[rows]`, of which there must be some, in batches of this `size`.

    Each of the `variables` after the first needs only the layers in which it differs from the first.
    """
    numbers, compiled = np.arange(len(images)), _compile(tuple(outputs), prepare, tuple(mesh.devices))
    state, found = (tuple(variables), np.uint32(seed)), list[np.ndarray]()

    def read(start: int) -> tuple[Array, Array]:
        # One shape, so one compilation. A scan's features never depend on its neighbours.
        batch = rows[np.minimum(np.arange(start, start + size), len(rows) - 1)]
        scans = read_rows(images, batch, mesh.split)
        release(images)
        return read_rows(numbers, batch, mesh.split), scans

    starts, prefetch = range(0, len(rows), size), "prefetch" in outputs[0].network.variants
    batches = in_order(read, starts, most_threads=1) if prefetch else map(read, starts)
    results = (compiled(state, batch) for batch in batches)
    with progress("Embedding", len(rows), quiet=quiet) as advance:
        for start, result in zip(starts, one_ahead(results) if prefetch else results, strict=True):
            found = found or [np.empty((len(rows), x.shape[1]), np.float32) for x in result]
            count = min(size, len(rows) - start)
            for features, batch in zip(found, result, strict=True):
                features[start : start + count] = np.asarray(batch)[:count]
            advance(count)
    return found


@lru_cache(maxsize=32)
def _compile(
    outputs: tuple[Output, ...], prepare: Preprocessing | Views, devices: tuple[jax.Device, ...]
) -> Any:
    """Encoders that differ only in their weights share one compiled function."""
    network = outputs[0].network

    def embed(state: tuple[tuple[Variables, ...], Array], batch: tuple[Array, Array]) -> list[Array]:
        (variables, seed), (rows, scans) = state, batch

        def view(row: Array, scan: Array) -> Array:
            return cast(Views, prepare)(jax.random.fold_in(jax.random.key(seed), row), scan)

        with full_precision(network.dtype):
            if isinstance(prepare, Preprocessing):
                images = jax.vmap(prepare)(scans)
            else:
                images = each_example(view, rows, scans)
            # Shared layers are the same steps on the same arrays, and XLA computes those once.
            return [
                output({kind: variables[0].get(kind, {}) | layers for kind, layers in own.items()}, images)
                for output, own in zip(outputs, variables, strict=True)
            ]

    return DataMesh(devices).jit(embed, variants=network.variants, embedding=True)
