"""Puts the report together, from the files of runs alone."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from octjax import __version__
from octjax.common.files import write_whole
from octjax.errors import warn
from octjax.evaluation.leakage.used_labels import label_statuses
from octjax.evaluation.scoring.outline_results import outline_summary
from octjax.reporting.answer import answers
from octjax.reporting.evaluation_page import describe_evaluation
from octjax.reporting.gallery import Gallery
from octjax.reporting.outline_page import describe_outlines, outline_answer
from octjax.reporting.overview import findings
from octjax.reporting.results import Evaluation
from octjax.reporting.study_page import describe_study
from octjax.reporting.training import describe_trainings
from octjax.reporting.trust import describe_trust
from octjax.storage.run import Run

MARK = '<meta name="generator" content="octjax'


def render(runs: Sequence[Run], compare_labels: bool = False, save_figures: bool = False) -> str:
    """Returns one page with its pictures inside. It names no patient, and no path but a run's name.

    With `compare_labels`, it opens each run's stores to see whether they still have the labels used. With
    `save_figures`, it also writes each run's figures into that run's folder.
    """
    tested = [run for run in runs if run.info.kind in ("evaluation", "validation")]
    evaluated = [run for run in tested if not run.info.outlines]
    scored = evaluated + [run for run in runs if run.is_study]
    trainings = [run for run in runs if run not in scored + tested]
    parts, relabelled = [], set()
    for run in scored:
        gallery = Gallery()
        part = (
            describe_study(run, gallery)
            if run.is_study
            else describe_evaluation(Evaluation.read(run), gallery)
        )
        part["trust"] = describe_trust(part, statuses := label_statuses(run, compare_labels))
        for status in (status for status in statuses if status.changed):
            warn(f"{run.path}: {status.text}")
            relabelled.add(run)
        if save_figures:
            gallery.save(run.path)
        parts.append(part)
    _drop_repeats(parts[: len(evaluated)])
    outlined = []
    for run in (run for run in runs if run not in scored and outline_summary(run)):
        outlined.append(describe_outlines(run, gallery := Gallery()))
        if save_figures:
            gallery.save(run.path)
    return template("report.html").render(
        outlined=outlined,
        overview=[findings(run, run in relabelled) for run in scored] if len(scored) > 1 else [],
        parts=parts,
        training=trainings and describe_trainings(trainings),
        version=__version__,
    )


def write_report(run: Run) -> None:
    """Writes a run's own page, and its figures as files."""
    write_whole(run.path / Run.REPORT, render([run], save_figures=True).encode())


def text_answer(run: Run) -> str:
    """Returns the sentences that open the report of `evaluate` or `validate`, a paragraph a line."""
    if outline_summary(run):
        return outline_answer(run)
    several = len((evaluation := Evaluation.read(run)).tasks) > 1
    paragraphs = (
        [f"{task}:" * bool(several and task), alarm, text] for task, alarm, text in answers(evaluation)
    )
    return "\n".join(" ".join(filter(None, paragraph)) for paragraph in paragraphs)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.read(400)


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("octjax.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["count"] = "{:,}".format
    return environment.get_template(name)


def _drop_repeats(evaluations: list[dict[str, Any]]) -> None:
    """Keeps the encoders' figures only in the first of several evaluations that would draw the same."""
    shown: set[str] = set()
    for evaluation in evaluations:
        evaluation["of_encoders"] = [one for one in evaluation["of_encoders"] if one["picture"] not in shown]
        shown |= {one["picture"] for one in evaluation["of_encoders"]}
