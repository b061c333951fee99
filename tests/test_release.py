"""Runs of every kind that the first release wrote open, predict as they did, and resume."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import pandas as pd
import pytest
from causes import refused
from flax.traverse_util import flatten_dict

import octjax
from octjax.inference.load import load_model
from octjax.networks.resnet import ResNet
from octjax.networks.vit import ViT
from octjax.runtime.devices import DataMesh
from octjax.storage.differences import describe
from octjax.storage.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
FIXTURES = Path(__file__).parent / "fixtures"
writer = SimpleNamespace(**runpy.run_path(str(FIXTURES / "write_runs.py")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(FIXTURES / "release_v1", tmp_path_factory.mktemp("release") / "v1")
    for run in folder.glob("evaluation*"):
        writer.relocate(run, writer.PLACEHOLDER, str(folder))
    return folder


def assert_as_released(run, folder, tolerance):
    expected = pd.read_csv(folder / "expected" / f"{Path(run).stem.removesuffix('_half')}.csv")
    writer.outputs(run, folder).to_csv(folder / "found.csv", index=False)
    tolerance = {"atol": 1.01 / 255} if "unet" in run.name else {"atol": tolerance, "rtol": tolerance}
    found = pd.read_csv(folder / "found.csv")[expected.columns]  # later releases may add columns
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, **tolerance)


@pytest.mark.parametrize("name", [*writer.RUNS, "export.safetensors"])
def test_it_opens_and_predicts_the_same(name, folder):
    assert_as_released(folder / name, folder, 1e-5)


@pytest.mark.parametrize("kind", writer.RUNS)
def test_it_has_a_report_and_a_notebook_card(kind, folder):
    assert "fixture" in Run(folder / kind)._repr_html_()
    assert "<figure>" in octjax.report(folder / kind, folder / f"{kind}.html").read_text("utf-8")


@pytest.mark.parametrize("kind", writer.RUNS)
def test_a_half_finished_run_resumes_to_the_releases_result(kind, folder, monkeypatch):
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    logs = {log: log.read_text() for log in (folder / f"{kind}_half").rglob("metrics.jsonl")}
    run = writer.start(kind, folder, f"{kind}_half")
    # A row has its speed, so one that was computed again would differ.
    assert all(log.read_text().startswith(text.partition("\n")[0]) for log, text in logs.items())
    assert_as_released(run.path, folder, 1e-3)
    if (folder / kind / run.RESULTS).exists():
        # Intervals have since grown wider, and the results of a site with under five patients are withheld.
        released = Run(folder / kind).results
        released = released.drop(columns=released.filter(regex="(^|_)(low|high)$").columns)
        if kind == "study":
            small = released["scope"].eq("site") & (released["test_patients"] < 5)
            withheld = ["value", "sd", "positive_patients", "negative_patients"]
            released[withheld] = released[withheld].mask(small)
        # Later releases may add columns and metrics. The release's keep their order and their values.
        found = run.results.loc[run.results["metric"].isin(released["metric"]), released.columns]
        pd.testing.assert_frame_equal(found.reset_index(drop=True), released, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("file", sorted(FIXTURES.rglob("config.json")), ids=lambda file: file.parent.name)
def test_migrating_keeps_every_value_that_was_stored(file):
    stored, run = json.loads(file.read_text()), Run(file.parent)
    assert stored["octjax"].pop("format_version") == 1 and run.record["octjax"]["format_version"] == 2
    if stored["method"] == "unet":  # It has become a config of `segmentation`.
        stored |= {"method": "segmentation", "outlines_digest": stored.pop("masks_digest")}
    assert flatten_dict(stored).items() <= flatten_dict(run.record).items()
    assert (run.info.seed, run.info.store.cohort) == (
        stored["seed"],
        stored["octjax"]["store"]["cohort"],
    )


def test_a_vessel_unet_has_the_fingerprint_that_its_stored_validations_record(folder):
    assert load_model(folder / "unet").fingerprint == "5006fa2608ebed71153fe408587c947d"


def test_a_users_table_under_a_name_that_was_free_is_not_replaced(folder):
    run = shutil.copytree(folder / "evaluation", folder / "with_a_table")
    (run / "predictions.csv").write_text("mine")
    with refused("run-file", "predictions.csv"):
        writer.start("evaluation", folder, run.name)
    assert (run / "predictions.csv").read_text() == "mine"


@pytest.mark.parametrize("network", [ResNet, ViT])
def test_an_encoder_under_a_users_objective_is_recorded_as_the_release_did(network):
    assert describe(network) == [f"class {network.__name__}", "class Module", "class ModuleBase"]
