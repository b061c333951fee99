"""Classes: two, with one logit, or more, with a logit each."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, ClassVar

import jax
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
from octjax.storage.derived import Formula
from octjax.storage.store import Store
from octjax.storage.task import Task, classes_present, label_column
from octjax.targets.base import UNITS, Fit, Outputs, Pooling, Predictions, Target, Targets, by_unit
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
    predicts_classes = True

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        sides = task.positive + task.negative
        present = classes_present(store, task.label, ())
        listed = [name for name in sides if any(findings(name) < findings(value) for value in present)]
        classes_present(store, task.label, tuple(x for x in sides + task.classes if x not in listed))
        classes = task.classes or present
        if not sides and not 2 <= len(classes) <= (2 if cls is Binary else MOST_CLASSES):
            other = f"column, or the positive classes with --label {task.label}=CLASS,CLASS"
            raise InputError(
                f'{store.path}, column "{task.label}": its {len(classes):,} classes ({some(list(classes))}) '
                f"make no task. Choose another {'cut-off' if Formula.parse(task.label) else other}.",
                "bad-classes",
            )
        _check_names(task, store, present)
        if not sides and len(classes) > 2:
            if task.grades and sorted(task.grades) != sorted(classes):
                raise InputError(
                    f'{store.path}, column "{task.label}": the grades {", ".join(task.grades)} are not its '
                    f"classes, {some(list(classes))}. Name each class once, from the mildest to the worst.",
                    "grade-order",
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
                "Give each side its own classes.",
                "bad-classes",
            )
        return replace(task, kind=Binary.kind, positive=positive, negative=negative, classes=())

    def one_hot(self, store: Store, groups: Sequence[tuple[str, ...]]) -> tuple[Targets, dict[str, int]]:
        """Reads the label as a column for each group of classes."""
        column = label_column(store, self.task.label).map(as_text, "ignore")
        member = np.stack([column.isin(group) for group in groups], axis=1)
        excluded = {"no label": column.isna(), "another class": column.notna() & ~member.any(axis=1)}
        targets = np.where(member.any(axis=1, keepdims=True), member, np.nan).astype(np.float32)
        return targets, {reason: int(scans.sum()) for reason, scans in excluded.items()}

    def main_score(self, targets: Targets, outputs: Outputs, weights: Weights, patients: np.ndarray) -> Draws:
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

    def effects(self) -> dict[str, int]:
        if self.positive_class:
            return {"odds ratio": 0}
        first, *others = self.class_names
        return {f"odds ratio of {name} to {first}": code for code, name in enumerate(others, 1)}

    def calibrate(
        self, targets: Targets, outputs: Outputs, patients: np.ndarray | None = None, goal: Goal | None = None
    ) -> Calibration:
        return calibrate(targets, outputs, patients, goal)

    def columns(self, outputs: Outputs, fit: Fit) -> dict[str, np.ndarray]:
        calibration = fit.calibration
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
        classes = [""] if self.positive_class else [f" of {name}" for name in names]
        numbers = [what + name for what in ("risk", "logit") for name in classes]
        return dict(zip(["truth", "predicted", *numbers], values, strict=True))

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

    def pooling(self, how: str = "mean") -> Pooling:
        task = self.task
        normal = [is_normal(side, task.label) for side in (task.negative, task.positive)]
        # The code of the class that a unit has if any of its scans has, or None if the task does not say.
        worse = 1 if task.is_forecast else normal.index(False) if sum(normal) == 1 else None
        worse = None if Formula.parse(task.label) else worse  # To reach a cut-off may be good or bad.
        worse = int(task.grades[-1] in task.positive) if task.grades else worse
        worst, extreme, side = ("min", "lowest", "negative") if worse == 0 else ("max", "highest", "positive")
        how, score = ("mean", "mean") if how == "mean" else (worst, extreme)
        rule = f"score is the {score} of its scans' logits."
        truth = f"Its truth is {side} if any scan's label is."
        return Pooling(UNITS, by_unit(worst), how, rule, truth, worse is not None)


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
    def ranks(self) -> Int[np.ndarray, " classes"] | None:
        """Each class's place among the grades, or None if the classes are in no order."""
        if self.task.grades:
            return np.array([self.task.grades.index(name) for name in self.task.classes])
        numbers = pd.to_numeric(pd.Series(self.task.classes), errors="coerce").to_numpy(float)
        unordered = np.isnan(numbers).any() or CLASSES in said_of(self.task.label, self.task.codes)
        return None if unordered else numbers.argsort().argsort()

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

    def pooling(self, how: str = "mean") -> Pooling:
        agreed = "the class on which their labels agree, with a normal one giving way to any other"
        score, truth = (
            "mean" if how == "mean" else "highest",
            agreed if self.ranks is None else "their worst grade",
        )
        rule = f"score for a class is the {score} of its scans' log-probabilities."
        # Numbers in a column such as `diagnosis` may be grades, or may be codes.
        numbered = self.ranks is not None and not self.task.grades
        doubtful = numbered and is_named_for_codes(self.task.label)
        ordered = not doubtful or NUMBERS in said_of(self.task.label, self.task.codes)
        return Pooling(UNITS, self._truth, how, rule, f"Its truth is {truth}.", ordered, _log_probabilities)

    def _truth(self, targets: Targets, units: Int[np.ndarray, " scans"]) -> Targets:
        present = by_unit("max")(targets, units)
        if (ranks := self.ranks) is None:
            normal = np.array([is_normal([name], self.task.label) for name in self.class_names])
            present = np.where(normal & present[:, ~normal].any(axis=1, keepdims=True), 0, present)
            return np.where(present.sum(axis=1, keepdims=True) == 1, present, np.nan)
        return np.eye(len(ranks), dtype=targets.dtype)[(present * (ranks + 1)).argmax(axis=1)]


def _log_probabilities(logits: Outputs) -> Outputs:
    return (
        jax.nn.log_softmax(logits, axis=1) if isinstance(logits, jax.Array) else log_softmax(logits, axis=1)
    )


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
            f"{shlex.quote(name + '=' + ','.join(unknown))}. If it is a class, pass "
            f"--codes {name}={CLASSES}.",
            "missing-codes",
        )
    twins = [(a, b) for a, b in combinations(() if sides else present, 2) if findings(a) == findings(b)]
    if twins:
        raise InputError(
            f'{store.path}, column "{name}": {twins[0][0]!r} and {twins[0][1]!r} would be two classes. Name '
            f"the positive one, as in --label {name}=CLASS, which finds it in any case and in any list.",
            "bad-classes",
        )


def without_a_class(codes: class_scores.Codes, logits: Outputs) -> Score:
    """Returns what a site validates by if it lacks a class (Lu et al.).

    That is the AUROC of all other classes against the first, which counts as normal. Where a side of that is
    missing too, it is the cross-entropy.
    """
    logs = log_probabilities(logits)
    if 0 < np.count_nonzero(codes) < len(codes):
        return Score(
            "abnormal_auroc", float(metrics.auroc(codes > 0, -logs[:, 0], np.ones((len(codes), 1)))[0])
        )
    return Score("loss", float(-logs[np.arange(len(codes)), codes].mean()), greater_is_better=False)


def log_probabilities(logits: Outputs) -> Outputs:
    """Returns a column for each class, also where two classes have one logit."""
    return log_softmax(np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits, axis=1)
