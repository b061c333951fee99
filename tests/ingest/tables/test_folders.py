"""Folders, patterns, and volumes given as a row for each slice."""

import os
import sys
from pathlib import Path

import pandas as pd
import pytest
from causes import refused, warned

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning


def test_a_benchmark_folder_gives_splits_and_classes(picture, prepare):
    for path in ("train/anormal/1.png", "train/bAMD/2.JPG", "Validation/bAMD/3.bmp", "test/anormal/4.tif"):
        picture(f"data/{path}")
    for clutter in ("train/anormal/._1.png", "train/Thumbs.db", "README.txt"):
        Path("data", clutter).write_text("not a scan")
    Path("data/train/again").symlink_to("..")
    scans = prepare("data", patient_per_image=True).scans
    assert sorted(zip(scans["split"], scans["label"], strict=True)) == [
        ("test", "anormal"),
        ("train", "anormal"),
        ("train", "bAMD"),
        ("val", "bAMD"),
    ]


@pytest.mark.parametrize("inside", ["", "images/"])
def test_a_folder_of_class_folders_gives_labels(inside, picture, prepare):
    for path in ("AMD/1.png", "AMD/2.png", "NA/1.png", "overview.png"):
        picture(f"data/{inside}{path}")
    with warned("no-folder-label", "1 scans"):
        scans = prepare("data", patient_per_image=True).scans
    assert scans["label"].fillna("").tolist() == ["AMD", "AMD", "NA", ""]
    with pytest.raises(InputError, match="--patient-per-image"):
        prepare("data")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf_8_is_a_bad_file(picture, prepare):
    for name in (b"a.png", b"\xe9.png"):
        picture(f"data/{os.fsdecode(name)}")
    with pytest.raises(InputError, match=r"xe9\.png: has a name that is not UTF-8"):
        prepare("data", patient_per_image=True)
    assert len(prepare("data", patient_per_image=True, skip_bad=True)) == 1


def test_a_single_folder_is_no_class(picture, prepare):
    picture("data/images/1.png")
    assert "label" not in prepare("data", patient_per_image=True).scans


def test_given_splits_that_share_a_patient_are_reported_with_an_offer(picture, cli):
    for path in (
        "train/CNV/CNV-1016042-1",
        "test/CNV/CNV-1016042-2",
        "train/DME/DME-30521-1",
        "test/DME/DME-7-1",
    ):
        picture(f"oct/{path}.jpeg")
    command = "prepare oct --pattern {label}-{patient_id}-*.jpeg --size 8x8 --out"
    outcome = cli(f"{command} refused")
    assert outcome.code == 2
    assert "'1016042' (train and test)" in outcome.err and "--split 70/15/15" in outcome.err
    assert not Path("refused").exists()

    assert cli(f"{command} anew --split 70/15/15").code == 0
    scans = octjax.open_store("anew").scans
    assert scans.groupby("patient_id")["split"].nunique().to_dict() == {"1016042": 1, "30521": 1, "7": 1}
    assert sorted(scans["label"]) == ["CNV", "CNV", "DME", "DME"]

    kept = cli(f"{command} kept --split given")
    assert "warning: The given splits share patients" in kept.err
    assert sorted(octjax.open_store("kept").scans["split"]) == ["test", "test", "train", "train"]


@pytest.fixture
def trial(picture):
    for week, slices in {0: 5, 4: 5, 12: 3}.items():
        for number in range(slices):
            picture(f"trial/Prime_FULL/02-010/W{week}/OD/{number}.png")


def test_a_pattern_reads_roles_and_the_central_slices_pair(trial, prepare):
    store = prepare("trial", pattern="{patient_id}/W{week}/{eye}/{slice}")
    scans = store.scans.sort_values("day")
    assert [path.split("/", 2)[2] for path in scans["path"]] == ["W0/OD/2.png", "W4/OD/2.png", "W12/OD/1.png"]
    assert scans[["patient_id", "eye", "day"]].to_numpy().tolist() == [
        ["02-010", "R", day] for day in (0, 28, 84)
    ]
    assert octjax.inspect(store)["pairs"]["inf"] == 3


def test_each_of_a_visits_volumes_gives_its_own_centre_and_labels(picture, prepare):
    volumes = {"short": 3, "long": 7}
    table = pd.DataFrame([(f"{name}/{n}.png", n) for name in volumes for n in range(volumes[name])])
    table = table.set_axis(["path", "slice"], axis=1).assign(patient_id="1", eye="L", week=0)
    for path in table["path"]:
        picture(path)
    Path("labels.csv").write_text("patient_id,slice,fluid\n1,1,none\n1,3,much")
    scans = prepare(table, labels="labels.csv").scans
    assert scans[["path", "fluid"]].to_numpy().tolist() == [["short/1.png", "none"], ["long/3.png", "much"]]
    with refused("ambiguous-slices"):
        octjax.inspect(table.drop(columns="path"))


def test_all_slices_pair_only_with_their_like(trial):
    summary = octjax.inspect("trial", pattern="{patient_id}/W{week}/{eye}/{slice}.png", slices="all")
    assert (summary["scans"], summary["pairs"]["inf"]) == (13, 5 + 3 + 3)
    assert any("differ in their number of slices" in warning for warning in summary["warnings"])


def test_a_volume_without_slice_numbers_gets_a_warning(trial, prepare):
    with pytest.warns(OctjaxWarning, match="Up to 5 scans of one eye on one day have no slice"):
        assert len(prepare("trial", pattern="{patient_id}/W{week}/{eye}/")) == 13


def test_a_lone_slice_of_a_visit_keeps_its_position():
    table = pd.DataFrame({"patient_id": "1", "eye": "L", "week": [0, 4, 8], "slice": [3, 24, 24]})
    assert octjax.inspect(table)["pairs"]["inf"] == 1


def test_paths_that_miss_the_pattern_are_listed(trial, picture, prepare):
    picture("trial/fundus.png")
    with pytest.raises(InputError, match=r"fundus.png' does not fit the pattern .*\n1 of \d+ rows or files"):
        prepare("trial", pattern="{patient_id}/W{week}/{eye}/{slice}")
    with refused("no-scans", "trial", "Prime_FULL/02-010/W0/OD/0.png"):
        prepare("trial", pattern="{patient_id}_{eye}")


def test_a_pattern_and_a_root_apply_to_a_table(trial, prepare):
    Path("list.csv").write_text("File Path\n/Prime_FULL/02-010/W4/OD/1.png")
    store = prepare(
        "list.csv", columns={"path": "File Path"}, root="trial", pattern="{patient_id}/**/{eye}/*"
    )
    assert store.scans["eye"].tolist() == ["R"]


def test_kermany_names_give_the_ids_of_its_manifest(real_data):
    manifest = pd.read_csv(real_data / "kermany/manifest.csv")
    summary = octjax.inspect(real_data / "kermany/images", pattern="{label}-{patient_id}-*", images=False)
    assert summary["patients"] == manifest["patient_id"].nunique() == 450
    assert summary["labels"]["label"]["all"] == {"CNV": 329, "DME": 83, "DRUSEN": 167, "NORMAL": 261}
