"""Gives models of format 1 the form of format 2. Format 1 had a layout for each kind of file."""

import json
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
_UNETS = {"segmenter", "outliner"}


def is_format_1(old: Any) -> bool:
    """Whether this description is that of a run's heads, of an export of heads, or of a U-Net."""
    return isinstance(old, list) or (old.get("format_version") == 1 and bool(old.keys() & {"tasks", *_UNETS}))


def from_format_1(old: Any, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    if isinstance(old, list):
        models, encoders = [_label_model(head) for head in old], []
    else:
        models = [_label_model(one["predictor"], one["encoder"], one["provenance"]) for one in old["tasks"]]
        encoders = [json.loads(metadata["octjax"]) for metadata in old["encoders"]]
        tensors = {name.removeprefix("task"): array for name, array in tensors.items()}
    return {"format_version": 2, "encoders": encoders, "models": models}, tensors


def _label_model(old: dict[str, Any], encoder: int | None = None, provenance: Any = ()) -> dict[str, Any]:
    task = old["task"]
    if task["kind"] == "conversion":  # A time to an event is now tested on spans, whenever it was fitted.
        task = {"protocol": "emre"} | task
    settings = {name: old[name] for name in ("synthesis_days", "head", "surfaces")}
    return {
        **{name: old[name] for name in ("preparation", "source", "digest")},
        **{"kind": "labels", "name": old["encoder"], "task_name": old["name"], "encoder": encoder},
        "provenance": dict(provenance),
        "internal": old.get("inside"),
        "settings": settings | {"task": task, "statistics": old.get("statistics")},
    }
