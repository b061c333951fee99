"""Which slices decided the answer for a visit, an eye or a patient, and what in each of them did."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from octjax.evaluation.explain.activation_maps import ActivationMaps, summing_to, weighted_cells
from octjax.inference.labels import LabelModel
from octjax.inference.pooling import Pooler, statistic_weights
from octjax.inference.scans import identifying_columns
from octjax.storage.store import Store
from octjax.storage.volumes import OTHER, volume_codes
from octjax.targets.base import Outputs
from octjax.targets.units import Index, by_size, group_scans, slice_positions

DECIDING, NEGLIGIBLE = 3, 0.05
"""At most so many slices of a unit are named, but none that adds under this share of what the first does."""


class Volume(NamedTuple):
    rows: Int[np.ndarray, " slices"]
    """From the superior end."""
    is_raster: bool
    """If not, its scans may not lie side by side in the eye."""
    aspect: float
    """Its height over its width, seen from the front. It is 1 if unknown."""


@dataclass(frozen=True, eq=False)
class Slices:
    index: Index
    positions: Float[np.ndarray, " scans"]
    volumes: Int[np.ndarray, " scans"]
    """A code for each scan's volume, or -1."""
    adds: Float[np.ndarray, " scans"]
    """What each adds to its unit's output, which is the sum of its map."""
    outputs: Outputs
    """Of each unit."""
    deciding: Int[np.ndarray, "units deciding"]
    """The scans that moved each unit's answer most, in order. After the first, -1 means none."""

    def columns(self, store: Store) -> dict[str, np.ndarray]:
        named = pd.DataFrame(identifying_columns(store)).filter(["path", "slice"]).assign(adds=self.adds)
        return {
            f"deciding {rank} {name}": cells.reindex(rows).to_numpy()
            for rank, rows in enumerate(self.deciding.T, 1)
            for name, cells in named.items()
        }

    def volume(self, store: Store, unit: int) -> Volume:
        """Returns the one that holds the unit's first deciding slice, or else its scans that are in none."""
        code = self.volumes[first := self.deciding[unit, 0]]
        rows = np.flatnonzero((self.index == unit) & (self.volumes == code))
        scan = store.scans.iloc[first].dropna()
        spacings = scan.get("spacing_z_um", np.nan) / scan.get("spacing_x_um", np.nan)
        is_raster = code >= 0 and len(rows) > 1 and scan.get("volume_pattern") != OTHER
        aspect = np.nan_to_num(spacings * len(rows) / store.images.shape[2], nan=1) if is_raster else 1
        return Volume(rows[np.argsort(self.positions[rows], kind="stable")], is_raster, float(aspect))


def explain_slices(
    model: LabelModel, store: Store, usable: np.ndarray | None = None
) -> tuple[ActivationMaps, Slices]:
    """Returns a map of each slice. Those of a unit, and their constants, add up to the unit's output.

    A slice's constant is its part of the output for a unit of average training slices. Any that is not
    marked `usable` adds nothing.
    """
    pooler, probe, target, everything = (
        model.head.pooler,
        model.head.probe,
        model.target,
        np.arange(len(store)),
    )
    assert pooler is not None
    features = model.backbone.embed_rows(store.images, everything, quiet=False)
    index, positions = group_scans(store.scans, everything, pooler.unit), slice_positions(store.scans)
    usable = np.ones(len(store), bool) if usable is None else usable
    outputs = model.outputs_of(features, store.scans, everything, usable)
    explained = model.head.leading_output(outputs)[index]
    shares, weights, slopes = np.empty(len(store)), np.empty(len(store)), np.empty_like(features)
    for places in by_size(index):
        chosen, units = explained[places], (features[places], positions[places], usable[places])
        shares[places] = _of(pooler.shares(probe, target, *units), chosen)
        weights[places], slopes[places] = _slopes(model, pooler, units, chosen)

    average = model.statistics.mean if model.statistics else np.zeros(features.shape[1])
    constant = (
        weights * pooler.over(probe, target, average[None], np.zeros(1), np.zeros(1, int))[0, explained]
    )
    _, cells, axes = weighted_cells(model, store.images, slopes[..., None])
    maps = summing_to(adds := shares - constant, cells[..., 0])

    # Under `features`, the slices' maximum and spread always differ from those of slices that are all alike.
    towards = np.sign(np.bincount(index, adds)) if pooler.method != "features" else np.ones(len(outputs))
    if pooler.method == "features" and target.positive_class and model.head.calibration:
        towards = 2 * model.head.calibration.decide(outputs) - 1
    volumes = volume_codes(store.scans).reindex(everything, fill_value=-1).to_numpy()
    deciding = _deciding(index, np.where(usable, towards[index] * adds, -np.inf))
    slices = Slices(index, positions, volumes, adds, outputs, deciding)
    return ActivationMaps(maps, constant, shares, explained, model.output_names, features, *axes), slices


def _slopes(
    model: LabelModel, pooler: Pooler, units: Any, chosen: Int[np.ndarray, "units slices"]
) -> tuple[Float[np.ndarray, "units slices"], Float[np.ndarray, "units slices features"]]:
    """Returns the weight of each slice in the `chosen` output, and that of each of its features."""
    probe, (features, _, mask) = model.head.probe, units
    columns = probe.weights.T[chosen[:, :1]] * (np.ptp(probe.span) / 2 if probe.span else 1)
    if pooler.method != "features":
        weights = _of(pooler.weights(probe, model.target, *units), chosen)
        return weights, weights[..., None] * columns
    parts = zip(statistic_weights(features, mask), np.split(columns, 3, axis=2), strict=True)
    return mask / mask.sum(axis=1, keepdims=True), np.sum([factor * part for factor, part in parts], axis=0)


def _of(values: Float[np.ndarray, "units slices outputs"], chosen: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, chosen[..., None], axis=2)[..., 0]


def _deciding(index: Index, pulls: Float[np.ndarray, " scans"]) -> Int[np.ndarray, "units deciding"]:
    by_unit = pd.Series(pulls).groupby(index)
    ranks = by_unit.rank(method="first", ascending=False).to_numpy(int) - 1
    named = (ranks == 0) | ((ranks < DECIDING) & (pulls > NEGLIGIBLE * by_unit.transform("max").abs()))
    deciding = np.full((index.max() + 1, DECIDING), -1)
    deciding[index[named], ranks[named]] = np.flatnonzero(named)
    return deciding
