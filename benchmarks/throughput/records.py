"""What every benchmark's JSON says of where it ran, and how it is written."""

import json
import os
import platform
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import octjax
from octjax.common.files import whole_file

PACKAGES = ("jax", "jaxlib", "flax", "optax", "grain", "torch", "torchvision", "triton", "timm")
INSTRUCTIONS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


def hardware(backend: str, device: str) -> dict[str, Any]:
    if sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        cpu, cores = next(names, platform.machine()), len(os.sched_getaffinity(0))
        listed = {word for line in lines if line.startswith(("flags", "Features")) for word in line.split()}
    else:
        cpu, cores = platform.processor(), os.cpu_count() or 1
        listed = set()
    instructions = [name for name in INSTRUCTIONS if name in listed]
    return {"platform": backend, "device": device, "cpu": cpu, "cores": cores, "instructions": instructions}


def versions() -> dict[str, str]:
    found = {name: package.version for name in PACKAGES for package in distributions(name=name)}
    return {"python": platform.python_version(), "octjax": octjax.__version__, **found}


def save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as file:
            file.write(f"{json.dumps(report, indent=2)}\n".encode())
