"""What one process is asked to time, and its stopwatch."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    system: str
    size: str  # of the config
    platform: str
    cores: int
    rounds: int  # that are timed, after one that compiles
    scratch: Path

    @property
    def is_flower(self) -> bool:
        return self.system.startswith("flower")

    @property
    def images_file(self) -> Path:
        return self.scratch / "images.npy"

    @property
    def first_state_file(self) -> Path:
        return self.scratch / "first.pickle"


class Stopwatch:
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.warm_at = 0.0

    def lap(self) -> None:
        """Call it as each round ends, once the device is idle."""
        self.ends.append(time.perf_counter())
        if len(self.ends) == 1:
            self.warm_at = time.time()  # a clock that the parent process shares

    def result(self, images_per_round: int, loss: float) -> dict[str, Any]:
        rates = [images_per_round / (end - start) for start, end in itertools.pairwise(self.ends)]
        return {"rates": rates, "warm_at": self.warm_at, "images_per_round": images_per_round, "loss": loss}
