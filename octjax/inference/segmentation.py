"""A trained U-Net, with the scale that it learnt at: scans in, and surfaces or masks out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, product, starmap, tee
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array

from octjax.augment import Levels, normalise
from octjax.errors import BadFile, InputError
from octjax.inference.batches import InBatches
from octjax.inference.input_check import STATUSES, withheld
from octjax.inference.model import Model, Portable, Request
from octjax.inference.segmented_folder import write_folder
from octjax.ingest.decoding import scaled_uncropped
from octjax.ingest.options import Options
from octjax.metrics import Score
from octjax.networks.backbone import Backbone
from octjax.networks.pretrained.tensor_files import checksum
from octjax.networks.unet import UNet
from octjax.runtime.compiler import full_precision
from octjax.statistics import Estimate
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, InternalResults, Summary
from octjax.targets.segmentation import KINDS, Segmentation, Vessels
from octjax.targets.segmentation.base import Scale, Segmented, Tally, scales

MAX_TILE = 1280
MARGIN = 128
"""Of a tile, where another has the better view. Both are multiples of any U-Net's coarsest pixel."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SegmentationModel(Model):
    """The U-Net decodes the model's encoder, if it has one."""

    target: Segmentation
    unet: UNet
    unet_variables: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    counts: dict[str, int] = field(default_factory=dict)
    """Of the scans and the patients that it learnt from."""
    validation: float | None = None
    """Its score on validation, signed so that more is better."""

    kind, noun = "segmentation", "A model of surfaces or masks"
    flags = ("--macular-raster", "--volume-slices", "--slice-spacing-um", "--first-slice")

    @property
    def variables(self) -> Any:
        return self.unet_variables, self.encoder and self.encoder.variables["encoder"]

    @property
    def score(self) -> Score:
        sign = 1 if self.target.metric.greater_is_better else -1
        return self.target.metric.score(np.nan if self.validation is None else sign * self.validation)

    @property
    def fingerprint(self) -> str:
        if not isinstance(self.target, Vessels) or self.encoder:
            return super().fingerprint
        # Stored validations of a vessel U-Net record this digest, in which its arrays have no prefix.
        return checksum(flatten_dict(jax.device_get(self.unet_variables), sep="/"), "")[:32]

    def apply(self, variables: Any, scans: Array) -> dict[str, Array]:
        found = dict(zip((self.target.array, "confidence"), self._function(variables, scans), strict=True))
        return found | ({"findings": self.check.apply(scans)} if self.check else {})

    def portable(self) -> Portable:
        encoder = self.encoder and self.encoder.without_variants()
        plain = replace(self, unet=self.unet.with_variants(()), encoder=encoder)

        def settled(model: SegmentationModel, variables: Any, scans: Array) -> dict[str, Any]:
            found = model.apply(variables, scans)
            values, confidence = jax.vmap(self.target.settle)(found[self.target.array], found["confidence"])
            answers = {self.target.array: values, "confidence": confidence}
            return withheld(answers, found["findings"]) if self.check else answers

        return Portable(
            partial(settled, plain, self.variables),
            partial(jax.jit(partial(settled, self)), self.variables),
            tuple(self.preparation["size"]),
            False,  # Its answers are in its own pixels.
            {"task": self.task_name, "names": self.target.names, "preparation": self.preparation}
            | ({"input_check": STATUSES} if self.check else {}),
        )

    def segment(self, images: Iterable[np.ndarray]) -> Iterator[Segmented]:
        """Yields what it finds in each uint8 scan of any size, which must be at the scale that it learnt."""
        if self.target.tiled:
            return _in_tiles(self._in_batches, images, self.preparation["size"])
        return starmap(Segmented, self._in_batches(images))

    def segment_rows(self, store: Store, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the surfaces or mask of each of these scans, at the store's size."""
        settings, spacings_um = Options(**self.preparation), store.scans.reindex(columns=SPACING_ROLES)

        def scaled(row: int, spacing_um: np.ndarray) -> np.ndarray:
            try:
                return scaled_uncropped(store.images[row], tuple(spacing_um), settings)
            except InputError as error:
                raise BadFile(f"{store.path}: {store.scans['path'][row]!r} {error}") from None

        images, ahead = tee(map(scaled, rows, spacings_um.to_numpy(float)[rows]))
        for image, found in zip(images, self.segment(ahead), strict=True):
            yield self.target.finish(found, image.shape[:2], store.images.shape[1:3]).values

    def tally(
        self,
        store: Store,
        rows: np.ndarray,
        in_pixels: bool = False,
        advance: Callable[[], None] = lambda: None,
    ) -> Tally:
        """Segments these scans, and compares each with the store's own truth."""
        truth, size, tallies = self.target.truth(store), (store.images.shape[1], store.images.shape[2]), []
        found = self.segment_rows(store, rows)
        for row, values, scale in zip(rows, found, scales(store.scans.iloc[rows]), strict=True):
            tallies.append(self.target.compare(truth[row], values, size, Scale() if in_pixels else scale))
            advance()
        return {name: np.array([one[name] for one in tallies]) for name in tallies[0]}

    @classmethod
    def predict(cls, models: Sequence[Self], request: Request) -> pd.DataFrame:
        [model] = models
        return write_folder(model.target, model.preparation, model.segment, model.check, request)

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        [kind] = (name for name, kind in KINDS.items() if kind is type(self.target))
        settings = {name: getattr(self, name) for name in ("mean", "std", "counts", "validation")}
        settings |= {"architecture": self.unet.architecture, "width": self.unet.width}
        return settings | {"target_kind": kind, "target": asdict(self.target)}, {"unet": self.unet_variables}

    @classmethod
    def unpack(cls, settings: dict[str, Any], arrays: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        fields = settings["target"] | {name: tuple(settings["target"][name]) for name in ("names", "learnt")}
        target = KINDS[settings["target_kind"]](**fields)
        unet = UNet(settings["architecture"], settings["width"], dtype, prior=target.prior)
        return (
            {"target": target, "unet": unet.with_variants(None), "unet_variables": arrays["unet"]}
            | {name: tuple(settings[name]) for name in ("mean", "std")}
            | {name: settings[name] for name in ("counts", "validation")}
        )

    def with_results(self, run: Run) -> Self:
        if not all((run.path / name).exists() for name in (Run.SUMMARY, Run.RESULTS)):
            return self
        summary, results = Summary.read(run), run.table("results")
        tested, scores = summary.tasks[0].cohorts[INSIDE], {}
        for row in results.to_dict("records"):
            if row["metric"] == "dice" or (row["metric"].endswith("mae") and not row["class"]):
                name = f"{row['metric']}:{row['class']}".removesuffix(":")
                scores[name] = Estimate(row["value"], row["low"], row["high"])
        counts = tested.model_dump(include={"scans", "patients"}) | {"unit": results["unit"][0]}
        cautions = [one.caution for one in summary.leakage if one.caution] + tested.cautions
        internal = InternalResults(split=INSIDE, classes=[], scores=scores, **counts)
        return replace(self, internal=internal, provenance=replace(self.provenance, cautions=cautions))

    def describe(self) -> dict[str, Any]:
        target = self.target
        parts = {"It draws": f"{target.order}: {', '.join(target.names)}"}
        if unlearnt := [name for name, learnt in zip(target.names, target.learnt, strict=True) if not learnt]:
            parts["Never drawn"] = f"{', '.join(unlearnt)}, which no training scan had"
        return super().describe() | self.counts | {"network": self.provenance.training, "parts": parts}

    @property
    def _function(self) -> Callable[..., tuple[Array, Array]]:
        return _segmenting(self.target, self.unet, self.encoder and self.encoder.network, self.mean, self.std)

    @cached_property
    def _in_batches(self) -> InBatches:
        return InBatches(self._function, self.variables, self.unet.variants)


@lru_cache(maxsize=8)
def _segmenting(
    target: Segmentation, unet: UNet, backbone: Backbone | None, mean: Levels, std: Levels
) -> Callable[..., tuple[Array, Array]]:
    """Models that differ only in their weights share one function, and so its compilations."""

    def segment(variables: tuple[Any, Any], pixels: Array) -> tuple[Array, Array]:
        of_unet, of_backbone = variables
        maps = backbone and partial(backbone.apply, of_backbone, method="forward_intermediates")
        with full_precision(unet.dtype):
            images = jax.vmap(partial(normalise, mean=mean, std=std))(pixels.astype(float) / 255)
            steps = (1, -1) if target.mirrored else (1,)
            logits = unet.apply(of_unet, jnp.concatenate([images[:, :, ::step] for step in steps]), maps)[0]
            passes = [x[:, :, ::step] for x, step in zip(jnp.split(logits, len(steps)), steps, strict=True)]
            return jax.vmap(target.decode)(jnp.stack(passes, axis=1))

    return segment


def _in_tiles(segment: InBatches, images: Iterable[np.ndarray], size: Sequence[int]) -> Iterator[Segmented]:
    """Cuts any image into tiles of a fixed shape, so that compilations are few and memory is bounded."""

    def tile_of(image: np.ndarray) -> list[int]:
        # An image that overflows a small tile would be all margins.
        return [
            x if length <= x <= MAX_TILE else MAX_TILE for x, length in zip(size, image.shape, strict=False)
        ]

    def cut(image: np.ndarray) -> Iterator[np.ndarray]:
        height, width = tile = tile_of(image)
        for (top, _), (left, _) in product(*map(_tiles, image.shape, tile)):
            part = image[top : top + height, left : left + width]
            yield np.pad(part, [(0, height - part.shape[0]), (0, width - part.shape[1]), (0, 0)], "reflect")

    images, ahead = tee(images)
    parts = segment(chain.from_iterable(map(cut, ahead)))
    for image in images:
        whole = np.empty((2, *image.shape[:2]), np.uint8)
        for (top, rows), (left, columns) in product(*map(_tiles, image.shape, tile_of(image))):
            whole[:, top:, left:][:, rows, columns] = np.array(next(parts))[:, rows, columns]
        yield Segmented(*whole)


def _tiles(length: int, tile: int) -> list[tuple[int, slice]]:
    """Returns, along one axis, where each tile starts and the part of it that is kept."""
    if length <= tile:
        return [(0, slice(0, length))]
    starts = range(0, length - 2 * MARGIN, tile - 2 * MARGIN)
    return [
        (start, slice(MARGIN if start else 0, length - start if start == starts[-1] else tile - MARGIN))
        for start in starts
    ]
