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

    Some file systems have no locks, and others have locks that only one host sees, which cannot be told. So
    it takes a lease too: a file beside that one, which its holder keeps touching. A killed holder's lease
    lapses, which takes a wait if it ran on another host. The lease alone would not do, as it also lapses
    while its holder is merely paused.
    """
    with ExitStack() as held:
        try:
            _lock_if_possible(file, held)
            lease = SoftFileLease(f"{file}.lease", lease_duration=LEASE_SECONDS)
            try:
                held.enter_context(lease.acquire(blocking=False))
            except Timeout:
                if not wait_for_lease:
                    raise
                logger.info(f"Waiting to see whether the job that holds {folder} is still running.")
                held.enter_context(lease.acquire(timeout=1.5 * LEASE_SECONDS))
        except Timeout:
            raise InputError(refusal, "locked") from None
        yield


def _lock_if_possible(file: Path, held: ExitStack) -> None:
    try:
        # A soft lock never lapses, so a killed job would leave it in the way of its requeue.
        held.enter_context(FileLock(file, fallback_to_soft=False).acquire(blocking=False))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
