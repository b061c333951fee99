"""`train`, `federate` and `explain` on volumes whose disease shows in one slice, off the centre."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused
from PIL import Image
from sklearn.metrics import roc_auc_score

import octjax
from octjax.evaluation.explain.slices import explain_slices
from octjax.inference.labels import Probe
from octjax.inference.load import load_model
from octjax.inference.pooling import Pooler
from octjax.runtime.devices import DataMesh
from octjax.training.config.reading import read_spec
from octjax.training.objectives.base import Batch, Weights
from octjax.training.objectives.units import UnitSlices
from octjax.training.tasks.planning import plan_task

pytestmark = [
    pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning"),
    pytest.mark.usefixtures("blank_figures"),
]
PATIENTS, SLICES = 72, 6
LEARNING = {"steps": 80, "validate_every": 40, "batch_size": 16, "optimizer.learning_rate": 0.02}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder, rng, rows = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0), []
    for number in range(PATIENTS):
        volume, spot = rng.integers(60, size=(SLICES, 16, 16), dtype=np.uint8), rng.choice([0, 1, 5])
        volume[spot, 4:12, 9:14] += np.uint8(180 * (number % 2))
        first, *others = map(Image.fromarray, volume)
        first.save(folder / f"{number}.tif", save_all=True, append_images=others)
        rows.append(
            {"path": f"{number}.tif", "patient_id": f"p{number}", "site": "AB"[number // 2 % 2], "spot": spot}
            | {"split": ("train", "val", "test")[number // 24], "ill": ("no", "yes")[number % 2]}
            | {"letters": 80.5 - 30 * (number % 2) + rng.normal()}
        )
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


@pytest.fixture(scope="module")
def volumes(manifest):
    return octjax.prepare(manifest, manifest.parent / "store", size=(16, 16), slices="all")


@pytest.fixture(scope="module")
def trained(volumes, tmp_path_factory):
    config = octjax.load_config("supervised:smoke", LEARNING)
    return octjax.train(config, volumes, tmp_path_factory.mktemp("trained"), label="ill", unit="visit")


def task_of(store, label, **changes):
    config = octjax.load_config("supervised:smoke", {"unit": "visit"} | changes)
    return plan_task(read_spec(config, "train"), store, label)


def test_a_draw_covers_a_unit_evenly_and_every_slice_is_drawn_equally_often():
    index, positions = np.array([1, 0, 1, 0, 0, 0, 0, 0]), np.array([1, 0.6, -1, -1, -0.6, 0.2, -0.2, 1])
    slices, offsets = UnitSlices(index, positions), (np.arange(6) + 0.5) / 6
    drawn = slices.across(np.zeros(6, int), 3, offsets)
    assert {*map(tuple, drawn)} == {(3, 6, 1), (4, 5, 7)} and np.sum(drawn == 3) == 3
    assert {*map(tuple, slices.across(np.ones(6, int), 3, offsets))} == {(2, 2, 0), (2, 0, 0)}


@pytest.mark.parametrize("pooling", ["attention", "max", "mean", "features"])
def test_the_loss_is_that_of_the_saved_head_in_the_labels_own_unit(volumes, pooling):
    task, rng = (
        task_of(volumes, "letters", pooling=pooling, batch_size=12, slices_per_unit=6),
        np.random.default_rng(0),
    )
    loader = task.loader("train", DataMesh(jax.devices()[:1]))
    raw, rows = loader.batch(0), loader.rows[loader.drawn(0)[:, 0]]
    features, attention = rng.normal(size=(12, 4)).astype("f"), rng.normal(size=(5, 1)).astype("f")
    head = {
        "kernel": rng.normal(size=(12 if pooling == "features" else 4, 1)).astype("f"),
        "bias": np.ones(1, "f"),
    }
    weights = Weights(
        {"head": head} | ({"attention": {"embedding": attention}} if pooling == "attention" else {}), {}, {}
    )
    net = type("Net", (), {})()
    net.encoder, net.head = (lambda views: features), Probe(head["kernel"], head["bias"])
    net.attention = type("Attention", (), {"embedding": attention})

    loss, _ = task.model.objective.loss(net, Batch(None, jax.device_get(raw["columns"]), raw, (None,)))
    outputs = task.answer(task.scaler.probe(head), task.pooler(weights), features, rows)
    truth = volumes.scans["letters"].to_numpy(float)[rows[::6], None]
    expected = task.labels.target.loss(*map(task.scaler.transform, (outputs, truth)), 1.0).mean()
    assert outputs.shape == (2, 1) and loss == pytest.approx(expected, rel=1e-4)


def test_a_trained_model_finds_a_lesion_off_the_centre_in_new_volumes(trained, manifest):
    predicted, truth, model = octjax.predict(trained, manifest), pd.read_csv(manifest), load_model(trained)
    assert list(predicted["path"]) == list(truth["path"]) and set(predicted["slices"]) == {SLICES}
    assert roc_auc_score(truth["ill"][48:], predicted["ill risk"][48:]) > 0.95
    assert model.head.validation == pytest.approx(
        roc_auc_score(truth["ill"][24:48], predicted["ill risk"][24:48])
    )
    assert (model.head.labels, tuple(model.head.pooler.slices), model.internal.per) == (24, (6, 6), "visit")


@pytest.mark.parametrize(
    ("config", "keywords", "code", "fact"),
    [
        ({}, {"unit": "volume"}, "bad-option", "--unit"),
        ({}, {"pooling": "max"}, "bad-option", "--unit"),
        ({"batch_size": 8, "slices_per_unit": 3}, {"unit": "visit"}, "bad-config", "batch_size"),
        ({}, {"unit": "visit", "pooling": "max", "label": "site"}, "grade-order", "site=CLASS"),
    ],
)
def test_a_unit_that_cannot_be_learnt_is_refused(volumes, tmp_path, config, keywords, code, fact):
    config = octjax.load_config("supervised:smoke", config)
    with refused(code, fact):
        octjax.train(config, volumes, tmp_path, **{"label": "ill"} | keywords)


def test_a_study_trains_and_scores_units(volumes, manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    config = octjax.load_config("rop_study:smoke", {"study.seeds": 1, "rounds": 1})
    study = octjax.federate(config, volumes, tmp_path, label="ill", unit="visit")
    row = study.results.query("training == 'federated' and scope == 'pooled' and metric == 'auroc'").iloc[0]
    [run] = (tmp_path / study.MODELS).glob("*federated*")
    outputs = (model := load_model(run)).outputs(volumes, np.arange(48 * SLICES, len(volumes)))
    assert row["value"] == pytest.approx(roc_auc_score(pd.read_csv(manifest)["ill"][48:], outputs[:, 0]))
    assert (row["test_scans"], row["test_patients"]) == (24 * SLICES, 24)
    assert (model.head.counts["train_units"], tuple(model.head.pooler.slices)) == (24, (6, 6))


def test_a_private_patient_gives_slices_from_across_one_of_their_units(volumes):
    twice = volumes.scans.assign(patient_id=[f"p{n // (2 * SLICES)}" for n in range(len(volumes))])
    private = {"start_from": "random:vit_tiny", "trainable.blocks": 1, "privacy.epsilon": 1.0}
    task = task_of(replace(volumes, scans=twice), "ill", **private, **{"privacy.scans_per_patient": 3})
    draws = [task.clipping._choose(task.rows("train")) for _ in range(60)]
    rows = task.rows("train")[np.array([places for places, _, _ in draws])]
    assert (rows // (2 * SLICES) == np.arange(12)[:, None]).all() and (np.diff(rows) == 2).all()
    assert (np.ptp(rows // SLICES, axis=2) == 0).all() and len(np.unique(rows % (2 * SLICES))) == 2 * SLICES
    assert task.unit_counts(task.rows("train"))[:2] == (0, None)


def test_explain_names_the_slice_with_the_lesion_and_draws_it_from_the_front(trained, manifest, tmp_path):
    table, truth = octjax.explain(trained, manifest, tmp_path / "pages"), pd.read_csv(manifest)
    ill = truth["ill"].eq("yes")
    assert list(table["deciding 1 slice"][ill]) == list(truth["spot"][ill])
    np.testing.assert_allclose(table["risk"], octjax.predict(trained, manifest)["ill risk"], atol=1e-5)
    adds = pd.read_csv(tmp_path / "pages" / "slices.csv").groupby("unit")["adds"].sum()
    np.testing.assert_allclose(adds.to_numpy() + table["constant"], table["output"], atol=1e-4)
    picture = np.asarray(Image.open(tmp_path / "pages" / table["map_path"][1]), int)[:, :300]
    down, across = np.nonzero((orange := picture[..., 0] - picture[..., 2]) == orange.max())
    assert set(down * SLICES // len(picture)) == {truth["spot"][1]} and across.mean() > 150
    octjax.explain(trained, manifest.parent / "1.tif", tmp_path / "pages", overwrite=True)


@pytest.mark.parametrize("method", ["max", "mean", "features"])
def test_the_maps_of_a_units_slices_add_up_to_its_output(trained, volumes, method):
    model, store = load_model(trained), replace(volumes, scans=volumes.scans[:14], images=volumes.images[:14])
    weights = np.random.default_rng(0).normal(
        size=(len(model.head.probe.weights) * (3 if method == "features" else 1), 1)
    )
    model = replace(
        model, head=replace(model.head, probe=Probe(weights, np.ones(1)), pooler=Pooler("visit", method))
    )
    maps, slices = explain_slices(model, store)
    totals = np.bincount(slices.index, maps.maps.sum(axis=(1, 2)) + maps.constant)
    np.testing.assert_allclose(totals, model.outputs(store, np.arange(14))[:, 0], rtol=1e-4)
    if method == "max":
        assert (slices.deciding[:, 1:] == -1).all()
        assert slices.deciding[0, 0] == model.head.probe(maps.features[:SLICES]).argmax()
