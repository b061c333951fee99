"""Times federated training beside central training and Flower's simulation, on the ROP study's seven sites.

    benchmarks/federating/install-flower                     once
    python benchmarks/federated.py --json FILE               the paper's ResNet-18 on an accelerator
    python benchmarks/federated.py --preset cpu --json FILE  rop_study:small

central             the training loop on the pooled scans
federated           octjax's rounds, with the sites in turn on one device
federated-per-core  the same with a CPU device for each core, as JAX_NUM_CPU_DEVICES gives
flower              Flower's simulation and FedAvg round octjax's local training, in one actor
flower-per-core     the same with an actor for each core

Each repeat starts every system anew, and times its rounds after the first.
Nothing is validated. Flower's and Ray's telemetry and cloud look-ups are switched off.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import federating  # noqa: F401  (first: it finds octjax)

# isort: split
import jax
from federating.job import Job
from federating.processes import has_flower, run_job
from federating.study import TRAINING_SCANS, lanes, study_config, write_first_state, write_images
from throughput.processes import find_device
from throughput.records import hardware, save, versions

import octjax


class Preset(NamedTuple):
    size: str
    repeats: int
    rounds: int  # timed in each repeat


PRESETS = {"paper": Preset("paper", 2, 2), "cpu": Preset("small", 2, 2), "smoke": Preset("smoke", 1, 1)}
OURS = ("federated", "federated-per-core")
SYSTEMS = ("central", "federated", "flower", "federated-per-core", "flower-per-core")
# Only a CPU splits into a device for each core, and only one process can hold a TPU.
UNSUITED = {"cpu": (), "gpu": ("federated-per-core",), "tpu": ("federated-per-core", "flower-per-core")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="written again after each process")
    add("--preset", choices=PRESETS, help="default: paper on an accelerator, else cpu")
    add("--systems", nargs="+", choices=SYSTEMS, help="default: all that suit the device")
    add("--repeats", type=int, help="processes for each system (default: the preset's)")
    add("--rounds", type=int, help="timed in each process (default: the preset's)")
    add("--minutes", type=float, default=10, help="the most that one process takes (default: 10)")
    arguments = parser.parse_args()
    if any(count is not None and count < 1 for count in (arguments.repeats, arguments.rounds)):
        parser.error("--repeats and --rounds are at least 1")
    return arguments


def main() -> int:
    arguments, (backend, device) = parse_arguments(), find_device()
    jax.config.update("jax_platforms", "cpu")  # the device is for the systems' own processes
    name = arguments.preset or ("cpu" if backend == "cpu" else "paper")
    preset, systems = PRESETS[name], choose_systems(arguments.systems, backend)
    repeats, rounds = arguments.repeats or preset.repeats, arguments.rounds or preset.rounds
    report = {"preset": name, "hardware": hardware(backend, device), "versions": versions()}

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        job = Job("", preset.size, backend, report["hardware"]["cores"], rounds, Path(scratch))
        report |= setting(job) | {"repeats": repeats, "rounds": rounds}
        save(report, arguments.json)  # a path that cannot be written fails now
        write_images(job)
        if any(system.startswith("flower") for system in systems):
            write_first_state(job)
        results: dict[Job, list[dict[str, Any]]] = {replace(job, system=system): [] for system in systems}
        for repeat in range(repeats):
            # There and back, so that a drift in the machine's speed favours no system.
            for job in reversed(results) if repeat % 2 else results:
                if any("error" in earlier for earlier in results[job]):
                    continue
                results[job].append(result := run_job(job, 60 * arguments.minutes))
                report["versions"] |= result.get("versions", {})
                report["rows"] = [summarise(*pair) for pair in results.items() if pair[1]]
                report["ratios"] = ratios(report["rows"])
                save(report, arguments.json)
                print(f"{repeat + 1}/{repeats}", describe(summarise(job, [result])), flush=True)

    print("", *map(describe, report["rows"]), sep="\n")
    for system, against in report["ratios"].items():
        print(f"{system} ÷ " + ", ".join(f"{other} {ratio:.2f}" for other, ratio in against.items()))
    return int(any("error" in row for row in report["rows"]))


def choose_systems(wanted: list[str] | None, backend: str) -> list[str]:
    suited = [system for system in SYSTEMS if system not in UNSUITED[backend]]
    if unsuited := [system for system in wanted or () if system not in suited]:
        raise octjax.InputError(f"{unsuited[0]} does not run on a {backend.upper()}.")
    systems = [system for system in suited if system in (wanted or suited)]
    if any(system.startswith("flower") for system in systems) and not has_flower():
        raise octjax.InputError(
            "Flower is not installed. Run benchmarks/federating/install-flower, or pass --systems central "
            "federated."
        )
    return systems


def setting(job: Job) -> dict[str, Any]:
    config = study_config(job)
    return {
        "architecture": config.encoder.architecture,
        "input_size": config.input_size,
        "batch_size": config.batch_size,
        "local_epochs": config.federation.local_epochs,
        "training_scans": TRAINING_SCANS,
    }


def summarise(job: Job, results: list[dict[str, Any]]) -> dict[str, Any]:
    """The median and range are over the timed rounds of all repeats."""
    if "error" in results[-1]:
        return {"system": job.system, "images_per_second": None, **results[-1]}
    rates = [round(rate, 1) for result in results for rate in result["rates"]]
    return {
        "system": job.system,
        "images_per_second": round(statistics.median(rates), 1),
        "slowest": min(rates),
        "fastest": max(rates),
        "rates": rates,
        "lanes": lanes(job),
        # From the launch to the end of the untimed round.
        "start_ups": [result["start_up"] for result in results],
        "images_per_round": results[-1]["images_per_round"],
        # Of the last round. All but central take the same steps, so theirs differ only through rounding.
        "loss": results[-1]["loss"],
    }


def ratios(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each way that octjax federates, its speed over that of each other system that has one."""
    speeds = {row["system"]: row["images_per_second"] for row in rows if "error" not in row}
    others = [system for system in speeds if system not in OURS]
    return {
        system: {other: round(speeds[system] / speeds[other], 3) for other in others}
        for system in OURS
        if system in speeds and others
    }


def describe(row: dict[str, Any]) -> str:
    if "error" in row:
        return "\n    ".join([f"{row['system']:<18} {row['error']}", *row["log"][-5:]])
    line = "{system:<18} {images_per_second:>7,.0f} images/s ({slowest:,.0f} to {fastest:,.0f})"
    starts = " and ".join(f"{own['seconds']} s{' (compiling)' * own['compiled']}" for own in row["start_ups"])
    return f"{line.format_map(row)}, loss {row['loss']:.4f}, started in {starts}"


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (octjax.InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
