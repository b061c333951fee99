"""The one way out of a site. Every reply is made here, and here the coordinator puts the replies together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError
from octjax.federation.core.bins import make_bins, stand_ins, with_withheld_scans
from octjax.federation.core.messages import (
    ClientMetrics,
    EvaluateRes,
    FitRes,
    Refusal,
    ScoreRes,
    ScoreRow,
    SiteDescription,
    SumsRes,
    SurveyRes,
)
from octjax.metrics import Score
from octjax.targets.base import Target
from octjax.targets.kinds import Labels
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import ScanOutputs, Sums, Terms, TrainingTask, Validation

MIN_PATIENTS = 5


@dataclass(frozen=True)
class Aggregator:
    """Takes what a site has found, scan by scan, and returns what may leave the site."""

    min_patients: int = MIN_PATIENTS
    """No class name, sum, score or bin leaves unless it covers so many patients."""

    def allows(self, patients: Any) -> Any:
        """Whether each of these numbers of patients is enough."""
        return patients >= self.min_patients

    def check_training(self, patients: int) -> None:
        if not self.allows(patients):
            raise Refusal(f"it has fewer than {self.min_patients} patients to train on")

    def scorable(self, codes: np.ndarray, patients: np.ndarray, classes: int) -> np.ndarray:
        """Returns which test scans may be scored. A sensitivity among two patients would be their results."""
        enough = self.allows(pd.Series(patients).groupby(codes).transform("nunique").to_numpy())
        if classes == 2 and not enough.all():  # The other class alone would flatter.
            raise Refusal(f"one of the two classes has fewer than {self.min_patients} test patients there")
        if not enough.any():
            raise Refusal(f"no class of the model has {self.min_patients} test patients there")
        return enough

    def survey(
        self, terms: Terms, kind: str, geometry: str, classes: pd.Series | None, patients: pd.Series
    ) -> SurveyRes:
        """Names only the common classes: a rare value may be a patient's measurement, date or note."""
        found = terms.size, terms.channels, terms.surfaces, terms.preparation, terms.simulated, terms.names
        if classes is None:
            return SurveyRes(*found, kind, geometry)
        common = self.allows(patients.groupby(classes).transform("nunique"))
        names = tuple(as_text(value) for value in sorted(classes[common].unique()))
        numbered = pd.api.types.is_any_real_numeric_dtype(classes)
        return SurveyRes(*found, kind, geometry, names, numbered, int((classes.notna() & ~common).sum()))

    def description(self, patients: np.ndarray, **sizes: Any) -> SiteDescription:
        """`patients` has each training scan's."""
        return SiteDescription(len(patients), len(set(patients)), **sizes)

    def sums(self, sums: Sums) -> SumsRes:
        """Sends 0 for each entry that too few patients have a share in."""
        return SumsRes(np.where(self.allows(sums.patients), sums.total, 0))

    def update(self, weights: Weights, kept: Weights, metrics: ClientMetrics) -> FitRes:
        return FitRes(weights, kept, metrics)

    def validation(
        self, found: Validation | None, target: Target | None, calibrating: bool, figures: dict[str, float]
    ) -> EvaluateRes:
        """Sends bins only if they give the score or a calibration, and their spreads only for the latter."""
        if found is None:
            return EvaluateRes(None, 0, None, figures)
        bins = None
        if target and found.outputs and (target.predicts_classes or (calibrating and target.class_names)):
            bins = make_bins(target, found.outputs, self.min_patients, spreads=calibrating)
        return EvaluateRes(found.score, found.scans, bins, figures)

    def scores(
        self, table: pd.DataFrame, classified: tuple[Target, ScanOutputs] | None, **facts: Any
    ) -> ScoreRes:
        """Takes the scorer's table of `scorable` scans, and a classifier's outputs for them.

        A class that few patients have gets no score. Nor do all together, which would give it away.
        """
        named = table.rename(columns={"class": "name"}).filter(ScoreRow._fields)
        rows = [ScoreRow(**row) for row in named.to_dict("records")]
        rare = {
            x.name for x in rows if x.metric == rows[0].metric and x.patients and not self.allows(x.patients)
        }
        rows = [x for x in rows if self.allows(x.patients) and not (rare and x.name in {"", *rare})]
        if not rows:
            raise Refusal(f"no class of the model has {self.min_patients} test patients there")
        return ScoreRes(rows, bins=classified and make_bins(*classified, self.min_patients, False), **facts)

    @staticmethod
    def refusal(verb: str, error: Exception) -> dict[str, str]:
        """Sends only a `Refusal`'s own words, as any other error's may name a patient or a file."""
        failed = f"it failed to {verb}, and its own terminal says why"
        return {"refused": str(error) if isinstance(error, Refusal) else failed}


def add_up(replies: Iterable[SumsRes]) -> np.ndarray:
    return np.sum([reply.total for reply in replies], axis=0, dtype=float)


def fit_task(task: TrainingTask, total: np.ndarray, advice: str = "") -> TrainingTask:
    """Fits the task to the sites' total, in which what they all withheld looks like what nobody has."""
    try:
        return task.fitted(total)
    except InputError:
        raise InputError(
            "At no site do enough training patients have what is to be learnt, and a site tells nothing of "
            f"fewer than its min_patients.{advice}",
            "few-patients",
        ) from None


def pool_validation(replies: Mapping[str, EvaluateRes], target: Target | None) -> Validation:
    """Scores classes on all sites' bins together, and anything else by the sites' mean score."""
    figures = {f"site/{site}/{key}": x for site, one in replies.items() for key, x in one.figures.items()}
    figures |= pd.DataFrame([reply.figures for reply in replies.values()]).mean().to_dict()
    score, outputs = _mean_score(replies.values(), target), None
    if target and (binned := [(reply.bins, reply.scans) for reply in replies.values() if reply.bins]):
        pooled = stand_ins([bins for bins, _ in binned])
        if target.predicts_classes and len(set(target.codes(pooled.targets))) == len(target.class_names):
            score = Labels(target, pooled.targets).score(np.arange(len(pooled.targets)), pooled.outputs)
        if all(bins.spreads is not None for bins, _ in binned):
            outputs = with_withheld_scans(target, binned)
    return Validation(score, sum(reply.scans for reply in replies.values()), outputs, figures)


def _mean_score(replies: Iterable[EvaluateRes], target: Target | None) -> Score:
    """A site that lacks a class has another metric, which counts only if no site has the main one."""
    scored = [(reply.score, reply.scans) for reply in replies if reply.score]
    main = [score for score, _ in scored if target and score.metric == target.metrics[0].name]
    first = [*main, *(score for score, _ in scored), Score("score", np.nan)][0]
    alike = [(x.value, scans) for x, scans in scored if x.metric == first.metric and not np.isnan(x.value)]
    values, scans = np.reshape(alike, (-1, 2)).T
    return first._replace(value=float(np.average(values, weights=scans)) if alike else np.nan)
