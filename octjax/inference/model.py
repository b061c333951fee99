"""The one interface of all that is trained to answer: scans in, and risks, measurements or outlines out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import pandas as pd
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, UInt8

from octjax.errors import BadOption, InputError, warn
from octjax.inference.encoder import Encoder
from octjax.inference.input_check import InputCheck
from octjax.metrics import Score
from octjax.networks.pretrained.tensor_files import checksum
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import InternalResults

if TYPE_CHECKING:  # Loading an encoder needs neither.
    from octjax.ingest.tables.opening import Sources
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

    source: "Sources | Store"
    options: dict[str, Any]
    """The keywords of `prepare` by which a source is read."""
    out: Path | None
    overwrite: bool
    horizons_days: Sequence[float]
    raster: "Raster"
    draw_measurements: Callable[..., None]
    """Writes the page of maps and courses."""


Answers = dict[str, Array]


class Portable(NamedTuple):
    """A model as plain functions that hold its weights, for another runtime."""

    each: Callable[..., Answers]
    """Gives a row for each of a batch of `scans`, with any `covariates`."""
    reference: Callable[..., Answers]
    """Gives the final answers as octjax usually computes them."""
    size: tuple[int, ...]
    """It is empty if the model takes no scans."""
    resizes: bool
    """Whether scans of any other size are simply resized."""
    about: dict[str, Any]
    together: Callable[[Answers, Array], Answers] | None = None
    """Gives one row for a unit, from the outputs of `each` with padding, and the number of its slices."""
    covariates: Any = None
    """If it takes clinical columns, three rows of them to test with."""

    @property
    def grey(self) -> bool:
        return self.about["preparation"].get("channels") == 1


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
    source: str | None = None
    """Where its encoder is, if a run's file holds only the head. None stands for the run's own."""
    digest: str | None = None
    """That encoder's. A head that was fitted to a file of features has none."""
    provenance: Provenance = field(default_factory=Provenance)
    internal: InternalResults | None = None
    """Its results in its own cohort."""
    check: InputCheck | None = None
    """It finds the pictures that the model cannot judge."""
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
        """Returns the answers for prepared scans, with a row for each. It is pure, so JAX can trace it.

        With a `check`, the `findings` say which of those answers must not be used.
        """
        raise NotImplementedError

    def portable(self) -> Portable:
        """Returns the steps of `apply` without any faster kernels, and with the names that users see."""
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

    @property
    def label(self) -> str:
        """The store's column that it learnt."""
        return self.task_name

    @property
    def covariates(self) -> tuple[str, ...]:
        """The clinical columns that it takes."""
        return ()

    @property
    def takes_scans(self) -> bool:
        """It is false for a model of clinical columns alone."""
        return True

    @property
    def score(self) -> Score:
        """Its main metric on the validation scans."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """A digest of all that it computes with, which is the same from a run and from its model file."""
        arrays = self.pack()[1] | {"backbone": self.encoder.variables if self.encoder else {}}
        return checksum(flatten_dict(jax.device_get(arrays), sep="/"), "")[:32]

    def with_results(self, run: Run) -> Self:
        """Adds what its training run found on test patients, if that kind of run scores them."""
        return self

    def with_heat_maps(self) -> Any:
        """Returns the model as `explain` takes it, or refuses if it has no heat maps."""
        raise InputError(f"{self.noun} has no heat maps. `predict` and `validate` take it.", "no-map")

    def describe(self) -> dict[str, Any]:
        """Returns what a report or a model card says of it."""
        names = {"name": self.name, "task": self.task_name, "from_file": not self.runs}
        names["checks_inputs"] = bool(self.check)
        return names | asdict(self.provenance)

    def check_flags(self, given: Mapping[str, Any]) -> None:
        """Refuses any flag that has a value and that this kind of model cannot take."""
        if unused := ", ".join(flag for flag, value in given.items() if value and flag not in self.flags):
            raise BadOption(f"{self.noun} has no use for some flags. Leave out {unused}.")

    def warn_of_preparation(self, store: Store) -> str:
        """Warns if the store's scans were prepared unlike the training scans. Returns the warning or ""."""
        learnt, given = self.preparation, preparation(store)
        differing = [f"{name} {learnt[name]}" for name, value in given.items() if value != learnt[name]]
        differing += ["channels 1"] * (learnt.get("channels", 3) < store.images.shape[-1])
        if not differing:
            return ""
        text = f"The model learnt from scans prepared with {', '.join(differing)}, unlike these."
        warn(text := f"{text} It may do worse on them.", "other-preparation")
        return text


def preparation(store: Store) -> dict[str, Any]:
    """Returns the options that shaped the store's pixels, as a model holds them."""
    names = "size", "spacing_um", "pixel_range", "remove_white_borders"
    values = {name: getattr(store.recorded.options, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def for_channels(prepared: dict[str, Any], channels: int) -> dict[str, Any]:
    """Has new scans made grey if the training scans were, as a pretrained encoder would see their colours."""
    return prepared | ({"channels": 1} if channels == 1 else {})
