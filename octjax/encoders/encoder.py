"""A trained network with its preprocessing: scans in, features out."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, pairwise
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, UInt8
from numpy.typing import ArrayLike

from octjax.augment import Preprocessing, Views
from octjax.compiler import each_example, full_precision
from octjax.data.loader import read_rows
from octjax.errors import InputError, warn
from octjax.models import readout
from octjax.models.backbone import Backbone
from octjax.models.heads import Forecaster
from octjax.models.layers import TRANSFORMED
from octjax.models.networks import describe_network
from octjax.progress import progress
from octjax.threads import in_order
from octjax.training.devices import DataMesh

SCANS_PER_DEVICE = (1, 8, 64)  # the smallest that holds all scans, so a few scans are not padded to many
CPU_SCANS_PER_DEVICE = (1, 8, 16)  # larger batches only leave the cache
MOST_PIXELS = 512 * 1024  # of a scan that keeps its own shape
# Of a batch of such scans on one device. On a CPU, fewer make the products inefficient.
BATCH_PIXELS, CPU_BATCH_PIXELS = 64 * 256 * 256, 8 * 256 * 256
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
        height, width = ("height", "width") if self.shape_multiple else self.preprocessing.size
        return (
            f"Encoder({self.network.architecture}, {height}×{width}×{self.channels} → "
            f"{self.feature_count} features{', can advance' if self.forecaster else ''})"
        )

    @property
    def feature_count(self) -> int:
        """The length of a feature vector."""
        return _feature_count(self.network, (*self.preprocessing.size, self.channels))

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
            raise InputError("This encoder cannot move features in time. Pretrain with the config `tc`.")
        features, days = np.asarray(features, np.float32), np.asarray(days)
        if features.ndim != 2 or features.shape[1] != self.feature_count:
            raise InputError(f"advance takes scans × {self.feature_count} features, not {features.shape}.")
        if days.dtype.kind == "m":
            days = days / np.timedelta64(1, "D")
        if days.shape not in ((), features.shape[:1]):
            raise InputError(
                f"days must be one gap or one for each of {len(features)} rows, not {days.shape}."
            )
        if days.dtype.kind not in "iuf" or not (np.isfinite(days) & (days >= 0)).all():
            raise InputError(
                f"days must be finite numbers, 0 or more, not {np.array2string(days, threshold=8)}."
            )
        days = np.broadcast_to(days.astype(np.float32), len(features))
        shortest, longest = self.gap_range_days
        if (outside := days[(days < shortest) | (days > longest)]).size:
            warn(
                f"{outside.size:,} of {days.size:,} gaps, such as {outside[0]:g} days, lie outside the "
                f"{shortest:g} to {longest:g} days that this encoder was trained on. They are extrapolated."
            )
        with full_precision(self.forecaster.dtype):
            return np.array(self._advance(features, days))

    def embed_rows(
        self,
        images: np.ndarray,
        rows: np.ndarray | None = None,
        *,
        device: jax.Device | None = None,
        views: Views | None = None,
        seed: int = 0,
        quiet: bool = True,
        statistics: bool = False,
    ) -> np.ndarray:
        """Returns the features of `images[rows]`, or of all images, computed on one device or on all.

        With `statistics`, it returns what a readout would whiten.
        """
        images = np.asarray(images)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
            raise InputError(
                "embed takes uint8 pixels shaped scans × height × width × channels (1 or 3), "
                f"not {images.dtype} shaped {images.shape}."
            )
        numbers = np.arange(len(images))
        rows, mesh = numbers if rows is None else rows, DataMesh(device and [device])
        width = _feature_count(self.network, (*self.preprocessing.size, self.channels), statistics)
        features = np.empty((len(rows), width), np.float32)
        prepare = views or self.preprocessing_for(images.shape[1:3]).for_channels(self.channels)
        per_device = self._scans_per_device(prepare.size)
        # On one device there is one size, so that sites share a compilation.
        sizes = [scans * len(mesh.devices) for scans in per_device[-1 if device else 0 :]]
        batch_size = next((size for size in sizes if size >= len(rows)), sizes[-1])
        embed = _compile(self.network, prepare, tuple(mesh.devices), statistics)
        placed = self._placed_on(mesh, prepare.size) if device else self._on_all_devices(prepare.size)
        state = placed, np.uint32(seed)

        def read(start: int) -> tuple[Array, Array]:
            # One shape, so one compilation. A scan's features never depend on its neighbours.
            batch = rows[np.minimum(np.arange(start, start + batch_size), len(rows) - 1)]
            return read_rows(numbers, batch, mesh.split), read_rows(images, batch, mesh.split)

        starts, prefetch = range(0, len(rows), batch_size), "prefetch" in self.network.variants
        batches = in_order(read, starts, most_threads=1) if prefetch else map(read, starts)
        results: Iterator[Any] = (embed(state, batch) for batch in batches)
        if prefetch:  # the next batch is under way before the host waits for this one
            results = (result for result, _ in pairwise(chain(results, [None])))
        with progress("Embedding", len(rows), quiet=quiet) as advance:
            for start, result in zip(starts, results, strict=True):
                count = min(batch_size, len(rows) - start)
                features[start : start + count] = np.asarray(result)[:count]
                advance(count)
        return features

    def _scans_per_device(self, size: tuple[int, int]) -> tuple[int, ...]:
        on_cpu = jax.default_backend() == "cpu"
        choices = CPU_SCANS_PER_DEVICE if on_cpu else SCANS_PER_DEVICE
        if not self.shape_multiple:
            return choices
        most = max((CPU_BATCH_PIXELS if on_cpu else BATCH_PIXELS) // math.prod(size), 1)
        return tuple(min(scans, 1 << (most.bit_length() - 1)) for scans in choices)  # powers of two

    def _on_all_devices(self, size: tuple[int, int]) -> dict[str, Any]:
        if size not in self._placed:
            self._placed.clear()
            self._placed[size] = self._placed_on(DataMesh(), size)
        return self._placed[size]

    @cached_property
    def _placed(self) -> dict[tuple[int, int], dict[str, Any]]:
        """The variables on all devices, for the size that was last embedded."""
        return {}

    def _placed_on(self, mesh: DataMesh, size: tuple[int, int]) -> dict[str, Any]:
        variables = self.variables["encoder"]
        if "matmul_convolution" in self.network.variants:
            variables = _with_transformed(self.network, (*size, self.channels), variables)
        return mesh.replicate(variables)

    @cached_property
    def _advance(self) -> Callable[[np.ndarray, np.ndarray], Array]:
        assert self.forecaster is not None
        return partial(jax.jit(self.forecaster.apply), jax.device_put(self.variables["forecaster"]))


def _statistics(network: Backbone, images: Array) -> Array:
    return readout.statistics(network.forward_intermediates(images)[1])


@lru_cache(maxsize=32)
def _feature_count(network: Backbone, shape: tuple[int, ...], statistics: bool = False) -> int:
    init = partial(network.init_with_output, method=_statistics if statistics else None)
    return jax.eval_shape(init, jax.random.key(0), jnp.zeros((1, *shape)))[0].shape[1]


@partial(jax.jit, static_argnums=(0, 1))
def _with_transformed(network: Backbone, shape: tuple[int, ...], variables: dict[str, Any]) -> dict[str, Any]:
    return {**variables, **network.apply(variables, jnp.zeros((1, *shape)), mutable=TRANSFORMED)[1]}


@lru_cache(maxsize=32)
def _compile(
    network: Backbone,
    prepare: Preprocessing | Views,
    devices: tuple[jax.Device, ...],
    statistics: bool = False,
) -> Callable[..., Array]:
    """Encoders that differ only in their weights share one compiled function."""
    apply = partial(network.apply, method=_statistics if statistics else None)

    def embed(state: tuple[dict[str, Any], Array], batch: tuple[Array, Array]) -> Any:
        (variables, seed), (rows, scans) = state, batch

        def view(row: Array, scan: Array) -> Array:
            return cast(Views, prepare)(jax.random.fold_in(jax.random.key(seed), row), scan)

        with full_precision(network.dtype):
            if isinstance(prepare, Preprocessing):
                return apply(variables, jax.vmap(prepare)(scans))
            return apply(variables, each_example(view, rows, scans))

    return DataMesh(devices).jit(embed, variants=network.variants)
