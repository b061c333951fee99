"""Turns whatever a user names as an encoder into one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.encoders.encoder import Encoder
from octjax.encoders.pretrained import hub
from octjax.encoders.pretrained.checkpoint import USUAL_FILES, read_whole, weights_among
from octjax.encoders.pretrained.importing import LAYOUTS, import_encoder
from octjax.encoders.tensor_files import PICKLE_SUFFIXES
from octjax.encoders.weights_file import METADATA_KEY, MODEL_METADATA_KEY, restore_encoder
from octjax.errors import InputError
from octjax.files import local_path
from octjax.models.networks import build_network
from octjax.runs.run import Run
from octjax.training.precision import activation_dtype


def load_encoder(
    source: str | os.PathLike[str] | Encoder,
    *,
    precision: str = "float32",
    variants: Sequence[str] | None = None,
) -> Encoder:
    """A run, a weights file or folder, `hf:OWNER/NAME[/FILE]`, or `random:ARCHITECTURE` (untrained).

    Pretrained weights that do not say how pixels were scaled take a layout first, as in `simclr:FILE`:
    `imagenet`, `inception`, `simclr`, `radimagenet` or `retfound`. An `Encoder` is returned as it is.
    """
    if isinstance(source, Encoder):
        return source
    encoder = _read(os.fspath(source), activation_dtype(precision))
    return replace(encoder, network=encoder.network.with_variants(variants))


def split_layout(source: str) -> tuple[str | None, str]:
    """Parts a layout, as in `simclr:FILE`, from the rest of a source."""
    prefix, colon, rest = source.partition(":")
    return (prefix, rest) if colon and prefix in LAYOUTS else (None, source)


def _read(source: str, dtype: DTypeLike) -> Encoder:
    if source.startswith("random:"):
        return _untrained(source.removeprefix("random:"), dtype)
    layout, source = split_layout(source)
    path = hub.download(source.removeprefix("hf:")) if source.startswith("hf:") else _find_file(source)
    file = read_whole(path)
    if MODEL_METADATA_KEY in file.metadata:
        raise InputError(f"{path} is a model file, not an encoder. Give it to predict, validate or explain.")
    if METADATA_KEY not in file.metadata:
        return import_encoder(file, layout, dtype)
    if layout:
        raise InputError(f"octjax wrote {path}, so it records its own preprocessing. Leave out `{layout}:`.")
    return restore_encoder(file, dtype)


def _find_file(source: str) -> Path:
    path = local_path(source)  # after `simclr:`, the shell leaves ~ alone
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a run, a weights file, hf:REPO or random:ARCHITECTURE. Before a "
            f"file or hf:REPO may come a layout: {', '.join(f'{layout}:' for layout in LAYOUTS)}"
        )
    if not path.is_dir():
        return path
    names = weights_among(file.name for file in path.iterdir())
    if len(names) == 1 and (names[0] in USUAL_FILES or names[0].endswith(PICKLE_SUFFIXES)):
        return path / names[0]
    _ = Run(path).record  # refuses other folders and newer formats
    if not (path / Run.ENCODER).exists():
        raise InputError(f"{path} has no encoder yet. If it is a training run, run its command again.")
    return path / Run.ENCODER


def _untrained(architecture: str, dtype: DTypeLike) -> Encoder:
    network, preprocessing = build_network(architecture, dtype=dtype), Preprocessing((224, 224))
    variables = jax.jit(network.init)(jax.random.key(0), jnp.zeros((1, *preprocessing.size, 1)))
    return Encoder(network, preprocessing, 1, {"encoder": variables})
