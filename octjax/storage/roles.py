"""Roles are the columns that octjax interprets, such as `eye` and `day`. Every other column is a label."""

import re
from collections.abc import Sequence

import pandas as pd

DAYS_PER_YEAR = 365.25
DAYS_PER_UNIT = {"day": 1.0, "week": 7.0, "month": DAYS_PER_YEAR / 12, "year": DAYS_PER_YEAR}
TIME_ROLES = ("date", "day", "week", "month")
"""The headers that give time. `year` is mostly the calendar's, so it is a role only if the user maps it."""

SPACING_ROLES = ("spacing_y_um", "spacing_x_um")
VOLUME_ROLES = ("volume_pattern", "volume_slices", "volume_place", "spacing_z_um", "first_slice")
"""The geometry of a B-scan's volume: its pattern, how many slices it has in all, this one's place among them
from 0, the distance between two, and the side of the first."""
FIRST_SLICES = ("superior", "inferior")
FILE_ROLES = ("path", "mask_path", "layers_path")
_GROUPING_ROLES = ("slice", "protocol", "site", "group_id", "split")
ROLES = (*FILE_ROLES, "patient_id", "eye", *TIME_ROLES, *_GROUPING_ROLES, *SPACING_ROLES, *VOLUME_ROLES)
"""The roles that a manifest's headers may name."""

BASE_ROLES = ("path", "patient_id", "eye", "day", "slice", "site", "group_id", "split")
"""The roles that every table of scans has as columns, even if all their values are missing."""

_DERIVED = ("pixel_hash", "source_hash", "frame", "source_slice")
NOT_LABELS = (*BASE_ROLES, *_DERIVED, "protocol", "mask_path", "layers_path", *SPACING_ROLES, *VOLUME_ROLES)
"""All the roles that a store may have, in the order of its columns."""

PURPOSE = "purpose"
"""The label in which the sheet of `select` marks a scan that was chosen as `train`, and a random one as `val`
or `test`."""

IGNORED = 255
"""How a store's masks hold the pixels that nobody graded."""

NUMERIC_ROLES = ("day", "slice", "frame", *SPACING_ROLES)


def column_name(header: str) -> str:
    """Returns a header's name in a store: "Visual Acuity" is `visual_acuity`, "PatientID" `patient_id`."""
    name = re.sub(r"[\W_]+", "_", header.lower()).strip("_")
    return next((role for role in ROLES if role.replace("_", "") == name.replace("_", "")), name)


def iso_dates(days: pd.Series) -> pd.Series:
    """Formats days since 1970-01-01 as text, like 2021-04-03."""
    return pd.to_datetime(days, unit="D").dt.strftime("%Y-%m-%d")


def given_roles(scans: pd.DataFrame, roles: Sequence[str], time: str | None) -> dict[str, pd.Series]:
    """Returns the columns of `roles` that are not empty, for writing. Days read from dates become dates."""
    given = {role: scans[role] for role in roles if role in scans and scans[role].notna().any()}
    if time != "date":
        return given
    return dict(("date", iso_dates(data)) if role == "day" else (role, data) for role, data in given.items())


def label_columns(scans: pd.DataFrame) -> list[str]:
    # Columns such as `_origin` are notes kept while reading; no header gives such a name.
    roles = set(NOT_LABELS) - ({"protocol"} if predates_protocols(scans) else set())
    return [name for name in scans if name not in roles and not name.startswith("_")]


def predates_protocols(scans: pd.DataFrame) -> bool:
    """Whether this is the table of a store of the first release, in which `protocol` is a label.

    No migration can settle it: runs name that label, and as a role it would change their pairs.
    """
    return "pixel_hash" in scans and "source_hash" not in scans


def store_columns(scans: pd.DataFrame) -> pd.DataFrame:
    """Returns the columns that a store keeps, in their order, without optional roles that no scan has."""
    labels = label_columns(scans)
    roles = [x for x in NOT_LABELS if x in scans and x not in labels]
    roles = [x for x in roles if x in (*BASE_ROLES, "source_hash") or scans[x].notna().any()]
    return scans[[*roles, *labels]]


def label_choices(scans: pd.DataFrame) -> list[str]:
    """Returns the labels and the protocol, which may serve as a label too."""
    return list(dict.fromkeys([*label_columns(scans), *["protocol"] * ("protocol" in scans)]))


def protocols(scans: pd.DataFrame) -> pd.Series:
    """Returns each scan's protocol as text, which is missing where it is unknown."""
    roles = scans[[]] if predates_protocols(scans) else scans
    return roles.reindex(columns=["protocol"])["protocol"].astype("str")


def source_slices(scans: pd.DataFrame) -> pd.Series:
    """Returns each scan's slice as its source numbered it, before an eye's centres got one number."""
    return scans["source_slice"].fillna(scans["slice"]) if "source_slice" in scans else scans["slice"]


def source_paths(scans: pd.DataFrame, sources: Sequence[str]) -> pd.Series:
    """Returns the paths without the name of their site or source, which they have if there were several."""
    prefixes = "|".join(re.escape(name) for name in [*sources, *scans["site"].dropna().unique()])
    start, paths = re.compile(f"^(?:(?:{prefixes}):)+"), scans["path"]
    named = paths.str.contains(":", regex=False)
    return paths.mask(named, paths[named].map(lambda path: start.sub("", path))) if named.any() else paths


def is_annotated(scans: pd.DataFrame) -> pd.Series:
    return scans.reindex(columns=["mask_path", "layers_path"]).notna().any(axis="columns")


def any_simulated(scans: pd.DataFrame) -> bool:
    """Whether any scan comes from `octjax simulate`, whose manifests say so in a column."""
    return "simulated" in scans and bool(scans["simulated"].eq(True).any())


def named_columns(names: str | Sequence[str]) -> list[str]:
    """Returns the store's names of the columns in a list, or in a text with commas."""
    return [column_name(name) for name in (names.split(",") if isinstance(names, str) else names)]
