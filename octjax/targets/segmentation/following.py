"""Follows an eye over its visits: their registration, its fovea in each, and what has changed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.threads import in_order
from octjax.data.registration import Motion, register_visits
from octjax.errors import warn
from octjax.targets.segmentation.base import Segmentation
from octjax.targets.segmentation.fovea import SPARSEST_UM, SURE, Fovea, find_fovea
from octjax.targets.segmentation.maps import FOVEA_COLUMNS, VISIT, Volume

SURE_APART_UM, DOUBTFUL_APART_UM = 100.0, 400.0
"""A registration that leaves two foveas further apart has failed, however well the images match. A doubtful
fovea is then given up too, as either may be the one that is wrong."""
CLEARLY_SURER = 0.05


def follow(scans: pd.DataFrame, volumes: Sequence[Volume], target: Segmentation) -> list[Volume]:
    """Returns the volumes with their foveas, and the later ones of an eye with their motion and change."""
    visits = scans.reindex(columns=VISIT).loc[[one.rows[0] for one in volumes]].reset_index(drop=True)
    dated = visits.dropna(subset=VISIT[:3]).sort_values("day", kind="stable")
    eyes = [list(eye.index) for _, eye in dated.groupby(["patient_id", "eye", "protocol"], dropna=False)]
    eyes += [[number] for number in visits.index.difference(dated.index)]
    done = in_order(lambda eye: _follow([volumes[n] for n in eye], target.measure == "thickness"), eyes)
    by_number = {n: one for eye, own in zip(eyes, done, strict=True) for n, one in zip(eye, own, strict=True)}
    found = [by_number[number] for number in range(len(volumes))]
    if lost := sum(map(is_unplaced, found)):
        warn(
            f"No fovea was found in {lost:,} of the volumes, so their grid lies on the middle, and they have "
            f"no change in visits.csv. Give the columns {' and '.join(FOVEA_COLUMNS)}, or use a model that "
            f"traces an inner layer too. The B-scans must lie within {SPARSEST_UM:g} µm of each other.",
            "no-fovea",
        )
    if failed := sum(bool(one.registered and not one.registered.motion) for one in found):
        warn(
            f"{failed:,} of the volumes could not be registered to their eye's first, and have no map of "
            "change. Check that they show the same eye.",
            "not-registered",
        )
    return found


def is_unplaced(volume: Volume) -> bool:
    return bool(volume.fovea and not volume.fovea.found)


def _follow(visits: list[Volume], of_layers: bool) -> list[Volume]:
    if of_layers:
        visits = [
            x if x.fovea or not x.macular else x._replace(fovea=find_fovea(x.plane(x.maps))) for x in visits
        ]
    first, *later = visits
    if not later:
        return visits
    places = first.plane(first.maps).places
    for number, found in enumerate(register_visits([x.plane(x.views) for x in visits])[1:], 1):
        own, motion = visits[number], found.motion
        if motion and first.fovea and own.fovea and first.fovea.found and own.fovea.found:
            sure = min(first.fovea.confidence, own.fovea.confidence) >= SURE
            if abs(motion(own.centre_um) - first.centre_um) > (SURE_APART_UM if sure else DOUBTFUL_APART_UM):
                motion, own, visits[0] = None, _unless_doubtful(own), _unless_doubtful(first)
        change = motion and first.plane(own.plane(own.maps).at(motion.inverse(places)) - first.maps)
        visits[number] = own._replace(registered=found._replace(motion=motion), change=change)
    return _with_surest_fovea(visits)


def _unless_doubtful(volume: Volume) -> Volume:
    confidence = volume.fovea.confidence if volume.fovea else 1.0
    return volume if confidence >= SURE else volume._replace(fovea=Fovea(confidence=confidence))


def _with_surest_fovea(visits: list[Volume]) -> list[Volume]:
    """Fluid or atrophy may hide the pit at one visit and not at another."""
    motions = [x.registered.motion if x.registered else Motion() for x in visits]
    seen = [
        (x.fovea.confidence, way(x.centre_um))
        for x, way in zip(visits, motions, strict=True)
        if way and x.fovea and x.fovea.found
    ]
    if not seen:
        return visits
    confidence, place = max(seen, key=lambda one: one[0])

    def settled(volume: Volume, motion: Motion | None) -> Volume:
        own = volume.fovea
        if not (motion and own) or (own.found and own.confidence + CLEARLY_SURER >= confidence):
            return volume
        return volume._replace(fovea=Fovea("another visit", motion.inverse(place), confidence))

    return list(map(settled, visits, motions))


def describe(volume: Volume) -> dict[str, Any]:
    """Returns the columns of volumes.csv that say where a volume lies."""
    row: dict[str, Any] = {}
    if fovea := volume.fovea:
        place = volume.as_scanned(fovea.place_um) if fovea.found else complex(np.nan, np.nan)
        row |= {"fovea": fovea.source, "fovea_confidence": round(fovea.confidence, 2)}
        row |= dict(zip(FOVEA_COLUMNS, np.round([place.real, place.imag], 1), strict=True))
    if volume.registered:
        motion, match = volume.registered
        row |= {"registration": "registered" if motion else "failed", "registration_match": round(match, 2)}
        if motion:
            shift = volume.as_scanned(volume.centre_um - motion(volume.centre_um))
            row |= {"shift_x_um": round(shift.real, 1), "shift_z_um": round(shift.imag, 1)}
            row["rotation_deg"] = round(Motion(turn=volume.as_scanned(motion.inverse.turn)).degrees, 2)
    return row


def courses(
    scans: pd.DataFrame, of_scans: pd.DataFrame, of_volumes: pd.DataFrame, unplaced: Sequence[int]
) -> pd.DataFrame:
    """Returns a row for each visit of each eye that has several, with the means of its measurements.

    Both tables of measurements are indexed by rows of `scans`. Protocols are never mixed. A visit has no
    change if it, or the eye's first, has only rows that are `unplaced` for want of a fovea.
    """
    table = scans.reindex(columns=VISIT).loc[of_scans.index].assign(scans=1).join([of_scans, of_volumes])
    table["unplaced"] = table.index.isin(unplaced)
    retaken = ~table.groupby(VISIT, dropna=False)["unplaced"].transform("all")
    table = table[~(table["unplaced"] & retaken)]
    measures, eye = [*of_scans, *of_volumes], ["patient_id", "eye", "protocol"]
    visits = table.dropna(subset=VISIT[:3]).groupby([*eye, "day"], dropna=False)
    table = visits[["scans", "unplaced"]].sum().join(visits[measures].mean()).reset_index()
    table = table[table.groupby(eye, dropna=False)["day"].transform("size") > 1].reset_index(drop=True)
    eyeless = scans.loc[of_scans.index].query("eye.isna()").groupby("patient_id")["day"].nunique()
    if patients := (eyeless > 1).sum():
        warn(
            f"{patients:,} patients have several visits but no eye, so their course is not followed.",
            "missing-role",
        )
    first = table.groupby(eye, dropna=False)[["day", "scans", "unplaced", *measures]]
    first = first.transform("first", skipna=False)
    changes = table[measures] - first[measures]
    changes[table.pop("unplaced") + first["unplaced"] > 0] = np.nan
    if (uneven := table["scans"] != first["scans"]).any():
        changes.loc[uneven, list(of_scans)] = np.nan
        warn(
            f"{uneven.sum():,} visits have more or fewer B-scans than their eye's first, so the means of "
            "their scans cover other places, and those changes are blank.",
            "uneven-visits",
        )
    days = (table["day"] - first["day"]).rename("days_since_first")
    return pd.concat([table, days, changes.add_suffix("_change")], axis=1)
