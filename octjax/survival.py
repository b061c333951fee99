"""Metrics of censored times to an event. Like those of `metrics`, they take many weightings at once.

`days` run from each scan to its event or, where `event` is false, to the end of its follow-up. An event on
the day of another scan's censoring counts as the earlier of the two.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from octjax import metrics
from octjax.metrics import Scores, Values, Weights

Days = Float[np.ndarray, " scans"]
Events = Bool[np.ndarray, " scans"]
_PAIRS_AT_ONCE = 2**22


def c_index(
    days: Days, event: Events, risks: Scores, patients: Int[np.ndarray, " scans"], weights: Weights
) -> Values:
    """Harrell's: of the pairs whose earlier event is known, the share in which that has the higher risk.

    Equal risks count half. No two scans of one patient are compared, and they must have one weight.
    """
    order = np.argsort(patients, kind="stable")
    _, starts, patient = np.unique(patients[order], return_index=True, return_inverse=True)
    ranks = np.unique(risks, return_inverse=True)[1][order].astype(np.int32)
    times = (2 * np.unique(days, return_inverse=True)[1] + ~event)[order].astype(np.int32)
    by_patient, events = weights[order[starts]], np.flatnonzero(event[order])
    sums, step = np.zeros((2, weights.shape[1])), max(_PAIRS_AT_ONCE // max(len(days), 1), 1)
    for rows in (events[start : start + step] for start in range(0, len(events), step)):
        later = (times > times[rows, None]) & (patient != patient[rows, None])
        signs = np.sign(ranks[rows, None] - ranks).astype(np.int8) * later
        # Pairs are summed for each two patients first, so a resample costs little however many scans.
        whose, firsts = np.unique(patient[rows], return_index=True)
        for total, pairs in zip(sums, (signs, later), strict=True):
            counts = np.add.reduceat(np.add.reduceat(pairs, starts, axis=1, dtype=np.int32), firsts)
            total += (counts.astype(weights.dtype) @ by_patient * by_patient[whose]).sum(axis=0, dtype=float)
    undefined = (sums[1] == 0) | (not np.isfinite(risks).all())
    return np.where(undefined, np.nan, 0.5 + sums[0] / np.maximum(2 * sums[1], 1e-30))


class Curve(NamedTuple):
    """A step function that is 1 until the first of its `days`."""

    days: Float[np.ndarray, " steps"]
    values: Float[np.ndarray, "1+steps weightings"]

    def at(self, days: float | np.ndarray, just_before: bool = False) -> np.ndarray:
        return self.values[np.searchsorted(self.days, days, "left" if just_before else "right")]


def kaplan_meier(days: Days, event: Events, weights: Weights, of_censoring: bool = False) -> Curve:
    """The chance of being free of the event after each day or, `of_censoring`, of being still followed."""
    steps, step = np.unique(days, return_inverse=True)
    events, censored = (
        (csr_array((among.astype(weights.dtype), (step, np.arange(len(days))))) @ weights).astype(float)
        for among in (event, ~event)
    )
    at_risk = np.cumsum((events + censored)[::-1], axis=0)[::-1]
    ending, at_risk = (censored, at_risk - events) if of_censoring else (events, at_risk)
    hazard = np.divide(ending, at_risk, out=np.zeros_like(ending), where=ending > 0)
    return Curve(steps, np.cumprod(np.vstack([np.ones(weights.shape[1]), 1 - hazard]), axis=0))


def censoring_weights(
    days: Days, event: Events, horizon: float, weights: Weights, just_before: bool = False
) -> Weights:
    """Weights each scan whose outcome by the horizon is known by 1 / the chance that it was followed so long.

    The other scans get 0. As in scikit-survival, an event's chance is of being followed beyond its day;
    with `just_before` it is of being followed up to it, which makes the weighted share of events equal Kaplan
    and Meier's. A weighting in which no scan is followed beyond the horizon gives NaN.
    """
    followed, case = kaplan_meier(days, event, weights, of_censoring=True), event & (days <= horizon)
    chances = np.zeros(weights.shape, weights.dtype)
    chances[case], chances[days > horizon] = followed.at(days[case], just_before), followed.at(horizon)
    weighted = np.divide(weights, chances, out=np.zeros_like(chances), where=chances > 0)
    return np.where((days > horizon) @ weights > 0, weighted, np.nan)


def time_dependent_auroc(
    days: Days, event: Events, risks: Scores, horizon: float, weights: Weights
) -> Values:
    """Uno's: the AUROC of events by the horizon against scans free of one, with censoring weights."""
    case = event & (days <= horizon)
    known = case | (days > horizon)
    return metrics.auroc(case[known], risks[known], censoring_weights(days, event, horizon, weights)[known])


def brier(days: Days, event: Events, risks: Scores, horizon: float, weights: Weights) -> Values:
    """Graf's: the mean squared error of the risks by the horizon, with censoring weights."""
    errors = ((event & (days <= horizon)) - risks) ** 2
    with np.errstate(invalid="ignore"):
        total = errors.astype(weights.dtype) @ censoring_weights(days, event, horizon, weights)
        return total / weights.sum(axis=0, dtype=float)


def calibration_line(
    days: Days, event: Events, risks: Scores, horizon: float, weights: Weights
) -> tuple[Values, Values]:
    """The slope and intercept of the risks by the horizon. The first weighting must be the plain one."""
    case = event & (days <= horizon)
    known = case | (days > horizon)
    weighted = np.nan_to_num(censoring_weights(days, event, horizon, weights, just_before=True)[known])
    return metrics.calibration_line(case[known], risks[known], weighted, weighted[:, 0])
