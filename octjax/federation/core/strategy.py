"""The server's step: FedAvg's, FedAvgM's or FedAdam's move towards the sites' mean."""

from dataclasses import dataclass

import optax

from octjax.training.objectives.base import Weights

# As in Reddi et al., "Adaptive Federated Optimization".
ADAM_B2, ADAM_TAU = 0.99, 1e-3
ADAM_RATE = 0.01

GlobalModel = tuple[Weights, optax.OptState]


@dataclass(frozen=True)
class Strategy:
    """Treats global - mean as a gradient of the trained parameters.

    BatchNorm's statistics and frozen networks take the plain mean, so no variance can be stepped below zero.
    """

    algorithm: str
    rate: float | None
    momentum: float

    def init(self, shared: Weights) -> GlobalModel:
        return shared, self._optimizer().init(shared.params)

    def step(self, current: GlobalModel, mean: Weights) -> GlobalModel:
        shared, state = current
        if self.algorithm not in ("fedavgm", "fedadam") and self.rate in (None, 1):
            return mean, state  # exactly, where a step would round twice
        updates, state = self._optimizer().update(optax.tree.sub(shared.params, mean.params), state)
        return mean.replace(params=optax.apply_updates(shared.params, updates)), state

    def _optimizer(self) -> optax.GradientTransformation:
        if self.algorithm == "fedadam":
            return optax.adam(self.rate or ADAM_RATE, self.momentum, ADAM_B2, ADAM_TAU)
        return optax.sgd(self.rate or 1.0, self.momentum if self.algorithm == "fedavgm" else None)
