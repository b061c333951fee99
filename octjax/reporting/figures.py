"""The report's figures, from the numbers that a run recorded. Each function yields those that the run has.

To add a figure of a model's predictions, record its numbers in `Target.figures`, write a function of the same
name that draws a line or a panel for each cohort, and list it in `of_main_model`.
"""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.figure import Figure
from PIL import Image

from octjax.common.drawing import COLOURS, Styles, panels, styles
from octjax.common.spreadsheets import read_csv
from octjax.reporting import training
from octjax.reporting.rendering import SCANS_ARE_APART, Drawn
from octjax.reporting.results import RunResults, TaskResults
from octjax.targets.segmentation.base import measure_name

ByName = Mapping[str, Mapping[str, Any]]
"""The recorded numbers and the `results` of each cohort that the main model met, or of each encoder."""
Draw = Callable[[ByName, Styles], tuple[Figure, str]]

_LIMITS = "The solid black line is the mean error, and the dashed lines are the 95% limits of agreement."
_GUIDE: dict[str, Any] = {"color": "#bbbbbb", "linewidth": 1}
_DOTS: dict[str, Any] = {"marker": "o", "markersize": 3.5}
_RISK_COLOURS = ("#0072b2", "#555555", "#d55e00")
_TRUE, _PREDICTED = "#56b4e9", "#e69f00"


def of_main_model(cohorts: Sequence[TaskResults]) -> Iterator[Drawn]:
    by_name = {results.title: results for results in cohorts}
    yield from _of_predictions(by_name, styles(by_name), _curves, _decision, _survival, _horizons, _agreement)
    yield from _surfaces(cohorts[0])


def of_every_model(results: TaskResults) -> Iterator[Drawn]:
    if len(results.by_encoder) > 1:
        yield from _of_predictions(results.by_encoder, _encoder_styles(results.run), _curves)


def _encoder_styles(run: RunResults) -> Styles:
    return styles(run.table("results")["encoder"].unique())


def _of_predictions(by_name: Mapping[str, TaskResults], looks: Styles, *kinds: Draw) -> Iterator[Drawn]:
    for draw in kinds:
        kind = draw.__name__.removeprefix("_")
        recorded = {name: results.figure_data(kind) for name, results in by_name.items()}
        if found := {name: data | {"results": by_name[name]} for name, data in recorded.items() if data}:
            figure, caption = draw(found, looks)
            yield Drawn(figure, kind, caption)


def _curves(by_name: ByName, looks: Styles) -> tuple[Figure, str]:
    legend = {name: looks[name] for name in by_name} if len(by_name) > 1 else None
    figure, (roc, precision, calibration) = panels(3, legend, width=2.8)
    roc.plot([0, 1], [0, 1], **_GUIDE)
    for name, curve in by_name.items():
        grid, look = np.linspace(0, 1, len(curve["sensitivity"])), looks[name]
        roc.plot([0, *grid], [0, *curve["sensitivity"]], **look)
        if "sensitivity" in (scores := curve["results"].model.scores):
            point = 1 - scores["specificity"].value, scores["sensitivity"].value
            roc.plot(*point, "o", color=look["color"], markersize=8, markeredgecolor="white", zorder=3)
        precision.plot(grid, curve["precision"], **look)
        precision.axhline(curve["prevalence"], color=look["color"], linewidth=0.8, linestyle=":")
    roc.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="recall (sensitivity)", ylabel="precision (PPV)")
    precision.set_ylim(-0.05, 1.05)
    _calibration(calibration, by_name, looks, "Calibration")
    folded = any(x["results"].run.summary.folds and not x["results"].is_outside for x in by_name.values())
    return figure, (
        "The grey diagonals are chance and perfect calibration, and a dotted line is the precision of a "
        "guess. The points of the calibration curve are groups of equal size, by risk."
        + " A large dot is the model at its threshold." * ("sensitivity" in scores)
        + " In cross-validation, the ROC curve is a mean over the folds." * folded
    )


def _calibration(axes: Axes, by_name: ByName, looks: Styles, title: str) -> None:
    highest = min(1.05 * max(max(*curve["risk"], *curve["observed"]) for curve in by_name.values()), 1.0)
    axes.plot([0, highest], [0, highest], **_GUIDE)
    for name, curve in by_name.items():
        axes.plot(curve["risk"], curve["observed"], **_DOTS, **looks[name])
    axes.set(title=title, xlabel="predicted risk", ylabel="observed risk")


def _decision(by_name: ByName, looks: Styles) -> tuple[Figure, str]:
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
    return figure, (
        "The decision curve. Net benefit is the share of true positives, less that of false positives "
        "weighted by the odds of the risk at which one would treat or refer. The model helps where its line "
        "is the highest."
    )


def _survival(by_name: ByName, looks: Styles) -> tuple[Figure, str]:
    figure, drawn = panels(len(by_name), across=1, width=6.5, height=4.0)
    for axes, (name, curves) in zip(drawn, by_name.items(), strict=True):
        groups, ticks = curves["groups"], curves["ticks"]
        below: dict[str, Any] = {"textcoords": "offset points", "fontsize": 8, "annotation_clip": False}
        axes.annotate("at risk: scans (patients)", (0, 0), (-95, -44), xycoords="axes fraction", **below)
        for line, (group, colour) in enumerate(zip(groups, _RISK_COLOURS[-len(groups) :], strict=True)):
            days, down, below["color"] = curves["days"][: len(group["free"])], -57 - 12 * line, colour
            axes.step(days, group["free"], where="post", color=colour)
            low, high = group["band"]
            axes.fill_between(days, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
            axes.annotate(group["name"], (0, 0), (-95, down), xycoords="axes fraction", **below)
            for tick, scans, patients in zip(ticks, group["scans"], group["patients"], strict=True):
                at_risk = f"{scans:,} ({patients:,})"
                axes.annotate(at_risk, (tick, 0), (0, down), ("data", "axes fraction"), ha="center", **below)
        axes.set(title=name, xlabel="days after the scan", ylabel="share without the event")
        axes.set(xticks=ticks, ylim=(0, 1.03))
    return figure, (
        "Kaplan-Meier curves for the thirds of predicted risk (with a competing event, Aalen and "
        "Johansen's), with 95% bands over patients. A patient's scans may fall in several groups."
    )


def _horizons(by_name: ByName, looks: Styles) -> tuple[Figure, str]:
    days = sorted({curve["days"] for found in by_name.values() for curve in found["horizons"]})
    figure, drawn = panels(len(days), {name: looks[name] for name in by_name} if len(by_name) > 1 else None)
    for axes, day in zip(drawn, days, strict=True):
        shown = {name: x for name, found in by_name.items() for x in found["horizons"] if x["days"] == day}
        _calibration(axes, shown, looks, f"Calibration at {day:g} days")
    return figure, (
        "Each point is a fifth of the scans by risk, and its observed risk is their cumulative incidence. "
        "The grey diagonal is perfect calibration."
    )


def _agreement(by_name: ByName, looks: Styles) -> tuple[Figure, str]:
    figure, drawn = panels(len(by_name), width=max(5.5 / len(by_name), 4.2), across=2, height=3.2)
    for axes, (name, plot) in zip(drawn, by_name.items(), strict=True):
        ink = 1 - np.array(to_rgb(looks[name]["color"]))
        shades = ListedColormap(1 - np.outer(np.linspace(0.3, 1, 16), ink))
        counts, means = np.ma.masked_equal(plot["counts"], 0).T, plot["mean_edges"]
        extent = means[0], means[-1], plot["difference_edges"][0], plot["difference_edges"][-1]
        cells = axes.imshow(counts, shades, aspect="auto", origin="lower", extent=extent)
        figure.colorbar(cells, label="count", ticks=sorted({counts.min(), counts.max()}), aspect=30)
        axes.use_sticky_edges = False
        _limits(axes, name, [plot["bias"], plot["lower"], plot["upper"]], plot["results"].tested.unit)
    return figure, f"The Bland-Altman plot, counted in cells. {_LIMITS}"


def _limits(axes: Axes, title: str, bias_and_limits: Sequence[float | None], unit: str) -> None:
    axes.axhline(0, **_GUIDE)
    for level, style in zip(np.array(bias_and_limits, float), ("-", "--", "--"), strict=True):
        axes.axhline(level, color="black", linewidth=1, linestyle=style)
    axes.autoscale()
    axes.set(title=title, xlabel=f"mean of predicted and true {unit}", ylabel=f"predicted − true {unit}")


def of_measures(run: RunResults, measure: str) -> Iterator[Drawn]:
    """Yields the agreement of a segmentation's thicknesses or areas with the truth's."""
    rows, path = run.table("results"), run.run.path / "predictions.csv"
    # A user may have removed that table since, or written the table of `predict` under its name.
    scans, pairs = read_csv(path) if path.exists() else {}, {}
    for name, lines in rows[rows["metric"].str.startswith(measure)].groupby("class", sort=False):
        column = measure_name(measure, str(name), unit := lines["unit"].iloc[0])
        if f"true_{column}" in scans:
            pairs[str(name)] = scans[f"true_{column}"], scans[f"predicted_{column}"], list(lines["value"])
    if pairs:
        figure, drawn = panels(len(pairs), height=2.4)
        for axes, (name, (true, found, levels)) in zip(drawn, pairs.items(), strict=True):
            means = ((true + found) / 2).replace(0, np.nan)  # One of the two must have the class.
            axes.scatter(means, found - true, 8, COLOURS[1], alpha=0.5, rasterized=len(true) > 2_000)
            _limits(axes, name, levels, unit)
        yield Drawn(figure, "agreement", f"Bland-Altman plots of {measure}, a point for each scan. {_LIMITS}")


def _surfaces(results: TaskResults) -> Iterator[Drawn]:
    """Yields a few test scans' surfaces: for the page alone, and for a file over the scans, by encoder."""
    examples = results.run.summary.figures.get("layers", {}).get(results.task.name)
    if results.is_outside or not examples:
        return
    images = list(map(decode_png, examples["images"]))
    height, width = images[0].shape[:2]
    caption = f"True (blue) and predicted (orange) surfaces of evenly spaced test scans. {SCANS_ARE_APART}"
    for names, on_scans in (list(examples["predicted"]), True), ([results.image.encoder], False):
        figure, drawn = panels(len(names) * len(images), None, len(images), 2.8, 0.3 + 2.7 * height / width)
        for axes, (name, number) in zip(drawn, product(names, range(len(images))), strict=True):
            if on_scans:
                axes.imshow(images[number], "gray", vmin=0, vmax=255)
            for lines, colour in (examples["truth"], _TRUE), (examples["predicted"][name], _PREDICTED):
                rows = np.array(lines[number], float).T
                axes.plot(np.arange(len(rows)) + (width - len(rows)) / 2, rows, color=colour, linewidth=0.8)
            axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), aspect="equal")
            axes.set_axis_off()
            axes.set_title(name if len(names) > 1 and not number else "", loc="left")
        yield Drawn(figure, "surfaces", caption, shows_scans=on_scans)


def decode_png(encoded: str) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))


def label_efficiency(results: TaskResults) -> Iterator[Drawn]:
    rows, looks = results.image_rows, _encoder_styles(results.run)
    if len(sizes := sorted(rows["labels"].unique())) < 2 or rows["value"].isna().all():
        return
    figure, [axes] = panels(1, {name: looks[name] for name in rows["encoder"]}, width=5.5)
    for name, curve in rows.sort_values("labels").groupby("encoder", sort=False):
        axes.plot(curve["labels"], curve["value"], **_DOTS, **looks[str(name)])
        band, alpha = (axes.fill_between, 0.12) if len(curve) > 1 else (axes.vlines, 1)
        band(curve["labels"], curve["low"], curve["high"], color=looks[str(name)]["color"], alpha=alpha)
    axes.set(xscale="log", xlabel=f"labelled {results.model.labelled}s", ylabel=rows["title"].iloc[0])
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    lower = " Lower is better." * (not results.metric.greater_is_better)
    yield Drawn(figure, "labels", f"The test score by the number of labels, with 95% bands.{lower}")


def feature_shift(run: RunResults) -> Iterator[Drawn]:
    if not (shift := run.summary.validation and run.summary.validation.shift):
        return
    looks = styles(["the model's own validation scans", "outside cohort"])
    figure, [axes] = panels(1, looks, width=5.5, height=2.6)
    for distances, look in zip((shift.inside, shift.outside), looks.values(), strict=True):
        axes.plot(distances, shift.percentiles, **look)
    axes.axvline(shift.inside[-1], color="#999999", linewidth=1, linestyle=":")
    axes.set(xlabel="distance from the centre of the training scans", ylabel="% of scans that lie nearer")
    axes.set_ylim(0, 100)
    caption = (
        "How far each scan's features lie from the training scans'. Without a shift the two lines would "
        "meet, and only 5% of the outside scans would lie beyond the dotted line."
    )
    yield Drawn(figure, "shift", caption)


def of_encoders(run: RunResults) -> Iterator[Drawn]:
    """Yields how their features differ between visits, how far a forecast moves them, and their training."""
    distances, displacements = (
        {name: data for name, data in run.summary.figures.get(kind, {}).items() if data}
        for kind in ("distances", "displacements")
    )
    looks = _encoder_styles(run)
    if distances:
        figure, [axes] = panels(1, {name: looks[name] for name in distances}, width=5.5)
        for name, curve in distances.items():
            low, median, high = np.array(curve["quartiles"], float).T
            axes.plot(curve["years"], median, **_DOTS, **looks[name])
            axes.fill_between(curve["years"], low, high, color=looks[name]["color"], alpha=0.1, linewidth=0)
        axes.set(xlabel="years between visits", ylabel="distance ÷ that between patients", ylim=(0, None))
        caption = "The distance between the features of two visits of a test eye: median and quartiles. "
        caption += "A line at 0 would mean that each eye has collapsed to a point."
        yield Drawn(figure, "distances", caption)
    if displacements:
        figure, drawn = panels(len(displacements))
        for axes, (name, curve) in zip(drawn, displacements.items(), strict=True):
            lengths = np.array(curve["lengths"], float).T
            axes.plot(curve["months"], lengths, color=looks[name]["color"], alpha=0.3)
            axes.set(title=name, xlabel="months ahead", ylabel="length of the displacement", ylim=(0, None))
        caption = "How far the forecast moves a scan's features, with a line for each test patient."
        yield Drawn(figure, "displacements", caption)
    yield from training.curves(run.logs, looks)
