"""Orbax checkpoints: written in the background, whole or not at all, and checked when read."""

import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Array

from octjax.common.hosts import by_leader
from octjax.errors import InputError, TrainingError, warn

KEPT = 2  # the newest, and one to fall back on
_ITEM = "default"  # the folder in which Orbax keeps a checkpoint's one tree
_DAMAGED_ARRAY = re.compile(
    r"(NOT_FOUND|OUT_OF_RANGE|DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT): Error (opening|reading) "
)
State = TypeVar("State")
"""Any tree of arrays. Those of NumPy stay on the host."""


class _Damaged(Exception):
    """A checkpoint's files are missing, or do not hold what was written."""


class Checkpoints:
    """Use it in a `with` block, which waits at its end for the last write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        latest = ocp.checkpoint_managers.LatestN(KEPT)
        options = ocp.CheckpointManagerOptions(preservation_policy=latest, cleanup_tmp_directories=True)
        # Unless it is told the handler, Orbax infers one from the newest checkpoint, which may be damaged.
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=_leaf_handlers())
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for request in ocp.args.PyTreeSave, ocp.args.PyTreeRestore:
            handlers.add(_ITEM, request, handler)
        self._manager = ocp.CheckpointManager(self.folder, options=options, handler_registry=handlers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._writing():
            self._manager.close()

    def save(self, step: int, state: State) -> None:
        contents = ocp.args.PyTreeSave({"state": state, "checksum": _checksum(state)})
        with self._writing():
            self._manager.save(step, args=contents)

    def restore(self, like: State) -> State | None:
        """The newest whole checkpoint, laid out as `like` (which may be abstract), if any was written.

        Only a damaged checkpoint is passed over. Any other failure is raised, and nothing is moved.
        """
        damaged: dict[int, str] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                state = self._read(step, like)
            except _Damaged as damage:
                damaged[step] = str(damage)
                continue
            for newer, cause in damaged.items():
                self._set_aside(newer, f"({cause}), so the run goes on from step {step}")
            return state
        if damaged:
            causes = "; ".join(f"step {step}: {cause}" for step, cause in damaged.items())
            raise InputError(
                f"No checkpoint in {self.folder} can be read ({causes}). "
                "Restore the folder from a copy, or start again in another workdir.",
                "damaged-checkpoint",
            )
        return None

    def _read(self, step: int, like: State) -> State:
        # Damage shows both times, unlike a file that a network disk missed for a moment.
        with suppress(_Damaged):
            return self._read_once(step, like)
        return self._read_once(step, like)

    def _read_once(self, step: int, like: State) -> State:
        target = {"state": like, "checksum": np.zeros((), np.uint32)}
        request = ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))
        try:
            # Without this folder, Orbax would expect named items in every checkpoint from now on.
            (self.folder / str(step) / _ITEM).stat()
            saved = self._manager.restore(step, args=request)
        except Exception as wrapped:  # Orbax wraps some errors in the base class, out of memory among them.
            error = _first_error(wrapped)
            if _is_io_fault(error):
                raise self._unreadable(step, error) from wrapped
            if not _is_damage(error):
                raise error from None
            # Orbax reports a file that it may not look at as missing.
            if fault := _listing_fault(self.folder / str(step)):
                raise self._unreadable(step, fault) from wrapped
            raise _Damaged(_cause(error)) from wrapped
        if _checksum(saved["state"]) != saved["checksum"]:
            raise _Damaged("its checksum does not match")
        return saved["state"]

    def _unreadable(self, step: int, error: BaseException) -> TrainingError:
        return TrainingError(
            f"The checkpoint of step {step} in {self.folder} could not be read ({_cause(error)}). It is "
            "left as it is. Check the disk and your permissions, and run the same command to resume.",
            "unreadable-checkpoint",
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A write fails in the background, and says so at the next call."""
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises the second.
            raise TrainingError(
                f"A checkpoint could not be written in {self.folder} ({_cause(error)}). Earlier ones "
                "are whole. Make room on the disk, and run the same command to resume.",
                "unwritable",
            ) from error

    def _set_aside(self, step: int, consequence: str) -> None:
        kept_as = self.folder.with_name(f"damaged-checkpoint-{step}")

        def move() -> None:
            shutil.rmtree(kept_as, ignore_errors=True)
            (self.folder / str(step)).rename(kept_as)

        by_leader(move)
        self._manager.reload()
        warn(
            f"The checkpoint of step {step} is damaged {consequence}. It was moved to {kept_as}.",
            "damaged-checkpoint",
        )


def _leaf_handlers() -> Any:
    """One device writes each array. Orbax would share it out, by a compilation for each shape and device."""
    kinds = ocp.type_handlers
    return kinds.create_type_handler_registry(
        (jax.Array, kinds.ArrayHandler(use_replica_parallel=False)),
        (np.ndarray, kinds.NumpyHandler()),
        (np.number, kinds.ScalarHandler()),
    )


def _first_error(error: BaseException) -> BaseException:
    return _first_error(error.__cause__) if error.__cause__ else error


def _is_io_fault(error: BaseException) -> bool:
    """Whether the system failed to read a file for another reason than its absence."""
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError)
    return re.search(r"\[os_error_code='(?!(2|ENOENT)')", str(error)) is not None  # TensorStore's form


def _is_damage(error: BaseException) -> bool:
    """Whether the error is about what the files hold, and not about a device or another host."""
    if re.match(r"[A-Z_]+: ", str(error)):  # XLA and TensorStore both start with a status.
        return _DAMAGED_ARRAY.match(str(error)) is not None
    # These come from Orbax's own description of the tree, if that is missing or garbled.
    return isinstance(error, FileNotFoundError | KeyError | ValueError) and "Out of memory" not in str(error)


def _listing_fault(folder: Path) -> OSError | None:
    """The error, if any, that keeps this process from seeing everything in the folder."""
    try:
        entries = [(entry, entry.stat().st_mode) for entry in folder.iterdir()]
    except OSError as error:
        return error
    return next(filter(None, (_listing_fault(entry) for entry, mode in entries if stat.S_ISDIR(mode))), None)


def _cause(error: BaseException) -> str:
    """Without the [key=value] details that TensorStore adds after the cause."""
    return re.split(r"\n| \[[\w \[\]]+=", str(error))[0]


def _checksum(state: Any) -> np.ndarray:
    """The sum of all 32-bit words. Orbax notices a missing or short file, but not a changed number."""
    leaves = jax.tree.leaves(state)
    sums = [np.ravel(leaf).view(np.uint32).sum(dtype=np.uint32) for leaf in leaves if _in_host_memory(leaf)]
    if elsewhere := [leaf for leaf in leaves if not _in_host_memory(leaf)]:
        sums.append(_sum_of_words(elsewhere))
    return np.array(sum(map(int, sums)) % 2**32, np.uint32)


def _in_host_memory(leaf: Any) -> bool:
    """NumPy then sums it in less time than compiling the sum would take."""
    return not isinstance(leaf, jax.Array) or (leaf.is_fully_addressable and jax.default_backend() == "cpu")


@jax.jit
def _sum_of_words(leaves: list[Array]) -> Array:
    words = [jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in leaves]
    return jnp.stack([leaf.sum(dtype=jnp.uint32) for leaf in words]).sum(dtype=jnp.uint32)
