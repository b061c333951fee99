"""Runs every command on the device and on the CPU at once, and compares them. Nothing is timed meanwhile."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from device_checks.commands import COMMANDS, STAGES, results_file
from device_checks.comparison import compare
from device_checks.parts import Part, Row, run_parts

NAME = "commands"
CORES_A_PROCESS = 2


def check_commands(platform: str, cores: int, deadline: float, scratch: Path) -> Iterator[Row]:
    """Yields a row for each command once both sides have run it, and one for each failure."""
    environments = {
        # Several processes share the GPU, so none may claim most of its memory.
        "device": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        "cpu": {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "CUDA_VISIBLE_DEVICES": ""},
    }
    environments["cpu"]["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # at smoke size, compiling takes longest
    if platform == "cpu":
        # Two devices add up in another order than one, so a rehearsal has rounding to compare.
        environments["device"] = environments["cpu"] | {"JAX_NUM_CPU_DEVICES": "2"}
    # A TPU serves one process at a time.
    lanes = 1 if platform == "tpu" else max(cores // (CORES_A_PROCESS * len(environments)), 1)
    for side in environments:
        (scratch / side).mkdir()
        environments[side]["XDG_CACHE_HOME"] = str(scratch / side / "cache")  # no features from before

    for chains in STAGES:
        parts = [
            Part(
                side,
                "device_checks.commands:run_commands",
                {"folder": str(scratch / side), "names": list(itertools.chain(*chains[lane::lanes]))},
                environment,
            )
            for side, environment in environments.items()
            for lane in range(min(lanes, len(chains)))
        ]
        seconds: dict[str, dict[str, float]] = defaultdict(dict)
        reported = set()
        for row in run_parts(parts, deadline, scratch):
            side, name = row["part"], row.get("command")
            if "error" in row:
                reported.add(name)
                yield row | {"part": NAME, "side": side}
                continue
            seconds[name][side] = row["seconds"]
            if len(seconds[name]) == len(environments):
                reported.add(name)
                yield {"part": NAME, "command": name} | _compared(name, scratch) | {"seconds": seconds[name]}
        for name in itertools.chain(*chains):
            if name not in reported:
                yield {"part": NAME, "command": name, "error": "not compared, as a side did not finish it"}


def _compared(name: str, scratch: Path) -> Row:
    with (
        np.load(results_file(scratch / "device", name)) as found,
        np.load(results_file(scratch / "cpu", name)) as reference,
    ):
        return compare(dict(found), dict(reference), COMMANDS[name].tolerance)
