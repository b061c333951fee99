"""Clients in this process. Each device takes its clients in turn, at its own pace, as they differ in size."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import Any, TypeVar

import jax
from jaxtyping import Array

from octjax.common.hosts import gather
from octjax.federation.core.averaging import RunningMean
from octjax.federation.core.client import Client
from octjax.federation.core.messages import (
    ClientConfig,
    ClientMetrics,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    from_bytes,
    to_bytes,
)
from octjax.runtime.devices import DataMesh
from octjax.training.objectives.base import Weights

Result = TypeVar("Result")


class Abandoned(Exception):
    """Ends a device's work once another's has failed, or the run is to stop."""


@dataclass(frozen=True, eq=False)
class InProcess:
    """On several hosts, each opens every client, and runs those that fall to its devices."""

    clients: Mapping[str, Client]
    mesh: DataMesh
    on_step: Callable[[], None] = lambda: None
    stopping: Callable[[], bool] = lambda: False
    """Once it is true on any host, all raise `Abandoned`."""
    through_bytes: bool = False
    """Encodes and decodes every message, as a network would."""

    def fit(
        self, weights: Weights, configs: Mapping[str, ClientConfig], shares: Mapping[str, float]
    ) -> tuple[tuple[Weights, Array], dict[str, ClientMetrics]]:
        metrics: dict[str, ClientMetrics] = {}

        def take_turns(names: list[str], shared: Weights, check: Callable[[], None]) -> tuple[Weights, Any]:
            def stepped() -> None:
                check()
                self.on_step()

            updates = RunningMean(shared)
            for name in names:
                reply = self.clients[name].fit(self._deliver(FitIns(shared, configs[name]), shared), stepped)
                update, metrics[name] = self._deliver(reply, shared)
                if metrics[name].finite:
                    updates.add(update, shares[name])
            return updates.mean, jax.device_put(updates.weight, jax.tree.leaves(shared)[0].sharding)

        means = self._side_by_side({name: configs[name].steps for name in configs}, weights, take_turns)
        for _ in range(sum(config.steps for name, config in configs.items() if name not in metrics)):
            self.on_step()  # the other hosts' steps
        # Every host holds every client's state, so that any can take it next round, or after a restart.
        news = {name: [to_bytes(x), jax.tree.leaves(self.clients[name].state)] for name, x in metrics.items()}
        for name, (encoded, leaves) in _from_all_hosts(news).items():
            if name not in metrics:
                metrics[name], client = from_bytes(encoded), self.clients[name]
                client.state = jax.tree.unflatten(jax.tree.structure(client.state), leaves)
        return _stacked(self.mesh, means), metrics

    def evaluate(self, weights: Weights) -> list[EvaluateRes]:
        def ask(client: Client, weights: Weights) -> bytes:
            return to_bytes(client.evaluate(self._deliver(EvaluateIns(weights), weights)))

        return list(map(from_bytes, self.at_each_site(ask, weights)))

    def at_each_site(self, function: Callable[[Client, Weights], Result], weights: Weights) -> list[Result]:
        """Calls the function for each client that validates, with the weights on that client's device."""
        loads, found = {name: len(c.validation) for name, c in self.clients.items() if c.evaluate_fn}, {}

        def take_turns(names: list[str], weights: Weights, check: Callable[[], None]) -> None:
            for name in names:
                check()
                found[name] = function(self.clients[name], weights)

        self._side_by_side(loads, weights, take_turns)
        return list(map(_from_all_hosts(found).__getitem__, loads))

    def _deliver(self, message: Any, beside: Weights) -> Any:
        if not self.through_bytes:
            return message
        message = from_bytes(to_bytes(message))
        return message._replace(weights=jax.device_put(message.weights, jax.tree.leaves(beside)[0].sharding))

    def _side_by_side(
        self, loads: Mapping[str, int], weights: Weights, work: Callable[..., Result]
    ) -> list[Result]:
        """Calls `work` for each device of this host, with its clients, its weights, and a check to call."""
        mesh, stopped = self.mesh, Event()

        def check() -> None:
            if stopped.is_set() or self.stopping():
                raise Abandoned

        # The hosts' first devices come first, so that a few clients are spread over them all.
        hosts = [device.process_index for device in mesh.devices]
        order = sorted(range(len(hosts)), key=lambda number: hosts[:number].count(hosts[number]))
        lines = dict(zip((mesh.devices[number] for number in order), queues(loads, len(order)), strict=True))
        with ThreadPoolExecutor(len(mesh.local_devices)) as pool:
            turns = [pool.submit(work, lines[on], copy_on(on, weights), check) for on in mesh.local_devices]
            try:
                for turn in as_completed(turns):
                    with suppress(Abandoned):
                        turn.result()
            finally:
                stopped.set()
        # An idle host never checks.
        if any(gather(self.stopping() or any(turn.exception() for turn in turns))):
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


def _from_all_hosts(by_name: dict[str, Any]) -> dict[str, Any]:
    return {name: value for host in gather(by_name) for name, value in host.items()}


def _stacked(mesh: DataMesh, trees: Sequence[Any]) -> Any:
    """Joins the local devices' trees into one with a leading axis over all devices. Nothing moves."""

    def stack(*leaves: jax.Array) -> jax.Array:
        shape = (len(mesh.devices), *leaves[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, mesh.split, list(leaves))

    return jax.tree.map(stack, *map(_with_axis, trees))


@jax.jit
def _with_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
