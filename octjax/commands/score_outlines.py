"""Tests a model of surfaces or masks: on its own test patients after training, or in `octjax validate`."""

import logging

from octjax.common.hosts import leader_only
from octjax.evaluation.scoring import segmentation
from octjax.reporting.page import write_report
from octjax.reporting.segmentation_pages import write_overlays
from octjax.reporting.text import text_answer
from octjax.storage.run import Run
from octjax.storage.store import Store

logger = logging.getLogger(__name__)


@leader_only
def score_test_patients(run: Run, store: Store) -> None:
    write_overlays(run, segmentation.score_test_patients(run, store))
    if (run.path / Run.RESULTS).exists():
        write_report(run)
        logger.info(text_answer(run))
