"""Deals a store's patients into folds, so that each is tested once, by a model that never met them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.common.ranges import is_count
from octjax.errors import InputError
from octjax.targets.kinds import Labels
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.tasks.subsets import Rows, Subset, deal_folds, draw_subsets, ladder

VALIDATION_FOLDS = 5
"""Of the patients that a fold does not test, one in so many validates."""


@dataclass(frozen=True, eq=False)
class Fold:
    test: Rows
    others: Rows
    subsets: list[Subset]
    """Drawn from the `others`. Every fold of one deal has the same sizes and repeats, in the same order."""
    deal: int


def check_folds(count: int) -> None:
    if count != 0 and not is_count(count, 2):
        raise InputError(f"--cross-validate takes a number of folds, 2 or more, not {count!r}.")


def plan_folds(labels: Labels, scans: pd.DataFrame, sampling: Sampling, count: int, seed: int) -> list[Fold]:
    """Returns `count` folds of all the labelled scans, whatever their splits, dealt anew for each seed."""
    rows = np.flatnonzero(labels.known)
    _check_groups(labels, scans, rows, count)
    deals = [deal_folds(labels, scans, rows, count, seed + deal) for deal in range(sampling.seeds)]
    parts = [
        (rows[fold == k], rows[fold != k], deal) for deal, fold in enumerate(deals) for k in range(count)
    ]
    tables = [with_validation(labels, scans, others, seed + deal) for _, others, deal in parts]

    # Folds differ a little in their number of labels, so a size that some cannot fill is all that each has.
    whole = replace(sampling, sizes=(), seeds=1)
    fewest = min(draw_subsets(labels, table, whole, seed)[0].labels for table in tables)
    if sampling.sizes is None:
        wanted = [*ladder(min(sampling.max_size, fewest))[:-1], sampling.max_size]
    else:
        wanted = list(sampling.sizes or [len(rows)])
    sampling = replace(sampling, sizes=tuple(size if size < fewest else max(wanted) for size in wanted))
    by_fold = [
        draw_subsets(labels, table, replace(sampling, seeds=1), seed + deal)
        for table, (*_, deal) in zip(tables, parts, strict=True)
    ]
    sizes = np.mean([[subset.labels for subset in subsets] for subsets in by_fold], axis=0).round()
    folds = []
    for (test, others, deal), subsets in zip(parts, by_fold, strict=True):
        earlier = deal * max(sampling.folds, 1)
        numbered = [
            replace(subset, labels=int(size), repeat=earlier + subset.repeat)
            for subset, size in zip(subsets, sizes, strict=True)
        ]
        folds.append(Fold(test, others, numbered, deal))
    return folds


def fold_numbers(folds: Sequence[Fold], scans: int) -> Int[np.ndarray, "repeats scans"]:
    """Returns the fold that tests each scan in each repeat. Without folds, it is one row of zeros."""
    numbers = np.zeros(
        (1 + max((one.repeat for fold in folds for one in fold.subsets), default=0), scans), int
    )
    for _, dealt in groupby(folds, lambda fold: fold.deal):
        for number, fold in enumerate(dealt):
            numbers[np.ix_(np.array([subset.repeat for subset in fold.subsets]), fold.test)] = number
    return numbers


def with_validation(labels: Labels, scans: pd.DataFrame, rows: Rows, seed: int) -> pd.DataFrame:
    """Returns a table in which these rows are split anew into train and val, and all others are test."""
    split = np.full(len(scans), "test", object)
    split[rows] = np.where(deal_folds(labels, scans, rows, VALIDATION_FOLDS, seed) == 0, "val", "train")
    return scans[["group_id"]].assign(split=split)


def _check_groups(labels: Labels, scans: pd.DataFrame, rows: Rows, count: int) -> None:
    groups = scans["group_id"].iloc[rows].groupby(labels.codes(rows)).nunique()
    if not len(groups) or groups.min() < count:
        names = labels.target.class_names
        whose = f"the class {names[groups.idxmin()]!r}" if names and len(groups) else "its label"
        raise InputError(
            f"Each of {count} folds must test a patient with {whose}, but there are only "
            f"{min(groups, default=0)}, with those of one group_id or with identical scans counted once. "
            "Use fewer folds, or join or leave out rare classes with --label COLUMN=A,B:C."
        )
