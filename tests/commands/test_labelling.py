"""`select` and `audit`, on features whose classes lie in known clusters."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused
from starts import small_start

import octjax
from octjax.evaluation.labelling import chances_out_of_fold, choose, doubt_of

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
    rng, cluster = np.random.default_rng(0), np.repeat([0, 1, 2], [200, 100, 4])
    features = 4 * np.eye(3, 6)[cluster] + rng.normal(0, 0.1, (304, 6))
    assert sorted(cluster[choose(features, np.arange(304), 3, 0)]) == [0, 1, 2]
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


def test_a_patients_own_scans_do_not_vouch_for_their_label():
    patients = np.arange(20).repeat(10)
    chances = chances_out_of_fold(np.eye(20)[patients], patients % 2, patients, 0)
    assert chances[np.arange(200), patients % 2].mean() < 0.55
