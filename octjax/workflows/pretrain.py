"""`octjax pretrain`: from a config and a store to a run."""

import copy
import logging
import math
import os
from functools import partial
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from octjax.augment import Preprocessing, Views
from octjax.data.loader import Loader
from octjax.data.pairs import PairRule, named_rule
from octjax.data.store import Store, open_store
from octjax.encoders.encoder import Encoder
from octjax.encoders.weights_file import save_encoder
from octjax.errors import InputError
from octjax.models.heads import Forecaster
from octjax.models.resnet import ResNet
from octjax.objectives import objective_class
from octjax.objectives.base import Objective
from octjax.training.devices import DataMesh, activation_dtype, keep_compilations
from octjax.training.loop import Callback, Loop
from octjax.training.model import Model
from octjax.training.resume import claim
from octjax.training.run import Run
from octjax.training.step import AdamW, State, Trainer
from octjax.workflows.config import check_values, load_config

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
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)
    check_values(config)
    store = open_store(store)
    keep_compilations()
    mesh = DataMesh()
    mesh.check_batch_size(config.batch_size)

    dtype = activation_dtype(config.precision)
    model = build_model(config, dtype, objective, pairs)
    loader = build_loader(config, model, store, "train", mesh)
    if config.steps is None:
        config.steps = math.ceil(config.epochs * loader.sampler.epoch_size / config.batch_size)
    callbacks = []
    if config.validate_every:
        validation = build_loader(config, model, store, "val", mesh)
        callbacks.append(_validation(config.validate_every, model, validation, mesh))

    supplied = {role: thing for role, thing in {"objective": objective, "pairs": pairs}.items() if thing}
    with claim(Path(workdir), config.to_dict(), store, store.scans.iloc[loader.rows], supplied) as run:
        logger.info(
            f"{type(model.objective).__name__} with {config.encoder.architecture}: {config.steps:,} steps of "
            f"{config.batch_size} pairs, in {dtype} on {mesh}.\n{loader.sampler.describe()}"
        )
        Loop(
            Trainer(model, AdamW(**config.optimizer), config.steps),
            loader,
            mesh,
            config.log_every,
            config.checkpoint_every,
            config.max_skipped_in_a_row,
            callbacks,
            on_checkpoint=partial(_save_encoder, run, config, model, store.images.shape[3]),
        ).fit(run)
    return run


def build_model(
    config: ConfigDict, dtype: DTypeLike, objective: Objective | None = None, pairs: PairRule | None = None
) -> Model:
    for name, thing, kind in (("objective", objective, Objective), ("pairs", pairs, PairRule)):
        if thing is not None and not isinstance(thing, kind):
            raise InputError(
                f"{name}= takes an instance of a subclass of octjax.{kind.__name__}, not {thing!r}."
            )
    return Model(
        objective or objective_class(config.method)(**config.objective),
        ResNet(**config.encoder, dtype=dtype),
        Views(**config.views),
        pairs or named_rule(**config.pairs),
    )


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
    def score(state: State, raw: dict) -> float:
        return model.score(state.weights, model.augment(state.key, raw))

    def validate(step: int, state: State) -> dict[str, float]:
        scores = [score(state, loader.batch(number)) for number in range(VALIDATION_BATCHES)]
        return {"validation_score": float(np.mean(scores))}

    return Callback(every, validate)


def _save_encoder(run: Run, config: ConfigDict, model: Model, channels: int, step: int, state: State) -> None:
    forecaster = model.networks().get("forecaster")
    forecaster = forecaster if isinstance(forecaster, Forecaster) else None
    variables = {
        name: {"params": state.weights.params[name], "batch_stats": state.weights.batch_stats.get(name, {})}
        for name in (("encoder", "forecaster") if forecaster else ("encoder",))
    }
    preprocessing = Preprocessing(model.views.size, config.embedding_crop, model.views.mean, model.views.std)
    encoder = Encoder(model.encoder, preprocessing, channels, variables, forecaster)
    save_encoder(encoder, run.path / Run.ENCODER, step, config.steps)
