"""What a round costs between real processes with TLS, with ResNet-50's weights and three sites.

    python benchmarks/loopback.py python benchmarks/consortium_round.py --workdir DIR --json FILE

Each site takes one step on four tiny scans, so a round is nearly all overhead. Its time is everything between
two rounds' ends: that step, sending, averaging, validating at each site, and saving a checkpoint.
The same processes run the job with masks, which is the default, and then without.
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
from ml_collections import ConfigDict
from safetensors.numpy import load_file

import octjax
from octjax import consortium
from octjax.federation.network.hub import Link
from octjax.federation.network.kits import COORDINATOR, Kit
from octjax.federation.network.local import LocalConsortium, running
from octjax.storage.run import Run

WARM_UP = 2  # rounds, in which everything is compiled


def follow(
    parties: LocalConsortium, config: ConfigDict, workdir: Path
) -> tuple[Run, dict[str, float], list[int]]:
    """Returns the run, its rounds' seconds, and the coordinator's peak megabytes in each round."""
    coordinator, ends, memory, peak = psutil.Process(parties.processes[COORDINATOR].pid), [], [], 0
    with ThreadPoolExecutor() as pool, Kit.open(parties.kit(COORDINATOR)).dial() as call:
        earlier = Link(call).ask("status")["job"]
        job = pool.submit(consortium.submit, parties.kit(), workdir, config=config, label="age")
        while not job.done():
            peak = max(peak, coordinator.memory_info().rss)
            if (now := Link(call).ask("status"))["job"] != earlier and now["round"] > len(ends):
                ends.append(time.monotonic())
                memory.append(round(peak / 1e6))
                peak = 0
            time.sleep(0.1)
    run = job.result()
    seconds = np.diff(ends)[WARM_UP - 1 :]
    spread = {"median": np.median(seconds), "shortest": seconds.min(), "longest": seconds.max()}
    return run, {name: round(float(x), 2) for name, x in spread.items()}, memory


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
        flags[site] += ["--secure-aggregation", "optional"]
    changes = {"encoder.architecture": "resnet50", "batch_size": 4, "federation.local_steps": 1}
    config = octjax.load_config("supervised:smoke", changes | {"rounds": args.rounds})

    os.environ["JAX_LOG_COMPILES"] = "1"
    with running(args.workdir, flags) as parties:
        run, seconds, memory = follow(parties, config, args.workdir / "run")
        logs = {site: (args.workdir / f"{site}.log").read_text() for site in flags}
        config.federation.secure_aggregation = False
        plain, plain_seconds, _ = follow(parties, config, args.workdir / "plain")
    ours, theirs = (load_file(one.path / Run.ENCODER) for one in (run, plain))
    found = {
        "jax": jax.__version__,
        "cores": os.cpu_count(),
        "megabytes_of_weights": round((run.path / run.ENCODER).stat().st_size / 1e6, 1),
        "seconds_a_round": seconds,
        "seconds_a_round_without_masks": plain_seconds,
        "share_added_by_masks": round(seconds["median"] / plain_seconds["median"] - 1, 3),
        "largest_difference_of_weights": float(max(abs(ours[name] - theirs[name]).max() for name in ours)),
        "compilations_of_the_step": {
            site: log.count("Finished XLA compilation of jit(_one_step)") for site, log in logs.items()
        },
        "coordinator_peak_megabytes_by_round": memory,
    }
    print(text := json.dumps(found, indent=2))
    if args.json:
        args.json.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
