"""Sites on devices. Each device takes its sites in turn and at its own pace, as their sizes differ."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any, TypeVar

import jax

from octjax.federation.sites import Site
from octjax.training.devices import DataMesh

Result = TypeVar("Result")


class _Abandoned(Exception):
    """Ends a device's work once another's has failed, or the user has interrupted."""


def queues(sites: Sequence[Site], devices: int) -> list[list[Site]]:
    """The longest work first, each to the device that has the least so far."""
    lines: list[list[Site]] = [[] for _ in range(devices)]
    for site in sorted(sites, key=lambda site: -site.steps):
        min(lines, key=lambda line: sum(site.steps for site in line)).append(site)
    return lines


def side_by_side(
    mesh: DataMesh,
    sites: Sequence[Site],
    whole: Any,
    work: Callable[[list[Site], Any, Callable[[], None]], Result],
) -> list[Result]:
    """Calls `work` for each device, with its sites, its copy of `whole`, and a check to call now and then."""
    stopped = Event()

    def check() -> None:
        if stopped.is_set():
            raise _Abandoned

    lines = zip(queues(sites, len(mesh.devices)), mesh.devices, strict=True)
    with ThreadPoolExecutor(len(mesh.devices)) as threads:
        turns = [threads.submit(work, line, copy_on(device, whole), check) for line, device in lines]
        try:
            for turn in as_completed(turns):
                turn.result()
        finally:
            stopped.set()
    return [turn.result() for turn in turns]


def copy_on(device: jax.Device, whole: Any) -> Any:
    """The copy that a device already holds."""
    return jax.tree.map(
        lambda leaf: next(shard.data for shard in leaf.addressable_shards if shard.device == device), whole
    )


def stacked(mesh: DataMesh, trees: Sequence[Any]) -> Any:
    """A tree from each device as one with a leading axis over the devices. Nothing moves between them."""

    def stack(*leaves: jax.Array) -> jax.Array:
        shape = (len(mesh.devices), *leaves[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, mesh.split, list(leaves))

    return jax.tree.map(stack, *map(_with_axis, trees))


@jax.jit
def _with_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
