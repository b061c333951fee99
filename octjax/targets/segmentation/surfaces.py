"""Layer surfaces: in each column, a distribution over the rows for each surface (He et al.)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from octjax.errors import InputError, warn
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.options import SCANNER_LAYERS
from octjax.ingest.resizing import Resizing
from octjax.metrics import Metric
from octjax.storage.store import Store
from octjax.targets.segmentation.base import (
    Logits,
    Result,
    Scale,
    Segmentation,
    Segmented,
    Shape,
    Tally,
    Weights,
    ratio,
)
from octjax.targets.segmentation.views import Warp

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = Float[np.ndarray, "surfaces width"]
NEAR_ROWS = 2
"""A position is the mean of the rows this near the median, and its confidence is their probability."""
STEP_ROWS = 1.0
"""A step of so many rows from one column to the next is e times less likely than none."""
NEIGHBOUR_POWER = 0.3
"""Neighbouring columns see much the same pixels, so each counts as less than a whole opinion."""
TOTAL = "total"


@dataclass(frozen=True)
class Surfaces(Segmentation):
    """`names` run from the top of the scan to the bottom."""

    mean_shape: list[list[float]] = field(default_factory=list, compare=False, repr=False)
    """The training scans' mean row for each surface and column, as a share of their height."""

    method, noun, array, role, suffix = "layer_surfaces", "surface", "layers", "layers_path", ".npy"
    metric, measure = Metric("mae", "mean absolute error", greater_is_better=False), "thickness"
    order, chosen_by = "From the top down", "mae"

    @classmethod
    def declared(cls, store: Store, names: Sequence[str] | None) -> Self:
        """Returns the surfaces that a config names, or else those that the store has."""
        numbered = [f"surface {n + 1}" for n in range(cls.truth(store).shape[1])]
        names = names or scanner_layers(store) or numbered
        return cls(tuple(names), (True,) * len(names))

    def check(self, store: Store, who: str) -> None:
        truth, read = self.truth(store), scanner_layers(store)
        if store.surfaces != len(self.names):
            raise InputError(
                f"{store.path} has {store.surfaces} surfaces, but {self._named_by(who)}.", "other-surfaces"
            )
        if set(read) & set(self.names) and read != self.names:
            raise InputError(
                f"{store.path} has the surfaces {', '.join(read)}, but {self._named_by(who)}.",
                "other-surfaces",
            )
        above, beyond = np.zeros((store.surfaces, store.surfaces)), 0
        for given in truth:
            rows = on_the_scan(given, store.images.shape[1])
            beyond += np.isnan(rows).sum() - np.isnan(given).sum()
            above += (rows[:, None] < rows[None]).sum(axis=2)
        if beyond:
            warn(
                f"{beyond:,} traced points of {store.path} lie above or below their scan, and are left out.",
                "ungraded",
            )
        for first, second in np.argwhere(np.triu(above < above.T))[:1]:
            raise InputError(
                f"In {store.path}, surface {first + 1} lies mostly below surface {second + 1}. Save the "
                "surfaces from the top of the scan to the bottom, with row 0 at the top.",
                "surface-order",
            )

    def survey_scan(self, truth: np.ndarray, height: int) -> np.ndarray:
        truth = on_the_scan(truth, height)
        return np.array([~np.isnan(truth), np.nan_to_num((truth + 0.5) / height)], float)

    def fitted(self, surveyed: np.ndarray) -> Self:
        counts, columns = surveyed[0], np.arange(surveyed.shape[2])
        shape: list[list[float]] = [
            np.interp(columns, columns[count > 0], mean[count > 0]).round(5).tolist() if count.any() else []
            for count, mean in zip(counts, ratio(surveyed[1], counts), strict=True)
        ]
        return replace(super().fitted(surveyed), mean_shape=shape)

    def present(self, truth: np.ndarray) -> np.ndarray:
        return ~np.isnan(truth).all(axis=1)

    def anchor(self, key: Array, truth: Array) -> tuple[Array, Array]:
        """The deepest surface of a traced column, as a retina swells away from its base."""
        deepest = jnp.where(jnp.isnan(truth), -jnp.inf, truth).max(axis=0)
        column = jax.random.categorical(key, jnp.where(jnp.isfinite(deepest), 0.0, -jnp.inf))
        return deepest[column], column

    def move(self, warp: Warp, truth: Array) -> Array:
        def in_column(surfaces: Array, rows: Array) -> Array:
            return jnp.interp(surfaces, rows, jnp.arange(len(rows), dtype=float), jnp.nan, jnp.nan)

        taken = truth[:, warp.columns]
        moved = jax.vmap(in_column, 1, 1)(jnp.nan_to_num(taken), warp.rows)
        return jnp.where(warp.inside(taken), moved, jnp.nan)

    def losses(self, logits: Logits, truth: Array) -> tuple[Array, Array]:
        """The second is the distance in rows between the distribution's mean and the truth."""
        known = ~jnp.isnan(truth := truth.swapaxes(1, 2))
        offsets = jnp.arange(logits.shape[1])[None, :, None, None] - jnp.nan_to_num(truth)[:, None]
        log_chances = jax.nn.log_softmax(logits, axis=1)
        # The truth is shared between the two nearest rows, so that their mean is exactly it.
        cross_entropy = -(jnp.maximum(1 - abs(offsets), 0) * log_chances).sum(axis=1)
        distance = abs((jnp.exp(log_chances) * offsets).sum(axis=1))
        points = jnp.maximum(known.sum(), 1)
        return cross_entropy.sum(where=known) / points, distance.sum(where=known) / points

    def decode(self, logits: Array) -> tuple[Array, Array]:
        """The mean of all rows would lie between two candidates. The median takes the likelier."""
        chances = jax.nn.softmax(logits, axis=1).mean(axis=0)
        rows, joined = jnp.arange(len(chances))[:, None, None], with_neighbours(chances)
        near = abs(rows - (joined.cumsum(axis=0) < 0.5).sum(axis=0, keepdims=True)) <= NEAR_ROWS
        positions = (joined * rows).sum(axis=0, where=near) / joined.sum(axis=0, where=near)
        return positions.T, chances.sum(axis=0, where=near).clip(0, 1).T

    def settle(self, values: Any, confidence: Any) -> Segmented:
        xp, learnt = values.__array_namespace__(), np.array(self.learnt)
        rows = in_order(values[learnt], confidence[learnt])[(learnt.cumsum() - 1).clip(0)]
        return Segmented(*(xp.where(learnt[:, None], x, np.nan) for x in (rows, confidence)))

    def finish(self, found: Segmented, scaled: Shape, size: Shape) -> Segmented:
        learnt = np.array(self.learnt)
        rows, confidence = self.settle(*(x.astype(float) for x in found))
        across = Resizing((1, scaled[1]), (1, size[1]), (1, size[1]))
        # Rounding could part two surfaces that meet, in the wrong order.
        rows = Resizing(scaled, size, size).layers(rows)
        rows[learnt] = np.maximum.accumulate(rows[learnt])
        return Segmented(rows, across.layers(confidence).clip(0, 1))

    @property
    def measured(self) -> tuple[str, ...]:
        pairs = [f"{self.names[top]} to {self.names[bottom]}" for top, bottom in self._layers[1:]]
        return (TOTAL, *pairs) if self._layers else ()

    @property
    def _layers(self) -> list[tuple[int, int]]:
        """The top and bottom surface of each of `measured`."""
        between = list(pairwise(range(len(self.names))))
        return [(0, len(between)), *between] if len(between) > 1 else between

    def unit(self, scale: Scale) -> tuple[str, float]:
        return ("µm", scale.axial_um) if scale.axial_um else ("pixels", 1.0)

    def within(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.where(columns, values, np.nan)

    def profiles(self, values: np.ndarray) -> np.ndarray:
        tops, bottoms = np.array(self._layers, int).reshape(-1, 2).T
        return values[bottoms].astype(float) - values[tops]

    def measures(self, values: np.ndarray, scale: Scale) -> np.ndarray:
        """Each layer's mean thickness, over the columns where it is known."""
        profiles = self.profiles(values)
        return ratio(np.nansum(profiles, axis=1), np.isfinite(profiles).sum(axis=1)) * self.unit(scale)[1]

    def compare(self, truth: np.ndarray, found: np.ndarray, size: Shape, scale: Scale) -> Tally:
        truth = on_the_scan(truth, size[0])
        scored, pixel = ~np.isnan(truth) & np.array(self.learnt)[:, None], self.unit(scale)[1]
        shape = np.array([row or [np.nan] * max(map(len, self.mean_shape)) for row in self.mean_shape])
        mean_shape = Resizing((1, shape.shape[1]), size, size).layers(shape - 0.5)
        return {
            "points": scored.sum(axis=1),
            "mae": abs(found.astype(float) - truth).sum(axis=1, where=scored) * pixel,
            "mean_shape_mae": abs(mean_shape.astype(float) - truth).sum(axis=1, where=scored) * pixel,
            "true": self.measures(truth, scale),
            "found": self.measures(np.where(scored, found, np.nan), scale),
        }

    def scan_scores(self, tally: Tally) -> np.ndarray:
        return ratio(tally["mae"].sum(axis=1), tally["points"].sum(axis=1))

    def results(self, tally: Tally, patients: np.ndarray, weights: Weights, unit: str) -> list[Result]:
        """Every traced point counts once."""

        def with_sum(values: np.ndarray) -> np.ndarray:
            return np.vstack([values.sum(axis=1), values.T]).astype(float)

        points = with_sum(tally["points"])
        return [
            Result(metric, name, unit, ratio(errors @ weights, count @ weights), count > 0)
            for metric in ("mae", "mean_shape_mae")
            for name, errors, count in zip(("", *self.names), with_sum(tally[metric]), points, strict=True)
        ]

    def plot(self, axes: "Axes", values: np.ndarray) -> None:
        for number, rows in enumerate(values):
            axes.plot(rows, color=self.colour(number), linewidth=0.8)


def scanner_layers(store: Store) -> tuple[str, ...]:
    """Returns the names of the store's surfaces, if they were read from the scanner's files."""
    own = "layers_path" in store.scans and store.scans["layers_path"].eq(store.scans["path"]).any()
    own = own and not any(kind_of(Path(path)) for path in store.scans["layers_path"].dropna().unique())
    return tuple(store.recorded.options.scanner_layers or (SCANNER_LAYERS if own else ()))


def with_neighbours(chances: Float[Array, "height width surfaces"]) -> Array:
    """Returns each column's distribution given the others', so that a surface does not leap and come back.

    These are the marginals of a chain along the columns, by the forward-backward algorithm.
    """
    rows, chances = jnp.arange(len(chances)), chances + 1e-12
    steps = jnp.exp(-jnp.minimum(abs(rows[:, None] - rows[None]) / STEP_ROWS, 40))

    def onward(message: Array, column: Array) -> tuple[Array, Array]:
        passed = steps @ (message * column)
        return passed / passed.max(axis=0, keepdims=True), message

    columns = chances.swapaxes(0, 1) ** NEIGHBOUR_POWER
    left, right = (
        jax.lax.scan(onward, jnp.ones_like(columns[0]), columns, reverse=x)[1] for x in (False, True)
    )
    return jax.nn.softmax(jnp.log(chances) + (jnp.log(left) + jnp.log(right)).swapaxes(0, 1), axis=0)


def on_the_scan(rows: Rows, height: int) -> Rows:
    """A point beyond the scan was cropped away, or is a mark such as -1 for one that was not traced."""
    return np.where((rows >= -0.5) & (rows <= height - 0.5), rows, np.nan)


def in_order(rows: Rows, confidence: Rows) -> Rows:
    """Returns the nearest surfaces that do not cross. Of two that did, the less sure one moves further.

    This is weighted isotonic regression down each column, by its formula of means over ranges.
    """
    xp, count = rows.__array_namespace__(), len(rows)
    first, last, each = np.ogrid[:count, :count, :count]
    within = ((first <= each) & (each <= np.maximum(first, last))).astype(np.float32)
    weights = xp.maximum(confidence, 1e-6)
    sums, totals = (xp.tensordot(within, x, 1) for x in (weights * rows, weights))
    means = sums / totals  # first × last × columns
    return xp.stack([means[: n + 1, n:].min(axis=1).max(axis=0) for n in range(count)])
