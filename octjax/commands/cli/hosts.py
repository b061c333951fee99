"""The flags that run one command on several hosts."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO

from octjax.common.progress import console
from octjax.errors import InputError, TrainingError

TIMEOUT_SECONDS = 60
# XLA's error starts with one of these statuses when a collective operation between hosts fails.
_FAILED = ("UNKNOWN:", "UNAVAILABLE:", "INTERNAL:", "ABORTED:", "DEADLINE_EXCEEDED:", "FAILED_PRECONDITION:")


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts, each running this same command").add_argument
    add("--distributed", choices=("slurm", "tpu"), help="find the other hosts from the environment")
    add("--coordinator", metavar="HOST:PORT", help="or say where process 0 listens,")
    add("--num-processes", type=int, metavar="N", help="how many processes there are,")
    add("--process-id", type=int, metavar="I", help="and which this is, from 0")
    add("--gpus", type=int, nargs="+", metavar="I", help="this process's GPUs, where several share a host")
    add(
        "--host-timeout-seconds",
        type=int,
        default=TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long a host may be silent before the others exit (default: %(default)s)",
    )


@contextmanager
def joined(args: argparse.Namespace) -> Iterator[None]:
    """Connects to the other hosts, if the flags name any. All but the first host then print only errors."""
    flags = ("distributed", "coordinator", "num_processes", "process_id", "gpus")
    alone = all(vars(args).get(flag) is None for flag in flags)
    if args.computes and alone:
        from octjax.runtime import cpu

        cpu.set_up()
    if "distributed" not in args:
        yield
        return
    import jax

    from octjax.runtime.cluster import connect, warn_of_unused_gpus

    if args.host_timeout_seconds < 2:
        raise InputError(f"--host-timeout-seconds must be at least 2, not {args.host_timeout_seconds}.")
    if not alone:
        connect(
            args.distributed,
            args.coordinator,
            args.num_processes,
            args.process_id,
            args.gpus,
            args.host_timeout_seconds,
        )
    if jax.process_count() == 1:
        warn_of_unused_gpus()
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
            "on every host to resume."
        ) from error
    finally:
        console.quiet = False
