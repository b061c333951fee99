"""Only damage makes a run fall back on an older checkpoint. `test_resume.py` has the damage to whole runs."""

import errno
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from causes import refused, warned

from octjax.errors import TrainingError
from octjax.training.checkpoints import Checkpoints
from octjax.training.memory import explaining_memory

OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes."


def state(step):
    return {"step": np.array(step, np.int32), "weights": jax.random.normal(jax.random.key(step), (64, 64))}


@pytest.fixture
def folder(tmp_path):
    with Checkpoints(tmp_path / "checkpoints") as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state(step))
    return tmp_path / "checkpoints"


def restored_step(folder):
    with explaining_memory(), Checkpoints(folder) as checkpoints:
        return checkpoints.restore({"step": np.array(0, np.int32), "weights": jnp.zeros((64, 64))})["step"]


def fail_once(monkeypatch, owner, name, error):
    works = getattr(owner, name)

    def fail(*_, **__):
        monkeypatch.setattr(owner, name, works)
        raise error

    monkeypatch.setattr(owner, name, fail)


def wrapped(cause):
    """As Orbax raises the failure to read an array."""
    error = Exception("Encountered error while reading array index: (slice(0, 64, 1),).")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (jax.errors.JaxRuntimeError(OUT_OF_MEMORY), TrainingError, "device is out of memory"),
        (ValueError(OUT_OF_MEMORY), TrainingError, "device is out of memory"),
        (wrapped(jax.errors.JaxRuntimeError(OUT_OF_MEMORY)), TrainingError, "device is out of memory"),
        (wrapped(MemoryError("no room")), MemoryError, "no room"),
        (PermissionError(errno.EACCES, "Permission denied"), TrainingError, "step 2 .*Permission denied"),
        (OSError(errno.EIO, "Input/output error"), TrainingError, "step 2 .*Input/output error"),
        # The command line knows a lost host by how the message starts.
        (jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier"), RuntimeError, "^DEADLINE_EXCEEDED"),
        (ValueError("FAILED_PRECONDITION: Gloo all-reduce failed"), ValueError, "^FAILED_PRECONDITION"),
    ],
)
def test_a_fault_that_is_not_damage_is_raised_and_moves_nothing(error, raised, message, folder, monkeypatch):
    fail_once(monkeypatch, ocp.CheckpointManager, "restore", error)
    with pytest.raises(raised, match=message):
        restored_step(folder)
    assert restored_step(folder) == 2


@pytest.mark.parametrize("name", ["default", "default/manifest.ocdbt"])
def test_a_file_that_the_system_cannot_open_is_not_damage(name, folder, tmp_path):
    # A link to itself stops even root, who ignores permissions.
    path = folder / "2" / name
    kept = path.rename(tmp_path / "kept")
    path.symlink_to(path)
    with refused("unreadable-checkpoint", "step 2 ", kind=TrainingError):
        restored_step(folder)
    path.unlink()
    kept.rename(path)
    assert restored_step(folder) == 2


def test_a_file_that_is_missing_for_a_moment_is_not_damage(folder, monkeypatch):
    fail_once(monkeypatch, ocp.CheckpointManager, "restore", FileNotFoundError(errno.ENOENT, "No such file"))
    assert restored_step(folder) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda item: (item / "_METADATA").write_text('{"tree_meta'),
        lambda item: (item / "manifest.ocdbt").write_bytes(bytes(100)),
        lambda item: (item / "manifest.ocdbt").unlink(),
        lambda item: shutil.rmtree(item / "ocdbt.process_0"),
    ],
)
def test_a_missing_or_garbled_file_is_damage(damage, folder):
    damage(folder / "2" / "default")
    with warned("damaged-checkpoint", "step 2 is"):
        assert restored_step(folder) == 1
    assert (folder.parent / "damaged-checkpoint-2").is_dir()
