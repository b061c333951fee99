"""What a task needs to learn from whole visits, eyes or patients: their truth, and their sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octjax.data.sampling import UnitCounts
from octjax.errors import InputError, some, warn
from octjax.storage.store import Store
from octjax.targets.kinds import Labels
from octjax.targets.units import Units, whole_units


def pooler_fields(sites: Sequence[UnitCounts]) -> dict[str, Any]:
    """Returns what a `Pooler` records of the units that it learnt from, at all these sites."""
    ends = [end for site in sites for end in site.slices or ()]
    return {
        "slices": (min(ends), max(ends)) if ends else None,
        "central_only": bool(sites) and all(site.central_only for site in sites),
    }


def labels_of_units(labels: Labels, store: Store, unit: str) -> tuple[Labels, Units]:
    """Returns labels in which each scan has its unit's truth, or none if it is in no unit, and the units."""
    if unit not in (allowed := labels.target.pooling().units):
        raise InputError(
            f"{labels.task.label} cannot be learnt for each {unit}. Its --unit is {' or '.join(allowed)}.",
            "no-unit",
        )
    labels = whole_units(labels, store.scans, unit)
    units = Units.gather(store.scans, labels, np.flatnonzero(labels.known), unit)
    targets = np.full_like(labels.targets, np.nan)
    targets[units.rows] = units.targets[units.index]
    return replace(labels, targets=targets, excluded=labels.excluded | units.excluded), units


def labels_to_learn(labels: Labels, store: Store, unit: str, pooling: str, sides_chosen: bool) -> Labels:
    """Returns `labels_of_units`, unless it would have to guess which of two classes is the worse."""
    pooled, units = labels_of_units(labels, store, unit)
    target, column = labels.target, labels.task.label
    if units.excluded and not len(units.rows):
        raise InputError(
            f"No scan of {store.path} can be pooled for its {unit} ({units.reasons}). Choose another --unit.",
            "no-unit",
        )
    by_highest = pooling == "max" and target.positive_class
    if not (target.pooling().ordered or sides_chosen) and (units.mixed or by_highest):
        why = f"In {units.mixed:,} of {len(units.targets):,} {unit}s, the scans differ in their class"
        remedy = f"Name it, as in --label {column}=CLASS."
        raise InputError(
            f"{why if units.mixed else '--pooling max takes the scan that looks worst'}, and nothing says "
            f"which of {some(list(target.class_names))} is the worse. {remedy}"
            + f" If they are grades, pass --codes {column}=numbers."
            * (not target.positive_class),
            "grade-order",
        )
    if units.excluded:
        warn(f"Some scans are left out, as they cannot be pooled: {units.reasons}.", "left-out")
    return pooled
