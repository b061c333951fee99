"""The one training step, compiled once for each device and shared by all the clients of a process."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from threading import Lock, Semaphore
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array

from octjax.data.loader import Loader
from octjax.federation.core.messages import ClientConfig, SiteDescription
from octjax.federation.core.server import ClientState
from octjax.federation.core.sharing import unite, without
from octjax.runtime import cpu
from octjax.runtime.variants import compiler_options
from octjax.training.diagnostics import contact_sheet
from octjax.training.learner import RawBatch
from octjax.training.memory import describe_memory, step_bytes
from octjax.training.objectives.base import Weights
from octjax.training.step import Report, State, Trainer, seed_keys
from octjax.training.tasks.base import TrainingTask

logger = logging.getLogger(__name__)


class LocalTraining:
    """A site's number of steps is an argument of the step, so sites of any size share it."""

    def __init__(self, task: TrainingTask) -> None:
        model = replace(task.model, pieces=task.spec.pieces)
        self.trainer = trainer = Trainer(model, task.spec.optimizer, steps=0)
        self._init = jax.jit(lambda seed, start, raw: trainer.starting_from(start).init(seed, raw).weights)
        self._views = jax.jit(lambda key, raw: trainer.model.augment(jax.random.fold_in(key, 0), raw).views)
        self._begin = jax.jit(self._first_step_state)
        options = compiler_options(trainer.model.encoder.variants)
        self._step = jax.jit(self._one_step, donate_argnums=0, compiler_options=options)
        self._devices: set[Any] = set()
        self._lock = Lock()
        self._room: Semaphore | None = None

    def steps(
        self, loader: Loader, shared: Weights, kept: Weights, optimizer: Any, config: ClientConfig
    ) -> Iterator[tuple[State, Report]]:
        """Yields each step of one round. A state's memory is reused by the next."""
        device, start = loader.sharding, config.round * config.steps
        state = self._begin(
            shared, *jax.device_put((kept, optimizer), device), np.uint32(loader.seed), np.int32(start)
        )
        steps = jax.device_put(np.int32(config.rounds * config.steps), device)
        proximal_term = (jax.device_put(config.mu, device), shared.params) if config.mu else None
        given = steps, proximal_term, jax.device_put(self.trainer.model.fixed, device)
        with loader.batches(start, start + config.steps) as batches:
            for batch in batches:
                if device not in self._devices:
                    self._measure(device, self._step.lower(state, batch, *given).compile())
                with self._room or nullcontext():
                    state, report = self._step(state, batch, *given)
                    jax.block_until_ready(report if self._room else ())
                yield state, report

    def _measure(self, device: Any, compiled: jax.stages.Compiled) -> None:
        """CPU devices share one memory, so only as many sites step at once as fit in half of it."""
        with self._lock:
            if not self._devices:
                logger.info(describe_memory(compiled))
                fitting = max(cpu.memory_bytes() // (2 * (step_bytes(compiled) or 1)), 1)
                if jax.default_backend() == "cpu" and fitting < jax.local_device_count():
                    logger.info(f"The memory has room for {fitting} of those at a time.")
                    self._room = Semaphore(fitting)
            self._devices.add(device)

    def first_weights(self, seed: int, site: SiteDescription) -> Weights:
        """Returns those of a central run with this seed. Only the shapes of a site's batch matter."""
        zeros = {path: np.zeros(shape, dtype) for path, (dtype, shape) in site.batch.items()}
        raw = {"columns": {}} | unflatten_dict(zeros, sep="/")
        return self._init(np.uint32(seed), self.trainer.model.start, raw)

    def first_state(self, weights: Weights, shared: Weights, keep_optimizer: bool) -> ClientState:
        optimizer = self.trainer.optimizer.direction().init(weights.params) if keep_optimizer else None
        return jax.device_get(ClientState(without(weights, shared), optimizer, np.zeros((), np.int32)))

    def first_views(self, loader: Loader) -> np.ndarray:
        made = self._views(seed_keys(np.uint32(loader.seed))[1], loader.batch(0))
        return contact_sheet(made, self.trainer.model.views)

    def _first_step_state(
        self, shared: Weights, kept: Weights, optimizer: Any, seed: Array, step: Array
    ) -> State:
        weights, zero = unite(shared, kept), jnp.zeros_like(step)
        fresh = self.trainer.optimizer.direction().init(weights.params)
        state = State(step, zero, zero, seed_keys(seed)[1], weights, optimizer or fresh)
        return jax.tree.map(jnp.copy, state)  # the step will take its memory

    def _one_step(
        self, state: State, raw: RawBatch, steps: Array, proximal: Any, fixed: Any
    ) -> tuple[State, Report]:
        trainer = replace(self.trainer.starting_from(fixed), steps=steps, proximal_term=proximal)
        return trainer.step(state, raw)
