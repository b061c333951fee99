"""A frozen dataclass for each kind of run that trains. `docs/reference.md` explains each key."""

import copy
import math
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from octjax.augment import Views
from octjax.common.ranges import (
    BelowOne,
    Count,
    Natural,
    NonNegative,
    OptionalText,
    Positive,
    Range,
    Share,
    Size,
    TwoOrMore,
    TwoShares,
    Unchecked,
    each,
)
from octjax.data.pairs import PairRule
from octjax.errors import InputError
from octjax.runtime.sharding import Sharded
from octjax.storage.overlap import SharedIds
from octjax.storage.roles import column_name
from octjax.storage.task import Task
from octjax.targets.segmentation.views import ColumnViews
from octjax.training.config.parsing import Keys, hints_of
from octjax.training.objectives.base import Objective
from octjax.training.objectives.outlining import Segmentation
from octjax.training.objectives.supervised import Supervised
from octjax.training.objectives.unet import UNet
from octjax.training.optimizer import DecoderOptimizer, Optimizer
from octjax.training.pieces import Pieces
from octjax.training.trainable import Trainable, TrainableBackbone

_FROM_THE_ENCODER = ("size", "centre_crop", "area", "aspect", "jitter_probability", "mean", "std")
_NOT_WEAK = (*_FROM_THE_ENCODER, "bend")  # traced surfaces cannot follow a bend
WEAK_VIEW_KEYS = {name: hint for name, hint in hints_of(Views).items() if name not in _NOT_WEAK}
Shares = Annotated[tuple[float, ...], each("one or more numbers above 0", lambda x: 0 < x < math.inf)]
FEWEST_READOUT_SCANS = 100
"""Fewer span so few directions that a readout loses more than it gains."""


def not_a_key(value: Any = None) -> Any:
    """Marks a field that this kind of config does not have."""
    return field(default=value, init=False)


@dataclass(frozen=True, kw_only=True)
class Spec:
    command: ClassVar[str]
    kind: str
    method: str
    seed: Natural
    custom: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """The config that it was parsed from."""

    def check(self) -> None:
        """Refuses values that are valid each by itself, but not together."""

    def record(self) -> dict[str, Any]:
        return copy.deepcopy(self.values)

    def updated(self, **changes: Any) -> Self:
        """Returns a copy with other values, which its record has too."""
        spec = replace(self, **changes)
        plain = {name: asdict(value) if is_dataclass(value) else value for name, value in changes.items()}  # type: ignore[arg-type]
        spec.values.update(self.values | plain)
        return spec


@dataclass(frozen=True)
class EncoderSpec:
    architecture: str
    width: Count | None


@dataclass(frozen=True)
class FederationSpec:
    partition: Literal["site", "iid", "dirichlet"]
    shares: Shares
    alpha: Positive
    sites: tuple[str | int, ...] | None
    fraction: Share
    local_steps: Count | None
    local_epochs: Count | None
    keep_optimizer: bool
    send: Literal["last", "best"]
    result: Literal["last", "best"]
    algorithm: Literal["fedavg", "fedprox", "fedavgm", "fedadam", "fedbn"]
    weighting: Literal["size", "equal"]
    mu: NonNegative
    server_learning_rate: Positive | None
    server_momentum: BelowOne
    skew_label: OptionalText = ""


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(Spec):
    """What all kinds of training share."""

    steps: Natural | None
    epochs: Natural | None
    batch_size: TwoOrMore
    precision: str
    remat: bool
    profile: bool
    log_every: Count
    checkpoint_every: Count
    validate_every: Count | None
    max_skipped_in_a_row: Count
    start_from: str | None
    encoder: EncoderSpec
    optimizer: Optimizer
    sampler: dict[str, Any]
    variants: tuple[str, ...] | None = None
    microbatch_size: Count | None = None
    ghost_batch_size: TwoOrMore | None = None
    sharding: Sharded = "optimizer"
    overlap_collectives: bool = True
    patience: int | None = not_a_key()
    rounds: Count = 1
    federation: FederationSpec | None = None

    def check(self) -> None:
        if self.steps is None and self.epochs is None:
            raise InputError("Set config.steps or config.epochs.")
        self._check_pieces()

    def _check_pieces(self) -> None:
        if (ghost := self.ghost_batch_size) and self.microbatch_size not in (None, ghost):
            raise InputError(
                "config.ghost_batch_size sets the pieces' size, so unset config.microbatch_size."
            )
        if ghost and self.batch_size % ghost:
            raise InputError(
                f"config.ghost_batch_size must divide config.batch_size, which is {self.batch_size}, "
                f"unlike {ghost}."
            )

    @property
    def pieces(self) -> Pieces | None:
        size = self.ghost_batch_size or self.microbatch_size
        return Pieces(size, own_statistics=bool(self.ghost_batch_size)) if size else None

    @property
    def federated(self) -> FederationSpec:
        assert self.federation is not None, "only `federate` reads it, and refuses a config that lacks it"
        return self.federation


@dataclass(frozen=True)
class MonitorSpec:
    label: str | None
    every: Count | None


@dataclass(frozen=True)
class ReadoutSpec:
    """Without `features`, the encoder keeps its own pooling."""

    features: Count | None = None
    scans: Annotated[int, Range(f"at least {FEWEST_READOUT_SCANS}", lambda x: x >= FEWEST_READOUT_SCANS)] = (
        20_000
    )
    shrinkage: Positive = 0.3
    viewed: Share = 1.0
    """The share of those scans of which it sees a view too."""
    largest_size: Size | None = None
    """A start that takes any size gets scans at no more than this height and width."""


@dataclass(frozen=True, kw_only=True)
class PretrainingSpec(TrainingSpec):
    command = "pretrain"
    objective: Annotated[Objective, Unchecked]  # `read_spec` parses these by the method
    pairs: Annotated[PairRule, Unchecked]
    views: Views
    embedding_crop: TwoShares | None
    """None keeps the preprocessing of `start_from`, whatever the size of the views."""
    monitor: MonitorSpec
    trainable: Trainable = field(default_factory=Trainable)
    readout: ReadoutSpec = field(default_factory=ReadoutSpec)
    cache: OptionalText = ""

    def check(self) -> None:
        super().check()
        if not self.start_from and (self.trainable.freezes or self.embedding_crop is None):
            needs = (
                "trainable keeps weights" if self.trainable.freezes else "embedding_crop=None keeps the size"
            )
            raise InputError(
                f"config.{needs} of a starting encoder, so it needs config.start_from. To train from "
                "scratch, use a config such as simclr_me."
            )


@dataclass(frozen=True, kw_only=True)
class VesselSpec(TrainingSpec):
    command = "train"
    objective: UNet
    views: Views
    sampler: Annotated[dict[str, Any], Keys(UNet.sampler_keys)]
    start_from: None = not_a_key()


@dataclass(frozen=True, kw_only=True)
class OutlineSpec(TrainingSpec):
    """What `layer_surfaces` and `segmentation` share."""

    command = "train"
    names_key: ClassVar[str]
    objective: dict[str, Any]
    views: ColumnViews
    optimizer: DecoderOptimizer
    trainable: TrainableBackbone
    sampler: Annotated[dict[str, Any], Keys(Segmentation.sampler_keys)]
    label_count: Count | None
    validation_scans: Count

    @property
    def loss_weight(self) -> float:
        return next(iter(self.objective.values()), 1.0)

    def check(self) -> None:
        super().check()
        if self.trainable.freezes and not self.start_from:
            raise InputError("config.trainable keeps weights of a backbone, so it needs config.start_from.")
        names = getattr(self, self.names_key) or ()
        # Names become the headers of labels, where case and punctuation are lost.
        if len({column_name(name) for name in names} - {""}) < len(names):
            raise InputError(
                f"config.{self.names_key} must be names that differ in letters or digits, not {names!r}."
            )
        if self.names_key == "classes" and names and column_name(names[0]) in ("background", "bg"):
            raise InputError(
                "config.classes names the values 1, 2, ... Leave out the background, which is 0."
            )


@dataclass(frozen=True, kw_only=True)
class SurfacesSpec(OutlineSpec):
    names_key = "surfaces"
    surfaces: tuple[str, ...] | None
    objective: Annotated[dict[str, Any], Keys({"distance_weight": NonNegative})]


@dataclass(frozen=True, kw_only=True)
class MasksSpec(OutlineSpec):
    names_key = "classes"
    classes: tuple[str, ...] | None
    ignore_index: Annotated[int, Range("from 1 to 255", lambda x: 1 <= x < 256)] | None
    objective: Annotated[dict[str, Any], Keys({"dice_weight": NonNegative})]


@dataclass(frozen=True)
class FromScratch:
    size: Size
    embedding_crop: TwoShares


@dataclass(frozen=True, kw_only=True)
class SupervisedSpec(TrainingSpec):
    command = "train"
    task: Task
    label_count: TwoOrMore | None
    validation_share: BelowOne
    positive_weight: Positive
    sampler: Annotated[dict[str, Any], Keys(Supervised.sampler_keys)]
    views: Annotated[dict[str, Any], Keys(WEAK_VIEW_KEYS)]
    from_scratch: FromScratch
    input_size: Size | None
    patience: Count | None = None


@dataclass(frozen=True)
class StudySection:
    grades: tuple[str | int | float, ...] | None
    seeds: Count
    resamples: Count
    margin: BelowOne
    clinical_label: OptionalText = ""


@dataclass(frozen=True, kw_only=True)
class StudySpec(SupervisedSpec):
    """Its models train for `rounds` of `federation.local_epochs`, and validate after each."""

    command = "federate"
    study: StudySection
    allow_overlap: bool
    shared_ids: SharedIds = "unknown"
    steps: None = not_a_key()
    epochs: None = not_a_key()
    patience: None = not_a_key()
    validate_every: None = not_a_key()
    log_every: int = not_a_key(1)

    def check(self) -> None:
        self._check_pieces()
        if self.federation and (self.federation.local_steps or not self.federation.local_epochs):
            raise InputError(
                "A study gives every model equal epochs, so it needs config.federation.local_epochs."
            )
        if self.label_count or self.validation_share:
            raise InputError(
                "A study learns from all labels, so leave config.label_count and validation_share unset."
            )
