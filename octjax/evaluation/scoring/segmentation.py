"""Tests a model of surfaces or masks on a store's graded scans, with intervals over patients."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.progress import progress
from octjax.common.wording import number
from octjax.errors import BadOption, InputError, some, warn
from octjax.evaluation.leakage.checks import TestPatients, check_leakage
from octjax.evaluation.scoring.flow import describe_cohort
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.scorer import Group, score
from octjax.inference.files import read_models
from octjax.inference.segmentation import SegmentationModel
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, OUTSIDE, OverlapCheck, Summary
from octjax.targets.labels.regression import agreement
from octjax.targets.segmentation import Segmentation
from octjax.targets.segmentation.base import Overlay, Result, Tally, measure_name, scales

logger = logging.getLogger(__name__)

AGREEMENT = ("bias", "lower_limit", "upper_limit")
FEW_PATIENTS = 10
RESAMPLES = 2_000


def rows_to_test(
    model: SegmentationModel, store: Store, label: str, allow_overlap: bool
) -> tuple[str, np.ndarray]:
    """Returns the cohort and its graded scans. In the store that a run learnt from, those are the test's."""
    target = model.target
    if label not in ("", target.array, target.role):
        raise BadOption(f"This model is scored on the store's {target.array}. Leave out --label.")
    target.check(store, "the model")
    if own := not allow_overlap and any(
        run.info.store.fingerprint == store.fingerprint for run in model.runs
    ):
        logger.info("The model learnt from this store, so only its test patients are scored.")
    if not len(rows := target.rows(store, "test" if own else None)):
        raise InputError(
            f"No {'test ' * own}scan of {store.path} has {target.array} to score against.", "no-labels"
        )
    return INSIDE if own else OUTSIDE, rows


def score_test_patients(run: Run, store: Store) -> list[Overlay]:
    """Adds results to a finished run, if any of its store's test scans are graded."""
    [model] = read_models(run.path / Run.ENCODER)
    assert isinstance(model, SegmentationModel)
    if not len(rows := model.target.rows(store, "test")):
        logger.info("No test scan is graded, so there are no results. `octjax validate` tests on others.")
        return []
    tested = TestPatients(store, rows, allow_overlap=True)
    leakage = check_leakage("The model", [run], model.provenance.unknown_past, tested)
    return score_segmentation(model, store, INSIDE, rows, Scoring(RESAMPLES, 0), run, leakage)


def score_segmentation(
    model: SegmentationModel,
    store: Store,
    cohort: str,
    rows: np.ndarray,
    scoring: Scoring,
    run: Run,
    leakage: list[OverlapCheck],
    caution: str = "",
) -> list[Overlay]:
    """Writes the run's tables and summary, and returns the best, the median and the worst scan."""
    target, scans = model.target, store.scans.iloc[rows]
    with progress("Segmenting scans", len(rows)) as advance:
        tally = model.tally(store, rows, advance=advance)
    unit, patients = target.unit(scales(scans)[0])[0], pd.factorize(scans["patient_id"], sort=True)[0]
    counts = {"scans": len(rows), "patients": int(patients.max() + 1)}
    named = {"cohort": cohort, "task": model.task_name, "encoder": model.name}
    labels = model.counts.get("train_scans")
    everyone = Group.of(patients, scoring.resamples, scoring.seed, **named, labels=labels)
    results = score(lambda group: measure(target, tally, unit, group), [everyone])

    # A scan's measures cover only the part that the truth has.
    columns = {**named, **scans[["path", "patient_id"]], target.metric.name: target.scan_scores(tally)}
    for n, name in enumerate(measure_name(target.measure, x, unit) for x in target.measured):
        columns |= {f"true_{name}": tally["true"][:, n], f"predicted_{name}": tally["found"][:, n]}
    run.write_table("predictions", pd.DataFrame(columns))

    for text in (cautions := list(_cautions(target, store, rows, unit))):
        warn(text, "test-set")
    tested = {"unit": unit, "cautions": [caution] * bool(caution) + cautions, "scored": {"count": len(rows)}}
    task = {"name": target.method, "kind": target.method, "label": target.array, "metric": target.metric.name}
    Summary.model_validate(
        {
            "cohorts": {cohort: describe_cohort(cohort, store)},
            "leakage": leakage,
            "tasks": [task | {"main_encoder": model.name, "cohorts": {cohort: tested | counts}}],
            "segmentation": {"names": target.names, "measured": target.measured, "model": model.describe()},
        }
    ).write(run)
    run.write_table("results", results)  # last, as it marks the run as finished
    return _overlays(model, store, rows, target.scan_scores(tally), results["unit"][0])


def measure(target: Segmentation, tally: Tally, unit: str, group: Group) -> Iterator[dict[str, Any]]:
    """Yields a group's rows for the scorer: the accuracy, and then how the measurements agree."""
    tally = {name: sums[group.members] for name, sums in tally.items()}
    results = target.results(tally, group.patients, group.weights, unit)
    for n, (name, counted) in enumerate(zip(target.measured, target.agreeing(tally).T, strict=True)):
        if counted.any():
            true, found = (tally[key][counted, n] for key in ("true", "found"))
            limits = zip(AGREEMENT, agreement(true, found, group.weights[counted]), strict=True)
            results += [Result(f"{target.measure}_{x}", name, unit, draws, counted) for x, draws in limits]
    for metric, name, unit, draws, counted in results:
        # Every resample of one patient is the same, which would look like certainty.
        if (people := len(set(group.patients[counted]))) < 2:
            draws = np.append(draws[0], np.nan * draws[1:])
        counts = {"scans": int(counted.sum()), "patients": people}
        yield {"metric": metric, "draws": draws, "class": name, "unit": unit, **counts}


def _cautions(target: Segmentation, store: Store, rows: np.ndarray, unit: str) -> Iterator[str]:
    truth, scans = target.truth(store), store.scans.iloc[rows]
    has = np.any([target.present(truth[row]) for row in rows], axis=0)
    if unlearnt := [x for n, x in enumerate(target.names) if has[n] and not target.learnt[n]]:
        effect = "It counts as missed." if target.measure == "area" else "It is left out of the error."
        yield f"The model never learnt {some(unlearnt)}, which these scans have. {effect}"
    if absent := [name for name, found in zip(target.names, has, strict=True) if not found]:
        yield f"None of these scans has {some(absent)}, so the overall figure leaves that out."
    if unit == "pixels" and scans.reindex(columns=SPACING_ROLES).notna().any(axis=None):
        yield "The spacing is not known for every scan, so all figures are in pixels."
    if (people := scans["patient_id"].nunique()) < FEW_PATIENTS:
        yield f"With so few patients ({people}), the scores are unsteady."


def _overlays(
    model: SegmentationModel, store: Store, rows: np.ndarray, scores: np.ndarray, unit: str
) -> list[Overlay]:
    target, overlays = model.target, []
    order = np.argsort(-scores if target.metric.greater_is_better else scores)[: np.isfinite(scores).sum()]
    for title, place in {"best": 0, "median": len(order) // 2, "worst": -1}.items() if len(order) else ():
        row, figure = (
            rows[order[place]],
            f"{target.metric.title} {number(scores[order[place]])} {unit}".strip(),
        )
        caption = f"{store.scans['path'][row]}: {figure}, the {title} of {len(order):,}."
        drawn = {"truth": target.truth(store)[row], "model": next(model.segment_rows(store, np.array([row])))}
        caption += " Simulated." * store.simulated
        overlays.append(Overlay(f"The {title} scan", caption, target, store.images[row], drawn))
    return overlays
