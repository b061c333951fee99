import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import octjax
from octjax.__main__ import main
from octjax.errors import InputError


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return octjax.simulate("rop", tmp_path_factory.mktemp("simulated") / "cohort", patients=7)


def test_the_manifest_describes_the_maps(manifest):
    scans = pd.read_csv(manifest)
    assert " ".join(scans) == (
        "path patient_id eye week site simulated reference clinical severity vessel_fraction "
        "gestational_age_weeks birth_weight_g postmenstrual_age_weeks"
    )
    assert scans["simulated"].all() and "".join(scans["site"].unique()) == "ABCDEFG"
    assert len(contents(manifest.parent)) == len(scans) + 1
    for scan in scans.itertuples():
        image = Image.open(manifest.parent / scan.path)
        assert (np.shape(image), image.mode) == ((240, 320), "L")
        assert scan.vessel_fraction == pytest.approx(np.mean(np.asarray(image) / 255 >= 0.5), abs=1e-6)


def test_the_command_writes_the_same_bytes_on_one_core(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: [0], raising=False)
    assert main(["simulate", "rop", "--out", str(tmp_path), "--patients", "7"]) == 0
    assert contents(tmp_path) == contents(manifest.parent)


def test_another_seed_shares_no_infant_and_no_file(manifest, tmp_path):
    other = octjax.simulate("rop", tmp_path, patients=7, seed=1)
    assert set(pd.read_csv(other)["patient_id"]).isdisjoint(pd.read_csv(manifest)["patient_id"])
    assert set(contents(tmp_path).values()).isdisjoint(contents(manifest.parent).values())


def test_prepare_accepts_the_manifest(manifest, tmp_path):
    store = octjax.prepare(
        manifest, tmp_path / "s", size=(24, 32), split="22/27/51", stratify="site,reference"
    )
    assert store.scans["day"].tolist() == (7 * pd.read_csv(manifest)["week"]).tolist()


def test_six_infants_cannot_fill_seven_sites(tmp_path):
    with pytest.raises(InputError, match=r"patients is 6, too few for 7 sites.*Pass 7 or more"):
        octjax.simulate("rop", tmp_path / "cohort", patients=6)
    assert not list(tmp_path.iterdir())
