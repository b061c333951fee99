"""Lets a run resume as it began: with the settings that its bundled config had, and computed as it was."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from ml_collections import ConfigDict

from octjax.config.loading import load_config
from octjax.config.specs import TrainingSpec
from octjax.errors import warn
from octjax.runs.run import Run
from octjax.targets.task import Task
from octjax.training.precision import has_bfloat16

AnySpec = TypeVar("AnySpec", bound=TrainingSpec)


class Change(NamedTuple):
    """Each key has its former and present value. Runs with the former ones do not record those `added`."""

    added: dict[str, tuple[Any, Any]]
    changed: dict[str, tuple[Any, Any]]
    gain: str


CHANGES = {
    "tc:small": Change(
        {"objective.same_view": (False, True)},
        {"objective.upsilon": (0.01, 0.0), "optimizer.learning_rate": (2e-3, 6e-3)},
        "with which the forecast follows time better",
    ),
    "adapt:small": Change(
        {"readout.viewed": (1.0, 0.35), "readout.largest_size": (None, (140, 168))},
        {"batch_size": (24, 16)},
        "which take half the time",
    ),
}


def as_begun(config: ConfigDict | str, workdir: Path, record: dict[str, Any] | None = None) -> ConfigDict:
    """Returns the config, with any bundled value that has changed since the run in `workdir` put back.

    `record` has the run's settings, if the workdir holds no run of its own yet.
    """
    config = config if isinstance(config, ConfigDict) else load_config(config)
    if record is None:  # a consortium's forecast keeps its protocol in the terms that its sites agreed on
        config = _with_its_protocol(config, record := _record(workdir), workdir)
    if record.get("method") != config.get("method") or record.get("method") == "evaluation":
        return config
    then = ConfigDict(record)
    for name, (added, changed, gain) in CHANGES.items():
        if any(then.get(key) is not None or config.get(key) != now for key, (_, now) in added.items()):
            continue
        former = {
            key: values[0] for key, values in changed.items() if (then.get(key), config.get(key)) == values
        }
        config = copy.deepcopy(config)
        config.update_from_flattened_dict(former)
        with config.unlocked():
            for key, (value, _) in added.items():
                del config[key]  # The record is written again, and must still lack it next time.
                former[key] = value
        warn(
            f"{workdir} began with an earlier {name}, and keeps its recorded settings "
            f"({', '.join(f'{key}={value}' for key, value in former.items())}). For the present ones, "
            f"{gain}, choose a new workdir."
        )
    return config


def _with_its_protocol(config: ConfigDict, record: dict[str, Any], workdir: Path) -> ConfigDict:
    """Keeps Emre's protocol for a forecast that began when there was no other."""
    if "task" in config and "task" in record:
        began = Task.recorded(record["task"]).protocol == "emre" and not config.task.get("protocol")
    else:  # an evaluation has nothing to resume, so one that names its protocol is simply another run
        began = any(
            Task.recorded(x).protocol and "protocol" not in x for x in record.get("tasks", {}).values()
        )
    if not began:
        return config
    with (config := copy.deepcopy(config)).unlocked():
        own = [task for task in config.get("tasks", {}).values() if Task(**task).is_forecast]
        for task in [config.get("task"), config.get("outcome"), *own]:
            if task is not None:
                task.protocol = "emre"
    warn(
        f"{workdir} began with Emre et al.'s protocol, and keeps it. For risks that allow for censoring and "
        "for the time between visits, choose a new workdir."
    )
    return config


def as_computed(spec: AnySpec, workdir: Path) -> AnySpec:
    """Settles what the spec leaves to the processor as the run in `workdir` did, on its kind of device."""
    if not (record := _record(workdir)):
        return spec
    # Before runs recorded it, a CPU's `auto` was float32.
    then = record.get("computed", {"backend": "cpu", "precision": "float32", "variants": None})
    if then["backend"] != jax.default_backend():
        return spec
    if spec.precision == "auto" and then["precision"] == "bfloat16" and not has_bfloat16():
        warn(f"{workdir} began in bfloat16, which this processor lacks, so it goes on in float32.")
        return spec
    variants = spec.variants
    if variants is None and record.get("variants") is None and then["variants"] is not None:
        variants = tuple(then["variants"])
    precision = then["precision"] if spec.precision == "auto" else spec.precision
    settled = replace(spec, precision=precision, variants=variants)
    settled.values.update(spec.values)
    return settled


def _record(workdir: Path) -> dict[str, Any]:
    run = Run(workdir)
    record = run.record if (run.path / Run.RECORD).exists() else {}
    return record if run.has_results() or record.get("kind") == "evaluation" else {}
