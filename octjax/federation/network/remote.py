"""The `Transport` to real sites: it leaves orders at the hub, checks the replies, and names who fails."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from octjax.common.files import write_whole
from octjax.errors import InputError, TrainingError, warn
from octjax.federation.core.averaging import RunningMean
from octjax.federation.core.bins import stand_ins
from octjax.federation.core.messages import (
    ClientMetrics,
    FitIns,
    FitRes,
    Reply,
    Request,
    SiteDescription,
    StoreChanged,
    from_bytes,
    to_bytes,
)
from octjax.federation.core.server import ClientState, Hooks, Quorum
from octjax.federation.network.hub import Hub, Order
from octjax.federation.network.jobs import Job, digest
from octjax.runtime.devices import DataMesh
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import Terms

SPARE_BYTES = 2**24
"""How much larger than its request a reply may be, besides a site's own weights."""
MOST_SCANS = 10**7


@dataclass(eq=False)
class Remote:
    hub: Hub
    job: Job
    terms: Terms | None = None
    """They go with each order, so that a site that restarts needs nothing else."""
    sites: dict[str, SiteDescription] = field(default_factory=dict)
    mesh: DataMesh = field(default_factory=lambda: DataMesh(jax.devices()[:1]))

    def check_unchanged(self) -> None:
        """Ends a job for good once a site's store has changed, even if that site is no longer there."""
        if self._changed.exists():
            raise TrainingError(
                f"The scans or labels of site {self._changed.read_text('utf-8')} have changed since this job "
                "began, as they do when a patient withdraws. What the model has learnt cannot be taken out, "
                "so the job has stopped without one. Submit it again with a workdir of another name, and "
                f"delete jobs/{self.job.name}/run in the coordinator's kit, which has its checkpoints.",
                "store-changed",
            )

    def ask_all(self, request: Request[Reply]) -> dict[str, Reply]:
        """Waits for the job's sites that have not joined yet. The job cannot begin unless all reply."""
        replies, faults = self._exchange(dict.fromkeys(self.job.sites, request), wait_for_all=True)
        if faults:
            raise InputError(
                " ".join(f"Site {site} cannot take part: {why}." for site, why in faults.items()),
                "site-faults",
            )
        return replies

    def ask(
        self, requests: Mapping[str, Request[Reply]], purpose: str, quorum: Quorum, **options: Any
    ) -> dict[str, Reply]:
        replies, faults = self._exchange(requests, **options)
        for site, why in faults.items():
            warn(f"Site {site} is left out of {purpose}: {why}.", "site-left-out")
        fewest = {"none": 0, "the job's": min(self.job.quorum, len(requests)), "all": len(requests)}[quorum]
        if len(replies) < fewest:
            raise TrainingError(
                f"Only {len(replies)} of {len(requests)} sites took part in {purpose}, and the quorum is "
                f"{fewest}. The same command goes on from the last finished round.",
                "party-lost",
            )
        return replies

    def fit(
        self,
        requests: Mapping[str, FitIns],
        states: dict[str, ClientState],
        shares: Mapping[str, float],
        hooks: Hooks,
    ) -> tuple[tuple[Weights, Array], dict[str, ClientMetrics]]:
        first, kept = next(iter(requests.values())), next(iter(states.values())).weights
        updates = RunningMean(first.weights)

        def take(site: str, reply: FitRes) -> ClientMetrics:
            _check_update(reply, first.weights, kept)
            updates.add(reply.weights, shares[site])
            states[site] = ClientState(reply.kept, None, np.asarray(states[site].rounds + 1, np.int32))
            return reply.metrics

        self.hub.stopping = hooks.stopping
        self.hub.progress |= {"round": first.config.round, "rounds": first.config.rounds}
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(kept))
        metrics: Any = self.ask(
            requests, f"round {first.config.round + 1}", "the job's", read=take, more_bytes=size
        )
        for _ in range(sum(request.config.steps for request in requests.values())):
            hooks.on_step()
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], (updates.mean, np.float32(1))), metrics

    def _exchange(
        self,
        requests: Mapping[str, Request[Any]],
        read: Callable[[str, Any], Any] | None = None,
        more_bytes: int = 0,
        wait_for_all: bool = False,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns what `read` makes of each site's reply, in their order, and why the others have none."""
        encoded = {id(request): request for request in requests.values()}  # sites may share one request
        contents = {key: to_bytes(request) for key, request in encoded.items()}
        orders, replies, faults = {}, {}, {}
        for site, request in requests.items():
            header = {"job": self.job.name, "edition": self._edition, "verb": request.verb}
            content = {"terms": self.terms and to_bytes(self.terms), "request": contents[id(request)]}
            orders[site] = Order(header, content, len(contents[id(request)]) + more_bytes + SPARE_BYTES)
        self.hub.exchange(orders, self.job.timeout, wait_for_all)
        for site, request in requests.items():
            try:
                if (order := orders.pop(site)).fault:
                    raise InputError(order.fault, "bad-reply")
                replies[site] = (read or _checked)(site, from_bytes(request.reply_type(), order.reply))
            except StoreChanged:
                write_whole(self._changed, site.encode())
            except InputError as error:
                faults[site] = str(error)
            except Exception as error:  # whatever a site sends, it is only left out
                faults[site] = f"its reply could not be read ({type(error).__name__})"
        self.check_unchanged()
        return replies, faults

    @property
    def _changed(self) -> Path:
        """The file that names the site whose change stopped the job."""
        return self.hub.folder / self.job.name / "changed"

    @cached_property
    def _edition(self) -> str:
        """Differs where a job is handed in again with a change that leaves its name."""
        return digest(self.job.to_bytes())


def _checked(site: str, reply: Any) -> Any:
    fields = reply._asdict()
    if not np.isfinite(fields.get("total", 0)).all():
        raise InputError("its sums are not finite", "not-finite")
    if (bins := fields.get("bins")) and not (
        bins.scans.sum() <= fields.get("scans", MOST_SCANS) <= MOST_SCANS
        and np.isfinite(stand_ins([bins], spread=bins.spreads is not None).outputs).all()
    ):
        raise InputError("its bins do not add up", "bad-reply")
    return reply


def _check_update(reply: FitRes, shared: Weights, kept: Weights) -> None:
    """Refuses weights that differ from the model's in any name, shape or type, or are not finite."""

    def layout(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]

    if layout(found := (reply.weights, reply.kept)) != layout((shared, kept)):
        raise InputError("its update does not have the model's shape", "bad-reply")
    if not (reply.metrics.finite and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))):
        raise InputError("its training was not finite", "not-finite")
