"""Do a run's features follow time? Measures it on one split of a longitudinal store.

    python benchmarks/time_features.py --data STORE --encoder NAME=RUN... --json FILE

For every encoder: Spearman's correlation of feature distance with the gap, over all pairs of visits of an
eye. For those that can `advance`, on pairs within the trained range of gaps: the forecast's mean squared
error as a ratio to that of the unmoved feature, beside two controls, and how often the displacement grows.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import octjax
from octjax.data.pairs import MIN_GAP_DAYS, LaterVisit
from octjax.data.partners import PartnerIndex
from octjax.encoders.encoder import Encoder

SIX_MONTHS_DAYS = 180
RESAMPLES = 2_000
SHUFFLES = 20


def visit_pairs(scans: pd.DataFrame, split: str, rule: LaterVisit) -> pd.DataFrame:
    first, later = PartnerIndex(scans, rule).partners(np.arange(len(scans)))
    pairs = scans.loc[first, ["patient_id", "eye", "split"]].assign(first=first, later=later)
    pairs["gap_days"] = scans["day"].to_numpy()[later] - scans["day"].to_numpy()[first]
    return pairs[pairs["split"] == split].reset_index(drop=True)


def ratio(errors: np.ndarray, baseline: np.ndarray, patients: pd.Series) -> dict[str, float]:
    """The ratio of two total errors, with a 95% interval from resampling patients."""
    sums = (
        pd.DataFrame({"errors": errors, "baseline": baseline}).groupby(patients.to_numpy()).sum().to_numpy()
    )
    resampled = sums[np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))].sum(axis=1)
    low, high = np.percentile(resampled[:, 0] / resampled[:, 1], [2.5, 97.5])
    return {"ratio": float(errors.sum() / baseline.sum()), "low": float(low), "high": float(high)}


def distance_against_gap(features: np.ndarray, scans: pd.DataFrame, split: str) -> dict[str, float]:
    pairs = visit_pairs(scans, split, LaterVisit(MIN_GAP_DAYS, math.inf))
    distance = np.linalg.norm(features[pairs["later"]] - features[pairs["first"]], axis=1)
    # Over all pairs, eyes that differ more could also be the ones followed for longer; within eyes, not.
    by_eye = [
        spearmanr(eye["gap_days"], distance[eye.index]).statistic
        for _, eye in pairs.groupby(["patient_id", "eye"])
        if eye["gap_days"].nunique() >= 3
    ]
    return {
        "pairs": len(pairs),
        "spearman": spearmanr(pairs["gap_days"], distance).statistic,
        "mean_spearman_within_eyes": float(np.mean(by_eye)),
    }


def forecasts(encoder: Encoder, features: np.ndarray, scans: pd.DataFrame, split: str) -> dict[str, object]:
    rule = LaterVisit(*encoder.gap_range_days)
    pairs = visit_pairs(scans, split, rule)
    first, later, gaps = features[pairs["first"]], features[pairs["later"]], pairs["gap_days"].to_numpy()

    def error(forecast: np.ndarray) -> np.ndarray:
        return np.square(forecast - later).mean(axis=1)

    # The control knows nothing of time: it shrinks towards the mean, as far as is best on training pairs.
    training = visit_pairs(scans, "train", rule).query(f"gap_days >= {SIX_MONTHS_DAYS}")
    mean = features[training["first"]].mean(axis=0)
    x, y = features[training["first"]] - mean, features[training["later"]] - mean
    shrunk = error(mean + (x * y).sum() / (x * x).sum() * (first - mean))

    rng = np.random.default_rng(0)
    advanced, unmoved = error(encoder.advance(first, gaps)), error(first)
    shuffled = np.mean(
        [error(encoder.advance(first, rng.permutation(gaps))) for _ in range(SHUFFLES)], axis=0
    )

    # Each eye's first scan, moved on month by month.
    start = features[scans[scans["split"] == split].groupby(["patient_id", "eye"])["day"].idxmin()]
    months = np.linspace(rule.min_gap_days, rule.max_gap_days, 12)
    norms = np.stack(
        [np.linalg.norm(encoder.advance(start, days) - start, axis=1) for days in months], axis=1
    )

    long, patients = gaps >= SIX_MONTHS_DAYS, pairs["patient_id"]
    return {
        "pairs": len(pairs),
        "pairs_of_six_months_or_more": int(long.sum()),
        "advanced_over_unmoved": ratio(advanced[long], unmoved[long], patients[long]),
        "shrunk_over_unmoved": ratio(shrunk[long], unmoved[long], patients[long]),
        "true_over_shuffled_gaps": ratio(advanced, shuffled, patients),
        "eyes": len(start),
        "eyes_where_norm_correlates_with_gap": np.mean(
            [spearmanr(months, eye).statistic > 0 for eye in norms]
        ),
        "eyes_where_norm_grows_every_month": (np.diff(norms, axis=1) > 0).all(axis=1).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE")
    parser.add_argument("--encoder", required=True, action="append", metavar="NAME=RUN")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    store = octjax.open_store(args.data)
    results = {"simulated": store.simulated, "split": args.split, "encoders": {}}
    for name, _, source in (text.partition("=") for text in args.encoder):
        encoder = octjax.load_encoder(source)
        features = encoder.embed(store.images)
        measured = {"distance": distance_against_gap(features, store.scans, args.split)}
        if encoder.forecaster:
            measured["forecast"] = forecasts(encoder, features, store.scans, args.split)
        results["encoders"][name] = measured
    print(text := json.dumps(results, indent=2))
    if args.json:
        args.json.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
