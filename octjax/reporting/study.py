"""The tables and figures of a federated study: its models, by how they were trained and by site."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from octjax.common.drawing import Styles, panels
from octjax.common.wording import number
from octjax.evaluation.scoring.scorer import FEWEST_TO_SHOW
from octjax.reporting.figures import decode_png
from octjax.reporting.rendering import SCANS_ARE_APART, Drawn
from octjax.reporting.results import RunResults
from octjax.reporting.tables import POOLED_AUROC, WITHHELD, intervals, pivot

METRICS = {"auroc": "AUROC", "kappa": "kappa"}
_COLOURS = {"federated": "#0072b2", "central": "#d55e00", "local": "#555555", "private": "#009e73"}
_CHOICES = {"auroc": "AUROC", "abnormal_auroc": "abnormal AUROC", "loss": "loss", "last": "the last epoch"}
_COVARIATES = {
    "train_scans": "training scans",
    "positive_train_scans": "positive training scans",
    "label_agreement": "kappa between the labels",
}
_BY_ROUND = {
    "loss": "training loss",
    "validation_auroc": "validation AUROC",
    "megabytes": "megabytes sent",
    "validation_abnormal_auroc": "validation AUROC, abnormal",
    "validation_loss": "validation loss",
}


def sites(run: RunResults, positive: str) -> pd.DataFrame:
    table, positive = run.table("sites").set_index("site"), positive if len(positive) <= 20 else "positive"
    table["chooses_by"] = table["chooses_by"].map(_CHOICES).fillna("does not train")
    for name in table.filter(["label_agreement"]):
        table[name] = [number(kappa, decimals=2) for kappa in table[name]]
    for name in table.filter(regex="^positive_"):
        table[name] = [WITHHELD if math.isnan(count) else int(count) for count in table[name]]
    names = {"scans": "scans", "patients": "patients"}
    names |= {"train_scans": "train", "val_scans": "validation", "test_scans": "test"}
    names |= {f"positive_{labels}": f"{positive}, {labels}" for labels in ("reference", "clinical")}
    names |= {"label_agreement": _COVARIATES["label_agreement"], "chooses_by": "chooses an epoch by"}
    return table.filter(list(names)).rename(columns=names)


def models(run: RunResults) -> pd.DataFrame:
    rows = run.table("results")
    pooled, means = (
        rows.query("scope == 'pooled'"),
        rows.query("scope == 'mean of sites' and metric == 'auroc'"),
    )
    titled = (
        pooled.assign(title=pooled["metric"].map(METRICS)),
        means.assign(title="mean of the sites' AUROCs"),
    )
    return pivot(pd.concat(titled), ["model"])


def site_gains(run: RunResults, metric: str) -> pd.DataFrame:
    """Compares the federated model with the local and the central one, on each site's test scans."""
    rows = run.table("differences").query("scope == 'site' and metric == @metric")
    counts, local, central = "patients, positive / negative", "federated − local", "federated − central"
    patients = list(map("{:,.0f} / {:,.0f}".format, rows["positive_patients"], rows["negative_patients"]))
    rows = rows.assign(title="federated − " + rows["training"], **{counts: patients})
    table = pivot(rows, ["site", counts], _with_verdicts(run, rows))
    table = table.reindex(columns=[counts, local, central], fill_value="").replace(
        {local: {"": "no local model"}}
    )
    table.loc[rows["site"][rows["test_patients"] < FEWEST_TO_SHOW]] = WITHHELD
    return table


def pooled_gains(run: RunResults) -> pd.DataFrame:
    rows = run.table("differences").query("scope == 'pooled'")
    pairs = "federated − " + rows["versus"].where(rows["training"] == "local", "central")
    return pivot(
        rows.assign(pair=pairs, title=rows["metric"].map(METRICS)), ["pair"], _with_verdicts(run, rows)
    )


def privacy_costs(run: RunResults) -> pd.DataFrame:
    """Returns each ε's AUROC on all test scans, what it costs, and how many sites alone it beats."""
    scores = run.table("results").query(f"{POOLED_AUROC} and training == 'private'")
    gaps = run.table("privacy").query(POOLED_AUROC)
    costs, alone = (gaps[gaps["training"] == way] for way in ("federated", "local"))
    table = {"AUROC": intervals(scores), "minus no privacy": _with_verdicts(run, costs)}
    for verdict in "better", "worse":
        found = alone["verdict"].eq(verdict).groupby(alone["model"], sort=False).agg(["sum", "size"])
        table[f"{verdict} than sites alone"] = [f"{n} of {sites}" for n, sites in found.to_numpy()]
    assert run.summary.study
    untrusting = (one["epsilon_without_trust"] for one in run.summary.study.privacy)
    table["ε without trust"] = [f"{math.ceil(100 * x - 1e-9) / 100:g}" for x in untrusting]
    return pd.DataFrame(table, _epsilons(scores["model"]))


def private_gains(run: RunResults) -> pd.DataFrame:
    """Compares each private model's AUROC with the local one's, on each site's test scans."""
    rows = run.table("privacy").query("scope == 'site' and metric == 'auroc' and training == 'local'")
    table = pivot(rows.assign(title=_epsilons(rows["model"])), ["site"], _with_verdicts(run, rows))
    table.loc[rows["site"][rows["test_patients"] < FEWEST_TO_SHOW]] = WITHHELD
    return table


def _epsilons(models: pd.Series) -> list[str]:
    return [name.rpartition(", ")[2] for name in models]


def _with_verdicts(run: RunResults, rows: pd.DataFrame) -> list[str]:
    verdicts = rows["verdict"].replace("level", f"equivalent (within ±{run.record.study['margin']})")
    gaps = zip(intervals(rows, ["difference", "low", "high"]), verdicts, strict=True)
    return [gap if gap == "undefined" else f"{gap}: {verdict}" for gap, verdict in gaps]


def tests(run: RunResults, kind: str) -> pd.DataFrame:
    """Returns those over seeds of one kind: "anova" or "tukey"."""
    rows = run.table("tests").query("test == @kind")
    forms = {"difference": ("difference in AUROC", "+.3f"), "statistic": ("F", ".3g"), "p": ("p", ".2g")}
    forms["corrected_p"] = "p, Bonferroni" if kind == "anova" else "p, Tukey", ".2g"
    table = {
        title: ["" if math.isnan(value) else f"{value:{form}}" for value in rows[name]]
        for name, (title, form) in forms.items()
        if rows[name].notna().any()
    }
    return pd.DataFrame(
        table, [" − ".join(filter(None, pair)) for pair in rows[["model", "versus"]].to_numpy()]
    )


def comparison(run: RunResults) -> Iterator[Drawn]:
    results, repeats = (run.table(name).query("scope == 'pooled'") for name in ("results", "repeats"))
    names = list(results["model"].unique())
    figure, drawn = panels(2, width=4.4, height=0.9 + 0.26 * len(names))
    for axes, (metric, title) in zip(drawn, METRICS.items(), strict=True):
        seeds = repeats[repeats["metric"] == metric]
        for place, row in enumerate(results[results["metric"] == metric].to_dict("records")):
            colour, values = _COLOURS[row["training"]], seeds["value"][seeds["model"] == row["model"]]
            axes.plot([row["low"], row["high"]], [place, place], color=colour)
            axes.plot(row["value"], place, "o", color=colour, markersize=5)
            axes.plot(values, np.full(len(values), place + 0.3), "|", color=colour, markersize=4)
        axes.set_yticks(range(len(names)), names if axes is drawn[0] else [""] * len(names))
        axes.set(xlabel=title, ylim=(len(names) - 0.4, -0.6))
        axes.grid(axis="x", color="#eeeeee")
    yield Drawn(figure, "comparison", "The mean over seeds with its 95% interval. Ticks are single seeds.")


def privacy(run: RunResults) -> Iterator[Drawn]:
    rows = run.table("results").query(POOLED_AUROC)
    rows = rows[rows["trained_on"] == rows["trained_on"].iloc[-1]]
    private, plain, local = (rows[rows["training"] == way] for way in ("private", "federated", "local"))
    together = pd.concat([private, plain])
    figure, [axes] = panels(1, width=2.4 + 0.6 * (len(together) + len(local)), height=3.2)
    places = np.r_[np.arange(len(together)), len(together) + 0.6 + np.arange(len(local))]
    axes.axhspan(local["value"].min(), local["value"].max(), color="#eeeeee", zorder=0)
    axes.plot(places[: len(together)], together["value"], color=_COLOURS["private"], linewidth=1)
    for place, row in zip(places, pd.concat([together, local]).to_dict("records"), strict=True):
        axes.plot([place, place], [row["low"], row["high"]], color=_COLOURS[row["training"]])
        axes.plot(place, row["value"], "o", color=_COLOURS[row["training"]], markersize=5)
    names = [*_epsilons(private["model"]), "no\nprivacy", *(f"{x}\nalone" for x in local["trained_at"])]
    axes.set_xticks(places, names, rotation=90 * (local["trained_at"].str.len().max() > 7))
    axes.set(ylabel="AUROC on all sites' test scans")
    caption = "The federated model at each ε, and each site's own, with 95% intervals. "
    yield Drawn(figure, "privacy", caption + "The grey band spans the sites alone.")


def by_site(run: RunResults) -> Iterator[Drawn]:
    for metric, chance in ("auroc", 0.5), ("kappa", 0.0):
        rows = run.table("results").query("scope == 'site' and metric == @metric")
        table = rows.pivot(index="model", columns="site", values="value").loc[rows["model"].unique()]
        figure, [axes] = panels(1, width=2.2 + 0.6 * table.shape[1], height=0.8 + 0.3 * len(table))
        axes.imshow(table, cmap="Blues", vmin=chance, vmax=1, aspect="auto")
        for (down, across), value in np.ndenumerate(table.to_numpy()):
            text, dark = "–" if np.isnan(value) else f"{value:.2f}", value > chance + 0.6 * (1 - chance)
            axes.text(across, down, text, ha="center", va="center", color="white" if dark else "black")
        axes.set_xticks(range(table.shape[1]), table.columns)
        axes.set_yticks(range(len(table)), table.index)
        axes.set(xlabel="tested at", title=METRICS[metric])
        axes.spines[:].set_visible(False)
        yield Drawn(figure, metric, "The mean over seeds on each site's test scans. A dash is undefined.")


def correlations(run: RunResults) -> Iterator[Drawn]:
    by_covariate = run.table("correlations").groupby("with", sort=False)
    figure, drawn = panels(by_covariate.ngroups, height=3.1)
    for axes, (covariate, rows) in zip(drawn, by_covariate, strict=True):
        known = run.table("sites")[["site", covariate, "local_kappa"]].dropna()
        axes.plot(known[covariate], known["local_kappa"], "o", color=_COLOURS["local"], markersize=4)
        for name, *point in known.to_numpy():
            axes.annotate(name, tuple(point), xytext=(4, 3), textcoords="offset points")
        lines = [
            f"{kind.capitalize()} {number(r, decimals=2)}" + f" (p = {p:.2g})" * (not math.isnan(p))
            for kind, r, p in rows[["kind", "r", "p"]].to_numpy()
        ]
        axes.set_title("\n".join(lines), fontsize=9)
        axes.set(xlabel=_COVARIATES[str(covariate)], ylabel="the local model's kappa")
        axes.margins(0.12)
    caption = "Each point is a site. Kappa is on all sites' test scans. So few points are weak evidence."
    yield Drawn(figure, "correlations", caption)


def by_round(run: RunResults) -> Iterator[Drawn]:
    rows = run.table("curves").query("training != 'local'").eval("megabytes = bytes_sent / 1e6")
    looks: Styles = {
        model: {"color": _COLOURS[training], "linestyle": "--" if labels == "clinical" else "-"}
        for model, training, labels in rows[["model", "training", "trained_on"]].to_numpy()
    }
    logged = rows.filter(list(_BY_ROUND)).dropna(axis=1, how="all")
    means = logged.groupby([rows["model"], rows["round"]]).mean()
    figure, drawn = panels(means.shape[1], looks, width=2.7, height=2.6)
    for axes, key in zip(drawn, means.columns, strict=True):
        for name, look in looks.items():
            axes.plot(mean := means[key][name], marker="." if len(mean) < 12 else "", **look)
        axes.set(xlabel="round", ylabel=_BY_ROUND[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = "Means over seeds. Each model is validated on the labels that it learns from. "
    yield Drawn(
        figure, "rounds", caption + "Central training is drawn at the round with the same number of epochs."
    )


def vessel_maps(maps: dict[str, Any] | None) -> Iterator[Drawn]:
    """Yields each site's sample of each class, and the spread of its maps' share of vessel."""
    if not maps:
        return
    samples, classes = maps["samples"], list(next(iter(maps["samples"].values())))
    figure, drawn = panels(len(classes) * len(samples), across=len(samples), width=1.4, height=1.15)
    for axes, (name, site) in zip(drawn, [(name, site) for name in classes for site in samples], strict=True):
        if png := samples[site][name]:
            axes.imshow(decode_png(png), cmap="gray", vmin=0, vmax=255)
        else:
            axes.text(0.5, 0.5, "none", ha="center", va="center", color="#777777")
        axes.set(
            xticks=[],
            yticks=[],
            title=site * (name == classes[0]),
            ylabel=name * (site == next(iter(samples))),
        )
        axes.spines[:].set_visible(False)
    yield Drawn(figure, "sample maps", shows_scans=True)

    figure, [axes] = panels(1, width=1.5 + 0.55 * len(maps["fractions"]), height=2.4)
    parts = "whislo", "q1", "med", "q3", "whishi"
    boxes = [dict(zip(parts, values, strict=True), label=site) for site, values in maps["fractions"].items()]
    axes.bxp(boxes, showfliers=False, medianprops={"color": _COLOURS["federated"]})
    axes.set(xlabel="site", ylabel="vessel fraction", ylim=(0, None))
    caption = (
        "The share of a map that is vessel: median, quartiles, and 5th to 95th percentiles. A site that "
        f"stands apart may be segmented badly, so look at its sample maps. {SCANS_ARE_APART}"
    )
    yield Drawn(figure, "fractions", caption)
