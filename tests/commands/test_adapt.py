"""`pretrain --config adapt`, from the start's weights to an encoder with a readout."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg
from causes import refused, warned
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file

import octjax
from octjax.augment import Preprocessing
from octjax.errors import OctjaxWarning
from octjax.evaluation.candidates import Candidates
from octjax.federation.core.sharing import shared_part
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.files import save_encoder
from octjax.inference.load import load_model
from octjax.inference.sources import Source
from octjax.networks.vit import ViT
from octjax.training.config.reading import read_spec
from octjax.training.config.resuming import spec_for
from octjax.training.config.specs import ReadoutSpec
from octjax.training.objectives.base import Weights
from octjax.training.tasks import pretraining
from octjax.training.tasks.whitening import PairedStatistics, fit_whitening

pytestmark = [pytest.mark.filterwarnings("ignore:.*collapsed"), pytest.mark.usefixtures("blank_figures")]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """An untrained ViT for small scans."""
    encoder, path = octjax.load_encoder("random:vit_tiny"), tmp_path_factory.mktemp("start") / "a.safetensors"
    variables = {"encoder": encoder.network.resize_variables(encoder.variables["encoder"], (32, 40))}
    save_encoder(replace(encoder, preprocessing=Preprocessing((32, 40)), variables=variables), path, 0, 0)
    return str(path)


@pytest.fixture(scope="module")
def config(start):
    return lambda **more: octjax.load_config(
        "adapt:smoke", {"start_from": start, "views.size": (15, 18)} | more
    )


@pytest.fixture(scope="module")
def run(config, store, tmp_path_factory):
    return octjax.pretrain(config(), store, tmp_path_factory.mktemp("adapt"))


def changed_layers(run):
    before, after = (
        flatten_dict(octjax.load_encoder(source).variables["encoder"]["params"])
        for source in (run.record["start_path"], run)
    )
    assert before.keys() == after.keys()
    return {path for path in before if not np.array_equal(before[path], after[path])}


def test_only_the_last_block_changes_and_the_record_says_how_scans_were_paired(run, store):
    assert {path[0] for path in changed_layers(run)} == {"block1", "norm"}
    train = store.scans[store.scans["split"] == "train"]
    pairs = train.reset_index().merge(train, on=["patient_id", "eye"])
    gaps = abs(pairs["day_x"] - pairs["day_y"])
    assert run.record["partners"]["visits"] == pairs["index"][(gaps > 7.305) & (gaps <= 365.25)].nunique()
    assert sum(run.record["partners"].values()) == len(train)


def test_features_are_the_whitened_statistics_of_several_depths(run, store):
    encoder, scans = octjax.load_encoder(run), store.images[:3]
    assert encoder.preprocessing == Preprocessing((32, 40))
    images, variables = jax.vmap(encoder.preprocessing)(scans), encoder.variables["encoder"]
    maps = jax.jit(partial(encoder.network.apply, method="forward_intermediates"))(variables, images)[1]
    maps = [np.asarray(cells, float).reshape(3, -1, 16) for cells in maps]
    pooled = np.hstack([x for m in maps for x in (m.mean(1), m.max(1), np.sqrt(m.var(1) + 1e-6))])
    expected = (pooled - encoder.readout["mean"]) @ encoder.readout["matrix"]
    assert len(maps) == 2 and expected.shape == (3, 8)
    np.testing.assert_allclose(encoder.embed(scans), expected, atol=2e-3)


def test_an_export_keeps_the_readout(run, store, tmp_path):
    with refused("readout-lost", "--backbone"):
        octjax.export(run, tmp_path / "adapted.pth")
    with warned("readout-lost"):
        bare = load_file(octjax.export(run, tmp_path / "bare.safetensors", backbone=True))
    # One tensor more makes PyTorch's strict loading fail.
    assert len(load_file(octjax.export(run, tmp_path / "adapted.safetensors"))) == len(bare) + 1
    original, exported = map(octjax.load_encoder, (run, tmp_path / "adapted.safetensors"))
    jax.tree.map(np.testing.assert_array_equal, exported.readout, original.readout)
    assert exported.network == original.network


def test_a_finished_run_does_not_fit_its_readout_again(run, config, store, monkeypatch):
    monkeypatch.setattr(pretraining, "with_fitted_readout", None)
    before = (run.path / "encoder.safetensors").read_bytes()
    octjax.pretrain(config(), store, run.path)
    assert (run.path / "encoder.safetensors").read_bytes() == before


def test_a_federation_sends_only_adapters_and_the_head(config, store, tmp_path):
    settings = {"trainable.lora_rank": 2, "federation.partition": "iid", "federation.shares": (1.0, 1.0)}
    settings["federation.min_patients"] = 1  # or these sites would be too small for a readout
    run = octjax.federate(config(**settings), store, tmp_path)
    adapters = 2 * ((16 + 48) + (16 + 16) + (16 + 64) + (64 + 16))
    projector = (16 * 16 + 16) + 4 * 16 + (16 * 8 + 8)
    first = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[0])
    assert first["bytes_sent"] == 2 * 2 * 4 * (adapters + projector)  # two sites, both ways, float32
    assert changed_layers(run) == {("block1", name, "kernel") for name in ("qkv", "proj", "fc1", "fc2")}
    assert octjax.load_encoder(run).feature_count == 8


def test_a_readout_stays_at_its_site(run):
    variables = octjax.load_encoder(run).variables["encoder"]
    weights = Weights({"encoder": variables["params"]}, {}, {"encoder": variables["batch_stats"]})
    sent = shared_part(weights, octjax.Objective(), local_norms=False)
    assert jax.tree.leaves(weights.batch_stats) and not jax.tree.leaves(sent.batch_stats)
    assert len(jax.tree.leaves(sent.params)) == len(jax.tree.leaves(weights.params))


def test_too_few_scans_keep_the_pooling_with_a_warning(run, store):
    spec = read_spec("adapt:smoke", "pretrain")
    encoder = octjax.load_encoder(run).with_readout(None)
    with pytest.warns(OctjaxWarning, match="needs 100 training scans, and there are 99"):
        assert pretraining.with_fitted_readout(encoder, spec, store, np.arange(99)) is encoder


@pytest.fixture(scope="module")
def statistics():
    rng = np.random.default_rng(0)
    scans, differences = (rng.normal(size=(400, 6)) @ rng.normal(size=(6, 6)) for _ in range(2))
    return (scans + 5).astype(np.float32), differences.astype(np.float32)


def whitening(sites, spec):
    def scatter(matrix, mean):
        return sum(site.scatter(matrix, mean) for site in sites)

    return fit_whitening(sum(site.moments() for site in sites), scatter, spec, seed=0)


def test_whitening_solves_the_generalised_eigenproblem(statistics):
    scans, differences = statistics
    fitted = whitening([PairedStatistics(*statistics)], ReadoutSpec(3, shrinkage=0.3))
    standard, differences = (scans - scans.mean(0)) / scans.std(0), differences / scans.std(0)
    within = differences.T @ differences
    ratios, vectors = scipy.linalg.eigh(standard.T @ standard, within + 0.3 * within.trace() / 6 * np.eye(6))
    expected = standard @ (vectors * np.sqrt(ratios))[:, -3:]
    expected /= np.sqrt(expected.var(axis=0).mean())
    found = (scans - fitted["mean"]) @ fitted["matrix"]
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=0.02)  # but for a rotation


def test_sites_sums_give_the_pooled_whitening(statistics):
    sites = [PairedStatistics(*(x[part] for x in statistics)) for part in (slice(50), slice(50, None))]
    pooled, summed = (whitening(s, ReadoutSpec(2)) for s in ([PairedStatistics(*statistics)], sites))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), pooled, summed)


def test_a_constant_statistic_and_pairs_that_do_not_differ_give_finite_features(statistics):
    scans = np.column_stack([statistics[0], np.zeros(400, np.float32)])
    fitted = whitening([PairedStatistics(scans, 0 * scans)], ReadoutSpec(384))
    assert ((scans - fitted["mean"]) @ fitted["matrix"]).var(axis=0).mean() == pytest.approx(1, abs=1e-3)


@pytest.fixture(scope="module")
def any_size(tmp_path_factory):
    """The same network as DINOv2 has it, with a grid of positions that it resamples for each size."""
    network, path = ViT.changed("vit_tiny", grid=(3, 3)), tmp_path_factory.mktemp("any") / "a.safetensors"
    variables = {"encoder": jax.jit(network.init)(jax.random.key(0), np.zeros((1, 24, 24, 1)))}
    save_encoder(Encoder(network, Preprocessing((24, 24)), 1, variables, shape_multiple=8), path, 0, 0)
    return str(path)


def test_evaluate_embeds_nothing_again_and_has_the_start_at_the_same_size(
    config, any_size, store, tmp_path, monkeypatch
):
    split = store.scans["split"].replace({"test": "train"})
    split[store.scans["patient_id"].isin(store.scans.query("split == 'test'")["patient_id"].unique()[:6])] = (
        "test"
    )
    store = replace(store, scans=store.scans.assign(split=split))  # most scans now train
    settings = {"start_from": any_size, "readout.largest_size": (20, 64), "readout.viewed": 0.5}
    settings |= {"readout.scans": 1_000, "cache": str(tmp_path / "cache")}
    run = octjax.pretrain(config(**settings), store, tmp_path / "run")
    adapted, start = octjax.load_encoder(run), octjax.load_encoder(f"16x40:{any_size}")
    assert adapted.preprocessing.size == (16, 40)  # whole patches, and no larger than the store's
    expected = [encoder.embed(store.images) for encoder in (adapted, start)]

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "embed_with", None)
        for encoder, features in zip((adapted, start), expected, strict=True):
            np.testing.assert_allclose(
                FeatureCache(store, settings["cache"]).plain(encoder), features, atol=2e-3
            )
        probes = octjax.load_config(
            "label_efficiency:smoke", {"cache": settings["cache"], "subsets.sizes": (100,)}
        )
        comparison = octjax.evaluate(probes, store, tmp_path / "probes", encoders={"mine": run}, label="age")
    full = octjax.pretrain(config(start_from=any_size, steps=0), store, tmp_path / "full")
    given = {"full": full, "mine": run, "twin": run}
    assert Candidates.load(given, {}, read_spec(probes, "evaluate"), False).versus == {
        "full": "full-start",
        "mine": "mine-start",
        "twin": "mine-start",
    }
    found = octjax.predict(comparison, store, encoder="mine-start")["age predicted"]
    probe = load_model(comparison, "mine-start").head.probe
    np.testing.assert_allclose(found, probe(expected[1])[:, 0], rtol=1e-3)


def test_a_size_is_refused_where_the_encoder_cannot_take_it(start, any_size):
    with refused("fixed-size"):
        octjax.load_encoder(f"16x40:{start}")
    with refused("input-size", "multiples of 8"):
        octjax.load_encoder(f"15x40:{any_size}")


def test_a_size_does_not_hide_the_run_behind_an_encoder(run):
    assert Source.parse(f"16x40:{run.path}").run == run


def test_a_run_of_the_former_adapt_small_resumes_with_its_settings(run, tmp_path):
    former = octjax.load_config("adapt:small", {"batch_size": 24}).to_dict()
    former["readout"] = {"features": 384, "scans": 2_000, "shrinkage": 0.3}
    about = run.record["octjax"] | {"format_version": 1}
    (tmp_path / "config.json").write_text(json.dumps(former | {"octjax": about}))
    (tmp_path / "encoder.safetensors").touch()
    with warned("old-defaults"):
        spec = spec_for(tmp_path, "adapt:small", "pretrain")
    assert (spec.batch_size, spec.readout) == (24, ReadoutSpec(384, 2_000))
    assert spec_for(run.path, "adapt:small", "pretrain").batch_size == 16  # it began with the present ones
