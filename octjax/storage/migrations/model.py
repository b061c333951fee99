"""Gives older models the form of format 3. Format 1 had a layout for each kind of file."""

import json
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
_UNETS = {"segmenter", "outliner"}
_LATER_FIELDS = {
    *("codes", "last_free_label", "competing_label", "competing_status", "time_unit", "counted_from"),
    *("event_times", "left_stage", "protocol", "competing", "mean_outputs"),
}


def is_format_1(old: Any) -> bool:
    """Whether this description is that of a run's heads, of an export of heads, or of a U-Net."""
    return isinstance(old, list) or (old.get("format_version") == 1 and bool(old.keys() & {"tasks", *_UNETS}))


def from_format_1(old: Any, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    if isinstance(old, list):
        models, encoders = [_label_model(head) for head in old], []
    elif "segmenter" in old:
        return _unet(_of_vessels(old), {f"unet/{name}": array for name, array in tensors.items()})
    elif "outliner" in old:
        return _unet(old, tensors)
    else:
        models = [_label_model(one["predictor"], one["encoder"], one["provenance"]) for one in old["tasks"]]
        encoders = [json.loads(metadata["octjax"]) for metadata in old["encoders"]]
        tensors = {name.removeprefix("task"): array for name, array in tensors.items()}
    return {"format_version": 2, "encoders": encoders, "models": models}, tensors


def from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """No head had a pooler, so even one that was made with `--unit` answers for single scans."""
    for model in old["models"]:
        if model["kind"] == "labels":
            model["settings"]["head"] |= {"pooler": None, "privacy": None}
    return old | {"format_version": 3}


def as_fingerprinted(settings: Any) -> Any:
    """Leaves out the fields that tasks and heads have gained, as validations record a fingerprint."""
    if not isinstance(settings, dict):
        return settings
    later = {
        *_LATER_FIELDS,
        *(name for name in ("pooler", "privacy", "covariates", "usual_risks") if not settings.get(name)),
    }
    return {name: as_fingerprinted(value) for name, value in settings.items() if name not in later}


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


def _unet(old: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    facts, encoders = old["facts"], [json.loads(old["backbone"]["octjax"])] if old["backbone"] else []
    settings = old["outliner"] | {name: old.get(name) for name in ("mean", "std", "validation")}
    settings |= {"target_kind": old["method"], "target": old["outlines"]}
    settings["counts"] = {name: facts[name] for name in ("train_scans", "train_patients") if name in facts}
    past = {name: facts.get(name, False) for name in ("simulated", "unknown_past")}
    model = {
        "kind": "segmentation",
        "name": facts["network"],
        "task_name": old["method"].replace("vessels", "segmentation"),
        "preparation": old["preparation"],
        "encoder": 0 if encoders else None,
        "provenance": {"training": facts["network"], **past},
        "internal": None,
        "settings": settings,
    }
    renamed = {f"0/{name}".replace("0/backbone/", "encoder0/"): array for name, array in tensors.items()}
    steps = {name: old.get(name) for name in ("step", "steps")}
    return {"format_version": 2, **steps, "encoders": encoders, "models": [model]}, renamed


def _of_vessels(old: dict[str, Any]) -> dict[str, Any]:
    """Gives the vessel U-Net's own description the form of the other U-Nets'."""
    return old | {
        "method": "vessels",
        "outlines": {"names": ["vessel"], "learnt": [True], "ignore_index": 255},
        "outliner": old["segmenter"],
        "backbone": None,
        "mean": [0.0] * old["channels"],
        "std": [1.0] * old["channels"],
        "facts": {"network": old["segmenter"]["architecture"]},
        "validation": old["validation_dice"],
    }
