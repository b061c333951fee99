"""Optional dependencies, imported when a file first needs one."""

import importlib
import re
from typing import Any

from octjax.errors import InputError


class MissingExtra(InputError):
    """An optional dependency is missing. It stops the work at once, as skipping one file would not help."""

    code = "missing-extra"


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if library := re.search(r"(lib(?:GL|glib|gthread|xcb)\S*): cannot open shared object", str(error)):
            raise MissingExtra(
                f"{purpose} needs the system library {library[1]}, which OpenCV loads and servers often "
                "lack. On Debian or Ubuntu, run: apt-get install libgl1 libglib2.0-0"
            ) from error
        raise MissingExtra(
            f"{purpose} needs an extra ({error}). In octjax's source folder, run: pip install '.[{extra}]'"
        ) from error
