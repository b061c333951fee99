"""`--splits-from`: a new store keeps the splits of another, and leaves out those who withdrew from it."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.data.splits import join_groups
from octjax.data.store import Store
from octjax.errors import InputError
from octjax.ingest.changes.groups import stored_names
from octjax.ingest.changes.ids import Withdrawn, with_slow_digests
from octjax.ingest.changes.kept_splits import dealt_splits, shares_for, tied_splits
from octjax.ingest.changes.known import among_patients_of
from octjax.ingest.changes.mentions import without_paths
from octjax.ingest.changes.settings import for_carrying, with_table_options
from octjax.ingest.cohort import store_columns
from octjax.ingest.options import Options
from octjax.ingest.sources.opening import Sources
from octjax.ingest.sources.read import Listing

logger = logging.getLogger(__name__)


class Carrier:
    """The steps of `prepare` that differ when the splits come from `store`."""

    def __init__(self, store: Store, options: Options) -> None:
        store = with_slow_digests(store)
        self.options = for_carrying(store, options)
        self._shares = shares_for(store, options)
        self._withdrawn, self._names = Withdrawn.of(store.record), stored_names(store)
        if self.options.patient_ids == "per-site" and store.record["options"]["patient_ids"] != "per-site":
            store, self._names = _per_site(store, self._names)
        self._store = store

    def options_for(self, sources: Sources, scratch: Path) -> Options:
        """Returns the options, with what the store was told of dates and numbers if it fits the sources."""
        self.options = with_table_options(self._store, sources, self.options, scratch)
        return self.options

    def listing(self, listing: Listing) -> Listing:
        listing = among_patients_of(self._store, self._names, listing, self.options)
        self._check_some(listing.scans)
        return listing

    def kept(self, decoded: pd.DataFrame) -> pd.Series:
        """Returns a mask of the scans that are not a withdrawn patient's under another id."""
        kept = ~self._withdrawn.by_pixels(decoded, self._names["patient_id"])
        self._check_some(decoded[kept])
        return kept

    def finish_table(self, scans: pd.DataFrame) -> pd.DataFrame:
        scans = scans.reset_index(drop=True)
        scans = scans.assign(split=tied_splits(scans, self._store, self._names, self.options))
        if "pixel_hash" in scans:
            self._report(scans)
            scans = without_paths(scans, self._withdrawn, self._store.scans)
        scans["group_id"] = join_groups(scans)
        return store_columns(scans.assign(split=dealt_splits(scans, self._store, self._shares, self.options)))

    def record(self) -> dict[str, Any]:
        options = asdict(self.options) | {
            "split": self.options.split or self._store.record["options"]["split"]
        }
        return {"options": options, "shares": self._shares, **self._withdrawn.record()}

    def _check_some(self, scans: pd.DataFrame) -> None:
        if scans.empty:
            raise InputError(f"Every patient of the source has withdrawn from {self._store.path}.")

    def _report(self, scans: pd.DataFrame) -> None:
        stored = self._store.scans
        shared = [
            scans[name].isin(stored[name])
            for name in ("patient_id", "pixel_hash", "source_hash")
            if name in stored
        ]
        ids = scans["patient_id"]
        if known := ids[pd.concat(shared, axis="columns").any(axis="columns")].nunique():
            logger.info(f"{known:,} of {ids.nunique():,} patients keep their split from {self._store.path}.")
        else:
            fault = (
                f"No patient of the source was recognised in {self._store.path}, so none keeps a split. "
                f"If they are the same people, give them its ids, such as {stored['patient_id'].iloc[0]!r}."
            )
            self.options.stop_unless_accepted("new-patients", fault, "they are all new")


def _per_site(store: Store, names: pd.DataFrame) -> tuple[Store, pd.DataFrame]:
    """Returns a store and its names with the ids that `--patient-ids per-site` would have given them."""

    def sited(table: pd.DataFrame) -> pd.DataFrame:
        roles = ("patient_id", "group_id")
        return table.assign(
            **{role: (table["site"] + "/" + table[role]).fillna(table[role]) for role in roles}
        )

    if store.scans["site"].isna().any():
        raise InputError(
            f"Some scans of {store.path} have no site, so their ids cannot be matched to ids per site. "
            f"First prepare them with their sites and --splits-from {store.path}, and carry from that."
        )
    names = names.merge(store.scans[["patient_id", "site"]].drop_duplicates())
    return replace(store, scans=sited(store.scans)), sited(names).drop(columns="site")
