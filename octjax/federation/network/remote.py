"""The `Transport` to real sites: it leaves orders at the hub, checks the replies, and names who fails."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from octjax.common.files import write_whole
from octjax.errors import InputError, TrainingError, warn
from octjax.federation.core.bins import MOST_SCANS, stand_ins
from octjax.federation.core.fixed_point import layout, layout_of_weights
from octjax.federation.core.masks import FEWEST_SITES, Unmasked
from octjax.federation.core.messages import (
    ClientMetrics,
    Cohort,
    FitIns,
    FitRes,
    Reply,
    Request,
    SiteDescription,
    StoreChanged,
    Summed,
    from_bytes,
    to_bytes,
)
from octjax.federation.core.server import ClientState, Hooks, Quorum
from octjax.federation.core.summing import Summation, Total
from octjax.federation.network.hub import Hub, Order
from octjax.federation.network.jobs import Job, digest
from octjax.runtime.devices import DataMesh
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import Terms

NOT_FINITE = "its training was not finite"
SPARE_BYTES = 2**24
"""How much larger than its request a reply may be, besides a site's own weights."""


@dataclass(eq=False)
class Remote:
    hub: Hub
    job: Job
    terms: Terms | None = None
    """They go with each order, so that a site that restarts needs nothing else."""
    sites: dict[str, SiteDescription] = field(default_factory=dict)
    mesh: DataMesh = field(default_factory=lambda: DataMesh(jax.devices()[:1]))

    @property
    def masked(self) -> bool:
        return self.job.masked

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
        self._refuse_for(faults)
        return replies

    def ask(self, requests: Mapping[str, Request[Reply]], purpose: str, quorum: Quorum) -> dict[str, Reply]:
        replies, faults = self._exchange(requests)
        self._check_quorum(purpose, len(requests), faults, self._fewest(quorum, len(requests)))
        return replies

    def add_up_all(self, request: Summed[Any]) -> Total:
        """The job cannot begin unless all its sites are in this sum."""
        summation = self._summation(len(self.job.sites), 0, {})
        total = summation.total(dict.fromkeys(self.job.sites, request))
        self._refuse_for(summation.faults)
        assert total
        return total

    def add_up(
        self,
        requests: Mapping[str, Summed[Any]],
        quorum: Quorum,
        spare: int | None = None,
        sizes: Mapping[str, float] | None = None,
        **options: Any,
    ) -> Total:
        purpose, fewest = next(iter(requests.values())).purpose, self._fewest(quorum, len(requests))
        summation = self._summation(fewest, spare, sizes or {}, **options)
        total = summation.total(requests)
        if not total and self.masked and set(summation.faults.values()) == {NOT_FINITE}:
            # Trying again would end alike, so the round is wasted, as one without any finite update is.
            warn(
                f"Too few sites' training was finite in {purpose} to unmask it, so it changed nothing.",
                "not-finite",
            )
            wasted = FitRes(None, Weights({}, {}, {}), ClientMetrics(False, 0, {"loss": np.nan}, 0, None))
            return Total({}, dict.fromkeys(summation.faults, wasted), Cohort())
        self._check_quorum(purpose, len(requests), summation.faults, 0 if total else fewest)
        if total or quorum == "none":
            return total or Total({}, {}, Cohort())
        why = f"Masks hide a site only among {FEWEST_SITES} or more"
        why = "It was first summed over those sites, and over no others" if summation.earlier else why
        raise TrainingError(
            f"Too few sites took part in {purpose}, so it was not unmasked. {why}. Once the sites are back, "
            "the same command goes on from the last finished round.",
            "party-lost",
        )

    def begin_round(self, number: int, rounds: int, hooks: Hooks) -> None:
        self.hub.stopping = hooks.stopping
        self.hub.progress |= {"round": number, "rounds": rounds}

    def fit(
        self,
        requests: Mapping[str, FitIns],
        states: dict[str, ClientState],
        shares: Mapping[str, float],
        hooks: Hooks,
    ) -> Total:
        first, kept = next(iter(requests.values())), next(iter(states.values())).weights
        self.begin_round(first.config.round, first.config.rounds, hooks)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(kept))
        options: dict[str, Any] = {"check": partial(_check_update, first.weights, kept), "more_bytes": size}
        total = self.add_up(requests, "the job's", sizes=shares, **options)
        for site in total.sites:
            kept = total.replies[site].kept
            states[site] = ClientState(kept, None, np.asarray(states[site].rounds + 1, np.int32))
        for _ in range(sum(request.config.steps for request in requests.values())):
            hooks.on_step()
        return total

    def _summation(
        self, quorum: int, spare: int | None, sizes: Mapping[str, float], **options: Any
    ) -> Summation:
        unmasked = Unmasked(self.hub.folder / self.job.name / Unmasked.FOLDER) if self.masked else None
        return Summation(partial(self._exchange, **options), unmasked, quorum, spare, sizes)

    def _fewest(self, quorum: Quorum, asked: int) -> int:
        return {"none": 0, "the job's": min(self.job.quorum, asked), "all": asked}[quorum]

    @staticmethod
    def _refuse_for(faults: Mapping[str, str]) -> None:
        if faults:
            raise InputError(
                " ".join(f"Site {site} cannot take part: {why}." for site, why in faults.items()),
                "site-faults",
            )

    @staticmethod
    def _check_quorum(purpose: str, asked: int, faults: Mapping[str, str], fewest: int) -> None:
        for site, why in sorted(faults.items()):
            warn(f"Site {site} is left out of {purpose}: {why}.", "site-left-out")
        if asked - len(faults) < fewest:
            raise TrainingError(
                f"Only {asked - len(faults)} of {asked} sites took part in {purpose}, and the quorum is "
                f"{fewest}. The same command goes on from the last finished round.",
                "party-lost",
            )

    def _exchange(
        self,
        requests: Mapping[str, Request[Any]],
        check: Callable[[Any], None] | None = None,
        more_bytes: int = 0,
        wait_for_all: bool = False,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the sites' replies that pass the `check`, in their order, and why the others have none."""
        encoded = {id(request): request for request in requests.values()}  # sites may share one request
        contents = {key: to_bytes(request) for key, request in encoded.items()}
        orders, replies, faults = {}, {}, {}
        for site, request in requests.items():
            header = {"job": self.job.name, "edition": self._edition, "verb": request.verb}
            content = {"terms": self.terms and to_bytes(self.terms), "request": contents[id(request)]}
            most = request.growth * len(contents[id(request)]) + more_bytes + SPARE_BYTES
            orders[site] = Order(header, content, most)
        self.hub.exchange(orders, self.job.timeout, wait_for_all)
        for site, request in requests.items():
            try:
                if (order := orders.pop(site)).fault:
                    raise InputError(order.fault, "bad-reply")
                (check or _check_bins)(reply := from_bytes(request.reply_type(), order.reply))
                replies[site] = reply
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


def _check_bins(reply: Any) -> None:
    if (bins := getattr(reply, "bins", None)) and not (
        bins.scans.sum() <= MOST_SCANS and np.isfinite(stand_ins([bins]).outputs).all()
    ):
        raise InputError("its bins do not add up", "bad-reply")


def _check_update(shared: Weights, kept: Weights, reply: Any) -> None:
    """Refuses weights that differ from the model's in any name, shape or type, or are not finite."""

    def form(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]

    if not isinstance(reply, FitRes):
        return
    if reply.summand is None or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(reply.kept)):
        raise InputError(NOT_FINITE, "not-finite")
    if (
        form(reply.kept) != form(kept)
        or not layout_of_weights(shared).items() <= layout(reply.summand).items()
    ):
        raise InputError("its update does not have the model's shape", "bad-reply")
