from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from PIL import Image
from sklearn.metrics import roc_auc_score

import octjax
from octjax.errors import InputError
from octjax.training.optimizer import Optimizer
from octjax.training.tasks.supervised import SupervisedTask

pytestmark = [
    pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning"),
    pytest.mark.usefixtures("blank_figures"),
]


def config(**overrides):
    return octjax.load_config("supervised:smoke", overrides)


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """Scans of a bar, whose thickness is each label's cause."""
    folder, rng = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    thickness = rng.integers(1, 15, 120)
    for number, rows in enumerate(thickness):
        pixels = rng.integers(40, size=(16, 16), dtype=np.uint8)
        pixels[1 : 1 + rows] += 200
        Image.fromarray(pixels).save(folder / f"{number}.png")
    table = pd.DataFrame({"path": [f"{n}.png" for n in range(120)], "patient_id": range(120)})
    table = table.assign(
        um=1_000 + 100 * thickness, thick=thickness > 7, grade=np.array([*"abc"])[thickness // 5]
    )
    table.to_csv(folder / "manifest.csv", index=False)
    return octjax.prepare(folder / "manifest.csv", folder / "store", size=(16, 16), split="50/25/25")


LEARNING = {"steps": 100, "validate_every": 20, "log_every": 20, "checkpoint_every": 40}
LEARNING |= {"optimizer.learning_rate": 0.02}


@pytest.fixture(scope="module")
def classifier(bars, tmp_path_factory):
    return octjax.train(config(**LEARNING), bars, tmp_path_factory.mktemp("classifier"), label="thick")


def test_a_classifier_learns_and_is_a_row_of_the_comparison(classifier, bars, tmp_path):
    tested = bars.scans["split"] == "test"
    auroc = roc_auc_score(bars.scans["thick"][tested], octjax.predict(classifier, bars)["thick risk"][tested])
    settings = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": ()})
    entrants = {"encoders": {"frozen": classifier}, "trained": {"whole": classifier}}
    rows = octjax.evaluate(settings, bars, tmp_path, label="thick", **entrants).results
    row = rows[rows["encoder"] == "whole"].iloc[0]
    assert auroc > 0.95 and row["value"] == pytest.approx(auroc)
    assert (row["training"], row["train_scans"]) == ("from scratch", 60) and not np.isnan(row["difference"])
    with refused("other-task", "--label"):
        octjax.evaluate(settings, bars, tmp_path, label="um", **entrants)


def test_a_regressor_predicts_in_the_labels_unit_from_its_best_step(bars, tmp_path):
    run = octjax.train(config(**LEARNING), bars, tmp_path, label="um")
    errors = (
        abs(octjax.predict(run, bars)["um predicted"] - bars.scans["um"]).groupby(bars.scans["split"]).mean()
    )
    assert errors["test"] < bars.scans["um"].std() / 3
    assert errors["val"] == pytest.approx(run.metrics["validation_mae"].min(), rel=1e-5)


def test_several_classes_have_a_risk_each(bars, tmp_path):
    table = octjax.predict(octjax.train(config(**LEARNING), bars, tmp_path, label="grade"), bars)
    np.testing.assert_allclose(table[[f"grade risk of {name}" for name in "abc"]].sum(axis=1), 1)
    assert (table["grade predicted"] == bars.scans["grade"]).mean() > 0.75


def test_layers_start_at_their_mean_shape(store, tmp_path):
    run = octjax.train(config(**{"optimizer.learning_rate": 1e-9}), store, tmp_path, label="layers")
    mean = np.nanmean(store.layers[store.scans["split"] == "train", :, 5:35], axis=0)
    np.testing.assert_allclose(
        octjax.predict(run, store).filter(like="surface").iloc[0], mean.ravel(), rtol=1e-4
    )
    assert 0.5 < run.metrics["loss"].mean() < 10
    taller = replace(store, images=store.images.repeat(2, axis=1))
    with pytest.raises(InputError, match="11 surfaces on scans of 32×40"):
        octjax.evaluate("label_efficiency:smoke", taller, tmp_path / "a", label="layers", trained={"a": run})


def test_an_interrupted_run_ends_with_the_same_model(classifier, bars, tmp_path, monkeypatch):
    validate, steps = SupervisedTask.validate, iter(range(20, 101, 20))

    def interrupted(self, weights):
        if next(steps) == 80:  # past the checkpoint at 40 and the validation at 60
            raise KeyboardInterrupt
        return validate(self, weights)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SupervisedTask, "validate", interrupted)
        octjax.train(config(**LEARNING), bars, tmp_path, label="thick")
    with warned("unfinished-run", "of 100"):
        octjax.predict(tmp_path, bars)
    relabelled = replace(bars, scans=bars.scans.assign(thick=~bars.scans["thick"]))
    with pytest.raises(InputError, match="labels_digest"):
        octjax.train(config(**LEARNING), relabelled, tmp_path, label="thick")
    octjax.train(config(**LEARNING), bars, tmp_path, label="thick")
    for name in ("encoder.safetensors", "predictors.safetensors"):
        assert (tmp_path / name).read_bytes() == (classifier.path / name).read_bytes()


def test_a_model_with_more_labels_than_any_probe_gets_a_column_of_its_own(classifier, bars, tmp_path):
    settings = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": (20, 40)})
    octjax.evaluate(
        settings, bars, tmp_path, label="thick", encoders={"a": classifier}, trained={"b": classifier}
    )
    table = pd.read_csv(tmp_path / "table.csv", index_col=0)
    assert table.notna().to_numpy().tolist() == [[True, True, False], [False, False, True]]


@pytest.mark.filterwarnings("error:.*unfinished run")
def test_training_stops_without_gain_and_stays_stopped(bars, tmp_path):
    shuffled = replace(
        bars, scans=bars.scans.assign(um=np.random.default_rng(0).permutation(bars.scans["um"]))
    )
    settings = config(**LEARNING | {"validate_every": 2, "patience": 6})
    metrics = octjax.train(settings, shuffled, tmp_path, label="um").metrics
    assert (
        metrics["step"].max() == metrics["step"][metrics["validation_mae"].idxmin()] + 6 < LEARNING["steps"]
    )
    pd.testing.assert_frame_equal(octjax.train(settings, shuffled, tmp_path, label="um").metrics, metrics)
    octjax.load_encoder(tmp_path)


def test_fine_tuning_starts_from_the_encoder_and_validation_chooses_its_rate(classifier, bars, tmp_path):
    start = LEARNING | {"start_from": str(classifier.path), "label_count": 30}
    runs = [
        octjax.train(
            config(**start | {"optimizer.learning_rate": rate}), bars, tmp_path / str(rate), label="um"
        )
        for rate in (1e-9, 0.02)
    ]
    before, after = (octjax.load_encoder(run).variables["encoder"]["params"] for run in (classifier, runs[0]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), before, after)
    run = octjax.evaluate(
        "label_efficiency:smoke", bars, tmp_path / "run", label="um", trained={"tuned": runs}
    )
    [row] = run.results.query("metric == 'mae'").itertuples()
    assert (row.training, row.labels, row.repeats) == ("fine-tuned", 30, 1)
    scores = [run.metrics["validation_mae"].min() for run in runs]
    assert scores[1] < scores[0] and row.validation == pytest.approx(scores[1])


def test_lower_layers_of_a_vit_learn_more_slowly():
    network = octjax.load_encoder("random:vit_tiny").network
    direction = {"encoder": dict.fromkeys(("patches", "block0", "block1", "norm"), 1.0), "head": 1.0}
    scaled = Optimizer(1, 0, 0, 0.9, 0.999, layer_decay=0.5).by_layer(direction, network)
    assert scaled == {"encoder": {"patches": 1 / 8, "block0": 1 / 4, "block1": 1 / 2, "norm": 1}, "head": 1}


def test_pretraining_can_start_from_outside_weights_and_log_a_probe(classifier, bars, tmp_path):
    outside = octjax.export(classifier, tmp_path / "outside.safetensors")
    overrides = {"start_from": str(outside), "monitor.label": "thick", "optimizer.learning_rate": 1e-9}
    hidden = replace(
        bars, scans=bars.scans.assign(thick=bars.scans["thick"].where(bars.scans["split"] == "val"))
    )
    run = octjax.pretrain(octjax.load_config("byol:smoke", overrides), hidden, tmp_path / "run")
    assert run.metrics.set_index("step")["probe_auroc"].dropna().gt(0.9).to_dict() == {4: True, 6: True}
    before, after = (octjax.load_encoder(source).variables["encoder"]["params"] for source in (outside, run))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), before, after)


def test_new_scans_are_prepared_like_the_models_own(classifier, bars, cli, tmp_path):
    (tmp_path / "new").mkdir()
    for name, scan in zip(("=1+1.png", "b.png"), bars.images, strict=False):
        Image.fromarray(scan[..., 0]).save(tmp_path / "new" / name)
    command = f"predict --model {classifier.path} --data {tmp_path}/new --out {tmp_path}/risks.csv"
    outcome = cli(command)
    assert outcome.code == 0 and "warning" not in outcome.err
    table = pd.read_csv(tmp_path / "risks.csv")
    assert table["path"].tolist() == ["'=1+1.png", "b.png"]
    np.testing.assert_allclose(
        table["thick risk"], octjax.predict(classifier, bars)["thick risk"][:2], rtol=1e-4
    )
    assert "--overwrite" in cli(command).err


def test_a_model_whose_encoder_has_changed_does_not_predict(classifier, bars, tc_run, tmp_path):
    weights = tmp_path / "weights.safetensors"
    weights.write_bytes((classifier.path / "encoder.safetensors").read_bytes())
    run = octjax.evaluate(
        "label_efficiency:smoke", bars, tmp_path / "run", label="um", encoders={"a": weights}
    )
    weights.write_bytes((tc_run.path / "encoder.safetensors").read_bytes())
    with pytest.raises(InputError, match="no longer the encoder"):
        octjax.predict(run, bars)
    with pytest.raises(InputError, match="nothing that predicts"):
        octjax.predict(tc_run, bars)


def test_a_list_of_labels_is_refused(store, tmp_path):
    with refused("several-labels"):
        octjax.train("supervised:smoke", store, tmp_path, label=["sex"])
