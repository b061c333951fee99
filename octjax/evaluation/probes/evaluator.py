"""Fits each candidate's probes by each protocol, hands them to the scoreboard, and keeps the predictors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from octjax.augment import Preprocessing, Views
from octjax.common.progress import progress
from octjax.errors import InputError
from octjax.evaluation.candidate import Candidate, Trained
from octjax.evaluation.probes.covariates import NAME, Covariates, combined_name
from octjax.evaluation.probes.features import read_features, targets_in_views
from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.inputs import Inputs
from octjax.evaluation.probes.problems import Problem
from octjax.evaluation.probes.protocol import INSIDE, Protocol
from octjax.evaluation.scoring.figure_data import displacements, distance_by_gap
from octjax.evaluation.scoring.scoreboard import Entry, Fitted, Scoreboard
from octjax.evaluation.scoring.units import Units
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.storage.store import Store
from octjax.targets.base import Outputs
from octjax.targets.calibration import Goal
from octjax.training.config.evaluation_spec import EvaluationSpec, Settings
from octjax.training.tasks.predictor import Features, Head, Predictor, digest, preparation, synthesise
from octjax.training.tasks.reference import FeatureStatistics
from octjax.training.tasks.subsets import Rows, Subset

Plans = list[tuple[Protocol, Subset]]


@dataclass(eq=False)
class Evaluator:
    spec: EvaluationSpec
    stores: Mapping[str, Store]
    board: Scoreboard
    goal: Goal | None = None
    covariates: Covariates | None = None
    encoders: Sequence[Encoder] = ()
    """All that will be embedded, so that shared layers are computed once."""

    predictors: list[Predictor] = field(default_factory=list)

    def add_frozen(self, candidate: Candidate, name: str, synthesis_days: float | None = None) -> None:
        """Fits and scores a probe for every subset of every task, and with any covariates for the largest."""
        encoder, store, plain = candidate.encoder, self.stores[INSIDE], self.embed(candidate)
        if candidate.member == 0 and synthesis_days is None:
            self.board.figures["distances", name] = distance_by_gap(store, plain[INSIDE])
            self.board.figures["displacements", name] = encoder and displacements(
                store, encoder, plain[INSIDE]
            )
        features = {cohort: synthesise(encoder, values, synthesis_days) for cohort, values in plain.items()}
        views = [features[INSIDE]]
        for seed in range(self.spec.views.get("count", 0)) if encoder else ():
            assert encoder
            view = self._caches[INSIDE].augmented(encoder, self._views(encoder.preprocessing), seed)
            views.append(synthesise(encoder, view, synthesis_days))

        inputs = Inputs(features, views)
        fitted = self._add_probes(Entry(name, candidate.member), inputs)
        origin = name, candidate.source, digest(encoder) if encoder else None, synthesis_days
        for protocol in self.board.protocols if candidate.member == 0 else ():
            subset = protocol.largest_subset
            statistics = FeatureStatistics.fit(views[0][subset.train], views[0][subset.validation])
            head, shape = fitted[subset].head, (preparation(store), store.surfaces)
            self.predictors.append(Predictor(*origin, protocol.name, protocol.task, head, *shape, statistics))
        if self.covariates:
            self._add_probes(
                Entry(combined_name(name), candidate.member, training="combined"), inputs, self.covariates
            )

    def add_covariates(self) -> None:
        """Fits and scores the baseline that has the clinical columns alone."""
        nothing = {cohort: np.zeros((len(store), 0), np.float32) for cohort, store in self.stores.items()}
        self._add_probes(
            Entry(NAME, training="covariates"), Inputs(nothing, [nothing[INSIDE]]), self.covariates
        )

    def add_trained(self, name: str, protocol: Protocol, models: Sequence[Trained]) -> None:
        """Scores whole trained models. Each run's seed is a repeat, and its labels a point on the curve."""
        largest = max(models, key=lambda model: model.predictor.head.labels)
        labels, scans = protocol.labels, self.stores[INSIDE].scans
        validation = np.flatnonzero(labels.known & (scans["split"] == "val"))
        goal = self.goal if labels.target.positive_class else None
        if goal and len(np.unique(labels.codes(validation))) < 2:
            raise InputError(
                f"The threshold of {name} cannot be chosen anew, as the val split lacks a class of "
                f"{protocol.name}. Leave out --{goal.metric}, or prepare the store with a larger val."
            )
        for model in models:
            head = model.predictor.head
            outputs = partial(Inputs(self.embed(model.candidate), []).outputs, head.probe)
            if goal:
                validated = outputs(INSIDE, validation), scans["patient_id"].to_numpy()[validation]
                head = replace(
                    head,
                    calibration=labels.target.calibrate(labels.targets[validation], *validated, goal),
                )
            fitted = Fitted(self._for_units(head, protocol, validation, outputs), outputs)
            for cohort in protocol.test_sets:
                self.board.add(
                    protocol, cohort, Entry(name, 0, model.seed, model.training, model is largest), [fitted]
                )
            if model is largest:
                found: dict[str, Any] = {
                    "encoder": name,
                    "source": model.candidate.source,
                    "name": protocol.name,
                }
                self.predictors.append(
                    replace(model.predictor, **found, task=protocol.task, head=fitted.head)
                )

    def best_encoders(self) -> dict[str, str]:
        """Returns each task's encoder whose saved model did best on validation. The first wins a tie."""
        ranked = sorted(self.predictors, key=lambda predictor: -predictor.score.signed)
        return {predictor.name: predictor.encoder for predictor in reversed(ranked)}

    def embed(self, candidate: Candidate) -> dict[str, Features]:
        """Returns the features of each cohort's scans."""
        if candidate.encoder:
            encoder, caches = candidate.encoder, self._caches.items()
            features = {cohort: cache.plain(encoder, self.encoders) for cohort, cache in caches}
        else:
            for one, other in combinations(self.stores.values(), 2):
                if shared := set(one.scans["path"]) & set(other.scans["path"]):
                    raise InputError(
                        f"Two stores have a scan {min(shared)!r}, so {candidate.source} cannot tell them "
                        "apart. Give their scans different paths, or leave out --test-data."
                    )
            file = Path(str(candidate.source))
            features = {cohort: read_features(file, store) for cohort, store in self.stores.items()}
        if not all(np.isfinite(values).all() for values in features.values()):
            raise InputError(f"Some features of {candidate.name} are NaN or infinite. Leave it out.")
        return features

    def _add_probes(
        self, entry: Entry, inputs: Inputs, covariates: Covariates | None = None
    ) -> dict[Subset, Fitted]:
        """Fits and scores the probes of one row of the comparison. With `covariates`, only the largest."""
        models = [
            (protocol, cohort, subsets, kept)
            for protocol in self.board.protocols
            for cohort, subsets, kept in protocol.models(only_largest=covariates is not None)
        ]
        needed = {subset for _, _, subsets, _ in models for subset in subsets}
        needed |= set() if covariates else {protocol.largest_subset for protocol in self.board.protocols}
        # A paper's own optimiser does not standardise, and could not learn from an age in years.
        settings = self.spec.probes[self.spec.probe]
        settings = (
            self.spec.probes.get("standard", replace(settings, standardise=True)) if covariates else settings
        )
        fitted: dict[Subset, Fitted] = {}
        with progress(f"Probes of {entry.encoder}", len(needed)) as advance:
            for reference, plans in self._batches():
                if plans := [(protocol, subset) for protocol, subset in plans if subset in needed]:
                    joined = replace(inputs, clinical=covariates.encode(reference)) if covariates else inputs
                    fitted |= self._fit(plans, joined, settings, reference, advance)
        for protocol, cohort, subsets, kept in models:
            tested = entry._replace(repeat=subsets[0].repeat, kept=kept and entry.member == 0)
            saved = fitted.get(protocol.largest_subset)
            self.board.add(protocol, cohort, tested, [fitted[x] for x in subsets], saved and saved.head)
        return fitted

    def _batches(self) -> Iterator[tuple[Rows, Plans]]:
        """Yields probes that are fitted together, with the rows by which their inputs are standardised."""
        split, protocols = self.stores[INSIDE].scans["split"], self.board.protocols
        reference = np.flatnonzero(split == "train" if (split == "train").sum() > 1 else split != "test")
        plans = [(protocol, subset) for protocol in protocols for subset in protocol.subsets]
        yield np.arange(len(split)) if protocols[0].folds else reference, plans
        for protocol in protocols:
            for fold in protocol.folds:
                yield fold.others, [(protocol, subset) for subset in fold.subsets]

    def _fit(
        self, plans: Plans, inputs: Inputs, settings: Settings, reference: Rows, advance: Callable[..., None]
    ) -> dict[Subset, Fitted]:
        targets = {protocol: by_view[: len(inputs.views)] for protocol, by_view in self._targets.items()}
        problems = [
            Problem(targets[protocol], protocol.labels.target, subset.train, subset.validation)
            for protocol, subset in plans
        ]
        probes = fit_probes(inputs.stacked(), problems, settings, reference, advance, inputs.emphasis)
        fitted = {}
        for (protocol, subset), probe in zip(plans, probes, strict=True):
            outputs = partial(inputs.outputs, probe)
            validated = outputs(INSIDE, subset.validation)
            head = Head.fit(probe, validated, protocol.labels, subset, self.stores[INSIDE], self.goal)
            fitted[subset] = Fitted(self._for_units(head, protocol, subset.validation, outputs), outputs)
        return fitted

    def _for_units(
        self, head: Head, protocol: Protocol, validation: Rows, outputs: Callable[[str, Rows], Outputs]
    ) -> Head:
        """Adds a calibration for pooled logits, which are spread otherwise than those of single scans."""
        scoring, scans, target = self.board.scoring, self.stores[INSIDE].scans, protocol.labels.target
        if scoring.unit == "scan" or head.calibration is None:
            return head
        units = Units.gather(scans, protocol.labels, validation, scoring.unit)
        if not target.can_score(target.codes(units.targets)):
            return head  # the report then says that its threshold is that of single scans
        pooled = target.pool_outputs(outputs(INSIDE, units.rows), units.index, scoring.pooling)
        patients = scans["patient_id"].iloc[units.rows[units.first]].to_numpy()
        calibration = target.calibrate(units.targets, pooled, patients, self.goal)
        assert calibration is not None
        return replace(head, calibration=head.calibration.with_pooled(scoring.pooled_as, calibration))

    @cached_property
    def _caches(self) -> dict[str, FeatureCache]:
        return {cohort: FeatureCache(store, self.spec.cache) for cohort, store in self.stores.items()}

    @cached_property
    def _targets(self) -> dict[Protocol, np.ndarray]:
        """Each task's targets: once, or for each view if they move with the image."""
        store, targets = self.stores[INSIDE], {}
        views = self._views(Preprocessing(store.images.shape[1:3]))
        for protocol in self.board.protocols:
            target, by_view = protocol.labels.target, [protocol.labels.targets]
            if (annotations := target.annotations(store)) is not None:
                seeds = range(self.spec.views.get("count", 0))
                by_view += [targets_in_views(target, annotations, views, seed) for seed in seeds]
            targets[protocol] = np.stack(by_view)
        return targets

    def _views(self, preprocessing: Preprocessing) -> Views:
        return preprocessing.weak_views(**{name: x for name, x in self.spec.views.items() if name != "count"})
