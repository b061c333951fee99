"""The devices on which a step runs, and how its arrays are laid out over them."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from octjax.errors import InputError
from octjax.models.variants import Variants, compiler_options


class DataMesh:
    """Batches are split over the devices, and every device holds the whole state.

    The compiler adds the reductions, so losses and BatchNorm see the global batch by construction.
    """

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        self.devices = list(devices or jax.devices())
        mesh = Mesh(self.devices, ("data",), axis_types=(AxisType.Auto,))
        self.split = NamedSharding(mesh, PartitionSpec("data"))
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
    ) -> Any:
        """Compiles a function of a state, a batch and `more` arguments, which every device holds whole.

        With `donate`, the result reuses the state's memory.
        """

        @wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.split.mesh.abstract_mesh):  # for `each_example`
                return function(*arguments)

        return jax.jit(
            on_mesh,
            in_shardings=(self.whole, self.split, *[self.whole] * more),
            out_shardings=self.whole,
            donate_argnums=(0,) if donate else (),
            compiler_options=compiler_options(variants),
        )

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
                f"Pass a multiple, such as --config.batch_size={max(batch_size // count, 1) * count}."
            )
