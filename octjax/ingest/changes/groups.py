"""Remembers what joins a store's groups, so that after a change they are as a fresh store's would be.

A store's `group_id` is only the first of a group's names. A later scan may come under any of them, so the
record keeps them all. The *names* here are a table of `patient_id` and `group_id`, a row for each link.
"""

from typing import Any

import pandas as pd

from octjax.data.splits import join_groups
from octjax.data.store import Store


def given_names(scans: pd.DataFrame) -> pd.DataFrame:
    """Returns the names of listed scans, before their groups are joined."""
    ids = scans["patient_id"]
    return pd.DataFrame({"patient_id": ids, "group_id": scans["group_id"].fillna(ids)}).drop_duplicates()


def stored_names(store: Store) -> pd.DataFrame:
    recorded, patients = store.record["groups"], store.scans["patient_id"].unique()
    links = [(patient, name) for patient in patients for name in recorded.get(patient, [patient])]
    return pd.DataFrame(links, columns=["patient_id", "group_id"], dtype="str")


def names_record(names: pd.DataFrame) -> dict[str, Any]:
    grouped = names["patient_id"][names["patient_id"] != names["group_id"]]
    found: dict[str, list[str]] = {}
    for patient, name in sorted(set(map(tuple, names[names["patient_id"].isin(grouped)].to_numpy()))):
        found.setdefault(patient, []).append(name)
    return {"groups": found}


def groups_of(scans: pd.DataFrame, names: pd.DataFrame) -> pd.Series:
    """Returns each scan's group, from its pixels and the names of its patient."""
    first = names.drop_duplicates("patient_id").set_index("patient_id")["group_id"]
    rows = scans.filter(["patient_id", "pixel_hash"]).assign(group_id=scans["patient_id"].map(first))
    return join_groups(pd.concat([rows, names], ignore_index=True))[: len(scans)].set_axis(scans.index)
