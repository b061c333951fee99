"""Builds a typed spec from nested dictionaries, and checks each key and value against its annotation."""

import difflib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from octjax.errors import InputError, warn
from octjax.ranges import Range


@dataclass(frozen=True, eq=False)
class Keys:
    """Annotates a section that stays a dictionary, with the type of each key that it may have."""

    hints: Mapping[str, Any]


def hints_of(build: Callable[..., Any]) -> dict[str, Any]:
    return {name: item.annotation for name, item in inspect.signature(build).parameters.items()}


def suggest(key: str, known: Sequence[str]) -> str:
    """Returns a sentence that names the valid keys nearest to `key`."""
    name = key.rpartition(".")[2]
    moved = [other for other in known if f".{other}".endswith(f".{name}") or other.startswith(f"{key}.")]
    close = moved or difflib.get_close_matches(key, known, n=1)
    if close or not known:
        return f"Did you mean {' or '.join(close)}?" if close else "That section takes no keys."
    return f"The nearest is {difflib.get_close_matches(key, known, 1, 0)[0]}, of {', '.join(known)}."


@dataclass(frozen=True)
class Parser:
    lenient: bool = False
    """If true, an unknown key is left out with a warning, unless it looks like a misspelt one."""
    method: str | None = None

    def section(
        self, build: Callable[..., Any], values: dict[str, Any], prefix: str = "", **hints: Any
    ) -> Any:
        """Calls `build` with the checked values, and then its `check_section`. `hints` replace its own."""
        parameters = inspect.signature(build).parameters
        for name, item in parameters.items():
            if isinstance(item.default, str) and not item.default and values.get(name, "") is None:
                values[name] = ""  # optional text, unset with None
        parsed = self.mapping(hints_of(build) | hints, values, prefix)
        required = [name for name, item in parameters.items() if item.default is item.empty]
        if missing := sorted(prefix + name for name in required if name not in parsed):
            raise InputError(
                f"The config lacks {', '.join(missing)}. Start it from a bundled one (octjax.load_config)."
            )
        built = build(**parsed)
        if hasattr(built, "check_section"):
            built.check_section(f"config.{prefix}")
        return built

    def mapping(self, hints: Mapping[str, Any], values: dict[str, Any], prefix: str) -> dict[str, Any]:
        for name in (name for name in values if name not in hints):
            reader = (
                f"the method {self.method}" if prefix in ("objective.", "sampler.") else "this kind of run"
            )
            message = (
                f"The config's key {prefix + name!r} does not suit {reader}. "
                f"{suggest(prefix + name, _keys(hints, prefix, name))} Your own keys go in config.custom."
            )
            if not self.lenient or difflib.get_close_matches(name, list(hints), cutoff=0.8):
                raise InputError(message)
            warn(message)
        return {
            name: self.value(hints[name], values[name], prefix + name) for name in values if name in hints
        }

    def value(self, hint: Any, value: Any, key: str) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        value = tuple(value) if isinstance(value, list) else value
        if origin in (Union, UnionType) and NoneType in arguments:
            return None if value is None else self.value(arguments[0], value, key)
        if origin is Literal and value not in arguments:
            raise InputError(f"config.{key} is one of {', '.join(arguments)}, not {value!r}.")
        if origin is Annotated and isinstance(allowed := arguments[-1], Range):
            if not _contains(allowed, value):
                raise InputError(f"config.{key} must be {allowed.description}, not {value!r}.")
            return value
        if hint is str and not isinstance(value, str | os.PathLike):
            raise InputError(f"config.{key} must be text, not {value!r}.")
        if not (origin in (Annotated, dict) or is_dataclass(hint) or inspect.isfunction(hint)):
            if isinstance(value, dict) and hint is not Any:
                raise InputError(f"config.{key} takes one value, not the keys {', '.join(value)}.")
            return value
        if not isinstance(value, dict):
            raise InputError(f"config.{key} must be a section with keys, not {value!r}.")
        if origin is None:
            return self.section(hint, value, f"{key}.")
        hints = dict.fromkeys(value, arguments[1]) if origin is dict else arguments[-1].hints
        return self.mapping(hints, value, f"{key}.")


def _keys(hints: Mapping[str, Any], prefix: str, name: str) -> list[str]:
    """Returns a section's keys, and any key called `name` in the sections just below it."""
    below = [f"{key}.{name}" for key, hint in hints.items() if name in getattr(hint, "__annotations__", ())]
    return [prefix + key for key in [*hints, *below]]


def _contains(allowed: Range, value: Any) -> bool:
    try:
        return allowed.contains(value)
    except TypeError:
        return False
