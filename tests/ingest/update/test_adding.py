"""`prepare STORE --add`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused
from PIL import Image

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest import formats
from octjax.storage.splits import deal_newcomers

FIXTURES = Path(__file__).parents[2] / "fixtures"


def add(source, **options):
    return octjax.prepare("store", add=source, **options)


@pytest.fixture
def decoded(monkeypatch):
    names, read = [], formats.read
    monkeypatch.setattr(
        formats, "read", lambda path, *rest, **named: (names.append(path.name), read(path, *rest, **named))[1]
    )
    return names


def test_the_whole_manifest_adds_and_decodes_only_what_is_new(visits, cli, decoded, files):
    first, later = visits("a", "b", "c"), visits("c", "d")
    first.rename(columns={"eye": "Side"}).to_csv("all.csv", index=False)
    before = octjax.prepare("all.csv", "store", (4, 6), columns={"eye": "Side"}).scans
    pd.concat([later, first]).rename(columns={"eye": "Side"}).to_csv("all.csv", index=False)
    Path("0.png").unlink()  # It has been archived.
    decoded.clear()
    outcome = cli("prepare store --add all.csv")
    assert outcome.code == 0 and "3 of the 5 scans listed are in the store already" in outcome.err
    store = octjax.open_store("store")
    assert sorted(decoded) == ["3.png", "4.png"] and store.images.shape == (5, 4, 6, 1)
    pd.testing.assert_frame_equal(store.scans[:3], before)
    assert store.scans["split"][3] == before["split"][2] and set(store.scans["eye"]) == {"L"}
    assert [change["change"] for change in store.history] == ["Added 2 scans, of 1 new and 1 known patients."]
    unchanged = files()
    assert cli("prepare store --add all.csv").code == 0 and files() == unchanged


def test_moved_files_are_not_added_again(trio, files):
    Path("moved").mkdir()
    for path in trio["path"]:
        shutil.copy(path, "moved")
    before = files()
    add(trio, root="moved")
    add(trio.assign(path="moved/" + trio["path"]))
    with pytest.raises(InputError, match=r"3 scans are stored with another eye.*--accept stored-scans"):
        add(trio.assign(eye="R"))
    with pytest.raises(InputError, match="new mask_path for 3 stored scans"):
        add(trio.assign(mask_path="0.png"))
    add(trio.assign(eye="R", mask_path="0.png"), accept="stored-scans")
    with refused("other-patient", "'2.png' ('cleo', not 'clea')"):
        add(trio.replace("cleo", "clea"))
    assert files() == before


@pytest.mark.parametrize("options", [{"patient_per_image": True}, {"pattern": "{patient_id}.png"}])
def test_each_months_folder_may_use_the_same_names(options, picture):
    pixels = [picture(f"{month}/1.png") for month in ("jan", "feb")]
    octjax.prepare("jan", "store", (8, 8), **options)
    for month in ("feb", "jan", "feb"):
        store = add(month)
    assert store.scans["path"].tolist() == ["1.png", "feb:1.png"]
    assert store.scans["patient_id"].nunique() == (1 if "pattern" in options else 2)
    np.testing.assert_array_equal(store.images[..., 0], pixels)


def test_a_file_that_was_written_over_stops_the_adding(trio, picture, visits):
    picture("0.png")
    os.utime("0.png", (1, 1))  # as a copy that keeps its original's time
    octjax.prepare("store", withdraw="bert")
    add(visits("dora"))
    for count in (4, 5):
        with pytest.raises(InputError, match=r"1 files have changed since they were stored \(0.png\)"):
            add(source := pd.concat([trio, visits("dora")]))
        assert len(add(source, accept="stored-scans")) == count


def test_one_of_several_sites_grows(visits, assert_as_fresh):
    north, south, later = visits("1", "2"), visits("1"), visits("1")
    octjax.prepare({"north": north, "south": south}, "store", (8, 8), patient_ids="per-site")
    with refused("no-site", "`site`"):
        add(later)
    add({"south": pd.concat([south, later])})
    assert_as_fresh({"north": north, "south": pd.concat([south, later])})


def test_a_scan_that_would_join_two_splits_is_refused_by_name(trio, visits, files):
    before, copy = files(), visits("cleo", "cleo")
    shutil.copy("0.png", "4.png")
    message = (
        r"split:\n'4.png' \(patient 'cleo'\): the same pixels, '0.png', are in train, "
        r"and its patient is in test.\nRemove"
    )
    with pytest.raises(InputError, match=message):
        add(copy)
    with pytest.raises(InputError, match="its group 'anna' is in train"):
        add(visits("dora", "dora", group_id=["anna", "bert"]))
    with pytest.raises(InputError, match="the source puts it in train, and its patient is in test"):
        add(visits("cleo", split="train"))
    with refused("joined-splits"):
        add(trio.assign(group_id="sisters"))
    assert files() == before
    assert add(copy.assign(patient_id="dora")).scans["split"][3:].tolist() == ["train", "train"]


def test_a_group_is_known_by_all_its_names(visits):
    table = visits("a", "a", "b", group_id=["first", "second", ""], split=["test", "test", "train"])
    octjax.prepare(table, "store", (8, 8))
    added = add(visits("c", group_id="second"), split="100/0/0").scans.iloc[-1]
    assert (added["group_id"], added["split"]) == ("first", "test")


def test_splits_that_were_allowed_to_share_a_patient_still_grow(visits):
    octjax.prepare(visits("a", "a", "b", split=["train", "test", "val"]), "store", (8, 8), split="given")
    with refused("joined-splits"):
        add(visits("a"))
    assert add(visits("a", "b", split=["test", None])).scans["split"][3:].tolist() == ["test", "val"]


@pytest.mark.parametrize("given", [False, True])
def test_new_patients_keep_the_shares(given, visits):
    table = visits(*"abcd", split=["train", "val", "test", "test"])
    octjax.prepare(table, "store", (8, 8), split=None if given else "25/25/50")
    counts = add(visits(*"efghijkl")).scans["split"].value_counts()
    assert counts.to_dict() == {"train": 3, "val": 3, "test": 6}


def test_patients_who_come_one_by_one_are_in_proportion_in_each_site_and_class():
    patient = np.random.default_rng(0).permutation(120)
    scans = pd.DataFrame(
        {"patient_id": patient, "group_id": patient, "site": patient % 2, "plus": patient < 40}
    )
    scans["split"] = pd.Series(dtype="str")
    for count in [*range(1, 11), 60, 120]:
        scans.loc[: count - 1, "split"] = deal_newcomers(scans[:count], (50, 20, 30), ["plus"], 0)
    counts = pd.crosstab([scans["site"], scans["plus"]], scans["split"])[["train", "val", "test"]]
    np.testing.assert_allclose(counts, np.outer(counts.sum(axis=1), [0.5, 0.2, 0.3]), atol=1)
    assert counts.sum().tolist() == [60, 24, 36]


def test_ids_that_look_alike_are_not_taken_for_new_patients(visits):
    octjax.prepare(visits("007", site="north", split="test"), "store", (8, 8))
    with refused("similar-ids", "'7' and '007'", "--similar-ids"):
        add(visits("7"))
    with refused("ids-per-site", "'007' ('north' and 'south')", "--patient-ids global"):
        add(visits("007", site="south"))
    assert set(add(visits("7"), similar_ids="same").scans["patient_id"]) == {"007"}


def test_labels_may_be_new_missing_or_corrected(trio, visits):
    later = visits("dora", note="1.50")
    with pytest.warns(OctjaxWarning) as caught:
        add(pd.concat([later, visits("emil", note="n.d.")]))
    assert {'The 2 new scans have no "grade"', 'The 3 earlier scans have no "note"'} <= {
        str(warning.message).replace(",", ".").partition(".")[0] for warning in caught
    }
    assert add(visits("finn", note=1.5)).scans["note"][3:].tolist() == ["1.50", "n.d.", "1.50"]
    with pytest.raises(InputError, match=r'"grade" holds numbers.*\'mild\' \(DataFrame 1, row'):
        add(visits("gus", grade="mild"))

    corrected = pd.concat([trio.assign(grade=[1, 2, 9]), later.assign(grade=4)])
    with pytest.raises(InputError, match=r'another "grade" for 1 stored scans.*--overwrite'):
        add(corrected)
    assert add(corrected, accept="stored-scans").scans["grade"][:4].tolist() == [1, 2, 3, 4]
    store = add(corrected, overwrite=True)
    assert store.scans["grade"][:4].tolist() == [1, 2, 9, 4]
    assert [change["change"] for change in store.history[-2:]] == [
        'Changed the labels "grade" (1 filled in).',
        'Changed the labels "grade" (1 corrected).',
    ]


def test_masks_and_layers_may_come_and_go(trio, visits, picture, assert_as_fresh):
    picture("mask.png", np.eye(8, dtype=np.uint8))
    np.save("two.npy", np.ones((2, 8)))
    np.save("three.npy", np.ones((3, 8)))
    drawn = {"mask_path": "mask.png", "layers_path": "two.npy"}
    batches = [visits("dora", **drawn), visits("emil"), visits("dora", **drawn)]
    for batch in batches:
        add(batch)
    with pytest.raises(InputError, match="have 3 surfaces, and those of store have 2"):
        add(visits("finn", layers_path="three.npy"))
    assert_as_fresh(pd.concat([trio, *batches]))
    octjax.prepare("store", withdraw="dora")
    assert_as_fresh(pd.concat([trio, batches[1]]))


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_comes_into_a_grey_store_only_as_the_user_says(
    channels, trio, visits, picture, assert_as_fresh
):
    colour, grey = visits("dora"), visits("emil")
    picture("3.png", np.random.default_rng(1).integers(256, size=(8, 8, 3), dtype=np.uint8))
    with refused("colour-scans", "1 new", "(3.png)", "--channels 1"):
        add(colour)
    add(colour, channels=channels)
    add(grey)
    assert_as_fresh(pd.concat([trio, colour, grey]), channels=channels)


def test_time_must_be_of_the_stores_kind(trio, visits):
    with pytest.raises(InputError, match="has time since baseline, and the new scans have calendar dates"):
        add(visits("dora").drop(columns="day").assign(date="2021-04-03"))
    store = add(visits("anna").drop(columns="day").assign(week=2))
    assert (store.scans["day"][3], store.record["time"]) == (14, "day")


def test_the_centres_of_an_eye_keep_one_slice_number(visits, assert_as_fresh):
    volumes = [visits(*"a" * count, slice=range(count), day=count) for count in (5, 7, 3)]
    octjax.prepare(volumes[0], "store", (8, 8))
    assert add(volumes[1]).scans["slice"].tolist() == [2, 2]
    assert add(volumes[2]).scans["slice"].tolist() == [1, 1, 1]
    assert_as_fresh(pd.concat(volumes))


def test_stored_scans_can_get_the_protocol_that_new_ones_have(trio, visits, assert_as_fresh):
    later = visits("anna", protocol="macula")
    with pytest.warns(OctjaxWarning, match="1 patients have scans with a protocol and scans without"):
        add(later)
    assert add(trio.assign(protocol="macula")).history[-1]["change"] == "Filled in the protocol of 3 scans."
    assert_as_fresh(pd.concat([trio.assign(protocol="macula"), later]))


def test_a_folder_of_volumes_grows_past_blank_slices_and_archived_files(assert_as_fresh):
    def write(patient, day):
        volume = np.random.default_rng([ord(patient), day]).integers(256, size=(3, 8, 8), dtype=np.uint8)
        first, *others = map(Image.fromarray, volume * np.array([0, 1, 1], np.uint8)[:, None, None])
        first.save(path := f"{patient}{day}.tif", save_all=True, append_images=others)
        return {"path": path, "patient_id": patient, "day": day}

    table = pd.DataFrame([write("a", 0), write("b", 0), write("a", 9)])
    octjax.prepare(table[:2], "store", (8, 8), slices="all")
    Path("b0.tif").rename("archived")
    assert add(table).scans["frame"].tolist() == [1, 2] * 3
    Path("archived").rename("b0.tif")
    assert_as_fresh(table, slices="all")


def test_bad_new_rows_stop_it_unless_skipped(trio, visits):
    table = pd.concat([trio, visits("dora", "emil")])
    Path("3.png").unlink()
    with pytest.raises(InputError, match=r"'3\.png' is missing"):
        add(table)
    store = add(table, skip_bad=True)
    assert store.scans["patient_id"].iloc[-1] == "emil" and len(store.record["skipped"]) == 1
    assert len(add(table, skip_bad=True)) == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("store --add new.csv --size 4x4", r"has --size (8, 8)"),
        ("store --add new.csv --patient-ids per-site", "would change the ids"),
        ("store --add new.csv --out other", "changed in place"),
        ("store --add new.csv --withdraw anna", "by itself"),
        ("store --add store", "not a store"),
        ("new.csv --add new.csv", "new.csv is not one"),
    ],
)
def test_what_cannot_be_done_is_explained(line, message, trio, visits, cli):
    visits("dora").to_csv("new.csv", index=False)
    outcome = cli(f"prepare {line}")
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize("name", ["store_v1", "release_v1/store"])
def test_a_store_of_the_release_grows_and_shrinks_back(name, visits):
    shutil.copytree(FIXTURES / name, "store")
    before = octjax.open_store(FIXTURES / name)
    known = before.scans.iloc[-1]
    new = visits(known["patient_id"], "newcomer", site=known["site"]).drop(columns="day")
    scans = add(new).scans
    pd.testing.assert_frame_equal(scans[list(before.scans)][:-2], before.scans, check_dtype=False)
    assert scans["source_hash"].notna().tolist() == [False] * len(before) + [True] * 2
    assert scans["split"].iloc[-2] == known["split"]

    store = octjax.prepare("store", withdraw=["newcomer", known["patient_id"]])
    stays = (before.scans["patient_id"] != known["patient_id"]).to_numpy()
    left = store.scans.drop(columns="source_hash")
    pd.testing.assert_frame_equal(left, before.scans[stays].reset_index(drop=True), check_dtype=False)
    for kind in before.record["shapes"]:
        np.testing.assert_array_equal(getattr(store, kind), getattr(before, kind)[stays])
