"""Scores fitted models on their test sets, and writes the tables of `evaluate` and `validate`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from flax.traverse_util import unflatten_dict

from octjax.common.files import whole_file, write_whole
from octjax.common.spreadsheets import as_csv
from octjax.errors import some
from octjax.evaluation.probes.protocol import INSIDE, Protocol
from octjax.evaluation.scoring import predictions_file
from octjax.evaluation.scoring.chance import caution_of
from octjax.evaluation.scoring.comparison import Comparison, Point, Trial
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.subgroups import DIFFERENCE
from octjax.evaluation.scoring.test_sets import TestSet
from octjax.statistics import Draws, Estimate
from octjax.storage.run import Run
from octjax.storage.task import Task
from octjax.targets.base import Outputs, Predictions
from octjax.targets.survival.conversion import crossings
from octjax.training.tasks.predictor import Head
from octjax.training.tasks.reference import Inside, as_interval

_MODEL = (*Point._fields, "run", "repeat")
_COUNTS = ("scans", "patients", "count", "too_small")
_CLASS_COLUMNS = (*_MODEL, "class", "metric", *Estimate._fields, *_COUNTS)
_SUBGROUP_COLUMNS = (
    *_MODEL,
    "column",
    "group",
    "metric",
    *Estimate._fields,
    *DIFFERENCE,
    *_COUNTS,
    "rest_too_small",
)


class Entry(NamedTuple):
    """Which model a result is of."""

    encoder: str
    member: int = 0
    repeat: int = 0
    training: str = "frozen"
    kept: bool = False
    """True for the one model of each encoder and task that the report describes in full."""


class Fitted(NamedTuple):
    head: Head
    outputs: Callable[[str, np.ndarray], Outputs]
    """Takes a cohort and rows of its store."""


@dataclass(eq=False)
class Scoreboard:
    run: Run
    protocols: Sequence[Protocol]
    scoring: Scoring
    predictions: predictions_file.PredictionsFile

    figures: dict[tuple[str, ...], Any] = field(default_factory=dict)
    """By their path in `summary.json`, as are the models."""
    _models: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict)
    _trials: list[Trial] = field(default_factory=list)
    _classes: list[dict[str, Any]] = field(default_factory=list)
    _subgroups: list[dict[str, Any]] = field(default_factory=list)
    _windows: dict[str, list[tuple[Task, pd.Series]]] = field(default_factory=dict)
    """Each encoder's risks of conversion within a window, for the inside test scans."""

    @classmethod
    @contextmanager
    def open(cls, run: Run, protocols: Sequence[Protocol], scoring: Scoring) -> Iterator["Scoreboard"]:
        """Yields a board whose `predictions.csv` appears when the block ends."""
        test_sets = [test_set for protocol in protocols for test_set in protocol.test_sets.values()]
        with whole_file(run.path / predictions_file.FILE) as file:
            yield cls(run, protocols, scoring, predictions_file.PredictionsFile(file, test_sets))

    def add(
        self,
        protocol: Protocol,
        cohort: str,
        entry: Entry,
        by_fold: Sequence[Fitted],
        saved: Head | None = None,
        inside: Inside | None = None,
    ) -> None:
        """Tests one model on a cohort or, under cross-validation, the model of each fold on that fold.

        `saved` is the one that the folds' models stand for. `inside` has a fixed model's own results.
        """
        test_set, heads = protocol.test_sets[cohort], [fitted.head for fitted in by_fold]
        target, calibrations = test_set.labels.target, [head.calibration for head in heads]
        outputs = _outputs(test_set.rows, test_set.folds_in(entry.repeat), cohort, by_fold)
        of_scans, of_units = test_set.predict(outputs, calibrations, entry.repeat)
        scores = test_set.score(of_units)

        point = Point(cohort, protocol.name, entry.encoder, heads[0].labels)
        counts = {name: round(np.mean([head.counts[name] for head in heads])) for name in heads[0].counts}
        counts |= {"test_scans": len(test_set.rows), "test_patients": len(np.unique(of_scans.patients))}
        facts = {"training": entry.training, "unit": test_set.labels.unit, "note": test_set.remark} | {
            "per": self.scoring.unit,
            "test_count": len(of_units.rows),
            "folds": len(heads) if len(heads) > 1 else 0,
        }
        validation = float(np.mean([head.validation for head in heads]))
        self._trials.append(Trial(point, entry.member, entry.repeat, scores, validation, counts, facts))

        model: dict[str, Any] = point._asdict() | {"run": entry.member, "repeat": entry.repeat}
        pooled = [one and one.for_pooled(self.scoring.pooled_as) for one in calibrations]
        plain, decisions = ([target.decisions(one) for one in side] for side in (calibrations, pooled))
        thresholds = [one["threshold"] for one in plain], [one["threshold"] for one in decisions]
        self.predictions.add(test_set, model | {"saved": entry.kept}, (of_scans, of_units), thresholds)
        if not entry.kept:
            return
        self._classes += [model | row for row in test_set.score_classes(of_units)]
        self._subgroups += [model | row for row in test_set.score_subgroups(of_units)]
        self.figures |= {(kind, *point[:3]): data for kind, data in target.figures(of_units).items()}
        described = _over_folds(decisions) | {name: model[name] for name in ("labels", "run", "repeat")}
        described["scores"] = {metric: as_interval(draws) for metric, draws in scores.items()}
        if self.scoring.unit != "scan" and any(
            one and one is x for one, x in zip(pooled, calibrations, strict=True)
        ):
            described["rule"] += (
                f" Risks and decisions were fitted to single scans, not to {self.scoring.unit}s."
            )
        if cohort == INSIDE and protocol.task.window_days:
            risks = pd.Series(of_scans.risks[:, 0], of_scans.rows)
            self._windows.setdefault(entry.encoder, []).append((protocol.task, risks))
        if cohort == INSIDE:
            examples = target.examples(of_scans, test_set.store, entry.encoder)
            self.figures |= {(protocol.task.kind, protocol.name, *path): x for path, x in examples.items()}
            described["inside"] = asdict(self._inside(test_set, of_scans, scores))
        if own := self._models.get((INSIDE, *point[1:3]), described).get("inside"):
            inside = Inside(**own)
        cautions = [caution_of(target, (saved or heads[0]).calibration, inside), _flat(decisions, plain)]
        described["caution"] = " ".join(filter(None, cautions))
        self._models[point[:3]] = described

    def classes(self) -> pd.DataFrame:
        return pd.DataFrame(self._classes, columns=_CLASS_COLUMNS)

    def cautions(self) -> list[str]:
        """Returns a warning for each model in the report that may be no better than chance."""
        cautioned = [(path, x["caution"]) for path, x in self._models.items() if path[0] == INSIDE]
        return list(
            dict.fromkeys(
                f"{task}, {encoder}: {caution}" for (_, task, encoder), caution in cautioned if caution
            )
        )

    def crossings(self) -> list[str]:
        """Returns one warning if any encoder's risk within a window is above that within a longer one."""
        found = {name: text for name, risks in self._windows.items() for text in crossings(risks)}
        others = f" The risks of {some(list(found)[1:])} cross too." if len(found) > 1 else ""
        return [f"{name}: {text}{others}" for name, text in list(found.items())[:1]]

    def write(
        self,
        summary: Mapping[str, Any],
        baseline: str,
        main_encoders: Mapping[str, str] | None = None,
        versus: Mapping[str, str] | None = None,
    ) -> None:
        """Writes the tables, and `summary` with what the board knows of tasks, models and figures.

        A task's main encoder is the baseline unless it is named. `versus` sets encoders against others.
        """
        tasks = [
            protocol.describe(summary.get("covariates", ()))
            | {"main_encoder": (main_encoders or {}).get(protocol.name, baseline)}
            for protocol in self.protocols
        ]
        found = {
            "tasks": tasks,
            "folds": max(test_set.fold_count for test_set in self.protocols[0].test_sets.values()),
            "dealt_anew": bool(self.protocols[0].folds),
            "models": unflatten_dict(self._models),
        }
        summary = {"covariates": [], "notes": [], **summary, **found, "figures": unflatten_dict(self.figures)}
        write_whole(self.run.path / Run.SUMMARY, json.dumps(summary).encode())
        comparison = Comparison(self._trials, baseline, self.scoring.seed, versus or {})
        tables = {
            "classes": self.classes(),
            "subgroups": pd.DataFrame(self._subgroups, columns=_SUBGROUP_COLUMNS),
            "repeats": comparison.repeats(),
            "differences": comparison.differences(),
            "labels_needed": comparison.labels_needed(),
            "agreement": comparison.results("agreement"),
            "results": comparison.results(),  # last, as it marks the run as finished
        }
        for name, table in tables.items():
            write_whole(self.run.path / f"{name}.csv", as_csv(table))

    def _inside(self, test_set: TestSet, of_scans: Predictions, scores: dict[str, Draws]) -> Inside:
        """Returns the results for single scans, which `validate` sets beside those of another cohort."""
        labels, patients, weights = test_set.labels, of_scans.patients, test_set.weights
        if self.scoring.unit != "scan":
            weights = test_set.resample(patients)
            scores = labels.scores(of_scans, weights)
        split, names = "cross-validation" if test_set.fold_count else "test", labels.target.class_names
        by_class = labels.target.class_scores(of_scans, weights)
        return Inside.of(split, scores, patients, labels.codes(test_set.rows), names, labels.unit, by_class)


def _outputs(rows: np.ndarray, folds: np.ndarray, cohort: str, by_fold: Sequence[Fitted]) -> Outputs:
    parts = [one.outputs(cohort, rows[folds == fold]) for fold, one in enumerate(by_fold)]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts)[np.argsort(folds, kind="stable").argsort()]


def _over_folds(decisions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Joins what `Target.decisions` says of each fold's model."""
    if len(decisions) == 1:
        return dict(decisions[0])
    return {
        "threshold": None,
        "thresholds": [one["threshold"] for one in decisions],
        "rule": min(decisions, key=lambda one: one["no_signal"])["rule"],
        "no_signal": all(one["no_signal"] for one in decisions),
    }


def _flat(decisions: Sequence[dict[str, Any]], of_scans: Sequence[dict[str, Any]]) -> str:
    """Tells of folds, or of pooled scores, that were all given one risk, where the saved model may not be."""
    if not (flat := sum(one["no_signal"] for one in decisions)) or [x["no_signal"] for x in of_scans] == [
        True
    ]:
        return ""
    where = f"In {flat} of {len(decisions)} folds" if len(decisions) > 1 else "For pooled scores"
    return f"{where}, validation showed no signal, so all get one risk and one decision."
