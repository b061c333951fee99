"""Applies a network to a stream of scans of any shapes, on all of this host's devices."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, islice
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from octjax.common.threads import one_ahead
from octjax.runtime import cpu
from octjax.runtime.devices import DataMesh
from octjax.runtime.variants import Variants, compiler_options

MOST_SCANS, MOST_PIXELS = 16, 2**21  # on an accelerator at once; a CPU takes one scan, which fills its cache
BYTES_PER_PIXEL = 2_000  # a generous guess at a U-Net's working memory


@dataclass(eq=False)
class InBatches:
    """Neighbours of one shape share a batch. The next batch is under way while the host reads this one."""

    function: Callable[[Any, Array], Any]
    """Takes the variables and a batch, and returns arrays that have a row for each scan."""
    variables: Any
    variants: Variants
    _placed: dict[int, Any] = field(default_factory=dict)  # the variables, by the number of devices
    _batched: set[tuple[int, ...]] = field(default_factory=set)  # the shapes that have been in a batch

    def __call__(self, scans: Iterable[np.ndarray]) -> Iterator[Any]:
        """Yields the result for each scan, in order."""
        for count, results in one_ahead(self._started(scans)):
            arrays, structure = jax.tree.flatten(jax.device_get(results))
            yield from (jax.tree.unflatten(structure, [x[row] for x in arrays]) for row in range(count))

    def _started(self, scans: Iterable[np.ndarray]) -> Iterator[tuple[int, Any]]:
        for shape, alike in groupby(scans, np.shape):
            devices, each = self._layout(math.prod(shape[:2]))
            while batch := list(islice(alike, devices * each)):
                # Padding saves a second compilation, but would be waste for a shape that comes only once.
                if len(batch) == 1 and shape not in self._batched:
                    yield 1, self._start(batch, 1)
                else:
                    self._batched.add(shape)
                    yield len(batch), self._start(batch + batch[-1:] * (devices * each - len(batch)), devices)

    def _layout(self, pixels: int) -> tuple[int, int]:
        """Returns the number of devices, and of scans on each. CPU devices take up to ¼ of the memory."""
        if jax.default_backend() != "cpu":
            return jax.local_device_count(), max(min(MOST_SCANS, MOST_PIXELS // pixels), 1)
        needed = BYTES_PER_PIXEL * pixels + sum(array.nbytes for array in jax.tree.leaves(self.variables))
        return max(min(jax.local_device_count(), cpu.memory_bytes() // (4 * needed)), 1), 1

    def _start(self, batch: list[np.ndarray], devices: int) -> Any:
        mesh, function = _compile(self.function, devices, self.variants)
        if devices not in self._placed:
            self._placed[devices] = mesh.replicate(jax.device_get(self.variables))
        return function(self._placed[devices], jax.device_put(np.stack(batch), mesh.split))


@lru_cache(maxsize=16)
def _compile(function: Callable[..., Any], devices: int, variants: Variants) -> tuple[DataMesh, Any]:
    """The results stay on their devices, so none waits for another, even if several threads call at once."""
    mesh = DataMesh(jax.local_devices()[:devices])
    split, whole = mesh.split.spec, mesh.whole.spec
    shared = jax.shard_map(
        function, mesh=mesh.split.mesh, in_specs=(whole, split), out_specs=split, check_vma=False
    )
    return mesh, jax.jit(shared, compiler_options=compiler_options(variants))
