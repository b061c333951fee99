"""The clinic's scans are of 3 April and 25 September 2021: left eyes of 007 and Zoë, right of 012 and 120."""

from pathlib import Path

import pandas as pd
import pytest

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning


@pytest.fixture
def join(clinic, prepare):
    def run(records, label="va", source=clinic, **options):
        Path("ehr.csv").write_text(records)
        return prepare(source, labels="ehr.csv", **options).scans[label].dropna().to_dict()

    return run


def test_the_nearest_record_of_the_eye_within_the_tolerance_is_taken(join):
    records = """patient_id,eye,date,va
        007,OS,2021-03-29,60
        007,OS,2021-04-05,61
        007,OS,2021-04-03,
        007,OD,2021-04-03,99
        007,OS,2021-10-02,62
        012,OU,2021-09-25,70
        120,OD,2021-10-03,80
        555,OD,2021-04-03,90"""
    with pytest.warns(OctjaxWarning) as caught:
        assert join(records, tolerance_days=7) == {0: 61, 1: 62, 3: 70}
    assert str(caught[0].message) == (
        "3 of 8 rows of ehr.csv match no scan; 1 as no scan has that patient: row 9; "
        "1 as the patient has no scan of that eye: row 5; "
        "1 as no scan is within 7 days (see --tolerance-days): row 8."
    )
    assert join(records) == {3: 70}


def test_records_of_a_patient_or_of_a_path_need_no_date(join):
    assert join("MRN;Sex\nZoë;F\nZoë;F", "sex", label_columns={"patient_id": "MRN"}) == {4: "F", 5: "F"}
    assert join("path,va\nscans\\5.png,55") == {5: 55}


def test_equally_near_records_that_disagree_are_refused(join):
    with pytest.raises(
        InputError, match=r"'scans/0.png' could be '60' \(ehr.csv, row 2\) and '65' \(ehr.csv, row 3\)"
    ):
        join("patient_id,date,va\n007,2021-04-01,60\n007,2021-04-05,65", tolerance_days=7)


def test_a_record_may_fill_a_label_but_not_contradict_it(join):
    assert join("patient_id,logmar\n012,1.125", "logmar")[3] == 1.125
    with pytest.raises(InputError, match=r"'scans/2.png' is '1.125', but ehr.csv, row 2 has '0.9'"):
        join("patient_id,logmar\n012,0.9")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ("patient_id,va\n7,60", "--similar-ids same"),
        ("patient_id,va\n8,60", "1 of 1 rows of ehr.csv match no scan"),
        ("patient_id,week,va\n007,0,60", "gives time as week, but the scans have time as date"),
        ("patient_id,eye,va\n007,X,60\n007,L,60", "ehr.csv, row 2, column \"eye\": 'X'"),
        ("mrn,va\n007,60", "--label-column patient_id=HEADER"),
        ("patient_id,eye\n007,L", "has no labels"),
    ],
)
def test_records_that_cannot_be_joined_are_explained(records, message, join):
    with pytest.raises(InputError, match=message):
        join(records)


def test_ids_that_lost_their_zeros_join_when_the_user_says_so(join):
    assert join("patient_id,va\n7,60", similar_ids="same") == {0: 60, 1: 60}


def test_per_site_ids_join_within_their_site(clinic, join):
    sites = {
        "source": clinic.assign(patient_id="1", site=["north"] * 6 + ["south"] * 2),
        "patient_ids": "per-site",
    }
    assert join("site,patient_id,va\nsouth,1,60", **sites) == {6: 60, 7: 60}
    with pytest.raises(InputError, match="needs a column named site"):
        join("patient_id,va\n1,60", **sites)


def test_updating_labels_keeps_pixels_splits_and_fingerprint(clinic, cli):
    before = octjax.prepare("clinic.csv", "store", size=(8, 8))
    untouched = {name: Path("store", name).read_bytes() for name in ("images.npy", "store.json")}
    Path("ehr.csv").write_text("patient_id,date,logmar,plus\n012,2021-04-01,0.9,true")

    update = "prepare store --labels ehr.csv --tolerance-days 2"
    assert cli(update).code == 2
    pd.testing.assert_frame_equal(octjax.open_store("store").scans, before.scans)
    assert cli(f"{update} --overwrite --split 50/25/25").code == 2
    assert cli(f"{update} --overwrite").code == 0

    after = octjax.open_store("store")
    assert after.fingerprint == before.fingerprint
    assert untouched == {name: Path("store", name).read_bytes() for name in untouched}
    expected = before.scans.assign(plus=float("nan"))
    expected.loc[2, ["logmar", "plus"]] = 0.9, 1.0
    pd.testing.assert_frame_equal(after.scans, expected)
