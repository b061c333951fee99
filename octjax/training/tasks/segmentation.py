"""Training a U-Net on a store's layer surfaces or masks, from scratch or as the decoder of a backbone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from octjax.augment import Views
from octjax.data.pairs import SameScan
from octjax.errors import BadConfig, InputError, warn
from octjax.inference.files import header, save_models
from octjax.inference.model import Provenance
from octjax.inference.segmentation import SegmentationModel
from octjax.networks.backbone import Backbone
from octjax.networks.precision import activation_dtype
from octjax.networks.unet import UNet
from octjax.storage.migrations.model import from_format_1, is_format_1
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.segmentation import KINDS, Segmentation
from octjax.training.config.specs import SegmentationSpec
from octjax.training.learner import Learner
from octjax.training.objectives.base import Weights
from octjax.training.objectives.segmentation import Segmenting
from octjax.training.objectives.supervised import CLASS_COLUMN
from octjax.training.tasks.base import Needs, Position, Sums, Terms, TrainingTask, Validation
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows, stratified_order

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SegmentationTask(TrainingTask):
    spec: SegmentationSpec
    target: Segmentation

    @classmethod
    def needs(cls, spec: SegmentationSpec, label: str) -> Needs:
        unfit = {
            "label_count draws from all sites' scans together": spec.label_count,
            "config.classes must name what all sites' masks hold": not vars(spec).get("classes", True),
        }
        pooled = next((reason for reason, holds in unfit.items() if holds), "")
        return super().needs(spec, label)._replace(columns=[KINDS[spec.method].array], pooled=pooled)

    @classmethod
    def names(cls, spec: SegmentationSpec, store: Store) -> tuple[str, ...]:
        (target := spec.target(store)).check(store, f"config.{spec.names_key}")
        return target.names

    @classmethod
    def build(cls, spec: Any, terms: Terms, initial: InitialWeights, store: Store | None, label: str) -> Self:
        names, options = getattr(spec, spec.names_key) or terms.names, vars(spec).keys() & {"ignore_index"}
        kind = KINDS["vessels" if spec.vessels else spec.method]
        target = kind(names, (True,) * len(names), **{key: getattr(spec, key) for key in options})
        splits = {} if store is None else {split: target.rows(store, split) for split in ("train", "val")}
        # What a resumed run has settled is its backbone's, so a decoder chooses as the config says.
        asked = spec.values if initial.encoder else vars(spec)
        layout, dtype = (spec.encoder.architecture, spec.encoder.width), activation_dtype(asked["precision"])
        unet = UNet(*layout, dtype, spec.remat, prior=target.prior).with_variants(asked.get("variants"))
        mean, std = ((level,) * terms.channels for level in unet.normalisation)
        views = Views(spec.recipe.size, mean=mean, std=std)
        objective = Segmenting(target, spec.recipe, *spec.objective.values())
        if not initial.encoder:
            return cls(
                spec, terms, initial, store, splits, Learner(objective, unet, views, SameScan()), target
            )
        if unet.layout.photographs:
            raise BadConfig(
                f"{unet.architecture} decodes no backbone. Leave out config.start_from, or set "
                "config.encoder.architecture to outliner."
            )
        model = initial.model(spec, replace(objective, decoder=unet), views, SameScan(), resize=False)
        spec.trainable.check(model.encoder, model.start)
        spec = initial.adopt(spec).updated(encoder=spec.encoder)
        return cls(spec, terms, initial, store, splits, replace(model, trainable=spec.trainable), target)

    def pooled_splits(self) -> dict[str, Rows]:
        spec, store, train, validation = self.spec, self.store, self.rows("train"), self.rows("val")
        if not len(train):
            raise InputError(
                f"No training scan of {store.path} has {self.target.array}. Prepare it with another --split.",
                "no-labels",
            )
        if spec.vessels and min(size := self.terms.size) < 2 * min(spec.recipe.size):
            warn(
                f"The photographs are stored at {size[0]}×{size[1]}, where thin vessels are lost. Prepare "
                "them with a --size such as 640x640.",
                "small-images",
            )
        if spec.label_count and spec.label_count > len(train):
            warn(
                f"config.label_count is {spec.label_count:,}, but only {len(train):,} scans can be used.",
                "few-labels",
            )
        elif spec.label_count:
            rng, classes = np.random.default_rng(spec.seed), _rarest(self.target, store, train)
            train = np.sort(stratified_order(train, classes, rng)[: spec.label_count])
        if spec.validation_scans and len(validation) > spec.validation_scans:
            logger.info(f"Validation takes {spec.validation_scans:,} of its {len(validation):,} scans.")
        return {"train": train, "val": validation}

    def sums(self, rows: Rows) -> Sums:
        return Sums(*self.target.survey(self.store, rows))

    def fitted(self, total: np.ndarray) -> Self:
        return replace(self, target=self.target.fitted(total))

    @property
    def truth(self) -> Segmentation:
        return self.target

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"images": self.store.images, "targets": self.target.truth(self.store)}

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
            preparation=self.terms.preparation,
            name=network,
            encoder=backbone,
            provenance=Provenance(
                network, simulated=self.terms.simulated, unknown_past=bool(self.initial.origin)
            ),
            target=self.target,
            unet=unet,
            unet_variables=model.variables_of(name, weights),
            mean=model.views.mean,
            std=model.views.std,
        )

    def evaluate_fn(self, rows: Rows, seed: int) -> Callable[[Weights], Validation] | None:
        """Scores whole scans, in pixels. Of too many, it takes the same ones each time."""
        shuffled = np.random.default_rng(self.spec.seed).permutation(rows)
        chosen = np.sort(shuffled[: self.spec.validation_scans])

        def evaluate(weights: Weights) -> Validation:
            tally = self.as_model(weights).tally(self.store, chosen, in_pixels=True)
            present = pd.DataFrame([self.target.present(self.arrays["targets"][row]) for row in chosen])
            patients = present.groupby(self.patients[chosen]).any().sum()
            fewest = min(patients[patients > 0], default=len(set(self.patients[chosen])))
            return Validation(self.target.score(tally), len(rows), patients=fewest)

        return evaluate if len(rows) else None

    def saved_best(self, run: Run) -> Best:
        if not (path := run.path / Run.ENCODER).exists():
            return Best()
        saved = from_format_1(about, {})[0] if is_format_1(about := header(path)) else about
        score = saved["models"][0]["settings"]["validation"]
        return Best() if score is None else Best(score, saved["step"])

    def save(self, run: Run, weights: Weights, at: Position, found: Validation | None) -> None:
        score = found.score.signed if found and np.isfinite(found.score.value) else None
        save_models(
            [replace(self.as_model(weights), validation=score, counts=at.counts, check=at.check)],
            run.path / Run.ENCODER,
            at.step,
            at.steps,
        )


def _rarest(target: Segmentation, store: Store, rows: Rows) -> np.ndarray:
    """Returns a code for the rarest class in each scan, or 0 for a scan that has none."""
    truth = target.truth(store)
    present = np.array([target.present(truth[row]) for row in rows]).reshape(len(rows), -1)
    rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
    return np.where(present.any(axis=1), rarest + 1, 0)
