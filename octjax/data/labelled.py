"""The sampler of supervised training: single scans, each with its targets."""

import numpy as np
from jaxtyping import Float, Int


class LabelSampler:
    """Draws uniformly from the labelled scans. If they are fewer than a batch, each comes about equally often."""

    def __init__(self, targets: Float[np.ndarray, "scans *targets"], batch_size: int) -> None:
        self.batch_size, self.columns, self.epoch_size = batch_size, {"targets": targets}, len(targets)

    def draw(self, rng: np.random.Generator) -> Int[np.ndarray, "batch 1"]:
        drawn = rng.choice(self.epoch_size, min(self.batch_size, self.epoch_size), replace=False)
        return np.resize(drawn, (self.batch_size, 1))

    def describe(self) -> str:
        return f"{self.epoch_size:,} scans have labels."
