import gzip
import json
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from causes import refused

import octjax
from octjax.errors import TrainingError
from octjax.networks.resnet import ResNet
from octjax.training.log import Log
from octjax.training.objectives.base import Batch


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("architecture", ["resnet_tiny", "vit_tiny"])
@pytest.mark.usefixtures("cropped_views")
def test_remat_gives_the_same_gradients_and_statistics(architecture, set_up):
    def gradients(remat):
        overrides = {"remat": remat, "encoder.architecture": architecture}
        trainer, state, raw = set_up("simclr:smoke", "float64", overrides)
        views = tuple(raw["images"][:, row, 8:24, 12:28] / 255 for row in (0, 1))

        def function(weights, views):
            return trainer.model.gradients(weights, Batch(trainer.model.rule, raw["columns"], {}, views))

        lowered = jax.jit(function).lower(state.weights, views)
        return flat(lowered.compile()(state.weights, views)), lowered.as_text().count("optimization_barrier")

    with jax.enable_x64():
        (found, barriers), (expected, fewer) = gradients(True), gradients(False)
    np.testing.assert_allclose(found, expected, atol=1e-11)
    assert barriers > fewer  # remat puts one before each block that it computes again


def test_remat_keeps_far_less_of_resnet50_for_the_backward_pass():
    images = jax.ShapeDtypeStruct((64, 192, 192, 1), "float32")
    variables = jax.eval_shape(ResNet("resnet50").init, jax.random.key(0), images)

    def kept_bytes(network):
        def residuals(variables, images):
            return jax.vjp(lambda own: network.apply(own, images, mutable="batch_stats")[0], variables)[1]

        return sum(
            leaf.size * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(jax.eval_shape(residuals, variables, images))
        )

    assert kept_bytes(ResNet("resnet50", remat=True)) < kept_bytes(ResNet("resnet50")) / 3


@pytest.mark.slow
def test_a_run_states_its_memory_is_traced_saves_on_sigterm_and_goes_on_with_remat(
    store, cli, tmp_path, monkeypatch, capsys
):
    command = (
        f"pretrain --config simclr_me:smoke --data {store.path} --workdir {tmp_path} --config.log_every=1"
    )
    write = Log.write

    def write_then_signal(log, step, values):
        write(log, step, values)
        if step == 4:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Log, "write", write_then_signal)
    with pytest.raises(SystemExit, match="143"):
        cli(f"{command} --profile --config.checkpoint_every=100")  # A checkpoint would swell the trace.
    err = capsys.readouterr().err
    assert "Stopped by SIGTERM at step 5" in err and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert 0 < float(re.search(r"The step needs ([\d.]+) MB on each device", err)[1]) < 10
    [trace] = tmp_path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    names = {
        event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert any("conv" in name for name in names) and any(trace.parent.glob("*.xplane.pb"))

    outcome = cli(f"{command} --config.remat=True")
    assert outcome.code == 0 and "Resuming from step 5" in outcome.err


@pytest.mark.parametrize("command", ["pretrain", "federate"])
@pytest.mark.usefixtures("cropped_views")
def test_running_out_of_memory_names_the_fields_to_change(command, store, tmp_path):
    class Greedy(octjax.Objective):
        def loss(self, net, batch):
            features = net.encoder(batch.views[0])
            petabytes = jax.lax.stop_gradient(features.sum()) * jnp.eye(2**24)
            return features.sum() * jnp.sort(petabytes).max(), {}

    config = octjax.load_config("simclr:smoke", {"federation.sites": "A", "variants": ()})
    with refused("out-of-memory", "config.remat=True", "config.batch_size", kind=TrainingError):
        getattr(octjax, command)(config, store, tmp_path, objective=Greedy())
