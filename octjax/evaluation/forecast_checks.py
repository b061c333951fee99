"""Checks of whether features and forecasts follow time, on visits of patients whom the encoder never saw."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.drawing import as_json_list
from octjax.data.pairs import LaterVisit
from octjax.data.partners import PartnerIndex
from octjax.inference.encoder import Encoder
from octjax.inference.reference import Features
from octjax.storage.roles import DAYS_PER_YEAR
from octjax.storage.store import Store

logger = logging.getLogger(__name__)

MOST_SCANS, MOST_PAIRS, GAPS_TRIED = 2_000, 5_000, 12
GAP_EDGES_YEARS = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, np.inf)
FEWEST_PAIRS = 5
TRAJECTORY_PATIENTS, TRAJECTORY_MONTHS = 40, 9


@dataclass(frozen=True, eq=False)
class VisitPairs:
    """Pairs of rows of a table of scans, with the earlier visit first."""

    first: np.ndarray
    later: np.ndarray
    gap_days: np.ndarray
    starts: np.ndarray
    """The first scan of each eye."""

    @classmethod
    def find(cls, scans: pd.DataFrame, rule: LaterVisit, most: int | None = None) -> "VisitPairs":
        scans = scans.reset_index(drop=True)
        first, later = PartnerIndex(scans, rule).partners(np.arange(len(scans)))
        chosen = np.random.default_rng(0).permutation(len(first))[:most]
        first, later, day = first[chosen], later[chosen], scans["day"].to_numpy()
        starts = scans.dropna(subset="day").groupby(["patient_id", "eye"])["day"].idxmin().to_numpy()
        return cls(first, later, day[later] - day[first], starts)

    def errors(self, encoder: Encoder, features: Features, shuffles: int = 1) -> pd.DataFrame:
        """Returns each pair's mean squared error: `forecast`, `unmoved`, and with `shuffled` gaps."""
        first, later, rng = features[self.first], features[self.later], np.random.default_rng(0)

        def error(forecast: Features) -> np.ndarray:
            return np.square(forecast - later).mean(axis=1, dtype=float)

        shuffled = [error(encoder.advance(first, rng.permutation(self.gap_days))) for _ in range(shuffles)]
        errors = {"forecast": error(encoder.advance(first, self.gap_days)), "unmoved": error(first)}
        return pd.DataFrame(errors | {"shuffled": np.mean(shuffled, axis=0)})

    def lengths(self, encoder: Encoder, features: Features) -> np.ndarray:
        """Returns eyes × gaps: how far each eye's first scan is moved, over the range of trained gaps."""
        start, gaps = features[self.starts], np.linspace(*encoder.gap_range_days, GAPS_TRIED)
        return np.stack(
            [np.linalg.norm(encoder.advance(start, days) - start, axis=1) for days in gaps], axis=1
        )


def grows(lengths: np.ndarray) -> np.ndarray:
    """True for each eye whose lengths have a positive rank correlation with the gap."""
    from scipy.stats import rankdata  # slow to import, and most methods forecast nothing

    return rankdata(lengths, axis=1) @ (np.arange(GAPS_TRIED) - (GAPS_TRIED - 1) / 2) > 0


class ForecastMonitor:
    """Runs the checks during training, on the same validation patients each time."""

    def __init__(self, store: Store, rule: LaterVisit) -> None:
        scans = store.scans.reset_index(drop=True).query("split == 'val'").dropna(subset=["eye", "day"])
        # One slice of each eye, so that the scans are of many eyes and not of a few volumes.
        eyes = scans.groupby(["patient_id", "eye"])["slice"]
        scans = scans[scans["slice"].isna() | scans["slice"].eq(eyes.transform("quantile", 0.5, "nearest"))]
        sizes = scans["patient_id"].value_counts().sort_index().sample(frac=1, random_state=0)
        scans = scans[scans["patient_id"].isin(sizes.index[sizes.cumsum() - sizes < MOST_SCANS])]
        self._images, self._rows = store.images, scans.index.to_numpy()
        self._pairs = VisitPairs.find(scans, rule, MOST_PAIRS) if len(scans) else None
        if self._pairs is None or len(np.unique(self._pairs.gap_days)) < 2:
            logger.info("Whether the forecast follows time is not logged, as validation has too few visits.")
            self._pairs = None

    @property
    def covered(self) -> tuple[np.ndarray, None]:
        """The rows from which its pairs start, and their labels, of which it reads none."""
        return self._rows[np.unique(self._pairs.first)] if self._pairs else self._rows[:0], None

    def __call__(self, encoder: Encoder) -> dict[str, float]:
        if self._pairs is None:
            return {}
        features = encoder.embed_rows(self._images, self._rows)
        totals = self._pairs.errors(encoder, features).sum(skipna=False)
        with np.errstate(invalid="ignore", divide="ignore"):
            return {
                "forecast_over_unmoved": float(totals["forecast"] / totals["unmoved"]),
                "true_over_shuffled_gaps": float(totals["forecast"] / totals["shuffled"]),
                "eyes_where_displacement_grows": float(grows(self._pairs.lengths(encoder, features)).mean()),
            }


def distance_by_gap(store: Store, features: Features) -> dict[str, Any] | None:
    """Measures how far apart two visits of a test eye lie, by their gap (Holland et al.).

    Distances are Euclidean, as a share of the median between scans of different patients.
    """
    scans = store.scans[store.scans["split"] == "test"].reset_index(names="row")
    visits = scans.dropna(subset=["eye", "day"])[["patient_id", "eye", "slice", "day", "row"]]
    pairs = visits.merge(visits, on=["patient_id", "eye", "slice"]).query("day_x < day_y")
    pairs = pairs.sample(min(len(pairs), 20_000), random_state=0)
    one, other = (scans.sample(5_000, replace=True, random_state=seed).reset_index() for seed in (0, 1))
    strangers = one["patient_id"] != other["patient_id"]
    if len(pairs) < FEWEST_PAIRS or not strangers.any():
        return None

    def distances(a: pd.Series, b: pd.Series) -> np.ndarray:
        return np.linalg.norm(features[a] - features[b], axis=1)

    scale = np.median(distances(one["row"][strangers], other["row"][strangers])) or 1.0
    table = pd.DataFrame({"distance": distances(pairs["row_x"], pairs["row_y"]) / scale})
    table["years"] = (pairs["day_y"] - pairs["day_x"]).to_numpy() / DAYS_PER_YEAR
    by_gap = table.groupby(pd.cut(table["years"], GAP_EDGES_YEARS))
    bins = [rows for _, rows in by_gap if len(rows) >= FEWEST_PAIRS]
    if not bins:
        return None
    return {
        "years": as_json_list([rows["years"].median() for rows in bins]),
        "quartiles": as_json_list([rows["distance"].quantile([0.25, 0.5, 0.75]) for rows in bins]),
    }


def displacements(store: Store, encoder: Encoder | None, features: Features) -> dict[str, Any] | None:
    """Measures how far the forecast moves scans of 40 test patients, month by month (Emre et al., fig. 3)."""
    rows = store.scans.query("split == 'test'").drop_duplicates("patient_id").index[:TRAJECTORY_PATIENTS]
    if encoder is None or encoder.forecaster is None or not len(rows):
        return None
    days = 30.0 * np.arange(1, TRAJECTORY_MONTHS + 1)
    shortest, longest = encoder.gap_range_days
    days = days[(shortest <= days) & (days <= longest)]
    if len(days) < 2:
        return None
    start = np.repeat(features[rows], len(days), axis=0)
    lengths = np.linalg.norm(encoder.advance(start, np.tile(days, len(rows))) - start, axis=1)
    return {
        "months": as_json_list(days / 30),
        "lengths": as_json_list(lengths.reshape(len(rows), -1), decimals=6),
    }
