"""Binned counts: what a site tells of a model's outputs, in place of anything per scan.

Each class's scans are cut into bins of similar outputs, and each bin has scans of several patients. Only a
bin's counts, means and spread leave the site. The coordinator then makes a stand-in for each scan.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from octjax.federation.core.messages import Bins
from octjax.targets.base import Outputs, Target
from octjax.training.tasks.base import ScanOutputs

MOST_BINS = 100
"""Of one class."""


def make_bins(target: Target, found: ScanOutputs, min_patients: int, spreads: bool) -> Bins | None:
    """Returns the bins of each class that has enough patients, if any has and the outputs are finite."""
    if not np.isfinite(found.outputs).all():
        return None
    scans, targets, outputs = target.for_bins(found.targets, found.outputs)
    patients, codes = found.patients[scans], target.codes(targets)
    # Pooling each scan with itself drops what no risk depends on.
    outputs = target.pooling().outputs(outputs, np.arange(len(scans)))
    bins: list[np.ndarray] = []
    for members in (np.flatnonzero(codes == code) for code in np.unique(codes)):
        if len(set(patients[members])) >= min_patients:
            bins += _split(members, outputs, patients, min_patients, len(members) / MOST_BINS)
    if not bins:
        return None
    return Bins(
        scans=np.array([len(one) for one in bins]),
        patients=np.array([len(set(patients[one])) for one in bins]),
        targets=np.array([targets[one].mean(axis=0) for one in bins], np.float32),
        outputs=np.array([outputs[one].mean(axis=0) for one in bins], float),
        spreads=np.array([_spread(outputs[one]) for one in bins], float) if spreads else None,
    )


def stand_ins(sites: Sequence[Bins], spread: bool = False) -> ScanOutputs:
    """Returns a stand-in for each scan. A bin's are dealt to as many stand-in patients as it has real ones.

    They lie at its mean or, with `spread`, evenly around it with its variance. A calibration needs that, or
    the classes would look further apart than they are.
    """
    *columns, spreads = zip(*sites, strict=True)
    scans, patients, targets, outputs = map(np.concatenate, columns)
    bin_of = np.repeat(np.arange(len(scans)), scans)
    owners = (patients.cumsum() - patients)[bin_of] + np.arange(len(bin_of)) % patients[bin_of]
    ranks, counts = np.arange(len(bin_of)) - (scans.cumsum() - scans)[bin_of], scans[bin_of]
    deviations = (ranks - (counts - 1) / 2) * np.sqrt(12 / np.maximum(counts**2 - 1, 1))
    shifts = deviations[:, None] * np.concatenate(spreads)[bin_of] if spread else 0
    return ScanOutputs(targets[bin_of], outputs[bin_of] + shifts, owners)


def with_withheld_scans(target: Target, sites: Sequence[tuple[Bins, int]]) -> ScanOutputs | None:
    """Returns stand-ins to calibrate on, given each site's bins and its number of validation scans.

    They include the scans of a class too rare at its site to be binned, which would otherwise seem rarer
    than it is. A site's withheld scans are shared among the classes that it sent no bin of, and are taken to
    be like the other sites' scans of those. It returns None if no site sent such a class.
    """
    pooled = stand_ins([bins for bins, _ in sites], spread=True)
    classes, codes = np.arange(len(target.class_names)), target.codes(pooled.targets)
    withheld = np.zeros(len(classes))
    for bins, scans in sites:
        lacks = ~np.isin(classes, target.codes(bins.targets))
        withheld += lacks * (scans - bins.scans.sum()) / max(lacks.sum(), 1)
    rows = [np.arange(len(codes))]
    for code, count in enumerate(withheld.round().astype(int)):
        if count > 0:
            if not len(members := np.flatnonzero(codes == code)):
                return None
            rows.append(members[((np.arange(count) + 0.5) * len(members) / count).astype(int)])
    return ScanOutputs(*(x[np.concatenate(rows)] for x in pooled)) if target.can_score(codes) else None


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
