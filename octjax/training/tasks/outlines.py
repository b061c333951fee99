"""Training a model of a store's layer surfaces or masks, from scratch or as the decoder of a backbone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from octjax.augment import Views
from octjax.data.pairs import SameScan
from octjax.errors import InputError, some, warn
from octjax.inference.outliner import UNetOutliner
from octjax.inference.outliner_file import describe_outliner, save_outliner
from octjax.metrics import Score
from octjax.networks.backbone import Backbone
from octjax.networks.outline_unet import OutlineUNet
from octjax.networks.precision import activation_dtype
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.segmentation import Outlines
from octjax.training.config.specs import OutlineSpec
from octjax.training.model import Model
from octjax.training.objectives.base import Weights
from octjax.training.objectives.outlining import Segmentation
from octjax.training.objectives.supervised import CLASS_COLUMN
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.outlined_scans import declared_outlines, outlined_rows, survey, tally, truth_of
from octjax.training.tasks.predictor import preparation
from octjax.training.tasks.selection import Best
from octjax.training.tasks.subsets import Rows, stratified_order

logger = logging.getLogger(__name__)

MEAN, STD = 0.25, 0.25
"""Of the pixels, roughly, for a network that starts from scratch."""


@dataclass(frozen=True, eq=False)
class OutlineTask(TrainingTask):
    spec: OutlineSpec
    outlines: Outlines
    outlined: dict[str, Rows]
    """By split, the scans that it uses."""
    counts: dict[str, int]
    """Of the scans and the patients that it learns from."""

    @classmethod
    def plan(cls, spec: OutlineSpec, store: Store, initial: InitialWeights) -> "OutlineTask":
        outlines = declared_outlines(spec, store)
        train, validation = (outlined_rows(store, outlines, split) for split in ("train", "val"))
        if not len(train):
            raise InputError(
                f"No training scan of {store.path} has {outlines.array}. Prepare it with another --split."
            )
        if spec.label_count and spec.label_count > len(train):
            warn(f"config.label_count is {spec.label_count:,}, but only {len(train):,} scans can be used.")
        elif spec.label_count:
            rng, classes = np.random.default_rng(spec.seed), _rarest(outlines, store, train)
            train = np.sort(stratified_order(train, classes, rng)[: spec.label_count])
        if len(validation) > spec.validation_scans:
            logger.info(f"Validation takes {spec.validation_scans:,} of its {len(validation):,} scans.")
        task = cls.build(spec, store, initial, outlines, {"train": train, "val": validation})
        return task.among(np.ones(len(store), bool))

    @classmethod
    def build(
        cls,
        spec: OutlineSpec,
        store: Store,
        initial: InitialWeights,
        outlines: Outlines,
        outlined: dict[str, Rows],
    ) -> "OutlineTask":
        """Takes what `plan` works out from one store, and what a consortium agrees on for several."""
        # What a resumed run has settled is its backbone's, so a decoder chooses as the config says.
        asked = spec.values if initial.encoder else vars(spec)
        layout, dtype = (spec.encoder.architecture, spec.encoder.width), activation_dtype(asked["precision"])
        unet = OutlineUNet(*layout, dtype, spec.remat, prior=outlines.prior).with_variants(
            asked.get("variants")
        )
        channels = store.images.shape[3]
        views = Views(spec.views.size, mean=(MEAN,) * channels, std=(STD,) * channels)
        objective = Segmentation(outlines, spec.views, spec.loss_weight, unet if initial.encoder else None)
        if initial.encoder:
            model = initial.model(spec, objective, views, SameScan(), resize=False)
            spec.trainable.check(model.encoder, model.start)
            model = replace(model, trainable=spec.trainable)
            spec = initial.adopt(spec).updated(encoder=spec.encoder)
        else:
            model = Model(objective, unet, views, SameScan())
        return cls(spec, store, model, outlines, outlined, {}, initial=initial)

    def among(self, held: np.ndarray) -> "OutlineTask":
        outlined = {split: rows[held[rows]] for split, rows in self.outlined.items()}
        patients = self.store.scans["patient_id"].iloc[train := outlined["train"]].nunique()
        outlines = fit_outlines(self.outlines, survey(self.outlines, self.store, train))
        counts = {"train_scans": len(train), "train_patients": patients}
        return replace(self, outlines=outlines, outlined=outlined, counts=counts)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"images": self.store.images, "targets": truth_of(self.store, self.outlines)}

    def rows(self, split: str) -> Rows:
        return self.outlined[split]

    def table(self, rows: Rows) -> pd.DataFrame:
        return pd.DataFrame({CLASS_COLUMN: _rarest(self.outlines, self.store, rows)})

    def record(self, rows: Rows) -> dict[str, Any]:
        """A store's fingerprint leaves its outlines out, and a run must not be resumed on other ones."""
        return super().record(rows) | {"outlines_digest": self.digest_of("targets", rows)}

    def outliner(self, weights: Weights) -> UNetOutliner:
        model, start = self.model, self.initial.encoder
        unet, backbone = model.networks().get("decoder", model.encoder), None
        assert isinstance(unet, OutlineUNet)
        assert isinstance(model.views.mean, tuple) and isinstance(model.views.std, tuple)
        network = unet.architecture
        if start:
            assert isinstance(model.encoder, Backbone)
            variables = {"encoder": model.variables_of("encoder", weights)}
            backbone = replace(start, network=model.encoder, variables=variables, forecaster=None)
            how = "frozen" if self.spec.trainable.blocks == 0 else "fine-tuned"
            network += f" on a {how} {model.encoder.architecture}"
        facts = {"network": network, "simulated": self.store.simulated, **self.counts}
        facts["unknown_past"] = bool(self.initial.origin)
        variables = model.variables_of("decoder" if start else "encoder", weights)
        parts = unet, variables, model.views.mean, model.views.std, backbone
        return UNetOutliner(self.outlines, preparation(self.store), *parts, facts=facts)

    def evaluate_fn(self, rows: Rows, seed: int) -> Callable[[Weights], Score] | None:
        """Scores whole scans, in pixels. Of too many, it takes the same ones each time."""
        chosen = np.sort(
            np.random.default_rng(self.spec.seed).permutation(rows)[: self.spec.validation_scans]
        )

        def evaluate(weights: Weights) -> Score:
            return self.outlines.score(tally(self.outliner(weights), self.store, chosen, in_pixels=True))

        return evaluate if len(rows) else None

    def validate(self, weights: Weights) -> EvalOutputs | None:
        evaluate = self.evaluate_fn(self.rows("val"), self.spec.seed)
        return EvalOutputs(evaluate(weights)) if evaluate else None

    def saved_best(self, run: Run) -> Best:
        saved = describe_outliner(run.path / Run.ENCODER)
        return Best() if (score := saved.get("validation")) is None else Best(score, saved["step"])

    def save(self, run: Run, weights: Weights, at: Position, found: EvalOutputs | None) -> None:
        score = found.score.signed if found and np.isfinite(found.score.value) else None
        save_outliner(self.outliner(weights), run.path / Run.ENCODER, at.step, at.steps, score)


def fit_outlines(outlines: Outlines, surveyed: np.ndarray) -> Outlines:
    """Returns the outlines as the training scans have them, and warns of any that can no more be learnt."""
    fitted = outlines.fitted(surveyed)
    if not any(fitted.learnt):
        raise InputError(f"No training scan has any {outlines.noun}, so there is nothing to learn.")
    pairs = zip(outlines.names, outlines.learnt, fitted.learnt, strict=True)
    if lost := [name for name, was, still in pairs if was and not still]:
        warn(f"No training scan has {some(lost)}, so the model will say nothing of that {outlines.noun}.")
    return fitted


def _rarest(outlines: Outlines, store: Store, rows: Rows) -> np.ndarray:
    """Returns a code for the rarest class in each scan, or 0 for a scan that has none."""
    truth = truth_of(store, outlines)
    present = np.array([outlines.present(truth[row]) for row in rows]).reshape(len(rows), -1)
    rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
    return np.where(present.any(axis=1), rarest + 1, 0)
