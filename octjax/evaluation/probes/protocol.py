"""The part of an evaluation that is the same for every encoder: labels, subsets, folds and test scans."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from octjax.errors import InputError
from octjax.evaluation.few_labels import BY_SPLITS, Testing, was_chosen
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.renaming import Renames
from octjax.evaluation.scoring.subgroups import column_of
from octjax.evaluation.scoring.test_sets import TestSet, check_geometry
from octjax.inference.pooling import Pooler
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE
from octjax.storage.task import Task
from octjax.targets.codes import decoded
from octjax.targets.kinds import Labels, read_labels
from octjax.targets.units import group_scans, whole_units
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.tasks.subsets import Rows, Subset, check_validation, deal_folds, draw_subsets, ladder

VALIDATION_FOLDS = 5
"""Of the patients that a fold does not test, one in so many validates."""
MOST_UNLABELLED = 5_000
_CHOSEN = "The training split's labels were chosen, so the random ones set risks and thresholds, if they can."
_POOR_VALIDATION = (
    "{}: val has too few labels to validate on, or lacks a class, so training patients validate too, and "
    "help to set any threshold. `octjax select --count 0 --random N` draws more to label."
)


@dataclass(frozen=True, eq=False)
class Fold:
    test: Rows
    others: Rows
    subsets: list[Subset]
    """Drawn from the `others`. Every fold of one deal has the same sizes and repeats, in the same order."""


@dataclass(frozen=True, eq=False)
class Protocol:
    name: str
    labels: Labels
    subsets: list[Subset]
    """Under cross-validation these are drawn from all patients, and are tested only on outside cohorts."""
    test_sets: dict[str, TestSet]
    """By cohort."""
    deals: list[list[Fold]]
    """Under cross-validation, the folds of each seed."""
    unlabelled: Rows = field(default_factory=lambda: np.zeros(0, int))
    """The training scans whose features any probe may use. None of their patients is tested or validates."""
    random: np.ndarray | None = None
    """If `select` chose the training split's labels, it marks the scans outside that split."""
    note: str = ""

    @classmethod
    def plan(
        cls,
        name: str,
        task: Task,
        stores: Mapping[str, Store],
        sampling: Sampling,
        scoring: Scoring,
        testing: Testing = BY_SPLITS,
        renames: Renames | None = None,
        named: bool = False,
    ) -> "Protocol":
        """Plans the fitting and the testing of a resolved task. `named` says a user chose its sides."""
        stores = {cohort: decoded(store, task.codes) for cohort, store in stores.items()}
        store, seed, per = stores.pop(INSIDE), scoring.seed, scoring.unit
        with naming_task(name):
            labels, scans = read_labels(task, store), store.scans
            if per != "scan":  # Units are learnt from too, so the truth of all of them must be clear.
                everyone = TestSet.of(name, INSIDE, store, labels, np.flatnonzero(labels.known), scoring)
                if not named:
                    everyone.check_order()
                labels = whole_units(labels, scans, per)
            random = scans["split"].ne("train").to_numpy() if was_chosen(scans, labels.known) else None
            if random is not None and not labels.known[random].any():
                raise InputError(
                    "All of its labels were chosen, and so they would bias a threshold and a score. Label "
                    f"random scans too, from `octjax select --count 0 --random 15 --label {task.label}`.",
                    "no-labels",
                )
            testing = testing._replace(keep_train=testing.keep_train or random is not None)
            rows = np.flatnonzero(labels.known & scans["split"].isin(testing.splits))
            deals = plan_folds(labels, scans, sampling, testing, seed, per) if testing.folds else []
            others = np.flatnonzero(labels.known & (scans["split"].ne("test") | bool(deals)))
            validation, note = others[scans["split"].iloc[others] == "val"], "" if random is None else _CHOSEN
            if deals:
                scans = _with_validation(labels, scans, others, seed, testing.keep_train)
            elif testing.few and labels.can_score(others) and not labels.can_score(validation):
                scans = _with_validation(labels, scans, others, seed, keep_train=False)
                note = _POOR_VALIDATION.format(name)
            subsets = draw_subsets(labels, scans, sampling, seed, per)
            check_validation(labels, subsets + [x for deal in deals for fold in deal for x in fold.subsets])
            own = TestSet.of(name, INSIDE, store, labels, rows, scoring)
            test_sets = {INSIDE: replace(own, folds=_fold_numbers(deals, own.rows)) if deals else own}
            for cohort, other in stores.items():
                check_geometry(labels, store.images.shape[1:3], store.surfaces, other, "Each probe")
                present = tuple(x for x in scoring.subgroups if column_of(x) in other.scans)
                narrowed = replace(scoring, subgroups=present)
                tested = TestSet.outside(name, cohort, other, task, narrowed, renames or {}, whole=True)
                test_sets[cohort] = replace(tested, scoring=scoring)  # so that it tells of those it lacks
            for one in () if named else test_sets.values():
                one.check_order()
            if per != "scan":
                train = max(subsets, key=lambda subset: subset.labels).train
                usual = Pooler.for_training(store, per, "mean", group_scans(scans, train, per))
                test_sets = {cohort: one.met_by(usual) for cohort, one in test_sets.items()}
        return cls(name, labels, subsets, test_sets, deals, random=random, note=note)

    def with_unlabelled(self) -> "Protocol":
        """Lets probes of single scans' classes use the training scans, except those of another class."""
        scans, task = self.test_sets[INSIDE].store.scans, self.task
        if self.scoring.unit != "scan" or not self.is_of_classes:
            return self
        judging = np.concatenate([self.test_sets[INSIDE].rows, *(x.validation for x in self.all_subsets)])
        groups = scans["group_id"]
        free = ~groups.isin(groups[scans["split"].ne("train")]) & ~groups.isin(
            groups.iloc[np.unique(judging)]
        )
        rows = np.flatnonzero(
            free & (self.labels.known | scans.reindex(columns=[task.label])[task.label].isna())
        )
        drawn = np.random.default_rng(self.scoring.seed).permutation(rows)[:MOST_UNLABELLED]
        return replace(self, unlabelled=np.sort(drawn))

    def among(self, scans: Mapping[str, np.ndarray]) -> "Protocol":
        """Returns the same protocol on only the marked scans of each cohort. Each unit must keep one."""

        def narrowed(subsets: Sequence[Subset]) -> list[Subset]:
            return [
                replace(
                    x,
                    train=x.train[scans[INSIDE][x.train]],
                    validation=x.validation[scans[INSIDE][x.validation]],
                )
                for x in subsets
            ]

        deals = [[replace(fold, subsets=narrowed(fold.subsets)) for fold in deal] for deal in self.deals]
        test_sets = {cohort: one.among(scans[cohort]) for cohort, one in self.test_sets.items()}
        return replace(self, subsets=narrowed(self.subsets), test_sets=test_sets, deals=deals)

    @property
    def task(self) -> Task:
        return self.labels.task

    @property
    def is_of_classes(self) -> bool:
        return self.labels.target.predicts_classes and not self.task.is_forecast

    @property
    def scoring(self) -> Scoring:
        return self.test_sets[INSIDE].scoring

    @property
    def folds(self) -> list[Fold]:
        return [fold for deal in self.deals for fold in deal]

    @property
    def largest_subset(self) -> Subset:
        """The first subset with the most labels. Its probe is kept for `predict`."""
        return max(self.subsets, key=lambda subset: subset.labels)

    @property
    def all_subsets(self) -> list[Subset]:
        return [*self.subsets, *(subset for fold in self.folds for subset in fold.subsets)]

    @property
    def learnt_from(self) -> Rows:
        """The rows on which any of its probes trains or validates, with or without labels."""
        labelled = [rows for one in self.all_subsets for rows in (one.train, one.validation)]
        return np.unique(np.concatenate([self.unlabelled, *labelled]))

    def models(self, only_largest: bool = False) -> Iterator[tuple[TestSet, tuple[Subset, ...], bool]]:
        """Yields each test to make: its test set, a subset for each fold, and whether it is the saved one."""
        by_fold = [x for deal in self.deals for x in zip(*(fold.subsets for fold in deal), strict=True)]
        for cohort, test_set in self.test_sets.items():
            models = by_fold if by_fold and cohort == INSIDE else [(subset,) for subset in self.subsets]
            largest = max(models, key=lambda subsets: subsets[0].labels)
            for subsets in models:
                if not only_largest or subsets[0].labels == largest[0].labels:
                    yield test_set, subsets, subsets is largest

    def needed(self, only_largest: bool = False) -> list[Subset]:
        """Returns the subsets of those tests, and the one whose probe is saved."""
        tested = (subset for _, subsets, _ in self.models(only_largest) for subset in subsets)
        return list(dict.fromkeys([self.largest_subset, *tested]))


@contextmanager
def naming_task(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Task {name}: {error}", error.code) from None


def plan_folds(
    labels: Labels, scans: pd.DataFrame, sampling: Sampling, testing: Testing, seed: int, per: str = "scan"
) -> list[list[Fold]]:
    """Deals the labelled scans of the tested splits into folds of patients, for each seed."""
    rows, count = np.flatnonzero(labels.known), testing.folds
    tested = scans["split"].iloc[rows].isin(testing.splits).to_numpy()
    if not testing.few:  # With few labels, a rare class is tested in the folds that have it.
        _check_groups(labels, scans, rows[tested], count)
    deals = np.full((sampling.seeds, len(rows)), -1)
    deals[:, tested] = [deal_folds(labels, scans, rows[tested], count, seed + n) for n in range(len(deals))]
    parts = [
        (rows[fold == k], rows[fold != k], deal) for deal, fold in enumerate(deals) for k in range(count)
    ]
    tables = [
        _with_validation(labels, scans, others, seed + deal, testing.keep_train) for _, others, deal in parts
    ]

    # Folds differ a little in their number of labels, so a size that some cannot fill is all that each has.
    whole = replace(sampling, sizes=(), seeds=1)
    fewest = min(draw_subsets(labels, table, whole, seed, per)[0].labels for table in tables)
    if sampling.sizes is None:
        wanted = [*ladder(min(sampling.max_size, fewest))[:-1], sampling.max_size]
    else:
        wanted = list(sampling.sizes or [len(rows)])
    sampling = replace(sampling, sizes=tuple(size if size < fewest else max(wanted) for size in wanted))
    by_fold = [
        draw_subsets(labels, table, replace(sampling, seeds=1), seed + deal, per)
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
        folds.append(Fold(test, others, numbered))
    return [folds[start : start + count] for start in range(0, len(folds), count)]


def _fold_numbers(deals: Sequence[Sequence[Fold]], rows: Rows) -> np.ndarray:
    """Returns repeats × rows: the fold that tests each of these rows in each repeat."""
    by_deal = [np.argmax([np.isin(rows, fold.test) for fold in deal], axis=0) for deal in deals]
    return np.repeat(by_deal, 1 + max(subset.repeat for subset in deals[0][0].subsets), axis=0)


def _with_validation(
    labels: Labels, scans: pd.DataFrame, rows: Rows, seed: int, keep_train: bool
) -> pd.DataFrame:
    """Returns a table in which these rows are split anew into train and val, and all others are test.

    With `keep_train`, those outside the training split are the ones to validate, if they can be scored.
    """
    split, trains = np.full(len(scans), "test", object), scans["split"].iloc[rows].eq("train").to_numpy()
    if not (keep_train and labels.can_score(rows[~trains])):
        trains = deal_folds(labels, scans, rows, VALIDATION_FOLDS, seed) > 0
    split[rows] = np.where(trains, "train", "val")
    return scans.assign(split=split)


def _check_groups(labels: Labels, scans: pd.DataFrame, rows: Rows, count: int) -> None:
    groups = scans["group_id"].iloc[rows].groupby(labels.codes(rows)).nunique()
    if not len(groups) or groups.min() < count:
        names = labels.target.class_names
        whose = f"the class {names[groups.idxmin()]!r}" if names and len(groups) else "its label"
        raise InputError(
            f"Each of {count} folds must test a patient with {whose}, but there are only "
            f"{min(groups, default=0)}, with those of one group_id or with identical scans counted once. "
            "Use fewer folds, or join or leave out rare classes with --label COLUMN=A,B:C.",
            "few-patients",
        )
