"""Turns whatever a user names as an encoder into one."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.encoders.encoder import Encoder
from octjax.encoders.weights_file import read_encoder
from octjax.errors import InputError
from octjax.models.resnet import ResNet
from octjax.training.devices import activation_dtype
from octjax.training.run import Run


def load_encoder(source: str | os.PathLike[str] | Encoder, *, precision: str = "auto") -> Encoder:
    """A run, its `encoder.safetensors`, or `random:ARCHITECTURE` for an untrained network at 224×224."""
    if isinstance(source, Encoder):
        return source
    dtype = activation_dtype(precision)
    if isinstance(source, str) and source.startswith("random:"):
        return _untrained(source.removeprefix("random:"), dtype)
    path = Path(source)
    if path.is_dir():
        _ = Run(path).record  # refuses other folders and newer formats
        path /= Run.ENCODER
        if not path.exists():
            raise InputError(f"{path.parent} has no encoder yet. Run its `pretrain` command again to go on.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run, a weights file or random:ARCHITECTURE.")
    return read_encoder(path, dtype)


def _untrained(architecture: str, dtype: DTypeLike) -> Encoder:
    network, preprocessing = ResNet(architecture, dtype=dtype), Preprocessing((224, 224))
    variables = jax.jit(network.init)(jax.random.key(0), jnp.zeros((1, *preprocessing.size, 1)))
    return Encoder(network, preprocessing, 1, {"encoder": variables})
