"""The scorer on cases that are worked by hand, and the results of earlier releases in today's form."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused

from octjax.common.spreadsheets import read_csv
from octjax.evaluation.leakage.used_labels import LabelsRecord
from octjax.evaluation.scoring.scorer import DIFFERENCE, Group, by_metric, mean_over, score, subtract
from octjax.statistics import estimate
from octjax.storage.migrations.results import labels_from_format_1
from octjax.storage.run import Run
from octjax.storage.summary import Summary

FIXTURES = Path(__file__).parents[1] / "fixtures"
PATIENTS = np.arange(120) // 3
ERRORS = np.random.default_rng(0).normal(size=40)[PATIENTS]


def mean_of(values, *groups):
    return score(lambda x: by_metric({"mean": values[x.members] @ x.weights / x.weights.sum(axis=0)}), groups)


def test_a_group_is_scored_on_its_members_with_an_interval_over_patients_and_not_scans():
    half = Group.of(PATIENTS, 2_000, 0, PATIENTS < 20, name="half")
    table = mean_of(ERRORS, Group.of(PATIENTS, 2_000, 0, name="all"), half, replace(half, withheld=True))
    assert table["name"].tolist() == ["all", "half", "half"]
    assert table["value"].tolist() == pytest.approx([ERRORS.mean(), ERRORS[:60].mean(), np.nan], nan_ok=True)
    # A resample draws 25 of the 40 patients. One of 120 scans would give an interval half as wide.
    assert table["high"][0] - table["low"][0] == pytest.approx(2 * 1.96 * ERRORS.std() / 25**0.5, rel=0.1)


def test_the_ends_of_an_interval_are_numpys_quantiles_for_any_number_of_resamples():
    for count in (*range(1, 250), 1_000, 2_000, 10_000):
        draws = np.random.default_rng(count).normal(size=count)
        ends = np.quantile(draws, [(1 - 0.95) / 2, (1 + 0.95) / 2], method="inverted_cdf")
        assert estimate(np.r_[np.median(draws), draws, np.nan])[1:] == tuple(ends)


def test_a_difference_is_paired_and_is_blank_without_a_partner():
    groups = [Group.of(PATIENTS, 200, 0, site=site) for site in "AB"]
    others = mean_of(ERRORS, groups[0])[["site", "metric", "draws"]]
    found = subtract(mean_of(ERRORS + 1, *groups), others)[DIFFERENCE]
    np.testing.assert_allclose(found, [[1, 1, 1], [np.nan] * 3])


def test_a_mean_over_repeats_covers_them_whatever_the_order_of_the_rows():
    group = Group.of(PATIENTS, 200, 0)
    table = pd.concat(mean_of(np.full(120, x), group).assign(repeat=n) for n, x in enumerate([1.0, 2.0, 6.0]))
    mean, backwards = (mean_over(rows, "repeat", ["metric"], [0]) for rows in (table, table[::-1]))
    assert mean[["value", "low", "high"]].to_numpy().tolist() == [[3, 1, 6]]
    np.testing.assert_array_equal(mean["draws"][0], backwards["draws"][0])


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*/summary.json")), ids=lambda x: "/".join(x.parts[-3:-1])
)
def test_every_stored_summary_opens_and_is_written_as_it_is_read(path, tmp_path):
    summary, copy = Summary.read(Run(path.parent)), Run(tmp_path)
    summary.write(copy)
    assert summary.leakage and Summary.read(copy).model_dump() == summary.model_dump()
    (tmp_path / Run.SUMMARY).write_text(json.dumps(summary.model_dump() | {"format_version": 3}))
    with refused("later-format"):
        Summary.read(copy)


def test_a_stored_agreement_table_joins_the_results_but_a_users_does_not(tmp_path):
    run = Run(shutil.copytree(FIXTURES / "second_release/evaluation", tmp_path / "run"))
    stored = read_csv(run.path / Run.RESULTS)
    stored[:1].assign(metric="r2").to_csv(run.path / "agreement.csv", index=False)
    assert run.results["metric"].eq("r2").sum() == 1 and len(run.results) == len(stored) + 1
    Summary.read(run).write(run)
    assert len(run.results) == len(stored)


def test_a_stored_forecasts_labels_are_read_by_the_protocol_that_it_had():
    table = pd.read_parquet(FIXTURES / "second_release/evaluation" / Run.LABELS)
    assert all("protocol" not in task for task in table.attrs["tasks"].values())
    tasks = LabelsRecord(**labels_from_format_1(table.attrs)).tasks
    assert tasks["conversion@time"].protocol == "emre"
