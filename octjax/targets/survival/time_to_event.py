"""The time to an event, with censoring: `COLUMN@time`. Its targets are the columns of `Times`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float, Int

from octjax import metrics, survival
from octjax.errors import BadConfig, warn
from octjax.metrics import Metric, Weights, at_horizon
from octjax.statistics import Draws, with_a_guess
from octjax.storage.roles import DAYS_PER_YEAR
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.base import Fit, Outputs, Pooling, Predictions, Targets
from octjax.targets.calibration import Calibration, Goal
from octjax.targets.labels import class_scores
from octjax.targets.survival import figures as survival_figures
from octjax.targets.survival import hazards
from octjax.targets.survival.follow_up import FollowUp, Forecast
from octjax.targets.survival.hazards import HazardCalibration
from octjax.targets.survival.intervals import Times, cut_spans, without_thin_intervals

DEFAULT_HORIZONS_DAYS = (183.0, 365.0)
_FITTED = {
    False: "It was fitted by maximum likelihood, and its hazards were calibrated on validation.",
    True: "It was fitted to its likelihood, and its hazards were then calibrated.",
}


class TimeToEvent(Forecast):
    kind = "time"
    metrics: ClassVar[tuple[Metric, ...]] = (Metric("c_index", "C-index"),)
    calibration_class = HazardCalibration
    note = (
        "Time is counted from each scan. The C-index compares no two scans of one patient, and ranks scans "
        "by their risk at the last horizon. The scores at a horizon have censoring weights, from the "
        "tested scans."
    )

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        if task.window_days is not None or task.censored != "drop":
            raise BadConfig(
                "A time to an event has no window, and uses each censored scan for as long as it was "
                f"followed. Leave window_days and censored as they were, or use --label {task.label}@DAYS."
            )
        return super().resolve(
            replace(task, horizons_days=task.horizons_days or DEFAULT_HORIZONS_DAYS), store
        )

    @property
    def horizons(self) -> tuple[float, ...]:
        return self.task.horizons_days or DEFAULT_HORIZONS_DAYS

    @property
    def class_names(self) -> tuple[str, ...]:
        return "no event" if self.task.competes else "censored", "event"

    @property
    def definition(self) -> str:
        return (
            f"The outcome is the time from a scan to its eye's {self.task.label}, censored at "
            f"{self.task.follow_up_label}. Only scans before the event{self.at_risk_clause} are used. The "
            "model gives a constant hazard in each of six intervals, which begin 0, 3, 6, 12, 24 and 48 "
            "months after the scan. "
            f"{_FITTED[self.task.event_times == 'own']} {self.timing}"
        )

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        targets, excluded = FollowUp.read(self.task, store).times()
        # Runs hold a digest of their targets, which under this protocol have always been two columns.
        return targets[:, : 2 if self.task.protocol == "emre" and not self.task.competes else None], excluded

    def codes(self, targets: Targets) -> Int[np.ndarray, " scans"]:
        return targets[:, 1].astype(int)

    def can_score(self, codes: Int[np.ndarray, " scans"]) -> bool:
        return bool(codes.any())

    def initial_bias(self, targets: Targets, positive_weight: float) -> Float[np.ndarray, " outputs"]:
        times = Times.of(targets)
        exposed = times.free + times.event * (times.days - times.free) / 2
        causes = [(times.event, exposed), (times.competing, times.days)][: 1 + self.task.competes]
        rates = [(events.sum() + 0.5) * DAYS_PER_YEAR / max(days.sum(), 1) for events, days in causes]
        return np.outer(np.log(rates), np.eye(hazards.OUTPUTS)[0]).ravel().astype(np.float32)

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        return hazards.negative_log_likelihood(outputs, targets)

    def effects(self) -> dict[str, int]:
        competing = {"hazard ratio of the competing event": hazards.OUTPUTS} if self.task.competes else {}
        return {"hazard ratio": 0} | competing

    def for_least_squares(self, targets: Targets) -> Targets:
        return hazards.residuals(targets)[:, None]

    def main_score(
        self, targets: Targets, outputs: Outputs, weights: Weights, patients: Int[np.ndarray, " scans"]
    ) -> Draws:
        times, score = Times.of(targets), hazards.ranking(outputs, self.horizons[-1])
        return survival.c_index(times.days, times.status, score, patients, weights, times.free)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        """Under cross-validation, the C-index and AUROC are means over the folds, as each has its model."""
        _, patients, targets, outputs, folds, risks, _ = predictions
        times = Times.of(targets)
        pieces = cut_spans(times, self._scores(predictions), self.horizons)

        def over_folds(score: Callable[..., Draws], *more: Any) -> Draws:
            by_fold = [score(folds == fold, *more) for fold in np.unique(folds)]
            return np.ma.masked_invalid(by_fold).mean(axis=0).filled(np.nan)

        def c_index(rows: np.ndarray) -> Draws:
            return self.main_score(targets[rows], outputs[rows], weights[rows], patients[rows])

        def auroc(rows: np.ndarray, risk: np.ndarray, day: float) -> Draws:
            # A model that validation found no signal in gives one risk, but its outputs still rank.
            ranked, part = risk if np.ptp(risk[rows]) else hazards.ranking(outputs, day), pieces.take(rows)
            outcome = part.days, part.status
            return survival.time_dependent_auroc(*outcome, ranked[part.scans], day, part.weights(weights))

        def guessing(draws: Draws, resting_on: np.ndarray | slice) -> Draws:
            return with_a_guess(draws, 0.5, patients[resting_on], weights[resting_on])

        scores, shared = {"c_index": guessing(over_folds(c_index), times.event == 1)}, pieces.weights(weights)
        for day, risk in zip(self.horizons, risks.T, strict=True):
            scans, case, weighted = pieces.at(day, weights)
            brier = survival.brier(pieces.days, pieces.status, risk[pieces.scans], day, shared)
            found = {
                "auroc": guessing(over_folds(auroc, risk, day), min(scans[case], scans[~case], key=len)),
                "brier": guessing(brier, slice(None)),
                **class_scores.calibration(case & weighted.any(), risk[scans], weighted),
            }
            found = without_thin_intervals(found, weighted)
            scores |= {at_horizon(name, day): draws for name, draws in found.items()}
        return scores

    def calibrate(
        self, targets: Targets, outputs: Outputs, patients: np.ndarray | None = None, goal: Goal | None = None
    ) -> Calibration:
        return hazards.calibrate_hazards(targets, outputs, self.horizons, patients)

    def for_bins(self, targets: Targets, outputs: Outputs) -> tuple[np.ndarray, Targets, Outputs]:
        return np.arange(len(targets)), *hazards.steadied(targets, outputs, self.horizons[-1])

    def pooling(self, how: str = "mean") -> Pooling:
        rule = f"log hazards are the {'mean' if how == 'mean' else 'highest'} of its scans'."
        return super().pooling(how)._replace(scores=hazards.by_interval, rule=rule)

    def columns(self, outputs: Outputs, fit: Fit) -> dict[str, np.ndarray]:
        calibration = fit.calibration
        columns: dict[str, np.ndarray] = {}
        assert isinstance(calibration, HazardCalibration)
        for days in filter(len, [self.horizons, fit.horizons_days]):
            if max(days) > calibration.followed_days:
                who = (
                    "scan is known to have been" if self.task.event_times == "own" else "validation scan was"
                )
                warn(
                    f"No {who} followed for over {calibration.followed_days:g} days, so the risk by "
                    f"{max(days):g} days is extrapolated.",
                    "extrapolated",
                )
            columns |= dict(zip(map(_risk_by, days), calibration.risks_by(outputs, days).T, strict=True))
        return {"risk": columns[_risk_by(self.horizons[-1])]} | columns

    def prediction_columns(self, predictions: Predictions, store: Store) -> dict[str, Any]:
        times = Times.of(predictions.targets)
        truth = np.array(["censored", "event", "competing"])[times.status]
        columns = {"truth": truth, "days": times.days, "days free": times.free}
        return columns | self._risk_columns(predictions.risks)

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        times, scores, risks = Times.of(predictions.targets), self._scores(predictions), predictions.risks
        pieces = cut_spans(times, scores, self.horizons)
        return {
            "survival": survival_figures.by_risk_group(times, scores, risks[:, -1], predictions.patients),
            "horizons": survival_figures.calibration(pieces, risks, self.horizons),
        }

    def _scores(self, predictions: Predictions) -> np.ndarray:
        """Returns what ranks the scans of all folds together, on the scale of a log hazard."""
        return np.log(-np.log1p(-predictions.risks[:, -1].clip(metrics.NEVER, 1 - metrics.NEVER)))

    def _risk_columns(self, risks: np.ndarray) -> dict[str, np.ndarray]:
        return {"risk": risks[:, -1]} | dict(zip(map(_risk_by, self.horizons), risks.T, strict=True))


def _risk_by(days: float) -> str:
    return f"risk by {days:g} days"
