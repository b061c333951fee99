"""What a model met and scored where it was made, for comparison with other cohorts. Nothing is per scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from octjax.statistics import Draws, estimate

Features = Float[np.ndarray, "scans features"]
PERCENTILES = tuple(range(5, 100, 5))
FEWEST_SCANS = 10
"""Statistics of fewer scans would say little, and too much of each one."""
VARIANCE_FLOOR = 0.01
"""This share of the mean variance is added to each feature's, as some are nearly always zero."""


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """Runs and model files store these fields by name."""

    mean: Float[np.ndarray, " features"]
    std: Float[np.ndarray, " features"]
    percentiles: tuple[float, ...] = ()
    """The `PERCENTILES` of the distances of scans that were held out from `mean` and `std`."""

    @classmethod
    def fit(cls, train: Features, held_out: Features) -> "FeatureStatistics | None":
        """Returns None if either set is too small, or if the features do not vary."""
        if min(len(train), len(held_out)) < FEWEST_SCANS:
            return None
        mean, variance = train.mean(axis=0, dtype=float), train.var(axis=0)
        if not 0 < variance.mean() < np.inf:
            return None
        std = np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
        plain = cls(mean.astype(np.float32), std.astype(np.float32))
        return cls(
            plain.mean, plain.std, tuple(np.percentile(plain.distances(held_out), PERCENTILES).tolist())
        )

    def distances(self, features: Features) -> Float[np.ndarray, " scans"]:
        """Returns the root mean square of each scan's z-scores, which is about 1 for a training scan."""
        return np.sqrt(np.square((features - self.mean) / self.std).mean(axis=1, dtype=float))


@dataclass(frozen=True)
class InternalResults:
    """A model's results in its own cohort. Runs and model files store these fields by name."""

    split: str
    """"test", "cross-validation", or "validation", on which the threshold was chosen too."""
    scans: int
    patients: int | None
    classes: list[dict[str, Any]]
    """The `name`, `scans` and `patients` of each class and, with over two, its `sensitivity` if known."""
    scores: dict[str, dict[str, float | None]]
    """The `value`, `low` and `high` of each metric, with None for unknown."""
    unit: str = ""
    """That of the main metric."""

    @classmethod
    def of(
        cls,
        split: str,
        scores: Mapping[str, Draws],
        patients: np.ndarray,
        codes: np.ndarray,
        class_names: tuple[str, ...],
        unit: str = "",
        by_class: Mapping[str, Mapping[str, Draws]] | None = None,
    ) -> "InternalResults":
        """Summarises the draws of each metric, given each scored scan's patient and class."""
        classes: list[dict[str, Any]] = [
            {
                "name": name,
                "scans": int((codes == code).sum()),
                "patients": len(pd.unique(patients[codes == code])),
            }
            for code, name in enumerate(class_names)
        ]
        for name, draws in (by_class or {}).items():
            classes[class_names.index(name)]["sensitivity"] = as_interval(draws["sensitivity"])
        estimates = {name: as_interval(draws) for name, draws in scores.items()}
        return cls(split, len(patients), len(pd.unique(patients)), classes, estimates, unit)


def as_interval(draws: Draws) -> dict[str, float | None]:
    """Returns an estimate ready for JSON, which has neither NaN nor infinity."""
    return {name: value if np.isfinite(value) else None for name, value in estimate(draws)._asdict().items()}
