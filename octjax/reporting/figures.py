"""The figures of encoders and their features, each as the address of an inline SVG picture."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from octjax.common.drawing import Styles, panels, picture, styles
from octjax.reporting.wording import metric_name

_TRUE, _PREDICTED = "#56b4e9", "#e69f00"


@picture
def label_efficiency(rows: pd.DataFrame, looks: Styles) -> Figure:
    rows = rows[rows["metric"] == rows["metric"].iloc[0]]
    figure, [axes] = panels(1, {name: looks[name] for name in rows["encoder"]}, width=5.5, height=2.9)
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
def layers(examples: Mapping[str, Any], names: Sequence[str], on_scans: bool) -> Figure:
    """Draws a row of scans side by side for each of these encoders."""
    images = [np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))) for png in examples["images"]]
    height, width = images[0].shape[:2]
    figure, drawn = panels(len(names), across=1, width=2.8 * len(images), height=0.3 + 2.7 * height / width)
    for axes, name in zip(drawn, names, strict=True):
        for number, image in enumerate(images):
            left = 1.04 * width * number
            if on_scans:
                extent = left - 0.5, left + width - 0.5, height - 0.5, -0.5
                axes.imshow(image, cmap="gray", vmin=0, vmax=255, extent=extent, interpolation="none")
            for outlines, colour in ((examples["truth"], _TRUE), (examples["predicted"][name], _PREDICTED)):
                rows = np.array(outlines[number], float).T
                columns = left + np.arange(len(rows)) + (width - len(rows)) / 2
                axes.plot(columns, rows, color=colour, linewidth=0.8)
        axes.set(xlim=(-0.5, left + width - 0.5), ylim=(height - 0.5, -0.5), aspect="equal")
        axes.set_axis_off()
        axes.set_title(name if len(names) > 1 else "", loc="left")
    return figure


@picture
def shift(distances: Mapping[str, Any]) -> Figure:
    looks = styles(["the model's own validation scans", "outside cohort"])
    figure, [axes] = panels(1, looks, width=5.5, height=2.6)
    for side, look in zip(("inside", "outside"), looks.values(), strict=True):
        axes.plot(distances[side], distances["percentiles"], **look)
    axes.axvline(distances["inside"][-1], color="#999999", linewidth=1, linestyle=":")
    axes.set(xlabel="distance from the centre of the training scans", ylabel="% of scans that lie nearer")
    axes.set_ylim(0, 100)
    return figure


@picture
def distances(curves: Mapping[str, Mapping[str, Any]], looks: Styles) -> Figure:
    figure, [axes] = panels(1, {name: looks[name] for name in curves}, width=5.5, height=2.9)
    for name, curve in curves.items():
        low, median, high = np.array(curve["quartiles"], float).T
        axes.plot(curve["years"], median, marker="o", markersize=3.5, **looks[name])
        axes.fill_between(curve["years"], low, high, color=looks[name]["color"], alpha=0.1, linewidth=0)
    axes.set(xlabel="years between visits", ylabel="distance ÷ that between patients", ylim=(0, None))
    return figure


@picture
def displacements(trajectories: Mapping[str, Mapping[str, Any]], looks: Styles) -> Figure:
    figure, drawn = panels(len(trajectories))
    for axes, (name, curve) in zip(drawn, trajectories.items(), strict=True):
        axes.plot(curve["months"], np.array(curve["lengths"], float).T, color=looks[name]["color"], alpha=0.3)
        axes.set(title=name, xlabel="months ahead", ylabel="length of the displacement", ylim=(0, None))
    return figure
