"""How a store, a run and results show themselves in a notebook."""

import base64
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image

import octjax
from octjax.common import drawing
from octjax.storage.run import Run

HOSTILE = "<script>alert('x')</script> \"$^$\" &amp;"


def shown(thing):
    return BeautifulSoup(thing._repr_html_(), "html.parser")


def facts(page):
    return {row.th.text: row.td.text for row in page.table.find_all("tr")}


def pictures(page):
    encoded = (image["src"].removeprefix("data:image/png;base64,") for image in page.find_all("img"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded]


@pytest.fixture
def run(tmp_path):
    """Six steps of TC."""
    return Run(shutil.copytree(Path(__file__).parent / "fixtures" / "run_v1", tmp_path / "run"))


def edit_record(run, edit):
    edit(record := run.record)
    (run.path / Run.RECORD).write_text(json.dumps(record))


def test_a_store_shows_its_counts_and_scans_but_no_patient_id(store):
    page = shown(store)
    assert facts(page)["scans"] == f"{len(store.scans)} of 32×40×1, simulated"
    assert facts(page)["patients"] == "40"
    assert f"B {store.scans['site'].eq('B').sum()}" in facts(page)["sites"]
    assert [scan.shape for scan in pictures(page)] == [(120, 150)] * 6
    assert pictures(page)[-1].mean() == pytest.approx(store.images[-1].mean(), abs=0.5)
    assert not any(patient in page.text for patient in store.scans["patient_id"])


def test_a_store_of_one_photograph_without_a_site_shows_it_in_colour(tmp_path):
    Image.new("RGB", (20, 20), (200, 30, 10)).save(tmp_path / "eye.png")
    table = pd.DataFrame({"path": ["eye.png"], "patient_id": ["1"]})
    with pytest.warns(UserWarning):
        page = shown(octjax.prepare(table, tmp_path / "store", (16, 16), root=tmp_path))
    [photograph] = pictures(page)
    assert (photograph == (200, 30, 10)).all()
    assert list(facts(page)) == ["scans", "patients", "splits", "labels"]


def test_a_stores_text_stays_text(store):
    page = shown(replace(store, path=Path(HOSTILE), scans=store.scans.assign(site=HOSTILE)))
    assert page.script is None
    assert page.b.text == f"Store {HOSTILE}" and facts(page)["sites"].startswith(HOSTILE)


def test_a_training_run_shows_its_curves_and_first_views(run):
    page = shown(run)
    assert (facts(page)["method"], facts(page)["steps"]) == ("tc", "6 of 6")
    curves, views = pictures(page)
    assert curves.std() > 0
    assert np.array_equal(views, Image.open(run.path / Run.PAIRS))


def test_the_loss_is_drawn_first_and_the_bookkeeping_not_at_all(run, monkeypatch):
    rows = [{"step": 1, "align": 2.0, "loss": None, "skipped": 1, "site/A/loss": 3.0}]
    (run.path / Run.METRICS).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    drawn, panels = [], drawing.panels
    monkeypatch.setattr(drawing, "panels", lambda *a, **k: drawn.append(panels(*a, **k)) or drawn[0])
    shown(run)
    assert [axes.get_ylabel() for axes in drawn[0][1]] == ["loss", "align"]


def test_a_run_that_has_logged_nothing_shows_its_facts(run):
    (run.path / Run.METRICS).unlink()
    (run.path / Run.PAIRS).unlink()
    page = shown(run)
    assert facts(page)["steps"] == "0 of 6" and not pictures(page)


def test_only_a_run_across_sites_says_that_it_is_federated(run):
    assert "federated" not in facts(shown(run))
    across = {"sites_scans_steps": [["A", 9, 3], ["B", 9, 3]], "federation": {"algorithm": "fedprox"}}
    edit_record(run, lambda record: record.update(across))
    assert facts(shown(run))["federated"] == "by fedprox over 2 sites"


def test_a_runs_text_stays_text(run):
    def edit(record):
        record["octjax"]["store"]["cohort"] = HOSTILE
        record["octjax"]["supplied"] = {"pairs": ["days = 90", "class Fellows", "class PairRule"]}

    edit_record(run, edit)
    (run.path / Run.METRICS).write_text(json.dumps({"step": 1, HOSTILE: 1.0}) + "\n")
    page = shown(run)
    assert page.script is None and len(pictures(page)) == 2
    assert facts(page)["cohort"].startswith(HOSTILE) and facts(page)["pairs"] == "Fellows"


def test_results_show_their_table_and_their_report_in_a_frame_that_runs_no_script(run):
    edit_record(run, lambda record: record.update(method="evaluation"))
    (run.path / Run.REPORT).write_text(report := f"<h1>µm</h1>{HOSTILE}", encoding="utf-8")
    pd.DataFrame({"encoder": [HOSTILE], HOSTILE: ["0.900 (0.800 to 0.950)"]}).to_csv(
        run.path / "table.csv", index=False
    )
    page = shown(run)
    cells = [cell.text for cell in page.find_all("table")[1].find_all(["th", "td"])]
    assert cells == ["encoder", HOSTILE, HOSTILE, "0.900 (0.800 to 0.950)"]
    assert page.iframe["srcdoc"] == report and not page.iframe["sandbox"]
    assert page.script is None and page.h1 is None and not pictures(page)
