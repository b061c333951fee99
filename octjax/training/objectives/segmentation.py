"""Learns a scan's layer surfaces or its mask, from views whose truth moves with them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import pandas as pd
from jaxtyping import Array

from octjax.augment import Views, normalise
from octjax.data.pairs import PairRule
from octjax.data.sampling import Sampler
from octjax.networks.unet import UNet
from octjax.runtime.compiler import each_example
from octjax.targets.segmentation import Segmentation
from octjax.targets.segmentation.views import ColumnViews, Patches
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective
from octjax.training.objectives.supervised import CLASS_COLUMN, ScanSampler


@dataclass(frozen=True)
class Segmenting(Objective):
    """Cross-entropy, plus `weight` × the target's second loss. A batch carries "targets"."""

    target: Segmentation
    views: ColumnViews | Patches
    weight: float = 1.0
    decoder: UNet | None = None
    """None where the model's encoder is that U-Net itself, and no backbone."""

    view_rows = (0,)
    arrays = ("images", "targets")
    sampler_keys: ClassVar[dict[str, Any]] = {
        "balanced": Annotated[bool, "Draws scans with a rare class more often."]
    }

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        balanced = options.get("balanced", False)
        return ScanSampler(scans[CLASS_COLUMN].to_numpy(), batch_size, balanced, by_roots=True)

    def augment(self, key: Array, batch: Batch, views: Views) -> Batch:
        """Of the model's `views`, only the normalisation is used."""

        def view(key: Array, scan: Array, truth: Array) -> tuple[Array, Array]:
            image, truth = self.views.with_truth(key, scan, truth, self.target)
            return normalise(image, views.mean, views.std), truth

        scans, targets = batch.arrays["images"][:, 0], batch.arrays["targets"][:, 0]
        made, targets = each_example(view, jax.random.split(key, len(scans)), scans, targets)
        return replace(batch, arrays={**batch.arrays, "targets": targets[:, None]}, views=(made,))

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        return {"decoder": self.decoder} if self.decoder else {}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        [images] = batch.views
        logits, _ = (
            net.decoder(images, net.encoder.forward_intermediates) if self.decoder else net.encoder(images)
        )
        cross_entropy, second = self.target.losses(logits, batch.arrays["targets"][:, 0])
        return cross_entropy + self.weight * second, {"cross_entropy": cross_entropy}
