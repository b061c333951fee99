"""Does pretraining learn? Normal against disease on OCTDL, from 100 labels.

    python benchmarks/experiments/learns.py --data STORE --workdir DIR --json FILE

Trains each `:small` config of Holland's methods, and scores it beside the same encoder before its first step.
The probe is scikit-learn's, so that the result does not rest on octjax's own. Tune with `--split val` only.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import octjax
from octjax.storage.store import Store

LABELS = 100
DRAWS = 5
RUNS = {
    "untrained": ["simclr:small", "--config.steps=0"],  # all four start from these weights
    "simclr": ["simclr:small"],
    "byol": ["byol:small"],
    "simclr_me": ["simclr_me:small", "--config.pairs.rule=same_patient"],
    "byol_me": ["byol_me:small", "--config.pairs.rule=same_patient"],
}


def probe(run: Path, store: Store, split: str) -> list[float]:
    """The AUROC on `split` for each stratified draw of training labels."""
    features = octjax.load_encoder(run).embed(store.images)
    diseased = (store.scans["label"] != "NO").to_numpy()
    train, held_out = (np.flatnonzero(store.scans["split"] == name) for name in ("train", split))
    scores = []
    for draw in range(DRAWS):
        rows, _ = train_test_split(train, train_size=LABELS, stratify=diseased[train], random_state=draw)
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5_000))
        model.fit(features[rows], diseased[rows])
        scores.append(roc_auc_score(diseased[held_out], model.decision_function(features[held_out])))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE")
    parser.add_argument("--workdir", required=True, type=Path, help="runs found here are reused, untimed")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    store, rows = octjax.open_store(args.data), []
    for name, config in RUNS.items():
        run, started = args.workdir / name, time.perf_counter()
        fresh = not run.exists()
        flags = ["--data", args.data, "--workdir", run, "--config", *config]
        subprocess.run([sys.executable, "-m", "octjax", "pretrain", *flags], check=True, stdout=sys.stderr)
        seconds = round(time.perf_counter() - started) if fresh else None
        draws = probe(run, store, args.split)
        rows.append({"encoder": name, "auroc": np.mean(draws), "draws": draws, "pretrain_seconds": seconds})
        print(f"{name:10} AUROC {np.mean(draws):.3f}, gain {np.mean(draws) - rows[0]['auroc']:+.3f}")

    if args.json:
        held_out = store.scans[store.scans["split"] == args.split]
        setting = {
            "split": args.split,
            "scans": len(held_out),
            "patients": held_out["patient_id"].nunique(),
            "normal_patients": held_out.query("label == 'NO'")["patient_id"].nunique(),
            "device": jax.devices()[0].device_kind,
            "cores": os.cpu_count(),
            "jax": jax.__version__,
        }
        args.json.write_text(json.dumps({**setting, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
