"""`octjax evaluate`: from encoders and a store to tables and a report."""

import copy
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd
from ml_collections import ConfigDict

from octjax.data.store import Store, open_store
from octjax.errors import InputError, warn
from octjax.evaluation.comparison import Comparison
from octjax.evaluation.entrants import Entrant, Source
from octjax.evaluation.leakage import check_overlap, identities
from octjax.evaluation.linear import Settings
from octjax.evaluation.predictor import save_predictors
from octjax.evaluation.protocol import Protocol, describe_cohort, tested_rows
from octjax.evaluation.study import Study
from octjax.evaluation.subsets import Sampling
from octjax.evaluation.tasks import Task
from octjax.files import whole_file
from octjax.reporting.escaping import as_csv
from octjax.training.devices import keep_compilations
from octjax.training.resume import claim
from octjax.training.run import Run
from octjax.workflows.config import load_config

logger = logging.getLogger(__name__)

Sources = Mapping[str, Source | Sequence[Source]]


def evaluate(
    config: ConfigDict | str,
    store: Store | str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    encoders: Sources | None = None,
    labels: str | Sequence[str] = (),
    test_store: Store | str | os.PathLike[str] | None = None,
) -> Run:
    """Compares frozen `encoders`, by name, on the store's `test` split.

    Several sources under one name are its pretraining seeds. `labels`, written as for `--label`, take the place
    of the config's tasks. Every model is also tested, unchanged, on all scans of `test_store`.
    """
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)
    stores = {"test": open_store(store)} | ({"outside": open_store(test_store)} if test_store else {})
    keep_compilations()
    sampling, settings = Sampling(**config.subsets), Settings(**config.probes[config.probe])
    protocols = [
        Protocol.plan(name, task, stores, sampling, config.resamples, config.seed)
        for name, task in _tasks(config, labels).items()
    ]
    frozen = _load(encoders or {})
    rows = [(entrant, entrant.name, None) for entrant in frozen] + [
        (entrant, f"{entrant.name}-syn", config.synthesis_days)
        for entrant in frozen
        if config.synthesis_days is not None and entrant.encoder and entrant.encoder.forecaster
    ]
    baseline = config.baseline or rows[0][1]
    cautions = [caution for protocol in protocols for caution in protocol.cautions()]
    for caution in cautions:
        warn(caution)
    learnt = pd.concat([protocol.learnt_from() for protocol in protocols]).drop_duplicates()
    overlaps = _overlaps(
        stores, [("The probes", learnt), *((e.name, e.seen()) for e in frozen)], config.allow_overlap
    )

    record = config.to_dict() | {"tasks": {protocol.name: asdict(protocol.task) for protocol in protocols}}
    with claim(Path(workdir), record, stores["test"], learnt, {}) as run:
        study = Study(stores, protocols, settings, config.views.to_dict(), config.cache)
        for entrant, name, synthesis_days in rows:
            study.add_frozen(entrant, name, synthesis_days)
        comparison = Comparison(study.trials, baseline, config.seed)
        summary = {
            "cohorts": {cohort: describe_cohort(cohort, store) for cohort, store in stores.items()},
            "tasks": [protocol.describe() for protocol in protocols],
            "encoders": [entrant.describe() for entrant in frozen],
            "overlaps": overlaps,
            "cautions": cautions,
            "figures": study.figures,
        }
        save_predictors(study.predictors, run.path)
        files = {
            "summary.json": json.dumps(summary).encode(),
            "repeats.csv": as_csv(comparison.repeats()),
            "differences.csv": as_csv(comparison.differences()),
            "labels_needed.csv": as_csv(comparison.labels_needed()),
            "results.csv": as_csv(comparison.results()),
        }
        for name, contents in files.items():
            with whole_file(run.path / name) as file:
                file.write(contents)
    return run


def _tasks(config: ConfigDict, labels: str | Sequence[str]) -> dict[str, Task]:
    if labels:
        return {text: Task.parse(text) for text in ([labels] if isinstance(labels, str) else labels)}
    # In the order in which they were written, which `items` would lose.
    tasks = {name: Task.from_config(section) for name, section in config.to_dict()["tasks"].items()}
    if not tasks:
        raise InputError("This config has no tasks. Name a label column with --label COLUMN.")
    if unknown := [name for name in config.only if name not in tasks]:
        raise InputError(f"config.only names {unknown[0]!r}, but the tasks are {', '.join(tasks)}.")
    return {name: tasks[name] for name in config.only or tasks}


def _load(sources: Sources) -> list[Entrant]:
    return [
        Entrant.load(name, member, source)
        for name, own in sources.items()
        for member, source in enumerate(own if isinstance(own, list | tuple) else [own])
    ]


def _overlaps(
    stores: Mapping[str, Store], learners: Sequence[tuple[str, pd.DataFrame | None]], allow: bool
) -> list[str]:
    tested = pd.concat([identities(store, tested_rows(cohort, store)) for cohort, store in stores.items()])
    findings = [check_overlap(who, seen, tested, allow) for who, seen in learners if seen is not None]
    return [finding for finding in findings if finding]
