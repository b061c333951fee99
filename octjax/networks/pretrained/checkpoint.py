"""Finds one network's tensors in a checkpoint as people save it: in shards, under prefixes, beside others."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from octjax.errors import InputError, some, warn
from octjax.networks.pretrained.tensor_files import PICKLE_SUFFIXES, TensorFile, read_tensors

logger = logging.getLogger(__name__)
Tensors = dict[str, np.ndarray]

CONFIG, PREPROCESSOR_CONFIG, INDEX_SUFFIX = "config.json", "preprocessor_config.json", ".index.json"
WEIGHTS = "model.safetensors"
USUAL_FILES = (WEIGHTS, WEIGHTS + INDEX_SUFFIX, "pytorch_model.bin", "pytorch_model.bin" + INDEX_SUFFIX)
_WRAPPERS = ("state_dict/", "model/", "model_state_dict/")
_WRAPPING = re.compile(r"(?<![^./])_orig_mod\.|(?<![^/])(_orig_mod\.)?module\.")  # torch.compile's and DDP's
_AVERAGED = re.compile(r"(?<![a-z])(teacher|ema|swa|avg|averaged|momentum|target|encoder_k)(?![a-z])")
_COUNTER = "n_averaged"  # of PyTorch's AveragedModel
_HEAD = re.compile(r"(fc|head|classifier|dino_head|ibot_head|decoder)\.|decoder_")


class Checkpoint(NamedTuple):
    path: Path
    tensors: Tensors
    """Without `prefix`, and without any head."""
    prefix: str
    """What came before their names. A `/` follows each key of a nested dictionary."""
    config: dict[str, Any]
    """The `config.json` beside it, or nothing."""
    choice: str = ""
    """Which weights these are, where the file has several sets."""


def weights_among(names: Iterable[str]) -> list[str]:
    """Returns the file with a usual name, or else all that may hold weights."""
    names = sorted(names)
    usual = [name for name in USUAL_FILES if name in names]
    return usual[:1] or [name for name in names if name.endswith((".safetensors", *PICKLE_SUFFIXES))]


def read_json(path: Path) -> dict[str, Any]:
    """Returns nothing if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Download it again.", "damaged-weights") from error


def shards(path: Path) -> list[Path]:
    """Returns the files that an index lists, or any other file alone."""
    if not path.name.endswith(INDEX_SUFFIX):
        return [path]
    listed = read_json(path).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise InputError(
            f"{path} is damaged: its weight_map must list files beside it. Download it again.",
            "damaged-weights",
        )
    return [path.with_name(name) for name in names]


def read_whole(path: Path) -> TensorFile:
    """Reads a file, or all the shards of which it is the index or one."""
    index = path.with_name(re.sub(r"-\d+-of-\d+(\.\w+)$", rf"\1{INDEX_SUFFIX}", path.name))
    if not index.name.endswith(INDEX_SUFFIX) or not index.exists():
        return read_tensors(path)
    if missing := [file.name for file in shards(index) if not file.exists()]:
        raise InputError(
            f"{index} lists shards that are not beside it: {some(missing)}. Download them.", "damaged-weights"
        )
    tensors = {name: x for file in shards(index) for name, x in read_tensors(file).tensors.items()}
    return TensorFile(index, tensors, {})


def open_checkpoint(file: TensorFile, landmarks: Sequence[str]) -> Checkpoint:
    """`landmarks` are regular expressions, each for the start of some names in a known network."""
    named = {_WRAPPING.sub("", name): x for name, x in file.tensors.items() if not name.endswith(_COUNTER)}
    landmark = re.compile(rf"(|.*?[./])(?:{'|'.join(landmarks)})")
    prefixes = sorted({match[1] for name in named if (match := landmark.match(name))}) or [""]
    prefix, choice = _choose(file.path, prefixes, named)
    others = tuple(other for other in prefixes if not prefix.startswith(other))
    entry = prefix[: prefix.rfind("/") + 1]  # other entries hold an optimiser's state and the like
    tensors, heads, beside = {}, [], []
    for name, array in named.items():
        if name.startswith(others) or not name.startswith(entry) or "/" in name.removeprefix(entry):
            continue
        inside = name.startswith(prefix)
        if _HEAD.match(name.removeprefix(prefix)) if inside else _HEAD.search(name):
            heads.append(name)
        elif inside:
            tensors[name.removeprefix(prefix)] = array
        else:
            beside.append(name)
    if heads:
        logger.info(f"The head in {file.path.name} is left out: {some(heads)}.")
    if beside:
        warn(
            f"The encoder in {file.path} is under {prefix!r}. These are left over: {some(beside)}.",
            "unused-weights",
        )
    return Checkpoint(file.path, tensors, prefix, _config_beside(file.path), choice)


def _config_beside(path: Path) -> dict[str, Any]:
    """Beside a file that no library named, a `config.json` may be another program's, and not JSON at all."""
    try:
        return read_json(path.with_name(CONFIG))
    except InputError as error:
        if path.name in USUAL_FILES:
            raise
        warn(
            f"{path.name} is loaded without the {CONFIG} beside it, which is not JSON ({error.__cause__}).",
            "damaged-weights",
        )
        return {}


def _choose(path: Path, prefixes: list[str], named: Tensors) -> tuple[str, str]:
    """Takes what a checkpoint calls its model, or else a teacher, as DINO does, or else plain weights."""
    if len(prefixes) == 1:
        return prefixes[0], ""

    def rank(prefix: str) -> tuple[int, bool, bool, int]:
        wrapper = (*_WRAPPERS, prefix).index(prefix)
        size = sum(name.startswith(prefix) for name in named)
        return wrapper, "teacher" not in prefix, bool(_AVERAGED.search(prefix)), -size

    def describe(prefix: str) -> str:
        kind = "averaged" if _AVERAGED.search(prefix) else "plain"
        return f"the {kind} weights " + (f"under {prefix.rstrip('./')!r}" if prefix else "without a prefix")

    first, *rest = sorted(prefixes, key=rank)
    remedy = "save their state_dict in a file of its own"
    if rank(first) == rank(rest[0]):
        raise InputError(
            f"{path} holds {describe(first)} and {describe(rest[0])}. To choose, {remedy}.", "which-weights"
        )
    warn(
        f"From {path}, octjax takes {describe(first)}, and leaves out {some(list(map(describe, rest)))}. "
        f"To use others, {remedy}.",
        "unused-weights",
    )
    return first, describe(first)
