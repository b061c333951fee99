"""Puts the report together."""

import pandas as pd

from octjax.files import whole_file
from octjax.training.run import Run


def write_report(run: Run) -> None:
    """Writes `report.html` into a run."""
    with whole_file(run.path / "report.html") as file:
        file.write(pd.read_csv(run.path / "results.csv").to_html(index=False).encode())
