"""A manifest as people save it gives the same store as the clean one."""

import bz2
import datetime
import gzip
import lzma
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest.tables.files import decode_text


def text(table, **options):
    return table.to_csv(index=False, **options)


def with_dates(table, form):
    return table.assign(date=pd.to_datetime(table["date"]).dt.strftime(form))


def spaced(table):
    header, *rows = text(table).splitlines()
    return "\n".join([header, "", *rows[:3], ",,,,,", header, *rows[3:], "", ",,,,,"])


SAVED = {
    "tabs": lambda table: text(table, sep="\t").encode(),
    "semicolons and decimal commas": lambda table: text(table, sep=";", decimal=",").encode(),
    "byte-order mark": lambda table: text(table).encode("utf-8-sig"),
    "Excel's Unicode text": lambda table: text(table, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "Windows": lambda table: text(table, lineterminator="\r\n").replace("/", "\\").encode("cp1252"),
    "title": lambda table: ("Macula clinic, export of May\nSite:;North\n\n" + text(table, sep=";")).encode(),
    "empty rows and a repeated header": lambda table: spaced(table).encode(),
    "headers": lambda table: text(
        table, header=["PATH", " Patient ID ", "Eye", "Date", "LogMAR", "Diagnosis"]
    ).encode(),
    "NA": lambda table: text(table, na_rep="NA").encode(),
    "padding": lambda table: text(table.assign(patient_id=" " + table["patient_id"] + "\u00a0")).encode(),
    "protected ids": lambda table: text(table.assign(patient_id='="' + table["patient_id"] + '"')).encode(),
    "no-break spaces": lambda table: (
        text(table.rename(columns=lambda name: f"\u202f{name}\u00a0").replace(" ", "\u00a0 ", regex=True))
        .replace(",L,", ",\u2007left\u00a0eye\u202f,")
        .encode()
    ),
    "OS and OD": lambda table: text(table.replace({"eye": {"L": "os", "R": "O.D."}})).encode(),
    "left and right": lambda table: text(table.replace({"eye": {"L": "Left", "R": "RIGHT"}})).encode(),
    "day first": lambda table: text(with_dates(table, "%d.%m.%Y")).encode(),
    "month first": lambda table: text(with_dates(table, "%m/%d/%y %I:%M %p")).encode(),
}


def assert_is_the_clinic(store):
    scans = store.scans
    assert list(scans["path"]) == [f"scans/{number}.png" for number in range(8)]
    assert list(scans["patient_id"][::2]) == ["007", "012", "Zoë", "120"]
    assert "".join(scans["eye"]) == "LLRRLLRR"
    assert list(scans["day"]) == [18720, 18895] * 4  # 51 years with 13 leap days, and 92 or 267 days more.
    assert list(scans["logmar"].fillna(9)) == [0.5, 0.25, 1.125, 9, -0.1, 0, 0.3, 1]
    assert list(scans["diagnosis"].fillna("")[2:7]) == ["œdème", "", "None", "None", "AMD, wet"]
    assert list(scans)[-2:] == ["logmar", "diagnosis"]


@pytest.mark.parametrize("way", SAVED)
def test_text_as_people_save_it(way, clinic, prepare):
    Path("saved.csv").write_bytes(SAVED[way](clinic))
    assert_is_the_clinic(prepare("saved.csv"))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_table_is_read(suffix, module, clinic, prepare):
    Path(f"saved.csv.{suffix}").write_bytes(module.compress(text(clinic).encode()))
    assert_is_the_clinic(prepare(f"saved.csv.{suffix}"))


def test_every_kind_of_table_gives_one_store(clinic, prepare):
    typed = clinic.assign(date=pd.to_datetime(clinic["date"]) + pd.Timedelta(hours=23))
    typed.set_index("patient_id").to_parquet("saved.parquet")
    typed.to_excel("saved.xlsx", index=False, startrow=2, startcol=1)
    clean = prepare("clinic.csv")
    assert_is_the_clinic(clean)
    for source in ("saved.parquet", "saved.xlsx", typed):
        store = prepare(source)
        pd.testing.assert_frame_equal(store.scans, clean.scans)
        assert store.fingerprint == clean.fingerprint


def test_a_workbook_is_read_as_it_is_shown(picture, prepare):
    picture("a.png")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the export"])
    sheet = workbook.create_sheet("Visits")
    sheet.append(["path", "patient_id", "date"])
    sheet.append(["a.png", 7, datetime.date(2021, 4, 3)])
    sheet["B2"].number_format = "000"
    workbook.save("book.xlsx")
    assert prepare("book.xlsx").scans.loc[0, ["patient_id", "day"]].tolist() == ["007", 18720]

    workbook.copy_worksheet(sheet).title = "Old"
    workbook["Old"]["B2"] = 8
    workbook.save("book.xlsx")
    with pytest.raises(InputError, match=r"book\.xlsx#Visits"):
        prepare("book.xlsx")
    assert prepare("book.xlsx#Old").scans["patient_id"][0] == "008"


@pytest.mark.parametrize("words", [("≥70", "<70"), ("≤6/60", "−1"), ("é", "e")])
def test_valid_utf_8_is_never_taken_for_another_encoding(words):
    rows = "".join(f"i/{n % 80}.png,P{n:03},R,2021-04-03,{words[n % 2]}\n" for n in range(300))
    Path("a.csv").write_text(f"path,patient_id,eye,date,group\n{rows}", encoding="utf-8")
    assert words[0] in repr(octjax.inspect("a.csv", images=False))


@pytest.mark.parametrize(
    ("encoding", "printed", "words"),
    [
        ("cp1251", "1251", ["влажная форма", "сухая форма", "норма"]),
        ("cp932", "932", ["加齢黄斑変性", "糖尿病黄斑浮腫", "正常"]),
        ("cp1253", "1253", ["οίδημα", "φυσιολογικό"]),
        ("cp949", "949", ["황반변성", "정상"]),
        ("cp950", "Big5", ["黃斑部病變", "糖尿病黃斑水腫", "正常"]),
        ("cp874", "874", ["จอประสาทตาเสื่อม", "ปกติ"]),
        ("cp1252", "1252", ["DMLA sèche", "œdème maculaire"]),
    ],
)
def test_a_windows_code_page_is_detected_and_printed(encoding, printed, words, cli):
    rows = "".join(f"P{n},{words[n % len(words)]}\r\n" for n in range(12))
    Path("a.csv").write_bytes(f"patient_id,diagnosis\r\n{rows}".encode(encoding))
    outcome = cli("inspect a.csv")
    assert printed in outcome.err and all(word in outcome.out for word in words)


def test_a_header_in_micrometres_is_read_from_a_western_code_page():
    table = "patient_id,CST (µm)\r\n" + "".join(f"P{n},{250 + n}\r\n" for n in range(12))
    assert decode_text("a.csv", table.encode("cp1252"))[0] == table


def among_paths(words, encoding):
    cells = [*words, *["Bonn"] * 40]
    rows = "".join(f"scans/{n}.png,P{n},L,2021-04-03,{cell}\r\n" for n, cell in enumerate(cells))
    return f"path,patient_id,eye,date,site\r\n{rows}".encode(encoding)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "Köln"), ("cp1251", "сухая"), ("cp932", "正常"), ("cp949", "정상")]
)
def test_a_single_word_among_paths_and_dates_is_read(encoding, word):
    assert word in decode_text("a.csv", among_paths([word] * 6, encoding))[0]


@pytest.mark.parametrize("word", ["250 µm", "Genève"])
def test_a_word_that_several_code_pages_fit_is_shown_in_each(word):
    with pytest.warns(OctjaxWarning, match=rf"first of '{word}' \(--encoding Windows-1252\), '.*--encoding"):
        assert word in decode_text("a.csv", among_paths([word] * 6, "cp1252"))[0]


@pytest.mark.parametrize("words", ["5 µm, 20 µm, 250 µm", "à droite", "½, ¼", "Tromsø, mm³, Müller"])
def test_western_text_that_looks_like_another_language_stops_with_its_own_reading_on_offer(words):
    with refused("encoding", f"'{words}' (--encoding Windows-1252)"):
        decode_text("a.csv", among_paths(words.split(", "), "cp1252"))


def test_a_letter_far_down_a_table_is_not_missed():
    assert decode_text("a.csv", b"1,normal\n" * 50_000 + "2,≥70".encode())[0].endswith("≥70")


def test_another_encoding_can_be_named(clinic, prepare):
    Path("saved.csv").write_bytes(text(clinic.assign(diagnosis="отёк", patient_id="1")).encode("koi8-r"))
    assert prepare("saved.csv", encoding="koi8-r").scans["diagnosis"][0] == "отёк"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "path,patient_id\n", "has no rows"),
        (
            "a.csv",
            "file,mrn\na.png,1",
            "gives no patient_id; it has file, mrn. Name its column with --column",
        ),
        ("a.csv", "patient_id,eye,Eye\n1,L,R", 'two columns of one name, "eye" and "Eye"'),
        ("a.csv", "patient_id,eye,eye\n1,L,R", "two columns of one name"),
        ("a.csv", 'patient_id,note\n1,ok\n2,"open\n3,ok\n', "row 3: .* unmatched quotation mark"),
        ("a.csv", "patient_id,logmar\n1,0,5\n2,1", "row 2: has 3 cells under 2 headers"),
        ("a.csv", "patient_id\n\0\0\0\0\0\0\0\0", "NUL bytes"),
        ("a.xlsx", "patient_id\n1", "cannot be read as a table"),
        ("a.parquet", "PAR1", "cannot be read as a table"),
        ("a.xls", "", "Save it as .xlsx or CSV"),
        ("a.zip", "PK", "is an archive. Unpack it"),
        ("a.tar.gz", "", "is an archive. Unpack it"),
        ("a.csv.gz", "patient_id\n1", "cannot be read as a table"),
        ("a.tsv", 'patient_id\tdx\n1\twet\n2\t"\n3\tdry\n4\t"\n', "line 3: .* runs on to line 5"),
        ("a.csv", 'patient_id,dx,va\n1,wet,1\n2,",2\n3,",3\n', "line 3: .* runs on to line 4"),
        ("a.csv", 'patient_id,dx,va\n1,"wet,1\n2,dry,2\n3,dry,3"\n', "line 2: .* runs on to line 4"),
        (
            "a.csv",
            'patient_id,dx,note\nP1,wet,"see\nP2,dry,x, y\nP3,dry,5"\n',
            "line 2: .* runs on to line 4",
        ),
        ("a.tsv", 'patient_id\tdx\tnote\n1\twet\t"see\n2\tdry\n3\tdry\t5"\n', "line 2: .* runs on to line 4"),
        ("a.csv", 'patient_id, dx, note\n1, wet, "see\n2, dry, x, 5"\n', "line 2: .* runs on to line 3"),
    ],
)
def test_a_broken_table_is_explained(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        octjax.inspect(name)
