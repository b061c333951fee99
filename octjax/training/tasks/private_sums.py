"""All that a private run learns of its patients: sums to which each adds a vector whose norm is at most 1.

Before the first gradient, it counts the classes and finds the centre and the size of any measurement, and of
a frozen encoder's features. After the last, it calibrates. `federation/core/private.py` asks in that order.
"""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from octjax.networks.pretrained.tensor_files import checksum
from octjax.privacy import randomness
from octjax.privacy.budget import Budget, Portion
from octjax.targets.base import Loss, Outputs, Targets, summed_loss
from octjax.training.config.specs import TrainingSpec
from octjax.training.objectives.base import Weights
from octjax.training.tasks.private_scaling import SCALING, uncalibrated
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.supervised import SupervisedTask

OCTAVES = np.arange(-24, 40)
"""The powers of 2 among which a size is sought, as a measurement may be in any unit."""
REACH = {"label": 2.0, "feature": 1.0}
"""In sizes. A patient who lies further from the present centre counts as lying there."""
SLOPE_UNIT = 2.0
"""The gradient of a calibration's slope is divided by this, so that few patients' are clipped."""
PATIENTS_AT_ONCE = 128


def plan_budget(spec: TrainingSpec, continuous: bool, sites: int) -> Budget:
    """`sites` is the number whose sums are masked together, or 1."""
    portions, privacy = {"classes": Portion(0.05, 1)}, spec.privacy
    if continuous:
        portions |= {"label_size": Portion(0.09, 3), "label_centre": Portion(0.06, 2)}
    if spec.method == "private_head":
        portions |= {"feature_size": Portion(0.04, 2), "feature_centre": Portion(0.05, 1)}
    portions["calibration"] = Portion(0.1, 8)
    steps = privacy.sampling_rate, spec.rounds
    return Budget.divide(privacy.epsilon or math.inf, privacy.delta, portions, *steps, sites)


@dataclass(eq=False)
class PrivateSums:
    """One site's. What a patient adds depends only on that patient, and on the weights."""

    task: SupervisedTask
    train: Rows
    validation: Rows
    _outputs: tuple[str, Outputs] | None = None

    def __call__(self, name: str, weights: Weights, sampling_rate: float = 1.0) -> np.ndarray:
        """Returns one of the sums of `plan_budget`, as a vector."""
        subject, _, what = name.rpartition("_")
        if name == "gradient":
            return self._gradient(weights, sampling_rate)
        if name == "calibration":
            return self._calibration(weights)
        task, scaling = self.task, jax.device_get(weights.frozen[SCALING])
        rows = self.train if subject == "feature" else task.first_scans(self.train)
        if name == "classes":
            return self._mean(rows, np.eye(len(scaling["classes"]))[task.labels.codes(rows)])
        if subject == "feature":
            values = cast(Any, task).features(rows)  # Only a head on a frozen encoder has this sum.
        else:
            values = np.nanmean(task.labels.targets[rows], axis=1, keepdims=True)
        offsets = values.astype(float) - scaling[f"{subject}_centre"]
        if what == "centre":
            return self._mean(rows, offsets / (REACH[subject] * scaling[f"{subject}_size"]))
        with np.errstate(divide="ignore"):  # A distance of 0 is in no octave.
            powers = np.log2(np.linalg.norm(offsets, axis=1, keepdims=True))
        return self._mean(rows, np.maximum(1 - abs(powers - OCTAVES), 0))

    def _gradient(self, weights: Weights, sampling_rate: float) -> np.ndarray:
        patients, found = pd.factorize(self.task.patients[self.train])
        rows = self.train[(randomness.uniform(len(found)) < sampling_rate)[patients]]
        targets = self.task.scaler_for(weights).transform(self.task.labels.targets[rows])
        total = self.task.clipped_gradients(weights, rows, targets)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(total)])

    def _calibration(self, weights: Weights) -> np.ndarray:
        """Returns the loss's gradient for offsets, after that for the log of a slope about the first bias."""
        task, rows = self.task, np.concatenate([self.train, self.validation])
        scaling, first = jax.device_get(weights.frozen[SCALING]), task.first_scans(rows)
        plain = weights.replace(frozen={SCALING: scaling | uncalibrated(len(scaling["offset"]))})
        digest = checksum({str(n): x for n, x in enumerate(jax.tree.leaves(jax.device_get(plain)))}, "")
        scaler = task.scaler_for(plain)
        if not self._outputs or self._outputs[0] != digest:
            self._outputs = digest, scaler.transform(task.outputs(plain, rows))
        scaled, targets = scaling["slope"] * self._outputs[1], scaler.transform(task.labels.targets[first])
        errors = loss_gradients(task.labels.target.loss, scaled + scaling["offset"], targets)
        turned = scaled - scaling["slope"] * task.first_bias(scaling["classes"])
        return self._mean(first, np.column_stack([(errors * turned).sum(axis=1) / SLOPE_UNIT, errors]))

    def _mean(self, rows: Rows, vectors: Float[np.ndarray, "rows n"]) -> np.ndarray:
        patients = self.task.patients[rows]
        return clipped_sum(patients, vectors, 1 / np.bincount(patients)[patients, None]).ravel()


def clipped_sum(
    patients: Int[np.ndarray, " rows"], left: Float[np.ndarray, "rows n"], right: Float[np.ndarray, "rows m"]
) -> Float[np.ndarray, "n m"]:
    """Sums the rows' outer products, with each patient's total scaled down to a norm of 1 if it is longer."""
    codes, total = pd.factorize(patients)[0], np.zeros((left.shape[1], right.shape[1]))
    for start in range(0, codes.max(initial=-1) + 1, PATIENTS_AT_ONCE):
        rows = np.flatnonzero((start <= codes) & (codes < start + PATIENTS_AT_ONCE))
        places, shape = (codes[rows] - start, np.arange(len(rows))), (PATIENTS_AT_ONCE, len(rows))
        each = np.stack([csr_array((x, places), shape) @ left[rows] for x in right[rows].T], axis=2)
        total += _clip_and_add()(each.astype(np.float32))
    return total


def padded(values: np.ndarray, filling: Any) -> np.ndarray:
    """Adds rows up to a power of 4, so that sites of many sizes share few compilations."""
    rows = 4 ** math.ceil(math.log(max(len(values), PATIENTS_AT_ONCE), 4))
    return np.pad(values, [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1), constant_values=filling)


def loss_gradients(loss: Loss, outputs: Outputs, targets: Targets, positive_weight: float = 1.0) -> Outputs:
    """Returns the gradient of each row's loss for its outputs."""
    given = padded(outputs.astype(np.float32), 0), padded(targets.astype(np.float32), np.nan)
    return np.asarray(_loss_gradient(loss, *given, positive_weight))[: len(outputs)]


@partial(jax.jit, static_argnums=0)
def _loss_gradient(loss: Loss, outputs: Array, targets: Array, positive_weight: float) -> Array:
    return jax.grad(lambda x: summed_loss(loss, x, targets, positive_weight)[0])(outputs)


@cache
def _clip_and_add() -> Any:
    from jax_privacy.clipping import clipped_fun  # slow to import

    return jax.jit(clipped_fun(lambda vector: vector, keep_batch_dim=False, l2_clip_norm=1.0))
