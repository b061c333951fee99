"""Three hospitals with a store each, and the pooled store of the same scans. Ids and paths carry a marker."""

import warnings

import pandas as pd
import pytest
from safetensors.numpy import load_file

import octjax

MARKER = "zqxmarker"


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"{MARKER}-hospitals")
    table = pd.read_csv(octjax.simulate("oct", folder / MARKER, patients=75, size=(32, 40)), dtype=str)
    number = table["patient_id"].factorize()[0]
    table = table.assign(
        site=[f"site{n % 3}" for n in number],
        split=[("train", "train", "val", "val", "test")[n // 3 % 5] for n in number],
        patient_id=MARKER + table["patient_id"],
        path=f"{MARKER}/" + table["path"],
        layers_path=f"{MARKER}/" + table["layers_path"],
        sex=[("F", "M")[n // 15 % 2] for n in number],
    )
    stores = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", octjax.errors.OctjaxWarning)
        for name, rows in [("pooled", table), *table.groupby("site")]:
            rows.to_csv(folder / f"{name}.csv", index=False)
            stores[name] = octjax.prepare(folder / f"{name}.csv", folder / name, size=(32, 40))
    return stores


@pytest.fixture(scope="session")
def difference():
    """Returns the largest difference between two runs' weights."""

    def largest(one, other):
        ours, theirs = (load_file(run.path / run.ENCODER) for run in (one, other))
        assert ours.keys() == theirs.keys()
        return max(abs(ours[name] - theirs[name]).max() for name in ours)

    return largest
