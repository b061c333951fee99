"""`select` and `audit`, on features whose classes lie in known clusters."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused
from starts import small_start

import octjax
from octjax.evaluation.labelling import audit_folds, chances_out_of_fold, choose, doubt_of
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels, resolve

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")


@pytest.fixture
def stages(store, monkeypatch):
    """Gives each scan features that show its stage and its age."""
    stage, rng = store.scans["stage"].fillna("late"), np.random.default_rng(0)
    features = np.column_stack([5 * pd.get_dummies(stage), store.scans["age"] / 10]).astype("f")
    features += rng.normal(0, 0.1, features.shape)
    monkeypatch.setattr("octjax.inference.feature_cache.FeatureCache.plain", lambda *_: features)
    return stage


def test_the_choice_reaches_a_rare_cluster_and_takes_no_patient_twice():
    rng, cluster = np.random.default_rng(0), np.repeat([0, 1, 2, 3], [200, 60, 40, 4])
    features = 4 * np.eye(4, 6)[cluster] + rng.normal(0, 0.1, (304, 6))
    # The centre that is held back goes to the heaviest cluster.
    assert sorted(cluster[choose(features, np.arange(304), 5, 0)]) == [0, 0, 1, 2, 3]
    assert len(set(choose(features, np.arange(304) % 10, 10, 0) % 10)) == 10


def test_doubt_is_greatest_between_the_labelled_classes_or_far_from_any_label():
    features = np.array([[1, 0], [0.7, 0.7], [0, 1]])
    assert doubt_of(features, features[::2], np.arange(2)).argmax() == 1
    assert doubt_of(features, features[:1], None).argmax() == 2


def test_a_filled_sheet_joins_the_store_and_the_next_passes_its_patients_over(store, stages, cli, tmp_path):
    done = cli(
        f"select --encoder {small_start()} --data {store.path} --count 6 --label grade --out {tmp_path}/a"
    )
    sheet = pd.read_csv(tmp_path / "a/sheet.csv")
    assert done.code == 0 and (tmp_path / "a/index.html").read_text("utf-8").count("<img") == 12
    assert sheet["purpose"].value_counts().to_dict() == {"train": 6, "val": 3, "test": 3}
    rows = pd.Index(store.scans["path"]).get_indexer(sheet["path"])
    assert list(store.scans["split"][rows]) == list(sheet["purpose"]) and sheet["patient_id"].is_unique
    assert set(stages[rows[sheet["purpose"] == "train"]]) == set(stages)

    sheet.assign(grade=stages[rows].to_numpy()).to_csv(tmp_path / "a/sheet.csv", index=False)
    manifest = store.path.parent / "scans/manifest.csv"
    copy = octjax.prepare(manifest, tmp_path / "store", (8, 8), splits_from=store.path)
    copy = octjax.prepare(copy.path, labels=tmp_path / "a/sheet.csv")
    assert sorted(np.flatnonzero(copy.scans["grade"].notna())) == sorted(rows)
    following = octjax.select(small_start(), copy, tmp_path / "b", count=4, label="grade")
    assert len(following) == 8 and not following["patient_id"].isin(sheet["patient_id"]).any()
    more = octjax.select(small_start(), copy, tmp_path / "more", count=0, random=2, label="grade")
    assert sorted(more["purpose"]) == ["test", "test", "val", "val"]

    # The command on the page of `audit` stores a correction, and nothing else.
    doubts = octjax.audit(small_start(), copy, tmp_path / "doubts", label="stage")
    doubts.assign(stage=["mended", *[None] * (len(doubts) - 1)]).to_csv(
        tmp_path / "doubts/sheet.csv", index=False
    )
    assert (
        cli(
            re.findall("octjax (prepare .*)</p>", (tmp_path / "doubts/index.html").read_text("utf-8"))[0]
        ).code
        == 0
    )
    mended = copy.scans.assign(
        stage=copy.scans["stage"].mask(copy.scans["path"] == doubts["path"][0], "mended")
    )
    pd.testing.assert_frame_equal(octjax.open_store(copy.path).scans, mended)
    with refused("out-taken"):
        octjax.select(small_start(), store, tmp_path / "a", count=6)
    with refused("few-patients", "--count"):
        octjax.select(small_start(), store, tmp_path / "c", count=500)


def test_planted_errors_of_classes_and_of_measurements_come_first(store, stages, tmp_path):
    wrong, marked = np.arange(5, len(store), 60), stages.replace("late", "<b>late")
    spoilt = marked.mask(marked.index.isin(wrong), marked.map({"healthy": "early"}).fillna("healthy"))
    ages = store.scans["age"] + 60 * store.scans.index.isin(wrong)
    store = replace(store, scans=store.scans.assign(stage=spoilt, age=ages))
    sheet = octjax.audit(small_start(), store, tmp_path / "stage", label="stage")[: len(wrong)]
    assert dict(zip(sheet["path"], sheet["suggested"], strict=True)) == dict(
        zip(store.scans["path"][wrong], marked[wrong], strict=True)
    )
    assert "<b>" not in (tmp_path / "stage/index.html").read_text("utf-8")
    sheet = octjax.audit(small_start(), store, tmp_path / "age", label="age")
    assert set(sheet["path"][: len(wrong)]) == set(store.scans["path"][wrong])
    with refused("no-audit"):
        octjax.audit(small_start(), store, tmp_path / "time", label="conversion_date@time")
    with refused("no-audit", "Audit age."):
        octjax.audit(small_start(), store, tmp_path / "cut", label="age>=70")


def test_a_scan_that_the_grader_left_blank_does_not_come_again(store, stages, tmp_path):
    first = octjax.select(small_start(), store, tmp_path / "a", count=4, label="grade")
    marks = store.scans["path"].map(first.set_index("path")["purpose"])
    store = replace(store, scans=store.scans.assign(purpose=marks, grade=np.nan))
    again = octjax.select(small_start(), store, tmp_path / "b", count=4, label="grade")
    assert len(again) == 8 and not again["path"].isin(first["path"]).any()


def test_a_patients_own_scans_do_not_vouch_for_their_label(store):
    patients, codes = store.scans["group_id"].factorize()[0], store.scans["group_id"].factorize()[0] % 2
    store = replace(store, scans=store.scans.assign(coin=np.array(["heads", "tails"])[codes]))
    labels, rows = read_labels(resolve(Task.parse("coin"), store), store), np.arange(len(store))
    chances = chances_out_of_fold(
        3 * np.eye(40)[patients], codes, audit_folds(labels, store.scans, rows, 0), patients
    )
    assert chances[rows, codes].mean() < 0.55


@pytest.mark.parametrize("alike", [True, False])
def test_an_eyes_other_scans_have_a_say_only_if_its_scans_share_their_class(alike):
    rng, eyes = np.random.default_rng(0), np.arange(400) // 4
    classes = eyes % 2 if alike else (np.arange(400) % 4 == eyes % 4).astype(int) ^ (eyes % 2)
    features = 2.0 * classes[:, None] + rng.normal(0, 1 if alike else 0.5, (400, 1))
    folds = [(np.flatnonzero(eyes % 5 != k), np.flatnonzero(eyes % 5 == k)) for k in range(5)] * 2
    pooled, alone = (chances_out_of_fold(features, classes, folds, x) for x in (eyes, np.arange(400)))
    errors = [(chances.argmax(axis=1) != classes).sum() for chances in (pooled, alone)]
    assert errors[0] < errors[1] / 2 if alike else errors[0] == errors[1]


def test_a_sheet_labels_only_the_slice_that_was_shown(tmp_path, monkeypatch):
    volumes = np.random.default_rng(0).integers(0, 255, (8, 5, 16, 16), np.uint8)
    for number, volume in enumerate(volumes):
        np.save(tmp_path / f"{number}.npy", volume)
    pd.DataFrame({"path": [f"{n}.npy" for n in range(8)], "patient_id": list("abcdefgh")}).to_csv(
        tmp_path / "manifest.csv", index=False
    )
    store = octjax.prepare(tmp_path / "manifest.csv", tmp_path / "store", (16, 16), slices="all")
    features = volumes.reshape(40, -1).astype("f")
    monkeypatch.setattr("octjax.inference.feature_cache.FeatureCache.plain", lambda *_: features)
    sheet = octjax.select(small_start(), store, tmp_path / "out", count=2).assign(label="fluid")
    sheet.to_csv(tmp_path / "out/sheet.csv", index=False)
    labelled = octjax.prepare(store.path, labels=tmp_path / "out/sheet.csv").scans.dropna(subset="label")
    assert sorted(labelled[["path", "slice"]].values.tolist()) == sorted(
        sheet[["path", "slice"]].values.tolist()
    )
