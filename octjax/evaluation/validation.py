"""Tests a fixed model on an outside store. Each kind of model plans its own test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial, singledispatch
from typing import Any, NamedTuple

import numpy as np

from octjax.errors import BadOption, InputError, warn
from octjax.evaluation.choices import with_grades
from octjax.evaluation.leakage.checks import in_short
from octjax.evaluation.leakage.used_labels import save_labels, warn_of_new_labels
from octjax.evaluation.probes.protocol import naming_task
from octjax.evaluation.scoring.options import AUTO, Scoring
from octjax.evaluation.scoring.renaming import renames_by_task
from octjax.evaluation.scoring.scoreboard import Entry, Scoreboard
from octjax.evaluation.scoring.segmentation import rows_to_test, score_segmentation
from octjax.evaluation.scoring.test_sets import Fitted, TestSet, check_geometry
from octjax.evaluation.transfer import judge_saved_model
from octjax.inference.covariates import Table
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.input_check import STATUSES, Checked
from octjax.inference.labels import LabelModel
from octjax.inference.model import Model
from octjax.inference.reference import PERCENTILES, Features, FeatureStatistics
from octjax.inference.segmentation import SegmentationModel
from octjax.statistics import estimate, share
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import OUTSIDE, EncoderSummary, FeatureShift, OverlapCheck, Summary, Validation
from octjax.storage.task import label_column, names_sides
from octjax.targets.base import OF_OUTPUTS
from octjax.targets.codes import NUMBERS, as_codes, decoded
from octjax.targets.segmentation.base import Overlay


class Truth(NamedTuple):
    """What the user says of how the store gives the truth."""

    label: str
    outcome: Mapping[str, Any]
    renames: dict[str, str]
    grades: str | Sequence[str]
    codes: str | Sequence[str]
    unit: str | None = None
    pooling: str | None = None
    """With `unit`, what a label is of. None leaves them to the model."""


class PlannedTest(NamedTuple):
    cohort: str
    rows: np.ndarray
    record: dict[str, Any]
    """What it adds to the run's record."""
    write: Callable[[Run, list[OverlapCheck], str], list[Overlay]]
    """Scores the model into a run, given the checks on leakage and any warning on the scans' preparation.

    It returns any scans that are worth a look.
    """


@singledispatch
def plan_test(model: Model, store: Store, truth: Truth, scoring: Scoring, allow_overlap: bool) -> PlannedTest:
    """Chooses the scans to test, and refuses a store on which the model cannot be tested."""
    raise NotImplementedError


@plan_test.register
def _plan_for_segmentation(
    model: SegmentationModel, store: Store, truth: Truth, scoring: Scoring, allow_overlap: bool
) -> PlannedTest:
    cohort, rows = rows_to_test(model, store, truth.label, allow_overlap)
    record = {"outlines": model.task_name, "resamples": scoring.resamples, "seed": scoring.seed}
    return PlannedTest(cohort, rows, record, partial(score_segmentation, model, store, cohort, rows, scoring))


@plan_test.register
def _plan_for_labels(
    model: LabelModel, store: Store, truth: Truth, scoring: Scoring, allow_overlap: bool
) -> PlannedTest:
    name, pooler = model.task_name, model.head.pooler
    if truth.pooling not in (None, *([pooler.method] if pooler else OF_OUTPUTS)):
        raise BadOption(
            f"The model pools by {pooler.method}, and its threshold is for that. Leave out --pooling."
            if pooler
            else f"--pooling is mean or max for a model of single scans, not {truth.pooling!r}."
        )
    scoring = replace(
        scoring, unit=truth.unit or model.per, pooling=AUTO if pooler else truth.pooling or "mean"
    )
    task = with_grades({name: model.task_in(truth.label).read_as(truth.outcome)}, truth.grades)[name]
    for text in as_codes(truth.codes):
        label_column(store, text.partition("=")[0])
    # That the model's own cohort had no codes says nothing of this one.
    inherited = tuple(text for text in task.codes or () if NUMBERS not in text.partition("=")[2].split(","))
    task = replace(task, codes=inherited + as_codes(truth.codes))
    with naming_task(name):
        renames = renames_by_task({name: task}, [read := decoded(store, task.codes)], truth.renames)
        test_set = TestSet.outside(name, OUTSIDE, read, task, scoring, renames[name], whole=bool(pooler))
        test_set = test_set.met_by(pooler) if pooler else test_set
        if not names_sides(name):
            test_set.check_order()
    check_geometry(test_set.labels, model.preparation["size"], model.surfaces, store, "The model")
    table = model.table(store, task.codes)
    for message in test_set.cautions:
        warn(message, "test-set")

    def write(run: Run, leakage: list[OverlapCheck], preparation: str) -> list[Overlay]:
        warn_of_new_labels(run, {OUTSIDE: store})
        _score(model, _of_usable_slices(model, test_set), table, run, leakage, preparation)
        save_labels(run, {OUTSIDE: store}, {name: task}, renames)
        return []

    record = {"tasks": {name: asdict(task)}, "rename_class": truth.renames, **asdict(scoring)}
    return PlannedTest(OUTSIDE, test_set.rows, record, write)


def _of_usable_slices(model: LabelModel, test_set: TestSet) -> TestSet:
    """Leaves out the slices that `predict` would, and counts them. Every unit stays."""
    usable = model.usable(test_set.store, test_set.rows, test_set.units.index)
    if usable.all():
        return test_set
    excluded = test_set.units.excluded | {"rejected by the input check": int((~usable).sum())}
    units = replace(test_set.units.among(usable), excluded=excluded)
    return replace(test_set, units=units, folds=test_set.folds[:, usable])


def _score(
    model: LabelModel,
    test_set: TestSet,
    table: Table | None,
    run: Run,
    leakage: list[OverlapCheck],
    preparation: str,
) -> None:
    """Writes the tables, and a summary that sets the results here beside the model's own and judges them."""
    features = np.zeros((len(test_set.store), 0), np.float32)
    if model.encoder:
        features = model.inputs(FeatureCache(test_set.store, None).plain(model.encoder))
    if not np.isfinite(inputs := model.joined(features, table)).all():
        raise InputError(
            f"Some features of {model.name} are NaN or infinite, so it cannot be tested.", "not-finite"
        )
    own, unit = model.results, test_set.labels.unit
    if unit == test_set.labels.task.label:  # A measurement's unit is its column's name, which may differ.
        own = own.model_copy(update={"unit": unit})
    shift = _feature_shift(model.statistics, features[test_set.rows], test_set) if model.statistics else None
    fixed = Validation(model=model.describe(), inside=own, shift=shift, preparation=preparation)
    kind, network = model.provenance.encoder, fixed.model["network"]
    encoder = EncoderSummary(name=model.name, kind=kind, network=network, overlap=in_short(leakage))
    with Scoreboard.open(run, [test_set]) as board:
        fitted = Fitted(model.head, lambda cohort, rows: inputs[rows])
        entry = Entry(model.name, training=model.provenance.training, saved=True)
        board.add(test_set, entry, [fitted], internal=own)
        main = {test_set.name: model.name}
        summary = board.summary(main, model.covariates, encoders=[encoder], leakage=leakage, validation=fixed)
        where = OUTSIDE, test_set.name, model.name
        fixed.verdicts = judge_saved_model(summary, board.table("classes"), test_set.remark, *where)
        board.write(summary, model.name, {})
    for verdict in fixed.verdicts:
        if verdict.status == "failed":
            warn(verdict.text, "weak-result")


def add_input_checks(model: Model, store: Store, rows: np.ndarray, run: Run) -> None:
    """Lists what the model's input check makes of the tested scans, and counts that in the summary."""
    checked, summary = Checked.by(model.check, store.images, rows), Summary.read(run)
    run.write_table(
        "input_checks", store.scans.iloc[rows][["path", "patient_id"]].assign(**checked.columns())
    )
    summary.input_check = {x: int((checked.statuses == x).sum()) for x in STATUSES} if model.check else {}
    summary.write(run)
    if count := checked.rejected.sum():
        warn(
            f"The input check rejects {count:,} of the {len(rows):,} scans, which input_checks.csv lists. "
            + (
                "As in `predict`, a unit is scored on its other slices, if it has any."
                if isinstance(model, LabelModel) and model.head.pooler
                else "They are scored like any other, though `predict` would give them no answer."
            ),
            "rejected-scans",
        )


def _feature_shift(statistics: FeatureStatistics, features: Features, test_set: TestSet) -> FeatureShift:
    """Compares the tested scans' features with the training scans'.

    A scan is far if it lies further from the training scans' mean than 95% of the held-out inside scans did.
    """
    distances, scans = statistics.distances(features), test_set.all_scans
    far = distances > statistics.percentiles[-1]
    moved = (features.mean(axis=0, dtype=float) - statistics.mean) / statistics.std
    return FeatureShift(
        far_share=estimate(share(far, np.ones_like(far), scans.patients, scans.weights)),
        expected_share=(100 - PERCENTILES[-1]) / 100,
        mean_shift=np.sqrt(np.mean(moved**2)),
        percentiles=list(PERCENTILES),
        inside=list(statistics.percentiles),
        outside=np.percentile(distances, PERCENTILES).tolist(),
    )
