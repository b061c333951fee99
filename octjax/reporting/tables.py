"""An evaluation's results as tables for people: on the page, in a terminal, and in LaTeX."""

import math
import re

import pandas as pd

METRICS = {
    "auroc": "AUROC",
    "average_precision": "average precision",
    "balanced_accuracy": "balanced accuracy",
    "brier": "Brier score",
    "mae": "MAE",
}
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


def metric_name(metric: str, unit: str) -> str:
    return f"MAE ({unit})" if metric == "mae" else METRICS[metric]


def with_interval(value: float, low: float, high: float, sign: str = "") -> str:
    if math.isnan(value):
        return "undefined"
    form = f"{sign}.{3 if max(abs(value), abs(low), abs(high)) <= 1 else 2}f"
    return f"{value:{form}}" + ("" if math.isnan(low) else f" ({low:{form}} to {high:{form}})")


def paper_table(results: pd.DataFrame) -> pd.DataFrame:
    """A row an encoder, with the main metric at about 100 labels and at the most, as in Holland et al.

    A task with one size has its other metrics too, as in Emre et al.
    """
    table = pd.DataFrame(index=pd.Index(results["encoder"].unique(), name="encoder"))
    for title, block in _blocks(results).items():
        table = table.join(block.add_prefix(f"{title}: "))
    return table.fillna("").reset_index()


def text_table(results: pd.DataFrame) -> str:
    return "".join(f"{title}\n{block.to_string()}\n\n" for title, block in _blocks(results).items())


def latex_table(results: pd.DataFrame, simulated: bool) -> str:
    """A table a task, so that each fits a page. It needs the package booktabs."""
    tables = []
    for title, block in _blocks(results).items():
        rows = [["", *block.columns], *block.reset_index().to_numpy()]
        header, *body = (" & ".join(map(as_latex, row)) + r" \\" for row in rows)
        caption = as_latex(f"{title}{' (simulated scans)' * simulated}, with 95% intervals.")
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'c' * block.shape[1]}}}", r"\toprule", header, r"\midrule", *body]
        tables.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]))
    return "\n".join(tables)


def as_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in re.sub(r"\s+", " ", text))


def headline(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns of `paper_table` for one task on one cohort."""
    metrics, frozen = rows["metric"].unique(), rows[rows["training"] == "frozen"]
    sizes = sorted((frozen if len(frozen) else rows)["labels"].unique())
    if len(sizes) > 1:
        few = min(sizes[:-1], key=lambda size: abs(math.log(size / FEW_LABELS)))
        columns = [(few, metrics[0]), (sizes[-1], metrics[0])]
    else:
        columns = [(sizes[0], metric) for metric in metrics if metric != "brier"]
    # A trained model may have had another number of labels than any probe.
    columns += [(size, metrics[0]) for size in sorted(set(rows.groupby("encoder")["labels"].max()))]
    table = pd.DataFrame(index=rows["encoder"].unique())
    for size, metric in dict.fromkeys(columns):
        own = rows[(rows["labels"] == size) & (rows["metric"] == metric)]
        cells = {row.encoder: with_interval(row.value, row.low, row.high) for row in own.itertuples()}
        table[f"{metric_name(metric, own['unit'].iloc[0])}, {size:,} labels"] = pd.Series(cells)
    return table.fillna("")


def against_baseline(rows: pd.DataFrame, needed: pd.DataFrame) -> pd.DataFrame:
    """For one task and cohort: paired differences at the most labels shared, and the labels needed."""

    def count(labels: float) -> str:
        return "never" if math.isinf(labels) else f"{labels:,.0f}"

    main = rows[rows["metric"] == rows["metric"].iloc[0]].dropna(subset="difference")
    last = main.sort_values("labels").groupby("encoder").tail(1).sort_index()
    differences = {
        row.encoder: f"{with_interval(row.difference, row.difference_low, row.difference_high, '+')} "
        f"at {row.labels:,} labels"
        for row in last.itertuples()
    }
    table = pd.DataFrame({"paired difference": pd.Series(differences, dtype=str)})
    if rows["labels"].nunique() > 1:
        matching = {
            row.encoder: f"{count(row.labels)} ({count(row.low)} to {count(row.high)})"
            for row in needed.dropna(subset=["labels", "low"]).itertuples()
        }
        table = table.reindex(rows["encoder"].unique())
        table["labels needed to match its best"] = pd.Series(matching, dtype=str)
    return table.fillna("")


def points(rows: pd.DataFrame) -> pd.DataFrame:
    """Every point of one task on one cohort, with what it rests on."""
    table = []
    for (encoder, labels), own in rows.groupby(["encoder", "labels"], sort=False):
        first = own.iloc[0]
        facts = ("training", "train_scans", "train_patients", "validation_scans", "repeats", "runs")
        table.append(
            {"": encoder, "labels": labels}
            | {name.replace("_", " "): first[name] for name in facts}
            | {
                metric_name(row.metric, row.unit): with_interval(row.value, row.low, row.high)
                for row in own.itertuples()
            }
        )
    return pd.DataFrame(table).set_index("")


def task_title(cohort: str, task: str) -> str:
    return task if cohort == "test" else f"{task}, outside cohort"


def _blocks(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    by_task = results.groupby(["cohort", "task"], sort=False)
    return {task_title(cohort, task): headline(rows) for (cohort, task), rows in by_task}
