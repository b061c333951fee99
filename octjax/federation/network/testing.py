"""Tests a fixed model at every site. Each scores its own test patients, and sends scores and bins."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import InputError, warn
from octjax.evaluation.model_file import Model, read_model_file
from octjax.evaluation.model_loading import warn_of_preparation
from octjax.evaluation.probes.protocol import check_geometry
from octjax.federation.network.agreement import columns_of
from octjax.federation.network.bins import make_bins, pool_bins
from octjax.federation.network.jobs import Job
from octjax.federation.network.rules import Rules
from octjax.federation.network.wire import Refusal, printable
from octjax.statistics import estimate, patient_weights
from octjax.storage.learnt_from import seen_by
from octjax.storage.overlap import check_overlap
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.base import Target
from octjax.targets.kinds import Labels, read_labels
from octjax.targets.scores import score_rows
from octjax.training.tasks.reference import as_interval

RESAMPLES, ALL_SITES = 2_000, "all sites, from bins"
COLUMNS = ["site", "metric", "value", "low", "high", "from_bins", "scans", "patients", "left_out", "overlap"]


def read_model(job: Job, folder: Path) -> Model:
    return read_model_file(job.weights_file(folder), "float32")[0]


def score_at_site(site: str, job: Job, store: Store, rules: Rules, folder: Path) -> dict[str, Any]:
    model = read_model(job, folder)
    rules.check(job.kind, columns_of(task := model.task_in(job.label)))
    labels, predictor, tested = (
        read_labels(task, store),
        model.predictor,
        store.scans["split"].eq("test").to_numpy(),
    )
    check_geometry(labels, predictor.preparation["size"], predictor.surfaces, store, "The model")
    rows, patients = np.flatnonzero(labels.known & tested), store.scans["patient_id"].to_numpy()
    # A sensitivity among one or two patients would be their own results.
    sizes = pd.Series(patients[rows]).groupby(labels.codes(rows)).transform("nunique")
    enough = sizes.to_numpy() >= rules.min_patients
    if len(model.target.class_names) == 2 and not enough.all():  # The other class alone would flatter.
        raise Refusal(f"one of the two classes has fewer than {rules.min_patients} test patients there")
    if not len(rows := rows[enough]):
        raise Refusal(f"no class of the model has {rules.min_patients} test patients there")
    overlap = _overlap(site, job, store, rows, folder.parent)
    outputs = predictor.head.probe(model.inputs(model.encoder.embed_rows(store.images, rows, quiet=False)))
    if not np.isfinite(outputs).all():
        raise Refusal("the model's outputs are not finite there")
    scores = score_rows(labels, rows, patients[rows], outputs, predictor.head.calibration, RESAMPLES, 0)
    bins = make_bins(labels, rows, outputs, rules.min_patients) if model.target.predicts_classes else None
    return {
        "scores": {metric: as_interval(draws) for metric, draws in scores.items()},
        "bins": bins if bins and len(bins["scans"]) else None,
        "scans": len(rows),
        "patients": len(set(patients[rows])),
        "left_out": int(tested.sum()) - len(rows),
        "overlap": overlap,
        "preparation": warn_of_preparation(predictor.preparation, store),
    }


def results_table(target: Target, replies: Mapping[str, dict[str, Any]]) -> pd.DataFrame:
    """Returns each site's exact scores and, for classes, the main metric of all sites' bins together."""
    rows, main = [], target.metrics[0].name
    for site, reply in replies.items():
        facts = {name: int(reply[name]) for name in ("scans", "patients", "left_out")}
        facts |= {"site": site, "overlap": printable(reply["overlap"])}  # type: ignore[dict-item]
        rows += [
            facts | {"metric": printable(metric), **interval} for metric, interval in reply["scores"].items()
        ]
        if reply["bins"]:
            rows[-len(reply["scores"])]["from_bins"] = _from_bins(target, [reply["bins"]], 0)[0]
        if reply["left_out"]:
            warn(
                f"Site {site} left out {facts['left_out']:,} of its test scans, which have no label, a class "
                "that the model lacks, or a class with too few patients to report."
            )
        if reply["preparation"]:
            warn(f"Site {site}: {printable(reply['preparation'])}")
    if len(bins := [reply["bins"] for reply in replies.values() if reply["bins"]]) > 1:
        totals = {
            name: sum(reply[name] for reply in replies.values()) for name in ("scans", "patients", "left_out")
        }
        value, *ends = estimate(_from_bins(target, bins, RESAMPLES))
        # A patient with scans in several bins is resampled as several. At worst their scans err alike,
        # which multiplies the variance by their number.
        repeats = max(sum(one["patients"].sum() for one in bins) / totals["patients"], 1)
        low, high = (value + (np.array(ends) - value) * np.sqrt(repeats)).clip(0, 1)
        rows.append({"site": ALL_SITES, "metric": main, "value": value, "low": low, "high": high} | totals)
    return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[2:6], float))


def _from_bins(target: Target, bins: list[dict[str, Any]], resamples: int) -> np.ndarray:
    targets, outputs, patients = pool_bins(bins)
    weights = patient_weights(patients, resamples, 0)
    return Labels(target, targets).weighted_scores(np.arange(len(targets)), outputs, weights)


def _overlap(site: str, job: Job, store: Store, rows: np.ndarray, jobs: Path) -> str:
    """Looks for the test patients among those whom this site's part of the model's jobs learnt from."""
    folders = list(jobs.iterdir()) if job.unknown_past else [jobs / name for name in job.lineage]
    seen, status = [seen_by(Run(one)) for one in folders if (one / Run.TRAINED_ON).exists()], "checked"
    try:
        if seen:
            status = check_overlap(
                "The model", pd.concat(seen).drop_duplicates(), store, rows, allow=False
            ).status
    except InputError as error:
        warn(str(error))
        raise Refusal("some of its test patients were trained on, so their scores would flatter") from None
    lost = [
        name
        for name, sites in job.lineage.items()
        if site in sites and not (jobs / name / Run.TRAINED_ON).exists()
    ]
    if lost:
        warn(f"{jobs / lost[0]} has lost its list of the patients whom that job learnt from.")
    if lost or status != "checked":
        return {"doubt": "in doubt"}.get(status, "could not be checked")
    return (
        "none found; unchecked for weights from outside the consortium" if job.unknown_past else "none found"
    )
