"""Finds the implementations of an interface in its folder, so that a new one needs only its own file."""

import pkgutil
from importlib import import_module
from typing import TypeVar

Interface = TypeVar("Interface")


def implementations(package: str, interface: type[Interface]) -> list[type[Interface]]:
    """Returns the subclasses of `interface` that the modules of `package` define."""
    files = pkgutil.iter_modules(import_module(package).__path__, prefix=f"{package}.")
    members = ((file.name, member) for file in files for member in vars(import_module(file.name)).values())
    classes: list[type] = [cls for home, cls in members if isinstance(cls, type) and cls.__module__ == home]
    return [cls for cls in classes if issubclass(cls, interface) and cls is not interface]
