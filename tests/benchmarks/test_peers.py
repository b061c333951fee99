"""The PyTorch peers do the work that octjax does, so their times can be compared."""

import re
from dataclasses import asdict

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import octjax
from octjax.augment import Views, bin_pixels
from octjax.networks.resnet import LAYOUTS

torch = pytest.importorskip("torch", reason="PyTorch is not installed (the `peers` extra)")
methods, views = (pytest.importorskip(f"throughput.peers.{name}") for name in ("methods", "views"))


def as_pytorch(tree):
    tensors = {}
    for name, array in flatten_dict(tree, sep=".").items():
        if name.endswith("kernel"):
            array = array.transpose((3, 2, 0, 1) if array.ndim == 4 else (1, 0))
        name = re.sub(r"(kernel|scale)$", "weight", name).replace("downsample_", "downsample.")
        tensors[name.removeprefix("forecaster.")] = torch.tensor(np.array(array))
    return tensors


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("byol_me", {}),
        ("simclr_me", {}),
        ("tc", {}),
        ("tc", {"objective.one_pass": True, "objective.same_view": True}),
    ],
)
@pytest.mark.usefixtures("cropped_views")
def test_a_peer_has_our_loss_and_gradients(name, overrides, set_up):
    with jax.enable_x64():
        trainer, state, raw = set_up(f"{name}:smoke", "float64", overrides)

        @jax.jit
        def ours(state):
            batch = trainer.augment(state, raw)
            return batch.views, *trainer.model.gradients(state.weights, batch)

        made, gradients, forward = jax.device_get(ours(state))

    config = octjax.load_config(f"{name}:smoke", overrides).to_dict()
    peer = methods.METHODS[config["method"]](config, LAYOUTS["resnet_tiny"]._asdict()).double()
    weights = as_pytorch(state.weights.params | state.weights.frozen)
    assert weights.keys() == dict(peer.named_parameters()).keys()
    peer.load_state_dict(weights, strict=False)
    columns = {name: torch.tensor(values.T) for name, values in raw["columns"].items()}
    loss = peer(torch.tensor(np.stack(made)).permute(0, 1, 4, 2, 3), columns)
    loss.backward()
    assert loss.item() == pytest.approx(forward.loss, rel=1e-6)
    for key, expected in as_pytorch(gradients).items():
        np.testing.assert_allclose(peer.get_parameter(key).grad, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["byol_me", "tc", "tc:small", "adapt:small"])
def test_the_tuned_peers_views_are_ours_at_the_same_draw(name):
    recipe = Views(**octjax.load_config(name).views)
    scans = np.random.default_rng(0).integers(256, size=(6, 208, 256), dtype=np.uint8)

    def ours(key, scan):
        image = bin_pixels(scan[..., None] / 255, recipe.bin_to)
        draw = recipe.draw(key, image.shape)._replace(noise=None)  # each has its own generator
        draw = draw._replace(solarise=False)  # a step, which rounding could cross
        return draw, recipe.apply(draw, image)[..., 0]

    draw, expected = jax.device_get(jax.jit(jax.vmap(ours))(jax.random.split(jax.random.key(0), 6), scans))
    peer = views.BatchedViews(asdict(recipe), (208, 256))
    found = peer.render(views.Draw(*map(torch.tensor, jax.tree.leaves(draw))), torch.tensor(scans))
    np.testing.assert_allclose(found[:, 0], expected, atol=2e-3)
