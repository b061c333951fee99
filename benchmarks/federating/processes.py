"""Runs each job in a process of its own, so that one that fails or hangs costs a row and no more."""

import json
import os
import pickle
import subprocess
import sys
import time
from importlib.util import find_spec
from typing import Any

from throughput import CHECKOUT

from federating.job import Job

FLOWER = CHECKOUT / ".venv" / "flower"  # where install-flower puts it


def has_flower() -> bool:
    return all((FLOWER / name).is_dir() or find_spec(name) for name in ("flwr", "ray"))


def run_job(job: Job, limit_seconds: float) -> dict[str, Any]:
    order, answer, log = (job.scratch / f"{job.system}.{end}" for end in ("pickle", "json", "log"))
    order.write_bytes(pickle.dumps(job))
    start, steps = time.time(), _compiled_steps(job)
    try:
        with log.open("wb") as output:  # a pipe would stay open in any workers that outlive a killed job
            subprocess.run(
                [sys.executable, "-m", "federating", order, answer],
                env=os.environ | _environment(job),
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=limit_seconds,
                check=True,
            )
    except subprocess.SubprocessError as error:
        failure = "out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
        return {"error": failure, "log": log.read_text(errors="replace").splitlines()[-30:]}
    result = json.loads(answer.read_text())
    start_up = {"seconds": round(result["warm_at"] - start, 1), "compiled": _compiled_steps(job) > steps}
    return result | {"start_up": start_up}


def _compiled_steps(job: Job) -> int:
    return len(list(job.scratch.glob("cache/jit_*step-*")))


def _environment(job: Job) -> dict[str, str]:
    paths = [CHECKOUT / "benchmarks", job.is_flower and FLOWER, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        # The first process that needs a step compiles it, and the others read that work back.
        "JAX_COMPILATION_CACHE_DIR": str(job.scratch / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # Together, these let Flower's actors share a GPU.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }
