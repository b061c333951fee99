"""A backbone's features are split exactly over the cells of its map, and the cells lie where it says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from octjax.networks.resnet import ResNet
from octjax.networks.vit import ViT

DINOV2 = {"layer_scale": True, "grid": (3, 3), "resampling": "bicubic"}
DINOV3 = {"layer_scale": True, "biases": "qv", "registers": 2, "rotary": True, "gated": True}
NETWORKS = {
    "resnet": ResNet("resnet_tiny"),
    "resnet with a readout": ResNet.changed("resnet_tiny", blocks=(1, 1)).clone(readout=5),
    "vit with a readout": ViT("vit_tiny", readout=5),
    "class token": ViT("vit_tiny"),
    "dinov2": ViT.changed("vit_tiny", **DINOV2),
    "dinov3": ViT.changed("vit_tiny", **DINOV3),
    "mean, then norm": ViT("vit_tiny", mean_pool=True),
    "norm, then mean": ViT.changed("vit_tiny", **DINOV3).clone(mean_pool=True, norm_before_pool=True),
}
IMAGES = np.random.default_rng(0).normal(size=(2, 16, 24, 1)).astype(np.float32)


def filled(network, images, low=-0.5):
    """No bias is zero and no scale is one, as they are at the start, so that none can be forgotten."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(network.init, jax.random.key(0), images)

    def fill(path, x):
        return (rng.uniform(low, 0.5, x.shape) + (path[-1].key in ("scale", "var"))).astype(x.dtype)

    return jax.tree.map_with_path(fill, shapes)


def split(network, variables):
    def both(images):
        return network.apply(variables, images), *network.apply(variables, images, method="feature_parts")

    return map(np.asarray, jax.jit(both)(IMAGES))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_parts_add_up_to_the_pooled_features(name):
    features, cells, rest = split(NETWORKS[name], filled(NETWORKS[name], IMAGES))
    assert cells.shape[1:3] == ((4, 6) if name == "resnet" else (2, 3))
    np.testing.assert_allclose(cells.sum(axis=(1, 2)) + rest, features, rtol=1e-5, atol=1e-5)
    assert cells.std(axis=(1, 2)).mean() > 1e-3


def test_a_class_token_credits_only_the_patch_that_it_reads():
    """Patch (1, 2) gets a position to which every query is drawn, and no other token has."""
    network = ViT.changed("vit_tiny", blocks=1)
    variables, mark = filled(network, IMAGES), np.eye(16, dtype=np.float32)[0]
    params, block = variables["params"], variables["params"]["block0"]
    params["positions"][1, 2] = 1_000 * mark
    block["qkv"]["kernel"][:, :32], block["qkv"]["bias"][:16] = 0, 30
    block["qkv"]["kernel"][0, 16:32] = 1
    _, cells, _ = split(network, variables)
    size = np.abs(cells).sum(axis=-1)
    assert (size[:, 1, 2] > 0.999 * size.sum(axis=(1, 2))).all()


@pytest.mark.parametrize("patch_stem", [False, True])
def test_a_resnets_cell_lies_in_the_middle_of_the_pixels_that_reach_it(patch_stem):
    network = ResNet.changed("resnet_tiny", blocks=(1, 1), patch_stem=patch_stem)
    variables = filled(network, images := np.ones((1, 1, 160, 1), np.float32), low=0.1)

    def cell(column):
        """Returns cell 10 of the map, for a black image with one very bright column."""
        bright = 1e6 * (jnp.arange(160) == column)[None, None, :, None] * np.ones((1, 4, 1, 1), np.float32)
        return network.apply(variables, bright, method="forward_features")[0, 0, 10].sum()

    found = np.asarray(jax.jit(jax.vmap(cell))(np.arange(images.shape[2])))
    reaching = np.flatnonzero(found > found[0] * 1.0001)
    assert network.cell_centres(160, 20)[10] == (reaching[0] + reaching[-1] + 1) / 2
