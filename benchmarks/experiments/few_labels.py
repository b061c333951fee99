"""Sets the scans that `select` chooses against random ones, and `audit` against cleanlab, on real scans.

    python benchmarks/experiments/few_labels.py --data STORE --encoder RUN --split test --json FILE

Labels are the column `label`, one scan for each training patient. A probe is scikit-learn's logistic
regression with balanced classes. `in two steps` labels 30, and lets those steer the rest.

For the audit, 5% of all labels become another class. Each system names as many scans as were changed.
cleanlab ranks out-of-fold probabilities, by the same groups, at the best of three penalties for it.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

import octjax
from octjax.evaluation.labelling import at_random, directions
from octjax.inference.feature_cache import FeatureCache
from octjax.storage.store import Store

DRAWS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE")
    parser.add_argument("--encoder", required=True)
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    store, encoder = octjax.open_store(arguments.data), octjax.load_encoder(arguments.encoder)
    features = directions(FeatureCache(store, None).plain(encoder))
    chosen = pd.DataFrame(
        [x for n in range(DRAWS) for x in choices(store, encoder, features, arguments.split, n)]
    )
    found = pd.DataFrame([audits(store, encoder, features, n) for n in range(DRAWS)])
    means = chosen.groupby(["labels", "way"]).mean().round(3).reset_index()
    print(means.to_string(index=False), found.mean().to_string(), sep="\n")
    report = {"split": arguments.split, "select": means.to_dict("records"), "audit": found.to_dict("list")}
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def rows_of(command: Any, store: Store, encoder: Any, values: Any, **options: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        sheet = command(
            encoder, replace(store, scans=store.scans.assign(label=values)), Path(folder) / "out", **options
        )
    return pd.Index(store.scans["path"]).get_indexer(sheet["path"])


def choices(store: Store, encoder: Any, features: np.ndarray, split: str, seed: int) -> list[dict[str, Any]]:
    scans, truth = store.scans, store.scans["label"].to_numpy(str)
    train, tested = (np.flatnonzero(scans["split"] == name) for name in ("train", split))

    def select(count: int, known: Any = ()) -> np.ndarray:
        values = scans["label"].where(scans.index.isin(known))
        return rows_of(octjax.select, store, encoder, values, count=count, random=0, seed=seed)

    def score(rows: np.ndarray) -> dict[str, float]:
        probe = LogisticRegression(class_weight="balanced", max_iter=500).fit(features[rows], truth[rows])
        chances = pd.DataFrame(probe.predict_proba(features[tested]), columns=probe.classes_)
        chances = chances.reindex(columns=np.unique(truth[tested]), fill_value=0)
        return {
            "auroc": np.mean([roc_auc_score(truth[tested] == name, x) for name, x in chances.items()]),
            "balanced_accuracy": balanced_accuracy_score(truth[tested], probe.predict(features[tested])),
        }

    drawn, first = train[at_random(pd.factorize(scans["patient_id"][train])[0], 100, seed)], select(30)
    ways = [("random", drawn[:30]), ("random", drawn), ("chosen", first), ("chosen", select(100))]
    ways.append(("in two steps", np.r_[first, select(70, first)]))
    return [{"labels": len(rows), "way": way} | score(rows) for way, rows in ways]


def audits(store: Store, encoder: Any, features: np.ndarray, seed: int) -> dict[str, int]:
    rng, (classes, names) = np.random.default_rng(seed), pd.factorize(store.scans["label"])
    wrong = rng.choice(len(classes), len(classes) // 20, replace=False)
    classes[wrong] = (classes[wrong] + rng.integers(1, len(names), len(wrong))) % len(names)

    def found(order: np.ndarray) -> int:
        return int(np.isin(order[: len(wrong)], wrong).sum())

    def by_cleanlab(lighter: float) -> int:
        how = {"groups": store.scans["group_id"], "cv": GroupKFold(5), "method": "predict_proba"}
        chances = cross_val_predict(LogisticRegression(max_iter=500), features * lighter**0.5, classes, **how)
        return found(get_label_quality_scores(classes, chances).argsort())

    ours = found(rows_of(octjax.audit, store, encoder, names[classes], label="label", seed=seed))
    return {"planted": len(wrong), "octjax": ours, "cleanlab": max(map(by_cleanlab, (0.1, 1, 10)))}


if __name__ == "__main__":
    main()
