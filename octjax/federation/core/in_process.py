"""Clients in this process. Each device takes its clients in turn, at its own pace, as they differ in size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from threading import Event
from typing import Any

import jax
import numpy as np

from octjax.common.hosts import gather
from octjax.federation.core.client import Client
from octjax.federation.core.fixed_point import add_up, by_place, layout_of_weights
from octjax.federation.core.messages import (
    ClientMetrics,
    DescribeIns,
    FitIns,
    FitRes,
    Reply,
    Request,
    SiteDescription,
    Summand,
    Summed,
    from_bytes,
    to_bytes,
)
from octjax.federation.core.server import Abandoned, ClientState, Hooks, Quorum
from octjax.federation.core.summing import Total, addressed, plan_cohort
from octjax.runtime.devices import DataMesh


@dataclass(frozen=True, eq=False)
class InProcess:
    """A `Transport`. On several hosts, each opens every client, and runs those that fall to its devices."""

    clients: Sequence[Client]
    mesh: DataMesh

    @cached_property
    def sites(self) -> dict[str, SiteDescription]:
        return {client.name: client.answer(DescribeIns()) for client in self.clients}

    @property
    def masked(self) -> bool:
        return self.clients[0].aggregator.masked

    def ask(self, requests: Mapping[str, Request[Reply]], purpose: str, quorum: Quorum) -> dict[str, Reply]:
        replies = {}

        def take_turns(clients: Iterator[Client], device: jax.Device, check: Callable[[], None]) -> None:
            for client in clients:
                replies[client.name] = to_bytes(client.answer(_delivered(requests[client.name], device)))

        self._side_by_side({name: self.sites[name].train_scans for name in requests}, take_turns, Hooks())
        replies = _from_all_hosts(replies)
        return {name: from_bytes(request.reply_type(), replies[name]) for name, request in requests.items()}

    def add_up(
        self,
        requests: Mapping[str, Summed[Any]],
        quorum: Quorum,
        spare: int | None = None,
        sizes: Mapping[str, float] | None = None,
    ) -> Total:
        cohort = plan_cohort(requests, self.masked, spare, sizes or {})
        replies = self.ask(addressed(requests, cohort), cohort.purpose, quorum)
        return Total.of(add_up(reply.summand for reply in replies.values()), replies, cohort)

    def begin_round(self, number: int, rounds: int, hooks: Hooks) -> None:
        if any(gather(hooks.stopping())):
            raise Abandoned

    def fit(
        self,
        requests: Mapping[str, FitIns],
        states: dict[str, ClientState],
        shares: Mapping[str, float],
        hooks: Hooks,
    ) -> Total:
        requests, news = addressed(requests, cohort := plan_cohort(requests, self.masked, None, shares)), {}
        shared = next(iter(requests.values())).weights

        def take_turns(clients: Iterator[Client], device: jax.Device, check: Callable[[], None]) -> Summand:
            def stepped() -> None:
                check()
                hooks.on_step()

            def summands() -> Iterator[Summand]:
                for client in clients:
                    client.state = before = states[client.name]
                    reply = client.fit(_delivered(requests[client.name], device), stepped)
                    after = (client.state or before).replace(weights=reply.kept)
                    news[client.name] = [to_bytes(reply.metrics), jax.tree.leaves(after)]
                    yield from [reply.summand] if reply.summand else []

            return add_up(summands())

        steps = {name: request.config.steps for name, request in requests.items()}
        totals, replies = self._side_by_side(steps, take_turns, hooks), {}
        for _ in range(sum(steps[name] for name in steps if name not in news)):
            hooks.on_step()  # the other hosts' steps
        # Every host holds every client's state, so that any can take it next round, or after a restart.
        for name, (encoded, leaves) in _from_all_hosts(news).items():
            states[name] = jax.tree.unflatten(jax.tree.structure(states[name]), leaves)
            metrics = from_bytes(ClientMetrics, encoded)
            replies[name] = FitRes({} if metrics.finite else None, states[name].weights, metrics)
        on_devices, on_host = zip(*map(by_place, totals), strict=True)
        total = add_up(gather(add_up(on_host)))
        total |= _over_devices(self.mesh, on_devices, layout_of_weights(shared)) if total else {}
        return Total.of(total, replies, cohort)

    def _side_by_side(self, loads: Mapping[str, int], work: Callable[..., Any], hooks: Hooks) -> list[Any]:
        """Calls `work` for each device of this host, with its clients, the device, and a check to call."""
        mesh, stopped, named = self.mesh, Event(), {client.name: client for client in self.clients}

        def check() -> None:
            if stopped.is_set() or hooks.stopping():
                raise Abandoned

        def in_turn(names: list[str]) -> Iterator[Client]:
            for name in names:
                check()
                yield named[name]

        # The hosts' first devices come first, so that a few clients are spread over them all.
        hosts = [device.process_index for device in mesh.devices]
        order = sorted(range(len(hosts)), key=lambda number: hosts[:number].count(hosts[number]))
        lines = dict(zip((mesh.devices[number] for number in order), queues(loads, len(order)), strict=True))
        with ThreadPoolExecutor(len(mesh.local_devices)) as pool:
            turns = [pool.submit(work, in_turn(lines[on]), on, check) for on in mesh.local_devices]
            try:
                for turn in as_completed(turns):
                    with suppress(Abandoned):
                        turn.result()
            finally:
                stopped.set()
        # An idle host never checks.
        if any(gather(hooks.stopping() or any(turn.exception() for turn in turns))):
            raise Abandoned
        return [turn.result() for turn in turns]


def queues(loads: Mapping[str, int], devices: int) -> list[list[str]]:
    """Deals the heaviest load first, each to the device that has the least so far."""
    lines: list[list[str]] = [[] for _ in range(devices)]
    for name in sorted(loads, key=lambda name: -loads[name]):
        min(lines, key=lambda line: sum(map(loads.__getitem__, line))).append(name)
    return lines


def copy_on(device: jax.Device, whole: Any) -> Any:
    """Returns the copy that a device holds. It names no mesh, or the step would be compiled for each kind."""

    def copy(leaf: jax.Array) -> jax.Array:
        return next(shard.data for shard in leaf.addressable_shards if shard.device == device)

    return jax.device_put(jax.tree.map(copy, whole), jax.sharding.make_single_device_sharding(device))


def _delivered(request: Any, device: jax.Device) -> Any:
    return (
        replace(request, weights=copy_on(device, request.weights)) if "weights" in vars(request) else request
    )


def _from_all_hosts(by_name: dict[str, Any]) -> dict[str, Any]:
    return {name: value for host in gather(by_name) for name, value in host.items()}


def _over_devices(mesh: DataMesh, totals: Sequence[Summand], layout: Mapping[str, Any]) -> Summand:
    """Adds up all devices' changes of weights by one reduction. `totals` has each local device's, if any."""
    zeros = {name: np.zeros(shape, dtype) for name, (dtype, shape) in layout.items() if dtype == "uint32"}
    own = [x or jax.device_put(zeros, on) for x, on in zip(totals, mesh.local_devices, strict=True)]
    if len(mesh.devices) == 1:
        return own[0]

    def stack(*leaves: jax.Array) -> jax.Array:
        shape = (len(mesh.devices), *leaves[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, mesh.split, list(leaves))

    return reduction(tuple(mesh.devices))(jax.tree.map(stack, *map(_with_axis, own)))


@lru_cache(maxsize=8)
def reduction(devices: tuple[jax.Device, ...]) -> Any:
    def total(stacked: Summand) -> Summand:
        return jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype), stacked)

    return jax.jit(total, out_shardings=DataMesh(devices).whole)


@jax.jit
def _with_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
