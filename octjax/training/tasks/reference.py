"""What a model met and scored where it was made, for comparison with other cohorts. Nothing is per scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.inference.reference import PERCENTILES as PERCENTILES
from octjax.inference.reference import Features as Features
from octjax.inference.reference import FeatureStatistics as FeatureStatistics
from octjax.statistics import Draws, estimate


@dataclass(frozen=True)
class Inside:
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
    ) -> "Inside":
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
