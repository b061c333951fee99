"""Optional dependencies, imported when a file first needs one."""

import importlib
from typing import Any

from octjax.errors import InputError


class MissingExtra(InputError):
    """Stops the work at once: it is no fault of one file, and skipping the file would not mend it."""


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs an extra ({error}). In octjax's source folder, run: pip install '.[{extra}]'"
        ) from error
