"""Chooses the training task that a spec describes."""

from octjax.config.specs import OutlineSpec, PretrainingSpec, SupervisedSpec, TrainingSpec, VesselSpec
from octjax.data.store import Store
from octjax.errors import InputError
from octjax.tasks.base import TrainingTask
from octjax.tasks.initial_weights import InitialWeights
from octjax.tasks.outlines import OutlineTask
from octjax.tasks.pretraining import PretrainingTask
from octjax.tasks.supervised import SupervisedTask, declared_task
from octjax.tasks.vessels import VesselTask


def plan_task(spec: TrainingSpec, store: Store, label: str = "") -> TrainingTask:
    if isinstance(spec, SupervisedSpec):
        task = declared_task(spec.task, label)
        return SupervisedTask.plan(spec, store, InitialWeights.load(spec), task, label or task.label)
    if label:
        raise InputError("This config learns from no label column, so it takes no --label.")
    if isinstance(spec, OutlineSpec):
        return OutlineTask.plan(spec, store, InitialWeights.load(spec))
    if isinstance(spec, VesselSpec):
        return VesselTask.plan(spec, store)
    assert isinstance(spec, PretrainingSpec)
    return PretrainingTask.plan(spec, store)
