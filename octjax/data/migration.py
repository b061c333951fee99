"""Gives a store of format 1 the form of format 2, in memory. Its files change only when the store does.

Format 2 added checksums, and made the digests of withdrawn ids slow to try. Only a change reads those,
so it is a change that makes them slow (see `ingest/update/blocklist.py`).
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.data.splits import join_groups
from octjax.data.volumes import with_places


def from_format_1(
    path: Path, record: dict[str, Any], scans: pd.DataFrame
) -> tuple[dict[str, Any], pd.DataFrame]:
    """Returns the record and the table with all that the releases which wrote format 1 left out."""
    lacking = {
        "added": [],
        "cached_as": [],
        "modalities": [],
        "centres": True,
        "folders": None,
        "protocol_fingerprint": None,
        "skipped_patients": [None] * len(record["skipped"]),
    }
    if "read_at" not in record:  # The first release never changed its pixels.
        lacking["read_at"] = [{"rows": len(scans), "time": (path / "images.npy").stat().st_mtime}]
    if "groups" not in record:
        lacking["groups"] = _given_groups(scans)
    if record["options"].get("slices") == "all":  # Any other store may have kept only part of a volume.
        scans = with_places(scans)
    return lacking | record, scans


def _given_groups(scans: pd.DataFrame) -> dict[str, list[str]]:
    """The first release kept no names. A group that its pixels explain is taken to have had none."""
    if scans["group_id"].equals(scans["patient_id"]):
        return {}
    unexplained = scans["group_id"] != join_groups(scans.assign(group_id=scans["patient_id"]))
    given = scans[unexplained.groupby(scans["group_id"]).transform("any")]
    return {
        patient: [group]
        for patient, group in given[["patient_id", "group_id"]].to_numpy()
        if patient != group
    }


def has_pixel_hash(image: np.ndarray, pixel_hash: str) -> bool:
    """Format 1 has no checksums, but its table has a hash of each scan, taken before grey was widened."""

    def matches(pixels: np.ndarray) -> bool:
        return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:32] == pixel_hash

    return matches(image) or (bool((image == image[..., :1]).all()) and matches(image[..., 0]))
