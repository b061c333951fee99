"""Scores fitted models on their test sets, and writes the tables of `evaluate` and `validate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from flax.traverse_util import unflatten_dict

from octjax.common.files import whole_file
from octjax.errors import some
from octjax.evaluation.scoring import predictions_file
from octjax.evaluation.scoring.comparison import CENTRAL, POINT, compare
from octjax.evaluation.scoring.flow import describe_cohort, describe_test_set
from octjax.evaluation.scoring.scorer import DIFFERENCE, by_metric, estimates, score, score_predictions
from octjax.evaluation.scoring.subgroups import FEWEST_IN_A_CLASS, score_groups
from octjax.evaluation.scoring.test_sets import Fitted, TestSet
from octjax.inference.labels import Head
from octjax.inference.pooling import Pooler
from octjax.inference.reference import caution_of, internal_results
from octjax.statistics import Estimate
from octjax.storage.migrations.results import former_agreement
from octjax.storage.run import Run
from octjax.storage.summary import (
    COVARIATES,
    INSIDE,
    Coefficient,
    InternalResults,
    SavedModel,
    Summary,
    TaskSummary,
)
from octjax.storage.task import Task
from octjax.targets.base import Predictions
from octjax.targets.survival.conversion import crossings

_MODEL, _SCORE = [*POINT, "run", "repeat"], ["metric", *Estimate._fields]
_SIZES = ["scans", "patients", "count", "too_small"]
_COEFFICIENTS = ["cohort", "task", "encoder", "term", "effect", *Estimate._fields, "p"]
_COLUMNS = {
    "classes": [*_MODEL, "class", *_SCORE, *_SIZES],
    "subgroups": [*_MODEL, "column", "group", *_SCORE, *DIFFERENCE, *_SIZES, "rest_too_small"],
}


class Entry(NamedTuple):
    """Which model a result is of."""

    encoder: str
    run: int = 0
    """Its number among the encoders of that name, which are pretraining seeds."""
    repeat: int = 0
    training: str = "frozen"
    saved: bool = False
    """True for the one model of each encoder and task that the report describes in full."""


@dataclass(eq=False)
class Scoreboard:
    run: Run
    test_sets: Sequence[TestSet]
    predictions: predictions_file.PredictionsFile

    figures: dict[tuple[str, ...], Any] = field(default_factory=dict)
    """By their path in the summary."""
    saved: dict[tuple[str, str, str], SavedModel] = field(default_factory=dict)
    """By cohort, task and encoder."""
    coefficients: dict[str, list[Coefficient]] = field(default_factory=dict)
    """By task."""
    _repeats: list[tuple[dict[str, Any], pd.DataFrame]] = field(default_factory=list)
    """Each model's columns and scores. They are joined at the end, as many wide tables are slow to make."""
    _parts: dict[str, list[pd.DataFrame]] = field(default_factory=lambda: {name: [] for name in _COLUMNS})
    _windows: dict[str, list[tuple[Task, pd.Series]]] = field(default_factory=dict)
    """Each encoder's risks of conversion within a window, for the inside test scans or units."""

    @classmethod
    @contextmanager
    def open(cls, run: Run, test_sets: Sequence[TestSet]) -> Iterator["Scoreboard"]:
        """Yields a board whose `predictions.csv` appears when the block ends."""
        with whole_file(run.path / predictions_file.FILE) as file:
            yield cls(run, test_sets, predictions_file.PredictionsFile(file, test_sets))

    def add(
        self,
        test_set: TestSet,
        entry: Entry,
        by_fold: Sequence[Fitted],
        saved: Head | None = None,
        internal: InternalResults | None = None,
    ) -> None:
        """Tests one model or, under cross-validation, the model of each fold on that fold.

        `saved` is the one that the folds' models stand for. `internal` has a fixed model's own results.
        """
        cohort, labels, scoring = test_set.cohort, test_set.labels, test_set.scoring
        target, heads = labels.target, [fitted.head for fitted in by_fold]
        folds = test_set.folds[entry.repeat % len(test_set.folds)]
        of_scans, of_units = test_set.predict(by_fold, folds)

        model: dict[str, Any] = {"cohort": cohort, "task": test_set.name, "labels": heads[0].labels}
        model |= entry._asdict()
        counts = {x: round(np.mean([head.counts.get(x, 0) for head in heads])) for x in heads[0].counts}
        facts = {
            "validation_scans": np.nan,  # Of a model of a unit, a federation knows only the units.
            **counts,
            "test_scans": len(test_set.rows),
            "test_patients": test_set.patients.max() + 1,
            "validation": np.mean([head.validation for head in heads]),
            "unit": labels.unit,
            "note": test_set.remark,
            "per": scoring.unit,
            "test_count": len(of_units.rows),
            "folds": test_set.fold_count,
        }
        if scoring.unit != "scan":
            methods = (head.pooler.method if head.pooler else scoring.pooling for head in heads)
            facts["pooling"] = " ".join(dict.fromkeys(methods))
        table = score_predictions(labels, of_units, [test_set.all_units])
        self._repeats.append((model | facts, table))

        plain, decisions = (
            [target.decisions(head.calibration_for(per, scoring.pooling)) for head in heads]
            for per in ("scan", scoring.unit)
        )
        thresholds = [one["threshold"] for one in plain], [one["threshold"] for one in decisions]
        self.predictions.add(test_set, model, (of_scans, of_units), thresholds)
        if not entry.saved:
            return
        self._add_parts(test_set, of_units, model)
        if entry.training == CENTRAL:
            return
        self._add_figures(test_set, of_scans, of_units, entry.encoder)
        key = cohort, test_set.name, entry.encoder
        described = self.saved[key] = SavedModel(**model, **_over_folds(decisions), scores=estimates(table))
        head = saved or heads[0]
        described.unlabelled_scans = head.counts.get("unlabelled_scans", 0)
        described.inner_folds = heads[0].counts.get("inner_folds", 0)
        if described.inner_folds:
            described.labels = counts.get("train_units", counts["train_scans"])
        described.labelled, own = head.labelled, head.pooler.unit if head.pooler else "scan"
        if scoring.unit != "scan":
            described.pooling = (head.pooler or Pooler(scoring.unit, scoring.pooling)).describe(target)
        if (
            scoring.unit != own
            and head.calibration
            and head.calibration is head.calibration_for(scoring.unit, scoring.pooling)
        ):
            whole = "single scans" if own == "scan" else f"{own}s"
            described.rule += f" Risks and decisions were fitted to {whole}, not to {scoring.unit}s."
        if cohort == INSIDE:
            described.inside = _internal_results(test_set, of_units, described.scores)
        internal = internal or self.saved[INSIDE, *key[1:]].inside
        cautions = [
            caution_of(target, head.calibration, internal),
            _flat(decisions, target.decisions(head.calibration)),
        ]
        described.caution = " ".join(filter(None, cautions))

    def table(self, name: str) -> pd.DataFrame:
        """Returns the saved models' scores for each of their "classes" or their "subgroups"."""
        return pd.concat(self._parts[name] or [pd.DataFrame()]).reindex(columns=_COLUMNS[name])

    def cautions(self) -> list[str]:
        """Returns a warning for each model in the report that may be no better than chance."""
        return [
            f"{task}, {encoder}: {model.caution}"
            for (cohort, task, encoder), model in self.saved.items()
            if cohort == INSIDE and model.caution
        ]

    def crossings(self) -> list[str]:
        """Returns one warning if any encoder's risk within a window is above that within a longer one."""
        found = {name: text for name, risks in self._windows.items() for text in crossings(risks)}
        others = f" The risks of {some(list(found)[1:])} cross too." if len(found) > 1 else ""
        return [f"{name}: {text}{others}" for name, text in list(found.items())[:1]]

    def summary(
        self,
        main_encoders: Mapping[str, str],
        covariates: Sequence[str] = (),
        of_images: Mapping[str, str] = {},
        **more: Any,
    ) -> Summary:
        """Returns what the board knows of cohorts, tasks, models and figures, with `more` fields."""
        tasks = [
            TaskSummary(
                name=name,
                **{key: getattr(target.task, key) for key in ("kind", "label", "window_days")},
                definition=target.definition,
                metric=target.metrics[0].name,
                main_encoder=main_encoders[name],
                image_encoder=of_images.get(name, "") if covariates else "",
                coefficients=self.coefficients.get(name, []),
                cohorts={
                    x.cohort: describe_test_set(x, covariates) for x in self.test_sets if x.name == name
                },
            )
            for name, target in {one.name: one.labels.target for one in self.test_sets}.items()
        ]
        stores, folds = {one.cohort: one.store for one in self.test_sets}, self.test_sets[0].fold_count
        return Summary(
            cohorts={cohort: describe_cohort(cohort, store) for cohort, store in stores.items()},
            tasks=tasks,
            models=unflatten_dict(self.saved),
            figures=unflatten_dict(self.figures),
            covariates=list(covariates),
            folds=folds,
            dealt_anew=bool(folds),
            **more,
        )

    def write(self, summary: Summary, baseline: str, versus: Mapping[str, str]) -> None:
        """Writes the summary and the tables. `results.csv` comes last, as it marks the run as finished."""
        if former := former_agreement(self.run.path):
            former.unlink()
        summary.write(self.run)
        models, scores = zip(*self._repeats, strict=True)
        repeats = pd.DataFrame(models).join(pd.concat(dict(enumerate(scores))).droplevel(1))
        repeats, seed = repeats.reset_index(drop=True), self.test_sets[0].scoring.seed
        tables = {name: self.table(name) for name in _COLUMNS} | compare(repeats, baseline, versus, seed)
        if self.coefficients:
            rows = [
                {"cohort": INSIDE, "task": task, "encoder": COVARIATES, "term": x.term, "effect": x.effect}
                | x.estimate._asdict()
                | {"p": x.p}
                for task, terms in self.coefficients.items()
                for x in terms
            ]
            tables = {"coefficients": pd.DataFrame(rows, columns=_COEFFICIENTS)} | tables
        for name, table in tables.items():
            self.run.write_table(name, table)

    def _add_parts(self, test_set: TestSet, of_units: Predictions, model: dict[str, Any]) -> None:
        labels, whole, scans = test_set.labels, test_set.all_units, np.bincount(test_set.units.index)
        if by_class := labels.target.class_scores(of_units, whole.weights):
            sizes = test_set.classes.assign(too_small=test_set.classes["patients"] < FEWEST_IN_A_CLASS)
            classes = [replace(whole, columns=model | {"class": x, **sizes.loc[x]}) for x in by_class]
            self._parts["classes"].append(score(lambda x: by_metric(by_class[x.columns["class"]]), classes))
        for column, groups in test_set.subgroups.items():
            table = score_groups(groups, labels, of_units, test_set.resample, scans)
            self._parts["subgroups"].append(table.assign(column=column, **model))

    def _add_figures(
        self, test_set: TestSet, of_scans: Predictions, of_units: Predictions, name: str
    ) -> None:
        target, cohort, task = test_set.labels.target, test_set.cohort, test_set.name
        self.figures |= {(kind, cohort, task, name): data for kind, data in target.figures(of_units).items()}
        if cohort == INSIDE:
            examples = target.examples(of_scans, test_set.store, name)
            self.figures |= {(target.task.kind, task, *path): data for path, data in examples.items()}
        if cohort == INSIDE and target.task.window_days:
            risks = pd.Series(of_units.risks[:, 0], of_units.rows)
            self._windows.setdefault(name, []).append((target.task, risks))


def _internal_results(
    test_set: TestSet, of_units: Predictions, scores: dict[str, Estimate]
) -> InternalResults:
    labels, split = test_set.labels, "cross-validation" if test_set.fold_count else "test"
    by_class = labels.target.class_scores(of_units, test_set.all_units.weights)
    sizes = np.bincount(test_set.units.index)
    return internal_results(split, labels, of_units, scores, by_class, test_set.scoring.unit, sizes)


def _over_folds(decisions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Joins what `Target.decisions` says of each fold's model. They have no signal only if none has."""
    best = min(decisions, key=lambda one: one["no_signal"])
    thresholds = [one["threshold"] for one in decisions]
    return best if len(decisions) == 1 else best | {"threshold": None, "thresholds": thresholds}


def _flat(decisions: Sequence[dict[str, Any]], own: dict[str, Any]) -> str:
    """Tells of folds, or of pooled scores, that were all given one risk, where the saved model may not be."""
    flat = sum(one["no_signal"] for one in decisions)
    already_said = len(decisions) == 1 and own["no_signal"]
    where = f"In {flat} of {len(decisions)} folds" if len(decisions) > 1 else "For pooled scores"
    text = f"{where}, validation showed no signal, so all get one risk and one decision."
    return text if flat and not already_said else ""
