"""VICReg (Bardes et al.) as Emre et al. train it, and what their time-aware methods build on."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, cast

import flax.linen as nn
import pandas as pd
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax import losses
from octjax.common.ranges import Count, LayerSizes, NonNegative, Positive
from octjax.data.pairs import LaterVisit, PairRule
from octjax.data.sampling import PartnerSampler, PatientSampler, Sampler
from octjax.errors import BadConfig
from octjax.networks.heads import MLP
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective


@dataclass(frozen=True)
class VICReg(Objective):
    """On two visits of an eye, or under the rule `same_scan` on two views of a scan."""

    projector: LayerSizes
    """The sizes of the projector's layers."""
    invariance: NonNegative
    """The weight of the distance between a pair's projections."""
    variance: NonNegative
    """The weight of the term that keeps each dimension from collapsing."""
    covariance: NonNegative
    """The weight of the term that keeps the dimensions uncorrelated."""
    init_std: Positive
    """The deviation that the heads' weights start with."""

    sampler_keys: ClassVar[dict[str, Any]] = {
        "pairs_per_patient": Annotated[Count, "The pairs that are drawn from each patient in an epoch."]
    }

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        if not rule.needs_partners:
            return PartnerSampler(scans, rule, batch_size, drop_unpaired=False)
        return PatientSampler(scans, rule, batch_size, options["pairs_per_patient"])

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        return {"projector": self.make_projector(encoder.dtype)}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        z1, z2 = (net.projector(net.encoder(view)) for view in batch.views)
        return self.vic(z1, z2), {}

    def make_projector(self, dtype: DTypeLike) -> MLP:
        return MLP(self.projector, dtype, output_bias=False, init_std=self.init_std)

    def vic(self, z1: Array, z2: Array, **changes: Any) -> Array:
        weights = {"invariance": self.invariance, "variance": self.variance, "covariance": self.covariance}
        return losses.vicreg(z1, z2, **weights | changes)


class TimeAware(VICReg):
    """A VICReg that also reads the gap between its two visits, and so needs a bounded range of gaps."""

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        if not isinstance(rule, LaterVisit) or math.isinf(rule.max_gap_days):
            raise BadConfig(
                f"{type(self).__name__} scales the gap between visits to 0–1, so it needs the pairing rule "
                f"later_visit with a finite max_gap_days, not {rule}."
            )
        return super().sampler(scans, rule, batch_size, **options)

    @staticmethod
    def dt(batch: Batch) -> Float[Array, " batch"]:
        """Returns each pair's gap, scaled to 0 at the rule's `min_gap_days` and 1 at its `max_gap_days`."""
        rule = cast(LaterVisit, batch.rule)
        return (batch.gap_days - rule.min_gap_days) / (rule.max_gap_days - rule.min_gap_days)
