"""A trained network with its preprocessing: scans in, features out."""

import hashlib
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, UInt8
from numpy.typing import ArrayLike

from octjax.augment import Preprocessing, Views
from octjax.errors import InputError, warn
from octjax.inference import embedding
from octjax.inference.embedding import Output
from octjax.networks import readout
from octjax.networks.architectures import describe_network
from octjax.networks.backbone import Backbone
from octjax.networks.heads import Forecaster
from octjax.runtime.compiler import full_precision
from octjax.runtime.devices import DataMesh

MOST_PIXELS = 512 * 1024  # of a scan that keeps its own shape
FORECASTER_FIELDS = ("hidden", "min_gap_days", "max_gap_days", "displace")


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """Made by `octjax.load_encoder`."""

    network: Backbone
    preprocessing: Preprocessing
    channels: int
    variables: dict[str, Any]
    """Flax variables by network: "encoder", and "forecaster" if there is one."""
    forecaster: Forecaster | None = None
    origin: str | None = None
    """The layout and SHA-256 of the pretrained weights that it is, or started from. It names no path."""
    trained_gaps_days: tuple[float, float] | None = None
    """The shortest and longest gap among the pairs that it was trained on."""
    shape_multiple: int | None = None
    """If set, a scan keeps its own shape, rounded to a multiple of this, and not `preprocessing.size`."""
    source: dict[str, Any] | None = None
    """The layout in which its pretrained weights came, for `export` to write them back in."""

    def __repr__(self) -> str:
        return f"Encoder({self.summary})"

    @property
    def summary(self) -> str:
        """Its architecture, and what goes in and comes out."""
        height, width = ("height", "width") if self.shape_multiple else self.preprocessing.size
        shapes = f"{height}×{width}×{self.channels} → {self.feature_count} features"
        return f"{self.network.architecture}, {shapes}{', can advance' if self.forecaster else ''}"

    @property
    def feature_count(self) -> int:
        """The length of a feature vector."""
        return embedding.output_width(Output(self.network), (*self.preprocessing.size, self.channels))

    @property
    def gap_range_days(self) -> tuple[float, float]:
        """The gaps that `advance` takes without a warning."""
        assert self.forecaster is not None
        return self.trained_gaps_days or (self.forecaster.min_gap_days, self.forecaster.max_gap_days)

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the weights, the architecture, the precision and the preprocessing."""
        digest = hashlib.sha256(json.dumps([self.describe(), jnp.dtype(self.network.dtype).name]).encode())
        for name, array in sorted(flatten_dict(self.variables, sep="/").items()):
            digest.update(f"{name} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    @cached_property
    def digest(self) -> str:
        """A fingerprint that is the same on a GPU and a CPU, though their precisions differ."""
        return replace(self, network=self.network.clone(dtype=jnp.float32)).fingerprint

    def describe(self) -> dict[str, Any]:
        """All that makes this encoder what it is, but for its weights and precision, ready for JSON."""
        return {
            "network": describe_network(self.network),
            "channels": self.channels,
            "preprocessing": asdict(self.preprocessing),
            "forecaster": self.forecaster
            and {name: getattr(self.forecaster, name) for name in FORECASTER_FIELDS}
            | ({} if self.forecaster.gap_scale == 1 else {"gap_scale": self.forecaster.gap_scale}),
            **({"shape_multiple": self.shape_multiple} if self.shape_multiple else {}),
        }

    @property
    def readout(self) -> dict[str, np.ndarray] | None:
        """The `mean` and `matrix` that whiten its pooled statistics, if it has a readout."""
        return self.variables["encoder"].get("batch_stats", {}).get(readout.NAME)

    def with_readout(self, arrays: dict[str, np.ndarray] | None) -> "Encoder":
        """The same backbone with this readout or, for None, with its own pooling."""
        variables = dict(self.variables["encoder"])
        statistics = {name: x for name, x in variables.pop("batch_stats", {}).items() if name != readout.NAME}
        if statistics := statistics | ({readout.NAME: arrays} if arrays else {}):
            variables["batch_stats"] = statistics
        network = self.network.clone(readout=arrays["matrix"].shape[1] if arrays else None)
        return replace(self, network=network, variables=self.variables | {"encoder": variables})

    def preprocessing_for(self, shape: tuple[int, ...]) -> Preprocessing:
        """The preprocessing of scans of this height and width, with the size at which they go in."""
        if not (multiple := self.shape_multiple):
            return self.preprocessing
        sides = [side * share for side, share in zip(shape, self.preprocessing.crop, strict=False)]
        scale = min(math.sqrt(MOST_PIXELS / math.prod(sides)), 1)
        height, width = (max(round(scale * side / multiple), 1) * multiple for side in sides)
        return replace(self.preprocessing, size=(height, width))

    def at_size(self, size: tuple[int, int]) -> "Encoder":
        """The same encoder, taking every scan at this size."""
        return replace(self, preprocessing=replace(self.preprocessing, size=size), shape_multiple=None)

    def beside(self, adapted: "Encoder", limited: bool) -> "Encoder":
        """The start as it is compared with an encoder whose size `readout.largest_size` has `limited`.

        One that takes any size gets the scans alike, so the difference is what adapting did.
        """
        return self.at_size(adapted.preprocessing.size) if limited and self.shape_multiple else self

    def in_float32(self) -> "Encoder":
        """The same encoder as `load_encoder` gives it by default."""
        return replace(
            self, network=self.network.clone(dtype=jnp.dtype("float32"), remat=False).with_variants(None)
        )

    def without_variants(self) -> "Encoder":
        return replace(self, network=self.network.with_variants(()))

    def shares_layers(self, other: "Encoder", shape: tuple[int, ...]) -> bool:
        """Whether the two do the same to scans of this shape, at least in their first layers."""
        ours, theirs = (one.variables["encoder"] for one in (self, other))
        return (
            self.network.clone(readout=None) == other.network.clone(readout=None)
            and self.preprocessing_for(shape) == other.preprocessing_for(shape)
            and len(embedding.differing_layers(theirs, ours)["params"]) < len(theirs["params"])
        )

    def apply(self, variables: dict[str, Any], scans: UInt8[Array, "batch height width channels"]) -> Any:
        """The features of a batch, as a pure function of the variables, which JAX can trace."""
        with full_precision(self.network.dtype):
            images = jax.vmap(self.preprocessing_for(scans.shape[1:3]).for_channels(self.channels))(scans)
            return self.network.apply(variables["encoder"], images)

    def embed(
        self, images: UInt8[np.ndarray, "scans height width channels"], *, quiet: bool = False
    ) -> Float[np.ndarray, "scans features"]:
        """The features of scans of any size, grey or colour. A memory map is read a batch at a time."""
        return self.embed_rows(images, quiet=quiet)

    def embed_views(
        self, images: UInt8[np.ndarray, "scans height width channels"], views: Views, seed: int
    ) -> Float[np.ndarray, "scans features"]:
        """The features of one random view of each scan, drawn from the seed and the scan's row alone.

        The size and the normalisation of `views` give way to the encoder's own.
        """
        views = replace(self.fit_views(views), size=self.preprocessing_for(images.shape[1:3]).size)
        return self.embed_rows(images, views=views, seed=seed, quiet=False)

    def fit_views(self, views: Views) -> Views:
        """The same recipe, ending in this encoder's size, channels and normalisation."""
        inputs = self.preprocessing.for_channels(self.channels)
        return replace(views, size=inputs.size, mean=inputs.mean, std=inputs.std)

    def advance(
        self, features: Float[np.ndarray, "scans features"], days: ArrayLike
    ) -> Float[np.ndarray, "scans features"]:
        """The features expected `days` later: one gap for all rows, or one a row. Needs a `tc` run.

        A gap outside the range that the run was trained on is extrapolated, with a warning.
        """
        if self.forecaster is None:
            raise InputError(
                "This encoder cannot move features in time. Pretrain with the config `tc`.", "no-forecaster"
            )
        features, days = np.asarray(features, np.float32), np.asarray(days)
        if features.ndim != 2 or features.shape[1] != self.feature_count:
            raise InputError(
                f"advance takes scans × {self.feature_count} features, not {features.shape}.", "bad-array"
            )
        if days.dtype.kind == "m":
            days = days / np.timedelta64(1, "D")
        if days.shape not in ((), features.shape[:1]):
            raise InputError(
                f"days must be one gap or one for each of {len(features)} rows, not {days.shape}.", "bad-days"
            )
        if days.dtype.kind not in "iuf" or not (np.isfinite(days) & (days >= 0)).all():
            raise InputError(
                f"days must be finite numbers, 0 or more, not {np.array2string(days, threshold=8)}.",
                "bad-days",
            )
        days = np.broadcast_to(days.astype(np.float32), len(features))
        shortest, longest = self.gap_range_days
        if (outside := days[(days < shortest) | (days > longest)]).size:
            warn(
                f"{outside.size:,} of {days.size:,} gaps, such as {outside[0]:g} days, lie outside the "
                f"{shortest:g} to {longest:g} days that this encoder was trained on. They are extrapolated.",
                "extrapolated",
            )
        with full_precision(self.forecaster.dtype):
            return np.array(self._advance(features, days))

    def embed_rows(self, images: np.ndarray, rows: np.ndarray | None = None, **options: Any) -> np.ndarray:
        """Returns the features of `images[rows]`, or of all images. The options are those of `embed_with`."""
        return self.embed_with((), images, rows, **options)[0]

    def embed_with(
        self,
        others: Sequence["Encoder"],
        images: np.ndarray,
        rows: np.ndarray | None = None,
        *,
        device: jax.Device | None = None,
        views: Views | None = None,
        seed: int = 0,
        quiet: bool = True,
        statistics: bool = False,
    ) -> list[np.ndarray]:
        """Returns its features, computed on one device or on all, and those of `others` that share layers.

        With `statistics`, what a readout would whiten takes the place of its own features.
        """
        images = np.asanyarray(images)  # A store's array checks the rows that are read from it.
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
            raise InputError(
                "embed takes uint8 pixels shaped scans × height × width × channels (1 or 3), "
                f"not {images.dtype} shaped {images.shape}.",
                "bad-pixels",
            )
        rows, mesh = np.arange(len(images)) if rows is None else rows, DataMesh(device and [device])
        prepare = views or self.preprocessing_for(images.shape[1:3]).for_channels(self.channels)
        outputs = [Output(self.network, statistics), *(Output(other.network) for other in others)]
        shape = (*prepare.size, self.channels)
        if not len(rows):
            return [np.empty((0, embedding.output_width(output, shape)), np.float32) for output in outputs]
        ours = self._placed_on(mesh, shape) if device else self._on_all_devices(shape)
        theirs = (embedding.differing_layers(other._placed_on(mesh, shape), ours) for other in others)
        # On one device there is one size, so that sites share a compilation.
        scans = sys.maxsize if device else len(rows)
        size = embedding.batch_size(scans, prepare.size, mesh, self.network.dtype)
        return embedding.embed(outputs, [ours, *theirs], prepare, images, rows, mesh, size, seed, quiet)

    def _on_all_devices(self, shape: tuple[int, ...]) -> dict[str, Any]:
        if shape not in self._placed:
            self._placed.clear()
            self._placed[shape] = self._placed_on(DataMesh(), shape)
        return self._placed[shape]

    @cached_property
    def _placed(self) -> dict[tuple[int, ...], dict[str, Any]]:
        """The variables on all devices, for the shape that was last embedded."""
        return {}

    def _placed_on(self, mesh: DataMesh, shape: tuple[int, ...]) -> dict[str, Any]:
        return embedding.placed(self.network, self.variables["encoder"], shape, mesh)

    @cached_property
    def _advance(self) -> Callable[[np.ndarray, np.ndarray], Array]:
        assert self.forecaster is not None
        return partial(jax.jit(self.forecaster.apply), jax.device_put(self.variables["forecaster"]))
