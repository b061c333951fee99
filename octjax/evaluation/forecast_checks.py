"""Three checks of whether a forecaster has learnt time, on visits of patients that it never saw."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd

from octjax.data.pairs import LaterVisit
from octjax.data.partners import PartnerIndex
from octjax.inference.encoder import Encoder
from octjax.storage.store import Store
from octjax.training.tasks.predictor import Features

logger = logging.getLogger(__name__)

MOST_SCANS, MOST_PAIRS, GAPS_TRIED = 2_000, 5_000, 12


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
