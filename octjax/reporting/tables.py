"""An evaluation's results as tables for people: on the page, in a terminal, and in LaTeX."""

import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from octjax.reporting.results import cohort_title
from octjax.reporting.wording import metric_name, with_interval
from octjax.targets.kinds import find_metric, target_class

FEW_LABELS = 100
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the end of a row, LaTeX would read these two as an option.
    "*": "{*}",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}


def paper_table(results: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each encoder, with the main metric at about 100 labels and at the most.

    That follows Holland et al. A task with one size has its other metrics too, as in Emre et al.
    """
    table = pd.DataFrame(index=pd.Index(results["encoder"].unique(), name="encoder"))
    for title, block in _blocks(results).items():
        table = table.join(block.add_prefix(f"{title}: "))
    return table.fillna("").reset_index()


def text_table(results: pd.DataFrame, tasks: Sequence[dict[str, Any]]) -> str:
    """`tasks` are those of the evaluation's summary."""
    positive = {
        task_title(cohort, one["name"]): positive_class(one) for one in tasks for cohort in one["cohorts"]
    }
    text = ""
    for title, block in _blocks(results).items():
        text += title + f" (positive class: {positive[title]})" * bool(positive[title])
        text += f"\n{block.to_string()}\n\n"
    return text


def positive_class(task: dict[str, Any]) -> str:
    """Returns the positive class of a task in a summary, or "" if it has none."""
    classes = next(iter(task["cohorts"].values()))["classes"]
    return classes[1]["name"] if len(classes) == 2 and target_class(task["kind"]).predicts_classes else ""


def latex_table(results: pd.DataFrame, simulated: bool) -> str:
    """Returns a table for each task, so that each fits a page. It needs the package booktabs."""
    tables = []
    scored = "".join(f", for each {per}" for per in set(results.get("per", ())) - {"scan"})
    for title, block in _blocks(results).items():
        rows = [["", *block.columns], *block.reset_index().to_numpy()]
        header, *body = (" & ".join(map(as_latex, row)) + r" \\" for row in rows)
        caption = as_latex(f"{title}{' (simulated scans)' * simulated}{scored}, with 95% intervals.")
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'c' * block.shape[1]}}}", r"\toprule", header, r"\midrule", *body]
        tables.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]))
    return "\n".join(tables)


def as_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in re.sub(r"\s+", " ", text))


def headline(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the columns of `paper_table` for one task on one cohort."""
    metrics, frozen = rows["metric"].unique(), rows[rows["training"] == "frozen"]
    sizes = few_and_most((frozen if len(frozen) else rows)["labels"])
    if len(sizes) > 1:
        columns = [(size, metrics[0]) for size in sizes]
    else:
        columns = [
            (sizes[0], metric)
            for metric in metrics
            if getattr(find_metric(metric), "headline", metric != "brier")
        ]
    # A trained model may have had another number of labels than any probe.
    columns += [(size, metrics[0]) for size in sorted(set(rows.groupby("encoder")["labels"].max()))]
    table = pd.DataFrame(index=rows["encoder"].unique())
    for size, metric in dict.fromkeys(columns):
        group = rows[(rows["labels"] == size) & (rows["metric"] == metric)]
        cells = {row.encoder: with_interval(row.value, row.low, row.high) for row in group.itertuples()}
        table[f"{metric_name(metric, group['unit'].iloc[0])}, {size:,} labels"] = pd.Series(cells)
    return table.fillna("")


def few_and_most(labels: pd.Series) -> list[int]:
    """Returns the number of labels nearest 100 and the largest, or the only one."""
    *smaller, most = sorted(labels.unique())
    return [min(smaller, key=lambda size: abs(math.log(size / FEW_LABELS))), most] if smaller else [most]


def against_baseline(rows: pd.DataFrame, needed: pd.DataFrame) -> pd.DataFrame:
    """Returns one task's paired differences at the most labels shared, and the labels needed."""

    def labels_needed(row: Any) -> str:
        most = rows["labels"][rows["encoder"] == row.encoder].max()
        value, low, high = (
            f"over {most:,}" if math.isinf(n) else f"{n:,.0f}" for n in (row.labels, row.low, row.high)
        )
        if math.isinf(row.labels):
            return f"not reached with {most:,} labels" + f" (could be as few as {low})" * math.isfinite(
                row.low
            )
        return f"{value} ({low} to {high})"

    main = rows[rows["metric"] == rows["metric"].iloc[0]].dropna(subset="difference")
    last = main.sort_values("labels").groupby("encoder").tail(1).sort_index()
    differences = {
        row.encoder: f"{with_interval(row.difference, row.difference_low, row.difference_high, '+')} "
        f"at {row.labels:,} labels"
        for row in last.itertuples()
    }
    table = pd.DataFrame({"paired difference": pd.Series(differences, dtype=str)})
    if rows["labels"].nunique() > 1:
        needed = needed.dropna(subset=["labels", "low"])
        matching = {row.encoder: labels_needed(row) for row in needed.itertuples()}
        table = table.reindex(rows["encoder"].unique())
        table["labels needed to match its best"] = pd.Series(matching, dtype=str)
    return table.fillna("")


def points(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns every point of one task on one cohort, with what it rests on."""
    table = []
    for (encoder, labels), group in rows.groupby(["encoder", "labels"], sort=False):
        first = group.iloc[0]
        facts = ("training", "train_scans", "train_patients", "validation_scans", "repeats", "runs")
        table.append(
            {"": encoder, "labels": labels}
            | {name.replace("_", " "): first[name] for name in facts}
            | {
                metric_name(row.metric, row.unit): with_interval(row.value, row.low, row.high)
                for row in group.itertuples()
            }
        )
    return pd.DataFrame(table).set_index("")


def task_title(cohort: str, task: str) -> str:
    return ", ".join(filter(None, [task, cohort_title(cohort)]))


def _blocks(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    by_task = results.groupby(["cohort", "task"], sort=False)
    return {task_title(cohort, task): headline(rows) for (cohort, task), rows in by_task}
