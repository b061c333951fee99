"""Fits each candidate's probes by each protocol, hands them to the scoreboard, and keeps the largest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any, cast

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from octjax.augment import Preprocessing, Views
from octjax.common.progress import progress
from octjax.errors import InputError
from octjax.evaluation.candidates import Candidate
from octjax.evaluation.forecast_checks import displacements, distance_by_gap
from octjax.evaluation.leakage.checks import PROBES, TestPatients, check_leakage, in_short
from octjax.evaluation.probes.coefficients import coefficients
from octjax.evaluation.probes.exact_probes import LINEAR, ExactProbes, Sample
from octjax.evaluation.probes.fitting import fit_probes
from octjax.evaluation.probes.inputs import (
    Covariates,
    Inputs,
    central_name,
    read_features,
    targets_in_views,
)
from octjax.evaluation.probes.probe_training import Problem
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.probes.unit_probes import UnitProbes
from octjax.evaluation.probes.unlabelled import Fits, Unlabelled
from octjax.evaluation.scoring.comparison import CENTRAL
from octjax.evaluation.scoring.scoreboard import Entry, Scoreboard
from octjax.evaluation.scoring.test_sets import Fitted
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.input_check import InputCheck
from octjax.inference.labels import Head, LabelModel, synthesise
from octjax.inference.load import best_on_validation
from octjax.inference.model import for_channels, preparation
from octjax.inference.reference import Features, FeatureStatistics
from octjax.storage.learnt_from import identities
from octjax.storage.store import Store
from octjax.storage.summary import COVARIATES, INSIDE, EncoderSummary, OverlapCheck, combined_name
from octjax.targets.base import OF_OUTPUTS, POOLINGS, Outputs
from octjax.targets.calibration import Calibration, Goal
from octjax.targets.units import Units, is_central
from octjax.training.config.evaluation_spec import EvaluationSpec
from octjax.training.tasks.input_fitting import fit_input_check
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
    tests_train = bool(folds) and store.scans["split"].iloc[rows].eq("train").any()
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
        caution = _ALL_ARE_TESTED.format(one.name) if tests_train and not published else ""
        past = one.name, list(filter(None, [one.source.run])), one.source.has_unknown_past(one.encoder)
        own = [] if one.source.untrained else check_leakage(*past, inside, *outside, if_unlisted=caution)
        grave = [check.caution for check in of_probes + own[:1] if check.status in ("found", "doubt")]
        encoders.append(EncoderSummary(**one.describe(), overlap=in_short(own), cautions=grave))
        checks += own
    return list(dict.fromkeys(checks)), encoders


def central_protocols(protocols: Sequence[Protocol], stores: Mapping[str, Store]) -> dict[Protocol, Protocol]:
    """Narrows each protocol of units to the central slices. There are none if the store has no others."""
    if protocols[0].scoring.unit == "scan":
        return {}
    central = {cohort: is_central(store.scans) for cohort, store in stores.items()}
    return {} if central[INSIDE].all() else {one: one.among(central) for one in protocols}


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
    central: Mapping[Protocol, Protocol] = field(default_factory=dict)
    """What `central_protocols` gives."""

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

        helped = [one for one in self.protocols if len(one.unlabelled)]
        inputs = Inputs(
            features,
            views,
            {one.name: Unlabelled.of(views[0], one.unlabelled, store.scans) for one in helped},
        )
        fitted = self._add_probes(Entry(name, candidate.member), inputs, self.protocols)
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
                preparation=for_channels(preparation(store), store.images.shape[-1]),
                surfaces=store.surfaces,
                check=self._check if encoder else None,
                statistics=FeatureStatistics.fit(views[0][subset.train], views[0][subset.validation]),
            )
            self.models.append(model)
        if self.central:
            central = Entry(central_name(name), candidate.member, training=CENTRAL)
            self._add_probes(central, inputs, list(self.central.values()), OF_OUTPUTS)
        if self.covariates:
            combined = Entry(combined_name(name), candidate.member, training="combined")
            fitted = self._add_clinical(combined, inputs, fitted)
            alone = self.models[-len(self.protocols) :]
            for model, protocol in zip(alone, self.protocols, strict=True) if candidate.member == 0 else ():
                head = fitted[protocol.largest_subset].head
                self.models.append(replace(model, name=combined.encoder, head=head))

    def add_covariates(self) -> None:
        """Fits and scores the baseline that has the clinical columns alone."""
        nothing = {cohort: np.zeros((len(store), 0), np.float32) for cohort, store in self.stores.items()}
        entry, store = Entry(COVARIATES, training="covariates"), self.stores[INSIDE]
        fitted = self._add_clinical(entry, Inputs(nothing, [nothing[INSIDE]]), {})
        shared: dict[str, Any] = {
            "name": COVARIATES,
            "preparation": preparation(store),
            "surfaces": store.surfaces,
        }
        for one in self.protocols:
            head = fitted[one.largest_subset].head
            self.models.append(LabelModel(task_name=one.name, task=one.task, head=head, **shared))
            sample = self._exact.sample(one, one.largest_subset)
            assert self.covariates
            columns = self.covariates.encode(head.covariates, INSIDE, sample.rows)
            self.board.coefficients[one.name] = coefficients(
                head.covariates, columns, sample, one.labels.target
            )

    def add_trained(self, name: str, protocol: Protocol, runs: Sequence[Candidate]) -> None:
        """Scores whole trained models. Each run's seed is a repeat, and its labels a point on the curve."""
        models = {one: cast(LabelModel, one.model) for one in runs}
        largest = max(models.values(), key=lambda model: model.head.labels)
        for candidate, model in models.items():
            record, read = model.runs[0].info, Inputs(self.embed(candidate), []).read
            training = "fine-tuned" if record.start_from else "from scratch"
            entry = Entry(name, 0, record.seed, training, model is largest)
            fitted = self._add_head(entry, Fitted(model.head, read), protocol)
            if central := self.central.get(protocol):
                self._add_head(entry._replace(encoder=central_name(name), training=CENTRAL), fitted, central)
            if model is largest:
                saved = replace(
                    model, name=name, encoder=None, source=str(candidate.source), head=fitted.head
                )
                self.models.append(replace(saved, task=protocol.task, task_name=protocol.name))

    def best_models(self, image_alone: bool = False) -> dict[str, str]:
        """Returns the name of each task's saved model that did best on validation."""
        models = [model for model in self.models if not (image_alone and model.covariates)]
        tasks = dict.fromkeys(model.task_name for model in models)
        return {task: best_on_validation([x for x in models if x.task_name == task]).name for task in tasks}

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
        self, entry: Entry, inputs: Inputs, protocols: Sequence[Protocol], poolings: Sequence[str] = POOLINGS
    ) -> dict[Subset, Fitted]:
        """Fits and scores the probes of one row of the comparison."""
        needed = {subset for one in protocols for subset in one.needed()}
        fitted: dict[Subset, Fitted] = {}
        with progress(f"Probes of {entry.encoder}", len(needed)) as advance:
            for reference, plans in self._batches(protocols):
                plans = [(protocol, subset) for protocol, subset in plans if subset in needed]
                small = [plan for plan in plans if self._exact.is_small(*plan)]
                # For units, the validation split still chooses the pooling.
                if usual := [plan for plan in plans if self._units or plan not in small]:
                    fitted |= self._fit(usual, inputs, poolings, reference, advance)
                linear = [(one, x) for one, x in small if _pooling(fitted.get(x)) in LINEAR]
                fitted |= self._solve(linear, inputs, fitted)
                advance(len(plans) - len(usual))
        self._score(entry, protocols, fitted)
        return fitted

    def _add_clinical(
        self, entry: Entry, inputs: Inputs, of_image: Mapping[Subset, Fitted]
    ) -> dict[Subset, Fitted]:
        """Does the same with the clinical columns, and only for the most labels."""
        plans = [(one, subset) for one in self.protocols for subset in one.needed(only_largest=True)]
        fitted = self._solve(plans, inputs, of_image, self.covariates)
        self._score(entry, self.protocols, fitted, only_largest=True)
        return fitted

    def _score(
        self,
        entry: Entry,
        protocols: Sequence[Protocol],
        fitted: Mapping[Subset, Fitted],
        only_largest: bool = False,
    ) -> None:
        for protocol in protocols:
            for test_set, subsets, largest in protocol.models(only_largest):
                tested = entry._replace(repeat=subsets[0].repeat, saved=largest and entry.run == 0)
                self.board.add(
                    test_set, tested, [fitted[x] for x in subsets], fitted[protocol.largest_subset].head
                )

    def _batches(self, protocols: Sequence[Protocol]) -> Iterator[tuple[Rows, Plans]]:
        """Yields probes that are fitted together, with the rows by which their inputs are standardised."""
        split = self.stores[INSIDE].scans["split"]
        reference = np.flatnonzero(split == "train" if (split == "train").sum() > 1 else split != "test")
        plans = [(protocol, subset) for protocol in protocols for subset in protocol.subsets]
        yield np.arange(len(split)) if protocols[0].folds else reference, plans
        for protocol in protocols:
            for fold in protocol.folds:
                yield fold.others, [(protocol, subset) for subset in fold.subsets]

    def _fit(
        self,
        plans: Plans,
        inputs: Inputs,
        poolings: Sequence[str],
        reference: Rows,
        advance: Callable[..., None],
    ) -> dict[Subset, Fitted]:
        targets = {name: by_view[: len(inputs.views)] for name, by_view in self._targets.items()}
        problems = [
            Problem(targets[protocol.name], protocol.labels.target, subset.train, subset.validation)
            for protocol, subset in plans
        ]
        features, read, settings = inputs.stacked(), partial(inputs.read, INSIDE), self._exact.settings
        counts = {x: self._counts(x.train, x.validation) for _, x in plans}
        if units := self._units:
            options = units.fit(
                features, problems, plans[0][0].scoring.methods(poolings), settings, reference
            )
            advance(len(plans))
            heads = [
                units.best_head(
                    own, one.labels, x.validation, read, x.labels, counts[x], settings.positive_weight
                )
                for (one, x), own in zip(plans, options, strict=True)
            ]
        else:
            probes = fit_probes(features, problems, settings, reference, advance)
            heads = []
            for (one, x), probe in zip(plans, probes, strict=True):
                fits, rows = Fits([probe], [x.train], np.zeros_like(x.validation)), x.validation
                unlabelled = inputs.unlabelled.get(one.name)
                heads.append(self._head(fits, one, rows, probe(read(rows)), x.labels, counts[x], unlabelled))
        return {subset: Fitted(head, inputs.read) for (_, subset), head in zip(plans, heads, strict=True)}

    def _solve(
        self,
        plans: Plans,
        inputs: Inputs,
        pooled_as: Mapping[Subset, Fitted],
        clinic: Covariates | None = None,
    ) -> dict[Subset, Fitted]:
        """Fits probes exactly, with any clinical columns. Units are `pooled_as` in an earlier fit."""

        def solve(protocol: Protocol, sample: Sample, method: str, labelled: int) -> Fitted:
            covariates = clinic.fit(sample.train, self._patients) if clinic else ()
            columns = clinic.encode(covariates, INSIDE, sample.rows) if clinic else None
            features = np.stack([view[sample.rows] for view in inputs.views])
            solution, outputs = self._exact.solve(protocol, sample, features, columns, method)
            rows, counts = sample.validation, self._counts(sample.train, sample.validation)
            counts |= {"inner_folds": folds} if (folds := len(sample.folds.learns) - 1) else {}
            if units := self._units:
                option = units.option(solution.probe, method, sample.train)
                head = units.head(option, protocol.labels, rows, outputs, labelled, counts)
            else:
                held_out, fits = outputs(np.arange(len(rows))), sample.fits(solution)
                unlabelled = None if clinic else inputs.unlabelled.get(protocol.name)
                head = self._head(fits, protocol, rows, held_out, labelled, counts, unlabelled)
            read = partial(clinic.joined, covariates, inputs) if clinic else inputs.read
            return Fitted(replace(head, covariates=covariates), read)

        fitted, solved = {}, {}
        for protocol, subset in plans:
            sample, method = self._exact.sample(protocol, subset), _pooling(pooled_as.get(subset))
            # Like attention and the maximum, pooled features can find a lesion that few slices show.
            method = method if method in LINEAR else "features"
            if (key := (protocol, sample.key, method, subset.labels)) not in solved:
                solved[key] = solve(protocol, sample, method, subset.labels)
            fitted[subset] = solved[key]
        return fitted

    @threadpool_limits.wrap(1, "blas")  # Its products are small, and threads would only wait for each other.
    def _head(
        self,
        fits: Fits,
        protocol: Protocol,
        rows: Rows,
        outputs: Outputs,
        labelled: int,
        counts: dict[str, int],
        unlabelled: Unlabelled | None,
    ) -> Head:
        """Calibrates and scores a probe of single scans, by the held-out `outputs` of these rows."""
        labels, probe, targets = protocol.labels, fits.probes[-1], protocol.labels.targets[rows]

        def calibrate(among: np.ndarray | slice = slice(None)) -> Calibration | None:
            return labels.target.calibrate(
                targets[among], outputs[among], self._patients[rows][among], self.goal
            )

        calibration = calibrate()
        if (
            unlabelled
            and calibration
            and (better := unlabelled.improve(fits, labels, rows, outputs, calibration))
        ):
            probe, outputs, added = better
            calibration, counts = calibrate(), counts | {"unlabelled_scans": added}
        # Chosen scans are typical of their classes, and too many are of rare ones, so they set no threshold.
        random: Any = slice(None)
        if calibration and protocol.random is not None and labels.can_score(rows[protocol.random[rows]]):
            random = protocol.random[rows]
            calibration = replace(calibrate(random) or calibration, caution=calibration.caution)
        if calibration and protocol.is_of_classes and self._exact.settings.balanced_decisions:
            # Whether several classes gain by it is only a choice, for which the chosen rare ones are needed.
            among = random if labels.target.positive_class else slice(None)
            usual = unlabelled.logits(probe) if unlabelled and len(unlabelled.rows) > len(rows) else outputs
            calibration = calibration.balanced(targets[among], outputs[among], usual)
        return Head(probe, calibration, labels.score(rows, outputs).value, labelled, counts)

    def _counts(self, train: Rows, validation: Rows) -> dict[str, int]:
        counts = {"train_scans": len(train), "train_patients": len(set(self._patients[train]))}
        counts |= {"train_units": len(np.unique(self._units.index[train]))} if self._units else {}
        return counts | {"validation_scans": len(validation)}

    def _add_head(self, entry: Entry, fitted: Fitted, protocol: Protocol) -> Fitted:
        """Tests a trained head. It is calibrated anew for a goal, or for slices that it is not used to."""
        head, labels, store, scoring = fitted.head, protocol.labels, self.stores[INSIDE], protocol.scoring
        rows = np.flatnonzero(labels.known & (store.scans["split"] == "val"))
        units, read = Units.gather(store.scans, labels, rows, scoring.unit), partial(fitted.inputs, INSIDE)
        goal = self.goal if labels.target.positive_class else None
        if goal or (self._units and not head.pooler) or entry.training == CENTRAL:
            if not (len(units.rows) and labels.target.can_score(labels.target.codes(units.targets))):
                raise InputError(
                    f"The threshold of {entry.encoder} cannot be chosen anew, as the val split lacks a class "
                    f"of {protocol.name}. Prepare the store with a larger val"
                    + (f", or leave out --{goal.metric}." if goal else "."),
                    "one-class",
                )
            rows = (
                units.rows[is_central(store.scans)[units.rows]] if entry.training == CENTRAL else units.rows
            )
            if self._units:
                train = protocol.largest_subset.train
                options = [self._units.option(head.probe, x, train) for x in scoring.methods(OF_OUTPUTS)]
                options = [(head.probe, head.pooler)] if head.pooler else options
                head = self._units.best_head(options, labels, rows, read, head.labels, head.counts)
            else:
                validated = labels.targets[rows], head.probe(read(rows)), self._patients[rows]
                head = replace(head, calibration=labels.target.calibrate(*validated, goal))
        for test_set in protocol.test_sets.values():
            self.board.add(test_set, entry, [fitted := fitted._replace(head=head)])
        return fitted

    @cached_property
    def _patients(self) -> np.ndarray:
        return self.stores[INSIDE].scans["patient_id"].to_numpy()

    @cached_property
    def _check(self) -> InputCheck | None:
        """All the saved probes share one, of the scans that they learnt from."""
        subsets = [protocol.largest_subset for protocol in self.protocols]
        learnt = [subset.train for subset in subsets] + [protocol.unlabelled for protocol in self.protocols]
        train = np.unique(np.concatenate(learnt))
        held_out = np.setdiff1d(np.concatenate([subset.validation for subset in subsets]), train)
        return fit_input_check(self.stores[INSIDE], train, held_out)

    @cached_property
    def _units(self) -> UnitProbes | None:
        unit = self.protocols[0].scoring.unit
        return None if unit == "scan" else UnitProbes(self.stores[INSIDE], unit, self.goal)

    @cached_property
    def _exact(self) -> ExactProbes:
        return ExactProbes(self.stores[INSIDE].scans, self.spec.probes[self.spec.probe], self._targets)

    @cached_property
    def _caches(self) -> dict[str, FeatureCache]:
        return {cohort: FeatureCache(store, self.spec.cache) for cohort, store in self.stores.items()}

    @cached_property
    def _targets(self) -> dict[str, np.ndarray]:
        """Each task's targets: once, or for each view if they move with the image."""
        store, targets = self.stores[INSIDE], {}
        views = self._views(Preprocessing(store.images.shape[1:3]))
        for protocol in self.protocols:
            target, by_view = protocol.labels.target, [protocol.labels.targets]
            if (annotations := target.annotations(store)) is not None:
                seeds = range(self.spec.views.get("count", 0))
                by_view += [targets_in_views(target, annotations, views, seed) for seed in seeds]
            targets[protocol.name] = np.stack(by_view)
        return targets

    def _views(self, preprocessing: Preprocessing) -> Views:
        return preprocessing.weak_views(**{name: x for name, x in self.spec.views.items() if name != "count"})


def _pooling(fitted: Fitted | None) -> str:
    return fitted.head.pooler.method if fitted and fitted.head.pooler else "mean"
