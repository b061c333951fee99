"""Audits private runs with canary patients, as in Steinke et al., "Privacy Auditing with One Training Run".

    python benchmarks/experiments/canaries.py --json FILE

Each canary has four scans of a pattern of its own and one of 100 classes, so its gradient stands apart. A
coin decides whether it joins one of three sites. The auditor knows every canary, sees the gradients' totals
as the coordinator does, and guesses who joined. Its success gives a lower bound on ε, which must not exceed
the run's claim. The same audit of runs with a share of their noise shows what it can detect.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
from jax_privacy.auditing import CanaryScoreAuditor
from PIL import Image

import octjax
from octjax.commands.train import simulate_sites
from octjax.errors import OctjaxWarning
from octjax.federation.core.fixed_point import NOISY_STEP, decode_noisy
from octjax.federation.core.in_process import InProcess
from octjax.privacy import randomness
from octjax.privacy.budget import GRADIENT
from octjax.runtime.devices import DataMesh
from octjax.storage.store import Store
from octjax.targets.labels.classification import MOST_CLASSES
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task
from octjax.training.tasks.private_sums import PrivateSums

SCANS, SIZE, SITES, OUTSIDE = 4, (16, 16), ("A", "B", "C"), "outside"
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "head": ("private_head:smoke", {}),
    "last block": ("supervised:smoke", {"trainable.blocks": 1, "input_size": SIZE}),
    "adapters": ("supervised:smoke", {"trainable.lora_rank": 2, "input_size": SIZE}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--canaries", type=int, default=400, metavar="N")
    arguments, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", OctjaxWarning)  # that nothing can be learnt from these scans
    with tempfile.TemporaryDirectory() as folder:
        store = canary_store(Path(folder), arguments.canaries)
        for trained in CONFIGS:
            task = canary_task(store, trained)
            for epsilon, noise in [(8.0, 1.0), *product([1.0], [1.0, 0.25, 0.0])]:
                found = audit(task, Path(folder) / str(len(rows)), epsilon, noise, significance=0.05)
                rows.append({"trained": trained, "share_of_noise": noise} | found)
    print(pd.DataFrame(rows).to_string(index=False))
    if arguments.json:
        arguments.json.write_text(json.dumps({"canaries": arguments.canaries, "rows": rows}, indent=2) + "\n")


def canary_store(folder: Path, count: int) -> Store:
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        pattern = rng.choice([20, 235], (4, 4)).repeat(SIZE[0] // 4, 0).repeat(SIZE[1] // 4, 1)
        site = rng.choice(SITES) if rng.random() < 0.5 else OUTSIDE
        for path in (f"{number}-{scan}.png" for scan in range(SCANS)):
            Image.fromarray((pattern + rng.integers(-9, 10, SIZE)).astype(np.uint8)).save(folder / path)
            rows.append((path, number, f"mark{number % MOST_CLASSES}", site, "train"))
    scans = pd.DataFrame(rows, columns=["path", "patient_id", "mark", "site", "split"])
    scans.to_csv(folder / "scans.csv", index=False)
    return octjax.prepare(folder / "scans.csv", folder / "store", size=SIZE)


def canary_task(store: Store, trained: str) -> Any:
    """Its bound on gradients is so low that every canary reaches it."""
    config, changes = CONFIGS[trained]
    changes = changes | {"start_from": "random:vit_tiny", "rounds": 2, "federation.sites": SITES}
    changes |= {"privacy.epsilon": 1.0, "privacy.clip_norm": 0.01, "privacy.scans_per_patient": SCANS}
    changes |= {"task.classes": tuple(store.scans["mark"].unique())}
    return plan_task(read_spec(octjax.load_config(config, changes), "federate"), store, "mark")


def one_device() -> DataMesh:
    return DataMesh(jax.devices()[:1])


def audit(task: Any, workdir: Path, epsilon: float, noise: float, significance: float) -> dict[str, float]:
    """Runs the task with this share of its `noise`. Returns the ε that it claims, and the one found."""
    task = replace(task, spec=task.spec.updated(privacy=replace(task.spec.privacy, epsilon=epsilon)))
    normal = randomness.normal
    with patch.object(randomness, "normal", lambda count: noise * normal(count)), _overheard() as totals:
        claim = simulate_sites(task, one_device(), workdir, {}).record["guarantee"]

    canaries = list(task.store.scans.groupby("patient_id").indices.values())
    products, evidence = np.zeros((len(canaries),) * 2), np.zeros(len(canaries))
    for weights, total in totals:
        parts = np.stack(
            [PrivateSums(task, rows, rows[:0])(GRADIENT, weights) for rows in canaries], dtype=float
        )
        products += parts @ parts.T
        evidence += parts @ (total - parts.sum(axis=0) / 2)
    # This is the best linear guess at each coin, whose variance is ¼.
    spread = noise * claim["mechanisms"][GRADIENT]["noise_multiplier"] + NOISY_STEP
    scores = np.linalg.solve(products + 4 * spread**2 * np.eye(len(canaries)), evidence)

    joined = np.array([task.store.scans["site"].iloc[rows[0]] != OUTSIDE for rows in canaries])
    auditor = CanaryScoreAuditor(scores[joined], scores[~joined])
    found = auditor.epsilon_one_run(significance, claim["delta"])
    return {"claimed": claim["epsilon"], "found": round(found, 2), "auroc": round(auditor.attack_auroc(), 3)}


@contextmanager
def _overheard() -> Iterator[list[tuple[Any, np.ndarray]]]:
    """Collects each round's weights, and the total of the gradients that the coordinator gets for them."""
    totals, add_up = [], InProcess.add_up

    def listen(transport: InProcess, requests: Any, *arguments: Any, **options: Any) -> Any:
        total = add_up(transport, requests, *arguments, **options)
        if (request := requests[SITES[0]]).name == GRADIENT:
            totals.append((request.weights, decode_noisy(np.asarray(total.values["noisy"]))))
        return total

    with patch.object(InProcess, "add_up", listen):
        yield totals


if __name__ == "__main__":
    main()
