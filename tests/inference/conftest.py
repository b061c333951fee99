"""A clinic whose every name is marked as a secret, a model made there, and a second clinic."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import octjax
from octjax.errors import OctjaxWarning

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_v1"


def clinic(folder, classes, seed, brighter=0):
    """Ninety patients with two scans each. The later a class is listed, the brighter its spot."""
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for patient, visit in np.ndindex(90, 2):
        image, (top, left) = rng.uniform(0, 60, (16, 16)) + brighter, rng.integers(3, 9, 2)
        glow = np.clip(rng.normal(50 * (patient % 3), 15), 0, 130)
        image[top : top + 5, left : left + 5] += glow
        path = f"SECRET-file-{patient}-{visit}.png"
        Image.fromarray(image.astype(np.uint8)).save(folder / path)
        rows.append(
            {"path": path, "patient_id": f"SECRET-{seed}-{patient}", "site": f"SECRET-site-{patient % 2}"}
            | {
                "split": ("train", "val", "test")[patient // 30],
                "disease": classes[patient % 3],
                "glow": glow,
            }
        )
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return octjax.prepare(folder / "manifest.csv", folder / "store", size=(16, 16))


@pytest.fixture(scope="package", autouse=True)
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OctjaxWarning)
        yield


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("SECRET")


@pytest.fixture(scope="package")
def home(folder):
    return clinic(folder / "SECRET-home", ("healthy", "dry", "wet"), seed=0)


@pytest.fixture(scope="package")
def away(folder):
    """Its scanner is brighter, and it spells the classes otherwise."""
    return clinic(folder / "away", ("NORMAL", "dry", "CNV"), seed=1, brighter=60)


@pytest.fixture(scope="package")
def evaluation(home, folder):
    encoder = shutil.copytree(RELEASE / "tc", folder / "SECRET-encoder")
    config = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": (), "subsets.seeds": 1})
    tasks = ["disease=:healthy", "disease", "glow"]
    return octjax.evaluate(config, home, folder / "SECRET-run", encoders={"ours": encoder}, label=tasks)


@pytest.fixture(scope="package")
def model(evaluation, tmp_path_factory):
    """A file with the first task alone."""
    out = tmp_path_factory.mktemp("shared") / "model.safetensors"
    return octjax.export(evaluation, out, model=True, task="disease=:healthy")
