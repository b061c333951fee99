"""BYOL (Grill et al.). Under a rule that pairs visits it is BYOL-ME (Holland et al.)."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
import optax
from jaxtyping import Array

from octjax import losses
from octjax.common.ranges import Fraction, LayerSizes
from octjax.data.pairs import PairRule
from octjax.networks.heads import MLP
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective, Weights, positives_per_anchor


@dataclass(frozen=True)
class BYOL(Objective):
    """The target's parameters follow the online ones by a moving average; its BatchNorm is its own."""

    projector: LayerSizes
    """The sizes of the projector's layers."""
    predictor: LayerSizes
    """The predictor's hidden sizes. Its output matches the projector's."""
    tau: Fraction
    """The first decay of the target's moving average."""

    frozen = ("target_encoder", "target_projector")

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        projector = MLP(self.projector, encoder.dtype)
        return {
            "projector": projector,
            "predictor": MLP((*self.predictor, self.projector[-1]), encoder.dtype),
            "target_encoder": encoder,
            "target_projector": projector,
        }

    def init(self, weights: Weights) -> Weights:
        return weights.replace(frozen=self._online(weights))

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        if "joined_views" in net.encoder.variants:
            both, groups = batch.join(*batch.views), len(batch.views)
            predictions = net.predictor(net.projector(net.encoder(both, groups), groups), groups)
            targets = net.target_projector(net.target_encoder(both, groups), groups)
        else:
            predictions = batch.join(*(net.predictor(net.projector(net.encoder(v))) for v in batch.views))
            targets = batch.join(*(net.target_projector(net.target_encoder(v)) for v in batch.views))
        positive, _ = batch.masks()
        loss = losses.byol(predictions, targets, positive)
        return loss, positives_per_anchor(positive)

    def after_update(self, weights: Weights, progress: Array) -> Weights:
        rate = (1 - self.tau) * (1 + jnp.cos(jnp.pi * progress)) / 2  # τ rises to 1 on a cosine
        return weights.replace(frozen=optax.incremental_update(self._online(weights), weights.frozen, rate))

    def _online(self, weights: Weights) -> dict:
        return {name: weights.params[name.removeprefix("target_")] for name in self.frozen}
