"""`octjax validate`: a fixed model, tested on every scan of an outside store."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from octjax.commands.score_outlines import validate_outlines
from octjax.common.files import Location
from octjax.common.hosts import check_one_host
from octjax.errors import InputError, warn
from octjax.evaluation.choices import with_grades
from octjax.evaluation.leakage.used_labels import save_labels, warn_of_new_labels
from octjax.evaluation.model_loading import load_model, warn_of_preparation
from octjax.evaluation.probes.protocol import OUTSIDE, Protocol, check_geometry, describe_cohort
from octjax.evaluation.scoring.options import Scoring, as_names
from octjax.evaluation.scoring.renaming import parse_renames
from octjax.evaluation.scoring.scoreboard import Entry, Fitted, Scoreboard
from octjax.evaluation.scoring.validation import check_leaks, describe_transfer
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.outliner_file import draws_outlines
from octjax.reporting.page import write_report
from octjax.reporting.text import text_answer, write_tables
from octjax.runtime.compilations import keep_compilations
from octjax.storage.learnt_from import identities
from octjax.storage.overlap import SharedIds
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.storage.task import label_column
from octjax.targets.codes import NUMBERS, as_codes


def validate(
    model: Location,
    store: Store | Location,
    workdir: Location,
    *,
    label: str = "",
    outcome: Mapping[str, Any] | None = None,
    rename_class: Mapping[str, str] | Sequence[str] | None = None,
    grades: str | Sequence[str] = (),
    codes: str | Sequence[str] = (),
    encoder: str | None = None,
    task: str | None = None,
    unit: str = "scan",
    pooling: str = "mean",
    subgroup: str | Sequence[str] = (),
    precision: str = "float32",
    resamples: int = 2_000,
    seed: int = 0,
    allow_overlap: bool = False,
    shared_ids: SharedIds = "unknown",
) -> Run:
    """Tests a fixed model on an outside cohort.

    It tests every scan of a store, with nothing refitted, and says whether the model's ranking, threshold and
    calibration have carried over. A model of surfaces or masks is scored against the store's own.

    Args:
        workdir (--workdir DIR): The folder to write.
        label (--label COLUMN): The column with the truth. By default, it is the same as in training.

    Settings, as for evaluate:
        outcome (--config.outcome.KEY=VALUE): For a forecast, says how this store gives its events. In
            Python, it is a dict.
        resamples (--config.resamples N): The number of bootstrap resamples of the patients.
        seed (--config.seed N): The seed of the resamples.
        allow_overlap (--config.allow_overlap True): Also tests patients whom the model has seen.
        shared_ids (--config.shared_ids {unknown,same,different}): Whether an id in two cohorts is one
            patient.

    Returns:
        The run.
    """
    check_one_host("validate")
    store, renames = open_store(store), parse_renames(rename_class)
    scoring = Scoring(resamples, seed, unit, as_names(subgroup), pooling)
    keep_compilations()
    if draws_outlines(model):
        given: dict[str, Any] = {
            "--rename-class": renames,
            "--grades": grades,
            "--codes": codes,
            "--encoder": encoder,
            "--task": task,
            "--subgroup": subgroup,
        }
        given |= {"--unit": unit != "scan", "--pooling": pooling != "mean"}
        if flags := [flag for flag, value in given.items() if value]:
            raise InputError(f"A model of surfaces or masks is scored by scan. Leave out {', '.join(flags)}.")
        settings = precision, allow_overlap, shared_ids
        return validate_outlines(model, store, Path(workdir), label, scoring, *settings)
    fixed = load_model(model, encoder, task, label, precision)
    predictor = fixed.predictor
    [tested] = with_grades({predictor.name: fixed.task_in(label).read_as(outcome or {})}, grades).values()
    for text in as_codes(codes):
        label_column(store, text.partition("=")[0])
    # That the model's own cohort had no codes says nothing of this one.
    inherited = tuple(text for text in tested.codes or () if NUMBERS not in text.partition("=")[2].split(","))
    tested = replace(tested, codes=inherited + as_codes(codes))
    protocol = Protocol.fixed(predictor.name, tested, store, scoring, renames)
    test_set = protocol.test_sets[OUTSIDE]
    check_geometry(test_set.labels, predictor.preparation["size"], predictor.surfaces, store, "The model")
    leaks = check_leaks(fixed, store, test_set.rows, allow_overlap, shared_ids)
    for message in protocol.checks(OUTSIDE):
        warn(message)
    preparation = warn_of_preparation(predictor.preparation, store)

    record: dict[str, Any] = {"kind": "validation", "method": "validation", "model": fixed.fingerprint}
    record |= {"tasks": {protocol.name: asdict(protocol.task)}, "rename_class": renames, **asdict(scoring)}
    record |= {"precision": precision, "allow_overlap": allow_overlap, "shared_ids": shared_ids}
    with claim(Path(workdir), record, store, identities(store, []), {}) as run:
        warn_of_new_labels(run, {OUTSIDE: store})
        features = fixed.inputs(FeatureCache(store, None).plain(fixed.encoder))
        if not np.isfinite(features).all():
            raise InputError(
                f"Some features of {predictor.encoder} are NaN or infinite, so it cannot be tested."
            )
        entry = Entry(predictor.encoder, training=fixed.provenance.training, kept=True)
        fitted = Fitted(predictor.head, lambda cohort, rows: predictor.head.probe(features[rows]))
        with Scoreboard.open(run, [protocol], scoring) as board:
            board.add(protocol, OUTSIDE, entry, [fitted], inside=fixed.inside)
            transfer = describe_transfer(fixed, test_set, features, board.classes(), scoring)
            summary = {"cohorts": {OUTSIDE: describe_cohort(OUTSIDE, store)}, **leaks}
            summary["validation"] = transfer | {"preparation": preparation}
            board.write(summary, baseline=predictor.encoder)
        write_tables(run)
        save_labels(run, {OUTSIDE: store}, {protocol.name: protocol.task}, {protocol.name: protocol.renames})
        write_report(run)
    for verdict in transfer["verdicts"]:
        if verdict["status"] == "failed":
            warn(verdict["text"])
    return run


def run_validate(**arguments: Any) -> None:
    run = validate(**arguments)
    print(f"{text_answer(run)}\n{run.path / run.REPORT}")
