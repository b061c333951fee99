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
        ({"grade": ["mild", "Mild"] * 40}, ["differ only in case: 'Mild', 'mild'"]),
        ({"split": ["train", "test"] * 40}, ["No scan is in val"]),
    ],
)
def test_warnings_come_when_they_are_due(change, expected):
    warnings = octjax.inspect(SOUND.assign(**change))["warnings"]
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


def test_labels_stay_text_on_a_page_and_in_a_terminal(clinic, prepare):
    store = prepare(clinic.assign(diagnosis=["<script>", "\x1b[2J"] * 4), cohort="x")
    summary = octjax.inspect(store)
    assert "&lt;script&gt;" in summary._repr_html_() and "<script>" not in summary._repr_html_()
    assert "[2J" in str(summary) and "\x1b" not in str(summary)
    assert "&lt;b&gt;" in octjax.open_store(store.path.rename("<b>"))._repr_html_()
