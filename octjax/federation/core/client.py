"""A client: one site's scans, random numbers and state. A simulated site and a hospital run the same one."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from octjax.data.loader import Loader
from octjax.data.sampling import Sampler
from octjax.federation.core.aggregator import Aggregator, Update
from octjax.federation.core.fixed_point import within_range
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.memory import Coverage
from octjax.federation.core.messages import (
    AcceptIns,
    AcceptRes,
    CheckIns,
    ClientMetrics,
    DescribeIns,
    EmbedIns,
    EmbedRes,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    MomentsIns,
    NoisyIns,
    Refusal,
    Reply,
    Request,
    ScatterIns,
    SiteDescription,
    SumsIns,
    SumsRes,
)
from octjax.federation.core.server import ClientState
from octjax.federation.core.sharing import only
from octjax.training.config.specs import PretrainingSpec
from octjax.training.diagnostics import feature_health
from octjax.training.objectives.base import Weights
from octjax.training.step import finite_means
from octjax.training.tasks.base import Sums, TrainingTask, Validation, gaps_of
from octjax.training.tasks.input_fitting import as_sums, fit_input_check
from octjax.training.tasks.private_sums import PrivateSums
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.whitening import PairedStatistics, most_directions

BATCHES_COUNTED = 50
"""Of a round, to see whether enough patients are behind its losses."""


@dataclass(eq=False)
class Client:
    """Each `Request` has a method, which returns what the `aggregator` makes of its findings."""

    name: str
    seed: int
    task: TrainingTask
    training: LocalTraining
    aggregator: Aggregator
    arrays: Mapping[str, np.ndarray]
    train: Rows
    sampler: Sampler
    validation: Rows
    evaluate_fn: Callable[[Weights], Validation] | None
    monitor: Callable[[Weights], dict[str, float]] | None = None
    state: ClientState | None = None
    """What the next round starts from. A transport sets it, and keeps what the round leaves here."""
    _embedded: PairedStatistics | None = None

    @classmethod
    def open(
        cls, name: str, task: TrainingTask, training: LocalTraining, aggregator: Aggregator, held: Any = True
    ) -> "Client":
        """Takes the scans of the task's store for which `held` is true."""
        # From the site's name, so that its batches and views do not depend on which other sites there are.
        seed = int.from_bytes(hashlib.sha256(f"{task.spec.seed}:{name}".encode()).digest()[:4]) >> 1
        train, validation = held_rows(task, np.broadcast_to(held, len(task.store)))
        wanted = learns_from_validation(task) or task.spec.validate_every
        validates = wanted and aggregator.allows(len(set(task.patients[validation])))
        if task.spec.sums_gradients:  # Its validation patients are only in the noisy sums that calibrate.
            scans = task.arrays, train, task.sampler(train), validation
            return cls(name, seed, task, training, aggregator, *scans, None)
        evaluate_fn = task.evaluate_fn(validation, seed) if validates else None
        scans = task.arrays, train, task.sampler(train), validation if evaluate_fn else validation[:0]
        return cls(name, seed, task, training, aggregator, *scans, evaluate_fn)

    def answer(self, request: Request[Reply]) -> Reply:
        return getattr(self, request.verb)(request)

    def accept(self, request: AcceptIns) -> AcceptRes:
        return self.aggregator.acceptance()

    def describe(self, request: DescribeIns) -> SiteDescription:
        loader = self.loader()  # Only shapes matter, so no scan is read.
        loader.arrays = {name: np.broadcast_to(x.dtype.type(0), x.shape) for name, x in self.arrays.items()}
        return self.aggregator.description(
            self.task.patients[self.train],
            epoch_size=int(self.sampler.epoch_size),
            batch_size=self.sampler.batch_size,
            batch={
                path: (x.dtype.name, x.shape) for path, x in flatten_dict(loader.batch(0), sep="/").items()
            },
            gaps_days=gaps_of(self.sampler) if "forecaster" in self.task.model.networks() else (),
            validates=bool(self.evaluate_fn or self.monitor),
            units=self.task.unit_counts(self.train),
        )

    def sums(self, request: SumsIns) -> SumsRes:
        covered = Coverage("sums", self.task.store, self.train, self.task.truth, by_class=False)
        return self.aggregator.sums(self.task.sums, covered, request.cohort)

    def check(self, request: CheckIns) -> SumsRes:
        def sums(rows: Rows) -> Sums:
            """A quarter of the patients set the limits, and must be enough by themselves."""
            patients = len(set(self.task.patients[rows])) // 4
            allowed = self.aggregator.allows(patients)
            return Sums(as_sums(fit_input_check(store, rows, rows[:0], 0) if allowed else None), patients)

        covered = Coverage("input check", store := self.task.store, self.train)
        return self.aggregator.sums(sums, covered, request.cohort)

    def fit(self, request: FitIns, on_step: Callable[[], None] = lambda: None) -> FitRes:
        size = len(self.train) if self.task.spec.federated.weighting == "size" else 1
        share = self.aggregator.share(self.name, size, request.cohort)
        request = replace(request, weights=jax.device_put(request.weights))
        return self.aggregator.update(self.trained(request, on_step), request, share, self._validated)

    def trained(self, request: FitIns, on_step: Callable[[], None] = lambda: None) -> Update:
        """Trains on the device of the weights. Schedules, batches and views go on from earlier rounds."""
        shared, config, kept = jax.device_put(request.weights), request.config, self.state
        assert kept is not None
        epoch_steps = -(-self.sampler.epoch_size // self.sampler.batch_size)
        loader = self.loader(jax.tree.leaves(shared)[0].sharding)

        reports, best, chosen = [], Best(), None
        steps = self.training.steps(loader, shared, kept.weights, kept.optimizer, config)
        for done, (state, report) in enumerate(steps, 1):
            reports.append((report.metrics, report.skipped_in_a_row))
            on_step()
            if config.send_best and self.evaluate_fn and (done % epoch_steps == 0 or done == config.steps):
                found = self.evaluate_fn(state.weights)
                if best.beaten_by(found.score.signed, done):
                    best, chosen = Best(found.score.signed, done), (found, _copy(state.weights))
        chosen_by, weights = chosen or (None, state.weights)

        reports = jax.device_get(reports)
        stalled = max(in_a_row for _, in_a_row in reports) >= min(config.max_skipped_in_a_row, config.steps)
        start = shared if len(request.cohort.sites) > 1 else None
        if finite := bool(within_range(weights, start)) and not stalled:
            optimizer = state.optimizer if config.keep_optimizer else None
            self.state = kept = jax.device_get(
                ClientState(only(weights, kept.weights), optimizer, kept.rounds + 1)
            )
        means, health = finite_means(reports), feature_health(np.asarray(report.features))
        batches = range(config.round * config.steps, (config.round + 1) * config.steps)
        patients = dict.fromkeys(means, self.task.patients_in(loader, batches[:BATCHES_COUNTED]))
        patients |= dict.fromkeys(health, self.task.patients_in(loader, batches[-1:]))
        metrics = ClientMetrics(finite, int(state.skipped), means | health, best.step or config.steps, None)
        return Update(only(weights, shared), kept.weights, metrics, patients, chosen_by)

    def evaluate(self, request: EvaluateIns) -> EvaluateRes:
        weights, target = jax.device_put(request.weights), self.task.label_target
        found = self.evaluate_fn(weights) if self.evaluate_fn else None
        if not found and target and (blank := self.task.evaluate_fn(self.train[:1], self.seed)):
            found = blank(weights)._replace(scans=0)  # for the shapes of its zeros
        figures = self.monitor(weights) if self.monitor else {}
        facts = target, request.calibrating, figures, request.cohort
        return self.aggregator.validation(found, self._validated, *facts)

    def noisy(self, request: NoisyIns) -> SumsRes:
        weights = jax.device_put(request.weights)
        return self.aggregator.noisy(request, lambda rate: self._private(request.name, weights, rate))

    def embed(self, request: EmbedIns) -> EmbedRes:
        self._embedded = found = self.task.embed(jax.device_put(request.weights), self.train, request.share)
        finite = bool(np.isfinite(found.moments()).all())
        return self.aggregator.embedding(found.patients, self._directions, finite, self._embeddable)

    def moments(self, request: MomentsIns) -> SumsRes:
        sums = Sums(self._statistics.moments(), self._statistics.patients)
        return self.aggregator.readout(self.name, sums, self._directions, self._embeddable, request.cohort)

    def scatter(self, request: ScatterIns) -> SumsRes:
        sums = Sums(self._statistics.scatter(request.matrix, request.mean), self._statistics.patients)
        directions = request.matrix.shape[1]
        return self.aggregator.readout(self.name, sums, directions, self._embeddable, request.cohort)

    def loader(self, sharding: jax.sharding.Sharding | None = None) -> Loader:
        sharding = sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return Loader(self.arrays, self.train, self.sampler, self.seed, sharding)

    @property
    def learns_from(self) -> Rows:
        return np.concatenate(
            [self.train, self.validation[: None if learns_from_validation(self.task) else 0]]
        )

    @property
    def _statistics(self) -> PairedStatistics:
        if self._embedded is None:
            raise Refusal("it was restarted while the readout was being fitted")
        return self._embedded

    @property
    def _directions(self) -> int:
        return most_directions(cast(PretrainingSpec, self.task.spec).readout, self._statistics.scans.shape[1])

    @cached_property
    def _private(self) -> PrivateSums:
        return PrivateSums(cast(Any, self.task), self.train, self.validation)

    @cached_property
    def _validated(self) -> Coverage:
        return Coverage("validation", self.task.store, self.validation, self.task.truth)

    @cached_property
    def _embeddable(self) -> Coverage:
        return Coverage("readout", self.task.store, self.train)


def learns_from_validation(task: TrainingTask) -> bool:
    """Whether validation has a say in the model: in its calibration, or in which epoch or round it is."""
    return task.label_target is not None or "best" in (task.spec.federated.send, task.spec.federated.result)


def held_rows(task: TrainingTask, held: np.ndarray) -> list[Rows]:
    """Returns the training and the validation rows that are `held`, whatever the manifest's order."""
    parts = [rows[held[rows]] for rows in map(task.rows, ("train", "val"))]
    keys = task.store.scans[["path", "pixel_hash", "patient_id"]]
    return [rows[np.lexsort(keys.iloc[rows].to_numpy(str).T)] for rows in parts]


@jax.jit
def _copy(weights: Weights) -> Weights:
    return jax.tree.map(jax.numpy.copy, weights)
