"""What a federated study will train: its labels, its sites, and a federation for each arm and seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from octjax.configs import rop_study
from octjax.errors import BadConfig, BadOption, InputError, some, warn
from octjax.federation.core.client import held_rows
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.partition import assign_sites
from octjax.federation.core.simulation import Simulation, members
from octjax.federation.study.arms import Arm, as_ordinary, as_private, plan_arms
from octjax.networks.vit import ViT
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.kinds import resolve, target_class
from octjax.targets.labels.classification import Classification
from octjax.training.config.specs import StudySpec
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import Validation
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.planning import task_class
from octjax.training.tasks.private_checks import check_label
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.supervised import SupervisedTask, declared_task

TEST_LOGITS = "test_logits.npy"
"""In a finished model's folder, for every scan or unit of the test split."""


@dataclass(frozen=True, eq=False)
class PooledSimulation(Simulation):
    """Validates on the sites' scans themselves, so that bins set no arm of a study apart from the others."""

    task: SupervisedTask

    def validate(self, weights: Weights, saving: bool = False, number: int = 0) -> Validation | None:
        rows = np.concatenate([client.validation for client in self.clients])
        return self.task.evaluate_fn(rows, self.spec.seed, everywhere=True)(weights) if len(rows) else None


@dataclass(frozen=True, eq=False)
class StudyPlan:
    spec: StudySpec
    tasks: Mapping[str, SupervisedTask]
    """For the "reference" labels, and any "clinical" ones."""
    ordered: bool
    """Whether the classes are grades."""
    site_of: pd.Series
    sites: Mapping[str, list[str]]
    """The sites that train on the "reference" labels, and on any "clinical" ones."""
    mesh: DataMesh
    private: SupervisedTask | None = None
    """Its copies for each ε share the outputs of the frozen layers."""

    @classmethod
    def make(cls, spec: StudySpec, store: Store, labels: Sequence[str], mesh: DataMesh) -> "StudyPlan":
        declared = _tasks(spec, store, labels)
        ordered, initial = _is_ordered(spec, store, declared["reference"]), InitialWeights.load(spec)
        names = {source: task.label for source, task in declared.items()}
        names["reference"] = labels[0] if labels else names["reference"]
        kind = cast(type[SupervisedTask], task_class(spec))
        tasks = {key: kind.plan(spec, store, names[key], initial, declared[key]) for key in names}
        site_of = assign_sites(spec, store, declared["reference"].label)
        plan = cls(spec, tasks, ordered, site_of, {key: members(tasks[key], site_of) for key in tasks}, mesh)
        if not plan.reference.labels.known[plan.tested].any():
            raise InputError(
                f"No test scan of {store.path} has the label {names['reference']}. "
                "Prepare it with another --split.",
                "no-labels",
            )
        if not spec.study.epsilons:
            return plan
        return replace(plan, private=_made_private([*tasks.values()][-1], spec.study.epsilons[0]))

    @property
    def reference(self) -> SupervisedTask:
        return self.tasks["reference"]

    @property
    def seeds(self) -> range:
        return range(self.spec.seed, self.spec.seed + self.spec.study.seeds)

    @cached_property
    def arms(self) -> list[Arm]:
        return plan_arms(list(self.tasks), [*self.sites.values()][-1], self.spec.study.epsilons or ())

    @cached_property
    def tested(self) -> Rows:
        return np.flatnonzero(self.reference.store.scans["split"] == "test")

    def rows(self, labels: str, sites: Sequence[str]) -> list[Rows]:
        """Returns the training and the validation rows that these sites have, with the `labels` named."""
        return held_rows(self.tasks[labels], self.site_of.isin(sites).to_numpy())

    def folder(self, run: Run, arm: Arm, seed: int) -> Path:
        if self.spec.sums_gradients and self.spec.privacy.sampling_rate == 1 and arm.training != "private":
            seed = self.spec.seed  # Nothing is drawn at random, so all seeds would give this model.
        return run.path / Run.MODELS / arm.folder(self.arms.index(arm) + 1, seed)

    def simulation(self, arm: Arm, seed: int) -> Simulation:
        task, everyone, rules = self.tasks[arm.trained_on], self.sites[arm.trained_on], self.spec.federated
        spec = task.spec.updated(seed=seed, federation=replace(rules, min_patients=rules.min_patients or 1))
        sites = {name: [name] for name in everyone}
        if arm.training == "private":
            assert self.private
            task, spec = self.private, as_private(spec, arm.epsilon)
        elif arm.training != "federated":
            sites = {arm.trained_at: [arm.trained_at]} if arm.trained_at else {"pooled": everyone}
            spec = as_ordinary(spec, len(everyone), arm.trained_at)
        held = {name: self.site_of.isin(own).to_numpy() for name, own in sites.items()}
        return PooledSimulation.open(replace(task, spec=spec), self._training, held, self.mesh)

    @cached_property
    def _training(self) -> LocalTraining:
        """The labels are data, so one compiled step serves every model."""
        return LocalTraining(self.reference)


def _made_private(task: SupervisedTask, epsilon: float) -> SupervisedTask:
    """Refuses, before any model is trained, what a run with an ε would."""
    if not (task.spec.sums_gradients or (isinstance(task.model.encoder, ViT) and task.model.fixed)):
        raise BadConfig(
            "config.study.epsilons needs a network that can be trained privately. Use --config "
            "privacy_study, which trains a head on any encoder, or start from a ViT with "
            "--config.trainable.blocks=1.",
            "not-private",
        )
    check_label(task.labels.task)
    task = replace(task, spec=as_private(task.spec, epsilon)).made_private()
    return replace(task, splits=task.pooled_splits())


def _tasks(spec: StudySpec, store: Store, labels: Sequence[str]) -> dict[str, Task]:
    clinical = "".join(labels[1:]) or spec.study.clinical_label
    if len(labels) == 1 and clinical == rop_study.get_config().study.clinical_label:
        clinical = ""  # the bundled name goes with the bundled reference
    if len(labels) > 2 or Task.parse(clinical) != Task(clinical):
        raise BadOption(
            "A study takes --label REFERENCE, or --label REFERENCE CLINICAL. The second is only a "
            "column's name: it has the classes of the first."
        )
    declared = declared_task(spec.task, "".join(labels[:1]))
    try:
        task, grades = resolve(declared, store), _grades(spec)
        if not isinstance(target := target_class(task.kind)(task), Classification):
            what = "a measurement" if target.continuous else "another kind of label"
            raise InputError(f"A study compares classifiers, but {task.label} is {what}.", "wrong-task")
        if task.kind == "window":
            raise BadConfig(
                "A study has no censoring weights. If every eye was followed for the whole window, or only "
                "ranks matter, pass --config.task.protocol=emre."
            )
        names = () if declared.positive or declared.negative else target.class_names
        ungraded = [name for name in names if name not in grades]
        if names and not ungraded:
            task = resolve(replace(declared, classes=tuple(sorted(names, key=grades.index))), store)
        elif len(ungraded) < len(names):
            warn(
                f"config.study.grades lacks {some(ungraded)}, so is unused. The last class is {names[-1]}.",
                "grade-order",
            )
        if not clinical:
            return {"reference": task}
        return {"reference": task, "clinical": resolve(replace(task, label=clinical), store)}
    except InputError as error:
        hint = " Name your columns with --label REFERENCE CLINICAL, or one with --label COLUMN."
        raise InputError(f"{error}{'' if labels else hint}", error.code) from None


def _is_ordered(spec: StudySpec, store: Store, task: Task) -> bool:
    if set(task.classes) <= set(_grades(spec)) or pd.api.types.is_numeric_dtype(store.scans[task.label]):
        return True  # so is any task of two classes, which lists none
    warn(
        f"The classes of {task.label} ({some(list(task.classes))}) are in no known order, so AUROC is a mean "
        "over them and kappa is unweighted. Order them with --config.study.grades=MILDEST,...,WORST.",
        "no-order",
    )
    return False


def _grades(spec: StudySpec) -> list[str]:
    return [str(grade) for grade in spec.study.grades or ()]
