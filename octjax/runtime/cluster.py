"""Joins this process to the others of a run, through `jax.distributed`. Nothing is detected unless asked."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from octjax.errors import BadOption, InputError, warn

_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


def connect(
    cluster: str | None,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    gpus: Sequence[int] | None,
    timeout_seconds: int,
) -> None:
    """Connects to the other processes. Call it before JAX uses a device. `gpus` index the visible GPUs."""
    if cluster is None:
        _check_explicit(coordinator, processes, process_id)
    if cluster == "slurm":
        if missing := [name for name in _SLURM if name not in os.environ]:
            raise InputError(
                f"--distributed slurm needs {missing[0]}, which is not set. Start it with srun.", "cluster"
            )
        gpus = gpus or slurm_gpus(os.environ, _visible_gpus()) or None
    # JAX's preemption service would swallow SIGTERM outside training, where there is nothing to save.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            gpus,
            # JAX tells Compute Engine's TPUs from Kubernetes' only when no method is given.
            cluster_detection_method={"slurm": "slurm", "tpu": None, None: "deactivate"}[cluster],
            heartbeat_timeout_seconds=timeout_seconds,
            shutdown_timeout_seconds=timeout_seconds,
        )
    except ValueError as error:
        raise InputError(
            f"--distributed {cluster} found no cluster that fits ({error}). Run it on every host of one, "
            "or give --coordinator, --num-processes and --process-id instead.",
            "cluster",
        ) from error


def slurm_gpus(environment: Mapping[str, str], visible: int) -> list[int]:
    """Returns this task's share of the visible GPUs. By default, JAX would give every task just one."""
    per_node = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_by_node = [int(tasks) for tasks, nodes in per_node for _ in range(int(nodes or 1))]
    tasks = (tasks_by_node or [int(environment["SLURM_NTASKS"])])[int(environment.get("SLURM_NODEID", 0))]
    requested = _gpus_per_task(environment)
    # --gpus-per-task usually hides the other tasks' GPUs, but not with --gpu-bind=none or in an old SLURM.
    if visible <= max(requested, 1):
        if requested or {"SLURM_GPU_BIND", "SLURM_TRES_BIND"} & environment.keys():
            _check_reachable(tasks * visible)
        return list(range(visible))
    each, unused = (requested, 0) if 0 < requested * tasks <= visible else divmod(visible, tasks)
    if not each:
        raise InputError(
            f"This node has {tasks} tasks for {visible} GPUs. Start one task a node, or one a GPU.", "cluster"
        )
    if unused:
        warn(
            f"{unused} of this node's {visible} GPUs are unused, as its {tasks} tasks cannot share them "
            "equally. Start one task a node, or one a GPU.",
            "idle-devices",
        )
    first = each * int(environment["SLURM_LOCALID"])
    return list(range(first, first + each))


def warn_of_unused_gpus() -> None:
    """Warns a process that runs alone if SLURM started other tasks, or if JAX does not use the GPUs."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        warn(
            "SLURM started several tasks, and each is working alone. Join them with --distributed slurm.",
            "idle-devices",
        )
    if (visible := _visible_gpus()) and jax.default_backend() == "cpu":
        warn(
            f"This machine's GPUs ({visible}) are unused, as JAX is on the CPU. Install the extra `cuda`.",
            "idle-devices",
        )


def _gpus_per_task(environment: Mapping[str, str]) -> int:
    """How many GPUs the job asked for each task, of all types together, or 0 if it did not say."""
    # As in "2" or "volta:3,kepler:1".
    counts = re.findall(r"(?:^|[:,])(\d+)(?=,|$)", environment.get("SLURM_GPUS_PER_TASK", ""))
    # As in "cpu=8,gres/gpu=2" or "gres/gpu:a100=2". Some versions have colons for the other marks.
    resources = environment.get("SLURM_TRES_PER_TASK", "")
    return sum(map(int, counts or re.findall(r"gres[/:]gpu(?::[^,:=]+)?[:=](\d+)(?=,|$)", resources)))


def _check_reachable(gpus: int) -> None:
    """Refuses a task that SLURM's cgroups keep from the other tasks' GPUs, whose memory NCCL has to map."""
    if 0 < (reachable := sum(os.access(file, os.R_OK | os.W_OK) for file in _gpu_files())) < gpus:
        raise InputError(
            f"SLURM lets this task open only {reachable} of the {gpus} GPUs that this node's tasks use, so "
            "NCCL cannot join them. Add --gpu-bind=none to srun, or ask for --gpus-per-node instead of "
            "--gpus-per-task.",
            "cluster",
        )


def _gpu_files() -> list[Path]:
    return list(Path("/dev").glob("nvidia[0-9]*"))


def _visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(re.fullmatch(r"\d+|(GPU|MIG)-.+", name.strip())) for name in listed.split(","))
    return len(_gpu_files())


def _check_explicit(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator is None or processes is None or process_id is None:
        raise BadOption(
            "Give all of --coordinator, --num-processes and --process-id, or have them found with "
            "--distributed slurm or tpu."
        )
    if not re.fullmatch(r".+:\d+", coordinator):
        raise BadOption(f"--coordinator is HOST:PORT, where process 0 listens, and not {coordinator!r}.")
    if not 0 <= process_id < processes:
        raise BadOption(f"--process-id counts from 0 to {processes - 1}, so it cannot be {process_id}.")
