import json
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused
from sklearn.metrics import brier_score_loss, roc_auc_score

import octjax
from octjax.errors import InputError, OctjaxWarning
from octjax.inference.encoder import Encoder
from octjax.inference.files import PREDICTORS, read_models

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SEX = "sex=F"


def config(name="label_efficiency", **overrides):
    return octjax.load_config(f"{name}:smoke", {"subsets.sizes": (100,), **overrides})


@pytest.fixture(autouse=True)
def report_only_if_read(request, monkeypatch):
    """Drawing the report would take most of the time."""
    if "reported" not in request.fixturenames:
        monkeypatch.setattr("octjax.commands.evaluate.write_report", lambda run: None)


@pytest.fixture
def reported():
    """A test that asks for this gets reports."""


@pytest.fixture
def features(store, tmp_path):
    """Writes features that tell the sex of a scan's patient through so much noise, in shuffled order."""

    def write(noise):
        rng = np.random.default_rng(0)
        values = (store.scans["sex"] == "F").to_numpy()[:, None] + noise * rng.normal(size=(len(store), 8))
        order, path = rng.permutation(len(store)), tmp_path / f"noise{noise}.npz"
        np.savez(path, features=values[order], path=store.scans["path"].to_numpy(str)[order])
        return path

    return write


def test_one_label_needs_no_config_file_and_gives_every_file(reported, store, tc_run, cli, tmp_path):
    flags = "--config.subsets.sizes=20,100 --config.subsets.seeds=2 --config.views.count=1"
    outcome = cli(
        f"evaluate --data {store.path} --workdir {tmp_path} --encoder tc={tc_run.path} --label sex {flags}"
    )
    assert (
        outcome.code == 0 and "AUROC, 100 labels" in outcome.out and "under 30 test patients" in outcome.err
    )
    written = {path.name for path in tmp_path.iterdir()}
    assert {"report.html", "results.csv", "table.csv", "table.tex", "differences.csv"} <= written
    tested = store.scans[(store.scans["split"] == "test") & store.scans["sex"].notna()]
    row = pd.read_csv(tmp_path / "results.csv").iloc[0]
    assert (row["train_scans"], row["repeats"], row["test_scans"]) == (20, 2, len(tested))
    assert row["test_patients"] == tested["patient_id"].nunique() and 1 < row["train_patients"] <= 20


def test_scores_are_those_of_the_predictions_on_each_test_scan_once(store, tc_run, tmp_path):
    run = octjax.evaluate(config(**{"subsets.seeds": 1}), store, tmp_path, encoders={"tc": tc_run}, label=SEX)
    tested = (store.scans["split"] == "test") & store.scans["sex"].notna()
    truth, risks = store.scans["sex"][tested] == "F", octjax.predict(run, store)[f"{SEX} risk"][tested]
    [model] = read_models(run.path / PREDICTORS)
    logits = model.head.probe(octjax.load_encoder(tc_run).embed(store.images)[tested])[:, 0]
    values = run.results.set_index("metric")["value"]
    assert values["auroc"] == pytest.approx(roc_auc_score(truth, logits))
    assert values["brier"] == pytest.approx(brier_score_loss(truth, risks))


def test_differences_are_paired_and_a_better_encoder_needs_fewer_labels(store, features, tmp_path):
    encoders = {"weak": features(4), "twin": features(4), "strong": features(0.2)}
    settings = config(**{"subsets.sizes": (20, 100)})
    run = octjax.evaluate(settings, store, tmp_path / "run", encoders=encoders, label=SEX)
    rows = run.results.query("metric == 'auroc' and labels == 100").set_index("encoder")
    assert rows.loc["weak", "high"] - rows.loc["weak", "low"] > 0.05
    assert rows.loc["twin", ["difference_low", "difference_high"]].tolist() == [0, 0]
    assert rows.loc["strong", "value"] == 1 and rows.loc["strong", "difference_low"] > 0
    assert pd.read_csv(run.path / "labels_needed.csv").set_index("encoder")["labels"]["strong"] == 20


def test_nothing_is_fitted_to_test_labels(store, features, tmp_path):
    tested = store.scans["split"] == "test"
    swapped = store.scans["sex"].mask(tested, store.scans["sex"].map({"F": "M", "M": "F"}))
    stores = {"a": store, "b": replace(store, scans=store.scans.assign(sex=swapped))}
    a, b = (
        octjax.evaluate(config(), own, tmp_path / name, encoders={"x": features(2)}, label=SEX)
        for name, own in stores.items()
    )
    assert (a.path / "predictors.safetensors").read_bytes() == (
        b.path / "predictors.safetensors"
    ).read_bytes()
    assert a.results["value"][0] == pytest.approx(1 - b.results["value"][0])


def test_one_class_among_the_test_scans_is_undefined_with_its_counts(store, features, tmp_path):
    tested = store.scans["split"] == "test"
    alike = replace(store, scans=store.scans.assign(sex=store.scans["sex"].mask(tested, "M")))
    run = octjax.evaluate(config(), alike, tmp_path / "run", encoders={"x": features(1)}, label=SEX)
    row = run.results.iloc[0]
    assert np.isnan(row["value"]) and row["note"] == f"undefined: the test scans are {tested.sum()} M; 0 F"
    assert "undefined" in (run.path / "table.csv").read_text()


def test_features_are_cached_by_weights_pixels_and_preprocessing(store, tc_run, tmp_path, monkeypatch):
    embedded, embed = [], Encoder.embed
    monkeypatch.setattr(Encoder, "embed", lambda self, images: (embedded.append(1), embed(self, images))[1])
    encoder = replace(octjax.load_encoder(tc_run), forecaster=None)
    halved = {"encoder": jax.tree.map(lambda x: x / 2, encoder.variables["encoder"])}
    cases = [
        (encoder, store),
        (replace(encoder), store),
        (replace(encoder, variables=halved), store),
        (replace(encoder, preprocessing=replace(encoder.preprocessing, std=1.0)), store),
        (encoder, replace(store, images=store.images // 2)),
    ]
    counts = []
    for number, (own, scans) in enumerate(cases):
        settings = config(cache=str(tmp_path / "cache"))
        octjax.evaluate(settings, scans, tmp_path / str(number), encoders={"x": own}, label="age")
        counts.append(len(embedded))
    assert counts == [1, 1, 2, 3, 4]


def resplit(store, **record):
    """The same scans, with those of training now tested."""
    scans = store.scans.assign(split=store.scans["split"].replace({"train": "test", "test": "train"}))
    return replace(store, scans=scans, recorded=replace(store.recorded, **record))


def test_test_patients_that_an_encoder_trained_on_are_refused(reported, store, tc_run, tmp_path):
    def evaluate(scans, **overrides):
        return octjax.evaluate(config(**overrides), scans, tmp_path, encoders={"tc": tc_run}, label="age")

    def altered(scans, column):
        return replace(scans, scans=scans.scans.assign(**{column: "x" + scans.scans[column]}))

    with pytest.raises(InputError, match=r"tc learnt from .* and 0 by their pixels"):
        evaluate(altered(altered(resplit(store), "pixel_hash"), "source_hash"))
    with pytest.raises(InputError, match=r"\(0 test scans match by patient"):
        evaluate(altered(resplit(store, cohort="other"), "patient_id"))
    assert not any(tmp_path.iterdir())
    assert (
        "allowed by an override"
        in (evaluate(resplit(store), allow_overlap=True).path / "report.html").read_text()
    )


def test_a_run_under_the_home_folder_is_checked_too(store, tc_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tc_run.path.parent))
    with refused("leakage", "tc learnt"):
        octjax.evaluate(
            config(), resplit(store), tmp_path, encoders={"tc": f"~/{tc_run.path.name}"}, label="age"
        )


def test_one_class_among_the_validation_scans_is_refused(store, features, tmp_path):
    alike = replace(
        store, scans=store.scans.assign(sex=store.scans["sex"].mask(store.scans["split"] == "val", "M"))
    )
    with refused("one-class", "'M'"):
        octjax.evaluate(config(), alike, tmp_path / "run", encoders={"x": features(1)}, label=SEX)


def test_one_file_of_features_cannot_serve_two_cohorts_with_the_same_paths(store, features, tmp_path):
    scans = store.scans.assign(pixel_hash="other", source_hash="other")
    twin = replace(store, scans=scans, recorded=replace(store.recorded, cohort="other"))
    settings = config(shared_ids="different")
    with refused("same-path"):
        octjax.evaluate(
            settings, store, tmp_path / "a", encoders={"x": features(1)}, label=SEX, test_store=twin
        )


def test_a_run_inherits_whom_its_start_trained_on(store, tc_run, tmp_path):
    settings = octjax.load_config("simclr:smoke", {"start_from": str(tc_run.path), "steps": 0})
    with pytest.warns(OctjaxWarning, match="start_from learnt from"):
        heir = octjax.pretrain(settings, resplit(store), tmp_path / "heir")
    with refused("leakage", "heir learnt"):
        octjax.evaluate(config(), resplit(store), tmp_path / "run", encoders={"heir": heir}, label="age")


def test_an_outside_cohort_is_tested_whole_with_frozen_probes(store, tc_run, tmp_path):
    manifest = octjax.simulate("oct", tmp_path / "elsewhere", patients=8, size=(32, 40), seed=1)
    outside = octjax.prepare(manifest, tmp_path / "outside", size=(32, 40))
    arguments = {"encoders": {"tc": tc_run}, "label": "age"}
    run = octjax.evaluate(
        config(**{"subsets.seeds": 1}), store, tmp_path / "a", test_store=outside, **arguments
    )
    errors = abs(octjax.predict(run, outside)["age predicted"] - outside.scans["age"])
    row = run.results.query("metric == 'mae'").set_index("cohort").loc["outside"]
    assert row["value"] == pytest.approx(errors.mean(), rel=1e-5) and row["test_scans"] == errors.count()
    with refused("leakage", "The probes"):
        octjax.evaluate(config(), store, tmp_path / "b", test_store=store, **arguments)


@pytest.fixture(scope="module")
def larger_store(tmp_path_factory):
    """Other patients, and enough of them for every class to reach validation."""
    folder = tmp_path_factory.mktemp("larger")
    manifest = octjax.simulate("oct", folder / "elsewhere", patients=100, size=(32, 40), seed=1)
    return octjax.prepare(manifest, folder / "store", size=(32, 40))


def test_amd_tasks_are_seven_and_a_control_with_layers_in_micrometres(larger_store, tc_run, tmp_path):
    store = larger_store
    settings = config("amd_tasks", **{"subsets.seeds": 1, "views.count": 1})
    run = octjax.evaluate(settings, store, tmp_path, encoders={"tc": tc_run})
    assert run.results["task"].nunique() == 8
    predicted = octjax.predict(run, store).filter(like="layers surface")
    assert predicted.columns[[0, -1]].tolist() == ["layers surface 0 column 5", "layers surface 10 column 34"]
    tested = store.scans["split"] == "test"
    error_um = store.spacing_um[0] * np.nanmean(
        abs(predicted.to_numpy().reshape(-1, 11, 30) - store.layers[:, :, 5:35])[tested]
    )
    row = run.results.set_index("task").loc["layers"]
    assert row["unit"] == "µm" and row["value"] == pytest.approx(error_um, rel=1e-4)


def test_conversion_has_four_folds_and_a_tc_syn_row(larger_store, tc_run, tmp_path):
    store = larger_store
    settings = octjax.load_config("conversion:smoke", {"outcome.at_risk": "early,intermediate"})
    run = octjax.evaluate(
        settings, store, tmp_path / "run", encoders={"tc": tc_run}, label="conversion_date@365"
    )
    assert run.results.groupby("encoder")["repeats"].max().to_dict() == {"tc": 4, "tc-syn": 4}
    encoder, head = octjax.load_encoder(tc_run), read_models(run.path / PREDICTORS)[1].head
    now = encoder.embed(store.images)
    expected = head.calibration.risks(head.probe(now + (encoder.advance(now, 180) - now) / 2))[:, 0]
    found = octjax.predict(run, store, encoder="tc-syn")["conversion_date@365 risk"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    excluded = json.loads((run.path / "summary.json").read_text())["tasks"][0]["cohorts"]["test"]["excluded"]
    assert {"at or after conversion", "not at risk"} <= set(excluded)


def test_an_evaluation_can_gain_encoders_but_is_not_replaced_by_another(store, features, tc_run, tmp_path):
    def evaluate(workdir=tmp_path / "run", label=SEX, **encoders):
        return octjax.evaluate(config(), store, workdir, encoders=encoders, label=label)

    run = evaluate(a=features(1))
    earlier = json.loads((run.path / "summary.json").read_text())
    del earlier["format_version"]  # as in a run that wrote a table of agreement
    (run.path / "summary.json").write_text(json.dumps(earlier))
    (run.path / "agreement.csv").write_text("cohort,task,encoder,labels")
    run = evaluate(a=[features(1), features(3)], b=features(2))
    assert not (run.path / "agreement.csv").exists()
    assert run.results.groupby("encoder")["runs"].max().to_dict() == {"a": 2, "b": 1}
    assert "a (2 runs)" in octjax.report(run, tmp_path / "report.html").read_text()
    (run.path / "predictions.csv").write_text(mine := "patient,my notes")
    with refused("run-file", "predictions.csv"):
        evaluate(a=[features(1), features(3)], b=features(2))
    assert (run.path / "predictions.csv").read_text() == mine
    (run.path / "predictions.csv").unlink()
    with pytest.raises(InputError, match=r"config\.encoders\.b"):
        evaluate(a=features(1))
    with pytest.raises(InputError, match=r"config\.tasks\.age"):
        evaluate(label="age", a=features(1), b=features(2))
    with refused("other-run", "of tc"):
        evaluate(tc_run.path, a=features(1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label sex", "nothing to compare"),
        ("--label sex --encoder random:resnet_tiny", "give it a name"),
        ("--encoder a=random:resnet_tiny", "--label COLUMN"),
        ("--label sex --encoder a=nowhere", "does not exist"),
        ("--label sex --encoder a=nowhere.npz", "does not exist"),
        ("--label sex --encoder a=random:resnet_tiny --config.baseline=b", "config.baseline is one of a"),
        ("--label sex --config.subsets.sizes=1", "each at least 2"),
        ("--label sex --config.probe=best", "config.probe is one of"),
        ("--label sex --config tc:smoke", "a config for `octjax pretrain`"),
    ],
)
def test_bad_input_exits_2_with_a_remedy_and_writes_nothing(flags, message, store, cli, tmp_path):
    outcome = cli(f"evaluate --data {store.path} --workdir {tmp_path}/run {flags}")
    assert outcome.code == 2 and message in outcome.err and not (tmp_path / "run").exists()
