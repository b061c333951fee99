"""Do a run's features follow time? Measures it on one split of a longitudinal store.

    python benchmarks/experiments/time_features.py --data STORE --encoder NAME=RUN... --json FILE

For every encoder: Spearman's correlation of feature distance with the gap, over all pairs of visits of an
eye. For those that can `advance`: the three checks that TC logs, with intervals over patients.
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
from octjax.evaluation.forecast_checks import VisitPairs, grows
from octjax.inference.encoder import Encoder
from octjax.statistics import estimate, patient_weights
from octjax.storage.store import Store

RESAMPLES, SHUFFLES = 2_000, 10


def embedded(encoder: Encoder, store: Store, split: str) -> tuple[pd.DataFrame, np.ndarray]:
    rows = np.flatnonzero(store.scans["split"] == split)
    return store.scans.iloc[rows].reset_index(drop=True), encoder.embed_rows(store.images, rows)


def distance_against_gap(encoder: Encoder, store: Store, split: str) -> dict[str, float]:
    scans, features = embedded(encoder, store, split)
    pairs = VisitPairs.find(scans, LaterVisit(MIN_GAP_DAYS, math.inf))
    distance = np.linalg.norm(features[pairs.later] - features[pairs.first], axis=1)
    table = scans.loc[pairs.first, ["patient_id", "eye"]].assign(gap=pairs.gap_days, distance=distance)
    # Over all pairs, eyes that differ more could also be the ones followed for longer; within eyes, not.
    eyes = [eye for _, eye in table.groupby(["patient_id", "eye"]) if eye["gap"].nunique() >= 3]
    return {
        "pairs": len(table),
        "spearman": spearmanr(table["gap"], distance).statistic,
        "mean_spearman_within_eyes": np.mean(
            [spearmanr(eye["gap"], eye["distance"]).statistic for eye in eyes]
        ),
    }


def forecasts(encoder: Encoder, store: Store, split: str) -> dict[str, object]:
    scans, features = embedded(encoder, store, split)
    pairs = VisitPairs.find(scans, LaterVisit(*encoder.gap_range_days))
    errors, lengths = pairs.errors(encoder, features, SHUFFLES), pairs.lengths(encoder, features)
    totals = errors.groupby(scans["patient_id"].to_numpy()[pairs.first]).sum()
    resampled = totals.T @ patient_weights(totals.index.to_numpy(), RESAMPLES, 0)

    def over(control: str) -> dict[str, float]:
        return estimate((resampled.loc["forecast"] / resampled.loc[control]).to_numpy())._asdict()

    return {
        "pairs": len(errors),
        "forecast_over_unmoved": over("unmoved"),
        "true_over_shuffled_gaps": over("shuffled"),
        "eyes": len(lengths),
        "eyes_where_displacement_grows": float(grows(lengths).mean()),
        "eyes_where_it_grows_every_month": float((np.diff(lengths, axis=1) > 0).all(axis=1).mean()),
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
        measured = {"distance": distance_against_gap(encoder, store, args.split)}
        if encoder.forecaster:
            measured["forecast"] = forecasts(encoder, store, args.split)
        results["encoders"][name] = measured
    print(text := json.dumps(results, indent=2))
    if args.json:
        args.json.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
