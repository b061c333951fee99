"""Metrics of censored times to an event. Like those of `metrics`, they take many weightings at once.

`days` run from each scan to the end of its follow-up, and `status` says what ended it: 0 for censoring, 1 for
the event, and 2 for a competing one. An event on the day of another scan's censoring counts as the earlier.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from octjax import metrics
from octjax.metrics import Scores, Values, Weights

Days = Float[np.ndarray, " scans"]
Status = Int[np.ndarray, " scans"]
CENSORED, EVENT, COMPETING = 0, 1, 2
_PAIRS_AT_ONCE = 2**22


def c_index(
    days: Days,
    status: Status,
    risks: Scores,
    patients: Int[np.ndarray, " scans"],
    weights: Weights,
    free_days: Days | None = None,
) -> Values:
    """Harrell's: of the pairs whose earlier event is known, the share in which that has the higher risk.

    Equal risks count half. No two scans of one patient are compared, and they must have one weight. An event
    after `free_days` and by `days` is later only than those found by `free_days`. A scan with a competing
    event is later than all (Wolbers et al.).
    """
    order, event = np.argsort(patients, kind="stable"), status == EVENT
    _, starts, patient = np.unique(patients[order], return_index=True, return_inverse=True)
    ranks = np.unique(risks, return_inverse=True)[1][order].astype(np.int32)
    free = np.where(status == COMPETING, np.inf, days if free_days is None else free_days)
    times = 2 * np.unique([days, free], return_inverse=True)[1].reshape(2, -1)
    found, last_free = (x[order].astype(np.int32) for x in (times[0], times[1] + (~event | (free < days))))
    by_patient, events = weights[order[starts]], np.flatnonzero(event[order])
    sums, step = np.zeros((2, weights.shape[1])), max(_PAIRS_AT_ONCE // max(len(days), 1), 1)
    for rows in (events[start : start + step] for start in range(0, len(events), step)):
        later = (last_free > found[rows, None]) & (patient != patient[rows, None])
        signs = np.sign(ranks[rows, None] - ranks).astype(np.int8) * later
        # Pairs are summed for each two patients first, so a resample costs little however many scans.
        whose, firsts = np.unique(patient[rows], return_index=True)
        for total, pairs in zip(sums, (signs, later), strict=True):
            counts = np.add.reduceat(np.add.reduceat(pairs, starts, axis=1, dtype=np.int32), firsts)
            total += (counts.astype(weights.dtype) @ by_patient * by_patient[whose]).sum(axis=0, dtype=float)
    undefined = (sums[1] == 0) | (not np.isfinite(risks).all())
    return np.where(undefined, np.nan, 0.5 + sums[0] / np.maximum(2 * sums[1], 1e-30))


class Curve(NamedTuple):
    """A step function, which has its first value until the first of its `days`."""

    days: Float[np.ndarray, " steps"]
    values: Float[np.ndarray, "1+steps weightings"]

    def at(self, days: float | np.ndarray, just_before: bool = False) -> np.ndarray:
        return self.values[np.searchsorted(self.days, days, "left" if just_before else "right")]


def cumulative_incidence(days: Days, status: Status, weights: Weights) -> Curve:
    """Aalen and Johansen's chance of the event by each day. If none competes, it is 1 − Kaplan-Meier's."""
    steps, (_, events, competing), at_risk = _counts(days, status, weights)
    waiting = _product_limit(events + competing, at_risk)[:-1]
    rises = waiting * np.divide(events, at_risk, out=np.zeros_like(events), where=events > 0)
    return Curve(steps, np.cumsum(np.vstack([np.zeros(weights.shape[1]), rises]), axis=0))


def known_by(days: Days, status: Status, horizon: float) -> Bool[np.ndarray, "2 scans"]:
    """Returns which scans have the event by the horizon, and which are known either to have it or not."""
    return np.array([(status == EVENT) & (days <= horizon), (status != CENSORED) | (days >= horizon)])


def censoring_weights(days: Days, status: Status, horizon: float, weights: Weights) -> Weights:
    """Weights each scan whose outcome by the horizon is known by 1 / the chance that it was followed so long.

    The other scans get 0. The chance is of being followed up to the event's day, and not beyond it, which
    makes the weighted share of events equal the cumulative incidence. A weighting in which censoring
    leaves no scan to reach the horizon gives NaN.
    """
    steps, (censored, events, competing), at_risk = _counts(days, status, weights)
    followed = Curve(steps, _product_limit(censored, at_risk - events - competing).astype(weights.dtype))
    chances = followed.at(np.minimum(days, horizon), just_before=True)
    known = known_by(days, status, horizon)[1][:, None] & (chances > 0)
    weighted = np.divide(weights, chances, out=np.zeros_like(chances), where=known)
    return np.where(((days >= horizon) @ weights > 0) | ~censored.any(axis=0), weighted, np.nan)


def time_dependent_auroc(
    days: Days, status: Status, risks: Scores, horizon: float, weights: Weights
) -> Values:
    """Uno's: the AUROC of events by the horizon against scans without one, with censoring weights."""
    case, known = known_by(days, status, horizon)
    return metrics.auroc(case[known], risks[known], censoring_weights(days, status, horizon, weights)[known])


def brier(days: Days, status: Status, risks: Scores, horizon: float, weights: Weights) -> Values:
    """Graf's: the mean squared error of the risks by the horizon, with censoring weights."""
    errors = (known_by(days, status, horizon)[0] - risks) ** 2
    with np.errstate(invalid="ignore"):
        total = errors.astype(weights.dtype) @ censoring_weights(days, status, horizon, weights)
        return total / weights.sum(axis=0, dtype=float)


def _counts(days: Days, status: Status, weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct days, the weight of each status on each, and the weight that is still at risk."""
    steps, step = np.unique(days, return_inverse=True)
    places, ones = (status * len(steps) + step, np.arange(len(days))), np.ones(len(days), weights.dtype)
    ending = csr_array((ones, places), (3 * len(steps), len(days))) @ weights
    ending = ending.reshape(3, len(steps), weights.shape[1]).astype(float)
    return steps, ending, np.cumsum(ending.sum(axis=0)[::-1], axis=0)[::-1]


def _product_limit(ending: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
    hazard = np.divide(ending, at_risk, out=np.zeros_like(ending), where=ending > 0)
    return np.cumprod(np.vstack([np.ones(ending.shape[1]), 1 - hazard]), axis=0)
