"""What the second release wrote opens whole, predicts as it did, and resumes."""

import json
import runpy
import shutil
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file

import octjax
from octjax.federation.network import coordinator, organiser
from octjax.federation.network.hub import Hub, Link
from octjax.federation.network.kits import COORDINATOR, ORGANISER, Kit
from octjax.federation.network.site import Site
from octjax.storage.run import Run
from octjax.training.config.resuming import spec_for

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
FIXTURES = Path(__file__).parent / "fixtures"
writer = SimpleNamespace(**runpy.run_path(str(FIXTURES / "write_second_release.py")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(FIXTURES / "second_release", tmp_path_factory.mktemp("release") / "second")
    for run in folder.glob("evaluation*"):
        writer.first.relocate(run, writer.first.PLACEHOLDER, str(folder))
    return folder


def assert_as_released(run, folder, tolerance):
    expected = pd.read_csv(folder / "expected" / f"{Path(run).stem.removesuffix('_half')}.csv")
    writer.outputs(run, folder).to_csv(folder / "found.csv", index=False)
    found = pd.read_csv(folder / "found.csv")[expected.columns]  # later releases may add columns
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=tolerance, rtol=tolerance)


def test_a_changed_store_has_all_that_its_source_had_but_the_withdrawn_patient(folder, tmp_path):
    source = writer.write_source(tmp_path / "scans").set_index("path")
    store = octjax.open_store(folder / "store")
    scans = store.scans.set_index("path")
    assert set(scans.index) == set(source.index[source["patient_id"] != writer.WITHDRAWN])
    kept = ["patient_id", "day", "site", "split", "grade", "conversion", "follow_up_end"]
    pd.testing.assert_frame_equal(scans[kept], source.loc[scans.index, kept], check_dtype=False)
    assert (scans["age"] == scans["patient_id"].astype(int) - 4_100_000 + 40.5).all()
    for row, (path, traced) in enumerate(scans["layers_path"].items()):
        np.testing.assert_array_equal(store.images[row, ..., 0], Image.open(tmp_path / "scans" / path))
        np.testing.assert_array_equal(store.layers[row], np.load(tmp_path / "scans" / traced))
    assert [change["change"].split()[0] for change in store.history] == ["Added", "Changed", "Withdrew"]
    assert store.fingerprint == Run(folder / "time").record["octjax"]["store"]["fingerprint"]


def test_a_changed_store_keeps_its_withdrawn_patient_out(folder, tmp_path):
    source = writer.write_source(tmp_path / "scans")
    store = octjax.open_store(shutil.copytree(folder / "store", tmp_path / "store"))
    renamed = source.replace({"patient_id": {writer.WITHDRAWN: "newcomer"}})
    for table, words in (source, "who have withdrawn"), (renamed, "a withdrawn patient's pixels"):
        with pytest.warns(octjax.errors.OctjaxWarning, match=f"Left out 3 scans.*{words}"):
            again = octjax.prepare(store, add=table, root=tmp_path / "scans")
        assert again.fingerprint == store.fingerprint and again.scans["like"].equals(store.scans["like"])


@pytest.mark.parametrize("name", [*writer.RUNS, *writer.MODEL_FILES, "consortium", "evaluation_eyes"])
def test_it_opens_and_predicts_the_same(name, folder):
    assert_as_released(folder / name, folder, 1e-4)


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_a_model_that_was_made_with_a_unit_pools_its_outputs_as_it_did(
    pooling, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("octjax.commands.validate.write_report", lambda run: None)
    found = writer.validate_eyes(folder, tmp_path / "run", unit="eye", pooling=pooling)
    pd.testing.assert_frame_equal(found, pd.read_csv(folder / "expected" / f"eyes_{pooling}.csv"), atol=1e-4)


def test_an_evaluation_with_a_unit_keeps_the_mean_that_was_its_default(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.evaluate.write_report", lambda run: None)
    for name in "store", "adapted", "evaluation_eyes":
        shutil.copytree(folder / name, tmp_path / name)
    writer.first.relocate(tmp_path / "evaluation_eyes", str(folder), str(tmp_path))
    assert octjax.report(tmp_path / "evaluation_eyes", tmp_path / "old.html").exists()
    assert set(writer.evaluate_eyes(tmp_path).table("repeats").query("encoder == 'adapted'")["pooling"]) == {
        "mean"
    }


@pytest.mark.parametrize("kind", ["adapted", "surfaces", "evaluation", "consortium"])
def test_it_has_a_report(kind, folder):
    assert "<figure>" in octjax.report(folder / kind, folder / f"{kind}.html").read_text("utf-8")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "time")) for kind in writer.RUNS]
)
def test_a_half_finished_run_resumes_to_the_releases_result(kind, folder):
    logs = {log: log.read_text() for log in (folder / f"{kind}_half").rglob("metrics.jsonl")}
    run = writer.start(kind, folder, f"{kind}_half")
    # A row has its speed, so one that was computed again would differ.
    assert all(log.read_text().startswith(text.partition("\n")[0]) for log, text in logs.items())
    assert_as_released(run.path, folder, 1e-3)


def test_a_forecast_keeps_its_protocol_once_its_record_is_written_again(folder, tmp_path):
    run = Run(shutil.copytree(folder / "window", tmp_path / "run"))
    for _ in range(2):
        spec = spec_for(run.path, "supervised:smoke", "train")
        assert spec.task.protocol == "emre"
        (run.path / Run.RECORD).write_text(json.dumps(run.record | spec.record()))


def submit(kits, workdir):
    """Runs, or resumes, the consortium's job. The parties are threads, with no network between them."""
    hub, stopped = Hub(Kit.open(kits / COORDINATOR)), threading.Event()
    config = octjax.load_config("supervised:smoke", {"federation.keep_optimizer": True})
    job = organiser.training_job(writer.SITES, workdir, config, label="grade=plus")
    (link := Link(partial(hub.answer, ORGANISER))).ask("submit", content=job.to_bytes())
    for name in writer.SITES:
        site = Site(Kit.open(kits / name, "site"), partial(hub.answer, name))
        site.stopped = stopped
        threading.Thread(target=site.run, daemon=True).start()
    try:
        state = coordinator.run_job(hub, hub.folder / job.name)
    finally:
        stopped.set()
    assert state == "finished", hub.progress["notes"]
    # `follow` hands the job in again, which changes nothing while it runs, and then fetches the result.
    ending = threading.Timer(0.5, hub.finish, [state])
    ending.start()
    return organiser.follow(link, job, workdir)


@pytest.mark.slow
def test_the_kits_take_up_their_half_finished_job(folder):
    [log] = (folder / "kits").rglob("metrics.jsonl")
    first_round = log.read_text().partition("\n")[0]
    run = submit(folder / "kits", folder / "fetched" / "consortium")
    assert first_round and (run.path / Run.METRICS).read_text().startswith(first_round)
    # Its calibration is fitted at the end, and now allows for the spread within the sites' bins.
    for name in Run.ENCODER, "predictors.safetensors":
        found, expected = (load_file(path / name) for path in (run.path, folder / "consortium"))
        assert found.keys() == expected.keys() != set()
        for key, array in expected.items():
            np.testing.assert_allclose(found[key], array, atol=1e-3, rtol=1e-3)
    kit = Kit.open(folder / "kits" / "A", "site")
    assert (str(kit.address), kit.sites) == ("127.0.0.1:48002", writer.SITES)
