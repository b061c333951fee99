"""A private run's server. It learns only from noisy sums, so whatever it makes of them has the same ε.

Each round is one step on the sum of the patients' clipped gradients. The first round begins by counting and
scaling, and the last ends by calibrating, with the sums of `training/tasks/private_sums.py`.
"""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from octjax.errors import TrainingError
from octjax.federation.core.federation import Federation
from octjax.federation.core.fixed_point import decode_noisy
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.messages import ClientMetrics, NoisyIns
from octjax.federation.core.server import Hooks, RoundMetrics, ServerState, Transport
from octjax.federation.core.strategy import GlobalModel
from octjax.privacy.budget import GRADIENT, Budget, in_words
from octjax.privacy.ledger import Released
from octjax.storage.run import Run
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import TrainingTask, Validation
from octjax.training.tasks.private_scaling import SCALING, uncalibrated
from octjax.training.tasks.private_sums import OCTAVES, REACH, plan_budget
from octjax.training.tasks.supervised import SupervisedTask

logger = logging.getLogger(__name__)

CHECKPOINT_ROUNDS = 10
"""The most between two checkpoints. The run keeps its noisy sums since the one before the last."""
CALIBRATION_STEP = 0.6
"""AdaGrad's first step, for the log of the slope and for the offsets."""
Scaling = dict[str, Any]


@dataclass(frozen=True, eq=False)
class PrivateFederation(Federation):
    task: SupervisedTask
    released: Released | None = None

    @classmethod
    def plan(cls, transport: Transport, task: TrainingTask, training: LocalTraining) -> Self:
        assert isinstance(task, SupervisedTask)
        return cls(transport, task.spec, dict.fromkeys(transport.sites, 1), task, training)

    @cached_property
    def budget(self) -> Budget:
        sites = len(self.transport.sites) if self.transport.masked else 1
        return plan_budget(self.spec, self.task.labels.target.continuous, sites)

    @cached_property
    def guarantee(self) -> dict[str, Any] | None:
        return self.budget.guarantee() if self.spec.is_private else None

    def record(self) -> dict[str, Any]:
        """With the noise in the record, a run cannot be resumed with another ε, or with more rounds."""
        record = {"guarantee": self.guarantee or {"rounds": self.spec.rounds}}
        return super().record() | record | {"sites_scans_steps": [[name, 0, 1] for name in self.steps]}

    def saving_in(self, run: Run, checkpoint_every: int, only_last_model: bool) -> tuple[Self, int, bool]:
        logger.info(in_words(self.guarantee) if self.guarantee else "There is no ε, so no noise is added.")
        released = Released(run.path / Run.RELEASED, 2 * CHECKPOINT_ROUNDS + 1)
        return (
            replace(self, released=released),
            min(checkpoint_every, CHECKPOINT_ROUNDS * len(self.steps)),
            True,
        )

    def init(self) -> ServerState:
        site = next(iter(self.transport.sites.values()))
        weights = self.task.first_weights() or self.training.first_weights(self.spec.seed, site)
        inputs, outputs = weights.params["head"]["kernel"].shape
        scaling = {"classes": np.ones(len(self.task.labels.target.class_names) or 1), "doubtful": 0}
        scaling |= {"label_centre": 0, "label_size": 1, "feature_centre": np.zeros(inputs), "feature_size": 1}
        weights = self._with(weights, scaling | uncalibrated(outputs))
        optimizer = self.transport.mesh.replicate(self.spec.optimizer.direction().init(weights.params))
        return ServerState(np.zeros((), np.int32), (weights, optimizer), [])

    def model(self, state: ServerState) -> Weights:
        return state.server[0]

    def round(self, state: ServerState, hooks: Hooks | None = None) -> tuple[ServerState, RoundMetrics]:
        number, (weights, optimizer), hooks = int(state.round), state.server, hooks or Hooks()
        self.transport.begin_round(number, self.spec.rounds, hooks)
        if number == 0:
            weights = self._prepared(weights)
        total = self._sum(GRADIENT, number, weights).astype(np.float32)
        weights, optimizer = self._step((weights, optimizer), total, np.int32(number))
        if number + 1 == self.spec.rounds:
            weights = self._calibrated(weights)
        for _ in self.steps:
            hooks.on_step()
        took_part = ClientMetrics(True, 0, {"loss": np.nan}, 1, None)
        after = ServerState(np.array(number + 1, np.int32), (weights, optimizer), [])
        return after, RoundMetrics(dict.fromkeys(self.steps, took_part), {})

    def validate(self, weights: Weights, saving: bool = False, number: int = 0) -> Validation | None:
        """No ε is spent on a score."""
        return None

    def warn_of_unvalidated(self) -> None:
        pass

    def _prepared(self, weights: Weights) -> Weights:
        """Returns the first weights with the classes' counts, a bias to suit them, and the scales."""
        counts, noise = self._sum("classes", 0, weights), self._noise("classes")
        classes = np.maximum(counts, 0.5 + noise / 2)
        head = weights.params["head"] | {"bias": self.task.first_bias(classes)}
        weights = weights.replace(params=weights.params | {"head": head})
        weights = self._with(weights, {"classes": classes, "doubtful": counts.min() < 2 * noise})
        for subject in REACH:
            if f"{subject}_size" in self.budget.mechanisms:
                weights = self._located(subject, weights)
        return weights

    def _located(self, subject: str, weights: Weights) -> Weights:
        """Finds a size and a centre by turns, as each makes the other more exact."""
        size, centre = f"{subject}_size", f"{subject}_centre"
        for number in range(turns := self.budget.mechanisms[size].releases):
            found = self._size(size, number, weights)
            weights = self._with(weights, {size: found} if found else {} if number else {"doubtful": True})
            if number + 1 < turns:
                now = jax.device_get(weights.frozen[SCALING])
                total = _denoised(self._sum(centre, number, weights), self._noise(centre))
                shift = total.reshape(now[centre].shape) * REACH[subject] * now[size] / now["classes"].sum()
                weights = self._with(weights, {centre: now[centre] + shift})
        return weights

    def _size(self, name: str, number: int, weights: Weights) -> float | None:
        """Returns the usual distance from the centre, unless the noise hides it."""
        counts = self._sum(name, number, weights)
        peak = np.convolve(counts, np.ones(3), "valid").argmax()
        if (near := counts[peak : peak + 3]).sum() <= 3 * np.sqrt(3) * self._noise(name):
            return None
        return float(2 ** np.average(OCTAVES[peak : peak + 3], weights=np.maximum(near, 0)))

    def _calibrated(self, weights: Weights) -> Weights:
        """Fits a slope and offsets to the target's loss, and averages the later steps to steady them."""
        steps = self.budget.mechanisms["calibration"].releases
        pivot = self.task.first_bias(np.asarray(weights.frozen[SCALING]["classes"]))
        line, squares = np.zeros((steps + 1, 1 + len(pivot))), np.full(2, 1e-12)

        def along(values: np.ndarray) -> Weights:
            slope = np.exp(values[0])
            return self._with(weights, {"slope": slope, "offset": values[1:] + (1 - slope) * pivot})

        for number in range(steps):
            total = self._sum("calibration", number, along(line[number]))
            squares += total[0] ** 2, total[1:] @ total[1:]
            lengths = np.sqrt(squares).repeat([1, len(total) - 1])
            line[number + 1] = line[number] - CALIBRATION_STEP * total / lengths
        return along(line[steps // 2 :].mean(axis=0))

    def _sum(self, name: str, number: int, weights: Weights) -> np.ndarray:
        def draw() -> np.ndarray:
            requests = dict.fromkeys(self.steps, NoisyIns(weights, name, number))
            return self.transport.add_up(requests, "all", spare=0).values["noisy"]

        total = self.released.once(name, number, draw) if self.released else draw()
        if total is None:
            raise TrainingError(
                f"This run has already released the sum {name} {number + 1}, and has lost it. Drawing it "
                "again would spend more than its ε. Restore the run's folder from a copy. Another workdir "
                "starts anew, and what the two spend adds up.",
                "spent",
            )
        return decode_noisy(np.asarray(total))

    def _noise(self, name: str) -> float:
        """Returns its standard deviation in each entry of a total."""
        return self.budget.mechanisms[name].noise_multiplier * np.sqrt(len(self.steps) / self.budget.sites)

    def _with(self, weights: Weights, scaling: Scaling) -> Weights:
        changed = weights.frozen.get(SCALING, {}) | {x: np.asarray(scaling[x], np.float32) for x in scaling}
        return self.transport.mesh.replicate(weights.replace(frozen={SCALING: changed}))

    @cached_property
    def _step(self) -> Any:
        optimizer, privacy = self.spec.optimizer, self.spec.privacy

        def step(current: GlobalModel, total: jax.Array, number: jax.Array) -> GlobalModel:
            weights, state = current
            patients = privacy.sampling_rate * weights.frozen[SCALING]["classes"].sum()
            gradients = ravel_pytree(weights.params)[1](total * privacy.clip_norm / patients)
            gradients = optimizer.clip(gradients, optax.tree.norm(gradients))
            direction, state = optimizer.direction().update(gradients, state, weights.params)
            if "encoder" in direction:
                direction = optimizer.by_layer(direction, self.task.model.encoder)
            change = optax.tree.scale(optimizer.rate(number, self.spec.rounds), direction)
            return weights.replace(params=optax.apply_updates(weights.params, change)), state

        return jax.jit(step, out_shardings=self.transport.mesh.whole)


def _denoised(total: np.ndarray, noise: float) -> np.ndarray:
    """Shrinks a sum by the share of its square that the noise explains (James and Stein)."""
    return total * max(1 - max(len(total) - 2, 0) * noise**2 / (total @ total or 1), 0)
