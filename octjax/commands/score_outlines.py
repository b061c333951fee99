"""Tests a model of surfaces or masks: on its own test patients after training, or in `octjax validate`."""

import logging
from pathlib import Path
from typing import Any, cast

from octjax.common.files import Location, local_path
from octjax.common.hosts import leader_only
from octjax.errors import InputError
from octjax.evaluation.model_loading import warn_of_preparation
from octjax.evaluation.probes.protocol import INSIDE, OUTSIDE
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.outline_results import Tested
from octjax.evaluation.scoring.validation import overlap_verdicts
from octjax.inference.load import load_model
from octjax.inference.outliner import Outliner
from octjax.reporting.outline_page import outline_answer
from octjax.reporting.outline_pictures import write_overlays
from octjax.reporting.page import write_report
from octjax.storage.learnt_from import identities
from octjax.storage.overlap import SharedIds, Verdict
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.tasks.subsets import Rows

logger = logging.getLogger(__name__)

RESAMPLES = 2_000
_THE_MODEL = "The model"


@leader_only
def score_test_patients(run: Run, store: Store) -> None:
    """Adds results and overlays to a finished run, if any of its store's test scans are outlined."""
    outliner = cast(Outliner, load_model(run))
    if not len(rows := outliner.target.rows(store, "test")):
        logger.info("No test scan is outlined, so there are no results. `octjax validate` tests on others.")
        return
    unknown_past = outliner.facts.get("unknown_past", False)
    verdicts = overlap_verdicts(
        _THE_MODEL, [run], unknown_past, store, rows, True, "unknown", "the test patients"
    )
    _write(run, outliner, store, rows, INSIDE, verdicts, Scoring(RESAMPLES, 0))
    logger.info(outline_answer(run))


def validate_outlines(
    model: Location,
    store: Store,
    workdir: Path,
    label: str,
    scoring: Scoring,
    precision: str,
    allow_overlap: bool,
    shared_ids: SharedIds,
) -> Run:
    """Scores every outlined scan or, in the store that a run learnt from, those of the test patients."""
    path, outliner = local_path(model), cast(Outliner, load_model(model, precision=precision))
    outlines, runs = outliner.outlines, [Run(path)] if path.is_dir() else []
    if label not in ("", outlines.array, outlines.role):
        raise InputError(f"This model is scored on the store's {outlines.array}. Leave out --label.")
    outlines.check(store, "the model")
    own = any(run.info.store.fingerprint == store.fingerprint for run in runs)
    if own := own and not allow_overlap:
        logger.info("The model learnt from this store, so only its test patients are scored.")
    if not len(rows := outlines.rows(store, "test" if own else None)):
        raise InputError(f"No {'test ' * own}scan of {store.path} has {outlines.array} to score against.")
    past = outliner.facts.get("unknown_past", False)
    verdicts = overlap_verdicts(_THE_MODEL, runs, past, store, rows, allow_overlap, shared_ids)
    differs = warn_of_preparation(outliner.preparation, store)

    weights = outliner.fingerprint
    record: dict[str, Any] = {"kind": "validation", "method": "validation", "model": weights}
    record |= {"outlines": outlines.method, "resamples": scoring.resamples, "seed": scoring.seed}
    record |= {"precision": precision, "allow_overlap": allow_overlap, "shared_ids": shared_ids}
    with claim(workdir, record, store, identities(store, []), {}) as run:
        _write(run, outliner, store, rows, INSIDE if own else OUTSIDE, verdicts, scoring, differs)
    return run


def _write(
    run: Run,
    outliner: Outliner,
    store: Store,
    rows: Rows,
    cohort: str,
    verdicts: list[Verdict],
    scoring: Scoring,
    caution: str = "",
) -> None:
    tested = Tested.on(outliner, store, rows)
    tested.write(run, cohort, verdicts, scoring, caution)
    write_overlays(tested, run.path)
    write_report(run)
