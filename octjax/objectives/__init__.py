"""A file per method: its heads, the pairs it asks for, its loss.

A config's `method` names the file, and the class in it of the same name (in any case).
"""

import importlib
import pkgutil

from octjax.errors import InputError
from octjax.objectives.base import Objective


def objective_class(method: str) -> type[Objective]:
    methods = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")
    if method not in methods:
        raise InputError(f"Unknown method {method!r}. Use one of {', '.join(methods)}.")
    members = vars(importlib.import_module(f"{__name__}.{method}"))
    return next(member for name, member in members.items() if name.lower() == method)
