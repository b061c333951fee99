"""From the outlines of single B-scans to tables: of scans, of volumes, and of an eye's visits."""

import re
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

SLICE_SPACING, FIRST_SLICE = "spacing_z_um", "first_slice"
"""The columns of a manifest that give the distance between B-scans, and where they start."""
LEAST_SLICE_UM = 2
VISIT = ["patient_id", "eye", "day", "protocol"]
_SUFFIXES = {"µm": "um", "mm²": "mm2", "mm³": "mm3", "pixels": "px"}
_NO_RASTERS = ("line", "circle", "radial")
_OF_THE_DISC = re.compile(r"dis[ck]|optic|onh", re.IGNORECASE)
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
    upright: bool
    """Whether superior is known to be at the top. If not, the first slice is."""
    macular: bool

    def sectors(self, layers: int | None = None) -> np.ndarray:
        means = sector_means(self.maps[:layers], self.slice_um, self.column_um, self.eye)
        known = [self.macular and (self.upright or not x.endswith(("superior", "inferior"))) for x in SECTORS]
        return np.where(known, means, np.nan)

    def measures(self, outlines: Outlines) -> dict[str, float]:
        """Returns the layers' ETDRS sectors, or the lesions' volumes. A missing B-scan leaves a gap."""
        if outlines.measure == "area":
            volumes = self.maps.sum(axis=(1, 2), dtype=float) * self.slice_um * self.column_um / 1e9
            return {measure_name("volume", x, "mm³"): volumes[n] for n, x in enumerate(outlines.measured)}
        return {
            measure_name(outlines.measure, f"{name} {sector}", "µm"): mean
            for name, of_layer in zip(outlines.measured, self.sectors(), strict=True)
            for sector, mean in zip(SECTORS, of_layer, strict=True)
        }


def raster_columns(scans: pd.DataFrame) -> dict[str, pd.Series]:
    """Returns what the files' headers say of their rasters, as columns of a manifest."""
    step_um = scans.reindex(columns=["_slice_step_um"])["_slice_step_um"].astype(float).replace(0, np.nan)
    first = np.sign(step_um).map({1: "superior", -1: "inferior"})
    return {SLICE_SPACING: step_um.abs().round(4), FIRST_SLICE: first} if step_um.notna().any() else {}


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
    geometry = ["_slices", "_slice_step_um", SLICE_SPACING, FIRST_SLICE, *SPACING_ROLES]
    table = scans.reindex(columns=[*keys, "frame", "path", *geometry])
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
    axial_um, column_um, stated_um, step_um, slices = (
        _one_value(group[name]) for name in (*SPACING_ROLES, SLICE_SPACING, "_slice_step_um", "_slices")
    )
    if (protocol := str(group["protocol"].iloc[0])).startswith(_NO_RASTERS) or step_um == 0:
        raise InputError("their B-scans are not a raster that runs evenly from left to right.")
    if not (axial_um and column_um) or len({profiles[row].shape for row in read.index}) > 1:
        raise InputError("their B-scans have no one known size of pixel. Pass --source-spacing-um.")
    if not (slice_um := abs(stated_um or step_um or raster.slice_spacing_um or 0)):
        raise InputError(
            "the distance between their B-scans is unknown. Give Heidelberg's files themselves and not a "
            f"store, or pass --slice-spacing-um, or add the column {SLICE_SPACING}."
        )
    if slice_um < LEAST_SLICE_UM:
        raise InputError(f"their B-scans would be {slice_um:g} µm apart. Give that distance in µm, not mm.")

    # A file's slices count from 0, and its header says how many it has.
    places = (group["slice"] - (0 if group["frame"].notna().all() else group["slice"].min())).astype(int)
    if (count := int(slices or places.max() + 1)) > 10 * len(group):
        raise InputError("most of their slices are missing. List them all, numbered 0, 1, 2, ...")
    layers, width = profiles[read.index[0]].shape
    maps = np.full((layers, count, width), np.nan, np.float32)
    for row in read.index:
        maps[:, places[row]] = profiles[row] * axial_um
    stated = str(group[FIRST_SLICE].iloc[0]).lower()
    first = ("inferior" if step_um < 0 else "superior") if step_um else raster.first_slice
    first = stated if stated in ("superior", "inferior") else first
    eye = group["eye"].iloc[0] if pd.notna(group["eye"].iloc[0]) else None
    macular = not _OF_THE_DISC.search(protocol)
    doubts = {
        "lack some slices, which leave gaps in the maps and the measurements.": len(read) < count,
        "do not say where they start, so superior and inferior are unknown. Pass --first-slice.": (
            first is None
        ),
        "have no eye, so their nasal and temporal sides are unknown.": eye is None,
        "are of the optic disc, and so have no ETDRS sectors.": not macular,
    }
    notes.update(note for note, holds in doubts.items() if holds)
    maps = maps[:, ::-1] if first == "inferior" else maps
    return Volume(read.index, maps, slice_um, column_um, eye, first is not None, macular)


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
    if uneven := (table.groupby(eye, dropna=False)["scans"].nunique() > 1).sum():
        warn(
            f"{uneven:,} eyes have more B-scans at one visit than at another, so a change may be of coverage."
        )
    eyeless = scans.loc[of_scans.index].query("eye.isna()").groupby("patient_id")["day"].nunique()
    if patients := (eyeless > 1).sum():
        warn(f"{patients:,} patients have several visits but no eye, so their course is not followed.")
    first = table.groupby(eye, dropna=False)[["day", *measures]].transform("first", skipna=False)
    changes = (table[measures] - first[measures]).add_suffix("_change")
    return pd.concat([table, (table["day"] - first["day"]).rename("days_since_first"), changes], axis=1)
