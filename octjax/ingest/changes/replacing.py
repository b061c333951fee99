"""`--overwrite`: those who withdrew from a store stay out of the one that replaces it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.data.feature_files import cache_keys
from octjax.data.store import FORMAT_VERSION, RECORD_FILE, Store, is_store, open_store, read_record
from octjax.errors import InputError
from octjax.ingest.changes.ids import Withdrawn
from octjax.ingest.changes.mentions import unnamed_record, without_paths
from octjax.ingest.options import Options
from octjax.ingest.sources.read import Listing


class Replaced:
    """The steps of `prepare` that depend on the store at `out`, if there is one. It must be locked.

    `carried` is the store that the splits come from, whose withdrawals the `Carrier` keeps.
    """

    def __init__(self, out: Path, options: Options, carried: Store | None) -> None:
        self._out, self._options = out, options
        self._scans = pd.DataFrame(columns=["path", "patient_id", "group_id"], dtype="str")
        self._withdrawn, self._cached_as = Withdrawn(), list[str]()
        if not is_store(out := out.expanduser()):
            return
        try:
            store = open_store(out)
            record, self._scans, self._cached_as = store.record, store.scans, cache_keys(store)
        except InputError:
            record = _record_of_damaged(out)
            self._cached_as = record.get("cached_as", [])
        if carried is None or not carried.path.samefile(out):
            self._withdrawn = Withdrawn.of(record).slowed()

    def listing(self, listing: Listing) -> Listing:
        scans = self._withdrawn.left_out_of(listing.scans, self._scans, self._options)
        self._check_some(scans)
        return replace(listing, scans=scans)

    def kept(self, decoded: pd.DataFrame) -> pd.Series:
        """Returns a mask of the scans that are not a withdrawn patient's under another id."""
        kept = ~self._withdrawn.by_pixels(decoded, self._scans["patient_id"])
        self._check_some(decoded[kept])
        return kept

    def finish(self, scans: pd.DataFrame, record: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Returns the new store's table and record, which name nobody who has withdrawn."""
        record = record | {"cached_as": self._cached_as} | (Withdrawn.of(record) | self._withdrawn).record()
        return without_paths(scans, self._withdrawn, self._scans), unnamed_record(record, scans)

    def _check_some(self, scans: pd.DataFrame) -> None:
        if scans.empty and self._withdrawn.ids:
            raise InputError(
                f"Every patient of the source has withdrawn from {self._out}. If these are other people, "
                "choose another --out."
            )


def _record_of_damaged(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(read_record(path))
        if record["format_version"] <= FORMAT_VERSION:
            return record
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{path / RECORD_FILE} is damaged or of a later octjax, so who has withdrawn from that store is "
        "unknown, and they could come back. Choose another --out, and withdraw them there again."
    )
