"""Each variant gives the plain path's results: outputs, gradients and running statistics."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from throughput.collectives import collectives

import octjax
from octjax.augment import Preprocessing
from octjax.inference import embedding
from octjax.inference.encoder import Encoder
from octjax.networks import resnet, vit
from octjax.networks.batch_norm import BatchNorm
from octjax.networks.kernels import fused, merged
from octjax.networks.kernels.convolution import Window
from octjax.networks.kernels.products import product
from octjax.networks.layers import Conv
from octjax.runtime import accelerators
from octjax.runtime.devices import DataMesh
from octjax.runtime.variants import VARIANTS, XLA_HAS_ONEDNN_CONVOLUTION, compiler_options

PLAIN, MATMUL, FUSED = frozenset(), frozenset({"matmul_convolution"}), frozenset({"fused_resnet"})
FLAT, FOLDED = frozenset({"flat_products"}), frozenset({"onednn_convolution"})
MERGED = frozenset({"merged_layers"})


def flat(tree):
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


def error(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(flat(expected))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def random_variables(network, x):
    """BatchNorm's scales have both signs."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(network.init, jax.random.key(0), x)
    return jax.tree.map_with_path(
        lambda path, leaf: rng.uniform(0.5 if path[-1].key == "var" else -1, 1, leaf.shape).astype(
            leaf.dtype
        ),
        shapes,
    )


def trained(network, variables, x, *more):
    """A training pass's output and new statistics, and the gradients of the weights and the input."""

    def loss(params, x):
        y, changed = network.apply({**variables, "params": params}, x, *more, mutable="batch_stats")
        return (y * normal(*y.shape, seed=2)).sum(), (y, changed)

    gradients, (y, changed) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables["params"], x)
    return y, changed, gradients


@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((14, 7), (3, 1, 1)),  # Winograd's tiles of 5 and 4, with some left over
        ((3, 1), (3, 1, 1)),  # one tile of 3 and one of 2
        ((9, 10), (3, 2, 1)),
        ((13, 10), (7, 2, 3)),
        ((9, 10), (1, 2, 0)),
        ((5, 4), (1, 1, 0)),
        ((14, 9), (4, 4, 0)),  # the last pixels are in no window
    ],
)
def test_a_convolution_as_matrix_products_is_xlas(size, window):
    x = normal(2, *size, 16)
    with jax.enable_x64():
        plain, ours = (Conv(17, Window(*window), jnp.float64, own) for own in (PLAIN, MATMUL))
        variables = random_variables(plain, x)
        assert "convolution" not in jax.jit(ours.apply).lower(variables, x).as_text()
        assert error(trained(ours, variables, x), trained(plain, variables, x)) < 1e-13


def test_winograd_keeps_five_digits_in_float32_and_every_kind_of_derivative():
    x = abs(normal(2, 10, 10, 32)).astype(np.float32)
    plain, ours = (Conv(32, Window(3, 1, 1), jnp.float32, own) for own in (PLAIN, MATMUL))
    variables = random_variables(plain, x)

    @partial(jax.jit, static_argnums=0)
    def derivatives(layer):
        def gradient(x):
            return jax.grad(lambda x: (layer.apply(variables, x) ** 2).sum())(x)

        mapped = jax.vmap(lambda image: layer.apply(variables, image[None]), 1)(x.swapaxes(0, 1))
        return mapped, *jax.jvp(gradient, (x,), (x[::-1],))

    for found, expected in zip(derivatives(ours), derivatives(plain), strict=True):
        assert error(found, expected) < 1e-5


@pytest.fixture
def bottleneck(monkeypatch):
    """ResNet-50's stem and its two kinds of first block."""
    monkeypatch.setitem(resnet.LAYOUTS, "cut", resnet.Layout((1, 1), bottleneck=True, width=4))
    return partial(resnet.ResNet, "cut")


@pytest.mark.parametrize(("groups", "variants"), [(1, FUSED), (2, FUSED), (1, MATMUL), (2, MATMUL)])
def test_the_fused_resnet_is_the_plain_one(groups, variants, bottleneck):
    x = normal(4, 22, 19, 3) + 2
    with jax.enable_x64():
        plain, ours = bottleneck(dtype=jnp.float64), bottleneck(dtype=jnp.float64, variants=variants)
        variables = random_variables(plain, x)
        assert jax.tree.structure(random_variables(ours, x)) == jax.tree.structure(variables)
        both = trained(ours, variables, x, groups), trained(plain, variables, x, groups)
        for found, expected in zip(*both, strict=True):
            assert error(found, expected) < 1e-10
        assert error(jax.jit(ours.apply)(variables, x), jax.jit(plain.apply)(variables, x)) < 1e-12


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_a_resnet_embeds_the_same_with_its_batch_norms_folded(dtype, tolerance):
    scans = np.random.default_rng(0).integers(256, size=(4, 45, 38, 3), dtype=np.uint8)
    network, inputs = resnet.ResNet.changed("resnet50", blocks=(1, 1), width=16), Preprocessing((45, 38))
    variables = random_variables(network, scans / np.float32(255))
    ours = network.clone(dtype=jnp.dtype(dtype), variants=MATMUL | FOLDED)
    found, expected = (Encoder(x, inputs, 3, {"encoder": variables}).embed(scans) for x in (ours, network))
    assert error(found, expected) < tolerance
    if XLA_HAS_ONEDNN_CONVOLUTION and (
        dtype == "float32" or "avx512_bf16" in accelerators.cpu_instructions()
    ):
        placed = embedding.placed(ours, variables, scans.shape[1:], DataMesh())
        compiled = embedding._compile((embedding.Output(ours),), inputs, tuple(jax.devices()))
        text = compiled.lower(((placed,), np.uint32(0)), (np.arange(4), scans)).compile().as_text()
        assert "__onednn$convolution" in text and "all-gather" not in text


def test_the_pools_gradient_breaks_ties_as_xlas_does():
    x = np.round(normal(2, 9, 8, 3)).astype(np.float32)
    weights = normal(2, 5, 4, 3, seed=1).astype(np.float32)
    plain = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    found, expected = (
        jax.jit(jax.grad(lambda x, pool=pool: (pool(x) * weights).sum()))(x)
        for pool in (fused.max_pool, plain)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_batch_norm_is_flaxs():
    x, ours = normal(6, 3, 2, 4).astype(np.float32), BatchNorm(jnp.float32)
    variables = random_variables(ours, x)
    peer = partial(nn.BatchNorm, momentum=0.9, epsilon=1e-5)
    assert error(trained(ours, variables, x), trained(peer(False), variables, x)) < 1e-6
    assert error(ours.apply(variables, x), peer(True).apply(variables, x)) < 1e-6


@pytest.mark.parametrize("variants", [PLAIN, FUSED], ids=["plain", "fused"])
def test_variances_stay_positive_in_bfloat16_on_inputs_with_a_large_mean(variants):
    # Each channel is nearly constant, so its mean square and its squared mean differ only by rounding.
    x = (np.linspace(300, 9_000, 16) * (1 + 1e-4 * normal(6, 31, 31, 16))).astype(jnp.bfloat16)
    block = resnet.Block(((64, 1, 1),), jnp.bfloat16, variants, 1)
    variables = random_variables(block, x)
    variables["batch_stats"] = jax.tree.map(np.zeros_like, variables["batch_stats"])
    y, changed, gradients = trained(block, variables, x)
    assert all((own["var"] >= 0).all() for own in changed["batch_stats"].values())
    assert np.isfinite(flat((y, gradients))).all()


@pytest.mark.parametrize("architecture", ["dinov2_small", "dinov3_small_plus"])
def test_a_transformer_of_flat_products_or_merged_layers_is_the_plain_one(architecture):
    x = normal(2, 28, 48, 3)  # an odd number of tokens, so the merged layers pad them
    with jax.enable_x64():
        plain = vit.ViT.changed(architecture, blocks=2, width=24, grid=None).clone(dtype=jnp.float64)
        expected = trained(plain, variables := random_variables(plain, x), x)
        for ours in plain.clone(variants=FLAT), plain.clone(variants=MERGED):
            assert jax.tree.structure(random_variables(ours, x)) == jax.tree.structure(variables)
            assert error(trained(ours, variables, x), expected) < 1e-10


def test_no_padding_of_merged_layers_reaches_a_map_or_a_mean():
    x = normal(2, 28, 42, 3).astype(np.float32)
    plain = vit.ViT.changed("dinov2_small", blocks=2, width=24, grid=None).clone(mean_pool=True)

    @partial(jax.jit, static_argnums=0)
    def outputs(network, variables):
        methods = network.forward_intermediates, network.pooled_parts
        return [network.apply(variables, x, method=method.__name__) for method in methods]

    variables = random_variables(plain, x)
    assert error(outputs(plain.clone(variants=MERGED), variables), outputs(plain, variables)) < 1e-5


def test_the_gelu_of_merged_layers_is_within_a_rounding_of_the_exact_one():
    x = np.linspace(-8, 8, 1_001, dtype=np.float32)
    found, expected = (jax.jvp(gelu, (x,), (np.ones_like(x),)) for gelu in (merged.gelu, vit._gelu))
    assert abs(found[0] - expected[0]).max() < 5e-4 and abs(found[1] - expected[1]).max() < 1e-3


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(  # either factor is the narrower, and many rows are summed in pieces
    ("rows", "columns"), [((2, 7), 3), ((2, 7), 9), ((4_096,), 9)]
)
def test_a_product_in_bfloat16_rounds_its_factors_and_nothing_else(rows, columns, transposed):
    left, right = normal(*rows, 5), normal(*rows[:-1], 5, columns, seed=1)
    cotangent = normal(*rows, columns, seed=2)

    @jax.jit
    def both_passes(left, right):
        def multiply(left, right):
            return product(left, right.mT if transposed else right, jnp.bfloat16, transposed=transposed)

        result, backward = jax.vjp(multiply, left, right)
        return result, backward(cotangent.astype(np.float32))

    found = both_passes(left, right)
    left, right, cotangent = (x.astype(jnp.bfloat16).astype(float) for x in (left, right, cotangent))
    assert error(found, (left @ right, cotangent @ right.mT, left.mT @ cotangent)) < 1e-6


def test_byol_in_two_passes_is_byol_in_four_with_fewer_reductions(set_up):
    def compiled(variants):
        trainer, state, raw = set_up("byol_me:smoke", "float64", {"variants": variants})

        def before_the_optimiser(state, raw):
            gradients, forward = trainer.model.gradients(state.weights, trainer.augment(state, raw))
            return forward.loss, gradients, forward.batch_stats

        step = DataMesh().jit(before_the_optimiser).lower(state, raw).compile()
        return step(state, raw), collectives(step, state.weights.params)

    with jax.enable_x64():
        (found, fewer), (expected, more) = compiled(("joined_views",)), compiled(())
    for own, plain in zip(found, expected, strict=True):
        assert error(own, plain) < 1e-10
    reductions = "all-reduce of vectors and matrices"
    assert fewer[reductions]["arrays"] < 0.7 * more[reductions]["arrays"]
    gathered = [sum(own[what]["numbers"] for what in own if "reduce" not in what) for own in (fewer, more)]
    assert gathered[0] <= gathered[1]


def test_embedding_is_the_same_with_every_variant_and_with_none():
    scans = np.random.default_rng(0).integers(256, size=(150, 30, 30, 1), dtype=np.uint8)  # three batches
    plain, ours = (octjax.load_encoder("random:resnet_small", variants=own) for own in ((), VARIANTS))
    assert plain.fingerprint == ours.fingerprint
    found, expected = ours.embed(scans), plain.embed(scans)
    assert abs(found - expected).max() < 1e-5 * abs(expected).max()


def test_the_defaults_follow_the_processor_and_the_network(monkeypatch):
    def defaults(network):
        return network.with_variants(None).variants - {"joined_views", "prefetch"}

    wide, narrow, transformer = resnet.ResNet("resnet18"), resnet.ResNet("resnet_small"), vit.ViT("vit_small")
    monkeypatch.setattr(accelerators, "cpu_instructions", lambda: {"avx2"})
    monkeypatch.setattr("octjax.runtime.variants.XLA_HAS_ONEDNN_CONVOLUTION", False)
    assert defaults(wide) == MATMUL | {"onednn_matmul"} and defaults(narrow) == MATMUL
    assert defaults(transformer.clone(dtype=jnp.bfloat16)) == FLAT  # oneDNN's products would be in float32
    monkeypatch.setattr(accelerators, "cpu_instructions", lambda: {"avx2", "avx512f"})
    assert defaults(wide) == MATMUL and defaults(transformer) == FLAT
    monkeypatch.setattr("octjax.runtime.variants.XLA_HAS_ONEDNN_CONVOLUTION", True)
    assert defaults(wide) == MATMUL | FOLDED and defaults(transformer) == FLAT
    assert defaults(narrow) == defaults(wide.clone(dtype=jnp.bfloat16)) == MATMUL
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert defaults(wide) == FUSED
    assert defaults(transformer.clone(dtype=jnp.bfloat16)) == FUSED | {"fused_attention"}
    assert jax.jit(abs, compiler_options=compiler_options(MERGED))(-1) == 1  # XLA refuses an unknown option
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert list(compiler_options(MERGED)) == ["xla_gpu_dot_merger_threshold_mb"]


def test_an_unknown_variant_is_refused_before_anything_is_written(store, cli, tmp_path):
    outcome = cli(
        f"pretrain --config byol:smoke --data {store.path} --workdir {tmp_path}/run --config.variants=fast"
    )
    assert outcome.code == 2 and "Unknown variant 'fast'" in outcome.err and not (tmp_path / "run").exists()
