"""From the scores of single probes to tables: means, paired differences, and the labels needed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from octjax.statistics import Draws, Estimate, estimate, labels_to_match, mean_over_repeats
from octjax.targets.kinds import find_metric

CLINICAL = ("covariates", "combined")
"""The values of `training` in the rows that use clinical columns."""
_FROM_BASELINE = ("difference", "difference_low", "difference_high")
_FROM_VERSUS = ("versus_difference", "versus_low", "versus_high")


class Point(NamedTuple):
    """One point of one curve."""

    cohort: str  # "test", or the name of an outside one
    task: str
    encoder: str
    labels: int


@dataclass(frozen=True, eq=False)
class Trial:
    """One fitted model on one set of test scans."""

    point: Point
    member: int
    """The run's number among those with this encoder's name, which are its pretraining seeds."""
    repeat: int
    scores: dict[str, Draws]
    validation: float
    counts: dict[str, int]
    facts: dict[str, Any]
    """Columns that are the same for all trials of a point."""


class Comparison:
    def __init__(self, trials: Iterable[Trial], baseline: str, seed: int, versus: Mapping[str, str]) -> None:
        """Every encoder is set against the `baseline`, and those in `versus` against one more."""
        self.baseline, self.versus = baseline, versus
        self._trials: dict[Point, list[Trial]] = defaultdict(list)
        for trial in trials:
            self._trials[trial.point].append(trial)
        self._encoders = list(dict.fromkeys(point.encoder for point in self._trials))
        self._draws = {
            point: {metric: self._mean(group, metric, seed) for metric in group[0].scores}
            for point, group in self._trials.items()
        }

    def results(self, table: str = "results") -> pd.DataFrame:
        """Returns a row for each point and each metric of this table, with its paired differences."""
        rows = []
        for point, trials in self._trials.items():
            counts = {
                name: round(np.mean([trial.counts[name] for trial in trials])) for name in trials[0].counts
            }
            for number, (metric, draws) in enumerate(self._draws[point].items()):
                values = pd.Series([trial.scores[metric][0] for trial in trials])
                validation = np.nan if number else pd.Series([trial.validation for trial in trials]).mean()
                versus = self.versus.get(point.encoder, "")
                rows.append(
                    {**point._asdict(), "metric": metric, **estimate(draws)._asdict()}
                    | {"sd": values.std(), "baseline": self.baseline}
                    | dict(zip(_FROM_BASELINE, self._difference(point, self.baseline, metric), strict=True))
                    | {"validation": validation, "repeats": len(trials)}
                    | {"runs": len({trial.member for trial in trials}), **counts, **trials[0].facts}
                    | {"versus": versus}
                    | dict(zip(_FROM_VERSUS, self._difference(point, versus, metric), strict=True))
                )
        return _in_table(pd.DataFrame(rows), table)

    def repeats(self) -> pd.DataFrame:
        """Returns a row for each metric of each single model."""
        rows = pd.DataFrame(
            {**point._asdict(), "run": trial.member, "repeat": trial.repeat}
            | {"metric": metric, "value": draws[0], **trial.counts}
            for point, trials in self._trials.items()
            for trial in trials
            for metric, draws in trial.scores.items()
        )
        return _in_table(rows, "results")

    def differences(self) -> pd.DataFrame:
        """Returns each encoder's main metric minus each other's, on the same resamples."""
        rows = []
        for (cohort, task), curves in self._curves():
            for (name, curve), (versus, other) in permutations(curves.items(), 2):
                for labels in sorted(curve.keys() & other.keys()):
                    metric = next(iter(curve[labels]))
                    difference = estimate(curve[labels][metric] - other[labels][metric])
                    rows.append((cohort, task, name, labels, versus, metric, *difference))
        return pd.DataFrame(rows, columns=[*Point._fields, "versus", "metric", "difference", "low", "high"])

    def labels_needed(self) -> pd.DataFrame:
        """Returns the fewest labels with which each encoder matches the baseline's best, or infinity."""
        rows = []
        for (cohort, task), curves in self._curves():
            if not (other := curves.get(self.baseline)):
                continue
            metric = next(iter(other[min(other)]))
            sign = 1 if find_metric(metric).greater_is_better else -1
            better = {
                name: sign * np.stack([curve[size][metric] for size in sorted(curve)])
                for name, curve in curves.items()
            }
            target = better[self.baseline].max(axis=0)
            for name, curve in curves.items():
                if self._trials[Point(cohort, task, name, min(curve))][0].facts["training"] in CLINICAL:
                    continue  # these are fitted with the most labels alone
                needed = estimate(labels_to_match(np.array(sorted(curve)), better[name], target))
                rows.append((cohort, task, name, *needed, self.baseline, metric, sign * target[0]))
        return pd.DataFrame(rows, columns=[*Point._fields, "low", "high", "baseline", "metric", "target"])

    def _difference(self, point: Point, encoder: str, metric: str) -> Estimate:
        other = self._draws.get(point._replace(encoder=encoder))
        if other is None or encoder == point.encoder:
            return Estimate(np.nan, np.nan, np.nan)
        return estimate(self._draws[point][metric] - other[metric])

    def _curves(self) -> Iterator[tuple[tuple[str, str], dict[str, dict[int, dict[str, Draws]]]]]:
        curves: dict[tuple[str, str], Any] = defaultdict(lambda: defaultdict(dict))
        for point, draws in self._draws.items():
            curves[point.cohort, point.task][point.encoder][point.labels] = draws
        return iter(curves.items())

    def _mean(self, trials: list[Trial], metric: str, seed: int) -> Draws:
        """Encoders share their subsets, so repeats are resampled alike; their pretraining runs are not."""
        members = defaultdict(list)
        for trial in sorted(trials, key=lambda trial: trial.repeat):
            members[trial.member].append(trial.scores[metric])
        by_member = np.stack([mean_over_repeats(np.stack(draws), [seed, 1]) for draws in members.values()])
        return mean_over_repeats(by_member, [seed, 2, self._encoders.index(trials[0].point.encoder)])


def _in_table(rows: pd.DataFrame, table: str) -> pd.DataFrame:
    return rows[
        rows["metric"].isin([name for name in rows["metric"].unique() if find_metric(name).table == table])
    ]
