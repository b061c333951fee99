"""Scores predictions by group, with intervals over patients, into one table.

The table has a row for each group and metric: the group's columns, then `metric`, `value`, `low` and `high`.
One more column, `draws`, keeps the score on every resample, from which means and paired differences get their
intervals. `Run.write_table` leaves that column out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.metrics import Weights
from octjax.statistics import Estimate, estimate, mean_over_repeats, patient_weights
from octjax.targets.base import Predictions
from octjax.targets.kinds import Labels

FEWEST_TO_SHOW = 5
"""The scores of fewer patients would be nearly their own results, and would give their diagnoses away."""
DIFFERENCE = ["difference", "difference_low", "difference_high"]

Members = np.ndarray | slice
EVERYONE = slice(None)


@dataclass(frozen=True, eq=False)
class Group:
    """Cases that get one score. A case is a scan, or the visit, eye or patient that pools several.

    Every model that is scored on a group meets the same resamples, so differences between models are paired.
    """

    members: Members
    """Which of the predictions are its own."""
    patients: Int[np.ndarray, " members"]
    weights: Weights
    columns: Mapping[str, Any] = field(default_factory=dict)
    """What names it and counts it in the table."""
    withheld: bool = False
    """If true, its scores are left blank."""

    @classmethod
    def of(
        cls, patients: np.ndarray, resamples: int, seed: int, members: Members = EVERYONE, **columns: Any
    ) -> "Group":
        """Resamples the patients of the `members`, given the patient of every prediction."""
        own = patients[members]
        return cls(members, own, patient_weights(own, resamples, seed), columns)


Measure = Callable[[Group], Iterable[Mapping[str, Any]]]
"""Gives a group's rows, each with a `metric`, its `draws` under the group's weights and any more columns."""


def score(measure: Measure, groups: Iterable[Group]) -> pd.DataFrame:
    """Returns the table of what `measure` finds in each group."""
    rows = []
    for group in groups:
        for row in measure(group):
            draws = np.nan * row["draws"] if group.withheld else row["draws"]
            rows.append({**group.columns, **row, "draws": draws})
    return with_intervals(pd.DataFrame(rows, columns=None if rows else ["metric", "draws"]))


def score_predictions(labels: Labels, predictions: Predictions, groups: Iterable[Group]) -> pd.DataFrame:
    """Scores a model of a label by each of its kind's metrics, with the main one first."""
    return score(lambda one: by_metric(labels.scores(predictions.take(one.members), one.weights)), groups)


def by_metric(draws: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    return [{"metric": metric, "draws": one} for metric, one in draws.items()]


def estimates(table: pd.DataFrame) -> dict[str, Estimate]:
    """Returns one model's scores in one group, by metric."""
    return {
        row["metric"]: Estimate(row["value"], row["low"], row["high"]) for row in table.to_dict("records")
    }


def mean_by(table: pd.DataFrame, keys: Sequence[str], stream: list[int]) -> pd.DataFrame:
    """Averages the rows that agree in `keys`, which are repeats, and keeps the first one's other columns.

    The intervals cover the choice of repeats too. Means with the same `stream` of random numbers stay paired.
    """
    draws = table["draws"].to_numpy()
    numbers = table.groupby(list(keys), sort=False).ngroup().to_numpy()
    repeats = [np.flatnonzero(numbers == number) for number in range(numbers.max() + 1)]
    means = [mean_over_repeats(np.stack(list(draws[rows])), stream) for rows in repeats]
    return with_intervals(table.iloc[[rows[0] for rows in repeats]].assign(draws=means))


def subtract(table: pd.DataFrame, others: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Returns each row minus the one of `others` with the same `keys`, as the columns `DIFFERENCE`.

    The two must have been scored on the same resamples. A row that has no partner is blank.
    """
    partners = table[list(keys)].merge(others[[*keys, "draws"]], "left", on=list(keys), validate="m:1")
    found = [estimate(own - other) for own, other in zip(table["draws"], partners["draws"], strict=True)]
    return pd.DataFrame(found, table.index, DIFFERENCE, float)


def with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Sets `value`, `low` and `high` from `draws`. They follow `metric`."""
    table = table.drop(columns=list(Estimate._fields), errors="ignore").reset_index(drop=True)
    found = pd.DataFrame(map(estimate, table["draws"]), columns=Estimate._fields, dtype=float)
    after = list(table).index("metric") + 1
    return pd.concat([table.iloc[:, :after], found, table.iloc[:, after:]], axis=1)
