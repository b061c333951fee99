"""The numbers behind the report's figures of features and time. They name no patient."""

from typing import Any

import numpy as np
import pandas as pd

from octjax.common.drawing import as_json_list
from octjax.inference.encoder import Encoder
from octjax.storage.roles import DAYS_PER_YEAR
from octjax.storage.store import Store
from octjax.training.tasks.predictor import Features

GAP_EDGES_YEARS = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, np.inf)
FEWEST_PAIRS = 5
TRAJECTORY_PATIENTS, TRAJECTORY_MONTHS = 40, 9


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


def displacements(store: Store, encoder: Encoder, features: Features) -> dict[str, Any] | None:
    """Measures how far the forecast moves scans of 40 test patients, month by month (Emre et al., fig. 3)."""
    rows = store.scans.query("split == 'test'").drop_duplicates("patient_id").index[:TRAJECTORY_PATIENTS]
    if encoder.forecaster is None or not len(rows):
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
