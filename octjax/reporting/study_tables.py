"""Formats a federated study's results as tables for the report and the terminal."""

import json
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from octjax.common.spreadsheets import read_csv
from octjax.evaluation.scoring.subgroups import FEWEST_TO_SHOW
from octjax.reporting.wording import with_interval
from octjax.storage.run import Run

METRICS = {"auroc": "AUROC", "kappa": "kappa"}
COVARIATES = {
    "train_scans": "training scans",
    "positive_train_scans": "positive training scans",
    "label_agreement": "kappa between the labels",
}
_CHOICES = {"auroc": "AUROC", "abnormal_auroc": "abnormal AUROC", "loss": "loss", "last": "the last epoch"}


def text_table(run: Run) -> str:
    simulated = " (simulated scans)" * run.info.store.simulated
    margin = json.loads((run.path / Run.SUMMARY).read_bytes())["study"]["margin"]
    gains = site_gains(read_csv(run.path / "differences.csv"), "auroc", margin)
    return (
        f"On all test scans{simulated}\n{models(run.results).iloc[:, :2].to_string()}\n\n"
        f"AUROC on each site's own test scans{simulated}\n{gains.to_string()}\n"
    )


def sites(table: pd.DataFrame, positive: str) -> pd.DataFrame:
    names = {
        "scans": "scans",
        "patients": "patients",
        "train_scans": "train",
        "val_scans": "validation",
        "test_scans": "test",
        "positive_reference": f"{positive}, reference",
        "positive_clinical": f"{positive}, clinical",
        "label_agreement": COVARIATES["label_agreement"],
        "chooses_by": "chooses an epoch by",
    }
    table = table.set_index("site")
    table["chooses_by"] = table["chooses_by"].map(_CHOICES).fillna("does not train")
    if "label_agreement" in table:
        table["label_agreement"] = table["label_agreement"].map(lambda kappa: _number(kappa, ".2f"))
    for name in table.filter(regex="^positive_"):
        table[name] = ["withheld" if math.isnan(count) else int(count) for count in table[name]]
    return table.filter(list(names)).rename(columns=names)


def models(results: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "AUROC": ("pooled", "auroc"),
        "kappa": ("pooled", "kappa"),
        "mean of the sites' AUROCs": ("mean of sites", "auroc"),
    }
    return pd.DataFrame(
        {
            title: {
                row.model: with_interval(row.value, row.low, row.high)
                for row in results[(results["scope"] == scope) & (results["metric"] == metric)].itertuples()
            }
            for title, (scope, metric) in columns.items()
        }
    )


def site_gains(differences: pd.DataFrame, metric: str, margin: float) -> pd.DataFrame:
    """Compares the federated model with the local and the central one, on each site's test scans."""
    table: dict[str, dict[str, str]] = {}
    for row in differences[(differences["scope"] == "site") & (differences["metric"] == metric)].itertuples():
        if row.test_patients < FEWEST_TO_SHOW:
            columns = "patients, positive / negative", "federated − local", "federated − central"
            table[row.site] = dict.fromkeys(columns, "withheld")
            continue
        counts = f"{row.positive_patients:,.0f} / {row.negative_patients:,.0f}"
        defaults = {"patients, positive / negative": counts, "federated − local": "no local model"}
        table.setdefault(row.site, defaults)[f"federated − {row.training}"] = _with_verdict(row, margin)
    return pd.DataFrame.from_dict(table, orient="index")


def pooled_gains(differences: pd.DataFrame, margin: float) -> pd.DataFrame:
    table: dict[str, dict[str, str]] = {}
    for row in differences[differences["scope"] == "pooled"].itertuples():
        cells = table.setdefault(f"federated − {row.versus if row.training == 'local' else 'central'}", {})
        cells[METRICS[row.metric]] = _with_verdict(row, margin)
    return pd.DataFrame.from_dict(table, orient="index")


def tests(rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    rows = rows[rows["test"] == kind]
    forms: Mapping[str, tuple[str, str]] = {
        "difference": ("difference in AUROC", "+.3f"),
        "statistic": ("F", ".3g"),
        "p": ("p", ".2g"),
        "corrected_p": ("p, Bonferroni" if kind == "anova" else "p, Tukey", ".2g"),
    }
    table = {
        title: ["" if math.isnan(value) else f"{value:{form}}" for value in rows[name]]
        for name, (title, form) in forms.items()
        if rows[name].notna().any()
    }
    index = [" − ".join(filter(None, (row.model, row.versus))) for row in rows.itertuples()]
    return pd.DataFrame(table, index)


def correlation(rows: pd.DataFrame, covariate: str) -> str:
    return "\n".join(
        f"{row.kind.capitalize()} {_number(row.r, '.2f')}"
        + ("" if math.isnan(row.p) else f" (p = {row.p:.2g})")
        for row in rows[rows["with"] == covariate].itertuples()
    )


def _with_verdict(row: Any, margin: float) -> str:
    verdict = f"equivalent (within ±{margin})" if row.verdict == "level" else row.verdict
    interval = with_interval(row.difference, row.low, row.high, "+")
    return interval if math.isnan(row.difference) else f"{interval}: {verdict}"


def _number(value: float, form: str) -> str:
    return "undefined" if math.isnan(value) else f"{value:{form}}"
