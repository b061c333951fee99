"""Samplers choose the rows of a table of scans that make up a batch."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.data.pairs import Auto, LaterVisit, PairRule, SameScan
from octjax.data.partners import PartnerIndex, stable_order
from octjax.errors import InputError
from octjax.storage.roles import protocols

NEAR_MISS_DAYS = 14


class Sampler(Protocol):
    batch_size: int
    columns: dict[str, np.ndarray]
    """The metadata of each scan that is passed to the training step."""
    epoch_size: int
    """Examples in one epoch."""

    def draw(self, rng: np.random.Generator) -> Int[np.ndarray, "batch rows"]:
        """Returns the rows of one batch, using no randomness but `rng`."""

    def describe(self) -> str:
        """Tells the user how many scans or pairs there are to draw from."""


class UnitCounts(NamedTuple):
    """The visits, eyes or patients that one site trains on. Sites send these fields by name."""

    units: int
    slices: tuple[int, int] | None
    central_only: bool
    """With `slices`, as a `Pooler` of that site alone would have it."""


class PartnerSampler:
    """Draws anchors uniformly, and for each a partner uniformly from its positives.

    A scan without a partner is paired with itself, or with `drop_unpaired` is never drawn.
    """

    def __init__(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, drop_unpaired: bool) -> None:
        self._drop = drop_unpaired and not isinstance(rule, SameScan)
        self._index = _checked_index(scans, rule, self._drop)
        self._anchors = np.flatnonzero(self._index.counts) if self._drop else np.arange(len(scans))
        self.batch_size, self.columns, self.epoch_size = batch_size, self._index.columns, len(self._anchors)

    def draw(self, rng: np.random.Generator) -> Int[np.ndarray, "batch 2"]:
        anchors = rng.choice(self._anchors, self.batch_size, replace=len(self._anchors) < self.batch_size)
        return np.stack([anchors, self._index.draw(anchors, rng)], axis=1)

    def describe(self) -> str:
        counts = self._index.counts
        if isinstance(self._index.rule, SameScan):
            return f"Each of {len(counts):,} scans is paired with a second view of itself."
        unpaired = "are left out" if self._drop else "are paired with a second view of themselves"
        if isinstance(self._index.rule, Auto):
            return _describe_choice(self._index, unpaired)
        return (
            f"{np.count_nonzero(counts):,} of {len(counts):,} scans have a partner "
            f"({counts[counts > 0].mean():.1f} on average); {np.sum(counts == 0):,} have none and {unpaired}."
        )


class PatientSampler:
    """Emre et al.: at most one pair per patient in a batch, uniform over that patient's pairs."""

    def __init__(self, scans: pd.DataFrame, rule: PairRule, batch_size: int, pairs_per_epoch: int) -> None:
        self._scans, self._index = scans, _checked_index(scans, rule, drop_unpaired=True)
        patient = self._index.columns["patient"]
        # Number the pairs patient by patient; a pair's number then leads to its anchor.
        self._rows = stable_order(patient)
        self._pairs_up_to_row = self._index.counts[self._rows].cumsum()
        pairs = np.bincount(patient, weights=self._index.counts).astype(np.int64)
        self._first_pair, self._pairs = (pairs.cumsum() - pairs)[pairs > 0], pairs[pairs > 0]
        if batch_size > len(self._pairs):
            raise InputError(
                f"A batch holds one pair per patient, but batch_size is {batch_size} and only "
                f"{len(self._pairs)} of {len(pairs)} patients have a pair under {rule}. "
                f"Pass --config.batch_size={len(self._pairs)} or less, or widen the gaps in config.pairs.",
                "batch-size",
            )
        self.batch_size, self.columns = batch_size, self._index.columns
        self.epoch_size = pairs_per_epoch * len(self._pairs)

    def draw(self, rng: np.random.Generator) -> Int[np.ndarray, "batch 2"]:
        patients = rng.choice(len(self._pairs), self.batch_size, replace=False)
        pair = self._first_pair[patients] + rng.integers(self._pairs[patients])
        anchors = self._rows[np.searchsorted(self._pairs_up_to_row, pair, side="right")]
        return np.stack([anchors, self._index.draw(anchors, rng)], axis=1)

    @cached_property
    def gap_range_days(self) -> tuple[float, float]:
        """The shortest and longest gap of any pair."""
        day, shortest, longest = self.columns["day"], np.inf, -np.inf
        for rows in self._index.chunks:
            position, partners = self._index.partners(rows)
            gaps = day[partners] - day[rows[position]]
            shortest, longest = gaps.min(initial=shortest), gaps.max(initial=longest)
        return float(shortest), float(longest)

    def describe(self) -> str:
        rule, pairs = self._index.rule, self._pairs.sum()
        text = f"{len(self._pairs):,} patients have {pairs:,} pairs."
        if isinstance(rule, LaterVisit):
            longer = LaterVisit(rule.min_gap_days, rule.max_gap_days + NEAR_MISS_DAYS)
            shorter = LaterVisit(max(rule.min_gap_days - NEAR_MISS_DAYS, 0), rule.max_gap_days)
            above = PartnerIndex(self._scans, longer).counts.sum() - pairs
            below = PartnerIndex(self._scans, shorter).counts.sum() - pairs
            text += (
                f" Lost within {NEAR_MISS_DAYS} days of the range: {below:,} under {rule.min_gap_days:g} days"
                f" and {above:,} over {rule.max_gap_days:g}."
            )
        return text


def partners_chosen(index: PartnerIndex) -> dict[str, int]:
    """Returns how many scans the rule `Auto` pairs in each way."""
    followed, paired, eye = index.columns["followed"], index.counts > 0, index.columns["eye"] >= 0
    kinds = followed, paired & ~followed & eye, paired & ~eye, ~paired
    names = "visits", "same_eye", "same_patient", "unpaired"
    return {name: int(kind.sum()) for name, kind in zip(names, kinds, strict=True)}


def _describe_choice(index: PartnerIndex, unpaired: str) -> str:
    words = {
        "visits": "are paired with other visits of their eye",
        "same_eye": "have no other visit in range, and are paired with other scans of their eye",
        "same_patient": "have no known eye, and are paired with other scans of their patient",
        "unpaired": f"have no partner, and {unpaired}",
    }
    if not np.isnan(index.columns["place"]).all():
        words |= {
            name: f"{words[name]} (of a volume, the slices nearby)" for name in ("same_eye", "same_patient")
        }
    counts = [f"{count:,} {words[name]}" for name, count in partners_chosen(index).items() if count]
    return f"Of {len(index.counts):,} scans, {'; '.join(counts)}. Only other patients count as negative."


def _checked_index(scans: pd.DataFrame, rule: PairRule, drop_unpaired: bool) -> PartnerIndex:
    rule.check(scans)
    index = PartnerIndex(scans, rule)
    if not index.counts.any() and (rule.needs_partners or drop_unpaired):
        apart = (
            " Scans of different protocols never pair." if protocols(scans).nunique(dropna=False) > 1 else ""
        )
        raise InputError(
            f"None of the {len(scans):,} scans has a partner under {rule}. `octjax inspect` counts the pairs "
            f"in a store; change the gaps or the rule in config.pairs.{apart}",
            "no-partner",
        )
    return index
