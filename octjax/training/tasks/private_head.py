"""A linear head on a frozen encoder, learnt from sums of its patients' clipped gradients.

The head takes the leading components of the features of public scans, as noise in the others would only
hurt. The finished model is an ordinary one, whose head has that reduction folded in.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any, Self

import jax
import numpy as np

from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.labels import Probe
from octjax.inference.reference import Features
from octjax.targets.base import Outputs, Targets
from octjax.training.objectives.base import Weights
from octjax.training.tasks.private_checks import check_patients
from octjax.training.tasks.private_sums import SCALING, clipped_sum, loss_gradients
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
        inputs, outputs = self._reduction["matrix"].shape[1], self.output_count
        head = {"kernel": np.zeros((inputs, outputs), np.float32), "bias": np.zeros(outputs, np.float32)}
        return Weights({"head": head}, {}, {})

    def features(self, rows: Rows) -> Features:
        return (self._of_store()[rows] - self._reduction["mean"]) @ self._reduction["matrix"]

    def clipped_gradients(self, weights: Weights, rows: Rows, targets: Targets) -> dict[str, Any]:
        head, scaling = jax.device_get((weights.params["head"], weights.frozen[SCALING]))
        inputs = (self.features(rows) - scaling["feature_centre"]) * (RADIUS / scaling["feature_size"])
        patients, outputs = self.patients[rows], inputs @ head["kernel"] + head["bias"]
        errors = loss_gradients(self.labels.target.loss, outputs, targets, self.spec.positive_weight)
        errors = errors / (self.spec.privacy.clip_norm * np.bincount(patients)[patients, None])
        total = clipped_sum(patients, np.column_stack([inputs, np.ones(len(rows))]), errors)
        return {"head": {"kernel": total[:-1], "bias": total[-1]}}

    def probe(self, weights: Weights, step: int = 0) -> Probe:
        head, scaling = jax.device_get((weights.params["head"], weights.frozen[SCALING]))
        kernel = head["kernel"].astype(float) * (RADIUS / scaling["feature_size"])
        folded = self._reduction["matrix"] @ kernel
        bias = head["bias"] - scaling["feature_centre"] @ kernel - self._reduction["mean"] @ folded
        return self.scaler_for(weights).probe({"kernel": folded, "bias": bias}, step)

    def outputs(self, weights: Weights, rows: Rows, everywhere: bool = False) -> Outputs:
        return self.probe(weights)(self._of_store()[rows])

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
