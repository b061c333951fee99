"""Results away from the page: for a terminal, and the headline table as CSV and for LaTeX."""

import re

import pandas as pd

from octjax.common.files import write_whole
from octjax.common.wording import paragraph
from octjax.reporting import study
from octjax.reporting.answers import answers
from octjax.reporting.results import RunResults, TaskResults, task_title
from octjax.reporting.tables import headline
from octjax.storage.run import Run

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


def text_answer(run: Run) -> str:
    """Returns the sentences that open a run's report, a paragraph a line."""
    several = len((results := RunResults(run)).tasks) > 1
    return "\n".join(paragraph([task and f"{task}:" * several, *rest]) for task, *rest in answers(results))


def text_table(run: Run) -> str:
    """Returns the headline tables of an evaluation or a study."""
    results, tables = RunResults(run), {}
    for title, one in _by_title(results).items():
        tables[title + f" (positive class: {one.positive_class})" * bool(one.positive_class)] = headline(one)
    if results.summary.study:
        simulated = " (simulated scans)" * results.record.store.simulated
        tables[f"On all test scans{simulated}"] = study.models(results).iloc[:, :2]
        tables[f"AUROC on each site's own test scans{simulated}"] = study.site_gains(results, "auroc")
        if results.summary.study.privacy:
            tables[f"What privacy costs{simulated}"] = study.privacy_costs(results)
    return "\n".join(f"{title}\n{table.to_string()}\n" for title, table in tables.items())


def write_tables(run: Run) -> None:
    """Writes any labels' headline tables: side by side as CSV, and one by one for LaTeX, to fit a page."""
    results, columns, latex = RunResults(run), [], []
    if not results.tasks:
        return
    simulated = " (simulated scans)" * next(iter(results.summary.cohorts.values())).simulated
    for title, one in _by_title(results).items():
        columns.append((table := headline(one)).add_prefix(f"{title}: "))
        per = f", for each {one.tested.scored.per}" * (one.tested.scored.per != "scan")
        latex.append(_latex_table(table, f"{title}{simulated}{per}, with 95% intervals."))
    table = pd.concat(columns, axis=1).loc[results.table("results")["encoder"].unique()]
    run.write_table("table", table.fillna("").reset_index(names="encoder"))
    write_whole(run.path / "table.tex", "\n".join(latex).encode())


def as_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in re.sub(r"\s+", " ", text))


def _latex_table(table: pd.DataFrame, caption: str) -> str:
    """It needs the package booktabs."""
    rows = [["", *table.columns], *table.reset_index().to_numpy()]
    header, *body = (" & ".join(map(as_latex, row)) + r" \\" for row in rows)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{as_latex(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{l{'c' * table.shape[1]}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _by_title(run: RunResults) -> dict[str, TaskResults]:
    return {task_title(one.cohort, one.task.name): one for cohorts in run.tasks for one in cohorts}
