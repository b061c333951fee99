"""The report's tables of scores. A table with no rows is left off the page."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import pandas as pd

from octjax.common.wording import with_interval
from octjax.evaluation.scoring.comparison import CENTRAL
from octjax.evaluation.scoring.scorer import DIFFERENCE
from octjax.evaluation.scoring.subgroups import withheld
from octjax.reporting.results import RunResults, TaskResults, at_most_labels, directions, metric_title
from octjax.targets.kinds import find_metric

FEW_LABELS = 100
VERSUS = ["versus_difference", "versus_low", "versus_high"]
POOLED_AUROC = "scope == 'pooled' and metric == 'auroc'"
"""Selects a study's main rows."""
TOO_SMALL, WITHHELD = "too small to judge", "withheld"
MEANINGS = {
    "auroc": "How well it ranks, at any threshold: 0.5 is chance",
    "average_precision": "Mean PPV over all sensitivities",
    "balanced_accuracy": "Mean share of each class that it gets right",
    "accuracy": "Share of all that it gets right",
    "brier": "Squared error of the risks: 0 is perfect",
    "sensitivity": "Share of positives that it finds",
    "specificity": "Share of negatives that it clears",
    "ppv": "Share of its positive calls that are right",
    "npv": "Share of its negative calls that are right",
    "calibration_slope": "1 is ideal; under 1, risks are too extreme",
    "calibration_intercept": "0 is ideal; under 0, risks are too high",
    "kappa_linear": "Agreement beyond chance: 1 is perfect",
    "kappa_quadratic": "The same, harsher on distant grades",
    "c_index": "How well it ranks times to the event: 0.5 is chance",
    "mae": "Mean size of an error",
    "r2": "1 is perfect; 0 is as good as the mean",
    "bias": "Mean of predicted − true",
    "lower_limit": "About 2.5% of errors lie below it",
    "upper_limit": "About 2.5% of errors lie above it",
}
OUTLINES_EXPLAINED = {
    "thickness": "MAE is the mean absolute error over all traced points. The mean shape is the training "
    "scans' average position of each surface in each column, which a model must beat to be of use.",
    "area": "Dice is the mean over the scans that have the class. A false alarm is a scan without it in "
    "which any pixel was given to it. Dice over all pixels pools all scans, so large lesions weigh more.",
}
_BY_SUBGROUP = "sensitivity", "specificity", "accuracy"
_READINGS = {1: "better", 0: "no clear difference", -1: "worse"}
_CARRIED = {"failed": "no", "carried": "yes", "uncertain": "not settled", "unknown": "cannot be judged"}


def pivot(rows: pd.DataFrame, by: Sequence[str], cells: Iterable[str] | None = None) -> pd.DataFrame:
    """Lays out results for people: a row for each group, and a column for each `title`, in their order.

    The first of the columns `by` names a group, and the others describe it. A cell is a value with its
    interval, unless `cells` has other words for each of the `rows`.
    """
    table: dict[Any, dict[str, Any]] = {}
    facts, groups = [name.replace("_", " ") for name in by[1:]], rows[list(by)].itertuples(index=False)
    for group, title, cell in zip(groups, rows["title"], cells or intervals(rows), strict=True):
        table.setdefault(group, dict(zip(facts, group[1:], strict=True)))[title] = cell
    return pd.DataFrame(list(table.values()), [group[0] for group in table]).fillna("")


def intervals(rows: pd.DataFrame, columns: Sequence[str] = ("value", "low", "high")) -> list[str]:
    """Words the value and the interval in these columns. A difference has its sign."""
    sign = "+" * ("difference" in columns[0])
    return [with_interval(value, low, high, sign) for value, low, high in rows[list(columns)].to_numpy(float)]


def scores(cohorts: Sequence[TaskResults]) -> pd.DataFrame:
    """Returns a row for each of the main model's metrics, with the inside cohort beside the outside ones."""
    first, columns = cohorts[0], {results.title: results.model.scores for results in cohorts}
    if validation := first.run.summary.validation:
        per = f", per {validation.inside.per}" * (first.tested.scored.per != validation.inside.per)
        columns = {own_split(validation.inside.split) + per: validation.inside.scores} | columns
    order = [first.task.metric, "sensitivity", "specificity", "ppv", "npv", *first.model.scores]
    metrics = [name for name in dict.fromkeys(order) if name in first.model.scores]
    table = {
        title: [with_interval(*found[name]) if name in found else "not recorded" for name in metrics]
        for title, found in columns.items()
    }
    table["meaning"] = [MEANINGS.get(name.partition("@")[0], "") for name in metrics]
    return pd.DataFrame(table, list(map(first.metric_title, metrics)))


def own_split(split: str) -> str:
    return f"the model's own {split}" + " split" * (split != "cross-validation")


def confusion(results: TaskResults) -> pd.DataFrame:
    """Returns the counts by true and predicted class. Grades are put in their order."""
    found = results.figure_data("confusion")
    names = list(results.run.record.tasks[results.task.name].grades or found["classes"])
    return pd.DataFrame(found["counts"], found["classes"], found["classes"]).loc[names, names]


def classes(results: TaskResults) -> pd.DataFrame:
    rows = _of_main_model(results, "classes", ["auroc", "sensitivity", "specificity", "ppv"])
    if rows.empty:
        return rows
    table, small = pivot(rows, ["class", "scans", "patients"]), rows.groupby("class")["too_small"].any()
    return table.assign(note=small.map({True: TOO_SMALL, False: ""})) if small.any() else table


def subgroups(results: TaskResults) -> pd.DataFrame:
    """Returns each group's scores, and its difference from the rest in the main metric."""
    rows = _of_main_model(results, "subgroups", [results.task.metric, *_BY_SUBGROUP])
    if rows.empty:
        return rows
    rows = rows.assign(group=rows["column"] + ": " + rows["group"])
    table, main = pivot(rows, ["group", "patients"]), rows[rows["metric"] == results.task.metric]
    table.insert(2, "difference from the rest", intervals(main, DIFFERENCE))
    table["reading"] = [_subgroup_reading(group) for _, group in rows.groupby("group", sort=False)]
    for _, sizes in main.set_index("group").groupby("column")["patients"]:
        # An earlier release's file has these scores in full.
        table.loc[withheld(sizes), table.columns[1:]] = [*[""] * (table.shape[1] - 2), WITHHELD]
    return table


def _subgroup_reading(rows: pd.DataFrame) -> str:
    """Reads every metric that the table shows, as a group may be ranked as well and yet be missed more."""
    if rows["too_small"].any():
        return TOO_SMALL
    if rows["rest_too_small"].any():
        return f"the rest is {TOO_SMALL}"
    ways = zip(directions(rows, DIFFERENCE), rows["title"], strict=True)
    return ", ".join(f"{_READINGS[way]} {title}" for way, title in ways if way) or _READINGS[0]


def _of_main_model(results: TaskResults, name: str, metrics: list[str]) -> pd.DataFrame:
    rows = results.table(name)
    return rows[rows["encoder"].eq(results.encoder) & rows["metric"].isin(metrics)]


def decisions(inside: TaskResults, outside: TaskResults) -> pd.DataFrame:
    """Returns the operating point of each encoder's saved model, inside and outside, if there are several."""
    binary = "sensitivity" in outside.model.scores
    metrics = ["sensitivity", "specificity"] if binary else ["balanced_accuracy"]
    rows = {
        name: {
            f"{one.metric_title(metric)}, {side}": with_interval(*results.model.scores[metric])
            for metric in metrics
            for side, results in (("inside", inside.of(name)), ("outside", one))
        }
        | {"decisions carried over": _CARRIED[one.verdicts["threshold"].status]}
        for name, one in outside.by_encoder.items()
        if len(outside.by_encoder) > 1 and "threshold" in one.verdicts
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def against_starts(results: TaskResults) -> pd.DataFrame:
    """Returns a row for each adapted encoder and number of labels."""
    rows = results.image_rows.query("versus != ''").sort_values(["encoder", "labels"])
    titles = f"the start's {results.metric.title}", f"adapted {results.metric.title}"
    return _paired(results, rows, *titles, start=rows["versus"], labels=rows["labels"])


def against_central(results: TaskResults) -> pd.DataFrame:
    """Returns a row for each encoder and number of labels."""
    rows = with_central(results)
    rows = rows[rows["labels"].isin(few_and_most(rows))] if len(rows) else rows
    titles = f"central slice's {results.metric.title}", f"every slice's {results.metric.title}"
    return _paired(results, rows, *titles, labels=rows["labels"])


def with_central(results: TaskResults) -> pd.DataFrame:
    """Returns the encoders' main rows, each set against that of its central slice."""
    central = results.rows[results.rows["training"].eq(CENTRAL)]
    turned = dict(zip(VERSUS, (-central[VERSUS[n]] for n in (0, 2, 1)), strict=True))
    pairs = central[["labels", "metric"]].assign(
        encoder=central["versus"], versus=central["encoder"], **turned
    )
    return (
        results.image_rows.drop(columns=["versus", *VERSUS]).merge(pairs).sort_values(["encoder", "labels"])
    )


def against_covariates(results: TaskResults) -> pd.DataFrame:
    """Returns a row for each model with clinical columns, and for the main model each headline metric."""
    rows, main = results.rows.query("training == 'combined'"), results.combined
    of_main = rows["encoder"].eq(main) & rows["metric"].isin(_headline_metrics(rows))
    rows = rows[rows["metric"].eq(results.task.metric) | of_main]
    return _paired(results, rows, "clinical columns alone", "with the image", metric=rows["title"])


def coefficients(results: TaskResults) -> pd.DataFrame:
    rows = [
        {"term": x.term, "title": x.effect, "cell": "{:.3g} ({:.3g} to {:.3g})".format(*x.estimate)}
        for x in results.task.coefficients
    ]
    table = pd.DataFrame(rows, columns=["term", "title", "cell"])
    return pivot(table, ["term"], list(table["cell"])) if rows else table


def _paired(results: TaskResults, rows: pd.DataFrame, before: str, after: str, **first: Any) -> pd.DataFrame:
    """Sets each row beside the model that its `versus` names. The table begins with the columns `first`."""
    partners = rows[["labels", "metric"]].assign(encoder=rows["versus"]).merge(results.rows, "left")
    cells = first | {before: intervals(partners), after: intervals(rows)}
    cells["paired difference"] = intervals(rows, VERSUS)
    cells["reading"] = directions(rows, VERSUS).map(_READINGS).where(rows["versus_low"].notna(), "")
    return pd.DataFrame(cells).set_axis(list(rows["encoder"]))


def headline(results: TaskResults, clinical: bool = True) -> pd.DataFrame:
    """Returns a row for each encoder, with the main metric at about 100 labels and at the most.

    That follows Holland et al. A task with one size has its other metrics too, as in Emre et al. The models
    with clinical columns are among the rows if `clinical` is true.
    """
    rows, main = results.rows, results.task.metric
    rows = rows if clinical else rows[rows["encoder"].isin(results.image_rows["encoder"])]
    frozen = rows[rows["training"] == "frozen"]
    sizes = few_and_most(frozen if len(frozen) else rows)
    columns = [*product(sizes, [main] if len(sizes) > 1 else _headline_metrics(rows))]
    # A trained model may have had another number of labels than any probe.
    columns += product(sorted(set(at_most_labels(rows)["labels"])), [main])
    shown = pd.concat(rows[rows["labels"].eq(n) & rows["metric"].eq(x)] for n, x in dict.fromkeys(columns))
    titles = shown["title"] + shown["labels"].map(", {:,} labels".format)
    return pivot(shown.assign(title=titles), ["encoder"]).loc[rows["encoder"].unique()]


def _headline_metrics(rows: pd.DataFrame) -> list[str]:
    return [name for name in rows["metric"].unique() if find_metric(name).headline]


def few_and_most(rows: pd.DataFrame) -> list[int]:
    """Returns the number of labels nearest 100 and the largest, or the only one."""
    *smaller, most = sorted(rows["labels"].unique())
    return [min(smaller, key=lambda size: abs(math.log(size / FEW_LABELS))), most] if smaller else [most]


def against_baseline(results: TaskResults) -> pd.DataFrame:
    """Returns each encoder's paired difference at the most labels shared, and the labels that it needs."""
    rows, last = results.image_rows, at_most_labels(results.image_rows.dropna(subset="difference"))
    gaps = list(map("{} at {:,} labels".format, intervals(last, DIFFERENCE), last["labels"]))
    table = pd.DataFrame({"paired difference": gaps}, list(last["encoder"]), dtype=str)
    if rows["labels"].nunique() > 1:
        most = rows.groupby("encoder", sort=False)["labels"].max()
        needed = results.table("labels_needed").dropna(subset=["labels", "low"]).itertuples()
        matching = {row.encoder: _labels_needed(row, most[row.encoder]) for row in needed}
        table = table.reindex(most.index)
        table["labels needed to match its best"] = pd.Series(matching, dtype=str)
    return table.fillna("")


def _labels_needed(row: Any, most: int) -> str:
    counts = row.labels, row.low, row.high
    value, low, high = (f"over {most:,}" if math.isinf(n) else f"{n:,.0f}" for n in counts)
    if math.isinf(row.labels):
        return f"not reached with {most:,} labels" + f" (could be as few as {low})" * math.isfinite(row.low)
    return f"{value} ({low} to {high})"


def every_model(results: TaskResults) -> pd.DataFrame:
    facts = "labels", "training", "train_scans", "train_patients", "validation_scans", "repeats", "runs"
    return pivot(results.rows, ["encoder", *facts])


def outlines(run: RunResults, measure: str, agreement: bool = False) -> pd.DataFrame:
    """Returns the accuracy of each surface or class of a segmentation, or the agreement of its `measure`."""
    rows = run.table("results")
    rows = rows[rows["metric"].str.startswith(measure) == agreement]
    titles = list(map(metric_title, rows["metric"].str.removeprefix(f"{measure}_"), rows["unit"]))
    counts = rows.groupby("class")[["scans", "patients"]].transform("first")
    rows = rows.assign(title=titles, name=rows["class"].replace("", "all"), **counts)
    numbers = rows[["value", "low", "high"]].to_numpy(float)  # Areas in mm² are too small for three decimals.
    cells = [with_interval(x, a, b, decimals=4 * (0 < max(map(abs, (x, a, b))) < 0.1)) for x, a, b in numbers]
    return pivot(rows, ["name", "scans", "patients"], cells)
