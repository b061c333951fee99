"""The part of an evaluation that is the same for every encoder: labels, subsets and test scans."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import InputError, some
from octjax.evaluation.probes.cross_validation import Fold, fold_numbers, plan_folds, with_validation
from octjax.evaluation.scoring.flow import describe_flow, describe_scored
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.renaming import (
    Renames,
    renamed,
    renames_by_task,
    their_classes,
    unmatched_warning,
)
from octjax.evaluation.scoring.subgroups import column_of, group_units
from octjax.evaluation.scoring.test_sets import TestSet
from octjax.evaluation.scoring.units import Units, check_order, check_unit
from octjax.storage.learnt_from import has_no_patient, identities
from octjax.storage.splits import SPLITS
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.targets.codes import check_codes, decoded
from octjax.targets.kinds import Labels, check_label, read_labels
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.tasks.subsets import Subset, check_validation, draw_subsets

INSIDE, OUTSIDE = "test", "outside"
"""The cohort that the models are made on, and the name of an only outside one."""
FEWEST_TEST_PATIENTS = 30


@dataclass(frozen=True, eq=False)
class Protocol:
    name: str
    labels: Labels
    subsets: list[Subset]
    """Under cross-validation these are drawn from all patients, and are tested only on outside cohorts."""
    test_sets: dict[str, TestSet]
    """By cohort."""
    folds: list[Fold] = field(default_factory=list)
    renames: dict[str, str] = field(default_factory=dict)

    @classmethod
    def plan(
        cls,
        name: str,
        task: Task,
        stores: Mapping[str, Store],
        sampling: Sampling,
        scoring: Scoring,
        fold_count: int = 0,
        renames: Renames | None = None,
        named: bool = False,
    ) -> "Protocol":
        """Plans the fitting and the testing of a resolved task. `named` says a user chose its sides."""
        stores = {cohort: decoded(store, task.codes) for cohort, store in stores.items()}
        store, seed, renames = stores[INSIDE], scoring.seed, dict(renames or {})
        with naming_task(name):
            labels, scans, folds = read_labels(task, store), store.scans, []
            rows = np.flatnonzero(labels.known & tested_rows(INSIDE, store))
            if fold_count:
                folds, rows = (
                    plan_folds(labels, scans, sampling, fold_count, seed),
                    np.flatnonzero(labels.known),
                )
                scans = with_validation(labels, scans, rows, seed)
            subsets = draw_subsets(labels, scans, sampling, seed)
            check_validation(labels, [*subsets, *(subset for fold in folds for subset in fold.subsets)])
            test_sets = {INSIDE: _test_set(store, labels, rows, scoring, folds)}
            for cohort in list(stores)[1:]:
                check_geometry(labels, store.images.shape[1:3], store.surfaces, stores[cohort], "Each probe")
                present = tuple(one for one in scoring.subgroups if column_of(one) in stores[cohort].scans)
                test_sets[cohort] = _outside(
                    stores[cohort], task, replace(scoring, subgroups=present), renames
                )
            for one in () if named else test_sets.values():
                check_order(one.labels, one.units, scoring.unit, scoring.pooling)
        return cls(name, labels, subsets, test_sets, folds, renames)

    @classmethod
    def fixed(cls, name: str, task: Task, store: Store, scoring: Scoring, renames: Renames) -> "Protocol":
        """Plans the testing of a model that is already fitted, on all scans of an outside store."""
        with naming_task(name):
            store = decoded(store, task.codes)
            renames = renames_by_task({name: task}, [store], renames)[name]
            test_set = _outside(store, task, scoring, renames)
            if "=" not in name:  # with which the user chose its sides
                check_order(test_set.labels, test_set.units, scoring.unit, scoring.pooling)
        return cls(name, test_set.labels, [], {OUTSIDE: test_set}, renames=renames)

    @property
    def task(self) -> Task:
        return self.labels.task

    @property
    def largest_subset(self) -> Subset:
        """The first subset with the most labels. Its probe is kept for `predict`."""
        return max(self.subsets, key=lambda subset: subset.labels)

    def models(self, only_largest: bool = False) -> Iterator[tuple[str, tuple[Subset, ...], bool]]:
        """Yields each test to make: its cohort, a subset for each fold, and whether it is the saved one."""
        for cohort in self.test_sets:
            models: list[tuple[Subset, ...]] = []
            for _, dealt in groupby(self.folds if cohort == INSIDE else (), lambda fold: fold.deal):
                models += zip(*(fold.subsets for fold in dealt), strict=True)
            models = models or [(subset,) for subset in self.subsets]
            largest = max(models, key=lambda subsets: subsets[0].labels)
            for subsets in models:
                if not only_largest or subsets[0].labels == largest[0].labels:
                    yield cohort, subsets, subsets is largest

    def learnt_from(self) -> pd.DataFrame:
        subsets = [*self.subsets, *(subset for fold in self.folds for subset in fold.subsets)]
        rows = np.concatenate([rows for subset in subsets for rows in (subset.train, subset.validation)])
        return identities(self.test_sets[INSIDE].store, np.unique(rows))

    def checks(self, cohort: str) -> list[str]:
        """Returns a warning for each reason to doubt the scores on this cohort."""
        test_set, target = self.test_sets[cohort], self.labels.target
        warnings = [unmatched_warning(target, test_set.their_classes)]
        warnings += [f"{target.metrics[0].title} is {test_set.remark}."] * bool(test_set.remark)
        warnings += target.doubts(test_set.labels.targets[test_set.rows], test_set.patients)
        if lost := "; ".join(f"{reason}, {n:,}" for reason, n in test_set.units.excluded.items()):
            warnings.append(f"Some scans are left out, as they cannot be pooled: {lost}.")
        wanted = next(iter(self.test_sets.values())).subgroups
        if absent := [column for column in wanted if column not in test_set.subgroups]:
            warnings.append(f"It has no subgroups by {some(absent)}, which its store lacks.")
        classes = test_set.classes
        patients = classes["patients"] if len(classes) else {"all": len(set(test_set.patients))}
        if few := [f"{n} in {name}" for name, n in patients.items() if n < FEWEST_TEST_PATIENTS]:
            warnings.append(
                f"With under {FEWEST_TEST_PATIENTS} test patients ({'; '.join(few)}), scores are unsteady."
            )
        return list(filter(None, warnings))

    def describe(self, covariates: Sequence[str] = ()) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.task.kind,
            "label": self.task.label,
            "window_days": self.task.window_days,
            "definition": self.labels.target.definition,
            "metric": self.labels.target.metrics[0].name,
            "cohorts": {cohort: self._describe_cohort(cohort, covariates) for cohort in self.test_sets},
        }

    def _describe_cohort(self, cohort: str, covariates: Sequence[str]) -> dict[str, Any]:
        test_set = self.test_sets[cohort]
        splits = {"all": test_set.rows}
        if cohort == INSIDE and not self.folds:
            split = test_set.store.scans["split"]
            splits = {name: np.flatnonzero(self.labels.known & (split == name)) for name in ("train", "val")}
            splits["test"] = test_set.rows
        return {
            "unit": test_set.labels.unit,
            "scans": len(test_set.rows),
            "patients": len(set(test_set.patients)),
            "classes": test_set.classes[["scans", "patients"]].reset_index(names="name").to_dict("records"),
            "excluded": {reason: n for reason, n in test_set.labels.excluded.items() if n},
            "cautions": self.checks(cohort),
            "flow": describe_flow(test_set, splits, [*test_set.subgroups, *covariates]),
            "scored": describe_scored(test_set),
            "their_classes": test_set.their_classes,
        }


@contextmanager
def naming_task(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Task {name}: {error}") from None


def _outside(store: Store, task: Task, scoring: Scoring, renames: Renames) -> TestSet:
    if task.kind == "regression":  # A class that the task lacks is left out, but a number would be scored.
        label_column(store, task.label)
        check_codes(store, task.label, task.codes, measured=True)
    elif task.is_forecast:
        check_label(task, store)
    labels = read_labels(task, renamed(store, task, renames))
    rows, classes = np.flatnonzero(labels.known), their_classes(labels.target, store, renames)
    unmatched = unmatched_warning(labels.target, classes)
    if unmatched and not labels.target.can_score(labels.codes(rows)):
        raise InputError(
            f"Fewer than two classes of {store.path} are the model's, so it cannot be scored. " + unmatched
        )
    return replace(_test_set(store, labels, rows, scoring), their_classes=classes)


def _test_set(
    store: Store, labels: Labels, rows: np.ndarray, scoring: Scoring, folds: Sequence[Fold] = ()
) -> TestSet:
    check_unit(labels, scoring.unit)
    if not len(rows):
        raise InputError(f"No test scan of {store.path} has its label. Label or split anew.")
    units = Units.gather(store.scans, labels, rows, scoring.unit)
    if not len(units.rows):
        reasons = "; ".join(f"{reason}, {n:,}" for reason, n in units.excluded.items())
        raise InputError(
            f"No test scan of {store.path} can be pooled for its {scoring.unit} ({reasons}). "
            "Choose another --unit."
        )
    subgroups = {
        column_of(one): group_units(one, store, units, labels.task.codes) for one in scoring.subgroups
    }
    if len(subgroups) < len(scoring.subgroups):
        raise InputError(f"--subgroup names a column twice, in {' '.join(scoring.subgroups)}. Give it once.")
    return TestSet(store, labels, units, scoring, fold_numbers(folds, len(store))[:, units.rows], subgroups)


def tested_rows(cohort: str, store: Store) -> np.ndarray:
    """Nothing is fitted on an outside cohort, so all its scans are tested, whatever its own splits."""
    return ((store.scans["split"] == "test") | (cohort != INSIDE)).to_numpy()


def describe_cohort(cohort: str, store: Store) -> dict[str, Any]:
    splits = {"all": store.scans}
    if cohort == INSIDE:
        splits = {name: store.scans[store.scans["split"] == name] for name in SPLITS} | splits
    return {
        "simulated": store.simulated,
        "unknown_patients": int(has_no_patient(store.scans).sum()),
        "size": "×".join(map(str, store.images.shape[1:3])),
        "splits": {
            name: {
                "scans": len(scans),
                "patients": scans["patient_id"].nunique(),
                "eyes": len(scans[["patient_id", "eye"]].dropna().drop_duplicates()),
                "sites": scans["site"].nunique(),
            }
            for name, scans in splits.items()
        },
    }


def check_geometry(labels: Labels, size: tuple[int, ...], surfaces: int, tested: Store, who: str) -> None:
    """Refuses test scans whose targets are laid out unlike those that a model learnt from."""
    learnt = labels.target.geometry(size, surfaces)
    found = labels.target.geometry(tested.images.shape[1:3], tested.surfaces)
    if learnt != found:
        raise InputError(
            f"{who} predicts {learnt}, but {tested.path} has {found}. "
            "Prepare it with the same --size and surfaces."
        )
