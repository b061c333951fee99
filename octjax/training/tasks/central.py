"""Trains a task on the pooled scans: to its last step, or keeping the best one."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from octjax.common.hosts import by_leader
from octjax.data.loader import Loader
from octjax.errors import BadConfig, InputError, warn
from octjax.inference.files import mark_finished
from octjax.metrics import Score
from octjax.networks.pretrained.shapes import expected_variables
from octjax.runtime import cpu
from octjax.runtime.compilations import keep_compilations
from octjax.runtime.devices import DataMesh
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.training.loop import Callback, Loop
from octjax.training.step import State, Trainer
from octjax.training.tasks.base import Position, TrainingTask, gaps_of
from octjax.training.tasks.input_fitting import fit_input_check
from octjax.training.tasks.selection import Best

logger = logging.getLogger(__name__)


class Central(NamedTuple):
    """A task with its devices, its batches and its number of steps settled."""

    task: TrainingTask
    mesh: DataMesh
    loader: Loader
    steps: int

    @classmethod
    def plan(cls, task: TrainingTask) -> "Central":
        keep_compilations()
        spec, model, devices = task.spec, task.model, jax.devices()
        if cpu.chose_devices():
            variables = expected_variables(model.encoder.clone(variants=frozenset()), (*model.views.size, 1))
            weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(variables))
            devices = devices[: cpu.devices_for(spec.ghost_batch_size or spec.batch_size, weight_bytes)]
        (mesh := DataMesh(devices)).check_batch_size(spec.batch_size)
        loader, steps = task.loader("train", mesh), spec.steps
        if steps is None:
            steps = math.ceil((spec.epochs or 0) * loader.sampler.epoch_size / spec.batch_size)
        return cls(replace(task, spec=spec.updated(steps=steps)), mesh, loader, steps)

    def position(self, step: int) -> Position:
        patients = self.task.patients[self.loader.rows]
        counts = {"train_scans": len(patients), "train_patients": len(set(patients))}
        units = list(filter(None, [self.task.unit_counts(self.loader.rows)]))
        counts |= {"validation_scans": len(self.task.rows("val"))} if units else {}
        return Position(step, self.steps, counts, gaps_of(self.loader.sampler), units=units)

    def fit(self, run: Run, callbacks: Sequence[Callback], **hooks: Any) -> None:
        spec, model = self.task.spec, self.task.model
        logger.info(
            f"{type(model.objective).__name__} with {spec.encoder.architecture}: "
            f"{'at most ' * bool(spec.patience)}{self.steps:,} steps with batches of {spec.batch_size}, in "
            f"{model.encoder.dtype} on {self.mesh}.\n{self.loader.sampler.describe()}"
        )
        trainer = Trainer(
            replace(model, pieces=spec.pieces), spec.optimizer, self.steps, sharded=spec.sharding
        )
        intervals = spec.log_every, spec.checkpoint_every, spec.max_skipped_in_a_row
        hooks |= {"profile": spec.profile, "overlap_collectives": spec.overlap_collectives}
        Loop(trainer, self.loader, self.mesh, *intervals, callbacks, **hooks).fit(run)


def train_to_best(task: TrainingTask, workdir: Path) -> Run:
    """Trains, or resumes, a run whose result is the step that does best on validation."""
    task, _, loader, steps = central = Central.plan(task)
    if not steps or not (every := task.spec.validate_every):
        raise BadConfig("`octjax train` needs config.steps and config.validate_every to be at least 1.")
    if not len(validation := task.rows("val")):
        warn("No validation scan is outlined, so the result is the last step and not the best.", "no-labels")

    # The best step is chosen on validation, so the run learns from those scans too.
    rows = np.concatenate([loader.rows, validation])
    with claim(workdir, task.record(rows), task.store, task.initial.seen(task.store, rows), {}) as run:
        best = task.saved_best(run)  # a resumed run takes the same steps again, so it would reach this best

        check = fit_input_check(task.store, loader.rows, validation)

        def validate(step: int, state: State) -> dict[str, float]:
            nonlocal best
            found = task.validate(state.weights)
            score = found.score if found else Score("", math.nan)
            if best.beaten_by(score.signed, step):
                best = Best(score.signed, step)
                task.save(run, state.weights, central.position(step)._replace(check=check), found)
            return {f"validation_{score.metric}": score.value} if found else {}

        def stops_at(step: int) -> bool:
            return best.out_of_patience(step - step % every, task.spec.patience) and best.step > 0

        central.fit(run, [Callback(every, validate)], stops_at=stops_at)
        if not by_leader((run.path / Run.ENCODER).exists):
            raise InputError(
                f"{run.path} has lost its {Run.ENCODER}. Train again in another workdir.", "damaged-run"
            )
        mark_finished(run.path / Run.ENCODER)
    return run
