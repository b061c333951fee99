"""Keeps the paths of a store's scans apart, when each source counts them from a folder of its own."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from octjax.data.roles import FILE_ROLES
from octjax.data.store import Store
from octjax.errors import some, warn
from octjax.ingest.sources.opening import Sources
from octjax.ingest.sources.read import Listing


def source_names(store: Store) -> list[str]:
    return [*store.record["sources"], *store.record["added"]]


def bare_paths(scans: pd.DataFrame, sources: list[str]) -> pd.Series:
    """Returns the paths without the name of their site or source, which they have if there were several."""
    prefixes = "|".join(re.escape(name) for name in [*sources, *scans["site"].dropna().unique()])
    start, paths = re.compile(f"^(?:(?:{prefixes}):)+"), scans["path"]
    named = paths.str.contains(":", regex=False)
    return paths.mask(named, paths[named].map(lambda path: start.sub("", path))) if named.any() else paths


def folders(scans: pd.DataFrame, sources: list[str]) -> pd.Series:
    """Returns a digest of the folder where each row's path starts, whose name might be a patient's."""
    listed = scans.dropna(subset=["_file", "path"])
    pairs = zip(listed["_file"].tolist(), bare_paths(listed, sources).tolist(), strict=True)
    starts = pd.Series([_start(file, path) for file, path in pairs], listed.index, "str")
    found = {
        start: hashlib.sha256(os.fsencode(Path(start).resolve())).hexdigest() for start in starts.unique()
    }
    return starts.map(found).astype("str").str[:16].reindex(scans.index)


def _start(file: str, path: str) -> str:
    path = path.removeprefix("./").lstrip("/")
    return file.removesuffix(path) if file.endswith(path) else "/"


def with_site_in_paths(store: Store, listing: Listing, sources: Sources) -> Listing:
    """Gives the paths of a single site its name, if the store's have theirs, as those of several sites do."""
    if not isinstance(sources, Mapping) or len(sources) > 1:
        return listing
    if not (store.scans["path"].str.partition(":")[0] == store.scans["site"]).any():
        return listing
    scans = listing.scans
    return replace(listing, scans=_prefixed(scans, pd.Series(True, scans.index), str(*sources)))


def with_own_paths(store: Store, new: pd.DataFrame, sources: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Renames the new scans whose path is that of another scan. Returns them, and any name put in front."""

    def stored(on: list[str]) -> pd.Series:
        ours, theirs = (side.reindex(columns=on).fillna({"frame": -1}) for side in (new, store.scans))
        return pd.Series(pd.MultiIndex.from_frame(ours).isin(pd.MultiIndex.from_frame(theirs)), new.index)

    if not store.scans["path"].isin(new["path"]).any():
        return new, []
    taken = new["path"].isin(
        new["path"][stored(["path", "frame"]) & ~stored(["path", "frame", "pixel_hash"])]
    )
    if not taken.any():
        return new, []
    unused = len(sources) == 1 and sources[0] not in source_names(store)
    name = sources[0] if unused else f"added {len(store.history) + 1}"
    warn(
        f"{taken.sum():,} new scans have the path of another scan in the store "
        f"({some(list(new['path'][taken]))}), so theirs now start with {name + ':'!r}. A table that labels "
        "scans by path must have that too."
    )
    return _prefixed(new, taken, name), [name]


def _prefixed(scans: pd.DataFrame, rows: pd.Series, name: str) -> pd.DataFrame:
    own_patient = rows & (scans["patient_id"] == scans["path"])  # as with --patient-per-image
    masks = {role: rows for role in FILE_ROLES if role in scans} | {"patient_id": own_patient}
    return scans.assign(
        **{role: scans[role].mask(mask, f"{name}:" + scans[role]) for role, mask in masks.items()}
    )
