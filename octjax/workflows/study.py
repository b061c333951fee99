"""`octjax federate --config rop_study`: trains every arm with every seed, and tests each on the reference."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from octjax.data.problems import some
from octjax.data.store import Store
from octjax.errors import InputError, warn
from octjax.evaluation.leakage import check_overlap, identities
from octjax.evaluation.subsets import Rows
from octjax.evaluation.tasks import Task, resolve
from octjax.federation.arms import Arm, ordinary_rules, plan_arms
from octjax.federation.fitting import fit
from octjax.federation.local import LocalTraining
from octjax.federation.placement import copy_on
from octjax.federation.rounds import Federation, Rules
from octjax.federation.sites import members, open_sites, set_work
from octjax.files import whole_file
from octjax.training.devices import DataMesh
from octjax.training.resume import claim
from octjax.training.run import Run
from octjax.workflows.federating import assign_sites, learnt_from, local_training, plan_record, read_rules
from octjax.workflows.labelled import Labelled, declared_task
from octjax.workflows.starting import Start
from octjax.workflows.study_results import Trained, write_results

logger = logging.getLogger(__name__)

OUTPUTS = "test_logits.npy"


def run_study(config: ConfigDict, store: Store, workdir: Path, labels: Sequence[str]) -> Run:
    if config.federation.local_steps or not config.federation.local_epochs:
        raise InputError(
            "A study gives every model equal epochs. Set config.federation.local_epochs, not steps."
        )
    tasks, ordered = _tasks(config, store, labels)
    start, name = Start.load(config), labels[0] if labels else config.task.label
    lessons = {
        own: Labelled.plan(config, store, start, task, name if own == "reference" else task.label)
        for own, task in tasks.items()
    }
    site_of = assign_sites(config, store, tasks["reference"].label)
    sites = {own: members(lesson, site_of, config.federation.sites) for own, lesson in lessons.items()}
    study = _Study(config, lessons, site_of, sites)
    if not lessons["reference"].labels.known[study.tested].any():
        raise InputError(
            f"No test scan of {store.path} has the label {name}. Prepare it with another --split."
        )

    learnt = {own: study.federation(Arm("", "central", own), config.seed).sites for own in lessons}
    rows = {own: learnt_from(pooled, validation=True) for own, pooled in learnt.items()}
    seen = start.seen(store, np.unique(np.concatenate(list(rows.values()))))
    overlap = check_overlap("The models", seen, identities(store, study.tested), config.allow_overlap)
    record = lessons["reference"].record(rows["reference"])
    record["study"] |= {f"{own}_digest": lessons[own].record(rows[own])["labels_digest"] for own in lessons}
    record["study"] |= {"clinical_label": tasks["clinical"].label if "clinical" in tasks else ""}

    arms, seeds = (
        plan_arms(list(lessons), [*sites.values()][-1]),
        range(config.seed, config.seed + config.study.seeds),
    )
    trained: dict[Arm, list[Trained]] = {arm: [] for arm in arms}
    with claim(workdir, record, store, seen, {}) as run:
        total = len(arms) * len(seeds)
        logger.info(f"{len(arms)} ways of training × {len(seeds)} seeds, on {study.mesh}.")
        for done, (seed, (number, arm)) in enumerate(product(seeds, enumerate(arms, 1)), 1):
            folder = run.path / Run.MODELS / arm.folder(number, seed)
            trained[arm].append(study.train(arm, seed, folder, f"{done}/{total}: {arm.model}, seed {seed}"))
        federation = study.federation(
            next(arm for arm in arms[::-1] if arm.training == "federated"), config.seed
        )
        write_results(run, config, lessons, site_of, ordered, federation, trained, overlap)
    return run


@dataclass(frozen=True, eq=False)
class _Study:
    config: ConfigDict
    lessons: Mapping[str, Labelled]
    site_of: pd.Series
    sites: Mapping[str, list[str]]
    """For each of the labels, the sites that train on them."""

    @cached_property
    def mesh(self) -> DataMesh:
        return DataMesh()

    @cached_property
    def tested(self) -> Rows:
        return np.flatnonzero(self.lessons["reference"].store.scans["split"] == "test")

    @cached_property
    def train_locally(self) -> LocalTraining:
        """The labels are data, so one compiled step serves every model."""
        return local_training(self.config, self.lessons["reference"])

    def federation(self, arm: Arm, seed: int) -> Federation:
        names = [arm.trained_at] if arm.trained_at else self.sites[arm.trained_on]
        together = self.site_of.isin(names).to_numpy()
        lesson, rules = self.lessons[arm.trained_on].among(together), read_rules(self.config)
        epochs = self.config.federation.local_epochs
        if arm.training == "federated":
            held = {name: self.site_of.eq(name).to_numpy() for name in names}
        else:
            count = len(self.sites[arm.trained_on])
            held, rules = (
                {arm.trained_at or "pooled": together},
                ordinary_rules(rules, epochs, rules.per_round(count) / count),
            )
        sites = open_sites(lesson, lesson.store.scans, held, seed, validate=True)
        sites = set_work(sites, local_epochs=epochs if arm.training == "federated" else 1)
        return Federation(lesson, sites, rules, seed, self.train_locally, self.mesh)

    def train(self, arm: Arm, seed: int, folder: Path, description: str) -> Trained:
        """Leaves an ordinary run in `folder`. Once its test logits are there, it needs no checkpoints."""
        if not (folder / OUTPUTS).exists():
            lesson, federation = self.lessons[arm.trained_on], self.federation(arm, seed)
            rows = learnt_from(federation.sites, validation=True)
            record = (
                _with_rules(lesson.record(rows), federation.rules) | plan_record(federation) | {"seed": seed}
            )
            with claim(folder, record, lesson.store, lesson.start.seen(lesson.store, rows), {}) as run:
                weights = fit(federation, run, self.config.checkpoint_every, description)
                with whole_file(folder / OUTPUTS) as file:
                    np.save(file, lesson.outputs(copy_on(self.mesh.devices[0], weights), self.tested))
        shutil.rmtree(folder / Run.CHECKPOINTS, ignore_errors=True)
        try:
            return Trained(np.load(folder / OUTPUTS), Run(folder).metrics)
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{folder} is damaged ({error}). Delete it, and that model is trained again."
            ) from error


def _with_rules(record: dict, rules: Rules) -> dict:
    """A model's own record: the study's, with the rules that it really followed."""
    followed = {name: value for name, value in asdict(rules).items() if name in record["federation"]}
    own = {name: value for name, value in record.items() if name != "study"}
    return own | {"rounds": rules.rounds, "federation": record["federation"] | followed}


def _tasks(config: ConfigDict, store: Store, labels: Sequence[str]) -> tuple[dict[str, Task], bool]:
    """The reference task and any clinical one, and whether their classes are in order."""
    if len(labels) > 2:
        raise InputError("A study takes --label REFERENCE, or --label REFERENCE CLINICAL.")
    clinical = "".join(labels[1:]) if labels else config.study.clinical_label
    try:
        task = resolve(declared_task(config, "".join(labels[:1])), store)
        if task.regression:
            raise InputError(f"A study compares classifiers, but {task.label} is a measurement.")
        grades = [str(grade) for grade in config.study.grades]
        if graded := task.kind == "multiclass" and set(task.classes) <= set(grades):
            task = replace(task, classes=tuple(sorted(task.classes, key=grades.index)))
        elif (
            task.kind == "binary"
            and {*task.negative, *task.positive} <= set(grades)
            and not _has_sides(config, labels)
        ):
            mild, severe = sorted((*task.negative, *task.positive), key=grades.index)
            task = replace(task, negative=(mild,), positive=(severe,))
        tasks = {"reference": task}
        if clinical:
            tasks["clinical"] = resolve(replace(task, label=Task.parse(clinical).label), store)
    except InputError as error:
        hint = (
            ""
            if labels
            else " Name your columns with --label REFERENCE CLINICAL, or one with --label COLUMN."
        )
        raise InputError(f"{error}{hint}") from None
    numbered = pd.api.types.is_numeric_dtype(store.scans[task.label])
    if not (ordered := task.kind != "multiclass" or graded or numbered):
        warn(
            f"The classes of {task.label} ({some(list(task.classes))}) are in no known order, so AUROC is a "
            "mean over them and kappa is unweighted. Order them with --config.study.grades=MILDEST,...,WORST."
        )
    return tasks, ordered


def _has_sides(config: ConfigDict, labels: Sequence[str]) -> bool:
    declared = declared_task(config, "".join(labels[:1]))
    return bool(declared.positive or declared.negative)
