"""A trained network with its preprocessing: scans in, features out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from numpy.typing import ArrayLike

from octjax.augment import Preprocessing, grey
from octjax.errors import InputError, warn
from octjax.models.heads import Forecaster
from octjax.models.resnet import ResNet
from octjax.progress import progress
from octjax.training.devices import DataMesh

SCANS_PER_DEVICE = 64


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """Made by `octjax.load_encoder`."""

    network: ResNet
    preprocessing: Preprocessing
    channels: int
    variables: dict[str, Any]
    """Flax variables by network: "encoder", and "forecaster" if there is one."""
    forecaster: Forecaster | None = None

    def __repr__(self) -> str:
        height, width = self.preprocessing.size
        return (
            f"Encoder({self.network.architecture}, {height}×{width}×{self.channels} → "
            f"{self.features} features{', can advance' if self.forecaster else ''})"
        )

    @cached_property
    def features(self) -> int:
        """The length of a feature vector."""
        images = jax.ShapeDtypeStruct((1, *self.preprocessing.size, self.channels), jnp.float32)
        return jax.eval_shape(self.network.apply, self.variables["encoder"], images).shape[1]

    def embed(
        self, images: UInt8[np.ndarray, "scans height width channels"]
    ) -> Float[np.ndarray, "scans features"]:
        """The features of scans of any size, grey or colour. A memory map is read a batch at a time."""
        images = np.asarray(images)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
            raise InputError(
                "embed takes uint8 pixels shaped scans × height × width × channels (1 or 3), "
                f"not {images.dtype} shaped {images.shape}."
            )
        features = np.empty((len(images), self.features), np.float32)
        batch_size = SCANS_PER_DEVICE * jax.device_count()
        with progress("Embedding", len(images)) as advance:
            for start in range(0, len(images), batch_size):
                batch = images[start : start + batch_size]
                # One shape, so one compilation; and a scan's features never depend on its neighbours.
                padded = np.pad(batch, [(0, batch_size - len(batch)), (0, 0), (0, 0), (0, 0)])
                features[start : start + batch_size] = np.asarray(self._embed(padded))[: len(batch)]
                advance(len(batch))
        return features

    def advance(
        self, features: Float[np.ndarray, "scans features"], days: ArrayLike
    ) -> Float[np.ndarray, "scans features"]:
        """The features expected `days` later: one gap for all rows, or one a row. Needs a `tc` run.

        A gap outside the range that the run was trained on is extrapolated, with a warning.
        """
        if self.forecaster is None:
            raise InputError("This encoder cannot move features in time. Pretrain with the config `tc`.")
        features, days = np.asarray(features, np.float32), np.asarray(days)
        if features.ndim != 2 or features.shape[1] != self.features:
            raise InputError(f"advance takes features shaped scans × {self.features}, not {features.shape}.")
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
        shortest, longest = self.forecaster.min_gap_days, self.forecaster.max_gap_days
        if (outside := days[(days < shortest) | (days > longest)]).size:
            warn(
                f"{outside.size:,} of {days.size:,} gaps, such as {outside[0]:g} days, lie outside the "
                f"{shortest:g} to {longest:g} days that this encoder was trained on. They are extrapolated."
            )
        return np.array(self._advance(features, days))

    @cached_property
    def _embed(self) -> Callable[[np.ndarray], Array]:
        def embed(variables: dict[str, Any], scans: Array) -> Any:
            images = jax.vmap(self.preprocessing)(scans)
            images = jax.vmap(grey)(images) if self.channels == 1 else images
            return self.network.apply(variables, jnp.broadcast_to(images, (*images.shape[:3], self.channels)))

        mesh = DataMesh()
        return jax.tree_util.Partial(mesh.jit(embed), jax.device_put(self.variables["encoder"], mesh.whole))

    @cached_property
    def _advance(self) -> Callable[[np.ndarray, np.ndarray], Array]:
        assert self.forecaster is not None
        return jax.tree_util.Partial(
            jax.jit(self.forecaster.apply), jax.device_put(self.variables["forecaster"])
        )
