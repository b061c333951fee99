"""How a run divides its ε among all the sums that it releases, and the guarantee that results."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from octjax.privacy.accounting import Mechanism, epsilon_of

GRADIENT = "gradient"
"""The sum that gets whatever the others leave."""


class Portion(NamedTuple):
    share: float  # of one over the noise's variance, which adds up over sums
    releases: int


@dataclass(frozen=True)
class Budget:
    mechanisms: Mapping[str, Mechanism]
    """By the name of the sum. Each has the noise of all sites together."""
    delta: float
    sites: int
    """The number that make up that noise between them. Without masks, each adds all of it."""

    @classmethod
    def divide(
        cls,
        epsilon: float,
        delta: float,
        portions: Mapping[str, Portion],
        sampling_rate: float,
        rounds: int,
        sites: int,
    ) -> "Budget":
        """Gives each of the `portions` its share, and the gradients the rest. An infinite ε adds no noise."""
        private = epsilon < math.inf
        whole = Mechanism.within(epsilon, delta, 1.0, 1).noise_multiplier if private else 0.0
        others = {
            name: Mechanism(whole * math.sqrt(n / share), 1.0, n) for name, (share, n) in portions.items()
        }
        gradient = Mechanism(0.0, sampling_rate, rounds)
        if private:
            gradient = Mechanism.within(epsilon, delta, sampling_rate, rounds, tuple(others.values()))
        return cls(others | {GRADIENT: gradient}, delta, sites)

    def spent(self, trusting: bool = True) -> list[Mechanism]:
        """Without trust in the other sites, only a patient's own site's noise counts."""
        return [one.share(1 if trusting else self.sites) for one in self.mechanisms.values()]

    def guarantee(self) -> dict[str, Any]:
        """Returns what runs and model files store. Its figures are rounded up, in four digits."""
        trusting, alone = (rounded_up(epsilon_of(self.spent(x), self.delta), 4) for x in (True, False))
        return {"epsilon": trusting, "epsilon_without_trust": alone} | asdict(self)


def in_words(guarantee: Mapping[str, Any]) -> str:
    """Gives a stored guarantee's ε and δ, and then says in one sentence what they mean."""
    epsilon, alone = (rounded_up(guarantee[name]) for name in ("epsilon", "epsilon_without_trust"))
    delta, others = f"δ = {guarantee['delta']:g}", guarantee["sites"] - 1
    figures = f"ε = {epsilon:g} and {delta} for each patient, with or without trust in any other site."
    if others:
        figures = (
            f"ε = {epsilon:g} and {delta} for each patient, if the other {others} sites add their shares of "
            f"the noise and keep them secret. Without that trust, ε = {alone:g} at the same δ."
        )
    times = f"{rounded_up(math.exp(epsilon)):,g}" if epsilon < 13 else f"e^{epsilon:g}"
    return (
        f"{figures} With or without all of one patient's scans and labels, any conclusion drawn from the "
        f"model is at most {times} times as likely as otherwise, plus a chance of δ."
    )


def rounded_up(value: float, digits: int = 3) -> float:
    """No guarantee is stated as stronger than it is."""
    if not 0 < value < math.inf:
        return value
    places = digits - 1 - math.floor(math.log10(value))
    return round(math.ceil(value * 10**places - 1e-9) / 10**places, places)
