"""Vessel segmentation: random patches of a photograph, whose mask moves with them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, UInt8

from octjax.augment import Size, Views
from octjax.common.ranges import NonNegative
from octjax.data.pairs import PairRule
from octjax.data.sampling import Sampler
from octjax.runtime.compiler import each_example
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective
from octjax.training.objectives.supervised import ScanSampler

CANDIDATES = 32
VESSEL_ODDS = 30.0
"""How much likelier a vessel's pixel is to be a patch's centre. A third of a photograph may be black."""


@dataclass(frozen=True)
class UNet(Objective):
    """Cross-entropy over pixels, plus `dice_weight` × (1 - soft Dice) over the whole batch.

    The model's encoder is the whole U-Net, so there is no head. Every class above 0 is vessel.
    """

    dice_weight: NonNegative = 1.0

    view_rows = (0,)
    arrays = ("images", "masks")
    sampler_keys: ClassVar[dict[str, Any]] = {}

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        return ScanSampler(np.zeros(len(scans), int), batch_size, balanced=False)

    def augment(self, key: Array, batch: Batch, views: Views) -> Batch:
        """A view is a patch at the store's own scale. Its mask holds the share of vessel in each pixel."""
        # Only a window is turned, not the whole photograph. The centre crop then drops its empty corners.
        window = round(views.size[0] / views.centre_crop[0]), round(views.size[1] / views.centre_crop[1])

        def view(key: Array, scan: Array, mask: Array) -> tuple[Array, Array]:
            place_key, view_key = jax.random.split(key)
            pixels = _random_window(place_key, mask, window)
            image, vessel = scan[pixels].astype(float) / 255, (mask[pixels] > 0).astype(float)
            draw = views.draw(view_key, image.shape)
            return views.apply(draw, image), views.move(draw, vessel[..., None])[..., 0]

        scans, masks = batch.arrays["images"][:, 0], batch.arrays["masks"][:, 0]
        made, masks = each_example(view, jax.random.split(key, len(scans)), scans, masks)
        return replace(batch, arrays={**batch.arrays, "masks": masks[:, None]}, views=(made,))

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        logits, vessel = net.encoder(batch.views[0]), batch.arrays["masks"][:, 0]
        cross_entropy = optax.sigmoid_binary_cross_entropy(logits, vessel).mean()
        loss = cross_entropy + self.dice_weight * (1 - dice(jax.nn.sigmoid(logits), vessel))
        return loss, {"cross_entropy": cross_entropy, "dice": dice(logits >= 0, vessel >= 0.5)}

    def score(self, net: Networks, batch: Batch) -> Array:
        """Dice over all the batch's patches."""
        return self.loss(net, batch)[1]["dice"]


@jax.jit
def dice(found: ArrayLike, true: ArrayLike) -> Float[Array, ""]:
    """2 |found ∩ true| / (|found| + |true|), of masks or of probabilities. Two empty masks score 1."""
    found, true = jnp.asarray(found, float), jnp.asarray(true, float)
    return (2 * (found * true).sum() + 1e-6) / (found.sum() + true.sum() + 1e-6)


def _random_window(key: Array, mask: UInt8[Array, "height width"], window: Size) -> tuple[Array, Array]:
    """The rows and columns of a window anywhere, but mostly on a vessel. Edges are mirrored."""
    numbers = jax.random.uniform(key, (3, CANDIDATES))
    candidates = (numbers[:2] * np.array(mask.shape)[:, None]).astype(int)
    odds = jnp.where(mask[candidates[0], candidates[1]] > 0, VESSEL_ODDS, 1).cumsum()
    centre = candidates[:, (odds > numbers[2, 0] * odds[-1]).argmax()]
    rows, columns = (
        jax.lax.dynamic_slice_in_dim(np.pad(np.arange(length), extent // 2, "reflect"), start, extent)
        for length, extent, start in zip(mask.shape, window, centre, strict=True)
    )
    return rows[:, None], columns[None]
