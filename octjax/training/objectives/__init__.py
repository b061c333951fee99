"""A file per method: its heads, the pairs it asks for, its loss.

A config's `method` names the file, and the class in it of the same name (in any case).
"""

from octjax.common.registry import implementations
from octjax.errors import InputError
from octjax.training.objectives.base import Objective


def objective_classes() -> dict[str, type[Objective]]:
    found = implementations(__name__, Objective)
    return {cls.__name__.lower(): cls for cls in found if cls.__module__.endswith(f".{cls.__name__.lower()}")}


def objective_class(method: str) -> type[Objective]:
    if method not in (known := objective_classes()):
        raise InputError(f"Unknown method {method!r}. Use one of {', '.join(known)}.", "unknown-name")
    return known[method]
