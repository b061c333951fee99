"""`--slices central`, where a volume has a row for each slice."""

import numpy as np
import pandas as pd
import pytest

import octjax


@pytest.fixture
def volumes(picture):
    """Returns the manifest of one eye's volumes, each given as (day, protocol, number of slices)."""

    def write(*listed):
        rows = [(day, protocol, number) for day, protocol, count in listed for number in range(count)]
        table = pd.DataFrame(rows, columns=["day", "protocol", "slice"]).assign(patient_id="a", eye="L")
        table["path"] = [f"{number}.png" for number in table.index]
        for path in table["path"]:
            picture(path)
        return table

    return write


def test_rows_with_masks_or_layers_are_kept(volumes, picture, prepare):
    table = volumes((0, None, 5))
    mask = picture("mask.png", np.eye(8, dtype=np.uint8))
    np.save("layers.npy", np.full((1, 8), 3.0))
    table.loc[0, "mask_path"], table.loc[4, "layers_path"] = "mask.png", "layers.npy"
    store = prepare(table)
    assert store.scans["slice"].tolist() == [0, 2, 4]
    np.testing.assert_array_equal(store.masks[0], mask)
    np.testing.assert_array_equal(store.layers[2], np.full((1, 8), 3.0))


def test_a_kept_slice_does_not_pair_with_a_centre_of_its_number(volumes, picture, prepare):
    table = volumes((0, None, 3), (90, None, 7))
    picture("mask.png", np.eye(8, dtype=np.uint8))
    table.loc[4, "mask_path"] = "mask.png"  # Slice 1 of seven, and the first volume's centre is 1.
    store = prepare(table)
    first, kept, second = store.scans["slice"]
    assert first == second != kept and octjax.inspect(store)["pairs"]["inf"] == 1
    assert store.scans["source_slice"].fillna(store.scans["slice"]).tolist() == [1, 1, 3]


def test_each_protocol_of_a_visit_has_its_own_centre(volumes, prepare):
    assert prepare(volumes((0, "macula", 3), (0, "disc", 5))).scans["path"].tolist() == ["1.png", "5.png"]


def test_prepare_counts_the_slices_that_it_leaves_out(volumes, prepare, caplog):
    np.save("cube.npy", np.random.default_rng(0).integers(256, size=(9, 8, 8), dtype=np.uint8))
    cube = pd.DataFrame({"path": ["cube.npy"], "patient_id": "b", "eye": "L", "day": 0})
    with caplog.at_level("INFO", "octjax"):
        prepare(pd.concat([volumes((0, None, 5), (90, None, 3)), cube], ignore_index=True))
    assert "of 3 volumes, and leaving out 14 slices" in caplog.text
