"""Finds a config by name or path, and applies overrides to it."""

import ast
import importlib
import inspect
import math
import pkgutil
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

import octjax.configs
from octjax.common.files import local_path
from octjax.errors import BadConfig, InputError
from octjax.training.config.parsing import suggest

_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}
_EPOCHS = ("epochs", "local_epochs")
_NAMES = ("federation.sites", "study.grades")  # lists of users' text, in which 1.10 is not 1.1


@dataclass(frozen=True)
class Origin:
    """The bundled config that a config was made from, which tells its defaults from its user's choices."""

    name: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()


def origin_of(config: ConfigDict) -> Origin:
    """A config that `load_config` did not return, such as a copy, has no origin: all of it is its user's."""
    return vars(config).get("_origin", Origin())


def load_config(config: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A bundled config (`"byol_me"`, `"byol_me:small"`) or a file with `get_config` (`"mine.py:small"`).

    Overrides have dotted keys, as in `{"pairs.rule": "same_patient"}`, and text is read as the field's type.
    The result is locked, so that a misspelt key is an error.
    """
    local_path(config)  # refuses an address
    name, colon, size = str(config).rpartition(":")
    if not colon or Path(config).is_file():
        name, size = str(config), ""
    get_config = _find(name)
    parameters, overrides = inspect.signature(get_config).parameters, overrides or {}
    if size and not parameters:
        raise InputError(f"get_config() in {name} takes no size. Leave out :{size}.", "unknown-size")
    # Each method has keys of its own, so a config that offers a choice of method must know it first.
    choices = {"method": overrides["method"]} if "method" in overrides else {}
    if overrides.get("privacy.epsilon") not in (None, "None"):  # Noisy steps want other defaults.
        choices["private"] = True
    choices = {name: value for name, value in choices.items() if name in parameters}
    loaded = (get_config(size, **choices) if size else get_config(**choices)).lock()
    origin = origin_of(loaded)
    if not name.endswith(".py"):
        origin = Origin(f"{name}:{size or 'paper'}", flatten_dict(loaded.to_dict(), sep="."))
    vars(loaded)["_origin"] = replace(origin, overridden=(*origin.overridden, *overrides))  # and not a key
    for key, value in overrides.items():
        _override(loaded, key, value)
        steps = f"{key.removesuffix('epochs')}steps"
        if key.rpartition(".")[2] in _EPOCHS and loaded[key] is not None and steps not in overrides:
            _override(loaded, steps, None)  # or the config's own steps would outrank it
    return loaded


def _find(name: str) -> Callable[..., ConfigDict]:
    bundled = [file.name for file in pkgutil.iter_modules(octjax.configs.__path__) if file.name[0] != "_"]
    if name in bundled:
        return importlib.import_module(f"octjax.configs.{name}").get_config
    if not (name.endswith(".py") and Path(name).is_file()):
        raise InputError(
            f"{name!r} is neither a Python file nor a bundled config ({', '.join(bundled)}).",
            "unknown-config",
        )
    members = runpy.run_path(name)
    if "get_config" not in members:
        raise BadConfig(f"{name} has no get_config(). Define one that returns an ml_collections.ConfigDict.")
    return members["get_config"]


def _override(config: ConfigDict, key: str, value: Any) -> None:
    keys = flatten_dict(config.to_dict(), sep=".")
    if key not in keys:
        raise InputError(f"The config has no key {key!r}. {suggest(key, list(keys))}", "unknown-key")
    parent, _, name = key.rpartition(".")
    section = config[parent] if parent else config
    kind = section.get_type(name)
    if key in _NAMES and isinstance(value, str) and not value.startswith(("[", "(")):
        value = tuple(filter(None, map(str.strip, value.split(","))))
    if isinstance(value, str) and value == "None":
        value = None
    if kind is tuple and isinstance(value, int | float):
        value = (value,)
    try:
        section[name] = _parse(value, kind) if isinstance(value, str) and kind is not str else value
    except (SyntaxError, TypeError, ValueError):
        raise InputError(
            f"config.{key} takes a {kind.__name__}, like {keys[key]}, not {value!r}.", "bad-value"
        ) from None


def _parse(text: str, kind: type) -> Any:
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (SyntaxError, ValueError):
        if kind is not tuple:
            raise
        value = [word.strip() for word in text.split(",") if word.strip()]  # names need no quotes
    if kind is tuple and value is not None:
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value
