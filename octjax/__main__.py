"""The `octjax` command, which `python -m octjax` also runs.

It calls a command's function, shows notes and warnings, and turns errors into exit codes.
"""

import atexit
import errno
import functools
import gc
import importlib
import inspect
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from octjax import STARTING_JAX
from octjax.commands import shared
from octjax.commands.flags import COMMANDS, HOSTS, parse
from octjax.common.files import cache_folder, tidy_on_sigterm
from octjax.common.progress import console
from octjax.errors import InputError, OctjaxWarning, TrainingError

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
    # Arrow's own allocator would hold a second heap, which grows with the table of scans.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def _remove_what_killed_commands_left() -> None:
    from octjax.ingest.staging import remove_abandoned  # Help needs no library for locks.

    with suppress(OSError, RuntimeError):  # There may be no temporary folder, or no home.
        remove_abandoned(Path(tempfile.gettempdir()))
        remove_abandoned(cache_folder("features"))


def _show(kind: str, text: str, cause: object, style: str) -> None:
    """Prints an error or a warning, with the code that names its cause."""
    code = getattr(cause, "code", "other")
    console.print(f"{kind}: {text}", style=style, end="")
    console.print("" if code == "other" else f" [{code}]", style="dim")


def _run(command: str, given: dict[str, Any]) -> None:
    """Sets the process up before the command's file, and with it pandas, is imported."""
    with tidy_on_sigterm(), ExitStack() as stack:
        if command == "demo":
            console.print("Loading JAX")  # the first import after installing takes a while
        if HOSTS in COMMANDS[command]:
            hosts = inspect.signature(shared.joined).parameters
            stack.enter_context(shared.joined(**{name: given.pop(name) for name in hosts if name in given}))
        elif command in ("demo", *STARTING_JAX):
            from octjax.runtime import cpu

            cpu.set_up()
        if "overrides" in given:
            overrides = shared.profiled(given.pop("profile", False)) | given.pop("overrides")
            given["config"] = shared.overridden(given.get("config"), overrides)
        functions = vars(importlib.import_module(f"octjax.commands.{command.split()[0]}"))
        if run := functions.get(f"run_{command.split()[-1]}"):
            run(**given)
        else:
            print(functions[command.split()[-1]](**given))


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be in a script that the locale lacks
    if argv is None:
        _tune_own_process()
    with warnings.catch_warnings():
        warnings.simplefilter("always", OctjaxWarning)
        warnings.showwarning = lambda message, *_, **__: _show("warning", str(message), message, "yellow")
        try:
            command, given = parse(sys.argv[1:] if argv is None else argv)
            logger = logging.getLogger("octjax")
            logger.handlers, logger.propagate = [_ConsoleHandler()], False
            logger.setLevel(logging.INFO)
            _quieten_orbax()
            _remove_what_killed_commands_left()
            _run(command, given)
        except (InputError, TrainingError, OSError) as error:
            _show("error", _explain(error), error, "red")
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            console.print("Interrupted.")
            return 130
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
