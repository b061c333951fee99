"""The spec of an evaluation, with its label subsets and its probes. `docs/reference.md` explains each key."""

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
from octjax.errors import InputError
from octjax.storage.overlap import SharedIds
from octjax.storage.task import Task
from octjax.training.config.parsing import Keys
from octjax.training.config.specs import WEAK_VIEW_KEYS, Spec

Sizes = Annotated[
    tuple[int, ...], Range("numbers of labels, each at least 2", lambda x: all(n >= 2 for n in x))
]
Folds = Annotated[int, Range("0, or at least 2", lambda x: x == 0 or x >= 2)]
Penalties = Annotated[tuple[float, ...], each("one or more numbers, 0 or more", lambda x: 0 <= x < math.inf)]


@dataclass(frozen=True)
class Sampling:
    """A config's `subsets`."""

    sizes: Sizes | None  # None is Holland et al.'s ladder up to `max_size`, and () is all labels
    max_size: TwoOrMore
    seeds: Count
    folds: Folds  # 0 keeps the store's train and val; otherwise they are pooled and dealt into folds
    validation_share: BelowOne  # above 0, a size is a budget, and this share of it is spent on validation


@dataclass(frozen=True)
class Settings:
    """How probes are fitted: by AdamW, for `steps` or `epochs`, keeping what does best on validation."""

    standardise: bool  # also divides the weights' learning rate by √features
    ridge: bool  # regression is solved exactly, not by gradient descent through a tanh
    learning_rate: Positive
    weight_decay: NonNegative
    penalties: Penalties  # each adds λ‖w‖²/2 to the mean loss; validation chooses among them
    positive_weight: Positive
    batch_size: TwoOrMore
    steps: Natural | None
    epochs: Natural | None
    warmup: Fraction
    cosine: bool
    validate_every: Count | None  # in steps; None keeps the last step
    validate_epochs: tuple[tuple[int, int], ...]  # (from this step on, every so many epochs)
    patience: Count | None  # steps without gain on validation


@dataclass(frozen=True, kw_only=True)
class EvaluationSpec(Spec):
    command = "evaluate"
    tasks: dict[str, Task]
    only: tuple[str, ...] | None
    resamples: Count
    allow_overlap: bool
    synthesis_days: Positive | None
    subsets: Sampling
    views: Annotated[dict[str, Any], Keys(WEAK_VIEW_KEYS | {"count": Natural})]
    probe: str
    probes: dict[str, Settings]
    outcome: Task | None = None
    shared_ids: SharedIds = "unknown"
    baseline: OptionalText = ""
    with_starts: bool | None = None
    precision: str = "float32"
    cache: OptionalText = ""

    def check(self) -> None:
        local_path(self.cache)  # refuses an address
        for name, probe in self.probes.items():
            if probe.steps is None and probe.epochs is None:
                raise InputError(f"Set config.probes.{name}.steps or config.probes.{name}.epochs.")
        if self.probe not in self.probes:
            raise InputError(f"config.probe is one of {', '.join(self.probes)}, not {self.probe!r}.")
