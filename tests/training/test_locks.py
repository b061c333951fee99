"""File systems without `flock`, as some clusters have."""

import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

import octjax
from octjax import InputError
from octjax.common.locks import locked

LEASE_SECONDS = 1.0


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("octjax.common.locks.LEASE_SECONDS", LEASE_SECONDS)


def leave_soft_lock(file):
    """What filelock's fallback leaves when its job is killed on another node."""
    file.parent.mkdir()
    file.write_text(f"4242\nnot-{socket.gethostname()}\n")


def test_a_killed_job_does_not_block_its_requeue(store, tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    leave_soft_lock(tmp_path / "run" / ".lock")
    run = octjax.pretrain(octjax.load_config("simclr:smoke", {"steps": 0}), store, tmp_path / "run")
    assert (run.path / run.ENCODER).is_file()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_killed_writer_does_not_block_the_next(code, tmp_path, monkeypatch):
    break_flock(monkeypatch, code)
    leave_soft_lock(tmp_path / ".cohort.partial" / "lock")
    assert octjax.simulate("oct", tmp_path / "cohort", patients=1, size=(32, 40)).is_file()


@pytest.mark.parametrize("locks", ["none", "unseen by other hosts"])
def test_a_second_job_is_kept_out(locks, tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    if locks != "none":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    first, second = (locked(tmp_path / "lock", tmp_path, "taken") for _ in range(2))
    with first, pytest.raises(InputError, match="taken"):
        second.__enter__()
    with locked(tmp_path / "lock", tmp_path, "", wait_for_lease=False):
        pass


def test_the_lease_of_a_job_that_was_killed_on_another_host_lapses(tmp_path, monkeypatch):
    killed = (
        "import filelock, os, socket, sys; socket.gethostname = lambda: 'another-host'; "
        f"lease = filelock.SoftFileLease(sys.argv[1], lease_duration={LEASE_SECONDS}); "
        "lease.acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "lock.lease"], check=True)
    assert "another-host" in (tmp_path / "lock.lease").read_text()
    break_flock(monkeypatch, errno.ENOSYS)
    with locked(tmp_path / "lock", tmp_path, "taken"):
        assert "another-host" not in (tmp_path / "lock.lease").read_text()


def test_a_paused_job_keeps_its_folder_where_there_are_locks(tmp_path):
    """A lease alone would lapse while its job is paused, as by Ctrl-Z, and a second job would join it."""
    with locked(tmp_path / "lock", tmp_path, ""):
        (tmp_path / "lock.lease").unlink()
        with pytest.raises(InputError, match="taken"), locked(tmp_path / "lock", tmp_path, "taken"):
            pass


def test_a_failing_disk_is_not_taken_for_one_without_locks(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        octjax.simulate("oct", tmp_path / "cohort", patients=1, size=(32, 40))
