"""Supervised training on whole visits, eyes or patients, through a few slices of each.

A batch is still one of single scans, so it is loaded, viewed and cut into pieces like any other. Each run of
neighbours in it is one unit, whose features the loss pools as the finished model will.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Int

from octjax.common.wording import counted
from octjax.data.pairs import PairRule
from octjax.data.sampling import Sampler
from octjax.inference.pooling import Pooler, initial_attention
from octjax.networks.layers import parameter_dtype
from octjax.targets.base import Target
from octjax.targets.units import Index
from octjax.training.objectives.base import Batch, Metrics, Networks
from octjax.training.objectives.supervised import CLASS_COLUMN, ScanSampler, Supervised


@dataclass(frozen=True, kw_only=True)
class SupervisedUnits(Supervised):
    """Every scan carries its unit's targets. The sampler's table has each one's `unit` and `position`."""

    target: Target
    unit: str
    pooling: str
    slices: int
    """Of each unit in a batch."""

    @property
    def attends(self) -> bool:
        return self.pooling == "attention"

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        return UnitSampler(scans, self.unit, self.slices, batch_size, options.get("balanced", False))

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        heads = super().heads(encoder, rule)
        if self.attends:
            terms = initial_attention(self.outputs, self.target).astype(parameter_dtype(encoder.dtype))
            heads["attention"] = nn.Embed(
                len(terms), self.outputs, embedding_init=lambda *_: jnp.asarray(terms)
            )
        return heads

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        features, positions = net.encoder(batch.views[0]), batch.columns["position"].reshape(-1, self.slices)
        features = features.reshape(*positions.shape, -1).astype(parameter_dtype(features.dtype))
        pooler = Pooler(self.unit, self.pooling, net.attention.embedding if self.attends else None)
        slices: Any = features, positions, np.ones(positions.shape, bool)
        outputs: Any = pooler(net.head, self.target, *slices)
        return self.criterion(outputs, batch.arrays["targets"][:: self.slices, 0]), {}


class UnitSlices:
    """The scans of each unit, in the order of their positions."""

    def __init__(self, index: Index, positions: np.ndarray) -> None:
        self._order, self._sizes = np.lexsort([positions, index]), np.bincount(index)
        self._starts = self._sizes.cumsum() - self._sizes
        self.first = self._order[self._starts]

    def across(self, units: np.ndarray, count: int, offsets: np.ndarray) -> Int[np.ndarray, "units count"]:
        """Returns scans at even steps, from offsets in [0, 1). Those of a small unit come several times."""
        sizes = self._sizes[units, None]
        steps = (np.arange(count) * sizes + (offsets[:, None] * sizes).astype(int)) // count
        return self._order[self._starts[units, None] + steps]


class UnitSampler:
    """Draws units as `ScanSampler` draws scans, and then slices from across each."""

    def __init__(self, scans: pd.DataFrame, unit: str, slices: int, batch_size: int, balanced: bool) -> None:
        self.columns = {"position": scans["position"].to_numpy(np.float32)}
        self._slices = UnitSlices(scans["unit"].to_numpy(), self.columns["position"])
        classes = scans[CLASS_COLUMN].to_numpy()[self._slices.first]
        self._units, self._count = ScanSampler(classes, batch_size // slices, balanced), slices
        self.batch_size, self.epoch_size = batch_size, len(classes) * slices
        self._description = (
            f"{len(classes):,} labelled {unit}s of {len(scans):,} scans, "
            f"{'their classes' if balanced else 'all'} drawn equally often. A step takes "
            f"{counted(batch_size // slices, unit)}, and {slices} slices from across each."
        )

    def draw(self, rng: np.random.Generator) -> Int[np.ndarray, "batch 1"]:
        units = self._units.draw(rng)[:, 0]
        return self._slices.across(units, self._count, rng.random(len(units))).reshape(-1, 1)

    def describe(self) -> str:
        return self._description
