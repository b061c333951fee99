"""A tiny clinic on disk, and ways to run `prepare` and `inspect` on it."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import octjax
from octjax.errors import OctjaxWarning


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Tests use short relative paths, as users do, and look for a warning only where they expect one."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OctjaxWarning)
        yield


@pytest.fixture
def picture(tmp_path):
    """Writes a picture, by default 8×8 noise unlike any other, and returns its pixels."""
    rng = np.random.default_rng(0)

    def write(path, pixels=None, **saving):
        pixels = rng.integers(256, size=(8, 8), dtype=np.uint8) if pixels is None else pixels
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / path, **saving)
        return pixels

    return write


@pytest.fixture
def clinic(picture):
    """The manifest of four patients with two visits each, also saved as clinic.csv."""
    table = pd.DataFrame(
        {
            "path": [f"scans/{number}.png" for number in range(8)],
            "patient_id": np.repeat(["007", "012", "Zoë", "120"], 2),
            "eye": list("LLRRLLRR"),
            "date": ["2021-04-03", "2021-09-25"] * 4,
            "logmar": [0.5, 0.25, 1.125, np.nan, -0.1, 0.0, 0.3, 1.0],
            "diagnosis": ["AMD", "AMD", "œdème", None, "None", "None", "AMD, wet", "AMD, wet"],
        }
    )
    for path in table["path"]:
        picture(path)
    table.to_csv("clinic.csv", index=False)
    return table


@pytest.fixture
def prepare():
    """`octjax.prepare` into a new folder, at 8×8 unless told."""
    numbers = itertools.count()
    return lambda source, **options: octjax.prepare(
        source, f"store{next(numbers)}", **{"size": (8, 8), **options}
    )


@pytest.fixture
def pixels_of(prepare):
    """The stored pixels of one file."""
    return lambda path, **options: prepare(path, patient_per_image=True, **options).images[0]
