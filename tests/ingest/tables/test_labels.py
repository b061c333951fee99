"""The clinic's scans are of 3 April and 25 September 2021: left eyes of 007 and Zoë, right of 012 and 120."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest.options import Options
from octjax.ingest.tables.labels import Records, join_labels, read_records
from octjax.storage.roles import label_choices, label_columns, protocols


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
    assert join("path,date,va\nscans/5.png,2021-09-25,55\nscans/6.png,,60") == {5: 55, 6: 60}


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
        ("patient_id,date,va\n007,#REF!,60", "'#REF!' stands for a value"),
        ("mrn,va\n007,60", "--label-column patient_id=HEADER"),
        ("patient_id,eye\n007,L", "has no labels"),
    ],
)
def test_records_that_cannot_be_joined_are_explained(records, message, join):
    with pytest.raises(InputError, match=message):
        join(records)


def test_a_mistyped_header_or_label_is_refused(join):
    records = "patient_id,MRN,va\n007,012,60"
    with refused("unknown-column", "--label-column patient_id=MRNN"):
        join(records, label_columns={"patient_id": "MRNN"})
    with refused("unknown-column", "--keep-labels", "'vaa'"):
        join(records, keep_labels="vaa")


@pytest.mark.parametrize("right", ["OD", "Right eye", "R"])
def test_an_unused_column_of_eyes_stops_the_join(right, join):
    records = f"patient_id,Affected Eye,va\n007,{right},60\n012,{right},70"
    with pytest.raises(InputError, match=r"--label-column eye='Affected Eye', or --labels-for-both-eyes"):
        join(records, keep_labels="va")
    assert join(records, label_columns={"eye": "Affected Eye"}) == {2: 70, 3: 70}
    assert join(records, labels_for_both_eyes=True) == {0: 60, 1: 60, 2: 70, 3: 70}


@pytest.mark.parametrize(
    ("header", "cell"),
    [("CONTACT_DATE", "2021-09-25"), ("seen", "25/09/2021 10:30"), ("when", "20210925"), ("ENC_DT", "44464")],
)
def test_an_unused_column_of_dates_stops_the_join(header, cell, join):
    records = f"patient_id,{header},va\n007,{cell},60"
    with pytest.raises(InputError, match=f"--label-column date={header}, or --labels-for-all-visits"):
        join(records)
    assert join(records, label_columns={"date": header}) == {1: 60}
    assert join(records, labels_for_all_visits=True) == {0: 60, 1: 60}


@pytest.mark.parametrize(
    ("header", "cells", "outcome"),
    [
        ("Affected eye", "Right (OD)|Left (OS)", "stops"),
        ("where", "OD - Right|OS - Left", "stops"),
        ("Seite", "rechts|links", "stops"),
        ("StudyEye", "1|2", "stops"),
        ("contact_date", "2015-03|2015-04", "stops"),
        ("contact_date", "Mar-15|Apr-15", "stops"),
        ("contact_date", "1425168000|1425168900", "stops"),
        ("year", "2015|2016", "stops"),
        ("worse eye", "1|2", "stops"),
        ("study eye", "yes|no", "stops"),
        ("diagnosis_year", "2001|2005", "stops"),
        ("period", "2015-03|2015-04", "stops"),
        ("ADT", "20150|20160", "stops"),
        ("eye colour", "blue|brown", "joins"),
        ("dry eye", "yes|no", "joins"),
        ("dry eye", "0|1", "joins"),
        ("hand", "Right|Left", "joins"),
        ("exudate", "1|2", "joins"),
        ("stage", "R1|R2", "joins"),
        ("year of birth", "1950|1961", "joins"),
        ("conversion_date", "2015-03|2015-04", "joins"),
        ("cell count", "2015|1990", "joins"),
    ],
)
def test_a_header_and_its_cells_decide_whether_a_column_may_be_left_unused(header, cells, outcome):
    first, second = cells.split("|")
    Path("ehr.csv").write_text(f"patient_id,{header},va\n1,{first},60\n1,{second},60")
    options = Options(labels="ehr.csv", keep_labels="va")
    try:
        join_labels(of_one_patient([0.0]), "date", read_records(options), options)
        found = "joins"
    except InputError as error:
        found = "stops" if f'"{header}" seems to hold' in str(error) else str(error)
    assert found == outcome


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        *(
            (f"{name}_date", "2022-01-01", "2022-03-04")
            for name in ("progression", "event", "final", "onset")
        ),
        *((name, "2022-01-01", "2022-03-04") for name in ("last_visit", "Date of event", "baseline_date")),
        *((name, 12, 18) for name in ("follow_up_months", "follow_up_days", "FU years", "months")),
    ],
)
def test_the_time_of_an_outcome_is_a_label_unless_an_eye_has_several(header, first, second, join):
    records = f"patient_id,eye,{header},status\n007,L,{first},1\n007,R,{second},0\n012,R,{second},0"
    name = header.lower().replace(" ", "_")
    assert join(records, name) == {0: first, 1: first, 2: second, 3: second}
    with pytest.raises(InputError, match=f'"{header}" seems to hold'):
        join(f"{records}\n012,R,{first},", keep_labels="status")


def test_an_eye_that_the_scans_lack_stops_the_join_where_a_patient_has_several_scans(clinic, join):
    records, eyeless = "patient_id,Study eye,va\n007,OD,60", clinic.drop(columns="eye")
    with pytest.raises(InputError, match="Give the scans that role too, or pass --labels-for-both-eyes"):
        join(records, source=eyeless)
    assert join(records, source=eyeless[::2]) == {0: 60}


def test_a_record_takes_the_spelling_of_the_scans_class(join):
    assert set(join("patient_id,diagnosis\n007,amd", "diagnosis").values()) == {
        "AMD",
        "œdème",
        "None",
        "AMD, wet",
    }


def test_the_flags_of_a_join_need_its_table(clinic):
    with pytest.raises(InputError, match="need --labels"):
        octjax.inspect(clinic, label_columns={"eye": "diagnosis"})


def test_dates_of_events_and_letters_that_are_no_eyes_do_not_stop_it(join):
    records = """patient_id,DOB,conversion_date,follow_up_end,response,va
        007,1950-01-02,2022-01-01,2023-01-01,R,60
        012,1951-01-02,,2023-01-01,R,60
        120,1952-01-02,,2023-01-01,NR,60"""
    assert join(records, "conversion_date") == {0: "2022-01-01", 1: "2022-01-01"}


def test_labels_can_be_chosen_where_encounters_differ_in_their_number(join):
    records = "patient_id,CSN,date,va\n007,111,2021-04-03,70\n007,112,2021-04-03,70"
    with pytest.raises(InputError, match=r'1 for "csn".* --keep-labels va'):
        join(records)
    assert join(records, keep_labels=["VA"]) == {0: 70}


def test_an_undated_record_holds_for_all_visits_without_one_of_their_own(join):
    records = "patient_id,sex,date,eye,va\n007,F,,,\n007,,2021-04-03,OS,70\n012,M,,,50\n012,,2021-04-03,OD,55"
    assert join(records, "sex", keep_labels="sex") == {0: "F", 1: "F", 2: "M", 3: "M"}
    with refused("mixed-time", '"va" in row 4', "--labels-for-all-visits"):
        join(records)
    assert join(records, labels_for_all_visits=True) == {0: 70, 2: 55, 3: 50}


def of_one_patient(days):
    return pd.DataFrame({"path": "a.png", "patient_id": "1", "eye": "L", "day": days, "slice": np.nan})


def as_records(rows):
    return Records("ehr", rows.assign(_origin=[f"ehr, row {row}" for row in rows.index]), "day", ["va"])


@pytest.mark.parametrize("seed", range(5))
def test_the_join_agrees_with_a_search_of_every_record(seed):
    rng = np.random.default_rng(seed)

    def table(rows):
        days = np.where(rng.random(rows) < 0.1, np.nan, rng.uniform(0, 100, rows))
        roles = {"patient_id": list("abc"), "eye": ["L", "R", None], "slice": [1, 2, np.nan]}
        drawn = {role: rng.choice(values, rows) for role, values in roles.items()}
        return pd.DataFrame({**drawn, "day": days, "path": "a.png"})

    scans, rows = table(60), table(80).drop(columns="path")
    # Undated records of a patient are equally near, so they must agree.
    rows["va"] = rows["day"].fillna(-rows["patient_id"].map(ord)).mask(rng.random(80) < 0.2)
    expected = []
    for scan in scans.itertuples():
        fitting = [
            (np.inf if np.isnan(row.day) else abs(row.day - scan.day), row.va)
            for row in rows.dropna(subset="va").itertuples()
            if row.patient_id == scan.patient_id
            and (pd.isna(row.eye) or row.eye == scan.eye)
            and (np.isnan(row.slice) or row.slice == scan.slice)
            and (np.isnan(row.day) or abs(row.day - scan.day) <= 9)
        ]
        expected.append(min(fitting)[1] if fitting else np.nan)
    joined = join_labels(
        scans, "day", as_records(rows), Options(tolerance_days=9, labels_for_all_visits=True)
    )
    np.testing.assert_array_equal(joined["va"], expected)


def test_many_records_of_one_patient_need_little_memory_and_give_a_short_message():
    days = np.arange(2000.0)
    rows = pd.DataFrame({"patient_id": "1", "day": days + 0.25, "va": days})
    options = Options(tolerance_days=np.inf)
    tracemalloc.start()
    joined = join_labels(of_one_patient(days), "day", as_records(rows), options)
    with pytest.raises(InputError, match='2,000 for "va"') as error:
        join_labels(of_one_patient(days), "day", as_records(rows.assign(day=0.0)), options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert joined["va"].tolist() == days.tolist()
    assert peak_bytes < len(days) ** 2 * 2 and len(str(error.value)) < 1000


def test_a_protocol_is_a_role_and_a_table_of_labels_cannot_change_it(clinic, prepare):
    scans = prepare(clinic.assign(protocol=["PRN", "fixed"] * 4)).scans
    assert "protocol" in set(label_choices(scans)) - set(label_columns(scans))
    assert protocols(scans)[1] == "fixed"

    Path("ehr.csv").write_text("patient_id,protocol\n007,monthly")
    records = read_records(Options(labels="ehr.csv"))
    joined = join_labels(scans, "date", records, Options(), overwrite=True)
    assert joined.loc[0, ["protocol", "protocol_original"]].tolist() == ["PRN", "monthly"]


def test_ids_that_lost_their_zeros_join_when_the_user_says_so(join):
    assert join("patient_id,va\n7,60", similar_ids="same") == {0: 60, 1: 60}


def test_per_site_ids_join_within_their_site(clinic, join):
    sites = {
        "source": clinic.assign(patient_id="1", site=["north"] * 6 + ["south"] * 2),
        "patient_ids": "per-site",
    }
    assert join("site,patient_id,va\nsouth,1,60", **sites) == {6: 60, 7: 60}
    with refused("no-site"):
        join("patient_id,va\n1,60", **sites)


def test_updating_labels_keeps_pixels_splits_and_fingerprint(clinic, cli):
    before = octjax.prepare("clinic.csv", "store", size=(8, 8))
    untouched = {name: Path("store", name).read_bytes() for name in ("images.npy", "checksums.npy")}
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
