"""Builds a typed spec from nested dictionaries with pydantic, and words its errors for a config's author."""

import difflib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from typing import Any, get_args, get_origin

from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from octjax.errors import InputError

_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
_EXPECTED = {
    "bool_type": "True or False",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "tuple_type": "a list",
} | dict.fromkeys(("dataclass_type", "dict_type", "arguments_type"), "a section with keys")


@dataclass(frozen=True, eq=False)
class Keys:
    """Annotates a section that stays a dictionary, with the type of each key that it may have."""

    hints: Mapping[str, Any]

    def __get_pydantic_core_schema__(self, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        fields = {
            name: core_schema.typed_dict_field(handler.generate_schema(x)) for name, x in self.hints.items()
        }
        return core_schema.typed_dict_schema(fields, total=False)


def parse(hint: Any, values: Any, section: str = "", reader: str = "this kind of run") -> Any:
    """Returns `values` as the type `hint`, or as the result of that function. `section` is their key."""
    # Strictly read JSON has the rules that we want: a list is a tuple and 1 a float, but "1" is no number.
    text = json.dumps(values, default=_plain, skipkeys=True)
    try:
        return _adapter(hint).validate_json(text, strict=True, extra="forbid")
    except ValidationError as error:
        raise _explain(error.errors(), hint, values, section, reader) from None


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


_adapter = lru_cache(TypeAdapter)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | set):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else {"type": type(value).__name__}


def _explain(errors: list[ErrorDetails], hint: Any, values: Any, section: str, reader: str) -> InputError:
    """Describes one error. An unknown key comes first, as it may be a missing one that is misspelt."""

    def key(*path: str | int) -> str:
        return ".".join(map(str, (section, *path) if section else path))

    if unknown := [error["loc"] for error in errors if error["type"] in _UNKNOWN]:
        *parents, name = unknown[0]
        for parent in parents:
            hint = get_args(hint)[1] if get_origin(hint) is dict else keys_of(hint)[str(parent)]
        keys = keys_of(hint)
        below = [f"{inner}.{name}" for inner in keys if name in keys_of(keys[inner])]
        return InputError(
            f"The config's key {key(*unknown[0])!r} does not suit {reader}. "
            f"{suggest(key(*unknown[0]), [key(*parents, x) for x in [*keys, *below]])} "
            "Your own keys go in config.custom.",
            "unknown-key",
        )
    if missing := sorted(key(*error["loc"]) for error in errors if error["type"].startswith("missing")):
        return InputError(
            f"The config lacks {', '.join(missing)}. Start it from a bundled one (octjax.load_config).",
            "missing-key",
        )
    error = errors[0]
    if error["type"] == "value_error":  # a section's own InputError
        return InputError(str(cause := error["ctx"]["error"]), getattr(cause, "code", "bad-config"))
    path: list[str | int] = []
    for part in error["loc"]:  # which goes on with an item's number, or with the member of a union
        if isinstance(values, dict) and part in values:
            path, values = [*path, part], values[part]
    if error["type"] == "literal_error":
        return InputError(
            f"config.{key(*path)} is one of {error['ctx']['expected']}, not {values!r}.", "bad-value"
        )
    expected = _EXPECTED.get(error["type"], error["msg"])
    if isinstance(error["loc"][-1] if error["loc"] else None, int):
        expected = f"a list in which each item is {expected}"
    return InputError(f"config.{key(*path)} must be {expected}, not {values!r}.", "bad-value")


def keys_of(hint: Any) -> Mapping[str, Any]:
    """Returns the type of each key of a section, which may be optional. Any other type has none."""
    for part in (*get_args(hint), hint):
        if isinstance(part, Keys):
            return part.hints
        if (isinstance(part, type) and is_dataclass(part)) or inspect.isfunction(part):
            return hints_of(part)
    return {}
