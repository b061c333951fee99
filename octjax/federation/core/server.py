"""The server: it plans each round, and averages what the clients send. It holds no store, row or patient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import jax
import numpy as np
import optax
from flax import struct

from octjax.federation.core.fixed_point import mean_weights
from octjax.federation.core.messages import (
    ClientConfig,
    ClientMetrics,
    FitIns,
    Reply,
    Request,
    SiteDescription,
    Summed,
)
from octjax.federation.core.strategy import GlobalModel, Strategy
from octjax.federation.core.summing import Total, mean_losses, sites_per_round
from octjax.runtime.devices import DataMesh
from octjax.training.objectives.base import Weights

if TYPE_CHECKING:
    from octjax.training.config.specs import FederationSpec, TrainingSpec

Quorum = Literal["none", "the job's", "all"]


class Abandoned(Exception):
    """Ends a round's work once some of it has failed, or the run is to stop."""


class ClientState(struct.PyTreeNode):
    """What a site keeps between rounds, on the host. Checkpoints store these fields by name."""

    weights: Weights  # those that are not shared
    optimizer: optax.OptState | None  # None where each round starts a fresh one, or the site alone has it
    rounds: np.ndarray  # in which its update was used


class ServerState(struct.PyTreeNode):
    """All that a round starts from. Checkpoints store these fields by name."""

    round: np.ndarray  # the number finished
    server: GlobalModel  # on every device
    sites: list[ClientState]


class Hooks(NamedTuple):
    on_step: Callable[[], None] = lambda: None
    stopping: Callable[[], bool] = lambda: False
    """Once it is true, the round raises `Abandoned`."""


class RoundMetrics(NamedTuple):
    sites: dict[str, ClientMetrics]  # of those that replied
    means: dict[str, float]  # over the steps of those that were averaged


class Transport(Protocol):
    """Carries requests to the clients, by their names, and brings back their replies."""

    @property
    def sites(self) -> Mapping[str, SiteDescription]: ...

    @property
    def mesh(self) -> DataMesh:
        """The devices on which the server holds its weights."""

    @property
    def masked(self) -> bool:
        """Whether a real coordinator would get only totals."""

    def ask(self, requests: Mapping[str, Request[Reply]], purpose: str, quorum: Quorum) -> dict[str, Reply]:
        """Returns the replies that came. It names the other sites, and fails if too few replied."""

    def add_up(
        self,
        requests: Mapping[str, Summed[Any]],
        quorum: Quorum,
        spare: int | None = None,
        sizes: Mapping[str, float] | None = None,
    ) -> Total:
        """Returns the total of the replies' summands, and otherwise does as `ask` does.

        Under masks, the sites unmask no total from which more than `spare` of them have dropped out. It is
        then begun again without those.
        """

    def begin_round(self, number: int, rounds: int, hooks: Hooks) -> None:
        """Lets the sums of a round that is no `fit` be followed, and be stopped."""

    def fit(
        self,
        requests: Mapping[str, FitIns],
        states: dict[str, ClientState],
        shares: Mapping[str, float],
        hooks: Hooks,
    ) -> Total:
        """Adds up the updates that are finite, and replaces the `states` of the sites that trained."""


@dataclass(frozen=True, eq=False)
class Server:
    transport: Transport
    spec: "TrainingSpec"
    steps: Mapping[str, int]
    """Each site's steps in one round."""

    @property
    def rules(self) -> "FederationSpec":
        return self.spec.federated

    def first_state(self, shared: Weights, kept: ClientState) -> ServerState:
        model = self.transport.mesh.replicate(self._strategy.init(shared))
        return ServerState(np.zeros((), np.int32), model, [kept] * len(self.transport.sites))

    def chosen(self, round_: int) -> list[str]:
        names = list(self.transport.sites)
        count = sites_per_round(self.rules.fraction, len(names))
        drawn = np.random.default_rng([self.spec.seed, round_]).choice(len(names), count, replace=False)
        return [names[number] for number in sorted(drawn)]

    @cached_property
    def steps_before(self) -> list[int]:
        """All sites' steps before each round, and last in the whole run."""
        each = [sum(map(self.steps.__getitem__, self.chosen(round_))) for round_ in range(self.spec.rounds)]
        return np.cumsum([0, *each]).tolist()

    @cached_property
    def shares(self) -> dict[str, float]:
        """What each site counts for in an average."""
        by_size = self.rules.weighting == "size"
        return {name: site.train_scans if by_size else 1.0 for name, site in self.transport.sites.items()}

    def client_config(self, name: str, round_: int, rounds_used: int) -> ClientConfig:
        spec, rules = self.spec, self.rules
        mu = rules.mu if rules.algorithm == "fedprox" else 0.0
        options = rules.keep_optimizer, rules.send == "best", spec.max_skipped_in_a_row
        return ClientConfig(round_, spec.rounds, rounds_used, self.steps[name], mu, *options)

    def round(self, state: ServerState, hooks: Hooks | None = None) -> tuple[ServerState, RoundMetrics]:
        """Averages the chosen sites' updates that are finite. If none is, the weights stay as they were."""
        number, model = int(state.round), state.server
        states = dict(zip(self.transport.sites, state.sites, strict=True))
        requests = {
            name: FitIns(model[0], self.client_config(name, number, int(states[name].rounds)))
            for name in self.chosen(number)
        }
        total, mesh = self.transport.fit(requests, states, self.shares, hooks or Hooks()), self.transport.mesh
        if total.sites:
            sizes = total.cohort.sizes
            share = sum(sizes[name] for name in total.sites) / sum(sizes.values())
            mean = mean_weights(total.values, model[0], share, len(total.cohort.sites))
            model = _compile(self._strategy, tuple(mesh.devices))(model, mesh.replicate(mean))
        after = ServerState(np.array(number + 1, np.int32), model, list(states.values()))
        metrics = {name: total.replies[name].metrics for name in requests if name in total.replies}
        return after, RoundMetrics(metrics, mean_losses(total))

    @property
    def _strategy(self) -> Strategy:
        return Strategy(self.rules.algorithm, self.rules.server_learning_rate, self.rules.server_momentum)


@lru_cache(maxsize=8)
def _compile(strategy: Strategy, devices: tuple[jax.Device, ...]) -> Callable[..., Any]:
    """The models of a study share one compiled step."""
    return jax.jit(strategy.step, out_shardings=DataMesh(devices).whole)
