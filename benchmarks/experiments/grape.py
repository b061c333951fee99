"""Real eyes over time: can features put an eye's visits in order, or predict its progression? On GRAPE.

    python benchmarks/experiments/grape.py --data STORE --workdir DIR --json FILE

The store needs `eye`, `day`, `device` and the clinical columns below. Patients are dealt into folds. In each,
ME and TC are pretrained anew from DINOv2-S on the other folds' patients, and all probes are fitted on those.
The recorded figures are of a store of 112×112. One camera took most first visits, so the order of two visits
is also scored on the pairs from one camera.
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedGroupKFold
from time_features import forecasts

import octjax
from octjax import metrics
from octjax.data.pairs import LaterVisit
from octjax.evaluation.forecast_checks import VisitPairs
from octjax.statistics import estimate, patient_weights
from octjax.storage.store import fingerprint

START, PROGRESSED = "hf:facebook/dinov2-small", "prog_plr2"
CLINICAL = ["iop", "vf_mean_db", "age", "sex", "cct", "rnfl_mean"]
# Visits lie up to five years apart, and a photograph has no retina to bend.
CHANGES = {"pairs.min_gap_days": 30.0, "pairs.max_gap_days": 1_800.0, "views.size": (98, 98)}
CHANGES |= {"views.bend": 0.0, "views.aspect": (0.9, 1.1)}
METHODS = {"ME": {"pairs.rule": "same_eye"}, "TC": {"method": "tc"}}
PENALTIES = {"C": np.geomspace(1e-4, 10, 6)}


def as_features(columns: pd.DataFrame, train: np.ndarray) -> np.ndarray:
    numbers = pd.get_dummies(columns).astype(float)
    return numbers.fillna(numbers[train].mean()).to_numpy()


def probe(
    x: np.ndarray, y: np.ndarray, patients: np.ndarray, tested: np.ndarray, **options: bool
) -> np.ndarray:
    """Returns a logistic regression's scores of `tested`. Its penalty is chosen in folds of its patients."""
    search = GridSearchCV(
        LogisticRegression(max_iter=1_000, **options), PENALTIES, scoring="neg_log_loss", cv=GroupKFold(4)
    )
    return search.fit(x, y, groups=patients).decision_function(tested)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE")
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    store = octjax.open_store(args.data)
    scans, patients = store.scans, store.scans["patient_id"].factorize()[0]
    pairs, progressed = VisitPairs.find(scans, LaterVisit(1, math.inf)), scans[PROGRESSED].to_numpy(float)
    firsts = pairs.starts[~np.isnan(progressed[pairs.starts])]
    splitter = StratifiedGroupKFold(args.folds, shuffle=True, random_state=0)
    start, fold_of = octjax.load_encoder(START).embed(store.images), np.zeros(len(scans), int)
    order, risks, checks = {}, {}, []

    for fold, (_, held) in enumerate(splitter.split(scans, progressed == 1, scans["group_id"])):
        fold_of[held], train = fold, ~np.isin(np.arange(len(scans)), held)
        split = scans.assign(split=np.where(train, "train", "test"))
        # With its own fingerprint, a run of other folds in the workdir is refused and not reused.
        own = replace(store, scans=split, recorded=replace(store.recorded, fingerprint=fingerprint(split)))
        features = {
            "device": as_features(scans[["device"]], train),
            "clinical": as_features(scans[CLINICAL], train),
        }
        features["DINOv2-S"] = start
        for name, method in METHODS.items():
            run = octjax.pretrain(
                octjax.load_config("adapt:small", CHANGES | method), own, args.workdir / f"{name}-{fold}"
            )
            features[name] = (encoder := octjax.load_encoder(run)).embed(store.images)
            checks += [forecasts(encoder, own, "test")] if encoder.forecaster else []
        for name, x in features.items():
            x = (x - x[train].mean(axis=0)) / (x[train].std(axis=0) + 1e-6)
            change, learn = x[pairs.later] - x[pairs.first], train[pairs.first]
            both = np.vstack([change[learn], -change[learn]]), np.repeat([1, 0], learn.sum())
            scores = probe(
                *both, np.tile(patients[pairs.first[learn]], 2), change[~learn], fit_intercept=False
            )
            order.setdefault(name, np.zeros(len(change)))[~learn] = (
                np.sign(scores) + 1
            ) / 2  # a tie counts half
            known, asked = firsts[train[firsts]], firsts[~train[firsts]]
            risks.setdefault(name, np.zeros(len(x)))[asked] = probe(
                x[known], progressed[known], patients[known], x[asked]
            )

    weights, device = patient_weights(patients, 2_000, 0), scans["device"].to_numpy()
    subsets = {"order": slice(None), "order_with_one_camera": device[pairs.first] == device[pairs.later]}
    draws = {
        question: {
            name: x[rows] @ weights[pairs.first[rows]] / weights[pairs.first[rows]].sum(axis=0)
            for name, x in order.items()
        }
        for question, rows in subsets.items()
    }
    by_fold = [firsts[fold_of[firsts] == fold] for fold in range(args.folds)]
    draws["progression"] = {
        name: np.mean(
            [metrics.auroc(progressed[rows] == 1, x[rows], weights[rows]) for rows in by_fold], axis=0
        )
        for name, x in risks.items()
    }
    rows = [
        {
            "question": question,
            "features": name,
            "minus": other,
            **estimate(x - found.get(other, 0))._asdict(),
        }
        for question, found in draws.items()
        for name, x in found.items()
        for other in ("", "device", "clinical", "DINOv2-S")
        if other != name and (not other or name not in ("device", "clinical"))
    ]
    counts = {"pairs": len(pairs.first), "pairs_with_one_camera": int(subsets["order_with_one_camera"].sum())}
    counts |= {"eyes": len(firsts), "progressing_eyes": int(progressed[firsts].sum()), "folds": args.folds}
    print(counts, (table := pd.DataFrame(rows).round(4)).to_string(index=False), checks, sep="\n")
    if args.json:
        found = counts | {"scores": table.to_dict("records"), "tc_by_fold": checks}
        args.json.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main()
