"""Classes: two, with one logit, or more, with a logit each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int
from scipy.special import log_softmax

from octjax import metrics
from octjax.data.store import Store
from octjax.errors import InputError, some
from octjax.metrics import Metric, Score, Weights
from octjax.spreadsheets import as_text
from octjax.statistics import Draws, share
from octjax.targets import class_figures, class_scores
from octjax.targets.base import UNITS, Outputs, Predictions, Target, Targets
from octjax.targets.calibration import Calibration, Goal, calibrate
from octjax.targets.task import Task, classes_present, label_column

MOST_CLASSES = 100


class Classification(Target):
    """What binary and multi-class tasks share. The classes found decide which of the two a task is."""

    metrics: ClassVar[tuple[Metric, ...]] = (
        Metric("auroc", "AUROC"),
        Metric("average_precision", "average precision"),
        Metric("balanced_accuracy", "balanced accuracy"),
        Metric("brier", "Brier score", greater_is_better=False, headline=False),
    )
    units: ClassVar[tuple[str, ...]] = UNITS
    predicts_classes = True

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        sides = task.positive + task.negative
        present = classes_present(store, task.label, sides + task.classes)
        classes = task.classes or present
        if not sides and not 2 <= len(classes) <= (2 if cls is Binary else MOST_CLASSES):
            raise InputError(
                f'{store.path}, column "{task.label}": its {len(classes):,} classes ({some(list(classes))}) '
                "make no task. Choose another column, or the positive classes with "
                f"--label {task.label}=CLASS,CLASS."
            )
        if not sides and len(classes) > 2:
            if task.grades and sorted(task.grades) != sorted(classes):
                raise InputError(
                    f'{store.path}, column "{task.label}": the grades {", ".join(task.grades)} are not its '
                    f"classes, {some(list(classes))}. Name each class once, from the mildest to the worst."
                )
            return replace(task, classes=classes)
        others = tuple(name for name in present if name not in sides)
        positive, negative = (
            (task.positive or others, task.negative or others) if sides else (classes[1:], classes[:1])
        )
        if not positive or not negative or set(positive) & set(negative):
            raise InputError(
                f'{store.path}, column "{task.label}": {list(positive)} against {list(negative)} is no task. '
                "Give each side its own classes."
            )
        return replace(task, kind=Binary.kind, positive=positive, negative=negative, classes=())

    def one_hot(self, store: Store, groups: Sequence[tuple[str, ...]]) -> tuple[Targets, dict[str, int]]:
        """Reads the label as a column for each group of classes."""
        column = label_column(store, self.task.label).map(as_text, "ignore")
        member = np.stack([column.isin(group) for group in groups], axis=1)
        excluded = {"no label": column.isna(), "another class": column.notna() & ~member.any(axis=1)}
        targets = np.where(member.any(axis=1, keepdims=True), member, np.nan).astype(np.float32)
        return targets, {reason: int(scans.sum()) for reason, scans in excluded.items()}

    def main_score(self, targets: Targets, outputs: Outputs, weights: Weights) -> Draws:
        return class_scores.over_classes(metrics.auroc, self.codes(targets), outputs, weights)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        codes = self.codes(predictions.targets)
        return class_scores.ranking(codes, predictions, weights) | {
            "balanced_accuracy": metrics.balanced_accuracy(codes, predictions.decisions, weights),
            "brier": metrics.brier(predictions.targets, predictions.risks, weights),
        }

    def fallback_score(self, targets: Targets, outputs: Outputs) -> Score | None:
        """Where a class is missing, returns the AUROC of all other classes against the first, which counts
        as normal. Where a side of that is missing too, returns the cross-entropy (Lu et al.)."""
        codes, logs = self.codes(targets), log_probabilities(outputs)
        if len(np.unique(codes)) == len(self.class_names):
            return None
        if 0 < np.count_nonzero(codes) < len(codes):
            abnormal = metrics.auroc(codes > 0, -logs[:, 0], np.ones((len(codes), 1)))
            return Score("abnormal_auroc", float(abnormal[0]))
        return Score("loss", float(-logs[np.arange(len(codes)), codes].mean()), greater_is_better=False)

    def calibrate(
        self, targets: Targets, outputs: Outputs, patients: np.ndarray | None = None, goal: Goal | None = None
    ) -> Calibration:
        return calibrate(targets, outputs, patients, goal)

    def decisions(self, calibration: Calibration | None) -> dict[str, Any]:
        assert calibration is not None
        return calibration.describe(binary=self.positive_class is not None)

    def columns(
        self, outputs: Outputs, calibration: Calibration | None, size: tuple[int, int], surfaces: int
    ) -> dict[str, np.ndarray]:
        assert calibration is not None
        columns = {"predicted": np.array(self.class_names)[calibration.decide(outputs)]}
        risks, positive = calibration.risks(outputs).T, self.positive_class
        if positive is not None:
            return columns | {"risk": risks[0], f"risk of {positive}": risks[0]}
        return columns | {f"risk of {name}": risk for name, risk in zip(self.class_names, risks, strict=True)}

    def prediction_columns(self, predictions: Predictions, store: Store) -> dict[str, Any]:
        names = list(self.class_names)
        codes = self.codes(predictions.targets), predictions.decisions
        values = (
            *(pd.Categorical.from_codes(one, names) for one in codes),
            *predictions.risks.T,
            *predictions.outputs.T,
        )
        return dict(zip(self.prediction_names, values, strict=True))

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        codes = self.codes(predictions.targets)
        return {
            "curves": class_figures.curves(codes, predictions),
            "confusion": class_figures.confusion(codes, predictions.decisions, self.class_names),
        }


class Binary(Classification):
    kind = "binary"
    metrics = (
        *Classification.metrics,
        Metric("sensitivity", "sensitivity", headline=False),
        Metric("specificity", "specificity", headline=False),
        Metric("ppv", "PPV", headline=False),
        Metric("npv", "NPV", headline=False),
        Metric("calibration_slope", "calibration slope", headline=False),
        Metric("calibration_intercept", "calibration intercept", headline=False),
    )

    @property
    def class_names(self) -> tuple[str, ...]:
        return ", ".join(self.task.negative), ", ".join(self.task.positive)

    @property
    def source_classes(self) -> dict[str, str]:
        sides = zip((self.task.negative, self.task.positive), self.class_names, strict=True)
        return {value: name for side, name in sides for value in side}

    @property
    def prediction_names(self) -> dict[str, type]:
        return {"truth": str, "predicted": str, "risk": float, "logit": float}

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        targets, excluded = self.one_hot(store, [self.task.negative, self.task.positive])
        return targets[:, 1:], excluded

    def codes(self, targets: Targets) -> Int[np.ndarray, " scans"]:
        return targets[:, 0].astype(int)

    def initial_bias(self, targets: Targets, positive_weight: float) -> Float[np.ndarray, " outputs"]:
        """A probe starts at the classes' frequencies, so that an early stop does not catch it on the way."""
        positives, negatives = targets.sum(axis=0), len(targets) - targets.sum(axis=0)
        return np.log((positives + 0.5) / ((negatives + 0.5) / positive_weight), dtype=np.float32)

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        return (1 + (positive_weight - 1) * targets) * optax.sigmoid_binary_cross_entropy(outputs, targets)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        at_threshold = class_scores.against_the_rest(1, self.codes(predictions.targets), predictions, weights)
        return super().scores(predictions, weights) | at_threshold

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        decision = class_figures.decision_curve(predictions.targets[:, 0] == 1, predictions.risks[:, 0])
        return super().figures(predictions) | {"decision": decision}

    def pool_targets(self, targets: Targets, units: Int[np.ndarray, " scans"]) -> Targets:
        return pd.DataFrame(targets).groupby(units).max().to_numpy()

    def pooling_rule(self, pooling: str) -> str:
        score = {"mean": "mean", "max": "highest"}[pooling]
        return f"score is the {score} of its scans' logits. Its truth is positive if any scan's label is."


class Multiclass(Classification):
    kind = "multiclass"
    metrics = (
        *Classification.metrics,
        Metric("accuracy", "accuracy", headline=False),
        Metric("kappa_linear", "linear weighted kappa", headline=False),
        Metric("kappa_quadratic", "quadratic weighted kappa", headline=False),
    )
    note = (
        "AUROC and average precision are means over the classes, each against the rest. The Brier score is a "
        "sum over them, from 0 to 2. The calibration curve is of the likeliest class."
    )

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def source_classes(self) -> dict[str, str]:
        return {name: name for name in self.task.classes}

    @property
    def ranks(self) -> Int[np.ndarray, " classes"] | None:
        """Each class's place among the grades, or None if the classes are in no order."""
        if self.task.grades:
            return np.array([self.task.grades.index(name) for name in self.task.classes])
        numbers = pd.to_numeric(pd.Series(self.task.classes), errors="coerce").to_numpy(float)
        return None if np.isnan(numbers).any() else numbers.argsort().argsort()

    @property
    def prediction_names(self) -> dict[str, type]:
        numbers = [f"{what} of {name}" for what in ("risk", "logit") for name in self.class_names]
        return {"truth": str, "predicted": str} | dict.fromkeys(numbers, float)

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        return self.one_hot(store, [(name,) for name in self.task.classes])

    def codes(self, targets: Targets) -> Int[np.ndarray, " scans"]:
        return targets.argmax(axis=1)

    def initial_bias(self, targets: Targets, positive_weight: float) -> Float[np.ndarray, " outputs"]:
        return np.log((targets.sum(axis=0) + 0.5) / len(targets), dtype=np.float32)

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        return optax.softmax_cross_entropy(outputs, targets)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        codes, decisions = self.codes(predictions.targets), predictions.decisions
        accuracy = share(codes == decisions, np.ones(len(codes), bool), predictions.patients, weights)
        scores = super().scores(predictions, weights) | {"accuracy": accuracy}
        if (ranks := self.ranks) is not None:
            scores["kappa_linear"] = metrics.kappa(ranks[codes], ranks[decisions], weights, linear=True)
            scores["kappa_quadratic"] = metrics.kappa(ranks[codes], ranks[decisions], weights, quadratic=True)
        return scores

    def class_scores(self, predictions: Predictions, weights: Weights) -> dict[str, dict[str, Draws]]:
        codes = self.codes(predictions.targets)
        return {
            name: class_scores.ranking(codes, predictions, weights, code)
            | class_scores.against_the_rest(code, codes, predictions, weights)
            for code, name in enumerate(self.class_names)
        }

    def pool_targets(self, targets: Targets, units: Int[np.ndarray, " scans"]) -> Targets:
        present = pd.DataFrame(targets).groupby(units).max().to_numpy()
        if (ranks := self.ranks) is None:
            return np.where(present.sum(axis=1, keepdims=True) == 1, present, np.nan)
        return np.eye(len(ranks), dtype=targets.dtype)[(present * (ranks + 1)).argmax(axis=1)]

    def pool_outputs(self, outputs: Outputs, units: Int[np.ndarray, " scans"], pooling: str) -> Outputs:
        return super().pool_outputs(log_softmax(outputs, axis=1), units, pooling)

    def pooling_rule(self, pooling: str) -> str:
        score = {"mean": "mean", "max": "highest"}[pooling]
        truth = "the class on which their labels agree" if self.ranks is None else "their worst grade"
        return f"score for a class is the {score} of its scans' log-probabilities. Its truth is {truth}."


def log_probabilities(logits: Outputs) -> Float[np.ndarray, "scans classes"]:
    """Returns a column for each class, also where two classes have one logit."""
    return log_softmax(np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits, axis=1)
