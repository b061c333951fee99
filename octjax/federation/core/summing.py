"""The coordinator's side of a sum over the sites, whatever it is of, and whether or not it is masked."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from octjax.errors import BadConfig
from octjax.federation.core.fixed_point import MOST_TOTAL, add_up, decode, layout
from octjax.federation.core.masks import FEWEST_SITES, Unmasked, fewest_sites, remove_masks
from octjax.federation.core.messages import (
    Cohort,
    ConfirmIns,
    KeysIns,
    Request,
    SharesIns,
    Summand,
    Summed,
    UnmaskIns,
)

if TYPE_CHECKING:
    from octjax.training.config.specs import FederationSpec

Exchange = Callable[[Mapping[str, Request[Any]]], tuple[dict[str, Any], dict[str, str]]]
"""Returns the sites' replies, and why the others have none."""
MEAN = "mean of "
TRIES = 2
"""Of each site for one sum. One that restarts has lost its keys, and can only join in from the start."""


class Total(NamedTuple):
    values: dict[str, Any]
    """The sums by their names. There are none if no site had anything to add."""
    replies: dict[str, Any]
    """By site. A `summand` is empty here, or None if that site is not in the sum."""
    cohort: Cohort

    @classmethod
    def of(cls, total: Summand, replies: Mapping[str, Any], cohort: Cohort) -> "Total":
        rest = {site: x if x.summand is None else x._replace(summand={}) for site, x in replies.items()}
        return cls(decode(total), rest, cohort)

    @property
    def sites(self) -> list[str]:
        return [site for site, reply in self.replies.items() if reply.summand is not None]


def weighted(value: float, weight: float) -> np.ndarray:
    """Returns a value's part of a mean, which is none if it is not finite or has run away."""
    return np.array([weight * value, weight] if abs(weight * value) < MOST_TOTAL / 2**12 else [0, 0], float)


def weighted_mean(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1]) if sums[1] else np.nan


def mean_losses(total: Total) -> dict[str, float]:
    return {
        name.removeprefix(MEAN): weighted_mean(x) for name, x in total.values.items() if name.startswith(MEAN)
    }


def sites_per_round(fraction: float, sites: int) -> int:
    return max(round(fraction * sites), 1)


def is_masked(rules: "FederationSpec", sites: int) -> bool:
    enough = (each := sites_per_round(rules.fraction, sites)) >= FEWEST_SITES
    if rules.secure_aggregation and not enough:
        raise BadConfig(
            f"config.federation.secure_aggregation needs {FEWEST_SITES} sites in a round, not {each}."
        )
    return enough and rules.secure_aggregation is not False


def plan_cohort(
    requests: Mapping[str, Summed[Any]], masked: bool, spare: int | None, sizes: Mapping[str, float]
) -> Cohort:
    sites = tuple(sorted(requests))
    own = {site: float(sizes[site]) for site in sites if site in sizes}
    return Cohort(requests[sites[0]].purpose, sites, fewest_sites(len(sites), masked, spare), own)


def addressed(requests: Mapping[str, Summed[Any]], cohort: Cohort) -> dict[str, Any]:
    """Gives each request its cohort. Sites that shared a request still do, so it is encoded only once."""
    copies = {id(request): replace(request, cohort=cohort) for request in requests.values()}
    return {site: copies[id(request)] for site, request in requests.items()}


@dataclass
class Summation:
    """One sum over sites that may fail at any step. It is masked if there is a record of the `unmasked`."""

    exchange: Exchange
    unmasked: Unmasked | None
    quorum: int = 1
    spare: int | None = None
    sizes: Mapping[str, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """Why each site that is not in the sum is not."""
    earlier: tuple[str, ...] = ()
    """Those over which it has been unmasked before, if it has."""

    def total(self, requests: Mapping[str, Summed[Any]]) -> Total | None:
        """Returns None if too few sites remain."""
        if self.unmasked is None:
            cohort = plan_cohort(requests, False, None, self.sizes)
            parts = self._parts(addressed(requests, cohort))
            total = add_up(reply.summand for reply in parts.values())
            return Total.of(total, parts, cohort) if len(parts) >= max(self.quorum, 1) else None
        failures: Counter[str] = Counter()
        while True:
            self.earlier = earlier = self.unmasked.sites(next(iter(requests.values())).purpose)
            outside = requests.keys() - (earlier or requests)
            self.faults |= dict.fromkeys(outside, "that was first summed without it")
            left = {x: requests[x] for x in earlier or requests if x in requests and failures[x] < TRIES}
            if len(left) < (needed := len(earlier) or max(self.quorum, FEWEST_SITES)):
                return None
            self.faults = {site: why for site, why in self.faults.items() if site not in left}
            if found := self._masked(left, self.unmasked, needed):
                self.faults = {site: why for site, why in self.faults.items() if site not in found.replies}
                return found
            failures.update(left.keys() & self.faults.keys())

    def _masked(self, requests: Mapping[str, Summed[Any]], unmasked: Unmasked, needed: int) -> Total | None:
        purpose, spare = next(iter(requests.values())).purpose, 0 if self.earlier else self.spare
        if len(keys := self._ask(requests, KeysIns(purpose))) < needed:
            return None
        cohort = plan_cohort({site: requests[site] for site in keys}, True, spare, self.sizes)
        agreed, needed = SharesIns(cohort, keys), max(needed, cohort.fewest)
        if len(dealt := self._ask(keys, agreed)) < needed:
            return None
        sealed = cohort._replace(sealed={site: reply.shares for site, reply in dealt.items()})
        if len(parts := self._parts(addressed({site: requests[site] for site in dealt}, sealed))) < needed:
            return None
        # A site that fails from here on is still in the sum, as the others can remove its mask.
        if len(confirmed := self._ask(parts, ConfirmIns(survivors := tuple(sorted(parts))))) < cohort.fewest:
            return None
        unmasked.add(purpose, survivors)
        signatures = {site: reply.signature for site, reply in confirmed.items()}
        if len(given := self._ask(confirmed, UnmaskIns(signatures))) < cohort.fewest:
            return None
        total = add_up(reply.summand for reply in parts.values())
        remove_masks(total, agreed, dealt, survivors, given)
        return Total.of(total, parts, cohort)

    def _ask(self, sites: Collection[str], request: Request[Any]) -> dict[str, Any]:
        replies, faults = self.exchange(dict.fromkeys(sites, request))
        self.faults |= faults
        return replies

    def _parts(self, requests: Mapping[str, Summed[Any]]) -> dict[str, Any]:
        """Returns the replies whose summands have the names, shapes and types that most have."""
        replies, faults = self.exchange(requests)
        forms = {site: layout(x.summand) for site, x in replies.items() if _is_fixed_point(x.summand)}
        usual = max(forms.values(), key=list(forms.values()).count, default=None)
        alike = {site: replies[site] for site, form in forms.items() if form == usual}
        odd = replies.keys() - alike.keys()
        self.faults |= faults | dict.fromkeys(odd, "its part of the sum does not have the others' shape")
        return alike


def _is_fixed_point(summand: Summand | None) -> bool:
    return summand is not None and all(
        isinstance(x, np.ndarray) and (x.dtype == np.uint32 or (x.dtype, x.shape[-1:]) == (np.uint64, (2,)))
        for x in summand.values()
    )
