"""Gives results of format 1 the form of format 2: `summary.json`, the tables and `labels.parquet`.

Format 1 gained keys, columns and files from release to release.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import read_csv
from octjax.storage.migrations.run import upgrade_task

_SUMMARY, _AGREEMENT = "summary.json", "agreement.csv"
_MODEL = ["cohort", "task", "encoder", "labels"]
_LATER_TABLES = {"classes": ["class"], "subgroups": ["column", "group"]}
_NOT_RECORDED = (
    "These results do not record what was compared. Patients were matched by id within one cohort name, "
    "and by pixels at one size. Under another name at another size, overlap could not be checked. "
    "Run the command again for a full verdict."
)


def summary_from_format_1(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "outlines" in old:
        return _segmentation(old["outlines"])
    new: dict[str, Any] = old | {"small_sample_correction": "dealt_anew" in old}
    if "study" in old:
        new |= {"cohorts": {"test": old["cohort"]}, "study": old | old["study"]}
    new["cohorts"] = {name: {"unknown_patients": 0} | cohort for name, cohort in new["cohorts"].items()}
    if "leakage" not in old:
        found = filter(None, old.get("overlaps") or [old.get("overlap")])
        checks = [*(("found", text) for text in found), ("unchecked", _NOT_RECORDED)]
        unknown = {"who": "The models", "whose": "the test patients", "compared": "Not recorded."}
        new["leakage"] = [unknown | {"status": status, "caution": text} for status, text in checks]
        for encoder in old.get("encoders", ()):  # It said "checked" even where nothing could have matched.
            if encoder["overlap"].startswith("checked"):
                encoder["overlap"] = encoder["overlap"].replace("checked", "compared as said above", 1)
    inside = [one for one in new["leakage"] if one["whose"] == "the test patients"]
    grave = [one for one in inside if one["status"] in ("found", "doubt")]
    for encoder in old.get("encoders", ()):
        names = encoder["name"], "The probes", "The models"
        encoder["cautions"] = [one["caution"] for one in grave if one["who"] in names]
    for tested in (one for task in old.get("tasks", ()) for one in task["cohorts"].values()):
        classes = [one | {"count": one["scans"]} for one in tested["classes"]]
        scored = tested.get("scored", {"count": tested["scans"], "classes": classes})
        tested["scored"] = scored | {"classes": {one["name"]: one["count"] for one in scored["classes"]}}
    if "tasks" in old and "models" not in old:
        new["models"] = _mean_models(old["tasks"], read_csv(folder / "results.csv"))
    return new


def read_table(folder: Path, name: str) -> pd.DataFrame:
    """Reads a run's table. An evaluation of format 1 lacks some, and kept the rows of agreement apart."""
    old = _evaluation_of_format_1(folder)
    if old and name in _LATER_TABLES and "models" not in old:  # A file of that name would be its user's.
        return pd.DataFrame(columns=[*_MODEL, *_LATER_TABLES[name], "metric", "value", "low", "high"])
    table = read_csv(folder / f"{name}.csv")
    if not (old and name == "results"):
        return table
    if (path := former_agreement(folder)) and len(agreement := read_csv(path)):
        table = pd.concat([table, agreement], ignore_index=True)
        table = table.iloc[np.argsort(table.groupby(_MODEL, sort=False).ngroup(), kind="stable")]
    later = {"per": "scan", "test_count": table["test_scans"], "folds": 0, "versus": ""}
    later |= dict.fromkeys(["versus_difference", "versus_low", "versus_high"], np.nan)
    return table.assign(**{key: x for key, x in later.items() if key not in table}).reset_index(drop=True)


def former_agreement(folder: Path) -> Path | None:
    """Returns the `agreement.csv` that octjax wrote in this run, if it wrote one."""
    path = folder / _AGREEMENT
    return path if path.exists() and "models" in _evaluation_of_format_1(folder) else None


def labels_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Takes what `labels.parquet` holds besides its rows."""
    return {"renames": {}} | old | {"tasks": {name: upgrade_task(x) for name, x in old["tasks"].items()}}


def _evaluation_of_format_1(folder: Path) -> dict[str, Any]:
    """Returns its summary, which is empty for any other run."""
    try:
        summary = json.loads((folder / _SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return summary if "format_version" not in summary and "tasks" in summary else {}


def _mean_models(tasks: list[dict[str, Any]], results: pd.DataFrame) -> dict[str, Any]:
    """The first release kept no single model's scores, so the means at the most labels stand for them."""
    largest = results[results["labels"] == results.groupby(_MODEL[:3])["labels"].transform("max")]
    models: dict[str, Any] = {}
    for (cohort, task, encoder, labels), rows in largest.groupby(_MODEL, sort=False):
        scores = rows.set_index("metric")[["value", "low", "high"]].to_dict("index")
        by_encoder = models.setdefault(str(cohort), {}).setdefault(task, {})
        by_encoder[encoder] = {"labels": labels, "scores": scores}
    for task in tasks:
        rows = largest[largest["task"].eq(task["name"]) & largest["metric"].eq(task["metric"])]
        ranked = rows.sort_values("validation", ascending=task["metric"] == "mae", kind="stable")
        task["main_encoder"] = ranked["encoder"].iloc[0]
    return models


def _segmentation(old: dict[str, Any]) -> dict[str, Any]:
    cohort, surfaces = old["cohort"], old["method"] == "layer_surfaces"
    task = {"name": old["method"], "kind": old["method"], "label": "layers" if surfaces else "masks"}
    task |= {"metric": "mae" if surfaces else "dice", "main_encoder": old["model"]["network"]}
    return {
        "cohorts": {cohort: {"simulated": old["simulated"], "unknown_patients": 0, "size": "", "splits": {}}},
        "leakage": old["leakage"],
        "tasks": [task | {"cohorts": {cohort: old | {"scored": {"count": old["scans"]}}}}],
        "segmentation": old,
    }
