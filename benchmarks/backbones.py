"""Times training and embedding at 224×224×3, in octjax and in tuned PyTorch, with generated pixels.

    python benchmarks/backbones.py --json FILE
    python benchmarks/backbones.py --models dinov2_small --jobs embed

train   forward, backward and AdamW, on images that are already on the device
embed   from uint8 scans on the host to features on the host; in octjax, `encoder.embed`

The peer is timm's network, channels-last and compiled. For embedding its weights are frozen, which folds
BatchNorm away. In float32 its linear layers take the faster of MKL and oneDNN.

The systems share one process and take turns, as a machine drifts by more than they differ. So does a
plain matrix product, and each row gives its FLOPs a second as a share of that product's. Convolutions count
as if computed directly, so Winograd's method can pass 1.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import throughput  # noqa: F401  (first: it finds octjax)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves PyTorch room on a GPU

# isort: split
from octjax.runtime import cpu

if __name__ == "__main__":
    cpu.set_up()  # before pyarrow is imported. PyTorch shares the process, and so the allocator's settings

# isort: split
import jax
import numpy as np
from throughput import backbones, flops
from throughput.records import hardware, save, versions

import octjax

MODELS = ("resnet18", "resnet50", "vit_small", "dinov2_small")
LARGE_MODELS = ("vit_base", "vit_large")
JOBS, SYSTEMS = ("train", "embed"), ("octjax", "torch-tuned")
MIN_TURNS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="written again after each model's job")
    add("--models", nargs="+", choices=MODELS + LARGE_MODELS, default=MODELS)
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--precision", choices=("bfloat16", "float32"), help="default: bfloat16 to train on an accelerator")
    add("--variants", nargs="*", metavar="NAME", help="octjax's; default: those that a user gets")
    add("--batch-size", type=int, metavar="N", help="of training (default: 16 on a CPU, else 256)")
    add("--seconds", type=float, default=20, help="to time each system's job for (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    report: dict[str, Any] = {
        "hardware": hardware(device.platform, device.device_kind),
        "versions": versions(),
    }
    report |= {"rows": [], "ratios": {}}
    save(report, arguments.json)  # a path that cannot be written fails now

    for model, job in ((model, job) for job in arguments.jobs for model in arguments.models):
        precision = arguments.precision or ("float32" if on_cpu or job == "embed" else "bfloat16")
        batch_size = arguments.batch_size or (16 if on_cpu else 256)
        count = batch_size if job == "train" else 16 * jax.device_count() if on_cpu else 2_048
        scans = np.random.default_rng(0).integers(256, size=(count, 224, 224, 3), dtype=np.uint8)
        steps = 1 if on_cpu or job == "embed" else 20
        work = backbones.Work(model, precision, device.platform, scans, steps, arguments.variants)
        turns = {system: start(system, job, work) for system in arguments.systems}
        turns["product"], product_flops = backbones.product(precision)
        seconds = take_turns(turns, arguments.seconds)
        limit = product_flops / np.array(seconds.pop("product"))
        rates = {system: count * steps / np.array(taken) for system, taken in seconds.items()}
        for system, rate in rates.items():
            share = statistics.median(rate * flops.backbone(model, job, scans.shape[1:]) / limit)
            row = {"system": system, "model": model, "job": job, "precision": precision}
            row |= {"images_per_second": round(statistics.median(rate), 2), "turns": len(rate)}
            row |= {"slowest": round(rate.min(), 2), "fastest": round(rate.max(), 2)}
            row |= {"product_flops_per_second": round(np.median(limit)), "share_of_product": round(share, 3)}
            report["rows"].append(row)
            print(
                f"{model:<12} {job:<6} {system:<12} {row['images_per_second']:>10,.1f} images/s, "
                f"{share:.0%} of a plain product's {np.median(limit) / 1e9:,.0f} GFLOP/s",
                flush=True,
            )
        if len(rates) == len(SYSTEMS):
            ratio = round(statistics.median(rates["octjax"] / rates["torch-tuned"]), 3)
            report["ratios"].setdefault(model, {})[job] = ratio
            print(f"{model:<12} {job:<6} octjax ÷ torch-tuned {ratio:.2f}", flush=True)
        save(report, arguments.json)


def start(system: str, job: str, work: backbones.Work) -> Callable[[], object]:
    if system == "octjax":
        return getattr(backbones, job)(work)
    from throughput.peers import backbones as peer

    return getattr(peer, job)(work)


def take_turns(turns: dict[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Each system's seconds for each turn, after two that compile it and warm it up."""
    for turn in [*turns.values()] * 2:
        turn()
    taken: dict[str, list[float]] = {system: [] for system in turns}
    while any(n < MIN_TURNS for n in map(len, taken.values())) or max(map(sum, taken.values())) < seconds:
        for system, turn in turns.items():
            started = time.perf_counter()
            turn()
            taken[system].append(time.perf_counter() - started)
    return taken


if __name__ == "__main__":
    try:
        main()
    except (octjax.InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
