"""Puts the report together, from the files of runs alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from octjax.common.files import write_whole
from octjax.errors import warn
from octjax.evaluation.leakage.used_labels import label_statuses
from octjax.evaluation.scoring import scorer, subgroups
from octjax.reporting import answers, figures, methods, patients, study, tables, training
from octjax.reporting.overview import findings
from octjax.reporting.rendering import TEMPLATES, Gallery
from octjax.reporting.results import RunResults, is_tested_segmentation
from octjax.storage.run import Run

MARK = '<meta name="generator" content="octjax'
_TESTS = ("evaluation", "validation", "study")
_MODULES = answers, figures, methods, patients, scorer, study, subgroups, tables, training
"""The templates take their sentences, tables and figures from these."""


def render(runs: Sequence[Run], compare_labels: bool = False, save_figures: bool = False) -> str:
    """Returns one page with its pictures inside. It names no patient, and no path but a run's name.

    With `compare_labels`, it opens each run's stores to see whether they still have the labels used. With
    `save_figures`, it also writes each run's figures into that run's folder.
    """
    scored = [RunResults(run) for run in runs if run.info.kind in _TESTS or is_tested_segmentation(run)]
    has_overview = sum(not run.summary.segmentation for run in scored) > 1
    sections, overview, on_page = [], [], set[str]()
    for number, run in enumerate(scored, 1):
        labels = [] if run.summary.segmentation else label_statuses(run.run, compare_labels)
        for status in (changed := [status for status in labels if status.changed]):
            warn(f"{run.run.path}: {status.text}", "changed-labels")
        if has_overview:
            remark = " (labels have since changed)" * bool(changed)
            overview += [(number, title + remark, scores) for title, scores in findings(run)]
        gallery = Gallery(on_page)
        sections.append(_fill("results", gallery, run=run, part=number, labels=labels, brief=has_overview))
        if save_figures:
            gallery.save(run.run.path)
    trained = [run for run in runs if run.info.kind not in _TESTS]
    return _fill("report", Gallery(), overview=overview, sections=sections, trained=trained)


def _fill(name: str, gallery: Gallery, **values: Any) -> str:
    modules = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
    return TEMPLATES.get_template(f"{name}.html").render(modules | values, show=gallery.show)


def write_report(run: Run) -> None:
    """Writes a run's own page, and its figures as files."""
    write_whole(run.path / Run.REPORT, render([run], save_figures=True).encode())


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.read(400)
