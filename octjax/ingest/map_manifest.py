"""The manifest that `predict` writes: the scans' own table, with the paths of their maps or outlines."""

import logging
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from octjax.common.spreadsheets import as_csv
from octjax.errors import warn
from octjax.storage.roles import SPACING_ROLES, TIME_ROLES, VOLUME_ROLES, given_roles, label_columns

logger = logging.getLogger(__name__)

MANIFEST = "manifest.csv"
MAPS = "maps"
FRACTION = "vessel_fraction"
PHOTOGRAPH = "photograph"
_KEPT = ("patient_id", "eye", "day", "slice", "protocol", "site", "group_id", "split", *SPACING_ROLES)


def stems(paths: pd.Series) -> pd.Series:
    """Returns a safe name for each scan's files. They are numbered, as names may repeat."""
    safe = (re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(path).stem)[-80:] for path in paths)
    return pd.Series([f"{n:06}_{stem}" for n, stem in enumerate(safe, 1)], paths.index, "str")


def carried_columns(scans: pd.DataFrame, time: str | None, taken: Collection[str]) -> dict[str, pd.Series]:
    """Returns the scans' roles and labels, with headers that `prepare` reads back to the same values."""
    roles = [role for role in (*_KEPT, *VOLUME_ROLES) if role not in label_columns(scans)]
    columns = given_roles(scans, roles, time)
    for name in label_columns(scans):
        # Beside a date, a week is a label. Otherwise it would be taken for the time.
        clashes = name in taken or (name in TIME_ROLES and "date" not in columns)
        columns[f"{name}_original" if clashes or name in columns else name] = scans[name]
    return columns


def map_manifest(
    scans: pd.DataFrame, time: str | None, paths: pd.Series, fractions: pd.Series
) -> pd.DataFrame:
    scans = scans.loc[fractions.index]
    columns = carried_columns(scans, time, (FRACTION, PHOTOGRAPH))
    table = {"path": paths[scans.index], **columns, PHOTOGRAPH: scans["path"], FRACTION: fractions}
    return pd.DataFrame(table).reset_index(drop=True)


def write_manifest(manifest: pd.DataFrame, folder: Path) -> None:
    (folder / MANIFEST).write_bytes(as_csv(manifest))


def say_how_to_prepare(manifest: pd.DataFrame, options: Mapping[str, Any], out: Path, what: str) -> None:
    """Logs the command that takes the manifest, with the scans' options that no column holds."""
    kept = {"patient_ids": "global", "similar_ids": "different", "slices": "all", "split": "given"}
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in kept.items() if options[name] == value]
    flags += ["--shifted-dates"] if options.get("shifted_dates") else []
    if options["pixel_range"] and not manifest["path"].str.startswith(MAPS).any():
        flags.append("--pixel-range {:g}:{:g}".format(*options["pixel_range"]))
    if "patient_id" not in manifest or manifest["patient_id"].isna().any():
        flags.append("--patient-per-image")
        warn(
            "Some scans have no patient_id, which `octjax prepare` needs to keep a patient in one split. Add "
            "the ids to the manifest, or pass it --patient-per-image."
        )
    command = ["octjax prepare", shlex.quote(str(out / MANIFEST)), "--out STORE --size HxW", *flags]
    logger.info(f"To learn from the {len(manifest):,} {what}: {' '.join(command)}")


def holds_only_maps(folder: Path) -> bool:
    try:
        listed = pd.read_csv(folder / MANIFEST, usecols=["path", PHOTOGRAPH, FRACTION], dtype="str")["path"]
    except (OSError, ValueError):
        return False
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.name != ".DS_Store"}
    return present <= {MANIFEST, MAPS, *listed}
