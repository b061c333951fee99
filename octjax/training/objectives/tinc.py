"""TINC: VICReg in which two visits may differ by as much as the time between them."""

from jaxtyping import Array

from octjax.training.objectives.base import Batch, Metrics, Networks
from octjax.training.objectives.vicreg import TimeAware


class TINC(TimeAware):
    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        z1, z2 = (net.projector(net.encoder(view)) for view in batch.views)
        return self.vic(z1, z2, margin=self.dt(batch)), {}
