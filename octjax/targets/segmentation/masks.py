"""Masks: a class for each pixel. Class 0 is the background, and `names` are those of 1, 2, ..."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from PIL import Image, ImageColor

from octjax.errors import InputError, warn
from octjax.ingest.resizing import Resizing
from octjax.metrics import Metric
from octjax.statistics import share
from octjax.storage.roles import IGNORED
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

ON_A_LESION = 0.6
"""The share of views that are placed on a class of the scan, each equally often, and not at random."""
BACKGROUND_LOGIT = 4.0
SMOOTHING_PIXELS = 1.0
VESSEL_LOGIT = -2.5  # about 8% of a photograph is vessel
VESSEL_FRACTION = "vessel_fraction"
"""The column by which a store of vessel maps is known."""
VESSEL_FROM = 128
"""The grey of a probability of 0.5."""


@dataclass(frozen=True)
class Masks(Segmentation):
    ignore_index: int | None = None
    """Pixels of this value cost nothing, and are not scored."""

    method, noun, array, role, suffix = "segmentation", "class", "masks", "mask_path", ".png"
    metric, measure, order = Metric("dice", "Dice"), "area", "As the classes 1, 2, ..."
    chosen_by = "pooled_dice"  # over the pixels of all scans together, so that false alarms count

    @classmethod
    def declared(cls, store: Store, names: Sequence[str] | None, ignore_index: int | None) -> Self:
        """Returns the classes that a config names, or else those that the store has."""
        names = names or store.recorded.options.mask_labels
        names = names or [f"class {n + 1}" for n in range(_highest_class(cls.truth(store), ignore_index))]
        if not names:
            raise InputError(
                f"Every mask of {store.path} is empty. Number the classes 1, 2, ... on black.", "empty-masks"
            )
        if ignore_index is not None and ignore_index <= len(names):
            raise InputError(
                f"config.ignore_index is {ignore_index}, but the background and the classes take the "
                f"values 0 to {len(names)}. Prepare the store with --mask-ignore {ignore_index}, and "
                "leave config.ignore_index as it was.",
                "mask-classes",
            )
        return cls(tuple(names), (True,) * len(names), ignore_index)

    def check(self, store: Store, who: str) -> None:
        # labelme's labels are numbered within a store, so another store's may differ.
        labels = store.recorded.options.mask_labels or ()
        if any(x in self.names and self.names.index(x) != n for n, x in enumerate(labels)):
            raise InputError(
                f"{store.path} numbers its classes {', '.join(labels)}, but {self._named_by(who)}. Prepare "
                f"the store with --mask-labels {','.join(self.names)}.",
                "mask-classes",
            )
        highest = _highest_class(map(self._classes, self.truth(store)), self.ignore_index)
        if highest > len(self.names):
            raise InputError(
                f"The masks of {store.path} have classes up to {highest}, but {self._named_by(who)}. If "
                f"{highest} marks pixels to leave out, prepare the store with --mask-ignore {highest}.",
                "mask-classes",
            )

    def present(self, truth: np.ndarray) -> np.ndarray:
        return self._areas(self._classes(truth)) > 0

    def is_graded(self, truth: np.ndarray) -> bool:
        return bool((truth != self.ignore_index).any())

    @property
    def prior(self) -> tuple[float, ...]:
        return (BACKGROUND_LOGIT, *[0.0] * len(self.names))

    def anchor(self, key: Array, truth: Array) -> tuple[Array, Array]:
        """A lesion of ten pixels is chosen as often as one of ten thousand."""
        class_key, row_key, column_key = jax.random.split(key, 3)
        by_row = (truth[None] == jnp.arange(1, len(self.names) + 1)[:, None, None]).sum(axis=2)
        present = by_row.any(axis=1)
        odds = jnp.append(1 - ON_A_LESION, present * ON_A_LESION / jnp.maximum(present.sum(), 1))
        chosen = jax.random.categorical(class_key, jnp.log(odds))
        row = jax.random.categorical(row_key, jnp.log(jnp.where(chosen, by_row[chosen - 1], 1)))
        column = jax.random.categorical(column_key, jnp.log(jnp.where(chosen, truth[row] == chosen, 1)))
        return row.astype(float), column

    def move(self, warp: Warp, truth: Array) -> Array:
        return jnp.where(warp.inside(warp.rows), warp.take(truth, warp.rows + 0.5), 0)

    def losses(self, logits: Logits, truth: Array) -> tuple[Array, Array]:
        """The second is 1 - soft Dice over the whole batch, averaged over the classes."""
        true = jax.nn.one_hot(truth, logits.shape[-1], dtype=logits.dtype)  # all 0 where it is ignored
        known, log_chances = true.sum(axis=-1, keepdims=True), jax.nn.log_softmax(logits)
        cross_entropy = -(true * log_chances).sum() / jnp.maximum(known.sum(), 1)
        chances = jnp.exp(log_chances) * known
        overlap, found, area = (x.sum(axis=(0, 1, 2))[1:] for x in (chances * true, chances, true))
        missed = 1 - 2 * overlap / (found + area + SMOOTHING_PIXELS)
        return cross_entropy, missed.mean()

    def decode(self, logits: Array) -> tuple[Array, Array]:
        possible = jnp.array([True, *self.learnt])[None, None, None]
        chances = jax.nn.softmax(logits, where=possible).mean(axis=0)
        return chances.argmax(axis=-1).astype(jnp.uint8), chances.max(axis=-1)

    def finish(self, found: Segmented, scaled: Shape, size: Shape) -> Segmented:
        if scaled == size:
            return found
        resizing = Resizing(scaled, size, size)
        return Segmented(resizing.mask(found.values), resizing.image(found.confidence.astype(np.float32)))

    def write(self, values: np.ndarray, path: Path) -> None:
        """The pixels are the classes' numbers, and a palette makes them visible."""
        colours = ["black", *map(self.colour, range(len(self.names)))]
        picture = Image.fromarray(values)
        picture.putpalette([level for colour in colours for level in ImageColor.getrgb(colour)])
        picture.save(path)

    def unit(self, scale: Scale) -> tuple[str, float]:
        axial, lateral = scale
        return ("mm²", axial * lateral / 1e6) if axial and lateral else ("pixels", 1.0)

    def profiles(self, values: np.ndarray) -> np.ndarray:
        rows = [(values == number).sum(axis=0) for number in range(1, len(self.names) + 1)]
        return np.where(np.array(self.learnt)[:, None], rows, np.nan)

    def measures(self, values: np.ndarray, scale: Scale) -> np.ndarray:
        return np.where(self.learnt, self._areas(values) * self.unit(scale)[1], np.nan)

    def compare(self, truth: np.ndarray, found: np.ndarray, size: Shape, scale: Scale) -> Tally:
        truth, pixel = self._classes(truth), self.unit(scale)[1]
        found = np.where(truth == self.ignore_index, 0, found)
        masks = {"true": truth, "found": found, "overlap": np.where(truth == found, found, 0)}
        return {name: self._areas(mask) * pixel for name, mask in masks.items()}

    def scan_scores(self, tally: Tally) -> np.ndarray:
        return ratio(np.nansum(self._dice(tally), axis=1), (tally["true"] > 0).sum(axis=1))

    def results(self, tally: Tally, patients: np.ndarray, weights: Weights, unit: str) -> list[Result]:
        """Dice is the mean over the scans that have the class. Those that lack it may be false alarms."""
        has, both = tally["true"].T > 0, (tally["true"] + tally["found"]).T
        dice = ratio(np.nan_to_num(self._dice(tally)).T @ weights, has @ weights)
        pooled = ratio(2 * tally["overlap"].T @ weights, (both @ weights) * (has @ weights > 0))
        everyone, results = np.ones_like(has), []
        for metric, draws, counted in ("dice", dice, has), ("pooled_dice", pooled, everyone):
            # A resample that lacks a class would average the others, and so be of another figure.
            tested = draws[has.any(axis=1)]
            overall = ratio(tested.sum(axis=0), np.array(len(tested)))
            results.append(Result(metric, "", "", overall, counted.max(axis=0)))
            results += [Result(metric, x, "", draws[n], counted[n]) for n, x in enumerate(self.names)]
        for number, name in enumerate(self.names):
            alarms = share(tally["found"][:, number] > 0, ~has[number], patients, weights)
            results.append(Result("false_alarms", name, "", alarms, ~has[number]))
        return results

    def agreeing(self, tally: Tally) -> np.ndarray:
        """Scans in which neither sees the class would make any limits look narrow."""
        return tally["true"] + tally["found"] > 0

    def plot(self, axes: "Axes", values: np.ndarray) -> None:
        rows, columns = (np.arange(-1, side + 1) for side in values.shape)
        for number in np.flatnonzero(self.present(values)).tolist():
            region = np.pad(self._classes(values) == number + 1, 1)
            axes.contour(columns, rows, region, [0.5], colors=self.colour(number), linewidths=0.9)

    def _classes(self, mask: np.ndarray) -> np.ndarray:
        """Returns a store's mask as training reads it."""
        return mask

    def _areas(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(mask.ravel(), minlength=256)[1 : len(self.names) + 1]

    def _dice(self, tally: Tally) -> np.ndarray:
        return ratio(2 * tally["overlap"], (tally["true"] + tally["found"]) * (tally["true"] > 0))


@dataclass(frozen=True)
class Vessels(Masks):
    """Every class above 0 is one, with one logit. The confidence is a map: 255 × its probability."""

    mirrored, tiled, prior = False, True, (VESSEL_LOGIT,)
    chosen_by = "dice"  # as every photograph has vessels

    @classmethod
    def declared(cls, store: Store, names: Sequence[str] | None, ignore_index: int | None) -> Self:
        masks, train = cls.truth(store), np.flatnonzero(store.scans["split"] == "train")
        highest = _highest_class(masks, None)
        if highest == IGNORED:
            raise InputError(
                f"The masks of {store.path} have ungraded pixels, which the vessel U-Net cannot leave out. "
                "Train with --config segmentation.",
                "ignored-pixels",
            )
        if len(train) and not any(masks[row].any() for row in train):
            raise InputError(
                f"Every training mask of {store.path} is empty. Draw vessels white on black.", "empty-masks"
            )
        if highest > 1:
            warn(
                f"The masks have classes up to {highest}. The U-Net learns all above 0 as one: vessel.",
                "merged-classes",
            )
        return super().declared(store, names, ignore_index)

    def fitted(self, surveyed: np.ndarray) -> Self:
        """Its one class is always learnt, even by sites that are too small to send their sums."""
        return self

    def losses(self, logits: Logits, truth: Array) -> tuple[Array, Array]:
        """`truth` is the share of vessel in each pixel. The second is 1 - soft Dice over the whole batch."""
        cross_entropy = optax.sigmoid_binary_cross_entropy(logits := logits[..., 0], truth).mean()
        chances = jax.nn.sigmoid(logits)
        dice = (2 * (chances * truth).sum() + 1e-6) / (chances.sum() + truth.sum() + 1e-6)
        return cross_entropy, 1 - dice

    def decode(self, logits: Array) -> tuple[Array, Array]:
        grey = jnp.round(255 * jax.nn.sigmoid(logits[0, ..., 0])).astype(jnp.uint8)
        return (grey >= VESSEL_FROM).astype(jnp.uint8), grey

    def finish(self, found: Segmented, scaled: Shape, size: Shape) -> Segmented:
        grey = Resizing(scaled, size, size).image(found.confidence)
        return Segmented((grey >= VESSEL_FROM).astype(np.uint8), grey)

    def _classes(self, mask: np.ndarray) -> np.ndarray:
        return np.where(mask == IGNORED, mask, np.minimum(mask, 1))


def _highest_class(masks: Iterable[np.ndarray], ignored: int | None) -> int:
    return max((int(mask.max(where=mask != ignored, initial=0)) for mask in masks), default=0)
