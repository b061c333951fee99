"""What the coordinator makes of the sites' totals: a fitted task, and a validation."""

import zlib
from collections.abc import Collection, Mapping

import numpy as np

from octjax.errors import InputError
from octjax.federation.core.bins import from_grid, stand_ins, with_withheld_scans
from octjax.federation.core.summing import Total, weighted, weighted_mean
from octjax.metrics import Score
from octjax.targets.base import Target
from octjax.targets.kinds import Labels
from octjax.training.tasks.base import TrainingTask, Validation

ROWS = 509
"""Of a table `by_name`. They are so many that a few names each get their own."""


def by_name(values: Mapping[str, float], weight: float) -> np.ndarray:
    """Returns weighted values in rows that follow from their names, as sites may not have the same names."""
    rows = np.zeros((ROWS, 2))
    for name, value in values.items():
        rows[_row(name)] = weighted(value, weight)
    return rows


def table_means(total: np.ndarray, names: Collection[str]) -> dict[str, float]:
    """Reads a total of tables. A name has NaN if no site had its value, or another name shares its row."""
    rows = {name: _row(name) for name in names}
    return {
        name: weighted_mean(total[x]) if [*rows.values()].count(x) == 1 else np.nan
        for name, x in rows.items()
    }


def fit_task(task: TrainingTask, total: np.ndarray, advice: str = "") -> TrainingTask:
    """Fits the task to the sites' total, in which what they all withheld looks like what nobody has."""
    try:
        return task.fitted(total)
    except InputError:
        raise InputError(
            "At no site do enough training patients have what is to be learnt, and a site tells nothing of "
            f"fewer than its min_patients.{advice}",
            "few-patients",
        ) from None


def pool_validation(total: Total, target: Target | None, calibrating: bool) -> Validation:
    """Scores classes on all sites' bins together, and anything else by the sites' mean score."""
    sums, own = total.values, {site: reply.figures for site, reply in total.replies.items()}
    figures = {f"site/{site}/{key}": x for site in own for key, x in own[site].items() if not np.isnan(x)}
    figures |= table_means(sums["figures"], dict.fromkeys(key for one in own.values() for key in one))
    score, outputs = _mean_score(total, target), None
    if target and "cells" in sums and sums["cells"].any():
        pooled = stand_ins([from_grid(target, sums, spreads=False)], spread=True)
        if target.predicts_classes and len(set(target.codes(pooled.targets))) == len(target.class_names):
            score = Labels(target, pooled.targets).score(np.arange(len(pooled.targets)), pooled.outputs)
        if calibrating:
            outputs = with_withheld_scans(target, from_grid(target, sums, spreads=True), sums["unbinned"])
    return Validation(score, int(sums["scans"]), outputs, figures)


def _mean_score(total: Total, target: Target | None) -> Score:
    """A site that lacks a class has another metric, which counts only if no site has the main one."""
    unknown = target.metrics[0].score(np.nan) if target else Score("score", np.nan)
    scores = [reply.score for reply in total.replies.values() if reply.score]
    first = [*(x for x in scores if target and x.metric == unknown.metric), *scores, unknown][0]
    means = table_means(total.values["score"], {x.metric for x in (first, *scores)})
    return first._replace(value=means[first.metric])


def _row(name: str) -> int:
    return zlib.crc32(name.encode()) % ROWS
