"""Training a U-Net on a store's layer surfaces or masks, from scratch or as the decoder of a backbone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from octjax.augment import Views
from octjax.data.pairs import SameScan
from octjax.errors import InputError, warn
from octjax.inference.files import header, save_models
from octjax.inference.model import Provenance, preparation
from octjax.inference.segmentation import SegmentationModel
from octjax.metrics import Score
from octjax.networks.backbone import Backbone
from octjax.networks.precision import activation_dtype
from octjax.networks.unet import UNet
from octjax.storage.migrations.model import from_format_1, is_format_1
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.segmentation import Segmentation
from octjax.training.config.specs import SegmentationSpec
from octjax.training.model import Model
from octjax.training.objectives.base import Weights
from octjax.training.objectives.segmentation import Segmenting
from octjax.training.objectives.supervised import CLASS_COLUMN
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows, stratified_order

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SegmentationTask(TrainingTask):
    spec: SegmentationSpec
    target: Segmentation
    graded: dict[str, Rows]
    """By split, the scans that it uses."""
    counts: dict[str, int] = field(default_factory=dict)
    """Of the scans and the patients that it learns from."""

    @classmethod
    def plan(cls, spec: SegmentationSpec, store: Store, initial: InitialWeights) -> "SegmentationTask":
        target = spec.target(store)
        target.check(store, f"config.{spec.names_key}")
        train, validation = (target.rows(store, split) for split in ("train", "val"))
        if not len(train):
            raise InputError(
                f"No training scan of {store.path} has {target.array}. Prepare it with another --split."
            )
        if spec.vessels and min(size := store.images.shape[1:3]) < 2 * min(spec.recipe.size):
            warn(
                f"The photographs are stored at {size[0]}×{size[1]}, where thin vessels are lost. Prepare "
                "them with a --size such as 640x640."
            )
        if spec.label_count and spec.label_count > len(train):
            warn(f"config.label_count is {spec.label_count:,}, but only {len(train):,} scans can be used.")
        elif spec.label_count:
            rng, classes = np.random.default_rng(spec.seed), _rarest(target, store, train)
            train = np.sort(stratified_order(train, classes, rng)[: spec.label_count])
        if spec.validation_scans and len(validation) > spec.validation_scans:
            logger.info(f"Validation takes {spec.validation_scans:,} of its {len(validation):,} scans.")
        task = cls.build(spec, store, initial, target, {"train": train, "val": validation})
        return task.among(np.ones(len(store), bool))

    @classmethod
    def build(
        cls,
        spec: SegmentationSpec,
        store: Store,
        initial: InitialWeights,
        target: Segmentation,
        graded: dict[str, Rows],
    ) -> "SegmentationTask":
        """Takes what `plan` works out from one store, and what a consortium agrees on for several."""
        # What a resumed run has settled is its backbone's, so a decoder chooses as the config says.
        asked = spec.values if initial.encoder else vars(spec)
        layout, dtype = (spec.encoder.architecture, spec.encoder.width), activation_dtype(asked["precision"])
        unet = UNet(*layout, dtype, spec.remat, prior=target.prior).with_variants(asked.get("variants"))
        mean, std = ((level,) * store.images.shape[3] for level in unet.normalisation)
        views = Views(spec.recipe.size, mean=mean, std=std)
        objective = Segmenting(target, spec.recipe, *spec.objective.values())
        if not initial.encoder:
            return cls(
                spec, store, Model(objective, unet, views, SameScan()), target, graded, initial=initial
            )
        if unet.layout.photographs:
            raise InputError(
                f"{unet.architecture} decodes no backbone. Leave out config.start_from, or set "
                "config.encoder.architecture to outliner."
            )
        model = initial.model(spec, replace(objective, decoder=unet), views, SameScan(), resize=False)
        spec.trainable.check(model.encoder, model.start)
        spec = initial.adopt(spec).updated(encoder=spec.encoder)
        return cls(spec, store, replace(model, trainable=spec.trainable), target, graded, initial=initial)

    def among(self, held: np.ndarray) -> "SegmentationTask":
        graded = {split: rows[held[rows]] for split, rows in self.graded.items()}
        patients = self.store.scans["patient_id"].iloc[train := graded["train"]].nunique()
        target = self.target.fitted(self.target.survey(self.store, train)[0])
        counts = {"train_scans": len(train), "train_patients": patients}
        return replace(self, target=target, graded=graded, counts=counts)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"images": self.store.images, "targets": self.target.truth(self.store)}

    def rows(self, split: str) -> Rows:
        return self.graded[split]

    def table(self, rows: Rows) -> pd.DataFrame:
        return pd.DataFrame({CLASS_COLUMN: _rarest(self.target, self.store, rows)})

    def record(self, rows: Rows) -> dict[str, Any]:
        """A store's fingerprint leaves surfaces and masks out, and a run must not resume on other ones."""
        return super().record(rows) | {"outlines_digest": self.digest_of("targets", rows)}

    def as_model(self, weights: Weights) -> SegmentationModel:
        model, backbone = self.model, self.initial.encoder
        unet = model.networks()[name := "decoder" if backbone else "encoder"]
        assert isinstance(unet, UNet)
        assert isinstance(model.views.mean, tuple) and isinstance(model.views.std, tuple)
        network = unet.architecture
        if backbone:
            assert isinstance(model.encoder, Backbone)
            variables = {"encoder": model.variables_of("encoder", weights)}
            backbone = replace(backbone, network=model.encoder, variables=variables, forecaster=None)
            how = "frozen" if self.spec.trainable.blocks == 0 else "fine-tuned"
            network += f" on a {how} {model.encoder.architecture}"
        return SegmentationModel(
            task_name=self.target.method,
            preparation=preparation(self.store),
            name=network,
            encoder=backbone,
            provenance=Provenance(
                network, simulated=self.store.simulated, unknown_past=bool(self.initial.origin)
            ),
            target=self.target,
            unet=unet,
            unet_variables=model.variables_of(name, weights),
            mean=model.views.mean,
            std=model.views.std,
            counts=self.counts,
        )

    def evaluate_fn(self, rows: Rows, seed: int) -> Callable[[Weights], Score] | None:
        """Scores whole scans, in pixels. Of too many, it takes the same ones each time."""
        shuffled = np.random.default_rng(self.spec.seed).permutation(rows)
        chosen = np.sort(shuffled[: self.spec.validation_scans])

        def evaluate(weights: Weights) -> Score:
            return self.target.score(self.as_model(weights).tally(self.store, chosen, in_pixels=True))

        return evaluate if len(rows) else None

    def validate(self, weights: Weights) -> EvalOutputs | None:
        evaluate = self.evaluate_fn(self.rows("val"), self.spec.seed)
        return EvalOutputs(evaluate(weights)) if evaluate else None

    def saved_best(self, run: Run) -> Best:
        if not (path := run.path / Run.ENCODER).exists():
            return Best()
        saved = from_format_1(about, {})[0] if is_format_1(about := header(path)) else about
        score = saved["models"][0]["settings"]["validation"]
        return Best() if score is None else Best(score, saved["step"])

    def save(self, run: Run, weights: Weights, at: Position, found: EvalOutputs | None) -> None:
        score = found.score.signed if found and np.isfinite(found.score.value) else None
        save_models(
            [replace(self.as_model(weights), validation=score)], run.path / Run.ENCODER, at.step, at.steps
        )


def _rarest(target: Segmentation, store: Store, rows: Rows) -> np.ndarray:
    """Returns a code for the rarest class in each scan, or 0 for a scan that has none."""
    truth = target.truth(store)
    present = np.array([target.present(truth[row]) for row in rows]).reshape(len(rows), -1)
    rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
    return np.where(present.any(axis=1), rarest + 1, 0)
