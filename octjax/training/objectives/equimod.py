"""EquiMod as Emre et al. adapt it: invariance in one projection, and equivariance to time in a second."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from octjax import losses
from octjax.common.ranges import NonNegative
from octjax.data.pairs import PairRule
from octjax.networks.heads import MLP
from octjax.training.objectives.base import Batch, Metrics, Networks
from octjax.training.objectives.vicreg import TimeAware


@dataclass(frozen=True)
class EquiMod(TimeAware):
    """VIC(z1, z2) + weight·VIC(y1, y2), where the second's invariance term is MSE(Dense([y1, dt]), y2)."""

    equivariance_weight: NonNegative
    """The weight of the loss on the second projection."""

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        projector = self.make_projector(encoder.dtype).clone(standardise_output=True)
        predictor = MLP(self.projector[-1:], encoder.dtype, init_std=self.init_std)
        return {"projector": projector, "time_projector": projector, "predictor": predictor}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        r1, r2 = (net.encoder(view) for view in batch.views)
        vic = self.vic(net.projector(r1), net.projector(r2))
        y1, y2 = net.time_projector(r1), net.time_projector(r2)
        equivariance = losses.equivariance(net.predictor(jnp.column_stack([y1, self.dt(batch)])), y2)
        time_vic = self.invariance * equivariance + self.vic(y1, y2, invariance=0.0)
        return vic + self.equivariance_weight * time_vic, {"vic": vic, "equivariance": equivariance}
