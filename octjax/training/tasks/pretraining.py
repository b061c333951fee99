"""Self-supervised pretraining of an encoder."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from octjax.common.hosts import by_leader
from octjax.data.pairs import Auto, PairRule
from octjax.data.partners import PartnerIndex
from octjax.data.same_places import registered_slices
from octjax.data.sampling import partners_chosen
from octjax.errors import BadConfig, InputError
from octjax.inference.encoder import Encoder
from octjax.inference.files import is_saved, save_encoder
from octjax.storage.roles import source_slices
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.targets.kinds import choose_kind, read_labels, resolve
from octjax.training.config.specs import PretrainingSpec
from octjax.training.learner import Learner
from octjax.training.objectives.base import Objective, Weights
from octjax.training.tasks.base import Needs, Position, Terms, TrainingTask, Validation, split_rows
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.readout import at_stored_size, fit_readout, paired_statistics, with_fitted_readout
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.whitening import PairedStatistics

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PretrainingTask(TrainingTask):
    spec: PretrainingSpec
    slices: pd.Series | None = None
    """Each scan's number among the slices of its eye's first volume, if the volumes are registered."""

    @classmethod
    def needs(cls, spec: PretrainingSpec, label: str) -> Needs:
        monitored = Task.parse(spec.monitor.label).columns if spec.monitor.label else []
        return super().needs(spec, label)._replace(columns=monitored)

    @classmethod
    def build(cls, spec: Any, terms: Terms, initial: InitialWeights, store: Store | None, label: str) -> Self:
        # Any readout of the start was fitted to weights that are about to change.
        bare = replace(initial, encoder=initial.encoder and initial.encoder.with_readout(None))
        model = bare.model(
            spec, spec.objective, spec.views, spec.pairs, resize=spec.embedding_crop is not None
        )
        if spec.readout.features and "forecaster" in model.networks():
            raise BadConfig(
                "A forecaster moves the encoder's own pooled features, so this method can have no readout. "
                "Pass --config.readout.features=None."
            )
        spec.trainable.check(model.encoder, model.start)
        model = replace(model, trainable=spec.trainable)
        slices = None
        if store is not None and spec.pairs.registers:
            slices = registered_slices(store.scans[store.scans["split"] != "test"], store.images)
        return cls(initial.adopt(spec), terms, initial, store, split_rows(store), model, slices)

    @property
    def paired_store(self) -> Store:
        """The store as the pairing rule is to see it."""
        if self.slices is None:
            return self.store
        scans = self.store.scans
        return replace(self.store, scans=scans.assign(source_slice=source_slices(scans), slice=self.slices))

    def table(self, rows: Rows) -> pd.DataFrame:
        return self.paired_store.scans.iloc[rows].reset_index(drop=True)

    def record(self, rows: Rows) -> dict[str, Any]:
        if not isinstance(rule := self.model.rule, Auto):
            return super().record(rows)
        return super().record(rows) | {"partners": partners_chosen(PartnerIndex(self.table(rows), rule))}

    def encoder(self, weights: Weights) -> Encoder:
        """Returns the encoder under its own pooling. Only the last step's gets a readout, in `save`."""
        if crop := self.spec.embedding_crop:
            return self.as_encoder(weights, crop)
        start = self.initial.encoder
        assert start is not None
        encoder = self.as_encoder(weights, start.preprocessing.crop)
        return replace(encoder, preprocessing=start.preprocessing, shape_multiple=start.shape_multiple)

    def embed(self, weights: Weights, rows: Rows, share: float) -> PairedStatistics:
        encoder, device = self.encoder(weights), jax.tree.leaves(weights)[0].device
        encoder = at_stored_size(encoder, self.spec, self.terms.size)
        return paired_statistics(encoder, self.spec, self.paired_store, rows, share, device=device)

    def save(self, run: Run, weights: Weights, at: Position, found: Validation | None) -> None:
        gaps, spec = at.gaps_days, self.spec
        encoder = replace(self.encoder(weights), trained_gaps_days=(min(gaps), max(gaps)) if gaps else None)
        if spec.readout.features and at.step == at.steps:
            if by_leader(lambda: is_saved(run.path / Run.ENCODER, at.step)):
                return  # a finished run's command was given again
            if embed := at.embed:
                size, scans = self.terms.size, at.counts["train_scans"]
                encoder = fit_readout(encoder, spec, size, scans, lambda _, x: embed(weights, x))
            else:
                encoder = with_fitted_readout(
                    encoder, spec, self.paired_store, self.rows("train"), self.initial.encoder
                )
        save_encoder(encoder, run.path / Run.ENCODER, at.step, at.steps)


def without_labelled(store: Store, labels: Sequence[str]) -> Store:
    """Moves to the test split each patient who has any of these labels, with all others of their group."""
    scans, labelled = store.scans, np.zeros(len(store), bool)
    for task in map(Task.parse, labels):
        if task.is_forecast or choose_kind(task, store) == "layers":  # A blank date is a label too.
            labelled |= read_labels(resolve(task, store), store).known
        else:
            labelled |= label_column(store, task.label).notna().to_numpy()
    kept_out = scans["group_id"].isin(scans["group_id"][labelled])
    if not (left := scans["patient_id"][scans["split"].eq("train") & ~kept_out].nunique()):
        raise InputError(
            f"Every training patient of {store.path} has a label of {' or '.join(labels)}, so none is left "
            "to learn from. Add patients without one, or evaluate without --cross-validate.",
            "all-labelled",
        )
    out = scans["patient_id"][kept_out].nunique()
    logger.info(f"Keeping {out:,} labelled patients out, which leaves {left:,} to train on.")
    return replace(store, scans=scans.assign(split=scans["split"].mask(kept_out, "test")))


def supplied(model: Learner, objective: Objective | None, pairs: PairRule | None) -> dict[str, object]:
    """Returns the user's own objects, whose code a run records."""
    heads = {name: type(network) for name, network in model.networks().items()} if objective else {}
    return {role: thing for role, thing in {"objective": objective, "pairs": pairs, **heads}.items() if thing}
