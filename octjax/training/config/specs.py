"""A frozen dataclass for each kind of run that trains."""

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
from octjax.errors import BadConfig
from octjax.runtime.sharding import Sharded
from octjax.storage.overlap import SharedIds
from octjax.storage.roles import column_name
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.segmentation import Masks, Segmentation, Surfaces, Vessels
from octjax.targets.segmentation.views import ColumnViews, Patches
from octjax.training.config.parsing import Keys, hints_of, parse
from octjax.training.objectives.base import Objective
from octjax.training.objectives.segmentation import Segmenting
from octjax.training.objectives.supervised import Supervised
from octjax.training.optimizer import DecoderOptimizer, Optimizer
from octjax.training.pieces import Pieces
from octjax.training.trainable import Trainable, TrainableBackbone

_FROM_THE_ENCODER = ("size", "centre_crop", "area", "aspect", "jitter_probability", "mean", "std")
_NOT_WEAK = (*_FROM_THE_ENCODER, "bend")  # traced surfaces cannot follow a bend
WEAK_VIEW_KEYS = {name: hint for name, hint in hints_of(Views).items() if name not in _NOT_WEAK}
Shares = Annotated[tuple[float, ...], each("one or more numbers above 0", lambda x: 0 < x < math.inf)]
DistanceWeight = Annotated[
    NonNegative, "The weight of the surfaces' error in rows, beside the cross-entropy."
]
DiceWeight = Annotated[NonNegative, "The weight of the masks' soft Dice loss, beside the cross-entropy."]
UNIT_KEYS = ("unit", "pooling", "slices_per_unit")
FEWEST_READOUT_SCANS = 100
"""Fewer span so few directions that a readout loses more than it gains."""


def not_a_key(value: Any = None) -> Any:
    """Marks a field that this kind of config does not have."""
    return field(default=value, init=False)


@dataclass(frozen=True, kw_only=True)
class Spec:
    command: ClassVar[str]
    kind: str
    """`pretraining`, `supervised`, `segmentation`, `study` or `evaluation`. It decides the valid keys."""
    method: str
    """The objective. `adapt` takes any. Otherwise, choose another config rather than change it."""
    seed: Natural
    """The seed of all that is drawn at random."""
    custom: dict[str, Any] = field(default_factory=dict)
    """Keys of your own. octjax only records them, so a run does not resume if they have changed."""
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
    """`resnet18`, `resnet34`, `resnet50`, `vit_small`, `vit_base` or `vit_large`; for CPUs, `resnet_small`,
    `resnet_tiny` or `vit_tiny`. Surfaces and masks take `outliner` and vessels `unet`, each also with
    `_small` or `_tiny`."""
    width: Count | None
    """The network's width. If unset, it is the architecture's own."""


@dataclass(frozen=True)
class FederationSpec:
    partition: Literal["site", "iid", "dirichlet"]
    """`site` is the store's column. `iid` and `dirichlet` make up sites A, B, … by patient, from `seed`."""
    shares: Shares
    """Each made-up site's share of each split's scans."""
    alpha: Positive
    """The lower it is, the more unevenly `dirichlet` deals the classes."""
    sites: tuple[str | int, ...] | None
    """Those that train, as `A,B` or `"['Leeds, UK']"`; by default, all. One name trains that site alone."""
    fraction: Share
    """The share of the sites that train, drawn anew for each round."""
    local_steps: Count | None
    """A site's steps in a round. If this and `local_epochs` are unset, the run's `epochs` are spread over the
    rounds, or its `steps` over the rounds and, by size, the sites."""
    local_epochs: Count | None
    """A site's epochs in a round."""
    keep_optimizer: bool
    """Whether a site's optimiser goes on from its last round."""
    send: Literal["last", "best"]
    """A site sends its `last` local epoch, or the `best` on its own validation scans."""
    result: Literal["last", "best"]
    """The run keeps its `last` round, or the `best` on all sites' validation scans."""
    algorithm: Literal["fedavg", "fedprox", "fedavgm", "fedadam", "fedbn"]
    """`fedavg` takes the sites' mean, and `fedprox` also pulls each site towards the global model. `fedavgm`
    and `fedadam` step with momentum or Adam. `fedbn` keeps norm layers at their site, but saves a mean."""
    weighting: Literal["size", "equal"]
    """Sites count by their `size` in training scans, or are `equal`."""
    mu: NonNegative
    """The weight of FedProx's pull towards the global model."""
    server_learning_rate: Positive | None
    """It scales the server's step. If unset, it is 1, and 0.01 for FedAdam."""
    server_momentum: BelowOne
    """The momentum of FedAvgM and FedAdam."""
    skew_label: OptionalText = ""
    """The label whose classes `dirichlet` deals unevenly; by default, the task's."""
    min_patients: Count | None = None
    """The fewest patients behind anything that a simulated site sends. None is 5, as at a real site."""
    secure_aggregation: bool | None = None
    """Whether the coordinator gets only masked sums. If unset, it does from three sites in a round."""


@dataclass(frozen=True)
class PrivacySpec:
    """Differential privacy for each patient, with all their eyes and visits as one unit."""

    epsilon: Annotated[float, Range("at least 0.01", lambda x: x >= 0.01)] | None = None
    """The most that the run may spend. The lower it is, the more noise is added. `None` adds none."""
    delta: Annotated[float, Range("from 1e-12 to 0.01", lambda x: 1e-12 <= x <= 0.01)] = 1e-5
    """The chance that ε does not hold. Keep it well below one over the number of patients."""
    public_data: OptionalText = ""
    """A store of other, public scans, for a private model's input check and `private_head`'s reduction."""
    components: Count = 48
    """How many of those scans' principal components `private_head` keeps."""
    clip_norm: Positive = 1.0
    """Each patient's mean gradient is scaled down to this norm."""
    sampling_rate: Share = 1.0
    """The chance that a patient takes part in a round."""
    scans_per_patient: Count | None = None
    """The most scans of one patient in a round that trains an encoder."""


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(Spec):
    """What all kinds of training share."""

    steps: Natural | None
    """The run's length, unless it is `None`."""
    epochs: Natural | None
    """The run's length if `steps` is `None`, which overriding `epochs` makes it."""
    batch_size: TwoOrMore
    """The pairs in a step, or the scans for `train`, over all devices, which must share them equally."""
    precision: str
    """`bfloat16`, `float32`, or `auto`, which is the first where the processor gains by it."""
    remat: bool
    """Saves memory, by computing each block's activations again for the backward pass."""
    profile: bool
    """Traces ten steps into the run's tensorboard/, as `--profile` does."""
    log_every: Count
    """The steps between two rows of the log."""
    checkpoint_every: Count
    """The steps between two checkpoints."""
    validate_every: Count | None
    """The steps between two scores on `val`. `train` keeps the step that scores best."""
    max_skipped_in_a_row: Count
    """So many steps in a row whose loss or gradient is not finite stop the run."""
    start_from: str | None
    """Any encoder, in place of random weights. Its channels and normalisation are kept."""
    encoder: EncoderSpec
    """The network, unless `start_from` brings one."""
    optimizer: Optimizer
    """How the weights are updated."""
    sampler: dict[str, Any]
    """How each batch is drawn."""
    variants: tuple[str, ...] | None = None
    """Other ways to compute the same results. `None` takes those timed to be faster, and `()` none."""
    microbatch_size: Count | None = None
    """Saves memory, by computing the same step in pieces of at most so many examples."""
    ghost_batch_size: TwoOrMore | None = None
    """Likewise where BatchNorm trains. It normalises each piece by itself, which changes the result."""
    sharding: Sharded = "optimizer"
    """What each device holds only a share of: the `optimizer`, the `weights` too, or `none`."""
    overlap_collectives: bool = True
    """Whether several GPUs compute while they communicate. Its effect has not been timed."""
    patience: int | None = not_a_key()
    rounds: Count = 1
    """The rounds of local training and averaging. `pretrain` and `train` ignore it."""
    federation: FederationSpec | None = None
    """How sites train together. `pretrain` and `train` ignore it."""
    privacy: PrivacySpec = field(default_factory=PrivacySpec)
    """With an `epsilon`, each of the `rounds` is one step on a noisy sum over patients, also for `train`."""

    def check(self) -> None:
        if self.steps is None and self.epochs is None:
            raise BadConfig("Set config.steps or config.epochs.")
        self._check_pieces()
        if self.is_private and self.kind != "supervised":
            raise BadConfig(
                "Only a label can be learnt privately. Pretraining's losses compare patients with each "
                "other, and its heads and a U-Net have BatchNorm layers that learn. Pretrain on public "
                "scans, and then use --config private_head, or --config supervised with a ViT.",
                "not-private",
            )

    def _check_pieces(self) -> None:
        if (ghost := self.ghost_batch_size) and self.microbatch_size not in (None, ghost):
            raise BadConfig("config.ghost_batch_size sets the pieces' size, so unset config.microbatch_size.")
        if ghost and self.batch_size % ghost:
            raise BadConfig(
                f"config.ghost_batch_size must divide config.batch_size, which is {self.batch_size}, "
                f"unlike {ghost}."
            )

    @property
    def is_private(self) -> bool:
        return self.privacy.epsilon not in (None, math.inf)

    @property
    def sums_gradients(self) -> bool:
        """Whether sites send sums of their patients' gradients, and not weights that they have trained."""
        return self.is_private or self.method == "private_head"

    @property
    def private_steps(self) -> int:
        return self.rounds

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
    """A linear probe of this label is logged, fitted and scored in four folds of `val`."""
    every: Count | None
    """The steps between two such probes; by default, `checkpoint_every`."""


@dataclass(frozen=True)
class ReadoutSpec:
    """Without `features`, the encoder keeps its own pooling."""

    features: Count | None = None
    """The number of features that it gives, or `None` for the encoder's own pooling."""
    scans: Annotated[int, Range(f"at least {FEWEST_READOUT_SCANS}", lambda x: x >= FEWEST_READOUT_SCANS)] = (
        20_000
    )
    """The most training scans that it is fitted to."""
    shrinkage: Positive = 0.3
    """The share of the eigenvalues' mean that is added to each, before the features are whitened."""
    viewed: Share = 1.0
    """The share of those scans of which it sees a view too."""
    largest_size: Size | None = None
    """A start that takes any size gets scans at no more than this height and width."""


@dataclass(frozen=True, kw_only=True)
class PretrainingSpec(TrainingSpec):
    command = "pretrain"
    objective: Annotated[Objective, Unchecked]  # `read_spec` parses these by the method
    """The settings of the method."""
    pairs: Annotated[PairRule, Unchecked]
    """Which scans count as partners."""
    views: Views
    """The random changes that make a view of a scan."""
    embedding_crop: TwoShares | None
    """The central shares of height and width that the finished encoder sees. With `None`, it takes scans as
    `start_from` does, whatever the size of the views."""
    monitor: MonitorSpec
    """A probe that follows the encoder as it trains."""
    trainable: Trainable = field(default_factory=Trainable)
    """Which weights of `start_from` train; by default, all."""
    readout: ReadoutSpec = field(default_factory=ReadoutSpec)
    """After training, it pools several depths of the encoder and whitens them."""
    cache: OptionalText = ""
    """The folder for the features that fitting a readout gives. Give `evaluate` the same."""

    def check(self) -> None:
        super().check()
        if not self.start_from and (self.trainable.freezes or self.embedding_crop is None):
            needs = (
                "trainable keeps weights" if self.trainable.freezes else "embedding_crop=None keeps the size"
            )
            raise BadConfig(
                f"config.{needs} of a starting encoder, so it needs config.start_from. To train from "
                "scratch, use a config such as simclr_me."
            )


@dataclass(frozen=True, kw_only=True)
class SegmentationSpec(TrainingSpec):
    """What `layer_surfaces` and `segmentation` share."""

    command = "train"
    names_key: ClassVar[str]
    objective: dict[str, Any]
    """The settings of the method."""
    views: dict[str, Any]  # `recipe` parses it
    """The random changes that make a view of a scan."""
    optimizer: DecoderOptimizer
    """How the weights are updated."""
    trainable: TrainableBackbone
    """Which weights of `start_from` train; by default, all."""
    sampler: Annotated[dict[str, Any], Keys(Segmenting.sampler_keys)]
    label_count: Count | None
    """If set, it learns from only so many of the segmented training scans."""
    validation_scans: Count | None
    """At most so many scans choose the best step. If unset, all do."""
    vessels: bool = not_a_key(False)

    @property
    def recipe(self) -> ColumnViews | Patches:
        return parse(Patches if self.vessels else ColumnViews, self.views, "views")

    def target(self, store: Store) -> Segmentation:
        """Returns the surfaces or classes that the config names, or else that the store has."""
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        _ = self.recipe  # Parsing refuses bad views.
        if self.trainable.freezes and not self.start_from:
            raise BadConfig("config.trainable keeps weights of a backbone, so it needs config.start_from.")
        names = getattr(self, self.names_key) or ()
        # Names become the headers of labels, where case and punctuation are lost.
        if len({column_name(name) for name in names} - {""}) < len(names):
            raise BadConfig(
                f"config.{self.names_key} must be names that differ in letters or digits, not {names!r}."
            )


@dataclass(frozen=True, kw_only=True)
class SurfacesSpec(SegmentationSpec):
    names_key = "surfaces"
    surfaces: tuple[str, ...] | None
    """The names of the surfaces, from the top down."""
    objective: Annotated[dict[str, Any], Keys({"distance_weight": DistanceWeight})]

    def target(self, store: Store) -> Segmentation:
        return Surfaces.declared(store, self.surfaces)


@dataclass(frozen=True, kw_only=True)
class MasksSpec(SegmentationSpec):
    names_key = "classes"
    classes: tuple[str, ...] | None
    """The names of the values 1, 2, ... The background is 0."""
    ignore_index: Annotated[int, Range("from 1 to 255", lambda x: 1 <= x < 256)] | None
    """Pixels of this value are neither learnt nor scored."""
    objective: Annotated[dict[str, Any], Keys({"dice_weight": DiceWeight})]
    vessels: bool = False
    """If true, all classes are learnt as one from turned patches, and `predict` writes probability maps."""

    def target(self, store: Store) -> Segmentation:
        return (Vessels if self.vessels else Masks).declared(store, self.classes, self.ignore_index)

    def check(self) -> None:
        super().check()
        if self.method != "segmentation":
            raise BadConfig(
                f"config.method must be segmentation for masks and vessels, not {self.method!r}. For "
                "surfaces, use --config layer_surfaces."
            )
        if self.classes and column_name(self.classes[0]) in ("background", "bg"):
            raise BadConfig("config.classes names the values 1, 2, ... Leave out the background, which is 0.")
        if self.vessels and len(self.classes or ()) != 1:
            raise BadConfig("config.vessels learns one class. For several, use --config segmentation.")


@dataclass(frozen=True)
class FromScratch:
    size: Size
    """The height and width at which the encoder takes scans."""
    embedding_crop: TwoShares
    """The central shares of height and width that it sees."""


@dataclass(frozen=True, kw_only=True)
class SupervisedSpec(TrainingSpec):
    command = "train"
    task: Task
    """What to predict. `--label` takes its place."""
    label_count: TwoOrMore | None
    """How many labelled scans to use; by default, all."""
    validation_share: BelowOne
    """Above 0, this share of `label_count` is spent on validation."""
    positive_weight: Positive
    """The weight of the positive class of two."""
    sampler: Annotated[dict[str, Any], Keys(Supervised.sampler_keys)]
    views: Annotated[dict[str, Any], Keys(WEAK_VIEW_KEYS)]
    """The random changes that make a view of a scan."""
    from_scratch: FromScratch
    """The input of a new encoder. One in `start_from` brings its own."""
    input_size: Size | None
    """A height and width in place of either's."""
    patience: Count | None = None
    """The steps without gain on validation after which the run stops. With `None`, it never does."""
    trainable: Trainable = field(default_factory=Trainable)
    """Which weights of `start_from` train; by default, all."""
    unit: Literal["scan", "visit", "eye", "patient"] = "scan"
    """What gets one answer. `--unit` takes its place, and `label_count` counts these."""
    pooling: Literal["attention", "max", "mean", "features"] = "attention"
    """How a unit's slices give that answer. `--pooling` takes its place."""
    slices_per_unit: TwoOrMore | None = None
    """How many of a step's scans come from one unit. By default, it is about the root of `batch_size`."""

    @property
    def slices(self) -> int:
        """The slices that a step draws from each unit."""
        if self.is_private and (given := self.privacy.scans_per_patient):
            return given
        sizes = range(1, math.isqrt(self.batch_size) + 1)
        return self.slices_per_unit or max(size for size in sizes if self.batch_size % size == 0)

    def _check_unit(self) -> None:
        if (
            self.unit != "scan"
            and not self.sums_gradients
            and (self.slices == 1 or self.batch_size % self.slices)
        ):
            raise BadConfig(
                f"config.batch_size counts scans, so it must be a multiple of the {max(self.slices, 2)} that "
                f"a step takes of each {self.unit}, unlike {self.batch_size}. Change it, or "
                "config.slices_per_unit."
            )

    def check(self) -> None:
        super().check()
        self._check_start()
        self._check_unit()
        if self.method == "private_head":
            self._check_head()
        if self.sums_gradients:
            self._check_private()

    def _check_head(self) -> None:
        if not self.start_from or self.trainable.freezes or self.input_size:
            raise BadConfig(
                "private_head takes a public encoder as it is. Give one as --config.start_from=ENCODER, and "
                "leave config.trainable and config.input_size unset."
            )
        if self.pooling == "features":
            raise BadConfig("private_head pools the slices' outputs. Use --pooling attention, max or mean.")

    def _check_start(self) -> None:
        if self.trainable.freezes and not self.start_from:
            raise BadConfig("config.trainable keeps weights of an encoder, so it needs config.start_from.")

    def _check_private(self) -> None:
        if self.privacy.public_data and not self.sums_gradients:
            raise BadConfig("Only a private run reads config.privacy.public_data, so leave it out.")
        rules, drawn = self.federated, "a patient's presence would change who else is drawn"
        chosen, stepped = "no ε is spent on choosing by validation", "each round is one step of all sites"
        for key, value, needed, why in (
            ("label_count", self.label_count, None, drawn),
            ("validation_share", self.validation_share, 0, drawn),
            ("federation.send", rules.send, "last", chosen),
            ("federation.result", rules.result, "last", chosen),
            ("federation.algorithm", rules.algorithm, "fedavg", stepped),
            ("federation.fraction", rules.fraction, 1, stepped),
        ):
            if value != needed:
                raise BadConfig(
                    f"config.{key}={value} cannot be private: {why}. Pass --config.{key}={needed}.",
                    "not-private",
                )


@dataclass(frozen=True)
class StudySection:
    grades: tuple[str | int | float, ...] | None
    """More than two classes in order, mildest first."""
    seeds: Count
    """The number of models of each kind."""
    resamples: Count
    """The number of bootstrap resamples."""
    margin: BelowOne
    """The difference in AUROC or kappa within which two models count as equivalent."""
    clinical_label: OptionalText = ""
    """The labels that local models learn from. If it is empty, all learn from `task.label`."""
    epsilons: (
        tuple[Annotated[float, Range("from 0.01 to 1,000", lambda x: 0.01 <= x <= 1_000)], ...] | None
    ) = ()
    """A private federated model is added for each ε, as in `1,3,8`."""


@dataclass(frozen=True, kw_only=True)
class StudySpec(SupervisedSpec):
    """Its models train for `rounds` of `federation.local_epochs`, and validate after each."""

    command = "federate"
    study: StudySection
    """What the study compares."""
    allow_overlap: bool
    """Overrides the check on leakage."""
    shared_ids: SharedIds = "unknown"
    """`unknown`, `same` or `different`: whether an id in two cohorts means one patient."""
    steps: None = not_a_key()
    epochs: None = not_a_key()
    patience: None = not_a_key()
    validate_every: None = not_a_key()
    log_every: int = not_a_key(1)

    def check(self) -> None:
        self._check_pieces()
        self._check_start()
        self._check_unit()
        if self.is_private:
            raise BadConfig(
                "A study also trains models without privacy, so it has no ε of its own. List those of its "
                "private models, as in --config.study.epsilons=1,3,8.",
                "not-private",
            )
        if self.sums_gradients:
            self._check_head()
        if self.sums_gradients or self.privacy.public_data:
            self._check_private()
        elif self.federation and (self.federation.local_steps or not self.federation.local_epochs):
            raise BadConfig(
                "A study gives every model equal epochs, so it needs config.federation.local_epochs."
            )
        if self.label_count or self.validation_share:
            raise BadConfig(
                "A study learns from all labels, so leave config.label_count and validation_share unset."
            )
