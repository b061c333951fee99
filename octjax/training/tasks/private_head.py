"""A linear head on a frozen encoder, learnt from sums of its patients' clipped gradients.

The head takes the leading components of the features of public scans, as noise in the others would only
hurt. The finished model is an ordinary one, whose head has that reduction folded in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from octjax.data.sampling import UnitCounts
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.labels import Probe
from octjax.inference.pooling import Pooler, initial_attention
from octjax.inference.reference import Features
from octjax.targets.base import Outputs, Targets, summed_loss
from octjax.training.objectives.base import Weights
from octjax.training.tasks.private_checks import check_patients
from octjax.training.tasks.private_scaling import SCALING
from octjax.training.tasks.private_sums import clipped_sum, padded
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.supervised import SupervisedTask

RADIUS = 3.0
"""The usual norm of the head's inputs. At a `clip_norm` of 1, risks that are wrong by a third are clipped."""


@dataclass(frozen=True, eq=False)
class PrivateHeadTask(SupervisedTask):
    _embedded: list[Features] = field(default_factory=list)
    """Copies of the task share the store's features, as simulated sites do."""
    _lock: Any = field(default_factory=Lock)

    def made_private(self) -> Self:
        if self.own_store is not None and self.spec.is_private:
            check_patients(self)
        return self

    def first_weights(self) -> Weights:
        inputs, outputs = self._reduction["matrix"].shape[1], self.labels.head_size
        head = {"kernel": np.zeros((inputs, outputs), np.float32), "bias": np.zeros(outputs, np.float32)}
        return Weights({"head": head}, {}, {})

    def features(self, rows: Rows) -> Features:
        return (self._of_store()[rows] - self._reduction["mean"]) @ self._reduction["matrix"]

    def clipped_gradients(self, weights: Weights, rows: Rows, targets: Targets) -> dict[str, Any]:
        head, scaling = jax.device_get((weights.params["head"], weights.frozen[SCALING]))
        inputs = (self.features(rows) - scaling["feature_centre"]) * (RADIUS / scaling["feature_size"])
        units, patients = self.examples(rows), self.patients[rows]
        places = units.index, pd.Series(rows).groupby(units.index).cumcount().to_numpy()

        def by_unit(values: np.ndarray) -> np.ndarray:
            """Returns units × slices, with zeros where a unit has fewer slices than the largest."""
            table = np.zeros((len(units.first), self._most_slices, *values.shape[1:]), np.float32)
            table[places] = values
            return padded(table, 0)

        outputs, present = by_unit(inputs @ head["kernel"] + head["bias"]), by_unit(np.ones(len(rows))) > 0
        present[:, 0] = True  # A unit that only pads has one slice, and no targets.
        truth = padded(targets[units.first].astype(np.float32), np.nan)
        errors = np.asarray(self._errors(outputs, by_unit(self.positions[rows]), present, truth))[places]
        errors = errors / (self.spec.privacy.clip_norm * np.bincount(patients[units.first])[patients, None])
        total = clipped_sum(patients, np.column_stack([inputs, np.ones(len(rows))]), errors)
        return {"head": {"kernel": total[:-1], "bias": total[-1]}}

    def probe(self, weights: Weights, step: int = 0) -> Probe:
        head, scaling = jax.device_get((weights.params["head"], weights.frozen[SCALING]))
        kernel = head["kernel"].astype(float) * (RADIUS / scaling["feature_size"])
        folded = self._reduction["matrix"] @ kernel
        bias = head["bias"] - scaling["feature_centre"] @ kernel - self._reduction["mean"] @ folded
        return self.scaler_for(weights).probe({"kernel": folded, "bias": bias}, step)

    def pooler(self, weights: Weights, counts: Sequence[UnitCounts] = ()) -> Pooler | None:
        return super().pooler(weights.replace(params={"attention": {"embedding": self._attention}}), counts)

    def outputs(self, weights: Weights, rows: Rows, everywhere: bool = False) -> Outputs:
        return self.answer(self.probe(weights), self.pooler(weights), self._of_store()[rows], rows)

    def as_encoder(self, weights: Weights, crop: tuple[float, float]) -> Encoder:
        return replace(self._encoder, origin=self.initial.origin)

    def _of_store(self) -> Features:
        with self._lock:
            if not self._embedded:
                self._embedded.append(FeatureCache(self.store, None).plain(self._encoder))
        return self._embedded[0]

    @property
    def _encoder(self) -> Encoder:
        assert self.initial.encoder
        return self.initial.encoder

    @cached_property
    def _reduction(self) -> dict[str, np.ndarray]:
        count = self._encoder.feature_count
        return self.initial.reduction or {"mean": np.zeros(count, "f"), "matrix": np.eye(count, dtype="f")}

    @property
    def _attention(self) -> np.ndarray | None:
        """It stays as training would start it, and leans to the slices that look worst."""
        attends = self.spec.pooling == "attention"
        return initial_attention(self.labels.head_size, self.labels.target) if attends else None

    @cached_property
    def _most_slices(self) -> int:
        return int(np.bincount(self.examples(self.rows("train")).index).max(initial=1))

    @cached_property
    def _errors(self) -> Any:
        """Gives the gradient of each unit's loss for the outputs of its slices."""
        target, pooler = self.labels.target, Pooler(self.spec.unit, self.spec.pooling, self._attention)

        def loss(outputs: Float[Array, "units slices n"], positions: Any, mask: Any, targets: Array) -> Array:
            slices: Any = outputs, positions, mask
            pooled: Any = outputs[:, 0] if pooler.unit == "scan" else pooler(lambda x: x, target, *slices)
            return summed_loss(target.loss, pooled, targets, self.spec.positive_weight)[0]

        return jax.jit(jax.grad(loss))
