"""Self-supervised pretraining, evaluation and federated learning on retinal scans, in JAX."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

__version__ = "0.1.0"

# Each name is imported when first used, so that `import octjax` and `octjax --help` are quick.
STARTING_JAX: tuple[str, ...] = (
    "evaluate",
    "explain",
    "export",
    "federate",
    "predict",
    "pretrain",
    "train",
    "validate",
)
STARTING_JAX += ("audit", "select")
_HOMES = {name: f"commands.{name}" for name in (*STARTING_JAX, "inspect", "prepare", "report", "simulate")}
_HOMES |= {
    "InputError": "errors",
    "Objective": "training.objectives.base",
    "PairRule": "data.pairs",
    "fedavg": "federation.core.averaging",
    "load_config": "training.config.loading",
    "load_encoder": "inference.load",
    "open_store": "storage.store",
    "pair_masks": "data.pairs",
}
__all__ = [*sorted(_HOMES), "consortium", "losses"]


def __getattr__(name: str) -> Any:
    if name in ("consortium", "losses"):
        return importlib.import_module(f"octjax.{name}")
    if name in _HOMES:
        found = getattr(importlib.import_module(f"octjax.{_HOMES[name]}"), name)
        return _on_all_cores(found) if name in (*STARTING_JAX, "load_encoder") else found
    raise AttributeError(f"module 'octjax' has no attribute {name!r}")


@functools.cache
def _on_all_cores(function: Callable[..., Any]) -> Callable[..., Any]:
    """Chooses CPU devices at the call, and not at the import, so that a program can set JAX up between."""
    from octjax.runtime.cpu import use_all_cores

    @functools.wraps(function)
    def on_all_cores(*arguments: Any, **keywords: Any) -> Any:
        use_all_cores()
        return function(*arguments, **keywords)

    on_all_cores.__module__ = __name__  # where pickle looks for it
    return on_all_cores


def __dir__() -> list[str]:
    return sorted(__all__)
