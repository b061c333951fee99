"""Times octjax: `octjax` is the real loop from the store; `octjax-step` its update on ready-made views."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from octjax.data.loader import Loader
from octjax.runtime import cpu
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord
from octjax.training.config.reading import read_spec
from octjax.training.loop import STEPS_AHEAD, Callback, Loop
from octjax.training.objectives.base import Batch
from octjax.training.step import Report, State, Trainer
from octjax.training.tasks.pretraining import PretrainingTask
from throughput.cohort import scan_table
from throughput.job import Job, Stopwatch, Turns

READY_BATCHES = 4  # taken in turn, so that the views are not already in a cache


class _TimeIsUp(Exception):
    pass


def measure(job: Job) -> list[dict[str, Any]]:
    """A window of the loop, then one of the bare step, and so on. A peak of memory is the loop's alone."""
    turns, devices = Turns(job), default_devices(job.config["batch_size"])
    device = devices[0]
    trainer, loader, mesh = build(job.config, job.images(), devices)
    whole, bare, peaks, bare_losses = Stopwatch(job), Stopwatch(job), [], []
    windows: Iterator[float] | None = None

    def take_turns(step: int, state: State) -> dict[str, float]:
        nonlocal windows
        last = whole.lap()
        peaks.append((device.memory_stats() or {}).get("peak_bytes_in_use"))
        bare.resume()
        windows = windows or _bare_windows(trainer, loader, mesh, state, job.window_steps)
        bare_losses.append(next(windows))
        bare.lap()
        if last:
            raise _TimeIsUp
        turns.next()
        whole.resume()
        return {}

    loss = _whole_loop(trainer, loader, mesh, Callback(job.window_steps, take_turns))
    return [
        whole.result(loss)
        | {
            "peak_memory_bytes": peaks[0],
            "devices": len(devices),
            "variants": sorted(trainer.model.encoder.variants),
        },
        bare.result(bare_losses[-1]),
    ]


def default_devices(batch_size: int, weight_bytes: int = 1) -> list[Any]:
    """What the peers have: one accelerator, or all cores, used as the command line uses them."""
    cpu.set_up()
    return jax.devices()[: cpu.devices_for(batch_size, weight_bytes) if cpu.chose_devices() else 1]


def build(
    settings: dict[str, Any], images: np.ndarray, devices: list[Any]
) -> tuple[Trainer, Loader, DataMesh]:
    """The parts that `octjax.pretrain` joins, over the generated cohort."""
    spec, mesh = read_spec(ConfigDict(settings), "pretrain"), DataMesh(devices)
    store = Store(Path("generated"), scan_table(spec.batch_size), images, None, None, StoreRecord())
    task = PretrainingTask.plan(spec, store)
    return (
        Trainer(task.model, spec.optimizer, spec.steps, sharded=spec.sharding),
        task.loader("train", mesh),
        mesh,
    )


def _whole_loop(trainer: Trainer, loader: Loader, mesh: DataMesh, callback: Callback) -> float:
    """Logs once a window, which is when the loop waits for the device. No checkpoint falls due."""
    loop = Loop(
        trainer,
        loader,
        mesh,
        log_every=callback.every,
        checkpoint_every=trainer.steps,
        max_skipped_in_a_row=1,
        callbacks=[callback],
    )
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder))
        with suppress(_TimeIsUp):
            loop.fit(run)
        return run.logged_rows()[-1]["loss"]


def _bare_windows(
    trainer: Trainer, loader: Loader, mesh: DataMesh, state: State, steps: int
) -> Iterator[float]:
    """Trains a copy of the state, and yields the loss after each window."""

    @mesh.jit
    def prepare(state: State, raw: dict[str, Any]) -> dict[str, Any]:
        return {"columns": raw["columns"], "views": trainer.augment(state, raw).views}

    def update(state: State, ready: dict[str, Any]) -> tuple[State, Report]:
        return trainer.update(state, Batch(trainer.model.rule, ready["columns"], {}, ready["views"]))

    state = mesh.replicate(jax.tree.map(np.array, state))
    made = jax.device_put([prepare(state, loader.batch(n)) for n in range(READY_BATCHES)], mesh.split)
    state = jax.device_put(state, layout := mesh.layout(state, trainer.sharded))
    step = mesh.jit(update, donate=True, variants=trainer.model.encoder.variants, layout=layout, overlap=True)
    step = step.lower(state, made[0]).compile()
    batches = itertools.cycle(made)
    while True:
        reports = []
        for ready in itertools.islice(batches, steps):
            state, report = step(state, ready)
            reports.append(report.skipped_in_a_row)
            jax.block_until_ready(reports[-STEPS_AHEAD - 1 : -STEPS_AHEAD])
        yield float(report.metrics["loss"])  # waits for the device
