"""A trained model of surfaces or masks, with the scale that it learnt at: scans in, outlines out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import starmap, tee
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from octjax.augment import Levels, normalise
from octjax.inference.batches import InBatches
from octjax.inference.encoder import Encoder
from octjax.inference.segmenter import VESSEL_FROM, Segmenter
from octjax.ingest.colours import IGNORED
from octjax.ingest.decoding import scaled_uncropped
from octjax.ingest.options import Options
from octjax.ingest.resizing import Resizing
from octjax.networks.backbone import Backbone
from octjax.networks.outline_unet import OutlineUNet, outline_logits
from octjax.runtime.compiler import full_precision
from octjax.targets.segmentation import Masks, Outlines
from octjax.targets.segmentation.base import Drawn


class ScaledScan(NamedTuple):
    pixels: np.ndarray
    resizing: Resizing
    """Takes what is drawn on the pixels back to the scan's own size."""


@dataclass(frozen=True, eq=False, repr=False)
class Outliner:
    outlines: Outlines
    preparation: dict[str, Any]
    """The keywords of `prepare` that make new scans like those that it learnt from."""
    facts: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """How it was made, in words and counts that name nobody."""

    def __call__(self, scans: Iterable[ScaledScan]) -> Iterator[Drawn]:
        """Yields the outlines of each scan, at the size that it had before `scale`."""
        scans, ahead = tee(scans)
        for scan, drawn in zip(scans, self.draw(scan.pixels for scan in ahead), strict=True):
            yield self.outlines.finish(drawn, scan.resizing)

    def scale(self, image: np.ndarray, spacing_um: tuple[float, float] = (np.nan, np.nan)) -> ScaledScan:
        """Scales a uint8 scan as the training scans were, but does not crop it."""
        size, scaled = (image.shape[0], image.shape[1]), scaled_uncropped(image, spacing_um, self._settings)
        return ScaledScan(scaled, Resizing((scaled.shape[0], scaled.shape[1]), size, size))

    def draw(self, images: Iterable[np.ndarray]) -> Iterator[Drawn]:
        """Outlines scans that are at the scale which was learnt."""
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

    def draw(self, images: Iterable[np.ndarray]) -> Iterator[Drawn]:
        """It averages its opinions of each scan and of its mirror image."""
        return starmap(Drawn, self._in_batches(images))

    @cached_property
    def _in_batches(self) -> InBatches:
        backbone = self.backbone.network if self.backbone else None
        of_backbone = self.backbone.variables["encoder"] if self.backbone else None
        draw = _drawing(self.outlines, self.network, backbone, self.mean, self.std)
        return InBatches(draw, (self.variables, of_backbone), self.network.variants)


@dataclass(frozen=True, eq=False, repr=False)
class VesselOutliner(Outliner):
    """Lets the vessel U-Net be scored as any other model of masks."""

    segmenter: Segmenter

    @classmethod
    def of(cls, segmenter: Segmenter) -> "VesselOutliner":
        facts = {"network": segmenter.network.architecture}
        return cls(Masks(("vessel",), (True,), IGNORED), segmenter.preparation, segmenter, facts=facts)

    def draw(self, images: Iterable[np.ndarray]) -> Iterator[Drawn]:
        for vessels in self.segmenter.each(images):
            yield Drawn((vessels >= VESSEL_FROM).astype(np.uint8), np.maximum(vessels, 255 - vessels) / 255)

    def as_learnt(self, truth: np.ndarray) -> np.ndarray:
        return np.where(truth == IGNORED, truth, np.minimum(truth, 1))


@lru_cache(maxsize=8)
def _drawing(
    outlines: Outlines, network: OutlineUNet, backbone: Backbone | None, mean: Levels, std: Levels
) -> Callable[..., tuple[Array, Array]]:
    """Outliners that differ only in their weights share one function, and so its compilations."""

    def draw(variables: tuple[Any, Any], pixels: Array) -> tuple[Array, Array]:
        of_unet, of_backbone = variables
        unet: Any = partial(network.apply, of_unet)
        maps = partial(backbone.apply, of_backbone, method="forward_intermediates") if backbone else None
        with full_precision(network.dtype):
            images = jax.vmap(partial(normalise, mean=mean, std=std))(pixels.astype(float) / 255)
            both = jnp.concatenate([images, images[:, :, ::-1]])
            plain, mirrored = jnp.split(outline_logits(both, network.size_multiple, unet, maps), 2)
            return jax.vmap(outlines.decode)(jnp.stack([plain, mirrored[:, :, ::-1]], axis=1))

    return draw
