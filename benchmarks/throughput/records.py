"""What every benchmark's JSON says of where it ran, and how it is written."""

import json
import os
import platform
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import octjax
from octjax.files import whole_file

PACKAGES = ("jax", "jaxlib", "flax", "optax", "grain", "torch", "torchvision", "triton")


def hardware(backend: str, device: str) -> dict[str, Any]:
    if sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        cpu, cores = next(names, platform.machine()), len(os.sched_getaffinity(0))
    else:
        cpu, cores = platform.processor(), os.cpu_count() or 1
    return {"platform": backend, "device": device, "cpu": cpu, "cores": cores}


def versions() -> dict[str, str]:
    found = {name: package.version for name in PACKAGES for package in distributions(name=name)}
    return {"python": platform.python_version(), "octjax": octjax.__version__, **found}


def save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as file:
            file.write(f"{json.dumps(report, indent=2)}\n".encode())
