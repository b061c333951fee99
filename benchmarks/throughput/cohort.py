"""What all systems are given: octjax's config, and a cohort of generated pixels."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from octjax.data.pairs import named_rule
from octjax.training.config.loading import load_config
from octjax.training.config.reading import read_spec
from octjax.training.objectives import objective_class
from throughput.job import Job

SCAN_SHAPE = (208, 256, 1)
VISIT_DAYS = (0.0, 90.0, 180.0, 450.0)  # some gaps are too long to be positive
STEPS = 120_000  # sets the schedules; the stopwatch ends a run long before
BATCHES = 256  # drawn ahead for the peers, which cycle through them


def resolved_config(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    config = load_config(name, {"steps": STEPS, **overrides})
    return config.to_dict() | {"views": asdict(read_spec(config, "pretrain").views)}


def scan_table(batch_size: int) -> pd.DataFrame:
    """Both eyes of four patients for each pair in a batch: at the papers' sizes, more than a CPU caches."""
    levels = {"patient_id": map(str, range(4 * batch_size)), "eye": ["L", "R"], "day": VISIT_DAYS}
    scans = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
    return scans.assign(slice=np.nan, split="train")


def write_cohort(job: Job) -> None:
    """Noise and not zeros, on which accelerators run faster than on real scans."""
    config, rng = job.config, np.random.default_rng(0)
    scans = scan_table(config["batch_size"])
    np.save(job.images_file, rng.integers(256, size=(len(scans), *SCAN_SHAPE), dtype=np.uint8))

    objective = objective_class(config["method"])(**config["objective"])
    rule = named_rule(**config["pairs"])
    sampler = objective.sampler(scans, rule, config["batch_size"], **config["sampler"])
    rows = np.stack([sampler.draw(rng) for _ in range(BATCHES)])
    columns: dict[str, Any] = {
        name: sampler.columns[name][rows] for name in ("scan", "patient", "eye", "day")
    }
    np.savez(job.batches_file, **columns)


def one_scan_for_all(config: dict[str, Any]) -> np.ndarray:
    """Pixels for the table of scans, where reading them is not timed."""
    scan = np.random.default_rng(0).integers(256, size=SCAN_SHAPE, dtype=np.uint8)
    return np.broadcast_to(scan, (len(scan_table(config["batch_size"])), *SCAN_SHAPE))
