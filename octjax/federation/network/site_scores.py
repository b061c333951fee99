"""Tests a fixed model at every site. Each scores its own test patients, and sends scores and bins."""

from collections.abc import Callable, Mapping
from functools import partial, singledispatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from octjax.errors import InputError, warn
from octjax.evaluation.leakage.checks import TestPatients
from octjax.evaluation.scoring.scorer import Group, score, score_predictions
from octjax.evaluation.scoring.segmentation import measure
from octjax.evaluation.scoring.test_sets import check_geometry
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.bins import stand_ins
from octjax.federation.core.memory import Coverage
from octjax.federation.core.messages import Bins, Refusal, ScoreRes
from octjax.federation.network.jobs import TEST, Job
from octjax.federation.network.rules import Rules
from octjax.inference.labels import LabelModel
from octjax.inference.model import Model
from octjax.inference.segmentation import SegmentationModel
from octjax.storage.derived import source_columns
from octjax.storage.learnt_from import seen_by
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.base import Predictions, Target
from octjax.targets.kinds import Labels, read_labels
from octjax.targets.segmentation.base import scales
from octjax.targets.units import Units
from octjax.training.tasks.base import ScanOutputs
from octjax.training.tasks.units import labels_of_units

RESAMPLES, ALL_SITES = 2_000, "all sites, from bins"
COLUMNS = ["site", "metric", "value", "low", "high", "from_bins", "scans", "patients", "left_out", "overlap"]


class Scored(NamedTuple):
    rows: np.ndarray
    covered: Coverage
    """It has the classes that are too rare to score too, as one that became so would tell who had left."""
    table: pd.DataFrame
    """The scorer's, with the `scans` and `patients` behind each score."""
    classified: tuple[Target, ScanOutputs] | None = None
    caution: str = ""


def score_at_site(
    site: str, job: Job, store: Store, rules: Rules, aggregator: Aggregator, folder: Path
) -> Callable[[], ScoreRes]:
    """Refuses the test, or scores it and returns what makes the reply."""
    model = job.model(folder)
    rows, covered, table, classified, caution = _scored(model, job.label, store, rules, aggregator)
    others = np.setdiff1d(np.flatnonzero(store.scans["split"].eq("test")), rows)
    overlap = _overlap(site, job, store, rows, folder.parent)
    aggregator.check_fresh(covered)
    return partial(
        aggregator.scores,
        table,
        classified,
        covered,
        left_out=Coverage(f"left out of the {covered.topic}", store, others),
        overlap=overlap,
        preparation=f"{model.warn_of_preparation(store)} {caution}".strip(),
    )


@singledispatch
def _scored(model: Model, label: str, store: Store, rules: Rules, aggregator: Aggregator) -> Scored:
    """Scores the test scans that can be, if the rules allow what the model predicts."""
    raise NotImplementedError


@_scored.register
def _labels(model: LabelModel, label: str, store: Store, rules: Rules, aggregator: Aggregator) -> Scored:
    clinical = [column for name in model.covariates for column in source_columns(name)]
    rules.check(TEST, [*(task := model.task_in(label)).columns, *clinical])
    labels, everyone = read_labels(task, store), store.scans["patient_id"].to_numpy()
    check_geometry(labels, model.preparation["size"], model.surfaces, store, "The model")
    if pooler := model.head.pooler:
        pooler.check_slices(store)
        labels, _ = labels_of_units(labels, store, pooler.unit)
    rows = np.flatnonzero(labels.known & store.scans["split"].eq("test"))
    covered = Coverage(TEST, store, rows, labels)
    rows = rows[aggregator.scorable(labels.codes(rows), everyone[rows], len(model.target.class_names))]
    first = rows[(units := Units.gather(store.scans, labels, rows, model.per)).first]
    patients = pd.factorize(everyone[first], sort=True)[0]
    found = ScanOutputs(labels.targets[first], model.outputs(store, rows), patients)
    if not np.isfinite(found.outputs).all():
        raise Refusal("the model's outputs are not finite there")
    calibrations, folds = [model.head.calibration], np.zeros(len(first), int)
    predictions = Predictions.make(first, patients, found.targets, found.outputs, folds, calibrations)
    table = score_predictions(labels, predictions, [Group.of(patients, RESAMPLES, 0)])
    table = table.assign(scans=len(rows), patients=len(set(patients)))
    classified = (labels.target, found) if labels.target.predicts_classes else None
    unusual = set(patients[pooler.unusual(np.bincount(units.index))]) if pooler else ()
    caution = f"Its {model.per}s differ much in their number of slices from those that the model learnt from."
    return Scored(rows, covered, table, classified, caution * aggregator.allows(len(unusual)))


@_scored.register
def _segmentation(
    model: SegmentationModel, label: str, store: Store, rules: Rules, aggregator: Aggregator
) -> Scored:
    rules.check(TEST, [(target := model.target).array])
    target.check(store, "the model")
    scans = store.scans.iloc[rows := target.rows(store, "test")]
    patients = pd.factorize(scans["patient_id"], sort=True)[0]
    aggregator.scorable(0 * patients, patients, classes=0)
    tally, unit = model.tally(store, rows), target.unit(scales(scans)[0])[0]
    table = score(partial(measure, target, tally, unit), [Group.of(patients, RESAMPLES, 0)])
    return Scored(rows, Coverage(TEST, store, rows, target), table)


def results_table(target: Any, replies: Mapping[str, ScoreRes]) -> pd.DataFrame:
    """Returns each site's exact scores and, for classes, the main metric of all sites' bins together."""
    tables = []
    for site, reply in replies.items():
        left_out = np.nan if reply.left_out is None else reply.left_out
        table = pd.DataFrame(reply.scores).assign(site=site, left_out=left_out, overlap=reply.overlap)
        table["from_bins"] = _from_bins(target, [reply.bins], 0)["value"] if reply.bins else np.nan
        tables.append(table)
        if left_out:
            warn(
                f"Site {site} left out {reply.left_out or 'some'} of its test scans, which have no label, "
                "a class that the model lacks, or a class with too few patients to report.",
                "few-patients",
            )
        if reply.preparation:
            warn(f"Site {site}: {reply.preparation}", "other-preparation")
    if len(bins := [reply.bins for reply in replies.values() if reply.bins]) > 1:
        totals = {x: sum(table[x][0] for table in tables) for x in ("scans", "patients", "left_out")}
        pooled, ends = _from_bins(target, bins, RESAMPLES), ["low", "high"]
        # A patient with scans in several bins is resampled as several. At worst their scans err alike,
        # which multiplies the variance by their number.
        repeats = max(sum(one.patients.sum() for one in bins) / totals["patients"], 1)
        value = pooled["value"][0]
        pooled[ends] = (value + (pooled[ends] - value) * np.sqrt(repeats)).clip(0, 1)
        tables.append(pooled.assign(site=ALL_SITES, **totals))
    table = pd.concat(tables, ignore_index=True).rename(columns={"name": "class"})
    return table[COLUMNS + ["class", "unit"] * table["class"].any()]


def _from_bins(target: Target, bins: list[Bins], resamples: int) -> pd.DataFrame:
    targets, outputs, patients = stand_ins(bins)

    def main_metric(group: Group) -> list[dict[str, Any]]:
        draws = Labels(target, targets).weighted_scores(np.arange(len(targets)), outputs, group.weights)
        return [{"metric": target.metrics[0].name, "draws": draws}]

    return score(main_metric, [Group.of(patients, resamples, 0)])


def _overlap(site: str, job: Job, store: Store, rows: np.ndarray, jobs: Path) -> str:
    """Looks for the test patients among those whom this site's part of the model's jobs learnt from."""
    folders = list(jobs.iterdir()) if job.unknown_past else [jobs / name for name in job.lineage]
    seen, status = [seen_by(Run(one)) for one in folders if (one / Run.TRAINED_ON).exists()], "checked"
    try:
        if seen:
            status = TestPatients(store, rows).check("The model", pd.concat(seen).drop_duplicates()).status
    except InputError as error:
        warn(str(error), error.code)
        raise Refusal("some of its test patients were trained on, so their scores would flatter") from None
    own = [name for name, sites in job.lineage.items() if site in sites]
    lost = [name for name in own if not (jobs / name / Run.TRAINED_ON).exists()]
    if lost:
        warn(
            f"{jobs / lost[0]} has lost its list of the patients whom that job learnt from.",
            "unchecked-overlap",
        )
    if lost or status != "checked":
        return {"doubt": "in doubt"}.get(status, "could not be checked")
    return "none found" + "; unchecked for weights from outside the consortium" * job.unknown_past
