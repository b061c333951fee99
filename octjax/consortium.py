"""Federation between real hospitals, each in its own process. `docs/consortium.md` is the guide."""

import importlib
from typing import Any

# Each name is imported when first used, so that `octjax --help` is quick.
_HOMES = {
    "demo": "local",
    "init": "kits",
    "join": "site",
    "serve": "coordinator",
    "status": "organiser",
    "stop": "organiser",
    "submit": "organiser",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"octjax.federation.network.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'octjax.consortium' has no attribute {name!r}")
