"""The columns that mean something to octjax. Every other column is a label."""

import re

import pandas as pd

DAYS_PER_UNIT = {"day": 1.0, "week": 7.0, "month": 365.25 / 12}
TIME_ROLES = ("date", *DAYS_PER_UNIT)
SPACING_ROLES = ("spacing_y_um", "spacing_x_um")
FILE_ROLES = ("path", "mask_path", "layers_path")
ROLES = (*FILE_ROLES, "patient_id", "eye", *TIME_ROLES, "slice", "site", "group_id", "split", *SPACING_ROLES)
"""What a manifest may give."""

ALWAYS = ("path", "patient_id", "eye", "day", "slice", "site", "group_id", "split")
"""What every table of scans has, if only as missing values."""

NOT_LABELS = (*ALWAYS, "pixel_hash", "frame", "source_slice", "mask_path", "layers_path", *SPACING_ROLES)
"""All the roles that a store may have, in the order of its columns."""

NUMERIC_ROLES = ("day", "slice", "frame", *SPACING_ROLES)


def column_name(header: str) -> str:
    """The name that a header has in a store: "Visual Acuity" is `visual_acuity`, "PatientID" `patient_id`."""
    name = re.sub(r"[\W_]+", "_", header.lower()).strip("_")
    return next((role for role in ROLES if role.replace("_", "") == name.replace("_", "")), name)


def label_columns(scans: pd.DataFrame) -> list[str]:
    # Columns such as `_origin` are notes kept while reading; no header gives such a name.
    return [name for name in scans if name not in NOT_LABELS and not name.startswith("_")]
