"""Supervised training: a linear head on the encoder, for any kind of label."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Int

from octjax.augment import Draw, Views
from octjax.data.pairs import PairRule
from octjax.data.sampling import Sampler
from octjax.networks.layers import parameter_dtype
from octjax.runtime.compiler import each_example
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective

CLASS_COLUMN = "_class"
"""In the sampler's table of scans, each one's class as a code."""


@dataclass(frozen=True)
class Supervised(Objective):
    """A batch carries "targets" beside "images", and `criterion(outputs, targets)` is their mean loss."""

    outputs: int
    criterion: Callable[[Array, Array], Array]
    move: Callable[[Draw, Array], Array] | None = None
    """Given a view's draw, in pixels of the scan, and the scan's targets, it returns those of the view."""

    view_rows = (0,)
    arrays = ("images", "targets")
    sampler_keys: ClassVar[dict[str, Any]] = {"balanced": Annotated[bool, "Draws classes equally often."]}

    def sampler(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, **options: Any) -> Sampler:
        return ScanSampler(scans[CLASS_COLUMN].to_numpy(), batch_size, options.get("balanced", False))

    def augment(self, key: Array, batch: Batch, views: Views) -> Batch:
        def view(key: Array, scan: Array, targets: Array) -> tuple[Array, Array]:
            image = views.binned(scan)
            draw = views.draw(key, image.shape)
            if self.move:
                targets = self.move(draw._replace(shift=draw.shift * (len(scan) // len(image))), targets)
            return views.apply(draw, image), targets

        scans, targets = batch.arrays["images"][:, 0], batch.arrays["targets"][:, 0]
        made, targets = each_example(view, jax.random.split(key, len(scans)), scans, targets)
        return replace(batch, arrays={**batch.arrays, "targets": targets[:, None]}, views=(made,))

    def heads(self, encoder: nn.Module, rule: PairRule) -> dict[str, nn.Module]:
        # A random head would send random gradients into a trained encoder.
        exact = parameter_dtype(encoder.dtype)
        zeros = nn.initializers.zeros
        head = nn.Dense(self.outputs, kernel_init=zeros, dtype=exact, param_dtype=exact, precision="highest")
        return {"head": head}

    def loss(self, net: Networks, batch: Batch) -> tuple[Array, Metrics]:
        return self.criterion(net.head(net.encoder(batch.views[0])), batch.arrays["targets"][:, 0]), {}


class ScanSampler:
    """Draws single scans: all equally often, or if `balanced`, each class that is present equally often.

    With `by_roots`, balanced classes come in proportion to the roots of their sizes instead.
    """

    def __init__(
        self, classes: Int[np.ndarray, " scans"], batch_size: int, balanced: bool, by_roots: bool = False
    ) -> None:
        counts, self._by_roots = np.bincount(classes), by_roots
        shares = np.sqrt(counts) if by_roots else counts > 0
        self._chances = shares[classes] / (counts[classes] * shares.sum()) if balanced else None
        self.batch_size, self.epoch_size = batch_size, len(classes)
        self.columns: dict[str, np.ndarray] = {}

    def draw(self, rng: np.random.Generator) -> Int[np.ndarray, "batch 1"]:
        if self._chances is not None:
            return rng.choice(self.epoch_size, (self.batch_size, 1), p=self._chances)
        # Fewer scans than a batch holds are repeated, each in its own view.
        rows = rng.choice(self.epoch_size, min(self.batch_size, self.epoch_size), replace=False)
        return np.resize(rows, (self.batch_size, 1))

    def describe(self) -> str:
        if self._by_roots and self._chances is not None:
            return f"{self.epoch_size:,} labelled scans; those with a rare class are drawn more often."
        equal = "all" if self._chances is None else "their classes"
        return f"{self.epoch_size:,} labelled scans, {equal} drawn equally often."
