"""Tables of events as statisticians keep them. Each gives the same times, or a stop that names its flag."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned

from octjax.errors import InputError
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels, resolve

NAN = np.nan
MONTHS, DAYS = [12, 6, 24, 18], [365, 183, 730, 548]
EXPECTED = [[days, event] for days, event in zip(DAYS, [1, 0, 1, 0], strict=True)]


def read(label, columns, time="month", **task):
    """Returns the targets of scans that are, by default, the first of four patients."""
    scans = pd.DataFrame(
        {"patient_id": list("abcd"), "eye": "R", "day": 0.0, "path": "", "site": "A"} | columns
    )
    store = Store(Path("store"), scans, np.zeros(0), None, None, StoreRecord(time=time))
    return read_labels(resolve(replace(Task.parse(label), **task), store), store).targets


@pytest.mark.parametrize(
    ("label", "status"),
    [
        ("event@time", [1, 0, 1, 0]),
        ("event@365", [True, False, True, False]),
        ("event@time", ["Yes", "No", "Yes", "No"]),
        ("event@time", [1, NAN, 1, NAN]),
        ("event=2@time", [2, 1, 2, 1]),
        ("event=wet,dry:none@time", ["wet", "none", "dry", "none"]),
        ("censored=0@time", [0, 1, 0, 1]),
    ],
)
def test_a_status_is_read_with_its_duration(label, status):
    found = read(label, {Task.parse(label).label: status, "duration": MONTHS}, follow_up_label="duration")
    assert found[:, :2].tolist() == EXPECTED


@pytest.mark.parametrize(
    ("name", "status", "end"),
    [
        ("converted", [1, NAN, 1, NAN], "follow_up_end"),
        ("status", [2, 1, 2, 1], "duration"),
        ("outcome", [1, 0, 2, 0], "duration"),
        ("outcome", [1, 0, 9, 0], "duration"),
        ("outcome", ["wet", "none", "wet", "died"], "duration"),
        ("cnsr", [0, 1, 0, 1], "duration"),
    ],
)
def test_codes_are_never_read_as_times_or_guessed(name, status, end):
    with pytest.raises(InputError, match=f"holds the codes .* --label {name}=.*@time"):
        read(f"{name}@time", {name: status, end: MONTHS}, follow_up_label=end)


def test_a_third_code_must_be_named_and_may_compete():
    table = {"status": [1, 0, 2, 9], "follow_up_end": MONTHS}
    with pytest.raises(InputError, match="COMPETING"):
        read("status=1@time", table)
    expected = [[365, 1, 365, 0], [183, 0, 183, 0], [730, 0, 730, 1], [NAN] * 4]
    np.testing.assert_array_equal(read("status=1:0:2@time", table), expected)


def test_one_column_cannot_be_the_event_and_the_end():
    with pytest.raises(InputError, match="--label STATUS@time"):
        read("duration@time", {"duration": MONTHS}, follow_up_label="duration")


@pytest.mark.parametrize(
    ("name", "time", "day"),
    [("months_to_wet", "day", 0.0), ("wet", "day", 0.0), ("wet", "date", 18_000.0), ("wet", None, NAN)],
)
def test_durations_in_another_unit_than_the_scans_stop_until_it_is_given(name, time, day):
    table = {name: [12, NAN, 24, NAN], "follow_up_end": MONTHS, "day": day}
    with pytest.raises(InputError, match=r"--config\.outcome\.time_unit=months"):
        read(f"{name}@time", table, time)
    assert read(f"{name}@time", table, time, time_unit="months")[:, :2].tolist() == EXPECTED


def test_durations_count_from_where_they_are_said_to():
    table = {"patient_id": "a", "day": [100.0, 200], "start": 50, "event": 1, "duration": 400}
    task = {"time": "day", "follow_up_label": "duration", "event_times": "exact"}
    with pytest.raises(InputError, match="counted_from=first_scan"):
        read("event@time", table, **task)
    for origin, days in ("first_scan", [400, 300]), ("zero", [300, 200]), ("start", [350, 250]):
        assert read("event@time", table, **task, counted_from=origin)[:, 0].tolist() == days
    each = read("event@time", table | {"duration": [400, 300]}, **task, counted_from="each_scan")
    assert each[:, 0].tolist() == [400, 300]


def test_a_rounded_duration_means_the_visit_that_found_the_event():
    table = {"patient_id": "a", "day": [0.0, 180, 355], "wet": 12, "follow_up_end": 12}
    found = read("wet@time", table, "date", time_unit="months")
    np.testing.assert_array_equal(found[:, :3], [[355, 1, 180], [175, 1, 0], [NAN] * 3])


@pytest.mark.parametrize("placeholder", [0, -9, 999])
def test_a_number_for_no_event_stops_until_it_is_named(placeholder):
    table = {"wet": [12, placeholder, 24, placeholder], "follow_up_end": MONTHS}
    with pytest.raises(InputError, match=f"--label wet=:{placeholder}@time"):
        read("wet@time", table)
    assert read(f"wet=:{placeholder}@time", table)[:, :2].tolist() == EXPECTED


def test_negative_times_are_left_out_with_a_warning():
    with warned("early-event", '"wet"', "for 1 eyes"):
        found = read("wet@time", {"wet": [12, -5, 0, NAN], "follow_up_end": MONTHS})
    np.testing.assert_array_equal(found[:, 0], [365, NAN, NAN, 548])


def test_an_eye_that_leaves_the_stage_at_risk_with_no_event_is_not_taken_to_be_free_of_it():
    stages = ["mid", "mid", "late", "late", "early", "mid", "early", "early"]
    table = {"patient_id": list("aaaabbbb"), "day": [0.0, 100, 200, 300] * 2, "stage": stages}
    table |= {"wet": NAN, "follow_up_end": 300}
    task = {"time": "day", "at_risk_label": "stage", "at_risk": "mid"}
    with refused("left-stage", "1 eyes have no wet", "from mid to late", "left_stage=event"):
        read("wet@time", table, **task)
    for choice, first in ("event", [200, 1, 100]), ("censored", [200, 0, 200]), ("free", [300, 0, 300]):
        assert read("wet@time", table, **task, left_stage=choice)[[0, 5], :3].tolist() == [
            first,
            [200, 0, 200],
        ]


@pytest.mark.parametrize(
    ("scanned", "free"),
    [
        ([0, 90, 180, 270, 360, 450], 360),
        ([0, 90, 180, 270, 360], 360),  # The visit that found the event has no scan.
        ([0], 450),
        ([0, 90], 450),  # The scans stop early.
        ([0, 400], 450),  # Events are found between the scans.
        ([0, 90, 180, 270, 360, 480], 450),
    ],
)
def test_the_scans_give_the_last_free_visit_only_if_they_cover_the_follow_up(scanned, free):
    table = {"patient_id": np.repeat(["a", "b"], len(scanned)), "day": np.array(scanned * 2, float)}
    table |= {"wet": np.repeat([450, NAN], len(scanned)), "follow_up_end": 450, "clear": 420}
    assert read("wet@time", table, "day")[0, :3].tolist() == [450, 1, free]
    assert read("wet@time", table, "day", last_free_label="clear")[0, 2] == 420
    assert read("wet@time", table, "day", event_times="exact")[0, 2] == 450


def test_first_scans_and_those_of_conversion_do_not_cover_the_follow_up():
    table = {"patient_id": list("aab"), "day": [0.0, 450, 0], "wet": [450, 450, NAN], "follow_up_end": 450}
    assert read("wet@time", table, "day")[0, :3].tolist() == [450, 1, 450]


def test_a_death_ends_both_eyes_follow_up_unless_they_had_been_lost():
    table = {
        "patient_id": list("aabc"),
        "eye": list("RLRR"),
        "wet": NAN,
        "follow_up_end": [200, 200, 300, 300],
    }
    found = read("wet@time", table | {"death": [200, NAN, 900, 300]}, "day", competing_label="death")
    assert found[:, [0, 3]].tolist() == [[200, 1], [200, 1], [300, 0], [300, 1]]
