"""A federation whose sites are parts of one store, and whose clients run in this process."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from octjax.errors import BadConfig, InputError, some, warn
from octjax.federation.core.aggregator import MIN_PATIENTS, Aggregator
from octjax.federation.core.client import Client, held_rows
from octjax.federation.core.federation import Federation
from octjax.federation.core.fixed_point import add_up, decode, encode, narrowed, widened
from octjax.federation.core.in_process import InProcess
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.partition import assign_sites
from octjax.federation.core.private import PrivateFederation
from octjax.federation.core.summing import is_masked
from octjax.federation.core.totals import fit_task
from octjax.runtime.devices import DataMesh
from octjax.training.log import Log
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.private_sums import plan_budget
from octjax.training.tasks.subsets import Rows


@dataclass(frozen=True, eq=False)
class Simulation(Federation):
    transport: InProcess

    holds_optimizers = True
    small_site_advice = " To simulate sites with a laxer rule, lower config.federation.min_patients."

    @classmethod
    def open(
        cls, task: TrainingTask, training: LocalTraining, held: Mapping[str, np.ndarray], mesh: DataMesh
    ) -> Self:
        """`held` is true, by name, for each site's scans. An error names every site that makes no batch."""
        clients, faults = [], []
        for name, scans in held.items():
            try:
                clients.append(Client.open(name, task, training, _aggregator(task, len(held)), scans))
            except InputError as error:
                faults.append(f"Site {name}: {error}")
        if faults and (names := [client.name for client in clients]):
            others = ",".join(names) if all(name.isalnum() for name in names) else shlex.quote(repr(names))
            faults.append(f"Or train at the other sites alone, with --config.federation.sites={others}.")
        if faults:
            raise InputError("\n".join(faults), "site-faults")
        kind: Any = PrivateSimulation if task.spec.sums_gradients else cls
        return kind.plan(InProcess(clients, mesh), task, training)

    @property
    def clients(self) -> Sequence[Client]:
        return self.transport.clients

    @property
    def learnt_from(self) -> Rows:
        """The training scans, and then any validation scans on which the model is chosen or calibrated."""
        parts = [np.split(client.learns_from, [len(client.train)]) for client in self.clients]
        return np.concatenate([rows for split in zip(*parts, strict=True) for rows in split])

    def draw_pairs(self, log: Log) -> None:
        log.pairs(self.training.first_views(self.clients[0].loader()))


@dataclass(frozen=True, eq=False)
class PrivateSimulation(PrivateFederation, Simulation):
    def draw_pairs(self, log: Log) -> None:
        """It takes no random views."""


def plan_simulation(task: TrainingTask, mesh: DataMesh, pooled: bool = False) -> Simulation:
    """With `pooled`, one site has all the scans."""
    if pooled:
        held = {"all": np.ones(len(task.store), bool)}
    else:
        site_of = assign_sites(
            task.spec, task.store, task.label_target.task.label if task.label_target else ""
        )
        held = {name: site_of.eq(name).to_numpy() for name in members(task, site_of)}
    task = _fitted(task, held)
    return Simulation.open(task, LocalTraining(task), held, mesh)


def _fitted(task: TrainingTask, held: Mapping[str, np.ndarray]) -> TrainingTask:
    """Fits the task to the sums that the sites send, and says where real sites would hold back."""
    rows = {name: held_rows(task, scans)[0] for name, scans in held.items()}
    aggregator, sums = _aggregator(task, len(held)), {name: task.sums(own) for name, own in rows.items()}
    sent = {name: aggregator.common_sums(own) for name, own in sums.items()}
    few = f"fewer than {aggregator.min_patients} training patients"
    if small := [name for name, own in rows.items() if not aggregator.allows(len(set(task.patients[own])))]:
        warn(f"A real site would refuse to train with {few}, as at {some(small)}.", "few-patients")
    if silent := [name for name in sent if not np.array_equal(sent[name], sums[name].total)]:
        warn(
            f"The sums from {some(silent)} leave out any class, surface or measurement that {few} have "
            f"there.{Simulation.small_site_advice}",
            "few-patients",
        )
    total = decode(add_up(encode({"total": widened(own)}, len(sent)) for own in sent.values()))
    return fit_task(task, narrowed(total["total"]), Simulation.small_site_advice)


def members(task: TrainingTask, site_of: pd.Series) -> list[str]:
    """Returns the sites that can train, in order: all of them, or those in `config.federation.sites`."""
    names, wanted = sorted(site_of.unique()), list(map(str, task.spec.federated.sites or ()))
    if unknown := [name for name in wanted if name not in names]:
        raise BadConfig(f"config.federation.sites names {unknown[0]!r}, but the sites are {some(names)}.")
    names = sorted(set(wanted)) or names
    idle = sorted(set(names) - set(site_of.iloc[task.rows("train")]))
    if idle == names:
        raise InputError(
            f"There is no scan to train on at {some(idle)}. Prepare it with another --split.", "empty-split"
        )
    if idle:
        warn(
            f"There is no scan to train on at {some(idle)}, so the other sites train without.", "empty-split"
        )
    return [name for name in names if name not in idle]


def _aggregator(task: TrainingTask, sites: int) -> Aggregator:
    rules, budget = task.spec.federated, None
    masked = is_masked(rules, sites)
    if task.spec.sums_gradients and task.label_target:
        budget = plan_budget(task.spec, task.label_target.continuous, sites if masked else 1)
    return Aggregator(rules.min_patients or MIN_PATIENTS, masked=masked, budget=budget)


def warn_of_idle_devices(mesh: DataMesh, sites: int, what: str) -> None:
    if sites < len(mesh.devices) and jax.default_backend() != "cpu":
        warn(
            f"{what} leaves {len(mesh.devices) - sites} of {mesh} unused, as a site trains on one device.",
            "idle-devices",
        )
