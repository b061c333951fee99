"""A job: a config as JSON, and any weights. It can name no file, no repository and no code."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
import safetensors.numpy
from flax.serialization import msgpack_restore, msgpack_serialize
from ml_collections import ConfigDict
from pydantic import StringConstraints, ValidationError

from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.federation.core.messages import Refusal, typed
from octjax.federation.core.summing import is_masked
from octjax.federation.core.totals import fit_task
from octjax.inference.files import PREDICTORS, read_models
from octjax.inference.load import load_encoder
from octjax.inference.model import Model
from octjax.networks.pretrained.tensor_files import split_header
from octjax.privacy.budget import Budget
from octjax.storage.differences import FREE_TO_CHANGE
from octjax.storage.migrations.job import keys_of_format_1, upgrade_config
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.config.reading import read_spec
from octjax.training.config.specs import TrainingSpec
from octjax.training.tasks.base import Needs, Terms, TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.planning import task_class
from octjax.training.tasks.private_checks import name_the_classes
from octjax.training.tasks.private_sums import plan_budget

JOB_FILE = "job.msgpack"
FETCHED = (Run.ENCODER, PREDICTORS, Run.METRICS, Run.TRAINED_ON, Run.RESULTS, Run.RECORD)
"""The files that go to the organiser. The checkpoints stay with the coordinator."""
TEST = "test"
Kind = Literal["pretraining", "supervised", "segmentation", "test"]
Name = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]


@dataclass(frozen=True)
class Job:
    """The coordinator's kit stores these fields by name."""

    title: str
    """The name of the organiser's workdir. Another title makes another job of the same config."""
    sites: list[str]
    config: dict[str, Any] = field(default_factory=dict)
    """It is empty if the job tests a model."""
    label: str = ""
    lineage: dict[Name, list[str]] = field(default_factory=dict)
    """The earlier jobs that the weights come from, each with its sites."""
    unknown_past: bool = False
    """Whether the weights also learnt from scans outside those jobs."""
    quorum: int = 1
    timeout: float = 3_600.0
    allow_missing_classes: bool = False
    weights: bytes = field(default=b"", repr=False)
    """A safetensors file: the encoder to start from, or the model to test."""
    reduction: bytes = field(default=b"", repr=False)
    """Another, with what the organiser has fitted to public scans for `private_head`."""
    public: bytes = field(default=b"", repr=False)
    """Of a private job, short digests of the scans that it takes to be public, with spaces between them."""

    def check(self) -> "Job":
        """Returns the job, unless a consortium cannot run it."""
        if not 1 <= self.quorum <= len(self.sites):
            raise Refusal(f"The quorum must be from 1 to the {len(self.sites)} sites, not {self.quorum}.")
        if not 0 < self.timeout < math.inf:
            raise Refusal(f"The timeout must be some seconds above 0, not {self.timeout}.")
        if not self.config:
            return self
        unfit = {
            "a study compares with training on pooled scans": self.kind == "study",
            "its sites are real, so config.federation.partition must be site": self.spec.federated.partition
            != "site",
            "config.federation.min_patients is for simulated sites": self.spec.federated.min_patients,
            "config.profile traces the process that trains": self.spec.profile,
        }
        if reason := next((reason for reason, holds in unfit.items() if holds), "") or self.needs.pooled:
            raise Refusal(f"A consortium cannot run this config: {reason}.")
        is_masked(self.spec.federated, len(self.sites))  # which may refuse
        if self.spec.sums_gradients:
            self._check_private()
        return self

    def _check_private(self) -> None:
        label = self.needs.label
        assert label is not None
        named, advice = (label.positive and label.negative) or label.classes, name_the_classes(label.label)
        if not self.budget:
            reason = "Real sites send sums of gradients only with noise. Set config.privacy.epsilon."
        elif self.quorum < len(self.sites):
            reason = "Every site adds a share of the noise, so leave out --quorum."
        elif set(self.sites) & set(chain(*self.lineage.values())):
            reason = (
                "The weights to start from were learnt at these sites, and ε would not cover what they keep "
                "of the patients. Start from a public encoder."
            )
        elif not (named or label.is_forecast or self._continuous):
            reason = (
                f"The sites of a private job do not say which values they have. {advice} "
                "For a measurement, pass --config.task.kind=regression."
            )
        else:
            return
        raise Refusal(reason, "not-private")

    @property
    def _continuous(self) -> bool:
        return bool((label := self.needs.label) and label.kind in ("regression", "layers"))

    @cached_property
    def budget(self) -> Budget | None:
        """Each site works it out from the config, so no coordinator can ask for less noise."""
        if not (self.config and self.spec.is_private):
            return None
        return plan_budget(self.spec, self._continuous, len(self.sites) if self.masked else 1)

    @property
    def kind(self) -> str:
        return self.spec.kind if self.config else TEST

    @property
    def masked(self) -> bool:
        return bool(self.config) and is_masked(self.spec.federated, len(self.sites))

    @cached_property
    def name(self) -> str:
        """A digest of all that decides the result, so the same command finds the same job."""
        config = {key: x for key, x in self.config.items() if key not in FREE_TO_CHANGE}
        header, tensors = split_header(self.weights) if self.weights else ({}, b"")
        decisive = [self.title, self.sites, keys_of_format_1(config), self.label, [header, digest(tensors)]]
        decisive += [digest(self.reduction)] if self.reduction else []
        return digest(json.dumps(decisive, sort_keys=True).encode())[:16]

    @cached_property
    def spec(self) -> TrainingSpec:
        """Parses the config as any other, which refuses unknown keys, methods and networks."""
        if self.config.get("start_from") or self.config.get("custom"):
            raise Refusal(
                "A job cannot set start_from or custom. Starting weights travel with the job itself."
            )
        if self.config.get("privacy", {}).get("public_data"):
            raise Refusal("A job cannot set privacy.public_data. What is fitted to it travels with the job.")
        # The weights are no file of the receiver's, but some configs insist on having a start.
        config = upgrade_config(self.config) | ({"start_from": "job"} if self.weights else {})
        try:
            return read_spec(ConfigDict(config), "federate")
        except InputError as error:
            raise Refusal(str(error), error.code) from None

    @property
    def task_class(self) -> type[TrainingTask]:
        return task_class(self.spec)

    @property
    def needs(self) -> Needs:
        return self.task_class.needs(self.spec, self.label)

    def task(self, terms: Terms, folder: Path, store: Store | None = None) -> TrainingTask:
        """Returns the agreed task, on a site's store or, for the coordinator, on none."""
        encoder = load_encoder(self._file(folder), precision=self.spec.precision) if self.weights else None
        reduction = safetensors.numpy.load(self.reduction) if self.reduction else None
        initial = InitialWeights(encoder, None, encoder.origin if encoder else None, reduction)
        task = self.task_class.build(self.spec, terms, initial, store, self.label)
        return task if terms.sums is None else fit_task(task, terms.sums)

    def check_other_scans(self, store: Store) -> None:
        """Refuses a private job whose start or reduction has learnt from this site's patients."""
        if self.public and short_digests(store.scans[store.scans["split"] != "test"]) & {
            *self.public.split()
        }:
            raise Refusal(
                "some of its scans are among those of config.start_from or privacy.public_data, so ε would "
                "not cover them. Use other, public scans",
                "not-private",
            )

    def model(self, folder: Path) -> Model:
        """Returns the model to test."""
        return read_models(self._file(folder), "float32")[0]

    @cached_property
    def as_json(self) -> bytes:
        """The job for people to read, with a digest in place of its weights."""
        files = {"weights": None} | {
            name: digest(content) for name, content in self._files.items() if content
        }
        return json.dumps({"name": self.name, **self._values, **files}, indent=2).encode()

    def to_bytes(self) -> bytes:
        return msgpack_serialize({"json": json.dumps(self._values), **self._files})

    @property
    def _files(self) -> dict[str, bytes]:
        optional = {"reduction": self.reduction, "public": self.public}
        return {"weights": self.weights} | {name: content for name, content in optional.items() if content}

    @property
    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if not isinstance(value, bytes)}

    @classmethod
    def from_bytes(cls, content: bytes) -> "Job":
        parts: Any = msgpack_restore(content)
        values = json.loads(parts.pop("json")) | parts
        if extra := values.keys() - {item.name for item in fields(cls)}:
            raise Refusal(f"A job holds a config and weights, and nothing else. This one has {min(extra)!r}.")
        try:
            return typed(cls, values).check()
        except ValidationError as error:
            fault = error.errors()[0]
            raise Refusal(f"A job's {fault['loc'][1]} cannot be read: {fault['msg']}.") from None

    def _file(self, folder: Path) -> Path:
        if not (path := folder / "weights.safetensors").exists():
            write_whole(path, self.weights)
        return path


def short_digests(scans: pd.DataFrame) -> set[bytes]:
    hashes = scans.reindex(columns=["source_hash", "pixel_hash"]).stack().dropna()
    return {text[:16].encode() for text in hashes}


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
