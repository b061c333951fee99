"""Random sequences of changes, beside a plain manifest of what should remain."""

import shutil

import numpy as np
import pandas as pd
import pytest
from causes import refused
from PIL import Image

import octjax


def splits_tied(manifest, splits):
    """For each set of rows tied by a patient, a group or pixels, the splits of its known patients."""
    sets = []
    for row in manifest.itertuples():
        ties = {row.patient_id, row.group_id or row.patient_id, row.pixels}
        ties = ties.union(*(other for other in sets if other & ties))
        sets = [other for other in sets if not other & ties] + [ties]
    return [{splits[name] for name in ties if name in splits} for ties in sets]


@pytest.mark.parametrize("seed", range(3))
def test_nobody_moves_no_group_spans_splits_and_the_store_is_what_remains(
    seed, visits, assert_as_fresh, files
):
    rng = np.random.default_rng(seed)

    def arrivals(count, patients, earlier=None):
        ids = [f"patient-{number:02}" for number in rng.integers(patients, size=count)]
        groups = rng.choice(["", "family", "twins", "zygotes", "patient-03"], count, p=[0.8] + [0.05] * 4)
        table = visits(*ids, group_id=groups, grade=rng.choice(["mild", "severe"], count))
        table["pixels"] = table["path"]
        if earlier is not None and rng.random() < 0.5:
            copied = earlier.iloc[rng.integers(len(earlier))]
            if copied["patient_id"] != ids[0]:
                shutil.copy(copied["path"], table["path"][0])
                table.loc[0, "pixels"] = copied["pixels"]
        return table

    remains = everything = arrivals(14, 12)
    store, splits, gone = octjax.prepare(remains, "store", (8, 8), seed=seed), {}, set()
    for step, change in enumerate(rng.permutation(["add"] * 4 + ["withdraw"] * 2 + ["relabel"])):
        splits |= dict(zip(store.scans["patient_id"], store.scans["split"], strict=True))
        patient = str(rng.choice(remains["patient_id"]))
        if change == "add":
            new = arrivals(4, 14 + 3 * step, remains)
            grown = pd.concat([remains, new[~new["patient_id"].isin(gone)]], ignore_index=True)
            source = pd.concat([everything, new]) if rng.random() < 0.5 else new
            present = {name: split for name, split in splits.items() if name not in gone}
            if any(len(tied) > 1 for tied in splits_tied(grown, present)):
                before = files()
                with refused("joined-splits"):
                    octjax.prepare("store", add=source, accept="stored-scans")
                assert files() == before
                continue
            store = octjax.prepare("store", add=source, accept="stored-scans")  # Its labels may be stale.
            remains, everything = grown, pd.concat([everything, new])
        elif change == "withdraw":
            store = octjax.prepare("store", withdraw=[patient])
            remains = remains[remains["patient_id"] != patient].reset_index(drop=True)
            gone.add(patient)
        else:
            pd.DataFrame({"patient_id": [patient], "grade": f"grade {step}"}).to_csv("ehr.csv", index=False)
            store = octjax.prepare("store", labels="ehr.csv", overwrite=True)
            remains = remains.assign(
                grade=remains["grade"].mask(remains["patient_id"] == patient, f"grade {step}")
            )

        scans = store.scans
        assert scans[["path", "grade"]].to_numpy().tolist() == remains[["path", "grade"]].to_numpy().tolist()
        np.testing.assert_array_equal(store.images[..., 0], [Image.open(path) for path in remains["path"]])
        assert all(splits.get(row.patient_id, row.split) == row.split for row in scans.itertuples())
        now = dict(zip(scans["patient_id"], scans["split"], strict=True))
        assert all(len(tied) == 1 for tied in splits_tied(remains, now))
        assert scans.groupby("group_id")["split"].nunique().max() == 1
        assert not gone & set(scans["group_id"])
        assert not any(name.encode() in contents for name in gone for contents in files().values())
        assert_as_fresh(remains)
