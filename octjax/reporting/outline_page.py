"""The report's part on a model of surfaces or masks, from the files of its run. It shows no scan."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from octjax.common.drawing import COLOURS, panels, picture
from octjax.common.spreadsheets import read_csv
from octjax.evaluation.scoring.outline_results import AGREEMENT, outline_summary
from octjax.evaluation.scoring.predictions_file import FILE as PREDICTIONS
from octjax.reporting.gallery import Gallery
from octjax.reporting.wording import counted, with_interval
from octjax.storage.run import Run
from octjax.targets.segmentation import KINDS, Surfaces
from octjax.targets.segmentation.measurements import measure_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    "mae": "mean absolute error ({unit})",
    "mean_shape_mae": "that of the mean shape ({unit})",
    "dice": "Dice where it is present",
    "false_alarms": "false alarms where it is absent",
    "pooled_dice": "Dice over all pixels",
}
_EXPLANATIONS = {
    "layer_surfaces": "Every traced point counts once. The mean shape is the training scans' average "
    "position of each surface in each column, which a model must beat to be of any use.",
    "segmentation": "Dice is the mean over the scans that have the class. A false alarm is a scan without it "
    "in which any pixel was given to it. Dice over all pixels pools all scans, so large lesions weigh more.",
}


def describe_outlines(run: Run, gallery: Gallery) -> dict[str, Any]:
    summary, results = outline_summary(run), run.results
    kind, unit = KINDS[summary["method"]], summary["unit"]
    accuracy = _table(results, {x: title.format(unit=unit) for x, title in _TITLES.items()})
    titles = {f"{kind.measure}_{x}": f"{x.replace('_', ' ')} ({unit})" for x in AGREEMENT}
    agreed, path = results[results["metric"].isin(titles)], run.path / PREDICTIONS
    # A user may have written the table of `predict` under that name since.
    scans = read_csv(path) if path.exists() else pd.DataFrame()
    columns = {x: measure_name(kind.measure, x, unit) for x in agreed["class"].unique()}
    pairs = {
        name: scans[[f"true_{column}", f"predicted_{column}"]].dropna().to_numpy(float)
        for name, column in columns.items()
        if f"true_{column}" in scans
    }
    caption = (
        f"Bland-Altman plots of {kind.measure}, a point for each scan. The lines are the bias, and the "
        "limits within which 95% of the differences would lie if they were normal."
    )
    return summary | {
        "title": "Layer surfaces" if kind is Surfaces else "Segmentation",
        "name": run.path.resolve().name,
        "answer": outline_answer(run),
        "noun": kind.noun,
        "measure": kind.measure,
        "accuracy": accuracy,
        "explanation": _EXPLANATIONS[kind.method],
        "agreement": _table(results, titles),
        "plots": gallery.show(_bland_altman(pairs, agreed, unit) if pairs else None, caption, "agreement"),
    }


def outline_answer(run: Run) -> str:
    """Returns the sentences that open the page."""
    summary, results = outline_summary(run), run.results
    overall = results[results["class"] == ""].set_index("metric")

    def figure(metric: str) -> str:
        return with_interval(*overall.loc[metric, ["value", "low", "high"]])

    whose = "test patient" if summary["cohort"] == "test" else "outside patient"
    scans = counted(summary["scans"], "simulated " * summary["simulated"] + "scan")
    start = f"On {scans} of {counted(summary['patients'], whose)}"
    if "mae" in overall.index:
        return (
            f"{start}, the surfaces are off by a mean of {figure('mae')} {summary['unit']}. The mean shape "
            f"is off by {figure('mean_shape_mae')}."
        )
    classes = results[(results["metric"] == "dice") & (results["class"] != "") & results["value"].notna()]
    each = "; ".join(
        f"{name}, {value:.3f}" for name, value in zip(classes["class"], classes["value"], strict=True)
    )
    return f"{start}, the mean Dice is {figure('dice')}." + f" By class: {each}." * (len(classes) > 1)


def _table(results: pd.DataFrame, titles: dict[str, str]) -> pd.DataFrame:
    shown = results[results["metric"].isin(titles)]
    if shown.empty:
        return pd.DataFrame()
    cells = shown.assign(text=[_text(*row) for row in shown[["value", "low", "high"]].to_numpy()])
    table = cells.pivot(index="class", columns="metric", values="text")
    table = table.reindex(shown["class"].unique())[[x for x in titles if x in table]].fillna("")
    counts = shown.drop_duplicates("class").set_index("class")[["scans", "patients"]]
    return counts.join(table.rename(columns=titles)).rename(index={"": "all"})


def _text(value: float, low: float, high: float) -> str:
    """Areas in mm² are too small for three decimals."""
    if 0 < max(np.nan_to_num(np.abs([value, low, high]))) < 0.1:
        return f"{value:.4f}" + f" ({low:.4f} to {high:.4f})" * bool(np.isfinite(low))
    return with_interval(value, low, high)


@picture
def _bland_altman(pairs: dict[str, np.ndarray], agreed: pd.DataFrame, unit: str) -> "Figure":
    figure, drawn = panels(len(pairs), height=2.4)
    for axes, (name, pair) in zip(drawn, pairs.items(), strict=True):
        # Scans without the class in either are not counted.
        true, found = pair[pair.any(axis=1)].T
        axes.scatter((true + found) / 2, found - true, 8, COLOURS[1], alpha=0.5, rasterized=len(true) > 2_000)
        for level, line in zip(agreed["value"][agreed["class"] == name], ("-", "--", "--"), strict=True):
            axes.axhline(level, color=COLOURS[0], linestyle=line, linewidth=1)
        axes.set(title=name, xlabel=f"mean of the two ({unit})", ylabel=f"model − truth ({unit})")
    return figure
