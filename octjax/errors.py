"""What octjax raises and warns with when the cause is the user's to mend."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

EXAMPLES = 5


class _Coded(Exception):
    """Its `code` names the cause, such as "ambiguous-date", and stays the same when the words change."""

    code = "other"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code or self.code


class InputError(_Coded, ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits 2."""


class BadOption(InputError):
    code = "bad-option"


class BadConfig(InputError):
    code = "bad-config"


class BadFile(InputError):
    """An error in one file of a source. Its message may continue a sentence that starts with the name."""

    code = "bad-file"


class TrainingError(_Coded, RuntimeError):
    """A run that cannot go on. The command line prints the message and exits 1."""


class OctjaxWarning(_Coded, UserWarning):
    """Something that may spoil a result but does not stop the work."""


_listener: ContextVar[Callable[[OctjaxWarning], None] | None] = ContextVar("listener", default=None)


def warn(message: str, code: str = "") -> None:
    if listener := _listener.get():
        listener(OctjaxWarning(message, code))
    else:
        warnings.warn(OctjaxWarning(message, code), stacklevel=3)


@contextmanager
def diverting_warnings(listener: Callable[[OctjaxWarning], None]) -> Iterator[None]:
    """Hands this thread's warnings to the listener. Another thread could change Python's filters."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def some(items: list[str], between: str = ", ") -> str:
    """Lists the first few items for a message, and says how many more there are."""
    more = [f"and {len(items) - EXAMPLES:,} more"] if len(items) > EXAMPLES else []
    return between.join([*items[:EXAMPLES], *more])
