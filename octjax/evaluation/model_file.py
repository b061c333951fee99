"""Fitted models in one safetensors file, which needs no run and no network. It names no patient and no path.

`encoder0/…` are an encoder's weights, and `task0/…` a head with the statistics of its training features. The
metadata holds the architectures, the preprocessing, and each task's classes, calibration and threshold.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from octjax import __version__
from octjax.errors import InputError
from octjax.evaluation.scoring.chance import caution_of
from octjax.inference.encoder import Encoder
from octjax.inference.files import read_models
from octjax.inference.model import Provenance
from octjax.inference.weights_file import MODEL_METADATA_KEY, encoder_metadata
from octjax.networks.pretrained.tensor_files import (
    checksum,
    read_metadata,
    write_tensors,
)
from octjax.storage.run import Run
from octjax.storage.task import Task
from octjax.targets.base import Target
from octjax.targets.kinds import target_class
from octjax.training.tasks.predictor import Features, Predictor, as_predictor, pack, synthesise
from octjax.training.tasks.reference import Inside

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Model:
    """All that predicts one task from a scan."""

    encoder: Encoder
    predictor: Predictor
    provenance: Provenance
    runs: tuple[Run, ...] = ()
    """The runs that list whom it learnt from. A model from a file has none."""

    @property
    def target(self) -> Target:
        return target_class(self.predictor.task.kind)(self.predictor.task)

    @property
    def inside(self) -> Inside:
        """Its results where it was made. Runs of earlier releases kept only the main metric on validation."""
        head = self.predictor.head
        value = head.validation if np.isfinite(head.validation) else None
        scores = {self.target.metrics[0].name: {"value": value, "low": None, "high": None}}
        return self.predictor.inside or Inside(
            "validation", head.counts["validation_scans"], None, [], scores
        )

    @property
    def caution(self) -> str:
        """Any warning that it may be no better than chance."""
        return caution_of(self.target, self.predictor.head.calibration, self.inside)

    @property
    def fingerprint(self) -> str:
        """A digest of the encoder and the head, which is the same from a run and from its model file."""
        arrays, fields = pack(self.predictor, "")
        text = json.dumps([fields[name] for name in ("digest", "synthesis_days", "task", "head")])
        return checksum(arrays, text)[:32]

    def task_in(self, label: str) -> Task:
        """Returns its task, read from the column `label` if one is given."""
        if label in ("", self.predictor.name):
            return self.predictor.task
        own, given = self.predictor.task, Task.parse(label)
        if own.is_forecast and given.is_forecast and given.window_days == own.window_days:
            codes = {name: getattr(given, name) for name in ("positive", "negative", "competing_status")}
            if given.horizons_days in (None, own.horizons_days):
                return replace(own, label=given.label, **codes)
        if "=" in label or "@" in label:
            raise InputError(
                f"The model's task, {self.predictor.name}, is fixed, so --label takes a column's name alone, "
                f"unlike {label}. Match that column's classes to the model's with --rename-class THEIRS=OURS."
            )
        return replace(self.predictor.task, label=label)

    def inputs(self, features: Features) -> Features:
        """Returns what the head takes, given the encoder's features."""
        return synthesise(self.encoder, features, self.predictor.synthesis_days)

    def describe(self) -> dict[str, Any]:
        """Returns what a report or a model card says of it."""
        predictor = self.predictor
        decisions = self.target.decisions(predictor.head.calibration)
        return {
            "name": predictor.encoder,
            "task": predictor.name,
            "network": repr(self.encoder).removeprefix("Encoder(").removesuffix(")"),
            "from_file": not self.runs,
            "threshold": decisions["threshold"],
            "threshold_rule": decisions["rule"],
            "caution": self.caution,
            **asdict(self.provenance),
            **predictor.head.counts,
        }


def write_model_file(models: Sequence[Model], path: Path) -> None:
    encoders = list(dict.fromkeys(model.encoder for model in models))
    tensors: dict[str, np.ndarray] = {}
    tasks = []
    for number, encoder in enumerate(encoders):
        tensors |= flatten_dict({f"encoder{number}": jax.device_get(encoder.variables)}, sep="/")
    for number, model in enumerate(models):
        arrays, fields = pack(replace(model.predictor, source=None), f"task{number}")
        tensors |= arrays
        place = encoders.index(model.encoder)
        tasks.append({"encoder": place, "predictor": fields, "provenance": asdict(model.provenance)})
    versions = {"format_version": FORMAT_VERSION, "octjax_version": __version__}
    # An encoder's `source` copies parts of its makers' config, which only an export for PyTorch needs.
    described = [encoder_metadata(replace(encoder, source=None)) for encoder in encoders]
    text = json.dumps(versions | {"encoders": described, "tasks": tasks})
    write_tensors(path, tensors, {MODEL_METADATA_KEY: text})


def is_model_file(path: Path) -> bool:
    return MODEL_METADATA_KEY in read_metadata(path)


def as_earlier(model: Any) -> Model:
    return Model(model.encoder, as_predictor(model), model.provenance, model.runs)


def read_model_file(path: Path, precision: str) -> list[Model]:
    return list(map(as_earlier, read_models(path, precision)))
