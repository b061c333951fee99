"""Sets the scans that `select` chooses against random ones, and `audit` against cleanlab, on real scans.

    python benchmarks/experiments/few_labels.py --data STORE --other STORE --encoder RUN --split test

The stores are OCTDL's and Kermany's, either way round, and the encoder is adapted on the first. Each draw
labels one scan of so many training patients, and of half as many random validation patients. `evaluate` fits
its own head with its defaults, for the classes and for disease against normal. Its threshold for disease is
also tested at the other hospital. `in two steps` labels 30, and lets those steer the other 70.

A small cohort's head learns from the validation labels too, so `apart` forbids that. `plain` has
neither self-training nor balanced decisions.
With `--split val`, which is for choosing settings, no test patient is used.

For the audit, 5% of all labels become another class. Each system names as many scans as were changed.
cleanlab ranks out-of-fold probabilities, by the same groups, at the best of three penalties for it.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

import octjax
from octjax.errors import OctjaxWarning
from octjax.evaluation.labelling import at_random, directions
from octjax.inference.feature_cache import FeatureCache
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, OUTSIDE

NORMAL = ["NO", "NORMAL"]
HEADS: dict[str, dict[str, Any]] = {
    "default": {},
    "apart": {"small_cohort": 0},
    "plain": {"self_training": False, "balanced_decisions": False},
}
SCORES = {
    "auroc": (INSIDE, "label", "auroc"),
    "balanced_accuracy": (INSIDE, "label", "balanced_accuracy"),
    "threshold_at_home": (INSIDE, "disease", "balanced_accuracy"),
    "threshold_elsewhere": (OUTSIDE, "disease", "balanced_accuracy"),
    "sensitivity_elsewhere": (OUTSIDE, "disease", "sensitivity"),
    "specificity_elsewhere": (OUTSIDE, "disease", "specificity"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE")
    parser.add_argument("--other", required=True, metavar="STORE")
    parser.add_argument("--encoder", required=True)
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", OctjaxWarning)
    stores, encoder = (
        list(map(octjax.open_store, [arguments.data, arguments.other])),
        octjax.load_encoder(arguments.encoder),
    )
    features, draws = [FeatureCache(one, None).plain(encoder) for one in stores], range(arguments.draws)
    with tempfile.TemporaryDirectory() as folder:
        paths = np.concatenate([one.scans["path"].to_numpy(str) for one in stores])
        np.savez(file := Path(folder) / "features.npz", features=np.vstack(features), path=paths)
        rows = [
            {"labels": labels, "way": way, "head": head, "draw": n} | scores(home, away, file, HEADS[head], n)
            for n in draws
            for labels, way, home, away in labellings(stores[0], stores[1], encoder, arguments.split, n)
            for head in arguments.heads
        ]
    by_draw = pd.DataFrame(rows).set_index("draw").groupby(["head", "labels", "way"])
    means = by_draw.mean().assign(thresholds=by_draw["threshold_elsewhere"].count())
    means = means.join(by_draw.std()[["auroc", "balanced_accuracy", "threshold_elsewhere"]].add_prefix("sd_"))
    found = pd.DataFrame(
        [audits(stores[0], encoder, directions(features[0]), arguments.split, n) for n in draws]
    )
    print((means := means.round(3).reset_index()).to_string(index=False), found.mean().to_string(), sep="\n")
    report = {"split": arguments.split, "select": means.to_dict("records"), "audit": found.to_dict("list")}
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def rows_of(command: Any, store: Store, encoder: Any, values: Any, **options: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder, patch("octjax.reporting.sheets.MOST_SHOWN", 0):
        sheet = command(
            encoder, replace(store, scans=store.scans.assign(label=values)), Path(folder) / "out", **options
        )
    return pd.Index(store.scans["path"]).get_indexer(sheet["path"])


def labellings(store: Store, other: Store, encoder: Any, split: str, seed: int) -> Iterator[Any]:
    """Yields the number of labels, the way that they were found, and the two stores with only those."""
    scans, groups = store.scans, pd.factorize(store.scans["group_id"])[0]
    if split == "val":  # A fifth of the training patients stand in for val, and val for test.
        splits = scans["split"].map({"train": "train", "val": "test", "test": "unused"})
        scans = scans.assign(split=splits.mask(splits.eq("train") & (groups % 5 == seed % 5), "val"))
    store, tested = replace(store, scans=scans), np.flatnonzero(scans["split"] == "test")
    other = with_labels(other, np.flatnonzero(other.scans["split"] == split))

    def draw(name: str, count: int) -> np.ndarray:
        pool = np.flatnonzero(scans["split"] == name)
        return pool[at_random(groups[pool], count, seed)]

    def select(count: int, known: Any = ()) -> np.ndarray:
        values = scans["label"].where(scans.index.isin(known))
        return rows_of(octjax.select, store, encoder, values, count=count, random=0, seed=seed)

    ways = [("random", draw("train", 30)), ("random", draw("train", 100)), ("chosen", first := select(30))]
    for way, rows in *ways, ("chosen", select(100)), ("in two steps", np.r_[first, select(70, first)]):
        labelled = with_labels(store, np.r_[rows, draw("val", len(rows) // 2), tested])
        if way != "random":
            labelled.scans.loc[rows, "purpose"] = "train"  # as the sheet marks them
        yield len(rows), way, labelled, other


def with_labels(store: Store, rows: np.ndarray) -> Store:
    label = store.scans["label"].where(store.scans.index.isin(rows))
    disease = label.map(lambda name: "no" if name in NORMAL else "yes", "ignore")
    return replace(store, scans=store.scans.assign(label=label, disease=disease))


def scores(store: Store, other: Store, features: Path, probe: dict[str, Any], seed: int) -> dict[str, float]:
    config, tables = octjax.load_config("label_efficiency:small"), []
    config.update(resamples=2, seed=seed, shared_ids="different")
    config.subsets.update(sizes=(), seeds=1)
    config.probes.standard.update(probe)
    normal = store.scans.query("split != 'test' and disease == 'no'")["group_id"].nunique()
    # One normal scan cannot both train and validate, so `evaluate` refuses such a draw.
    for label, outside in [("label", None), ("disease", other)][: 1 + (normal > 1)]:
        with tempfile.TemporaryDirectory() as folder, patch("octjax.commands.evaluate.write_report"):
            given = {"encoders": {"adapted": features}, "label": label, "test_store": outside}
            run = octjax.evaluate(config, store, Path(folder) / "run", **given)
            tables.append(pd.read_csv(run.path / "results.csv"))
    values = pd.concat(tables).set_index(["cohort", "task", "metric"])["value"]
    return {name: values.get(key, np.nan) for name, key in SCORES.items()}


def audits(store: Store, encoder: Any, features: np.ndarray, split: str, seed: int) -> dict[str, int]:
    rows = np.flatnonzero(store.scans["split"].ne("test") | (split == "test"))
    rng, (classes, names) = np.random.default_rng(seed), pd.factorize(store.scans["label"][rows])
    wrong = rng.choice(len(classes), len(classes) // 20, replace=False)
    classes[wrong] = (classes[wrong] + rng.integers(1, len(names), len(wrong))) % len(names)

    def found(order: np.ndarray) -> int:
        return int(np.isin(order[: len(wrong)], rows[wrong]).sum())

    def by_cleanlab(lighter: float) -> int:
        how = {"groups": store.scans["group_id"][rows], "cv": GroupKFold(5), "method": "predict_proba"}
        chances = cross_val_predict(
            LogisticRegression(max_iter=500), features[rows] * lighter**0.5, classes, **how
        )
        return found(rows[get_label_quality_scores(classes, chances).argsort()])

    ours = found(
        rows_of(octjax.audit, store, encoder, pd.Series(names[classes], rows), label="label", seed=seed)
    )
    return {"planted": len(wrong), "octjax": ours, "cleanlab": max(map(by_cleanlab, (0.1, 1, 10)))}


if __name__ == "__main__":
    main()
