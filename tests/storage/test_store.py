"""The store on disk: its format, its fingerprint, and damage to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused
from PIL import Image

import octjax
from octjax import InputError

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "store_v1"


def test_the_command_writes_scans_and_pixels_row_for_row(clinic, cli):
    outcome = cli("prepare clinic.csv --out store --size 8x8 --cohort macula")
    assert (outcome.code, "8 of 8×8×1" in outcome.out) == (0, True)
    store = octjax.open_store("store")
    assert isinstance(store.images, np.memmap) and store.images.dtype == np.uint8
    np.testing.assert_array_equal(store.images[..., 0], [Image.open(path) for path in clinic["path"]])
    roles = ["path", "patient_id", "eye", "day", "slice", "site", "group_id", "split", "pixel_hash"]
    assert list(store.scans) == [*roles, "source_hash", "logmar", "diagnosis"]
    assert (store.cohort, store.record["time"], store.masks, store.layers) == ("macula", "date", None, None)


def test_a_store_of_version_1_opens():
    store = octjax.open_store(VERSION_1)
    assert store.fingerprint == "e4196ae4686a07b15b280e34e84d7d77"
    assert (store.images.shape, store.spacing_um) == ((36, 16, 16, 1), (120, 375))
    summary = octjax.inspect(store)
    assert (summary["patients"], summary["pairs"]) == (12, {"0.5": 24, "1.0": 36, "inf": 36})


def test_the_default_split_is_still_that_of_version_1(picture, prepare):
    scans = octjax.open_store(VERSION_1).scans
    for path in scans["path"]:
        picture(path)
    assert prepare(scans[["path", "patient_id"]]).scans["split"].tolist() == scans["split"].tolist()


def test_the_fingerprint_covers_pixels_order_and_roles_but_not_labels(clinic, picture, prepare):
    original = prepare(clinic).fingerprint
    assert prepare(clinic.assign(logmar=1)).fingerprint == original
    changed = [
        clinic[::-1],
        clinic.assign(eye="L"),
        clinic.assign(date="2020-01-01"),
        clinic.assign(split="train"),
        clinic.assign(protocol="disc"),
    ]
    fingerprints = [prepare(table).fingerprint for table in changed]
    picture("scans/0.png")
    assert len({original, *fingerprints, prepare(clinic).fingerprint}) == 7


def test_protocols_are_checked_apart_from_the_fingerprint_that_every_release_checks(clinic, prepare):
    plain, store, other = (prepare(clinic.assign(protocol=name)) for name in (None, "disc", "macula"))
    assert store.record["fingerprint"] == plain.fingerprint != store.fingerprint != other.fingerprint
    shutil.copy(other.path / "scans.parquet", store.path)
    with pytest.raises(InputError, match="damaged"):
        octjax.open_store(store.path)


@pytest.fixture
def store():
    return Path(shutil.copytree(VERSION_1, "store"))


@pytest.mark.parametrize("name", ["images.npy", "scans.parquet", "store.json"])
@pytest.mark.parametrize("kept", [0, -10])
def test_a_truncated_store_is_noticed_on_opening(name, kept, store):
    (store / name).write_bytes((store / name).read_bytes()[:kept])
    with refused("damaged-store", f"{name} is"):
        octjax.open_store(store)


def test_a_table_that_no_longer_fits_its_pixels_is_noticed(store):
    pd.read_parquet(store / "scans.parquet")[::-1].to_parquet(store / "scans.parquet", index=False)
    with pytest.raises(InputError, match="not the ones that were prepared"):
        octjax.open_store(store)


def test_a_newer_format_is_refused_by_name(store, cli):
    (store / "store.json").write_text(json.dumps({"format_version": 3}))
    outcome = cli("inspect store")
    assert outcome.code == 2 and "has store format 3, but this octjax reads formats up to 2" in outcome.err


def test_a_folder_that_is_no_store_says_how_to_make_one():
    with refused("not-a-store", "is not a store", "`octjax prepare"):
        octjax.open_store(".")


def test_a_tilde_is_the_home_folder(clinic, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert octjax.prepare("~/clinic.csv", "~/store", size=(8, 8)).path == tmp_path / "store"
