"""Which labelled scans each probe trains and validates on. No encoder has a say in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.errors import InputError
from octjax.targets.kinds import Labels
from octjax.targets.units import Units
from octjax.training.config.evaluation_spec import Sampling

Rows = Int[np.ndarray, " rows"]
FEWEST_LABELS = 20
RUNGS = 7


@dataclass(frozen=True, eq=False)
class Subset:
    labels: int
    """The point on the curve of label efficiency that it belongs to. It counts scans, or units of them."""
    repeat: int
    train: Rows
    validation: Rows
    whole: bool = False
    """Whether its size would stay true if it learnt from both: it has every label, or counts both."""


def ladder(most: int) -> list[int]:
    """Returns seven geometric sizes from 20, rounded down to tens below 100 and to hundreds above."""
    sizes = np.geomspace(min(FEWEST_LABELS, most), most, RUNGS)[:-1].round(6)
    rounded = {int(size // unit * unit) for size in sizes for unit in [10 if size < 100 else 100]}
    return sorted({size for size in rounded if size >= FEWEST_LABELS} | {most})


def draw_subsets(
    labels: Labels, scans: pd.DataFrame, sampling: Sampling, seed: int, per: str = "scan"
) -> list[Subset]:
    """Returns a subset for each size, seed and fold. A seed's smaller subsets lie within its larger ones.

    Sizes count what `per` names, and a subset has all the scans of each such unit, shuffled.
    """
    if per == "scan":
        return _draw(labels, scans, sampling, seed, per)
    units = Units.gather(scans, labels, np.flatnonzero(labels.known), per)
    if units.excluded and not len(units.rows):
        raise InputError(
            f"No scan can be pooled for its {per} ({units.reasons}). Choose another --unit.", "no-unit"
        )
    of_units = replace(labels.take(units.rows[units.first]), targets=units.targets)
    drawn = _draw(of_units, scans.iloc[units.rows[units.first]], sampling, seed, per)
    check_validation(of_units, drawn, per)
    shuffled = np.random.default_rng(seed).permutation(len(units.rows))
    rows, index = units.rows[shuffled], units.index[shuffled]
    return [
        replace(one, train=rows[np.isin(index, one.train)], validation=rows[np.isin(index, one.validation)])
        for one in drawn
    ]


def _draw(labels: Labels, scans: pd.DataFrame, sampling: Sampling, seed: int, per: str) -> list[Subset]:
    pools = _folds(labels, scans, sampling.folds, seed) if sampling.folds else [_given(labels, scans)]
    for train, validation in pools:
        _check(labels, train, validation, per)
    share = sampling.validation_share
    available = max(len(train) + (len(validation) if share else 0) for train, validation in pools)
    most = min(sampling.max_size, available)
    sizes = ladder(most) if sampling.sizes is None else sampling.sizes or [available]

    subsets = []
    for number in range(sampling.seeds):
        for fold, pool in enumerate(pools):
            rng = np.random.default_rng([seed + number, fold])
            train, validation = (stratified_order(rows, labels.codes(rows), rng) for rows in pool)
            for size in sorted({min(size, available) for size in sizes}):
                spent = 0
                if share:  # where either pool runs out, the other makes up the budget
                    wanted = min(max(round(share * size), 2), size - 1)
                    spent = min(max(wanted, size - len(train)), len(validation))
                kept = validation[:spent] if share else validation
                repeat, whole = number * len(pools) + fold, bool(share) or size >= len(train)
                subsets.append(Subset(size, repeat, train[: size - spent], kept, whole))
    return subsets


def check_validation(labels: Labels, subsets: Sequence[Subset], per: str = "scan") -> None:
    """Refuses validation scans of one class, on which stopping, thresholds and risks mean nothing."""
    for subset in subsets if labels.target.class_names else ():
        if not labels.target.can_score(codes := labels.codes(subset.validation)):
            name = labels.target.class_names[codes[0]]
            raise InputError(
                f"All {len(subset.validation):,} validation {per}s are {name!r}. "
                f"Prepare the store with a larger val in --split or with --stratify {labels.task.label}, or "
                "use fewer folds.",
                "one-class",
            )


def stratified_order(rows: Rows, codes: Int[np.ndarray, " rows"], rng: np.random.Generator) -> Rows:
    """Returns a shuffle that opens with one scan of each class, and then keeps the classes in proportion."""
    order = rng.permutation(len(rows))
    by_class = pd.Series(codes[order]).groupby(codes[order])
    rank, count = by_class.cumcount().to_numpy(), by_class.transform("size").to_numpy()
    return rows[order][np.argsort(np.where(rank, (rank + 0.5) / count, 0), kind="stable")]


def deal_folds(
    labels: Labels, scans: pd.DataFrame, rows: Rows, folds: int, seed: int
) -> Int[np.ndarray, " rows"]:
    """Returns each row's fold. Groups of patients are sorted by their rarest class, and dealt in turn."""
    codes = labels.codes(rows)
    names, group = np.unique(scans["group_id"].to_numpy()[rows], return_inverse=True)
    rarity = np.bincount(codes).argsort(kind="stable").argsort()[codes]
    stratum = pd.Series(rarity).groupby(group).min().to_numpy()
    order = np.lexsort([np.random.default_rng(seed).random(len(names)), stratum])
    return (order.argsort() % folds)[group]


def _given(labels: Labels, scans: pd.DataFrame) -> tuple[Rows, Rows]:
    train, validation = (np.flatnonzero(labels.known & (scans["split"] == name)) for name in ("train", "val"))
    return train, validation


def _folds(labels: Labels, scans: pd.DataFrame, folds: int, seed: int) -> list[tuple[Rows, Rows]]:
    rows = np.flatnonzero(labels.known & (scans["split"] != "test"))
    fold = deal_folds(labels, scans, rows, folds, seed)
    return [(rows[fold != number], rows[fold == number]) for number in range(folds)]


def _check(labels: Labels, train: Rows, validation: Rows, per: str) -> None:
    varied = labels.target.can_score(labels.codes(train))
    if len(train) < 2 or not len(validation) or not varied:
        left_out = "".join(f"; {n:,} left out: {reason}" for reason, n in labels.excluded.items() if n)
        alike = ", all of one class," if len(train) > 1 and not varied else ""
        raise InputError(
            f"It has {len(train):,} labelled {per}s to train on{alike} and {len(validation):,} to validate on"
            f"{left_out}. Add labels, or prepare the store with another --split or with "
            f"--stratify {labels.task.label}.",
            "no-labels",
        )
