"""The one training step: augment, model, loss, update. It knows no mesh; its callers apply `jit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, ArrayLike

from octjax.models.networks import Network
from octjax.objectives.base import Batch, Metrics, Weights
from octjax.training.model import Model, RawBatch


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


@dataclass(frozen=True)
class Optimizer:
    """AdamW or plain SGD, with a linear warm-up over a fraction of the run, then a cosine to zero."""

    learning_rate: float
    weight_decay: float
    warmup: float
    b1: float
    b2: float
    layer_decay: float | None = None
    name: str = "adamw"
    cosine: bool = True  # otherwise the rate stays where the warm-up leaves it

    def direction(self) -> optax.GradientTransformation:
        """The update at a learning rate of 1. The rate follows the run's step, which skips also advance."""
        if self.name == "sgd":
            return optax.chain(optax.add_decayed_weights(self.weight_decay), optax.sgd(1.0))
        return optax.adamw(1.0, self.b1, self.b2, weight_decay=self.weight_decay)

    def rate(self, step: Array, steps: int | Array) -> Array:
        warmup_steps = jnp.round(self.warmup * steps)
        rising = (step + 1) / jnp.maximum(warmup_steps, 1)
        falling = (1 + jnp.cos(jnp.pi * (step - warmup_steps) / jnp.maximum(steps - warmup_steps, 1))) / 2
        return self.learning_rate * jnp.where(step < warmup_steps, rising, falling if self.cosine else 1.0)

    def by_layer(self, direction: dict[str, Any], encoder: Network) -> dict[str, Any]:
        """Heads learn at the full rate, and each layer below them at `layer_decay` times the one above."""
        if self.layer_decay is None:
            return direction
        layers = {
            name: optax.tree.scale(self.layer_decay ** (encoder.depth("head") - encoder.depth(name)), layer)
            for name, layer in direction["encoder"].items()
        }
        return direction | {"encoder": layers}


@dataclass(frozen=True, eq=False)
class Trainer:
    """Pure functions that start and advance a run of `steps` steps."""

    model: Model
    optimizer: Optimizer
    steps: int | Array
    pull: tuple[Array, dict[str, Any]] | None = None
    """FedProx's μ and anchor: μ/2·‖params - anchor‖² joins what is minimised. Its None leaves are free."""

    def starting_from(self, start: dict[str, Any] | None) -> "Trainer":
        """Lets starting weights be an argument of a compiled `init`, where they would be huge constants."""
        return replace(self, model=replace(self.model, start=start))

    def init(self, seed: Array, raw: RawBatch) -> State:
        weights_key, views_key = seed_keys(seed)
        weights = self.model.init(weights_key, raw)
        zero = jnp.zeros((), jnp.int32)
        optimizer = self.optimizer.direction().init(weights.params)
        return State(zero, zero, zero, views_key, weights, optimizer)

    def augment(self, state: State, raw: RawBatch) -> Batch:
        return self.model.augment(jax.random.fold_in(state.key, state.step), raw)

    def step(self, state: State, raw: RawBatch) -> tuple[State, Report]:
        return self.update(state, self.augment(state, raw))

    def update(self, state: State, batch: Batch) -> tuple[State, Report]:
        """A step on ready-made views. If anything is not finite, only the counters advance."""
        gradients, forward = self.model.gradients(state.weights, batch)
        if self.pull:
            mu, anchor = self.pull
            gradients = jax.tree.map(
                lambda g, w, a: g if a is None else g + mu * (w - a), gradients, state.weights.params, anchor
            )
        rate = self.optimizer.rate(state.step, self.steps)
        direction, optimizer = self.optimizer.direction().update(
            gradients, state.optimizer, state.weights.params
        )
        direction = self.optimizer.by_layer(direction, self.model.encoder)
        params = optax.apply_updates(state.weights.params, optax.tree.scale(rate, direction))
        weights = state.weights.replace(params=params, batch_stats=forward.batch_stats)
        weights = self.model.objective.after_update(weights, state.step / self.steps)

        gradient_norm = optax.tree.norm(gradients)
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
    """A key for the weights and one for the views. They are plain words, which any checkpoint can hold."""
    return jax.random.split(jax.random.PRNGKey(seed))


def finite_means(reports: Sequence[tuple[Metrics, Any]]) -> dict[str, float]:
    """Each metric's mean over the steps that were not skipped, given their `skipped_in_a_row` beside it."""
    finite = [metrics for metrics, in_a_row in reports if not in_a_row]
    return {
        name: float(np.mean([float(metrics[name]) for metrics in finite])) if finite else np.nan
        for name in reports[0][0]
    }
