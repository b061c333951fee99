"""All that follows an encoder on the way to a prediction, and the file in which a run keeps it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Float

from octjax.encoders.encoder import Encoder
from octjax.errors import InputError
from octjax.evaluation.calibration import Calibration
from octjax.evaluation.features import Features
from octjax.evaluation.linear import Probe
from octjax.evaluation.tasks import Task
from octjax.files import whole_file

FILE = "predictors.safetensors"


@dataclass(frozen=True, eq=False)
class Predictor:
    encoder: str
    """Its name in the run."""
    source: str | None
    """Where the encoder is; None for the run's own."""
    digest: str | None
    """Of the encoder that the probe was fitted to."""
    synthesis_days: float | None
    name: str
    task: Task
    probe: Probe
    calibration: Calibration | None
    validation: float
    """The main metric on the validation scans."""
    scan_shape: tuple[int, ...]
    """The height, width and channels of the store that it learnt from."""

    def outputs(self, encoder: Encoder, features: Features) -> Float[np.ndarray, "scans outputs"]:
        return self.probe(synthesise(encoder, features, self.synthesis_days))


def synthesise(encoder: Encoder | None, features: Features, days: float | None) -> Features:
    """TC-syn (Emre et al.): midway between the features now and those forecast for `days` later."""
    if days is None or encoder is None:
        return features
    return (features + encoder.advance(features, days)) / 2


def digest(encoder: Encoder) -> str:
    """A fingerprint that is the same on a GPU and a CPU, though their precisions differ."""
    return replace(encoder, network=encoder.network.clone(dtype=jnp.float32)).fingerprint


def save_predictors(predictors: Sequence[Predictor], folder: Path) -> None:
    arrays, descriptions = {}, []
    for number, predictor in enumerate(predictors):
        descriptions.append(asdict(predictor))
        for name in ("weights", "bias"):
            arrays[f"{number}/{name}"] = np.ascontiguousarray(descriptions[-1]["probe"].pop(name))
    with whole_file(folder / FILE) as file:
        file.write(safetensors.numpy.save(arrays, {"octjax": json.dumps(descriptions)}))


def read_predictors(folder: Path) -> list[Predictor]:
    if not (folder / FILE).exists():
        raise InputError(
            f"{folder} has nothing that predicts. Give a finished run of `octjax train` or `octjax evaluate`."
        )
    try:
        with safetensors.safe_open(folder / FILE, "numpy") as file:
            predictors = []
            for number, fields in enumerate(json.loads(file.metadata()["octjax"])):
                arrays = (file.get_tensor(f"{number}/{name}") for name in ("weights", "bias"))
                fields["probe"] = Probe(*arrays, **fields["probe"])
                fields["task"], fields["scan_shape"] = (
                    Task.from_config(fields["task"]),
                    tuple(fields["scan_shape"]),
                )
                fields["calibration"] = fields["calibration"] and Calibration(**fields["calibration"])
                predictors.append(Predictor(**fields))
            return predictors
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder / FILE} is damaged ({error}). Run the command that made it again."
        ) from error
