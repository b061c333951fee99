"""A store's typed record and table of origins, as written today and as migrated from format 1."""

import json
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest
from causes import refused, warned

import octjax
from octjax.storage.store_record import SkippedRow

FIXTURES = Path(__file__).parents[1] / "fixtures"


def volume(picture, patient, day, slices):
    table = pd.DataFrame({"patient_id": patient, "day": day, "slice": slices})
    table["path"] = [f"{patient}-{day}-{number}.png" for number in slices]
    for path in table["path"]:
        picture(path)
    return table


def test_the_record_and_the_history_are_their_files_as_dicts(clinic):
    Path("scans/0.png").unlink()
    octjax.prepare(clinic, "store", (8, 8), skip_bad=True, pixel_range=(0, 255))
    store = octjax.prepare("store", withdraw="120")
    assert store.record == json.loads(Path("store/store.json").read_bytes())
    assert store.history == json.loads(Path("store/history.json").read_bytes())
    assert store.recorded.options.pixel_range == (0, 255) and len(store.recorded.withdrawn.ids) == 1
    assert store.recorded.skipped == (SkippedRow(store.record["skipped"][0], "007"),)


@pytest.mark.parametrize("name", ["store_v1", "release_v1/store", "second_release/store"])
def test_nothing_that_a_release_recorded_is_lost(name):
    written = json.loads((FIXTURES / name / "store.json").read_bytes())
    store = octjax.open_store(FIXTURES / name)
    read, record = written.pop("read_at", None), store.record
    for key in written.keys() - {"centres"}:
        found = record[key]
        assert written[key] == ({x: found[x] for x in written[key]} if isinstance(found, dict) else found)
    assert store.origins["source_path"].equals(store.scans["path"])
    if read:
        assert store.origins["read_at"].value_counts().to_dict() == {x["time"]: x["rows"] for x in read}


def test_a_record_that_has_lost_its_withdrawals_is_damaged(clinic):
    octjax.prepare(clinic, "store", (8, 8))
    text = json.dumps(octjax.prepare("store", withdraw="120").record)
    Path("store/store.json").write_text(text.replace('"withdrawn"', '"withdrawm"'))
    with refused("damaged-store", "store.json is"):
        octjax.open_store("store")


def test_origins_follow_their_scans(picture):
    sources = {"north": volume(picture, "a", 0, range(3)), "south": volume(picture, "b", 0, [4])}
    octjax.prepare(sources, "store", (8, 8))
    between = time.time()
    octjax.prepare("store", add={"south": volume(picture, "c", 0, range(5))})
    store = octjax.prepare("store", withdraw="a")
    assert store.scans["path"].tolist() == ["south:b-0-4.png", "south:c-0-2.png"]
    assert store.origins["source_path"].tolist() == ["b-0-4.png", "c-0-2.png"]
    assert store.origins["central"].tolist() == (store.origins["read_at"] > between).tolist() == [False, True]


def test_a_lone_slice_is_not_taken_for_the_centre_of_a_later_volume(picture, prepare):
    first = pd.concat([volume(picture, "a", 0, range(3)), volume(picture, "b", 0, [4])])
    later = volume(picture, "b", 9, range(3))
    grown, fresh = octjax.prepare(prepare(first), add=later), prepare(pd.concat([first, later]))
    assert grown.scans["slice"].tolist() == fresh.scans["slice"].tolist() == [1, 4, 1]


def test_the_centres_of_format_1_are_found_beside_a_slice_with_a_mask(picture, prepare):
    first = volume(picture, "a", 0, range(7))
    picture("mask.png", picture("mask.png") // 128)
    made = prepare(first.assign(mask_path=["mask.png", *[None] * 6]))
    old = shutil.copytree(made.path, Path("old"), ignore=shutil.ignore_patterns("origins.*", "checksums.*"))
    (old / "store.json").write_text(json.dumps(made.record | {"format_version": 1, "centres": True}))
    assert octjax.open_store(old).origins["central"].tolist() == [False, True]
    assert octjax.prepare(old, add=volume(picture, "a", 9, range(5))).scans["slice"].tolist() == [0, 2, 2]


def test_a_label_called_protocol_in_a_store_of_the_first_release_stays_a_label(picture):
    before = octjax.open_store(shutil.copytree(FIXTURES / "release_v1/store", "store"))
    scans = pd.read_parquet("store/scans.parquet")
    scans.assign(protocol=scans["path"]).to_parquet("store/scans.parquet")
    store = octjax.open_store("store")
    assert store.fingerprint == before.fingerprint and store.scans["protocol"].equals(scans["path"])
    assert octjax.inspect(store)["pairs"] == octjax.inspect(before)["pairs"]
    assert octjax.inspect(store)["pairs"]["inf"] > 0

    Path("ehr.csv").write_text(f"path,protocol\n{scans['path'][0]},monthly")
    store = octjax.prepare("store", labels="ehr.csv", overwrite=True)
    assert store.fingerprint == before.fingerprint and store.scans["protocol"][0] == "monthly"
    store = octjax.prepare("store", withdraw=scans["patient_id"].iloc[-1])
    assert "protocol" in octjax.inspect(store)["labels"] and store.scans["protocol"][0] == "monthly"

    picture("new.png")
    with warned("cohort", 'label "protocol"'):
        store = octjax.prepare("store", add=pd.DataFrame({"path": ["new.png"], "patient_id": "newcomer"}))
    assert "protocol" not in octjax.inspect(store)["labels"] and store.scans["protocol"][0] == "monthly"
