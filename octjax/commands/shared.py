"""The options that several commands share. A command's own docstring overrules an entry here.

Args:
    config (--config CONFIG): A file, or a bundled name such as byol_me, supervised or rop_study. A bare name
        is the paper's setting, `NAME:small` suits a CPU, and `NAME:smoke` takes seconds. In Python, it may
        also be what `load_config` returns.
    store (--data STORE): A folder made by `octjax prepare`.
    workdir (--workdir RUN): The folder to write. The same command again resumes it.
    source (--data SOURCE...): A store, or anything that `octjax prepare` reads.
    label (--label COLUMN): What to predict, in place of the config's task: `COLUMN`, `COLUMN=A,B` (against
        all others), `COLUMN=A,B:C,D`, `COLUMN=:C` (all others against C), `COLUMN@DAYS` (conversion within),
        `COLUMN@time` (time to that event) or `layers`.
    codes (--codes COLUMN=CODE,CODE...): Values that mean missing, as in `letters=999,UNK`; or
        `COLUMN=numbers` if it has none, or `COLUMN=classes` if each number stands for a class.
    grades (--grades MILDEST,...,WORST): The order of a task's classes, for weighted kappa and for a unit
        whose scans differ.
    model (--model RUN|FILE): A run of `train`, `federate` or `evaluate`, or a file from
        `octjax export RUN --model`.
    encoder (--encoder NAME): Which row of an evaluation, such as an encoder or `covariates`. By default, it
        is the best on validation.
    task (--task NAME): Which task, of a model that predicts several.
    rename_class (--rename-class THEIRS=OURS...): Counts a class of the outside scans as one of the model's,
        as in `NORMAL=NO`. In Python, it may be a dict.
    unit (--unit {scan,visit,eye,patient}): What gets one result.
    pooling (--pooling {mean,max}): How the scores of a unit's scans become one.
    subgroup (--subgroup COLUMN...): Scores each group too, and against the rest. `age=60,75` cuts a
        measurement.
    precision (--precision {float32,bfloat16,auto}): The network's precision. bfloat16 is for speed on an
        accelerator, and changes the results.
    overwrite (--overwrite): Replaces an earlier result at `--out`.
    smoke (--smoke): Only checks that every step runs, on too little to learn from.
    objective: An `Objective` of your own, in place of the config's.
    pairs: A `PairRule` of your own, in place of the config's.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import TYPE_CHECKING, Literal

from octjax.common.progress import console
from octjax.errors import BadOption, TrainingError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

# XLA's error starts with one of these statuses when a collective operation between hosts fails.
_FAILED = ("UNKNOWN:", "UNAVAILABLE:", "INTERNAL:", "ABORTED:", "DEADLINE_EXCEEDED:", "FAILED_PRECONDITION:")


def overridden(config: str | None = None, overrides: Mapping[str, str] = {}) -> "ConfigDict | None":
    """Loads the config that the command line names.

    Args:
        overrides (--config.KEY=VALUE): Sets any key of the config, as in
            `--config.optimizer.learning_rate=1e-3` or `--config.subsets.sizes=100,1000`.
    """
    if config is None:
        if overrides:
            raise BadOption(f"--config.{next(iter(overrides))} changes a config, so it needs --config.")
        return None
    from octjax.training.config.loading import load_config

    return load_config(config, overrides)


def profiled(profile: bool = False) -> dict[str, str]:
    """Returns the overrides that the flag stands for.

    Args:
        profile (--profile): Traces ten steps into RUN/tensorboard.
    """
    return {"profile": "True"} if profile else {}


@contextmanager
def joined(
    distributed: Literal["slurm", "tpu"] | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    gpus: Sequence[int] | None = None,
    host_timeout_seconds: int = 60,
) -> Iterator[None]:
    """Connects to the other hosts, if the flags name any. All but the first host then print only errors.

    Several hosts, each running this same command:
        distributed (--distributed): Finds the other hosts from the environment.
        coordinator (--coordinator HOST:PORT): Where process 0 listens, if the hosts are named instead.
        num_processes (--num-processes N): How many processes there are, with `--coordinator`.
        process_id (--process-id I): Which process this is, from 0, with `--coordinator`.
        gpus (--gpus I...): This process's GPUs, where several processes share a host.
        host_timeout_seconds (--host-timeout-seconds SECONDS): How long a host may be silent before the
            others exit.
    """
    import jax

    from octjax.runtime import cluster, cpu

    if host_timeout_seconds < 2:
        raise BadOption(f"--host-timeout-seconds must be at least 2, not {host_timeout_seconds}.")
    if any(flag is not None for flag in (distributed, coordinator, num_processes, process_id, gpus)):
        cluster.connect(distributed, coordinator, num_processes, process_id, gpus, host_timeout_seconds)
    else:
        cpu.set_up()
    if jax.process_count() == 1:
        cluster.warn_of_unused_gpus()
        yield
        return
    console.quiet = jax.process_index() > 0
    try:
        with redirect_stdout(StringIO() if console.quiet else sys.stdout):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not str(error).startswith(_FAILED):
            raise
        raise TrainingError(
            f"A host has failed, or lost the others ({str(error).splitlines()[0]}). Start the same command "
            "on every host to resume.",
            "host-lost",
        ) from error
    finally:
        console.quiet = False
