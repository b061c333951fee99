"""What a config learns from a store, in terms that serve central and federated training alike."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from octjax.augment import Preprocessing
from octjax.data.loader import Loader
from octjax.data.sampling import Sampler
from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.metrics import Score
from octjax.networks.backbone import Backbone
from octjax.networks.heads import Forecaster
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.config.specs import TrainingSpec
from octjax.training.model import Model, RawBatch
from octjax.training.objectives.base import Weights
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows

VALIDATION_BATCHES = 4


class EvalOutputs(NamedTuple):
    """A model's score on validation scans and, where it is calibrated on them, its outputs for each."""

    score: Score
    rows: Rows | None = None
    outputs: np.ndarray | None = None
    pooled: Any = None
    """What a consortium has in place of single scans."""
    figures: dict[str, float] | None = None
    """More to log."""


class Position(NamedTuple):
    step: int
    steps: int  # of the whole run
    samplers: Sequence[Sampler]  # that made its batches
    rows: Sequence[Rows] = ()  # that each of those draws from


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """Holds all that follows from the `Objective` alone. A subclass adds how the result is saved."""

    spec: TrainingSpec
    store: Store
    model: Model
    initial: InitialWeights = field(default_factory=InitialWeights, kw_only=True)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """What batches carry, row for row with the store."""
        arrays = {name: getattr(self.store, name) for name in self.model.objective.arrays}
        if missing := " and ".join(name for name, array in arrays.items() if array is None):
            raise InputError(f"This method needs {missing}, which {self.store.path} does not hold.")
        return arrays

    def rows(self, split: str) -> Rows:
        """Returns the usable rows of "train" or "val"."""
        return np.flatnonzero(self.store.scans["split"] == split)

    def among(self, held: np.ndarray) -> "TrainingTask":
        """Returns the same task for a model that learns only from the scans for which `held` is true."""
        return self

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
            raise InputError(f"{self.store.path} has no usable scans in {split!r}. Choose another --split.")
        try:
            return Loader(self.arrays, rows, self.sampler(rows), self.spec.seed, mesh.split)
        except InputError as error:
            raise InputError(f"{self.store.path}, split {split!r}: {error}") from None

    def evaluate_fn(self, rows: Rows, seed: int) -> Callable[[Weights], Score] | None:
        """Returns what scores weights on these rows, on their own device; None if the rows make no batch."""
        try:
            sampler = self.sampler(rows)
        except InputError:
            return None

        def evaluate(weights: Weights) -> Score:
            loader = Loader(self.arrays, rows, sampler, seed, jax.tree.leaves(weights)[0].sharding)
            return Score("score", self.mean_score(weights, jax.random.PRNGKey(seed), loader))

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
        channels = len(views.mean) if isinstance(views.mean, tuple) else self.store.images.shape[3]
        preprocessing = Preprocessing(views.size, crop, views.mean, views.std)
        source = self.initial.encoder.source if self.initial.encoder else None
        origin = self.initial.origin
        return Encoder(network, preprocessing, channels, variables, forecaster, origin, source=source)

    def validate(self, weights: Weights) -> EvalOutputs | None:
        """Scores the weights on all validation scans, for `train` to keep the best step."""
        raise NotImplementedError

    def saved_best(self, run: Run) -> Best:
        """Returns the score and step of the model that `save` last wrote in the run."""
        raise NotImplementedError

    def save(self, run: Run, weights: Weights, at: Position, found: EvalOutputs | None) -> None:
        """Writes the model as it is `at` this point. `found` is what validation made of it."""
        raise NotImplementedError

    @cached_property
    def _score(self) -> Callable[[Weights, Array, RawBatch, Any], Array]:
        def score(weights: Weights, key: Array, raw: RawBatch, fixed: Any) -> Array:
            return self.model.starting_from(fixed).score(weights, self.model.augment(key, raw))

        return jax.jit(score)
