"""All that follows an encoder on the way to a prediction, and the file in which a run keeps it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from octjax.common.hosts import leader_only
from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.files import read_models
from octjax.inference.labels import Head as Head
from octjax.inference.labels import Probe as Probe
from octjax.inference.labels import synthesise as synthesise
from octjax.inference.model import preparation as preparation
from octjax.metrics import Score
from octjax.networks.pretrained.tensor_files import write_tensors
from octjax.storage.task import Task
from octjax.targets.kinds import target_class
from octjax.training.tasks.reference import Features as Features
from octjax.training.tasks.reference import FeatureStatistics, Inside

FILE = "predictors.safetensors"


@dataclass(frozen=True, eq=False)
class Predictor:
    """Runs store these fields by name."""

    encoder: str
    """The encoder's name in the run."""
    source: str | None
    """Where the encoder is; None for the run's own."""
    digest: str | None
    """The digest of the encoder that the head was fitted to."""
    synthesis_days: float | None
    name: str
    task: Task
    head: Head
    preparation: dict[str, Any]
    """The keywords of `prepare` that make new scans like those that it learnt from."""
    surfaces: int
    """The number of layer surfaces in the scans that it learnt from."""
    statistics: FeatureStatistics | None = None
    """Of the features that the head was fitted to. Runs of earlier releases lack these, and `inside`."""
    inside: Inside | None = None

    @property
    def score(self) -> Score:
        """Its main metric on the validation scans."""
        return target_class(self.task.kind).metrics[0].score(self.head.validation)

    def columns(self, features: Features, horizons: Sequence[float] = ()) -> dict[str, np.ndarray]:
        target, outputs = target_class(self.task.kind)(self.task), self.head.probe(features)
        columns = target.columns(outputs, self.head.calibration, self.preparation["size"], self.surfaces)
        return columns | (target.columns_at(outputs, self.head.calibration, horizons) if horizons else {})


def digest(encoder: Encoder) -> str:
    """Returns a fingerprint that is the same on a GPU and a CPU, though their precisions differ."""
    return replace(encoder, network=encoder.network.clone(dtype=jnp.float32)).fingerprint


_ARRAYS = {
    "weights": ("head", "probe"),
    "bias": ("head", "probe"),
    "mean": ("statistics",),
    "std": ("statistics",),
}
"""Where each array lies among a predictor's fields."""


def pack(predictor: Predictor, prefix: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns a predictor's arrays, named with the prefix, and the rest of it ready for JSON."""
    arrays, fields = {}, asdict(predictor)
    for name, path in _ARRAYS.items():
        if (owner := reduce(getitem, path, fields)) is not None:
            arrays[f"{prefix}/{name}"] = np.ascontiguousarray(owner.pop(name))
    return arrays, fields


def as_predictor(model: Any) -> Predictor:
    inside = model.internal and Inside(**model.internal.model_dump(exclude_unset=True))
    origin = model.name, model.source, model.digest, model.synthesis_days, model.task_name
    return Predictor(
        *origin, model.task, model.head, model.preparation, model.surfaces, model.statistics, inside
    )


@leader_only
def save_predictors(predictors: Sequence[Predictor], folder: Path) -> None:
    packed = [pack(predictor, str(number)) for number, predictor in enumerate(predictors)]
    arrays = {name: array for named, _ in packed for name, array in named.items()}
    metadata = {"octjax": json.dumps([fields for _, fields in packed])}
    write_tensors(folder / FILE, arrays, metadata)


def read_predictors(folder: Path) -> list[Predictor]:
    if not (folder / FILE).exists():
        raise InputError(f"{folder} has nothing that predicts. Give a run of `train` or `evaluate`.")
    return list(map(as_predictor, read_models(folder / FILE)))
