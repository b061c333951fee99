"""The server: it plans each round, and averages what the clients send. It holds no store, row or patient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol

import jax
import numpy as np
from flax import struct
from jaxtyping import Array

from octjax.federation.core.messages import ClientConfig, ClientMetrics, EvaluateRes, SiteDescription
from octjax.federation.core.strategy import GlobalModel, Strategy
from octjax.metrics import Score
from octjax.runtime.devices import DataMesh
from octjax.training.objectives.base import Weights


class Transport(Protocol):
    """Carries messages to the clients, by their names, and brings back their replies."""

    def fit(
        self, weights: Weights, configs: Mapping[str, ClientConfig], shares: Mapping[str, float]
    ) -> tuple[tuple[Weights, Array], dict[str, ClientMetrics]]:
        """Returns a stack of the finite updates with their `shares`, and each client's metrics.

        To save memory, an entry of the stack may be the weighted mean of several updates. A client that did
        not answer has no metrics.
        """


class Evaluating(Protocol):
    """A transport whose clients each give one score."""

    def evaluate(self, weights: Weights) -> list[EvaluateRes]: ...


@dataclass(frozen=True)
class ServerConfig:
    """A config's `rounds`, and the fields of its `federation` that govern them."""

    rounds: int
    fraction: float = 1.0
    keep_optimizer: bool = False
    send: str = "last"
    result: str = "last"
    algorithm: str = "fedavg"
    weighting: str = "size"
    mu: float = 0.0
    server_learning_rate: float | None = None
    server_momentum: float = 0.0
    max_skipped_in_a_row: int = 10

    def per_round(self, sites: int) -> int:
        return max(round(self.fraction * sites), 1)


class ServerState(struct.PyTreeNode):
    """Checkpoints store these fields by name."""

    round: np.ndarray  # the number finished
    server: GlobalModel  # on every device


@dataclass(frozen=True, eq=False)
class Server:
    config: ServerConfig
    sites: Sequence[SiteDescription]
    steps: Mapping[str, int]
    """Each site's steps in one round."""
    seed: int
    mesh: DataMesh

    def init(self, shared: Weights) -> ServerState:
        return ServerState(np.zeros((), np.int32), self.mesh.replicate(self._strategy.init(shared)))

    def chosen(self, round_: int) -> list[str]:
        count = self.config.per_round(len(self.sites))
        drawn = np.random.default_rng([self.seed, round_]).choice(len(self.sites), count, replace=False)
        return [self.sites[number].name for number in sorted(drawn)]

    @cached_property
    def steps_before(self) -> list[int]:
        """All sites' steps before each round, and last in the whole run."""
        each = [sum(map(self.steps.__getitem__, self.chosen(round_))) for round_ in range(self.config.rounds)]
        return np.cumsum([0, *each]).tolist()

    @cached_property
    def shares(self) -> dict[str, float]:
        """What each site counts for in an average."""
        return {one.name: one.train_scans if self.config.weighting == "size" else 1.0 for one in self.sites}

    def client_config(self, name: str, round_: int) -> ClientConfig:
        config = self.config
        mu = config.mu if config.algorithm == "fedprox" else 0.0
        options = config.keep_optimizer, config.send == "best", config.max_skipped_in_a_row
        return ClientConfig(round_, config.rounds, self.steps[name], self.seed, mu, *options)

    def round(self, state: ServerState, transport: Transport) -> tuple[ServerState, dict[str, ClientMetrics]]:
        """Averages the chosen sites' updates that are finite. If none is, the weights stay as they were."""
        number, model = int(state.round), state.server
        configs = {name: self.client_config(name, number) for name in self.chosen(number)}
        updates, metrics = transport.fit(model[0], configs, self.shares)
        if any(reply.finite for reply in metrics.values()):
            model = _compile(self._strategy, tuple(self.mesh.devices))(model, updates)
        in_order = {name: metrics[name] for name in configs if name in metrics}
        return ServerState(np.array(number + 1, np.int32), model), in_order

    def evaluate(self, weights: Weights, transport: Evaluating) -> Score | None:
        """Returns the mean of the sites' scores by their validation scans, if any site has a score."""
        scored = [(reply.score, reply.scans) for reply in transport.evaluate(weights) if reply.score]
        if len(names := {score.metric for score, _ in scored}) > 1:
            raise ValueError(f"The sites score by different metrics, which have no mean: {sorted(names)}.")
        values = [score.value for score, scans in scored for _ in range(scans)]
        return scored[0][0]._replace(value=float(np.mean(values))) if scored else None

    @property
    def _strategy(self) -> Strategy:
        return Strategy(self.config.algorithm, self.config.server_learning_rate, self.config.server_momentum)


def share_steps(
    sites: Sequence[SiteDescription], steps: int | None = None, epochs: float = 0, total: float = 0
) -> dict[str, int]:
    """Gives each site `steps` in a round, or else `epochs`, or else its share by size of `total` steps."""
    examples = sum(site.epoch_size for site in sites)
    return {
        site.name: max(round(steps or epochs * site.epoch_steps or total * site.epoch_size / examples), 1)
        for site in sites
    }


@lru_cache(maxsize=8)
def _compile(strategy: Strategy, devices: tuple[jax.Device, ...]) -> Callable[..., Any]:
    """The models of a study share one compiled step."""
    return DataMesh(devices).jit(strategy.step)
