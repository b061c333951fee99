"""The figures of a federated study."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from octjax.common.drawing import Styles, panels, picture
from octjax.reporting.study_tables import COVARIATES, METRICS, correlation

COLOURS = {"federated": "#0072b2", "central": "#d55e00", "local": "#555555"}


@picture
def comparison(results: pd.DataFrame, repeats: pd.DataFrame) -> Figure:
    names = list(results["model"].unique())
    figure, drawn = panels(2, width=4.4, height=0.9 + 0.26 * len(names))
    for axes, (metric, title) in zip(drawn, METRICS.items(), strict=True):
        rows = results[(results["scope"] == "pooled") & (results["metric"] == metric)]
        seeds = repeats[(repeats["scope"] == "pooled") & (repeats["metric"] == metric)]
        for place, row in enumerate(rows.itertuples()):
            colour, values = COLOURS[row.training], seeds["value"][seeds["model"] == row.model]
            axes.plot([row.low, row.high], [place, place], color=colour)
            axes.plot(row.value, place, "o", color=colour, markersize=5)
            axes.plot(values, np.full(len(values), place + 0.3), "|", color=colour, markersize=4)
        axes.set_yticks(range(len(names)), names if axes is drawn[0] else [""] * len(names))
        axes.set(xlabel=title, ylim=(len(names) - 0.4, -0.6))
        axes.grid(axis="x", color="#eeeeee")
    return figure


@picture
def matrix(results: pd.DataFrame, metric: str) -> Figure:
    rows = results[(results["metric"] == metric) & (results["scope"] == "site")]
    table = rows.pivot(index="model", columns="site", values="value").loc[rows["model"].unique()]
    figure, [axes] = panels(1, width=2.2 + 0.6 * table.shape[1], height=0.8 + 0.3 * len(table))
    chance = 0.5 if metric == "auroc" else 0.0
    axes.imshow(table, cmap="Blues", vmin=chance, vmax=1, aspect="auto")
    for (down, across), value in np.ndenumerate(table.to_numpy()):
        dark = value > chance + 0.6 * (1 - chance)
        text = "–" if np.isnan(value) else f"{value:.2f}"
        axes.text(across, down, text, ha="center", va="center", color="white" if dark else "black")
    axes.set_xticks(range(table.shape[1]), table.columns)
    axes.set_yticks(range(len(table)), table.index)
    axes.set(xlabel="tested at", title=METRICS[metric])
    axes.spines[:].set_visible(False)
    return figure


@picture
def correlations(sites: pd.DataFrame, found: pd.DataFrame) -> Figure:
    covariates = list(found["with"].unique())
    figure, drawn = panels(len(covariates), height=3.1)
    for axes, covariate in zip(drawn, covariates, strict=True):
        known = sites.dropna(subset=[covariate, "local_kappa"])
        axes.plot(known[covariate], known["local_kappa"], "o", color=COLOURS["local"], markersize=4)
        for name, *point in known[["site", covariate, "local_kappa"]].to_numpy():
            axes.annotate(name, tuple(point), xytext=(4, 3), textcoords="offset points")
        axes.set_title(correlation(found, covariate), fontsize=9)
        axes.set(xlabel=COVARIATES[covariate], ylabel="the local model's kappa")
        axes.margins(0.12)
    return figure


@picture
def by_round(curves: pd.DataFrame) -> Figure:
    pooled = curves[curves["training"] != "local"]
    styles: Styles = {
        row.model: {
            "color": COLOURS[row.training],
            "linestyle": "--" if row.trained_on == "clinical" else "-",
        }
        for row in pooled.drop_duplicates("model").itertuples()
    }
    titles = {"loss": "training loss", "validation_auroc": "validation AUROC", "megabytes": "megabytes sent"}
    titles |= {
        "validation_abnormal_auroc": "validation AUROC, abnormal",
        "validation_loss": "validation loss",
    }
    pooled = pooled.assign(megabytes=pooled["bytes_sent"] / 1e6)
    keys = [key for key in titles if key in pooled and pooled[key].notna().any()]
    figure, drawn = panels(len(keys), styles, width=2.7, height=2.6)
    for axes, key in zip(drawn, keys, strict=True):
        for name, style in styles.items():
            mean = pooled[pooled["model"] == name].groupby("round")[key].mean()
            axes.plot(mean.index, mean, marker="." if len(mean) < 12 else "", **style)
        axes.set(xlabel="round", ylabel=titles[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


@picture
def samples(by_site: Mapping[str, Mapping[str, str | None]]) -> Figure:
    classes = list(next(iter(by_site.values())))
    figure, drawn = panels(len(classes) * len(by_site), across=len(by_site), width=1.4, height=1.15)
    for number, axes in enumerate(drawn):
        site, name = list(by_site)[number % len(by_site)], classes[number // len(by_site)]
        if png := by_site[site][name]:
            image = Image.open(io.BytesIO(base64.b64decode(png)))
            axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="none")
        else:
            axes.text(0.5, 0.5, "none", ha="center", va="center", color="#777777")
        axes.set(xticks=[], yticks=[], title=site if name == classes[0] else "")
        axes.set_ylabel(name if number % len(by_site) == 0 else "")
        axes.spines[:].set_visible(False)
    return figure


@picture
def vessel_fractions(quantiles: Mapping[str, Sequence[float]]) -> Figure:
    figure, [axes] = panels(1, width=1.5 + 0.55 * len(quantiles), height=2.4)
    parts = ("whislo", "q1", "med", "q3", "whishi")
    boxes: list[dict[str, Any]] = [
        dict(zip(parts, values, strict=True), label=site) for site, values in quantiles.items()
    ]
    axes.bxp(boxes, showfliers=False, medianprops={"color": COLOURS["federated"]})
    axes.set(xlabel="site", ylabel="vessel fraction", ylim=(0, None))
    return figure
