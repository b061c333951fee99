"""Changed bytes in a store, a weights file or the feature cache are noticed when they are read."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from causes import refused

import octjax
from octjax import InputError
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.files import PREDICTORS, read_models, save_models
from octjax.networks.pretrained.tensor_files import read_tensors, write_tensors
from octjax.storage.checked_rows import release

FIXTURES = Path(__file__).parents[1] / "fixtures"


def flip(file, place):
    contents = bytearray(Path(file).read_bytes())
    contents[place] ^= 1
    Path(file).write_bytes(contents)


@pytest.fixture
def outlined(clinic, picture):
    """A store of eight scans with masks and layers."""
    picture("mask.png", np.eye(8, dtype=np.uint8))
    np.save("layers.npy", np.array([[2.0] * 8, [5.0] * 8]))
    return octjax.prepare(clinic.assign(mask_path="mask.png", layers_path="layers.npy"), "store", (8, 8))


@pytest.mark.parametrize("kind", ["images", "masks", "layers"])
def test_a_damaged_row_is_noticed_however_it_is_indexed_and_the_others_are_read(kind, outlined):
    whole = np.load(f"store/{kind}.npy")
    flip(f"store/{kind}.npy", -1)
    array, last = getattr(octjax.open_store("store"), kind), np.arange(8) == 7
    for key in 0, slice(7), [1, 2], np.array([[0, 6]]), ~last, (3, 1), []:
        np.testing.assert_array_equal(array[key], whole[key])
    for key in 7, -1, slice(None), slice(1, None, 3), [0, 7], last, (..., 0), (7, 0), None, ():
        with pytest.raises(InputError, match=rf"{kind}\.npy is damaged: row 7 "):
            array[key]
    with refused("damaged-store", "row 7"):
        list(array)


def test_a_stores_array_is_an_ordinary_one_in_all_else(outlined):
    images, whole = outlined.images, np.load("store/images.npy")
    assert type(images.max()) is np.uint8 and type(images // 2) is type(images[:2]) is np.ndarray
    (copy := images.copy())[0] = 0
    np.testing.assert_array_equal(copy[1:], whole[1:])
    assert not copy[0].any() and not images.flags.writeable and not images[0].flags.writeable


@pytest.mark.parametrize("name", ["scans.parquet", "origins.parquet", "checksums.npy"])
def test_any_changed_byte_of_a_table_is_noticed_on_opening(name, outlined):
    for place in np.linspace(0, Path("store", name).stat().st_size - 1, 9, dtype=int):
        flip(f"store/{name}", place)
        with refused("damaged-store", f"{name} is"):
            octjax.open_store("store")
        flip(f"store/{name}", place)


def test_no_changed_byte_of_an_arrays_header_gives_other_values(outlined):
    whole = np.load("store/layers.npy")
    for place in range(80):
        flip("store/layers.npy", place)
        try:
            np.testing.assert_array_equal(octjax.open_store("store").layers[:], whole)
        except InputError as error:
            assert "damaged" in str(error)
        flip("store/layers.npy", place)


@pytest.mark.parametrize("change", [{"withdraw": "007"}, {"labels": "ehr.csv"}, {"add": "new.csv"}])
def test_a_change_never_passes_damaged_rows_as_whole(change, outlined, picture):
    flip("store/images.npy", -1)
    picture("new.png")
    Path("new.csv").write_text("path,patient_id,date\nnew.png,new,2021-04-03")
    Path("ehr.csv").write_text("patient_id,note\n007,seen")
    with refused("damaged-store", "row 7"):
        octjax.prepare("store", **change).images[:]


@pytest.mark.parametrize("name", ["store_v1", "release_v1/store", "second_release/store"])
def test_a_store_of_format_1_is_checked_by_its_hashes_and_opening_it_writes_nothing(name):
    path = Path(shutil.copytree(FIXTURES / name, "store"))
    before = {file: file.stat().st_mtime_ns for file in [path, *path.iterdir()]}
    store = octjax.open_store(path)
    np.testing.assert_array_equal(store.images[:], np.load(path / "images.npy"))
    assert {file: file.stat().st_mtime_ns for file in [path, *path.iterdir()]} == before
    flip(path / "images.npy", -1)
    with refused("damaged-store", f"row {len(store) - 1} "):
        octjax.open_store(path).images[-1]


def test_a_store_of_format_1_keeps_its_fingerprint_in_format_2():
    before = octjax.open_store(shutil.copytree(FIXTURES / "release_v1" / "store", "store"))
    Path("ehr.csv").write_text("patient_id,note\np1,seen")
    after = octjax.prepare("store", labels="ehr.csv")
    assert (after.record["format_version"], after.fingerprint) == (2, before.fingerprint)
    np.testing.assert_array_equal(after.masks[:], before.masks)
    flip("store/masks.npy", -1)
    with pytest.raises(InputError, match="damaged"):
        octjax.open_store("store").masks[-1]


def test_grey_scans_in_a_colour_store_of_format_1_are_checked(clinic, picture):
    picture("scans/0.png", np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8))
    record = octjax.prepare(clinic, "store", (8, 8)).record
    Path("store/store.json").write_text(json.dumps(record | {"format_version": 1}))
    assert octjax.open_store("store").images[:].shape == (8, 8, 8, 3)
    flip("store/images.npy", -1)
    with refused("damaged-store", "row 7"):
        octjax.open_store("store").images[:]


@pytest.mark.parametrize("command", ["predict", "pretrain"])
def test_a_command_stops_at_damaged_scans(command, cli):
    shutil.copytree(FIXTURES / "release_v1" / "store", "store")
    with Path("store/images.npy").open("r+b") as file:
        file.seek(128)
        file.write(bytes(36 * 256))
    flags = {"predict": f"--model {FIXTURES}/release_v1/supervised --out risks.csv"}
    outcome = cli(f"{command} --data store {flags.get(command, '--config simclr:smoke --workdir run')}")
    assert outcome.code == 2 and "images.npy is damaged" in outcome.err and not Path("risks.csv").exists()


def test_changed_weights_or_a_changed_threshold_are_noticed():
    save_models(read_models(FIXTURES / "release_v1" / "federated" / PREDICTORS), Path(PREDICTORS))
    whole = Path("predictors.safetensors").read_bytes()
    threshold = whole.index(b"threshold")
    digit = next(place for place in range(threshold, len(whole)) if chr(whole[place]).isdigit())
    for place in -1, digit:
        flip("predictors.safetensors", place)
        with pytest.raises(InputError, match="damaged or changed"):
            read_models(Path(PREDICTORS))
        flip("predictors.safetensors", place)
    assert read_models(Path(PREDICTORS))


def test_a_changed_encoder_or_released_model_file_is_noticed():
    _, tensors, metadata = read_tensors(FIXTURES / "run_v1" / "encoder.safetensors")
    write_tensors(Path("encoder.safetensors"), tensors, metadata)
    flip("encoder.safetensors", -1)
    with pytest.raises(InputError, match="damaged or changed"):
        octjax.load_encoder("encoder.safetensors")
    for name in "model.safetensors", "surfaces_model.safetensors":
        flip(shutil.copy(FIXTURES / "second_release" / name, name), -1)
        with pytest.raises(InputError, match="damaged or changed"):
            octjax.predict(name, FIXTURES / "second_release" / "store")


def test_damaged_features_are_embedded_again(outlined):
    calls = []

    def embed(images):
        calls.append(len(images))
        return images[:].mean(axis=(1, 2))

    encoder = SimpleNamespace(fingerprint="means", network=SimpleNamespace(variants=()), embed=embed)
    cache = FeatureCache(outlined, "cache")
    features = cache.plain(encoder)
    assert cache.plain(encoder).tolist() == features.tolist() and len(calls) == 1
    [file] = Path("cache").iterdir()
    for place in range(0, file.stat().st_size, 3):
        flip(file, place)
        np.testing.assert_array_equal(cache.plain(encoder), features)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's list of a process's memory.")
def test_released_rows_take_no_memory_and_can_be_read_again(outlined):
    def resident_kb():
        after = Path("/proc/self/smaps").read_text().split(str(Path("store/images.npy").resolve()))[1:]
        return sum(int(re.search(r"Rss:\s+(\d+)", text)[1]) for text in after)

    before = outlined.images[:].copy()
    assert resident_kb() > 0
    release(outlined.images)
    assert resident_kb() == 0
    np.testing.assert_array_equal(outlined.images[:], before)
