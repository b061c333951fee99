"""The probes that `fit_exact` solves: those of a small cohort, and any that take clinical columns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from octjax.evaluation.probes.exact import ByView, Folds, Solution, add_image, clearly_better, fit_exact
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.probes.unit_probes import pooled_features
from octjax.evaluation.probes.unlabelled import Fits
from octjax.inference.covariates import BLANK
from octjax.inference.labels import Probe
from octjax.inference.reference import Features
from octjax.targets.base import Outputs, Target
from octjax.targets.units import Index, group_scans
from octjax.training.config.evaluation_spec import Settings
from octjax.training.tasks.subsets import Rows, Subset, deal_folds

INNER_FOLDS = 10
MOST_OUTPUTS, MOST_ROWS = 100, 5_000
"""Beyond these, as with layers or with many slices of few patients, inner folds would take too long."""
LINEAR = ("mean", "features")
"""The poolings under which a unit is one row of features."""


@dataclass(frozen=True, eq=False)
class Sample:
    """The scans of a subset, with a row for each unit."""

    rows: Rows
    index: Index
    targets: ByView
    folds: Folds

    @property
    def train(self) -> Rows:
        return self.rows[self.folds.learns[-1, self.index]]

    @property
    def validation(self) -> Rows:
        """With inner folds, these and `train` are both all of the `rows`."""
        return self.rows[self.folds.judge[self.index] >= 0]

    def fits(self, solution: Solution) -> Fits:
        """Of a sample of single scans."""
        probes, judge = list(map(Probe, solution.weights, solution.bias)), self.folds.judge
        return Fits(probes, [self.rows[learns] for learns in self.folds.learns], judge[judge >= 0])

    @property
    def key(self) -> tuple[bytes, ...]:
        """Seeds that draw the same labels need only one fit."""
        return self.rows.tobytes(), self.folds.judge.tobytes()


@dataclass(eq=False)
class ExactProbes:
    scans: pd.DataFrame
    settings: Settings
    targets: dict[str, ByView]
    """By task."""
    _clinical: dict[Any, tuple[Solution, Features]] = field(default_factory=dict)

    def is_small(self, protocol: Protocol, subset: Subset) -> bool:
        """Whether its training and validation patients are pooled, for inner cross-validation and a refit."""
        rows, unit = np.r_[subset.train, subset.validation], protocol.scoring.unit
        return (
            subset.whole
            and (unit == "scan" or protocol.random is None)  # or chosen labels would set the units' threshold
            and self.scans["patient_id"].iloc[rows].nunique() <= (self.settings.small_cohort or 0)
            and protocol.labels.head_size <= MOST_OUTPUTS
            and (len(rows) if unit == "scan" else group_scans(self.scans, rows, unit).max()) <= MOST_ROWS
        )

    def sample(self, protocol: Protocol, subset: Subset) -> Sample:
        labels, unit, rows = (
            protocol.labels,
            protocol.scoring.unit,
            np.union1d(subset.train, subset.validation),
        )
        index, targets = np.arange(len(rows)), self.targets[protocol.name][:, rows]
        if unit != "scan":
            index = group_scans(self.scans, rows, unit)
            targets = labels.target.pooling().targets(targets[0], index)[None]
        first = rows[np.unique(index, return_index=True)[1]]
        patients = self.scans["patient_id"].iloc[first].factorize()[0]
        if not self.is_small(protocol, subset):
            return Sample(rows, index, targets, Folds.split(np.isin(first, subset.validation), patients))
        of_units, table = replace(labels, targets=targets[0]), self.scans.iloc[first]
        fold = deal_folds(of_units, table, np.arange(len(first)), INNER_FOLDS, protocol.scoring.seed)
        return Sample(rows, index, targets, Folds.inner(fold, patients))

    def solve(
        self, protocol: Protocol, sample: Sample, features: ByView, columns: pd.DataFrame | None, method: str
    ) -> tuple[Solution, Callable[[Index], Outputs]]:
        """Fits the features of the sample's scans, their encoded clinical columns, or both.

        Returns the fits, and what gives the held-out outputs for any units of the sample's validation scans.
        """
        targets, judge = sample.targets[: len(features)], sample.folds.judge[sample.index]
        given = protocol.labels.target, sample.folds, self.settings.positive_weight
        inputs, pooled = features[0], _pooled(features, sample.index, method)
        if columns is None:
            solution = fit_exact(pooled, targets, *given)
        else:
            if (key := (protocol.name, sample.key)) not in self._clinical:
                self._clinical[key] = _fit_columns(columns, sample.index, targets[:1], *given)
            (solution, of_units), inputs = self._clinical[key], np.hstack([inputs, columns])
            if features.size:
                solution = add_image(solution, of_units, pooled, targets, *given)
                solution = _interleaved(solution, columns.shape[1]) if method == "features" else solution
        inputs, judge = inputs[None, judge >= 0], judge[judge >= 0]

        def outputs(index: Index) -> Outputs:
            first = np.unique(index, return_index=True)[1]
            return solution.held_out(_pooled(inputs, index, method)[0], judge[first])

        return solution, outputs


def _fit_columns(
    columns: pd.DataFrame, index: Index, targets: ByView, target: Target, folds: Folds, positive_weight: float
) -> tuple[Solution, Features]:
    """Returns the clinical model, and the units' terms that it uses. Few blanks would only add noise."""
    marked = _pooled(columns.to_numpy()[None], index, "mean")
    plain = marked * ~columns.columns.str.endswith(BLANK)
    solution = fit_exact(plain, targets, target, folds, positive_weight)
    if (marked != plain).any():
        with_blanks = fit_exact(marked, targets, target, folds, positive_weight)
        if clearly_better(with_blanks, solution, folds):
            return with_blanks, marked[0]
    return solution, plain[0]


def _pooled(features: ByView, index: Index, method: str) -> ByView:
    if method == "features":
        return pooled_features(features, index)
    if np.array_equal(index, np.arange(len(index))):
        return features
    return np.stack([pd.DataFrame(view).groupby(index).mean().to_numpy() for view in features])


def _interleaved(solution: Solution, columns: int) -> Solution:
    """A pooler takes three statistics of all its inputs. Of the clinical columns, only the mean counts."""
    (mean, most, spread), own = np.split(solution.weights[:, :-columns], 3, 1), solution.weights[:, -columns:]
    return replace(solution, weights=np.concatenate([mean, own, most, 0 * own, spread, 0 * own], axis=1))
