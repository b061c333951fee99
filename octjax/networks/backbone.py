"""What a network must define for the step to train it, and a backbone to serve as an encoder."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.errors import InputError, warn
from octjax.networks.layers import parameter_dtype
from octjax.networks.readout import NAME, Readout
from octjax.runtime.variants import Variants, choose_variants

Images = Float[Array, "batch height width channels"]
FeatureMap = Float[Array, "batch rows columns features"]
Pooled = Float[Array, "batch features"]


class Network(nn.Module):
    """`architecture` is a key of `layouts`, and `width`, if given, replaces the layout's."""

    architecture: str
    width: int | None = None
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    variants: Variants = frozenset()

    layouts: ClassVar[Mapping[str, Any]] = {}
    cpu_variant: ClassVar[str] = "matmul_convolution"
    """The variant that lays its layers out for a CPU."""

    def __post_init__(self) -> None:
        if self.architecture not in self.layouts:
            known = ", ".join(self.layouts)
            raise InputError(
                f"Unknown architecture {self.architecture!r}. Use one of {known}.", "unknown-name"
            )
        super().__post_init__()

    @property
    def layout(self) -> Any:
        return self.layouts[self.architecture]

    @nn.nowrap
    def with_variants(self, names: Iterable[str] | None) -> Self:
        """Returns a copy that is computed with these variants or, for None, with its defaults."""
        width = self.width or getattr(self.layout, "width", 0)
        return self.clone(variants=choose_variants(names, self.dtype, width, self.cpu_variant))

    @property
    def gains_by_cpu_bfloat16(self) -> bool:
        """Whether it trains faster in bfloat16 on a CPU that has it, and as well."""
        return False

    @nn.nowrap
    def depth(self, name: str) -> int:
        """Returns how deep `params[name]` lies, for layer decay. An unknown name is a head, the deepest."""
        warn(
            f"{self.architecture} does not say how deep its layers lie, so layer_decay has no effect.",
            "no-layer-decay",
        )
        return 0


class Backbone(Network):
    """A subclass in a file of `octjax/networks/` must give `layouts` and write `forward_features`."""

    readout: int | None = None
    """If set, it gives this many features through a `Readout`, in place of its own pooling."""

    fine_tuning_layer_decay: ClassVar[float | None] = None

    def forward_features(self, images: Images, groups: int = 1) -> FeatureMap:
        """Returns a map of features, for images of any size.

        With `groups`, that many batches are interleaved, and each has its own BatchNorm statistics.
        """
        raise NotImplementedError

    def __call__(self, images: Images, groups: int = 1) -> Pooled:
        if not self.readout:
            return self.forward_pooled(images, groups)
        maps = self.forward_intermediates(images, groups)[1]
        return self._readout()(maps)

    def forward_pooled(self, images: Images, groups: int = 1) -> Pooled:
        """Returns the features under its own pooling: by default, the mean of the map."""
        return self.forward_features(images, groups).mean(axis=(1, 2), dtype=parameter_dtype(self.dtype))

    def forward_intermediates(self, images: Images, groups: int = 1) -> tuple[Pooled, list[FeatureMap]]:
        """Returns the pooled features, and maps from several depths, the deepest last, in one pass."""
        cells = self.forward_features(images, groups)
        return cells.mean(axis=(1, 2), dtype=parameter_dtype(self.dtype)), [cells]

    def feature_parts(self, images: Images) -> tuple[FeatureMap, Pooled]:
        """Returns what each cell of the map adds to the features, and the rest, which no cell adds."""
        if not self.readout:
            return self.pooled_parts(images)
        maps = self.forward_intermediates(images)[1]
        return self._readout().parts(maps)

    def pooled_parts(self, images: Images) -> tuple[FeatureMap, Pooled]:
        """Returns the `feature_parts` of `forward_pooled`."""
        cells = self.forward_features(images).astype(parameter_dtype(self.dtype))
        return cells / (cells.shape[1] * cells.shape[2]), jnp.zeros_like(cells[:, 0, 0])

    @nn.compact
    def _readout(self) -> Readout:
        assert self.readout
        return Readout(self.readout, name=NAME)

    @nn.nowrap
    def cell_centres(self, pixels: int, cells: int) -> Float[np.ndarray, " cells"]:
        """Returns where the map's cells lie along a side of the image. Pixel n reaches from n to n + 1."""
        return (np.arange(cells) + 0.5) * pixels / cells

    @property
    def size_multiple(self) -> int:
        """It trains on views whose height and width are multiples of this."""
        return 1

    @nn.nowrap
    def check_size(self, size: tuple[int, int]) -> None:
        """Raises `InputError` if it cannot be trained on views of this size."""

    @nn.nowrap
    def resize_variables(self, variables: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """Returns the variables with which to go on training at another size."""
        return variables


class Adjustable(Backbone):
    """A backbone whose layout can be changed, for pretrained networks that differ from every named one."""

    changes: tuple[tuple[str, Any], ...] | None = None
    """Pairs of a field of the layout, which is a named tuple, and the value to give it."""

    @property
    def layout(self) -> Any:
        stock = self.layouts[self.architecture]
        return stock._replace(width=self.width or stock.width, **dict(self.changes or ()))

    @classmethod
    def changed(cls, architecture: str, **settings: Any) -> Self:
        """Returns the architecture with these settings, of which it records only those that differ."""
        stock = cls.layouts[architecture]
        changes = {name: value for name, value in settings.items() if value != getattr(stock, name)}
        width = changes.pop("width", None)
        return cls(architecture, width, changes=tuple(sorted(changes.items())) or None)

    @nn.nowrap
    def with_changes(self, **settings: Any) -> Self:
        changed = self.changed(self.architecture, **dict(self.changes or ()) | settings)
        return self.clone(changes=changed.changes)
