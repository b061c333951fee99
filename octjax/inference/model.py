"""The one interface of all that is trained to answer: scans in, and risks, measurements or outlines out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import pandas as pd
from jax.typing import DTypeLike
from jaxtyping import Array, UInt8

from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.reference import InternalResults
from octjax.ingest.tables.opening import Sources
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.segmentation.maps import Raster


@dataclass(frozen=True)
class Provenance:
    """How a model was made, in words that name nobody. Model files store these fields by name."""

    training: str = ""
    encoder: str = ""
    simulated: bool = False
    unknown_past: bool = False
    """Whether its encoder learnt from scans that no run lists."""
    cautions: list[str] = field(default_factory=list)
    """What the test of it said of leakage."""


class Request(NamedTuple):
    """What `predict` was asked for."""

    source: Sources | Store
    options: dict[str, Any]
    """The keywords of `prepare` by which a source is read."""
    out: Path | None
    overwrite: bool
    horizons_days: Sequence[float]
    raster: Raster
    draw_measurements: Callable[..., None]
    """Writes the page of maps and courses."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """All that answers one task from a scan. A subclass in a file of `inference/` is chosen by its `kind`."""

    task_name: str
    preparation: dict[str, Any]
    """The keywords of `prepare` that make new scans like those that it learnt from."""
    name: str = "model"
    """Its row in a table of results. In an evaluation, that is its encoder's name."""
    encoder: Encoder | None = None
    """Its backbone, if it has one, with the preprocessing and any readout."""
    provenance: Provenance = field(default_factory=Provenance)
    internal: InternalResults | None = None
    """Its results in its own cohort."""
    runs: tuple[Run, ...] = ()
    """The runs that list whom it learnt from. A model from a file has none."""

    kind: ClassVar[str] = ""
    noun: ClassVar[str]
    """What a message calls it, such as "A model of surfaces or masks"."""
    flags: ClassVar[tuple[str, ...]]
    """Those that it takes, of the flags of `predict` and `validate` that only some models can."""

    @property
    def variables(self) -> Any:
        """The arrays that `apply` takes."""
        raise NotImplementedError

    def apply(self, variables: Any, scans: UInt8[Array, "batch height width channels"]) -> dict[str, Array]:
        """Returns the answers for prepared scans, with a row for each. It is pure, so JAX can trace it."""
        raise NotImplementedError

    @classmethod
    def predict(cls, models: Sequence[Self], request: Request) -> pd.DataFrame:
        """Applies the models of one run or file to new scans, writes `request.out` and returns its table."""
        raise NotImplementedError

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the fields that its kind adds, as settings for JSON and as a tree of arrays."""
        raise NotImplementedError

    @classmethod
    def unpack(cls, settings: dict[str, Any], arrays: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        """Undoes `pack`, and returns those fields by name. Its networks compute in `dtype`."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """Returns what a report or a model card says of it."""
        names = {"name": self.name, "task": self.task_name, "from_file": not self.runs}
        return names | asdict(self.provenance)

    def check_flags(self, given: Mapping[str, Any]) -> None:
        """Refuses any flag that has a value and that this kind of model cannot take."""
        if unused := ", ".join(flag for flag, value in given.items() if value and flag not in self.flags):
            raise InputError(f"{self.noun} has no use for some flags. Leave out {unused}.")


def preparation(store: Store) -> dict[str, Any]:
    """Returns the options that shaped the store's pixels, as a model holds them."""
    names = "size", "spacing_um", "pixel_range", "remove_white_borders"
    values = {name: getattr(store.recorded.options, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
