"""Lists the main scores of evaluations and studies, each with the conclusion that its interval supports."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from octjax.common.wording import with_interval
from octjax.evaluation.scoring.scorer import DIFFERENCE, FEWEST_TEST_PATIENTS
from octjax.inference.reference import CHANCE, against_chance
from octjax.reporting.results import RunResults, TaskResults, directions, task_title
from octjax.reporting.tables import FEW_LABELS, POOLED_AUROC
from octjax.storage.run import Run
from octjax.storage.summary import INSIDE

_READINGS = {1: "ahead of {}", 0: "no clear difference from {}", -1: "behind {}"}
# A study's verdicts describe the federated model. These describe the other model, so they are reversed.
_REVERSED = {"better": _READINGS[-1], "worse": _READINGS[1], "inconclusive": _READINGS[0]}
_REVERSED |= {"level": "equivalent to {} (within ±{margin})", "no worse": "{} is no worse"}


class Score(NamedTuple):
    model: str
    value: str
    reading: str


class Finding(NamedTuple):
    title: str
    scores: list[Score]


def findings(run: RunResults) -> Iterator[Finding]:
    """Yields one for a study, or one for each task and cohort of an evaluation."""
    yield from (_of_task(results) for cohorts in run.tasks for results in cohorts)
    if study := run.summary.study:
        rows, gaps = (run.table(name).query(POOLED_AUROC) for name in ("results", "differences"))
        pairs = gaps[["versus", "verdict", "model"]].to_numpy()
        readings = {x: _REVERSED[verdict].format(y, margin=study.margin) for x, verdict, y in pairs}
        title = f"Federation on {study.labels['reference']} ({'; '.join(study.classes)})"
        caveats = _caveats(run, INSIDE, rows[["positive_patients", "negative_patients"]].min().min())
        scores = [_score(row["model"], row, readings.get(row["model"], "")) for _, row in rows.iterrows()]
        yield Finding(f"{title}: AUROC over all sites{caveats}", scores)


def text_overview(runs: Sequence[Run]) -> str:
    found = [finding for run in runs for finding in findings(RunResults(run))]
    scores = [score for finding in found for score in finding.scores]
    names, values = max(len(score.model) for score in scores), max(len(score.value) for score in scores)
    lines = []
    for title, rows in found:
        lines += [title, *(f"  {name:{names}}  {value:{values}}  {reading}" for name, value, reading in rows)]
    return "\n".join(line.rstrip() for line in lines)


def _of_task(results: TaskResults) -> Finding:
    """Gives each model at its number of labels nearest 100."""
    rows = results.rows[results.rows["metric"] == results.task.metric]
    distance = (rows["labels"] / FEW_LABELS).map(math.log).abs()
    rows = rows.loc[distance.groupby(rows["encoder"], sort=False).idxmin()]
    (labels, metric), scores = rows[["labels", "title"]].iloc[0], []
    for (_, row), way in zip(rows.iterrows(), directions(rows, DIFFERENCE), strict=True):
        reading = "" if math.isnan(row["difference_low"]) else _READINGS[way].format(row["baseline"])
        name = row["encoder"] if row["labels"] == labels else f"{row['encoder']}, {row['labels']:,} labels"
        scores.append(_score(name, row, reading))
    fewest = min(one.patients for one in [results.tested, *results.tested.classes])
    title = f"{task_title(results.cohort, results.task.name)}: {metric} with {labels:,} labels"
    title += _caveats(results.run, results.cohort, fewest)
    failed = any(one.threshold_failed for one in results.by_encoder.values())
    return Finding(title + " (decisions have not carried over)" * failed, scores)


def _score(name: str, row: Any, comparison: str) -> Score:
    """Returns a model's row. If its score may be chance, the row says so in place of the comparison."""
    judged = row.metric in CHANCE and not math.isnan(row.low)
    chance = against_chance(row.metric, row.low, row.high).removesuffix(" (0.5)") if judged else ""
    return Score(name, with_interval(row.value, row.low, row.high), chance or comparison)


def _caveats(run: RunResults, cohort: str, fewest_patients: float) -> str:
    summary, statuses = run.summary, {check.status for check in run.summary.leakage}
    unchecked = "unchecked" in statuses or any("unchecked" in one.overlap for one in summary.encoders)
    unchecked |= bool(summary.study and summary.study.origin)
    caveats = {
        "simulated": summary.cohorts[cohort].simulated,
        "test patients seen in training": "found" in statuses,
        "test patients may have been seen in training": "doubt" in statuses,
        "not checked for test patients seen in training": unchecked,
        f"as few as {fewest_patients:.0f} test patients": fewest_patients < FEWEST_TEST_PATIENTS,
    }
    return "".join(f" ({caveat})" for caveat, holds in caveats.items() if holds)
