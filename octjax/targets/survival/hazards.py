"""The head of a time to an event: a hazard for each interval of time, its likelihood, and its risks.

Time from the scan is cut into fixed intervals, so that any two sites or cohorts have the same head. The first
output is the log of the yearly hazard in all intervals, and each further one adds to that of one interval.
A competing event has as many outputs again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from octjax.storage.roles import DAYS_PER_YEAR
from octjax.targets.base import Outputs, Targets
from octjax.targets.calibration import ONE_SIDED_95, WEAK_SIGNAL, Calibration
from octjax.targets.survival.intervals import Times, factor_loss, interval_loss

EDGES_YEARS = np.array([0, 0.25, 0.5, 1, 2, 4, np.inf])
OUTPUTS = len(EDGES_YEARS)
INTERVAL_SCALE = 0.25
"""An interval's own output counts for less, so hazards stay near proportional unless the data insist."""
NO_SIGNAL = (
    "Validation showed no signal: higher scores did not go with earlier events. So every scan gets the same "
    "risks."
)


def log_hazards(outputs: Any) -> list[Any]:
    """Returns scans × intervals for the event and for any competing one, in NumPy or JAX.

    A lone output gives one column, which serves for all intervals.
    """
    causes = (outputs[:, start : start + OUTPUTS] for start in range(0, outputs.shape[1], OUTPUTS))
    return [x[:, :1] + INTERVAL_SCALE * x[:, 1:] if x.shape[1] > 1 else x for x in causes]


def as_outputs(logs: Sequence[np.ndarray]) -> Outputs:
    """Undoes `log_hazards`."""
    xp = logs[0].__array_namespace__()
    return xp.hstack([xp.pad(x / INTERVAL_SCALE, ((0, 0), (1, 0))) for x in logs])


def by_interval(outputs: Outputs) -> Outputs:
    """Returns outputs with the same hazards, in which each interval's rests on its own output alone."""
    return as_outputs(log_hazards(outputs))


def years_in_intervals(days: Any) -> Any:
    """Returns how much of each interval the first `days` cover."""
    return (days[:, None] / DAYS_PER_YEAR - EDGES_YEARS[None, :-1]).clip(0, np.diff(EDGES_YEARS)[None])


def negative_log_likelihood(outputs: Array, targets: Array) -> Float[Array, " scans"]:
    """That of the event's span, plus that of any competing event, whose time is exact.

    An eye that dies was free of the event only until its last visit.
    """
    times, (logs, *competing) = Times.of(targets), log_hazards(outputs)
    free, years = years_in_intervals(times.free), years_in_intervals(times.days)
    last = jnp.maximum((years > 0).sum(axis=1, keepdims=True) - 1, 0)

    def of_cause(logs: Array, before: Array, event: Array) -> Array:
        sums = ((x * jnp.exp(logs)).sum(axis=1) for x in (before, years - before))
        return interval_loss(next(sums), next(sums), jnp.take_along_axis(logs, last, axis=1)[:, 0], event)

    return of_cause(logs, free, times.event) + sum(of_cause(x, years, times.competing) for x in competing)


def log_cumulative_hazard(logs: np.ndarray, days: float | np.ndarray) -> Float[np.ndarray, " scans"]:
    """Takes one cause's `log_hazards`, and one number of days or one for each scan."""
    xp, logs = logs.__array_namespace__(), logs.astype(float)
    most = logs.max(axis=1, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore"):
        return most[:, 0] + xp.log((years_in_intervals(np.atleast_1d(days)) * xp.exp(logs - most)).sum(1))


def risk_by(logs: Sequence[np.ndarray], days: float) -> Float[np.ndarray, " scans"]:
    """Returns the cumulative incidence: the chance of the event by then, before any competing one."""
    xp = logs[0].__array_namespace__()  # JAX's, when a model's `apply` is traced
    own, *competing = (xp.exp(x.astype(float).clip(max=50)) * years_in_intervals(np.r_[days]) for x in logs)
    if not competing:
        return -xp.expm1(-own.sum(axis=1))
    either = (own + competing[0]).clip(min=1e-30)
    before = xp.pad(either.cumsum(axis=1)[:, :-1], ((0, 0), (1, 0)))
    return (xp.exp(-before) * own * -xp.expm1(-either) / either).sum(axis=1)


def ranking(outputs: Outputs, days: float) -> Float[np.ndarray, " scans"]:
    """Returns a score that rises with the uncalibrated risk, on the scale of a log hazard."""
    if len(logs := log_hazards(outputs)) == 1:
        return log_cumulative_hazard(logs[0], days)
    return np.log(-np.log1p(-risk_by(logs, days).clip(1e-300, 1 - 1e-16)))


def residuals(targets: Targets) -> Float[np.ndarray, " scans"]:
    """Returns each scan's event, less the events that one hazard for all would give in its time."""
    times = Times.of(targets)
    days = times.free + times.event * (times.days - times.free) / 2
    return times.event - days * times.event.sum() / max(days.sum(), 1)


def steadied(targets: Targets, outputs: Outputs, days: float) -> tuple[Targets, Outputs]:
    """Makes each scan's hazards constant, and stretches its times so that its likelihood stays the same.

    Means of such scans can be calibrated in their place, whatever the hazards' course over time.
    """
    times, logs = Times.of(targets), log_hazards(outputs)
    scores = [log_cumulative_hazard(x, days) for x in logs]

    def stretched(cause: int, until: np.ndarray) -> np.ndarray:
        return days * np.exp(log_cumulative_hazard(logs[cause], until) - scores[cause])

    ends = np.where(times.event, stretched(0, times.days), stretched(-1, times.days))
    columns = np.column_stack(times._replace(days=ends, free=stretched(0, times.free)))
    steady = [np.tile(x[:, None] - np.log(days / DAYS_PER_YEAR), OUTPUTS - 1) for x in scores]
    return columns[:, : targets.shape[1]], as_outputs(steady)


@dataclass(frozen=True)
class HazardCalibration(Calibration):
    """Multiplies each scan's hazards by one factor, so its risk still never falls with time.

    The log of its cumulative hazard at the last horizon becomes slope × that + offset.
    """

    horizons_days: list[float] = field(default_factory=list)
    followed_days: float = 0.0
    """The longest follow-up in validation. Risks beyond it are extrapolated."""
    competing: list[float] = field(default_factory=list)
    """The slope and the offset of a competing event."""
    mean_outputs: list[float] = field(default_factory=list)
    """With a slope of 0, they stand for every scan's. Without them, the hazard is then constant."""

    def risks(self, logits: Outputs) -> Float[np.ndarray, "scans horizons"]:
        return self.risks_by(logits, self.horizons_days)

    def risks_by(self, outputs: Outputs, days: Sequence[float]) -> Float[np.ndarray, "scans days"]:
        outputs = (
            outputs.astype(float) if self.slope else 0 * outputs + np.array([self.mean_outputs or [0.0]])
        )
        logs = [
            x + ((slope - 1) * log_cumulative_hazard(x, self.horizons_days[-1]) + offset)[:, None]
            for x, (slope, offset) in zip(
                log_hazards(outputs), [(self.slope, self.offset), self.competing or (1, 0)], strict=False
            )
        ]
        return outputs.__array_namespace__().stack([risk_by(logs, day) for day in days], axis=1)

    def decide(self, logits: Outputs) -> Int[np.ndarray, " scans"]:
        return np.zeros(len(logits), int)

    def describe(self, binary: bool) -> dict[str, Any]:
        caution = self.caution if self.slope else NO_SIGNAL
        return {"threshold": None, "rule": "", "no_signal": not self.slope, "caution": caution}


def calibrate_hazards(
    targets: Targets, outputs: Outputs, horizons_days: Sequence[float], patients: np.ndarray | None
) -> HazardCalibration:
    """Fits the slope and the offset by maximum likelihood. It never reverses the scans' order."""
    times, last = Times.of(targets), horizons_days[-1]
    known: dict[str, Any] = {"horizons_days": list(horizons_days)}
    known["followed_days"] = float(times.days.max(initial=0))
    if not times.event.any() or not np.isfinite(outputs).all():
        return HazardCalibration(1.0, 0.0, 0.0, caution=WEAK_SIGNAL, **known)
    logs, *competing = log_hazards(outputs)
    slope, offset = _fit_factor(logs, times.free, times.days, times.event, last)
    if not slope:  # `risks_by` then gives all scans the mean outputs
        known["mean_outputs"] = (mean := outputs.mean(axis=0, dtype=float)).tolist()
        alike, *competing = log_hazards(np.broadcast_to(mean, outputs.shape))
        offset = _fit_factor(alike, times.free, times.days, times.event, last)[1]
    if competing and times.competing.any():
        known["competing"] = list(_fit_factor(competing[0], times.days, times.days, times.competing, last))

    # A rank test of whether higher scores go with more events than expected, clustered by patient.
    ranks = pd.Series(log_cumulative_hazard(logs, last)).rank().to_numpy()
    products = residuals(targets) * (ranks - ranks.mean())
    sums = products if patients is None else np.bincount(pd.factorize(patients)[0], products)
    caution = "" if sums.sum() > ONE_SIDED_95 * np.linalg.norm(sums) else WEAK_SIGNAL
    return HazardCalibration(slope, offset, 0.0, caution=caution, **known)


def _fit_factor(
    logs: np.ndarray, free: np.ndarray, days: np.ndarray, event: np.ndarray, horizon: float
) -> tuple[float, float]:
    from scipy.optimize import minimize  # slow to import, and `predict` fits nothing

    score = log_cumulative_hazard(logs, horizon)
    before, by_end = (np.exp(log_cumulative_hazard(logs, x) - score) for x in (free, days))
    spread = float(score.std()) if np.ptp(score) > 1e-9 else np.inf
    design = np.stack([(score - score.mean()) / spread, np.ones(len(score))])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = factor_loss(line @ design, before, by_end - before, event)
        return total / event.sum(), design @ gradient / event.sum()

    start, bounds = [0, np.log(event.sum() / by_end.sum())], [(0, 10), (None, None)]
    slope, offset = minimize(loss, start, jac=True, bounds=bounds, tol=1e-12).x / [spread, 1]
    return float(slope), float(offset - slope * score.mean())
