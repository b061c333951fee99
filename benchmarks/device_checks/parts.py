"""Runs each part in a process group of its own, so that one that fails or hangs costs its rows alone."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from device_checks.privacy import anonymous

Row = dict[str, Any]

POLL_SECONDS = 0.1
LOG_LINES, LINE_LENGTH = 60, 400


@dataclass(frozen=True)
class Part:
    name: str
    function: str  # "module:function", which yields rows
    arguments: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


def run_parts(parts: Sequence[Part], deadline: float, scratch: Path) -> Iterator[Row]:
    """Runs the parts side by side until `deadline`, a value of `time.time`, and yields rows as they come.

    A part that fails or is late keeps the rows that it wrote, and gets one more, with `error` and `log`.
    """
    if time.time() >= deadline:
        yield from ({"part": part.name, "error": "not started, as no time was left"} for part in parts)
        return
    with ExitStack() as stack:
        running = [stack.enter_context(closing(_Process(part, scratch))) for part in parts]
        while running:
            time.sleep(POLL_SECONDS)
            for process in list(running):
                if process.has_ended() or time.time() >= deadline:
                    running.remove(process)
                    yield from process.last_rows()
                else:
                    yield from process.new_rows()


def exit_on_termination() -> None:
    """Turns SIGTERM and SIGHUP into an exit that unwinds. They would not reach the parts' own groups."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def describe_failure(row: Row) -> str:
    return "\n    ".join([row["error"], *row.get("log", [])[-5:]])


class _Process:
    def __init__(self, part: Part, scratch: Path) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._name, self._rows, self._log = part.name, folder / "rows.jsonl", folder / "log"
        self._rows_read, self._start, self._closed = 0, time.time(), False
        self._rows.touch()
        paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        shared = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        shared["TMPDIR"] = str(folder)  # a killed part cannot remove its own temporary files
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "device_checks",
                    part.function,
                    json.dumps(part.arguments),
                    self._rows,
                ],
                env=os.environ | shared | part.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def new_rows(self) -> list[Row]:
        # What follows the last newline is empty, or a row that is still being written.
        lines = self._rows.read_text(encoding="utf-8").split("\n")[self._rows_read : -1]
        self._rows_read += len(lines)
        return [self._finished(json.loads(line)) for line in lines]

    def last_rows(self) -> list[Row]:
        """Ends the part, if it has not ended."""
        if late := not self.has_ended():
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(POLL_SECONDS)
        self.close()
        rows, status = self.new_rows(), self._process.returncode
        if late or status:
            failure = {
                "error": "out of time" if late else f"failed with status {status}",
                "log": self._log.read_text(encoding="utf-8", errors="replace").splitlines(),
                "wall_seconds": round(time.time() - self._start, 1),
            }
            rows.append(self._finished(failure))
        return rows

    def close(self) -> None:
        """Kills the whole group, even after a clean exit: workers left behind would slow the next part."""
        if not self._closed:
            self._closed = True
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for an ended group
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a process can be stuck in the GPU's driver
                self._process.wait(timeout=1)

    def _finished(self, row: Row) -> Row:
        if "error" in row:
            row["error"] = anonymous(row["error"])[:LINE_LENGTH]
            row["log"] = [anonymous(line)[:LINE_LENGTH] for line in row.get("log", [])[-LOG_LINES:]]
        return {"part": self._name} | row
