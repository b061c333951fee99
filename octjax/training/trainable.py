"""Which of an encoder's weights train. The others stay in `Model.start`, outside the training state.

So they have no gradient and no optimiser state, and are in no checkpoint and no federated message.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from octjax.common.ranges import Count, Natural
from octjax.errors import BadConfig
from octjax.networks.backbone import Network

Tree = dict[str, Any]


@dataclass(frozen=True)
class Trainable:
    """A config's `trainable` section. By default, every weight trains."""

    blocks: Count | None = None
    """The number of last blocks that train, or all if there are fewer. The stem then stays as it is."""
    lora_rank: Count | None = None
    """If set, only adapters (LoRA) of this rank train, on the dense layers of the last `blocks`."""

    @property
    def freezes(self) -> bool:
        return self.blocks is not None or self.lora_rank is not None

    def check(self, network: Network, start: Tree | None) -> None:
        if self.lora_rank and start and not _dense_kernels(self._last_blocks(network, start["params"])):
            raise BadConfig(
                f"Low-rank adapters go on dense layers, and the last blocks of {network.architecture} have "
                "none. Start from a ViT, or pass --config.trainable.lora_rank=None."
            )

    def select(self, key: Array, network: Network, start: Tree) -> Tree:
        """Returns the part of the variables `start` that trains, or else adapters that change nothing yet."""
        chosen = {collection: self._last_blocks(network, layers) for collection, layers in start.items()}
        if self.lora_rank is None:
            return chosen
        adapters = {
            path: _adapter(jax.random.fold_in(key, number), kernel, self.lora_rank)
            for number, (path, kernel) in enumerate(sorted(_dense_kernels(chosen["params"]).items()))
        }
        return {"params": unflatten_dict(adapters)}

    def _last_blocks(self, network: Network, layers: Tree) -> Tree:
        first = 0 if self.blocks is None else max(network.depth("head") - self.blocks, 1)
        return {name: layer for name, layer in layers.items() if network.depth(name) >= first}


@dataclass(frozen=True)
class TrainableBackbone(Trainable):
    """Under a decoder there is something else to train, so 0 blocks may."""

    blocks: Natural | None = None
    """With `start_from`, only so many last blocks of the backbone train, and 0 freezes it."""

    def _last_blocks(self, network: Network, layers: Tree) -> Tree:
        return {} if self.blocks == 0 else super()._last_blocks(network, layers)


def _dense_kernels(params: Tree) -> dict[tuple[str, ...], Array]:
    return {path[:-1]: x for path, x in flatten_dict(params).items() if path[-1] == "kernel" and x.ndim == 2}


def _adapter(key: Array, kernel: Array, rank: int) -> Tree:
    """LoRA (Hu et al.), with a scale of 1."""
    inputs, outputs = kernel.shape
    down = jax.random.normal(key, (inputs, rank), kernel.dtype) / inputs**0.5
    return {"lora_a": down, "lora_b": jnp.zeros((rank, outputs), kernel.dtype)}


def merge(start: Tree, trained: Tree) -> Tree:
    """Returns `start` with the trained weights in their places, and each adapter added to its kernel."""
    if "lora_a" in trained:
        change = jnp.matmul(trained["lora_a"], trained["lora_b"], precision="highest")
        return {**start, "kernel": start["kernel"] + change}
    changed = {name: merge(start[name], x) if isinstance(x, dict) else x for name, x in trained.items()}
    return {**start, **changed}
