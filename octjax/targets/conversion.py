"""Conversion within a window (Emre et al.): which scans are positive, negative, or left out."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from octjax.data.store import Store
from octjax.errors import InputError
from octjax.targets.base import Targets
from octjax.targets.classification import Binary
from octjax.targets.follow_up import Forecast
from octjax.targets.task import Task


class Conversion(Forecast, Binary):
    kind = "conversion"

    @property
    def class_names(self) -> tuple[str, ...]:
        return "does not convert", "converts"

    @property
    def definition(self) -> str:
        return (
            f"A scan is positive if its eye converts within {self.task.window_days:g} days. Only scans "
            f"before conversion{self.at_risk_clause} are used. Those of eyes that were followed for less "
            "than that without converting "
            f"{'are left out' if self.task.censored == 'drop' else 'count as negative'}."
        )

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        """A scan is positive where 0 < conversion - scan time ≤ the window."""
        window_days, censored = self.task.window_days, self.task.censored
        if window_days is None or not window_days > 0 or censored not in ("drop", "negative"):
            raise InputError(
                "A conversion task needs window_days above 0, and censored as drop or negative, "
                f"not {window_days} and {censored!r}."
            )
        until_conversion, followed, _ = follow_up = self.follow_up(store)
        too_short = until_conversion.isna() & (followed < window_days) & (censored == "drop")
        kept, excluded = follow_up.kept({"followed for less than the window": too_short})
        return np.where(kept, until_conversion <= window_days, np.nan).astype(np.float32)[:, None], excluded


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
