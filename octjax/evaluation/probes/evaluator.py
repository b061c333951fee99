"""Fits each candidate's probes by each protocol, hands them to the scoreboard, and keeps the largest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from typing import cast

import numpy as np
import pandas as pd

from octjax.augment import Preprocessing, Views
from octjax.common.progress import progress
from octjax.errors import InputError
from octjax.evaluation.candidates import Candidate
from octjax.evaluation.forecast_checks import displacements, distance_by_gap
from octjax.evaluation.leakage.checks import PROBES, TestPatients, check_leakage, in_short
from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.inputs import (
    COVARIATES,
    Covariates,
    Inputs,
    combined_name,
    read_features,
    targets_in_views,
)
from octjax.evaluation.probes.probe_training import Problem
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.scoring.scoreboard import Entry, Fitted, Scoreboard
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.labels import Head, LabelModel, Probe, synthesise
from octjax.inference.model import preparation
from octjax.inference.reference import Features, FeatureStatistics
from octjax.storage.learnt_from import identities
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, EncoderSummary, OverlapCheck
from octjax.targets.base import Outputs
from octjax.targets.calibration import Goal
from octjax.targets.kinds import Labels
from octjax.targets.units import Units
from octjax.training.config.evaluation_spec import EvaluationSpec, Settings
from octjax.training.tasks.subsets import Rows, Subset

Plans = list[tuple[Protocol, Subset]]
_ALL_ARE_TESTED = (
    "Cross-validation tests every labelled patient, so if {} learnt from any scan of this store, even "
    "without labels, its scores may flatter it. That cannot be checked without its run."
)


def check_evaluation(
    spec: EvaluationSpec,
    stores: Mapping[str, Store],
    protocols: Sequence[Protocol],
    learnt: pd.DataFrame,
    candidates: Sequence[Candidate],
) -> tuple[list[OverlapCheck], list[EncoderSummary]]:
    """Checks the probes, which learn from the scans `learnt`, and each candidate, against every cohort."""
    store, folds = stores[INSIDE], [fold for protocol in protocols for fold in protocol.folds]
    rows = np.flatnonzero(store.scans["split"] == "test")
    rows = np.unique(np.concatenate([fold.test for fold in folds])) if folds else rows
    inside = TestPatients(store, rows, INSIDE, spec.allow_overlap, spec.shared_ids, bool(folds))
    outside = [
        TestPatients(other, np.arange(len(other)), cohort, spec.allow_overlap, spec.shared_ids)
        for cohort, other in list(stores.items())[1:]
    ]
    checks = [replace(inside, rows=fold.test).check(PROBES, identities(store, fold.others)) for fold in folds]
    of_probes = checks or [inside.check(PROBES, learnt)]
    checks, encoders = of_probes + [one.check(PROBES, learnt) for one in outside], []
    for one in candidates:
        published = one.source.place.startswith("hf:")
        caution = _ALL_ARE_TESTED.format(one.name) if folds and not published else ""
        past = one.name, list(filter(None, [one.source.run])), one.source.has_unknown_past(one.encoder)
        own = [] if one.source.untrained else check_leakage(*past, inside, *outside, if_unlisted=caution)
        grave = [check.caution for check in of_probes + own[:1] if check.status in ("found", "doubt")]
        encoders.append(EncoderSummary(**one.describe(), overlap=in_short(own), cautions=grave))
        checks += own
    return list(dict.fromkeys(checks)), encoders


@dataclass(eq=False)
class Evaluator:
    spec: EvaluationSpec
    stores: Mapping[str, Store]
    protocols: Sequence[Protocol]
    board: Scoreboard
    goal: Goal | None = None
    covariates: Covariates | None = None
    encoders: Sequence[Encoder] = ()
    """All that will be embedded, so that shared layers are computed once."""

    models: list[LabelModel] = field(default_factory=list)
    """The one of each encoder and task that is saved."""

    def add_frozen(self, candidate: Candidate) -> None:
        """Fits and scores a probe for every subset of every task, and with any covariates for the largest."""
        name, synthesis_days = candidate.name, candidate.synthesis_days
        encoder, store, plain = candidate.encoder, self.stores[INSIDE], self.embed(candidate)
        if candidate.member == 0 and synthesis_days is None:
            self.board.figures["distances", name] = distance_by_gap(store, plain[INSIDE])
            self.board.figures["displacements", name] = displacements(store, encoder, plain[INSIDE])
        features = {cohort: synthesise(encoder, values, synthesis_days) for cohort, values in plain.items()}
        views = [features[INSIDE]]
        for seed in range(self.spec.views.get("count", 0)) if encoder else ():
            assert encoder
            view = self._caches[INSIDE].augmented(encoder, self._views(encoder.preprocessing), seed)
            views.append(synthesise(encoder, view, synthesis_days))

        inputs = Inputs(features, views)
        fitted = self._add_probes(Entry(name, candidate.member), inputs)
        for protocol in self.protocols if candidate.member == 0 else ():
            subset = protocol.largest_subset
            model = LabelModel(
                name=name,
                source=str(candidate.source) or None,
                digest=candidate.digest,
                synthesis_days=synthesis_days,
                task_name=protocol.name,
                task=protocol.task,
                head=fitted[subset].head,
                preparation=preparation(store),
                surfaces=store.surfaces,
                statistics=FeatureStatistics.fit(views[0][subset.train], views[0][subset.validation]),
            )
            self.models.append(model)
        if self.covariates:
            combined = Entry(combined_name(name), candidate.member, training="combined")
            self._add_probes(combined, inputs, self.covariates)

    def add_covariates(self) -> None:
        """Fits and scores the baseline that has the clinical columns alone."""
        nothing = {cohort: np.zeros((len(store), 0), np.float32) for cohort, store in self.stores.items()}
        inputs = Inputs(nothing, [nothing[INSIDE]])
        self._add_probes(Entry(COVARIATES, training="covariates"), inputs, self.covariates)

    def add_trained(self, name: str, protocol: Protocol, runs: Sequence[Candidate]) -> None:
        """Scores whole trained models. Each run's seed is a repeat, and its labels a point on the curve."""
        models = {one: cast(LabelModel, one.model) for one in runs}
        largest = max(models.values(), key=lambda model: model.head.labels)
        labels, scans = protocol.labels, self.stores[INSIDE].scans
        validation = np.flatnonzero(labels.known & (scans["split"] == "val"))
        goal = self.goal if labels.target.positive_class else None
        if goal and len(np.unique(labels.codes(validation))) < 2:
            raise InputError(
                f"The threshold of {name} cannot be chosen anew, as the val split lacks a class of "
                f"{protocol.name}. Leave out --{goal.metric}, or prepare the store with a larger val.",
                "one-class",
            )
        for candidate, model in models.items():
            head, record = model.head, model.runs[0].info
            outputs = partial(Inputs(self.embed(candidate), []).outputs, head.probe)
            if goal:
                validated = outputs(INSIDE, validation), scans["patient_id"].to_numpy()[validation]
                calibration = labels.target.calibrate(labels.targets[validation], *validated, goal)
                head = replace(head, calibration=calibration)
            fitted = Fitted(self._for_units(head, protocol, validation, outputs), outputs)
            training = "fine-tuned" if record.start_from else "from scratch"
            entry = Entry(name, 0, record.seed, training, model is largest)
            for test_set in protocol.test_sets.values():
                self.board.add(test_set, entry, [fitted])
            if model is largest:
                saved = replace(
                    model, name=name, encoder=None, source=str(candidate.source), head=fitted.head
                )
                self.models.append(replace(saved, task=protocol.task, task_name=protocol.name))

    def best_encoders(self) -> dict[str, str]:
        """Returns each task's encoder whose saved model did best on validation. The first wins a tie."""
        ranked = sorted(self.models, key=lambda model: -model.score.signed)
        return {model.task_name: model.name for model in reversed(ranked)}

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
                        "apart. Give their scans different paths, or leave out --test-data.",
                        "same-path",
                    )
            file = candidate.source.path
            features = {cohort: read_features(file, store) for cohort, store in self.stores.items()}
        if not all(np.isfinite(values).all() for values in features.values()):
            raise InputError(
                f"Some features of {candidate.name} are NaN or infinite. Leave it out.", "not-finite"
            )
        return features

    def _add_probes(
        self, entry: Entry, inputs: Inputs, covariates: Covariates | None = None
    ) -> dict[Subset, Fitted]:
        """Fits and scores the probes of one row of the comparison. With `covariates`, only the largest."""
        models = [(one, *model) for one in self.protocols for model in one.models(covariates is not None)]
        needed = {subset for _, _, subsets, _ in models for subset in subsets}
        needed |= set() if covariates else {protocol.largest_subset for protocol in self.protocols}
        # A paper's own optimiser does not standardise, and could not learn from an age in years.
        settings = self.spec.probes[self.spec.probe]
        if covariates:
            settings = self.spec.probes.get("standard", replace(settings, standardise=True))
        fitted: dict[Subset, Fitted] = {}
        with progress(f"Probes of {entry.encoder}", len(needed)) as advance:
            for reference, plans in self._batches():
                if plans := [(protocol, subset) for protocol, subset in plans if subset in needed]:
                    joined = replace(inputs, clinical=covariates.encode(reference)) if covariates else inputs
                    fitted |= self._fit(plans, joined, settings, reference, advance)
        for protocol, test_set, subsets, largest in models:
            tested = entry._replace(repeat=subsets[0].repeat, saved=largest and entry.run == 0)
            saved = fitted.get(protocol.largest_subset)
            self.board.add(test_set, tested, [fitted[x] for x in subsets], saved and saved.head)
        return fitted

    def _batches(self) -> Iterator[tuple[Rows, Plans]]:
        """Yields probes that are fitted together, with the rows by which their inputs are standardised."""
        split, protocols = self.stores[INSIDE].scans["split"], self.protocols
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
            head = self._head(probe, outputs(INSIDE, subset.validation), protocol.labels, subset)
            fitted[subset] = Fitted(self._for_units(head, protocol, subset.validation, outputs), outputs)
        return fitted

    def _head(self, probe: Probe, outputs: Outputs, labels: Labels, subset: Subset) -> Head:
        """Calibrates and scores the probe, given its `outputs` for the subset's validation scans."""
        rows, patients = subset.validation, self.stores[INSIDE].scans["patient_id"].to_numpy()
        calibration = labels.target.calibrate(labels.targets[rows], outputs, patients[rows], self.goal)
        counts = {"train_scans": len(subset.train), "train_patients": len(set(patients[subset.train]))}
        counts["validation_scans"] = len(rows)
        return Head(probe, calibration, labels.score(rows, outputs).value, subset.labels, counts)

    def _for_units(
        self, head: Head, protocol: Protocol, validation: Rows, outputs: Callable[[str, Rows], Outputs]
    ) -> Head:
        """Adds a calibration for pooled logits, which are spread otherwise than those of single scans."""
        scoring, target = protocol.test_sets[INSIDE].scoring, protocol.labels.target
        if scoring.unit == "scan" or head.calibration is None:
            return head
        units = Units.gather(scans := self.stores[INSIDE].scans, protocol.labels, validation, scoring.unit)
        if not target.can_score(target.codes(units.targets)):
            return head  # the report then says that its threshold is that of single scans
        pooled = target.pooling(scoring.pooling).outputs(outputs(INSIDE, units.rows), units.index)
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
        for protocol in self.protocols:
            target, by_view = protocol.labels.target, [protocol.labels.targets]
            if (annotations := target.annotations(store)) is not None:
                seeds = range(self.spec.views.get("count", 0))
                by_view += [targets_in_views(target, annotations, views, seed) for seed in seeds]
            targets[protocol] = np.stack(by_view)
        return targets

    def _views(self, preprocessing: Preprocessing) -> Views:
        return preprocessing.weak_views(**{name: x for name, x in self.spec.views.items() if name != "count"})
