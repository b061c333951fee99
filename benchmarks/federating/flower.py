"""Times Flower: its simulation engine and its FedAvg, with octjax's clients."""

import os
import pickle
import traceback
from functools import cache
from typing import Any

import flwr
import jax
import numpy as np
import ray
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from federating.job import Job, Stopwatch
from federating.offline import RAY_ARGUMENTS
from federating.study import TRAINING_SCANS, build_simulation, lanes
from octjax.federation.core.messages import FitIns
from octjax.federation.core.server import ServerState
from octjax.federation.core.simulation import Simulation
from octjax.training.objectives.base import Weights


def measure(job: Job) -> dict[str, Any]:
    """The server never starts JAX, so any accelerator is left to the actors."""
    stopwatch, reports, sites, rounds = Stopwatch(), [], len(TRAINING_SCANS), 1 + job.rounds
    first = _as_record(_first_state(job).server[0])
    server, client = ServerApp(), ClientApp()

    def lap(round_: int, arrays: ArrayRecord) -> None:
        if round_:  # 0 is before training
            stopwatch.lap()

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy = _AllOrNothing(fraction_evaluate=0.0, min_train_nodes=sites, min_available_nodes=sites)
        result = strategy.start(grid, first, rounds, evaluate_fn=lap)
        reports.append((strategy.images, result.train_metrics_clientapp[rounds]["loss"]))

    @client.train()
    def train(message: Message, context: Context) -> Message:
        return _train(job, message, context)

    # These only decide how many actors there are: Ray confines none to its share of the cores.
    resources = {"num_cpus": job.cores // lanes(job), "num_gpus": 0}
    cluster = {"num_cpus": resources["num_cpus"] * lanes(job), "_temp_dir": str(job.scratch / "ray")}
    backend = {"init_args": RAY_ARGUMENTS | cluster, "client_resources": resources}
    try:
        run_simulation(server, client, sites, backend_config=backend)
    except Exception:
        traceback.print_exc()
        ray.shutdown()
        os._exit(1)  # or the server's thread would wait an hour for replies
    versions = {"flwr": flwr.__version__, "ray": ray.__version__}
    return stopwatch.result(*reports[0]) | {"versions": versions}


class _AllOrNothing(FedAvg):
    """FedAvg carries on without a client that fails, which would count its images as trained on."""

    def aggregate_train(self, server_round: int, replies: list[Message]) -> Any:
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        if errors or len(replies) < self.min_train_nodes:
            raise RuntimeError(f"Not every site trained in round {server_round}. {' '.join(errors[:1])}")
        self.images = sum(reply.content["work"]["images"] for reply in replies)
        return super().aggregate_train(server_round, replies)


def _train(job: Job, message: Message, context: Context) -> Message:
    simulation, first = _actor_state(job)
    number = int(context.node_config["partition-id"])
    client, round_ = simulation.clients[number], message.content["config"]["server-round"] - 1
    shared = jax.tree.structure(first.server[0]).unflatten(message.content["arrays"].to_numpy_ndarrays())
    shared = jax.device_put(shared, simulation.transport.mesh.devices[0])

    client.state = first.sites[number]  # in the study, a site keeps nothing between rounds
    update, _, reported, *_ = client.trained(
        FitIns(shared, config := simulation.client_config(client.name, round_, round_))
    )
    metrics = MetricRecord({"num-examples": simulation.shares[client.name], "loss": reported.means["loss"]})
    work = ConfigRecord({"images": config.steps * client.sampler.batch_size})  # FedAvg would average a metric
    content = RecordDict({"arrays": _as_record(update), "metrics": metrics, "work": work})
    return Message(content, reply_to=message)


@cache
def _actor_state(job: Job) -> tuple[Simulation, ServerState]:
    """Once in each actor, and with it the compiled step."""
    return build_simulation(job, jax.devices(job.platform)[:1]), _first_state(job)


def _first_state(job: Job) -> ServerState:
    return pickle.loads(job.first_state_file.read_bytes())


def _as_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord([np.asarray(leaf) for leaf in jax.device_get(jax.tree.leaves(weights))])
