"""What all systems are given: the ROP study's config and sites, over generated pixels."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from federating.job import Job
from octjax.federation.core.simulation import Simulation, plan_simulation
from octjax.runtime.devices import DataMesh
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord
from octjax.training.config.loading import load_config
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task

STUDY_SCANS = {"A": 911, "B": 328, "C": 61, "D": 727, "E": 248, "F": 1344, "G": 1626}
TRAINING_SCANS = {site: round(0.22 * scans) for site, scans in STUDY_SCANS.items()}


def study_config(job: Job) -> ConfigDict:
    return load_config(f"rop_study:{job.size}", {"rounds": 1 + job.rounds, "federation.send": "last"})


def lanes(job: Job) -> int:
    """How many sites train at once."""
    return min(job.cores, len(TRAINING_SCANS)) if job.system.endswith("per-core") else 1


def write_images(job: Job) -> None:
    """Noise and not zeros, on which accelerators run faster than on real scans."""
    config = study_config(job)
    shape = (len(_scan_table(config.study.grades)), *config.input_size, 1)
    np.save(job.images_file, np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def write_first_state(job: Job) -> None:
    """For Flower, to start from the weights that octjax does."""
    first = build_simulation(job, jax.devices()[:1]).init()
    job.first_state_file.write_bytes(pickle.dumps(jax.device_get(first)))


def build_simulation(job: Job, devices: Sequence[jax.Device]) -> Simulation:
    """The parts that `octjax.federate` joins, from random weights and with no validation."""
    config = study_config(job)
    scans = _scan_table(config.study.grades)
    store = Store(
        Path("generated"), scans, np.load(job.images_file, mmap_mode="r"), None, None, StoreRecord()
    )
    simulation = plan_simulation(plan_task(read_spec(config, "federate"), store), DataMesh(devices))
    clients = [replace(one, validation=one.validation[:0], evaluate_fn=None) for one in simulation.clients]
    return replace(simulation, transport=replace(simulation.transport, clients=clients))


def images_per_round(simulation: Simulation) -> int:
    return simulation.steps_before[1] * simulation.task.spec.batch_size


def _scan_table(grades: Sequence[str]) -> pd.DataFrame:
    """A task cannot be planned without scans in every split, so there are a few that nothing reads."""
    rows = [(site, "train") for site, scans in TRAINING_SCANS.items() for _ in range(scans)]
    rows += [("A", split) for split in ("val", "test") for _ in range(4 * len(grades))]
    scans = pd.DataFrame(rows, columns=["site", "split"])
    names = dict.fromkeys(("path", "pixel_hash", "patient_id", "group_id"), scans.index.astype(str))
    return scans.assign(**names, eye="L", day=0.0, slice=np.nan, reference=np.resize(grades, len(scans)))
