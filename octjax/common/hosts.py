"""Coordinates the processes of a run on several hosts. With one process, nothing is communicated."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from jax.experimental.multihost_utils import process_allgather

from octjax.errors import InputError, TrainingError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ERRORS = (InputError, TrainingError, OSError)


def leads() -> bool:
    """Whether this is the first process, which alone writes logs and results."""
    return jax.process_index() == 0


def leader_only(write: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Makes a function run only on the first process. The others skip the call, and do not wait for it."""

    @wraps(write)
    def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if leads():
            write(*arguments, **keywords)

    return guarded


def gather(message: Any) -> list[Any]:
    """Returns all processes' messages, in order. A message may hold lists, dicts, scalars and arrays."""
    if jax.process_count() == 1:
        return [message]
    encoded = np.frombuffer(msgpack_serialize(message), np.uint8)
    lengths = process_allgather(np.int32(len(encoded)))
    capacity = max(1 << int(lengths.max()).bit_length(), 4_096)  # few sizes, so few compilations
    padded = process_allgather(np.pad(encoded, (0, capacity - len(encoded))))
    return [msgpack_restore(row[:length].tobytes()) for row, length in zip(padded, lengths, strict=True)]


def by_leader(work: Callable[[], Result]) -> Result:
    """Runs `work` on the first process while the others wait. All return its result, or raise its error."""
    if jax.process_count() == 1:
        return work()
    try:
        outcome: dict[str, Any] = {"result": work() if leads() else None}
    except _ERRORS as error:
        outcome = {"error": str(error), "kind": [isinstance(error, kind) for kind in _ERRORS].index(True)}
        outcome["code"] = [] if isinstance(error, OSError) else [error.code]
    outcome = gather(outcome)[0]
    if "error" in outcome:
        raise _ERRORS[outcome["kind"]](outcome["error"], *outcome["code"])
    return outcome["result"]


def check_one_host(command: str) -> None:
    if jax.process_count() > 1:
        raise InputError(
            f"`{command}` runs on one host, but this is one of {jax.process_count()} processes.", "one-host"
        )
