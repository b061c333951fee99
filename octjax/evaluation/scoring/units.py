"""Gathers scans into the visits, eyes or patients that each get one result."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.errors import InputError, some
from octjax.targets.base import Targets
from octjax.targets.kinds import Labels
from octjax.targets.labels.classification import Classification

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
        targets = labels.target.pool_targets(labels.targets[rows], index)
        known = ~np.isnan(targets).all(axis=1)
        kept, differs = known[index], (labels.targets[rows] != targets[index]).any(axis=1)
        excluded[f"differing classes within one {per}"] = int((~kept).sum())
        renumbered, mixed = (known.cumsum() - 1)[index[kept]], len(np.unique(index[kept & differs]))
        excluded = {reason: count for reason, count in excluded.items() if count}
        return cls(rows[kept], renumbered, targets[known], mixed, excluded)

    @cached_property
    def first(self) -> Int[np.ndarray, " units"]:
        """Where each unit's first scan lies among `rows`."""
        return np.unique(self.index, return_index=True)[1]


def check_order(labels: Labels, units: Units, per: str, pooling: str) -> None:
    """Refuses to guess which class wins where a unit's scans differ, or whose score is to be the highest."""
    target = labels.target
    by_highest = pooling == "max" and len(target.class_names) == 2
    if isinstance(target, Classification) and not target.has_order and (units.mixed or by_highest):
        classes = list(target.source_classes)
        why = f"In {units.mixed:,} of {len(units.targets):,} {per}s, the scans differ in their class"
        raise InputError(
            f"{why if units.mixed else '--pooling max takes the scan that looks worst'}, and nothing says "
            f"which of {some(classes)} is the worse. Give their order with --grades MILDEST,...,WORST."
        )


def check_unit(labels: Labels, per: str) -> None:
    if per not in (units := labels.target.units):
        raise InputError(f"It cannot be scored for each {per}. Its --unit is {' or '.join(units)}.")
