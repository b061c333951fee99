"""A task's test scans in one cohort: which they are, what is doubtful about them, and their resamples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from octjax.errors import BadOption, InputError, some
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.renaming import Renames, renamed, their_classes, unmatched_warning
from octjax.evaluation.scoring.scorer import EVERYONE, FEWEST_TEST_PATIENTS, Group
from octjax.evaluation.scoring.subgroups import column_of, group_units
from octjax.inference.labels import Head
from octjax.inference.pooling import Pooler, has_only_centres
from octjax.inference.reference import Features
from octjax.metrics import Weights
from octjax.statistics import patient_weights
from octjax.storage.derived import Formula
from octjax.storage.store import Store
from octjax.storage.summary import OutsideClass
from octjax.storage.task import Task, label_column
from octjax.targets.base import Outputs, Predictions
from octjax.targets.codes import check_codes
from octjax.targets.kinds import Labels, check_label, read_labels
from octjax.targets.units import Units, slice_positions, whole_units


class Fitted(NamedTuple):
    head: Head
    inputs: Callable[[str, np.ndarray], Features]
    """Gives what the head takes, for a cohort and rows of its store."""


@dataclass(frozen=True, eq=False)
class TestSet:
    """Every model is scored on the same resamples of it."""

    name: str
    """The task's."""
    cohort: str
    store: Store
    labels: Labels
    units: Units
    scoring: Scoring
    subgroups: dict[str, pd.Categorical]
    """Each unit's group, by the column."""
    folds: np.ndarray
    """For each repeat, the fold in which each of `rows` is tested. Without folds, it is one row of zeros."""
    their_classes: list[OutsideClass] = field(default_factory=list)
    unusual_slices: str = ""
    """A warning if some units have far more or fewer slices than those in training."""

    @classmethod
    def of(
        cls, name: str, cohort: str, store: Store, labels: Labels, rows: np.ndarray, scoring: Scoring
    ) -> "TestSet":
        """Gathers these labelled rows into units and subgroups."""
        if scoring.unit not in (allowed := labels.target.pooling().units):
            raise InputError(
                f"It cannot be scored for each {scoring.unit}. Its --unit is {' or '.join(allowed)}.",
                "no-unit",
            )
        if not len(rows):
            raise InputError(f"No test scan of {store.path} has its label. Label or split anew.", "no-labels")
        units = Units.gather(store.scans, labels, rows, scoring.unit)
        if not len(units.rows):
            raise InputError(
                f"No test scan of {store.path} can be pooled for its {scoring.unit} ({units.reasons}). "
                + ("Prepare it with --slices all." if has_only_centres(store) else "Choose another --unit."),
                "no-unit",
            )
        subgroups = {column_of(x): group_units(x, store, units, labels.task.codes) for x in scoring.subgroups}
        if len(subgroups) < len(scoring.subgroups):
            raise BadOption(
                f"--subgroup names a column twice, in {' '.join(scoring.subgroups)}. Give it once."
            )
        return cls(
            name, cohort, store, labels, units, scoring, subgroups, np.zeros((1, len(units.rows)), int)
        )

    @classmethod
    def outside(
        cls, name: str, cohort: str, store: Store, task: Task, scoring: Scoring, renames: Renames, whole: bool
    ) -> "TestSet":
        """Nothing is fitted on an outside cohort, so all its scans are tested, whatever its own splits.

        A model of units needs them `whole`, with any scans that have no label of their own.
        """
        # A class that the task lacks is left out, but a number would be scored.
        if task.kind == "regression" or Formula.parse(task.label):
            label_column(store, task.label)
            check_codes(store, task.label, task.codes, measured=True)
        elif task.is_forecast:
            check_label(task, store)
        labels = read_labels(task, renamed(store, task, renames))
        rows, classes = np.flatnonzero(labels.known), their_classes(labels.target, store, renames)
        unmatched = unmatched_warning(labels.target, classes)
        if unmatched and not labels.target.can_score(labels.codes(rows)):
            raise InputError(
                f"Fewer than two classes of {store.path} are the model's, so it cannot be scored. "
                + unmatched,
                "unknown-class",
            )
        labels = whole_units(labels, store.scans, scoring.unit) if whole else labels
        tested = cls.of(name, cohort, store, labels, np.flatnonzero(labels.known), scoring)
        return replace(tested, their_classes=classes)

    def met_by(self, pooler: Pooler) -> "TestSet":
        """Refuses a store that lacks the slices which this pooler needs, and notes any unusual numbers."""
        pooler.check_slices(self.store)
        return replace(self, unusual_slices=pooler.caution(np.bincount(self.units.index), self.scoring.unit))

    def among(self, scans: np.ndarray) -> "TestSet":
        """Returns the same units and resamples, with only the marked scans of the store."""
        kept = scans[self.rows]
        return replace(self, units=self.units.among(kept), folds=self.folds[:, kept])

    @property
    def rows(self) -> np.ndarray:
        return self.units.rows

    @cached_property
    def fold_count(self) -> int:
        """It is 0 without cross-validation."""
        return int(self.folds.max()) + 1 if self.folds.any() else 0

    @cached_property
    def patients(self) -> np.ndarray:
        """A code for the patient of each of `rows`."""
        return np.unique(self.store.scans["patient_id"].to_numpy()[self.rows], return_inverse=True)[1]

    @cached_property
    def positions(self) -> np.ndarray:
        return slice_positions(self.store.scans)[self.rows]

    @cached_property
    def all_units(self) -> Group:
        return Group(EVERYONE, patients := self.patients[self.units.first], self.resample(patients))

    @property
    def all_scans(self) -> Group:
        return Group(EVERYONE, self.patients, self.resample(self.patients))

    def resample(self, patients: np.ndarray, fewest: int = 0) -> Weights:
        return patient_weights(patients, self.scoring.resamples, self.scoring.seed, self.fold_count, fewest)

    @cached_property
    def classes(self) -> pd.DataFrame:
        """The scans, patients and units of each class. A scan counts under its unit's class."""
        names, codes = self.labels.target.class_names, self.labels.target.codes(self.units.targets)
        table = pd.DataFrame({"patient": self.patients, "unit": self.units.index})
        counts = table.groupby(codes[self.units.index]).agg(
            scans=("patient", "size"), patients=("patient", "nunique"), count=("unit", "nunique")
        )
        return counts.reindex(range(len(names)), fill_value=0).set_axis(list(names))

    @cached_property
    def remark(self) -> str:
        """Why a score is undefined, or which classes it leaves out."""
        counts, per = self.classes["count"], self.scoring.unit
        if not self.labels.target.can_score(np.flatnonzero(counts)):
            return (
                f"undefined: the test {per}s are {'; '.join(f'{n:,} {name}' for name, n in counts.items())}"
            )
        if counts.all() or len(counts) == 2:
            return ""
        return f"without {', '.join(counts.index[counts == 0])}, which no test {per} has"

    @cached_property
    def cautions(self) -> list[str]:
        """A warning for each reason to doubt the scores."""
        target = self.labels.target
        warnings = [unmatched_warning(target, self.their_classes), self.unusual_slices]
        warnings += [f"{target.metrics[0].title} is {self.remark}."] * bool(self.remark)
        warnings += target.doubts(self.labels.targets[self.rows], self.patients)
        if self.units.excluded:
            warnings.append(f"Some scans are left out, as they cannot be pooled: {self.units.reasons}.")
        if absent := [x for x in map(column_of, self.scoring.subgroups) if x not in self.subgroups]:
            warnings.append(f"It has no subgroups by {some(absent)}, which its store lacks.")
        patients = self.classes["patients"] if target.class_names else {"all": len(set(self.patients))}
        if few := "; ".join(f"{n} in {name}" for name, n in patients.items() if n < FEWEST_TEST_PATIENTS):
            warnings.append(f"With under {FEWEST_TEST_PATIENTS} test patients ({few}), scores are unsteady.")
        return list(filter(None, warnings))

    def check_order(self) -> None:
        """Refuses to guess which class wins where a unit's scans differ, or whose score is the highest."""
        target, mixed = self.labels.target, self.units.mixed
        by_highest = self.scoring.pooling == "max" and len(target.class_names) == 2
        if not target.pooling().ordered and (mixed or by_highest):
            count = f"{mixed:,} of {len(self.units.targets):,} {self.scoring.unit}s"
            why = f"In {count}, the scans differ in their class"
            raise InputError(
                f"{why if mixed else '--pooling max takes the scan that looks worst'}, and nothing says "
                f"which of {some(list(target.task.source_classes))} is the worse. Give their order with "
                "--grades MILDEST,...,WORST.",
                "grade-order",
            )

    def predict(self, by_fold: Sequence[Fitted], folds: np.ndarray) -> tuple[Predictions, Predictions]:
        """Returns the predictions for each scan alone and for each unit, each by the model of its fold."""

        def predict(per: str, index: np.ndarray, first: np.ndarray, targets: np.ndarray) -> Predictions:
            parts = [
                self._outputs(one, per, np.flatnonzero(folds == n), index) for n, one in enumerate(by_fold)
            ]
            outputs = (
                np.concatenate(parts)[folds[first].argsort(kind="stable").argsort()]
                if parts[1:]
                else parts[0]
            )
            calibrations = [one.head.calibration_for(per, self.scoring.pooling) for one in by_fold]
            return Predictions.make(
                self.rows[first], self.patients[first], targets, outputs, folds[first], calibrations
            )

        units, each = self.units, np.arange(len(self.rows))
        if self.scoring.unit == "scan":
            return (of_scans := predict("scan", each, each, units.targets)), of_scans
        of_scans = predict("scan", each, each, self.labels.targets[self.rows])
        return of_scans, predict(self.scoring.unit, units.index, units.first, units.targets)

    def _outputs(self, fitted: Fitted, per: str, places: np.ndarray, index: np.ndarray) -> Outputs:
        """Returns the outputs for the units of the scans at these `places` among `rows`."""
        head, rows = fitted.head, self.rows[places]
        if not head.pooler and per == "scan":
            return head.probe(fitted.inputs(self.cohort, rows))
        pooler = head.pooler or Pooler(per, self.scoring.pooling)
        slices = self.positions[places], index[places]
        return pooler.over(
            head.probe, self.labels.target, lambda x: fitted.inputs(self.cohort, rows[x]), *slices
        )


def check_geometry(labels: Labels, size: tuple[int, ...], surfaces: int, tested: Store, who: str) -> None:
    """Refuses test scans whose targets are laid out unlike those that a model learnt from."""
    learnt = labels.target.geometry(size, surfaces)
    found = labels.target.geometry(tested.images.shape[1:3], tested.surfaces)
    if learnt != found:
        raise InputError(
            f"{who} predicts {learnt}, but {tested.path} has {found}. "
            "Prepare it with the same --size and surfaces.",
            "other-geometry",
        )
