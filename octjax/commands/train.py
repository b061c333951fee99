"""`octjax train`: fine-tunes an encoder on a label, or trains one from scratch."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from octjax.common.files import Location
from octjax.common.hosts import leader_only
from octjax.common.wording import counted
from octjax.evaluation.probes.monitor import monitor_for
from octjax.evaluation.scoring import segmentation
from octjax.federation.core.loop import fit
from octjax.federation.core.simulation import plan_simulation, warn_of_idle_devices
from octjax.reporting.page import write_report
from octjax.reporting.segmentation_pages import write_overlays
from octjax.reporting.text import text_answer
from octjax.runtime.compilations import keep_compilations
from octjax.runtime.devices import DataMesh
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.training.config.resuming import spec_for
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.central import train_to_best
from octjax.training.tasks.planning import plan_task, with_codes, with_unit

logger = logging.getLogger(__name__)


def train(
    config: ConfigDict | str,
    store: Store | Location,
    workdir: Location,
    *,
    label: str = "",
    codes: str | Sequence[str] = (),
    unit: str = "",
    pooling: str = "",
) -> Run:
    """Trains or fine-tunes an encoder on a label, or a U-Net on surfaces or masks.

    It trains an encoder with a linear head, and keeps the step that does best on validation. To fine-tune,
    add `--config.start_from=ENCODER`. With the config layer_surfaces, segmentation or vessel_unet, it trains
    a U-Net on the store's surfaces or masks instead, and scores the test patients.

    Args:
        unit (--unit {scan,visit,eye,patient}): What gets one answer. By default, it is the config's `unit`.
        pooling (--pooling {attention,max,mean,features}): How a unit's slices give that answer.

    Returns:
        The run.
    """
    spec = with_codes(spec_for(Path(workdir), config, "train"), label, codes, Path(workdir))
    task = plan_task(with_unit(spec, unit, pooling), open_store(store), label)
    if spec.sums_gradients:
        keep_compilations()
        return simulate_sites(task, DataMesh(), Path(workdir), {}, pooled=True)
    run = train_to_best(task, Path(workdir))
    task.add_reference(run, task.rows("train"), task.rows("val"))
    if task.spec.kind == "segmentation":
        score_test_patients(run, task.store)
    return run


def simulate_sites(
    task: TrainingTask, mesh: DataMesh, workdir: Path, own: Mapping[str, object], pooled: bool = False
) -> Run:
    """Runs the task's rounds. `own` has a user's own objects. With `pooled`, one site has all the scans."""
    simulation = plan_simulation(task, mesh, pooled)
    task, model, rows = simulation.task, simulation.task.model, simulation.learnt_from
    spec, store, monitor = task.spec, task.store, monitor_for(task)
    record, seen = task.record(rows) | simulation.record(), task.initial.seen(store, rows)
    with claim(workdir, record, store, seen, own) as run:
        algorithm = "clipped gradients" if spec.sums_gradients else simulation.rules.algorithm
        logger.info(
            f"{type(model.objective).__name__} with {model.encoder.architecture}: {spec.rounds:,} rounds of "
            f"{algorithm}, in {model.encoder.dtype} on {mesh}."
        )
        for client in simulation.clients:
            steps = simulation.steps[client.name]
            logger.info(f"Site {client.name}, {counted(steps, 'step')} a round. {client.sampler.describe()}")
        simulation.warn_of_unvalidated()
        warn_of_idle_devices(mesh, len(simulation.chosen(0)), "A round")
        fit(simulation, run, spec.checkpoint_every, monitor=monitor, profile=spec.profile)
    train = np.concatenate([client.train for client in simulation.clients])
    task.add_reference(run, train, np.setdiff1d(rows, train))
    if spec.kind == "segmentation":
        score_test_patients(run, store)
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
