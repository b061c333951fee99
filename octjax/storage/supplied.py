"""Describes a user's own objective or pairing rule, so that a run notices when it is edited."""

import dis
import inspect
import re
from types import FunctionType


def describe(thing: object) -> list[str]:
    """Returns an object's settings and its classes' code, as lines that change when it is edited."""
    settings = {} if isinstance(thing, type) else vars(thing)
    lines = [f"{name} = {value!r}" for name, value in sorted(settings.items())]
    for cls in (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]:
        if cls.__module__ in ("octjax.networks.backbone", "octjax.networks.adjustable"):
            continue  # older records lack these interfaces
        lines.append(f"class {cls.__name__}")
        if cls.__module__.partition(".")[0] in ("octjax", "flax"):
            continue
        # Method by method, as a notebook keeps the source of functions but not of classes.
        for name, member in vars(cls).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if name.startswith("__") and name not in ("__init__", "__post_init__", "__call__"):
                continue
            if isinstance(function, FunctionType):
                lines += _code(function)
            else:
                lines.append(f"    {name} = {member!r}")
    return [re.sub(r" at 0x[0-9a-f]+", "", line) for line in lines]


def _code(function: FunctionType) -> list[str]:
    try:
        return inspect.getsource(function).splitlines()
    except OSError:  # typed at a prompt, or made by `dataclass`
        values = [op.argrepr for op in dis.get_instructions(function) if "code object" not in op.argrepr]
        return [f"    def {function.__name__}: {' '.join(filter(None, values))}"]
