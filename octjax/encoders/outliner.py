"""A trained model of surfaces or masks, with the scale that it learnt at: scans in, outlines out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from octjax.augment import Levels, normalise
from octjax.compiler import full_precision
from octjax.encoders.encoder import Encoder
from octjax.encoders.segmenter import VESSEL_FROM, Segmenter
from octjax.ingest.annotations import IGNORED
from octjax.ingest.decoding import scaled_uncropped
from octjax.ingest.options import Options
from octjax.ingest.resizing import Resizing
from octjax.models.backbone import Backbone
from octjax.models.outline_unet import OutlineUNet, outline_logits
from octjax.models.variants import compiler_options
from octjax.outlines import Masks, Outlines
from octjax.outlines.base import Drawn


@dataclass(frozen=True, eq=False, repr=False)
class Outliner:
    outlines: Outlines
    preparation: dict[str, Any]
    """The keywords of `prepare` that make new scans like those that it learnt from."""
    facts: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """How it was made, in words and counts that name nobody."""

    def __call__(self, image: np.ndarray, spacing_um: tuple[float, float] = (np.nan, np.nan)) -> Drawn:
        """Outlines a uint8 scan at its own size. It is scaled as the training scans were, but not cropped."""
        size, scaled = (image.shape[0], image.shape[1]), scaled_uncropped(image, spacing_um, self._settings)
        return self.outlines.finish(
            self.draw(scaled), Resizing((scaled.shape[0], scaled.shape[1]), size, size)
        )

    def draw(self, image: np.ndarray) -> Drawn:
        """Outlines a scan that is at the scale which was learnt."""
        raise NotImplementedError

    def as_learnt(self, truth: np.ndarray) -> np.ndarray:
        """Returns a store's outlines as training read them."""
        return truth

    @cached_property
    def _settings(self) -> Options:
        return Options(**self.preparation)


@dataclass(frozen=True, eq=False, repr=False)
class UNetOutliner(Outliner):
    network: OutlineUNet
    variables: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    backbone: Encoder | None = None

    def draw(self, image: np.ndarray) -> Drawn:
        """It averages its opinions of the scan and of its mirror image."""
        backbone = self.backbone.network if self.backbone else None
        draw = _compile(self.outlines, self.network, backbone, self.mean, self.std)
        return Drawn(*jax.device_get(draw(*self._on_device, image)))

    @cached_property
    def _on_device(self) -> tuple[Any, Any]:
        of_backbone = self.backbone.variables["encoder"] if self.backbone else None
        return jax.device_put(jax.device_get((self.variables, of_backbone)))


@dataclass(frozen=True, eq=False, repr=False)
class VesselOutliner(Outliner):
    """Lets the vessel U-Net be scored as any other model of masks."""

    segmenter: Segmenter

    @classmethod
    def of(cls, segmenter: Segmenter) -> "VesselOutliner":
        facts = {"network": segmenter.network.architecture}
        return cls(Masks(("vessel",), (True,), IGNORED), segmenter.preparation, segmenter, facts=facts)

    def draw(self, image: np.ndarray) -> Drawn:
        vessels = self.segmenter(image)
        return Drawn((vessels >= VESSEL_FROM).astype(np.uint8), np.maximum(vessels, 255 - vessels) / 255)

    def as_learnt(self, truth: np.ndarray) -> np.ndarray:
        return np.where(truth == IGNORED, truth, np.minimum(truth, 1))


@lru_cache(maxsize=8)
def _compile(
    outlines: Outlines, network: OutlineUNet, backbone: Backbone | None, mean: Levels, std: Levels
) -> Callable[..., tuple[Array, Array]]:
    def draw(variables: Any, of_backbone: Any, pixels: Array) -> tuple[Array, Array]:
        unet: Any = partial(network.apply, variables)
        maps = partial(backbone.apply, of_backbone, method="forward_intermediates") if backbone else None
        with full_precision(network.dtype):
            image = normalise(pixels.astype(float) / 255, mean, std)
            plain, mirrored = outline_logits(
                jnp.stack([image, image[:, ::-1]]), network.size_multiple, unet, maps
            )
            return outlines.decode(jnp.stack([plain, mirrored[:, ::-1]]))

    return jax.jit(draw, compiler_options=compiler_options(network.variants))
