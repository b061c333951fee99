"""The one way out of a site. Every reply is made here, and here the coordinator puts the replies together."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError
from octjax.federation.core.bins import make_bins, stand_ins, with_withheld_scans
from octjax.federation.core.memory import Coverage, Memory
from octjax.federation.core.messages import (
    AcceptRes,
    ClientMetrics,
    EvaluateRes,
    FitRes,
    Refusal,
    ScoreRes,
    ScoreRow,
    SiteDescription,
    StoreChanged,
    SumsRes,
    SurveyRes,
)
from octjax.metrics import Score
from octjax.targets.base import Target
from octjax.targets.kinds import Labels
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import ScanOutputs, Sums, Terms, TrainingTask, Validation
from octjax.training.tasks.subsets import Rows

MIN_PATIENTS = 5
CHANGED = "its patients differ from those of an earlier report by too few, who could be found by subtraction"


@dataclass(frozen=True)
class Aggregator:
    """Takes what a site has found, scan by scan, and returns what may leave the site."""

    min_patients: int = MIN_PATIENTS
    """No class name, count, sum, score or bin leaves unless it covers so many patients."""
    memory: Memory | None = None
    """Whom a real site has reported on. Two of its reports differ by `min_patients`, or by nobody."""

    def allows(self, patients: Any) -> Any:
        """Whether each of these numbers of patients is enough."""
        return patients >= self.min_patients

    def may_report(self, covered: Coverage) -> bool:
        """Whether a figure may be sent of these patients. If so, it remembers them."""
        enough = all(self.allows(len(group)) for group in covered.groups().values())
        return enough and self._remember(covered)

    def check_training(self, patients: int) -> None:
        if not self.allows(patients):
            raise Refusal(f"it has fewer than {self.min_patients} patients to train on")

    def scorable(self, codes: np.ndarray, patients: np.ndarray, classes: int) -> np.ndarray:
        """Returns which test scans may be scored. A sensitivity among two patients would be their results."""
        enough = self._common(codes, patients)
        if classes == 2 and not enough.all():  # The other class alone would flatter.
            raise Refusal(f"one of the two classes has fewer than {self.min_patients} test patients there")
        if not enough.any():
            raise Refusal(f"no class of the model has {self.min_patients} test patients there")
        return enough

    def acceptance(self) -> AcceptRes:
        return AcceptRes()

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
        return SurveyRes(*found, kind, geometry, names, numbered, bool((classes.notna() & ~common).any()))

    def description(self, patients: np.ndarray, **sizes: Any) -> SiteDescription:
        """`patients` has each training scan's."""
        return SiteDescription(len(patients), len(set(patients)), **sizes)

    def sums(self, sums: Sums) -> SumsRes:
        """Sends 0 for each entry that too few patients have a share in."""
        return SumsRes(np.where(self.allows(sums.patients), sums.total, 0))

    def training_sums(self, sums_of: Callable[[Rows], Sums], covered: Coverage) -> SumsRes:
        """A task cannot start without these. So after a small change, they leave out a few more patients."""
        if not (whole := sums_of(covered.rows)).total.any():
            return self.sums(whole)
        skipped = 0
        while len(covered.rows_without(skipped)) and not self._remember(covered, skipped):
            skipped += 1
        return self.sums(sums_of(covered.rows_without(skipped)) if skipped else whole)

    def readout(self, sums: Sums, directions: int, covered: Coverage) -> SumsRes:
        """Sends a readout's sums only of several patients for each direction that they are taken in.

        With no more scans than directions, a scatter spans just those scans, and shows who is among them.
        That test hardly errs with two patients for each direction. With four, the default, it begins to.
        """
        if sums.patients <= (most := (self.min_patients - 1) * directions):
            return SumsRes(np.zeros_like(sums.total), f"they must be of over {most:,} patients")
        return SumsRes(sums.total) if self._remember(covered) else SumsRes(np.zeros_like(sums.total), CHANGED)

    def update(
        self,
        weights: Weights,
        kept: Weights,
        metrics: ClientMetrics,
        patients: Mapping[str, int],
        chosen_by: Validation | None,
        covered: Coverage,
    ) -> FitRes:
        """Takes the number of `patients` behind each mean, and any validation that chose the weights."""
        means = {name: mean for name, mean in metrics.means.items() if self.allows(patients[name])}
        scored = chosen_by and self.allows(chosen_by.patients) and self._remember(covered)
        score = chosen_by.score if chosen_by and scored else None
        return FitRes(weights, kept, metrics._replace(means=means, score=score))

    def validation(
        self,
        found: Validation | None,
        covered: Coverage,
        target: Target | None,
        calibrating: bool,
        figures: dict[str, float],
    ) -> EvaluateRes:
        """Sends bins only if they give the score or a calibration, and their spreads only for the latter.

        A rare class has no bin, score or count: the AUROC with one ill patient is that patient's rank.
        """
        if found is None:
            return EvaluateRes(None, 0, None, figures)
        if not self._remember(covered):
            return EvaluateRes(None, 0, None, figures, withheld=CHANGED)
        reply = EvaluateRes(found.score, found.scans, None, figures)
        if not self.allows(found.patients):
            why = f"a part of it would rest on fewer than {self.min_patients} patients"
            reply = reply._replace(score=None, withheld=why)
        if not (target and target.class_names and found.outputs):
            return reply
        bins = None
        if target.predicts_classes or calibrating:
            bins = make_bins(target, found.outputs, self.min_patients, spreads=calibrating)
        codes, patients = target.codes(found.outputs.targets), found.outputs.patients
        common = self._common(codes, patients)
        # A calibration needs the rare classes' size, so each counts as half the minimum of usual patients.
        usual = common.sum() / max(len(set(patients[common])), 1)
        guess = math.ceil(len(set(codes[~common])) * usual * self.min_patients / 2)
        scans = max(common.sum(), bins.scans.sum() if bins else 0)  # A forecast's bins are weighted.
        return reply._replace(scans=int(scans), bins=bins, rare_scans=guess)

    def scores(
        self,
        table: pd.DataFrame,
        classified: tuple[Target, ScanOutputs] | None,
        covered: Coverage,
        left_out: Coverage,
        **facts: Any,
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
        if not self._remember(covered):
            raise Refusal(CHANGED, "withheld")
        bins = classified and make_bins(*classified, self.min_patients, False)
        return ScoreRes(rows, len(left_out.rows) if self.may_report(left_out) else None, bins, **facts)

    @staticmethod
    def refusal(verb: str, error: Exception) -> dict[str, Any]:
        """Sends only a `Refusal`'s own words, as any other error's may name a patient or a file."""
        failed = f"it failed to {verb}, and its own terminal says why"
        words = str(error) if isinstance(error, Refusal) else failed
        return {"refused": words, "changed": isinstance(error, StoreChanged)}

    def _common(self, codes: np.ndarray, patients: np.ndarray) -> np.ndarray:
        """Returns which scans are of a class that enough patients have."""
        return self.allows(pd.Series(patients).groupby(codes).transform("nunique").to_numpy())

    def _remember(self, covered: Coverage, skipped: int = 0) -> bool:
        """Notes that these patients are reported on, unless only a few differ from an earlier report's."""
        if self.memory is None:
            return True
        if fresh := self.allows(self.memory.changes(covered.topic, groups := covered.groups(skipped))).all():
            self.memory.add(covered.topic, groups)
        return bool(fresh)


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
    if target and (binned := [(x.bins, x.scans + x.rare_scans) for x in replies.values() if x.bins]):
        pooled = stand_ins([bins for bins, _ in binned])
        if target.predicts_classes and len(set(target.codes(pooled.targets))) == len(target.class_names):
            score = Labels(target, pooled.targets).score(np.arange(len(pooled.targets)), pooled.outputs)
        if all(bins.spreads is not None for bins, _ in binned):
            outputs = with_withheld_scans(target, binned)
    return Validation(score, sum(reply.scans for reply in replies.values()), outputs, figures)


def _mean_score(replies: Iterable[EvaluateRes], target: Target | None) -> Score:
    """A site that lacks a class has another metric, which counts only if no site has the main one."""
    unknown = target.metrics[0].score(np.nan) if target else Score("score", np.nan)
    scored = [(reply.score, reply.scans) for reply in replies if reply.score]
    main = [score for score, _ in scored if target and score.metric == target.metrics[0].name]
    first = [*main, *(score for score, _ in scored), unknown][0]
    alike = [(x.value, scans) for x, scans in scored if x.metric == first.metric and not np.isnan(x.value)]
    values, scans = np.reshape(alike, (-1, 2)).T
    return first._replace(value=float(np.average(values, weights=scans)) if alike else np.nan)
