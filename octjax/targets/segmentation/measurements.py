"""From the outlines of single B-scans to tables: of scans, and of an eye's visits."""

import numpy as np
import pandas as pd

from octjax.errors import warn
from octjax.storage.roles import column_name
from octjax.targets.segmentation.base import Outlines, Scale

VISIT = ["patient_id", "eye", "day", "protocol"]
_SUFFIXES = {"µm": "um", "mm²": "mm2", "mm³": "mm3", "pixels": "px"}


def measure_name(measure: str, name: str, unit: str) -> str:
    """Returns a header that `prepare` keeps as it is, such as thickness_total_um."""
    return column_name(f"{measure} {name} {_SUFFIXES[unit]}")


def scan_measures(outlines: Outlines, drawn: np.ndarray, scale: Scale) -> dict[str, float]:
    names = (measure_name(outlines.measure, name, outlines.unit(scale)[0]) for name in outlines.measured)
    return dict(zip(names, outlines.measures(drawn, scale).tolist(), strict=True))


def courses(scans: pd.DataFrame, of_scans: pd.DataFrame, of_volumes: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each visit of each eye that has several, with the means of its measurements.

    Both tables of measurements are indexed by rows of `scans`. Protocols are never mixed.
    """
    table = scans.reindex(columns=VISIT).loc[of_scans.index].assign(scans=1).join([of_scans, of_volumes])
    measures, eye = [*of_scans, *of_volumes], ["patient_id", "eye", "protocol"]
    visits = table.dropna(subset=VISIT[:3]).groupby([*eye, "day"], dropna=False)
    table = visits[["scans"]].sum().join(visits[measures].mean()).reset_index()
    table = table[table.groupby(eye, dropna=False)["day"].transform("size") > 1].reset_index(drop=True)
    eyeless = scans.loc[of_scans.index].query("eye.isna()").groupby("patient_id")["day"].nunique()
    if patients := (eyeless > 1).sum():
        warn(f"{patients:,} patients have several visits but no eye, so their course is not followed.")
    first = table.groupby(eye, dropna=False)[["day", "scans", *measures]].transform("first", skipna=False)
    changes = table[measures] - first[measures]
    if (uneven := table["scans"] != first["scans"]).any():
        changes.loc[uneven, list(of_scans)] = np.nan
        warn(
            f"{uneven.sum():,} visits have more or fewer B-scans than their eye's first, so the means of "
            "their scans cover other places, and those changes are blank."
        )
    days = (table["day"] - first["day"]).rename("days_since_first")
    return pd.concat([table, days, changes.add_suffix("_change")], axis=1)
