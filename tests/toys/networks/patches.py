"""A toy backbone. In `octjax/networks/`, this one file would be all that it needs."""

import flax.linen as nn

from octjax.networks.backbone import Backbone


class Patches(Backbone):
    layouts = {"patches8": 8}  # noqa: RUF012

    @nn.compact
    def forward_features(self, images, groups=1):
        side, width = self.layout, self.width or 12
        x = nn.Conv(width, (side, side), strides=side, dtype=self.dtype, name="stem")(images)
        return nn.Dense(width, dtype=self.dtype, name="mix")(nn.gelu(x))
