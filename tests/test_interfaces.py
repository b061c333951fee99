"""A backbone and a kind of label, each added as one file, go through every command."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from causes import refused, warned

import octjax
import octjax.networks
import octjax.targets.labels
from octjax.networks.architectures import architectures, build_network
from octjax.runtime.devices import DataMesh

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
TOY = {"encoder.architecture": "patches8", "task.kind": "count", "task.label": "lesions"}
TOY |= {"steps": 90, "validate_every": 30, "checkpoint_every": 90, "optimizer.learning_rate": 0.01}


@pytest.fixture
def toys(monkeypatch):
    for package in octjax.networks, octjax.targets.labels:
        folder = Path(__file__).parent / "toys" / package.__name__.rpartition(".")[2]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))


@pytest.fixture
def counted(store):
    """The more lesions, the brighter the scan."""
    lesions = np.random.default_rng(0).integers(1, 9, len(store))
    images = store.images // 16 + (28 * lesions).astype(np.uint8)[:, None, None, None]
    return replace(store, images=images, scans=store.scans.assign(lesions=lesions))


def test_a_toy_backbone_and_label_train_federate_evaluate_predict_and_report(toys, counted, tmp_path):
    config = octjax.load_config("supervised:smoke", TOY)
    runs = {
        "central": octjax.train(config, counted, tmp_path / "central"),
        "federated": octjax.federate(config, counted, tmp_path / "federated"),
    }
    settings = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": (), "subsets.seeds": 1})
    settings.unlock().tasks = {"lesions": {"label": "lesions", "kind": "count"}}
    settings.probes.standard.update(steps=400, learning_rate=0.05)
    runs["probe"] = octjax.evaluate(
        settings, counted, tmp_path / "probe", encoders={"probe": runs["central"]}, trained=dict(runs)
    )

    results = runs["probe"].results.set_index("encoder")
    truth = counted.scans["lesions"][tested := counted.scans["split"] == "test"]
    for name, run in runs.items():
        error = abs(octjax.predict(run, counted)["lesions count"][tested] - truth).mean()
        assert results["value"][name] == pytest.approx(error, rel=1e-4)
        assert error < abs(truth - truth.median()).mean() / 2
    assert set(results["metric"]) == {"count_error"}
    page = octjax.report(runs["probe"], tmp_path / "report.html").read_text("utf-8")
    assert "error of the count" in page and "patches8" in page
    assert "patches8" in octjax.report(runs["federated"], tmp_path / "federated.html").read_text("utf-8")


def test_a_backbone_that_has_no_depths_or_family_says_so(toys, tmp_path):
    encoder = octjax.load_encoder("random:patches8")
    with warned("no-layer-decay"):
        encoder.network.depth("stem")
    with refused("no-pytorch-twin", "patches8"):
        octjax.export(encoder, tmp_path / "patches.safetensors")


@pytest.mark.parametrize("architecture", architectures())
def test_every_backbone_gives_a_map_of_features_at_a_size_that_it_was_not_made_for(architecture):
    network, images = build_network(architecture), jax.ShapeDtypeStruct((2, 128, 200, 1), "float32")
    variables = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 64, 64, 1), np.float32))
    pooled = jax.eval_shape(network.apply, variables, images)
    spatial = jax.eval_shape(lambda *x: network.apply(*x, method="forward_features"), variables, images)
    batch, rows, columns, features = spatial.shape
    assert (batch, features) == pooled.shape and abs(columns - 200 * rows / 128) < 1
