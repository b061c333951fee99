"""cuDNN's attention is called only where it runs. `benchmarks/accelerator.py` checks the kernel itself."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from octjax.networks import vit
from octjax.networks.kernels import attention
from octjax.runtime import accelerators
from octjax.runtime.devices import DataMesh

CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


def flat(tree):
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize(("tokens", "devices"), [(6, 1), (7, 4), (7, 3)])
def test_padding_and_sharing_out_leave_attention_as_it_is_written_out(tokens, devices, monkeypatch):
    """XLA's attention stands in for cuDNN's. Three devices cannot share the four scans."""
    library = jax.nn.dot_product_attention
    monkeypatch.setattr(accelerators, "_architectures", lambda: {"8.0"})
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *heads, cuda, default: cuda(*heads))
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *heads, implementation, **lengths: library(*heads, **lengths)
    )
    heads = np.random.default_rng(0).standard_normal((4, 4, tokens, 3, 8)).astype(jnp.bfloat16)

    def both_ways(heads, _):
        passes = [jax.vjp(partial(attention.attend, fused=fused), *heads[:3]) for fused in (True, False)]
        return [(attended, backward(heads[3])) for attended, backward in passes]

    found, expected = map(flat, DataMesh(jax.devices()[:devices]).jit(both_ways)(heads, None))
    assert 0 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 2e-2


@pytest.fixture
def lowered_for(monkeypatch):
    """Returns the text of DINOv2's gradient on eight scans, for GPUs of a compute capability."""

    def lower(capability, devices):
        monkeypatch.setattr(accelerators, "_architectures", lambda: {capability})
        monkeypatch.setattr(f"{CUDNN}.check_cudnn_version", lambda: 91_500)
        network = vit.ViT.changed("dinov2_small", blocks=2).clone(dtype=jnp.bfloat16)
        network = network.with_variants(["fused_attention"])
        images = jax.ShapeDtypeStruct((8, 224, 224, 3), jnp.float32)
        variables = jax.eval_shape(network.init, jax.random.key(0), images)
        gradient = jax.grad(lambda variables, images: network.apply(variables, images).sum())
        traced = DataMesh(jax.devices()[:devices]).jit(gradient).trace(variables, images)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


@pytest.mark.parametrize("devices", [1, 4])
def test_each_a100_calls_cudnn_on_its_own_scans(lowered_for, devices):
    text = lowered_for("8.0", devices)
    for kernel in "fmhaSoftmax", "fmhaSoftmaxBackward":
        assert re.search(rf"__cudnn\${kernel}\b.*tensor<{8 // devices}x258x6x64xbf16>", text)
    assert not re.search(r"dot_general.*(257x257|258x258)", text)  # no product makes or reads all the scores
    assert "CustomSPMDPartitioning" not in text  # it holds an address, so no later process finds it cached


def test_a_t4_is_asked_for_neither_cudnn_nor_bfloat16_products(lowered_for):
    text = lowered_for("7.5", 1)
    assert "257x257" in text and "__cudnn" not in text and "precision_type = bf16" not in text
