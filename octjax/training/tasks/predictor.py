"""All that follows an encoder on the way to a prediction, and the file in which a run keeps it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from octjax.common.hosts import leader_only
from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.metrics import Score
from octjax.networks.pretrained.tensor_files import read_tensors, write_tensors
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.base import Outputs
from octjax.targets.calibration import Calibration, Goal
from octjax.targets.kinds import Labels, target_class
from octjax.training.tasks.reference import Features as Features
from octjax.training.tasks.reference import FeatureStatistics, Inside
from octjax.training.tasks.subsets import Subset

FILE = "predictors.safetensors"


@dataclass(frozen=True, eq=False)
class Probe:
    weights: Float[np.ndarray, "features outputs"]
    bias: Float[np.ndarray, " outputs"]
    span: tuple[float, float] | None = None
    """If given, outputs pass through a tanh stretched over this range."""
    steps: int = 0
    """How many steps were taken before stopping."""

    def __call__(self, features: Float[np.ndarray, "scans features"]) -> Float[np.ndarray, "scans outputs"]:
        """Returns logits of classes, or measurements in their own unit."""
        outputs = features @ self.weights + self.bias
        if self.span is None:
            return outputs
        low, high = self.span
        return low + (high - low) * (np.tanh(outputs) + 1) / 2


@dataclass(frozen=True, eq=False)
class Head:
    """A fitted linear layer, with what validation made of it."""

    probe: Probe
    calibration: Calibration | None
    validation: float
    """The main metric on the validation scans."""
    labels: int
    counts: dict[str, int]

    @classmethod
    def fit(
        cls,
        probe: Probe,
        outputs: Outputs,
        labels: Labels,
        subset: Subset,
        store: Store,
        goal: Goal | None = None,
    ) -> "Head":
        """Calibrates and scores the probe, given its `outputs` for the subset's validation scans."""
        rows = subset.validation
        patients = store.scans["patient_id"].iloc[rows].to_numpy()
        calibration = labels.target.calibrate(labels.targets[rows], outputs, patients, goal)
        counts = {
            "train_scans": len(subset.train),
            "train_patients": store.scans["patient_id"].iloc[subset.train].nunique(),
            "validation_scans": len(rows),
        }
        return cls(probe, calibration, labels.score(rows, outputs).value, subset.labels, counts)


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


def preparation(store: Store) -> dict[str, Any]:
    """Returns the options that shaped the store's pixels, as a model's file holds them."""
    names = "size", "spacing_um", "pixel_range", "remove_white_borders"
    values = {name: getattr(store.recorded.options, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def synthesise(encoder: Encoder | None, features: Features, days: float | None) -> Features:
    """Returns TC-syn's features (Emre et al.): midway between those now and those forecast `days` later."""
    if days is None or encoder is None:
        return features
    return (features + encoder.advance(features, days)) / 2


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


def unpack(arrays: Mapping[str, np.ndarray], fields: dict[str, Any], prefix: str) -> Predictor:
    """Undoes `pack`. It raises `KeyError` or `TypeError` if a part is missing or unknown."""
    head, statistics, inside = fields["head"], fields.get("statistics"), fields.get("inside")
    probe = Probe(arrays[f"{prefix}/weights"], arrays[f"{prefix}/bias"], **head["probe"])
    calibration_class = target_class(fields["task"]["kind"]).calibration_class
    calibration = head["calibration"] and calibration_class(**head["calibration"])
    # An earlier model of the time to an event is tested on spans, like any other.
    read_task = Task.recorded if fields["task"]["kind"] == "conversion" else lambda given: Task(**given)
    parts: dict[str, Any] = {
        "task": read_task(fields["task"]),
        "head": Head(**head | {"probe": probe, "calibration": calibration}),
        "statistics": statistics
        and FeatureStatistics(arrays[f"{prefix}/mean"], arrays[f"{prefix}/std"], **statistics),
        "inside": inside and Inside(**inside),
    }
    return Predictor(**fields | parts)


@leader_only
def save_predictors(predictors: Sequence[Predictor], folder: Path) -> None:
    packed = [pack(predictor, str(number)) for number, predictor in enumerate(predictors)]
    arrays = {name: array for named, _ in packed for name, array in named.items()}
    metadata = {"octjax": json.dumps([fields for _, fields in packed])}
    write_tensors(folder / FILE, arrays, metadata)


def read_predictors(folder: Path) -> list[Predictor]:
    if not (folder / FILE).exists():
        raise InputError(f"{folder} has nothing that predicts. Give a run of `train` or `evaluate`.")
    try:
        _, arrays, metadata = read_tensors(folder / FILE)
        descriptions = json.loads(metadata["octjax"])
        return [unpack(arrays, fields, str(number)) for number, fields in enumerate(descriptions)]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / FILE} is damaged ({error}). Restore it from a copy.") from error
