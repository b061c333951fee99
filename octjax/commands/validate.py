"""`octjax validate`: a fixed model, tested on every scan of an outside store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from octjax.common.files import Location
from octjax.common.hosts import check_one_host
from octjax.evaluation.leakage.checks import TestPatients, check_leakage
from octjax.evaluation.scoring.options import Scoring, as_names
from octjax.evaluation.scoring.renaming import parse_renames
from octjax.evaluation.validation import Truth, add_input_checks, plan_test
from octjax.inference.load import load_model
from octjax.reporting.page import write_report
from octjax.reporting.segmentation_pages import write_overlays
from octjax.reporting.text import text_answer, write_tables
from octjax.runtime.compilations import keep_compilations
from octjax.storage.learnt_from import identities
from octjax.storage.overlap import SharedIds
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store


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
    unit: str | None = None,
    pooling: str | None = None,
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
        unit (--unit {scan,visit,eye,patient}): What gets one result. By default, it is the model's own.
        pooling (--pooling {mean,max}): How the outputs of a model of single scans are pooled for a `--unit`.
            By default, it is the mean. A model of a unit has its own pooling.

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
    scoring = Scoring(resamples, seed, subgroups=as_names(subgroup))
    keep_compilations()
    fixed = load_model(model, encoder, task, label, precision)
    fixed.check_flags(
        {"--rename-class": renames, "--grades": grades, "--codes": codes, "--config.outcome": outcome}
        | {"--subgroup": subgroup, "--unit": unit not in (None, "scan")}
        | {"--pooling": pooling not in (None, "mean")}
    )
    truth = Truth(label, outcome or {}, renames, grades, codes, unit, pooling)
    test = plan_test(fixed, store, truth, scoring, allow_overlap)
    tested = TestPatients(store, test.rows, test.cohort, allow_overlap, shared_ids)
    leakage = check_leakage(fixed.name, fixed.runs, fixed.provenance.unknown_past, tested)
    preparation = fixed.warn_of_preparation(store)

    record = {"kind": "validation", "method": "validation", "model": fixed.fingerprint} | test.record
    record |= {"precision": precision, "allow_overlap": allow_overlap, "shared_ids": shared_ids}
    with claim(Path(workdir), record, store, identities(store, []), {}) as run:
        write_overlays(run, test.write(run, leakage, preparation))
        if fixed.takes_scans:
            add_input_checks(fixed, store, test.rows, run)
        write_tables(run)
        write_report(run)
    return run


def run_validate(**arguments: Any) -> None:
    run = validate(**arguments)
    print(f"{text_answer(run)}\n{run.path / run.REPORT}")
