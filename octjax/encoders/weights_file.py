"""An encoder as one safetensors file, whose metadata holds the architecture and the preprocessing.

The file names no patient and no path.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.encoders.encoder import Encoder
from octjax.errors import InputError, warn
from octjax.files import whole_file
from octjax.models.heads import Forecaster
from octjax.models.resnet import ResNet

FORMAT_VERSION = 1
FORECASTER_FIELDS = ("hidden", "min_gap_days", "max_gap_days", "displace")


def save_encoder(encoder: Encoder, path: Path, step: int, steps: int) -> None:
    """Writes the encoder as it is after `step` of a run's `steps`."""
    description = {
        "format_version": FORMAT_VERSION,
        "network": {"architecture": encoder.network.architecture, "width": encoder.network.width},
        "channels": encoder.channels,
        "preprocessing": asdict(encoder.preprocessing),
        "forecaster": encoder.forecaster
        and {name: getattr(encoder.forecaster, name) for name in FORECASTER_FIELDS},
        "step": step,
        "steps": steps,
    }
    # safetensors writes an array's memory as it lies, and a copy is always in row order.
    arrays = jax.tree.map(
        lambda array: array.copy(), flatten_dict(jax.device_get(encoder.variables), sep="/")
    )
    with whole_file(path) as file:
        file.write(safetensors.numpy.save(arrays, {"octjax": json.dumps(description)}))


def read_encoder(path: Path, dtype: DTypeLike) -> Encoder:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = json.loads((file.metadata() or {})["octjax"], object_hook=_with_tuples)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{path} is damaged, or is not an encoder that octjax wrote ({error}).") from error
    if description["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has encoder format {description['format_version']}, but this octjax reads formats up to "
            f"{FORMAT_VERSION}. Upgrade octjax to open it."
        )
    encoder = Encoder(
        ResNet(**description["network"], dtype=dtype),
        Preprocessing(**description["preprocessing"]),
        description["channels"],
        unflatten_dict(arrays, sep="/"),
        description["forecaster"] and Forecaster(**description["forecaster"]),
    )
    _check_weights(path, encoder)
    if description["step"] < description["steps"]:
        warn(f"{path} is from step {description['step']:,} of an unfinished run of {description['steps']:,}.")
    return encoder


def _check_weights(path: Path, encoder: Encoder) -> None:
    def init(key: jax.Array) -> dict[str, Any]:
        images = jnp.zeros((1, *encoder.preprocessing.size, encoder.channels))
        features, variables = encoder.network.init_with_output(key, images)
        forecaster = encoder.forecaster.init(key, features, jnp.zeros(1)) if encoder.forecaster else {}
        return {"encoder": variables, "forecaster": forecaster}

    wanted, found = (
        {name: array.shape for name, array in flatten_dict(tree, sep="/").items()}
        for tree in (jax.eval_shape(init, jax.random.key(0)), encoder.variables)
    )
    if faults := [
        f"{name}: expected {wanted.get(name, 'nothing')}, found {found.get(name, 'nothing')}"
        for name in sorted(wanted.keys() | found.keys())
        if wanted.get(name) != found.get(name)
    ]:
        raise InputError(f"The weights in {path} do not fit its architecture:\n  " + "\n  ".join(faults))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
