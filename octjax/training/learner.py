"""Binds an objective to an encoder, views and a pairing rule: from raw batches to losses and gradients."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array

from octjax.augment import Views
from octjax.data.pairs import PairRule
from octjax.networks.backbone import Network
from octjax.networks.batch_norm import FIXED_STATS
from octjax.runtime.compiler import full_precision
from octjax.training.objectives.base import Batch, Metrics, Networks, Objective, Weights
from octjax.training.pieces import FORWARD_METHODS, Pieces
from octjax.training.trainable import Trainable, merge

RawBatch = Mapping[str, Any]
"""What the loader yields."""
_SPARE = 2**31 - 1  # folding in a small number would repeat one of the keys that `split` makes


class Forward(NamedTuple):
    loss: Array
    metrics: Metrics
    batch_stats: dict[str, Any]
    features: Array  # from the encoder's first pass


class _Bound(nn.Module):
    """Lets a plain function call named networks, while Flax keeps track of their weights and statistics."""

    networks: Callable[[], dict[str, nn.Module]]

    @nn.compact
    def __call__(self, function: Callable[[Networks, Batch], Any], batch: Batch) -> Any:
        bound = {name: network.copy(parent=self, name=name) for name, network in self.networks().items()}
        return function(SimpleNamespace(**bound), batch)


@dataclass(frozen=True, eq=False)
class Learner:
    objective: Objective
    encoder: Network
    views: Views
    rule: PairRule
    start: dict[str, Any] | None = None
    """The encoder's Flax variables to start from; None for random ones."""
    trainable: Trainable = field(default_factory=Trainable)
    pieces: Pieces | None = None
    """If set, `gradients` runs the encoder on one piece of the batch at a time."""

    @property
    def fixed(self) -> dict[str, Any] | None:
        """`start`, if a step needs it beside the weights, as it does when some layers are frozen."""
        return self.start if self.trainable.freezes else None

    def starting_from(self, start: dict[str, Any] | None) -> "Learner":
        """Lets `start` be an argument of a compiled function, where it would be a huge constant."""
        return replace(self, start=start)

    def networks(self) -> dict[str, nn.Module]:
        return {"encoder": self.encoder, **self.objective.heads(self.encoder, self.rule)}

    def augment(self, key: Array, raw: RawBatch, progress: Array | float = 0.0) -> Batch:
        arrays = {name: raw[name] for name in self.objective.arrays}
        batch = Batch(self.rule, raw["columns"], arrays, (), jax.random.fold_in(key, _SPARE), progress)
        with full_precision(self.encoder.dtype):
            made = self.objective.augment(key, batch, self.views)
        return made if isinstance(made, Batch) else replace(batch, views=tuple(made))

    def init(self, key: Array, raw: RawBatch) -> Weights:
        """The weights before the first step. Only the batch's shapes matter."""
        variables: Any = dict(_Bound(self.networks).init(key, self.objective.loss, self.augment(key, raw)))
        for collection, tree in (self.start or {}).items():
            variables.setdefault(collection, {})["encoder"] = tree
        if self.fixed:
            trained = self.trainable.select(jax.random.fold_in(key, _SPARE), self.encoder, self.fixed)
            for collection in self.fixed:
                variables[collection] |= dict.fromkeys(self._encoders(), trained.get(collection, {}))
        params = variables["params"]
        frozen = {name: params.pop(name) for name in self.objective.frozen}
        return self.objective.init(Weights(params, frozen, variables.get("batch_stats", {})))

    def gradients(self, weights: Weights, batch: Batch) -> tuple[dict[str, Any], Forward]:
        """The raw gradient of the loss, and what the forward pass gave."""

        def forward(params: dict[str, Any]) -> tuple[Array, Forward]:
            (loss, metrics), changed = _Bound(self.networks).apply(
                self._variables(weights.replace(params=params)),
                self.objective.loss,
                batch,
                rngs=_rngs(batch),
                mutable=["batch_stats", "intermediates"],
                capture_intermediates=lambda module, _: module.path == ("encoder",),
            )
            calls = changed["intermediates"]["encoder"]
            first = next(calls[method] for method in FORWARD_METHODS if method in calls)
            features = jax.tree.leaves(first[0])[-1]  # of several outputs, the deepest map
            return loss, Forward(loss, metrics, changed.get("batch_stats", {}), features)

        batch_size = len(jax.tree.leaves((batch.arrays, batch.views))[0])
        in_pieces = self.pieces.applied_to(self._encoders(), batch_size) if self.pieces else nullcontext()
        with full_precision(self.encoder.dtype), in_pieces:
            return jax.grad(forward, has_aux=True)(weights.params)

    def score(self, weights: Weights, batch: Batch) -> Any:
        """The objective's validation score, with BatchNorm on its running statistics."""
        bound = _Bound(self.networks)
        with full_precision(self.encoder.dtype):
            return bound.apply(self._variables(weights), self.objective.score, batch, rngs=_rngs(batch))

    def variables_of(self, name: str, weights: Weights) -> dict[str, Any]:
        """Returns all Flax variables of a network that trains, with any frozen layers and adapters."""
        trained = {"params": weights.params[name], "batch_stats": weights.batch_stats.get(name, {})}
        if not (self.fixed and name == "encoder"):
            return trained
        return {kind: merge(self.fixed.get(kind, {}), tree) for kind, tree in trained.items()}

    def _encoders(self) -> list[str]:
        """The names of the encoder and its copies, such as BYOL's target. They share the frozen layers."""
        return [name for name, network in self.networks().items() if network is self.encoder]

    def _variables(self, weights: Weights) -> dict[str, Any]:
        params = {**weights.params, **weights.frozen}
        if not self.fixed:
            return {"params": params, "batch_stats": weights.batch_stats}
        params |= {name: merge(self.fixed["params"], params[name]) for name in self._encoders()}
        training = weights.batch_stats.get("encoder", {})
        kept = {name: x for name, x in self.fixed.get("batch_stats", {}).items() if name not in training}
        fixed_stats = dict.fromkeys(self._encoders(), kept)
        return {"params": params, "batch_stats": weights.batch_stats, FIXED_STATS: fixed_stats}


def _rngs(batch: Batch) -> dict[str, Array]:
    return {} if batch.key is None else {"dropout": jax.random.fold_in(batch.key, _SPARE)}
