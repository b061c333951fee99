"""Paired differences, in words and as tables: from an encoder's start, clinical columns, or the baseline."""

import math
from typing import Any

import pandas as pd

from octjax.reporting.results import Results, distinct_repeats
from octjax.reporting.tables import few_and_most
from octjax.reporting.wording import direction, listed, metric_name, number, quoted, with_interval
from octjax.targets.kinds import find_metric

_READINGS = {1: "better", 0: "no clear difference", -1: "worse"}


def with_start(results: Results) -> dict[str, str]:
    """Returns a sentence for each adapted encoder, on about 100 labels and on the most."""
    sentences, words = {}, {1: "helped", 0: "made no clear difference", -1: "did harm"}
    for name, rows in _main(results, results.paired()).groupby("encoder", sort=False):
        # Harm at any number of labels is told, and not only at the two that are always given.
        sizes, rows = few_and_most(rows["labels"]), rows.sort_values("labels")
        changes = [
            f"{words[_way(row)]} with {row.labels:,} labels ({_gap(row, within=True)})"
            for row in rows.itertuples()
            if row.labels in sizes or _way(row) < 0
        ]
        pair = f"{quoted(str(name))} minus its start, {quoted(rows['versus'].iloc[0])}"
        sentences[str(name)] = f"By the {results.metric_title} of {pair}, adapting {listed(changes)}."
    return sentences


def harm(results: Results) -> str:
    rows = _main(results, results.paired()).itertuples()
    harmed = list(dict.fromkeys(quoted(row.encoder) for row in rows if _way(row) < 0))
    if not harmed:
        return ""
    return f"With at least one number of labels, adapting made {listed(harmed)} worse than the start."


def with_covariates(results: Results) -> str:
    rows = _main(results, results.paired("combined"))
    for row in rows[rows["encoder"] == f"{results.encoder} + covariates"].itertuples():
        verb = {1: "improves", 0: "does not clearly improve", -1: "worsens"}[_way(row)]
        alone = results.of(row.versus).rows["value"][row.metric]
        before, after = (number(value) for value in (alone, row.value))
        return (
            f"Adding the image to {listed(results.evaluation.summary['covariates'])} {verb} the "
            f"{results.metric_title}{_repeats(results)}, from {before} to {after} "
            f"(difference {_gap(row, within=True)})."
        )
    return ""


def with_rival(results: Results) -> str:
    """Sets the main model against the baseline or, if it is the baseline, against the next best."""
    rows = results.by_validation.dropna(subset="difference_low")
    rows = rows[rows["encoder"].eq(results.encoder) | rows["baseline"].eq(results.encoder)]
    if rows.empty:
        return ""
    row = rows.iloc[0]
    rival, gap = row["baseline"], (row["difference"], row["difference_low"], row["difference_high"])
    if rival == results.encoder:
        rival, gap = row["encoder"], (0 - gap[0], 0 - gap[2], 0 - gap[1])
    words = {1: "is ahead of", 0: "does not clearly differ from", -1: "is behind"}
    verb = words[direction(results.metric.name, *gap[1:])]
    return (
        f"In {results.metric_title}{_repeats(results)}, it {verb} {quoted(rival)} "
        f"with {row['labels']:,} labels (difference {with_interval(*gap, '+', within=True)})."
    )


def start_table(results: Results) -> pd.DataFrame:
    """Returns a row for each adapted encoder and number of labels."""
    rows, title = _main(results, results.paired()).sort_values(["encoder", "labels"]), results.metric_title
    return _table(results, rows, f"the start's {title}", f"adapted {title}", labels=list(rows["labels"]))


def covariate_table(results: Results) -> pd.DataFrame:
    """Returns a row for each model with clinical columns, and for the main model each headline metric."""
    rows = results.paired("combined")
    of_main = rows["encoder"].eq(f"{results.encoder} + covariates")
    headline = [find_metric(name).headline for name in rows["metric"]]
    rows = rows[rows["metric"].eq(results.metric.name) | (of_main & pd.Series(headline, rows.index, bool))]
    names = [metric_name(row.metric, row.unit) for row in rows.itertuples()]
    return _table(results, rows, "clinical columns alone", "with the image", metric=names)


def _table(results: Results, rows: pd.DataFrame, before: str, after: str, **first: list[Any]) -> pd.DataFrame:
    if rows.empty:
        return pd.DataFrame()
    points = results.table("results").set_index(["encoder", "labels", "metric"])
    others = {key: with_interval(*row) for key, *row in points[["value", "low", "high"]].itertuples()}
    cells = [
        {
            before: others.get((row.versus, row.labels, row.metric), ""),
            after: with_interval(row.value, row.low, row.high),
            "paired difference": _gap(row),
            "reading": "" if math.isnan(row.versus_low) else _READINGS[_way(row)],
        }
        for row in rows.itertuples()
    ]
    return pd.concat([pd.DataFrame(first), pd.DataFrame(cells)], axis=1).set_axis(list(rows["encoder"]))


def _main(results: Results, rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["metric"] == results.metric.name]


def _repeats(results: Results) -> str:
    count = distinct_repeats(_main(results, results.largest))
    return f" over {count} repeats" if count > 1 else ""


def _gap(row: Any, within: bool = False) -> str:
    return with_interval(row.versus_difference, row.versus_low, row.versus_high, "+", within)


def _way(row: Any) -> int:
    return direction(row.metric, row.versus_low, row.versus_high)
