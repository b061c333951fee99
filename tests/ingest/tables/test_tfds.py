"""TFDS in both directions, with TensorFlow and the network out of reach."""

import importlib.util
import io
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused
from PIL import Image

import octjax
from octjax import InputError
from octjax.ingest.tables.tfds import import_tfds


@pytest.fixture
def tfds(monkeypatch, tmp_path):
    if importlib.util.find_spec("tensorflow_datasets") is None:
        pytest.skip("needs the tfds extra")
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("tests have no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "datasets"))
    yield import_tfds()
    assert not attempts and "tensorflow" not in sys.modules


@pytest.fixture
def store(clinic, picture, prepare):
    picture("mask.png", np.eye(8, dtype=np.uint8) * 2)
    np.save("layers.npy", np.array([[1.25] * 7 + [np.nan]]))
    clinic.loc[1, ["mask_path", "layers_path"]] = "mask.png", "layers.npy"
    return prepare(
        clinic.assign(visit=range(8), treated=True), source_spacing_um=(3.9, 11.7), cohort="Macula 1"
    )


def test_tfds_and_grain_read_an_export_unchanged(tfds, store, cli):
    import grain

    assert cli(f"export {store.path} --out dataset").code == 0
    builder = tfds.builder_from_directory("dataset")
    rows = []
    for split in ("train", "val", "test"):
        for example in grain.MapDataset.source(builder.as_data_source(split=split)):
            rows.append(row := example["store_row"])
            scan = store.scans.loc[row]
            np.testing.assert_array_equal(example["image"], store.images[row], strict=True)
            np.testing.assert_array_equal(example["mask"][..., 0], store.masks[row])
            np.testing.assert_array_equal(example["layers"], store.layers[row])
            for name in ("day", "logmar", "visit", "treated"):
                np.testing.assert_array_equal(example[name], scan[name])
            assert (example["patient_id"].decode(), split) == (scan["patient_id"], scan["split"])
    assert sorted(rows) == list(range(8))


def test_an_export_prepares_to_the_same_store(tfds, store, prepare):
    octjax.export(store, "dataset")
    again = prepare("tfds:dataset")
    assert (again.fingerprint, again.cohort, again.record["time"]) == (store.fingerprint, "Macula 1", "date")
    pd.testing.assert_frame_equal(again.scans, store.scans, check_like=True)
    for kind in ("images", "masks", "layers"):
        np.testing.assert_array_equal(getattr(again, kind), getattr(store, kind))


def test_an_export_replaces_only_an_export_and_only_if_asked(tfds, store):
    octjax.export(store, "dataset")
    with pytest.raises(InputError, match="--overwrite"):
        octjax.export(store, "dataset")
    assert octjax.export(store, "dataset", overwrite=True) == Path("dataset")
    with refused("out-taken", "a dataset"):
        octjax.export(store, store.path, overwrite=True)


def test_a_local_dataset_is_found_by_name(tfds, prepare):
    photographs = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)

    class Retinas(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "retinas", tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "photo": tfds.features.Image(),
                "grade": tfds.features.ClassLabel(names=["healthy", "sick"]),
                "name": tfds.features.Text(),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {
                split: self._generate_examples(row)
                for row, split in enumerate(["train", "validation", "test"])
            }

        def _generate_examples(self, row):
            Image.fromarray(photographs[row]).save(file := io.BytesIO(), "PNG")
            yield row, {"photo": file.getvalue(), "grade": row - 1, "name": f"00{row}"}

    Retinas(file_format="array_record").download_and_prepare()
    store = prepare("tfds:retinas", columns={"patient_id": "name"})
    scans = store.scans[["patient_id", "split", "grade"]].fillna("")
    assert scans.to_numpy().tolist() == [
        ["000", "train", ""],
        ["001", "val", "healthy"],
        ["002", "test", "sick"],
    ]
    np.testing.assert_array_equal(store.images, photographs)
    with refused("not-found", "tfds build"):
        prepare("tfds:absent")


def test_a_missing_extra_names_its_install_command(monkeypatch, prepare):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"pip install '\.\[tfds\]'"):
        prepare("tfds:retinas")
