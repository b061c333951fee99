"""`octjax train`: fine-tunes an encoder on a label, or trains one from scratch."""

import hashlib
import logging
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from octjax.augment import Preprocessing
from octjax.data.loader import Loader
from octjax.data.options import Location
from octjax.data.pairs import SameScan
from octjax.data.store import Store, open_store
from octjax.encoders.weights_file import mark_finished
from octjax.errors import InputError
from octjax.evaluation.features import weak_views
from octjax.evaluation.subsets import Sampling, Subset, check_validation, draw_subsets
from octjax.evaluation.tasks import Labels, Task, read_labels, resolve
from octjax.evaluation.tuning import Selection, Targets
from octjax.objectives.supervised import CLASS_COLUMN
from octjax.training.devices import activation_dtype
from octjax.training.loop import Callback
from octjax.training.resume import claim
from octjax.training.run import Run
from octjax.training.step import State
from octjax.workflows.config import own_copy
from octjax.workflows.fitting import as_encoder, build_loop, open_mesh, settle_steps
from octjax.workflows.starting import Start

logger = logging.getLogger(__name__)


def train(config: ConfigDict | str, store: Store | Location, workdir: Location, *, label: str = "") -> Run:
    """Trains an encoder and a linear head on one task, or resumes the run in `workdir`.

    `label`, written as for `--label`, takes the place of the config's task. The result is the step that does
    best on validation.
    """
    config, store = own_copy(config, "train"), open_store(store)
    labels, subset = _labelled_scans(config, store, label)
    name = label or labels.task.label
    mesh, dtype, start = open_mesh(config.batch_size), activation_dtype(config.precision), Start.load(config)

    scratch = Preprocessing(config.from_scratch.size, config.from_scratch.embedding_crop)
    preprocessing = start.encoder.preprocessing if start.encoder else scratch
    targets = Targets.fit(labels, store, subset.train)
    objective = targets.objective(config.positive_weight)
    model = start.model(config, dtype, objective, weak_views(config.views, preprocessing), SameScan())
    classes = pd.DataFrame({CLASS_COLUMN: labels.codes(subset.train)})
    sampler = objective.sampler(classes, model.rule, config.batch_size, **config.sampler)
    arrays = {"images": store.images, "targets": targets.array()}
    loader = Loader(arrays, subset.train, sampler, config.seed, mesh.split)
    settle_steps(config, sampler)
    if not config.steps or not config.validate_every:
        raise InputError("`octjax train` needs config.steps and config.validate_every to be at least 1.")

    # The best step is chosen on validation, so the run learns from those scans too.
    rows = np.concatenate([subset.train, subset.validation])
    record = config.to_dict() | start.record()
    record |= {"task": asdict(labels.task), "labels_digest": _digest(rows, labels.targets[rows])}
    with claim(Path(workdir), record, store, start.seen(store, rows), {}) as run:
        logger.info(
            f"{config.encoder.architecture} on {name}: at most {config.steps:,} steps of {config.batch_size} "
            f"scans, in {dtype} on {mesh}.\n{sampler.describe()}"
        )
        selection = Selection(run, name, targets, subset, config.steps)

        def validate(step: int, state: State) -> dict[str, float]:
            encoder = as_encoder(
                model, state.weights, preprocessing.crop, store.images.shape[3], start.origin
            )
            return selection.consider(encoder, state.weights.params["head"], step)

        def stops_at(step: int) -> bool:
            validated = step - step % config.validate_every
            return bool(config.patience) and selection.steps_without_gain(validated) >= config.patience

        callbacks = [Callback(config.validate_every, validate)]
        build_loop(config, model, loader, mesh, callbacks, stops_at=stops_at).fit(run)
        mark_finished(run.path / Run.ENCODER)
    return run


def _labelled_scans(config: ConfigDict, store: Store, label: str) -> tuple[Labels, Subset]:
    """The very scans that `evaluate` gives a probe with this seed and number of labels."""
    task = Task.from_config(config.task.to_dict())
    if label:
        sides = {
            name: getattr(Task.parse(label), name)
            for name in ("label", "positive", "negative", "window_days")
        }
        task = replace(task, **sides)
    if not task.label:
        raise InputError("Say what to learn, with --label COLUMN.")
    labels = read_labels(resolve(task, store), store)
    sizes = (config.labels,) if config.labels else ()
    sampling = Sampling(sizes, len(store), seeds=1, folds=0, validation_share=config.validation_share)
    try:
        check_validation(labels, subsets := draw_subsets(labels, store.scans, sampling, config.seed))
        return labels, subsets[0]
    except InputError as error:
        raise InputError(f"Task {task.label}: {error}") from None


def _digest(*arrays: np.ndarray) -> str:
    """A store's labels can be updated, and a run must not be resumed on other ones."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]
