"""How a model's predictions are scored: for what unit, in which subgroups, and on how many resamples."""

from collections.abc import Sequence
from dataclasses import dataclass

from octjax.common.ranges import is_count
from octjax.errors import InputError
from octjax.targets.base import POOLINGS, UNITS
from octjax.targets.calibration import Goal


@dataclass(frozen=True)
class Scoring:
    resamples: int
    seed: int
    unit: str = "scan"
    subgroups: tuple[str, ...] = ()
    pooling: str = "mean"

    def __post_init__(self) -> None:
        if not (is_count(self.resamples, 1) and is_count(self.seed, 0)):
            raise InputError(
                f"resamples and seed are whole numbers, from 1 and from 0, unlike {self.resamples!r} and "
                f"{self.seed!r}."
            )
        for flag, value, choices in (("--unit", self.unit, UNITS), ("--pooling", self.pooling, POOLINGS)):
            if value not in choices:
                raise InputError(f"{flag} is one of {', '.join(choices)}, not {value!r}.")
        if self.unit == "scan" and self.pooling != "mean":
            raise InputError(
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
        raise InputError("One threshold cannot be set by both --sensitivity and --specificity. Give one.")
    for metric, value in goals:
        if not (isinstance(value, int | float) and 0 < value <= 1):
            raise InputError(f"--{metric} is a share above 0 and up to 1, such as 0.9, not {value!r}.")
    return goals[0] if goals else None


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Reads a keyword that takes one name or several."""
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))
