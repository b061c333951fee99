"""How predictions are scored: for what unit, in which subgroups, at what threshold, on how many resamples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.common.ranges import is_count
from octjax.errors import BadOption
from octjax.targets.base import POOLINGS, UNITS, Targets
from octjax.targets.calibration import Goal
from octjax.targets.kinds import Labels


@dataclass(frozen=True)
class Scoring:
    resamples: int
    seed: int
    unit: str = "scan"
    subgroups: tuple[str, ...] = ()
    pooling: str = "mean"

    def __post_init__(self) -> None:
        if not (is_count(self.resamples, 1) and is_count(self.seed, 0)):
            raise BadOption(
                f"resamples and seed are whole numbers, from 1 and from 0, unlike {self.resamples!r} and "
                f"{self.seed!r}."
            )
        for flag, value, choices in (("--unit", self.unit, UNITS), ("--pooling", self.pooling, POOLINGS)):
            if value not in choices:
                raise BadOption(f"{flag} is one of {', '.join(choices)}, not {value!r}.")
        if self.unit == "scan" and self.pooling != "mean":
            raise BadOption(
                f"--pooling {self.pooling} has nothing to pool. Add --unit visit, eye or patient."
            )

    @property
    def pooled_as(self) -> str:
        """The key of `Calibration.pooled` for this unit and pooling."""
        return f"{self.unit} {self.pooling}"


def choose_goal(sensitivity: float | None, specificity: float | None) -> Goal | None:
    """Returns what the user asks of the threshold, or None for the best balanced accuracy."""
    given = {"sensitivity": sensitivity, "specificity": specificity}
    goals = [Goal(metric, value) for metric, value in given.items() if value is not None]
    if len(goals) > 1:
        raise BadOption("One threshold cannot be set by both --sensitivity and --specificity. Give one.")
    for metric, value in goals:
        if not (isinstance(value, int | float) and 0 < value <= 1):
            raise BadOption(f"--{metric} is a share above 0 and up to 1, such as 0.9, not {value!r}.")
    return goals[0] if goals else None


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Reads a keyword that takes one name or several."""
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))


_KEYS = {
    "scan": [],
    "visit": ["patient_id", "eye", "day"],
    "eye": ["patient_id", "eye"],
    "patient": ["patient_id"],
}
_UNKNOWN = {"eye": "unknown eye", "day": "no scan time"}


@dataclass(frozen=True, eq=False)
class Units:
    rows: Int[np.ndarray, " scans"]
    """The scans that belong to a unit with a known truth."""
    index: Int[np.ndarray, " scans"]
    """The unit of each."""
    targets: Targets
    """The truth of each unit."""
    mixed: int
    """The number of units whose scans differ in their labels."""
    excluded: dict[str, int]
    """The number of scans that are in no unit, by reason."""

    @classmethod
    def gather(cls, scans: pd.DataFrame, labels: Labels, rows: np.ndarray, per: str) -> "Units":
        """Pools the labelled `rows`. A visit is one eye on one day or, if no eye is recorded, one patient."""
        if per == "scan":
            return cls(rows, np.arange(len(rows)), labels.targets[rows], 0, {})
        keys = [key for key in _KEYS[per] if key != "eye" or per == "eye" or scans["eye"].notna().any()]
        table, excluded = scans[keys].reset_index(drop=True).iloc[rows], {}
        for key in [key for key in keys if key in _UNKNOWN]:
            excluded[_UNKNOWN[key]] = int(table[key].isna().sum())
            table = table.dropna(subset=key)
        rows, index = table.index.to_numpy(), table.groupby(keys, sort=False).ngroup().to_numpy()
        targets = labels.target.pooling().targets(labels.targets[rows], index)
        known = np.asarray(~np.isnan(targets).all(axis=1))
        kept, differs = known[index], (labels.targets[rows] != targets[index]).any(axis=1)
        excluded[f"differing classes within one {per}"] = int((~kept).sum())
        renumbered, mixed = (known.cumsum() - 1)[index[kept]], len(np.unique(index[kept & differs]))
        excluded = {reason: count for reason, count in excluded.items() if count}
        return cls(rows[kept], renumbered, targets[known], mixed, excluded)

    @cached_property
    def first(self) -> Int[np.ndarray, " units"]:
        """Where each unit's first scan lies among `rows`."""
        return np.unique(self.index, return_index=True)[1]

    @property
    def reasons(self) -> str:
        return "; ".join(f"{reason}, {count:,}" for reason, count in self.excluded.items())
