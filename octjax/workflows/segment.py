"""`octjax train --config vessel_unet`: from a store with masks to a run that maps vessels."""

import hashlib
import logging
import math
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from octjax.augment import Views
from octjax.data.loader import Loader
from octjax.data.options import Location
from octjax.data.pairs import SameScan
from octjax.data.store import Store
from octjax.encoders.segmenter import VESSEL_FROM, Segmenter, describe_segmenter, save_segmenter
from octjax.encoders.weights_file import mark_finished
from octjax.errors import InputError, warn
from octjax.evaluation.leakage import identities
from octjax.evaluation.predictor import preparation
from octjax.models.unet import UNet
from octjax.objectives import unet
from octjax.objectives.base import Weights
from octjax.training.devices import activation_dtype
from octjax.training.loop import Callback
from octjax.training.model import Model
from octjax.training.resume import claim
from octjax.training.run import Run
from octjax.training.step import State
from octjax.workflows.fitting import build_loop, open_mesh, settle_steps

logger = logging.getLogger(__name__)


def train_segmenter(config: ConfigDict, store: Store, workdir: Location) -> Run:
    """Trains the U-Net, or resumes the run in `workdir`. The result is the step with the best Dice."""
    mesh, dtype = open_mesh(config.batch_size), activation_dtype(config.precision)
    model, rows, validation = (
        build_model(config, dtype),
        masked_rows(store, "train"),
        masked_rows(store, "val"),
    )
    if not len(rows):
        raise InputError(f"No training scan of {store.path} has a mask. Prepare it with another --split.")
    scans = store.scans.iloc[rows].reset_index(drop=True)
    sampler = model.objective.sampler(scans, model.rule, config.batch_size, **config.sampler)
    arrays = {name: getattr(store, name) for name in model.objective.arrays}
    loader = Loader(arrays, rows, sampler, config.seed, mesh.split)
    settle_steps(config, sampler)
    if not config.steps or not config.validate_every:
        raise InputError("`octjax train` needs config.steps and config.validate_every to be at least 1.")
    if not len(validation):
        warn("No validation scan has a mask, so the result is the last step and not the best.")
    if min(store.images.shape[1:3]) < 2 * min(model.views.size):
        warn(
            f"The photographs are stored at {store.images.shape[1]}×{store.images.shape[2]}, where thin "
            "vessels are lost. Prepare them with a --size such as 640x640."
        )

    # The best step is chosen on validation, so the run learns from those scans too.
    seen = np.concatenate([rows, validation])
    record = config.to_dict() | {"masks_digest": _digest(arrays["masks"], seen)}
    with claim(Path(workdir), record, store, identities(store, seen), {}) as run:
        logger.info(
            f"{config.encoder.architecture}: {config.steps:,} steps of {config.batch_size} patches, in "
            f"{dtype} on {mesh}.\n{sampler.describe()}"
        )

        def validate(step: int, state: State) -> dict[str, float]:
            if not len(validation):
                save(model, state.weights, store, run, step, config.steps)
                return {}
            segment = _as_segmenter(model, state.weights, store)
            pairs = ((segment(store.images[row]), arrays["masks"][row]) for row in validation)
            dice = float(np.mean([unet.dice(found >= VESSEL_FROM, mask > 0) for found, mask in pairs]))
            # A resumed run takes the same steps again, so the file holds a best that it would reach.
            best = describe_segmenter(run.path / Run.ENCODER)
            if not best or (dice, step) >= (best["validation_dice"], best["step"]):
                save(model, state.weights, store, run, step, config.steps, dice)
            return {"validation_dice": dice}

        build_loop(config, model, loader, mesh, [Callback(config.validate_every, validate)]).fit(run)
        if not (run.path / Run.ENCODER).exists():
            raise InputError(f"{run.path} has lost its {Run.ENCODER}. Train again in another workdir.")
        mark_finished(run.path / Run.ENCODER)
    return run


def build_model(config: ConfigDict, dtype: DTypeLike) -> Model:
    weight = config.objective.dice_weight
    if weight is None or not 0 <= weight < math.inf:
        raise InputError(f"config.objective.dice_weight must be 0 or more, not {weight!r}.")
    network = UNet(config.encoder.architecture, config.encoder.width, dtype)
    return Model(unet.UNet(weight), network, Views(**config.views), SameScan())


def masked_rows(store: Store, split: str) -> np.ndarray:
    """The split's scans that have a mask, which may be none. The others' blank masks would teach errors."""
    if store.masks is None:
        raise InputError(
            f"{store.path} has no masks, which the U-Net learns from. Prepare it from a manifest with the "
            "column mask_path, or name that column with --column mask_path=HEADER."
        )
    in_split = store.scans["split"] == split
    rows = np.flatnonzero(in_split & store.scans["mask_path"].notna())
    if left_out := in_split.sum() - len(rows):
        logger.info(f"{left_out:,} of {in_split.sum():,} scans in {split!r} have no mask, and are left out.")
    if split == "train" and len(rows):
        highest = max(store.masks[row].max() for row in rows)
        if highest == 0:
            raise InputError(f"Every training mask of {store.path} is empty. Draw vessels white on black.")
        if highest > 1:
            warn(f"The masks have classes up to {highest}. The U-Net learns all above 0 as one: vessel.")
    return rows


def save(
    model: Model, weights: Weights, store: Store, run: Run, step: int, steps: int, dice: float | None = None
) -> None:
    """Writes what `predict` needs. It warns of an unfinished run until `step` equals `steps`."""
    save_segmenter(_as_segmenter(model, weights, store), run.path / Run.ENCODER, step, steps, dice)


def _as_segmenter(model: Model, weights: Weights, store: Store) -> Segmenter:
    assert isinstance(model.encoder, UNet)
    variables = {"params": weights.params["encoder"], "batch_stats": weights.batch_stats["encoder"]}
    return Segmenter(model.encoder, variables, store.images.shape[3], preparation(store))


def _digest(masks: np.ndarray, rows: np.ndarray) -> str:
    """A store's fingerprint leaves its masks out, and a run must not be resumed on other ones."""
    digest = hashlib.sha256(rows.tobytes())
    for row in rows:
        digest.update(masks[row].tobytes())
    return digest.hexdigest()[:32]
