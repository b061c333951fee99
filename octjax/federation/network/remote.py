"""The coordinator's side of the sites: it sends orders, checks the replies, and names those that fail."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from octjax.errors import InputError, TrainingError, warn
from octjax.federation.core.averaging import RunningMean
from octjax.federation.core.client import ClientState
from octjax.federation.core.messages import ClientConfig, ClientMetrics, FitIns, from_bytes, to_bytes
from octjax.federation.network.hub import Hub, Order, Parcel
from octjax.federation.network.jobs import Job
from octjax.federation.network.wire import digest, printable
from octjax.metrics import Score
from octjax.training.objectives.base import Weights

SPARE_BYTES = 2**24
"""What a reply may hold besides weights."""


@dataclass(eq=False)
class Sites:
    hub: Hub
    job: Job
    terms: dict[str, Any] | None = None

    @cached_property
    def _edition(self) -> str:
        """Differs where a job is handed in again with a change that leaves its name."""
        return digest(self.job.to_bytes())

    def ask(
        self,
        verb: str,
        messages: Mapping[str, dict[str, Any]],
        read: Callable[[str, Any], Any] = lambda site, reply: reply,
        most_bytes: int = 0,
        of_all: bool = False,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns what `read` makes of each site's reply, and why each other site has none.

        `read` takes the sites in order, and may raise `InputError` with a reason. With `of_all`, a site that
        has not joined yet is waited for, and any fault is an error.
        """
        parcels: dict[int, Parcel] = {}  # sites that get one message share its bytes
        for message in messages.values():
            if id(message) not in parcels:
                parcels[id(message)] = Parcel.of(to_bytes(message | {"terms": json.dumps(self.terms)}))
        header = {"job": self.job.name, "edition": self._edition, "verb": verb}
        orders = {
            site: Order(header, parcels[id(x)], most_bytes + SPARE_BYTES) for site, x in messages.items()
        }
        self.hub.exchange(orders, self.job.timeout, wait_for_all=of_all)
        replies, faults = {}, {}
        for site, order in orders.items():
            try:
                if order.fault:
                    raise InputError(order.fault)
                reply, order.reply = from_bytes(bytes(order.reply)), bytearray()
                if "refused" in reply:
                    raise InputError(printable(reply["refused"]))
                replies[site] = read(site, reply)
            except InputError as error:
                faults[site] = str(error)
            except Exception as error:  # whatever a site sends, it is only left out
                faults[site] = f"its reply could not be read ({type(error).__name__})"
        if of_all and faults:
            raise InputError(
                " ".join(f"Site {site} cannot take part: {why}." for site, why in faults.items())
            )
        return replies, faults

    def to_all(self) -> dict[str, dict[str, Any]]:
        """Returns an empty message for each site."""
        return {site: {} for site in self.job.sites}

    def ask_a_quorum(
        self, verb: str, messages: Mapping[str, Any], what: str, **options: Any
    ) -> dict[str, Any]:
        replies, faults = self.ask(verb, messages, **options)
        for site, why in faults.items():
            warn(f"Site {site} is left out of {what}: {why}.")
        if len(replies) < (quorum := min(self.job.quorum, len(messages))):
            raise TrainingError(
                f"Only {len(replies)} of {len(messages)} sites took part in {what}, and the quorum is "
                f"{quorum}. The same command goes on from the last finished round."
            )
        return replies


@dataclass(eq=False)
class Remote:
    """The `Transport` of one round. `states` hold what each site keeps, and are replaced as updates come."""

    sites: Sites
    states: dict[str, ClientState] = field(default_factory=dict)

    def fit(
        self, weights: Weights, configs: Mapping[str, ClientConfig], shares: Mapping[str, float]
    ) -> tuple[tuple[Weights, Array], dict[str, ClientMetrics]]:
        shared, like = jax.device_get(weights), next(iter(self.states.values())).weights
        updates = RunningMean(shared)

        def take(site: str, reply: dict[str, Any]) -> ClientMetrics:
            (update, metrics), kept = reply["result"], reply["kept"]
            check_weights(update, shared)
            check_weights(kept, like)
            metrics = _checked_metrics(metrics)
            updates.add(update, shares[site])
            self.states[site] = ClientState(kept, None, np.asarray(self.states[site].rounds + 1, np.int32))
            return metrics

        messages = {
            site: {"message": FitIns(shared, config), "rounds_used": int(self.states[site].rounds)}
            for site, config in configs.items()
        }
        size, number = (
            sum(x.nbytes for x in jax.tree.leaves((shared, like))),
            next(iter(configs.values())).round,
        )
        metrics = self.sites.ask_a_quorum("fit", messages, f"round {number + 1}", read=take, most_bytes=size)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], (updates.mean, np.float32(1))), metrics


def check_weights(found: Any, like: Weights) -> None:
    """Refuses weights that differ from the model's in any name, shape or type, or are not finite."""

    def layout(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(type(leaf), np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]

    if layout(found) != layout(jax.tree.map(np.asarray, like)):
        raise InputError("its update does not have the model's shape")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found)):
        raise InputError("its training was not finite")


def checked_score(score: Any) -> Score | None:
    return score and Score(printable(score.metric), float(score.value), bool(score.greater_is_better))


def checked_figures(figures: Any) -> dict[str, float]:
    return {printable(name): float(value) for name, value in figures.items()}


def _checked_metrics(metrics: ClientMetrics) -> ClientMetrics:
    if not metrics.finite:
        raise InputError("its training was not finite")
    means = dict.fromkeys(("loss", "feature_spread", "effective_rank"), np.nan) | checked_figures(
        metrics.means
    )
    return ClientMetrics(
        True, int(metrics.skipped), means, int(metrics.sent_step), checked_score(metrics.score)
    )
