"""Self-supervised pretraining, evaluation and federated learning on retinal scans, in JAX."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

__version__ = "0.1.0"

# Each name is imported when first used, so that `import octjax` and `octjax --help` are quick.
_HOMES = {
    "InputError": "octjax.errors",
    "Objective": "octjax.objectives.base",
    "PairRule": "octjax.data.pairs",
    "evaluate": "octjax.workflows.evaluate",
    "explain": "octjax.workflows.explain",
    "export": "octjax.workflows.export",
    "fedavg": "octjax.federation.averaging",
    "federate": "octjax.workflows.federate",
    "inspect": "octjax.workflows.inspect",
    "load_config": "octjax.config.loading",
    "load_encoder": "octjax.encoders.load",
    "open_store": "octjax.data.store",
    "pair_masks": "octjax.data.pairs",
    "predict": "octjax.workflows.predict",
    "prepare": "octjax.workflows.prepare",
    "pretrain": "octjax.workflows.pretrain",
    "report": "octjax.workflows.report",
    "simulate": "octjax.workflows.simulate",
    "train": "octjax.workflows.train",
    "validate": "octjax.workflows.validate",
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
    from octjax.training.cpu import use_all_cores

    @functools.wraps(function)
    def on_all_cores(*arguments: Any, **keywords: Any) -> Any:
        use_all_cores()
        return function(*arguments, **keywords)

    on_all_cores.__module__ = __name__  # where pickle looks for it
    return on_all_cores


def __dir__() -> list[str]:
    return sorted(__all__)
