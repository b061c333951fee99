"""A server and its clients in one process, on a pooled store. What needs single scans is done here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octjax.federation.core.base import Federation, FederationState
from octjax.federation.core.client import Client
from octjax.federation.core.in_process import InProcess
from octjax.federation.core.messages import ClientMetrics, SiteDescription
from octjax.federation.core.server import ServerConfig
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.training.log import Log
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.supervised import SupervisedTask


@dataclass(frozen=True, eq=False)
class Simulation(Federation):
    task: TrainingTask
    clients: Sequence[Client]
    config: ServerConfig
    steps: Mapping[str, int]
    seed: int
    mesh: DataMesh
    through_bytes: bool = False

    @property
    def descriptions(self) -> Sequence[SiteDescription]:
        return [client.describe() for client in self.clients]

    @property
    def validates(self) -> bool:
        return any(client.evaluate_fn for client in self.clients)

    def transport(self, **hooks: Callable[[], Any]) -> InProcess:
        clients = {client.name: client for client in self.clients}
        return InProcess(clients, self.mesh, through_bytes=self.through_bytes, **hooks)

    def init(self) -> FederationState:
        weights = self.clients[0].first_weights(self.seed)
        shared = self.shared_part(weights)
        kept = self.clients[0].first_state(weights, shared, self.config.keep_optimizer)
        return FederationState(**vars(self.server.init(shared)), sites=[kept] * len(self.clients))

    def round(
        self,
        state: FederationState,
        on_step: Callable[[], None] = lambda: None,
        stopping: Callable[[], bool] = lambda: False,
    ) -> tuple[FederationState, dict[str, ClientMetrics]]:
        for client, kept in zip(self.clients, state.sites, strict=True):
            client.state = kept
        after, metrics = self.server.round(state, self.transport(on_step=on_step, stopping=stopping))
        return state.replace(**vars(after), sites=[client.state for client in self.clients]), metrics

    def draw_pairs(self, log: Log) -> None:
        log.pairs(self.clients[0].training.first_views(self.clients[0].loader()))

    def validate(self, weights: Weights) -> EvalOutputs | None:
        """Scores a labelled task on the pooled validation scans, and any other by the sites' mean score."""
        if not isinstance(task := self.task, SupervisedTask):
            score = self.server.evaluate(weights, self.transport())
            return EvalOutputs(score) if score else None
        by_site = self.transport().at_each_site(lambda client, x: task.outputs(x, client.validation), weights)
        if not by_site:
            return None
        rows, outputs = np.concatenate([site.validation for site in self.clients]), np.concatenate(by_site)
        return EvalOutputs(task.labels.site_score(rows, outputs), rows, outputs)

    def save(self, run: Run, weights: Weights, step: int, found: EvalOutputs | None) -> None:
        found = found or self.validate(weights) if isinstance(self.task, SupervisedTask) else None
        samplers, rows = [site.sampler for site in self.clients], [site.train for site in self.clients]
        self.task.save(run, weights, Position(step, self.server.steps_before[-1], samplers, rows), found)

    def learnt_from(self, validation: bool) -> Rows:
        """A run whose model is chosen or calibrated on validation scans learns from those too."""
        validated = [client.validation for client in self.clients if validation]
        return np.concatenate([client.train for client in self.clients] + validated)
