"""The devices on which a step runs, and how its arrays are laid out over them."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from octjax.errors import InputError
from octjax.runtime.sharding import AXIS, Sharded, partition
from octjax.runtime.variants import Variants, compiler_options, unless_in_flags

OVERLAP_OPTIONS: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True} | {
    f"xla_gpu_{kind}_combine_threshold_bytes": 2**26
    for kind in ("all_reduce", "all_gather", "reduce_scatter")
}
"""GPUs then compute while they communicate, and join messages up to 64 MiB. This has not been timed."""


class DataMesh:
    """Batches are split over the devices, and each holds the whole state unless it is given a `layout`.

    The compiler adds the reductions, so losses and BatchNorm see the global batch by construction.
    """

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        self.devices = list(devices or jax.devices())
        mesh = Mesh(self.devices, (AXIS,), axis_types=(AxisType.Auto,))
        self.split = NamedSharding(mesh, PartitionSpec(AXIS))
        self.whole = NamedSharding(mesh, PartitionSpec())

    def __str__(self) -> str:
        return f"{len(self.devices)} × {self.devices[0].device_kind}"

    def jit(
        self,
        function: Callable[..., Any],
        *,
        donate: bool = False,
        variants: Variants = frozenset(),
        more: int = 0,
        layout: Any = None,
        overlap: bool = False,
        embedding: bool = False,
    ) -> Any:
        """Compiles a function of a state, a batch and `more` arguments, which every device holds whole.

        With `donate`, the result reuses the state's memory. With a `layout`, the state is sharded so, and
        the function returns the next state and a report. `overlap` gives several GPUs `OVERLAP_OPTIONS`.
        An `embedding` gives a row for each scan. On one host those stay split, so that no device waits.
        """
        results = self.split if embedding and self.split.is_fully_addressable else self.whole
        options = compiler_options(variants, embedding) | (self.overlap_options() if overlap else {})

        @wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.split.mesh.abstract_mesh):  # for `each_example`
                return function(*arguments)

        return jax.jit(
            on_mesh,
            in_shardings=(layout or self.whole, self.split, *[self.whole] * more),
            out_shardings=(layout, self.whole) if layout else results,
            donate_argnums=(0,) if donate else (),
            compiler_options=options,
        )

    def overlap_options(self) -> dict[str, Any]:
        """Returns none but for several GPUs, and leaves out those that the user has set in XLA_FLAGS."""
        if len(self.devices) == 1 or self.devices[0].platform != "gpu":
            return {}
        return unless_in_flags(OVERLAP_OPTIONS)

    def layout(self, state: Any, sharded: Sharded) -> Any:
        """Returns the sharding of each array of a training state, which may be abstract."""

        def share(leaf: Any) -> NamedSharding:
            return NamedSharding(self.whole.mesh, partition(leaf.shape, len(self.devices)))

        layout = jax.tree.map(lambda _: self.whole, state)
        if sharded != "none":
            layout = layout.replace(optimizer=jax.tree.map(share, state.optimizer))
        return layout.replace(weights=jax.tree.map(share, state.weights)) if sharded == "weights" else layout

    @property
    def local_devices(self) -> list[jax.Device]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    def replicate(self, tree: Any) -> Any:
        """Puts on every device a tree that every host has."""

        def put(leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == self.whole:
                return leaf
            on_host = np.asarray(leaf)
            return jax.make_array_from_callback(on_host.shape, self.whole, lambda _: on_host)

        return jax.tree.map(put, tree)

    def check_batch_size(self, batch_size: int) -> None:
        count = len(self.devices)
        if batch_size % count:
            raise InputError(
                f"batch_size is {batch_size}, which {count} devices cannot share equally. "
                f"Pass a multiple, such as --config.batch_size={max(batch_size // count, 1) * count}.",
                "batch-size",
            )
