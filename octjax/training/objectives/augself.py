"""AugSelf as Emre et al. adapt it: VICReg, and a head that tells the gap from two visits' features."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from octjax.common.ranges import LayerSizes, NonNegative
from octjax.data.pairs import PairRule
from octjax.networks.heads import MLP
from octjax.training.objectives.base import Batch, Metrics, Networks
from octjax.training.objectives.vicreg import TimeAware


@dataclass(frozen=True)
class AugSelf(TimeAware):
    gap_head: LayerSizes
    """The hidden sizes of the head that tells the gap between two visits."""
    gap_weight: NonNegative
    """The weight of that head's error."""

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        gap_head = MLP((*self.gap_head, 1), encoder.dtype, init_std=self.init_std)
        return {**super().heads(encoder, rule), "gap_head": gap_head}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        features = [net.encoder(view) for view in batch.views]
        # The first two views are the visits, and VIC takes the last two: here the same, in ESSL two more.
        predicted_dt = net.gap_head(jnp.column_stack(features[:2]))[:, 0]
        gap_error = jnp.square(predicted_dt - self.dt(batch)).mean()
        vic = self.vic(*(net.projector(r) for r in features[-2:]))
        return vic + self.gap_weight * gap_error, {"vic": vic, "gap_error": gap_error}
