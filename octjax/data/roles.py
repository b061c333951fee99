"""The columns that mean something to octjax. Every other column is a label."""

import pandas as pd

TIME_ROLES = ("date", "day", "week", "month")
SPACING_ROLES = ("spacing_y_um", "spacing_x_um")
FILE_ROLES = ("path", "mask_path", "layers_path")
ROLES = (*FILE_ROLES, "patient_id", "eye", *TIME_ROLES, "slice", "site", "group_id", "split", *SPACING_ROLES)
"""What a manifest may give."""

ALWAYS = ("path", "patient_id", "eye", "day", "slice", "site", "group_id", "split")
"""What every table of scans has, if only as missing values."""

DERIVED = ("frame", "pixel_hash")
"""What `prepare` adds."""


def label_columns(scans: pd.DataFrame) -> list[str]:
    return [name for name in scans if name not in (*ROLES, *DERIVED)]
