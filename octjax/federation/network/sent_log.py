"""A site's log of every message that it sends: sent.jsonl in its kit, with a line for each."""

import json
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np

from octjax.federation.core.messages import Part
from octjax.federation.network.jobs import digest
from octjax.training.objectives.base import Weights

FILE = "sent.jsonl"
MOST_NUMBERS_SHOWN, MOST_ROWS_SHOWN = 2_000, 30


def record(kit: Path, job: str, order: str, message: Any, content: bytes) -> None:
    """Call it before sending, so that nothing can leave without its line."""
    line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "job": job, "answers": order}
    line |= {"bytes": len(content), "sha256": digest(content), "content": _readable(message)}  # type: ignore[dict-item]
    with (kit / FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(line, ensure_ascii=False) + "\n")


def _readable(value: Any) -> Any:
    """Returns the message whole, but for weights, keys and large sums, which are given by their sizes.

    A part of a sum is shown as it was before any mask, and a large table by its rows that are not zero.
    """
    if isinstance(value, Part):
        weights = [x for name, x in value.items() if name not in value.stands_for]
        count = sum(x.size // (2 if x.dtype == np.uint64 else 1) for x in weights)
        return _readable(value.stands_for | ({"weights": f"{count:,} numbers"} if count else {}))
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, Weights):
        leaves = jax.tree.leaves(value)
        return f"{len(leaves):,} arrays of weights, with {sum(leaf.size for leaf in leaves):,} numbers"
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = np.asarray(value)
        rows = np.flatnonzero(value.any(axis=1)) if value.ndim == 2 and len(value) > MOST_ROWS_SHOWN else None
        if (value if rows is None else value[rows]).size > MOST_NUMBERS_SHOWN:
            return f"an array of {' × '.join(map(str, value.shape))} numbers"
        return _readable(value.tolist() if rows is None else {f"row {x}": value[x] for x in rows})
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        return {
            name: _readable(x) for name, x in (value if isinstance(value, dict) else value._asdict()).items()
        }
    if isinstance(value, list | tuple):
        return list(map(_readable, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
