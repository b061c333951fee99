"""Binned counts: what a site tells of a model's outputs, in place of anything per scan.

Each class's scans are cut into bins of similar outputs, and each bin has scans of several patients. Only a
bin's counts, means and spread leave the site. For validation, each bin goes whole into a cell of a grid whose
edges all sites share, so the grids add up, and no cell has too few patients. The coordinator then makes a
stand-in for each scan.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from octjax.errors import TrainingError
from octjax.federation.core.messages import Bins
from octjax.targets.base import Outputs, Target, Targets
from octjax.training.tasks.base import ScanOutputs

MOST_BINS = 100
"""Of one class."""
GRID_NUMBERS, FEWEST_EDGES, MOST_EDGES, LAST_EDGE = 2**17, 16, 2_048, 30.0
MOST_SCANS, MOST_OUTPUT, MOST_TARGET = 10**7, 1e5, 1e10
"""Beyond these, a grid's sums could overflow, and the model has run away."""
MOST_RIVALS = 8
"""With more classes, a grid would be too large to tell apart which of them a scan is mistaken for."""


def make_bins(target: Target, found: ScanOutputs, min_patients: int, spreads: bool) -> Bins | None:
    """Returns the bins of each class that has enough patients, if any has and the outputs are finite."""
    return bins if len((bins := _bins(target, found, min_patients, spreads)).scans) else None


def make_grid(target: Target, found: ScanOutputs, min_patients: int, spreads: bool) -> dict[str, np.ndarray]:
    """Returns arrays with a row for each cell: the counts and the sums of the bins whose means lie in it."""
    scans, patients, targets, outputs, within = _bins(target, found, min_patients, spreads)
    within = np.zeros_like(outputs) if within is None else within
    turned = np.where((within * _axis(target, targets, outputs)).sum(axis=1, keepdims=True) < 0, -1, 1)
    means = {"targets": targets, "outputs": outputs, "squares": outputs**2, "spreads": turned * within}
    rows = {"cells": np.column_stack([scans, patients])} | {x: scans[:, None] * means[x] for x in means}
    codes, places, kinds = target.codes(targets), outputs.mean(axis=1), len(target.class_names)
    if _has_rivals(target):
        others = np.where(targets > 0, -np.inf, outputs)
        places = (targets * outputs).sum(axis=1) - others.max(axis=1)
        if kinds <= MOST_RIVALS:
            codes, kinds = codes * kinds + others.argmax(axis=1), kinds**2
    columns = sum(x.shape[1] for x in rows.values())
    count = np.clip(GRID_NUMBERS // (kinds * columns), FEWEST_EDGES, MOST_EDGES)
    # They are closest near 0, where decisions fall, and where all the outputs of a weak model lie.
    edges = (scale := FEWEST_EDGES / count) * np.sinh(
        np.linspace(-1, 1, count - 1) * np.arcsinh(LAST_EDGE / scale)
    )
    grid = {name: np.zeros((kinds * count, x.shape[1])) for name, x in rows.items()}
    for name, x in rows.items():
        np.add.at(grid[name], codes * count + np.searchsorted(edges, places), x)
    return grid


def from_grid(target: Target, grid: Mapping[str, np.ndarray], spreads: bool) -> Bins:
    """Returns a bin for each cell that has scans.

    Its spread is that of the sites' bins in the cell, to which `spreads` adds the spread within them.
    """
    scans, patients = grid["cells"][used := grid["cells"].any(axis=1)].T
    if not (((patients >= 1) & (scans >= patients)).all() and scans.sum() <= MOST_SCANS):
        raise TrainingError("The sites' bins do not add up, so a site has sent a wrong part.", "bad-reply")
    names = "targets", "outputs", "squares", "spreads"
    targets, outputs, squares, within = (grid[name][used] / scans[:, None] for name in names)
    signs = np.where(spreads & (within != 0), np.sign(within), _axis(target, targets, outputs))
    deviations = signs * np.sqrt(np.maximum(squares - outputs**2, 0) + spreads * within**2)
    return Bins(scans.astype(int), patients.astype(int), targets.astype(np.float32), outputs, deviations)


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


def with_withheld_scans(target: Target, bins: Bins, withheld: np.ndarray) -> ScanOutputs | None:
    """Returns stand-ins to calibrate on, given how many scans of each class are in no bin.

    A class that is too rare at some sites to be binned would otherwise seem rarer than it is. Those scans are
    taken to be like the other sites' scans of their class. It returns None if no site sent such a class.
    """
    pooled = stand_ins([bins], spread=True)
    codes = target.codes(pooled.targets)
    rows = [np.arange(len(codes))]
    for code, count in enumerate(withheld.round().astype(int)):
        if count > 0:
            if not len(members := np.flatnonzero(codes == code)):
                return None
            rows.append(members[((np.arange(count) + 0.5) * len(members) / count).astype(int)])
    return ScanOutputs(*(x[np.concatenate(rows)] for x in pooled)) if target.can_score(codes) else None


def _bins(target: Target, found: ScanOutputs, min_patients: int, spreads: bool) -> Bins:
    finite = (np.abs(found.outputs) < MOST_OUTPUT).all()
    scans, targets, outputs = target.for_bins(found.targets, np.where(finite, found.outputs, 0))
    patients, codes = found.patients[scans], target.codes(targets)
    finite &= (np.abs(targets) < MOST_TARGET).all()
    # Pooling each scan with itself drops what no risk depends on.
    outputs = target.pooling().outputs(outputs, np.arange(len(scans)))
    bins: list[np.ndarray] = []
    for members in (np.flatnonzero(codes == code) for code in np.unique(codes)):
        if finite and len(set(patients[members])) >= min_patients:
            bins += _split(members, outputs, patients, min_patients, len(members) / MOST_BINS)

    def of_each(figure: Callable[..., object], values: np.ndarray, dtype: type) -> np.ndarray:
        return np.array([figure(values[one]) for one in bins], dtype).reshape(len(bins), values.shape[1])

    return Bins(
        scans=np.array([len(one) for one in bins], int),
        patients=np.array([len(set(patients[one])) for one in bins], int),
        targets=of_each(partial(np.mean, axis=0), targets, np.float32),
        outputs=of_each(partial(np.mean, axis=0), outputs, float),
        spreads=of_each(_spread, outputs, float) if spreads else None,
    )


def _has_rivals(target: Target) -> bool:
    return target.predicts_classes and target.positive_class is None


def _axis(target: Target, targets: Targets, outputs: Outputs) -> np.ndarray:
    """Returns the sign with which each output moves a bin along the grid."""
    return 2 * targets - 1 if _has_rivals(target) else np.ones_like(outputs)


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
