"""Sets up a simulation from a spec: which sites train, on which scans, and for how many steps."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields

import jax
import numpy as np
import pandas as pd

from octjax.errors import InputError, some, warn
from octjax.federation.core.client import Client
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.messages import SiteDescription
from octjax.federation.core.partition import assign_sites
from octjax.federation.core.server import ServerConfig, share_steps
from octjax.federation.core.simulation import Simulation
from octjax.runtime.devices import DataMesh
from octjax.training.config.specs import TrainingSpec
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.supervised import SupervisedTask


def plan_simulation(task: TrainingTask, mesh: DataMesh) -> Simulation:
    spec = task.spec
    label = task.labels.task.label if isinstance(task, SupervisedTask) else ""
    site_of = assign_sites(spec, task.store, label)
    held = {name: site_of.eq(name).to_numpy() for name in members(task, site_of)}
    task = task.among(site_of.isin(held).to_numpy())
    validate = learns_from_validation(task) or bool(spec.validate_every)
    clients = open_clients(task, LocalTraining(task), held, spec.seed, validate)
    steps = local_steps(spec, [client.describe() for client in clients])
    return Simulation(task, clients, server_config(spec), steps, spec.seed, mesh)


def local_steps(spec: TrainingSpec, sites: Sequence[SiteDescription]) -> dict[str, int]:
    """Returns each site's steps in a round. Unless they are given, the sites share the central run's."""
    work = spec.federated
    epochs = work.local_epochs or (spec.steps is None) * (spec.epochs or 0) / spec.rounds
    if not (work.local_steps or epochs or spec.steps):
        raise InputError("`octjax federate` needs config.steps or config.epochs to be at least 1.")
    return share_steps(sites, steps=work.local_steps, epochs=epochs, total=(spec.steps or 0) / spec.rounds)


def learns_from_validation(task: TrainingTask) -> bool:
    """Whether validation has a say in the model: in its calibration, or in which epoch or round it is."""
    federated = task.spec.federated
    return isinstance(task, SupervisedTask) or "best" in (federated.send, federated.result)


def server_config(spec: TrainingSpec) -> ServerConfig:
    given = vars(spec) | vars(spec.federated)
    return ServerConfig(**{field.name: given[field.name] for field in fields(ServerConfig)})


def members(task: TrainingTask, site_of: pd.Series) -> list[str]:
    """Returns the sites that can train, in order: all of them, or those in `config.federation.sites`."""
    names, wanted = sorted(site_of.unique()), list(map(str, task.spec.federated.sites or ()))
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(f"config.federation.sites names {unknown[0]!r}, but the sites are {some(names)}.")
    names = sorted(set(wanted)) or names
    idle = sorted(set(names) - set(site_of.iloc[task.rows("train")]))
    if idle == names:
        raise InputError(f"There is no scan to train on at {some(idle)}. Prepare it with another --split.")
    if idle:
        warn(f"There is no scan to train on at {some(idle)}, so the other sites train without.")
    return [name for name in names if name not in idle]


def open_clients(
    task: TrainingTask,
    training: LocalTraining,
    held: Mapping[str, np.ndarray],
    seed: int,
    validate: bool = True,
) -> list[Client]:
    """`held` is true, by name, for each site's scans. An error names every site that makes no batch."""
    clients, faults = [], []
    for name, scans in held.items():
        try:
            clients.append(Client.open(name, task, training, seed, scans, validate))
        except InputError as error:
            faults.append(f"Site {name}: {error}")
    if faults and (names := [client.name for client in clients]):
        others = ",".join(names) if all(name.isalnum() for name in names) else shlex.quote(repr(names))
        faults.append(f"Or train at the other sites alone, with --config.federation.sites={others}.")
    if faults:
        raise InputError("\n".join(faults))
    return clients


def warn_of_unvalidated(simulation: Simulation) -> None:
    names, config = [site.name for site in simulation.clients if not site.evaluate_fn], simulation.config
    if names and (simulation.task.spec.validate_every or "best" in (config.send, config.result)):
        warn(
            f"Validation leaves out {some(names)}, with too few validation scans for it."
            + " Such a site sends its last epoch." * (config.send == "best")
            + " The result is the last round."
            * (config.result == "best" and len(names) == len(simulation.clients))
        )


def warn_of_idle_devices(mesh: DataMesh, sites: int, what: str) -> None:
    if sites < len(mesh.devices) and jax.default_backend() != "cpu":
        warn(f"{what} leaves {len(mesh.devices) - sites} of {mesh} unused, as a site trains on one device.")
