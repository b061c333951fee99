"""Gathers scans into visits, eyes or patients, and finds where each slice lies in its volume."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from octjax.storage.roles import source_slices
from octjax.storage.volumes import volume_codes
from octjax.targets.base import Targets
from octjax.targets.kinds import Labels

Index = Int[np.ndarray, " scans"]
"""Each scan's unit, counted from 0."""
_KEYS = {"visit": ["patient_id", "eye", "day"], "eye": ["patient_id", "eye"], "patient": ["patient_id"]}
_UNKNOWN = {"eye": "unknown eye", "day": "no scan time"}


@dataclass(frozen=True, eq=False)
class Units:
    rows: Int[np.ndarray, " scans"]
    """The scans that belong to a unit with a known truth."""
    index: Index
    targets: Targets
    """The truth of each unit."""
    mixed: int
    """The number of units whose scans differ in their labels."""
    excluded: dict[str, int]
    """The number of scans that are in no unit, by reason."""

    @classmethod
    def gather(cls, scans: pd.DataFrame, labels: Labels, rows: np.ndarray, per: str) -> "Units":
        """Pools the labelled `rows`.

        A visit is one eye on one day or, if no eye is recorded, one patient. If no scan has an eye, or none
        has a day, then each volume is a unit.
        """
        if per == "scan":
            return cls(rows, np.arange(len(rows)), labels.targets[rows], 0, {})
        table, excluded = _keys(scans, per).iloc[rows], {}
        for key in [key for key in table if key in _UNKNOWN]:
            if (recorded := scans[key].notna().any()) or (key, per) != ("eye", "visit"):
                lost = table[key].isna() & (table["volume"].isna() | recorded)
                table, excluded[_UNKNOWN[key]] = table[~lost], int(lost.sum())
        rows, index = table.index.to_numpy(), _numbered(table)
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

    def among(self, kept: Bool[np.ndarray, " scans"]) -> "Units":
        """Returns the same units with fewer scans, of which each must keep one."""
        return replace(self, rows=self.rows[kept], index=self.index[kept])

    @property
    def reasons(self) -> str:
        return "; ".join(f"{reason}, {count:,}" for reason, count in self.excluded.items())


def whole_units(labels: Labels, scans: pd.DataFrame, per: str) -> Labels:
    """Gives a unit's truth to those of its scans that have no label, as a model reads all of them."""
    if per == "scan" or labels.known.all():
        return labels
    units, index = (
        Units.gather(scans, labels, np.flatnonzero(labels.known), per),
        group_scans(scans, np.arange(len(scans)), per),
    )
    truths = np.full((index.max() + 1, labels.targets.shape[1]), np.nan, labels.targets.dtype)
    truths[index[units.rows]] = units.targets[units.index]
    whole = replace(labels, targets=np.where(labels.known[:, None], labels.targets, truths[index]))
    if whole.known.sum() == labels.known.sum():
        return labels
    reasons = " or ".join(reason for reason, count in labels.excluded.items() if count)
    return replace(whole, excluded={reasons: int((~whole.known).sum())})


def is_of_volumes(labels: Labels, scans: pd.DataFrame) -> bool:
    """Whether there are volumes of three slices or more, and each one's slices all have its label."""
    volumes = _volumes(scans)[labels.known]
    if "visit" not in labels.target.pooling().units or not volumes.value_counts().ge(3).any():
        return False
    return bool(
        pd.DataFrame(labels.targets[labels.known]).groupby(volumes.to_numpy()).nunique().le(1).all(axis=None)
    )


def group_scans(scans: pd.DataFrame, rows: np.ndarray, per: str) -> Index:
    """Returns the unit of each of these rows. It needs no labels, and leaves no scan out."""
    return _numbered(_keys(scans, per).iloc[rows])


def by_size(index: Index, most_scans: int = 4_096) -> Iterator[Int[np.ndarray, "units slices"]]:
    """Yields the places of the units' scans, in blocks of units that have equally many."""
    order, sizes = np.argsort(index, kind="stable"), np.bincount(index)
    starts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 0]):
        block, at_once = starts[sizes == size], max(most_scans // size, 1)
        yield from (
            order[block[n : n + at_once, None] + np.arange(size)] for n in range(0, len(block), at_once)
        )


def slice_positions(scans: pd.DataFrame) -> Float[np.ndarray, " scans"]:
    """Returns each scan's place in its volume, from −1 at the superior end to 1. It is 0 if unknown.

    A volume that does not say where it starts is taken to start at the superior end.
    """
    scans = scans.reset_index(drop=True)
    given = scans.reindex(columns=["volume_place", "volume_slices", "first_slice"])
    listed = source_slices(scans).groupby(volume_codes(scans))
    stated = given["volume_place"].astype(float) / (given["volume_slices"].astype(float) - 1)
    share = stated.fillna((listed.rank(method="dense") - 1) / (listed.transform("nunique") - 1))
    positions = (2 * share.fillna(0.5) - 1).to_numpy(np.float32)
    return np.where(given["first_slice"].eq("inferior"), -positions, positions)


def is_central(scans: pd.DataFrame) -> Bool[np.ndarray, " scans"]:
    """Marks the middle slice of each volume, as `prepare` does, and the middle one of a visit's others."""
    table = _keys(scans, "visit").assign(volume=_volumes(scans))
    slices = source_slices(scans).fillna(0).reset_index(drop=True).groupby(_numbered(table))
    return (slices.rank(method="first") == slices.transform("size") // 2 + 1).to_numpy()


def _keys(scans: pd.DataFrame, per: str) -> pd.DataFrame:
    """Returns the columns in which a unit's scans agree. A volume stands in for an unknown eye or day."""
    table = scans[_KEYS[per]].reset_index(drop=True)
    unclear = table.isna().any(axis="columns")
    return table.assign(volume=_volumes(scans).where(unclear) if unclear.any() else np.nan)


def _volumes(scans: pd.DataFrame) -> pd.Series:
    """Numbers the volumes of which several slices are listed."""
    codes = volume_codes(scans.reset_index(drop=True))
    return codes[codes.duplicated(keep=False)].reindex(range(len(scans)))


def _numbered(table: pd.DataFrame) -> Index:
    return table.groupby(list(table), sort=False, dropna=False).ngroup().to_numpy()
