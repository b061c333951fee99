"""The paths that users give, files that appear whole or not at all, and the folder of octjax's caches."""

import os
import re
import secrets
import signal
import socket
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from octjax.errors import InputError

Location = str | os.PathLike[str]
# One slash is enough, as `Path` turns gs://bucket into gs:/bucket. A single letter is a Windows drive.
_ADDRESS = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/(.*)")
_PARTIAL = re.compile(r"\.(?P<name>.+?)(?:\.octjax-(?P<host>[0-9a-f]{8}))?\.[0-9a-f]{8}\.partial")
ABANDONED_AFTER_SECONDS = 24 * 3_600
"""Where no lock can tell, a partial file that has not changed for so long has lost its writer."""


def local_path(location: str | os.PathLike[str]) -> Path:
    """A user's path, with ~ expanded. It refuses an address, which `Path` would take for a local folder."""
    if address := _ADDRESS.match(os.fspath(location)):
        raise InputError(
            f"{address[1]}://{address[2].removeprefix('/')} is an address, but octjax reads and writes only "
            "files and folders. Mount the bucket (as with gcsfuse) and give a path in the mounted bucket, "
            "or use a copy on a disk.",
            "address",
        )
    return Path(location).expanduser()


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once the block ends without an error.

    It first removes the partial files that killed processes left in that folder.
    """
    remove_partial_files(path.parent, path.name)
    token = secrets.token_hex(4)  # others may write `path` too
    partial = path.with_name(f".{path.name}.octjax-{_host()}.{token}.partial")
    try:
        with _new_and_locked(partial) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # It renames no open file.
                file.close()
            partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # it may never have been made
            partial.unlink()


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _new_and_locked(partial: Path) -> BinaryIO:
    """The lock tells a file that is being written from one whose writer was killed."""
    from filelock import lock_descriptor

    while True:
        file = partial.open("wb")
        with suppress(OSError):  # Some file systems have no locks.
            lock_descriptor(file.fileno())
        if partial.exists():  # Another process may have taken it for abandoned before it was locked.
            return file
        file.close()


def remove_partial_files(folder: Path, name: str = "") -> None:
    """Removes what killed writers left in a folder, of the file `name` or any other.

    Another host's lock may not be seen here, so its other files must be old too. Those of earlier releases
    are known only by their `name`.
    """
    from filelock import lock_descriptor

    for partial in folder.glob(".*.partial"):
        match = _PARTIAL.fullmatch(partial.name)
        if not match or not (match["host"] or match["name"] == name) or partial.is_symlink():
            continue
        with suppress(OSError), partial.open("r+b") as file:
            abandoned = time.time() - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS
            if match["host"] == _host() or match["name"] == name:
                with suppress(OSError):
                    abandoned = lock_descriptor(file.fileno(), blocking=False)
            if abandoned:
                if sys.platform == "win32":
                    file.close()
                partial.unlink()


def write_whole(path: Path, contents: bytes) -> None:
    with whole_file(path) as file:
        file.write(contents)


@contextmanager
def tidy_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM an exit that unwinds the stack, so that temporary copies of scans are removed."""
    default = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if handles := default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if handles:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octjax" / name


def sync(file: Path) -> None:
    """Waits until a file is on the disk, so that a power cut cannot leave the name without the contents."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
