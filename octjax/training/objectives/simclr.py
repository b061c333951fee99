"""SimCLR (Chen et al.). Under a rule that pairs visits it is SimCLR-ME (Holland et al.)."""

from dataclasses import dataclass

import flax.linen as nn
from jaxtyping import Array

from octjax import losses
from octjax.common.ranges import BelowOne, LayerSizes, Positive
from octjax.data.pairs import PairRule
from octjax.networks.heads import MLP
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective, positives_per_anchor


@dataclass(frozen=True)
class SimCLR(Objective):
    projector: LayerSizes
    """The sizes of the projector's layers."""
    temperature: Positive
    """Similarities are divided by it."""
    q: Positive | None
    """The weight of the negatives. If unset, it is their number."""
    prior: BelowOne
    """The chance that a negative is truly a positive, for which the loss is debiased."""

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        return {"projector": MLP(self.projector, encoder.dtype)}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        z = net.projector(net.encoder(batch.join(*batch.views)))
        positive, negative = batch.masks()
        loss = losses.nt_xent(z, positive, negative, temperature=self.temperature, q=self.q, prior=self.prior)
        return loss, positives_per_anchor(positive)
