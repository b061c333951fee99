"""A cohort that grows, and a check that a changed store is the one that its scans would make."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import octjax


@pytest.fixture(autouse=True)
def _a_cache_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _little_work(monkeypatch, request):
    if "slow_to_try" not in request.node.name:
        monkeypatch.setattr("octjax.ingest.update.blocklist.WORK", 2)


@pytest.fixture
def visits(picture):
    """Writes a new scan of each patient, on a day of its own, and returns their manifest."""
    numbers = itertools.count()

    def write(*patients, **columns):
        days = [next(numbers) for _ in patients]
        table = pd.DataFrame({"path": [f"{day}.png" for day in days], "patient_id": patients, "day": days})
        for path in table["path"]:
            picture(path)
        return table.assign(eye="L", **columns)

    return write


@pytest.fixture
def trio(visits):
    """The manifest of the folder `store`, which has a patient in each split."""
    table = visits("anna", "bert", "cleo", split=["train", "val", "test"], grade=[1, 2, 3])
    octjax.prepare(table, "store", (8, 8))
    return table


@pytest.fixture
def files():
    """The bytes of every file below a folder."""
    return lambda folder="store": {
        file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


@pytest.fixture
def assert_as_fresh(prepare):
    def check(manifest, path="store", **options):
        store = octjax.open_store(path)
        fresh = prepare(manifest, splits_from=path, **options)
        pd.testing.assert_frame_equal(store.scans, fresh.scans, check_dtype=False, check_like=True)
        assert (store.fingerprint, store.record["time"]) == (fresh.fingerprint, fresh.record["time"])
        for kind in ("images", "masks", "layers"):
            assert (store.path / f"{kind}.npy").exists() == (getattr(fresh, kind) is not None)
            if getattr(fresh, kind) is not None:
                np.testing.assert_array_equal(np.load(store.path / f"{kind}.npy"), getattr(fresh, kind))

    return check
