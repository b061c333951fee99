"""An earlier view of a summary, until its caller is ported."""

from typing import Any

from octjax.storage.run import Run
from octjax.storage.summary import INSIDE, Summary


def outline_summary(run: Run) -> dict[str, Any]:
    if not (run.path / Run.SUMMARY).exists():
        return {}
    summary = Summary.read(run)
    leakage = [one._asdict() for one in summary.leakage]
    return {"leakage": leakage, "cautions": summary.tasks[0].cohorts[INSIDE].cautions}
