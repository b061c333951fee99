"""Remembers when each stored scan's file was read, to tell which files may have been replaced since."""

from itertools import groupby
from typing import Any

import numpy as np

from octjax.data.store import Store


def read_times(store: Store) -> np.ndarray:
    """Returns the seconds since 1970, for each row."""
    runs = store.record["read_at"]
    return np.repeat([run["time"] for run in runs], [run["rows"] for run in runs])


def times_record(times: np.ndarray) -> dict[str, Any]:
    return {"read_at": [{"rows": len(list(run)), "time": time} for time, run in groupby(times.tolist())]}
