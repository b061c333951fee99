"""octjax's averages are Flower's, BatchNorm's statistics included."""

import os
from unittest import mock

import jax
import numpy as np
import pytest

import octjax
from octjax.federation.core.client import Client
from octjax.federation.core.simulation import plan_simulation
from octjax.runtime.devices import DataMesh
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
flower = pytest.importorskip(
    "flwr.server.strategy.aggregate",
    reason="Flower is absent: run benchmarks/federating/install-flower, and set PYTHONPATH=.venv/flower",
    exc_type=ModuleNotFoundError,
)


def assert_is_flowers_mean(ours, models, sizes):
    arrays = [[np.asarray(leaf) for leaf in jax.tree.leaves(model)] for model in models]
    theirs = jax.tree.structure(ours).unflatten(flower.aggregate(list(zip(arrays, sizes, strict=True))))
    for part in ("params", "batch_stats"):
        found, expected, unweighted = (
            np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(getattr(model, part))])
            for model in (ours, theirs, jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *models))
        )
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)
        assert not np.allclose(unweighted, expected, rtol=1e-5, atol=1e-6)  # or the sizes would go untested


@pytest.fixture(scope="module")
def one_round(store):
    """The global weights after a round, and each site's own update and size."""
    overrides = {"federation.partition": "iid", "federation.shares": (1, 2, 4), "federation.local_steps": 2}
    spec = read_spec(octjax.load_config("supervised:smoke", overrides), "federate")
    simulation = plan_simulation(plan_task(spec, store, "stage"), DataMesh(jax.devices()[:1]))
    sent, fit = [], Client.trained

    def listen(client, *arguments):
        reply = fit(client, *arguments)
        sent.append((jax.device_get(reply.weights), len(client.train)))
        return reply

    with mock.patch.object(Client, "trained", listen):
        after, _ = simulation.round(simulation.init())
    assert len(sent) == 3
    return simulation.model(after), *zip(*sent, strict=True)


def test_a_round_gives_flowers_mean_of_the_sites_updates(one_round):
    assert_is_flowers_mean(*one_round)


def test_fedavg_is_flowers_aggregate_over_the_studys_seven_sites(one_round):
    rng, sizes = np.random.default_rng(0), [200, 72, 13, 160, 55, 296, 358]
    models = [jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32), one_round[0]) for _ in sizes]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    assert_is_flowers_mean(jax.jit(octjax.fedavg)(stacked, np.array(sizes)), models, sizes)
