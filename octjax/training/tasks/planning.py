"""Chooses the training task that a spec describes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from octjax.errors import BadOption
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.base import POOLINGS, UNITS
from octjax.targets.codes import as_codes
from octjax.training.config.specs import SupervisedSpec, TrainingSpec
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.tasks.private_head import PrivateHeadTask
from octjax.training.tasks.segmentation import SegmentationTask
from octjax.training.tasks.supervised import SupervisedTask

TASKS: dict[str, type[TrainingTask]] = {
    "pretraining": PretrainingTask,
    "supervised": SupervisedTask,
    "study": SupervisedTask,
    "segmentation": SegmentationTask,
}
"""By a config's `kind`."""


def task_class(spec: TrainingSpec) -> type[TrainingTask]:
    return PrivateHeadTask if spec.method == "private_head" else TASKS[spec.kind]


def plan_task(spec: TrainingSpec, store: Store, label: str = "") -> TrainingTask:
    return task_class(spec).plan(spec, store, label)


def with_unit(spec: Any, unit: str, pooling: str) -> Any:
    """Returns the spec with any `--unit` and `--pooling` in place of its own."""
    if not isinstance(spec, SupervisedSpec):
        if unit or pooling:
            raise BadOption("This config learns from no label column, so it takes no --unit or --pooling.")
        return spec
    for flag, value, choices in (("--unit", unit, UNITS), ("--pooling", pooling, POOLINGS)):
        if value and value not in choices:
            raise BadOption(f"{flag} is one of {', '.join(choices)}, not {value!r}.")
    if (unit := unit or spec.unit) != "scan":
        spec = spec.updated(unit=unit, pooling=pooling or spec.pooling, slices_per_unit=spec.slices_per_unit)
        spec.check()
    elif pooling or spec.slices_per_unit or (spec.unit, spec.pooling) != ("scan", SupervisedSpec.pooling):
        raise BadOption(
            "Single scans cannot be pooled. Add --unit visit, or leave out the settings of units."
        )
    return spec


def with_codes(spec: Any, label: str, codes: str | Sequence[str], workdir: Path) -> Any:
    """Returns the spec with `--codes` in its task. A run that has begun reads its label as it did."""
    if TASKS[spec.kind] is not SupervisedTask:
        if codes:
            raise BadOption("This config learns from no label column, so it takes no --codes.")
        return spec
    task, run = replace(spec.task, codes=as_codes(spec.task.codes) + as_codes(codes)), Run(workdir)
    then = record.task if (record := run.begun()) else None
    if (
        then
        and then.label in (named := label or task.label, named.partition("=")[0])
        and not task.is_forecast
    ):
        pair = then.negative + then.positive  # which fixes the positive one of two classes
        task = replace(task, classes=task.classes or (pair if len(pair) == 2 else ()))
        task = replace(task, codes=task.codes or then.codes)
    return spec if task == spec.task else spec.updated(task=task)
