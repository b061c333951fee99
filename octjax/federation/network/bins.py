"""Binned counts: what a site tells of a model's outputs, in place of anything per scan.

Each class's scans are cut into bins of similar outputs, and each bin has scans of several patients. Only a
bin's counts, means and spread leave the site. The coordinator then makes a stand-in for each scan.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from octjax.targets.base import Outputs, Targets
from octjax.targets.kinds import Labels

MOST_BINS = 100
"""Of one class."""


class Pooled(NamedTuple):
    """Stand-ins for the scans of some bins, in the form that a `Target` scores and calibrates."""

    targets: Targets
    outputs: Outputs
    patients: np.ndarray


def make_bins(labels: Labels, rows: np.ndarray, outputs: Outputs, min_patients: int) -> dict[str, Any]:
    """Returns each bin's `scans`, `patients`, `targets`, `outputs` and `spreads`. A rare class has none."""
    assert labels.patients is not None
    scans, targets, outputs = labels.target.for_bins(labels.targets[rows], outputs)
    patients, codes = labels.patients[rows][scans], labels.target.codes(targets)
    # Pooling each scan with itself drops what no risk depends on.
    outputs = labels.target.pool_outputs(outputs, np.arange(len(scans)), "mean")
    bins: list[np.ndarray] = []
    for members in (np.flatnonzero(codes == code) for code in np.unique(codes)):
        if len(set(patients[members])) >= min_patients:
            bins += _split(members, outputs, patients, min_patients, len(members) / MOST_BINS)
    return {
        "scans": np.array([len(one) for one in bins], np.int64),
        "patients": np.array([len(set(patients[one])) for one in bins], np.int64),
        "targets": np.array([targets[one].mean(axis=0) for one in bins], np.float32).reshape(
            -1, targets.shape[1]
        ),
        "outputs": np.array([outputs[one].mean(axis=0) for one in bins], float).reshape(-1, outputs.shape[1]),
        "spreads": np.array([_spread(outputs[one]) for one in bins], float).reshape(-1, outputs.shape[1]),
    }


def pool_bins(sites: Sequence[dict[str, Any]], spread: bool = False) -> Pooled:
    """A bin's scans are dealt to as many stand-in patients as it has real ones.

    They lie at its mean or, with `spread`, evenly around it with its variance. A calibration needs that, or
    the classes would look further apart than they are.
    """
    names = "scans", "patients", "targets", "outputs", "spreads"
    scans, patients, targets, outputs, spreads = (np.concatenate([x[name] for x in sites]) for name in names)
    bin_of = np.repeat(np.arange(len(scans)), scans)
    stand_ins = (patients.cumsum() - patients)[bin_of] + np.arange(len(bin_of)) % patients[bin_of]
    ranks, counts = np.arange(len(bin_of)) - (scans.cumsum() - scans)[bin_of], scans[bin_of]
    deviations = spread * (ranks - (counts - 1) / 2) * np.sqrt(12 / np.maximum(counts**2 - 1, 1))
    return Pooled(targets[bin_of], outputs[bin_of] + deviations[:, None] * spreads[bin_of], stand_ins)


def _widest(outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Returns the direction in which the outputs differ most, and each scan's place along it."""
    centred = outputs - outputs.mean(axis=0)
    direction = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    return direction, centred @ direction


def _spread(outputs: Outputs) -> np.ndarray:
    direction, places = _widest(outputs)
    return direction * places.std()


def _split(
    members: np.ndarray, outputs: Outputs, patients: np.ndarray, min_patients: int, min_scans: float
) -> Iterator[np.ndarray]:
    """Halves a bin along its widest direction, to leave the least spread, until halves would be too small."""
    places = _widest(outputs[members])[1]
    order = np.argsort(places, kind="stable")
    members, before = members[order], np.arange(1, len(members))
    left, right = _distinct_so_far(patients[members]), _distinct_so_far(patients[members][::-1])[::-1]
    allowed = (np.minimum(left[:-1], right[1:]) >= min_patients) & (
        np.minimum(before, before[::-1]) >= min_scans
    )
    gains = np.where(allowed, places[order].cumsum()[:-1] ** 2 / (before * before[::-1]), 0)
    if not gains.any():
        yield members
        return
    for half in np.split(members, [gains.argmax() + 1]):
        yield from _split(half, outputs, patients, min_patients, min_scans)


def _distinct_so_far(values: np.ndarray) -> np.ndarray:
    return np.isin(np.arange(len(values)), np.unique(values, return_index=True)[1]).cumsum()
