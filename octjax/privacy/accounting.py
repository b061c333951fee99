"""What noisy sums spend, by dp-accounting. Two stores are neighbours if one has a patient more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class Mechanism:
    """Some releases of a sum, to which each sampled patient adds a vector whose norm is at most 1."""

    noise_multiplier: float
    """The standard deviation of the Gaussian noise in each entry of a sum."""
    sampling_rate: float
    """The chance that a patient is in a sum, whoever else is."""
    releases: int

    @classmethod
    @lru_cache
    def within(
        cls,
        epsilon: float,
        delta: float,
        sampling_rate: float,
        releases: int,
        beside: tuple["Mechanism", ...] = (),
    ) -> "Mechanism":
        """Returns the one with the least noise, in four digits, that spends no more than this.

        That includes what is spent by those `beside` it, which sample no patients.
        """
        import dp_accounting  # slow to import

        left = dp_accounting.get_sigma_gaussian(epsilon, delta) ** -2 - _precision(beside)
        noise, others = math.sqrt(releases / left), [one.event() for one in beside]
        if sampling_rate < 1:  # Sampling only lowers the noise that is needed.
            noise = dp_accounting.calibrate_dp_mechanism(
                lambda: dp_accounting.pld.PLDAccountant(value_discretization_interval=epsilon / 1_000),
                lambda x: dp_accounting.ComposedDpEvent([cls(x, sampling_rate, releases).event(), *others]),
                epsilon,
                delta,
                dp_accounting.LowerEndpointAndGuess(noise * sampling_rate / 2, noise),
                tol=noise * sampling_rate / 10_000,
            )
        digits = 3 - math.floor(math.log10(noise))
        return cls(round(math.ceil(noise * 10**digits) / 10**digits, digits), sampling_rate, releases)

    def event(self) -> Any:
        import dp_accounting

        gaussian = dp_accounting.GaussianDpEvent(self.noise_multiplier)
        sampled = dp_accounting.PoissonSampledDpEvent(self.sampling_rate, gaussian)
        return dp_accounting.SelfComposedDpEvent(
            sampled if self.sampling_rate < 1 else gaussian, self.releases
        )

    def share(self, sites: int) -> "Mechanism":
        """Returns one site's part, where so many make up the noise between them."""
        return replace(self, noise_multiplier=self.noise_multiplier / math.sqrt(sites))


def epsilon_of(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """Returns what these spend together."""
    import dp_accounting

    if not (mechanisms := [one for one in mechanisms if one.releases]):
        return 0.0
    if not all(one.noise_multiplier for one in mechanisms):
        return math.inf
    if all(one.sampling_rate == 1 for one in mechanisms):  # They then make one Gaussian, whose ε is exact.
        return float(dp_accounting.get_epsilon_gaussian(_precision(mechanisms) ** -0.5, delta))
    event = dp_accounting.ComposedDpEvent([one.event() for one in mechanisms])
    # The grid of a privacy loss distribution must widen with ε, or a weak guarantee takes gigabytes.
    rough = dp_accounting.rdp.RdpAccountant([2, 4, 8, 16, 32, 64]).compose(event).get_epsilon(delta)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=rough / 10_000)
    return float(accountant.compose(event).get_epsilon(delta))


def _precision(mechanisms: Sequence[Mechanism]) -> float:
    """Returns one over the variance of the one Gaussian that these make together."""
    return sum(one.releases / one.noise_multiplier**2 for one in mechanisms)
