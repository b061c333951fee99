"""What a store remembers of how it was made, and forgets of those who withdrew, through later changes."""

import warnings
from pathlib import Path

import pytest
from causes import refused

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest import formats
from octjax.ingest.formats.series import Series
from octjax.ingest.update.transaction import changing
from octjax.storage.roles import iso_dates


def make(source, **options):
    return octjax.prepare(source, "store", (4, 4), **options)


def change(**options):
    return octjax.prepare("store", **options)


@pytest.mark.parametrize(
    ("declared", "first", "later"),
    [
        ("excel1904", "42800", "42890"),
        ("excel1904", "42800", "2021-06-05"),
        ("%d/%m/%y", "03/04/21", "05/06/21"),
        ("%d/%m/%y", "03/04/21", "2021-06-05"),
    ],
)
def test_added_dates_are_read_as_the_stores_were(declared, first, later, visits):
    make(visits("a", date=first).drop(columns="day"), date_format=declared)
    store = change(add=(table := visits("a", date=later).drop(columns="day")))
    assert (
        iso_dates(octjax.prepare(table, "other", (8, 8), splits_from=store).scans["day"])[0] == "2021-06-05"
    )
    assert iso_dates(store.scans["day"])[1] == "2021-06-05"


def test_a_table_that_contradicts_the_stores_flags_is_read_by_itself(visits):
    make(visits("a", date="03/04/21", cells="1.234").drop(columns="day"), date_format="%d/%m/%y", decimal=",")
    assert change(add=visits("b", cells="2.345").drop(columns="day")).scans["cells"].tolist() == [1234, 2345]
    other = visits("c", "d", date=["06/05/21", "06/25/21"], cells="2.345", logmar="0.5").drop(columns="day")
    with pytest.warns(OctjaxWarning, match="--decimal ',' is not used"):
        scans = change(add=other).scans
    assert (iso_dates(scans["day"])[2], scans["cells"][2]) == ("2021-06-05", 2.345)


def test_a_table_that_seems_to_be_in_another_code_page_than_the_stores_stops(visits):
    Path("first.csv").write_bytes(visits("a", note="сухая").to_csv(index=False).encode("koi8-r"))
    make("first.csv", encoding="koi8-r")
    Path("later.csv").write_bytes(visits("b", note="влажная").to_csv(index=False).encode("koi8-r"))
    with refused("encoding", "--encoding koi8-r"):
        change(add="later.csv")
    change(add="later.csv", encoding="koi8-r")
    visits("c", note="норма").to_csv("unicode.csv", index=False)
    assert change(add="unicode.csv").scans["note"].tolist() == ["сухая", "влажная", "норма"]


def test_labels_have_shifted_dates_if_the_store_has(visits):
    make(visits("a", date="2150-01-02").drop(columns="day"), shifted_dates=True)
    Path("ehr.csv").write_text("patient_id,eye,date,grade\na,L,2150-01-02,3\n")
    assert change(labels="ehr.csv").scans["grade"].tolist() == [3]


def test_shares_given_for_one_addition_are_not_kept(visits):
    make(visits(*"abcd"), split="50/25/25")
    assert change(add=visits("e"), split="0/0/100").scans["split"][4] == "test"
    assert change(add=visits(*"fgh")).scans["split"].value_counts()["train"] == 4


def test_added_text_is_spelt_as_the_first_release_stored_it(visits):
    scans = make(visits("a")).scans
    scans.assign(diagnosis="dry\u00a0AMD", site="St  Mary").pipe(_rewrite)
    scans = change(add=visits("a", "b", diagnosis=["dry AMD", "wet AMD"], site="St Mary")).scans
    assert scans["diagnosis"].tolist() == ["dry\u00a0AMD", "dry\u00a0AMD", "wet AMD"]
    assert set(scans["site"]) == {"St  Mary"}


def _rewrite(scans):
    with changing(Path("store")) as rewriting:
        rewriting.commit("Rewrote it.", scans=scans)


@pytest.mark.parametrize("options", [{}, {"spacing_um": (8, 20)}])
def test_a_corrected_protocol_slice_or_spacing_stops_the_adding(options, visits):
    table = visits("a", "b", "c", protocol="macula", slice=3, spacing_y_um=4, spacing_x_um=[10, 10, 12])
    make(table, **options)
    with warnings.catch_warnings(action="error", category=OctjaxWarning):
        change(add=table)
    for role, value in (("protocol", "disc"), ("slice", 7), ("spacing_x_um", 5)):
        corrected = table.assign(**{role: table[role].mask(table.index == 1, value)})
        with pytest.raises(InputError, match=rf"new {role.split('_')[0]} for 1 stored scans .*\(1.png\)"):
            change(add=corrected)


def test_photographs_do_not_join_oct_unasked(visits, monkeypatch):
    def of_kind(modality):
        monkeypatch.setattr(formats, "has_header", lambda _: True)
        monkeypatch.setattr(formats, "describe", lambda *_: [Series(frames=1, modality=modality)])

    of_kind("OPT")
    make(visits("a"))
    assert len(change(add=visits("b"))) == 2
    of_kind("OP")
    with pytest.raises(InputError, match="are OPT, and the source has OP"):
        change(add=visits("c"))
    assert len(change(add=visits("c"), modality="OP")) == 3


def test_a_withdrawn_scans_path_leaves_other_patients_labels_for_good(visits, picture, prepare):
    table = visits("12", "54321", "b", "c", copy_of=[None, None, "x-54321.png", "0.png"], seen="2021-12-01")
    table = table.assign(note=["", "", "twin of 54321", "654321"]).replace("1.png", "wet/x-54321.png")
    picture("wet/x-54321.png")
    make(table)
    with pytest.warns(OctjaxWarning, match=r'id in their "note" \(1 scans\)\. Correct'):
        store = change(withdraw=["54321", "12"])
    assert store.scans["copy_of"].isna().all() and store.history[-1]["labels"] == ["copy_of"]
    for again in (change(add=table), prepare(table, splits_from="store")):
        assert again.scans["copy_of"].isna().all()


def test_a_withdrawn_id_does_not_return_to_the_record(visits, prepare):
    make(visits("P-001", "b"))
    change(withdraw="P-001")
    table = visits("c", "d", None).assign(path=lambda table: [table["path"][0], "p-001_1.png", "P-001x.png"])
    table.to_csv("with P-001.csv", index=False)
    change(add="with P-001.csv", skip_bad=True)
    for store in (octjax.open_store("store"), prepare("with P-001.csv", splits_from="store", skip_bad=True)):
        assert "p-001" not in (store.path / "store.json").read_text().lower()
        assert len(store.record["skipped"]) == 2
