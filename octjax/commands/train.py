"""`octjax train`: fine-tunes an encoder on a label, or trains one from scratch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from octjax.common.files import Location
from octjax.common.hosts import leader_only
from octjax.evaluation.scoring import segmentation
from octjax.reporting.page import write_report
from octjax.reporting.segmentation_pages import write_overlays
from octjax.reporting.text import text_answer
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.training.config.resuming import spec_for
from octjax.training.tasks.central import train_to_best
from octjax.training.tasks.planning import plan_task, with_codes

logger = logging.getLogger(__name__)


def train(
    config: ConfigDict | str,
    store: Store | Location,
    workdir: Location,
    *,
    label: str = "",
    codes: str | Sequence[str] = (),
) -> Run:
    """Trains or fine-tunes an encoder on a label, or a U-Net on surfaces or masks.

    It trains an encoder with a linear head, and keeps the step that does best on validation. To fine-tune,
    add `--config.start_from=ENCODER`. With the config layer_surfaces, segmentation or vessel_unet, it trains
    a U-Net on the store's surfaces or masks instead, and scores the test patients.

    Returns:
        The run.
    """
    spec = with_codes(spec_for(Path(workdir), config, "train"), label, codes, Path(workdir))
    task = plan_task(spec, open_store(store), label)
    run = train_to_best(task, Path(workdir))
    task.add_reference(run, task.rows("train"), task.rows("val"))
    if task.spec.kind == "segmentation":
        score_test_patients(run, task.store)
    return run


@leader_only
def score_test_patients(run: Run, store: Store) -> None:
    """Adds results, overlays and a report to a U-Net's finished run, if any test scan is graded."""
    write_overlays(run, segmentation.score_test_patients(run, store))
    if (run.path / Run.RESULTS).exists():
        write_report(run)
        logger.info(text_answer(run))


def run_train(**arguments: Any) -> None:
    print(train(**arguments).path)
