"""Stops at what a source that lists stored scans again would change in them, but cannot."""

import numpy as np
import pandas as pd

from octjax.data.roles import SPACING_ROLES, protocols, source_slices
from octjax.data.store import Store
from octjax.errors import some, warn
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.writing import SPACING_AGREES_WITHIN

MOST_DECODED = 100


def check_edited_roles(store: Store, listed: pd.DataFrame, options: Options) -> None:
    """`listed` is indexed by the store's rows."""
    stored = store.scans.loc[listed.index]

    def differs(old: pd.Series, new: pd.Series) -> pd.Series:
        return new.notna() & (old != new)

    edited = {role: differs(stored[role], listed[role]) for role in ("split", "site")}
    for role in ("mask_path", "layers_path"):
        if role in listed:  # Its path may be written from another folder, so only a new one counts.
            edited[role] = listed[role].notna() & stored.reindex(columns=[role])[role].isna()
    if "protocol" in listed:  # A blank one is filled in.
        edited["protocol"] = differs(protocols(stored), listed["protocol"]) & protocols(stored).notna()
    edited["slice"] = differs(source_slices(stored), source_slices(listed))
    edited["spacing"] = _other_spacing(stored, listed, options)
    for role, rows in edited.items():
        if paths := list(stored["path"][rows]):
            fault = f"The source has a new {role} for {len(paths):,} stored scans ({some(paths)})."
            if role == "split":
                warn(f"{fault} It is ignored, as nobody may change split.")
            else:
                stop_at_edit(fault, store, options)


def stop_at_edit(fault: str, store: Store, options: Options) -> None:
    remedy = f"To correct the store, prepare the source again with --splits-from {store.path}."
    options.stop_unless_accepted("stored-scans", f"{fault} {remedy}", "the store is right")


def _other_spacing(stored: pd.DataFrame, listed: pd.DataFrame, options: Options) -> pd.Series:
    """A store has the spacing of resized pixels, so one file is decoded for each ratio of the two."""
    given = listed.reindex(columns=SPACING_ROLES).astype(float).dropna()
    if given.empty:
        return pd.Series(False, listed.index)
    old = stored.reindex(columns=SPACING_ROLES).astype(float).loc[given.index]
    kinds = (old / given).round(6).groupby(list(SPACING_ROLES), dropna=False).ngroup()
    rows = kinds[kinds.isin(kinds.value_counts().index[:MOST_DECODED])].drop_duplicates().index
    decoded = decode_scans(listed.loc[rows].reset_index(drop=True), options, Problems(), keep=lambda _: None)
    decoded = decoded.set_axis(rows[decoded.index])
    if options.spacing_um:  # All stored pixels have that spacing, and another source's shows in the picture.
        same = (decoded["pixel_hash"] == stored["pixel_hash"][decoded.index]).to_numpy()
    else:
        now = decoded[list(SPACING_ROLES)]
        same = np.isclose(now, old.loc[decoded.index], rtol=SPACING_AGREES_WITHIN).all(axis=1)
    return kinds.isin(kinds[decoded.index[~same]]).reindex(listed.index, fill_value=False)
