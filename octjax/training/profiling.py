"""A trace of a few training steps, for XProf, TensorBoard's profile tab and Perfetto."""

import logging
from threading import Lock
from typing import Any

import jax

from octjax.common.hosts import leads
from octjax.errors import warn
from octjax.storage.run import Run

logger = logging.getLogger(__name__)

WARM_UP_STEPS, TRACED_STEPS = 2, 10


class Profile:
    """Traces a few steps if `wanted`, and otherwise does nothing. Call it after each step, then close it."""

    def __init__(self, run: Run, wanted: bool) -> None:
        self._folder = run.path / Run.BOARD if wanted and leads() else None
        self._steps, self._lock = 0, Lock()

    def __call__(self, result: Any = None) -> None:
        """Counts a step. It waits for `result` before it starts or ends the trace, as the host runs ahead."""
        with self._lock:
            self._steps += 1
            if self._folder and self._steps == WARM_UP_STEPS:
                jax.block_until_ready(result)
                jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            elif self._folder and self._steps == WARM_UP_STEPS + TRACED_STEPS:
                jax.block_until_ready(result)
                self.close()

    def close(self) -> None:
        folder, self._folder = self._folder, None
        if folder and self._steps >= WARM_UP_STEPS:
            jax.profiler.stop_trace()
            logger.info(f"The trace is in {folder}.")
        elif folder:
            warn(f"No trace was written, as it starts after {WARM_UP_STEPS} steps.", "no-trace")
