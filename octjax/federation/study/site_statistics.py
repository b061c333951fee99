"""What each site of a study holds: counts, the agreement of its labels, and a look at its vessel maps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from octjax import metrics
from octjax.common.drawing import inline_png
from octjax.evaluation.scoring.subgroups import FEWEST_TO_SHOW
from octjax.ingest.map_manifest import FRACTION
from octjax.storage.splits import SPLITS
from octjax.storage.store import Store
from octjax.targets.kinds import Labels

SAMPLE_SITES, SAMPLE_CLASSES, SAMPLE_SIZE = 8, 4, 200


def site_table(store: Store, site_of: pd.Series, labels: Mapping[str, Labels], ordered: bool) -> pd.DataFrame:
    """Returns a row for each site. In the "reference" and "clinical" labels, the last grade is positive."""
    everything = np.arange(len(store))
    codes = {name: np.where(one.known, _codes(one, everything), -1) for name, one in labels.items()}
    last, split = len(labels["reference"].target.class_names) - 1, store.scans["split"].to_numpy()
    learnable = codes.get("clinical", codes["reference"]) >= 0
    table = []
    for site in sorted(set(site_of)):
        held = site_of.eq(site).to_numpy()
        row = {"site": site, "scans": held.sum(), "patients": store.scans["patient_id"][held].nunique()}
        for name in SPLITS:
            usable = codes["reference"] >= 0 if name == "test" else learnable
            row[f"{name}_scans"] = np.sum(held & usable & (split == name))
        if ordered and row["patients"] >= FEWEST_TO_SHOW:
            row |= {f"positive_{name}": np.sum(held & (one == last)) for name, one in codes.items()}
            row["positive_train_scans"] = np.sum(held & (codes["reference"] == last) & (split == "train"))
        if "clinical" in codes:
            both = [one[held & learnable & (codes["reference"] >= 0)] for one in codes.values()]
            row["label_agreement"] = metrics.kappa(both[0], both[1], np.ones((len(both[0]), 1)), ordered)[0]
        table.append(row)
    return pd.DataFrame(table)


def describe_maps(store: Store, site_of: pd.Series, reference: Labels) -> dict[str, Any] | None:
    """Returns the spread of each site's vessel fraction, and an arbitrary training map of each class."""
    fraction = store.scans.get(FRACTION)  # the column by which maps are known
    if fraction is None or not pd.api.types.is_numeric_dtype(fraction) or fraction.isna().all():
        return None
    known = fraction.notna()
    spread = fraction[known].groupby(site_of[known]).quantile([0.05, 0.25, 0.5, 0.75, 0.95])
    rows = np.flatnonzero(reference.known & (store.scans["split"] == "train"))
    scans = pd.DataFrame({"row": rows, "site": site_of.iloc[rows], "code": reference.codes(rows)})
    by_pixels = scans.iloc[np.argsort(store.scans["pixel_hash"].to_numpy(str)[rows])]
    chosen = by_pixels.groupby(["site", "code"])["row"].first()
    classes = list(enumerate(reference.target.class_names))[-SAMPLE_CLASSES:]
    return {
        "fractions": {site: spread[site].tolist() for site in sorted(set(site_of[known]))},
        "samples": {
            site: {
                name: inline_png(store.images[chosen[site, code]], SAMPLE_SIZE)
                if (site, code) in chosen
                else None
                for code, name in classes
            }
            for site in sorted(set(scans["site"]))[:SAMPLE_SITES]
        },
    }


def _codes(labels: Labels, rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # of the scans without a label
        return labels.codes(rows)
