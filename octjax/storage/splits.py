"""Groups the scans that must share a split, and assigns the groups to train, val and test by a seed."""

import hashlib
import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from octjax.errors import BadOption, InputError
from octjax.storage.roles import label_choices, named_columns

SPLITS = ("train", "val", "test")
DEFAULT_SHARES = (70.0, 15.0, 15.0)
MAX_GRADES = 10
"""A numeric label with more values than this is a measurement, not a set of classes."""


def parse_shares(split: str | Sequence[float]) -> tuple[float, ...]:
    """Parses the shares of train, val and test from "70/15/15" or three numbers."""
    try:
        shares = tuple(map(float, split.split("/") if isinstance(split, str) else split))
    except ValueError:
        shares = ()
    if len(shares) != len(SPLITS) or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise BadOption(f"--split takes the shares of train, val and test, like 70/15/15, not {split!r}.")
    return shares


def is_measurement(label: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(label) and label.nunique() > MAX_GRADES


def join_groups(scans: pd.DataFrame) -> pd.Series:
    """Returns each scan's group. Scans that share a patient, a `group_id` or identical pixels are one group.

    A group takes the first of its names in sorted order, so that row order does not matter.
    """
    names = scans["group_id"].fillna(scans["patient_id"])
    keys = [scans["patient_id"], names, *([scans["pixel_hash"]] if "pixel_hash" in scans else [])]
    return names.groupby(components(keys)).transform("min")


def components(keys: Sequence[pd.Series]) -> np.ndarray:
    """Returns a number for each row. Rows that share any key, even through other rows, get the same one."""
    rows = pd.Series(np.arange(len(keys[0])), keys[0].index)
    # Each row is linked to the first with the same key, or to itself if its key is missing.
    first_rows = np.concatenate([rows.groupby(key).transform("min").fillna(rows) for key in keys]).astype(int)
    links = coo_array((np.ones(len(first_rows)), (np.tile(rows, len(keys)), first_rows)), (len(rows),) * 2)
    return connected_components(links, directed=False)[1]


def complete_splits(
    scans: pd.DataFrame, split: str | Sequence[float] | None, stratify: str | Sequence[str], seed: int
) -> pd.Series:
    """Keeps the given splits. A blank takes the split of its group, and groups without one are assigned."""
    names = stratified_by(stratify, ["site", "eye", *label_choices(scans)])
    splits = scans["split"].fillna(scans.groupby("group_id")["split"].transform("min"))
    if splits.notna().all():
        if names:
            raise BadOption("--stratify cannot change the source's own splits. Pass --split 70/15/15 too.")
        return splits
    shares = DEFAULT_SHARES if split in (None, "given") else parse_shares(split)
    return splits.fillna(assign_splits(scans[splits.isna()], shares, names, seed))


def stratified_by(stratify: str | Sequence[str], known: Sequence[str]) -> list[str]:
    """Returns the columns that `--stratify` names. It refuses any that is not `known`."""
    names = named_columns(stratify)
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"--stratify names {unknown[0]!r}, but the columns are {', '.join(known)}.", "unknown-column"
        )
    return names


def assign_splits(
    scans: pd.DataFrame, shares: Sequence[float] = DEFAULT_SHARES, stratify: Sequence[str] = (), seed: int = 0
) -> pd.Series:
    """Returns a split for each scan. A group stays together, and patients are divided as in `shares`.

    Groups are sorted by site, then by stratum, then by a seeded hash of their name, and dealt in that order
    to whichever split is furthest below its share. So every stratum, and the whole, is in proportion.
    """
    patients = scans.groupby("group_id")["patient_id"].nunique()
    keys = pd.DataFrame({column: strata(scans, column) for column in ("site", *stratify)})
    order = np.lexsort([_hashes(patients.index, seed), *keys.loc[patients.index].to_numpy().T[::-1]])
    dealt = _deal(patients.to_numpy()[order], np.divide(shares, sum(shares)))
    return scans["group_id"].map(pd.Series(np.array(SPLITS)[dealt], patients.index[order]))


def with_every_class(scans: pd.DataFrame, labels: Sequence[str], seed: int) -> pd.Series:
    """Returns the splits after swaps that put each class of these labels in both train and test.

    A swap is of two groups of one site, so the shares stay. A class of one group cannot be in both.
    """
    groups = scans.groupby("group_id")[["split", "site"]].first()
    groups = groups.iloc[np.argsort(_hashes(groups.index, seed))]
    classes = pd.get_dummies(scans[list(labels)], columns=list(labels)).groupby(scans["group_id"]).any()
    has = classes.loc[groups.index, classes.sum() > 1].to_numpy(int)
    splits, sites = groups["split"].to_numpy(copy=True), groups["site"].factorize()[0]
    for split, code in product(("test", "train"), has.sum(axis=0).argsort(kind="stable")):
        counts = {name: has[splits == name].sum(axis=0) for name in SPLITS}
        for giver in () if counts[split][code] else np.flatnonzero(has[:, code]):
            takers, source = np.flatnonzero((splits == split) & (sites == sites[giver])), splits[giver]
            moved = has[giver] - has[takers]
            harmless = (moved[:, counts[split] > 0] > -counts[split][counts[split] > 0]).all(axis=1)
            if source != "val":
                harmless &= (moved[:, counts[source] > 0] < counts[source][counts[source] > 0]).all(axis=1)
            if harmless.any():
                splits[[giver, takers[harmless.argmax()]]] = split, source
                break
    return scans["group_id"].map(pd.Series(splits, groups.index))


def deal_newcomers(
    scans: pd.DataFrame, shares: Sequence[float], stratify: Sequence[str], seed: int
) -> pd.Series:
    """Fills the blank splits, a group at a time, counting the patients that each split has already.

    A group goes to the split that is furthest below its share, summed over the whole cohort, the group's
    site, and its stratum at that site. One that counted only the last would fill train from small strata.
    """
    waiting = scans[scans["split"].isna()].groupby("group_id")["patient_id"].nunique()
    if waiting.empty:
        return scans["split"]
    keys = pd.DataFrame({column: strata(scans, column) for column in ("site", *stratify)})
    levels = [keys["site"] * 0, keys["site"], keys.groupby(list(keys)).ngroup()]
    placed = scans.dropna(subset="split").drop_duplicates(["patient_id", "split"])
    totals = np.zeros((len(levels), max(level.max() for level in levels) + 1, len(SPLITS)))
    for total, level in zip(totals, levels, strict=True):
        np.add.at(total, (level[placed["group_id"]], pd.Index(SPLITS).get_indexer(placed["split"])), 1)

    waiting = waiting.iloc[np.argsort(_hashes(waiting.index, seed))]
    fractions, dealt = np.divide(shares, sum(shares)), []
    for size, cells in zip(waiting, np.transpose([level[waiting.index] for level in levels]), strict=True):
        counts = totals[range(len(levels)), cells]
        shortfall = (fractions * (counts.sum(axis=1, keepdims=True) + size) - counts).sum(axis=0)
        dealt.append(np.where(fractions > 0, np.round(shortfall, 9), -np.inf).argmax())
        totals[range(len(levels)), cells, dealt[-1]] += size
    return scans["split"].fillna(scans["group_id"].map(pd.Series(np.array(SPLITS)[dealt], waiting.index)))


def _hashes(groups: pd.Index, seed: int) -> list[str]:
    return [hashlib.sha256(f"{seed}:{name}".encode()).hexdigest() for name in groups]


def strata(scans: pd.DataFrame, column: str) -> pd.Series:
    """Returns each group's stratum: the rank of its rarest value, since a split may miss rare classes."""
    values = scans[column]
    if is_measurement(values):
        values = pd.qcut(values.groupby(scans["group_id"]).transform("median"), 4, duplicates="drop")
    codes, classes = pd.factorize(values, sort=True)
    by_rarity = np.argsort(np.bincount(codes[codes >= 0], minlength=len(classes)), kind="stable")
    rank = np.append(np.argsort(by_rarity), len(classes))  # Unlabelled scans, code -1, come last.
    return pd.Series(rank[codes], scans.index).groupby(scans["group_id"]).min()


def _deal(sizes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(fractions))
    dealt = np.zeros(len(sizes), int)
    for position, size in enumerate(sizes):
        empty = (totals == 0) & (fractions > 0)
        # In a tiny cohort, the last groups go to the splits that have none.
        eligible = empty if len(sizes) - position <= empty.sum() else fractions > 0
        shortfall = np.round(fractions * (totals.sum() + size) - totals, 9)  # Ties must not hang on rounding.
        dealt[position] = np.where(eligible, shortfall, -np.inf).argmax()
        totals[dealt[position]] += size
    return dealt
