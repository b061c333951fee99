"""The tables of a task's main model: its scores, its confusion matrix, its classes and its subgroups."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from octjax.evaluation.scoring.subgroups import withheld
from octjax.reporting.patients import own_split
from octjax.reporting.results import Results, estimates
from octjax.reporting.wording import direction, metric_name, risk_text, with_article, with_interval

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
_BY_CLASS = ("auroc", "sensitivity", "specificity", "ppv")
_BY_SUBGROUP = ("sensitivity", "specificity", "accuracy")


def scores(cohorts: Sequence[Results]) -> pd.DataFrame:
    """Returns a row for each metric, with the inside cohort beside the outside ones."""
    columns = {results.title: results.scores for results in cohorts}
    if inside := cohorts[0].evaluation.validation.get("inside"):
        per_scan = ", per scan" * (cohorts[0].unit != "scan")
        columns = {f"the model's own {own_split(inside)}{per_scan}": estimates(inside["scores"])} | columns
    first = [cohorts[0].metric.name, "sensitivity", "specificity", "ppv", "npv"]
    metrics = [name for name in dict.fromkeys([*first, *cohorts[0].scores]) if name in cohorts[0].scores]
    table = {
        title: [with_interval(*found[name]) if name in found else "not recorded" for name in metrics]
        for title, found in columns.items()
    }
    table["meaning"] = [MEANINGS.get(name.partition("@")[0], "") for name in metrics]
    return pd.DataFrame(table, [metric_name(name, cohorts[0].tested["unit"]) for name in metrics])


def threshold(results: Results) -> str:
    model = results.model
    if risks := [risk for risk in model.get("thresholds") or [model.get("threshold")] if risk is not None]:
        low, high = risk_text(min(risks)), risk_text(max(risks))
        span = f"a risk of {low}" if low == high else f"its fold's threshold, a risk of {low} to {high},"
        one = with_article(results.unit).capitalize()
        return f"{one} is called positive from {span} upwards. {model['rule']}"
    return model.get("rule", "")


def refitted(cohorts: Sequence[Results]) -> str:
    """Tells of the one model that meets the outside cohorts after cross-validation."""
    if not cohorts[0].evaluation.folds or len(cohorts) == 1:
        return ""
    risk = cohorts[1].model["threshold"]
    at = "" if risk is None else f", whose threshold is {risk_text(risk)}"
    return f"Outside results are of one more model, made from all these patients{at}."


def confusion(results: Results) -> dict[str, Any] | None:
    """Returns the matrix with its title. Grades are put in their order."""
    if not (found := results.figure_data("confusion").get(results.encoder)):
        return None
    names = list(results.evaluation.record.tasks[results.task["name"]].grades or found["classes"])
    counts = pd.DataFrame(found["counts"], found["classes"], found["classes"]).loc[names, names]
    title = f"{results.unit.capitalize()}s in {results.place}"
    return {"title": title, "classes": names, "counts": counts.to_numpy().tolist()}


def classes(results: Results) -> pd.DataFrame:
    table: dict[Any, dict[str, Any]] = {}
    for name, rows in results.table("classes", results.encoder).groupby("class", sort=False):
        first = rows.iloc[0]
        table[name] = {"scans": int(first["scans"]), "patients": int(first["patients"])}
        table[name] |= _cells(rows, _BY_CLASS, results) | {"note": TOO_SMALL * bool(first["too_small"])}
    return _without_blanks(table)


def subgroups(results: Results) -> pd.DataFrame:
    table, main = {}, results.metric.name
    groups = results.table("subgroups", results.encoder).groupby(["column", "group"], sort=False)
    sizes = groups.first().get("patients")
    for (column, group), rows in groups:
        row = rows[rows["metric"] == main].iloc[0]
        if group in withheld(sizes[column]):  # which an earlier release's file has in full
            table[f"{column}: {group}"] = {"patients": int(row["patients"]), "reading": WITHHELD}
            continue
        gap = with_interval(row["difference"], row["difference_low"], row["difference_high"], "+")
        table[f"{column}: {group}"] = (
            {"patients": int(row["patients"])}
            | _cells(rows, [main], results)
            | {"difference from the rest": gap}
            | _cells(rows, _BY_SUBGROUP, results)
            | {"reading": _reading(rows, results)}
        )
    columns = max(table.values(), key=len, default={})
    return _without_blanks({name: dict.fromkeys(columns, "") | row for name, row in table.items()})


def _reading(rows: pd.DataFrame, results: Results) -> str:
    """Reads every metric that the table shows, as a group may be ranked as well and yet be missed more."""
    if rows["too_small"].any():
        return TOO_SMALL
    if rows["rest_too_small"].any():
        return f"the rest is {TOO_SMALL}"
    shown = rows[rows["metric"].isin([results.metric.name, *_BY_SUBGROUP])]
    found = [
        f"{'better' if way > 0 else 'worse'} {metric_name(row.metric, results.tested['unit'])}"
        for row in shown.itertuples()
        if (way := direction(row.metric, row.difference_low, row.difference_high))
    ]
    return ", ".join(found) or "no clear difference"


def _cells(rows: pd.DataFrame, metrics: Sequence[str], results: Results) -> dict[str, Any]:
    found = {row.metric: with_interval(row.value, row.low, row.high) for row in rows.itertuples()}
    return {metric_name(name, results.tested["unit"]): found[name] for name in metrics if name in found}


def _without_blanks(rows: dict[Any, dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.loc[:, (table != "").any()]
