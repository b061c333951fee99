"""The one training step: augment, model, loss, update. It knows no mesh; its callers apply `jit`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, ArrayLike

from octjax.runtime.sharding import Sharded, activations_stay, shard_gradients
from octjax.training.learner import Learner, RawBatch
from octjax.training.objectives.base import Batch, Metrics, Weights
from octjax.training.optimizer import Optimizer


class State(struct.PyTreeNode):
    step: Array
    skipped: Array  # steps that were not finite, and so changed nothing
    skipped_in_a_row: Array
    key: Array  # never changes: each step folds its number into it
    weights: Weights
    optimizer: optax.OptState


class Report(NamedTuple):
    """What a step tells the log. It stays on the device until then."""

    metrics: Metrics
    skipped_in_a_row: Array
    features: Array


@dataclass(frozen=True, eq=False)
class Trainer:
    """Pure functions that start and advance a run of `steps` steps."""

    model: Learner
    optimizer: Optimizer
    steps: int | Array
    proximal_term: tuple[Array, dict[str, Any]] | None = None
    """FedProx's μ and anchor: μ/2·‖params - anchor‖² joins the loss, but for the anchor's None leaves."""
    sharded: Sharded = "none"

    def starting_from(self, start: dict[str, Any] | None) -> "Trainer":
        return replace(self, model=self.model.starting_from(start))

    def init(self, seed: Array, raw: RawBatch) -> State:
        weights_key, views_key = seed_keys(seed)
        weights = self.model.init(weights_key, raw)
        zero = jnp.zeros((), jnp.int32)
        optimizer = self.optimizer.direction().init(weights.params)
        return State(zero, zero, zero, views_key, weights, optimizer)

    def augment(self, state: State, raw: RawBatch) -> Batch:
        return self.model.augment(jax.random.fold_in(state.key, state.step), raw, state.step / self.steps)

    def step(self, state: State, raw: RawBatch) -> tuple[State, Report]:
        return self.update(state, self.augment(state, raw))

    def update(self, state: State, batch: Batch) -> tuple[State, Report]:
        """A step on ready-made views. If anything is not finite, only the counters advance."""
        with activations_stay() if self.sharded == "weights" else nullcontext():
            gradients, forward = self.model.gradients(state.weights, batch)
        gradients = shard_gradients(gradients, self.sharded)
        if self.proximal_term:
            mu, anchor = self.proximal_term
            gradients = jax.tree.map(
                lambda g, w, a: g if a is None else g + mu * (w - a), gradients, state.weights.params, anchor
            )
        rate, gradient_norm = self.optimizer.rate(state.step, self.steps), optax.tree.norm(gradients)
        direction, optimizer = self.optimizer.direction().update(
            self.optimizer.clip(gradients, gradient_norm), state.optimizer, state.weights.params
        )
        direction = self.optimizer.by_layer(direction, self.model.encoder)
        params = optax.apply_updates(state.weights.params, optax.tree.scale(rate, direction))
        weights = state.weights.replace(params=params, batch_stats=forward.batch_stats)
        weights = self.model.objective.after_update(weights, state.step / self.steps)

        finite = jnp.isfinite(forward.loss + gradient_norm + optax.tree.sum(forward.batch_stats))
        state = state.replace(
            step=state.step + 1,
            skipped=state.skipped + ~finite,
            skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
            weights=optax.tree.where(finite, weights, state.weights),
            optimizer=optax.tree.where(finite, optimizer, state.optimizer),
        )
        metrics = {
            "loss": forward.loss,
            **forward.metrics,
            "gradient_norm": gradient_norm,
            "learning_rate": rate,
        }
        return state, Report(metrics, state.skipped_in_a_row, forward.features)


def seed_keys(seed: ArrayLike) -> Array:
    """Returns a key for the weights and one for the steps, as plain integers that a checkpoint can hold."""
    return jax.random.split(jax.random.PRNGKey(seed))


def finite_means(reports: Sequence[tuple[Metrics, Any]]) -> dict[str, float]:
    """Each metric's mean over the steps that were not skipped, given their `skipped_in_a_row` beside it."""
    finite = [metrics for metrics, in_a_row in reports if not in_a_row]
    return {
        name: float(np.mean([float(metrics[name]) for metrics in finite])) if finite else np.nan
        for name in reports[0][0]
    }
