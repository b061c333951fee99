"""What `validate` adds to an evaluation's summary: leakage for a fixed model, and what has carried over."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from octjax.errors import InputError, warn
from octjax.evaluation.model_file import Model
from octjax.evaluation.probes.protocol import OUTSIDE
from octjax.evaluation.scoring.feature_shift import feature_shift
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.test_sets import TestSet
from octjax.evaluation.scoring.transfer import judge, scores_by_class, shift_verdict
from octjax.storage.learnt_from import seen_by
from octjax.storage.overlap import SharedIds, Verdict, check_overlap, only_at_sites, untraceable
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.tasks.predictor import Features
from octjax.training.tasks.reference import Inside

_WHOSE = "the outside cohort's patients"
_NAMES_NOBODY = (
    "A model file names nobody, so overlap between its training patients and these cannot be checked. If it "
    "learnt from any of them, the scores flatter it. To check, validate the run itself."
)
_OVERLAP = {"found": "seen in training", "doubt": "in doubt", "unchecked": "overlap unchecked"}


def check_leaks(
    model: Model, store: Store, rows: np.ndarray, allow_overlap: bool, shared_ids: SharedIds
) -> dict[str, Any]:
    """Looks for the patients of these rows among all that the head and the encoder learnt from."""
    name, described = model.predictor.encoder, model.describe()
    past = model.provenance.unknown_past
    verdicts = overlap_verdicts(name, model.runs, past, store, rows, allow_overlap, shared_ids)
    checked = "checked" + "; overlap unchecked for the weights it started from" * (len(verdicts) > 1)
    row = {"name": name, "kind": described["encoder"], "network": described["network"], "log": []}
    return {
        "encoders": [row | {"overlap": _OVERLAP.get(verdicts[0].status, checked)}],
        "overlaps": [verdict.caution for verdict in verdicts if verdict.status == "found"],
        "leakage": [verdict._asdict() for verdict in verdicts],
    }


def overlap_verdicts(
    name: str,
    runs: Sequence[Run],
    unknown_past: bool,
    store: Store,
    rows: np.ndarray,
    allow_overlap: bool,
    shared_ids: SharedIds,
    whose: str = _WHOSE,
) -> list[Verdict]:
    """`runs` list whom a model learnt from. A model from a file has none."""
    if shared_ids not in get_args(SharedIds):
        raise InputError(f"shared_ids is one of {', '.join(get_args(SharedIds))}, not {shared_ids!r}.")
    if not runs:
        warn(_NAMES_NOBODY)
        return [Verdict(name, whose, "unchecked", "A model file lists no scans.", _NAMES_NOBODY)]
    if not (listing := [run for run in runs if not run.at_sites]):
        return [only_at_sites(name)]
    seen = pd.concat(map(seen_by, listing)).drop_duplicates()
    verdict = check_overlap(name, seen, store, rows, allow_overlap, shared_ids, whose)
    return [verdict] + [untraceable(name, started_from=True)] * unknown_past


def describe_transfer(
    model: Model, test_set: TestSet, features: Features, classes: pd.DataFrame, scoring: Scoring
) -> dict[str, Any]:
    """Sets the results here beside the model's own, and judges them. `classes` has each class's results.

    The results here are for the unit that the report gives, and the model's own are for single scans.
    """
    labels, patients, head = test_set.labels, test_set.patients, model.predictor.head
    target, features = labels.target, features[test_set.rows]
    units = test_set.predict(head.probe(features), [head.calibration])[1]
    inside, statistics = model.inside, model.predictor.statistics
    if labels.unit == labels.task.label:  # a measurement's unit is its column's name, which may differ here
        inside = replace(inside, unit=labels.unit)
    scored = test_set.score(units), units.patients, target.codes(units.targets)
    outside = Inside.of(OUTSIDE, *scored, target.class_names, labels.unit)
    shift = feature_shift(statistics, features, patients, test_set.resample(patients)) if statistics else None
    by_class = scores_by_class(classes)
    verdicts = judge(target.metrics[0], inside, outside, by_class, test_set.remark, scoring.unit)
    if scoring.unit != "scan":
        note = f"The figures here are for {scoring.unit}s, and any of its own cohort are for single scans."
        verdicts = [verdict._replace(text=f"{verdict.text} {note}") for verdict in verdicts]
    verdicts.append(shift_verdict(shift))
    return {
        "model": model.describe(),
        "inside": asdict(inside),
        "shift": shift,
        "verdicts": [verdict._asdict() for verdict in verdicts],
    }
