"""Times octjax: the real rounds of `fit`, and the real `Loop` on the pooled scans. No checkpoint is timed."""

import tempfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from federating.job import Job, Stopwatch
from federating.study import build_simulation, images_per_round, lanes
from octjax.federation.core.loop import fit
from octjax.federation.core.server import ServerState
from octjax.federation.core.simulation import Simulation
from octjax.storage.run import Run
from octjax.training.loop import Callback, Loop
from octjax.training.step import State


class _Finished(Exception):
    """Leaves after the last round, before the model is written."""


def measure(job: Job) -> dict[str, Any]:
    if lanes(job) > 1:
        jax.config.update("jax_num_cpu_devices", lanes(job))
    simulation = build_simulation(job, jax.devices(job.platform)[: lanes(job)])
    stopwatch, train = Stopwatch(), _central if job.system == "central" else _federated
    with tempfile.TemporaryDirectory() as folder:
        loss = train(simulation, Run(Path(folder)), stopwatch)
    return stopwatch.result(images_per_round(simulation), loss)


def _central(simulation: Simulation, run: Run, stopwatch: Stopwatch) -> float:
    """A round is as many steps as all sites take in one. The loop waits for the device once in each."""
    window, steps = simulation.steps_before[1], simulation.steps_before[-1]

    def lap(step: int, state: State) -> dict[str, float]:
        stopwatch.lap()
        return {}

    Loop(
        replace(simulation.training.trainer, steps=steps),
        simulation.task.loader("train", simulation.transport.mesh),
        simulation.transport.mesh,
        log_every=window,
        checkpoint_every=steps,
        max_skipped_in_a_row=1,
        callbacks=[Callback(window, lap)],
    ).fit(run)
    return run.logged_rows()[-1]["loss"]


def _federated(simulation: Simulation, run: Run, stopwatch: Stopwatch) -> float:
    """From one round's end to the next, so what `fit` does between rounds is timed too."""
    losses = []

    class Timed(Simulation):
        def round(self, state: ServerState, *hooks: Any, **named: Any) -> Any:
            state, metrics = super().round(state, *hooks, **named)
            jax.block_until_ready(state)
            stopwatch.lap()
            if state.round == self.spec.rounds:
                losses.extend(metrics.sites[name].means["loss"] for name in self.shares)
                raise _Finished
            return state, metrics

    timed = Timed(*(getattr(simulation, field.name) for field in fields(simulation)))
    with suppress(_Finished):
        fit(timed, run, checkpoint_every=simulation.steps_before[-1])
    return float(np.average(losses, weights=list(simulation.shares.values())))
