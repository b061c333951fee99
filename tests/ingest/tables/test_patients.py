"""Who is who, within a source and across several."""

import hashlib
import re
from pathlib import Path

import pandas as pd
import pytest
from causes import refused

import octjax
from octjax import InputError


@pytest.mark.parametrize("ids", [["007", "7"], ["7.0", "7"], ["ab1", "AB1"], ["0", "000"], ["\uff17", "7"]])
def test_ids_that_look_alike_are_a_question(ids):
    table = pd.DataFrame({"patient_id": ids})
    with pytest.raises(InputError, match=r"row \d has the patient_id .* --similar-ids same"):
        octjax.inspect(table)
    assert octjax.inspect(table, similar_ids="same")["patients"] == 1
    assert octjax.inspect(table, similar_ids="different")["patients"] == 2


def test_a_mapped_header_must_be_in_some_source(picture):
    table = pd.DataFrame({"patient_id": ["1", "2"], "MRN": "A"})
    picture("folder/a.png")
    for source in (table, [table, table], "folder"):
        with refused("unknown-column", "--column patient_id=MRNN"):
            octjax.inspect(source, columns={"patient_id": "MRNN"})
    assert octjax.inspect([table, table[["patient_id"]]], columns={"patient_id": "MRN"})["patients"] == 3


def test_a_role_cannot_be_mapped_twice(clinic, cli):
    assert 'both "eye" and "logmar"' in cli("inspect clinic.csv --column eye=eye --column eye=logmar").err


def test_only_a_flag_makes_each_image_a_patient(clinic, prepare):
    anonymous = clinic.drop(columns="patient_id")
    with pytest.raises(InputError, match="--patient-per-image"):
        prepare(anonymous)
    assert prepare(anonymous, patient_per_image=True).scans["patient_id"].nunique() == 8


def of_names(names, **options):
    return octjax.inspect(pd.DataFrame({"path": names}), images=False, patient_per_image=True, **options)


def each(form, firsts, seconds=(1, 2)):
    return [form.format(first, second) for first in firsts for second in seconds]


@pytest.mark.parametrize(
    ("names", "pattern", "patients"),
    [
        (each("a/CNV-{}-{}.jpeg", (103044, 7216, 9603124)), "*-{patient_id}-*", 3),
        (each("{}_{}.jpeg", (10, 13, 15), ("left", "right")), "{patient_id}_*", 3),
        (each("Image_{:02}{}.jpg", range(1, 5), "LR"), "*_{patient_id}{eye}", 4),
        (each("{}_OD_{}.jpg", range(20)), "{patient_id}_*_*", 20),
        (each("P{:03} 2021-04-0{}.png", range(3)), "{patient_id} *-*-*", 3),
        (each("patient{}_scan{}.png", range(4)), "{patient_id}_*", 4),
        (each("sub-{:02}_{}.png", range(4)), "*-{patient_id}_*", 4),
        (each("P{:03}/{}.png", range(3)), "{patient_id}/*", 3),
        (each("AMD/case {}/visit{}/1.png", range(3)), "{patient_id}/*/*", 3),
        (each("{}/{}.png", range(12)), "{patient_id}/*", 12),
        (each("{}/{}.png", each("P{}_{}", range(3), ("OD", "OS"))), "{patient_id}_{eye}/*", 3),
    ],
)
def test_an_id_in_the_file_names_stops_a_patient_per_image(names, pattern, patients):
    with pytest.raises(InputError, match=f"names repeat an id.* --pattern '{re.escape(pattern)}'"):
        of_names(names)
    assert of_names(names, pattern=pattern)["patients"] == patients
    assert of_names(names, accept="patient-ids")["patients"] == len(names)


@pytest.mark.parametrize(
    "names",
    [
        each("{1}/neo_{0:03}.jpg", range(30), ("ridge", "vessels")),
        each("{1}_{0:03}.jpg", range(30), ("neo", "retcam")),
        each("{:03}_{}.png", range(30), ("AMD", "normal")),
        each("class{}_{}.png", range(5), range(30)),
        each("{}/{}.png", range(5), range(30)),
        each("class_{:03}/{}.png", range(15)),
        each("{}/AMD/{}.png", (2020, 2021, "2021-04-03", "2021-04-04", "512x496", "768x496")),
        each("{}/{}.png", [f"{n:02}_{name}" for n, name in enumerate("abcdefghijkm")]),
        each("scan_{}_{:04}.png", (2020, 2021), range(30)),
        each("202104{:02}_101500_{}.png", range(1, 29)),
        each("{}x496_{}.png", (512, 768), range(30)),
        each("img-{:04}-of-{}.png", range(30), [30]),
        [f"{hashlib.sha256(bytes(n)).hexdigest()[:12]}.png" for n in range(200)],
    ],
)
def test_counters_classes_dates_and_digests_are_no_ids(names):
    assert of_names(names)["patients"] == len(names)


def test_the_pattern_that_is_offered_keeps_the_label_of_class_folders(picture, prepare):
    for name in [*each("CNV/CNV-{}-{}.png", (103044, 7216)), *each("DME/DME-{}-{}.png", (9603124,))]:
        picture(f"oct/{name}")
    with pytest.raises(InputError) as error:
        prepare("oct", patient_per_image=True)
    pattern = re.search("--pattern '(.*?)'", str(error.value))[1]
    scans = prepare("oct", patient_per_image=True, pattern=pattern).scans
    assert scans.groupby("label")["patient_id"].nunique().to_dict() == {"CNV": 2, "DME": 1}


@pytest.mark.parametrize("name", ["Anonymous", "NA"])
def test_a_placeholder_for_several_scans_stops_a_store(name, clinic, prepare):
    table = clinic.replace({"patient_id": {"Zoë": name}})
    with pytest.raises(InputError, match=f"'{name}' .* looks like a placeholder.* --accept patient-ids"):
        prepare(table)
    assert len(prepare(table, accept="patient-ids")) == 8


def test_two_right_eyes_at_most_visits_stop_a_store(picture, prepare):
    table = pd.DataFrame({"path": each("{}{}.png", "abcde"), "eye": "R", "day": 0})
    table["patient_id"] = table["path"].str[0]
    for path in table["path"]:
        picture(path)
    with pytest.raises(InputError, match=r"Every eye is a right eye.* --accept eyes"):
        prepare(table)
    assert (len(prepare(table, accept="eyes")), len(prepare(table[::2]))) == (10, 5)


def test_sites_that_differ_only_in_case_are_a_question():
    table = pd.DataFrame({"patient_id": ["1", "2"], "site": ["North", "north"]})
    with pytest.raises(InputError, match="--similar-ids same"):
        octjax.inspect(table)
    assert octjax.inspect(table, similar_ids="same")["sites"] == 1


@pytest.fixture
def two_sites(picture):
    for site, rows in {
        "north": "1,2021-04-03,70\nb.png,2,,65",
        "south": "1,2021-06-03,good\nb.png,02,,",
    }.items():
        picture(f"{site}/a.png")
        picture(f"{site}/b.png")
        Path(site, "list.csv").write_text(f"path,patient_id,date,va\na.png,{rows}")
    return {"north": "north/list.csv", "south": "south/list.csv"}


def test_several_sources_make_one_store_with_sites(two_sites, cli):
    assert cli("prepare north=north/list.csv south=south/list.csv --out s --patient-ids per-site").code == 0
    scans = octjax.open_store("s").scans
    assert list(scans["site"]) == ["north", "north", "south", "south"]
    assert list(scans["patient_id"]) == ["north/1", "north/2", "south/1", "south/02"]
    assert list(scans["path"]) == ["north:a.png", "north:b.png", "south:a.png", "south:b.png"]
    assert list(scans["va"].fillna("")) == ["70", "65", "good", ""]
    assert scans["pixel_hash"].nunique() == 4


def test_one_id_at_two_sites_is_a_question(two_sites, prepare):
    with refused("ids-per-site", "'1'", "'north'", "--patient-ids global"):
        prepare(two_sites, similar_ids="different")
    store = prepare(two_sites, similar_ids="different", patient_ids="global")
    assert list(store.scans["patient_id"]) == ["1", "2", "1", "02"]


def test_dates_and_weeks_cannot_time_one_patient():
    dated = pd.DataFrame({"patient_id": ["1"], "date": ["2021-04-03"]})
    with refused("mixed-time", "Patient '1'"):
        octjax.inspect([dated, pd.DataFrame({"patient_id": ["1"], "week": [4]})])
    assert octjax.inspect([dated, pd.DataFrame({"patient_id": ["2"], "week": [4]})])["time"] == "mixed"
