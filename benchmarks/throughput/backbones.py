"""octjax's side of `benchmarks/backbones.py`. Each job returns a turn, which ends when the device is idle."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from octjax.augment import Preprocessing
from octjax.inference.encoder import Encoder
from octjax.networks.architectures import build_network
from octjax.networks.backbone import Backbone
from octjax.networks.precision import activation_dtype
from octjax.runtime.compiler import full_precision
from octjax.runtime.devices import DataMesh
from throughput.ours import default_devices

SHAPE_MULTIPLES = {"dinov2_small": 14}  # as `load_encoder` gives them


class Work(NamedTuple):
    model: str
    precision: str
    platform: str
    scans: np.ndarray  # one batch to train on, or all that a turn embeds
    steps: int  # of training, in a turn
    variants: Sequence[str] | None


def train(work: Work) -> Callable[[], object]:
    (network, variables), optimizer = _network(work), optax.adamw(1e-4)
    mesh = DataMesh(default_devices(len(work.scans), sum(x.nbytes for x in jax.tree.leaves(variables))))

    def step(state: Any, images: jax.Array) -> Any:
        params, statistics, moments = state

        def loss(params: Any) -> tuple[jax.Array, Any]:
            features, changed = network.apply({"params": params, **statistics}, images, mutable="batch_stats")
            return (features**2).mean(), changed

        with full_precision(network.dtype):
            gradients, statistics = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), statistics, moments

    params = variables.pop("params")
    state = jax.tree.map(jax.numpy.copy, mesh.replicate((params, variables, jax.jit(optimizer.init)(params))))
    images = jax.device_put((work.scans / 255).astype(np.float32), mesh.split)
    compiled = mesh.jit(step, donate=True, variants=network.variants)

    def turn() -> None:
        nonlocal state
        for _ in range(work.steps):
            state = compiled(state, images)
        jax.block_until_ready(state)

    return turn


def embed(work: Work) -> Callable[[], object]:
    network, variables = _network(work)
    preprocessing = Preprocessing(work.scans.shape[1:3], mean=0.5, std=0.25)
    multiple = SHAPE_MULTIPLES.get(work.model)
    encoder = Encoder(network, preprocessing, 3, {"encoder": variables}, shape_multiple=multiple)
    return lambda: encoder.embed(work.scans, quiet=True)


def product(precision: str) -> tuple[Callable[[], object], int]:
    """Returns a turn of one large matrix product on each device, and its FLOPs: the limit of the machine."""
    mesh, dtype = DataMesh(default_devices(16)), activation_dtype(precision)
    side, repeats = (1_024, 8) if jax.default_backend() == "cpu" else (8_192, 20)
    rng, rows = np.random.default_rng(0), 2 * side * len(mesh.devices)
    right = mesh.replicate(rng.standard_normal((side, side), np.float32).astype(dtype))
    left = jax.device_put(rng.standard_normal((rows, side), np.float32).astype(dtype), mesh.split)
    multiply = jax.jit(partial(jax.numpy.matmul, preferred_element_type=np.float32))

    def turn() -> None:
        with full_precision(dtype):
            for _ in range(repeats):
                multiply(left, right).block_until_ready()

    return turn, 2 * repeats * rows * side**2


def _network(work: Work) -> tuple[Backbone, dict[str, Any]]:
    dtype = activation_dtype(work.precision)
    network = build_network(work.model, dtype=dtype)
    variables = jax.jit(network.init)(jax.random.key(0), work.scans[:1] / 255)
    return network.with_variants(work.variants), dict(variables)
