"""What shows early that a run is going wrong: the views it is fed, and the spread of its features."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8

from octjax.augment import Views
from octjax.errors import warn

COLLAPSED_SPREAD = 0.01
NEARLY_COLLAPSED_SPREAD = 0.05  # a new network may start below this, so it counts only at the end
COLLAPSED_RANK = 1.5


def feature_health(features: Float[np.ndarray, "batch features"]) -> dict[str, float]:
    """Two measures of collapse, from one batch.

    `feature_spread` is the root-mean-square distance of the unit-length features from their mean: 0 if all
    point one way, and at most 1. `effective_rank` is the exponential of the entropy of the centred features'
    singular values: 1 if they lie on a line, and at most the smaller of batch - 1 and features.
    """
    features = np.asarray(features, np.float64).reshape(len(features), -1)
    if not np.isfinite(features).all():
        return {"feature_spread": np.nan, "effective_rank": np.nan}
    unit = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    centred = features - features.mean(axis=0)
    singular = np.sqrt(np.maximum(np.linalg.eigvalsh(centred @ centred.T), 0))  # quicker than an SVD
    shares = singular[singular > 0] / singular.sum()
    return {
        "feature_spread": float(np.sqrt(unit.var(axis=0).sum())),
        "effective_rank": float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0,
    }


class CollapseWatch:
    """Measures the features at each log, and warns when they collapse."""

    def __init__(self) -> None:
        self._collapsed, self._spread = False, np.nan

    def __call__(self, step: int, features: Float[np.ndarray, "batch features"]) -> dict[str, float]:
        health = feature_health(features)
        self.check(step, health, len(features))
        return health

    def check(self, step: int, health: Mapping[str, float], examples: int) -> None:
        spread, rank = health["feature_spread"], health["effective_rank"]
        collapsed = spread < COLLAPSED_SPREAD or (rank < COLLAPSED_RANK and examples >= 16)
        if collapsed and not self._collapsed:
            warn(
                f"The features have collapsed at step {step:,} (spread {spread:.3g}, rank {rank:.3g}): "
                "the encoder barely tells scans apart. Look at pairs.png in the run, and try a lower "
                "learning rate or a larger batch.",
                "collapse",
            )
        self._collapsed, self._spread = collapsed, spread

    def finish(self) -> None:
        """Warns if the last features that it saw had collapsed, or nearly."""
        if self._collapsed or self._spread < NEARLY_COLLAPSED_SPREAD:
            warn(
                f"Training ended with features that have {'nearly ' * (not self._collapsed)}collapsed "
                f"(spread {self._spread:.3g}, of at most 1). Compare the encoder with an untrained one "
                "before you rely on it, and try a lower learning rate, a larger batch or more steps.",
                "collapse",
            )


def contact_sheet(
    made: Sequence[Float[np.ndarray, "batch height width channels"]], views: Views, examples: int = 8
) -> UInt8[np.ndarray, "height width 3"]:
    """A column per example and a row per view, with the normalisation undone."""
    tiles = np.stack([np.asarray(view)[:examples] for view in made]) * views.std + views.mean
    tiles = np.pad(tiles, [(0, 0), (0, 0), (2, 2), (2, 2), (0, 0)], constant_values=1)
    sheet = np.concatenate([np.concatenate(row, axis=1) for row in tiles])
    return np.broadcast_to(np.round(255 * sheet.clip(0, 1)), (*sheet.shape[:2], 3)).astype(np.uint8)
