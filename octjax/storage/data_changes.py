"""Says how a store differs from the one that a run began with."""

from typing import Any

import pandas as pd

from octjax.errors import EXAMPLES
from octjax.storage.run import Run
from octjax.storage.store import Store


def store_changes(run: Run, then: dict[str, Any], store: Store, seen: pd.DataFrame) -> list[str]:
    """Returns lines for a message.

    `then` is the run's record of its store, and `seen` the scans that it would learn from now.
    """
    since = store.changes[then.get("changes", 0) :]
    fingerprints = [change.fingerprint_before for change in since]
    lines = []
    if (
        then["fingerprint"] in fingerprints
    ):  # Otherwise it is another store, whose history is beside the point.
        since = since[fingerprints.index(then["fingerprint"]) :]
        lines = [f"  {change.date}: {change.change}" for change in since[-EXAMPLES:]]
        latest = f" The last {EXAMPLES} of {len(since):,} changes:" if len(since) > EXAMPLES else ""
        lines.insert(0, f"{store.path} has changed since the run began.{latest}")
    if then["fingerprint"] != store.fingerprint and (run.path / Run.TRAINED_ON).exists():
        before = pd.read_parquet(run.path / Run.TRAINED_ON)
        counts = []
        for column, noun in {"patient_id": "patients", "pixel_hash": "scans"}.items():
            old, new = set(before[column]), set(seen[column])
            counts.append(f"{len(old):,} {noun} ({len(old - new):,} now gone, {len(new - old):,} new)")
        lines.append(f"The run learnt from {' and '.join(counts)}.")
    return lines
