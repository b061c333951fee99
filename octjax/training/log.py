"""A run's log: `metrics.jsonl` and TensorBoard events, with the same numbers in both."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from octjax.common.files import whole_file
from octjax.common.hosts import leader_only, leads
from octjax.storage.run import Run


class Log:
    """Forgets what was logged after step `start`, as a resumed run takes those steps again.

    Of several hosts, only the first writes.
    """

    def __init__(self, run: Run, start: int) -> None:
        self._path: Path = run.path / Run.METRICS
        if not leads():
            return
        kept = [row for row in run.logged_rows() if row["step"] <= start]
        with whole_file(self._path) as file:
            file.writelines(f"{json.dumps(row)}\n".encode() for row in kept)
        self._board = _open_board(run.path.absolute() / Run.BOARD, start)

    @leader_only
    def write(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN.
        row = {"step": step} | {name: x if math.isfinite(x) else None for name, x in values.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(row)}\n")
        for name, value in values.items():
            if math.isfinite(value):
                self._board.add_scalar(name, value, step)

    @leader_only
    def pairs(self, sheet: np.ndarray) -> None:
        """The picture of the first views."""
        Image.fromarray(sheet).save(self._path.with_name(Run.PAIRS))
        self._board.add_image("pairs", sheet, 0, dataformats="HWC")

    @leader_only
    def close(self) -> None:
        self._board.close()


def _open_board(folder: Path, start: int) -> Any:
    # tensorboardX would spend seconds on importing PyTorch, where it is installed, for one type annotation.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)  # None makes the import fail
    try:
        from tensorboardX import SummaryWriter
    finally:
        if modules["torch"] is None:
            del modules["torch"]
    return SummaryWriter(str(folder), purge_step=start + 1)
