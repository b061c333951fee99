"""Numbers the slices of an eye's volumes anew, so that equal numbers show the same place at each visit."""

import numpy as np
import pandas as pd

from octjax.common.threads import with_progress
from octjax.data.registration import FEWEST_SLICES, Motion, Plane, en_face, register_visits
from octjax.errors import warn
from octjax.storage.roles import FIRST_SLICES, protocols, source_slices
from octjax.storage.volumes import OTHER, is_plausible, pattern_of, volume_codes

FIELD_UM = 6_000.0
"""A raster whose spacings are unknown is taken for a square of this side, as most are."""


def registered_slices(scans: pd.DataFrame, images: np.ndarray) -> pd.Series | None:
    """Returns, for each row, the slice of its eye's first volume that crosses the middle at the same place.

    The index of `scans` has their rows of `images`. It returns None if no eye has two volumes.
    """
    slices = scans["slice"].astype(float)
    if slices.nunique() < FEWEST_SLICES:
        return None
    columns = ["patient_id", "eye", "day", "volume_pattern", "spacing_x_um", "spacing_z_um", "first_slice"]
    table = scans.reindex(columns=columns).assign(protocol=protocols(scans), slice=source_slices(scans))
    table = table.assign(volume=volume_codes(scans)).dropna(subset=["eye", "day", "volume"])
    table = table[table.groupby("volume")["slice"].transform("size") >= FEWEST_SLICES]
    grouped = table.sort_values(["day", "slice"], kind="stable").groupby(
        ["patient_id", "eye", "protocol"], dropna=False
    )
    if not (eyes := [eye for _, eye in grouped if eye["day"].nunique() > 1]):
        return None

    def renumber(eye: pd.DataFrame) -> list[tuple[pd.Series, bool]]:
        volumes = [one for _, one in eye.groupby("volume", sort=False) if _is_raster(one)]
        if len(volumes) < 2:
            return []
        first, step, sides = volumes[0]["slice"].iloc[0], _step(volumes[0]), [_side(x) for x in volumes]
        opposite = [{side, sides[0]} == set(FIRST_SLICES) for side in sides]
        volumes = [x[::-1] if reverse else x for x, reverse in zip(volumes, opposite, strict=True)]
        planes = [_views(one, images) for one in volumes]

        def numbers(volume: pd.DataFrame, plane: Plane, motion: Motion) -> pd.Series:
            down_um = motion(1j * plane.places[:, 0].imag).imag - planes[0].places[0, 0].imag
            return pd.Series(first + step * np.rint(down_um / planes[0].slice_um), volume.index)

        found = zip(volumes[1:], planes[1:], register_visits(planes)[1:], strict=True)
        return [
            (numbers(volume, plane, motion or Motion()), motion is None)
            for volume, plane, (motion, _) in found
        ]

    renumbered = [one for of_eye in with_progress("Registering eyes", renumber, eyes) for one in of_eye]
    if failed := sum(lost for _, lost in renumbered):
        warn(
            f"{failed:,} of {len(renumbered):,} later volumes could not be registered to their eye's first, "
            "so they pair as if the eye had not moved, which is right only if the scanner tracked it.",
            "not-registered",
        )
    return pd.concat([x for x, _ in renumbered]).reindex(slices.index).fillna(slices) if renumbered else None


def _side(volume: pd.DataFrame) -> str:
    return str(volume["first_slice"].iloc[0]).lower()


def _step(volume: pd.DataFrame) -> float:
    return float(volume["slice"].iloc[1] - volume["slice"].iloc[0])


def _is_raster(volume: pd.DataFrame) -> bool:
    """Whether its listed slices lie side by side, at even steps."""
    even = _step(volume) > 0 and np.allclose(np.diff(volume["slice"]), _step(volume))
    return even and pattern_of(*volume["volume_pattern"].unique(), volume["protocol"].iloc[0]) != OTHER


def _views(volume: pd.DataFrame, images: np.ndarray) -> Plane:
    views = np.stack([en_face(images[row]) for row in volume.index], axis=1)
    column_um, slice_um = (float(volume[f"spacing_{axis}_um"].iloc[0]) for axis in "xz")
    column_um = column_um if is_plausible("spacing_x_um", column_um) else FIELD_UM / views.shape[2]
    square_um = column_um * views.shape[2] / (len(volume) - 1)
    return Plane(
        views,
        slice_um * abs(_step(volume)) if is_plausible("spacing_z_um", slice_um) else square_um,
        column_um,
    )
