"""The head of a time to an event: a hazard for each interval of time, its likelihood, and its risks.

Time from the scan is cut into fixed intervals, so that any two sites or cohorts have the same head. The first
output is the log of the yearly hazard in all intervals, and each further one adds to that of one interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from octjax.data.roles import DAYS_PER_YEAR
from octjax.targets.base import Outputs, Targets
from octjax.targets.calibration import ONE_SIDED_95, WEAK_SIGNAL, Calibration

EDGES_YEARS = np.array([0, 0.25, 0.5, 1, 2, 4, np.inf])
OUTPUTS = len(EDGES_YEARS)
INTERVAL_SCALE = 0.25
"""An interval's own output counts for less, so hazards stay near proportional unless the data insist."""
NO_SIGNAL = (
    "Validation showed no signal: higher scores did not go with earlier events. So every scan gets the same "
    "risks."
)


def log_hazards(outputs: Any) -> Any:
    """Returns scans × intervals, in NumPy or JAX. A lone output gives one column, which serves for all."""
    return outputs[:, :1] + INTERVAL_SCALE * outputs[:, 1:] if outputs.shape[1] > 1 else outputs


def years_in_intervals(days: Any) -> Any:
    """Returns how much of each interval the first `days` cover."""
    return (days[:, None] / DAYS_PER_YEAR - EDGES_YEARS[None, :-1]).clip(0, np.diff(EDGES_YEARS)[None])


def negative_log_likelihood(outputs: Array, targets: Array) -> Float[Array, " scans"]:
    """The hazard summed up to the event or the censoring, less the log of the hazard at an event."""
    logs, years = log_hazards(outputs), years_in_intervals(targets[:, 0])
    last = jnp.take_along_axis(logs, jnp.maximum((years > 0).sum(axis=1, keepdims=True) - 1, 0), axis=1)
    return (years * jnp.exp(logs)).sum(axis=1) - targets[:, 1] * last[:, 0]


def log_cumulative_hazard(outputs: Outputs, days: float | np.ndarray) -> Float[np.ndarray, " scans"]:
    """Takes one number of days, or one for each scan."""
    logs = log_hazards(outputs.astype(float))
    most = logs.max(axis=1, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore"):
        return most[:, 0] + np.log(
            (years_in_intervals(np.atleast_1d(days)) * np.exp(logs - most)).sum(axis=1)
        )


def residuals(targets: Targets) -> Float[np.ndarray, " scans"]:
    """Returns each scan's event, less the events that one hazard for all would give in its time."""
    days, event = targets.T.astype(float)
    return event - days * event.sum() / days.sum()


@dataclass(frozen=True)
class HazardCalibration(Calibration):
    """Multiplies each scan's hazards by one factor, so its risk still never falls with time.

    The log of its cumulative hazard at the last horizon becomes slope × that + offset.
    """

    horizons_days: list[float] = field(default_factory=list)
    followed_days: float = 0.0
    """The longest follow-up in validation. Risks beyond it are extrapolated."""

    def risks(self, logits: Outputs) -> Float[np.ndarray, "scans horizons"]:
        return self.risks_by(logits, self.horizons_days)

    def risks_by(self, outputs: Outputs, days: Sequence[float]) -> Float[np.ndarray, "scans days"]:
        outputs = outputs if self.slope else 0 * outputs
        score = log_cumulative_hazard(outputs, self.horizons_days[-1])
        shape = np.stack([log_cumulative_hazard(outputs, day) - score for day in days], axis=1)
        return -np.expm1(-np.exp((shape + (self.slope * score + self.offset)[:, None]).clip(max=50)))

    def decide(self, logits: Outputs) -> Int[np.ndarray, " scans"]:
        return np.zeros(len(logits), int)

    def describe(self, binary: bool) -> dict[str, Any]:
        caution = self.caution if self.slope else NO_SIGNAL
        return {"threshold": None, "rule": "", "no_signal": not self.slope, "caution": caution}


def calibrate_hazards(
    targets: Targets, outputs: Outputs, horizons_days: Sequence[float], patients: np.ndarray | None
) -> HazardCalibration:
    """Fits the slope and the offset by maximum likelihood. It never reverses the scans' order."""
    days, event = targets.T.astype(float)
    known = {"horizons_days": list(horizons_days), "followed_days": float(days.max(initial=0))}
    if not event.any() or not np.isfinite(outputs).all():
        return HazardCalibration(1.0, 0.0, 0.0, caution=WEAK_SIGNAL, **known)  # type: ignore[arg-type]
    score = log_cumulative_hazard(outputs, horizons_days[-1])
    exposure = log_cumulative_hazard(outputs, days) - score
    spread = float(score.std()) if np.ptp(score) > 1e-9 else np.inf
    scaled = (score - score.mean()) / spread

    def loss(slope: np.ndarray) -> float:  # with the offset at its best for this slope
        return np.logaddexp.reduce(exposure + slope[0] * scaled) - slope[0] * (event @ scaled) / event.sum()

    from scipy.optimize import minimize  # slow to import, and `predict` fits nothing

    if not (slope := minimize(loss, [0.0], bounds=[(0, 10)]).x[0] / spread):
        exposure = np.log(days / horizons_days[-1])  # one hazard for all, as `risks_by` then has it
    offset = np.log(event.sum()) - np.logaddexp.reduce(exposure + slope * score)

    # A rank test of whether higher scores go with more events than expected, clustered by patient.
    products = residuals(targets) * (pd.Series(score).rank().to_numpy() - (len(score) + 1) / 2)
    sums = products if patients is None else np.bincount(pd.factorize(patients)[0], products)
    caution = "" if sums.sum() > ONE_SIDED_95 * np.linalg.norm(sums) else WEAK_SIGNAL
    return HazardCalibration(float(slope), float(offset), 0.0, caution=caution, **known)  # type: ignore[arg-type]
