"""The training step that each variant changes, to be timed on a device or compiled for an absent one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from throughput.cohort import SCAN_SHAPE, resolved_config, scan_table
from throughput.ours import build

from octjax.networks.architectures import build_network
from octjax.runtime.variants import choose_variants

WORKLOADS = {
    "fused_resnet": "resnet50",
    "matmul_convolution": "resnet50",
    "fused_attention": "vit_small",
    "merged_layers": "vit_small",
    "joined_views": "byol_me",
    "flat_products": "vit_small",
    "onednn_matmul": "vit_small",
}
"""The network or the pretraining config on which each variant that changes a training step is tried."""
CPU_ONLY = ("flat_products", "onednn_matmul", "onednn_convolution")


class Step(NamedTuple):
    description: str
    images: int
    batch: Any  # on the host
    init: Callable[[Any, Any], Any]  # from (seed, batch) to the state
    step: Callable[[Any, Any], tuple[Any, dict[str, jax.Array]]]  # from (state, batch) to (state, outputs)


def build_step(workload: str, variants: Sequence[str], precision: str, *, small: bool = False) -> Step:
    """At full size, or with `small` at a size that a CPU takes seconds over."""
    if workload == "byol_me":
        return _pretraining_step(workload + ":smoke" * small, variants, precision)
    if small:
        return _network_step(
            {"vit_small": "vit_tiny"}.get(workload, "resnet_tiny"), variants, precision, 8, 32
        )
    return _network_step(workload, variants, precision, 256, 224)


def _network_step(architecture: str, variants: Sequence[str], precision: str, count: int, size: int) -> Step:
    network = build_network(architecture, dtype=jnp.dtype(precision), variants=choose_variants(variants))
    pixels = np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)

    def scaled(pixels: jax.Array) -> jax.Array:
        return (pixels / 127.5 - 1).astype(precision)

    def init(seed: jax.Array, pixels: jax.Array) -> Any:
        return network.init(jax.random.key(seed), scaled(pixels[:1]))

    def loss(params: Any, variables: Any, pixels: jax.Array) -> tuple[jax.Array, Any]:
        features, changed = network.apply(
            variables | {"params": params}, scaled(pixels), mutable="batch_stats"
        )
        # A LayerNorm fixes the features' length, so their squares alone would have no gradient.
        targets = jax.random.normal(jax.random.key(1), features.shape)
        return optax.squared_error(features, targets).mean(), (features, changed)

    def step(variables: Any, pixels: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        params = variables["params"]
        (value, (features, changed)), gradients = jax.value_and_grad(loss, has_aux=True)(
            params, variables, pixels
        )
        outputs = {"loss": value, "features": features, "gradient_norm": optax.tree.norm(gradients)}
        return changed | {"params": optax.tree.add_scale(params, -1e-3, gradients)}, outputs

    return Step(f"{architecture}, an SGD step on {count} images of {size}×{size}", count, pixels, init, step)


def _pretraining_step(name: str, variants: Sequence[str], precision: str) -> Step:
    config = resolved_config(name, {"precision": precision, "variants": tuple(variants)})
    # Unlike one scan for all, scans that differ give BatchNorm a variance and the loss something to compare.
    rows, noise = len(scan_table(config["batch_size"])), np.random.default_rng(0)
    strip = noise.integers(256, size=(rows + SCAN_SHAPE[0] - 1, *SCAN_SHAPE[1:]), dtype=np.uint8)
    scans = np.moveaxis(np.lib.stride_tricks.sliding_window_view(strip, SCAN_SHAPE[0], axis=0), -1, 1)
    trainer, loader, _ = build(config, scans, jax.devices()[:1])

    def step(state: Any, raw: Any) -> tuple[Any, dict[str, jax.Array]]:
        state, report = trainer.step(state, raw)
        return state, {name: report.metrics[name] for name in ("loss", "gradient_norm")}

    description = f"{name}, a whole step on {config['batch_size']} pairs, views included"
    return Step(description, 2 * config["batch_size"], jax.device_get(loader.batch(0)), trainer.init, step)
