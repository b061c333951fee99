"""Loads uint8 batches with Grain, and transfers them to the devices ahead of the training step."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import jax
import numpy as np

from octjax.data.sampling import Sampler


class Loader:
    """Batch n is a pure function of (seed, n), so a run resumes exactly, on any number of devices.

    `arrays` are the store's, by name, and `rows` are the store's rows in the sampler's table. A batch has
    each array as batch × rows × ..., and the sampler's columns under "columns".
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        rows: np.ndarray,
        sampler: Sampler,
        seed: int,
        sharding: jax.sharding.Sharding,
    ) -> None:
        self.arrays, self.rows, self.sampler, self.seed, self.sharding = arrays, rows, sampler, seed, sharding

    def drawn(self, number: int) -> np.ndarray:
        """Returns the places in `rows` of a batch's scans."""
        return self.sampler.draw(np.random.default_rng([self.seed, number]))

    def batch(self, number: int) -> dict[str, Any]:
        drawn = self.drawn(number)
        rows, sharding = self.rows[drawn], self.sharding
        arrays = {name: read_rows(array, rows, sharding) for name, array in self.arrays.items()}
        columns = {name: read_rows(column, drawn, sharding) for name, column in self.sampler.columns.items()}
        return {**arrays, "columns": columns}

    @contextmanager
    def batches(self, start: int, stop: int) -> Iterator[Iterator[dict[str, Any]]]:
        import grain  # it imports Orbax, which is slow, and only training needs either

        dataset = grain.MapDataset.range(start, stop).map(self.batch)
        options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)
        with closing(iter(dataset.to_iter_dataset(options))) as iterator:
            yield iterator


def read_rows(array: np.ndarray, rows: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Returns `array[rows]` on the devices. Each host reads only the rows that its own devices hold."""
    shape = (*rows.shape, *array.shape[1:])
    return jax.make_array_from_callback(shape, sharding, lambda index: array[rows[index[0]]])  # type: ignore[index]
