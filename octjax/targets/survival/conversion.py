"""Emre et al.'s classifier of conversion within a window, which leaves censored scans out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd

from octjax.errors import BadConfig
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.base import Targets
from octjax.targets.labels.classification import Binary
from octjax.targets.survival.follow_up import FollowUp, Forecast


class Conversion(Forecast, Binary):
    kind = "conversion"

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        if task.window_days is None or not task.window_days > 0 or task.censored not in ("drop", "negative"):
            raise BadConfig(
                "A conversion task needs window_days above 0, and censored as drop or negative, "
                f"not {task.window_days} and {task.censored!r}."
            )
        return super().resolve(replace(task, protocol="emre") if cls is Conversion else task, store)

    @property
    def class_names(self) -> tuple[str, ...]:
        return "does not convert", "converts"

    @property
    def definition(self) -> str:
        return (
            f"A scan is positive if its eye converts within {self.task.window_days:g} days. Only scans "
            f"before conversion{self.at_risk_clause} are used. Those of eyes that were followed for less "
            "than that without converting "
            f"{'are left out' if self.task.censored == 'drop' else 'count as negative'}, as in Emre et "
            "al.'s protocol. Its risks are right only if every eye was followed for the whole window."
        )

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        """A scan is positive where 0 < conversion - scan time ≤ the window."""
        follow_up, window_days = FollowUp.read(self.task, store), self.task.window_days
        until_conversion, followed = (x - follow_up.visits.day for x in (follow_up.event, follow_up.end))
        too_short = until_conversion.isna() & (followed < window_days) & (self.task.censored == "drop")
        kept, excluded = follow_up.kept({"followed for less than the window": too_short})
        return np.where(kept, until_conversion <= window_days, np.nan).astype(np.float32)[:, None], excluded

    def doubts(self, targets: Targets, patients: np.ndarray) -> list[str]:
        return []


def crossings(risks: Sequence[tuple[Task, pd.Series]]) -> Iterator[str]:
    """Yields a warning for each two windows of one event whose risks, indexed by scan, are out of order."""
    for (short, sooner), (long, later) in permutations(risks, 2):
        if short.label == long.label and 0 < (short.window_days or 0) < (long.window_days or 0):
            excess = (sooner - later).dropna()
            if crossed := int((excess > 0).sum()):
                yield (
                    f"For {crossed:,} of {len(excess):,} scans, the risk within {short.window_days:g} days "
                    f"is above that within {long.window_days:g}, as each window has a model of its own. "
                    f"With --label {short.label}@time, one model gives risks that never fall with time."
                )
