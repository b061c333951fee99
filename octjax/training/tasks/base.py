"""What a config learns from a store, in terms that serve central and federated training alike."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from octjax.augment import Preprocessing
from octjax.data.loader import Loader
from octjax.data.sampling import PatientSampler, Sampler, UnitCounts
from octjax.errors import BadOption, InputError
from octjax.inference.encoder import Encoder
from octjax.inference.input_check import InputCheck
from octjax.inference.model import preparation
from octjax.metrics import Score
from octjax.networks.backbone import Backbone
from octjax.networks.heads import Forecaster
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.base import Outputs, Target, Targets
from octjax.targets.kinds import Labels, resolve
from octjax.training.config.specs import TrainingSpec
from octjax.training.learner import Learner, RawBatch
from octjax.training.objectives.base import Weights
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.whitening import Embedded, PairedStatistics

if TYPE_CHECKING:
    from octjax.targets.segmentation import Segmentation

VALIDATION_BATCHES = 4


@dataclass(frozen=True, eq=False)
class Terms:
    """All that a task is built from, besides its config. A consortium's sites agree on it, and store it."""

    size: tuple[int, int]
    channels: int
    surfaces: int
    preparation: dict[str, Any]
    simulated: bool
    names: tuple[str, ...] = ()
    """Of the surfaces, or of the masks' classes."""
    label: Task | None = None
    sums: np.ndarray | None = None
    """The total of the sites' `TrainingTask.sums`, once it is known."""

    @classmethod
    def of(cls, store: Store, **more: Any) -> "Terms":
        _, height, width, channels = store.images.shape
        return cls((height, width), channels, store.surfaces, preparation(store), store.simulated, **more)


class Needs(NamedTuple):
    """What a config asks of a site."""

    columns: Sequence[str] = ()
    """The labels that it reads, among which "masks" and "layers" count."""
    label: Task | None = None
    """The one that it learns, as the user wrote it."""
    pooled: str = ""
    """Why it cannot do without all sites' scans in one store, if it cannot."""


class Sums(NamedTuple):
    """Statistics of some scans, which add up to those of more."""

    total: np.ndarray
    patients: np.ndarray | int
    """How many have a share in each entry. It broadcasts to the total's shape."""


class ScanOutputs(NamedTuple):
    """Scans in the form that a `Target` calibrates on. A federation has stand-ins for them."""

    targets: Targets
    outputs: Outputs
    patients: np.ndarray


class Validation(NamedTuple):
    score: Score
    scans: int
    outputs: ScanOutputs | None = None
    figures: Mapping[str, float] | None = None
    """More to log."""
    patients: int = 0
    """The fewest behind any part of the score, such as one class."""


class Position(NamedTuple):
    """How far a run has come, and on what it trains."""

    step: int
    steps: int  # of the whole run
    counts: dict[str, int]  # `train_scans` and `train_patients`
    gaps_days: Sequence[float]  # between paired visits, among them the shortest and the longest
    embed: Callable[[Weights, float], Embedded] | None = (
        None  # has a federation's sites embed scans for a readout
    )
    units: Sequence[UnitCounts] = ()  # of each site, for a model of a unit
    guarantee: dict[str, Any] | None = None  # of a private run
    check: InputCheck | None = None


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """Holds all that follows from the `Objective` alone. A subclass adds how it is built, fitted and saved.

    A task is built from `Terms`, and then `fitted` to the total of its sites' `sums`. `plan` does both for
    one store. A coordinator's task has no store, and only starts and saves the model.
    """

    spec: TrainingSpec
    terms: Terms
    initial: InitialWeights
    own_store: Store | None
    splits: Mapping[str, Rows]
    """The rows that it uses of "train" and of "val"."""
    model: Learner

    @classmethod
    def plan(
        cls,
        spec: Any,
        store: Store,
        label: str = "",
        initial: InitialWeights | None = None,
        task: Task | None = None,
    ) -> Self:
        """Returns the task for one store. By default, `initial` and `task` follow from the config."""
        initial, task = initial or InitialWeights.load(spec), task or cls.needs(spec, label).label
        terms = Terms.of(store, names=cls.names(spec, store), label=task and resolve(task, store))
        built = cls.build(spec, terms, initial, store, label)
        built = replace(built, splits=built.pooled_splits())
        return built.fitted(built.sums(built.rows("train")).total)

    @classmethod
    def build(cls, spec: Any, terms: Terms, initial: InitialWeights, store: Store | None, label: str) -> Self:
        """Returns the task before it is `fitted`. `label` is the command's."""
        raise NotImplementedError

    @classmethod
    def needs(cls, spec: Any, label: str) -> Needs:
        if label:
            raise BadOption("This config learns from no label column, so it takes no --label.")
        return Needs()

    @classmethod
    def names(cls, spec: Any, store: Store) -> tuple[str, ...]:
        """Returns the `Terms.names` that this store has, or refuses the store."""
        return ()

    def pooled_splits(self) -> Mapping[str, Rows]:
        """Returns the rows to use where one store has all scans. It refuses any that cannot teach it."""
        return self.splits

    def sums(self, rows: Rows) -> Sums:
        """Returns all that the task must know of these training scans before it starts."""
        return Sums(np.zeros(0), 0)

    def fitted(self, total: np.ndarray) -> Self:
        """Returns the task for training scans whose `sums` have this total."""
        return self

    def embed(self, weights: Weights, rows: Rows, share: float) -> PairedStatistics:
        """Returns what a readout is fitted to, of this share of the rows, on the device of the weights."""
        raise NotImplementedError

    def clipped_gradients(self, weights: Weights, rows: Rows, targets: Targets) -> dict[str, Any]:
        """Sums, over the patients of these rows, each one's mean gradient, clipped and scaled to a norm of 1.

        There may be no rows. `targets` are theirs, as the head is to learn them.
        """
        raise NotImplementedError

    @property
    def store(self) -> Store:
        assert self.own_store is not None, "A coordinator has no scans."
        return self.own_store

    @cached_property
    def patients(self) -> np.ndarray:
        """A code for the patient of each of the store's scans."""
        return self.store.scans["patient_id"].factorize()[0]

    @property
    def label_target(self) -> Target | None:
        """The label that it learns, if any. Its model is then scored and calibrated on validation."""
        return None

    @property
    def truth(self) -> "Labels | Segmentation | None":
        """What it reads of each scan besides the pixels."""
        return None

    @property
    def answers(self) -> bool:
        """Whether it ends in a model, which needs an input check, and not in an encoder."""
        return self.truth is not None

    def unit_counts(self, rows: Rows) -> UnitCounts | None:
        """Describes the units of these training scans, if it learns from whole visits, eyes or patients."""
        return None

    def patients_in(self, loader: Loader, batches: Iterable[int]) -> int:
        """Counts the patients whose scans are in these batches."""
        return len({x for number in batches for x in self.patients[loader.rows[loader.drawn(number)]].flat})

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """What batches carry, row for row with the store."""
        arrays = {name: getattr(self.store, name) for name in self.model.objective.arrays}
        if missing := " and ".join(name for name, array in arrays.items() if array is None):
            raise InputError(
                f"This method needs {missing}, which {self.store.path} does not hold.", "no-outlines"
            )
        return arrays

    def rows(self, split: str) -> Rows:
        return self.splits[split]

    def table(self, rows: Rows) -> pd.DataFrame:
        """Returns what the objective's sampler is told of these scans."""
        return self.store.scans.iloc[rows].reset_index(drop=True)

    def sampler(self, rows: Rows) -> Sampler:
        """Raises `InputError` if these rows make no batch."""
        objective, spec = self.model.objective, self.spec
        return objective.sampler(self.table(rows), self.model.rule, spec.batch_size, **spec.sampler)

    def loader(self, split: str, mesh: DataMesh) -> Loader:
        """Returns a loader of the split's scans from all sites together."""
        if not len(rows := self.rows(split)):
            raise InputError(
                f"{self.store.path} has no usable scans in {split!r}. Choose another --split.", "empty-split"
            )
        try:
            return Loader(self.arrays, rows, self.sampler(rows), self.spec.seed, mesh.split)
        except InputError as error:
            raise InputError(f"{self.store.path}, split {split!r}: {error}", error.code) from None

    def evaluate_fn(self, rows: Rows, seed: int) -> Callable[[Weights], Validation] | None:
        """Returns what scores weights on these rows, on their own device; None if the rows make no batch."""
        try:
            sampler = self.sampler(rows)
        except InputError:
            return None

        def evaluate(weights: Weights) -> Validation:
            loader = Loader(self.arrays, rows, sampler, seed, jax.tree.leaves(weights)[0].sharding)
            score = Score("score", self.mean_score(weights, jax.random.PRNGKey(seed), loader))
            return Validation(score, len(rows), patients=self.patients_in(loader, range(VALIDATION_BATCHES)))

        return evaluate

    def mean_score(self, weights: Weights, key: Array, loader: Loader) -> float:
        """Returns the objective's score on the same few batches, with the same views, each time."""
        batches = map(loader.batch, range(VALIDATION_BATCHES))
        return float(np.mean([self._score(weights, key, raw, self.model.fixed) for raw in batches]))

    def record(self, rows: Rows) -> dict[str, Any]:
        """Returns, for `config.json`, all that must stay the same for a run on `rows` to resume."""
        return self.spec.record() | self.initial.record(self.spec) | self.computed()

    def computed(self) -> dict[str, Any]:
        """Returns what was chosen for this processor, so that the run can resume with the same."""
        network = self.model.encoder
        chosen = {"precision": np.dtype(network.dtype).name, "variants": sorted(network.variants)}
        return {"computed": {"backend": jax.default_backend(), **chosen}}

    def digest_of(self, name: str, rows: Rows) -> str:
        """Returns a fingerprint of these rows of one of `arrays`."""
        digest = hashlib.sha256(rows.tobytes())
        for row in rows:
            digest.update(self.arrays[name][row].tobytes())
        return digest.hexdigest()[:32]

    def as_encoder(self, weights: Weights, crop: tuple[float, float]) -> Encoder:
        """Returns the encoder, and any forecaster, with preprocessing that suits the views."""
        network, views, head = self.model.encoder, self.model.views, self.model.networks().get("forecaster")
        assert isinstance(network, Backbone)
        forecaster = head if isinstance(head, Forecaster) else None
        names = ("encoder", "forecaster") if forecaster else ("encoder",)
        variables = {name: self.model.variables_of(name, weights) for name in names}
        channels = len(views.mean) if isinstance(views.mean, tuple) else self.terms.channels
        preprocessing = Preprocessing(views.size, crop, views.mean, views.std)
        source = self.initial.encoder.source if self.initial.encoder else None
        origin = self.initial.origin
        return Encoder(network, preprocessing, channels, variables, forecaster, origin, source=source)

    def validate(self, weights: Weights) -> Validation | None:
        """Scores the weights on all validation scans, for `train` to keep the best step."""
        evaluate = self.evaluate_fn(self.rows("val"), self.spec.seed)
        return evaluate(weights) if evaluate else None

    def saved_best(self, run: Run) -> Best:
        """Returns the score and step of the model that `save` last wrote in the run."""
        raise NotImplementedError

    def save(self, run: Run, weights: Weights, at: Position, found: Validation | None) -> None:
        """Writes the model as it is `at` this point. `found` is what validation made of it."""
        raise NotImplementedError

    def add_reference(self, run: Run, train: Rows, validation: Rows) -> None:
        """Adds to a finished run's model what `validate` compares an outside cohort with."""

    @cached_property
    def _score(self) -> Callable[[Weights, Array, RawBatch, Any], Array]:
        def score(weights: Weights, key: Array, raw: RawBatch, fixed: Any) -> Array:
            return self.model.starting_from(fixed).score(weights, self.model.augment(key, raw))

        return jax.jit(score)


def split_rows(store: Store | None, usable: np.ndarray | bool = True) -> dict[str, Rows]:
    return (
        {}
        if store is None
        else {x: np.flatnonzero(usable & store.scans["split"].eq(x)) for x in ("train", "val")}
    )


def gaps_of(sampler: Sampler) -> tuple[float, ...]:
    """Returns the shortest and the longest gap in days between two visits that it pairs, if it pairs any."""
    return tuple(map(float, sampler.gap_range_days)) if isinstance(sampler, PatientSampler) else ()
