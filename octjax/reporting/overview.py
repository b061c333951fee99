"""Lists the main scores of evaluations and studies, each with the conclusion that its interval supports."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from octjax.common.spreadsheets import read_csv
from octjax.evaluation.probes.protocol import FEWEST_TEST_PATIENTS, INSIDE
from octjax.evaluation.scoring.chance import CHANCE, against_chance
from octjax.reporting.outside import status, verdicts
from octjax.reporting.results import Evaluation
from octjax.reporting.tables import FEW_LABELS, task_title
from octjax.reporting.trust import doubts, is_unchecked
from octjax.reporting.wording import direction, metric_name, with_interval
from octjax.storage.run import Run

# A study's verdicts describe the federated model. These describe the other model, so they are reversed.
_REVERSED_VERDICTS = {
    "level": "equivalent to {} (within ±{margin})",
    "better": "behind {}",
    "worse": "ahead of {}",
    "no worse": "{} is no worse",
    "inconclusive": "no clear difference from {}",
}


class Score(NamedTuple):
    model: str
    value: str
    reading: str


class Finding(NamedTuple):
    title: str
    scores: list[Score]


def findings(run: Run, relabelled: bool = False) -> list[Finding]:
    """Returns one `Finding` for a study, or one for each task and cohort of an evaluation."""
    summary = json.loads((run.path / Run.SUMMARY).read_bytes())
    found = [_of_study(run, summary)] if run.is_study else _of_tasks(run, summary)
    return [Finding(title + " (labels have since changed)" * relabelled, scores) for title, scores in found]


def text_overview(runs: Sequence[Run]) -> str:
    found = [finding for run in runs for finding in findings(run)]
    scores = [score for finding in found for score in finding.scores]
    names, values = max(len(score.model) for score in scores), max(len(score.value) for score in scores)
    lines = []
    for title, rows in found:
        lines += [title, *(f"  {name:{names}}  {value:{values}}  {reading}" for name, value, reading in rows)]
    return "\n".join(line.rstrip() for line in lines)


def _of_tasks(run: Run, summary: dict[str, Any]) -> Iterator[Finding]:
    tasks = Evaluation.read(run).tasks if summary["cohorts"].keys() - {INSIDE} else []
    failed = {
        (results.cohort, results.task["name"])
        for cohorts in tasks
        for results in cohorts
        for name in results.models
        if results.is_outside and status(verdicts(results.of(name), cohorts[0]), "threshold") == "failed"
    }
    for (cohort, task), rows in run.results.groupby(["cohort", "task"], sort=False):
        rows = rows[rows["metric"] == rows["metric"].iloc[0]]
        distance = np.log(rows["labels"] / FEW_LABELS).abs()
        rows = rows.loc[distance.groupby(rows["encoder"], sort=False).idxmin()]
        first, scores = rows.iloc[0], []
        for row in rows.itertuples():
            name = row.encoder if row.labels == first["labels"] else f"{row.encoder}, {row.labels:,} labels"
            scores.append(_score(name, row, _against_baseline(row)))
        title = f"{task_title(cohort, task)}: {metric_name(first['metric'], first['unit'])}"
        title += f" with {first['labels']:,} labels"
        [counts] = [entry["cohorts"][cohort] for entry in summary["tasks"] if entry["name"] == task]
        fewest = min([counts["patients"], *(kind["patients"] for kind in counts["classes"])])
        caveats = _caveats(summary["cohorts"][cohort], summary["overlaps"], summary, fewest)
        caveats += " (decisions have not carried over)" * ((cohort, task) in failed)
        yield Finding(title + caveats, scores)


def _against_baseline(row: Any) -> str:
    if np.isnan(row.difference_low):
        return ""
    way = direction(row.metric, row.difference_low, row.difference_high)
    return f"{('behind', 'no clear difference from', 'ahead of')[way + 1]} {row.baseline}"


def _of_study(run: Run, summary: dict[str, Any]) -> Finding:
    rows, differences = (
        table.query("scope == 'pooled' and metric == 'auroc'")
        for table in (run.results, read_csv(run.path / "differences.csv"))
    )
    margin = run.info.study["margin"]
    readings = {
        row.versus: _REVERSED_VERDICTS[row.verdict].format(row.model, margin=margin)
        for row in differences.itertuples()
    }
    scores = [_score(row.model, row, readings.get(row.model, "")) for row in rows.itertuples()]
    label, classes = summary["labels"]["reference"], "; ".join(summary["classes"])
    title = f"Federation on {label} ({classes}): AUROC over all sites"
    fewest = rows[["positive_patients", "negative_patients"]].min(axis=None)
    caveats = _caveats(summary["cohort"], summary["overlap"], summary, fewest)
    return Finding(title + caveats, scores)


def _score(name: str, row: Any, comparison: str) -> Score:
    """Returns a model's row. If its score may be chance, the row says so in place of the comparison."""
    verdict = (
        against_chance(row.metric, row.low, row.high)
        if row.metric in CHANCE and not np.isnan(row.low)
        else ""
    )
    reading = verdict.removesuffix(" (0.5)") or comparison
    return Score(name, with_interval(row.value, row.low, row.high), reading)


def _caveats(cohort: dict[str, Any], overlap: object, summary: dict[str, Any], fewest_patients: int) -> str:
    caveats = {
        "simulated": cohort["simulated"],
        "test patients seen in training": overlap,
        "test patients may have been seen in training": doubts(summary),
        "not checked for test patients seen in training": is_unchecked(summary),
        f"as few as {fewest_patients} test patients": fewest_patients < FEWEST_TEST_PATIENTS,
    }
    return "".join(f" ({caveat})" for caveat, holds in caveats.items() if holds)
