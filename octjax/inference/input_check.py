"""Whether a picture is like those that a model learnt from.

The check reads the textures of a small grey copy, and not the model's own features. So it is the same for a
probe, a fine-tuned network and a U-Net, and fitting it needs no pass through an encoder.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image
from scipy.ndimage import gaussian_filter

from octjax.errors import warn
from octjax.runtime.compiler import full_precision
from octjax.storage.checked_rows import release

REJECTED = "rejected"
STATUSES = "ok", "unfamiliar", REJECTED
SPOILT = {
    "blank": "it is blank or shows only noise",
    # Photographs and documents set these heads off too, and turning them would not help.
    "upside down": "it is upside down, or another kind of picture",
    "turned": "it is not upright, or is another kind of picture",
    "negative": "it is a negative, or another kind of picture",
    **dict.fromkeys(("clouds", "shapes", "layers"), "it is another kind of picture"),
}
"""Each has a head, which tells the training scans from such pictures."""
REASONS = ("", "it is unlike the training scans", "it is another kind of picture", *SPOILT.values())
"""By a finding's number. Each after the first two rejects the scan."""
NO_CHECK = (
    "No input is checked, so any picture gets an answer. Unless that was asked for, the model is older than "
    "the check, had too few patients for one, or is private and was given no public scans."
)
SIDE, SCALES, FILTERS, FILTER_SIDE, GREY_LEVELS = 96, 3, 32, 5, 8
TEXTURES = SCALES * (2 * FILTERS + 1) + GREY_LEVELS
FAINT = 0.02
"""A contrast, as a share of white, below which a patch counts for little."""
BATCH = 64

Textures = Float[np.ndarray, "scans textures"]
Findings = Int[np.ndarray, " scans"]


@dataclass(frozen=True, eq=False)
class InputCheck:
    """Model files store these fields by name. They hold only for `textures` as it is."""

    mean: Float[np.ndarray, " textures"]
    std: Float[np.ndarray, " textures"]
    directions: Float[np.ndarray, "textures rank"]
    """The main directions in which good scans vary, each scaled by how little a step along it counts."""
    limits: Float[np.ndarray, " 2"]
    """The distances beyond which a scan is unfamiliar, and rejected."""
    weights: Float[np.ndarray, "textures spoilt"]
    bias: Float[np.ndarray, " spoilt"]
    """A head rejects where its output is positive."""

    def distances(self, textures: Textures) -> Float[np.ndarray, " scans"]:
        """Returns the Mahalanobis distance under a covariance of low rank plus a diagonal, up to a factor."""
        z = (textures - self.mean[None]) / self.std[None]
        return (((z**2).sum(axis=1) - ((z @ self.directions) ** 2).sum(axis=1)) / TEXTURES) ** 0.5

    def findings(self, textures: Textures) -> Findings:
        """Returns each scan's place in `REASONS`. It computes in NumPy or in JAX."""
        xp, outputs = textures.__array_namespace__(), textures @ self.weights + self.bias[None]
        by_distance = (self.distances(textures)[:, None] > self.limits[None]).sum(axis=1)
        return xp.where(outputs.max(axis=1) > 0, outputs.argmax(axis=1) + 3, by_distance)

    def apply(self, scans: UInt8[Array, "batch height width channels"]) -> Any:
        """Returns the `findings` as a pure function, which JAX can trace."""
        with full_precision():
            grey = scans.astype(jnp.float32).mean(axis=3) / 255
            down, across = (jax.vmap(_resampling)(grey.max(axis) > 0) for axis in (2, 1))
            return self.findings(textures(down @ grey @ across.swapaxes(1, 2)))

    def __call__(self, scans: Iterable[np.ndarray]) -> Findings:
        """Returns the `findings` for uint8 scans of any sizes, a batch at a time."""
        return np.concatenate([*map(self.findings, batches_of_textures(map(thumbnail, scans)))])

    def one(self, scan: np.ndarray) -> int:
        """Returns one scan's finding, without the cost of a whole batch."""
        return int(self.findings(*batches_of_textures([thumbnail(scan)], 1))[0])


class Checked(NamedTuple):
    """What the check made of some scans or units. Without a check, the statuses are blank."""

    statuses: np.ndarray
    reasons: np.ndarray

    @classmethod
    def by(cls, check: InputCheck | None, images: np.ndarray, rows: np.ndarray | None = None) -> "Checked":
        rows = np.arange(len(images)) if rows is None else rows
        return cls.of(check(_read(images, rows))) if check else cls.unknown(len(rows))

    @classmethod
    def of(cls, findings: Findings) -> "Checked":
        return cls(np.array(STATUSES, object)[np.minimum(findings, 2)], np.array(REASONS, object)[findings])

    @classmethod
    def unknown(cls, count: int) -> "Checked":
        warn(NO_CHECK, "no-input-check")
        return cls(
            np.full(count, None), np.full(count, "the model has no input check, or it was skipped", object)
        )

    @property
    def rejected(self) -> np.ndarray:
        return self.statuses == REJECTED

    def by_unit(self, index: np.ndarray) -> "Checked":
        """Judges each unit by `unit_status`, and says how many of its slices were rejected, and why."""
        if self.statuses[0] is None:
            return Checked(*(column[: index.max() + 1] for column in self))
        counts = [np.bincount(index, self.statuses == status).astype(int) for status in STATUSES]
        found = Checked.of(unit_status(*counts))
        for unit, why in pd.Series(self.reasons)[self.rejected].groupby(index[self.rejected]):
            total = sum(count[unit] for count in counts)
            found.reasons[unit] = f"{len(why)} of its {total} scans were rejected, as {why.mode()[0]}"
        return found

    def usable(self, index: np.ndarray) -> np.ndarray:
        """Marks the slices by which units are judged. A unit that has none keeps them all."""
        return ~self.rejected | (np.bincount(index, ~self.rejected) == 0)[index]

    def blanked(self, answers: np.ndarray) -> pd.Series:
        return pd.Series(answers).mask(self.rejected)

    def columns(self) -> dict[str, Any]:
        return {
            "input_check": pd.array(self.statuses, "str"),
            "input_check_reason": pd.array([reason or None for reason in self.reasons], "str"),
        }

    def warn_of_rejected(self, noun: str = "scan") -> None:
        if count := self.rejected.sum():
            warn(
                f"The input check rejected {count:,} of {len(self.statuses):,} {noun}s, which get no answer. "
                "The column input_check_reason says why.",
                "rejected-scans",
            )


def unit_status(ok: Any, unfamiliar: Any, rejected: Any) -> Any:
    """Returns a place in `STATUSES`, from a unit's counts. It is rejected if most of its slices are."""
    return ok.__array_namespace__().where(rejected > ok + unfamiliar, 2, 1 * (unfamiliar > ok))


def withheld(answers: dict[str, Any], findings: Any) -> dict[str, Array]:
    """Returns the answers with NaN, or −1 for a class, in each rejected row, and with each row's status."""

    def blanked(x: Array) -> Array:
        x = x if x.dtype.kind == "f" else x.astype(jnp.int32)
        rejected = (findings > 1).reshape(-1, *[1] * (x.ndim - 1))
        return jnp.where(rejected, np.nan if x.dtype.kind == "f" else -1, x)

    return jax.tree.map(blanked, answers) | {"input_check": jnp.minimum(findings, 2).astype(jnp.int32)}


def thumbnail(scan: UInt8[np.ndarray, "height width channels"]) -> Float[np.ndarray, "side side"]:
    """Leaves out any padding, whose edges would outweigh the picture's own textures."""
    channels = np.moveaxis(np.atleast_3d(scan), 2, 0)
    total = sum(channels[1:], channels[0].astype(np.float32))
    grey = Image.fromarray(total[tuple(slice(*_unpadded(total.max(axis) > 0)) for axis in (1, 0))])
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) / (255 * len(channels))


def batches_of_textures(thumbnails: Iterable[np.ndarray], size: int = BATCH) -> Iterable[Textures]:
    """Every batch is padded to one size, so there is one compilation."""
    remaining = iter(thumbnails)
    while batch := list(islice(remaining, size)):
        with full_precision():
            found = _compiled(np.array(batch + batch[:1] * (size - len(batch)), np.float32))
        yield np.asarray(found)[: len(batch)]


def textures(thumbnails: Any) -> Any:
    """Returns a histogram of grey levels and, at each scale, the contrast and how often each filter fires.

    The filters are random and fixed. Their answers are divided by the local contrast, so that a white border
    or another maker's grey scale changes little, and are averaged over all places.
    """
    images = thumbnails[..., None]
    levels = jax.nn.relu(1 - abs(images * (GREY_LEVELS - 1) - np.arange(GREY_LEVELS)[None, None, None]))
    parts = [jnp.sqrt(levels.mean((1, 2)) + 1e-3)]
    for scale, filters in enumerate(_filters()):
        strides = (SCALES - scale,) * 2
        answers = jax.lax.conv_general_dilated(images, filters, strides, "VALID", None, None, _LAYOUTS)
        contrast = jnp.sqrt((answers**2).mean(axis=3, keepdims=True) + 1e-8)
        answers, weights = answers / (contrast + FAINT), contrast / (contrast + 4 * FAINT)
        for sign in 1, -1:
            fired = (weights * jax.nn.relu(sign * answers - 1)).mean((1, 2))
            parts.append(jnp.sqrt(fired / (weights.mean((1, 2)) + 1e-3) + 1e-4))
        parts.append(jnp.log(contrast.mean((1, 2)) + 3e-3))
        images = images.reshape(len(images), half := images.shape[1] // 2, 2, half, 2, 1).mean((2, 4))
    return jnp.concatenate(parts, axis=1)


def _unpadded(lit: Any) -> tuple[Any, Any]:
    """Returns where a picture starts and ends along an axis. `prepare` pads both sides alike, with black."""
    xp, before, after = lit.__array_namespace__(), (1 * lit).argmax(), (1 * lit)[::-1].argmax()
    return xp.minimum(before, after + (after > 0)), len(lit) - xp.minimum(after, before)


def _resampling(lit: Array) -> Float[Array, "side length"]:
    """Returns the weights by which `thumbnail` crops and resizes one axis."""
    (start, end), sources = _unpadded(lit), np.arange(len(lit), dtype=np.float32)[None] + 0.5
    step = (end - start) / SIDE
    centres = start + step * (np.arange(SIDE, dtype=np.float32)[:, None] + 0.5)
    weights = jax.nn.relu(1 - abs(sources - centres) / jnp.maximum(step, 1))
    weights = jnp.where((sources > start) & (sources < end), weights, 0)
    return weights / weights.sum(axis=1, keepdims=True)


def _read(images: np.ndarray, rows: np.ndarray) -> Iterable[np.ndarray]:
    for start in range(0, len(rows), BATCH):
        yield from images[rows[start : start + BATCH]]
        release(images)


def _filters() -> np.ndarray:
    """NumPy promises that `RandomState` gives the same numbers in every version."""
    noise = np.random.RandomState(0).normal(size=(SCALES, FILTER_SIDE, FILTER_SIDE, 1, FILTERS))
    smooth = gaussian_filter(noise, (0, 0.7, 1, 0, 0))
    smooth -= smooth.mean((1, 2), keepdims=True)
    return (smooth / np.sqrt((smooth**2).sum((1, 2), keepdims=True))).astype(np.float32)


_LAYOUTS = "NHWC", "HWIO", "NHWC"
_compiled = jax.jit(textures)
