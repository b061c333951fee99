"""A step in pieces, and a sharded one, against the plain step."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from causes import refused
from safetensors.numpy import load_file
from throughput.collectives import collectives

import octjax
from octjax.errors import InputError
from octjax.runtime.devices import OVERLAP_OPTIONS, DataMesh
from octjax.storage.run import Run
from octjax.training.checkpoints import Checkpoints
from octjax.training.config.reading import read_spec
from octjax.training.log import Log
from octjax.training.memory import step_bytes
from octjax.training.pieces import Pieces
from octjax.training.trainable import Trainable

pytestmark = pytest.mark.usefixtures("cropped_views")
VIT = {"encoder.architecture": "vit_tiny", "views.size": (16, 16), "variants": ()}  # as on an accelerator


def assert_same(found, expected):
    """In float64."""
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-8, atol=1e-10), found, expected)


def changed(trainer, **model):
    return replace(trainer, model=replace(trainer.model, **model))


def compiled_step(trainer, state, raw):
    mesh = DataMesh()
    return mesh.jit(trainer.step, layout=mesh.layout(state, trainer.sharded)).lower(state, raw).compile()


def gradients(trainer, state, raw):
    return jax.jit(lambda state, raw: trainer.model.gradients(state.weights, trainer.augment(state, raw)))(
        state, raw
    )


@pytest.fixture(scope="module")
def plain(set_up):
    @cache  # It is called within a test, so that it has that test's views.
    def take_step():
        with jax.enable_x64():
            # Adam would divide a gradient of zero by its own rounding error, were the moments not warm.
            trainer, state, raw = set_up("simclr_me:smoke", "float64", VIT | {"batch_size": 16})
            state = state.replace(optimizer=jax.tree.map(np.ones_like, state.optimizer))
            step = compiled_step(trainer, state, raw)
            return trainer, state, raw, jax.device_get(step(state, raw)), step_bytes(step)

    return take_step


@pytest.mark.parametrize(("size", "sharded"), [(5, "none"), (None, "optimizer"), (8, "weights")])
def test_the_step_is_the_plain_one_in_less_memory_and_moves_no_image(size, sharded, plain):
    trainer, state, raw, expected, plain_bytes = plain()
    with jax.enable_x64():
        trainer = replace(changed(trainer, pieces=size and Pieces(size)), sharded=sharded)
        step = compiled_step(trainer, state, raw)
        after, report = step(state, raw)
        assert_same((after, report), expected)
    assert step_bytes(step) < plain_bytes
    # `collectives` knows a weight by its shape only in an all-reduce, and here weights are gathered too.
    text = step.as_text().replace("all-gather", "all-reduce")
    sent = collectives(SimpleNamespace(as_text=lambda: text), state.weights.params)
    assert not [what for what in sent if what.endswith("images")]
    kernel = after.weights.params["encoder"]["block0"]["fc1"]["kernel"]
    moment = after.optimizer[0].nu["encoder"]["block0"]["fc1"]["kernel"]
    shares = [x.size // x.addressable_shards[0].data.size for x in (moment, kernel)]
    assert shares == {"none": [1, 1], "optimizer": [4, 1], "weights": [4, 4]}[sharded]


class Maps(octjax.Objective):
    """Its loss joins the examples, and it calls the encoder in ways that no bundled method does."""

    def loss(self, net, batch):
        pooled, maps = net.encoder.forward_intermediates(images=batch.views[0][:6])
        return (pooled @ maps[0].mean(axis=(1, 2)).T).std() + pooled[1, 0], {}


@pytest.mark.parametrize("own", [False, True], ids=["byol", "own"])
@pytest.mark.slow
def test_pieces_give_the_gradient_of_adapters(own, set_up):
    with jax.enable_x64():
        trainer, state, raw = set_up("byol:smoke", "float64", VIT | {"variants": ("joined_views",)})
        start = {"params": state.weights.params["encoder"]}
        trainer = changed(trainer, start=start, trainable=Trainable(blocks=1, lora_rank=2))
        trainer = changed(trainer, objective=Maps()) if own else trainer
        shapes, rng = jax.eval_shape(trainer.init, 0, raw).weights, np.random.default_rng(0)
        state = state.replace(weights=jax.tree.map(lambda x: rng.uniform(-0.4, 0.4, x.shape), shapes))
        found = gradients(changed(trainer, pieces=Pieces(2)), state, raw)
        assert_same(found, gradients(trainer, state, raw))


def test_ghost_batch_norm_is_batch_norm_of_every_other_example(set_up):
    class Interleaved(octjax.Objective):
        def __init__(self, groups):
            self.groups = groups

        def loss(self, net, batch):
            features = net.encoder(batch.views[0], self.groups)
            return (features @ features.T).std() + features[1, 0], {}

    with jax.enable_x64():
        trainer, state, raw = set_up("simclr:smoke", "float64", {"variants": ()})
        ghost = changed(trainer, objective=Interleaved(1), pieces=Pieces(4, own_statistics=True))
        found, forward = gradients(ghost, state, raw)
        expected, in_groups = gradients(changed(trainer, objective=Interleaved(2)), state, raw)
        assert_same((found, forward.features), (expected, in_groups.features))

        # The first layer's mean is linear, so the pieces' means average to the whole batch's.
        _, whole = gradients(changed(ghost, pieces=None), state, raw)
        assert_same(*(x.batch_stats["encoder"]["bn1"]["mean"] for x in (forward, whole)))


@pytest.mark.parametrize(
    ("size", "devices", "count"), [(8, 1, 3), (7, 1, 4), (24, 1, 1), (99, 4, 1), (6, 4, 6), (1, 4, 6)]
)
def test_a_batch_of_24_makes_the_fewest_equal_pieces(size, devices, count):
    assert Pieces(size).count(24, devices) == count


def test_ghost_batches_that_would_not_be_of_their_size_are_refused():
    with refused("batch-size", "4 devices"):
        Pieces(6, own_statistics=True).count(24, 4)
    for wrong, message in ({"batch_size": 6}, "must divide"), ({"microbatch_size": 2}, "unset"):
        with pytest.raises(InputError, match=message):
            read_spec(octjax.load_config("simclr:smoke", {"ghost_batch_size": 4} | wrong), "pretrain")


@pytest.mark.parametrize("command", ["pretrain", "federate"])
def test_batch_norm_that_trains_stops_a_step_in_pieces(command, store, tmp_path):
    config = octjax.load_config("simclr:smoke", {"batch_size": 8, "microbatch_size": 4})
    with refused("batch-norm", "remat=True", "ghost_batch_size=4"):
        getattr(octjax, command)(config, store, tmp_path)
    assert not Run(tmp_path).has_results()  # so the remedy can use this workdir


def test_a_sharded_checkpoint_opens_in_any_layout(plain, tmp_path):
    state = jax.tree.map(lambda x: x.astype(np.float32), plain()[1])
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, jax.device_put(state, DataMesh().layout(state, "weights")))
    with Checkpoints(tmp_path) as checkpoints:
        for devices, sharded in (1, "weights"), (2, "optimizer"):
            layout = DataMesh(jax.devices()[:devices]).layout(state, sharded)
            restored = checkpoints.restore(jax.device_put(jax.tree.map(np.zeros_like, state), layout))
            jax.tree.map(np.testing.assert_array_equal, restored, state)
            assert jax.tree.map(lambda x: x.sharding, restored) == layout


@pytest.mark.slow
def test_a_sharded_run_in_pieces_resumes_as_a_plain_one(store, tmp_path, monkeypatch):
    def run(name, **overrides):
        settings = {"batch_size": 8, "optimizer.name": "sgd", "validate_every": 2, "readout.features": None}
        return octjax.pretrain(
            octjax.load_config("adapt:smoke", settings | overrides), store, tmp_path / name
        )

    write = Log.write
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Log, "write", lambda log, step, row: 1 / (6 - step) and write(log, step, row))
        run("resumed", sharding="weights", microbatch_size=4)
    with refused("changed-run", "ghost_batch_size: None → 4"):
        run("resumed", ghost_batch_size=4)
    resumed, whole = run("resumed", sharding="optimizer"), run("whole", sharding="none")
    for column in "loss", "gradient_norm", "validation_score":
        np.testing.assert_allclose(resumed.metrics[column], whole.metrics[column], rtol=1e-4)
    found, expected = (load_file(x.path / "encoder.safetensors") for x in (resumed, whole))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), found, expected)


def test_xla_knows_the_options_for_overlap_and_only_several_gpus_get_them(monkeypatch):
    assert jax.jit(lambda x: x + 1, compiler_options=OVERLAP_OPTIONS)(1) == 2
    mesh = DataMesh()
    assert not mesh.overlap_options()
    mesh.devices = [SimpleNamespace(platform="gpu")]
    assert not mesh.overlap_options()
    mesh.devices *= 2
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=false")
    assert OVERLAP_OPTIONS.keys() - mesh.overlap_options().keys() == {
        "xla_gpu_enable_latency_hiding_scheduler"
    }
