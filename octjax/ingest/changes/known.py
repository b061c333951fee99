"""Reads a source's patients in the light of a store's: who they are, and who has withdrawn."""

from dataclasses import replace

import pandas as pd

from octjax.data.store import Store
from octjax.errors import InputError, some
from octjax.ingest.changes.ids import Withdrawn, as_spelt_in
from octjax.ingest.options import Options
from octjax.ingest.sources.cells import single_spaced
from octjax.ingest.sources.read import Listing


def among_patients_of(store: Store, names: pd.DataFrame, listing: Listing, options: Options) -> Listing:
    """Returns the listing without withdrawn patients, and with ids spelt as in the store and its `names`."""
    scans = Withdrawn.of(store.record).left_out_of(listing.scans, names, options).reset_index(drop=True)
    for role in ("patient_id", "group_id"):
        scans[role] = as_spelt_in(names[role], scans[role], options.similar_ids)

    if options.patient_ids is None:
        ours, theirs = (
            side[["patient_id", "site"]].dropna().drop_duplicates() for side in (store.scans, scans)
        )
        both = ours.merge(theirs, on="patient_id")
        if len(both := both[single_spaced(both["site_x"]) != single_spaced(both["site_y"])]):
            examples = some([f"{patient!r} ({old!r} and {new!r})" for patient, old, new in both.to_numpy()])
            raise InputError(
                f"These ids have one site in {store.path} and another in the source: {examples}. Pass "
                "--patient-ids global if an id is one person at every site. If each site numbers its own, "
                f"prepare all the sources with --patient-ids per-site --splits-from {store.path}."
            )
    per_site = store.record["options"]["patient_ids"] == "per-site"
    if per_site and scans["site"].isna().any() and store.scans["site"].notna().all():
        raise InputError(
            f"Each site of {store.path} numbers its own patients, so every scan needs its site. Add a "
            "column `site`, or give the source as SITE=SOURCE."
        )
    return replace(listing, scans=scans)
