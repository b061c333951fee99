"""Merged cells, formulas and headers of several rows; and one manifest, however a spreadsheet saves it."""

import csv
import datetime
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from causes import refused
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest.options import Options
from octjax.ingest.tables.read import read_sources
from octjax.storage.roles import label_columns


def read(source, **options):
    listing = read_sources(source, Options(**options), Path("scratch"), need_paths=False)
    listing.settle()
    return listing.scans


def workbook(rows, merged=(), hidden=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for span in merged:
        book.active.merge_cells(span)
    for number in hidden:
        book.active.row_dimensions[number].hidden = True
    book.save("book.xlsx")
    return "book.xlsx"


def text_file(rows, encoding="utf-8", **dialect):
    with Path("table.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return "table.csv"


def with_saved_result(path, attributes, value):
    """Gives every formula the value that a spreadsheet program would have saved with it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            text = (
                text.replace("><f>", f"{attributes}><f>").replace("<v />", "<v/>").replace("<v></v>", "<v/>")
            )
            archive.writestr(name, text.replace("<v/>", f"<v>{value}</v>"))
    return path


def test_a_merged_cell_holds_for_all_its_rows_and_named_columns():
    rows = [
        ["path", "patient_id", "dx", "fellow_dx", "note"],
        ["a.png", "1", "AMD", None, "blurred"],
        ["b.png"],
        ["c.png", "2", None, "DME"],
    ]
    scans = read(workbook(rows, merged=["B2:B3", "C2:D3", "E1:F1", "E2:F2"]))
    assert scans[["patient_id", *label_columns(scans)]].fillna("").to_numpy().tolist() == [
        ["1", "AMD", "AMD", "blurred"],
        ["1", "AMD", "AMD", ""],
        ["2", "", "DME", ""],
    ]


def test_a_formula_needs_a_saved_value():
    rows = [["patient_id", "va", "logmar"], ["1", 70, "=1.7-B2/50"]]
    with pytest.raises(InputError, match='row 2, column "logmar": the formula in C2 has no saved value'):
        read(workbook(rows))
    with pytest.raises(InputError, match="the formula in C2"):  # The stand-in that XlsxWriter saves.
        read(with_saved_result(workbook(rows), "", 0))
    assert read(with_saved_result(workbook(rows), "", 0.3))["logmar"].tolist() == [0.3]
    assert read(with_saved_result(workbook(rows), ' t="str"', ""))["logmar"].isna().all()
    with pytest.warns(OctjaxWarning, match=r"\(cell C2\): '#REF!' is a spreadsheet's error"):
        assert read(with_saved_result(workbook(rows), ' t="e"', "#REF!"))["logmar"].isna().all()


def test_a_column_of_dates_that_are_all_formulas_is_not_taken_for_empty():
    with pytest.raises(InputError, match="the formula in B2"):
        read(workbook([["patient_id", "date"], ["1", "=DATE(2021,4,3)"]]))


def test_hidden_rows_stop_until_they_are_read_or_skipped():
    rows = [["Clinic"], ["patient_id", "dx"], ["1", "wet"], ["2"], ["3", "dry"]]
    book = workbook(rows, merged=["B3:B4"], hidden=[3])
    with refused("hidden-rows", "(1 in all: row 3)", "--hidden-rows"):
        read(book)
    assert read(book, hidden_rows="read")["patient_id"].tolist() == ["1", "2", "3"]
    shown = read(book, hidden_rows="skip")
    assert shown[["patient_id", "dx"]].to_numpy().tolist() == [["2", "wet"], ["3", "dry"]]
    assert len(read(workbook(rows, hidden=[1, 6]))) == 3  # A title or an empty row is no scan.


@pytest.mark.parametrize("save", [workbook, text_file])
@pytest.mark.parametrize(
    ("header", "names"),
    [
        (
            [["patient_id", "RNFL", "", "Age", "VF", ""], ["", "Mean", "S", "", 0, 1]],
            "rnfl_mean rnfl_s age vf_0 vf_1",
        ),
        (
            [["", "VA", "", "", "IOP", ""], ["patient_id", "OD", "OS", "Age", "OD", "OS"]],
            "va_od va_os age iop_od iop_os",
        ),
        (
            [["patient_id", "OCT", "", "", "", "Age"], ["", "RNFL", "", "GCL"], ["", "S", "I", "S", "I"]],
            "oct_rnfl_s oct_rnfl_i oct_gcl_s oct_gcl_i age",
        ),
        ([["patient_id", "Done?", "Done?", "done_2", "DONE", "Age"]], "done done_3 done_2 done_4 age"),
    ],
)
def test_grouped_and_repeated_headers_name_each_column(header, names, save):
    scans = read(save([["Glaucoma clinic"], *header, ["a", 1, 2, 3, 4, 5]]))
    assert scans[label_columns(scans)].to_dict("records") == [
        dict(zip(names.split(), range(1, 6), strict=True))
    ]


@pytest.mark.parametrize("save", [workbook, text_file])
def test_a_row_of_units_is_part_of_the_header(save):
    rows = [
        ["patient_id", "dx", "IOP", "HbA1c", "CST"],
        ["", "-", "mmHg", "%", "(µm)"],
        ["a", "wet", 15, 6, 300],
    ]
    scans = read(save(rows))
    assert scans[label_columns(scans)].to_dict("records") == [
        {"dx": "wet", "iop_mmhg": 15, "hba1c": 6, "cst_µm": 300}
    ]
    with pytest.raises(InputError, match=r"row 2.* is blank"):
        read(save([rows[0], ["", "dry"], rows[2]]))


@pytest.mark.parametrize("note", ["\nwet, new", "dry,\nstable", "plan:\n1, drops\n2, laser, soon"])
def test_a_note_of_several_lines_is_not_taken_for_rows(note):
    assert len(read(text_file([["patient_id", "dx", "note"], ["1", "wet", note], ["2", "dry", ""]]))) == 2


def test_lines_in_a_cell_that_may_be_rows_stop_the_reading():
    table = text_file([["patient_id", "dx", "note"], ["ann", "wet", "see\nbob,dry,x,5"]])
    with pytest.raises(InputError, match=r"one row of lines 2 to 3.* --accept multiline-cells"):
        read(table)
    assert len(read(table, accept="multiline-cells")) == 1


def test_a_cell_may_have_several_lines():
    rows = [
        ["patient_id", "note", "va"],
        ["1", "wet, active\nsee again, soon, with OCT", 70],
        ["2", "dry", 60],
    ]
    assert read(text_file(rows))["va"].tolist() == [70, 60]


@pytest.mark.parametrize(
    ("header", "role"), [("days", "day"), ("Interval Years", "year"), ("Scan date", "date")]
)
def test_a_column_that_may_be_the_time_is_named(header, role):
    with pytest.warns(OctjaxWarning, match=f"gives no time.* --column {role}='?{header}"):
        read(pd.DataFrame({"patient_id": ["1"], "eye": "L", header: 44289}))


def test_both_sheets_of_grape_agree_with_its_manifest(real_data):
    book, manifest = real_data / "grape/VF_and_clinical_information.xlsx", real_data / "grape/manifest.csv"
    columns = {"patient_id": "Subject Number", "eye": "Laterality", "path": "Corresponding CFP"}
    baseline = read(f"{book}#Baseline", columns=columns)
    visits = read(f"{book}#Follow-up", columns={**columns, "year": "Interval Years"})
    assert (len(baseline), len(visits), visits["path"].count()) == (263, 1115, 631)

    expected = pd.read_csv(manifest).assign(path=lambda table: table["path"].str.removeprefix("images/"))
    first, later = (table.merge(expected, on="path") for table in (baseline, visits))
    pd.testing.assert_series_equal(first["oct_rnfl_thickness_mean"], first["rnfl_mean"], check_names=False)
    # The authors' years have 365 days.
    assert len(later) == 631 and ((later["day_x"] / 365.25 * 365).round() == later["day_y"]).all()


VISITS = st.lists(
    st.tuples(
        st.sampled_from(["007", "NA", "Zoë", "12 345"]),
        st.sampled_from("LR"),
        st.dates(datetime.date(2005, 1, 1), datetime.date(2024, 12, 31)),
        st.none() | st.integers(-300, 3000).map(lambda number: number / 1000),
        st.sampled_from([None, "wet AMD", "œdème", 'AMD, "dry"; mild', "None"]),
    ),
    max_size=5,
)
# This row settles the order of day and month, and the decimal mark.
LAST_VISIT = ("120", "L", datetime.date(2021, 9, 25), 0.5, "normal")


@settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # Shrinking a failure takes minutes.
)
@given(
    visits=VISITS,
    separator=st.sampled_from([",", ";", "\t", "xlsx"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    date_form=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%Y", "%d-%b-%y", "serial"]),
    decimal=st.sampled_from(".,"),
    space=st.sampled_from(["", " ", "\u00a0"]),
    above=st.sampled_from([[], [["Macula clinic"], []]]),
    margin=st.integers(0, 1),
)
def test_a_manifest_reads_the_same_however_a_spreadsheet_saves_it(
    visits, separator, encoding, line_end, quoting, date_form, decimal, space, above, margin
):
    def cell(value):
        if isinstance(value, str):
            return space + value.replace(" ", f" {space}") + space
        if separator == "xlsx" or value is None:
            return value
        if isinstance(value, float):
            return str(value).replace(".", decimal)
        serial = (value - datetime.date(1899, 12, 30)).days
        return serial if date_form == "serial" else value.strftime(date_form)

    visits = [*visits, LAST_VISIT]
    table = [["Patient ID", "Eye", "Date", "LogMAR", "Diagnosis"], *visits, [None] * 5]
    rows = above + [[None] * margin + [*map(cell, row)] + [None] * margin for row in table]
    dialect = {"delimiter": separator, "lineterminator": line_end, "quoting": quoting}
    named = encoding if encoding == "cp1252" else None  # One accented word cannot tell the code pages apart.
    source = workbook(rows) if separator == "xlsx" else text_file(rows, encoding, **dialect)
    scans = read(source, encoding=named)

    assert label_columns(scans) == ["logmar", "diagnosis"]
    found = scans[["patient_id", "eye", "day", "logmar", "diagnosis"]].to_numpy(object, na_value=None)
    epoch = datetime.date(1970, 1, 1)
    assert found.tolist() == [[id_, eye, (day - epoch).days, *rest] for id_, eye, day, *rest in visits]
