"""float32 means float32 on every backend, and features are float32 unless the user asks otherwise."""

import json
import re

import jax
import numpy as np
import pandas as pd
import pytest
from causes import warned

import octjax
from octjax.evaluation.probes import probe_training
from octjax.evaluation.probes.probe_training import Problem
from octjax.inference.embedding import Output, _compile
from octjax.inference.feature_cache import FeatureCache
from octjax.networks.architectures import build_network
from octjax.networks.precision import activation_dtype
from octjax.runtime import accelerators
from octjax.storage.task import Task
from octjax.targets.labels.classification import Binary
from octjax.training.config.evaluation_spec import Settings
from octjax.training.config.resuming import spec_for

pytestmark = pytest.mark.usefixtures("blank_figures")


def precisions(traced):
    """Of each product and convolution, as lowered for a GPU."""
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    return {"HIGHEST" if "HIGHEST" in line else "DEFAULT" for line in products}


@pytest.mark.parametrize(
    ("name", "architecture"), [("byol_me", "resnet_tiny"), ("tc", "resnet_tiny"), ("simclr", "vit_tiny")]
)
def test_a_float32_step_has_no_product_of_lower_precision(name, architecture, set_up):
    trainer, state, raw = set_up(
        f"{name}:smoke", overrides={"encoder.architecture": architecture, "variants": ()}
    )
    assert precisions(jax.jit(trainer.step).trace(state, raw)) == {"HIGHEST"}


def test_a_bfloat16_step_and_a_users_own_setting_keep_the_fast_products(set_up):
    trainer, state, raw = set_up("simclr:smoke", "bfloat16")
    assert "DEFAULT" in precisions(jax.jit(trainer.step).trace(state, raw))
    trainer, state, raw = set_up("simclr:smoke")
    with jax.default_matmul_precision("tensorfloat32"):
        assert "DEFAULT" in precisions(jax.jit(trainer.step).trace(state, raw))


def test_embedding_is_float32_even_on_a_gpu(tc_run, store, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    encoder = octjax.load_encoder(tc_run)
    assert encoder.network.dtype == np.float32
    arguments = ((encoder.variables["encoder"],), np.uint32(0)), (np.arange(4), store.images[:4])
    assert precisions(
        _compile((Output(encoder.network),), encoder.preprocessing, tuple(jax.devices())).trace(*arguments)
    ) == {"HIGHEST"}


def test_probes_are_fitted_in_float32(monkeypatch):
    found, run = set(), probe_training._run

    def watched(*arguments):
        found.update(precisions(run.trace(*arguments)))
        return run(*arguments)

    monkeypatch.setattr(probe_training, "_run", watched)
    features = np.random.default_rng(0).standard_normal((1, 40, 3), np.float32)
    problem = Problem(
        (features[..., :1] > 0).astype(np.float32), Binary(Task("a")), np.arange(30), np.arange(30, 40)
    )
    settings = Settings(**octjax.load_config("label_efficiency:smoke").probes.standard)
    probe_training.train_probes(features, [problem], settings, 16)
    assert found == {"HIGHEST"}


@pytest.mark.filterwarnings("ignore:This CPU has no bfloat16")
def test_cached_features_are_kept_apart_by_precision_and_backend(tc_run, store, tmp_path, monkeypatch):
    cache = FeatureCache(store, tmp_path)
    exact, rough = (
        cache.plain(octjax.load_encoder(tc_run, precision=own)) for own in ("float32", "bfloat16")
    )
    assert not np.array_equal(exact, rough)
    encoder = octjax.load_encoder(tc_run)
    cache.plain(encoder)
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cache.plain(encoder)
    assert len(list(tmp_path.iterdir())) == 3


def test_embed_evaluate_and_predict_each_take_a_precision(tc_run, store, cli, tmp_path):
    def results(precision):
        folder, data = tmp_path / precision, f"--data {store.path}"
        for line in (
            f"embed --encoder {tc_run.path} {data} --out {folder}.npz --precision {precision}",
            f"evaluate --config label_efficiency:smoke {data} --workdir {folder} --label age "
            f"--encoder mine={tc_run.path} --config.subsets.sizes=100 --config.precision={precision}",
            f"predict --model {tmp_path}/float32 {data} --out {folder}.csv --precision {precision}",
        ):
            assert (outcome := cli(line)).code == 0, outcome.err
        tables = pd.read_csv(folder / "results.csv")["value"], pd.read_csv(f"{folder}.csv")["age predicted"]
        return np.load(f"{folder}.npz")["features"], *tables

    exact, rough = results("float32"), results("bfloat16")
    np.testing.assert_array_equal(exact[0], octjax.load_encoder(tc_run).embed(store.images))
    assert 1e-4 < np.linalg.norm(rough[0] - exact[0]) / np.linalg.norm(exact[0]) < 0.05
    assert not any(np.array_equal(*pair) for pair in zip(exact, rough, strict=True))


def test_bfloat16_on_a_cpu_without_it_brings_a_warning(monkeypatch):
    monkeypatch.setattr(accelerators, "cpu_instructions", lambda: {"avx2"})
    with warned("no-bfloat16"):
        assert activation_dtype("bfloat16") == jax.numpy.bfloat16


@pytest.mark.parametrize(
    ("instructions", "architecture", "expected"),
    [
        ("avx512_bf16", "dinov2_small", "bfloat16"),
        ("avx512_bf16", "resnet18", "float32"),
        ("avx512_bf16", None, "float32"),  # as in embedding
        ("avx512f", "dinov2_small", "float32"),
    ],
)
def test_a_cpu_trains_in_bfloat16_only_where_that_is_faster(
    instructions, architecture, expected, monkeypatch
):
    monkeypatch.setattr(accelerators, "cpu_instructions", lambda: {instructions})
    assert activation_dtype("auto", architecture and build_network(architecture)) == expected


def test_a_run_resumes_with_the_precision_and_variants_that_its_processor_chose(
    tc_run, tmp_path, monkeypatch
):
    def resumed(record, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(record))
        spec = spec_for(tmp_path, octjax.load_config("tc:smoke", overrides), "pretrain")
        assert spec.record()["precision"] == "auto"  # or the next command would seem to be another run's
        return spec.precision, spec.variants

    (tmp_path / "encoder.safetensors").touch()
    record, elsewhere = tc_run.record, {"precision": "bfloat16", "variants": ["onednn_matmul"]}
    assert resumed(record) == ("float32", ("joined_views", "matmul_convolution", "prefetch"))
    monkeypatch.setattr(accelerators, "cpu_instructions", lambda: {"avx2"})
    with warned("other-precision"):
        assert resumed(record | {"computed": {"backend": "cpu", **elsewhere}}) == ("auto", None)
    monkeypatch.setattr(accelerators, "cpu_instructions", lambda: {"avx512_bf16"})
    assert resumed(record | {"computed": {"backend": "cpu", **elsewhere}}) == ("bfloat16", ("onednn_matmul",))
    assert resumed(record | {"computed": {"backend": "cpu", **elsewhere}}, variants=()) == ("bfloat16", ())
    assert resumed(record | {"computed": {"backend": "gpu", **elsewhere}}) == ("auto", None)
    del record["computed"]
    record["octjax"]["format_version"] = 1
    assert resumed(record) == ("float32", None)
