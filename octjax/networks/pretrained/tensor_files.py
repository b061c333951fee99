"""Files of named arrays: safetensors, and PyTorch's pickles, from which no code is ever run."""

import hashlib
import json
import logging
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from flax.traverse_util import unflatten_dict

from octjax.common.extras import require
from octjax.common.files import whole_file, write_whole
from octjax.errors import InputError, some

logger = logging.getLogger(__name__)

PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar")
CHECKSUM_KEY = "sha256"
DEEPEST = 3  # dictionaries within dictionaries, in a training checkpoint
MOST_REPLACED = 100
_DAMAGE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError, struct.error)
_MAPPINGS = re.compile(r"(?i)dict$|cfgnode|munch$|box$")
_SAVE_ALONE = "save the weights alone with torch.save(model.state_dict(), FILE)."


class TensorFile(NamedTuple):
    path: Path
    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]


def read_tensors(path: Path) -> TensorFile:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return TensorFile(path, read_pickle(path), {})
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is damaged, or is not a weights file ({error}). Give a safetensors file, or a PyTorch "
            f"file that ends in one of {', '.join(PICKLE_SUFFIXES)}.",
            "damaged-weights",
        ) from error
    # safetensors notices a file that was cut short, but not a changed number.
    if _is_checked(metadata) and metadata[CHECKSUM_KEY] != _file_checksum(tensors, metadata):
        raise InputError(
            f"{path} was damaged or changed after it was written. Restore it from a copy.", "damaged-weights"
        )
    return TensorFile(path, tensors, metadata)


def _is_checked(metadata: dict[str, str]) -> bool:
    """Another program's file may mean something else by that key, and earlier releases' runs lack it."""
    return CHECKSUM_KEY in metadata and any(key.startswith("octjax") for key in metadata)


def _file_checksum(tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> str:
    return checksum(tensors, "".join(text for key, text in sorted(metadata.items()) if key != CHECKSUM_KEY))


def read_metadata(path: Path) -> dict[str, str]:
    """Empty for anything but a safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    # safetensors writes an array's memory as it lies, so a transposed view would come back scrambled.
    in_row_order = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    checked = metadata | {CHECKSUM_KEY: _file_checksum(in_row_order, metadata)}
    write_whole(path, _with_sorted_header(safetensors.numpy.save(in_row_order, checked)))


def split_header(file: bytes) -> tuple[dict[str, Any], memoryview]:
    """Returns a safetensors file's header, and the arrays' bytes that follow it."""
    end = 8 + int.from_bytes(file[:8], "little")
    return json.loads(file[8:end]), memoryview(file)[end:]


def _with_sorted_header(file: bytes) -> bytes:
    """safetensors lists the metadata in a random order, which would give equal weights unequal files."""
    fields, arrays = split_header(file)
    header = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, arrays])


def checksum(tensors: Mapping[str, np.ndarray], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def write_pickle(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """A `/` in a name follows the key of a nested dictionary."""
    torch = require("torch", "torch", f"Writing {path}")
    flat = {name: torch.from_numpy(np.array(array, order="C")) for name, array in tensors.items()}
    with whole_file(path) as file:
        torch.save(unflatten_dict(flat, sep="/"), file)


class _Nothing(list[Any]):
    """Stands in for any class or function that a file names. It takes any arguments, items and state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Mapping:
    """Stands in for a kind of dictionary, as PyTorch gives items only to the plain kinds."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_pickle(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors in nested dictionaries, whose keys are joined by `/`.

    Other objects are replaced, so no code in a file is ever run.
    """
    torch = require("torch", "torch", f"Reading {path}")
    zipped, others = zipfile.is_zipfile(path), list[str]()
    while True:
        stand_ins = [(_Mapping if _MAPPINGS.search(name) else _Nothing, name) for name in others]
        try:
            # Mapping the file leaves its optimiser state unread.
            with torch.serialization.safe_globals(stand_ins):
                saved = torch.load(path, "cpu", weights_only=True, mmap=zipped)
            break
        except PermissionError:
            raise
        except (*_DAMAGE, TypeError, AttributeError) as error:
            # PyTorch stops at the first object that it does not know, and names it.
            found = re.search(r"GLOBAL (\S+)", str(error))
            name = found and (found[1] if "." in found[1] else f"builtins.{found[1]}")
            if not name or name in others or len(others) == MOST_REPLACED:
                held = f"holds objects that could run code when unpickled ({some(others[::-1])})"
                cause = f"{held}, or is damaged" if others else "is damaged, or is not a file of PyTorch's"
                raise InputError(
                    f"{path} {cause}. Download it again, or {_SAVE_ALONE}", "damaged-weights"
                ) from error
            others.append(name)
    tensors = {name: tensor.detach().float().numpy() for name, tensor in _nested(saved, torch.is_tensor)}
    if not tensors and others:
        raise InputError(
            f"{path} has no weights outside objects that could run code when unpickled ({some(others)}). "
            f"Load it with the code that wrote it, and {_SAVE_ALONE}",
            "unsafe-pickle",
        )
    if not tensors:
        entries = ", ".join(map(str, list(saved)[:10])) if isinstance(saved, dict) else ""
        raise InputError(
            f"{path} has no weights. Its entries: {entries or 'none'}. Save the encoder's state_dict alone.",
            "unsupported-weights",
        )
    if others:
        logger.info(f"The other objects in {path.name} are left out, and none was run: {some(others)}.")
    return tensors


def _nested(saved: Any, is_tensor: Callable[[Any], bool], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An optimiser's keys are numbers, so its state is passed over."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        if isinstance(key, str) and is_tensor(value):
            yield prefix + key, value
        elif isinstance(key, str) and prefix.count("/") < DEEPEST:
            yield from _nested(value, is_tensor, f"{prefix}{key}/")
