import base64
import csv
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import octjax
from octjax.common.wording import with_interval
from octjax.reporting.text import as_latex

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
NAMES = ["=SUM(1) <script>x</script>", "_a $\\frac$ & 5% 眼", "007", "NA"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))
        pictures = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")) for link in self.links]
        self.pictures = ["\n".join(ElementTree.fromstring(svg).itertext()) for svg in pictures]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") and value[0] != "#"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(store, tc_run, tmp_path_factory):
    marked = replace(store, scans=store.scans.assign(sex=store.scans["sex"].replace("F", "<b>F</b>")))
    encoders = dict.fromkeys(NAMES, tc_run) | {"NA": octjax.load_encoder(tc_run)}
    workdir = tmp_path_factory.mktemp("evaluation")
    return octjax.evaluate(
        "label_efficiency:smoke", marked, workdir, encoders=encoders, label=["sex", "layers"]
    )


def test_the_page_is_self_contained_and_has_every_figure(run):
    page = Page(run.path / "report.html")
    assert all(link.startswith("data:") for link in page.links)
    for label in ("labelled scans", "Calibration", "years between visits", "months ahead", "effective rank"):
        assert any(label in picture for picture in page.pictures), label
    for words in ("simulated", "do not cover pretraining seeds", "not checked", "predicted (orange)"):
        assert words in page.text


def test_each_figure_is_a_file_and_scans_are_kept_apart(run):
    shown = {base64.b64decode(link.partition(",")[2]) for link in Page(run.path / "report.html").links}
    assert {path.read_bytes() for path in (run.path / "figures").iterdir()} == shown
    assert not any(b"<image" in svg for svg in shown)
    [with_scans] = (run.path / "figures-with-scans").iterdir()
    assert b"<image" in with_scans.read_bytes()


def test_the_page_names_no_patient_and_no_path(run, store, tc_run):
    page = Page(run.path / "report.html")
    shown = page.text + "".join(page.pictures)
    assert not any(secret in shown for secret in (str(tc_run.path.parent), *store.scans["patient_id"]))


def test_users_text_stays_text_everywhere(run):
    page = Page(run.path / "report.html")
    assert not page.tags & {"script", "b"} and "<b>F</b>" in page.text
    [legend, *_] = [picture for picture in page.pictures if "labelled scans" in picture]
    assert all(name in page.text and name in legend for name in NAMES)
    assert run.results["encoder"].unique().tolist() == NAMES
    for file in run.path.glob("*.csv"):
        with file.open(encoding="utf-8", newline="") as opened:
            assert not any(cell.startswith("=") for row in csv.reader(opened) for cell in row)
    latex = (run.path / "table.tex").read_text(encoding="utf-8")
    assert r"\_a \$\textbackslash{}frac\$ \& 5\%" in latex and "simulated" in latex
    assert not re.search(r"(?<!\\)[%$_#]", latex)


def test_the_command_replaces_a_report_with_an_overview_that_shows_encoders_once(run, tc_run, cli, tmp_path):
    out = shutil.copy(run.path / "report.html", tmp_path / "all.html")
    assert cli(f"report {run.path} {run.path} {tc_run.path} --out {out}").code == 0
    alone, together = Page(run.path / "report.html"), Page(out)
    assert "At a glance" in together.text and "At a glance" not in alone.text
    assert "6 of 6" in together.text and not together.tags & {"script", "b"}
    # The training run adds its own curves to those of the evaluations' encoders.
    for label, times in {"labelled scans": 2, "years between visits": 1, "effective rank": 2}.items():
        counts = [sum(label in picture for picture in page.pictures) for page in (alone, together)]
        assert counts[1] == times * counts[0], label


def test_a_name_cannot_be_an_option_of_the_row_before():
    assert as_latex("[a]\n*b") == "{[}a] {*}b"


def test_numbers_have_the_digits_of_their_scale():
    assert with_interval(0.81234, 0.7, 1.0) == "0.812 (0.700 to 1.000)"
    assert with_interval(-0.5, -3.214, 2, "+") == "-0.50 (-3.21 to +2.00)"


def test_what_is_no_run_or_no_page_is_refused(tc_run, tmp_path):
    (folder := tmp_path / "folder.html").mkdir()
    (mine := tmp_path / "mine.html").write_text("<p>mine")
    for runs, out, cause in [
        (tc_run, mine, "not written by octjax"),
        (tmp_path, tmp_path / "page.html", "is not a run"),
        ([], tmp_path / "page.html", "at least one run"),
        (tc_run.path / "metrics.jsonl", tmp_path / "page.html", "is not a run"),
        (tc_run, folder, "not written by octjax"),
    ]:
        with pytest.raises(octjax.InputError, match=cause):
            octjax.report(runs, out)
    with pytest.raises(octjax.InputError, match="metrics"):
        _ = tc_run.results
