"""The report's figures, each as the address of an inline SVG picture."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from itertools import cycle, product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from octjax.reporting.tables import metric_name

Styles = Mapping[str, dict[str, Any]]

# Okabe and Ito's colours, which stay distinct in the common kinds of colour blindness.
COLOURS = ("#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
LOGGED = {
    "loss": "loss",
    "effective_rank": "effective rank",
    "validation_score": "validation score",
    "validation_auroc": "validation AUROC",
    "validation_abnormal_auroc": "validation AUROC, abnormal",
    "validation_loss": "validation loss",
    "validation_dice": "validation Dice",
    "validation_mae": "validation MAE",
    "probe_auroc": "probe AUROC on validation",
    "probe_mae": "probe MAE on validation",
}
_LOOK: dict[Any, Any] = {
    "text.parse_math": False,  # a name with two dollar signs is no formula
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "octjax",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.5,
}


def styles(names: Iterable[str]) -> Styles:
    """One look for each encoder, the same in every figure."""
    looks = cycle(product(("-", "--", ":"), COLOURS))
    return {
        name: {"color": colour, "linestyle": line} for name, (line, colour) in zip(names, looks, strict=False)
    }


def picture(draw: Callable[..., Figure]) -> Callable[..., str]:
    @wraps(draw)
    def drawn(*arguments: Any) -> str:
        with matplotlib.rc_context(_LOOK), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            draw(*arguments).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return drawn


def panels(
    count: int, legend: Styles | None = None, across: int = 3, width: float = 3.0, height: float = 2.9
) -> tuple[Figure, list[Axes]]:
    across = min(count, across)
    down = -(-count // across)
    tall = max(height * down, 0.2 * len(legend or ()) + 0.3)
    figure = Figure(figsize=(width * across + 1.5 * bool(legend), tall), layout="constrained")
    if legend:
        handles = [Line2D([], [], **look) for look in legend.values()]
        figure.legend(handles, list(legend), loc="outside right upper", frameon=False)
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(count)]


@picture
def label_efficiency(rows: pd.DataFrame, looks: Styles) -> Figure:
    rows = rows[rows["metric"] == rows["metric"].iloc[0]]
    figure, [axes] = panels(1, {name: looks[name] for name in rows["encoder"]}, width=5.5, height=3.4)
    for name, curve in rows.sort_values("labels").groupby("encoder", sort=False):
        look = looks[name]
        axes.plot(curve["labels"], curve["value"], marker="o", markersize=3.5, **look)
        band = axes.fill_between if len(curve) > 1 else axes.vlines
        band(
            curve["labels"],
            curve["low"],
            curve["high"],
            color=look["color"],
            alpha=0.12 if len(curve) > 1 else 1,
        )
    sizes = sorted(rows["labels"].unique())
    axes.set(xscale="log", xlabel="labelled scans", ylabel=metric_name(*rows[["metric", "unit"]].iloc[0]))
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    return figure


@picture
def classifier_curves(curves: Mapping[str, Mapping[str, Any]], looks: Styles) -> Figure:
    figure, (roc, precision, calibration) = panels(3, {name: looks[name] for name in curves})
    highest = min(1.05 * max(max(*own["risk"], *own["observed"]) for own in curves.values()), 1.0)
    chance: dict[str, Any] = {"color": "#cccccc", "linewidth": 1}
    roc.plot([0, 1], [0, 1], **chance)
    precision.axhline(next(iter(curves.values()))["prevalence"], **chance)
    calibration.plot([0, highest], [0, highest], **chance)
    for name, own in curves.items():
        grid = np.linspace(0, 1, len(own["sensitivity"]))
        roc.plot([0, *grid], [0, *own["sensitivity"]], **looks[name])
        precision.plot(grid, own["precision"], **looks[name])
        calibration.plot(own["risk"], own["observed"], marker="o", markersize=3, **looks[name])
    roc.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05))
    calibration.set(title="Calibration", xlabel="predicted risk", ylabel="observed share")
    return figure


@picture
def layers(examples: Mapping[str, Any]) -> Figure:
    images = [np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))) for png in examples["images"]]
    figure, drawn = panels(len(images) * len(examples["predicted"]), across=len(images), height=2.6)
    for axes, (name, number) in zip(drawn, product(examples["predicted"], range(len(images))), strict=True):
        axes.imshow(images[number], cmap="gray", vmin=0, vmax=255)
        for outlines, colour in ((examples["truth"], "#56b4e9"), (examples["predicted"][name], "#e69f00")):
            rows = np.array(outlines[number], float).T
            columns = np.arange(len(rows)) + (images[number].shape[1] - len(rows)) / 2
            axes.plot(columns, rows, color=colour, linewidth=0.6, scaley=False)
        axes.set_axis_off()
        axes.set_title(name if number == 0 else "", loc="left")
    return figure


@picture
def distances(curves: Mapping[str, Mapping[str, Any]], looks: Styles) -> Figure:
    figure, [axes] = panels(1, {name: looks[name] for name in curves}, width=5.5, height=3.4)
    for name, own in curves.items():
        low, median, high = np.array(own["quartiles"], float).T
        axes.plot(own["years"], median, marker="o", markersize=3.5, **looks[name])
        axes.fill_between(own["years"], low, high, color=looks[name]["color"], alpha=0.1, linewidth=0)
    axes.set(xlabel="years between visits", ylabel="distance ÷ that between patients", ylim=(0, None))
    return figure


@picture
def displacements(trajectories: Mapping[str, Mapping[str, Any]], looks: Styles) -> Figure:
    figure, drawn = panels(len(trajectories))
    for axes, (name, own) in zip(drawn, trajectories.items(), strict=True):
        axes.plot(own["months"], np.array(own["lengths"], float).T, color=looks[name]["color"], alpha=0.3)
        axes.set(title=name, xlabel="months ahead", ylabel="length of the displacement", ylim=(0, None))
    return figure


@picture
def training(logs: Sequence[tuple[str, pd.DataFrame]], looks: Styles) -> Figure:
    """Losses are of different kinds, so each name has its own panel; other measures share theirs."""
    names = list(dict.fromkeys(name for name, _ in logs))
    shared = [key for key in LOGGED if key != "loss" and any(key in log for _, log in logs)]
    wanted = [("loss", [name]) for name in names] + [(key, names) for key in shared]
    figure, drawn = panels(len(wanted), {name: looks[name] for name in names}, height=2.2)
    for axes, (key, whose) in zip(drawn, wanted, strict=True):
        for name, log in logs:
            if name in whose and key in log:
                known = log.dropna(subset=key)
                axes.plot(known["step"], known[key], marker="." if len(known) < 12 else "", **looks[name])
        axes.set(xlabel="step", ylabel=LOGGED[key], title=whose[0] if key == "loss" else "")
    return figure
