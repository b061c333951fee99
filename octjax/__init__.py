"""Self-supervised pretraining, evaluation and federated learning on retinal scans, in JAX."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

__version__ = "0.1.0"

# Each name is imported when first used, so that `import octjax` and `octjax --help` are quick.
_HOMES = {
    "InputError": "octjax.errors",
    "Objective": "octjax.training.objectives.base",
    "PairRule": "octjax.data.pairs",
    "evaluate": "octjax.commands.evaluate",
    "explain": "octjax.commands.explain",
    "export": "octjax.commands.export",
    "fedavg": "octjax.federation.core.averaging",
    "federate": "octjax.commands.federate",
    "inspect": "octjax.commands.inspect",
    "load_config": "octjax.training.config.loading",
    "load_encoder": "octjax.inference.load",
    "open_store": "octjax.storage.store",
    "pair_masks": "octjax.data.pairs",
    "predict": "octjax.commands.predict",
    "prepare": "octjax.commands.prepare",
    "pretrain": "octjax.commands.pretrain",
    "report": "octjax.commands.report",
    "simulate": "octjax.commands.simulate",
    "train": "octjax.commands.train",
    "validate": "octjax.commands.validate",
}
__all__ = [*_HOMES, "consortium", "losses"]
_STARTING_JAX = (
    *("evaluate", "explain", "export", "federate", "load_encoder"),
    *("predict", "pretrain", "train", "validate"),
)


def __getattr__(name: str) -> Any:
    if name in ("consortium", "losses"):
        return importlib.import_module(f"octjax.{name}")
    if name in _HOMES:
        found = getattr(importlib.import_module(_HOMES[name]), name)
        return _on_all_cores(found) if name in _STARTING_JAX else found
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
