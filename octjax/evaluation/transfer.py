"""Says in words whether a model's ranking, threshold and calibration have carried over to another cohort.

A fault must be both large enough to matter and beyond chance. The margins are conventions, not findings.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.wording import with_interval
from octjax.evaluation.scoring.scorer import estimates
from octjax.metrics import Metric
from octjax.statistics import Estimate
from octjax.storage.summary import (
    INSIDE,
    FeatureShift,
    InternalResults,
    Summary,
    TransferStatus,
    TransferVerdict,
)
from octjax.targets.kinds import find_metric

Scores = Mapping[str, Estimate]
UNDEFINED = Estimate(math.nan, math.nan, math.nan)

SCORE_MARGIN, ERROR_MARGIN, RATE_MARGIN = 0.05, 0.2, 0.1
"""The falls that matter: of a score such as AUROC, of an error as a share of itself, and of a sensitivity."""
CLASS_MARGIN = 0.3
"""The same for one class of several. It is wider, as one of many will often fall a little by chance."""
INTERCEPTS, SLOPES = (-0.5, 0.5), (2 / 3, 1.5)
MOST_FAR_SHARE = 0.15
_OPENINGS: dict[TransferStatus, str] = {  # from the worst
    "failed": "The {} has not carried over.",
    "uncertain": "These patients cannot show whether the {} has carried over.",
    "unknown": "Whether the {} has carried over cannot be judged.",
    "carried": "The {} has carried over.",
}
_INSIDE = {"test": "on its own test scans", "validation": "on its own validation scans"}


def judge_saved_model(
    summary: Summary, classes: pd.DataFrame, note: str, cohort: str, task: str, encoder: str
) -> list[TransferVerdict]:
    """Judges an encoder's saved model on an outside cohort, in an evaluation or a validation.

    `classes` is the run's table of that name, and `note` is the model's in its table of results.
    """
    [described] = [one for one in summary.tasks if one.name == task]

    def results(cohort: str) -> tuple[InternalResults, dict[str, Scores]]:
        rows = classes[
            classes["cohort"].eq(cohort) & classes["task"].eq(task) & classes["encoder"].eq(encoder)
        ]
        by_class: dict[str, Scores] = {str(x): estimates(own) for x, own in rows.groupby("class", sort=False)}
        tested, split = described.cohorts[cohort], "cross-validation" if summary.folds else "test"
        rates = {name: scores["sensitivity"] for name, scores in by_class.items()}
        units = [
            one.model_copy(
                update={"scans": tested.scored.classes[one.name], "sensitivity": rates.get(one.name)}
            )
            for one in tested.classes
        ]
        scores = summary.models[cohort][task][encoder].scores
        counts = tested.model_dump(include={"scans", "patients", "unit"})
        return InternalResults(split=split, classes=units, scores=scores, **counts), by_class

    fixed, per = summary.validation, described.cohorts[cohort].scored.per
    outside, by_class = results(cohort)
    inside = fixed.inside if fixed else results(INSIDE)[0]
    verdicts = judge(find_metric(described.metric), inside, outside, by_class, note, per)
    if fixed and per != inside.per:
        own = "single scans" if inside.per == "scan" else f"{inside.per}s"
        note = f"The figures here are for {per}s, and any of its own cohort are for {own}."
        verdicts = [verdict._replace(text=f"{verdict.text} {note}") for verdict in verdicts]
    return [*verdicts, _judge_shift(fixed.shift)] if fixed else verdicts


def judge(
    metric: Metric,
    inside: InternalResults,
    outside: InternalResults,
    by_class: Mapping[str, Scores] | None = None,
    remark: str = "",
    per: str = "scan",
) -> list[TransferVerdict]:
    """Returns the verdicts that a model's metrics allow, given its results in its own and another cohort.

    `metric` is the main one, with a `remark` on it outside. Of three classes or more, `by_class` has each
    one's outside scores. `per` is what the outside classes count, such as "eye".
    """
    pair = _Pair(inside, outside)
    calibration = _calibration(by_class or _by_horizon(outside.scores))
    at_home = _calibration(_by_horizon(inside.scores))
    if calibration and at_home and calibration.status == at_home.status == "failed":
        calibration = calibration._replace(text=f"{calibration.text} They were off in its own cohort too.")
    threshold = pair.lost_classes(by_class or {}, per) or pair.threshold(per)
    return [verdict for verdict in (pair.main_metric(metric, remark), threshold, calibration) if verdict]


@dataclass(frozen=True)
class _Pair:
    inside: InternalResults
    outside: InternalResults

    def main_metric(self, metric: Metric, remark: str) -> TransferVerdict:
        before, after = self._both(metric.name)
        if metric.greater_is_better:
            subject, status = "ranking", judge_fall(before, after, SCORE_MARGIN)
        else:
            margin = ERROR_MARGIN * before.value
            subject, status = "error", judge_fall(-before, -after, margin)
        title = metric.title.format(unit=self.outside.unit)
        if self.inside.unit != self.outside.unit:
            text = f"The {title} is {_text(after)} here, and the inside figure may be in another unit."
            return _verdict(subject, "unknown", text)
        remark = f" The figure here is {remark}." if remark else ""
        return self._over_classes(subject, status, self._beside(f"The {title}", metric.name) + remark)

    def lost_classes(self, by_class: Mapping[str, Scores], per: str) -> TransferVerdict | None:
        """Fails a model that no longer finds one of several classes, which a mean over them can hide."""
        own, sentences = {one.name: one.sensitivity for one in self.inside.classes}, []
        for counts in self.outside.classes:
            name, before = counts.name, own.get(counts.name) or UNDEFINED
            after = by_class.get(name, {}).get("sensitivity", UNDEFINED)
            if _judge_rate(before, after, CLASS_MARGIN) == "failed":
                at_home = f", against {before.value:.0%} in its own cohort" * (not math.isnan(before.value))
                found = f"{round(after.value * counts.scans):,} of the {counts.scans:,} {per}s"
                sentences.append(f"The model found {found} of {name}{at_home}.")
        text = " ".join([*sentences, "Do not use its decisions on scans like these."])
        return _verdict("threshold", "failed", text, "choice of class") if sentences else None

    def threshold(self, per: str) -> TransferVerdict | None:
        """Judges two classes by sensitivity and specificity, and more by the mean of their sensitivities."""
        if "sensitivity" not in self.outside.scores:
            if (name := "balanced_accuracy") not in self.outside.scores:
                return None
            status = judge_fall(*self._both(name), RATE_MARGIN)
            text = self._beside("Balanced accuracy", name)
            return self._over_classes("threshold", status, text, "choice of class")
        statuses = []
        sentences: list[str] = []
        sides = ("specificity", "negative", "positive"), ("sensitivity", "positive", "negative")
        for (name, truth, called), counts in zip(sides, self.outside.classes, strict=True):
            before, after = self._both(name)
            statuses.append(_judge_rate(before, after, RATE_MARGIN))
            if statuses[-1] == "failed":
                wrong, scans = round((1 - after.value) * counts.scans), counts.scans
                sentences.insert(0, f"The model called {wrong:,} of the {scans:,} {truth} {per}s {called}.")
            sentences.append(self._beside(name.capitalize(), name))
        if (status := _worst(statuses)) == "failed":
            sentences.append("Do not use its decisions on scans like these.")
        return _verdict("threshold", status, " ".join(sentences))

    def _over_classes(
        self, subject: str, status: TransferStatus, text: str, noun: str = ""
    ) -> TransferVerdict:
        """Withholds the verdict on a mean over classes if the two cohorts have different ones."""
        ours, theirs = ({x.name for x in side.classes if x.scans} for side in (self.inside, self.outside))
        if (ours or {one.name for one in self.outside.classes}) != theirs:
            status, text = "unknown", f"{text} These are over different classes, so they cannot be compared."
        return _verdict(subject, status, text, noun)

    def _both(self, metric: str) -> tuple[Estimate, Estimate]:
        return self.inside.scores.get(metric, UNDEFINED), self.outside.scores.get(metric, UNDEFINED)

    def _beside(self, title: str, metric: str) -> str:
        before, after = self._both(metric)
        if math.isnan(before.value):
            return f"{title} is {_text(after)} here, and the model records none from its own cohort."
        where = _INSIDE.get(self.inside.split, f"in {self.inside.split}")
        return f"{title} is {_text(after)} here, against {_text(before)} {where}."


def _by_horizon(scores: Scores) -> dict[str, dict[str, Estimate]]:
    """Groups the scores by what their risks are of."""
    groups: dict[str, dict[str, Estimate]] = {}
    for name, interval in scores.items():
        metric, _, days = name.partition("@")
        subject = f"the event by {days} days" if days else "the positive class"
        groups.setdefault(subject, {})[metric] = interval
    return groups


def _calibration(by_class: Mapping[str, Scores]) -> TransferVerdict | None:
    """Judges the risks of each class that has a calibration slope and intercept, and tells of the worst."""
    verdicts = []
    for name, scores in by_class.items():
        if "calibration_intercept" not in scores:
            continue
        intercept, slope = scores["calibration_intercept"], scores["calibration_slope"]
        level, spread = judge_range(intercept, 0, INTERCEPTS), judge_range(slope, 1, SLOPES)
        faults = [f"too {'high' if intercept.value < 0 else 'low'}"] * (level == "failed")
        faults += [f"too {'extreme' if slope.value < 1 else 'alike'}"] * (spread == "failed")
        text = f"The risks of {name} are {' and '.join(faults)}. Their" if faults else f"For {name}, the"
        text += f" intercept is {_text(intercept)} and the slope {_text(slope)}; the ideals are 0 and 1."
        text += " Another share of that class is enough to move the intercept." * (level == "failed")
        verdicts.append(_verdict("calibration", _worst([level, spread]), text))
    return min(verdicts, key=lambda verdict: list(_OPENINGS).index(verdict.status), default=None)


def _judge_shift(shift: FeatureShift | None) -> TransferVerdict:
    if shift is None:
        text = "The model records no statistics of its training features, so their shift cannot be measured."
        return TransferVerdict("features", "unknown", text)
    value, low, high = shift.far_share
    status: TransferStatus = "carried" if high < MOST_FAR_SHARE else "uncertain"
    status = "failed" if low > MOST_FAR_SHARE else status
    opening = {"failed": "have shifted", "carried": "show no large shift"}.get(status, "may have shifted")
    causes = " Another scanner, or another mix of diseases, can cause that." * (status == "failed")
    text = (
        f"The features {opening}: {value:.0%} of these scans ({low:.0%} to {high:.0%}) lie far from the "
        f"training scans, as did {shift.expected_share:.0%} of the model's own validation scans.{causes}"
    )
    return TransferVerdict("features", status, text)


def judge_fall(before: Estimate, after: Estimate, margin: float) -> TransferStatus:
    """Judges a fall between independent samples, by an interval made from theirs (Zou and Donner's MOVER).

    If `before` has no interval, it is taken as exact.
    """
    if math.isnan(fall := before.value - after.value):
        return "unknown"
    below, above = np.nan_to_num([before.value - before.low, before.high - before.value])
    least = fall - math.hypot(below, after.high - after.value)
    most = fall + math.hypot(above, after.value - after.low)
    return "failed" if fall > margin and least > 0 else "carried" if most < margin else "uncertain"


def _judge_rate(before: Estimate, after: Estimate, margin: float) -> TransferStatus:
    """Without an inside figure, only a rate that is surely under a half can be called a failure."""
    return "failed" if math.isnan(before.value) and after.high < 0.5 else judge_fall(before, after, margin)


def judge_range(found: Estimate, ideal: float, limits: tuple[float, float]) -> TransferStatus:
    if math.isnan(found.value):
        return "unknown"
    if not limits[0] <= found.value <= limits[1] and (found.low > ideal or found.high < ideal):
        return "failed"
    return "carried" if limits[0] <= found.low and found.high <= limits[1] else "uncertain"


def _verdict(subject: str, status: TransferStatus, text: str, noun: str = "") -> TransferVerdict:
    noun = noun or {"error": "accuracy"}.get(subject, subject)
    return TransferVerdict(subject, status, f"{_OPENINGS[status].format(noun)} {text}")


def _worst(statuses: Iterable[Any]) -> TransferStatus:
    return min(statuses, key=list(_OPENINGS).index)


def _text(found: Estimate) -> str:
    return with_interval(*found, decimals=2)
