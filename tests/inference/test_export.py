"""A model file predicts as its run did, names nobody, and notices damage."""

import hashlib
import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from causes import refused
from sklearn.metrics import recall_score, roc_auc_score

import octjax
from octjax.inference import files
from octjax.inference.load import load_model
from octjax.storage.learnt_from import identities

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
writer = SimpleNamespace(**runpy.run_path(str(FIXTURES / "write_runs.py")))


@pytest.fixture
def release(tmp_path):
    ignored = shutil.ignore_patterns("*_half", "unet", "federated_byol")
    folder = shutil.copytree(FIXTURES / "release_v1", tmp_path / "release", ignore=ignored)
    writer.relocate(folder / "evaluation", writer.PLACEHOLDER, str(folder))
    return folder


def test_it_predicts_every_task_as_the_run_does(evaluation, away, cli, tmp_path):
    assert cli(f"export {evaluation.path} --model --out {tmp_path}/all.safetensors").code == 0
    found = octjax.predict(tmp_path / "all.safetensors", away)
    assert {"disease=:healthy risk", "disease risk of wet", "glow predicted"} < set(found)
    pd.testing.assert_frame_equal(found, octjax.predict(evaluation, away), check_exact=True)


def test_neither_the_file_nor_its_card_names_a_patient_a_site_a_scan_or_a_path(evaluation, home, model):
    assert b"SECRET" in (evaluation.path / "predictors.safetensors").read_bytes()
    secrets = ["SECRET", str(evaluation.path.parents[1]), home.fingerprint, *home.scans["pixel_hash"]]
    for file in model, model.with_suffix(".md"):
        content = file.read_bytes()
        assert not [secret for secret in secrets if secret.encode() in content]


def test_an_overlap_at_home_goes_with_the_model_but_an_outside_cohorts_name_does_not(home, release, tmp_path):
    run, encoder = tmp_path / "run", release / "tc"
    identities(home, slice(None)).to_parquet(encoder / "trained_on.parquet")
    settings = {"subsets.sizes": (), "subsets.seeds": 1, "allow_overlap": True}
    config = octjax.load_config("label_efficiency:smoke", settings)
    octjax.evaluate(config, home, run, encoders={"ours": encoder}, label="glow", test_store={"vienna": home})
    assert "learnt from 90 of the patients of the outside cohort vienna" in (run / "summary.json").read_text()
    file = octjax.export(run, tmp_path / "model.safetensors", model=True)
    card = file.with_suffix(".md").read_text("utf-8")
    assert "ours learnt from 30 of the test patients" in card
    assert b"vienna" not in file.read_bytes() and "vienna" not in card
    with refused("not-an-encoder"):
        octjax.load_encoder(file)


def test_a_released_evaluations_doubts_at_home_go_with_its_model(release):
    summary = json.loads((path := release / "evaluation" / "summary.json").read_text())
    doubt = {"who": "The probes", "whose": "the test patients", "status": "doubt", "compared": ""}
    summary["leakage"] = [
        doubt | {"whose": "the patients of the outside cohort vienna", "caution": "In vienna."},
        doubt | {"who": "own", "caution": "Of another encoder."},
        doubt | {"caution": "At home."},
    ]
    path.write_text(json.dumps(summary))
    assert load_model(path.parent, "tc", "age").provenance.cautions == ["At home."]


def test_the_card_has_the_files_digest_and_its_results_on_the_test_patients(model, home):
    tested = home.scans["split"] == "test"
    found, ill = octjax.predict(model, home)[tested], home.scans["disease"][tested] != "healthy"
    card = model.with_suffix(".md").read_text("utf-8")
    assert hashlib.sha256(model.read_bytes()).hexdigest() in card and "60 test scans of 30 patients" in card
    assert f"| AUROC | {roc_auc_score(ill, found['disease=:healthy risk']):.3f} (" in card
    assert (
        f"| Sensitivity | {recall_score(ill, found['disease=:healthy predicted'] != 'healthy'):.3f} (" in card
    )


@pytest.mark.parametrize("run", ["supervised", "federated", "evaluation"])
def test_a_releases_run_travels_and_predicts_as_it_did_after_it_is_deleted(run, release, tmp_path):
    file = octjax.export(release / run, tmp_path / "model.safetensors", model=True)
    expected = pd.read_csv(release / "expected" / f"{run}.csv").select_dtypes("float")
    shutil.rmtree(release)
    found = octjax.predict(file, FIXTURES / "release_v1" / "store").iloc[::8].reset_index(drop=True)
    pd.testing.assert_frame_equal(found[expected.columns], expected, check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("run", ["supervised", "federated"])
def test_a_finished_training_records_its_results_on_validation(run, release):
    assert load_model(release / run).internal is None
    model = load_model(writer.start(run, release, run))
    assert (model.internal.split, model.internal.scans, model.internal.patients) == ("validation", 18, 6)
    assert model.internal.scores["auroc"].value == pytest.approx(model.head.validation)
    store = octjax.open_store(release / "store")
    features = model.encoder.embed(store.images)[store.scans["split"] == "train"]
    assert model.statistics.mean == pytest.approx(features.mean(axis=0), abs=1e-5)
    assert ("federated by fedadam over 2 sites" in model.provenance.training) == (run == "federated")


def test_a_changed_weight_or_threshold_and_a_short_file_are_refused(model, away, tmp_path):
    content, copy = model.read_bytes(), tmp_path / "copy.safetensors"
    flipped = content[:-1] + bytes([content[-1] ^ 1])
    for damaged in flipped, content.replace(b"healthy", b"Healthy"), content[:-9]:
        copy.write_bytes(damaged)
        with pytest.raises(octjax.InputError, match="damaged"):
            octjax.predict(copy, away)


def test_a_newer_format_asks_for_a_newer_octjax(evaluation, away, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(files, "MODEL_FORMAT", 99)
        file = octjax.export(evaluation, tmp_path / "new.safetensors", model=True)
    with refused("later-format", "model format 99"):
        octjax.predict(file, away)


def test_what_holds_no_model_says_what_to_run(release, tmp_path):
    remedies = {
        release / "tc": "Fit one with `evaluate` or `train`",
        release / "study": "one of the runs in its folder models",
        release / "export.safetensors": "An encoder alone has no head",
        release / "store": "give a run of `train` or `evaluate`",
    }
    for source, remedy in remedies.items():
        with pytest.raises(octjax.InputError, match=remedy):
            octjax.export(source, tmp_path / "model.safetensors", model=True)
    assert not list(tmp_path.glob("model*"))


def test_it_replaces_neither_a_users_notes_nor_a_card_that_was_filled_in(evaluation, tmp_path):
    out, card = tmp_path / "model.safetensors", tmp_path / "model.md"
    card.write_text("My notes")
    with pytest.raises(octjax.InputError, match="which is not one"):
        octjax.export(evaluation, out, model=True, overwrite=True)
    card.unlink()
    octjax.export(evaluation, out, model=True)
    with pytest.raises(octjax.InputError, match="--overwrite"):
        octjax.export(evaluation, out, model=True)
    card.write_text(card.read_text("utf-8").replace("consent:", "consent: Board 7"), "utf-8")
    octjax.export(evaluation, out, model=True, task="glow", overwrite=True)
    text = card.read_text("utf-8")
    assert "consent: Board 7" in text and "Task: glow" in text and "Task: disease" not in text
