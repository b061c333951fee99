"""Runs each job in a process of its own, so that one that fails or hangs costs a row and no more."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from throughput.job import Job

EXIT_SECONDS = 5  # kept back from the stopwatch, for writing the row and leaving
# What octjax's command line sets for itself.
KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "-1",
}


def find_device() -> tuple[str, str]:
    """JAX's platform and the name of its first device. Asking in this process would hold the device."""
    ask = "import jax; device = jax.devices()[0]; print(device.platform); print(device.device_kind)"
    answer = subprocess.run([sys.executable, "-c", ask], stdout=subprocess.PIPE, text=True, check=True)
    platform, kind = answer.stdout.splitlines()[-2:]
    return platform, kind


def run_job(job: Job, cache: Path) -> list[dict[str, Any]]:
    """A row a system. The compilers keep their work in `cache`, and a row says if any was there before."""
    cache.mkdir(parents=True, exist_ok=True)
    shared = {"method": job.method, "compile_cached": any(cache.iterdir())}
    order, answer, log = (
        job.cohort / f"{job.method}-{job.system}.{end}" for end in ("pickle", "json", "log")
    )
    order.write_bytes(pickle.dumps(job))
    start = time.time()
    try:
        with log.open("wb") as output:  # a pipe would stay open in any workers that outlive a killed job
            subprocess.run(
                [sys.executable, "-m", "throughput", order, answer],
                env=os.environ | _environment(job, cache),
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=max(job.deadline + EXIT_SECONDS - start, 0),
                check=True,
            )
    except subprocess.SubprocessError as error:
        failure = "out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
        tail = log.read_text(errors="replace").splitlines()[-30:]
        rows = [{"images_per_second": None, "error": failure, "log": tail}] * len(job.systems)
    if answer.exists():  # it counts even if the process then failed to leave
        rows = json.loads(answer.read_text())
    shared["wall_seconds"] = round(time.time() - start, 1)
    return [{"system": system} | shared | row for system, row in zip(job.systems, rows, strict=True)]


def _environment(job: Job, cache: Path) -> dict[str, str]:
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    shared = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if job.system != "torch-usual" and job.platform == "cpu":
        shared |= KEEP_FREED_MEMORY
    if job.framework == "octjax":
        return shared | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    # The peers never import JAX; if a library of theirs does, it must leave them the GPU.
    return shared | {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_CACHE_DIR": str(cache)}
