"""Keeps a second process out of a folder, with a lock that never outlives its process."""

import errno
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from octjax.errors import InputError

logger = logging.getLogger(__name__)

# The errors of `flock` on Lustre mounted without it, on NFS without its lock service, and on some others.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
LEASE_SECONDS = 30.0


@contextmanager
def locked(file: Path, folder: Path, refusal: str, *, wait_for_lease: bool = True) -> Iterator[None]:
    """Locks `file` to guard `folder`, or raises `refusal` if another process holds it.

    Where the file system has no locks, it takes a lease instead: a file beside that one, which its holder
    keeps touching. A killed holder's lease lapses, which takes a wait if it ran on another host.
    """
    with ExitStack() as held:
        try:
            try:
                # A soft lock never lapses, so a killed job would leave it in the way of its requeue.
                held.enter_context(FileLock(file, fallback_to_soft=False).acquire(blocking=False))
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                lease = SoftFileLease(f"{file}.lease", lease_duration=LEASE_SECONDS)
                if wait_for_lease and Path(lease.lock_file).exists():
                    logger.info(f"Waiting to see whether the job that held {folder} is still running.")
                held.enter_context(lease.acquire(timeout=1.5 * LEASE_SECONDS * wait_for_lease))
        except Timeout:
            raise InputError(refusal) from None
        yield
