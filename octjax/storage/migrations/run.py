"""Gives a run's record of format 1 the form of format 2. Format 1 gained keys from release to release."""

from pathlib import Path
from typing import Any

from octjax.errors import InputError
from octjax.storage.run_record import ANY_CONFIG, Defaults

# What a run did if its record lacks the key.
_OPTIMIZER = {"name": "adamw", "cosine": True, "decay_kernels_only": False}
_READOUT = {"features": None, "scans": 20_000, "shrinkage": 0.3, "viewed": 1.0, "largest_size": None}
_TC = {"gap_scale": 1.0, "same_view": False}
_COMPUTED = {"backend": "cpu", "precision": "float32", "variants": None}
_VESSELS: dict[str, Any] = {
    "method": "segmentation",
    "vessels": True,
    "classes": ["vessel"],
    "ignore_index": 255,
}
_VESSELS |= {"start_from": None, "label_count": None, "validation_scans": None, "trainable": {}}
_EVALUATION = {"precision": "float32", "cross_validate": 0, "covariates": [], "unit": "scan"}


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    about = old["octjax"] | {"format_version": 2, "store": {"changes": 0} | old["octjax"]["store"]}
    record: dict[str, Any] = old | {"kind": _kind(old), "octjax": about}
    if record["kind"] in ("evaluation", "validation"):
        return _tested(record)
    record = {"computed": _COMPUTED, "start_path": record.get("start_from") or ""} | record
    record["optimizer"] = _OPTIMIZER | record["optimizer"]
    if record["kind"] == "pretraining":
        record["bundled_defaults"] = former_defaults(old)
        record["readout"] = _READOUT | record.get("readout", {})
        record["trainable"] = {"blocks": None, "lora_rank": None} | record.get("trainable", {})
        if record["method"] == "tc" and record["objective"]:
            record["objective"] = _TC | record["objective"]
    elif record["method"] == "unet":
        record = vessels_as_segmentation(record)
    elif record["kind"] != "segmentation":
        task = record["task"]
        if _had_emres_protocol(task):
            record["task"] = upgrade_task(task)
            record["bundled_defaults"] = {ANY_CONFIG: {"task.protocol": "emre"}}
        else:  # No value was taken for a code.
            record["task"] = {"codes": [f"{task['label']}=numbers"]} | task
    if "sites_scans_steps" in record and "consortium" not in record:  # Simulated sites withheld nothing.
        defaults = record.setdefault("bundled_defaults", {})
        defaults[ANY_CONFIG] = defaults.get(ANY_CONFIG, {}) | {"federation.min_patients": 1}
        record["federation"] = record["federation"] | {"min_patients": 1}
    return record


def vessels_as_segmentation(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a record or a config of the former method "unet" as one of `segmentation`."""
    renamed = {key.replace("masks_digest", "outlines_digest"): value for key, value in config.items()}
    return renamed | _VESSELS | {"optimizer": config["optimizer"] | {"backbone_rate": 1.0}}


def former_defaults(config: dict[str, Any]) -> Defaults:
    """Returns what the bundled configs that have changed since held when this config was stored."""
    defaults: Defaults = {}
    if config.get("method") == "tc" and "same_view" not in (config["objective"] or {}):
        rates = {"objective.upsilon": 0.01, "optimizer.learning_rate": 2e-3}
        defaults["tc:small"] = {"objective.same_view": False, **rates}
    if "readout" in config and "viewed" not in config["readout"]:
        defaults["adapt:small"] = {"batch_size": 24, "readout.viewed": 1.0, "readout.largest_size": None}
    pairs = config.get("pairs") or {}
    if pairs.get("rule") in ("same_eye", "later_visit", "auto") and "register" not in pairs:
        defaults[ANY_CONFIG] = {"pairs.register": False}
    return defaults


def check_names_are_free(old: dict[str, Any], tables: list[Path]) -> None:
    """The first release, which recorded no `kind`, wrote none of these tables, so any is its user's."""
    if "kind" not in old and (taken := [path for path in tables if path.exists()]):
        raise InputError(
            f"This run now writes a {taken[0].name} of its own. Move {taken[0]} elsewhere.", "run-file"
        )


def _kind(record: dict[str, Any]) -> str:
    by_method = {"supervised": "supervised", "unet": "segmentation", "evaluation": "evaluation"}
    inferred = "study" if "study" in record else by_method.get(record["method"], "pretraining")
    return record.get("kind") or inferred


def _tested(record: dict[str, Any]) -> dict[str, Any]:
    if forecasts := [name for name, task in record.get("tasks", {}).items() if _had_emres_protocol(task)]:
        record["tasks"] = {name: upgrade_task(task) for name, task in record["tasks"].items()}
        keys = ["outcome.protocol", *(f"tasks.{name}.protocol" for name in forecasts)]
        record["bundled_defaults"] = {ANY_CONFIG: dict.fromkeys(keys, "emre")}
    if record["kind"] != "evaluation":
        return record
    defaults = record.get("bundled_defaults", {}).get(ANY_CONFIG, {}) | {"probes.standard.small_cohort": None}
    defaults |= dict.fromkeys(
        ["probes.standard.self_training", "probes.standard.balanced_decisions", "fewest_tested"]
    )
    return _EVALUATION | record | {"bundled_defaults": {ANY_CONFIG: defaults}}


def upgrade_task(task: dict[str, Any]) -> dict[str, Any]:
    """A forecast that names no protocol had Emre's."""
    return task | {"protocol": "emre"} if _had_emres_protocol(task) else task


def _had_emres_protocol(task: dict[str, Any]) -> bool:
    return "protocol" not in task and (task["kind"] == "time" or task["window_days"] is not None)
