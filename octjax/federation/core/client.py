"""A client: one site's scans, random numbers and state. It answers `describe`, `fit` and `evaluate`."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np
import optax
from flax import struct

from octjax.data.loader import Loader
from octjax.data.sampling import Sampler
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.messages import (
    ClientMetrics,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    SiteDescription,
)
from octjax.federation.core.sharing import only, without
from octjax.metrics import Score
from octjax.training.diagnostics import feature_health
from octjax.training.objectives.base import Weights
from octjax.training.step import finite_means
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows


class ClientState(struct.PyTreeNode):
    """What a site keeps between rounds, on the host. Checkpoints store these fields by name."""

    weights: Weights  # those that are not shared
    optimizer: optax.OptState | None  # None where each round starts a fresh one
    rounds: np.ndarray  # in which its update was used


@dataclass(eq=False)
class Client:
    name: str
    seed: int
    training: LocalTraining
    arrays: Mapping[str, np.ndarray]
    train: Rows
    sampler: Sampler
    validation: Rows
    evaluate_fn: Callable[[Weights], Score] | None
    state: ClientState | None = None

    @classmethod
    def open(
        cls,
        name: str,
        task: TrainingTask,
        training: LocalTraining,
        seed: int,
        held: np.ndarray | None = None,
        validate: bool = True,
    ) -> "Client":
        """Takes the task's whole store, or the scans for which `held` is true. `seed` is the run's."""
        # From the site's name, so that its batches and views do not depend on which other sites there are.
        seed = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:4]) >> 1
        train, validation = held_rows(task, np.ones(len(task.store), bool) if held is None else held)
        evaluate_fn = task.evaluate_fn(validation, seed) if validate and len(validation) else None
        validation = validation if evaluate_fn else validation[:0]
        return cls(name, seed, training, task.arrays, train, task.sampler(train), validation, evaluate_fn)

    def describe(self) -> SiteDescription:
        sizes = int(self.sampler.epoch_size), self.sampler.batch_size
        return SiteDescription(self.name, len(self.train), *sizes)

    def fit(self, message: FitIns, on_step: Callable[[], None] = lambda: None) -> FitRes:
        """Trains on the device of the weights. Schedules, batches and views go on from earlier rounds."""
        shared, config = jax.device_put(message.weights), message.config
        if self.state is None:
            self.state = self.first_state(self.first_weights(config.seed), shared, config.keep_optimizer)
        kept, epoch_steps = self.state, self.describe().epoch_steps
        loader = self.loader(jax.tree.leaves(shared)[0].sharding)

        reports, best, chosen = [], Best(), None
        steps = self.training.steps(loader, shared, kept.weights, kept.optimizer, config)
        for done, (state, report) in enumerate(steps, 1):
            reports.append((report.metrics, report.skipped_in_a_row))
            on_step()
            if config.send_best and self.evaluate_fn and (done % epoch_steps == 0 or done == config.steps):
                score = self.evaluate_fn(state.weights)
                if best.beaten_by(score.signed, done):
                    best, chosen = Best(score.signed, done), (score, _copy(state.weights))
        sent_score, weights = chosen or (None, state.weights)

        reports = jax.device_get(reports)
        stalled = max(in_a_row for _, in_a_row in reports) >= min(config.max_skipped_in_a_row, config.steps)
        if finite := bool(_is_finite(weights)) and not stalled:
            optimizer = state.optimizer if config.keep_optimizer else None
            self.state = jax.device_get(ClientState(only(weights, kept.weights), optimizer, kept.rounds + 1))
        means = finite_means(reports) | feature_health(np.asarray(report.features))
        metrics = ClientMetrics(finite, int(state.skipped), means, best.step or config.steps, sent_score)
        return FitRes(only(weights, shared), metrics)

    def evaluate(self, message: EvaluateIns) -> EvaluateRes:
        score = self.evaluate_fn(jax.device_put(message.weights)) if self.evaluate_fn else None
        return EvaluateRes(score, len(self.validation))

    def loader(self, sharding: jax.sharding.Sharding | None = None) -> Loader:
        sharding = sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return Loader(self.arrays, self.train, self.sampler, self.seed, sharding)

    def first_weights(self, seed: int) -> Weights:
        """Returns those of a central run with this seed. Only shapes matter, so no scan is read."""
        loader = self.loader()
        loader.arrays = {name: np.broadcast_to(x.dtype.type(0), x.shape) for name, x in self.arrays.items()}
        return self.training.first_weights(seed, loader.batch(0))

    def first_state(self, weights: Weights, shared: Weights, keep_optimizer: bool) -> ClientState:
        direction = self.training.trainer.optimizer.direction()
        optimizer = direction.init(weights.params) if keep_optimizer else None
        return jax.device_get(ClientState(without(weights, shared), optimizer, np.zeros((), np.int32)))


def held_rows(task: TrainingTask, held: np.ndarray) -> list[Rows]:
    """Returns the training and the validation rows that are `held`, whatever the manifest's order."""
    parts = [rows[held[rows]] for rows in map(task.rows, ("train", "val"))]
    keys = task.store.scans[["path", "pixel_hash", "patient_id"]]
    return [rows[np.lexsort(keys.iloc[rows].to_numpy(str).T)] for rows in parts]


@jax.jit
def _copy(weights: Weights) -> Weights:
    return jax.tree.map(jax.numpy.copy, weights)


@jax.jit
def _is_finite(weights: Weights) -> jax.Array:
    return jax.numpy.stack([jax.numpy.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)]).all()
