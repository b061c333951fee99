"""The input check: junk gets no answer, whatever the model, and good scans keep theirs."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from causes import warned
from PIL import Image
from sklearn.metrics import roc_auc_score

import octjax
from octjax.augment import Preprocessing
from octjax.inference.encoder import Encoder
from octjax.inference.files import save_encoder, save_models
from octjax.inference.input_check import batches_of_textures, thumbnail
from octjax.inference.load import load_model
from octjax.inference.pooling import Pooler
from octjax.networks.architectures import build_network
from octjax.training.tasks.input_fitting import as_sums, fit_input_check, from_sums

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows(store, split):
    return np.flatnonzero(store.scans["split"] == split)


def spoilt(scans):
    rng = np.random.default_rng(0)
    return {
        "upside down": scans[:, ::-1],
        "turned": np.rot90(scans, axes=(1, 2)),
        "negative": 255 - scans,
        "blank": rng.normal(20, 5, scans.shape).clip(0).astype(np.uint8),
        "noise": rng.integers(256, size=scans.shape, dtype=np.uint8),
    }


def as_files(scans, folder):
    folder.mkdir()
    for number, scan in enumerate(scans):
        Image.fromarray(scan[..., 0]).save(folder / f"{number:02}.png")
    return folder


def in_onnx(file, scans):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it needs the extra `onnx`")
    octjax.export(file, file.with_suffix(".onnx"), model=True)
    session = onnxruntime.InferenceSession(file.with_suffix(".onnx"))
    return lambda part=slice(None): {
        x.name: y
        for x, y in zip(session.get_outputs(), session.run(None, {"scans": scans[part]}), strict=True)
    }


@pytest.fixture(scope="module")
def model(supervised_run):
    return load_model(supervised_run.path)


@pytest.fixture(scope="module")
def mixed(store):
    """Five good scans, and then a blink and a negative."""
    good = store.images[rows(store, "train")[:5]]
    return np.concatenate([good, spoilt(good[:1])["blank"], 255 - good[:1]])


def test_spoilt_scans_are_rejected_and_mirrored_ones_are_not(model, store):
    scans = store.images[rows(store, "test")]
    assert np.mean(model.check(scans) > 1) < 0.05 and np.mean(model.check(scans[:, :, ::-1]) > 1) < 0.05
    for name, junk in spoilt(scans).items():
        assert np.mean(model.check(junk) > 1) > 0.9, name
    both = np.concatenate([scans[:9], 255 - scans[:9]])
    np.testing.assert_array_equal(jax.jit(model.check.apply)(both), model.check(both))


def test_a_late_blink_is_rejected_and_a_deep_scan_is_not(model, store):
    scans = store.images[rows(store, "test")]
    blinks = np.where(np.arange(40)[:, None] < 6, scans, np.quantile(scans, 0.2).astype(np.uint8))
    deep = np.pad(scans, [(0, 0), (32, 32), (0, 0), (0, 0)], "edge")
    assert np.mean(model.check(blinks) > 1) > 0.9 and np.mean(model.check(deep) > 1) < 0.05


def test_padding_changes_no_finding(model, mixed):
    """A store at a spacing pads small scans, and junk too."""
    padded = np.pad(mixed, [(0, 0), (17, 16), (30, 30), (0, 0)])
    np.testing.assert_array_equal(thumbnail(padded[0]), thumbnail(mixed[0]))
    np.testing.assert_array_equal(jax.jit(model.check.apply)(padded), model.check(mixed))


def test_a_rejected_scan_has_a_reason_and_no_answer_in_a_file_or_in_onnx(supervised_run, mixed, tmp_path):
    octjax.export(supervised_run.path, file := tmp_path / "model.safetensors", model=True)
    with warned("rejected-scans"):
        table = octjax.predict(file, as_files(mixed, tmp_path / "scans"))
    assert list(table["input_check"] == "rejected") == [False] * 5 + [True] * 2
    assert table["input_check_reason"][6] == "it is a negative, or another kind of picture"
    answers = table.filter(like="stage ")
    assert answers[:5].notna().all(axis=None) and answers[5:].isna().all(axis=None)
    unchecked = octjax.predict(file, tmp_path / "scans", skip_input_check=True)
    assert unchecked.filter(like="stage ").notna().all(axis=None) and unchecked["input_check"].isna().all()
    found = in_onnx(file, mixed)()
    np.testing.assert_allclose(found["risks"], table.filter(like="risk of"), atol=1e-3)
    assert list(np.array(["ok", "unfamiliar", "rejected"])[found["input_check"]]) == list(
        table["input_check"]
    )
    assert list(found["predicted"][5:]) == [-1, -1]
    assert "2 for a rejected picture" in (tmp_path / "model.onnx.md").read_text("utf-8")
    explained = octjax.explain(file, tmp_path / "scans", tmp_path / "pages")
    assert list(explained.filter(regex="^predicted|^risk").isna().all(axis=1)) == [False] * 5 + [True] * 2
    assert (tmp_path / "pages/page-1.html").read_text("utf-8").count("No answer") == 2
    assert list(octjax.predict(file, as_files(0 * mixed[:1], tmp_path / "black"))["input_check"]) == [
        "rejected"
    ]


def test_a_volume_is_judged_on_its_usable_slices(model, mixed, tmp_path):
    head = replace(model.head, pooler=Pooler("visit", "mean"))
    save_models([replace(model, head=head)], file := tmp_path / "model.safetensors")
    for name, part in {"a": mixed[:5], "b": mixed, "c": mixed[4:]}.items():
        np.save(tmp_path / f"{name}.npy", part[..., 0])
    pd.DataFrame({"path": ["a.npy", "b.npy", "c.npy"], "patient_id": list("abc")}).to_csv(
        tmp_path / "volumes.csv", index=False
    )
    table = octjax.predict(file, tmp_path / "volumes.csv")
    risks = table.filter(like="risk of").to_numpy()
    np.testing.assert_allclose(risks[1], risks[0], atol=1e-6)
    assert np.isfinite(risks[0]).all() and np.isnan(risks[2]).all()
    assert list(table["input_check"] == "rejected") == [False, False, True]
    assert table["input_check_reason"][1].startswith("2 of its 7 scans were rejected")
    answer = in_onnx(file, mixed)
    np.testing.assert_allclose(np.r_[answer()["risks"], answer(slice(4, 7))["risks"]], risks[1:], atol=1e-3)
    with pytest.raises(Exception, match="at most 2048 slices"):
        answer(np.zeros(2_049, int))


@pytest.mark.parametrize("method", ["mean", "max"])
def test_validate_and_explain_leave_out_the_slices_that_predict_does(method, model, mixed, tmp_path):
    head = replace(model.head, pooler=Pooler("visit", method))
    save_models([replace(model, head=head)], file := tmp_path / "model.safetensors")
    for name, part in {"a": mixed[:3], "b": mixed[2:], "c": mixed[5:]}.items():
        np.save(tmp_path / f"{name}.npy", part[..., 0])
    listed = {"path": ["a.npy", "b.npy", "c.npy"], "patient_id": list("abc")}
    pd.DataFrame(listed | {"stage": model.target.class_names[:3]}).to_csv(tmp_path / "m.csv", index=False)
    store = octjax.prepare(tmp_path / "m.csv", tmp_path / "store", size=(32, 40), slices="all")
    risks = octjax.predict(file, store).filter(like="risk of").to_numpy()

    explained = octjax.explain(file, store, tmp_path / "pages")
    np.testing.assert_allclose(explained.filter(like="risk of"), risks, atol=1e-5)
    assert np.isnan(explained["error_rank"].astype(float)[2]) and explained["deciding 1 slice"][1] < 3
    assert list(pd.read_csv(tmp_path / "pages/slices.csv")["adds"][6:8]) == [0, 0]

    run = octjax.validate(file, store, tmp_path / "run", resamples=20)
    scored = run.table("predictions").drop_duplicates("unit_id").filter(like="unit_risk").to_numpy()
    np.testing.assert_allclose(scored[:2], risks[:2], atol=1e-5)
    assert np.isfinite(scored[2]).all() and run.table("input_checks")["input_check"].eq("rejected").sum() == 4
    page = (run.path / "report.html").read_text("utf-8")
    assert "scored on its other slices" in page and "rejected by the input check" in page
    np.testing.assert_allclose(
        head.calibration.risks(load_model(file).outputs(store, np.arange(len(store)))), scored, atol=1e-5
    )


@pytest.mark.parametrize("run", ["second_release/surfaces", "release_v1/unet"])
def test_a_segmentation_draws_and_measures_nothing_on_junk(run, model, mixed, tmp_path):
    older = load_model(FIXTURES / run)
    preparation = older.preparation | {"size": [32, 40], "spacing_um": None}
    save_models(
        [replace(older, check=model.check, preparation=preparation)], file := tmp_path / "m.safetensors"
    )
    table = octjax.predict(file, as_files(mixed, tmp_path / "scans"), out := tmp_path / "out")
    measured = pd.read_csv(out / "measurements.csv")
    assert list(measured["input_check"]) == list(table["input_check"])
    assert list(table["input_check"] == "rejected") == [False] * 5 + [True] * 2
    values = measured.filter(regex="^thickness|^vessel")
    assert values[:5].notna().all(axis=None) and values.size and values[5:].isna().all(axis=None)
    assert len(pd.read_csv(out / "manifest.csv")) == 5 and not list(out.glob("*/*_0[56].*"))
    for _ in range(2):
        only_junk = octjax.predict(file, tmp_path / "scans" / "06.png", out, overwrite=True)
        assert list(only_junk["input_check"]) == ["rejected"]


def test_a_segmentation_at_a_spacing_checks_the_centre_and_then_the_whole_scan(model, store, tmp_path):
    older, scans = load_model(FIXTURES / "second_release/surfaces"), store.images[rows(store, "test")[:3]]
    very_deep, off_centre = (
        np.pad(scans, [(0, 0), x, (0, 0), (0, 0)], "edge") for x in [(160, 160), (0, 64)]
    )
    folder = as_files([*very_deep, *off_centre, 255 - off_centre[0]], tmp_path / "scans")
    preparation = older.preparation | {"size": [32, 40], "spacing_um": [10, 10]}
    save_models(
        [replace(older, check=model.check, preparation=preparation)], file := folder / "m.safetensors"
    )
    table = octjax.predict(file, folder, tmp_path / "out", source_spacing_um=(10, 10))
    assert list(table["input_check"] == "rejected") == [False] * 6 + [True]


def test_validate_counts_rejected_scans_and_still_scores_them(supervised_run, store, tmp_path):
    tested = np.intersect1d(rows(store, "test"), np.flatnonzero(store.scans["stage"].notna()))
    scans = store.images[tested].copy()
    scans[:4] = 255 - scans[:4]
    table = store.scans.iloc[tested][["patient_id", "stage"]].assign(
        path=[f"{n:02}.png" for n in range(len(scans))]
    )
    table.to_csv(manifest := as_files(scans, tmp_path / "scans") / "manifest.csv", index=False)
    outside = octjax.prepare(manifest, tmp_path / "store", size=(32, 40))
    with warned("rejected-scans"):
        run = octjax.validate(supervised_run.path, outside, tmp_path / "run", resamples=20)
    listed, counts = (
        run.table("input_checks"),
        json.loads((run.path / "summary.json").read_text())["input_check"],
    )
    assert set(listed["input_check"][:4]) == {"rejected"} and sum(counts.values()) == len(scans)
    assert counts["rejected"] == listed["input_check"].eq("rejected").sum() < 8
    assert len(run.table("predictions").dropna(axis="columns", how="all").dropna()) == len(scans)
    assert f"rejected {counts['rejected']}." in (run.path / "report.html").read_text("utf-8")


def test_an_older_model_answers_with_a_blank_column_and_says_why():
    with warned("no-input-check"):
        table = octjax.predict(FIXTURES / "release_v1/federated", FIXTURES / "release_v1/store")
    assert (
        table["input_check"].isna().all() and table["input_check_reason"].str.contains("no input check").all()
    )
    assert table.filter(like="risk").notna().all(axis=None)


def test_the_stored_directions_do_not_span_the_training_patients(model, store):
    """This is the test of a federation's readout, which a covariance of full rank fails."""
    textures = np.concatenate([*batches_of_textures(map(thumbnail, store.images))])
    z, members = (textures - model.check.mean) / model.check.std, store.scans["split"] == "train"

    def membership(directions):
        return roc_auc_score(members, np.square(z @ np.linalg.qr(directions)[0]).sum(1) / np.square(z).sum(1))

    assert membership(z[members].T) > 0.95 and membership(model.check.directions) < 0.7
    assert 20 * model.check.directions.shape[1] <= store.scans["patient_id"][members].nunique()


def test_the_mean_of_checks_leaves_out_sites_that_have_none(model, store):
    own = replace(model.check, directions=model.check.directions[:, :0])
    shifted = replace(own, mean=own.mean + 2 * own.std, bias=own.bias + 2)
    mean = from_sums(as_sums(own) + as_sums(None) + as_sums(shifted))
    np.testing.assert_allclose(mean.std, 2**0.5 * own.std, rtol=1e-3)
    np.testing.assert_allclose(mean.bias, own.bias + 1, atol=1e-4)
    assert from_sums(as_sums(None)) is None
    assert fit_input_check(store, rows(store, "train")[:4], rows(store, "val")) is None


def test_real_junk_is_rejected_and_another_makers_scans_are_not(real_data, tmp_path):
    def read(name, step):
        table = pd.read_csv(real_data / name / "manifest.csv")[::step].filter(["path", "patient_id"])
        table.assign(path=str(real_data / name) + "/" + table["path"]).to_csv(tmp_path / "m.csv", index=False)
        return octjax.prepare(tmp_path / "m.csv", tmp_path / name, size=(208, 256), patient_per_image=True)

    home, other, photographs = read("octdl", 5), read("kermany", 7), read("grape", 12)
    check = fit_input_check(home, rows(home, "train"), rows(home, "val"))
    assert np.mean(check(other.images) > 1) <= 0.03
    for name, junk in (spoilt(np.asarray(other.images)) | {"photographs": photographs.images}).items():
        assert np.mean(check(junk) > 1) >= 0.9, name

    infants = read("hvdropdb", 2)
    cameras = [np.flatnonzero(infants.scans["path"].str.contains(x, case=False)) for x in ("retcam", "neo")]
    check = fit_input_check(infants, cameras[0], cameras[0][:0])
    assert np.mean(check(infants.images[cameras[1]]) > 1) < 0.1 and np.mean(check(other.images) > 1) > 0.9


def test_a_model_of_grey_scans_sees_no_colour(store, mixed, tmp_path):
    network = build_network("vit_tiny")
    variables = {"encoder": jax.jit(network.init)(jax.random.key(0), np.zeros((1, 16, 16, 3)))}
    save_encoder(
        Encoder(network, Preprocessing((16, 16)), 3, variables), colour := tmp_path / "e.safetensors", 1, 1
    )
    config = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": (), "subsets.seeds": 1})
    run = octjax.evaluate(config, store, tmp_path / "run", label="age", encoders={"colour": colour})
    octjax.export(run.path, file := tmp_path / "model.safetensors", model=True)
    tinted = (mixed[:1] * [1, 0.9, 0.3]).astype(np.uint8)
    (picture := Image.fromarray(tinted[0])).save(tmp_path / "tinted.png")
    picture.convert("L").save(tmp_path / "grey.png")
    ages = [octjax.predict(file, tmp_path / f"{x}.png")["age predicted"][0] for x in ("tinted", "grey")]
    assert ages[0] == ages[1] and in_onnx(file, tinted)()["predicted"] == pytest.approx(ages[:1], rel=1e-3)
