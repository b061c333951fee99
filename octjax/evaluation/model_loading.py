"""Turns what a user gives as `--model`, a run or a model file, into the models that it holds."""

from typing import Any

import numpy as np

from octjax.common.files import Location
from octjax.errors import warn
from octjax.evaluation.model_file import Model, as_earlier
from octjax.inference import load
from octjax.storage.store import Store
from octjax.training.tasks.predictor import preparation


def load_models(
    source: Location, encoder: str | None = None, task: str | None = None, precision: str = "float32"
) -> list[Model]:
    return list(map(as_earlier, load.load_models(source, encoder, task, precision)))


def load_model(
    source: Location, encoder: str | None, task: str | None, label: str, precision: str = "float32"
) -> Model:
    return as_earlier(load.load_model(source, encoder, task, label, precision))


def warn_of_preparation(learnt: dict[str, Any], store: Store) -> str:
    """Warns if the store's scans were prepared unlike the training scans, and returns the warning or ""."""
    differing = [
        name for name, value in preparation(store).items() if not np.array_equal(value, learnt[name])
    ]
    if not differing:
        return ""
    settings = ", ".join(f"{name} {learnt[name]}" for name in differing)
    warn(
        text
        := f"The model learnt from scans prepared with {settings}, unlike these. It may do worse on them."
    )
    return text
