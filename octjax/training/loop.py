"""A Python loop round one jitted, donated step. The host stays a few steps ahead of the devices."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from octjax.common.progress import progress
from octjax.data.loader import Loader
from octjax.errors import TrainingError, warn
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.training.checkpoints import Checkpoints
from octjax.training.diagnostics import CollapseWatch, contact_sheet
from octjax.training.learner import RawBatch
from octjax.training.log import Log
from octjax.training.memory import describe_memory, explaining_memory
from octjax.training.objectives.base import Metrics
from octjax.training.profiling import Profile
from octjax.training.step import Report, State, Trainer, finite_means
from octjax.training.stopping import Termination, exit_stopped

logger = logging.getLogger(__name__)

STEPS_AHEAD = 4
"""At 32, XLA's launches wait on the very threads that CPU devices need for a reduction, and all hang."""


@dataclass(frozen=True)
class Callback:
    """Called every so many steps and after the last. The scalars that it returns are logged."""

    every: int
    function: Callable[[int, State], dict[str, float]]


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    loader: Loader
    mesh: DataMesh
    log_every: int
    checkpoint_every: int
    max_skipped_in_a_row: int
    callbacks: Sequence[Callback] = ()
    on_checkpoint: Callable[[int, State], None] = lambda step, state: None
    stops_at: Callable[[int], bool] = lambda step: False
    """Asked after the callbacks: whether the run ends early at this step."""
    profile: bool = False
    overlap_collectives: bool = True

    def fit(self, run: Run) -> State:
        """Trains to the last step, from the run's newest checkpoint if any. SIGTERM saves and exits."""
        with (
            explaining_memory(),
            Termination(self.mesh) as termination,
            Checkpoints(run.path / Run.CHECKPOINTS) as checkpoints,
        ):
            state = self._start(checkpoints)
            start = int(state.step)
            if start:
                ended = self._ends_at(start)
                logger.info("This run is already finished." if ended else f"Resuming from step {start:,}.")
            with closing(Log(run, start)) as log, closing(Profile(run, self.profile)) as profile:
                if start == 0:
                    self._draw_pairs(state, log)
                if self._ends_at(start):
                    # A kill may have come between the checkpoint and this.
                    self.on_checkpoint(start, self._with_whole_weights(state))
                else:
                    state = self._train(state, log, checkpoints, termination, profile)
        if not self._ends_at(int(state.step)):
            exit_stopped(f"at step {int(state.step):,}")
        return state

    def _ends_at(self, step: int) -> bool:
        return step >= int(self.trainer.steps) or self.stops_at(step)

    def _start(self, checkpoints: Checkpoints) -> State:
        init = self.mesh.jit(lambda given, raw: self.trainer.starting_from(given[1]).init(given[0], raw))
        arguments = (np.uint32(self.loader.seed), self.trainer.model.start), self.loader.batch(0)
        if self.trainer.sharded != "none":
            layout = self.mesh.layout(init.eval_shape(*arguments), self.trainer.sharded)
            init = jax.jit(init, out_shardings=layout)
        return checkpoints.restore(init.eval_shape(*arguments)) or init(*arguments)

    def _with_whole_weights(self, state: State) -> State:
        """Callbacks validate and save the weights, for which every host needs all of them."""
        if self.trainer.sharded != "weights":
            return state
        return state.replace(weights=jax.device_put(state.weights, self.mesh.whole))

    def _draw_pairs(self, state: State, log: Log) -> None:
        augment = self.mesh.jit(lambda state, raw: self.trainer.augment(state, raw).views)
        views = augment(state.replace(weights=None, optimizer=None), self.loader.batch(0))
        log.pairs(contact_sheet(views, self.trainer.model.views))

    def _step(self, state: State, raw: RawBatch, fixed: dict[str, Any] | None) -> tuple[State, Report]:
        return self.trainer.starting_from(fixed).step(state, raw)

    def _train(
        self, state: State, log: Log, checkpoints: Checkpoints, termination: Termination, profile: Profile
    ) -> State:
        start, steps = int(state.step), int(self.trainer.steps)
        images_per_step = self.loader.sampler.batch_size * len(self.trainer.model.objective.view_rows)
        logger.info("Compiling the step.")
        fixed, variants = self.mesh.replicate(self.trainer.model.fixed), self.trainer.model.encoder.variants
        layout, overlap = self.mesh.layout(state, self.trainer.sharded), self.overlap_collectives
        jitted = self.mesh.jit(
            self._step, donate=True, variants=variants, more=1, layout=layout, overlap=overlap
        )
        train_step = jitted.lower(state, self.loader.batch(0), fixed).compile()
        logger.info(describe_memory(train_step))
        watch = CollapseWatch()
        unread: list[tuple[Metrics, jax.Array]] = []

        with self.loader.batches(start, steps) as batches, progress("Training", steps, start) as advance:
            since = time.perf_counter()
            for step, batch in enumerate(batches, start=start + 1):
                state, report = train_step(state, batch, fixed)
                unread.append((report.metrics, report.skipped_in_a_row))
                profile(report)
                jax.block_until_ready(unread[-STEPS_AHEAD - 1 : -STEPS_AHEAD])

                last, terminated = step == steps, termination.agreed()
                due = [callback for callback in self.callbacks if last or step % callback.every == 0]
                saving = last or terminated or step % self.checkpoint_every == 0
                if not (due or saving or step % self.log_every == 0):
                    continue

                row = self._read(step, jax.device_get(unread))
                row["images_per_second"] = len(unread) * images_per_step / (time.perf_counter() - since)
                since = time.perf_counter()
                row |= {"skipped": int(state.skipped), **watch(step, np.asarray(report.features))}
                for callback in due:
                    row |= callback.function(step, self._with_whole_weights(state))
                log.write(step, row)
                advance(len(unread), f"loss {row['loss']:.4g}  {row['images_per_second']:,.0f} images/s")
                unread.clear()
                stopping = bool(due) and self.stops_at(step)
                if saving or stopping:
                    checkpoints.save(step, state)
                    self.on_checkpoint(step, self._with_whole_weights(state))
                if stopping:
                    logger.info(f"Stopped early at step {step:,}.")
                if stopping or terminated:
                    break
        if not terminated:
            watch.finish()
        return state

    def _read(self, step: int, reports: list[tuple[Metrics, np.ndarray]]) -> dict[str, float]:
        """Each metric's mean over the finite steps up to `step`. Stops a run that keeps skipping."""
        first = step - len(reports) + 1
        skipped = {n: int(in_a_row) for n, (_, in_a_row) in enumerate(reports, first) if in_a_row}
        for number, in_a_row in skipped.items():
            if in_a_row >= self.max_skipped_in_a_row:
                raise TrainingError(
                    f"The loss or its gradient was not finite {in_a_row} times in a row, from step "
                    f"{number - in_a_row + 1} to step {number}. Start again with a lower learning rate, or "
                    "with --config.precision=float32.",
                    "not-finite",
                )
        if skipped:
            warn(f"Not finite, and so skipped: step {', '.join(map(str, skipped))}.", "not-finite")
        return finite_means(reports)
