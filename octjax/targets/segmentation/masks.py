"""Masks: a class for each pixel. Class 0 is the background, and `names` are those of 1, 2, ..."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image, ImageColor

from octjax.ingest.resizing import Resizing
from octjax.metrics import Metric, Score
from octjax.statistics import share
from octjax.targets.segmentation.base import Drawn, Logits, Outlines, Result, Scale, Tally, Weights, ratio
from octjax.targets.segmentation.views import Warp

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ON_A_LESION = 0.6
"""The share of views that are placed on a class of the scan, each equally often, and not at random."""
BACKGROUND_LOGIT = 4.0
SMOOTHING_PIXELS = 1.0


@dataclass(frozen=True)
class Masks(Outlines):
    ignore_index: int | None = None
    """Pixels of this value cost nothing, and are not scored."""

    method, noun, array, role, suffix = "segmentation", "class", "masks", "mask_path", ".png"
    metric, measure = Metric("dice", "Dice"), "area"

    def survey(self, truth: np.ndarray, height: int) -> np.ndarray:
        return self.present(truth)[None].astype(float)

    def fitted(self, surveyed: np.ndarray) -> Self:
        return replace(self, learnt=tuple((surveyed[0] > 0).tolist()))

    def present(self, truth: np.ndarray) -> np.ndarray:
        return self._areas(truth) > 0

    def is_outlined(self, truth: np.ndarray) -> bool:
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

    def finish(self, drawn: Drawn, resizing: Resizing) -> Drawn:
        if resizing.source == resizing.size:
            return drawn
        return Drawn(resizing.mask(drawn.outlines), resizing.image(drawn.confidence.astype(np.float32)))

    def write(self, outlines: np.ndarray, path: Path) -> None:
        """The pixels are the classes' numbers, and a palette makes them visible."""
        colours = ["black", *map(self.colour, range(len(self.names)))]
        picture = Image.fromarray(outlines)
        picture.putpalette([level for colour in colours for level in ImageColor.getrgb(colour)])
        picture.save(path)

    @property
    def measured(self) -> tuple[str, ...]:
        return self.names

    def unit(self, scale: Scale) -> tuple[str, float]:
        axial, lateral = scale
        return ("mm²", axial * lateral / 1e6) if axial and lateral else ("pixels", 1.0)

    def profiles(self, outlines: np.ndarray) -> np.ndarray:
        rows = [(outlines == number).sum(axis=0) for number in range(1, len(self.names) + 1)]
        return np.where(np.array(self.learnt)[:, None], rows, np.nan)

    def measures(self, outlines: np.ndarray, scale: Scale) -> np.ndarray:
        return np.where(self.learnt, self._areas(outlines) * self.unit(scale)[1], np.nan)

    def compare(self, truth: np.ndarray, found: np.ndarray, size: tuple[int, int], scale: Scale) -> Tally:
        found, pixel = np.where(truth == self.ignore_index, 0, found), self.unit(scale)[1]
        masks = {"true": truth, "found": found, "overlap": np.where(truth == found, found, 0)}
        return {name: self._areas(mask) * pixel for name, mask in masks.items()}

    def score(self, tally: Tally) -> Score:
        """Dice over the pixels of all scans together, so that false alarms count."""
        true, found, overlap = (tally[name].sum(axis=0) for name in ("true", "found", "overlap"))
        return Score("pooled_dice", float(_mean(ratio(2 * overlap, (true + found) * (true > 0)), axis=0)))

    def scan_scores(self, tally: Tally) -> np.ndarray:
        return _mean(self._dice(tally), axis=1)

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

    def plot(self, axes: "Axes", outlines: np.ndarray) -> None:
        rows, columns = (np.arange(-1, side + 1) for side in outlines.shape)
        for number in np.flatnonzero(self.present(outlines)).tolist():
            region = np.pad(outlines == number + 1, 1)
            axes.contour(columns, rows, region, [0.5], colors=self.colour(number), linewidths=0.9)

    def _areas(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(mask.ravel(), minlength=256)[1 : len(self.names) + 1]

    def _dice(self, tally: Tally) -> np.ndarray:
        return ratio(2 * tally["overlap"], (tally["true"] + tally["found"]) * (tally["true"] > 0))


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    return ratio(np.nansum(values, axis), (~np.isnan(values)).sum(axis))
