"""Supervised training on one label: fine-tuning, or training from scratch."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from octjax.augment import Draw, Preprocessing
from octjax.data.pairs import SameScan
from octjax.errors import InputError, warn
from octjax.inference.load import load_encoder
from octjax.inference.weights_file import save_encoder
from octjax.metrics import Score
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.base import Outputs, mean_loss
from octjax.targets.kinds import Labels, read_labels, resolve
from octjax.targets.scores import score_rows
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.config.specs import SupervisedSpec
from octjax.training.objectives.base import Weights
from octjax.training.objectives.supervised import CLASS_COLUMN, Supervised
from octjax.training.tasks import predictor
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.predictor import Head, Predictor
from octjax.training.tasks.reference import FeatureStatistics, Inside
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows, Subset, check_validation, draw_subsets

logger = logging.getLogger(__name__)

RESAMPLES, MOST_REFERENCE_SCANS = 1_000, 2_000


def declared_task(task: Task, label: str) -> Task:
    """Returns the config's task, with what `--label` says in place of its own."""
    if not isinstance(label, str):
        raise InputError(f"A model learns one task, so label= takes one text, not {label!r}.")
    if label:
        given, names = Task.parse(label), ("label", "positive", "negative", "window_days")
        named = replace(task, **{name: getattr(given, name) for name in names})
        task = given.with_follow_up_of(task) if given.is_forecast else named
    if not task.label:
        raise InputError("Say what to learn, with --label COLUMN.")
    return task


@dataclass(frozen=True, eq=False)
class TargetScaler:
    """Measurements are learnt in standard deviations from their training mean, whatever their unit."""

    mean: Float[np.ndarray, " columns"] | np.float32 = np.float32(0)  # noqa: RUF009
    scale: float = 1.0

    @classmethod
    def fit(cls, targets: np.ndarray) -> "TargetScaler":
        known = np.ma.masked_invalid(targets)
        mean = known.mean(axis=0).filled(known.mean()).astype(np.float32)
        return cls(mean, float((known - mean[None]).std()) or 1.0)

    def transform(self, targets: Any) -> Any:
        return (targets - np.broadcast_to(self.mean, targets.shape)) / np.float32(self.scale)

    def probe(self, head: dict[str, Array], step: int = 0) -> predictor.Probe:
        """Returns the trained head, with its outputs in the label's own unit."""
        weights, bias = (self.scale * np.asarray(head[name], float) for name in ("kernel", "bias"))
        return predictor.Probe(weights, bias + self.mean, steps=step)


@dataclass(frozen=True, eq=False)
class SupervisedTask(TrainingTask):
    spec: SupervisedSpec
    name: str
    labels: Labels
    scaler: TargetScaler
    subset: Subset
    crop: tuple[float, float]

    @classmethod
    def plan(
        cls, spec: SupervisedSpec, store: Store, initial: InitialWeights, task: Task, name: str
    ) -> "SupervisedTask":
        labels = read_labels(resolve(task, store), store)
        subset = _subset(spec, store, labels)
        scaler = (
            TargetScaler.fit(labels.targets[subset.train]) if labels.target.continuous else TargetScaler()
        )
        return cls.build(spec, store, initial, labels, subset, scaler, name)

    @classmethod
    def build(
        cls,
        spec: SupervisedSpec,
        store: Store,
        initial: InitialWeights,
        labels: Labels,
        subset: Subset,
        scaler: TargetScaler,
        name: str,
    ) -> "SupervisedTask":
        """Takes what `plan` works out from one store, and what a consortium agrees on for several."""
        if (target := labels.target).positive_class:
            logger.info(f"{name}: the positive class is {target.positive_class!r}.")

        if len(subset.validation) and labels.patients is not None:
            for doubt in target.doubts(labels.targets[subset.validation], labels.patients[subset.validation]):
                warn(f"{name}, on validation: {doubt}")

        def move(draw: Draw, annotation: Array) -> Array:
            return scaler.transform(target.in_view(draw, annotation, store.images.shape[1]))

        objective = Supervised(
            len(target.initial_bias(np.ones((1, labels.targets.shape[1]), np.float32), spec.positive_weight)),
            partial(mean_loss, target.loss, positive_weight=spec.positive_weight),
            None if target.annotations(store) is None else move,
        )
        scratch = Preprocessing(spec.from_scratch.size, spec.from_scratch.embedding_crop)
        inputs = initial.encoder.preprocessing_for(store.images.shape[1:3]) if initial.encoder else scratch
        views = replace(inputs, size=spec.input_size or inputs.size).weak_views(**spec.views)
        model, spec = initial.model(spec, objective, views, SameScan()), initial.adopt(spec)
        return cls(spec, store, model, name, labels, scaler, subset, inputs.crop, initial=initial)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        annotations = self.labels.target.annotations(self.store)  # these are scaled after they have moved
        targets = self.scaler.transform(self.labels.targets) if annotations is None else annotations
        return {"images": self.store.images, "targets": targets}

    def rows(self, split: str) -> Rows:
        return self.subset.train if split == "train" else self.subset.validation

    def table(self, rows: Rows) -> pd.DataFrame:
        return pd.DataFrame({CLASS_COLUMN: self.labels.codes(rows)})

    def among(self, held: np.ndarray) -> "SupervisedTask":
        train, validation = (rows[held[rows]] for rows in (self.subset.train, self.subset.validation))
        labels = self.subset.labels - len(self.subset.train) + len(train)
        return replace(self, subset=Subset(labels, self.subset.repeat, train, validation))

    def outputs(self, weights: Weights, rows: Rows, everywhere: bool = False) -> Outputs:
        """Returns the model's outputs, computed on the one device that holds the weights, or on all."""
        device = None if everywhere else jax.tree.leaves(weights)[0].device
        features = self.as_encoder(weights, self.crop).embed_rows(self.store.images, rows, device=device)
        return self.scaler.probe(weights.params["head"])(features)

    def evaluate_fn(self, rows: Rows, seed: int) -> Callable[[Weights], Score]:
        return lambda weights: self.labels.site_score(rows, self.outputs(weights, rows))

    def validate(self, weights: Weights) -> EvalOutputs:
        outputs = self.outputs(weights, rows := self.subset.validation, everywhere=True)
        return EvalOutputs(self.labels.score(rows, outputs), rows, outputs)

    def record(self, rows: Rows) -> dict[str, Any]:
        # A store's labels can be updated, and a run must not be resumed on other ones.
        labels = hashlib.sha256(rows.tobytes() + self.labels.targets[rows].tobytes()).hexdigest()[:32]
        return super().record(rows) | {"task": asdict(self.labels.task), "labels_digest": labels}

    def saved_best(self, run: Run) -> Best:
        if not (run.path / predictor.FILE).exists():
            return Best()
        [saved] = predictor.read_predictors(run.path)
        return Best(saved.score.signed, saved.head.probe.steps)

    def save(self, run: Run, weights: Weights, at: Position, found: EvalOutputs | None) -> None:
        probe = self.scaler.probe(weights.params["head"], at.step)
        rows, outputs = found[1:3] if found else (self.subset.validation[:0], np.empty((0, len(probe.bias))))
        assert rows is not None and outputs is not None
        head = Head.fit(probe, outputs, self.labels, replace(self.subset, validation=rows), self.store)
        self.save_model(run, weights, at, head)

    def save_model(self, run: Run, weights: Weights, at: Position, head: Head) -> None:
        encoder = self.as_encoder(weights, self.crop)
        origin = "model", None, predictor.digest(encoder), None
        shape = predictor.preparation(self.store), self.store.surfaces
        save_encoder(encoder, run.path / Run.ENCODER, at.step, at.steps)
        predictor.save_predictors([Predictor(*origin, self.name, self.labels.task, head, *shape)], run.path)

    def add_reference(self, run: Run, train: Rows, validation: Rows) -> None:
        """Adds to a finished run's model what `validate` compares an outside cohort with."""
        [saved] = predictor.read_predictors(run.path)
        if saved.inside or not len(validation):
            return
        encoder = load_encoder(run.path, precision=self.spec.precision, variants=self.spec.variants)
        sample = np.random.default_rng(self.spec.seed).permutation(train)[:MOST_REFERENCE_SCANS]
        features = encoder.embed_rows(self.store.images, np.concatenate([np.sort(sample), validation]))
        learnt, held_out = np.split(features, [len(sample)])
        labels, head, patients = (
            self.labels,
            saved.head,
            self.store.scans["patient_id"].to_numpy()[validation],
        )
        outputs = head.probe(held_out)
        scores = score_rows(
            labels, validation, patients, outputs, head.calibration, RESAMPLES, self.spec.seed
        )
        classes = labels.codes(validation), labels.target.class_names
        inside = Inside.of("validation", scores, patients, *classes, labels.unit)
        statistics = FeatureStatistics.fit(learnt, held_out)
        predictor.save_predictors([replace(saved, statistics=statistics, inside=inside)], run.path)


def _subset(spec: SupervisedSpec, store: Store, labels: Labels) -> Subset:
    """Returns the very scans that `evaluate` gives a probe with this seed and number of labels."""
    sizes = (spec.label_count,) if spec.label_count else ()
    sampling = Sampling(sizes, len(store), seeds=1, folds=0, validation_share=spec.validation_share)
    try:
        check_validation(labels, subsets := draw_subsets(labels, store.scans, sampling, spec.seed))
        return subsets[0]
    except InputError as error:
        raise InputError(f"Task {labels.task.label}: {error}") from None
