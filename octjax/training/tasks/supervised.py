"""Supervised training on one label: fine-tuning, or training from scratch."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from octjax.augment import Draw, Preprocessing
from octjax.data.pairs import SameScan
from octjax.data.sampling import UnitCounts
from octjax.errors import InputError, warn
from octjax.inference.files import PREDICTORS, read_models, save_encoder, save_models
from octjax.inference.labels import Head, LabelModel, Probe
from octjax.inference.load import load_encoder
from octjax.inference.model import for_channels
from octjax.inference.pooling import Pooler, has_only_centres
from octjax.inference.reference import Features, FeatureStatistics, internal_results
from octjax.statistics import estimate, patient_weights
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task, names_sides
from octjax.targets.base import Outputs, Predictions, Target, Targets, mean_loss
from octjax.targets.kinds import Labels, read_labels, target_class
from octjax.targets.units import Units, group_scans, slice_positions
from octjax.training.clipping import Clipping
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.config.specs import SupervisedSpec
from octjax.training.objectives.base import Weights
from octjax.training.objectives.supervised import CLASS_COLUMN, Supervised
from octjax.training.objectives.units import SupervisedUnits
from octjax.training.tasks.base import (
    Needs,
    Position,
    ScanOutputs,
    Sums,
    Terms,
    TrainingTask,
    Validation,
    split_rows,
)
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.private_checks import check_classes, check_label, check_network, check_patients
from octjax.training.tasks.private_scaling import SCALING, as_paid_for
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows, check_validation, draw_subsets
from octjax.training.tasks.units import labels_to_learn, pooler_fields

logger = logging.getLogger(__name__)

RESAMPLES, MOST_REFERENCE_SCANS = 1_000, 2_000
FEWEST_REFERENCE_UNITS = 50
SCANS_PER_PATIENT = 2
UNCALIBRATED = (
    "The sites had too few validation patients of some class to send their bins, so the risks are not "
    "calibrated and the threshold was not chosen."
)


def declared_task(task: Task, label: str) -> Task:
    """Returns the config's task, with what `--label` says in place of its own."""
    if not isinstance(label, str):
        raise InputError(
            f"A model learns one task, so label= takes one text, not {label!r}.", "several-labels"
        )
    if label:
        given, names = Task.parse(label), ("label", "positive", "negative", "window_days")
        named = replace(task, **{name: getattr(given, name) for name in names})
        task = given.with_follow_up_of(task) if given.is_forecast else named
    if not task.label:
        raise InputError("Say what to learn, with --label COLUMN.", "missing-option")
    return task


@dataclass(frozen=True, eq=False)
class TargetScaler:
    """Measurements are learnt in standard deviations from their training mean, whatever their unit."""

    mean: Float[np.ndarray, " columns"] | np.float32 = np.float32(0)  # noqa: RUF009
    scale: float = 1.0

    @classmethod
    def fit(cls, moments: Float[np.ndarray, "3 columns"]) -> "TargetScaler":
        """Takes the sums of the known targets' powers 0, 1 and 2."""
        counts, sums, squares = moments
        if not counts.any():
            raise InputError("No site has enough training patients with this label.", "no-labels")
        mean = np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum() / counts.sum())
        variance = max((squares - sums * mean).sum(), 0) / counts.sum()
        return cls(mean.astype(np.float32), float(np.sqrt(variance)) or 1.0)

    def transform(self, targets: Any) -> Any:
        return (targets - np.broadcast_to(self.mean, targets.shape)) / np.float32(self.scale)

    def probe(self, head: dict[str, Array], step: int = 0) -> Probe:
        """Returns the trained head, with its outputs in the label's own unit."""
        weights, bias = (self.scale * np.asarray(head[name], float) for name in ("kernel", "bias"))
        return Probe(weights, bias + self.mean, steps=step)


@dataclass(frozen=True, eq=False)
class SupervisedTask(TrainingTask):
    spec: SupervisedSpec
    name: str
    labels: Labels
    """For a model of a unit, each scan has its unit's."""
    crop: tuple[float, float]
    scaler: TargetScaler = field(default_factory=TargetScaler)
    clipping: Clipping | None = None
    """The private step. Copies of the task share it, as a study's models do."""

    @classmethod
    def needs(cls, spec: SupervisedSpec, label: str) -> Needs:
        task, reason = (
            declared_task(spec.task, label),
            "label_count and validation_share draw from all sites' scans",
        )
        if spec.is_private and task.is_forecast and task.event_times != "visits":
            task = replace(task, event_times="own")
        return Needs(
            task.columns, task, f"{reason} together" * bool(spec.label_count or spec.validation_share)
        )

    @classmethod
    def build(cls, spec: Any, terms: Terms, initial: InitialWeights, store: Store | None, label: str) -> Self:
        assert terms.label is not None
        name, target = label or terms.label.label, target_class(terms.label.kind)(terms.label)
        # Without a store there is no scan, in as many columns as the sums have.
        labels = (
            Labels(target, np.array(terms.sums)[:0]) if store is None else read_labels(terms.label, store)
        )
        if store is not None and spec.unit != "scan":
            sides_chosen = names_sides(label) or bool(spec.task.positive + spec.task.negative)
            labels = labels_to_learn(labels, store, spec.unit, spec.pooling, sides_chosen)
        if target.positive_class:
            logger.info(f"{name}: the positive class is {target.positive_class!r}.")
        scratch = Preprocessing(spec.from_scratch.size, spec.from_scratch.embedding_crop)
        inputs = initial.encoder.preprocessing_for(terms.size) if initial.encoder else scratch
        views = replace(inputs, size=spec.input_size or inputs.size).weak_views(**spec.views)
        model = initial.model(
            spec, _objective(spec, labels, TargetScaler(), terms.size[0]), views, SameScan()
        )
        spec.trainable.check(model.encoder, model.start)
        model, splits = replace(model, trainable=spec.trainable), split_rows(store, labels.known)
        task = cls(initial.adopt(spec), terms, initial, store, splits, model, name, labels, inputs.crop)
        if spec.is_private:
            check_label(target.task)
        return task.made_private() if spec.sums_gradients else task

    def made_private(self) -> Self:
        """Returns the task with its private step, or refuses it."""
        check_network(self.model)
        if self.own_store is None:
            return self
        check_patients(self)
        views, privacy = self.model.views, self.spec.privacy
        inputs = Preprocessing(views.size, self.crop, views.mean, views.std)
        scans = self.store.images, self.patients, self.rows("train")
        units = None if self.spec.unit == "scan" else (self._units, self.positions)
        most = self.spec.slices if units else privacy.scans_per_patient or SCANS_PER_PATIENT
        work = self.spec.private_steps * privacy.sampling_rate, self.spec.microbatch_size
        clipping = Clipping(self.model, inputs, *scans, privacy.clip_norm, most, *work, units)
        return replace(self, clipping=clipping)

    def pooled_splits(self) -> dict[str, Rows]:
        """Returns the very scans that `evaluate` gives a probe with this seed and number of labels."""
        if self.spec.is_private:
            check_classes(self, declared_task(self.spec.task, self.name))
        if self.spec.sums_gradients:  # It needs no validation patients.
            return dict(self.splits)
        spec, labels, sizes = (
            self.spec,
            self.labels,
            (self.spec.label_count,) if self.spec.label_count else (),
        )
        sampling = Sampling(sizes, len(self.store), seeds=1, folds=0, validation_share=spec.validation_share)
        try:
            subsets = draw_subsets(labels, self.store.scans, sampling, spec.seed, spec.unit)
            check_validation(labels, subsets)
        except InputError as error:
            raise InputError(f"Task {labels.task.label}: {error}", error.code) from None
        for doubt in labels.target.doubts(labels.targets[rows := subsets[0].validation], self.patients[rows]):
            warn(f"{self.name}, on validation: {doubt}", "small-validation")
        return {"train": subsets[0].train, "val": rows}

    def sums(self, rows: Rows) -> Sums:
        """Returns the moments of each column of a measurement. Those of any other label are 0.

        So are a private run's, which pays for its scale in its first round.
        """
        if not self.labels.target.continuous or self.spec.sums_gradients:
            return Sums(np.zeros((3, self.labels.targets.shape[1])), 0)
        targets = pd.DataFrame(self.labels.targets[rows := self.first_scans(rows)], dtype=float)
        patients = targets.notna().groupby(self.patients[rows]).any().sum().to_numpy()
        return Sums(np.array([targets.count(), targets.sum(), (targets**2).sum()]), patients)

    def fitted(self, total: np.ndarray) -> Self:
        if not self.labels.target.continuous or self.spec.sums_gradients:
            return self
        objective = _objective(self.spec, self.labels, scaler := TargetScaler.fit(total), self.terms.size[0])
        return replace(self, scaler=scaler, model=replace(self.model, objective=objective))

    def clipped_gradients(self, weights: Weights, rows: Rows, targets: Targets) -> dict[str, Any]:
        assert self.clipping is not None
        return self.clipping(weights, rows, targets)

    def first_weights(self) -> Weights | None:
        """Returns those of a private run, unless they are the `model`'s."""
        return None

    def first_bias(self, counts: Float[np.ndarray, " classes"]) -> Float[np.ndarray, " outputs"]:
        """Returns the head's bias for a private run, which knows only the classes' counts."""
        logs, size = np.log(counts), self.labels.head_size
        bias = np.eye(size)[0] * (logs[1] - logs[0]) if len(logs) == 2 else logs - logs.mean()
        return np.broadcast_to(bias, size).astype(np.float32)

    def scaler_for(self, weights: Weights) -> TargetScaler:
        """A private run's weights bring the scale that it has found, and then its calibration too."""
        if not (found := jax.device_get(weights.frozen.get(SCALING))):
            return self.scaler
        mean, size = found["label_centre"], found["label_size"]
        offset = found["offset"] if found["offset"].any() else 0  # which has a column for each output
        return TargetScaler(mean + size * offset, float(size * found["slope"]))

    def probe(self, weights: Weights, step: int = 0) -> Probe:
        return self.scaler_for(weights).probe(weights.params["head"], step)

    @property
    def label_target(self) -> Target:
        return self.labels.target

    @property
    def truth(self) -> Labels:
        return self.labels

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        annotations = self.labels.target.annotations(self.store)  # these are scaled after they have moved
        targets = self.scaler.transform(self.labels.targets) if annotations is None else annotations
        return {"images": self.store.images, "targets": targets}

    def examples(self, rows: Rows) -> Units:
        """Groups these rows into what gets one answer: each scan by itself, or the scans of each unit."""
        index = np.arange(len(rows)) if self.spec.unit == "scan" else pd.factorize(self._units[rows])[0]
        return Units(rows, index, self.labels.targets[rows[np.unique(index, return_index=True)[1]]], 0, {})

    def first_scans(self, rows: Rows) -> Rows:
        """Returns a row for each of the `examples`, which has its label and its patient."""
        return rows[self.examples(rows).first]

    @cached_property
    def _units(self) -> np.ndarray:
        return group_scans(self.store.scans, np.arange(len(self.store)), self.spec.unit)

    @cached_property
    def positions(self) -> np.ndarray:
        return slice_positions(self.store.scans)

    def unit_counts(self, rows: Rows) -> UnitCounts | None:
        if self.spec.unit == "scan":
            return None
        if self.spec.is_private:  # No ε is spent on counting.
            return UnitCounts(0, None, has_only_centres(self.store))
        units = self.examples(rows)
        pooler = Pooler.for_training(self.store, self.spec.unit, self.spec.pooling, units.index)
        return UnitCounts(len(units.targets), pooler.slices, pooler.central_only)

    def table(self, rows: Rows) -> pd.DataFrame:
        table = pd.DataFrame({CLASS_COLUMN: self.labels.codes(rows)})
        if self.spec.unit == "scan":
            return table
        return table.assign(unit=self.examples(rows).index, position=self.positions[rows])

    def pooler(self, weights: Weights, counts: Sequence[UnitCounts] = ()) -> Pooler | None:
        if self.spec.unit == "scan":
            return None
        learnt = weights.params.get("attention", {}).get("embedding")
        pooler = Pooler(self.spec.unit, self.spec.pooling, learnt, **pooler_fields(counts))
        return pooler.rescaled(self.scaler_for(weights).scale)

    def outputs(self, weights: Weights, rows: Rows, everywhere: bool = False) -> Outputs:
        """Returns a row for each of the `examples`, computed on the device of the weights, or on all."""
        device = None if everywhere else jax.tree.leaves(weights)[0].device
        features = self.as_encoder(weights, self.crop).embed_rows(self.store.images, rows, device=device)
        return self.answer(self.probe(weights), self.pooler(weights), features, rows)

    def answer(self, probe: Probe, pooler: Pooler | None, features: Features, rows: Rows) -> Outputs:
        """Returns a head's outputs for the `examples` of these rows, given their features."""
        if not (pooler and len(rows)):
            return probe(features) if len(rows) else np.empty((0, len(probe.bias)))
        return pooler.over(
            probe, self.labels.target, features, self.positions[rows], self.examples(rows).index
        )

    def evaluate_fn(self, rows: Rows, seed: int, everywhere: bool = False) -> Callable[[Weights], Validation]:
        first = self.first_scans(rows)

        def evaluate(weights: Weights) -> Validation:
            outputs = self.outputs(weights, rows, everywhere)
            found = ScanOutputs(self.labels.targets[first], outputs, self.patients[first])
            fewest = min(pd.Series(found.patients).groupby(self.labels.codes(first)).nunique(), default=0)
            return Validation(self.labels.site_score(first, outputs), len(first), found, patients=fewest)

        return evaluate

    def validate(self, weights: Weights) -> Validation:
        found = self.evaluate_fn(rows := self.rows("val"), self.spec.seed, everywhere=True)(weights)
        assert found.outputs is not None
        return found._replace(score=self.labels.score(self.first_scans(rows), found.outputs.outputs))

    def record(self, rows: Rows) -> dict[str, Any]:
        # A store's labels can be updated, and a run must not be resumed on other ones.
        labels = hashlib.sha256(rows.tobytes() + self.labels.targets[rows].tobytes()).hexdigest()[:32]
        return super().record(rows) | {"task": asdict(self.labels.task), "labels_digest": labels}

    def saved_best(self, run: Run) -> Best:
        if not (run.path / PREDICTORS).exists():
            return Best()
        return Best((saved := _saved(run)).score.signed, saved.head.probe.steps)

    def save(self, run: Run, weights: Weights, at: Position, found: Validation | None) -> None:
        target, probe = self.labels.target, self.probe(weights, at.step)
        if found and found.outputs:
            calibration = target.calibrate(*found.outputs)
        elif calibration := target.calibrate(self.labels.targets[:0], np.empty((0, len(probe.bias)))):
            calibration = replace(calibration, caution=UNCALIBRATED)
        value = found.score.value if found and found.score.metric == target.metrics[0].name else np.nan
        noun, held_out = "scans" if self.spec.unit == "scan" else "units", found.scans if found else 0
        counts = {f"train_{noun}": sum(site.units for site in at.units), **at.counts}
        counts[f"validation_{noun}"] = held_out
        labels = counts[f"train_{noun}"] + held_out * bool(self.spec.validation_share)
        head = Head(probe, calibration, value, labels, counts, self.pooler(weights, at.units))
        if self.spec.sums_gradients:
            head = as_paid_for(head, target, jax.device_get(weights.frozen[SCALING]), at.guarantee)
        encoder, terms = self.as_encoder(weights, self.crop), self.terms
        scans: dict[str, Any] = {
            "preparation": for_channels(terms.preparation, terms.channels),
            "surfaces": terms.surfaces,
            "check": at.check,
        }
        model = LabelModel(task_name=self.name, task=target.task, head=head, digest=encoder.digest, **scans)
        save_encoder(encoder, run.path / Run.ENCODER, at.step, at.steps)
        save_models([model], run.path / PREDICTORS)

    def add_reference(self, run: Run, train: Rows, validation: Rows) -> None:
        if (saved := _saved(run)).internal or not len(validation) or self.spec.is_private:
            return
        encoder = load_encoder(run.path, precision=self.spec.precision, variants=self.spec.variants)
        count = len((units := self.examples(train)).targets)
        most = max(MOST_REFERENCE_SCANS * count // len(train), FEWEST_REFERENCE_UNITS)
        chosen = np.random.default_rng(self.spec.seed).permutation(count)[:most]
        sample = np.sort(train[np.isin(units.index, chosen)])
        features = encoder.embed_rows(self.store.images, np.concatenate([sample, validation]))
        labels, head, (learnt, held_out) = self.labels, saved.head, np.split(features, [len(sample)])
        first, outputs = (
            self.first_scans(validation),
            self.answer(head.probe, head.pooler, held_out, validation),
        )
        patients = pd.factorize(self.store.scans["patient_id"].to_numpy()[first], sort=True)[0]
        answers = outputs, np.zeros_like(patients), [head.calibration]
        scans = Predictions.make(first, patients, labels.targets[first], *answers)
        draws = labels.scores(scans, patient_weights(patients, RESAMPLES, self.spec.seed))
        scores = {metric: estimate(one) for metric, one in draws.items()}
        sizes = np.bincount(self.examples(validation).index)
        inside = internal_results("validation", labels, scans, scores, per=self.spec.unit, sizes=sizes)
        statistics = FeatureStatistics.fit(learnt, held_out)
        save_models([replace(saved, statistics=statistics, internal=inside)], run.path / PREDICTORS)


def _saved(run: Run) -> LabelModel:
    [model] = read_models(run.path / PREDICTORS)
    return cast(LabelModel, model)


def _objective(spec: SupervisedSpec, labels: Labels, scaler: TargetScaler, height: int) -> Supervised:
    target = labels.target

    def move(draw: Draw, annotation: Array) -> Array:
        return scaler.transform(target.in_view(draw, annotation, height))

    outputs = labels.head_size
    criterion = partial(mean_loss, target.loss, positive_weight=spec.positive_weight)
    if spec.unit == "scan":
        return Supervised(outputs, criterion, None if type(target).in_view is Target.in_view else move)
    return SupervisedUnits(
        outputs, criterion, target=target, unit=spec.unit, pooling=spec.pooling, slices=spec.slices
    )
