"""`octjax pretrain`: from a config and a store to a run."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array
from ml_collections import ConfigDict

from octjax.augment import Views
from octjax.data.loader import Loader
from octjax.data.pairs import PairRule, named_rule
from octjax.data.sampling import PatientSampler
from octjax.data.store import Store, open_store
from octjax.encoders.encoder import Encoder
from octjax.encoders.weights_file import save_encoder
from octjax.errors import InputError
from octjax.objectives import objective_class
from octjax.objectives.base import Objective
from octjax.training.devices import DataMesh, activation_dtype
from octjax.training.loop import Callback
from octjax.training.model import Model, RawBatch
from octjax.training.resume import claim
from octjax.training.run import Run
from octjax.training.step import State
from octjax.workflows.config import own_copy
from octjax.workflows.fitting import as_encoder, build_loop, open_mesh, settle_steps
from octjax.workflows.starting import Start

logger = logging.getLogger(__name__)

VALIDATION_BATCHES = 4


def pretrain(
    config: ConfigDict | str,
    store: Store | str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    objective: Objective | None = None,
    pairs: PairRule | None = None,
) -> Run:
    """Trains an encoder on the store's `train` split, or resumes the run in `workdir`.

    An `objective` or a pairing rule of your own takes the place of the config's.
    """
    config, store = own_copy(config, "pretrain"), open_store(store)
    mesh, dtype, start = open_mesh(config.batch_size), activation_dtype(config.precision), Start.load(config)
    model = build_model(config, dtype, objective, pairs, start)
    loader = build_loader(config, model, store, "train", mesh)
    settle_steps(config, loader.sampler)
    gaps_days = loader.sampler.gap_range_days() if isinstance(loader.sampler, PatientSampler) else None

    def encoder(state: State) -> Encoder:
        made = as_encoder(model, state.weights, config.embedding_crop, store.images.shape[3], start.origin)
        return replace(made, trained_gaps_days=gaps_days)

    callbacks = []
    if config.validate_every:
        validation = build_loader(config, model, store, "val", mesh)
        callbacks.append(_validation(config.validate_every, model, validation, mesh))
    if config.monitor.label:
        callbacks.append(_monitor(config, store, encoder))

    heads = {name: type(network) for name, network in model.networks().items()} if objective else {}
    supplied = {role: own for role, own in {"objective": objective, "pairs": pairs, **heads}.items() if own}
    record, seen = config.to_dict() | start.record(), start.seen(store, loader.rows)
    with claim(Path(workdir), record, store, seen, supplied) as run:
        logger.info(
            f"{type(model.objective).__name__} with {config.encoder.architecture}: {config.steps:,} steps of "
            f"{config.batch_size} pairs, in {dtype} on {mesh}.\n{loader.sampler.describe()}"
        )

        def save(step: int, state: State) -> None:
            save_encoder(encoder(state), run.path / Run.ENCODER, step, config.steps)

        build_loop(config, model, loader, mesh, callbacks, on_checkpoint=save).fit(run)
    return run


def build_model(
    config: ConfigDict,
    dtype: DTypeLike,
    objective: Objective | None = None,
    pairs: PairRule | None = None,
    start: Start | None = None,
) -> Model:
    for name, thing, kind in (("objective", objective, Objective), ("pairs", pairs, PairRule)):
        if thing is not None and not isinstance(thing, kind):
            raise InputError(
                f"{name}= takes an instance of a subclass of octjax.{kind.__name__}, not {thing!r}."
            )
    try:
        objective = objective or objective_class(config.method)(**config.objective)
    except TypeError as error:
        raise InputError(
            f"config.objective does not suit the method {config.method} ({error}). Start from its own config."
        ) from None
    rule = pairs or named_rule(**config.pairs)
    return (start or Start()).model(config, dtype, objective, Views(**config.views), rule)


def build_loader(config: ConfigDict, model: Model, store: Store, split: str, mesh: DataMesh) -> Loader:
    rows = np.flatnonzero(store.scans["split"] == split)
    if not len(rows):
        raise InputError(
            f"{store.path} has no scans in the split {split!r}. Prepare it with another --split."
        )
    arrays = {name: getattr(store, name) for name in model.objective.arrays}
    if missing := [name for name, array in arrays.items() if array is None]:
        raise InputError(f"This method needs {' and '.join(missing)}, which {store.path} does not hold.")
    scans = store.scans.iloc[rows].reset_index(drop=True)
    try:
        sampler = model.objective.sampler(scans, model.rule, config.batch_size, **config.sampler)
    except InputError as error:
        raise InputError(f"{store.path}, split {split!r}: {error}") from None
    return Loader(arrays, rows, sampler, config.seed, mesh.split)


def _validation(every: int, model: Model, loader: Loader, mesh: DataMesh) -> Callback:
    """Scores the same few batches, with the same views, each time."""

    @mesh.jit
    def score(state: State, raw: RawBatch) -> Array:
        return model.score(state.weights, model.augment(state.key, raw))

    def validate(step: int, state: State) -> dict[str, float]:
        scores = [score(state, loader.batch(number)) for number in range(VALIDATION_BATCHES)]
        return {"validation_score": float(np.mean(scores))}

    return Callback(every, validate)


def _monitor(config: ConfigDict, store: Store, encoder: Callable[[State], Encoder]) -> Callback:
    from octjax.evaluation.monitor import Monitor  # scikit-learn takes a second to import

    monitor = Monitor(config.monitor.label, store, config.seed)
    return Callback(config.monitor.every or config.checkpoint_every, lambda _, state: monitor(encoder(state)))
