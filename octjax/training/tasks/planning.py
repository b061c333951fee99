"""Chooses the training task that a spec describes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from octjax.errors import InputError
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.codes import as_codes
from octjax.training.config.specs import (
    PretrainingSpec,
    SegmentationSpec,
    SupervisedSpec,
    TrainingSpec,
)
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.tasks.segmentation import SegmentationTask
from octjax.training.tasks.supervised import SupervisedTask, declared_task


def plan_task(spec: TrainingSpec, store: Store, label: str = "") -> TrainingTask:
    if isinstance(spec, SupervisedSpec):
        task = declared_task(spec.task, label)
        return SupervisedTask.plan(spec, store, InitialWeights.load(spec), task, label or task.label)
    if label:
        raise InputError("This config learns from no label column, so it takes no --label.")
    if isinstance(spec, SegmentationSpec):
        return SegmentationTask.plan(spec, store, InitialWeights.load(spec))
    assert isinstance(spec, PretrainingSpec)
    return PretrainingTask.plan(spec, store)


def with_codes(spec: Any, label: str, codes: str | Sequence[str], workdir: Path) -> Any:
    """Returns the spec with `--codes` in its task. A run that has begun reads its label as it did."""
    if not isinstance(spec, SupervisedSpec):
        if codes:
            raise InputError("This config learns from no label column, so it takes no --codes.")
        return spec
    task, run = replace(spec.task, codes=as_codes(spec.task.codes) + as_codes(codes)), Run(workdir)
    then = record.task if (record := run.begun()) else None
    if then and then.label == (label or task.label).partition("=")[0] and not task.is_forecast:
        pair = then.negative + then.positive  # which fixes the positive one of two classes
        task = replace(task, classes=task.classes or (pair if len(pair) == 2 else ()))
        task = replace(task, codes=task.codes or then.codes)
    return spec if task == spec.task else spec.updated(task=task)
