"""Progress on standard error: a bar in a terminal or a notebook with widgets, or else a line now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Protocol

from rich.console import Console

LINE_EVERY_SECONDS = 15

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str | None = None) -> None:
        """Counts `amount` more units as done. A note stays beside the bar until the next one."""


@contextmanager
def progress(description: str, total: int, completed: int = 0, *, quiet: bool = False) -> Iterator[Advance]:
    """Shows how much of `total` is done and the time left; yields the function that advances it."""
    if quiet:
        yield lambda amount=1, note=None: None
        return
    # `octjax --help` needs only the console.
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    drawn = bool(find_spec("ipywidgets")) if console.is_jupyter else console.is_terminal
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not drawn,
    )
    task_id = bar.add_task(description, total=total, completed=completed, note="")
    task = bar.tasks[0]
    last_line = time.monotonic()

    def advance(amount: int = 1, note: str | None = None) -> None:
        nonlocal last_line
        bar.update(task_id, advance=amount, note=task.fields["note"] if note is None else note)
        if not drawn and amount and (task.finished or time.monotonic() - last_line > LINE_EVERY_SECONDS):
            last_line = time.monotonic()
            left = f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            parts = (f"{description} {task.completed:,}/{total:,}", left, task.fields["note"])
            console.print("  ".join(filter(None, parts)))

    if not drawn:
        yield advance
        return
    with bar:
        yield advance
