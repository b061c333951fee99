"""`validate` scores a fixed model on every outside scan, and says what has not carried over."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused
from sklearn.metrics import mean_absolute_error, recall_score, roc_auc_score

import octjax
from octjax.evaluation.transfer import judge, judge_fall, judge_range
from octjax.inference.reference import FeatureStatistics
from octjax.metrics import Metric
from octjax.statistics import Estimate
from octjax.storage.summary import ClassCounts, InternalResults

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
RENAMES = {"NORMAL": "healthy", "CNV": "wet"}


def recorded(run):
    return json.loads((run.path / "summary.json").read_bytes())["validation"]


def statuses(run):
    return {verdict["subject"]: verdict["status"] for verdict in recorded(run)["verdicts"]}


@pytest.fixture(scope="module")
def validated(model, away, tmp_path_factory):
    return octjax.validate(
        model, away, tmp_path_factory.mktemp("validated"), rename_class=RENAMES, resamples=200
    )


def test_every_scan_gets_what_predict_gives_it_and_the_scores_are_scikit_learns(validated, model, away):
    table, expected = pd.read_csv(validated.path / "predictions.csv"), octjax.predict(model, away)
    assert list(table["path"]) == list(away.scans["path"])
    assert list(table["predicted"]) == list(expected["disease=:healthy predicted"])
    np.testing.assert_allclose(table["risk"], expected["disease=:healthy risk"], atol=1e-5)
    ill, called = away.scans["disease"] != "NORMAL", table["predicted"] != "healthy"
    assert list(table["truth"] == "dry, wet") == list(ill)
    found = validated.results.groupby("metric")["value"].first()
    assert found["auroc"] == pytest.approx(roc_auc_score(ill, table["logit"]))
    assert found["sensitivity"] == pytest.approx(recall_score(ill, called))
    assert found["specificity"] == pytest.approx(recall_score(~ill, ~called))


def test_a_brighter_scanner_keeps_the_ranking_and_loses_the_threshold(validated, evaluation):
    found = statuses(validated)
    assert found.pop("ranking") != "failed" and set(found.values()) == {"failed"}
    page, inside = (validated.path / "report.html").read_text("utf-8"), recorded(validated)["inside"]
    assert "called 60 of the 60 negative scans positive" in page
    assert not any(name in page for name in ("SECRET-file", "SECRET-1-", "SECRET-run", "data:image/png"))
    own = evaluation.results.query("task == 'disease=:healthy'").set_index("metric")["value"]
    assert inside["split"] == "test"
    assert inside["scores"]["specificity"]["value"] == pytest.approx(own["specificity"])


def test_nothing_fails_on_other_patients_of_the_same_scanner(evaluation, home, tmp_path):
    rows = np.flatnonzero(home.scans["split"] == "test")
    scans = home.scans.iloc[rows].reset_index(drop=True).rename(columns={"glow": "measured"})
    same = replace(home, scans=scans, images=home.images[rows])
    run = octjax.validate(evaluation, same, tmp_path, task="glow", label="measured", resamples=200)
    assert set(statuses(run)) == {"error", "features"} and set(statuses(run).values()) <= {
        "carried",
        "uncertain",
    }
    error = mean_absolute_error(scans["measured"], octjax.predict(evaluation, same)["glow predicted"])
    assert run.results["value"][0] == pytest.approx(error, rel=1e-4)
    assert recorded(run)["inside"]["scores"]["mae"]["value"] == pytest.approx(error, rel=1e-4)


def test_classes_spelt_otherwise_stop_it_with_their_counts(model, away, cli, tmp_path):
    outcome = cli(f"validate --model {model} --data {away.path} --workdir {tmp_path}/out")
    assert outcome.code == 2 and all(
        word in outcome.err for word in ("NORMAL", "CNV", "60", "--rename-class")
    )
    assert not (tmp_path / "out").exists()


def test_a_class_that_is_left_out_is_counted_and_the_failure_is_printed(model, away, cli, tmp_path):
    flags = "--rename-class NORMAL=healthy --unit patient --subgroup site --config.resamples=50"
    outcome = cli(f"validate --model {model} --data {away.path} --workdir {tmp_path} {flags}")
    assert outcome.code == 0 and "not carried over" in outcome.out
    assert "CNV" in outcome.err and "A model file names nobody" in outcome.err
    assert set(pd.read_csv(tmp_path / "results.csv")["test_count"]) == {60}
    assert "called 30 of the 30 negative patients positive" in outcome.err


def test_a_run_refuses_its_own_patients_and_one_of_several_tasks_must_be_chosen(evaluation, home, tmp_path):
    with refused("leakage", "60 of the outside cohort"):
        octjax.validate(evaluation, home, tmp_path, label="glow")
    with refused("which-task", "--task"):
        octjax.validate(evaluation, home, tmp_path)


def test_a_fall_must_be_large_and_beyond_chance_to_be_a_failure():
    """With half-widths of 0.03 and 0.04, a difference has a half-width of 0.05."""

    def fall_to(value, margin):
        return judge_fall(Estimate(0.9, 0.87, 0.93), Estimate(value, value - 0.04, value + 0.04), margin)

    assert [fall_to(x, 0.1) for x in (0.79, 0.81, 0.849, 0.851)] == [
        "failed",
        "uncertain",
        "uncertain",
        "carried",
    ]
    assert [fall_to(x, 0.01) for x in (0.849, 0.851, np.nan)] == ["failed", "uncertain", "unknown"]
    intercepts = (-2, -3, -1), (-2, -5, 1), (0.3, 0.1, 0.6), (0.3, 0.1, 0.4)
    found = [judge_range(Estimate(*one), 0, (-0.5, 0.5)) for one in intercepts]
    assert found == ["failed", "uncertain", "uncertain", "carried"]


def test_means_over_different_classes_are_not_compared():
    def cohort(*scans):
        classes = [
            ClassCounts(name=name, scans=count, patients=count)
            for name, count in zip("abc", scans, strict=True)
        ]
        scores = dict.fromkeys(["auroc", "balanced_accuracy"], Estimate(0.9, 0.89, 0.91))
        return InternalResults(split="test", scans=sum(scans), patients=None, classes=classes, scores=scores)

    for outside, expected in (cohort(5, 5, 5), "carried"), (cohort(5, 5, 0), "unknown"):
        verdicts = judge(Metric("auroc", "AUROC"), cohort(9, 9, 9), outside)
        assert [verdict.status for verdict in verdicts] == [expected, expected]


def test_one_scan_in_twenty_of_an_unshifted_cohort_is_far():
    train, held_out, new = np.random.default_rng(0).normal(3, np.arange(1, 21), (3, 4_000, 20))
    statistics = FeatureStatistics.fit(train, held_out)
    assert (statistics.distances(new) > statistics.percentiles[-1]).mean() == pytest.approx(0.05, abs=0.015)
    assert FeatureStatistics.fit(train[:9], held_out) is None
