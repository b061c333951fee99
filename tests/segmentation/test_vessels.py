"""The vessel U-Net, from masks to maps, on dark lines drawn over an orange ground."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from PIL import Image, ImageDraw

import octjax
from octjax.errors import InputError, OctjaxWarning
from octjax.inference import segmentation
from octjax.inference.files import header, save_models
from octjax.inference.load import load_model
from octjax.runtime.devices import DataMesh
from octjax.targets.segmentation import Vessels
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task

SIZE = (48, 48)
LEARNS = {"steps": 40, "validate_every": 10, "log_every": 10, "checkpoint_every": 30}
LEARNS |= {"optimizer.learning_rate": 0.03}


def photograph(seed, size=SIZE):
    """The same seed gives the same retina at any size."""
    rng, mask = np.random.default_rng(seed), Image.new("L", (192, 192))
    for one, other in rng.uniform(0, 192, (2, 2)):
        ImageDraw.Draw(mask).line([0, one, 192, other] if one > other else [one, 0, other, 192], 255, 14)
    vessel = np.asarray(mask.resize(size[::-1], Image.Resampling.BILINEAR)) >= 128
    pixels = np.where(vessel[..., None], [120, 40, 20], [200, 110, 50]) + rng.normal(0, 3, (*size, 3))
    return pixels.astype(np.uint8), vessel


def overlap(file, vessel):
    found = np.asarray(Image.open(file)) >= 128
    return 2 * (found & vessel).sum() / (found.sum() + vessel.sum())


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("vessels"), []
    for n, split in enumerate(["train"] * 7 + ["val"] * 2 + ["test"]):
        for name, pixels in zip((f"{n}.png", f"{n}_mask.png"), photograph(n), strict=True):
            Image.fromarray(pixels).save(folder / name)
        rows.append((f"{n}.png", f"{n}_mask.png" if n else None, f"p{n}", split))
    table = pd.DataFrame(rows, columns=["path", "mask_path", "patient_id", "split"])
    return octjax.prepare(table, folder / "store", size=SIZE, root=folder)


@pytest.fixture(scope="module")
def run(masked, tmp_path_factory):
    return octjax.train(octjax.load_config("vessel_unet:smoke", LEARNS), masked, tmp_path_factory.mktemp("u"))


@pytest.fixture
def source(tmp_path):
    """Two photographs of one name and different sizes, a grey one, and labels that are easily spoilt."""
    for name, pixels in {
        "a/eye.png": photograph(20, (61, 75))[0],
        "b/eye.png": photograph(21, (301, 203))[0],
        "b/grey.png": photograph(22, (7, 5))[0][..., 1],
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "visits.csv").write_text(
        "path,patient_id,Laterality,date,week,site,group_id,plus,code,weight,treated,note\n"
        'a/eye.png,007,OS,25/03/2021,32,Zürich,01,+,0012,1.25,true,"=one, ""two"""\n'
        "b/eye.png,008,OD,01/04/2021,33,Zürich,01,-,0013,,false,\n"
        "b/grey.png,010,,,34,south,,pre-plus,,0.875,true,-\n",
        encoding="utf-8",
    )
    return tmp_path / "visits.csv"


def test_the_losses_are_those_worked_by_hand():
    # Probabilities 3/4, 3/4, 1/4 and 1/4, of which the first alone is vessel.
    logits, mask = np.log(np.float32([[3], [3], [1 / 3], [1 / 3]])), np.float32([1, 0, 0, 0])
    cross_entropy, soft_dice = -(3 * np.log(3 / 4) + np.log(1 / 4)) / 4, 2 * 0.75 / (2 + 1)
    assert Vessels(("vessel",), (True,)).losses(logits, mask) == pytest.approx(
        (cross_entropy, 1 - soft_dice), abs=1e-5
    )


def test_sites_too_small_to_send_their_sums_still_learn_vessels():
    assert Vessels(("vessel",), (True,)).fitted(np.zeros((1, 1))).learnt == (True,)


def test_the_mask_moves_with_the_image(masked):
    config = octjax.load_config("vessel_unet:smoke", {"views.jitter_probability": 0.0})
    model = plan_task(read_spec(config, "train"), masked).model
    masks = np.random.default_rng(0).integers(0, 3, (1, 1, 9, 31), np.uint8).repeat(4, axis=0)
    raw = {"images": (masks > 0)[..., None] * np.uint8(255), "targets": masks, "columns": {}}
    batch = jax.device_get(
        jax.jit(lambda key: vars(model.augment(key, raw)) | {"rule": 0})(jax.random.key(0))
    )
    moved = batch["arrays"]["targets"][:, 0]
    np.testing.assert_allclose(moved, batch["views"][0][..., 0], atol=1e-5)
    assert moved.shape == (4, 16, 16) and abs(moved[0] - moved[1]).mean() > 0.1


def test_it_learns_toy_vessels_and_keeps_the_best_step(run, masked, tmp_path):
    maps = octjax.predict(run, masked, tmp_path / "maps")
    scores = [overlap(tmp_path / "maps" / path, photograph(n)[1]) for n, path in enumerate(maps["path"])]
    assert scores[9] > 0.85
    assert np.mean(scores[7:9]) == pytest.approx(run.metrics["validation_dice"].max(), abs=1e-4)
    assert list(maps["split"]) == list(masked.scans["split"]) and "mask_path" not in maps


def test_two_sites_learn_them_together(masked, tmp_path, monkeypatch):
    # Each device would compile for itself, and the tests of rounds compare one with four.
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    made_up = {"federation.partition": "iid", "federation.shares": "1,1", "rounds": 8, "steps": 80}
    made_up["federation.min_patients"] = 1
    run = octjax.federate(octjax.load_config("vessel_unet:smoke", LEARNS | made_up), masked, tmp_path / "run")
    maps = octjax.predict(run, masked, tmp_path / "maps")
    assert overlap(tmp_path / "maps" / maps["path"][9], photograph(9)[1]) > 0.85
    assert run.metrics[["site/A/loss", "site/B/loss", "validation_dice"]].notna().all(axis=None)


def test_a_resumed_run_keeps_a_better_step_and_refuses_other_masks(run, masked, tmp_path):
    copy, config = shutil.copytree(run, tmp_path / "run"), octjax.load_config("vessel_unet:smoke", LEARNS)
    with pytest.raises(InputError, match="outlines_digest"):
        octjax.train(config, replace(masked, masks=masked.masks[::-1]), copy)

    file = copy / run.ENCODER
    save_models([replace(load_model(file), validation=0.999)], file, 20, 40)
    shutil.rmtree(copy / "checkpoints" / "40")
    resumed = octjax.train(config, masked, copy)
    assert list(resumed.metrics["validation_dice"]) == list(run.metrics["validation_dice"])
    assert header(file)["step"] == header(file)["steps"] == 20


def test_only_scans_with_masks_are_learnt_from(masked, store, tmp_path):
    spec = read_spec("vessel_unet:smoke", "train")
    assert list(plan_task(spec, masked).rows("train")) == [1, 2, 3, 4, 5, 6]
    with refused("no-outlines", "mask_path"):
        octjax.train("vessel_unet:smoke", store, tmp_path / "run")
    with refused("empty-masks"):
        plan_task(spec, replace(masked, masks=0 * masked.masks))
    with refused("ignored-pixels", "--config segmentation"):
        plan_task(spec, replace(masked, masks=255 * masked.masks))
    with warned("merged-classes", "up to 2"):
        plan_task(spec, replace(masked, masks=2 * masked.masks))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [("objective.dice_weight", -1.0), ("encoder.architecture", "resnet18"), ("validate_every", None)],
)
def test_bad_settings_are_refused(masked, tmp_path, key, value):
    with pytest.raises(InputError, match=f"{key}|{value}"):
        octjax.train(octjax.load_config("vessel_unet:smoke", {key: value}), masked, tmp_path / "run")


def test_maps_have_their_photographs_sizes_and_the_manifest_its_columns(run, source, cli, tmp_path):
    out = tmp_path / "maps"
    assert cli(f"predict --model {run.path} --data {source} --out {out} --column eye=Laterality").code == 0
    manifest = pd.read_csv(out / "manifest.csv")
    maps = [np.asarray(Image.open(out / path)) for path in manifest["path"]]
    assert [vessels.shape for vessels in maps] == [(61, 75), (301, 203), (7, 5)]
    assert overlap(out / manifest["path"][1], photograph(21, (301, 203))[1]) > 0.8
    np.testing.assert_allclose(manifest["vessel_fraction"], [(m >= 128).mean() for m in maps], atol=1e-6)
    assert "split" not in manifest

    with pytest.warns(OctjaxWarning):  # three scans cannot fill three splits
        before = octjax.prepare(source, tmp_path / "a.store", columns={"eye": "Laterality"}).scans
        after = octjax.prepare(out / "manifest.csv", tmp_path / "b.store").scans
    before = before.drop(columns=["path", "pixel_hash", "source_hash"])
    pd.testing.assert_frame_equal(after[before.columns], before)
    assert list(after["patient_id"]) == ["007", "008", "010"] and list(after["plus"][:2]) == ["+", "-"]


def test_time_since_baseline_and_given_splits_survive(run, source, tmp_path):
    table = pd.read_csv(source, dtype="str").assign(split=["test", "test", None])
    maps = octjax.predict(run, table, tmp_path / "maps", root=tmp_path, columns={"week": "week"})
    assert list(maps["day"]) == [224, 231, 238] and "date" not in maps and "date_original" in maps
    assert list(maps["split"].fillna("")) == ["test", "test", ""]


def test_patients_are_not_invented(run, source, tmp_path):
    with pytest.warns(OctjaxWarning, match="--patient-per-image"):
        assert "patient_id" not in octjax.predict(run, tmp_path / "b", tmp_path / "maps")
    assert "patient_id" in octjax.predict(run, tmp_path / "b", tmp_path / "other", patient_per_image=True)


def test_tiles_leave_no_seams(run, monkeypatch):
    model, image = load_model(run), photograph(3, (208, 304))[0]
    [(_, whole)] = replace(model, preparation={"size": image.shape[:2]}).segment([image])
    monkeypatch.setattr(segmentation, "MAX_TILE", 160)
    monkeypatch.setattr(segmentation, "MARGIN", 48)
    [(_, tiled)] = model.segment([image])
    # The last tiles are padded, which the pixels at the very edge can see.
    np.testing.assert_allclose(tiled[:-48, :-48].astype(int), whole[:-48, :-48], atol=1)
    assert abs(tiled.astype(int) - whole).mean() < 2


def test_the_folder_appears_whole_and_replaces_only_maps(run, source, tmp_path):
    out = tmp_path / "maps"
    (tmp_path / "b/eye.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"row 3: 'b/eye.png'.*\n.*--skip-bad"):
        octjax.predict(run, source, out)
    assert not list(tmp_path.glob("*maps*"))
    with pytest.warns(OctjaxWarning, match="Left out"):
        assert list(octjax.predict(run, source, out, skip_bad=True)["patient_id"]) == ["007", "010"]

    one = tmp_path / "a/eye.png"
    with pytest.raises(InputError, match="--overwrite"):
        octjax.predict(run, one, out)
    octjax.predict(run, one, out, overwrite=True, patient_per_image=True)
    assert len(list(out.rglob("*.png"))) == 1
    (out / "maps" / "mine.png").touch()
    for folder in (out, tmp_path / "a"):
        with refused("out-taken"):
            octjax.predict(run, one, folder, overwrite=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --model {run} --data {store} --out {out}.csv", "give a folder"),
        ("predict --model {run} --data {store} --out {out} --size 8x8", "leave out --size"),
        ("predict --model {run} --data {store} --out {out} --skip-bad", "used as it is"),
        ("predict --model {run} --data {store} --out {out} --encoder a", "Leave out --encoder"),
        ("embed --encoder {run} --data {store} --out {out}.npz", "maps and not features"),
        ("export {run} --out {out}.safetensors", "maps and not features"),
    ],
)
def test_misuse_gets_a_message(run, masked, cli, tmp_path, line, message):
    outcome = cli(line.format(run=run.path, store=masked.path, out=tmp_path / "out"))
    assert outcome.code == 2 and message in outcome.err
    assert not list(tmp_path.iterdir())


def test_a_model_file_writes_the_same_maps_and_is_scored(run, masked, tmp_path):
    file = octjax.export(run, tmp_path / "vessels.safetensors", model=True)
    for model, out in (run, "a"), (file, "b"):
        paths = octjax.predict(model, masked, tmp_path / out)["path"]
    assert all((tmp_path / "a" / x).read_bytes() == (tmp_path / "b" / x).read_bytes() for x in paths)
    with pytest.warns(OctjaxWarning, match="names nobody"):
        results = octjax.validate(file, masked, tmp_path / "tested").results
    dice = results.query("metric == 'dice'")["value"]
    wanted = np.mean([overlap(tmp_path / "a" / paths[n], photograph(n)[1]) for n in range(1, 10)])
    assert list(dice) == pytest.approx([wanted] * 2)

    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        octjax.predict(file, masked, tmp_path / "maps")


@pytest.mark.parametrize("name", ["vessel_unet", "segmentation"])
def test_the_former_method_is_refused_with_the_one_to_use(name):
    with pytest.raises(InputError, match="method must be segmentation"):
        read_spec(octjax.load_config(name, {"method": "unet"}), "train")
