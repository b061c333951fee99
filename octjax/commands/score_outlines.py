"""Tests a model of surfaces or masks: on its own test patients after training, or in `octjax validate`."""

import logging
from pathlib import Path
from typing import Any

from octjax.common.hosts import leader_only
from octjax.evaluation.leakage.checks import TestPatients, check_leakage
from octjax.evaluation.scoring import segmentation
from octjax.evaluation.scoring.options import Scoring
from octjax.inference.load import load_model
from octjax.reporting.page import write_report
from octjax.reporting.segmentation_pages import write_overlays
from octjax.reporting.text import text_answer
from octjax.storage.learnt_from import identities
from octjax.storage.overlap import SharedIds
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store

logger = logging.getLogger(__name__)


@leader_only
def score_test_patients(run: Run, store: Store) -> None:
    write_overlays(run, segmentation.score_test_patients(run, store))
    if (run.path / Run.RESULTS).exists():
        write_report(run)
        logger.info(text_answer(run))


def validate_outlines(
    model: Any,
    store: Store,
    workdir: Path,
    label: str,
    scoring: Scoring,
    precision: str,
    allow_overlap: bool,
    shared_ids: SharedIds,
) -> Run:
    model = load_model(model, precision=precision)
    cohort, rows = segmentation.rows_to_test(model, store, label, allow_overlap)
    tested = TestPatients(store, rows, cohort, allow_overlap, shared_ids)
    leakage = check_leakage("The model", model.runs, model.provenance.unknown_past, tested)
    differs = model.warn_of_preparation(store)
    record: dict[str, Any] = {"kind": "validation", "method": "validation", "model": model.fingerprint}
    record |= {"outlines": model.task_name, "resamples": scoring.resamples, "seed": scoring.seed}
    record |= {"precision": precision, "allow_overlap": allow_overlap, "shared_ids": shared_ids}
    with claim(workdir, record, store, identities(store, []), {}) as run:
        write_overlays(
            run, segmentation.score_segmentation(model, store, cohort, rows, scoring, run, leakage, differs)
        )
        write_report(run)
    return run
