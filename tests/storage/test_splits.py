import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from octjax import InputError
from octjax.data.pairs import LaterVisit, SameEye
from octjax.data.partners import PartnerIndex
from octjax.errors import OctjaxWarning
from octjax.ingest.options import Options
from octjax.ingest.tables.read import read_sources
from octjax.ingest.update.add import finish_table


def table_of(manifest, **options):
    """The table of a store, with the column `pixels` standing in for images."""
    options = Options(**options)
    scans = read_sources(manifest, options, Path(), need_paths=False).scans
    return finish_table(scans.rename(columns={"pixels": "pixel_hash"}), options)


def random_cohort(seed, rows=150):
    rng = np.random.default_rng(seed)
    patient = rng.integers(60, size=rows)
    return pd.DataFrame(
        {
            "path": [f"{row}.png" for row in range(rows)],
            "patient_id": patient,
            "site": np.array(["north", "south"])[patient % 2],
            "eye": rng.choice(["L", "R", ""], rows, p=[0.7, 0.2, 0.1]),
            "day": rng.choice([0, 5, 90, 400, np.nan], rows),
            "slice": rng.choice([1, 2], rows, p=[0.8, 0.2]),
            "group_id": np.where(rng.random(rows) < 0.08, rng.choice(["a", "b", "c", "d"], rows), ""),
            "pixels": [f"h{number}" for number in rng.integers(15 * rows, size=rows)],
            "grade": rng.choice(["mild", "severe", ""], rows),
            "acuity": rng.normal(70, 10, rows),
        }
    )


def pairs_by_path(scans, rule):
    first, second = PartnerIndex(scans, rule).partners(np.arange(len(scans)))
    return set(zip(scans["path"][first], scans["path"][second], strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_splits_never_share_a_group_and_row_order_changes_nothing(seed):
    cohort = random_cohort(seed)
    options = {
        "seed": seed,
        "stratify": ["", "grade", "acuity,grade"][seed % 3] or (),
        "slices": ["all", "central"][seed % 2],
    }
    if options["slices"] == "central":  # a visit with slices 1, 1 and 2 has no one centre, and is refused
        cohort = cohort.drop_duplicates(["patient_id", "eye", "day", "slice"])
    scans = table_of(cohort, **options)
    given = scans["path"].map(cohort.set_index("path")["group_id"].replace("", None))
    for link in (scans["patient_id"], scans["pixel_hash"], scans["group_id"], given):
        assert scans.groupby(link)["split"].nunique().max() == 1
    assert scans["split"].nunique() == 3

    shuffled = table_of(cohort.sample(frac=1, random_state=seed), **options)
    pd.testing.assert_frame_equal(
        shuffled.set_index("path").sort_index(), scans.set_index("path").sort_index()
    )
    for rule in (SameEye(), SameEye(max_gap_days=math.inf), LaterVisit()):
        assert pairs_by_path(shuffled, rule) == pairs_by_path(scans, rule) != set()


def test_patients_are_split_70_15_15_and_the_seed_chooses_who():
    cohort = pd.DataFrame({"patient_id": np.repeat(np.arange(100), np.arange(100) % 4 + 1)})
    scans = table_of(cohort)
    assert scans.groupby("split")["patient_id"].nunique().to_dict() == {"train": 70, "val": 15, "test": 15}
    assert (table_of(cohort, seed=1)["split"] != scans["split"]).mean() > 0.25


def test_each_site_and_class_is_in_proportion():
    patient = np.arange(400)
    cohort = pd.DataFrame({"patient_id": patient, "site": patient % 4, "plus": patient < 40})
    # One scan of a rare class makes its patient one of that class.
    cohort = pd.concat([cohort.assign(plus=False), cohort])
    patients = table_of(cohort, split="22/27/51", stratify="Site,plus").groupby("patient_id").max()
    counts = pd.crosstab([patients["site"], patients["plus"]], patients["split"])[["train", "val", "test"]]
    np.testing.assert_allclose(counts, np.outer(counts.sum(axis=1), [0.22, 0.27, 0.51]), atol=1.2)
    assert counts.sum().tolist() == [88, 108, 204]


def test_three_patients_fill_three_splits_unless_a_share_is_zero():
    cohort = pd.DataFrame({"patient_id": list("abc")})
    assert sorted(table_of(cohort)["split"]) == ["test", "train", "val"]
    assert set(table_of(cohort, split=(1, 0, 0))["split"]) == {"train"}


def test_a_blank_split_follows_its_group():
    cohort = pd.DataFrame(
        {"patient_id": list("aabc"), "group_id": ["", "", "a", ""], "split": ["Test", "", "", ""]}
    )
    assert table_of(cohort)["split"].tolist() == ["test", "test", "test", "train"]


@pytest.mark.parametrize(
    "options", [{"split": "80/20"}, {"split": "a/b/c"}, {"split": "0/0/0"}, {"stratify": "age"}]
)
def test_a_wrong_split_option_is_refused(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        table_of(pd.DataFrame({"patient_id": ["a"]}), **options)


def test_identical_pixels_join_patients_and_are_reported(clinic, picture, prepare):
    picture("scans/7.png", picture("scans/0.png"), compress_level=0)
    with pytest.warns(
        OctjaxWarning, match="'scans/0.png' and 'scans/7.png'. Sets of duplicates: 1, of which 1"
    ):
        scans = prepare(clinic).scans
    assert scans["group_id"][::2].tolist() == ["007", "012", "Zoë", "007"]
    with pytest.raises(InputError, match=r"'007' \(train and test\)"):
        prepare(clinic.assign(split=["train"] * 6 + ["test"] * 2))


@pytest.mark.parametrize("seed", range(4))
def test_with_few_labels_each_class_of_two_patients_is_in_train_and_test(seed, caplog):
    names = np.repeat(
        ["AMD", "normal", "DME", "ERM", "RVO", "VID", "RAO", "lone", ""], [60, 20, 8, 4, 3, 2, 2, 1, 200]
    )
    cohort = pd.DataFrame({"path": [f"{n}.png" for n in range(300)], "patient_id": range(300)})
    cohort = cohort.assign(pixels=cohort["path"], site=["north", "south"] * 150)
    with caplog.at_level("INFO", "octjax"):
        plain, scans = table_of(cohort, seed=seed), table_of(cohort.assign(finding=names), seed=seed)
    lacking = [
        (pd.crosstab(scans["finding"], x["split"]).drop("lone")[["train", "test"]] == 0).sum().sum()
        for x in (plain, scans)
    ]
    moved = (plain["split"] != scans["split"]).sum()
    assert lacking[1] == 0 < moved <= 2 * lacking[0] and f"{moved} swapped splits" in caplog.text
    assert pd.crosstab(scans["site"], scans["split"]).equals(pd.crosstab(plain["site"], plain["split"]))
    given = table_of(cohort.assign(finding=names, split=plain["split"]))
    assert given["split"].equals(plain["split"])
