"""What a round costs between real processes with TLS, with ResNet-50's weights and three sites.

    python benchmarks/loopback.py python benchmarks/consortium_round.py --workdir DIR --json FILE

Each site takes one step on two tiny scans, so a round is nearly all overhead. Its time is everything between
two rounds' ends: that step, sending, averaging, validating at each site, and saving a checkpoint.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import psutil

import octjax
from octjax import consortium
from octjax.federation.network.hub import Link
from octjax.federation.network.kits import COORDINATOR, Kit
from octjax.federation.network.local import running

WARM_UP = 2  # rounds, in which everything is compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", required=True, type=Path, help="a new folder")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    flags = {}
    for seed, site in enumerate("ABC"):
        manifest = octjax.simulate(
            "oct", args.workdir / f"{site}-scans", patients=10, seed=seed, size=(32, 40)
        )
        store = octjax.prepare(manifest, args.workdir / f"{site}-store", size=(32, 40), split="80/20/0")
        flags[site] = ["--data", store.path, "--label", "age", "--min-patients", 2]
    changes = {"encoder.architecture": "resnet50", "batch_size": 2, "federation.local_steps": 1}
    config = octjax.load_config("supervised:smoke", changes | {"rounds": args.rounds})

    os.environ["JAX_LOG_COMPILES"] = "1"
    ends, memory = [], []
    with running(args.workdir, flags) as parties, ThreadPoolExecutor() as pool:
        coordinator = psutil.Process(parties.processes[COORDINATOR].pid)
        job = pool.submit(consortium.submit, parties.kit(), args.workdir / "run", config=config, label="age")
        with Kit.open(parties.kit(COORDINATOR)).dial() as call:
            peak = 0
            while not job.done():
                peak = max(peak, coordinator.memory_info().rss)
                if Link(call).ask("status")["round"] > len(ends):
                    ends.append(time.monotonic())
                    memory.append(round(peak / 1e6))
                    peak = 0
                time.sleep(0.1)
        run = job.result()
    seconds = np.diff(ends)[WARM_UP - 1 :]
    found = {
        "jax": jax.__version__,
        "cores": os.cpu_count(),
        "megabytes_of_weights": round((run.path / run.ENCODER).stat().st_size / 1e6, 1),
        "seconds_a_round": {
            "median": round(float(np.median(seconds)), 2),
            "longest": round(seconds.max(), 2),
        },
        "compilations_of_the_step": {
            site: (args.workdir / f"{site}.log")
            .read_text()
            .count("Finished XLA compilation of jit(_one_step)")
            for site in flags
        },
        "coordinator_peak_megabytes_by_round": memory,
    }
    print(text := json.dumps(found, indent=2))
    if args.json:
        args.json.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
