"""Turns whatever a user names as an encoder into one."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.common.files import Location, local_path
from octjax.errors import InputError
from octjax.inference.encoder import MOST_PIXELS, Encoder
from octjax.inference.importing import LAYOUTS, import_encoder
from octjax.inference.weights_file import METADATA_KEY, MODEL_METADATA_KEY, restore_encoder
from octjax.networks.architectures import build_network
from octjax.networks.precision import activation_dtype
from octjax.networks.pretrained import hub
from octjax.networks.pretrained.checkpoint import USUAL_FILES, read_whole, weights_among
from octjax.networks.pretrained.tensor_files import PICKLE_SUFFIXES
from octjax.storage.learnt_from import run_behind
from octjax.storage.run import Run

_PREFIXES = re.compile(rf"(?:(\d+)x(\d+):)?(?:({'|'.join(LAYOUTS)}):)?")


def load_encoder(
    source: str | os.PathLike[str] | Encoder,
    *,
    precision: str = "float32",
    variants: Sequence[str] | None = None,
) -> Encoder:
    """A run, a weights file or folder, `hf:OWNER/NAME[/FILE]`, or `random:ARCHITECTURE` (untrained).

    Pretrained weights that do not say how pixels were scaled take a layout first, as in `simclr:FILE`:
    `imagenet`, `inception`, `simclr`, `radimagenet` or `retfound`. An encoder that takes scans of any size
    takes them at one that comes first, as in `112x252:hf:OWNER/NAME`. An `Encoder` is returned as it is.
    """
    if isinstance(source, Encoder):
        return source
    prefixes, rest = split_prefixes(os.fspath(source))
    height, width, layout = cast(re.Match[str], _PREFIXES.match(prefixes)).groups()
    encoder = _read(rest, layout, activation_dtype(precision))
    if height:
        encoder = _resized(encoder, (int(height), int(width)), rest)
    return replace(encoder, network=encoder.network.with_variants(variants))


def split_prefixes(source: str) -> tuple[str, str]:
    """Parts any size and layout, as in `112x252:simclr:FILE`, from the rest of a source."""
    found = _PREFIXES.match(source)
    assert found
    return found[0], source[found.end() :]


def run_of(source: Location) -> Run | None:
    """Returns the run that a source names, if it does."""
    return run_behind(split_prefixes(os.fspath(source))[1])


def sized(source: str, size: tuple[int, int]) -> str:
    """Returns the source that gives the same weights, taking scans at this size."""
    return f"{size[0]}x{size[1]}:{source}"


def _resized(encoder: Encoder, size: tuple[int, int], source: str) -> Encoder:
    if not (multiple := encoder.shape_multiple):
        raise InputError(f"{source} takes scans at one size only. Leave out the size before it.")
    if size[0] % multiple or size[1] % multiple or not 0 < size[0] * size[1] <= MOST_PIXELS:
        raise InputError(
            f"{source} takes sides that are multiples of {multiple}, with 1 to {MOST_PIXELS:,} pixels in "
            f"all, unlike {size[0]}x{size[1]}."
        )
    return encoder.at_size(size)


def _read(source: str, layout: str | None, dtype: DTypeLike) -> Encoder:
    if source.startswith("random:") and not layout:
        return _untrained(source.removeprefix("random:"), dtype)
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
