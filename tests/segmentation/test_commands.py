"""`layer_surfaces` and `segmentation` through every command, on a bright band that holds dark spots."""

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from PIL import Image
from safetensors.numpy import load_file

import octjax
from octjax.errors import InputError
from octjax.storage.run import Run
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SIZE, ROW_UM = (32, 32), 6.0
LEARNS = {"steps": 120, "validate_every": 60, "log_every": 60, "checkpoint_every": 120}
LEARNS |= {"optimizer.learning_rate": 0.03, "views.zoom": 0.0, "encoder.width": 8}
NAMES = ("=top", "<b>ottom")


def draw(folder, number, size=SIZE):
    """The same number gives the same retina at any size."""
    rng, down, across = np.random.default_rng(number), *((np.arange(n) + 0.5) * 32 / n for n in size)
    top = rng.uniform(5, 9) + rng.uniform(0, 2) * np.sin(across / 5 + number)
    edges = np.array([top, top + rng.uniform(14, 18)])
    band = ((down[:, None] - edges[0] + 0.5).clip(0, 1) - (down[:, None] - edges[1] + 0.5).clip(0, 1)) * 180
    spot = np.hypot(down[:, None] - 15, across - rng.uniform(6, 26)) < 4 * (number % 3 > 0)
    pixels = np.where(spot, 90, band) + rng.uniform(0, 20, size)
    Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    Image.fromarray(spot.astype(np.uint8)).save(folder / f"{number}-mask.png")
    np.save(folder / f"{number}.npy", edges * size[0] / 32 - 0.5)
    files = {"path": f"{number}.png", "mask_path": f"{number}-mask.png", "layers_path": f"{number}.npy"}
    spacing = {"spacing_y_um": ROW_UM * 32 / size[0], "spacing_x_um": 20 * 32 / size[1]}
    return files | spacing | {"patient_id": f"zq{number // 2}", "site": "AB"[number // 2 % 2]}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    table = pd.DataFrame([draw(folder, number) for number in range(28)])
    table.loc[0, ["mask_path", "layers_path"]] = None
    table["split"] = np.repeat(["train", "val", "test"], [16, 4, 8])
    return octjax.prepare(table, folder / "store", SIZE, root=folder)


@pytest.fixture(scope="module")
def layers(traced, tmp_path_factory):
    config = octjax.load_config("layer_surfaces:smoke", LEARNS | {"surfaces": NAMES})
    return octjax.train(config, traced, tmp_path_factory.mktemp("layers"))


@pytest.fixture
def outside(tmp_path):
    """Other patients, scanned at another size."""
    pd.DataFrame([draw(tmp_path, n, (64, 48)) for n in range(100, 106)]).to_csv(
        tmp_path / "a.csv", index=False
    )
    return tmp_path / "a.csv"


def overall(run, metric):
    return run.results.query("metric == @metric").iloc[0]


def test_surfaces_are_learnt_and_scored_on_test_patients_with_scans_kept_off_the_report(layers, traced):
    error = overall(layers, "mae")
    assert (error["unit"], error["class"], error["scans"], error["patients"]) == ("µm", "", 8, 4)
    assert (
        error["low"]
        < error["value"]
        < error["high"]
        < ROW_UM / 2
        < overall(layers, "mean_shape_mae")["value"]
    )
    assert list(layers.results.query("metric == 'mae'")["class"]) == ["", *NAMES]
    page, overlays = ((layers.path / name).read_text("utf-8") for name in ("report.html", "overlays.html"))
    assert "Bland-Altman" in page and "&lt;b&gt;ottom" in page and "zq" not in page and ".png" not in page
    assert all(f"The {x} scan" in overlays for x in ("best", "median", "worst"))
    assert "'=top" in (layers.path / "results.csv").read_text("utf-8")


def test_a_model_file_predicts_at_the_sources_size_what_validate_scores(layers, outside, tmp_path, cli):
    file = octjax.export(layers, tmp_path / "model.safetensors", model=True)
    assert b"zq" not in file.read_bytes()[:5_000] and "15 real scans" in file.with_suffix(".md").read_text(
        "utf-8"
    )
    assert cli(f"predict --model {file} --data {outside} --out {tmp_path}/out").code == 0
    manifest = pd.read_csv(tmp_path / "out" / "manifest.csv")
    found = np.array([np.load(tmp_path / "out" / path) for path in manifest["layers_path"]])
    true = np.array([np.load(tmp_path / f"{n}.npy") for n in range(100, 106)])
    assert found.shape == true.shape and (error_um := abs(found - true).mean() * ROW_UM / 2) < ROW_UM / 2
    thickness = (found[:, 1] - found[:, 0]).mean(axis=1) * ROW_UM / 2

    store = octjax.prepare(outside, tmp_path / "store", (64, 48))
    store = octjax.prepare(store, labels=tmp_path / "out" / "measurements.csv")
    again = octjax.prepare(tmp_path / "out", tmp_path / "again", (64, 48))
    assert np.array_equal(again.layers, found) and np.array_equal(again.images, store.images)
    for one in store, again:
        assert one.scans["thickness_total_um"].to_numpy() == pytest.approx(thickness)
    said = cli(f"validate --model {file} --data {store.path} --workdir {tmp_path}/tested")
    tested = Run(tmp_path / "tested")
    assert overall(tested, "mae")["value"] == pytest.approx(error_um, rel=1e-5) and "6 scans" in said.out
    bias = thickness.mean() - (true[:, 1] - true[:, 0]).mean() * ROW_UM / 2
    assert overall(tested, "thickness_bias")["value"] == pytest.approx(bias, abs=1e-4)
    assert "names nobody" in octjax.report([tested, layers], tmp_path / "both.html").read_text("utf-8")

    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert "damaged or changed" in cli(f"predict --model {file} --data {outside} --out {tmp_path}/no").err


def test_validate_never_scores_the_training_patients(layers, traced, tmp_path):
    own = octjax.validate(layers, traced, tmp_path / "own")
    pd.testing.assert_frame_equal(own.results, layers.results)
    table = pd.DataFrame([draw(tmp_path, number) for number in (1, 100)])
    with refused("leakage", "from 1 of the outside cohort"):
        octjax.validate(layers, octjax.prepare(table, tmp_path / "s", SIZE, root=tmp_path), tmp_path / "v")


@pytest.mark.slow
def test_lesions_are_learnt_and_a_class_without_examples_is_left_blank(traced, outside, tmp_path):
    config = octjax.load_config("segmentation:smoke", LEARNS | {"classes": ("cyst", "drusen")})
    with warned("absent-class", "drusen"):
        run = octjax.train(config, traced, tmp_path / "run")
    dice = run.results.query("metric == 'dice'").set_index("class")
    assert dice["value"]["cyst"] == dice["value"][""] > 0.8 and list(dice["scans"]) == [5, 5, 0]
    manifest = octjax.predict(run, outside, tmp_path / "out")
    masks = octjax.prepare(tmp_path / "out", tmp_path / "again", (64, 48)).masks
    assert manifest["area_cyst_mm2"].to_numpy() == pytest.approx(masks.sum(axis=(1, 2)) * 40e-6, abs=1e-6)
    assert masks.max() == 1 and manifest["area_drusen_mm2"].isna().all()


@pytest.mark.slow
def test_sites_train_a_decoder_on_a_frozen_backbone_from_a_few_labels(traced, outside, tmp_path):
    changes = {"start_from": "random:resnet_tiny", "trainable.blocks": 0, "label_count": 6}
    changes |= {"federation.result": "best", "federation.min_patients": 1}
    config = octjax.load_config("layer_surfaces:smoke", changes)
    run = octjax.federate(config, traced, tmp_path / "run")
    assert overall(run, "mae")["labels"] == 6 and len(pd.read_parquet(run.path / run.TRAINED_ON)) == 6 + 4
    start = octjax.load_encoder("random:resnet_tiny").variables["encoder"]
    saved = load_file(run.path / run.ENCODER)
    assert np.array_equal(saved["encoder0/encoder/params/conv1/kernel"], start["params"]["conv1"]["kernel"])
    assert np.array_equal(saved["encoder0/encoder/batch_stats/bn1/var"], start["batch_stats"]["bn1"]["var"])
    assert any(name.startswith("0/unet/params/lateral") for name in saved)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("layer_surfaces", {"surfaces": ("ILM",)}, "has 2 surfaces, but config.surfaces names 1"),
        ("layer_surfaces", {"surfaces": ("IS/OS", "is-os")}, "differ in letters or digits"),
        ("layer_surfaces", {"trainable.blocks": 0}, "needs config.start_from"),
        ("segmentation", {"classes": ("Background", "cyst")}, "Leave out the background"),
        ("segmentation", {"classes": ("a", "b"), "ignore_index": 2}, "--mask-ignore 2"),
    ],
)
def test_a_config_that_does_not_fit_the_store_is_refused(config, changes, message, traced):
    with pytest.raises(InputError, match=message):
        plan_task(read_spec(octjax.load_config(f"{config}:smoke", changes), "train"), traced)


def test_surfaces_that_are_upside_down_are_refused(outside, tmp_path):
    for file in tmp_path.glob("*.npy"):
        np.save(file, np.load(file)[::-1])
    with pytest.raises(InputError, match="surface 1 lies mostly below surface 2"):
        octjax.train("layer_surfaces:smoke", octjax.prepare(outside, tmp_path / "s", SIZE), tmp_path / "run")


def test_other_commands_say_what_such_a_model_is_for(layers, traced, tmp_path):
    with refused("not-an-encoder"):
        octjax.load_encoder(layers)
    with pytest.raises(InputError, match="`predict` and `validate` take it"):
        octjax.explain(layers, traced, tmp_path / "out")
    with refused("out-suffix", "folder as --out"):
        octjax.predict(layers, traced, tmp_path / "out.csv")
