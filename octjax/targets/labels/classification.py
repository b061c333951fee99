"""Classes: two, with one logit, or more, with a logit each."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int
from scipy.special import log_softmax

from octjax import metrics
from octjax.common.spreadsheets import as_text
from octjax.errors import InputError, some
from octjax.metrics import Metric, Score, Weights
from octjax.statistics import Draws, share, with_a_guess
from octjax.storage.store import Store
from octjax.storage.task import Task, classes_present, label_column
from octjax.targets.base import UNITS, Outputs, Predictions, Target, Targets
from octjax.targets.calibration import Calibration, Goal, calibrate
from octjax.targets.codes import CLASSES, NUMBERS, is_named_for_codes, means_missing, said_of
from octjax.targets.labels import class_figures, class_scores
from octjax.targets.labels.class_names import findings, having, is_normal, is_yes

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

    @property
    def has_order(self) -> bool:
        """Whether it is known what becomes of a unit whose scans differ."""
        raise NotImplementedError

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        sides = task.positive + task.negative
        present = classes_present(store, task.label, ())
        listed = [name for name in sides if any(findings(name) < findings(value) for value in present)]
        classes_present(store, task.label, tuple(x for x in sides + task.classes if x not in listed))
        classes = task.classes or present
        if not sides and not 2 <= len(classes) <= (2 if cls is Binary else MOST_CLASSES):
            raise InputError(
                f'{store.path}, column "{task.label}": its {len(classes):,} classes ({some(list(classes))}) '
                "make no task. Choose another column, or the positive classes with "
                f"--label {task.label}=CLASS,CLASS."
            )
        _check_names(task, store, present)
        if not sides and len(classes) > 2:
            if task.grades and sorted(task.grades) != sorted(classes):
                raise InputError(
                    f'{store.path}, column "{task.label}": the grades {", ".join(task.grades)} are not its '
                    f"classes, {some(list(classes))}. Name each class once, from the mildest to the worst."
                )
            return replace(task, classes=classes)
        if sides:
            positive, negative = _sides(task, present)
        else:
            first, second = classes
            normal = [is_normal([name], task.label) for name in classes]
            turned = normal == [False, True] and not is_yes(second) and not task.classes
            positive, negative = ((first,), (second,)) if turned else ((second,), (first,))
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
        brier = metrics.brier(predictions.targets, predictions.risks, weights)
        # A class picked at random, and stated with certainty, would score this.
        guess = 0.5 if (outputs := predictions.risks.shape[1]) == 1 else 2 - 2 / outputs
        return class_scores.ranking(codes, predictions, weights) | {
            "balanced_accuracy": class_scores.balanced_accuracy(codes, predictions, weights),
            "brier": with_a_guess(brier, guess, predictions.patients, weights),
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

    @property
    def worse(self) -> int | None:
        """The code of the class that a unit has if any of its scans has, or None if the task does not say."""
        task = self.task
        if task.grades:
            return int(task.grades[-1] in task.positive)
        normal = [is_normal(side, task.label) for side in (task.negative, task.positive)]
        return 1 if task.is_forecast else normal.index(False) if sum(normal) == 1 else None

    @property
    def has_order(self) -> bool:
        return self.worse is not None

    def pool_targets(self, targets: Targets, units: Int[np.ndarray, " scans"]) -> Targets:
        return pd.DataFrame(targets).groupby(units).agg("min" if self.worse == 0 else "max").to_numpy()

    def pool_outputs(self, outputs: Outputs, units: Int[np.ndarray, " scans"], pooling: str) -> Outputs:
        return super().pool_outputs(outputs, units, "min" if (pooling, self.worse) == ("max", 0) else pooling)

    def pooling_rule(self, pooling: str) -> str:
        extreme, side = ("lowest", "negative") if self.worse == 0 else ("highest", "positive")
        score = "mean" if pooling == "mean" else extreme
        return f"score is the {score} of its scans' logits. Its truth is {side} if any scan's label is."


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
        unordered = np.isnan(numbers).any() or CLASSES in said_of(self.task.label, self.task.codes)
        return None if unordered else numbers.argsort().argsort()

    @property
    def has_order(self) -> bool:
        """Numbers in a column such as `diagnosis` may be grades, or may be codes."""
        numbered = self.ranks is not None and not self.task.grades
        told = NUMBERS in said_of(self.task.label, self.task.codes)
        return told or not (numbered and is_named_for_codes(self.task.label))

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
            for way in ("linear", "quadratic"):
                kappa = metrics.kappa(ranks[codes], ranks[decisions], weights, **{way: True})
                scores[f"kappa_{way}"] = with_a_guess(kappa, 0, predictions.patients, weights)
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
            normal = np.array([is_normal([name], self.task.label) for name in self.class_names])
            present = np.where(normal & present[:, ~normal].any(axis=1, keepdims=True), 0, present)
            return np.where(present.sum(axis=1, keepdims=True) == 1, present, np.nan)
        return np.eye(len(ranks), dtype=targets.dtype)[(present * (ranks + 1)).argmax(axis=1)]

    def pool_outputs(self, outputs: Outputs, units: Int[np.ndarray, " scans"], pooling: str) -> Outputs:
        return super().pool_outputs(log_softmax(outputs, axis=1), units, pooling)

    def pooling_rule(self, pooling: str) -> str:
        score = {"mean": "mean", "max": "highest"}[pooling]
        agreed = "the class on which their labels agree, with a normal one giving way to any other"
        truth = agreed if self.ranks is None else "their worst grade"
        return f"score for a class is the {score} of its scans' log-probabilities. Its truth is {truth}."


def _sides(task: Task, present: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the positive and the negative values. A cell that lists a class of one side joins that side."""
    named = task.positive, task.negative
    ours, theirs = (set(having(side, present)) - {*task.positive, *task.negative} for side in named)
    positive = (*task.positive, *(value for value in present if value in ours - theirs))
    negative = (*task.negative, *(value for value in present if value in theirs - ours))
    others = tuple(value for value in present if value not in positive + negative)
    return positive or others, negative or others


def _check_names(task: Task, store: Store, present: tuple[str, ...]) -> None:
    """Refuses a word for missing that would count as a side, and one class that is written in two ways."""
    name, sides = task.label, task.positive + task.negative
    if task.classes or (task.positive and task.negative) or CLASSES in said_of(name, task.codes):
        return
    unknown = [value for value in present if means_missing(value) and value not in sides]
    if unknown and len(present) > 2 and sides:
        raise InputError(
            f'{store.path}, column "{name}": {some(list(map(repr, unknown)))} would count as '
            f"{'negative' if task.positive else 'positive'}. If it means missing, pass --codes "
            f"{shlex.quote(name + '=' + ','.join(unknown))}. If it is a class, pass --codes {name}={CLASSES}."
        )
    twins = [(a, b) for a, b in combinations(() if sides else present, 2) if findings(a) == findings(b)]
    if twins:
        raise InputError(
            f'{store.path}, column "{name}": {twins[0][0]!r} and {twins[0][1]!r} would be two classes. Name '
            f"the positive one, as in --label {name}=CLASS, which finds it in any case and in any list."
        )


def log_probabilities(logits: Outputs) -> Float[np.ndarray, "scans classes"]:
    """Returns a column for each class, also where two classes have one logit."""
    return log_softmax(np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits, axis=1)
