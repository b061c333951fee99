"""Dates, numbers, labels and roles, each read from a column as a whole."""

import pandas as pd
import pytest
from causes import refused, warned

from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables.columns import ColumnParser
from octjax.ingest.tables.files import from_frame
from octjax.ingest.tables.roles import assign_roles

APRIL_3, MARCH_4, APRIL_25 = 18720, 18690, 18742  # Of 2021, in days since 1970.


def parse(cells, **options):
    problems, options = Problems(), Options(**options)
    table = from_frame("t.csv", pd.DataFrame(cells))
    roles, labels = assign_roles(table, options.columns, "--column")
    rows = ColumnParser(table, roles, options, problems).parse(labels)[0]
    problems.settle(rows.index, skip=False)
    return rows


def test_the_usual_spellings_of_a_date_agree():
    spellings = [
        *("2021-04-03", "2021/4/3", "2021.04.03", "20210403", "20210403141500", "2021年4月3日"),
        *("2021-04-03 14:15:00", "2021-04-03T23:30:00-05:00", "2021-04-03T00:10:00.250Z"),
        *("3 Apr 2021", "03-APR-21", "April 3rd, 2021", "Sat, 3 April 2021", "03APR2021:14:15:00"),
        *("44289", "44289.75"),
        *("2021-04-03 23:30:00 EST", "2021-04-03 00:10 CEST", "2021-04-03 23:30:00 America/New_York"),
        *("Sat Apr 03 23:00:00 GMT 2021", "Sat Apr 03 2021 00:10:00 GMT+0200 (Central European Summer Time)"),
        *("03-APR-21 10.30.00.000000 AM", "2021/4/3 1030", "3 April 2021 at 9.30 p.m.", "2021-04-03 10h30"),
        *("20210403 103000", "2021-04-03 23:30:00.000 -05:00", "3\u00a0Apr\u00a02021 9:30\u202fPM"),
    ]
    assert parse({"date": spellings})["day"].tolist() == [APRIL_3] * len(spellings)


def test_one_row_decides_the_order_for_the_whole_column():
    assert parse({"date": ["03/04/2021", "25/04/2021"]})["day"].tolist() == [APRIL_3, APRIL_25]
    assert parse({"date": ["03/04/2021", "04/25/2021"]})["day"].tolist() == [MARCH_4, APRIL_25]


def test_an_undecided_order_names_the_flag_that_decides_it():
    cells = {"date": ["01/01/2021", "03/04/2021"]}
    with pytest.raises(InputError) as error:
        parse(cells)
    assert str(error.value) == (
        't.csv, row 2, column "date": 03/04/2021 could be 3 April 2021 or 4 March 2021, and no other row '
        "decides it. Pass --date-format %d/%m/%Y or %m/%d/%Y."
    )
    assert parse(cells, date_format="%d/%m/%Y")["day"].iloc[1] == APRIL_3
    assert parse(cells, date_format="%m/%d/%Y")["day"].iloc[1] == MARCH_4


def test_a_two_digit_year_may_come_first():
    with refused("ambiguous-date", "%d-%m-%y or %y-%m-%d"):
        parse({"date": ["21-04-25"]})
    with refused("ambiguous-date", "%d/%m/%y or %y/%m/%d"):
        parse({"date": ["21/04/03", "21/07/15", "22/01/09"]})
    assert parse({"date": ["03/04/21", "25/04/21"]})["day"].tolist() == [APRIL_3, APRIL_25]


@pytest.mark.parametrize("text", ["1900-01-01", "9999-12-31", "0001-01-01", "1970-01-01", "0000-00-00"])
def test_a_databases_null_date_is_no_visit(text):
    with pytest.raises(InputError, match="not a date of a visit"):
        parse({"date": ["2021-04-03", text]}, shifted_dates=text != "1970-01-01")
    with warned("placeholder-date", "(1 in all"):
        labels = parse({"converted": ["2021-04-03", text], "dob": "1970-01-01"})
    assert labels.fillna("").to_numpy().tolist() == [["2021-04-03", "1970-01-01"], ["", "1970-01-01"]]


@pytest.mark.parametrize(("year", "day"), [(1970, 0), (1980, 3652)])
def test_dates_may_be_shifted_to_a_baseline_that_is_also_a_placeholder(year, day):
    dates = [f"{year}-01-01", f"{year}-02-01"]
    with pytest.raises(InputError, match=r"placeholder for none.* --shifted-dates"):
        parse({"date": dates[:1]})
    with warned("shifted-date", "(1 in all"):
        rows = parse({"date": dates, "conversion_date": dates}, shifted_dates=True)
    assert rows["day"].tolist() == [day, day + 31] and rows["conversion_date"].tolist() == dates


@pytest.mark.parametrize(("number", "origin"), [("65837.01", "epic"), ("22373", "sas"), ("18720", "unix")])
def test_day_numbers_of_another_program_need_their_origin(number, origin):
    with pytest.raises(InputError, match=rf"before OCT existed.* {origin} \(which makes \d+ 2021-04-03\)"):
        parse({"date": [number]})
    rows = parse({"date": [number], "conversion_date": [number]}, date_format=origin)
    assert rows.iloc[0].tolist() == [APRIL_3, "2021-04-03"]
    with warned("not-dates"):
        assert parse({"conversion_date": [number]}).iloc[0, 0] == float(number)


def test_any_origin_can_be_named():
    assert parse({"date": ["2"]}, date_format="days since 2021-04-01")["day"].tolist() == [APRIL_3]
    with pytest.raises(InputError, match="cannot be 'spss'"):
        parse({"date": ["2"]}, date_format="spss")


@pytest.mark.parametrize(("text", "day"), [("1970-02-01", 31), ("2170-01-01", 200 * 365 + 49)])
def test_a_visit_before_oct_or_in_the_future_needs_a_flag(text, day):
    with pytest.raises(InputError, match="--shifted-dates"):
        parse({"date": [text]})
    assert parse({"date": [text]}, shifted_dates=True)["day"].tolist() == [day]


def test_a_cell_that_was_a_number_keeps_its_value_under_any_decimal_mark():
    assert parse({"typed": [3.872], "text": ["1,301"]}, decimal=",").iloc[0][["typed", "text"]].tolist() == [
        3.872,
        1.301,
    ]


def test_none_stops_among_grades_that_lack_zero_and_is_blank_among_other_numbers():
    with pytest.raises(InputError, match=r"'None' among numbers .* --accept blanks"):
        parse({"grade": ["None", "1", "2"]})
    assert parse({"grade": ["None", "1", "2"]}, accept="blanks")["grade"].count() == 2
    assert parse({"grade": ["None", "0", "1"], "va": ["None", "70", "5"]}).count().tolist() == [2, 2]


def test_classes_that_differ_only_in_case_are_one_but_genotypes_are_not():
    cells = {"grade": ["mild", "Mild", "MILD", "Mild"], "snp": ["AA", "Aa", "aa", "Aa"]}
    assert parse(cells).to_dict("list") == {"grade": ["Mild"] * 4, "snp": cells["snp"]}
    assert parse(cells, similar_ids="different").to_dict("list") == cells


@pytest.mark.parametrize(
    "header", ["follow_up_end", "ConversionDate", "converted", "last_seen", "progression", "censored_on"]
)
def test_the_day_numbers_of_an_event_are_dates(header):
    rows = parse({header: ["44289", None, "2021-04-25"], "event_id": "44289", "zip": "44289"})
    assert rows.iloc[:, 0].fillna("").tolist() == ["2021-04-03", "", "2021-04-25"]
    assert rows.iloc[0, 1:].tolist() == [44289, 44289]


def test_a_measurement_of_five_digits_is_no_date():
    headers = [
        "platelets_at_baseline",
        "final_volume",
        "baseline_platelets",
        "area_at_conversion",
        "cd_on_mask",
    ]
    assert parse({header: ["34000", "44289"] for header in headers}).iloc[0].tolist() == [34000] * 5


def test_mixed_orders_are_refused():
    with refused("mixed-dates", "25/04/2021 (t.csv, row 1) and 04/26/2021"):
        parse({"date": ["25/04/2021", "04/26/2021"]})


@pytest.mark.parametrize("converted", ["2021-03-04 00:00:00", "44259"])
@pytest.mark.parametrize("date_format", [None, "%d/%m/%Y"])
def test_dates_that_a_spreadsheet_half_converted_stop_until_mended_or_kept(converted, date_format):
    cells = {"date": [converted, "25/04/2021"]}
    with refused("swapped-dates", "--swapped-dates mend"):
        parse(cells, date_format=date_format)
    for answer, day in {"mend": APRIL_3, "keep": MARCH_4}.items():
        assert parse(cells, date_format=date_format, swapped_dates=answer)["day"].tolist() == [day, APRIL_25]


def test_a_day_above_twelve_among_converted_dates_shows_that_none_is_swapped():
    assert parse({"date": ["2021-03-04", "2021-04-25", "26/04/2021"]})["day"].iloc[0] == MARCH_4


def test_a_placeholder_far_from_the_shifted_dates_is_no_baseline():
    rows = parse({"conversion_date": ["1970-01-01", "2150-03-04"]}, shifted_dates=True)
    assert rows["conversion_date"].fillna("").tolist() == ["", "2150-03-04"]


def test_a_date_among_the_labels_follows_the_order_of_the_visits():
    rows = parse({"date": ["25/04/2021"] * 3, "converted": ["03/04/2022", "", "1/5/48"]})
    assert rows["converted"].fillna("").tolist() == ["2022-04-03", "", "1948-05-01"]


@pytest.mark.parametrize(("role", "days"), [("day", 12), ("week", 84), ("month", 365.25)])
def test_time_since_baseline_becomes_days(role, days):
    assert parse({role: ["0", "12", "-"]})["day"].fillna(-1).tolist() == [0, days, -1]


def test_a_date_outranks_other_times_and_two_others_are_a_question():
    assert parse({"week": ["4"], "date": ["2021-04-03"]}).iloc[0].to_dict() == {"day": APRIL_3, "week": 4}
    with refused("ambiguous-time", "day and month"):
        parse({"day": ["3"], "month": ["4"]})
    rows = parse({"day": ["3"], "month": ["4"]}, columns={"month": "month"})
    assert rows.iloc[0].to_dict() == {"day": 121.75, "day_original": 3}


@pytest.mark.parametrize(("role", "year"), [("month", "year"), ("week", "Visit Year"), ("day", "YR")])
def test_a_part_of_a_calendar_date_is_not_taken_for_time_since_baseline(role, year):
    cells = {role: ["4", "12"], year: ["2020", "2021"]}
    with pytest.raises(InputError, match=f'"{role}" is ambiguous. Beside "{year}".*--column {role}={role}'):
        parse(cells)
    assert parse(cells, columns={role: role})["day"].count() == 2


def test_months_that_cannot_be_the_calendars_are_time_and_a_year_is_a_label():
    rows = parse({"month": ["0", "24"], "year": ["2020", "2022"]})
    assert rows.to_numpy().tolist() == [[0, 2020], [730.5, 2022]]
    assert parse({"month": ["12"], "birth_year": ["1950"]})["day"].tolist() == [365.25]


@pytest.mark.parametrize("role", ["year", "years"])
def test_time_may_be_in_years(role):
    assert parse({"Interval": ["0", "2"]}, columns={role: "Interval"})["day"].tolist() == [0, 730.5]


def test_spaces_of_any_kind_and_number_are_one_space_except_in_a_path():
    spellings = [
        "wet AMD",
        "wet  AMD",
        "wet\u00a0AMD",
        "\u202fwet \u00a0AMD\u3000",
        "wet\nAMD",
        "wet \u200bAMD",
    ]
    rows = parse({"path": "a  b.png", "site": spellings, "dx": spellings})
    assert rows.drop_duplicates().to_numpy().tolist() == [["a  b.png", "wet AMD", "wet AMD"]]


def test_na_is_a_name_for_a_site_or_a_patient_and_a_counted_blank_for_a_label():
    with pytest.warns(OctjaxWarning) as caught:
        rows = parse(
            {
                "patient_id": ["NA", "Nan", "1"],
                "site": ["NA", None, "n/a"],
                "dx": ["NA", "AMD", "NA"],
                "eye": "L",
            }
        )
    assert rows.drop(columns="eye").fillna("").to_numpy().tolist() == [
        ["NA", "NA", ""],
        ["Nan", "", "AMD"],
        ["1", "", ""],
    ]
    assert "2 in \"dx\" ('NA')" in str(caught[-1].message)


@pytest.mark.parametrize("cell", ["#REF!", "#DIV/0!", "#N/A", "#WERT!", "#NAME?", "#####"])
def test_an_error_value_is_no_class(cell):
    with pytest.warns(OctjaxWarning, match='row 2, column "dx": .* is read as blank'):
        assert parse({"eye": "L", "dx": ["#1", cell]})["dx"].fillna("").tolist() == ["#1", ""]


@pytest.mark.parametrize(
    ("header", "cell"), [("dx", '"'), ("dx", "〃"), ("conversion_date", "#####"), ("group_id", "#REF!")]
)
def test_a_cell_that_stands_for_a_value_stops_where_a_blank_would_mislead(header, cell):
    cells = {"eye": "L", header: ["2021-04-03", cell]}
    with pytest.raises(InputError, match=f'row 2, column "{header}": .* --accept blanks'):
        parse(cells)
    assert parse(cells, accept="blanks")[header].isna().tolist() == [False, True]


def test_full_width_characters_are_read_as_plain_ones():
    def wide(text):
        return "".join(chr(ord(character) + 0xFEE0) for character in text)

    rows = parse({"eye": [wide("OD"), "L"], "date": wide("2021/4/3"), "logmar": [wide("-0.5"), "1"]})
    assert rows.to_numpy().tolist() == [["R", APRIL_3, -0.5], ["L", APRIL_3, 1]]


def test_a_protocol_is_text():
    assert parse({"Protocol": ["1", "2"]})["protocol"].tolist() == ["1", "2"]


def test_a_mapped_header_takes_the_role():
    rows = parse({"Laterality": ["OD"], "eye": ["blue"]}, columns={"eye": "laterality"})
    assert rows.iloc[0].to_dict() == {"eye": "R", "eye_original": "blue"}
    with refused("unknown-column", '"MRN"'):
        parse({"id": ["1"]}, columns={"patient_id": "MRN"})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.250", "2"], [1.25, 2.0]),
        (["1,250", "0,5"], [1.25, 0.5]),
        (["1,250", "0.5"], [1250.0, 0.5]),
        (["1.250,5", "−3"], [1250.5, -3.0]),
        (["1 250", "1e3"], [1250, 1000]),
        (["TRUE", "false"], [True, False]),
        (["01", "2"], ["01", "2"]),
        (["12345678901234567", "2"], ["12345678901234567", "2"]),
        (["+", "-"], ["+", "-"]),
        (["20/40", "6/6"], ["20/40", "6/6"]),
    ],
)
def test_a_label_has_the_kind_of_its_column(cells, expected):
    values = parse({"value": cells})["value"].tolist()
    assert values == expected
    assert type(values[0]) is type(expected[0])


def test_a_mark_that_could_be_either_is_decided_by_the_table_or_the_user():
    assert parse({"cst": ["1,250"], "va": ["0,5"]})["cst"].iloc[0] == 1.25
    assert parse({"cst": ["1,250"], "va": ["0.5"]})["cst"].iloc[0] == 1250
    for cells in ({"cst": ["1,250"]}, {"cst": ["1.250"], "va": ["0,5"]}):
        with refused("ambiguous-decimal", 'row 1, column "cst"', "--decimal"):
            parse(cells)
    assert parse({"cst": ["1.250"], "va": ["0,5"]}, decimal=",")["cst"].iloc[0] == 1250


def test_a_word_among_numbers_is_pointed_out():
    with warned("text-in-numbers", 'row 3, column "va"', "'CF'"):
        assert parse({"va": ["70", "65", "CF"]})["va"].tolist() == ["70", "65", "CF"]


@pytest.mark.parametrize(
    ("role", "cell"),
    [
        ("eye", "OU"),
        ("eye", "1"),
        ("date", "2021-02-30"),
        ("date", "2021"),
        ("week", "W4"),
        ("day", "20210403"),
        ("split", "holdout"),
        ("spacing_y_um", "0"),
        ("patient_id", "1.23E+11"),
    ],
)
def test_a_bad_cell_is_named(role, cell):
    with pytest.raises(InputError) as error:
        parse({role: [cell]})
    assert f't.csv, row 1, column "{role}": {cell!r} is' in str(error.value)
