"""Frozen layers and low-rank adapters, against the same model with every weight training."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import octjax
from octjax.configs.adapt import METHODS
from octjax.runtime.devices import DataMesh
from octjax.training.config.reading import read_spec
from octjax.training.step import Trainer
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.trainable import Trainable, merge

pytestmark = pytest.mark.usefixtures("cropped_views")


@pytest.fixture(scope="module")
def plan(store):
    def build(**overrides):
        task = PretrainingTask.plan(
            read_spec(octjax.load_config("adapt:smoke", overrides), "pretrain"), store
        )
        raw = jax.device_get(task.loader("train", DataMesh()).batch(0))
        return Trainer(task.model, task.spec.optimizer, steps=10), raw

    return build


def test_the_last_block_gets_the_gradient_of_the_whole_model_for_less_work(plan):
    trainer, raw = plan()
    model, key = trainer.model, jax.random.PRNGKey(0)
    weights, batch = jax.jit(lambda raw: (model.init(key, raw), model.augment(key, raw).views))(raw)
    whole = weights.replace(params=weights.params | {"encoder": model.start["params"]})

    def gradients(model, weights):
        def function(weights, start, views):
            made = replace(model.augment(key, raw), views=views)
            return model.starting_from(start).gradients(weights, made)[0]["encoder"]

        compiled = jax.jit(function).lower(weights, model.start, batch).compile()
        return compiled(weights, model.start, batch), compiled.cost_analysis()["flops"]

    found, work = gradients(model, weights)
    expected, all_work = gradients(replace(model, trainable=Trainable()), whole)
    assert set(found) == {"block1", "norm"}
    for path, leaf in flatten_dict(found).items():
        np.testing.assert_allclose(leaf, flatten_dict(expected)[path], rtol=1e-4, atol=1e-6)
    assert work < 0.7 * all_work


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_only_adapters_in_its_state(plan, method):
    trainer, raw = plan(method=method, **{"trainable.lora_rank": 2})
    state = jax.eval_shape(trainer.init, 0, raw)
    if method in ("simclr", "byol"):  # The step changes the state in one way, apart from BYOL's target.
        assert jax.tree.structure(jax.eval_shape(trainer.step, state, raw)[0]) == jax.tree.structure(state)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    of_encoders = [path for path in paths if "encoder'" in path]
    # Two matrices for each of four layers: the weights, Adam's two moments, and BYOL's target.
    assert len(of_encoders) == 8 * (4 if method == "byol" else 3)
    assert all("block1" in path and "lora_" in path for path in of_encoders)


def test_an_adapter_starts_as_no_change_and_adds_its_product():
    start = octjax.load_encoder("random:vit_tiny")
    params = start.variables["encoder"]["params"]
    adapters = Trainable(lora_rank=2).select(jax.random.key(0), start.network, {"params": params})["params"]
    assert set(adapters) == {"block0", "block1"}
    jax.tree.map(np.testing.assert_array_equal, merge(params, adapters), params)
    adapter = {"lora_a": np.array([[1.0], [2.0]]), "lora_b": np.array([[3.0, 4.0]])}
    merged = merge({"kernel": np.eye(2), "bias": 7}, adapter)
    assert merged["kernel"].tolist() == [[4, 4], [6, 9]] and merged["bias"] == 7


@pytest.mark.parametrize("variants", [(), ("fused_resnet",)])
def test_a_frozen_batch_norm_uses_its_own_statistics_in_training(plan, variants):
    trainer, raw = plan(start_from="random:resnet_tiny", variants=variants)
    model, key = trainer.model, jax.random.PRNGKey(0)

    def features(start):
        moved = model.starting_from(start)
        return moved.gradients(moved.init(key, raw), moved.augment(key, raw))[1]

    stem = model.start["batch_stats"]["bn1"]
    statistics = model.start["batch_stats"] | {"bn1": stem | {"mean": stem["mean"] + 0.3}}
    before, after = map(jax.jit(features), (model.start, model.start | {"batch_stats": statistics}))
    assert set(before.batch_stats["encoder"]) == {"layer1_0"}
    assert abs(before.features - after.features).max() > 1e-3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"start_from": None}, "needs config.start_from"),
        ({"start_from": "random:resnet_tiny", "trainable.lora_rank": 2}, "Start from a ViT"),
        ({"method": "tc", "readout.features": 8}, "can have no readout"),
        ({"method": "simclr_me"}, "one of simclr, byol"),
        ({"readout.scans": 20}, "at least 100"),
    ],
)
def test_settings_that_cannot_work_are_refused(plan, overrides, message):
    with pytest.raises(octjax.InputError, match=message):
        plan(**overrides)
