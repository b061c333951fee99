"""A job: a config as JSON, and any weights. It can name no file, no repository and no code."""

import json
import math
import re
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, get_origin

from flax.serialization import msgpack_restore, msgpack_serialize
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.federation.network.wire import Refusal, digest
from octjax.storage.differences import FREE_TO_CHANGE
from octjax.storage.run import Run
from octjax.storage.task import FOLLOW_UP_KEYS
from octjax.training.config.parsing import hints_of
from octjax.training.config.reading import read_spec
from octjax.training.config.specs import (
    MasksSpec,
    OutlineSpec,
    PretrainingSpec,
    StudySpec,
    SupervisedSpec,
    TrainingSpec,
)
from octjax.training.tasks import predictor

JOB_FILE = "job.msgpack"
FETCHED = (Run.ENCODER, predictor.FILE, Run.METRICS, Run.TRAINED_ON, Run.RESULTS, Run.RECORD)
"""The files that go to the organiser. The checkpoints stay with the coordinator."""
TEST = "test"
KINDS = ("pretraining", "supervised", "segmentation", TEST)
_NAME = r"[0-9a-f]{16}"

_LATER_KEYS: tuple[tuple[str, Any], ...]
_LATER_KEYS = ("ghost_batch_size", None), ("readout.viewed", 1.0), ("readout.largest_size", None)
_LATER_KEYS += tuple((f"task.{key}", None) for key in FOLLOW_UP_KEYS)
"""A stored job that lacks these keys has these values, and keeps its name."""


@dataclass(frozen=True)
class Job:
    title: str
    """The name of the organiser's workdir. Another title makes another job of the same config."""
    sites: list[str]
    config: dict[str, Any] = field(default_factory=dict)
    """It is empty if the job tests a model."""
    label: str = ""
    lineage: dict[str, list[str]] = field(default_factory=dict)
    """The earlier jobs that the weights come from, each with its sites."""
    unknown_past: bool = False
    """Whether the weights also learnt from scans outside those jobs."""
    quorum: int = 1
    timeout: float = 3_600.0
    allow_missing_classes: bool = False
    weights: bytes = field(default=b"", repr=False)
    """A safetensors file: the encoder to start from, or the model to test."""

    def __post_init__(self) -> None:
        for name, hint in hints_of(Job).items():
            if not isinstance(
                getattr(self, name), int | float if hint is float else get_origin(hint) or hint
            ):
                raise Refusal(f"A job's {name} cannot be a {type(getattr(self, name)).__name__}.")
        if not all(re.fullmatch(_NAME, name) and isinstance(x, list) for name, x in self.lineage.items()):
            raise Refusal("A job's lineage must list earlier jobs.")
        if not 1 <= self.quorum <= len(self.sites):
            raise Refusal(f"The quorum must be from 1 to the {len(self.sites)} sites, not {self.quorum}.")
        if not 0 < self.timeout < math.inf:
            raise Refusal(f"The timeout must be some seconds above 0, not {self.timeout}.")
        if self.config:
            self.spec()

    @property
    def kind(self) -> str:
        return self.spec().kind if self.config else TEST

    @cached_property
    def name(self) -> str:
        """A digest of all that decides the result, so the same command finds the same job."""
        config = {key: x for key, x in self.config.items() if key not in FREE_TO_CHANGE}
        # The header of a safetensors file has its keys in another order each time.
        end = 8 + int.from_bytes(self.weights[:8], "little")
        weights = json.loads(self.weights[8:end] or "{}"), digest(self.weights[end:])
        keys = {key: x for key, x in flatten_dict(config, sep=".").items() if (key, x) not in _LATER_KEYS}
        decisive = [self.title, self.sites, keys, self.label, weights]
        return digest(json.dumps(decisive, sort_keys=True).encode())[:16]

    def spec(self) -> TrainingSpec:
        """Parses the config as any other, which refuses unknown keys, methods and networks."""
        if self.config.get("start_from") or self.config.get("custom"):
            raise Refusal(
                "A job cannot set start_from or custom. Starting weights travel with the job itself."
            )
        try:
            # The weights are no file of the receiver's, but some configs insist on having a start.
            spec = read_spec(
                ConfigDict(self.config | ({"start_from": "job"} if self.weights else {})), "federate"
            )
        except InputError as error:
            raise Refusal(str(error)) from None
        unfit = {
            "a study compares with training on pooled scans": isinstance(spec, StudySpec),
            "its sites are real, so config.federation.partition must be site": spec.federated.partition
            != "site",
            "label_count and validation_share draw from all sites' scans together": isinstance(
                spec, SupervisedSpec
            )
            and (spec.label_count or spec.validation_share),
            "label_count draws from all sites' scans together": isinstance(spec, OutlineSpec)
            and spec.label_count,
            "config.classes must name what all sites' masks hold": isinstance(spec, MasksSpec)
            and not spec.classes,
            "config.profile traces the process that trains": spec.profile,
            "only a supervised config takes --label": self.label and not isinstance(spec, SupervisedSpec),
        }
        if reasons := [reason for reason, holds in unfit.items() if holds]:
            raise Refusal(f"A consortium cannot run this config: {reasons[0]}.")
        return spec

    def monitored_label(self) -> str:
        return (isinstance(spec := self.spec(), PretrainingSpec) and spec.monitor.label) or ""

    def weights_file(self, folder: Path) -> Path:
        if not (path := folder / "weights.safetensors").exists():
            write_whole(path, self.weights)
        return path

    def as_json(self) -> str:
        """Returns the job for people to read, with a digest in place of its weights."""
        return json.dumps(
            {"name": self.name, **asdict(self), "weights": (self.weights and digest(self.weights)) or None},
            indent=2,
        )

    def to_bytes(self) -> bytes:
        values = {name: value for name, value in asdict(self).items() if name != "weights"}
        return msgpack_serialize({"json": json.dumps(values), "weights": self.weights})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Job":
        parts: Any = msgpack_restore(content)
        values = json.loads(parts["json"])
        known = {item.name for item in fields(cls)} - {"weights"}
        if extra := (parts.keys() - {"json", "weights"}) | (values.keys() - known):
            raise Refusal(f"A job holds a config and weights, and nothing else. This one has {min(extra)!r}.")
        return cls(**values, weights=parts["weights"])
