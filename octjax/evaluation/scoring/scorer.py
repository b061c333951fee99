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

FEWEST_TEST_PATIENTS = 30
"""With fewer patients, in all or in a class, a score is called unsteady."""
FEWEST_TO_SHOW = 5
"""The scores of fewer patients would be nearly their own results, and would give their diagnoses away."""
DIFFERENCE = ["difference", "difference_low", "difference_high"]

Members = Any
"""A mask, a list of places, or `EVERYONE`."""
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
            found = {"metric": row["metric"], **estimate(draws)._asdict()}
            rows.append({**group.columns, **found, **row, "draws": draws})
    return pd.DataFrame(rows, columns=None if rows else ["metric", *Estimate._fields, "draws"])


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


def mean_over(table: pd.DataFrame, repeat: str, keys: Sequence[str], stream: list[int]) -> pd.DataFrame:
    """Averages the rows that agree in `keys` over the column `repeat`, and keeps the first's other columns.

    The intervals cover the choice of repeats too. Means with the same `stream` of random numbers stay paired.
    """
    numbers = table.groupby(list(keys), sort=False).ngroup().to_numpy()
    ordered = table["draws"].to_numpy()[np.lexsort([table[repeat], numbers])]
    _, first, sizes = np.unique(numbers, return_index=True, return_counts=True)
    means = [mean_over_repeats(np.stack(list(x)), stream) for x in np.split(ordered, sizes.cumsum()[:-1])]
    found = _intervals(means, Estimate._fields)
    return table.iloc[first].reset_index(drop=True).assign(draws=means, **found).drop(columns=repeat)


def subtract(table: pd.DataFrame, others: pd.DataFrame, names: Sequence[str] = DIFFERENCE) -> pd.DataFrame:
    """Sets each row against each of `others` that agrees in all columns that both have, apart from `draws`.

    The difference and its interval get these `names`, and are blank in a row without a partner. Both tables
    must come from the same resamples.
    """
    pairs = table.merge(others.rename(columns={"draws": "partner"}), "left")
    return pairs.join(_intervals(pairs["draws"] - pairs.pop("partner"), names))


def ordered_by(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Sorts the rows by these columns, with each one's values in the order in which they first appear."""
    return table.sort_values(keys, key=lambda one: pd.Series(one.factorize()[0]), ignore_index=True)


def _intervals(draws: Iterable[np.ndarray], names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(map(estimate, draws), columns=list(names), dtype=float)
