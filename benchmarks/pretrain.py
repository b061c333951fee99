"""Times pretraining in octjax and in PyTorch on the device that is present, with generated pixels.

    python benchmarks/pretrain.py --json FILE               the paper's BYOL-ME on an accelerator
    python benchmarks/pretrain.py --preset cpu --json FILE  the :small configs
    python benchmarks/pretrain.py --step-cost --json FILE   each time-aware method beside VICReg

octjax        the real loop, from the store to updated weights
octjax-step   its update alone, on ready-made views
torch-usual   eager, with autocast, and torchvision's views in DataLoader workers
torch-tuned   channels-last, `torch.compile`, fused AdamW, and batched views on the device

All have the same model, batch, precision and views, and tests hold the peers' losses to octjax's. Images are
views through the online encoder, two for each pair. A rate is the median over windows of 20 steps, after
compilation. Each peer has a process of its own. octjax's two share one and take turns, as a machine drifts
by more than they differ. On an accelerator, it stops within eight minutes, and gives peak memory too.

With --step-cost the methods take turns, and a time is the median ratio to VICReg's step. TINC does the same
work as VICReg, so its range shows the noise.
"""

import argparse
import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import throughput  # noqa: F401  (first: it finds octjax)

# isort: split
import jax
from throughput import flops, step_cost
from throughput.cohort import resolved_config, write_cohort
from throughput.job import Job
from throughput.processes import EXIT_SECONDS, find_device, run_job
from throughput.records import hardware, save, versions

import octjax
from octjax.networks.resnet import LAYOUTS


class Preset(NamedTuple):
    size: str
    methods: tuple[str, ...]
    window_steps: int
    seconds: float  # of timing for each system, or for all rounds of --step-cost


METHODS = ("byol_me", "simclr_me", "tc")
TIME_AWARE = ("tc", "vicreg", "tinc", "augself", "equimod", "essl")  # in the order of their turns
PRESETS = {
    "paper": Preset("paper", ("byol_me",), window_steps=32, seconds=12),
    "cpu": Preset("small", METHODS, window_steps=20, seconds=15),  # as often as :small logs
    "smoke": Preset("smoke", METHODS, window_steps=2, seconds=0),
}
# In order, with the most of a method's minutes that each may take. The shares add up to more than 1, so
# that slow compilers cost the last row and not those that matter most.
SYSTEMS = {"torch-tuned": 0.55, "octjax": 0.65, "torch-usual": 0.3}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="written again after each row")
    add("--preset", choices=PRESETS, help="default: paper on an accelerator or with --step-cost, else cpu")
    add("--methods", nargs="+", choices=METHODS, help="default: byol_me for paper, else all")
    add(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        help="default: all, or on a TPU octjax, which brings octjax-step",
    )
    add("--step-cost", action="store_true", help="time the time-aware methods in turn, in octjax alone")
    add("--batch-size", type=int, metavar="PAIRS", help="default: the config's")
    add("--precision", choices=("bfloat16", "float32"), help="default: float32 on a CPU, else bfloat16")
    add("--seconds", type=float, help="to time each system for, or all rounds of --step-cost")
    add("--minutes", type=float, default=8, help="the most that a method's systems take (default: 8)")
    add("--compile-mode", default="default", metavar="MODE", help="for torch.compile")
    add("--cache", type=Path, metavar="DIR", help="keep compilations here (default: compile from cold)")
    arguments = parser.parse_args()
    if arguments.step_cost and (arguments.methods or arguments.systems):
        parser.error("--step-cost has its own methods and system; leave out --methods and --systems")
    return arguments


def main() -> int:
    started, arguments = time.time(), parse_arguments()
    backend, device = find_device()
    name = arguments.preset or ("cpu" if backend == "cpu" and not arguments.step_cost else "paper")
    preset = PRESETS[name] if arguments.seconds is None else PRESETS[name]._replace(seconds=arguments.seconds)
    overrides = {"precision": arguments.precision or ("float32" if backend == "cpu" else "bfloat16")}
    if arguments.batch_size is not None:
        overrides["batch_size"] = arguments.batch_size
    report = {"preset": name, **overrides, "hardware": hardware(backend, device), "versions": versions()}
    save(report, arguments.json)  # a path that cannot be written fails now

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = (arguments.cache or Path(scratch) / "cache").absolute()
        if arguments.step_cost:
            jax.config.update("jax_compilation_cache_dir", str(cache / "step-cost"))
            compare_methods(preset, overrides, report, arguments.json)
            return 0
        jax.config.update("jax_platforms", "cpu")  # the device is for the systems' own processes
        report |= {"window_steps": preset.window_steps, "compile_mode": arguments.compile_mode, "rows": []}
        wanted = arguments.systems or [name for name in SYSTEMS if backend != "tpu" or name == "octjax"]
        for method in dict.fromkeys(arguments.methods or preset.methods):
            config = resolved_config(f"{method}:{preset.size}", overrides)
            job = Job(
                system="",
                method=method,
                config=config,
                layout=layout(**config["encoder"]),
                platform=backend,
                cores=report["hardware"]["cores"],
                cohort=Path(scratch),
                window_steps=preset.window_steps,
                seconds=preset.seconds,
                compile_mode=arguments.compile_mode,
            )
            write_cohort(job)
            budget = 60 * arguments.minutes
            for systems in groups(wanted, backend):
                share = sum(SYSTEMS[system] for system in systems)
                deadline = min(time.time() + share * budget, started + budget - 2 * EXIT_SECONDS)
                jobs = [
                    replace(job, system=own, deadline=deadline, takes_turns=len(systems) > 1)
                    for own in systems
                ]
                with ThreadPoolExecutor() as threads:
                    answers = threads.map(run_job, jobs, [cache / method / system for system in systems])
                for row in itertools.chain(*answers):
                    if "error" not in row:
                        steps_per_second = row["images_per_second"] / job.images_per_step
                        row["flops_per_second"] = round(steps_per_second * flops.step(config))
                    report["rows"].append(row | {"batch_size": config["batch_size"]})
                    print(describe(row), flush=True)
                report["ratios"] = ratios(report["rows"])
                save(report, arguments.json)
            started = time.time()
    for method, against in report["ratios"].items():
        print(f"{method:<10} octjax ÷ " + ", ".join(f"{name} {ratio:.2f}" for name, ratio in against.items()))
    return int(any("error" in row for row in report["rows"]))


def groups(wanted: list[str], backend: str) -> list[list[str]]:
    """On a CPU, whose speed drifts, the two fastest take turns. An accelerator has no room for two."""
    systems = [name for name in SYSTEMS if name in wanted]
    together = [name for name in systems if backend == "cpu" and name != "torch-usual"]
    return [together] * bool(together) + [[name] for name in systems if name not in together]


def compare_methods(
    preset: Preset, overrides: dict[str, Any], report: dict[str, Any], path: Path | None
) -> None:
    names = {method: f"{method}:{preset.size}" for method in TIME_AWARE}
    # FLOPs are counted at the config's own batch, whichever is timed.
    counted = {
        method: step_cost.count_flops(resolved_config(name, {"precision": overrides["precision"]}))
        for method, name in names.items()
    }
    steppers = {method: step_cost.stepper(resolved_config(name, overrides)) for method, name in names.items()}
    # A CPU's steps are too long to spare one, and its first is like the others.
    steps = 1 if jax.default_backend() == "cpu" else preset.window_steps // 4
    if steps > 1:
        step_cost.one_round(steppers, 0, steps)
    rounds, start = [], time.perf_counter()
    for number in itertools.count():
        rounds.append(step_cost.one_round(steppers, number, steps))
        report["step_cost"] = step_cost.summary(rounds, counted)
        save(report, path)
        if number and time.perf_counter() - start >= preset.seconds:
            break
    line = "{method:<8} time {time_ratio:.3f} ({lowest:.3f} to {highest:.3f})  FLOPs {flops_ratio:.4f}"
    print(f"Beside vicreg, over {len(rounds)} rounds:", *map(line.format_map, report["step_cost"]), sep="\n")


def layout(architecture: str, width: int | None) -> dict[str, Any]:
    return LAYOUTS[architecture]._asdict() | ({"width": width} if width else {})


def ratios(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each method, octjax's speed over that of each other system that has one."""
    speeds = {(row["method"], row["system"]): row["images_per_second"] for row in rows if "error" not in row}
    found: dict[str, dict[str, float]] = {}
    for (method, system), speed in speeds.items():
        if system != "octjax" and (method, "octjax") in speeds:
            found.setdefault(method, {})[system] = round(speeds[method, "octjax"] / speed, 3)
    return found


def describe(row: dict[str, Any]) -> str:
    name = f"{row['method']:<10} {row['system']:<12}"
    if "error" in row:
        return "\n    ".join([f"{name} {row['error']} after {row['wall_seconds']} s", *row["log"][-5:]])
    speed = "{images_per_second:>8,.0f} images/s ({slowest:,.0f} to {fastest:,.0f})".format_map(row)
    return f"{name} {speed}, compiled in {row['compile_seconds']} s{' (cached)' * row['compile_cached']}"


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (octjax.InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
