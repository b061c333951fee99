"""Puts each entrant through the protocols, and gathers scores, predictors and the numbers for figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from octjax.augment import Preprocessing
from octjax.data.store import Store
from octjax.errors import InputError
from octjax.evaluation import illustrations
from octjax.evaluation.calibration import Calibration, calibrate
from octjax.evaluation.comparison import Point, Trial
from octjax.evaluation.entrants import Entrant
from octjax.evaluation.features import FeatureCache, Features, read_features, weak_views
from octjax.evaluation.linear import Probe, Problem, Settings
from octjax.evaluation.predictor import Predictor, digest, synthesise
from octjax.evaluation.probes import fit_probes
from octjax.evaluation.protocol import Protocol
from octjax.evaluation.scoring import main_score, unit
from octjax.evaluation.subsets import Subset
from octjax.evaluation.surfaces import central_columns, surfaces_in_views
from octjax.progress import progress


@dataclass(eq=False)
class Study:
    stores: Mapping[str, Store]
    protocols: Sequence[Protocol]
    settings: Settings
    views: Mapping[str, Any]
    """The config's section: how many augmented views of each scan to cache, and how strong they are."""
    cache: str | None

    trials: list[Trial] = field(default_factory=list)
    predictors: list[Predictor] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=lambda: defaultdict(dict))

    def add_frozen(self, entrant: Entrant, name: str, synthesis_days: float | None = None) -> None:
        """Fits and scores a probe for every subset of every task."""
        encoder, store = entrant.encoder, self.stores["test"]
        plain = self.embed(entrant)
        if entrant.member == 0 and synthesis_days is None:
            self.figures["distances"][name] = illustrations.distance_by_gap(store, plain["test"])
            self.figures["displacements"][name] = encoder and illustrations.displacements(
                store, encoder, plain["test"]
            )
        features = {cohort: synthesise(encoder, values, synthesis_days) for cohort, values in plain.items()}
        views = [features["test"]]
        for seed in range(self.views["count"]) if encoder else ():
            assert encoder
            view = self._caches["test"].augmented(
                encoder, weak_views(self.views, encoder.preprocessing), seed
            )
            views.append(synthesise(encoder, view, synthesis_days))

        targets = {protocol: own[: len(views)] for protocol, own in self._targets.items()}
        plans = [(protocol, subset) for protocol in self.protocols for subset in protocol.subsets]
        problems = [
            Problem(targets[protocol], protocol.task.regression, subset.train, subset.validation)
            for protocol, subset in plans
        ]
        with progress(f"Probes of {name}", len(problems)) as advance:
            reference = np.flatnonzero(store.scans["split"] == "train")
            reference = reference if len(reference) > 1 else np.flatnonzero(store.scans["split"] != "test")
            probes = fit_probes(np.stack(views), problems, self.settings, reference, advance)

        for (protocol, subset), probe in zip(plans, probes, strict=True):
            shown = entrant.member == 0 and subset is protocol.showcase
            calibration, score = self.add_model(
                name, entrant.member, "frozen", protocol, subset, probe, features, shown
            )
            if shown:
                origin = entrant.source, encoder and digest(encoder), synthesis_days
                head = protocol.name, protocol.task, probe, calibration, score, store.images.shape[1:]
                self.predictors.append(Predictor(name, *origin, *head))

    def add_model(
        self,
        name: str,
        member: int,
        training: str,
        protocol: Protocol,
        subset: Subset,
        probe: Probe,
        features: Mapping[str, Features],
        shown: bool,
    ) -> tuple[Calibration | None, float]:
        """Calibrates on validation and scores on each cohort. Returns the calibration and the validation score."""
        store, labels = self.stores["test"], protocol.labels
        outputs = probe(features["test"][subset.validation])
        calibration = (
            None if labels.task.regression else calibrate(labels.targets[subset.validation], outputs)
        )
        validation = float(main_score(labels, subset.validation, outputs, np.ones((len(outputs), 1)))[0])
        for cohort, exam in protocol.exams.items():
            outputs = probe(features[cohort][exam.rows])
            counts = {
                "train_scans": len(subset.train),
                "train_patients": store.scans["patient_id"].iloc[subset.train].nunique(),
                "validation_scans": len(subset.validation),
                "test_scans": len(exam.rows),
                "test_patients": len(set(exam.patients)),
            }
            facts = {"training": training, "unit": unit(labels.task, exam.store)[0], "note": exam.remark}
            point, scores = (
                Point(cohort, protocol.name, name, subset.labels),
                exam.score(outputs, calibration),
            )
            in_unit = validation * unit(labels.task, store)[1]
            self.trials.append(Trial(point, member, subset.repeat, scores, in_unit, counts, facts))
            if shown and calibration:
                curves = self.figures["curves"].setdefault(cohort, {}).setdefault(protocol.name, {})
                curves[name] = illustrations.classifier_curves(exam, outputs, calibration)
            if shown and labels.task.kind == "layers" and cohort == "test":
                examples = self.figures["layers"].setdefault(
                    protocol.name, illustrations.layer_examples(exam)
                )
                examples["predicted"][name] = illustrations.layer_outlines(exam, outputs)
        return calibration, validation

    def embed(self, entrant: Entrant) -> dict[str, Features]:
        """The features of each cohort's scans."""
        if entrant.encoder:
            features = {cohort: cache.plain(entrant.encoder) for cohort, cache in self._caches.items()}
        else:
            features = {
                cohort: read_features(Path(str(entrant.source)), store)
                for cohort, store in self.stores.items()
            }
        if not all(np.isfinite(values).all() for values in features.values()):
            raise InputError(
                f"Some features of {entrant.name} are NaN or infinite. Mend it, or leave it out."
            )
        return features

    @cached_property
    def _caches(self) -> dict[str, FeatureCache]:
        return {cohort: FeatureCache(store, self.cache) for cohort, store in self.stores.items()}

    @cached_property
    def _targets(self) -> dict[Protocol, np.ndarray]:
        """Each task's targets; those of layers, which move with the image, for each view."""
        store, targets = self.stores["test"], {}
        views = weak_views(self.views, Preprocessing(store.images.shape[1:3]))
        for protocol in self.protocols:
            own = [protocol.labels.targets]
            for seed in range(self.views["count"]) if protocol.task.kind == "layers" else ():
                assert store.layers is not None
                moved = surfaces_in_views(store.layers, store.images.shape[1], views, seed)
                own.append(central_columns(moved, protocol.task.columns))
            targets[protocol] = np.stack(own)
        return targets
