"""Times octjax: `octjax` is the real loop from the store; `octjax-step` its update on ready-made views."""

import itertools
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from octjax.data.loader import Loader
from octjax.data.store import Store
from octjax.objectives.base import Batch
from octjax.training.devices import DataMesh, activation_dtype
from octjax.training.loop import Callback, Loop
from octjax.training.run import Run
from octjax.training.step import Optimizer, Report, State, Trainer
from octjax.workflows.lessons import ObjectiveLesson
from octjax.workflows.pretrain import build_model
from throughput.cohort import scan_table
from throughput.job import Job, Stopwatch

READY_BATCHES = 4  # taken in turn, so that the views are not already in a cache


class _TimeIsUp(Exception):
    pass


def measure(job: Job) -> dict[str, Any]:
    device = jax.devices(job.platform)[0]  # one, as the peers have
    trainer, loader, mesh = build(job.config, job.images(), [device])
    stopwatch = Stopwatch(job)
    train = {"octjax": _whole_loop, "octjax-step": _bare_step}[job.system]
    loss = train(trainer, loader, mesh, job.window_steps, stopwatch)
    peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return stopwatch.result(loss) | {"peak_memory_bytes": peak_bytes}


def build(
    settings: dict[str, Any], images: np.ndarray, devices: list[Any]
) -> tuple[Trainer, Loader, DataMesh]:
    """The parts that `octjax.pretrain` joins, over the generated cohort."""
    config, mesh = ConfigDict(settings), DataMesh(devices)
    model = build_model(config, activation_dtype(config.precision))
    store = Store(Path("generated"), scan_table(config.batch_size), images, None, None, {})
    loader = ObjectiveLesson(config, store, model).loader("train", mesh)
    return Trainer(model, Optimizer(**config.optimizer), config.steps), loader, mesh


def _whole_loop(trainer: Trainer, loader: Loader, mesh: DataMesh, window: int, stopwatch: Stopwatch) -> float:
    """Logs once a window, which is when the loop waits for the device. No checkpoint falls due."""

    def lap(step: int, state: State) -> dict[str, float]:
        if stopwatch.lap():
            raise _TimeIsUp
        return {}

    loop = Loop(
        trainer,
        loader,
        mesh,
        log_every=window,
        checkpoint_every=trainer.steps,
        max_skipped_in_a_row=1,
        callbacks=[Callback(window, lap)],
    )
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder))
        with suppress(_TimeIsUp):
            loop.fit(run)
        return run.logged_rows()[-1]["loss"]


def _bare_step(trainer: Trainer, loader: Loader, mesh: DataMesh, window: int, stopwatch: Stopwatch) -> float:
    def prepare(state: State, raw: dict[str, Any]) -> dict[str, Any]:
        return {"columns": raw["columns"], "views": trainer.augment(state, raw).views}

    def update(state: State, ready: dict[str, Any]) -> tuple[State, Report]:
        return trainer.update(state, Batch(trainer.model.rule, ready["columns"], {}, ready["views"]))

    state = mesh.jit(trainer.init)(np.uint32(loader.seed), loader.batch(0))
    made = [mesh.jit(prepare)(state, loader.batch(number)) for number in range(READY_BATCHES)]
    made = jax.device_put(made, mesh.split)
    step = mesh.jit(update, donate=True).lower(state, made[0]).compile()
    batches = itertools.cycle(made)
    while True:
        for ready in itertools.islice(batches, window):
            state, report = step(state, ready)
        loss = float(report.metrics["loss"])  # waits for the device
        if stopwatch.lap():
            return loss
