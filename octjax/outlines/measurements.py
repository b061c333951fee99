"""From the outlines of single B-scans to tables: of scans, of volumes, and of an eye's visits."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from octjax.data.roles import SPACING_ROLES, column_name, source_slices
from octjax.errors import InputError, warn
from octjax.outlines.base import Outlines, Scale
from octjax.outlines.etdrs import SECTORS, sector_means

SLICE_SPACING = "spacing_z_um"
"""A column of the manifest that gives the distance between B-scans."""
VISIT = ["patient_id", "eye", "day", "protocol"]
_SUFFIXES = {"µm": "um", "mm²": "mm2", "mm³": "mm3", "pixels": "px"}
_NO_RASTERS = ("line", "circle", "radial")
_SAME_WITHIN = 0.01


def measure_name(measure: str, name: str, unit: str) -> str:
    """Returns a header that `prepare` keeps as it is, such as thickness_total_um."""
    return column_name(f"{measure} {name} {_SUFFIXES[unit]}")


@dataclass(frozen=True)
class Raster:
    """What the user says of volumes. It holds for those of which neither header nor manifest says it."""

    slice_spacing_um: float | None = None
    first_slice: str | None = None

    def __post_init__(self) -> None:
        if self.slice_spacing_um is not None and not 0 < self.slice_spacing_um < np.inf:
            raise InputError(f"--slice-spacing-um must be above 0, not {self.slice_spacing_um}.")
        if self.first_slice not in (None, "superior", "inferior"):
            raise InputError(f"--first-slice takes superior or inferior, not {self.first_slice!r}.")


class Volume(NamedTuple):
    rows: pd.Index
    maps: np.ndarray
    """Each layer's or class's thickness in µm: measured × slices × columns, with superior at the top."""
    slice_um: float
    column_um: float
    eye: str | None

    def measures(self, outlines: Outlines) -> dict[str, float]:
        """Returns the layers' ETDRS sectors, or the lesions' volumes. A missing B-scan leaves a gap."""
        if outlines.measure == "area":
            volumes = self.maps.sum(axis=(1, 2), dtype=float) * self.slice_um * self.column_um / 1e9
            return {measure_name("volume", x, "mm³"): volumes[n] for n, x in enumerate(outlines.measured)}
        means = sector_means(self.maps, self.slice_um, self.column_um, self.eye)
        return {
            measure_name(outlines.measure, f"{name} {sector}", "µm"): mean
            for name, of_layer in zip(outlines.measured, means, strict=True)
            for sector, mean in zip(SECTORS, of_layer, strict=True)
        }


def volumes(scans: pd.DataFrame, profiles: Mapping[int, np.ndarray], raster: Raster) -> Iterator[Volume]:
    """Yields the volumes that can be mapped, and then warns of the others. `profiles` are by row."""
    notes: Counter[str] = Counter()
    for group in _grouped(scans):
        try:
            yield _volume(group, profiles, raster, notes)
        except InputError as error:
            notes[f"have no map, as {error}"] += 1
    for note, count in notes.items():
        warn(f"Of the volumes, {count:,} {note}")


def _grouped(scans: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yields the B-scans of each volume. A folder tells volumes apart only where nothing else does."""
    keys = [*VISIT, "site", "_series"]
    table = scans.reindex(columns=[*keys, "frame", "path", "_slice_step_um", SLICE_SPACING, *SPACING_ROLES])
    table = table.assign(slice=source_slices(scans)).dropna(subset="slice")
    # Within one file, each volume starts at a frame of its own.
    table = table.assign(
        file=table["path"].where(table["frame"].notna()), first=table["frame"] - table["slice"]
    )
    keys += ["file", "first"]
    visits = table.groupby(keys, dropna=False)["slice"]
    unclear = (visits.transform("nunique") < visits.transform("size")) | table["patient_id"].isna()
    table["folder"] = table["path"].str.replace("[^/]*$", "", regex=True).where(unclear)
    for _, group in table.groupby([*keys, "folder"], dropna=False, sort=False):
        if group["slice"].nunique() > 1:
            yield group


def _volume(
    group: pd.DataFrame, profiles: Mapping[int, np.ndarray], raster: Raster, notes: Counter[str]
) -> Volume:
    read = group[[row in profiles for row in group.index]]
    if len(read) < 2 or group["slice"].duplicated().any() or (group["slice"] % 1).any():
        raise InputError("their slices cannot be read, repeat or are not whole numbers.")
    if str(group["protocol"].iloc[0]).startswith(_NO_RASTERS):
        raise InputError("their B-scans are lines, circles or a star, and not a raster.")
    axial_um, column_um, stated_um, step_um = (
        _one_value(group[name]) for name in (*SPACING_ROLES, SLICE_SPACING, "_slice_step_um")
    )
    if not (axial_um and column_um) or len({profiles[row].shape for row in read.index}) > 1:
        raise InputError("their B-scans have no one known size of pixel. Pass --source-spacing-um.")
    if not (slice_um := abs(stated_um or step_um or raster.slice_spacing_um or 0)):
        raise InputError(
            f"the distance between their B-scans is unknown. Pass --slice-spacing-um, or add the column "
            f"{SLICE_SPACING}."
        )

    places = (group["slice"] - group["slice"].min()).astype(int)
    if places.max() >= 10 * len(group):
        raise InputError("most of their slices are missing. Number the slices 0, 1, 2, ...")
    layers, width = profiles[read.index[0]].shape
    maps = np.full((layers, places.max() + 1, width), np.nan, np.float32)
    for row in read.index:
        maps[:, places[row]] = profiles[row] * axial_um
    upwards = step_um < 0 if step_um else raster.first_slice == "inferior"
    eye = group["eye"].iloc[0] if pd.notna(group["eye"].iloc[0]) else None
    doubts = {
        "lack some slices, which leave gaps in the maps and the measurements.": len(read) < maps.shape[1],
        "do not say where they start, and are taken to start at the top. If superior and inferior come out "
        "swapped, pass --first-slice inferior.": not (step_um or raster.first_slice),
        "have no eye, so their nasal and temporal sides are unknown.": eye is None,
    }
    notes.update(note for note, holds in doubts.items() if holds)
    return Volume(read.index, maps[:, ::-1] if upwards else maps, slice_um, column_um, eye)


def _one_value(column: pd.Series) -> float | None:
    values = pd.to_numeric(column, errors="coerce").to_numpy(float)
    return float(values[0]) if np.allclose(values, values[0], rtol=_SAME_WITHIN) else None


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
    first = table.groupby(eye, dropna=False)[["day", *measures]].transform("first", skipna=False)
    changes = (table[measures] - first[measures]).add_suffix("_change")
    return pd.concat([table, (table["day"] - first["day"]).rename("days_since_first"), changes], axis=1)
