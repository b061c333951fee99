"""Encoders that share their first layers are embedded in one pass, with the features that each has alone."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from octjax.augment import Preprocessing
from octjax.inference import embedding
from octjax.inference.encoder import Encoder
from octjax.networks.resnet import ResNet
from octjax.networks.vit import ViT

# JAX keeps only large constants apart from the program, and so small scans would not show a second copy.
SCANS = np.random.default_rng(0).integers(256, size=(4, 140, 168, 1), dtype=np.uint8)


@pytest.mark.parametrize(
    ("network", "last"),
    [
        (ViT.changed("dinov2_small", blocks=3, width=24), "block2"),
        (ViT.changed("dinov3_small", blocks=3, width=24), "block2"),
        (ResNet.changed("resnet_small", blocks=(2, 1)), "layer2_0"),
    ],
)
def test_shared_layers_are_computed_once(network, last):
    network, rng = network.with_variants(None), np.random.default_rng(0)

    def filled(tree):
        return jax.tree.map(lambda x: rng.uniform(0.05, 0.2, x.shape).astype(np.float32), tree)

    variables = filled(jax.eval_shape(network.init, jax.random.key(0), SCANS / 255))
    changed = variables | {"params": variables["params"] | {last: filled(variables["params"][last])}}
    inputs = Preprocessing((140, 168))
    one, other = (Encoder(network, inputs, 1, {"encoder": x}) for x in (variables, changed))
    assert one.shares_layers(other, (140, 168))
    assert not one.shares_layers(other.at_size((28, 28)), (140, 168))
    assert not one.shares_layers(replace(other, variables={"encoder": filled(variables)}), (140, 168))
    for found, encoder in zip(one.embed_with([other], SCANS), (one, other), strict=True):
        np.testing.assert_allclose(found, encoder.embed_rows(SCANS), rtol=1e-4, atol=1e-5)

    def products(*weights):
        outputs, batch = (embedding.Output(network),) * len(weights), (np.arange(4), SCANS)
        compiled = embedding._compile(outputs, one.preprocessing, tuple(jax.devices()))
        return compiled.lower((weights, np.uint32(0)), batch).compile().as_text().count(" dot(")

    assert 1 < products(variables, embedding.differing_layers(changed, variables)) / products(variables) < 1.5


@pytest.mark.parametrize(("gigabytes", "size", "expected"), [(60, 224, 256), (12, 224, 64), (12, 700, 8)])
def test_an_accelerators_batch_follows_its_memory(gigabytes, size, expected):
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": gigabytes * 2**30})
    mesh = SimpleNamespace(local_devices=[card], devices=[card])
    assert embedding.batch_size(10_000, (size, size), mesh) == expected
    assert embedding.batch_size(1, (size, size), mesh) == 1
