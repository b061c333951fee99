"""`octjax evaluate`: from encoders and a store to tables and a report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from octjax.common.files import Location, tidy_on_sigterm
from octjax.common.hosts import check_one_host
from octjax.common.ranges import is_count
from octjax.errors import BadOption, InputError, warn
from octjax.evaluation.candidates import Candidates, Sources, sources_of
from octjax.evaluation.choices import TestStores, choose_tasks, open_cohorts, resolve_tasks
from octjax.evaluation.few_labels import Testing, testing_for
from octjax.evaluation.leakage.used_labels import save_labels, warn_of_new_labels
from octjax.evaluation.probes.evaluator import Evaluator, central_protocols, check_evaluation
from octjax.evaluation.probes.inputs import Covariates
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.scoring.options import AUTO, Scoring, as_names, choose_goal
from octjax.evaluation.scoring.renaming import Renames, parse_renames, renames_by_task
from octjax.evaluation.scoring.scoreboard import Scoreboard
from octjax.inference.files import PREDICTORS, save_models
from octjax.inference.pooling import has_only_centres
from octjax.inference.sources import relative_paths
from octjax.reporting.answers import failures
from octjax.reporting.page import write_report
from octjax.reporting.results import RunResults, task_title
from octjax.reporting.text import text_table, write_tables
from octjax.runtime.compilations import keep_compilations
from octjax.storage.learnt_from import identities
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, OUTSIDE
from octjax.targets.units import is_of_volumes
from octjax.training.config.resuming import spec_for


@tidy_on_sigterm()
def evaluate(
    config: ConfigDict | str,
    store: Store | Location,
    workdir: Location,
    *,
    encoders: Sources | None = None,
    trained: Mapping[str, Location | Sequence[Location]] | None = None,
    label: str | Sequence[str] = (),
    test_store: TestStores | None = None,
    rename_class: Renames | Sequence[str] | None = None,
    grades: str | Sequence[str] = (),
    codes: str | Sequence[str] = (),
    sensitivity: float | None = None,
    specificity: float | None = None,
    unit: str = "scan",
    pooling: str = "auto",
    subgroup: str | Sequence[str] = (),
    covariate: str | Sequence[str] = (),
    cross_validate: int = 0,
) -> Run:
    """Compares encoders on a store's labels.

    It fits linear probes on each encoder's features, with few labels and many, and scores them on the store's
    test split. The same command again reuses the features.

    Args:
        config (--config CONFIG): A file, or label_efficiency, amd_tasks or conversion. Add `:small` to suit
            a CPU. In Python, it may also be what `load_config` returns.
        encoders (--encoder NAME=ENCODER...): A run, a weights file, `hf:REPO`, `random:ARCHITECTURE` or an
            .npz of features. The first is the baseline. Give one name to several runs to average over their
            pretraining seeds. In Python, it is a dict by name, of one or a list each.
        trained (--trained NAME=RUN...): A run of `train`, tested with its own head. Of runs with one name,
            the same labels and the same seed, the best on validation is tested. In Python, it is a dict too.
        label (--label COLUMN...): What to predict, in place of the config's tasks: `COLUMN`, `COLUMN=A,B`
            (against all others), `COLUMN=A,B:C,D`, `COLUMN=:C` (all others against C), `COLUMN@DAYS`
            (conversion within), `COLUMN@time` (time to that event), `layers`, or a formula such as
            `'va>=70'`, `va_6m-va_0` or `'change(va)>=15'`.
        test_store (--test-data STORE...): Outside cohorts, on all of whose scans every model is also tested,
            unchanged. In Python, it is one store, a list, or a dict by name.
        sensitivity (--sensitivity SHARE): Chooses the threshold that has this sensitivity on validation,
            such as 0.9.
        specificity (--specificity SHARE): Chooses the threshold that has this specificity instead.
        unit (--unit {scan,visit,eye,patient}): What has one label and gets one result. For volumes, it is
            `visit`.
        pooling (--pooling {auto,features,attention,mean,max}): How a unit's scans give one result: by their
            pooled features, by attention, or by the mean or the maximum of their outputs. With `auto`,
            validation chooses.
        covariate (--covariate COLUMN...): Clinical columns, which make a model alone and with each encoder.
        cross_validate (--cross-validate K): Tests every labelled patient once, in K folds, in place of the
            store's splits.

    Returns:
        The run.
    """
    check_one_host("evaluate")
    if cross_validate != 0 and not is_count(cross_validate, 2):
        raise BadOption(f"--cross-validate takes a number of folds, 2 or more, not {cross_validate!r}.")
    if cross_validate and trained:
        raise BadOption(
            "A --trained model has learnt from the store's own split, so it cannot be cross-validated. "
            "Evaluate it without --cross-validate."
        )
    spec, stores = spec_for(Path(workdir), config, "evaluate"), open_cohorts(store, test_store)
    if pooling == AUTO and unit != "scan" and (Path(workdir) / Run.RECORD).exists():
        # A run that has begun keeps its default, which was once the mean.
        pooling = "mean" if Run(Path(workdir)).record.get("pooling") == "mean" else AUTO
    scoring = Scoring(spec.resamples, spec.seed, unit, as_names(subgroup), pooling)
    goal, columns = choose_goal(sensitivity, specificity), as_names(covariate)
    keep_compilations()
    declared = choose_tasks(spec, label)
    tasks = resolve_tasks(declared, stores[INSIDE], grades, codes)
    named = {name: bool(task.positive + task.negative) for name, task in declared.items()}
    renames = renames_by_task(tasks, list(stores.values())[1:], parse_renames(rename_class))

    def plan(testing: Testing) -> list[Protocol]:
        planned = [
            Protocol.plan(name, task, stores, spec.subsets, scoring, testing, renames[name], named[name])
            for name, task in tasks.items()
        ]
        return (
            [one.with_unlabelled() for one in planned] if spec.probes[spec.probe].self_training else planned
        )

    testing = Testing(cross_validate)
    if not (cross_validate or trained):
        testing = testing_for(stores[INSIDE], tasks, sources_of(encoders or {}), spec)
    try:
        protocols = plan(testing)
    except InputError:
        if not testing.note:
            raise
        protocols = plan(testing := Testing(few=True))  # A fold may lack a class that the splits have.
    if goal and not any(protocol.labels.target.positive_class for protocol in protocols):
        raise BadOption(
            f"--{goal.metric} sets the threshold between two classes. Choose two with --label COLUMN=A,B."
        )
    covariates = Covariates.read(columns, stores, protocols) if columns else None
    central = central_protocols(protocols, stores)
    candidates = Candidates.load(encoders or {}, trained or {}, spec, bool(columns), bool(central))
    baseline, models = candidates.baseline(spec.baseline), candidates.trained_by_task(protocols)

    notes = [*candidates.notes, *(covariates.notes(protocols) if covariates else ())]
    notes += filter(None, dict.fromkeys([testing.note, *(one.note for one in protocols)]))
    if unit != "scan" and has_only_centres(stores[INSIDE]):
        notes.append(
            f"The store kept only the central B-scan of each volume, so each {unit} is judged without the "
            "others. To use them, prepare it again with --slices all."
        )
    if unit == "scan" and any(is_of_volumes(one.labels, stores[INSIDE].scans) for one in protocols):
        notes.append(
            "Each volume has one label, but each slice is learnt from and scored alone, whether or not it "
            "shows a lesion. For one result from all of a volume's slices, add --unit visit."
        )
    test_sets = [test_set for protocol in protocols for test_set in protocol.test_sets.values()]
    for test_set in test_sets:
        for message in test_set.cautions:
            warn(f"{task_title(test_set.cohort, test_set.name)}: {message}", "test-set")
    for note in notes:
        warn(note, "left-out")
    learnt = pd.concat([identities(stores[INSIDE], one.learnt_from) for one in protocols]).drop_duplicates()
    leakage, described = check_evaluation(spec, stores, protocols, learnt, candidates.all)
    moved = candidates.moved(run := Run(Path(workdir)))

    asked = {"cross_validate": cross_validate, "sensitivity": sensitivity, "specificity": specificity} | {
        "subgroups": scoring.subgroups,
        "covariates": columns,
        "rename_class": parse_renames(rename_class),
        "unit": unit,
        "pooling": None if unit == "scan" else pooling,
        "precision": spec.precision,
    }
    record = spec.record() | _record(stores, protocols, candidates, run.path) | asked
    with claim(run.path, record, stores[INSIDE], learnt, {}, moved):
        warn_of_new_labels(run, stores)
        with Scoreboard.open(run, test_sets) as board:
            embedded = [candidate.encoder for candidate in candidates.all if candidate.encoder]
            evaluator = Evaluator(spec, stores, protocols, board, goal, covariates, embedded, central)
            for frozen in candidates.frozen:
                evaluator.add_frozen(frozen)
            for (name, protocol), runs in models.items():
                evaluator.add_trained(name, protocol, runs)
            if covariates:
                evaluator.add_covariates()
            save_models(evaluator.models, run.path / PREDICTORS)
            more = {"leakage": leakage, "encoders": described, "notes": notes + board.crossings()}
            summary = board.summary(evaluator.best_models(), columns, evaluator.best_models(True), **more)
            board.write(summary, baseline, candidates.versus)
        write_tables(run)
        # After the tables, so that a kill cannot leave old results that seem to have the new labels.
        save_labels(run, stores, tasks, renames)
        write_report(run)
    for caution in (*board.cautions(), *board.crossings(), *failures(RunResults(run))):
        warn(caution, "weak-result")
    return run


def run_evaluate(config: ConfigDict | str = "label_efficiency", **arguments: Any) -> None:
    run = evaluate(config, **arguments)
    print(text_table(run))
    print(run.path / run.REPORT)


def _record(
    stores: Mapping[str, Store], protocols: Sequence[Protocol], candidates: Candidates, workdir: Path
) -> dict[str, Any]:
    outside = {cohort: store.fingerprint for cohort, store in stores.items() if cohort != INSIDE}
    sources = [source for members in candidates.sources.values() for source in members.values()]
    return {
        "tasks": {protocol.name: asdict(protocol.task) for protocol in protocols},
        "encoders": candidates.sources,
        "relative_paths": relative_paths([*sources, *(str(one.source) for one in candidates.all)], workdir),
        "outside_store": outside[OUTSIDE] if list(outside) == [OUTSIDE] else outside or None,
    }
