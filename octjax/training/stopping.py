"""Handles SIGTERM, which schedulers send before they kill a job: training saves when it can, and ends."""

import logging
import signal
import threading
from collections import deque
from types import FrameType
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from octjax.runtime.devices import DataMesh

logger = logging.getLogger(__name__)

LAG_STEPS = 2
EXIT_CODE = 128 + signal.SIGTERM  # not 0, or a script would go on as if the run had finished


class Termination:
    """In a `with` block, SIGTERM only sets `requested`."""

    def __init__(self, mesh: DataMesh) -> None:
        self.requested = False
        self._mesh, self._any = mesh, jax.jit(jnp.any, out_shardings=mesh.whole)
        self._polls: deque[jax.Array] = deque()

    def __enter__(self) -> Self:
        self._handles = threading.current_thread() is threading.main_thread()  # only it may set handlers
        self._before = signal.signal(signal.SIGTERM, self._note) if self._handles else None
        return self

    def __exit__(self, *_: Any) -> None:
        if self._handles:
            signal.signal(signal.SIGTERM, self._before or signal.SIG_DFL)

    def agreed(self) -> bool:
        """Returns whether any host has had the signal. Call it every step; all hosts get the same answer.

        The answer is from a few steps ago, so that no device idles while hosts wait for it.
        """
        if jax.process_count() == 1:
            return self.requested
        requested, devices = np.array([self.requested]), len(self._mesh.devices)
        flags = jax.make_array_from_callback((devices,), self._mesh.split, lambda _: requested)
        self._polls.append(self._any(flags))
        return len(self._polls) > LAG_STEPS and bool(self._polls.popleft())

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.requested = True


def exit_stopped(where: str) -> NoReturn:
    logger.warning(f"Stopped by SIGTERM {where}, and saved. The same command resumes.")
    raise SystemExit(EXIT_CODE)
