"""Scores a model's outputs on a set of test scans, and on each resample of their patients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from octjax import metrics
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.subgroups import FEWEST_IN_A_CLASS, score_groups
from octjax.evaluation.scoring.units import Units
from octjax.statistics import Draws, estimate, patient_weights
from octjax.storage.store import Store
from octjax.targets.base import Outputs, Predictions
from octjax.targets.calibration import Calibration
from octjax.targets.kinds import Labels


@dataclass(frozen=True, eq=False)
class TestSet:
    """A task's test scans in one store. Every model is scored on the same resamples of them."""

    store: Store
    labels: Labels
    units: Units
    scoring: Scoring
    folds: np.ndarray
    """For each repeat, the fold in which each of `rows` is tested. Without folds, it is one row of zeros."""
    subgroups: dict[str, pd.Categorical] = field(default_factory=dict)
    """Each unit's group, by the column."""
    their_classes: list[dict[str, Any]] = field(default_factory=list)
    """What each class of an outside store counts as."""

    @property
    def rows(self) -> np.ndarray:
        return self.units.rows

    @property
    def fold_count(self) -> int:
        """It is 0 without cross-validation."""
        return int(self.folds.max()) + 1 if self.folds.any() else 0

    def folds_in(self, repeat: int) -> np.ndarray:
        return self.folds[repeat % len(self.folds)]

    @cached_property
    def patients(self) -> np.ndarray:
        return self.store.scans["patient_id"].to_numpy()[self.rows]

    @cached_property
    def weights(self) -> metrics.Weights:
        """Those of the units."""
        return self.resample(self._patient_codes[self.units.first])

    def resample(self, patients: np.ndarray, fewest: int = 0) -> metrics.Weights:
        return patient_weights(patients, self.scoring.resamples, self.scoring.seed, self.fold_count, fewest)

    @cached_property
    def classes(self) -> pd.DataFrame:
        """The scans, patients and units of each class. A scan counts under its unit's class."""
        names, codes = self.labels.target.class_names, self.labels.target.codes(self.units.targets)
        table = pd.DataFrame({"patient": self._patient_codes, "unit": self.units.index})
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

    def predict(
        self, outputs: Outputs, calibrations: Sequence[Calibration | None], repeat: int = 0
    ) -> tuple[Predictions, Predictions]:
        """Returns the predictions for each scan and for each unit, given each fold's calibration."""
        rows, patients, units, scoring = self.rows, self._patient_codes, self.units, self.scoring
        targets = units.targets if scoring.unit == "scan" else self.labels.targets[rows]
        folds = self.folds_in(repeat)
        of_scans = Predictions.make(rows, patients, targets, outputs, folds, calibrations)
        if scoring.unit == "scan":
            return of_scans, of_scans
        pooled, first = self.labels.target.pool_outputs(outputs, units.index, scoring.pooling), units.first
        calibrations = [one and one.for_pooled(scoring.pooled_as) for one in calibrations]
        of_units = Predictions.make(
            rows[first], patients[first], units.targets, pooled, folds[first], calibrations
        )
        return of_scans, of_units

    def score(self, of_units: Predictions) -> dict[str, Draws]:
        """Returns each metric on the units and on their resamples, with the main metric first."""
        return self.labels.scores(of_units, self.weights)

    def score_classes(self, of_units: Predictions) -> Iterator[dict[str, Any]]:
        """Yields a row for each class and metric."""
        for name, scores in self.labels.target.class_scores(of_units, self.weights).items():
            counts = self.classes.loc[name].to_dict()
            for metric, draws in scores.items():
                row = {"class": name, "metric": metric, **estimate(draws)._asdict(), **counts}
                yield row | {"too_small": counts["patients"] < FEWEST_IN_A_CLASS}

    def score_subgroups(self, of_units: Predictions) -> Iterator[dict[str, Any]]:
        """Yields a row for each column, group and metric."""
        for column, groups in self.subgroups.items():
            scans = np.bincount(self.units.index)
            for row in score_groups(groups, self.labels, of_units, self.resample, scans):
                yield {"column": column} | row

    @cached_property
    def _patient_codes(self) -> np.ndarray:
        return np.unique(self.patients, return_inverse=True)[1]
