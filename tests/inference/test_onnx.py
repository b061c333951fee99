"""Models as ONNX files, run by onnxruntime in a process that cannot import JAX."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from causes import refused
from PIL import Image

import octjax
from octjax.inference.files import save_models
from octjax.inference.labels import Probe
from octjax.inference.load import load_model
from octjax.inference.pooling import Pooler

onnxruntime = pytest.importorskip("onnxruntime", reason="it needs the extra `onnx`")
pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN = """
import sys
sys.modules["jax"] = sys.modules["octjax"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
found = session.run(None, {"scans": numpy.load("scans.npy")})
numpy.savez("found.npz", **{x.name: y for x, y in zip(session.get_outputs(), found)})
"""


def without_jax(model, scans, folder):
    octjax.export(model, folder / "model.onnx", model=True, overwrite=True)
    np.save(folder / "scans.npy", scans)
    subprocess.run([sys.executable, "-c", RUN], cwd=folder, check=True)
    return np.load(folder / "found.npz")


def fixture(run):
    store = octjax.open_store((FIXTURES / run).parent / "store")
    return FIXTURES / run, replace(store, scans=store.scans[:5], images=store.images[:5])


def with_head(model, encoder, scans, folder, pooler=None):
    """Saves the model on another encoder, with a head whose risks differ between these scans."""
    features, rng = encoder.embed(scans), np.random.default_rng(0)
    features = (
        np.tile(features, 3) * np.repeat([1, 1, 0], features.shape[1])
        if pooler and pooler.method == "features"
        else features
    )
    weights = rng.normal(size=(features.shape[1], 1))
    weights /= (features @ weights).std()
    calibration = replace(model.head.calibration, slope=0.7, offset=0.2, threshold=0.0)
    head = replace(
        model.head,
        probe=Probe(weights, -(features @ weights).mean(axis=0)),
        calibration=calibration,
        pooler=pooler,
    )
    save_models([replace(model, encoder=encoder, head=head)], file := folder / "model.safetensors")
    return file


@pytest.mark.parametrize("kind", ["resnet", "vit", "adapted"])
def test_risks_and_decisions_are_predicts_at_any_size(kind, tmp_path):
    run, _ = fixture("release_v1/federated")
    model, rng = load_model(run), np.random.default_rng(0)
    encoder = model.encoder
    if kind != "resnet":
        encoder = octjax.load_encoder("random:vit_tiny").at_size((24, 32))
        variables = encoder.network.resize_variables(encoder.variables["encoder"], (24, 32))
        encoder = replace(encoder, variables={"encoder": variables})
    scans = rng.integers(256, size=(6, 5, 7, 1), dtype=np.uint8).repeat(9, axis=1).repeat(11, axis=2)
    if kind == "adapted":
        width = encoder.embed_rows(scans, statistics=True).shape[1]
        encoder = encoder.with_readout({"mean": np.zeros(width, "f"), "matrix": rng.random((width, 5), "f")})
    (tmp_path / "scans").mkdir()
    for number, scan in enumerate(scans):
        Image.fromarray(scan[..., 0]).save(tmp_path / "scans" / f"{number}.png")
    store = octjax.prepare(
        tmp_path / "scans", tmp_path / "store", model.preparation["size"], patient_per_image=True
    )
    file = with_head(model, encoder, store.images, tmp_path)
    table, found = octjax.predict(file, tmp_path / "scans"), without_jax(file, scans, tmp_path)
    np.testing.assert_allclose(found["risk"], table[f"{model.task_name} risk"], atol=1e-3)
    about = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    decided = np.array(json.loads(about["classes"]))[found["predicted"]]
    assert list(decided) == list(table[f"{model.task_name} predicted"]) and len(set(decided)) == 2


def test_tall_scans_and_coloured_markers_are_prepared_as_for_predict(tmp_path):
    """Pillow may resize either axis first, and `prepare` takes a scan with a small marker for grey."""
    model, rng = load_model(FIXTURES / "release_v1/federated"), np.random.default_rng(0)
    size = np.array(model.preparation["size"])
    encoder = octjax.load_encoder("random:vit_tiny").at_size((24, 32))
    variables = encoder.network.resize_variables(encoder.variables["encoder"], (24, 32))
    encoder = replace(encoder, variables={"encoder": variables})
    (tmp_path / "scans").mkdir()
    scans = []
    for number, more in enumerate([(41, 20), (40, 20), (90, 3), (5, -9), (-5, -9), (9, 70)] * 2):
        scans.append(rng.integers(256, size=(*size + more, 1), dtype=np.uint8).repeat(3, axis=2))
        scans[-1][:3, : 3 if number < 6 else None] = 255, 0, 0
        Image.fromarray(scans[-1]).save(tmp_path / "scans" / f"{number:02}.png")
    store = octjax.prepare(tmp_path / "scans", tmp_path / "store", size.tolist(), patient_per_image=True)
    octjax.export(file := with_head(model, encoder, store.images, tmp_path), tmp_path / "m.onnx", model=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    found = [session.run(["risk"], {"scans": scan[None]})[0][0] for scan in scans]
    np.testing.assert_allclose(found, octjax.predict(file, store)[f"{model.task_name} risk"], atol=1e-4)


@pytest.mark.parametrize("method", ["attention", "features", "max"])
def test_a_model_of_volumes_takes_any_number_of_slices(method, tmp_path):
    run, store = fixture("release_v1/federated")
    attention = np.linspace(1, -1, 5)[:, None] if method == "attention" else None
    model = load_model(run)
    file = with_head(model, model.encoder, store.images, tmp_path, Pooler("visit", method, attention))
    np.save(tmp_path / "volume.npy", store.images[..., 0])
    [risk] = octjax.predict(file, tmp_path / "volume.npy")[f"{model.task_name} risk"]
    assert without_jax(file, store.images, tmp_path)["risk"] == pytest.approx([risk], abs=1e-3)
    assert 0.01 < risk < 0.99


def test_a_time_to_an_event_gives_each_horizons_risk(tmp_path):
    run, store = fixture("second_release/time")
    table, found = octjax.predict(run, store), without_jax(run, store.images, tmp_path)
    np.testing.assert_allclose(found["risks"], table.filter(like="risk by"), atol=1e-3)
    np.testing.assert_allclose(found["risk"], table.filter(regex=" risk$").iloc[:, 0], atol=1e-3)
    assert "onnxruntime" in (tmp_path / "model.onnx.md").read_text("utf-8")


@pytest.mark.parametrize("run", ["second_release/surfaces", "release_v1/unet"])
def test_a_segmentation_gives_what_predict_writes(run, tmp_path):
    run, store = fixture(run)
    files, found = octjax.predict(run, store, tmp_path / "out"), without_jax(run, store.images, tmp_path)
    if "layers" in found:
        written = [np.load(tmp_path / "out" / path) for path in files["layers_path"]]
        np.testing.assert_allclose(found["layers"], written, atol=1e-3)
    else:  # A probability may be rounded to either of two levels.
        written = [np.asarray(Image.open(tmp_path / "out" / path), int) for path in files["path"]]
        np.testing.assert_allclose(found["confidence"].astype(int), written, atol=1)


def test_a_wrong_translation_is_not_kept_and_no_other_file_is_replaced(tmp_path, monkeypatch):
    from octjax.inference.exports import onnx_graph

    run, _ = fixture("second_release/time")
    shutil.copy(__file__, tmp_path / "mine.onnx")
    with refused("out-taken"):
        octjax.export(run, tmp_path / "mine.onnx", model=True, overwrite=True)
    monkeypatch.setitem(onnx_graph._ALIKE, "max", "Min")
    with refused("onnx-differs"):
        octjax.export(run, tmp_path / "model.onnx", model=True)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.onnx"]
    with refused("no-onnx", "sort"):
        onnx_graph.Graph().call(jax.make_jaxpr(jax.lax.sort)(np.zeros(2)), ["x"])
