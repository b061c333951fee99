"""What the overview says of a score, on results written by hand."""

import json
import math

import pandas as pd
import pytest

from octjax.reporting.overview import findings
from octjax.reporting.results import RunResults
from octjax.reporting.text import text_answer
from octjax.storage.run import Run
from octjax.storage.run_record import FORMAT_VERSION
from octjax.storage.summary import Summary

REAL = {"simulated": False, "unknown_patients": 0, "size": "", "splits": {}}
SIMULATED = REAL | {"simulated": True}
ROW = {"cohort": "test", "task": "stage", "encoder": "mine", "labels": 100, "metric": "auroc", "unit": ""}
ROW |= {"value": 0.8, "low": 0.7, "high": 0.9, "baseline": "old"}
ROW |= {"difference_low": math.nan, "difference_high": math.nan}


def write(folder, record, summary, **tables):
    store = {"fingerprint": "", "cohort": "", "simulated": False, "changes": 0}
    about = {"format_version": FORMAT_VERSION, "versions": {}, "store": store, "supplied": {}}
    (folder / Run.RECORD).write_text(json.dumps({"kind": "evaluation", "octjax": about} | record))
    Summary.model_validate(summary).write(Run(folder))
    for name, rows in tables.items():
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False)
    [finding] = findings(RunResults(Run(folder)))
    return finding


def evaluation(folder, *rows, cohort=REAL, status="checked", overlap="checked", fewest=30):
    rows = [ROW | row for row in rows]
    classes = [{"name": name, "scans": 99, "patients": n} for name, n in {"no": 60, "yes": fewest}.items()]
    tested = {"scans": 198, "patients": 90, "unit": "", "classes": classes, "cautions": []}
    task = {"name": "stage", "kind": "multiclass", "label": "stage", "metric": rows[0]["metric"]}
    task |= {"main_encoder": "mine", "cohorts": {"test": tested | {"scored": {"count": 198}}}}
    summary = {"cohorts": {"test": cohort}, "leakage": [("mine", "", status, "")], "tasks": [task]}
    summary["encoders"] = [{"name": "mine", "kind": "", "network": "", "overlap": overlap}]
    return write(folder, {}, summary | {"models": {"test": {"stage": {}}}}, results=rows)


@pytest.mark.parametrize(
    ("row", "difference", "reading"),
    [
        ({}, (0.01, 0.2), "ahead of old"),
        ({}, (-0.2, -0.01), "behind old"),
        ({}, (-0.01, 0.2), "no clear difference from old"),
        ({}, (math.nan, math.nan), ""),
        ({"low": 0.49}, (0.01, 0.2), "not clearly above chance"),
        ({"metric": "mae", "low": 0.1}, (-0.2, -0.01), "ahead of old"),
        ({"metric": "mae", "low": 0.1}, (0.01, 0.2), "behind old"),
    ],
)
def test_the_reading_follows_the_intervals(row, difference, reading, tmp_path):
    row = row | {"difference_low": difference[0], "difference_high": difference[1]}
    assert evaluation(tmp_path, row).scores[0].reading == reading


def test_each_model_is_shown_nearest_a_hundred_labels_and_another_number_is_named(tmp_path):
    curve = [{"labels": 20, "value": 0.71}, {"labels": 140}, {"labels": 900, "value": 0.89}]
    finding = evaluation(tmp_path, *curve, {"encoder": "tuned", "labels": 2_000})
    assert finding.title == "stage: AUROC with 140 labels"
    assert [score.model for score in finding.scores] == ["mine", "tuned, 2,000 labels"]
    assert finding.scores[0].value == "0.800 (0.700 to 0.900)"


def test_a_title_carries_the_reports_cautions(tmp_path):
    title = evaluation(tmp_path, {}, cohort=SIMULATED, status="found").title
    assert "(simulated)" in title and "test patients seen in training" in title
    title = evaluation(tmp_path, {}, overlap="overlap unchecked", fewest=4).title
    assert title.endswith("(not checked for test patients seen in training) (as few as 4 test patients)")


def test_a_studys_verdict_on_the_federated_model_is_turned_round_for_the_other(tmp_path):
    pooled = {"scope": "pooled", "metric": "auroc", "model": "federated"}
    pooled |= {"positive_patients": 12, "negative_patients": 80}
    verdicts = {"central": "worse", "A alone": "better", "B alone": "level"}
    gap = {"difference": -0.1, "low": -0.15, "high": -0.06, "test_patients": 92}
    study = {"labels": {"reference": "plus"}, "classes": ["no", "yes"], "ordered": True, "margin": 0.03}
    study |= {"excluded": {}, "origin": None, "maps": None}
    finding = write(
        tmp_path,
        {"kind": "study"},
        {"cohorts": {"test": REAL}, "leakage": [], "study": study},
        results=[ROW | pooled | {"model": name} for name in ("federated", *verdicts)],
        differences=[pooled | gap | {"versus": x, "training": x, "verdict": verdicts[x]} for x in verdicts],
    )
    readings = ["", "ahead of federated", "behind federated", "equivalent to federated (within ±0.03)"]
    assert [score.reading for score in finding.scores] == readings
    assert finding.title.endswith("(as few as 12 test patients)")
    assert text_answer(Run(tmp_path)) == (
        "On all sites' 92 test patients, the federated model has an AUROC of 0.80 (95% interval 0.70 to "
        "0.90). It is worse than a model trained on all sites' scans in one place: the difference is "
        "-0.10 (-0.15 to -0.06)."
    )
