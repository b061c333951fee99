"""What a run's `config.json` says, as a typed record. A field that a kind of run lacks is None or empty."""

import json
import math
from typing import Any, Literal

from pydantic import BaseModel

from octjax.storage.task import Task

FORMAT_VERSION = 2
ANY_CONFIG = "*"

Section = dict[str, Any]
"""A section of the config, whose keys its spec declares."""
Defaults = dict[str, dict[str, Any]]
"""The values of a bundled config, by its name (or `ANY_CONFIG`) and then by dotted key."""


class RecordedStore(BaseModel):
    fingerprint: str
    cohort: str
    simulated: bool
    changes: int
    """The length of its history."""


class Computed(BaseModel):
    """What was chosen for the processor. If `variants` is None, the choice is not known."""

    backend: str
    precision: str
    variants: tuple[str, ...] | None


class ConsortiumJob(BaseModel):
    job: str
    lineage: dict[str, list[str]]
    """This job and those that its starting weights came from, each with its sites."""
    unknown_past: bool
    masked: bool = False
    """Whether all its sums were masked."""
    checked_keys: list[str] = []
    """The sites that were given the others' fingerprints."""


class RunRecord(BaseModel):
    kind: Literal["pretraining", "supervised", "segmentation", "study", "evaluation", "validation"]
    method: str | None = None
    seed: int = 0
    versions: dict[str, str]
    store: RecordedStore
    supplied: dict[str, list[str]]
    """The settings and code of a user's own objective or pairing rule."""
    bundled_defaults: Defaults = {}
    """What the bundled config held when the run began, before any change by its user."""

    # Training
    steps: int | None = None
    batch_size: int | None = None
    encoder: Section = {}
    start_from: str | None = None
    start_path: str = ""
    start_digest: str | None = None
    computed: Computed | None = None
    variants: tuple[str, ...] | None = None
    pairs: Section | None = None
    trainable: Section | None = None
    readout: Section | None = None
    task: Task | None = None

    # Federation
    rounds: int | None = None
    federation: Section = {}
    sites_scans_steps: list[tuple[str, int, int]] = []
    guarantee: Section | None = None
    study: Section = {}
    consortium: ConsortiumJob | None = None

    # Evaluation and validation
    tasks: dict[str, Task] = {}
    encoders: dict[str, dict[int, str | None]] = {}
    """The source of each encoder, by its name and its number under that name."""
    relative_paths: dict[str, str] = {}
    probe: str = ""
    probes: dict[str, Section] = {}
    subsets: Section = {}
    views: Section = {}
    resamples: int | None = None
    pooling: str | None = None


def as_recorded(value: Any) -> Any:
    """Returns a value as it is read back from `config.json`."""
    return json.loads(json.dumps(_without_infinity(value), default=str))


def _without_infinity(value: Any) -> Any:
    """JSON has no infinity; in a config, None means the same."""
    if isinstance(value, dict):
        return {key: _without_infinity(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and math.isinf(value) else value
