"""The figures of a model's predictions, drawn from the numbers that its `Target.figures` recorded.

To add one, write a function that draws a line or a panel for each name, and list it in `KINDS`. The names
are those of the cohorts on which the main model was tested, or of the encoders that are compared.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.figure import Figure

from octjax.common.drawing import Styles, panels, picture

ByName = Mapping[str, Mapping[str, Any]]
"""The recorded numbers for each name. The report adds the model's `scores`, and the measurement's `unit`."""

_GUIDE: dict[str, Any] = {"color": "#bbbbbb", "linewidth": 1}
_RISK_COLOURS = ("#0072b2", "#555555", "#d55e00")


@picture
def curves(by_name: ByName, looks: Styles) -> Figure:
    legend = {name: looks[name] for name in by_name} if len(by_name) > 1 else None
    figure, (roc, precision, calibration) = panels(3, legend, width=2.8)
    highest = min(1.05 * max(max(*curve["risk"], *curve["observed"]) for curve in by_name.values()), 1.0)
    roc.plot([0, 1], [0, 1], **_GUIDE)
    calibration.plot([0, highest], [0, highest], **_GUIDE)
    for name, curve in by_name.items():
        grid, scores, look = np.linspace(0, 1, len(curve["sensitivity"])), curve["scores"], looks[name]
        roc.plot([0, *grid], [0, *curve["sensitivity"]], **look)
        if "sensitivity" in scores:
            point = 1 - scores["specificity"].value, scores["sensitivity"].value
            roc.plot(*point, "o", color=look["color"], markersize=8, markeredgecolor="white", zorder=3)
        precision.plot(grid, curve["precision"], **look)
        precision.axhline(curve["prevalence"], color=look["color"], linewidth=0.8, linestyle=":")
        calibration.plot(curve["risk"], curve["observed"], marker="o", markersize=3, **look)
    roc.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="recall (sensitivity)", ylabel="precision (PPV)")
    precision.set_ylim(-0.05, 1.05)
    calibration.set(title="Calibration", xlabel="predicted risk", ylabel="observed share")
    return figure


@picture
def decision(by_name: ByName, looks: Styles) -> Figure:
    """Cohorts differ in their share of positives, and so in what treating everyone is worth."""
    legend: Styles = {
        "follow the model": {"color": "black"},
        "treat all": {"color": "#999999", "linestyle": "--", "linewidth": 1},
        "treat none": _GUIDE,
    }
    figure, drawn = panels(len(by_name), legend, width=max(6 / len(by_name), 2.8), height=2.7)
    for axes, (name, curve) in zip(drawn, by_name.items(), strict=True):
        model, everyone = np.array(curve["model"], float), np.array(curve["all"], float)
        axes.axhline(0, **legend["treat none"])
        axes.plot(curve["thresholds"], everyone, **legend["treat all"])
        axes.plot(curve["thresholds"], model, **legend["follow the model"])
        best = max(model.max(), everyone.max(), 0.01)
        axes.set(title=name, xlabel="risk at which one would treat", ylabel="net benefit")
        axes.set(xlim=(0, 1), ylim=(-0.3 * best, 1.1 * best))
    return figure


@picture
def agreement(by_name: ByName, looks: Styles) -> Figure:
    figure, drawn = panels(len(by_name), width=max(5.5 / len(by_name), 4.2), across=2, height=3.2)
    for axes, (name, plot) in zip(drawn, by_name.items(), strict=True):
        shades = ListedColormap(
            1 - np.outer(np.linspace(0.3, 1, 16), 1 - np.array(to_rgb(looks[name]["color"])))
        )
        counts = np.ma.masked_equal(plot["counts"], 0).T
        means, differences = plot["mean_edges"], plot["difference_edges"]
        extent = means[0], means[-1], differences[0], differences[-1]
        cells = axes.imshow(
            counts, shades, aspect="auto", origin="lower", extent=extent, interpolation="none"
        )
        figure.colorbar(cells, label="count", ticks=sorted({counts.min(), counts.max()}), aspect=30)
        axes.axhline(0, **_GUIDE)
        for line, style in (("lower", "--"), ("bias", "-"), ("upper", "--")):
            if plot[line] is not None:
                axes.axhline(plot[line], color="black", linewidth=1, linestyle=style)
        axes.use_sticky_edges = False
        axes.autoscale()
        unit = plot["unit"]
        axes.set(title=name, xlabel=f"mean of predicted and true {unit}", ylabel=f"predicted − true {unit}")
    return figure


@picture
def survival(by_name: ByName, looks: Styles) -> Figure:
    figure, drawn = panels(len(by_name), across=1, width=6.5, height=4.0)
    for axes, (name, curves) in zip(drawn, by_name.items(), strict=True):
        groups, ticks = curves["groups"], curves["ticks"]
        below: dict[str, Any] = {"textcoords": "offset points", "fontsize": 8, "annotation_clip": False}
        axes.annotate("at risk: scans (patients)", (0, 0), (-95, -44), xycoords="axes fraction", **below)
        for line, (group, colour) in enumerate(zip(groups, _RISK_COLOURS[-len(groups) :], strict=True)):
            days, down = curves["days"][: len(group["free"])], -57 - 12 * line
            axes.step(days, group["free"], where="post", color=colour)
            low, high = group["band"]
            axes.fill_between(days, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
            axes.annotate(group["name"], (0, 0), (-95, down), xycoords="axes fraction", color=colour, **below)
            for tick, scans, patients in zip(ticks, group["scans"], group["patients"], strict=True):
                place: dict[str, Any] = {
                    "xycoords": ("data", "axes fraction"),
                    "ha": "center",
                    "color": colour,
                }
                axes.annotate(f"{scans:,} ({patients:,})", (tick, 0), (0, down), **place, **below)
        axes.set(title=name, xlabel="days after the scan", ylabel="share without the event")
        axes.set(xticks=ticks, ylim=(0, 1.03))
    return figure


@picture
def horizons(by_name: ByName, looks: Styles) -> Figure:
    days = sorted({curve["days"] for found in by_name.values() for curve in found["horizons"]})
    figure, drawn = panels(len(days), {name: looks[name] for name in by_name} if len(by_name) > 1 else None)
    for axes, day in zip(drawn, days, strict=True):
        shown = {name: x for name, found in by_name.items() for x in found["horizons"] if x["days"] == day}
        highest = min(1.05 * max(max(*x["risk"], *x["observed"]) for x in shown.values()), 1.0)
        axes.plot([0, highest], [0, highest], **_GUIDE)
        for name, curve in shown.items():
            axes.plot(curve["risk"], curve["observed"], marker="o", markersize=3, **looks[name])
        axes.set(title=f"Calibration at {day:g} days", xlabel="predicted risk", ylabel="observed risk")
    return figure


class Kind(NamedTuple):
    draw: Callable[[ByName, Styles], str]
    caption: str


KINDS = {
    "curves": Kind(
        curves,
        "The grey diagonals are chance and perfect calibration, and a dotted line is the precision of a "
        "guess. The points of the calibration curve are groups of equal size, by risk.",
    ),
    "decision": Kind(
        decision,
        "The decision curve. Net benefit is the share of true positives, less that of false positives "
        "weighted by the odds of the risk at which one would treat or refer. The model helps where its line "
        "is the highest.",
    ),
    "survival": Kind(
        survival,
        "Kaplan-Meier curves for the thirds of predicted risk (with a competing event, Aalen and "
        "Johansen's), with 95% bands over patients. A patient's scans may fall in several groups.",
    ),
    "horizons": Kind(
        horizons,
        "Each point is a fifth of the scans by risk, and its observed risk is their cumulative incidence. "
        "The grey diagonal is perfect calibration.",
    ),
    "agreement": Kind(
        agreement,
        "The Bland-Altman plot, counted in cells. The solid black line is the mean error, and the dashed "
        "lines are the 95% limits of agreement.",
    ),
}
"""By their key under "figures" in `summary.json`."""
