"""What a method must define to run on the one training step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import pandas as pd
from flax import struct
from jaxtyping import Array, Bool, Float

from octjax.augment import Views
from octjax.data.pairs import PairRule
from octjax.data.sampling import PartnerSampler, Sampler
from octjax.runtime.compiler import each_example

Metrics = dict[str, Array]
Networks = Any
"""The encoder and the heads as attributes, bound to their weights: `net.projector(net.encoder(view))`."""


class Weights(struct.PyTreeNode):
    """All that a model has learnt. Each field is a dictionary by network, and `replace` changes a copy."""

    params: dict[str, Any]
    """The parameters that train."""
    frozen: dict[str, Any]
    """The parameters that the optimiser never sees."""
    batch_stats: dict[str, Any]
    """BatchNorm's statistics."""


@dataclass(frozen=True)
class Batch:
    """One step's examples, each made of one or more rows of the store."""

    rule: PairRule
    """The pairing rule."""
    columns: Mapping[str, Array]
    """The rule's columns, each batch × rows."""
    arrays: Mapping[str, Array]
    """The store's "images" and any other arrays asked for, each batch × rows × …."""
    views: tuple[Float[Array, "batch height width channels"], ...] = field(default=())
    """An array for each view, of batch × height × width × channels."""
    key: Array | None = None
    """A random key, which is new at each step and independent of the views' keys."""
    progress: Array | float = 0.0
    """The share of the run's steps that are done, from 0 to 1."""

    def masks(self) -> tuple[Bool[Array, "rows rows"], Bool[Array, "rows rows"]]:
        """The positive and negative pairs among all rows, in the order that `join` gives."""
        return self.rule.masks({name: values.reshape(-1) for name, values in self.columns.items()})

    @property
    def gap_days(self) -> Float[Array, " batch"]:
        """The time from each example's first row to its second."""
        return self.columns["day"][:, 1] - self.columns["day"][:, 0]

    @staticmethod
    def join(*parts: Array) -> Array:
        """Interleaves arrays along the batch. Concatenating them would move images between devices."""
        return jnp.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])


class Objective:
    """A training method. Subclass it, write `loss`, and pass an instance to `octjax.pretrain`.

    In `loss`, `net.encoder` and the heads are bound to their weights and to a `dropout` stream:

        class Agree(octjax.Objective):
            def heads(self, encoder, rule):
                return {"projector": flax.linen.Dense(64)}

            def loss(self, net, batch):
                z1, z2 = (net.projector(net.encoder(view)) for view in batch.views)
                return octjax.losses.vicreg(z1, z2), {}
    """

    view_rows: ClassVar[tuple[int, ...]] = (0, 1)
    """For each view, the row of the example that it shows: 0 is the anchor, and 1 its partner."""
    arrays: ClassVar[tuple[str, ...]] = ("images",)
    """The store's arrays that a batch carries."""
    frozen: ClassVar[tuple[str, ...]] = ()
    """Heads that get no gradient, and change only in `after_update`."""
    sampler_keys: ClassVar[dict[str, Any]] = {
        "drop_unpaired": Annotated[bool, "Leaves out scans that would have only themselves as a partner."]
    }
    """The keys that a bundled method's `config.sampler` may have, with their types."""

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        """Returns what chooses each batch's rows of `scans`. The options are the config's `sampler` section.

        It has `draw(rng)`, which gives batch × rows from a NumPy generator alone, and also `batch_size`,
        `epoch_size` in examples, the rule's `columns`, and `describe()`, which gives a line for the log.
        """
        return PartnerSampler(scans, rule, batch_size, options.get("drop_unpaired", False))

    def augment(self, key: Array, batch: Batch, views: Views) -> tuple[Array, ...] | Batch:
        """Makes `batch.views`, on the device. `views(key, scan)` is the config's recipe for one uint8 scan.

        If other arrays move with the images, return `dataclasses.replace(batch, views=…, arrays=…)`.
        """
        scans = jnp.stack([batch.arrays["images"][:, row] for row in self.view_rows], axis=1)
        made = each_example(views, jax.random.split(key, scans.shape[:2]), scans, axes=2)
        return jnp.unstack(made, axis=1)

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        """The networks that `loss` needs beside the encoder, by name. `encoder.dtype` is the precision."""
        return {}

    def init(self, weights: Weights) -> Weights:
        """The weights to start from, given freshly initialised ones."""
        return weights

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        """The loss over the whole batch, whatever the number of devices, and any scalars to log."""
        raise NotImplementedError

    def after_update(self, weights: Weights, progress: Array) -> Weights:
        """Runs after each step of the optimiser. `progress` goes from 0 to 1 over the run."""
        return weights

    def score(self, net: Networks, batch: Batch) -> Array:
        """How good the model is on a validation batch; higher is better."""
        return -self.loss(net, batch)[0]

    def shares(self, network: str) -> bool:
        """Whether sites that train together average this network, or each keep their own."""
        return True


def positives_per_anchor(positive: Bool[Array, "rows rows"]) -> Metrics:
    return {"positives_per_anchor": positive.sum() / len(positive)}
