"""Writes a folder atomically: it appears whole or not at all, and never replaces unrelated files."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from octjax.common.files import ABANDONED_AFTER_SECONDS, local_path, remove_partial_files, sync
from octjax.common.locks import locked
from octjax.errors import InputError

_LOCK, _CONTENTS = "lock", ("new", "old", "scratch")


@contextmanager
def staged_folder(
    out: Path, kind: str, is_ours: Callable[[Path], bool] | None = None, overwrite: bool = False
) -> Iterator[Path]:
    """Yields an empty folder, which becomes `out` if the block raises no error.

    An `out` that is not empty is replaced only with `overwrite`, and only if `is_ours` says that it holds a
    `kind` that octjax wrote and nothing else.
    """

    def check() -> None:
        if not target.exists() or (target.is_dir() and set(target.iterdir()) <= {_workspace_of(target)}):
            return
        if is_ours is None or _must_stay(target):
            raise InputError(
                f"{out} exists and is not an empty folder. Choose a new folder for the {kind}.", "out-taken"
            )
        if not (target.is_dir() and is_ours(target)):
            raise InputError(
                f"{out} exists and holds something other than a {kind}. Choose another --out.", "out-taken"
            )
        if not overwrite:
            raise InputError(
                f"{out} holds a {kind} already. Choose another --out, or pass --overwrite.", "out-exists"
            )

    target = local_path(out).resolve()
    check()
    with workspace(target) as work:
        check()
        (new := work / "new").mkdir()
        yield new
        for file in filter(Path.is_file, new.iterdir()):
            sync(file)
        check()
        if _must_stay(target):
            # In this order the file that makes it a store or a cohort comes last.
            for entry in sorted(new.iterdir(), key=lambda entry: (entry.is_file(), entry.name)):
                entry.rename(target / entry.name)
        else:
            if target.exists():
                target.rename(work / "old")
            new.rename(target)


def _must_stay(folder: Path) -> bool:
    """Whether a folder can be filled but not replaced, as it is a mount point or the working directory."""
    return os.path.ismount(folder) or folder == Path.cwd()


def _workspace_of(target: Path) -> Path:
    return (target if _must_stay(target) else target.parent) / f".{target.name}.partial"


@contextmanager
def workspace(target: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yields a hidden folder on `target`'s disk, locked for this process until the block or process ends."""
    work = _workspace_of(target)
    try:
        work.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror}. Choose another folder.", "unwritable"
        ) from None
    remove_abandoned(work.parent)
    refusal = f"Another process is writing {target}. Wait for it, or choose another --out."
    with locked(work / _LOCK, target, refusal):
        try:
            _clear(work, target)
            yield work
        finally:
            _clear(work, target)
            shutil.rmtree(work, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields a private, empty folder. If this process is killed, the next command removes it."""
    with workspace(Path(tempfile.gettempdir(), f"octjax-{secrets.token_hex(8)}"), mode=0o700) as work:
        (work / "scratch").mkdir()
        yield work / "scratch"


def remove_abandoned(folder: Path) -> None:
    """Removes the workspaces and partial files that this user's killed processes left in a folder."""
    remove_partial_files(folder)
    for work in folder.glob(".*.partial"):
        with suppress(OSError, InputError):
            if work.is_symlink() or (hasattr(os, "getuid") and work.stat().st_uid != os.getuid()):
                continue
            # One with other files is not octjax's. A new one may be about to be locked.
            names = {entry.name.partition(".")[0] for entry in work.iterdir()}
            idle = time.time() - max(entry.lstat().st_mtime for entry in [work, *work.iterdir()])
            if (len(names) > 1 or idle > 60) and {_LOCK} <= names <= {_LOCK, *_CONTENTS}:
                wait = idle > ABANDONED_AFTER_SECONDS
                with locked(work / _LOCK, work, "It is in use.", wait_for_lease=wait):
                    _clear(work, folder / work.name[1:].removesuffix(".partial"))
                    shutil.rmtree(work)


def _clear(work: Path, target: Path) -> None:
    """Removes what a run left, but puts the old folder back if the run ended between its two renames."""
    if (work / "old").exists() and (work / "new").exists() and not target.exists():
        (work / "old").rename(target)
    for name in _CONTENTS:
        shutil.rmtree(work / name, ignore_errors=True)
