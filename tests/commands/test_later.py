"""An evaluation after its labels have changed, or its project's folder has moved."""

import json
import shutil
import warnings
from pathlib import Path
from runpy import run_path

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned

import octjax
from octjax.errors import InputError
from octjax.inference.sources import Source, relative_paths
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run

pytestmark = [
    pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning"),
    pytest.mark.usefixtures("blank_figures"),
]
RELEASE = Path(__file__).parents[1] / "fixtures" / "release_v1"


def evaluate(project, encoder="runs/tc", workdir="results/first"):
    config = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": (), "subsets.seeds": 1})
    encoders = {"tc": project / encoder}
    return octjax.evaluate(
        config, project / "store", project / workdir, encoders=encoders, label="grade=plus"
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = tmp_path_factory.mktemp("original") / "project"
    shutil.copytree(RELEASE / "store", project / "store")
    shutil.copytree(RELEASE / "tc", project / "runs" / "tc")
    evaluate(project)
    return project.rename(project.with_name("kept"))


@pytest.fixture
def project(original, tmp_path):
    """A project that is no longer where its evaluation was made."""
    return shutil.copytree(original, tmp_path / "moved" / "renamed")


def report(project, run="results/first", times=1):
    """Returns the page, and whether the terminal heard of a change."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        page = octjax.report([project / run] * times, project / "page.html").read_text("utf-8")
    assert str(project.parent) not in page
    return page, any("have changed" in str(warning.message) for warning in told)


def relabel(project, **grades):
    """Each patient has three scans. Of the patients p0, p1, p2, p3, ... every third is plus."""
    scans = octjax.open_store(project / "store").scans
    table = scans[["patient_id", "grade"]].drop_duplicates()
    table["grade"] = table["patient_id"].map(grades).fillna(table["grade"])
    table.to_csv(project / "labels.csv", index=False)
    octjax.prepare(project / "store", labels=project / "labels.csv", overwrite=True)


def test_the_report_counts_the_labels_that_have_changed_until_they_are_put_back(project):
    relabel(project, p0="plus", p20="no plus", p1="no plus")  # p1 stays on the negative side
    page, said = report(project, times=2)
    assert said and "grade=plus, for 6 of 72 scans" in page and "(labels have since changed)" in page
    relabel(project, p0="no plus", p20="plus")
    page, said = report(project)
    assert not said and "changed" not in page and "it had the same labels." in page


def test_running_again_on_new_labels_says_so_and_records_them(project):
    relabel(project, p20="no plus")
    with warned("replaced-results", "3 of 72 scans"):
        evaluate(project)
    date = octjax.open_store(project / "store").history[-1]["date"]
    assert (
        f"after its update of {date}. When this page was made, it had the same labels." in report(project)[0]
    )


def test_a_withdrawal_changes_nobody_elses_labels(project):
    octjax.prepare(project / "store", withdraw=["p1"])
    page, said = report(project)
    assert not said and "same labels for the scans that it kept. The store has since lost 3 scans." in page


def test_a_store_that_is_gone_or_is_another_leaves_the_labels_unknown(project, store):
    shutil.rmtree(project / "store")
    gone = report(project)
    shutil.copytree(store.path, project / "store")
    for page, said in (gone, report(project)):
        assert not said and "present labels are unknown" in page and "had the same" not in page


def test_the_releases_evaluation_does_not_claim_that_overlap_was_checked(project):
    page, _ = report(project, RELEASE / "evaluation")
    assert "do not record what was compared" in page and "<td>checked" not in page


def test_a_study_records_its_labels_and_names_its_positive_class(project, monkeypatch):
    shutil.copytree(RELEASE / "study", project / "study")
    page, _ = report(project, "study")
    assert "labels that were used are not recorded" in page and "do not record what was compared" in page
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    run_path(str(RELEASE.parent / "write_runs.py"))["start"]("study", project, "study")
    relabel(project, p19="no plus")
    page, said = report(project, "study")
    assert said and "grade, for 3 of 72 scans" in page and "Compared patient ids" in page
    assert "The positive class is <strong>plus</strong>" in page


@pytest.mark.parametrize("release", [False, True])
def test_a_moved_evaluation_predicts_and_runs_again(project, release):
    run = Run(project / "results" / "first")
    if release:
        record = {
            key: value for key, value in run.record.items() if key not in ("relative_paths", "shared_ids")
        }
        (run.path / Run.RECORD).write_text(json.dumps(record))
        shutil.copytree(RELEASE / "federated_byol", project / "results" / "tc")  # nearer, but another encoder
    results, risks = run.results, octjax.predict(run, project / "store")
    assert evaluate(project).record["encoders"] == {"tc": {"0": str(project / "runs" / "tc")}}
    pd.testing.assert_frame_equal(run.results, results)
    pd.testing.assert_frame_equal(octjax.predict(run, project / "store"), risks)


def test_an_encoder_that_moved_alone_is_named_and_can_be_given_again_but_not_exchanged(project):
    (project / "runs" / "tc").rename(project / "elsewhere")
    with pytest.raises(InputError, match=r"The encoder tc was at .* with its new path"):
        octjax.predict(project / "results" / "first", project / "store")
    shutil.copytree(RELEASE / "federated_byol", project / "other")
    with pytest.raises(InputError, match=r"config\.encoders\.tc\.0"):
        evaluate(project, "other")
    assert np.isfinite(
        octjax.predict(evaluate(project, "elsewhere"), project / "store")["grade=plus risk"]
    ).all()


def test_weights_behind_a_layout_are_found_from_any_folder_and_after_a_move(project, monkeypatch):
    (project / "weights.pt").touch()
    monkeypatch.chdir(project)
    source = str(Source.parse("simclr:weights.pt").located())
    assert source == f"simclr:{project / 'weights.pt'}"
    run = Run(project / "results" / "first")
    record = run.record | {"relative_paths": relative_paths([source, "hf:a/b", None], run.path)}
    assert record["relative_paths"] == {source: "../../weights.pt"}
    (run.path / Run.RECORD).write_text(json.dumps(record))
    moved = project.rename(project.with_name("again"))
    [place] = Source.parse(source).places(Run(moved / "results" / "first"))
    assert str(place) == f"simclr:{moved / 'weights.pt'}"


def test_neither_command_writes_over_another_runs_files(project):
    own, training = project / "results" / "first" / Run.REPORT, project / "runs" / "tc"
    (project / "link.html").symlink_to(own)
    before = own.read_bytes()
    for out in (own, project / "link.html"):
        with refused("run-file"):
            octjax.report(training, out)
    assert own.read_bytes() == before
    assert "had the same labels" in octjax.report(own.parent, own).read_text("utf-8")

    unfinished = shutil.copytree(training, project / "begun", ignore=shutil.ignore_patterns("check*", "enc*"))
    with refused("other-run", "of tc"):
        evaluate(project, workdir="begun")
    assert Run(unfinished).record == Run(training).record


def test_the_terminal_and_the_page_name_the_positive_class(project, cli):
    flags = "--config label_efficiency:smoke --config.subsets.sizes=20 --config.subsets.seeds=1"
    outcome = cli(
        f"evaluate --data {project}/store --workdir {project}/new --encoder tc={project}/runs/tc "
        f"--label site grade=pre-plus:plus grade {flags}"
    )
    titles = {"site (positive class: B)", "grade=pre-plus:plus (positive class: pre-plus)", "grade"}
    assert titles <= set(outcome.out.splitlines())
    page = (project / "new" / Run.REPORT).read_text("utf-8")
    assert page.count("The positive class is") == 2 and "class is <strong>pre-plus</strong>" in page
