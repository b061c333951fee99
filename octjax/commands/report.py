"""`octjax report`: runs on one page."""

import os
from collections.abc import Sequence
from pathlib import Path

from octjax.common.files import Location, local_path, write_whole
from octjax.errors import InputError
from octjax.reporting.page import is_report, render
from octjax.storage.outputs import check_output
from octjax.storage.run import Run


def report(runs: Location | Sequence[Location], out: Location) -> Path:
    """Draws training runs and evaluations on one self-contained page.

    It says, on the page and in a warning, if a store's labels have changed since they were used.

    Args:
        runs (RUN...): The runs' folders.
        out (--out FILE.html): The page. Only a report is overwritten. If it is a single run's own
            report.html, that run's folder of figures is written again too.

    Returns:
        The page's path.
    """
    out, runs = local_path(out), [runs] if isinstance(runs, str | os.PathLike) else runs
    if out.suffix != ".html":
        raise InputError(f"A report is a web page, so --out must end in .html, unlike {out}.", "out-suffix")
    if not runs:
        raise InputError("Name at least one run to report.", "missing-option")
    if out.exists() and not (out.is_file() and is_report(out)):
        raise InputError(f"{out} exists and was not written by octjax. Choose another --out.", "out-taken")
    check_output(out, runs, overwrite=True)
    opened = [Run(Path(run)) for run in runs]
    is_own_page = [out.resolve()] == [(run.path / Run.REPORT).resolve() for run in opened]
    page = render(opened, compare_labels=True, save_figures=is_own_page)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, page.encode())
    return out
