"""The time to an event, with censoring: `COLUMN@time`. Targets are the days, and 1 for an event or else 0."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from octjax import survival
from octjax.data.roles import DAYS_PER_YEAR
from octjax.data.store import Store
from octjax.errors import InputError, warn
from octjax.metrics import Metric, Weights, at_horizon
from octjax.statistics import Draws
from octjax.targets import hazards, survival_figures
from octjax.targets.base import Outputs, Predictions, Targets
from octjax.targets.calibration import Calibration, Goal
from octjax.targets.follow_up import Forecast
from octjax.targets.hazards import HazardCalibration
from octjax.targets.task import Task

DEFAULT_HORIZONS_DAYS = (183.0, 365.0)
FEWEST_PATIENTS = 10
"""On either side of a horizon."""
MOST_UNDEFINED = 0.05
"""If more of the resamples have no score, the others make no interval."""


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
            raise InputError(
                "A time to an event has no window, and uses each censored scan for as long as it was "
                f"followed. Leave window_days and censored as they were, or use --label {task.label}@DAYS."
            )
        return replace(
            super().resolve(task, store), horizons_days=task.horizons_days or DEFAULT_HORIZONS_DAYS
        )

    @property
    def horizons(self) -> tuple[float, ...]:
        return self.task.horizons_days or DEFAULT_HORIZONS_DAYS

    @property
    def class_names(self) -> tuple[str, ...]:
        return "censored", "event"

    @property
    def positive_class(self) -> None:
        return None

    @property
    def definition(self) -> str:
        return (
            f"The outcome is the time from a scan to its eye's {self.task.label}, censored at "
            f"{self.task.follow_up_label}. Only scans before the event{self.at_risk_clause} are used. The "
            "model gives a constant hazard in each of six intervals, which begin 0, 3, 6, 12, 24 and 48 "
            "months after the scan. It was fitted by maximum likelihood, and its hazards were calibrated "
            "on validation."
        )

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        until_event, followed, _ = follow_up = self.follow_up(store)
        days = until_event.fillna(followed)
        kept, excluded = follow_up.kept({"no follow-up after the scan": days <= 0})
        # Whole days, so that month 12, which is 365.25 days, lies within a horizon of 365.
        targets = np.column_stack([days.round().clip(lower=1), until_event.notna()])
        return np.where(kept[:, None], targets, np.nan).astype(np.float32), excluded

    def codes(self, targets: Targets) -> Int[np.ndarray, " scans"]:
        return targets[:, 1].astype(int)

    def can_score(self, codes: Int[np.ndarray, " scans"]) -> bool:
        return bool(codes.any())

    def doubts(self, targets: Targets, patients: Int[np.ndarray, " scans"]) -> list[str]:
        days, event = _split(targets)
        lacks = {
            day: "no scan is followed beyond it" if days.max() <= day else "no event comes by then"
            for day in self.horizons
            if days.max() <= day or not (event & (days <= day)).any()
        }
        counts = {
            day: (len(set(patients[event & (days <= day)])), len(set(patients[days > day])))
            for day in self.horizons
            if day not in lacks
        }
        return [
            f"Scores at {day:g} days rest on few patients ({cases:,} with an event by then, and {free:,} "
            "followed beyond it), so they are unsteady."
            for day, (cases, free) in counts.items()
            if min(cases, free) < FEWEST_PATIENTS
        ] + [
            f"Scores at {day:g} days are undefined, as {why}. Choose others with --label "
            "COLUMN@time:DAYS,DAYS."
            for day, why in lacks.items()
        ]

    def initial_bias(self, targets: Targets, positive_weight: float) -> Float[np.ndarray, " outputs"]:
        days, events = targets.sum(axis=0, dtype=float)
        return (
            np.float32(np.log((events + 0.5) / (days / DAYS_PER_YEAR)))
            * np.eye(hazards.OUTPUTS, dtype="f")[0]
        )

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        return hazards.negative_log_likelihood(outputs, targets)

    def for_least_squares(self, targets: Targets) -> Targets:
        return hazards.residuals(targets)[:, None]

    def main_score_by_patient(
        self, targets: Targets, outputs: Outputs, weights: Weights, patients: Int[np.ndarray, " scans"]
    ) -> Draws:
        score = hazards.log_cumulative_hazard(outputs, self.horizons[-1])
        return survival.c_index(*_split(targets), score, patients, weights)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        """Under cross-validation, the C-index and AUROC are means over the folds, as each has its model."""
        _, patients, targets, outputs, folds, risks, _ = predictions
        days, event = _split(targets)

        def over_folds(score: Callable[..., Draws], *more: Any) -> Draws:
            by_fold = [score(folds == fold, *more) for fold in np.unique(folds)]
            return np.ma.masked_invalid(by_fold).mean(axis=0).filled(np.nan)

        def c_index(rows: np.ndarray) -> Draws:
            return self.main_score_by_patient(targets[rows], outputs[rows], weights[rows], patients[rows])

        def auroc(rows: np.ndarray, risk: np.ndarray, day: float) -> Draws:
            # A model that validation found no signal in gives one risk, but its outputs still rank.
            ranked = risk[rows] if np.ptp(risk[rows]) else hazards.log_cumulative_hazard(outputs[rows], day)
            return survival.time_dependent_auroc(days[rows], event[rows], ranked, day, weights[rows])

        scores = {"c_index": over_folds(c_index)}
        for day, risk in zip(self.horizons, risks.T, strict=True):
            slope, intercept = survival.calibration_line(days, event, risk, day, weights)
            found = {
                "auroc": over_folds(auroc, risk, day),
                "brier": survival.brier(days, event, risk, day, weights),
            }
            found |= {"calibration_slope": slope, "calibration_intercept": intercept}
            if ((days > day) @ weights == 0).mean() > MOST_UNDEFINED:
                found = {name: np.append(x[0], np.nan * x[1:]) for name, x in found.items()}
            scores |= {at_horizon(name, day): draws for name, draws in found.items()}
        return scores

    def calibrate(
        self, targets: Targets, outputs: Outputs, patients: np.ndarray | None = None, goal: Goal | None = None
    ) -> Calibration:
        return hazards.calibrate_hazards(targets, outputs, self.horizons, patients)

    def decisions(self, calibration: Calibration | None) -> dict[str, Any]:
        assert calibration is not None
        return calibration.describe(binary=False)

    def pool_targets(self, targets: Targets, units: Int[np.ndarray, " scans"]) -> Targets:
        return pd.DataFrame(targets).groupby(units).first().to_numpy()

    def pool_outputs(self, outputs: Outputs, units: Int[np.ndarray, " scans"], pooling: str) -> Outputs:
        pooled = super().pool_outputs(hazards.log_hazards(outputs), units, pooling)
        return np.column_stack([np.zeros(len(pooled)), pooled / hazards.INTERVAL_SCALE])

    def pooling_rule(self, pooling: str) -> str:
        return f"log hazards are the {'mean' if pooling == 'mean' else 'highest'} of its scans'."

    def columns(
        self, outputs: Outputs, calibration: Calibration | None, size: tuple[int, int], surfaces: int
    ) -> dict[str, np.ndarray]:
        risks = self.columns_at(outputs, calibration, self.horizons)
        return {"risk": risks[_risk_by(self.horizons[-1])]} | risks

    def columns_at(
        self, outputs: Outputs, calibration: Calibration | None, days: Sequence[float]
    ) -> dict[str, np.ndarray]:
        assert isinstance(calibration, HazardCalibration)
        if max(days) > calibration.followed_days:
            warn(
                f"No validation scan was followed for over {calibration.followed_days:g} days, so the risk "
                f"by {max(days):g} days is extrapolated."
            )
        return dict(zip(map(_risk_by, days), calibration.risks_by(outputs, days).T, strict=True))

    @property
    def prediction_names(self) -> dict[str, type]:
        return {"truth": str, "days": float, "risk": float} | dict.fromkeys(
            map(_risk_by, self.horizons), float
        )

    def prediction_columns(self, predictions: Predictions, store: Store) -> dict[str, Any]:
        truth = pd.Categorical.from_codes(self.codes(predictions.targets), list(self.class_names))
        return {"truth": truth, "days": predictions.targets[:, 0]} | self._risk_columns(predictions.risks)

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        outcome, risks = _split(predictions.targets), predictions.risks
        return {
            "survival": survival_figures.by_risk_group(*outcome, risks[:, -1], predictions.patients),
            "horizons": survival_figures.calibration(*outcome, risks, self.horizons),
        }

    def _risk_columns(self, risks: np.ndarray) -> dict[str, np.ndarray]:
        return {"risk": risks[:, -1]} | dict(zip(map(_risk_by, self.horizons), risks.T, strict=True))


def _split(targets: Targets) -> tuple[survival.Days, survival.Events]:
    return targets[:, 0].astype(float), targets[:, 1] == 1


def _risk_by(days: float) -> str:
    return f"risk by {days:g} days"
