"""An event that a visit found lies between that visit and the last one that was free of it.

Fits take the likelihood of that span. Scores need days, so they share each span out between the two sides of
a horizon, and then weight for censoring as if the days were exact.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import exprel

from octjax import survival
from octjax.metrics import Scores, Weights
from octjax.statistics import Draws
from octjax.storage.roles import DAYS_PER_YEAR
from octjax.survival import CENSORED, COMPETING, EVENT, Days, Status

MOST_UNDEFINED = 0.05
"""If more of the resamples have no score, the others make no interval."""


class Times(NamedTuple):
    """The first columns of a forecast's targets, in NumPy or JAX. Days are counted from the scan."""

    days: Any
    """Until the event is found or, without one, until follow-up ends."""
    event: Any
    free: Any
    """Until the eye was last known to be free of the event. It equals `days` if those are exact."""
    competing: Any
    """1 if a competing event ended the follow-up."""

    @classmethod
    def of(cls, targets: Any) -> "Times":
        """Two columns alone are exact times, with no competing event."""
        days, event, *others = (targets.astype(float) if isinstance(targets, np.ndarray) else targets).T
        return cls(days, event, *(others[:2] or (days, 0 * days)))

    @property
    def status(self) -> Status:
        return (EVENT * self.event + COMPETING * self.competing).astype(int)


def interval_loss(before: Array, within: Array, log_hazard: Array, event: Array) -> Float[Array, " scans"]:
    """The negative log-likelihood, given the hazard summed `before` the event's span and `within` it.

    An event adds −log(1 − exp(−within)). If its span is empty, as its time is exact, it adds −`log_hazard`.
    """
    spans = within > 0
    # The branch that is not taken must have a finite gradient too.
    in_span = jnp.log(-jnp.expm1(-jnp.where(spans, within, 1).clip(1e-15)))
    return before - event * jnp.where(spans, in_span, log_hazard)


def factor_loss(
    log_factors: Scores, before: Scores, within: Scores, event: Scores
) -> tuple[float, Float[np.ndarray, " scans"]]:
    """Returns the sum of `interval_loss` for hazards that are multiplied by factors, and its gradient."""
    factors = np.exp(log_factors.clip(-50, 50))
    # For a tiny span, this is the log of the factor and a constant, as for an exact time.
    spanned = factors * within.clip(1e-12)
    losses = factors * before - event * np.log(-np.expm1(-spanned))
    return float(losses.sum()), factors * before - event / exprel(spanned)


class Pieces(NamedTuple):
    """Scans with exact days. A scan whose event lies in a span is several, each with its share of it."""

    scans: Int[np.ndarray, " pieces"]
    days: Days
    status: Status
    shares: Float[np.ndarray, " pieces"]

    def weights(self, of_scans: Weights) -> Weights:
        return of_scans[self.scans] * self.shares[:, None].astype(of_scans.dtype)

    def take(self, of_scans: np.ndarray) -> "Pieces":
        return Pieces(*(values[of_scans[self.scans]] for values in self))

    def at(self, horizon: float, weights: Weights) -> tuple[Int[np.ndarray, " known"], np.ndarray, Weights]:
        """Returns the scan of each piece whose outcome by the horizon is known, that, and its weights."""
        case, known = survival.known_by(self.days, self.status, horizon)
        weighted = survival.censoring_weights(self.days, self.status, horizon, self.weights(weights))
        return self.scans[known], case[known], np.nan_to_num(weighted[known])


def cut_spans(times: Times, scores: Scores, cuts: Sequence[float] | np.ndarray) -> Pieces:
    """Cuts each event's span at these days, and gives each piece its chance of holding the event.

    An eye that died, or lived on, after its last visit may have had the event unseen, and gets pieces too.
    """
    days, status, free = times.days, times.status, times.free
    if not len(spans := np.flatnonzero(free < days)):
        return Pieces(np.arange(len(days)), days, status, np.ones(len(days)))
    if len(lost := days[spans][status[spans] == CENSORED]):
        # Censoring then falls within the spans, and a piece must lie on its right side.
        cuts = np.union1d(cuts, np.quantile(lost.clip(max=max(cuts)), np.linspace(0, 1, 13), method="lower"))
    edges = np.r_[0, cuts, np.inf][None].clip(free[spans, None], days[spans, None])
    rates, growth = _reference_hazard(times, scores)
    summed = rates[spans, None] * _exposure(edges, growth)
    by_edge = -np.expm1(summed[:, :1] - summed)
    by_edge /= np.where(status[spans, None] == EVENT, by_edge[:, -1:], 1)
    whole = np.ones(len(days))
    whole[spans] = 1 - by_edge[:, -1]
    shares = np.r_[whole, np.diff(by_edge).ravel()]
    pieces = Pieces(
        np.r_[np.arange(len(days)), spans.repeat(len(cuts) + 1)],
        np.r_[days, (edges[:, :-1] + edges[:, 1:]).ravel() / 2],
        np.r_[status, np.full(len(shares) - len(days), EVENT)],
        shares,
    )
    return Pieces(*(values[shares > 0] for values in pieces))


def without_thin_intervals(scores: dict[str, Draws], weighted: Weights) -> dict[str, Draws]:
    """Takes the weights of `Pieces.at`, which are all 0 where no scan is followed to the horizon."""
    undefined = weighted.sum(axis=0) == 0
    undefined[1:] |= undefined.mean() > MOST_UNDEFINED
    return {name: np.where(undefined, np.nan, draws) for name, draws in scores.items()}


def _reference_hazard(times: Times, scores: Scores) -> tuple[Scores, float]:
    """Fits the hazard exp(a + b·score + growth·years) to the scans that are scored, by their likelihood.

    The model under test gives only the scores, so it cannot place the events where its own risks need them.
    Standard normal priors on b and the growth settle what few events leave open.
    """
    from scipy.optimize import minimize  # slow to import, and `predict` fits nothing

    scores = np.nan_to_num(scores, posinf=0, neginf=0)
    scaled = (scores - scores.mean()) / (scores.std() if np.ptp(scores) > 1e-9 else np.inf)
    # An exact time is a span of one day.
    start = np.where(times.event, np.minimum(times.free, times.days - 1), times.free)

    def loss(values: np.ndarray) -> float:
        before, by_end = (_exposure(days, values[2]) for days in (start, times.days))
        total = factor_loss(values[0] + values[1] * scaled, before, by_end - before, times.event)[0]
        return (total + values[1:] @ values[1:] / 2) / max(times.event.sum(), 1)

    level = np.log((times.event.sum() + 0.5) * DAYS_PER_YEAR / times.days.sum())
    level, slope, growth = minimize(loss, [level, 0, 0], bounds=[(-15, 10), (-5, 5), (-3, 3)]).x
    return np.exp(level + slope * scaled), growth


def _exposure(days: np.ndarray, growth: float) -> np.ndarray:
    """Returns the sum of exp(growth·years) over these days, in years. The growth ends after five years."""
    early, late = np.minimum(days / DAYS_PER_YEAR, 5), np.maximum(days / DAYS_PER_YEAR - 5, 0)
    return early * exprel(growth * early) + late * np.exp(growth * 5)
