"""The spec of an evaluation, with its label subsets and its probes."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from octjax.common.files import local_path
from octjax.common.ranges import (
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    OptionalText,
    Positive,
    Range,
    TwoOrMore,
    each,
)
from octjax.errors import BadConfig
from octjax.storage.overlap import SharedIds
from octjax.storage.task import Task
from octjax.training.config.parsing import Keys
from octjax.training.config.specs import WEAK_VIEW_KEYS, Spec

Sizes = Annotated[
    tuple[int, ...], Range("numbers of labels, each at least 2", lambda x: all(n >= 2 for n in x))
]
Folds = Annotated[int, Range("0, or at least 2", lambda x: x == 0 or x >= 2)]
ViewCount = Annotated[Natural, "The cached views of each scan. With 0, probes take the scans as they are."]
Penalties = Annotated[tuple[float, ...], each("one or more numbers, 0 or more", lambda x: 0 <= x < math.inf)]


@dataclass(frozen=True)
class Sampling:
    """A config's `subsets`."""

    sizes: Sizes | None
    """The numbers of labels. `None` is seven from 20 to `max_size`, and `()` is all labels."""
    max_size: TwoOrMore
    """The largest of those seven."""
    seeds: Count
    """How many times the labels are drawn."""
    folds: Folds
    """The folds into which `train` and `val` are dealt together. 0 keeps them apart."""
    validation_share: BelowOne
    """Above 0, a size is the whole budget, and this share of it is spent on validation."""


@dataclass(frozen=True)
class Settings:
    """How probes are fitted: by AdamW, for `steps` or `epochs`, keeping what does best on validation."""

    standardise: bool
    """Whether features are standardised, which also divides the weights' learning rate by √features."""
    ridge: bool
    """Whether regression is solved exactly, and not by gradient descent through a tanh."""
    learning_rate: Positive
    """The rate at the end of the warm-up."""
    weight_decay: NonNegative
    """AdamW's decay of the weights."""
    penalties: Penalties
    """The L2 penalties that validation chooses from. Each adds λ‖w‖²/2 to the mean loss."""
    positive_weight: Positive
    """The weight of the positive class of two."""
    batch_size: TwoOrMore
    """The scans in a step."""
    steps: Natural | None
    """The length of a fit, unless it is `None`."""
    epochs: Natural | None
    """The length of a fit if `steps` is `None`."""
    warmup: Fraction
    """The share of the fit in which the rate rises."""
    cosine: bool
    """Whether the rate then falls along a cosine."""
    validate_every: Count | None
    """The steps between two validations. `None` keeps the last step."""
    validate_epochs: tuple[tuple[int, int], ...]
    """Later validations, as pairs of (from this step on, every so many epochs)."""
    patience: Count | None
    """The steps without gain on validation after which the fit stops."""
    small_cohort: Natural | None = None
    """With at most so many training and validation patients, the probe that has all labels is solved exactly
    on both together, and inner cross-validation takes the place of validation."""
    self_training: bool | None = None
    """Whether a probe of classes also learns from unlabelled training scans, if validation shows a gain."""
    balanced_decisions: bool | None = None
    """Whether the decisions of a probe of single scans allow for rare classes."""


@dataclass(frozen=True, kw_only=True)
class EvaluationSpec(Spec):
    command = "evaluate"
    tasks: dict[str, Task]
    """What to predict, by name. `--label` takes their place."""
    only: tuple[str, ...] | None
    """The names of the tasks to run; by default, all."""
    resamples: Count
    """The number of bootstrap resamples."""
    allow_overlap: bool
    """Overrides the check on leakage."""
    synthesis_days: Positive | None
    """Adds a TC-syn row, of features moved on by so many days, for each encoder that can forecast."""
    subsets: Sampling
    """The subsets of the labels that probes learn from."""
    views: Annotated[dict[str, Any], Keys(WEAK_VIEW_KEYS | {"count": ViewCount})]
    """The views of each scan that probes learn from."""
    probe: str
    """Which of the `probes` is fitted: `standard`, or the `paper`'s own."""
    probes: dict[str, Settings]
    """The ways to fit a probe, by name."""
    outcome: Task | None = None
    """The fields of a task that `conversion`'s tasks share, and that any `--label` with an `@` follows."""
    shared_ids: SharedIds = "unknown"
    """`unknown`, `same` or `different`: whether an id in two cohorts means one patient."""
    baseline: OptionalText = ""
    """The encoder that the others are set against; by default, the first."""
    with_starts: bool | None = None
    """Whether the encoder that a run started from is scored beside it. If unset, it is for `adapt`."""
    fewest_tested: Natural | None = None
    """With fewer labelled test patients, a store whose patients are mostly unlabelled is cross-validated."""
    precision: str = "float32"
    """The encoders' precision. Probes are always fitted in float32."""
    cache: OptionalText = ""
    """The folder for features; by default, ~/.cache/octjax/features."""

    def check(self) -> None:
        local_path(self.cache)  # refuses an address
        for name, probe in self.probes.items():
            if probe.steps is None and probe.epochs is None:
                raise BadConfig(f"Set config.probes.{name}.steps or config.probes.{name}.epochs.")
        if self.probe not in self.probes:
            raise BadConfig(f"config.probe is one of {', '.join(self.probes)}, not {self.probe!r}.")
