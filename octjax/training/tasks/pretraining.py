"""Self-supervised pretraining of an encoder."""

from dataclasses import dataclass, replace
from typing import Any

from octjax.common.hosts import by_leader
from octjax.data.pairs import Auto, PairRule
from octjax.data.partners import PartnerIndex
from octjax.data.sampling import PatientSampler, partners_chosen
from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.weights_file import is_saved, save_encoder
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.config.specs import PretrainingSpec
from octjax.training.model import Model
from octjax.training.objectives.base import Objective, Weights
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.readout import with_fitted_readout
from octjax.training.tasks.subsets import Rows


@dataclass(frozen=True, eq=False)
class PretrainingTask(TrainingTask):
    spec: PretrainingSpec

    @classmethod
    def plan(cls, spec: PretrainingSpec, store: Store) -> "PretrainingTask":
        return cls.build(spec, store, InitialWeights.load(spec))

    @classmethod
    def build(cls, spec: PretrainingSpec, store: Store, initial: InitialWeights) -> "PretrainingTask":
        # Any readout of the start was fitted to weights that are about to change.
        bare = replace(initial, encoder=initial.encoder and initial.encoder.with_readout(None))
        model = bare.model(
            spec, spec.objective, spec.views, spec.pairs, resize=spec.embedding_crop is not None
        )
        if spec.readout.features and "forecaster" in model.networks():
            raise InputError(
                "A forecaster moves the encoder's own pooled features, so this method can have no readout. "
                "Pass --config.readout.features=None."
            )
        spec.trainable.check(model.encoder, model.start)
        return cls(initial.adopt(spec), store, replace(model, trainable=spec.trainable), initial=initial)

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

    def save(self, run: Run, weights: Weights, at: Position, found: EvalOutputs | None) -> None:
        gaps = [gap for s in at.samplers if isinstance(s, PatientSampler) for gap in s.gap_range_days]
        encoder = replace(self.encoder(weights), trained_gaps_days=(min(gaps), max(gaps)) if gaps else None)
        if self.spec.readout.features and at.step == at.steps:
            if by_leader(lambda: is_saved(run.path / Run.ENCODER, at.step)):
                return  # a finished run's command was given again
            encoder = with_fitted_readout(encoder, self.spec, self.store, at.rows, self.initial.encoder)
        save_encoder(encoder, run.path / Run.ENCODER, at.step, at.steps)


def supplied(model: Model, objective: Objective | None, pairs: PairRule | None) -> dict[str, object]:
    """Returns the user's own objects, whose code a run records."""
    heads = {name: type(network) for name, network in model.networks().items()} if objective else {}
    return {role: thing for role, thing in {"objective": objective, "pairs": pairs, **heads}.items() if thing}
