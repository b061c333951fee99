"""How predictions are scored: for what unit, in which subgroups, at what threshold, on how many resamples."""

from collections.abc import Sequence
from dataclasses import dataclass

from octjax.common.ranges import is_count
from octjax.errors import BadOption
from octjax.targets.base import POOLINGS, UNITS
from octjax.targets.calibration import Goal

AUTO = "auto"


@dataclass(frozen=True)
class Scoring:
    resamples: int
    seed: int
    unit: str = "scan"
    subgroups: tuple[str, ...] = ()
    pooling: str = AUTO

    def __post_init__(self) -> None:
        if not (is_count(self.resamples, 1) and is_count(self.seed, 0)):
            raise BadOption(
                f"resamples and seed are whole numbers, from 1 and from 0, unlike {self.resamples!r} and "
                f"{self.seed!r}."
            )
        poolings = (AUTO, *POOLINGS)
        for flag, value, choices in (("--unit", self.unit, UNITS), ("--pooling", self.pooling, poolings)):
            if value not in choices:
                raise BadOption(f"{flag} is one of {', '.join(choices)}, not {value!r}.")
        if self.unit == "scan" and self.pooling not in (AUTO, "mean"):
            raise BadOption(
                f"--pooling {self.pooling} has nothing to pool. Add --unit visit, eye or patient."
            )

    def methods(self, possible: Sequence[str] = POOLINGS) -> Sequence[str]:
        """Returns the pooling that was asked for if it is `possible`, or else all of those to choose from."""
        return [self.pooling] if self.pooling in possible else possible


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
