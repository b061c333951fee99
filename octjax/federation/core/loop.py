"""Runs a federation's rounds into a run's folder: the log, checkpoints, and the model that results."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import jax
import numpy as np
from flax import struct

from octjax.common.hosts import gather, leads
from octjax.common.progress import progress
from octjax.errors import TrainingError, some, warn
from octjax.federation.core.federation import Federation
from octjax.federation.core.server import Abandoned, Hooks, RoundMetrics, ServerState
from octjax.storage.run import Run
from octjax.training.checkpoints import Checkpoints
from octjax.training.diagnostics import CollapseWatch
from octjax.training.log import Log
from octjax.training.memory import explaining_memory
from octjax.training.objectives.base import Weights
from octjax.training.profiling import Profile
from octjax.training.stopping import Termination, exit_stopped
from octjax.training.tasks.base import Validation
from octjax.training.tasks.selection import Best

logger = logging.getLogger(__name__)


class Saved(struct.PyTreeNode):
    """Checkpoints store these fields by name."""

    standing: ServerState
    best: Weights | None  # the model of the best round so far, where that is the result
    best_merit: np.ndarray  # its score, signed so that more is better
    wasted_steps: np.ndarray  # of the latest rounds in a row in which no site's training was finite


def fit(
    federation: Federation,
    run: Run,
    checkpoint_every: int,
    description: str = "Training",
    monitor: Callable[[Weights], dict[str, float]] | None = None,
    profile: bool = False,
    only_last_model: bool = False,
) -> Weights:
    """Takes the rounds that the run still lacks, and returns its model.

    A step is any site's. A round is saved and monitored if it passes a multiple of `checkpoint_every`.
    With `only_last_model`, earlier rounds save only checkpoints, so the sites calibrate only once.
    SIGTERM gives up the round under way, saves the one before, and exits.
    """
    federation, checkpoint_every, only_last_model = federation.saving_in(
        run, checkpoint_every, only_last_model
    )
    rounds, before, watch = federation.spec.rounds, federation.steps_before, CollapseWatch()
    with ExitStack() as stack:
        stack.enter_context(explaining_memory())
        termination = stack.enter_context(Termination(federation.transport.mesh))
        checkpoints = stack.enter_context(Checkpoints(run.path / Run.CHECKPOINTS))
        saved = _start(federation, checkpoints)
        if written := int(saved.standing.round):
            finished = written >= rounds
            logger.info("This run is already finished." if finished else f"Resuming after round {written}.")
        log = stack.enter_context(closing(Log(run, before[written])))
        trace = stack.enter_context(closing(Profile(run, profile)))
        advance = stack.enter_context(progress(description, before[-1], before[written]))
        if not written and leads():
            federation.draw_pairs(log)

        def stepped() -> None:
            advance()
            trace()

        def save(with_model: bool) -> None:
            step = before[int(saved.standing.round)]
            if with_model:  # It comes first, so that a run whose last checkpoint exists has its model too.
                federation.save(run, result, step, found)
            checkpoints.save(step, saved)

        hooks = Hooks(stepped, lambda: termination.requested)
        result, found = saved.best or federation.model(saved.standing), None
        for number in range(written + 1, rounds + 1):
            advance(0, f"round {number}/{rounds}")
            step = before[number]
            saving = number == rounds or step // checkpoint_every > before[number - 1] // checkpoint_every
            with_model = number == rounds or (saving and not only_last_model)
            try:
                saved, model, validated, row = _take_round(federation, saved, hooks, with_model)
            except Abandoned:
                if number - 1 > written:
                    save(not only_last_model)
                break
            result = saved.best or model
            found = validated if with_model and result is model else None
            watch.check(step, row, examples=federation.spec.batch_size)
            log.write(step, row | (monitor(model) if monitor and saving else {}))
            if saving:
                save(with_model)
                written = number
    if any(gather(termination.requested)):  # even after the last round, as a study would start its next model
        exit_stopped(f"after round {saved.standing.round}")
    watch.finish()
    return result


def _start(federation: Federation, checkpoints: Checkpoints) -> Saved:
    state = federation.init()
    keeps_best = federation.rules.result == "best" and federation.validating
    best = federation.model(state) if keeps_best else None
    fresh = Saved(state, best, np.array(-np.inf, np.float32), np.zeros((), np.int32))
    return checkpoints.restore(fresh) or fresh


def _take_round(
    federation: Federation, saved: Saved, hooks: Hooks, saving: bool
) -> tuple[Saved, Weights, Validation | None, dict[str, float]]:
    """Returns the next state, the round's model, what validation made of that, and the log's row."""
    since, task = time.perf_counter(), federation.task
    state, (metrics, means) = federation.round(saved.standing, hooks)
    number, steps = int(state.round), sum(federation.steps[name] for name in metrics)
    wasted = 0 if any(site.finite for site in metrics.values()) else saved.wasted_steps + steps
    if wasted >= federation.spec.max_skipped_in_a_row:
        raise TrainingError(
            f"In round {number}, no site's training stayed finite ({', '.join(metrics)}). Start again with a "
            "lower learning rate, or with --config.precision=float32.",
            "not-finite",
        )
    saved = saved.replace(standing=state, wasted_steps=np.array(wasted, np.int32))
    row = {"round": number} | _summarise(number, RoundMetrics(metrics, means))
    row |= {f"site/{name}/left_out": 1 for name in federation.chosen(number - 1) if name not in metrics}
    model = jax.block_until_ready(federation.model(state))

    images = steps * task.spec.batch_size * len(task.model.objective.view_rows)
    if not task.spec.sums_gradients:
        row["images_per_second"] = images / (time.perf_counter() - since)
    shared_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state.server[0]))
    row["bytes_sent"] = number * len(metrics) * 2 * shared_bytes  # so far, there and back

    if saved.best and saved.best_merit == -np.inf:  # Until a round has a score, the last one is the result.
        saved = saved.replace(best=model)
    if found := federation.validate(model, saving, number):
        row |= {f"validation_{found.score.metric}": found.score.value, **(found.figures or {})}
        score = np.array(found.score.signed, np.float32)
        if saved.best and Best(saved.best_merit).beaten_by(score, number):
            saved = saved.replace(best=model, best_merit=score)
    return saved, model, found, row


def _summarise(number: int, found: RoundMetrics) -> dict[str, float]:
    """Returns the round's means, and each site's own figures. Under masks, its losses and score are NaN."""
    metrics, row = found.sites, dict.fromkeys(["loss", "feature_spread", "effective_rank"], np.nan)
    row |= dict(sorted(found.means.items()))
    if number == 1 and (silent := [name for name, site in metrics.items() if "loss" not in site.means]):
        warn(f"No loss came from {some(silent)}, as a round there covers too few patients.", "withheld")
    row["skipped"] = sum(site.skipped for site in metrics.values())
    for name, site in metrics.items():
        if not site.finite:
            warn(
                f"Site {name}'s training was not finite in round {number}, so it is left out of that round.",
                "not-finite",
            )
        elif site.skipped:
            warn(
                f"Site {name} skipped {site.skipped:,} steps that were not finite in round {number}.",
                "not-finite",
            )
        figures = {
            "loss": site.means.get("loss", np.nan),
            "left_out": int(not site.finite),
            "sent_step": site.sent_step,
        }
        figures |= {f"validation_{site.score.metric}": site.score.value} if site.score else {}
        row |= {f"site/{name}/{key}": value for key, value in figures.items()}
    return row
