"""Fits a head for each way of pooling a unit's slices, and chooses among them on validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.probe_training import Attending, Bags, Problem
from octjax.inference.labels import Head, Probe
from octjax.inference.pooling import Pooler, pool_features
from octjax.inference.reference import Features
from octjax.statistics import patient_weights
from octjax.storage.store import Store
from octjax.targets.base import OF_OUTPUTS, Loss, Outputs, summed_loss
from octjax.targets.calibration import Goal
from octjax.targets.kinds import Labels
from octjax.targets.units import Index, by_size, group_scans, slice_positions
from octjax.training.config.evaluation_spec import Settings
from octjax.training.tasks.subsets import Rows

MOST_PADDING = 4
"""Attention learns from at most so many times the mean number of slices in a unit, evenly spaced."""
RESAMPLES = 100

Option = tuple[Probe, Pooler]
ByView = Float[np.ndarray, "views scans features"]


@dataclass(frozen=True, eq=False)
class UnitProbes:
    """Makes heads for the visits, eyes or patients of a store."""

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

    def option(self, probe: Probe, method: str, train: Rows) -> Option:
        attention = probe.attention if isinstance(probe, Attending) else None
        pooler = Pooler.for_training(self.store, self.unit, method, self.index[train], attention)
        return Probe(probe.weights, probe.bias, probe.span, probe.steps), pooler

    def fit(
        self,
        features: ByView,
        problems: Sequence[Problem],
        methods: Sequence[str],
        settings: Settings,
        reference: Rows,
    ) -> list[list[Option]]:
        """Returns what each problem may choose from. Apart from `methods`, see `fit_probes`."""
        if "mean" in methods and self.index.max() + 1 == len(self.index):
            methods = ["mean"]  # as no unit has a second scan
        fit, of_units = partial(fit_probes, settings=settings), self._of_units(problems)
        everyone, options = list(range(len(problems))), [list[Option]() for _ in problems]

        def offer(method: str, probes: Sequence[Probe], numbers: Sequence[int] = everyone) -> None:
            for number, probe in zip(numbers, probes, strict=True):
                options[number].append(self.option(probe, method, problems[number].train))

        if of_outputs := [method for method in OF_OUTPUTS if method in methods]:
            of_slices = fit(features, problems, reference_rows=reference)
            for method in of_outputs:
                offer(method, of_slices)
        if "attention" in methods:
            # Attention never turns round, so both ways are tried if either class may be the lesion's.
            unclear = [
                n
                for n, one in enumerate(problems)
                if one.target.positive_class and not one.target.pooling().ordered
            ]
            both = of_units + [replace(of_units[number], lean=-1) for number in unclear]
            bags = as_bags(self.index, self.positions)
            offer("attention", fit(features, both, reference_rows=reference, bags=bags), everyone + unclear)
        if "features" in methods:
            pooled, units = pooled_features(features, self.index), np.unique(self.index[reference])
            offer("features", fit(pooled, of_units, reference_rows=units))
        return options

    def best_head(
        self,
        options: Sequence[Option],
        labels: Labels,
        rows: Rows,
        inputs: Callable[[Rows], Features],
        labelled: int,
        counts: dict[str, int],
        positive_weight: float = 1.0,
    ) -> Head:
        """Chooses on the validation units that these rows make up, and calibrates on them."""
        of_units, index = self._gathered(labels, rows)

        def outputs(probe: Probe, pooler: Pooler, index: Index) -> Outputs:
            return pooler.over(probe, labels.target, lambda x: inputs(rows[x]), self.positions[rows], index)

        best = choose(of_units, [outputs(*x, index) for x in options], positive_weight) if options[1:] else 0
        return self.head(options[best], labels, rows, partial(outputs, *options[best]), labelled, counts)

    def head(
        self,
        option: Option,
        labels: Labels,
        rows: Rows,
        outputs: Callable[[Index], Outputs],
        labelled: int,
        counts: dict[str, int],
    ) -> Head:
        """Calibrates and scores a probe, given its `outputs` for any units of these validation rows."""
        (of_units, index), target = self._gathered(labels, rows), labels.target
        answers = outputs(index)
        calibration = target.calibrate(of_units.targets, answers, of_units.patients, self.goal)
        if calibration:
            alone = outputs(np.arange(len(rows)))
            of_scans = target.calibrate(labels.targets[rows], alone, self._patients[rows], self.goal)
            calibration = calibration.with_pooled("scan", of_scans or calibration)
        score = of_units.score(np.arange(len(answers)), answers)
        return Head(option[0], calibration, score.value, labelled, counts, option[1])

    def _gathered(self, labels: Labels, rows: Rows) -> tuple[Labels, Index]:
        _, places, index = np.unique(self.index[rows], return_index=True, return_inverse=True)
        truths, patients = labels.target.pooling().targets(labels.targets[rows], index), self._patients
        return Labels(
            labels.target, truths, unit_factor=labels.unit_factor, patients=patients[rows[places]]
        ), index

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
                targets[id(x.targets)],
                x.target,
                pd.unique(self.index[x.train]),
                np.unique(self.index[x.validation]),
            )
            for x in problems
        ]


def choose(labels: Labels, outputs: Sequence[Outputs], positive_weight: float = 1.0) -> int:
    """Returns which of these outputs is best, or 0 unless its gain over the first is clear.

    The loss is asked first, as on few units the main metric is often perfect for all, or rests on one unit.
    The metric is asked next, as the loss would miss outputs that rank well on the wrong scale.
    """
    count = len(labels.targets)
    everyone, padded = np.arange(count), np.arange(1 << (count - 1).bit_length()) % count  # to compile less
    weights = patient_weights(everyone if labels.patients is None else labels.patients, RESAMPLES, 0)
    targets, loss = labels.targets[padded], labels.target.loss
    losses = np.array([_losses(loss, one[padded], targets, positive_weight) for one in outputs])[:, :count]
    sign = 1 if labels.target.metrics[0].greater_is_better else -1
    return _clearly_best(-losses @ weights / weights.sum(axis=0)) or _clearly_best(
        sign * np.array([labels.weighted_scores(everyone, one, weights) for one in outputs])
    )


def _clearly_best(scores: Float[np.ndarray, "options draws"]) -> int:
    """Returns the highest if it leads the first by over a standard error of their paired difference."""
    best = int(np.nan_to_num(scores[:, 0], nan=-np.inf).argmax())
    gains = pd.Series(scores[best] - scores[0])
    return best if gains[0] > gains[1:].std() + 1e-9 else 0


@partial(jax.jit, static_argnums=0)
def _losses(loss: Loss, outputs: Array, targets: Array, positive_weight: float) -> Float[Array, " units"]:
    return jax.vmap(lambda x, y: summed_loss(loss, x[None], y[None], positive_weight)[0])(outputs, targets)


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
