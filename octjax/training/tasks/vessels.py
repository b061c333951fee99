"""Training a U-Net on a store's vessel masks."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from octjax.data.pairs import SameScan
from octjax.errors import InputError, warn
from octjax.inference.segmenter import VESSEL_FROM, Segmenter, describe_segmenter, save_segmenter
from octjax.ingest.colours import IGNORED
from octjax.metrics import Score
from octjax.networks.precision import activation_dtype
from octjax.networks.unet import UNet
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.config.specs import VesselSpec
from octjax.training.model import Model
from octjax.training.objectives.base import Weights
from octjax.training.objectives.unet import dice
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.predictor import preparation
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class VesselTask(TrainingTask):
    masked: dict[str, Rows]
    """By split, the scans that have a mask. The others' blank masks would teach errors."""

    @classmethod
    def plan(cls, spec: VesselSpec, store: Store) -> "VesselTask":
        masked = {split: _masked_rows(store, split) for split in ("train", "val")}
        _check_masks(store, masked["train"])
        if min(store.images.shape[1:3]) < 2 * min(spec.views.size):
            warn(
                f"The photographs are stored at {store.images.shape[1]}×{store.images.shape[2]}, where thin "
                "vessels are lost. Prepare them with a --size such as 640x640."
            )
        return cls.build(spec, store, masked)

    @classmethod
    def build(cls, spec: VesselSpec, store: Store, masked: dict[str, Rows]) -> "VesselTask":
        layout, dtype = (spec.encoder.architecture, spec.encoder.width), activation_dtype(spec.precision)
        network = UNet(*layout, dtype, spec.remat).with_variants(spec.variants)
        return cls(spec, store, Model(spec.objective, network, spec.views, SameScan()), masked)

    def rows(self, split: str) -> Rows:
        return self.masked[split]

    def record(self, rows: Rows) -> dict[str, Any]:
        """A store's fingerprint leaves its masks out, and a run must not be resumed on other ones."""
        return super().record(rows) | {"masks_digest": self.digest_of("masks", rows)}

    def segmenter(self, weights: Weights) -> Segmenter:
        assert isinstance(self.model.encoder, UNet)
        variables = {"params": weights.params["encoder"], "batch_stats": weights.batch_stats["encoder"]}
        return Segmenter(self.model.encoder, variables, self.store.images.shape[3], preparation(self.store))

    def validate(self, weights: Weights) -> EvalOutputs | None:
        """Returns the mean Dice over whole photographs."""
        rows, masks = self.rows("val"), self.arrays["masks"]
        maps = self.segmenter(weights).each(self.store.images[row] for row in rows)
        scores = [dice(found >= VESSEL_FROM, masks[row] > 0) for row, found in zip(rows, maps, strict=True)]
        return EvalOutputs(Score("dice", float(np.mean(scores)))) if scores else None

    def saved_best(self, run: Run) -> Best:
        saved = describe_segmenter(run.path / Run.ENCODER)
        return Best() if (score := saved.get("validation_dice")) is None else Best(score, saved["step"])

    def save(self, run: Run, weights: Weights, at: Position, found: EvalOutputs | None) -> None:
        score = found.score.value if found else None
        save_segmenter(self.segmenter(weights), run.path / Run.ENCODER, at.step, at.steps, score)


def _masked_rows(store: Store, split: str) -> Rows:
    if store.masks is None:
        raise InputError(
            f"{store.path} has no masks, which the U-Net learns from. Prepare it from a manifest with the "
            "column mask_path, or name that column with --column mask_path=HEADER."
        )
    in_split = store.scans["split"] == split
    rows = np.flatnonzero(in_split & store.scans["mask_path"].notna())
    if left_out := in_split.sum() - len(rows):
        logger.info(f"{left_out:,} of {in_split.sum():,} scans in {split!r} have no mask, and are left out.")
    return rows


def _check_masks(store: Store, rows: Rows) -> None:
    assert store.masks is not None
    if not len(rows):
        raise InputError(f"No training scan of {store.path} has a mask. Prepare it with another --split.")
    highest = max(store.masks[row].max() for row in rows)
    if any(IGNORED in mask for mask in store.masks):
        raise InputError(
            f"The masks of {store.path} have ungraded pixels, which the vessel U-Net cannot leave out. Train "
            "with --config segmentation."
        )
    if highest == 0:
        raise InputError(f"Every training mask of {store.path} is empty. Draw vessels white on black.")
    if highest > 1:
        warn(f"The masks have classes up to {highest}. The U-Net learns all above 0 as one: vessel.")
