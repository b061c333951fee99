"""Time-equivariant contrastive learning (Emre et al., eq. 5)."""

from dataclasses import dataclass
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from octjax import losses
from octjax.augment import Views
from octjax.common.ranges import LayerSizes, NonNegative, Positive
from octjax.data.pairs import LaterVisit, PairRule
from octjax.networks.heads import Forecaster
from octjax.runtime.compiler import each_example
from octjax.training.objectives.base import Batch, Metrics, Networks
from octjax.training.objectives.vicreg import TimeAware


@dataclass(frozen=True)
class TC(TimeAware):
    """VIC(g(r1), g(r2)) + β·(MSE(r1 + u, r2) + υ·mean softplus(-‖u‖)), where u = ρ([r1, dt]).

    The paper's ablations are `upsilon=0`, and `displace=False`, where ρ itself is the forecast.
    """

    forecaster: LayerSizes
    """The hidden sizes of the forecaster, ρ."""
    beta: NonNegative
    """The weight of the forecast's loss."""
    upsilon: NonNegative
    """Within that loss, the weight of the penalty on a small displacement."""
    displace: bool
    """Whether the forecaster gives a displacement that is added to the features, or the forecast itself."""
    one_pass: bool
    """Both visits share their BatchNorm statistics. With a pass each, as in the authors' code, the batch's
    mean progression is normalised away, and ρ learns only how a gap differs from the mean gap."""
    gap_scale: Positive = 1.0
    """Multiplies dt where it enters ρ. At 1, it is one faint input among all the features."""
    same_view: bool = False
    """Every other pair shows both visits in one view, and only those pairs train the forecast. Between two
    views, features differ more than between two visits, and ρ learns to undo views and not to follow time.
    The other pairs keep the encoder from relying on what a view changes."""

    def augment(self, key: Array, batch: Batch, views: Views) -> tuple[Array, ...] | Batch:
        if not self.same_view:
            return super().augment(key, batch, views)
        scans = batch.arrays["images"]
        keys = jax.random.split(key, scans.shape[:2])
        keys = keys.at[::2, 1].set(keys[::2, 0])
        return jnp.unstack(each_example(views, keys, scans, axes=2), axis=1)

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        gaps = cast(LaterVisit, rule)
        options = self.displace, encoder.dtype, self.init_std, self.gap_scale
        forecaster = Forecaster(self.forecaster, gaps.min_gap_days, gaps.max_gap_days, *options)
        return {**super().heads(encoder, rule), "forecaster": forecaster}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        if self.one_pass:
            both = net.encoder(batch.join(*batch.views))
            r1, r2 = jnp.unstack(both.reshape(-1, 2, both.shape[1]), axis=1)
        else:
            r1, r2 = (net.encoder(view) for view in batch.views)
        forecast = net.forecaster(r1, batch.gap_days)
        vic = self.vic(net.projector(r1), net.projector(r2))
        if self.same_view:
            r1, r2, forecast = r1[::2], r2[::2], forecast[::2]
        equivariance = losses.equivariance(forecast, r2)
        penalty = losses.displacement_penalty(forecast - r1) if self.displace else jnp.zeros(())
        metrics = {
            "vic": vic,
            "equivariance": equivariance,
            "penalty": penalty,
            "displacement_norm": jnp.linalg.norm(forecast - r1, axis=1).mean(),
        }
        return vic + self.beta * (equivariance + self.upsilon * penalty), metrics
