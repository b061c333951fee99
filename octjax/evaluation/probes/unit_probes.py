"""Fits a head for each way of pooling a unit's slices, and chooses among them on validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float

from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.probe_training import Attending, Bags, Problem
from octjax.inference.labels import Head, Probe
from octjax.inference.pooling import Pooler, pool_features
from octjax.inference.reference import Features
from octjax.statistics import patient_weights
from octjax.storage.store import Store
from octjax.targets.base import OF_OUTPUTS
from octjax.targets.calibration import Goal
from octjax.targets.kinds import Labels
from octjax.targets.units import Index, by_size, group_scans, slice_positions
from octjax.training.config.evaluation_spec import Settings
from octjax.training.tasks.subsets import Rows

MOST_PADDING = 4
"""Attention learns from at most so many times the mean number of slices in a unit, evenly spaced."""
RESAMPLES = 200

Option = tuple[Probe, Pooler]
ByView = Float[np.ndarray, "views scans features"]


@dataclass(frozen=True, eq=False)
class UnitProbes:
    """Makes heads for the visits, eyes or patients of a store. Their rows must be those of whole units."""

    store: Store
    unit: str
    goal: Goal | None = None

    @cached_property
    def index(self) -> Index:
        return group_scans(self.store.scans, np.arange(len(self.store)), self.unit)

    @cached_property
    def positions(self) -> Float[np.ndarray, " scans"]:
        return slice_positions(self.store.scans)

    @cached_property
    def _patients(self) -> np.ndarray:
        return self.store.scans["patient_id"].factorize()[0]

    def pooler(self, method: str, train: Rows, attention: np.ndarray | None = None) -> Pooler:
        return Pooler.for_training(self.store, self.unit, method, self.index[train], attention)

    def fit(
        self,
        features: ByView,
        problems: Sequence[Problem],
        methods: Sequence[str],
        settings: Settings,
        reference: Rows,
        emphasis: np.ndarray | None = None,
    ) -> list[list[Option]]:
        """Returns each problem's probe for each of the `methods`. The arguments are those of `fit_probes`."""
        probes, of_units = {}, self._of_units(problems)
        if set(methods) & set(OF_OUTPUTS):
            of_slices = fit_probes(features, problems, settings, reference, emphasis=emphasis)
            probes |= dict.fromkeys(OF_OUTPUTS, of_slices)
        if "attention" in methods:
            bags = as_bags(self.index, self.positions)
            probes["attention"] = fit_probes(
                features, of_units, settings, reference, emphasis=emphasis, bags=bags
            )
        if "features" in methods:
            pooled, units = pooled_features(features, self.index), np.unique(self.index[reference])
            tripled = None if emphasis is None else np.tile(emphasis, 3)
            probes["features"] = fit_probes(pooled, of_units, settings, units, emphasis=tripled)

        def option(method: str, probe: Probe, train: Rows) -> Option:
            attention = probe.attention if isinstance(probe, Attending) else None
            return Probe(probe.weights, probe.bias, probe.span, probe.steps), self.pooler(
                method, train, attention
            )

        return [[option(x, probes[x][n], one.train) for x in methods] for n, one in enumerate(problems)]

    def best_head(
        self,
        options: Sequence[Option],
        labels: Labels,
        rows: Rows,
        inputs: Callable[[Rows], Features],
        labelled: int,
        counts: dict[str, int],
    ) -> Head:
        """Chooses on the validation units that these rows make up, and calibrates on them."""
        target, patients = labels.target, self._patients
        _, places, index = np.unique(self.index[rows], return_index=True, return_inverse=True)
        first, truths = rows[places], target.pooling().targets(labels.targets[rows], index)
        slices = lambda places: inputs(rows[places]), self.positions[rows]
        outputs = [pooler.over(probe, target, *slices, index) for probe, pooler in options]
        of_units, everyone = replace(labels.take(first), targets=truths), np.arange(len(first))
        weights = patient_weights(patients[first], RESAMPLES, 0)
        draws = np.array([of_units.weighted_scores(everyone, one, weights) for one in outputs])
        best = choose(draws if target.metrics[0].greater_is_better else -draws)
        probe, pooler = options[best]
        calibration = target.calibrate(truths, outputs[best], patients[first], self.goal)
        if calibration:
            alone = pooler.over(probe, target, *slices, np.arange(len(rows)))
            of_scans = target.calibrate(labels.targets[rows], alone, patients[rows], self.goal)
            calibration = calibration.with_pooled("scan", of_scans or calibration)
        return Head(probe, calibration, float(draws[best, 0]), labelled, counts, pooler)

    def _of_units(self, problems: Sequence[Problem]) -> list[Problem]:
        """Returns the same problems, with a row for each unit."""
        targets = {}
        for key, one in {id(problem.targets): problem for problem in problems}.items():
            known = ~np.isnan(one.targets[0]).all(axis=1)
            targets[key] = np.full((1, self.index.max() + 1, one.targets.shape[2]), np.nan, np.float32)
            truths = one.target.pooling().targets(one.targets[0, known], self.index[known])
            targets[key][0, np.unique(self.index[known])] = truths
        return [
            Problem(
                targets[id(one.targets)],
                one.target,
                *(pd.unique(self.index[x]) for x in (one.train, one.validation)),
            )
            for one in problems
        ]


def choose(draws: Float[np.ndarray, "options resamples"]) -> int:
    return int(np.nan_to_num(draws[:, 0], nan=-np.inf).argmax())


def pooled_features(features: ByView, index: Index) -> Float[np.ndarray, "views units statistics"]:
    pooled = np.empty((len(features), index.max() + 1, 3 * features.shape[2]), np.float32)
    for places in by_size(index):
        for view, of_units in zip(features, pooled, strict=True):
            of_units[index[places[:, 0]]] = pool_features(view[places], np.ones(places.shape, bool))
    return pooled


def as_bags(index: Index, positions: np.ndarray) -> Bags:
    sizes, order = np.bincount(index), np.lexsort([positions, index])
    slots = np.arange(width := min(sizes.max(), MOST_PADDING * round(sizes.mean())))
    steps = np.minimum(slots * np.maximum(sizes, width)[:, None] // width, sizes[:, None] - 1)
    rows = order[(sizes.cumsum() - sizes)[:, None] + steps]
    return Bags(rows, positions[rows], slots < sizes[:, None])
