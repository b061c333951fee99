"""Finds the kind of label that a task is, and reads its labels from a store."""

from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Int

from octjax.common.registry import implementations
from octjax.errors import BadConfig, InputError
from octjax.metrics import Metric, Score, Weights
from octjax.statistics import Draws
from octjax.storage.derived import Formula
from octjax.storage.splits import is_measurement
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.targets.base import Outputs, Predictions, Target, Targets
from octjax.targets.codes import check_codes, check_times, decoded
from octjax.targets.labels.classification import without_a_class


@dataclass(frozen=True, eq=False)
class Labels:
    """A task's targets, row for row with a store."""

    target: Target
    targets: Targets
    excluded: dict[str, int] = field(default_factory=dict)
    """The number of scans without a label, by reason."""
    unit: str = ""
    unit_factor: float = 1.0
    patients: Int[np.ndarray, " scans"] | None = None
    """A code for each scan's patient. Without them, each scan is a patient."""

    @property
    def task(self) -> Task:
        return self.target.task

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.targets).all(axis=1)

    @property
    def head_size(self) -> int:
        """The number of outputs that a head gives for a scan."""
        return len(self.target.initial_bias(np.ones((1, self.targets.shape[1]), np.float32), 1.0))

    def codes(self, rows: np.ndarray) -> Int[np.ndarray, " rows"]:
        return self.target.codes(self.targets[rows])

    def can_score(self, rows: np.ndarray) -> bool:
        return len(rows) > 0 and self.target.can_score(self.codes(rows))

    def weighted_scores(self, rows: np.ndarray, outputs: Outputs, weights: Weights) -> Draws:
        """Returns the main metric, in `unit`, under each weighting of these rows."""
        patients = np.arange(len(outputs)) if self.patients is None else self.patients[rows]
        return self.target.main_score(self.targets[rows], outputs, weights, patients) * self.unit_factor

    def take(self, rows: np.ndarray) -> "Labels":
        patients = None if self.patients is None else self.patients[rows]
        return replace(self, targets=self.targets[rows], patients=patients)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        """Returns every metric under each weighting, with the main one first and in `unit`."""
        scores, main = self.target.scores(predictions, weights), self.target.metrics[0].name
        return scores | {main: scores[main] * self.unit_factor}

    def score(self, rows: np.ndarray, outputs: Outputs) -> Score:
        value = self.weighted_scores(rows, outputs, np.ones((len(rows), 1)))[0] if len(rows) else np.nan
        return self.target.metrics[0].score(value)

    def site_score(self, rows: np.ndarray, outputs: Outputs) -> Score:
        """Scores a site's validation scans, which may lack a class. Outputs that are not finite score NaN."""
        codes, target = self.codes(rows), self.target
        lacks = target.predicts_classes and len(np.unique(codes)) < len(target.class_names)
        score = without_a_class(codes, outputs) if lacks else self.score(rows, outputs)
        return score if np.isfinite(outputs).all() else score._replace(value=np.nan)


def target_classes() -> dict[str, type[Target]]:
    folders = ("octjax.targets.labels", "octjax.targets.survival")
    return {cls.kind: cls for folder in folders for cls in implementations(folder, Target) if cls.kind}


def target_class(kind: str) -> type[Target]:
    if kind not in (known := target_classes()):
        raise InputError(f"Unknown kind of task {kind!r}. Use one of {', '.join(known)}.", "unknown-name")
    return known[kind]


def find_metric(name: str) -> Metric:
    plain, _, days = name.partition("@")
    if days:
        metric = find_metric(plain)
        return metric._replace(name=name, title=f"{metric.title} at {days} days")
    found = {metric for cls in target_classes().values() for metric in cls.metrics if metric.name == name}
    if len(found) != 1:
        raise BadConfig(f"The kinds of label define {len(found)} metrics called {name!r}, and not one.")
    return found.pop()


def resolve(task: Task, store: Store) -> Task:
    """Checks a task against a store, and spells out its kind and classes, so it means the same anywhere."""
    kind, store = choose_kind(task, store), decoded(store, task.codes)
    if "patient_id" in store.scans:  # A consortium's coordinator has only the names of the classes.
        check_label(task, store)
    return target_class(kind).resolve(replace(task, kind=kind), store)


def check_label(task: Task, store: Store) -> None:
    """Refuses a label that seems to hold codes, unless the task says what becomes of each of its values."""
    for text in task.codes or ():
        label_column(store, text.partition("=")[0])
    target = target_class(choose_kind(task, store))
    if task.is_forecast:
        # In a column of events with no blank, `EventTable` asks whether such a time stands for no event.
        has_blanks = task.label in store.scans and store.scans[task.label].hasnans and not task.positive
        for name in [task.label] * has_blanks + task.outcome_columns:
            check_times(decoded(store, task.codes), name, task.codes, task.negative * (name == task.label))
    elif target.predicts_classes or target.kind == "regression":
        label_column(store, task.label)
        if Formula.parse(task.label) or not ((task.positive and task.negative) or task.classes):
            named = task.positive + task.negative + (task.grades or ())
            check_codes(decoded(store, task.codes), task.label, task.codes, named, task.kind == "regression")


def choose_kind(task: Task, store: Store) -> str:
    kind = task.kind if task.kind == "auto" else target_class(task.kind).kind
    if kind == "layers" or (task.label == "layers" and "layers" not in store.scans):
        kind = "layers"
    elif task.window_days is not None and kind != "time":
        kind = "conversion" if task.protocol or task.censored != "drop" else "window"
    elif kind == "auto":
        column = label_column(decoded(store, task.codes), task.label)
        formula = Formula.parse(task.label)
        measured = not formula.comparison if formula else is_measurement(column)
        measured &= not task.positive + task.negative
        kind = "regression" if measured else "multiclass"
    return kind


def read_labels(task: Task, store: Store) -> Labels:
    """Reads the labels of a resolved task."""
    target, store = target_class(task.kind)(task), decoded(store, task.codes)
    return Labels(target, *target.read(store), *target.unit(store), store.scans["patient_id"].factorize()[0])
