"""Folders that appear whole or not at all, and never in the place of someone's other files."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from octjax.errors import InputError


@contextmanager
def staged_folder(out: Path, kind: str, is_ours: Callable[[Path], bool], overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `out` if the block ends well.

    An existing `out` is replaced only with `overwrite`, and only if `is_ours` says that it holds a `kind` of
    ours and nothing else.
    """

    def check() -> None:
        if os.path.ismount(target):
            raise InputError(f"{out} is the top of a disk. Choose a folder inside it for --out.")
        if not target.exists() or (target.is_dir() and not any(target.iterdir())):
            return
        if not (target.is_dir() and is_ours(target)):
            raise InputError(f"{out} exists and holds something other than a {kind}. Choose another --out.")
        if not overwrite:
            raise InputError(f"{out} holds a {kind} already. Choose another --out, or pass --overwrite.")

    target = out.resolve()
    check()
    with workspace(target) as work:
        check()
        (new := work / "new").mkdir()
        yield new
        for file in new.iterdir():
            sync(file)
        check()
        if target.exists():
            target.rename(work / "old")
        new.rename(target)


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`, held by one process. The lock dies with it, however it is killed."""
    work = target.with_name(f".{target.name}.partial")
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(work / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing {target}. Wait for it, or choose another --out."
        ) from None
    with lock:
        try:
            _clear(work, target)
            yield work
        finally:
            _clear(work, target)
            shutil.rmtree(work, ignore_errors=True)


def _clear(work: Path, target: Path) -> None:
    """Removes what a run left, but puts the old folder back if the run ended between its two renames."""
    if (work / "old").exists() and (work / "new").exists() and not target.exists():
        (work / "old").rename(target)
    for name in ("new", "old", "scratch"):
        shutil.rmtree(work / name, ignore_errors=True)


def sync(file: Path) -> None:
    """Waits until a file is on the disk, so that a power cut cannot leave the name without the contents."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
