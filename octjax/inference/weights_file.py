"""An encoder as one safetensors file, whose metadata holds the architecture and the preprocessing.

The file names no patient and no path.
"""

import base64
import binascii
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.common.hosts import leader_only
from octjax.errors import InputError, warn
from octjax.inference.encoder import Encoder
from octjax.networks.architectures import build_network
from octjax.networks.heads import Forecaster
from octjax.networks.pretrained.family import family_of
from octjax.networks.pretrained.shapes import check_shapes, expected_variables
from octjax.networks.pretrained.tensor_files import TensorFile, read_metadata, read_tensors, write_tensors

FORMAT_VERSION = 1
METADATA_KEY, MODEL_METADATA_KEY = "octjax", "octjax_model"
SEGMENTER_KEY = "segmenter"
"""In place of "network", in the description of a U-Net."""
OUTLINER_KEY = "outliner"
"""The same, of a model of surfaces or masks."""
READOUT_KEY = "readout"
"""An export's readout, in its metadata, as PyTorch's strict loading refuses any further tensor."""


@leader_only
def save_encoder(encoder: Encoder, path: Path, step: int, steps: int) -> None:
    """Writes the encoder as it is after `step` of a run's `steps`."""
    tensors = flatten_dict(jax.device_get(encoder.variables), sep="/")
    write_tensors(path, tensors, encoder_metadata(encoder, step=step, steps=steps))


def is_saved(path: Path, steps: int) -> bool:
    """Whether the file holds the result of a finished run of so many steps."""
    description = json.loads(read_metadata(path).get(METADATA_KEY, "{}"))
    return description.get("step") == description.get("steps") == steps


@leader_only
def mark_finished(path: Path) -> None:
    """For a run whose result is its best step, and not its last."""
    file = read_tensors(path)
    description = json.loads(file.metadata[METADATA_KEY])
    write_tensors(
        path, file.tensors, {METADATA_KEY: json.dumps(description | {"steps": description["step"]})}
    )


def encoder_metadata(encoder: Encoder, **more: Any) -> dict[str, str]:
    description = {"format_version": FORMAT_VERSION, **encoder.describe(), "origin": encoder.origin}
    description |= {"trained_gaps_days": encoder.trained_gaps_days if encoder.forecaster else None, **more}
    description |= {"source": encoder.source} if encoder.source else {}
    return {METADATA_KEY: json.dumps(description)}


def readout_metadata(encoder: Encoder) -> dict[str, str]:
    """Returns any readout as a safetensors file of its own, in base64."""
    arrays = jax.tree.map(np.ascontiguousarray, encoder.readout)
    return {READOUT_KEY: base64.b64encode(safetensors.numpy.save(arrays)).decode()} if arrays else {}


def restore_encoder(file: TensorFile, dtype: DTypeLike) -> Encoder:
    """From a run's file, or from an export, whose weights have PyTorch's names."""
    try:
        description = json.loads(file.metadata[METADATA_KEY], object_hook=_with_tuples)
        if SEGMENTER_KEY in description:
            raise InputError(
                f"{file.path} is a vessel U-Net, which gives maps and not features. Write its maps with "
                "`octjax predict --model RUN --data SOURCE --out FOLDER`, and prepare those."
            )
        if OUTLINER_KEY in description:
            raise InputError(
                f"{file.path} draws surfaces or masks, and gives no features. `predict` and `validate` take "
                "it, and `octjax export RUN --model` writes it as a model file."
            )
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{file.path} has encoder format {description['format_version']}, but this octjax reads "
                f"formats up to {FORMAT_VERSION}. Upgrade octjax to open it."
            )
        network = build_network(**description["network"], dtype=dtype)
        preprocessing, channels = Preprocessing(**description["preprocessing"]), description["channels"]
        forecaster = description["forecaster"] and Forecaster(**description["forecaster"])
        encoded = file.metadata.get(READOUT_KEY)
        readout = safetensors.numpy.load(base64.b64decode(encoded)) if encoded else None
    except (json.JSONDecodeError, binascii.Error, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{file.path} is damaged: its description cannot be read ({error}).") from error

    expected = expected_variables(network, (*preprocessing.size, channels), forecaster)
    complaint = f"The weights in {file.path} do not fit its architecture, {network.architecture}"
    source, multiple = description.get("source"), description.get("shape_multiple")
    if description.get("names") == "pytorch":
        variables = {"encoder": family_of(network, source).load(file.tensors, expected["encoder"], complaint)}
    else:
        check_shapes(flatten_dict(expected, sep="/"), file.tensors, complaint)
        variables = unflatten_dict(file.tensors, sep="/")
    warn_if_unfinished(file.path, description)
    past = description.get("origin"), description.get("trained_gaps_days")
    encoder = Encoder(network, preprocessing, channels, variables, forecaster, *past, multiple, source)
    return encoder.with_readout(readout) if readout else encoder


def warn_if_unfinished(path: Path, description: dict[str, Any]) -> None:
    if (step := description.get("step")) != (steps := description.get("steps")):
        warn(f"{path} is from step {step:,} of an unfinished run of {steps:,}.")


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _tupled(value) for name, value in fields.items()}


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
