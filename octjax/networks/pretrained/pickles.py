"""Reads the tensors in PyTorch's pickles. Other objects are replaced, so no code in a file is ever run."""

import logging
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from octjax.common.extras import require
from octjax.errors import InputError, some

logger = logging.getLogger(__name__)

DEEPEST = 3  # dictionaries within dictionaries, in a training checkpoint
MOST_REPLACED = 100
_DAMAGE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError, struct.error)
_MAPPINGS = re.compile(r"(?i)dict$|cfgnode|munch$|box$")
_SAVE_ALONE = "save the weights alone with torch.save(model.state_dict(), FILE)."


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
    """Returns the tensors in nested dictionaries, whose keys are joined by `/`."""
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
                raise InputError(f"{path} {cause}. Download it again, or {_SAVE_ALONE}") from error
            others.append(name)
    tensors = {name: tensor.detach().float().numpy() for name, tensor in _nested(saved, torch.is_tensor)}
    if not tensors and others:
        raise InputError(
            f"{path} has no weights outside objects that could run code when unpickled ({some(others)}). "
            f"Load it with the code that wrote it, and {_SAVE_ALONE}"
        )
    if not tensors:
        entries = ", ".join(map(str, list(saved)[:10])) if isinstance(saved, dict) else ""
        raise InputError(
            f"{path} has no weights. Its entries: {entries or 'none'}. Save the encoder's state_dict alone."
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
