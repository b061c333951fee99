"""Lays a raster's B-scans side by side as a map, and measures its sectors or lesions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from octjax.common.ranges import is_count
from octjax.data.registration import Plane, Registered
from octjax.errors import BadOption, InputError, warn
from octjax.ingest.limits import MAX_FRAMES
from octjax.storage.roles import FIRST_SLICES, SPACING_ROLES, VOLUME_ROLES, source_slices
from octjax.storage.volumes import (
    MACULAR_RASTER,
    OTHER,
    PLAUSIBLE_UM,
    is_plausible,
    pattern_of,
    volume_codes,
    with_places,
)
from octjax.targets.segmentation.base import Segmentation, measure_name
from octjax.targets.segmentation.fovea import Fovea

VISIT = ["patient_id", "eye", "day", "protocol"]
FOVEA_COLUMNS = ("fovea_x_um", "fovea_z_um")
"""They count from a volume's middle: to the right, and towards its last slice."""
SECTORS = (
    "central",
    *(
        f"{ring}_{side}"
        for ring in ("inner", "outer")
        for side in ("superior", "nasal", "inferior", "temporal")
    ),
)
RADII_UM = (500.0, 1_500.0, 3_000.0)
STEP_UM = 12.5
"""The map is sampled so finely, between its B-scans and its columns."""
LEAST_COVER = 0.8
"""A sector of which less was scanned has no mean. A raster of 20° covers over nine tenths of each."""
MOST_SHOWN = 24
"""A page draws so many volumes, and so many eyes. The tables have them all."""
TALLEST_UM = 30_000
"""No raster of an eye is taller than this."""
_SAME_WITHIN = 0.01
_IF_MACULAR = "If they are rasters centred on the macula, pass --macular-raster."


@dataclass(frozen=True)
class Raster:
    """What the user says of volumes. It holds for those of which neither header nor manifest says it."""

    slice_spacing_um: float | None = None
    first_slice: str | None = None
    macular_raster: bool = False
    volume_slices: int | None = None

    def __post_init__(self) -> None:
        if self.slice_spacing_um is not None and not is_plausible("spacing_z_um", self.slice_spacing_um):
            least, most = PLAUSIBLE_UM["spacing_z_um"]
            raise BadOption(
                f"--slice-spacing-um takes {least:g} to {most:,g} µm, not {self.slice_spacing_um:g}. If "
                "that is in mm, multiply it by 1,000."
            )
        if self.first_slice not in (None, *FIRST_SLICES):
            raise BadOption(f"--first-slice takes superior or inferior, not {self.first_slice!r}.")
        if self.volume_slices is not None and not is_count(self.volume_slices, 2):
            raise BadOption(f"--volume-slices takes a whole number, 2 or more, not {self.volume_slices!r}.")


class Profile(NamedTuple):
    """What a map needs of each column of one B-scan."""

    thickness: Float[np.ndarray, "measured width"]  # in rows
    views: Float[np.ndarray, "3 width"]  # see `en_face`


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
    views: np.ndarray
    """Its `en_face` views, laid out as the maps are."""
    flipped: bool
    """Whether the last slice is at the top."""
    fovea: Fovea | None = None
    """It is None if none is needed. Until one is found, the grid lies on the middle."""
    registered: Registered | None = None
    """Its motion to the eye's first volume. It is None for that one."""
    change: Plane | None = None
    """The maps less the first volume's, at that one's places."""

    def plane(self, values: np.ndarray) -> Plane:
        return Plane(values, self.slice_um, self.column_um)

    def as_scanned(self, value: complex) -> complex:
        """Turns a place or a turn on the map into one that counts towards the last slice, and back."""
        return value.conjugate() if self.flipped else value

    @property
    def centre_um(self) -> complex:
        return self.fovea.place_um if self.fovea else 0j

    def sectors(self, layers: int | None = None) -> np.ndarray:
        means = sector_means(self.maps[:layers], self.slice_um, self.column_um, self.eye, self.centre_um)
        known = [self.macular and (self.upright or not x.endswith(("superior", "inferior"))) for x in SECTORS]
        return np.where(known, means, np.nan)

    def measures(self, target: Segmentation) -> dict[str, float]:
        """Returns the layers' ETDRS sectors, or the lesions' volumes. A missing B-scan leaves a gap."""
        if target.measure == "area":
            volumes = self.maps.sum(axis=(1, 2), dtype=float) * self.slice_um * self.column_um / 1e9
            return {measure_name("volume", x, "mm³"): volumes[n] for n, x in enumerate(target.measured)}
        return {
            measure_name(target.measure, f"{name} {sector}", "µm"): mean
            for name, of_layer in zip(target.measured, self.sectors(), strict=True)
            for sector, mean in zip(SECTORS, of_layer, strict=True)
        }


def volumes(scans: pd.DataFrame, profiles: Mapping[int, Profile], raster: Raster) -> Iterator[Volume]:
    """Yields the volumes that can be mapped, and then warns of the others. `profiles` are by row."""
    notes: Counter[str] = Counter()
    table = scans.reindex(columns=["path", "frame", "eye", "protocol", *SPACING_ROLES, *VOLUME_ROLES])
    table = table.join(given_foveas(scans))
    codes = volume_codes(scans)
    for _, group in table.assign(slice=source_slices(scans)).loc[codes.index].groupby(codes):
        if group["slice"].nunique() < 2:
            continue
        try:
            volume = _volume(group, profiles, raster, notes)
        except InputError as error:
            notes[f"have no map, as {error}"] += 1
        else:
            yield volume._replace(fovea=_given_fovea(group, volume))
    for note, count in notes.items():
        warn(f"Of the volumes, {count:,} {note}", "no-thickness")


def _volume(
    group: pd.DataFrame, profiles: Mapping[int, Profile], raster: Raster, notes: Counter[str]
) -> Volume:
    pattern = pattern_of(*group["volume_pattern"].unique(), group["protocol"].iloc[0])
    if pattern == OTHER:
        raise InputError(
            "they are not a raster of the macula that runs evenly from left to right.", "no-thickness"
        )
    if pattern is None and not raster.macular_raster:
        raise InputError(
            f"neither a header nor a protocol gives their pattern. {_IF_MACULAR}", "no-thickness"
        )
    read = group[[row in profiles for row in group.index]]
    if len(read) < 2 or group["slice"].duplicated().any() or (group["slice"] % 1).any():
        raise InputError("their slices cannot be read, repeat or are not whole numbers.", "no-thickness")
    axial_um, column_um, step_um = (_spacing(group[name]) for name in (*SPACING_ROLES, "spacing_z_um"))
    if not (axial_um and column_um) or len({profiles[row].views.shape for row in read.index}) > 1:
        raise InputError(
            "their B-scans have no one known size of pixel. Pass --source-spacing-um.", "no-thickness"
        )
    if not (slice_um := step_um or raster.slice_spacing_um):
        raise InputError(
            "the distance between their B-scans is unknown, or is not in µm. Pass --slice-spacing-um.",
            "no-thickness",
        )

    layers, width = profiles[read.index[0]].thickness.shape
    count, places = _places(group, slice_um, width * column_um, raster.volume_slices)
    maps, views = (np.full((size, count, width), np.nan, np.float32) for size in (layers, 3))
    for row in read.index:
        maps[:, places[row]], views[:, places[row]] = profiles[row].thickness * axial_um, profiles[row].views
    stated = str(group["first_slice"].iloc[0]).lower()
    first = stated if stated in FIRST_SLICES else raster.first_slice
    eye = group["eye"].iloc[0] if pd.notna(group["eye"].iloc[0]) else None
    macular = pattern == MACULAR_RASTER or raster.macular_raster
    doubts = {
        "lack some slices, which leave gaps in the maps and the measurements.": len(read) < count,
        "do not say where they start, so superior and inferior are unknown. Pass --first-slice.": (
            first is None
        ),
        "have no eye, so their nasal and temporal sides are unknown.": eye is None,
        f"may be of the macula or of the disc, and so have no ETDRS sectors. {_IF_MACULAR}": not macular,
    }
    notes.update(note for note, holds in doubts.items() if holds)
    if flipped := first == "inferior":
        maps, views = maps[:, ::-1], views[:, ::-1]
    return Volume(read.index, maps, slice_um, column_um, eye, first is not None, macular, views, flipped)


def given_foveas(scans: pd.DataFrame) -> pd.DataFrame:
    """Returns any columns that place the fovea as numbers. A scan has both, or neither."""
    given = scans.reindex(columns=FOVEA_COLUMNS)
    numbers = given.apply(pd.to_numeric, errors="coerce").astype(float)
    wrong = given.notna().any(axis=1) & ~(numbers.abs() < TALLEST_UM / 2).all(axis=1)
    if wrong.any():
        raise InputError(
            f"{' and '.join(FOVEA_COLUMNS)} are two distances in µm from a volume's middle, unlike "
            f"{given[wrong].iloc[0].tolist()} of {scans['path'][wrong].iloc[0]!r}. Give both, or neither.",
            "bad-fovea",
        )
    return numbers


def _given_fovea(group: pd.DataFrame, volume: Volume) -> Fovea | None:
    places = group[list(FOVEA_COLUMNS)].dropna().drop_duplicates().to_numpy()
    if len(places) > 1:
        raise InputError(
            f"The slices of the volume of {group['path'].iloc[0]!r} place its fovea differently. Give them "
            f"the same {' and '.join(FOVEA_COLUMNS)}.",
            "bad-fovea",
        )
    return Fovea("manifest", volume.as_scanned(complex(*places[0])), 1.0) if len(places) else None


def _places(
    group: pd.DataFrame, slice_um: float, width_um: float, declared: int | None
) -> tuple[int, pd.Series]:
    """Returns how many slices the whole volume has, and the place of each row among them."""
    count = group["volume_slices"].max() if group["volume_slices"].nunique(dropna=False) == 1 else np.nan
    # The first few pictures of a volume are numbered like a whole one, but they make a narrow strip.
    narrow = (count - 1) * slice_um < LEAST_COVER * min(width_um, 2 * RADII_UM[-1])
    from_header = group[["frame", "volume_pattern"]].notna().any(axis=None)
    if np.isnan(count) or (narrow and not from_header):
        if not declared:
            raise InputError(
                "they may be only some of their volume's slices. Say how many a whole volume has with "
                "--volume-slices.",
                "no-thickness",
            )
        count, group = declared, with_places(group.assign(volume_slices=declared, volume_place=np.nan))
    if count > MAX_FRAMES or count * slice_um > TALLEST_UM:
        raise InputError(
            f"{count:,g} slices at {slice_um:,g} µm would not fit in an eye. "
            "Check the distance between them.",
            "no-thickness",
        )
    places = group["volume_place"]
    if count % 1 or not places.isin(range(int(count))).all() or places.duplicated().any():
        raise InputError(
            f"their slices have no clear places among {count:,g}. Add the column volume_place, counted "
            "from 0.",
            "no-thickness",
        )
    return int(count), places.astype(int)


def _spacing(column: pd.Series) -> float | None:
    """Returns the one plausible value that all of a volume's rows have, or None."""
    values = pd.to_numeric(column, errors="coerce").to_numpy(float)
    same = np.allclose(values, values[0], rtol=_SAME_WITHIN)
    return float(values[0]) if same and is_plausible(str(column.name), values[0]) else None


def sector_means(
    maps: Float[np.ndarray, "layers slices width"],
    slice_um: float,
    column_um: float,
    eye: str | None,
    centre_um: complex = 0j,
) -> Float[np.ndarray, "layers 9"]:
    """Returns the mean of each map in each of `SECTORS`, about a place on it.

    A map is seen as the fundus is: superior at the top, and so nasal to the right in a right eye. Without
    an `eye`, "R" or "L", the nasal and temporal sectors are NaN.
    """
    places = np.arange(-RADII_UM[-1] + STEP_UM / 2, RADII_UM[-1], STEP_UM)
    down, right = np.meshgrid(places, places, indexing="ij")
    ring = np.searchsorted(RADII_UM, np.hypot(down, right))
    nasal = right if eye == "R" else -right
    side = np.where(abs(down) > abs(right), np.where(down < 0, 0, 2), np.where(nasal > 0, 1, 3))
    # Points on the diagonals lie in two sectors, and are left out of both.
    used = (ring < len(RADII_UM)) & ((ring == 0) | (abs(down) != abs(right)))
    sector = np.where(ring == 0, 0, 4 * ring - 3 + side)[used]

    rows, columns = (places + centre_um.imag) / slice_um, (places + centre_um.real) / column_um
    means = np.full((len(maps), len(SECTORS)), np.nan)
    for number, coarse in enumerate(maps):
        fine = _sampled(_sampled(coarse, rows).T, columns).T[used]
        known, sums = (np.bincount(sector, x) for x in (~np.isnan(fine), np.nan_to_num(fine)))
        np.divide(sums, known, out=means[number], where=known >= LEAST_COVER * np.bincount(sector))
    if eye not in ("R", "L"):
        means[:, [name.endswith(("nasal", "temporal")) for name in SECTORS]] = np.nan
    return means


def _sampled(values: np.ndarray, from_middle: np.ndarray) -> np.ndarray:
    """Interpolates along the first axis, with NaN beyond its ends and beside a NaN."""
    places = from_middle + (len(values) - 1) / 2
    before = np.floor(places).astype(int).clip(0, len(values) - 2)
    part = np.where((places < 0) | (places > len(values) - 1), np.nan, places - before)[:, None]
    return (1 - part) * values[before] + part * values[before + 1]
