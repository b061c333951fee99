"""`octjax federate --config rop_study`: trains every arm with every seed, and tests each on the reference."""

import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np

from octjax.common.files import whole_file
from octjax.common.hosts import by_leader
from octjax.evaluation.leakage.checks import TestPatients, check_leakage
from octjax.evaluation.leakage.used_labels import save_labels, warn_of_new_labels
from octjax.federation.core.in_process import copy_on
from octjax.federation.core.loop import fit
from octjax.federation.core.simulation import Simulation, warn_of_idle_devices
from octjax.federation.study.arms import Arm
from octjax.federation.study.plan import TEST_LOGITS, StudyPlan
from octjax.federation.study.results import write_results
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.summary import INSIDE
from octjax.training.tasks.supervised import SupervisedTask

logger = logging.getLogger(__name__)


def run_study(plan: StudyPlan, workdir: Path, write_report: Callable[[Run], None]) -> Run:
    spec, store = plan.spec, plan.reference.store
    rows = {labels: np.concatenate(plan.rows(labels, sites)) for labels, sites in plan.sites.items()}
    initial = plan.reference.initial
    seen = initial.seen(store, np.unique(np.concatenate(list(rows.values()))), check=False)
    tested = TestPatients(store, plan.tested, INSIDE, spec.allow_overlap, spec.shared_ids)
    leakage = check_leakage("The models", [seen], bool(initial.origin), tested)
    record = plan.reference.record(rows["reference"])
    record["study"]["clinical_label"] = ""
    if clinical := plan.tasks.get("clinical"):
        digest = clinical.record(rows["clinical"])["labels_digest"]
        record["study"] |= {"clinical_label": clinical.name, "clinical_digest": digest}

    with claim(workdir, record, store, seen, {}) as run:
        warn_of_new_labels(run, {INSIDE: store})
        logger.info(f"Ways of training: {len(plan.arms)}. Seeds: {len(plan.seeds)}. Devices: {plan.mesh}.")
        warn_of_idle_devices(plan.mesh, 1, "A central or local model")
        models, profile = list(product(plan.seeds, plan.arms)), spec.profile
        for number, (seed, arm) in enumerate(models, start=1):
            folder = plan.folder(run, arm, seed)
            if not by_leader((folder / TEST_LOGITS).exists):
                _train(plan, arm, seed, folder, f"{number}/{len(models)}: {arm.model}, seed {seed}", profile)
                profile = False
            elif arm.training == "private":  # The study's own record may lack config.privacy.
                (folder / Run.CHECKPOINTS).mkdir(exist_ok=True)  # A claim takes their absence for a loss.
                with _claim(plan.simulation(arm, seed), folder):
                    pass
            shutil.rmtree(folder / Run.CHECKPOINTS, ignore_errors=True)  # a finished model needs none
        by_leader(lambda: write_results(run, plan, leakage))
        tasks = {task.name: task.labels.task for task in plan.tasks.values()}
        by_leader(lambda: save_labels(run, {INSIDE: store}, tasks))
        by_leader(lambda: write_report(run))
    return run


def _claim(simulation: Simulation, folder: Path) -> AbstractContextManager[Run]:
    """Makes `folder` an ordinary run, whose record has the rules that it really follows."""
    task, rows = simulation.task, simulation.learnt_from
    record = task.record(rows) | simulation.record() | {"kind": "supervised"}
    del record["study"]
    return claim(folder, record, task.store, task.initial.seen(task.store, rows, check=False), {})


def _train(plan: StudyPlan, arm: Arm, seed: int, folder: Path, description: str, profile: bool) -> None:
    task = cast(SupervisedTask, (simulation := plan.simulation(arm, seed)).task)
    with _claim(simulation, folder) as run:
        weights = fit(simulation, run, plan.spec.checkpoint_every, description, profile=profile)

        def test() -> None:
            with whole_file(folder / TEST_LOGITS) as file:
                np.save(file, task.outputs(copy_on(plan.mesh.local_devices[0], weights), plan.tested))

        by_leader(test)
