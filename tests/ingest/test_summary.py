"""`inspect`: its counts and its warnings."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import octjax


def test_counts_of_a_table_worked_by_hand():
    rows = [
        ("a", "L", 0),
        ("a", "L", 5),
        ("a", "L", 200),
        ("a", "L", 600),
        ("a", "R", 0),
        ("b", "R", 0),
        ("b", "R", 90),
        ("b", "", 30),
        ("c", "L", None),
    ]
    summary = octjax.inspect(pd.DataFrame(rows, columns=["patient_id", "eye", "day"]))
    counts = {name: summary[name] for name in ("scans", "patients", "eyes", "visits", "sites")}
    assert counts == {"scans": 9, "patients": 3, "eyes": 4, "visits": 7, "sites": 0}
    assert summary["pairs"] == {"0.5": 1, "1.0": 3, "inf": 6}  # Days 0 and 5 are too near.
    assert (summary["time_equivariant_pairs"], summary["negative_pairs"]) == (3, 5 * 2)
    assert summary["gap_days"] == {"min": 5, "median": (90 + 195) / 2, "max": 400}
    assert summary["duplicates"] is None and "simulated" not in str(summary)


def test_olives_gives_the_published_pairs(real_data, cli):
    Path("visits.csv").symlink_to(real_data / "olives/visits.csv")
    outcome = cli("inspect visits.csv --json")
    summary = json.loads(outcome.out)
    assert (summary["scans"], summary["patients"], summary["eyes"]) == (1594, 87, 96)
    assert summary["pairs"] == {"0.5": 2586, "1.0": 4320, "inf": 5581}
    assert (summary["negative_pairs"], summary["time_equivariant_pairs"]) == (211_889, 3667)
    assert "934 of 1,594 rows are without a week, and cannot pair" in outcome.err


def test_a_source_and_its_store_are_described_alike(clinic, picture, prepare, cli):
    picture("scans/1.png", picture("scans/0.png"))
    clinic.assign(site=list("NNNNNNSS"), simulated=True).to_csv("clinic.csv", index=False)
    store = prepare("clinic.csv")
    summary = json.loads(cli("inspect clinic.csv --json").out)
    assert summary == octjax.inspect(store)
    assert summary["duplicates"] == [["scans/0.png", "scans/1.png"]]
    diagnosis = summary["labels"]["diagnosis"]
    assert diagnosis["by_site"]["S"] == {"AMD": 0, "AMD, wet": 2, "None": 0, "œdème": 0}
    assert diagnosis["by_split"][store.scans["split"][0]]["AMD"] == 2
    assert cli(f"inspect {store.path}").out.startswith(
        "8 scans, 4 patients, 4 eyes, 8 visits, 2 sites (simulated)"
    )


def test_missing_images_do_not_stop_the_counting(clinic):
    Path("scans/3.png").unlink()
    summary = octjax.inspect("clinic.csv")
    assert summary["scans"] == 8
    assert [line[:43] for line in summary["unreadable"]] == ["clinic.csv, row 5: 'scans/3.png' is missing"]
    assert octjax.inspect("clinic.csv", skip_bad=True)["scans"] == 7
    elsewhere = octjax.inspect(clinic.assign(path=clinic["path"] + ".tif"))
    assert (elsewhere["scans"], elsewhere["unreadable"]) == (8, [])


PATIENT = np.arange(80)
SOUND = pd.DataFrame(
    {
        "patient_id": PATIENT,
        "site": PATIENT // 40,
        "eye": ["L", "R"] * 40,
        "grade": ["mild", "severe"] * 40,
        "age": 50 + PATIENT % 40,
    }
)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"eye": "OD"}, ["Every eye is a right eye"]),
        (
            {"grade": np.where(PATIENT < 36, "mild", "severe")},
            ['"grade" is confounded with site (Cramér\'s V 0.90)'],
        ),
        ({"age": 20 + PATIENT}, ['"age" is confounded with site']),
        ({"grade": ["Aa", "AA"] * 40}, ["differ only in case: 'AA', 'Aa'"]),
        ({"split": ["train", "test"] * 40}, ["No scan is in val"]),
    ],
)
def test_warnings_come_when_they_are_due(change, expected):
    warnings = octjax.inspect(SOUND.assign(**change))["warnings"]
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


SPLIT = np.repeat(["train", "val", "test"], [40, 20, 20])
ONE_SITE = SOUND.drop(columns="site").assign(split=SPLIT)


def test_scarce_classes_get_one_warning_that_counts_patients():
    rare = np.isin(PATIENT, [0, 1, 2, 40, 41])
    table = ONE_SITE.assign(grade=np.where(rare, "rare", "usual"), fluid=PATIENT < 63, visit=rare)
    (warning,) = octjax.inspect(pd.concat([table] * 3))["warnings"]
    assert """class: 'rare' of "grade" has 2 in val and none in test; """ in warning
    assert '"fluid" has none in train and none in val. ' in warning
    assert "--stratify grade" in warning and "visit" not in warning


@pytest.mark.parametrize(
    ("converts", "ends", "warned"),
    [
        ("2022-01-02", "2022-01-01", True),
        ("2022-01-01", "2022-01-01", False),
        (100, 99, True),
        (99, 100, False),
    ],
)
def test_a_conversion_after_follow_up_is_pointed_out(converts, ends, warned):
    rows = [{"patient_id": 5, "eye": "R", "split": "train", "follow_up_end": ends}]
    rows += [{"patient_id": 5, "eye": "R", "split": "train", "conversion_date": converts}]
    rows += [{"patient_id": 5, "eye": "L", "split": "train", "conversion_date": converts}]
    warnings = octjax.inspect(pd.concat([ONE_SITE, pd.DataFrame(rows)]))["warnings"]
    assert len(warnings) == warned
    assert all("In 1 of 2 eyes that convert" in each and "eye R of '5'" in each for each in warnings)


def test_protocols_are_counted_and_never_paired():
    rows = [("a", day, protocol) for day in (0, 90) for protocol in ("macula", "disc")]
    table = pd.DataFrame([*rows, ("b", 0, "macula")], columns=["patient_id", "day", "Protocol"]).assign(
        eye="L"
    )
    summary = octjax.inspect(table)
    assert (summary["protocols"], summary["pairs"]["inf"], summary["time_equivariant_pairs"]) == (2, 2, 2)
    assert summary["by_protocol"] == {
        "disc": {"scans": 2, "patients": 1},
        "macula": {"scans": 3, "patients": 2},
    }
    assert "2 protocols" in str(summary) and "protocol" not in " ".join(summary["warnings"])

    renamed = octjax.inspect(table.assign(Protocol=["macula", "disc", "Mac", None, "macula"]))
    assert renamed["pairs"]["inf"] == 0
    assert "In 1 of 1 eyes with several visits, the protocol changes" in " ".join(renamed["warnings"])


@pytest.mark.parametrize(
    ("ids", "warned"),
    [
        (["ANONYMIZED", "b"], True),
        (["000000", "481"], True),
        (["000", "001"], False),
        (["ANON7", "b"], False),
    ],
)
def test_an_id_that_anonymisers_give_to_everyone_is_pointed_out(ids, warned):
    warnings = octjax.inspect(pd.DataFrame({"patient_id": ids * 2}))["warnings"]
    assert any(f"{ids[0]!r} (2 scans) looks like a placeholder" in each for each in warnings) == warned


def test_a_column_that_may_be_the_missing_time_is_named():
    report = str(octjax.inspect(SOUND.assign(elapsed_days=PATIENT)))
    assert "No scan has an eye and a time" in report and "--column day=elapsed_days" in report


def test_labels_stay_text_on_a_page_and_in_a_terminal(clinic, prepare):
    store = prepare(clinic.assign(diagnosis=["<script>", "\x1b[2J"] * 4), cohort="x")
    summary = octjax.inspect(store)
    assert "&lt;script&gt;" in summary._repr_html_() and "<script>" not in summary._repr_html_()
    assert "[2J" in str(summary) and "\x1b" not in str(summary)
    assert "&lt;b&gt;" in octjax.open_store(store.path.rename("<b>"))._repr_html_()
