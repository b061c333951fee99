"""Builds the tables and figures of a federated study's report, from the run's files alone."""

import json
from typing import Any

from octjax.common.spreadsheets import read_csv
from octjax.errors import InputError
from octjax.reporting import study_figures as figures
from octjax.reporting import study_tables as tables
from octjax.reporting.gallery import FOLDER_WITH_SCANS, SCANS_ARE_APART, Gallery
from octjax.storage.run import Run

_TABLES = ("results", "repeats", "differences", "tests", "correlations", "curves", "sites")
_CAPTIONS = {
    "fractions": "The share of a map that is vessel: median, quartiles, and 5th to 95th percentiles. "
    f"A site that stands apart may be segmented badly, so look at its sample maps. {SCANS_ARE_APART}",
    "comparison": "The mean over seeds with its 95% interval. Ticks are single seeds.",
    **dict.fromkeys(tables.METRICS, "The mean over seeds on each site's test scans. A dash is undefined."),
    "correlations": "Each point is a site. Kappa is on all sites' test scans. "
    "So few points are weak evidence.",
    "rounds": "Means over seeds. Each model is validated on the labels that it learns from. "
    "Central training is drawn at the round with the same number of epochs.",
}


def describe_study(run: Run, gallery: Gallery) -> dict[str, Any]:
    try:
        summary = json.loads((run.path / Run.SUMMARY).read_bytes())
        results, repeats, differences, tests, correlations, curves, sites = (
            read_csv(run.path / f"{name}.csv") for name in _TABLES
        )
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{run.path} is unfinished or damaged ({error}). Run its command again.") from error
    maps, margin = summary["maps"], summary["study"]["margin"]
    positive = summary["classes"][-1] if len(summary["classes"][-1]) <= 20 else "positive"
    if maps:
        gallery.add(figures.samples(maps["samples"]), "sample maps", folder=FOLDER_WITH_SCANS)
    pictures = {
        "fractions": maps and figures.vessel_fractions(maps["fractions"]),
        "comparison": figures.comparison(results, repeats),
        **{metric: figures.matrix(results, metric) for metric in tables.METRICS},
        "correlations": figures.correlations(sites, correlations),
        "rounds": figures.by_round(curves),
    }
    return summary | {
        "config": run.info,
        "seeds": int(results["seeds"].iloc[0]),
        "positive": positive,
        "sites": tables.sites(sites, positive),
        "gains": {metric: tables.site_gains(differences, metric, margin) for metric in tables.METRICS},
        "pooled_gains": tables.pooled_gains(differences, margin),
        "models": tables.models(results),
        "anova": tables.tests(tests, "anova"),
        "tukey": tables.tests(tests, "tukey"),
        "megabytes": curves["bytes_sent"].max() / 1e6,
        "left_out": int(curves["sites_left_out"].sum()),
        "pictures": {
            name: gallery.show(picture, _CAPTIONS[name], name) for name, picture in pictures.items()
        },
    }
