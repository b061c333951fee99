"""A positive control for TC: where time changes the picture most, the forecast must find it."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from time_features import forecasts

import octjax


@pytest.fixture
def lesions(tmp_path):
    """Sixty eyes, each with its own background, and a bright band that widens by a row every 45 days."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(60):
        grey, start = rng.integers(20, 100), rng.uniform(1, 4)
        for day in np.cumsum(rng.integers(30, 120, 5)):
            band = np.clip(start + day / 45 - np.arange(16), 0, 1)[:, None]
            pixels = grey + 140 * band + rng.integers(8, size=(16, 16))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{patient}-{day}.png")
            rows.append((f"{patient}-{day}.png", patient, "L", day))
    pd.DataFrame(rows, columns=["path", "patient_id", "eye", "day"]).to_csv(tmp_path / "all.csv", index=False)
    return octjax.prepare(tmp_path / "all.csv", tmp_path / "store", size=(16, 16))


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_the_displacement_follows_a_lesion_that_grows(lesions, tmp_path):
    config = octjax.load_config("tc:smoke", {"steps": 400, "batch_size": 16, "optimizer.learning_rate": 0.01})
    config.update(log_every=100, checkpoint_every=400)
    config.views.update(area=(1.0, 1.0), shift=0.0, rotation_degrees=0.0, jitter_probability=0.0)
    config.views.update(blur_probability=0.0, solarise_probability=0.0)
    config.objective.update(upsilon=0.01, one_pass=True)
    encoder = octjax.load_encoder(octjax.pretrain(config, lesions, tmp_path / "run"))
    found = forecasts(encoder, encoder.embed(lesions.images), lesions.scans, "test")
    assert found["advanced_over_unmoved"]["high"] < found["shrunk_over_unmoved"]["low"]
    assert found["true_over_shuffled_gaps"]["high"] < 0.9
    assert found["eyes_where_norm_grows_every_month"] >= 0.8
