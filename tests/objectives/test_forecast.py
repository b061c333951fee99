"""A positive control for TC: where time changes the picture most, the forecast must find it."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from PIL import Image
from time_features import forecasts

import octjax

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def lesions(tmp_path):
    """A hundred eyes, each with its own background, and a bright band that widens by a row every 45 days."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(100):
        grey, start = rng.integers(20, 100), rng.uniform(1, 4)
        for day in np.cumsum(rng.integers(30, 120, 5)):
            band = np.clip(start + day / 45 - np.arange(16), 0, 1)[:, None]
            pixels = grey + 140 * band + rng.integers(8, size=(16, 16))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{patient}-{day}.png")
            rows.append((f"{patient}-{day}.png", patient, "L", day))
    pd.DataFrame(rows, columns=["path", "patient_id", "eye", "day"]).to_csv(tmp_path / "all.csv", index=False)
    return octjax.prepare(tmp_path / "all.csv", tmp_path / "store", size=(16, 16), split="42/9/49")


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_the_displacement_follows_a_lesion_that_grows(lesions, tmp_path):
    config = octjax.load_config("tc:smoke", {"steps": 400, "batch_size": 16, "optimizer.learning_rate": 0.01})
    config.update(log_every=100, checkpoint_every=400)
    config.views.update(area=(1.0, 1.0), shift=0.0, rotation_degrees=0.0, jitter_probability=0.0)
    config.views.update(blur_probability=0.0, solarise_probability=0.0)
    config.objective.update(upsilon=0.0, one_pass=True)  # as in tc:small
    run = octjax.pretrain(config, lesions, tmp_path / "run")
    found = forecasts(octjax.load_encoder(run), lesions, "test")
    assert found["forecast_over_unmoved"]["high"] < 0.9 and found["true_over_shuffled_gaps"]["high"] < 0.9
    assert found["eyes_where_it_grows_every_month"] >= 0.8

    scans, encoder = lesions.scans.query("split == 'val'").reset_index(), octjax.load_encoder(run)
    pairs = scans.merge(scans, on="patient_id").assign(gap=lambda x: x["day_y"] - x["day_x"])
    pairs = pairs[pairs["gap"].between(config.pairs.min_gap_days, config.pairs.max_gap_days)]
    first, later = (encoder.embed(lesions.images)[pairs[name]] for name in ("index_x", "index_y"))
    errors = [np.square(x - later).sum() for x in (encoder.advance(first, pairs["gap"]), first)]
    assert run.metrics["forecast_over_unmoved"].iloc[-1] == pytest.approx(errors[0] / errors[1], rel=1e-4)
    assert "<td>yes</td>" in octjax.report(run, tmp_path / "run.html").read_text("utf-8")


def test_the_report_says_so_of_a_forecaster_that_has_not_learnt_time(tc_run, tmp_path):
    assert tc_run.metrics["true_over_shuffled_gaps"].iloc[-1] == pytest.approx(1, abs=0.05)
    assert "<td>no</td>" in octjax.report(tc_run, tmp_path / "run.html").read_text("utf-8")


def test_every_other_pair_shares_its_view(set_up):
    trainer, state, raw = set_up("tc:smoke", overrides={"objective.same_view": True})
    raw["images"] = raw["images"][:, [0, 0]]
    first, second = jax.jit(lambda: trainer.augment(state, raw).views)()
    assert np.asarray(first == second).all(axis=(1, 2, 3)).tolist() == [True, False] * 4


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
@pytest.mark.usefixtures("cropped_views")
def test_a_run_of_the_former_small_config_resumes_with_its_recorded_settings(store, tmp_path):
    tiny = {"encoder.architecture": "resnet_tiny", "batch_size": 4, "views.size": (16, 16), "steps": 0}
    former = {"objective.same_view": False, "objective.upsilon": 0.01, "optimizer.learning_rate": 2e-3}
    run = octjax.pretrain(octjax.load_config("tc:small", tiny | former), store, tmp_path)
    with refused("changed-run", "same_view: False → True"):  # those were its user's choice
        octjax.pretrain(octjax.load_config("tc:small", tiny), store, tmp_path)

    record = run.record
    del record["objective"]["same_view"], record["objective"]["gap_scale"], record["bundled_defaults"]
    record["octjax"]["format_version"] = 1
    (tmp_path / run.RECORD).write_text(json.dumps(record))
    for _ in range(2):
        with warned("old-defaults"):
            octjax.pretrain(octjax.load_config("tc:small", tiny), store, tmp_path)
    assert (run.record["objective"]["upsilon"], run.record["optimizer"]["learning_rate"]) == (0.01, 2e-3)
