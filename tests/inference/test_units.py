"""Models of whole volumes, from `evaluate` to `predict`, `validate` and a model file."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from PIL import Image

import octjax
from octjax.evaluation.probes.probe_training import Problem
from octjax.evaluation.probes.unit_probes import UnitProbes, choose
from octjax.inference.load import load_model
from octjax.metrics import auroc
from octjax.storage.task import Task
from octjax.targets.kinds import Labels, target_class
from octjax.training.config.reading import read_spec

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
ENCODER = Path(__file__).parents[1] / "fixtures" / "release_v1" / "tc"
ILL = "disease=:healthy"
CONFIG = {"subsets.sizes": (), "subsets.seeds": 1, "resamples": 50}


def volume(rng, slices, glow):
    """Only the second slice has the spot, so the central one never does."""
    pixels = rng.uniform(0, 60, (slices, 16, 16))
    pixels[1, 4:12, 4:12] += glow
    return pixels.astype(np.uint8)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Ninety patients have a volume of five to seven slices for each eye. No left eye is diseased."""
    folder, rng, rows = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0), []
    for patient, side in np.ndindex(90, 2):
        grade = side * (patient % 3)
        glow = np.clip(rng.normal(80 * grade, 8), 0, 190)
        np.save(folder / f"{patient}-{side}.npy", volume(rng, rng.integers(5, 8), glow))
        rows.append(
            {"path": f"{patient}-{side}.npy", "patient_id": f"p{patient}", "eye": "LR"[side], "day": 0}
            | {"split": ("train", "val", "test")[patient // 30], "disease": ("healthy", "dry", "wet")[grade]}
            | {"glow": glow, "onset": 600 - 2 * round(glow) if grade else None, "follow_up_end": 700}
        )
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


@pytest.fixture(scope="module")
def volumes(manifest):
    return octjax.prepare(manifest, manifest.parent / "store", size=(16, 16), slices="all")


@pytest.fixture(scope="module")
def evaluate(volumes, tmp_path_factory, blank_figures):
    def evaluate(label=ILL, store=volumes, unit="visit", **keywords):
        config, workdir = octjax.load_config("label_efficiency:smoke", CONFIG), tmp_path_factory.mktemp("run")
        return octjax.evaluate(
            config, store, workdir, encoders={"x": ENCODER}, label=label, unit=unit, **keywords
        )

    return evaluate


@pytest.fixture(scope="module")
def run(evaluate):
    return evaluate([ILL, "disease", "glow", "onset@time"])


@pytest.fixture(scope="module", params=["attention", "features"])
def learnt(request, evaluate, tmp_path_factory):
    """A run with one of the poolings that are learnt, and its model file."""
    run = evaluate(pooling=request.param)
    return run, octjax.export(run, tmp_path_factory.mktemp("shared") / "model.safetensors", model=True)


def scored(run, task=ILL):
    rows = run.table("predictions").query("saved and encoder == 'x' and task == @task")
    return rows.drop_duplicates("unit_id").set_index("path")


def test_every_kind_of_label_is_read_from_the_volume_where_the_central_slice_shows_nothing(run):
    main = run.results.drop_duplicates(["task", "encoder"]).pivot(
        index="task", columns="encoder", values="value"
    )
    assert (main.loc[[ILL, "disease", "onset@time"], "x"] > 0.9).all()
    assert (main.loc[[ILL, "disease", "onset@time"], "x-central"] < 0.7).all()
    assert main.loc["glow", "x"] < main.loc["glow", "x-central"] / 2
    assert set(run.results["labels"]) == {60} == set(run.results["test_count"])


def test_the_report_sets_the_volume_against_its_central_slice(run):
    rows = run.results.query("task == @ILL and metric == 'auroc'").set_index("encoder")
    central, page = rows.loc["x-central"], (run.path / run.REPORT).read_text("utf-8")
    assert central["versus_difference"] == pytest.approx(central["value"] - rows.loc["x", "value"])
    assert page.count("Every slice against the central one</h") == 4
    assert re.search(rf"only the central one, raised the AUROC by {-central['versus_difference']:.2f}", page)


def test_predict_gives_each_unit_what_evaluate_scored(run, manifest):
    table = octjax.predict(run, manifest).set_index("path")
    assert len(table) == 180 and set(table["slices"]) == {5, 6, 7} and not table["unusual_slices"].any()
    for task in ILL, "disease":
        own = scored(run, task)
        assert table.loc[own.index, f"{task} predicted"].tolist() == own["unit_predicted"].tolist()
    by_day = next(name for name in table if " risk by " in name).removeprefix("onset@time ")
    for task, column in (
        (ILL, "risk"),
        ("disease", "risk of wet"),
        ("glow", "predicted"),
        ("onset@time", by_day),
    ):
        own = scored(run, task)[f"unit_{column}"].astype(float)
        np.testing.assert_allclose(table.loc[own.index, f"{task} {column}"], own, rtol=1e-4, atol=1e-5)


def test_a_model_file_pools_as_its_run_did_in_predict_validate_and_apply(learnt, volumes, tmp_path):
    (run, file), model = learnt, load_model(learnt[1])
    own, table = scored(run), octjax.predict(file, volumes).set_index("path")
    assert (
        own["unit_predicted"].nunique() == 2
        and "| Pooling | Each visit's" in file.with_suffix(".md").read_text()
    )
    assert table.loc[own.index, f"{ILL} predicted"].tolist() == own["unit_predicted"].tolist()
    validated = scored(octjax.validate(file, volumes, tmp_path / "validation", resamples=20)).loc[own.index]
    for risks in table.loc[own.index, f"{ILL} risk"], validated["unit_risk"]:
        np.testing.assert_allclose(risks, own["unit_risk"], atol=1e-5)
    assert validated["unit_threshold"].equals(own["unit_threshold"])
    slices = volumes.images[np.flatnonzero(volumes.scans["path"] == "89-1.npy")]
    answers = jax.jit(model.apply)(model.variables, slices)
    assert answers["shares"].argmax() == 1
    np.testing.assert_allclose(answers["risks"], [[own.loc["89-1.npy", "unit_risk"]]], atol=1e-4)


def test_a_volume_with_far_more_or_fewer_slices_is_flagged(run, tmp_path):
    for slices in 2, 8, 16:
        np.save(tmp_path / f"{slices:02}.npy", volume(np.random.default_rng(slices), slices, 0))
    with warned("unusual-slices", "visits of 5 to 7 scans", "2 visits with 2 to 16"):
        table = octjax.predict(run, tmp_path)
    assert table[["slices", "unusual_slices"]].to_numpy().tolist() == [[2, True], [8, False], [16, True]]


def test_a_folder_of_pictures_is_one_volume(run, manifest, tmp_path):
    for name in "88-1", "89-0":
        (tmp_path / name).mkdir()
        for number, pixels in enumerate(np.load(manifest.parent / f"{name}.npy")):
            Image.fromarray(pixels).save(tmp_path / name / f"scan{number + 7}.png")
    with warned("folder-as-unit"):
        table = octjax.predict(run, tmp_path)
    np.testing.assert_allclose(
        table[f"{ILL} risk"], scored(run).loc[["88-1.npy", "89-0.npy"], "unit_risk"], atol=1e-5
    )


def test_a_model_of_volumes_refuses_their_centres_and_another_pooling(run, manifest, volumes, tmp_path):
    centres = octjax.prepare(manifest, tmp_path / "centres", size=(16, 16))
    with refused("central-only", "--slices all"):
        octjax.predict(run, centres)
    with refused("central-only", "--slices all"):
        octjax.validate(run, centres, tmp_path / "validation", task=ILL)
    other = "mean" if load_model(run, task=ILL).head.pooler.method != "mean" else "max"
    with pytest.raises(octjax.InputError, match="Leave out --pooling"):
        octjax.validate(run, volumes, tmp_path / "validation", task=ILL, pooling=other)


def test_scoring_the_slices_of_labelled_volumes_alone_points_to_the_unit(evaluate, monkeypatch):
    monkeypatch.setattr("octjax.commands.evaluate.write_report", lambda run: None)
    with warned("left-out", "add --unit visit"):
        evaluate(unit="scan")


@pytest.mark.parametrize("positive", ["b", "a"])
def test_attention_learns_where_to_look_whichever_class_has_the_lesion(positive, volumes):
    """The class b has a lesion in the second slice. The last often has the like, whatever the class."""
    rng, (unit, place) = np.random.default_rng(0), np.divmod(np.arange(1_500), 5)
    scans = pd.DataFrame({"path": unit, "patient_id": unit, "frame": place, "slice": place})
    units = UnitProbes(replace(volumes, scans=scans.assign(eye="L", day=0)), "visit")
    shown = ((place == 1) & (unit % 2 == 1)) | ((place == 4) & (rng.random(300) < 0.6)[unit])
    views = (rng.normal(size=(3, 1_500, 2)) + 5 * shown[:, None]).astype(np.float32)
    target = target_class("binary")(
        Task("dx", "binary", positive=(positive,), negative=("ab".strip(positive),))
    )
    truth, (train, validation, test) = (unit % 2 == (positive == "b")), np.arange(1_500).reshape(3, -1)
    problem = Problem(truth.astype(np.float32)[None, :, None], target, train, validation)
    settings = read_spec(octjax.load_config("label_efficiency:small"), "evaluate").probes["standard"]
    [options] = units.fit(views, [problem], ["attention"], settings, train)
    labels = Labels(target, problem.targets[0])
    head = units.best_head(options, labels, validation, views[0].__getitem__, 100, {})
    outputs = head.pooler.over(head.probe, target, views[0, test], units.positions[test], unit[test])
    assert auroc(truth[test][::5], outputs[:, 0], np.ones((100, 1)))[0] > 0.97
    assert (
        auroc(unit[test][::5] % 2 == 1, views[0, test].sum(1).reshape(-1, 5).max(1), np.ones((100, 1)))[0]
        < 0.85
    )


def test_the_mean_is_kept_unless_another_pooling_is_clearly_better():
    rng, truth = np.random.default_rng(0), np.arange(60, dtype=np.float32)[:, None] % 2
    labels = Labels(target_class("binary")(Task("dx", "binary", positive=("AMD",), negative=("no",))), truth)
    mean, perfect = 2 * truth - 1 + rng.normal(0, 1.5, truth.shape), 2 * truth - 1
    lucky = np.where(np.arange(60)[:, None] == (mean * perfect).argmin(), 3 * perfect, mean)
    lucky[(mean * perfect).argmax()] *= -0.5
    assert choose(labels, [mean, lucky, mean * np.nan]) == 0
    assert choose(labels, [perfect / 10, mean, 5 * perfect]) == 2  # by the loss, as the AUROC is 1 for both
    assert choose(labels, [mean, perfect + 20]) == 1  # by the AUROC, as the maximum's logits are all high
