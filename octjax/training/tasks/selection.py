"""The one rule by which a step, an epoch, a round or a probe's state is kept as the best."""

import math
from typing import Any, NamedTuple


class Best(NamedTuple):
    """The best validation score so far, signed so that more is better. Arrays of them work under `jit`."""

    score: Any = -math.inf
    step: Any = 0

    def beaten_by(self, score: Any, step: Any, later_wins_ties: bool = True) -> Any:
        """By default a tie goes to the later step, as AUROC on a few scans is soon as high as it will get."""
        return (score > self.score) | (later_wins_ties & (score == self.score) & (step >= self.step))

    def out_of_patience(self, step: Any, patience: int | None) -> Any:
        return step - self.step >= (patience or math.inf)
