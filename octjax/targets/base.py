"""What a kind of label must define for probes, fine-tuning, federation, `predict` and reports to take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from octjax.augment import Draw
from octjax.metrics import Metric, Weights
from octjax.statistics import Draws
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.calibration import Calibration, Goal

Targets = Float[np.ndarray, "scans columns"]
"""What is to be predicted of each scan. NaN is unknown."""
Outputs = Float[np.ndarray, "scans outputs"]
"""What a head gives: logits of classes, or measurements in their own unit."""
Loss = Callable[[Array, Array, float], Array]


UNITS = ("scan", "visit", "eye", "patient")
POOLINGS = ("attention", "max", "mean", "features")
OF_OUTPUTS = ("mean", "max")
"""The poolings that need only the outputs of a model of single scans."""


Pool = Callable[[np.ndarray, Int[np.ndarray, " scans"]], np.ndarray]
"""Takes a row for each scan and each scan's unit, and gives a row for each unit."""


class Fit(NamedTuple):
    """What a model's columns depend on, besides its outputs."""

    calibration: Calibration | None
    size: tuple[int, ...]
    surfaces: int
    """With `size`, those of the scans that it learnt from."""
    horizons_days: Sequence[float] = ()
    """What `predict --horizon` asks for."""


def unchanged(outputs: Outputs) -> Outputs:
    return outputs


class Pooling(NamedTuple):
    """How the scans of a visit, an eye or a patient get one result."""

    units: tuple[str, ...]
    """What may get one result."""
    targets: Pool
    """Gives each unit's truth, or NaN where its scans leave that open."""
    reduction: str
    """What is taken of its scans' `scores`: "mean", "max" or "min"."""
    rule: str
    """Says what the `reduction` does, as it continues "Each eye's"."""
    truth: str = ""
    """A sentence that says what `targets` does."""
    ordered: bool = True
    """False if nothing says which class a unit has when its scans differ."""
    scores: Callable[[Outputs], Outputs] = unchanged
    """Gives outputs with the same answers, in a form that can be pooled. It takes NumPy's or JAX's arrays."""

    def outputs(self, outputs: Outputs, units: Int[np.ndarray, " scans"]) -> Outputs:
        return by_unit(self.reduction)(self.scores(outputs), units)


def by_unit(how: str) -> Pool:
    return lambda values, units: pd.DataFrame(values).groupby(units).agg(how).to_numpy()


class Predictions(NamedTuple):
    """What a model made of some scans of a store, or of the visits, eyes or patients that pool them."""

    rows: Int[np.ndarray, " scans"]
    """Of a pooled unit, its first scan's."""
    patients: Int[np.ndarray, " scans"]
    targets: Targets
    outputs: Outputs
    folds: Int[np.ndarray, " scans"]
    """Under cross-validation, which of the folds' models gave each output. Otherwise 0."""
    risks: Float[np.ndarray, "scans outputs"]
    decisions: Int[np.ndarray, " scans"]
    """Without a calibration, the risks have no columns and the decisions are all 0."""

    @classmethod
    def make(
        cls,
        rows: np.ndarray,
        patients: np.ndarray,
        targets: Targets,
        outputs: Outputs,
        folds: np.ndarray,
        calibrations: Sequence[Calibration | None],
    ) -> "Predictions":
        """Turns the outputs of each fold into risks and decisions, by that fold's calibration."""
        risks = np.zeros((len(rows), calibrations[0].risks(outputs[:1]).shape[1] if calibrations[0] else 0))
        decisions = np.zeros(len(rows), int)
        for fold, calibration in enumerate(calibrations):
            if calibration is not None:
                logits = outputs[within := folds == fold]
                risks[within], decisions[within] = calibration.risks(logits), calibration.decide(logits)
        return cls(rows, patients, targets, outputs, folds, risks, decisions)

    def take(self, chosen: np.ndarray) -> "Predictions":
        return Predictions(*(values[chosen] for values in self))


@dataclass(frozen=True)
class Target:
    """A kind of label. A subclass in a file of `labels/` or `survival/` is chosen by its `kind`.

    It must write `read`, `loss`, `main_score` and `columns`. The other methods have defaults.
    """

    task: Task

    kind: ClassVar[str] = ""
    metrics: ClassVar[tuple[Metric, ...]]
    """The metrics that it reports. The first is the main one, by which models are chosen."""
    continuous: ClassVar[bool] = False
    """True if the outputs are measurements like the targets. They are then rescaled for training."""
    predicts_classes: ClassVar[bool] = False
    """True if it decides among its `class_names`. Otherwise, any only stratify and describe the scans."""
    note: ClassVar[str] = ""
    """A sentence for the report, on how to read the results."""
    calibration_class: ClassVar[type[Calibration]] = Calibration

    # Reading a store.

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        """Checks the task against a store, and fills in what it leaves open, such as its classes."""
        return task

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        """Returns each scan's targets, and the number of scans left out for each reason."""
        raise NotImplementedError

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes in the order of their codes, if there are any."""
        return ()

    @property
    def positive_class(self) -> str | None:
        """Of two classes, the one whose risk is predicted."""
        return self.class_names[1] if self.predicts_classes and len(self.class_names) == 2 else None

    @property
    def definition(self) -> str:
        """Sentences for a paper's methods and a model card, if the column's name does not say enough."""
        return ""

    def codes(self, targets: Targets) -> Int[np.ndarray, " scans"]:
        """Returns each scan's class, by which subsets are stratified and batches balanced."""
        return np.zeros(len(targets), int)

    def is_certain(self, targets: Targets) -> np.ndarray:
        """Returns which scans surely have the class of their code, unlike one that was lost to follow-up."""
        return np.ones(len(targets), bool)

    def unit(self, store: Store) -> tuple[str, float]:
        """Returns the unit of the main metric, and the factor that converts the targets' unit to it."""
        return "", 1.0

    def geometry(self, size: tuple[int, ...], surfaces: int) -> str:
        """Describes what must be the same in the scans that a model learns from and is tested on."""
        return ""

    # Learning.

    def initial_bias(self, targets: Targets, positive_weight: float) -> Float[np.ndarray, " outputs"]:
        """Returns the bias that a probe starts from. Its length is the size of any head."""
        return np.zeros(targets.shape[1], np.float32)

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        """Returns a loss for each target, or one for each scan. `mean_loss` leaves out the unknown ones."""
        raise NotImplementedError

    def for_least_squares(self, targets: Targets) -> Targets:
        """Returns what a ridge regression should fit, for its predictions to serve as outputs."""
        return targets

    def effects(self) -> dict[str, int]:
        """Returns the outputs whose coefficients mean something, each by the name of what one gives.

        Unless the target is `continuous`, that is the coefficient's exponential.
        """
        return {}

    def annotations(self, store: Store) -> np.ndarray | None:
        """Returns the store's array from which the targets come, if they move with the image."""
        return None

    def in_view(self, draw: Draw, annotation: Array, height: int) -> Float[Array, " columns"]:
        """Returns the targets of a random view, given the scan's annotation."""
        raise NotImplementedError

    # Answering.

    def calibrate(
        self, targets: Targets, outputs: Outputs, patients: np.ndarray | None = None, goal: Goal | None = None
    ) -> Calibration | None:
        """Fits risks and decisions to the validation scans."""
        return None

    def decisions(self, calibration: Calibration | None) -> dict[str, Any]:
        """Returns the threshold as a risk, the rule behind it, and any caution about the model."""
        nothing = {"threshold": None, "rule": "", "no_signal": False, "caution": ""}
        return calibration.describe(binary=self.positive_class is not None) if calibration else nothing

    def for_bins(self, targets: Targets, outputs: Outputs) -> tuple[np.ndarray, Targets, Outputs]:
        """Returns scans, by their place, with targets and outputs whose means can be calibrated instead."""
        return np.arange(len(targets)), targets, outputs

    def pooling(self, how: str = "mean") -> Pooling:
        """Returns how scans are pooled into units, by one of `OF_OUTPUTS`. By default, none can be."""
        return Pooling(("scan",), by_unit("first"), how, "")

    def columns(self, outputs: Outputs, fit: Fit) -> dict[str, np.ndarray]:
        """Returns the columns that `predict` writes."""
        raise NotImplementedError

    # Scoring.

    def can_score(self, codes: Int[np.ndarray, " scans"]) -> bool:
        """Whether scans of these classes are enough to learn from, and to give the main metric."""
        return not self.class_names or len(np.unique(codes)) > 1

    def doubts(self, targets: Targets, patients: Int[np.ndarray, " scans"]) -> list[str]:
        """Returns a warning for each score that these test scans cannot give."""
        return []

    def main_score(self, targets: Targets, outputs: Outputs, weights: Weights, patients: np.ndarray) -> Draws:
        """Returns the main metric under each weighting of the scans, in the targets' own unit."""
        raise NotImplementedError

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        """Returns each of its `metrics` under each weighting, with the main one first."""
        main = self.main_score(predictions.targets, predictions.outputs, weights, predictions.patients)
        return {self.metrics[0].name: main}

    def class_scores(self, predictions: Predictions, weights: Weights) -> dict[str, dict[str, Draws]]:
        """Returns the metrics of each class against the rest, where they say more than `scores` does."""
        return {}

    def prediction_columns(self, predictions: Predictions, store: Store) -> dict[str, Any]:
        """Returns its columns of `predictions.csv`, from which its metrics can be computed again."""
        predicted = self.columns(predictions.outputs, Fit(None, store.images.shape[1:3], store.surfaces))
        return {"truth": predictions.targets[:, 0], "predicted": predicted.get("predicted")}

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        """Returns the numbers behind each kind of figure that the report draws of a model."""
        return {}

    def examples(self, predictions: Predictions, store: Store, encoder: str) -> dict[tuple[str, ...], Any]:
        """Returns the numbers behind a figure of single test scans, by their path under the task's name."""
        return {}


def mean_loss(loss: Loss, outputs: Array, targets: Array, positive_weight: float) -> Float[Array, ""]:
    """Averages a target's `loss` over the targets that are known."""
    total, count = summed_loss(loss, outputs, targets, positive_weight)
    return total / jnp.maximum(count, 1)


def summed_loss(loss: Loss, outputs: Array, targets: Array, positive_weight: float) -> tuple[Array, Array]:
    """Returns the sum of a target's `loss` over the targets that are known, and the number of its terms."""
    known = ~jnp.isnan(targets)
    # A NaN that is masked only afterwards would still spoil the gradient.
    losses = loss(outputs, jnp.where(known, targets, 0), positive_weight)
    known = known.all(axis=1) if losses.ndim == 1 else known
    return jnp.where(known, losses, 0).sum(), known.sum()
