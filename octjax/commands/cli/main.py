"""The `octjax` command: finds the subcommand, shows notes and warnings, and turns errors into exit codes."""

import argparse
import atexit
import errno
import functools
import gc
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from octjax import __version__
from octjax.commands.cli import (
    consortium,
    demo,
    embed,
    evaluate,
    explain,
    export,
    federate,
    inspect,
    predict,
    prepare,
    pretrain,
    report,
    simulate,
    train,
    validate,
)
from octjax.commands.cli.hosts import joined
from octjax.common.files import cache_folder, tidy_on_sigterm
from octjax.common.progress import console
from octjax.errors import InputError, OctjaxWarning, TrainingError

# Each module has `add_parser(commands)` and `run(args)`, and leaves heavy imports to `run`.
_USING_DEVICES = (pretrain, train, federate, evaluate, embed, predict, validate, explain)
COMMANDS = [demo, simulate, prepare, inspect, *_USING_DEVICES, consortium, export, report]
COMPUTING = (demo, *_USING_DEVICES)
_REMEDIES = {
    errno.EFBIG: "`ulimit -f` or the file system, such as FAT32, limits the size of files. Write elsewhere.",
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some space, or write to another disk.",
    errno.EROFS: "Choose another folder. XDG_CACHE_HOME says where caches go, and HF_HOME downloads.",
}


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError) or error.errno not in _REMEDIES:
        return str(error)
    return f"Cannot write {error.filename or 'the output'}: {error.strerror}. {_REMEDIES[error.errno]}"


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage())


@functools.cache  # once in a process, however many commands it runs
def _quieten_orbax() -> None:
    """Hides Orbax's tracebacks, since octjax explains a damaged checkpoint in one line.

    Orbax logs each error that it then raises. It also closes its event loop at the first failed array, so
    asyncio and TensorStore complain of those still under way, at any time until the process ends.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)
    show = sys.unraisablehook

    def show_unless_abandoned(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            show(unraisable)

    sys.unraisablehook = show_unless_abandoned


def _tune_own_process() -> None:
    """Call it before NumPy is imported."""
    # Importing and tracing make many lasting objects, which Python would visit often, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # After each small product, OpenBLAS's idle threads would keep their cores busy for far longer.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # 2¹⁶ cycles


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    console.print(f"warning: {message}", style="yellow")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="octjax",
        description="Self-supervised pretraining, evaluation and federated learning on retinal scans.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"octjax {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        subparser = command.add_parser(commands)
        subparser.set_defaults(run=command.run, computes=command in COMPUTING)
        subparser.allow_abbrev = False  # a new flag could make a script's abbreviation ambiguous
    args, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in args:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = rest
    return args


def _remove_what_killed_commands_left() -> None:
    from octjax.ingest.staging import remove_abandoned  # Help needs no library for locks.

    with suppress(OSError, RuntimeError):  # There may be no temporary folder, or no home.
        remove_abandoned(Path(tempfile.gettempdir()))
        remove_abandoned(cache_folder("features"))


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be in a script that the locale lacks
    if argv is None:
        _tune_own_process()
    args = _parse(argv)
    logger = logging.getLogger("octjax")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    _quieten_orbax()
    _remove_what_killed_commands_left()
    with warnings.catch_warnings():
        warnings.simplefilter("always", OctjaxWarning)
        warnings.showwarning = _show_warning
        try:
            with tidy_on_sigterm(), joined(args):
                args.run(args)
        except (InputError, TrainingError, OSError) as error:
            console.print(f"error: {_explain(error)}", style="red")
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            console.print("Interrupted.")
            return 130
    return 0
