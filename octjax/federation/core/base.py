"""What a federation's loop asks of it, whether its sites are simulated or are other processes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax

from octjax.errors import InputError
from octjax.federation.core.averaging import RunningMean
from octjax.federation.core.client import ClientState
from octjax.federation.core.messages import ClientMetrics, SiteDescription
from octjax.federation.core.server import Server, ServerConfig, ServerState
from octjax.federation.core.sharing import shared_part, unite
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.training.log import Log
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import EvalOutputs, TrainingTask


class FederationState(ServerState):
    """All that a round starts from. Checkpoints store these fields by name."""

    sites: list[ClientState]


class Federation:
    task: TrainingTask
    config: ServerConfig
    steps: Mapping[str, int]
    """Each site's steps in one round."""
    seed: int
    mesh: DataMesh

    @property
    def descriptions(self) -> Sequence[SiteDescription]:
        raise NotImplementedError

    @property
    def validates(self) -> bool:
        """Whether any site has validation scans."""
        raise NotImplementedError

    def init(self) -> FederationState:
        raise NotImplementedError

    def round(
        self, state: FederationState, on_step: Callable[[], None], stopping: Callable[[], bool]
    ) -> tuple[FederationState, dict[str, ClientMetrics]]:
        """Takes one round from `state`, which it leaves unchanged even if the round is abandoned."""
        raise NotImplementedError

    def validate(self, weights: Weights) -> EvalOutputs | None:
        raise NotImplementedError

    def save(self, run: Run, weights: Weights, step: int, found: EvalOutputs | None) -> None:
        """Writes the model as a central run would. Passing what `validate` `found` for it saves work."""
        raise NotImplementedError

    def draw_pairs(self, log: Log) -> None:
        """Logs a picture of the first views, if any scans are at hand."""

    @cached_property
    def server(self) -> Server:
        return Server(self.config, self.descriptions, self.steps, self.seed, self.mesh)

    def shared_part(self, weights: Weights) -> Weights:
        shared = shared_part(weights, self.task.model.objective, self.config.algorithm == "fedbn")
        if not jax.tree.leaves(shared):
            raise InputError("The objective's `shares` is false for every network, so nothing can be sent.")
        return shared

    def model(self, state: FederationState) -> Weights:
        """Returns the global weights, with the weighted mean of those kept at the sites that have trained."""
        kept = RunningMean(state.sites[0].weights)
        for description, site in zip(self.server.sites, state.sites, strict=True):
            if site.rounds:
                kept.add(site.weights, self.server.shares[description.name])
        return unite(state.server[0], self.mesh.replicate(kept.mean))

    def record(self) -> dict[str, Any]:
        """Returns what `config.json` adds to the task's record. `steps` are those of all sites together."""
        sites = [[site.name, site.train_scans, self.steps[site.name]] for site in self.server.sites]
        return {"steps": self.server.steps_before[-1], "sites_scans_steps": sites}
