"""`octjax demo` at smoke size: what it prints, that it resumes, and that it spares other folders."""

import io
import re
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import pytest

import octjax.commands.demo
from octjax.__main__ import main
from octjax.storage.run import Run

pytestmark = pytest.mark.usefixtures("cli")  # which puts the logger back


def interrupt(*_, **__):
    raise KeyboardInterrupt


def written(folder):
    """When each file that took training or simulating was last written."""
    patterns = (
        "cohort/images/*",
        "store/images.npy",
        "pretrained/checkpoints/*/*",
        "federation/models/*/*.npy",
    )
    files = [list(folder.glob(pattern)) for pattern in patterns]
    assert all(files)
    return {file: file.stat().st_mtime_ns for own in files for file in own}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("home") / "octjax-demo"


@pytest.fixture(scope="module")
def printed(folder):
    """Of a demo in the default folder, which was stopped twice on the way."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as out:
        patch.chdir(folder.parent)
        patch.setattr(shutil, "which", lambda name: None)
        patch.setattr(sys, "argv", [".venv/bin/octjax"])
        for step in ("prepare", "evaluate"):
            with pytest.MonkeyPatch.context() as stop:
                stop.setattr(octjax.commands.demo, step, interrupt)
                assert main(["demo", "--smoke"]) == 130
        assert main(["demo", "--smoke"]) == 0
    return out.getvalue()


def test_it_prints_the_runs_own_scores_as_simulated(printed, folder):
    titles = [line for line in printed.splitlines() if "AUROC" in line or "C-index" in line]
    assert len(titles) == 4 and all("(simulated)" in title for title in titles)
    staging, conversion, study = (
        Run(folder / name).results for name in ("staging", "forecast", "federation")
    )
    rows = [
        staging.query("labels == 100").sort_values("task", kind="stable"),
        conversion,
        study.query("scope == 'pooled'").rename(columns={"model": "encoder"}),
    ]
    expected = [
        (row.encoder, f"{row.value:.3f}")
        for row in pd.concat(rows).query("metric in ['auroc', 'c_index']").itertuples()
    ]
    assert len(expected) == 11
    assert re.findall(r"^  (\w[\w ]*?) +(\d\.\d{3}) \(", printed, re.MULTILINE) == expected


def test_it_names_one_report_with_every_part_and_writes_nothing_beside_its_folder(printed, folder):
    assert re.findall(r"\S+\.html", printed) == ["octjax-demo/report.html"]
    page = (folder / "report.html").read_text(encoding="utf-8")
    for part in (
        "At a glance",
        "Late against early AMD",
        "Time to conversion",
        "learn time",
        "gain by joining",
    ):
        assert part in page
    assert list(folder.parent.iterdir()) == [folder]


def test_the_same_command_again_trains_nothing_and_gives_the_same_scores(printed, folder, cli):
    before = written(folder)
    again = cli(f"demo --smoke --workdir {folder}")
    assert again.code == 0 and written(folder) == before
    assert again.out.partition("The report")[0] == printed.partition("The report")[0]
    assert re.findall(r"^\[(\d)/6\]", again.err, re.MULTILINE) == list("123456")


def test_it_ends_with_three_commands_that_work(printed, folder, tmp_path, monkeypatch):
    scans = pd.read_csv(folder / "cohort" / "manifest.csv").head(400)
    scans = scans.assign(path=[folder / "cohort" / path for path in scans["path"]], diagnosis=scans["sex"])
    monkeypatch.chdir(tmp_path)
    scans[["path", "patient_id", "eye", "date", "diagnosis"]].to_csv("visits.csv", index=False)
    lines = printed.replace("\\\n", "").replace(":small", ":smoke").splitlines()[-3:]
    for program, *words in map(shlex.split, lines):
        assert program == ".venv/bin/octjax"  # as it was started, since `octjax` is not on the path
        assert main(words) == 0
    assert Path("comparison/report.html").exists()


def test_it_refuses_to_resume_at_another_size(printed, folder, cli):
    before = written(folder)
    outcome = cli(f"demo --workdir {folder}")
    assert outcome.code == 2 and "--smoke" in outcome.err and written(folder) == before


@pytest.mark.parametrize("workdir", [".", "report.html", "report.html/demo"])
def test_it_refuses_a_place_that_holds_other_things(workdir, cli, tmp_path):
    (mine := tmp_path / "report.html").write_text("mine")
    outcome = cli(f"demo --workdir {tmp_path / workdir}")
    assert outcome.code == 2 and "--workdir" in outcome.err
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
