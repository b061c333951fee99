"""Gives a store of format 1 the form of format 2, in memory. Its files change only when the store does.

Format 2 added checksums and the table of origins, and made the digests of withdrawn ids slow to try. Only a
change reads those digests, so it is a change that makes them slow (see `ingest/update/blocklist.py`).
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.storage.roles import is_annotated, source_paths, source_slices
from octjax.storage.splits import join_groups
from octjax.storage.store_record import StoreRecord
from octjax.storage.volumes import with_places


def record_from_format_1(stored: dict[str, Any]) -> StoreRecord:
    """Returns the record, with all that the releases which wrote format 1 left out."""
    lacking: dict[str, Any] = {
        "protocol_fingerprint": None,
        "file_hashes": {},
        "added": [],
        "skipped_patients": [None] * len(stored["skipped"]),
        "folders": None,
        "modalities": [],
        "mask_classes": [],
        "groups": {},
        "shares": None,
        "cached_as": [],
    }
    numbering = {"numbering": [stored["options"]["patient_ids"] or "global"]}
    withdrawn = numbering | stored["withdrawn"] if "withdrawn" in stored else {}
    return StoreRecord.from_dict(lacking | stored | {"withdrawn": withdrawn})


def from_format_1(
    path: Path, stored: dict[str, Any], scans: pd.DataFrame
) -> tuple[StoreRecord, pd.DataFrame, pd.DataFrame]:
    """Returns a store's record, its table of scans and its table of origins."""
    record = record_from_format_1(stored if "groups" in stored else stored | {"groups": _given_groups(scans)})
    # The first release never changed its pixels.
    readings = stored.get("read_at") or [{"rows": len(scans), "time": (path / "images.npy").stat().st_mtime}]
    has_centres = stored.get("centres", record.options.slices == "central")
    origins = {
        "source_path": source_paths(scans, [*record.sources, *record.added]),
        "read_at": np.repeat([each["time"] for each in readings], [each["rows"] for each in readings]),
        "central": _likely_centres(scans) if has_centres else False,
    }
    return record, with_whole_volumes(scans, record), pd.DataFrame(origins)


def with_whole_volumes(scans: pd.DataFrame, record: StoreRecord) -> pd.DataFrame:
    """Gives slices their place in their volume, unless the store may have kept only part of each."""
    return with_places(scans) if record.options.slices == "all" else scans


def _likely_centres(scans: pd.DataFrame) -> pd.Series:
    """Format 1 marks no centres. An eye's share a number, and a slice kept for its mask has its own."""
    eyes, slices = scans.groupby(["patient_id", "eye"], dropna=False).ngroup(), scans["slice"]
    votes = pd.DataFrame({"eye": eyes, "slice": slices, "renumbered": slices != source_slices(scans)})
    votes = votes.assign(plain=~is_annotated(scans), count=1).groupby(["eye", "slice"], as_index=False).sum()
    return slices == eyes.map(
        votes.sort_values(["renumbered", "plain", "count"]).groupby("eye")["slice"].last()
    )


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
