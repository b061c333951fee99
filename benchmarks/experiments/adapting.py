"""What does adapting add? Linear probes on OCTDL, and on another hospital's scans, by number of labels.

    python benchmarks/experiments/adapting.py --octdl STORE --kermany STORE --workdir DIR --json FILE

Pretrains on the training patients with each seed, and scores each encoder's features with scikit-learn's
logistic regression, so that the result does not rest on octjax's own probes. Intervals resample the test
patients and the seeds, alike for all encoders, so differences are paired. Tune with `--split val` only.

Both stores are prepared at 208×256. OCTDL's manifest has `path`, `patient_id`, `label`, and a `group_id` that
joins patients with nearly identical scans. It records no eyes or dates, so scans pair within a patient. No
test scan has an artery occlusion, so the mean is over six classes. Kermany's classes are confounded with its
column `source`, so the carried probe is tested only within `v3_test`. The recorded figures had --full.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import octjax
from octjax.inference.encoder import Encoder
from octjax.metrics import auroc
from octjax.runtime import cpu
from octjax.statistics import estimate, mean_over_repeats, patient_weights
from octjax.storage.store import Store
from octjax.training.tasks.subsets import stratified_order

DRAWS, RESAMPLES = 5, 2_000
START, ADAPTED, NO_PAIRS, ON_KERMANY = "DINOv2-S", "Adapted", "Adapted without pairs", "Adapted on Kermany"
DOWNLOADS = {"ImageNet ResNet-18": "hf:timm/resnet18.a1_in1k", START: "hf:facebook/dinov2-small"}
FULL = {"batch_size": 24, "readout.viewed": 1.0, "readout.largest_size": None}
"""The full recipe of `benchmarks/main_job.py`."""
RUNS = {
    "Untrained": ["simclr:small", "--config.steps=0"],
    "From scratch": ["simclr_me:small", "--config.pairs.rule=same_patient"],
    ADAPTED: ["adapt:small"],
    NO_PAIRS: ["adapt:small", "--config.pairs.rule=same_scan"],
    ON_KERMANY: ["adapt:small"],
}
DIFFERENCES = (ADAPTED, START), (ADAPTED, NO_PAIRS), (ON_KERMANY, START)


class Question(NamedTuple):
    """A probe is fitted to `labels` scans of `source`, or all for None, and tested on `target`."""

    source: str
    target: str
    classes: bool  # every class against the rest, and not disease against normal
    labels: int | None


QUESTIONS = {
    **{f"disease, {n or 'all'}": Question("octdl", "octdl", False, n) for n in (30, 100, None)},
    **{f"classes, {n or 'all'}": Question("octdl", "octdl", True, n) for n in (30, 100, None)},
    "carried to Kermany, 100": Question("octdl", "kermany", False, 100),
    "Kermany's classes, 30": Question("kermany", "kermany", True, 30),
}


@dataclass(frozen=True)
class Features:
    """Embeds each scan when it is first asked for, and keeps its features in the folder."""

    encoder: Encoder
    folder: Path

    def __call__(self, store: Store, rows: np.ndarray) -> np.ndarray:
        path = self.folder / f"{self.encoder.fingerprint}-{store.fingerprint}.npy"
        shape = len(store), self.encoder.feature_count
        features = np.load(path) if path.exists() else np.full(shape, np.nan, np.float32)
        if len(new := rows[np.isnan(features[rows, 0])]):
            features[new] = self.encoder.embed_rows(store.images, new)
            np.save(path, features)
        return features[rows]


@cache
def features_of(source: str | Path, folder: Path) -> Features:
    return Features(octjax.load_encoder(source), folder)


def pretrained(name: str, seed: int, store: Store, workdir: Path, full: bool) -> Path:
    run = workdir / f"{name.lower().replace(' ', '_')}_{seed}"
    flags = ["--data", store.path, "--workdir", run, f"--config.seed={seed}", "--config", *RUNS[name]]
    flags += [f"--config.{key}={value}" for key, value in FULL.items() if full and "adapt:small" in flags]
    subprocess.run([sys.executable, "-m", "octjax", "pretrain", *flags], check=True, stdout=sys.stderr)
    return run


def classes_of(scans: pd.DataFrame, question: Question) -> np.ndarray:
    labels = scans["label"].to_numpy(str)
    return labels if question.classes else np.where(np.isin(labels, ["NO", "NORMAL"]), "normal", "disease")


def score(
    question: Question, features: Features, stores: dict[str, Store], split: str, seed: int
) -> np.ndarray:
    """Returns the draws of the AUROC, as a mean over classes and over sets of labelled scans."""
    source, target = stores[question.source], stores[question.target]
    pool = np.flatnonzero(source.scans["split"] == "train")
    tested = np.flatnonzero(target.scans["split"] == split)
    if question.source != question.target:  # elsewhere in that set, a scan's source gives its label away
        tested = tested[target.scans["source"].iloc[tested] == "v3_test"]
    known, truth = classes_of(source.scans, question), classes_of(target.scans, question)[tested]
    weights = patient_weights(target.scans["patient_id"].to_numpy(str)[tested], RESAMPLES, seed=0)
    scores = []
    for draw in range(DRAWS if question.labels else 1):
        rng = np.random.default_rng([seed, draw])
        rows = stratified_order(pool, pd.factorize(known[pool])[0], rng)[: question.labels]
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5_000))
        risks = probe.fit(features(source, rows), known[rows]).predict_proba(features(target, tested))
        columns = dict(zip(probe.classes_, risks.T, strict=True))
        scores += [auroc(truth == name, columns[name], weights) for name in np.unique(truth)]
    return np.nanmean(scores, axis=0)


def measure(name: str, stores: dict[str, Store], args: argparse.Namespace) -> dict[str, np.ndarray]:
    """Returns each question's draws, with a row for each seed."""
    home = "kermany" if name == ON_KERMANY else "octdl"
    questions = {key: one for key, one in QUESTIONS.items() if name != ON_KERMANY or one.source == home}
    by_seed: dict[str, list[np.ndarray]] = {key: [] for key in questions}
    for seed in range(args.side_seeds if name in (NO_PAIRS, ON_KERMANY) else args.seeds):
        source = DOWNLOADS.get(name) or pretrained(name, seed, stores[home], args.workdir, args.full)
        for key, question in questions.items():
            by_seed[key].append(score(question, features_of(source, args.workdir), stores, args.split, seed))
    return {key: np.array(draws) for key, draws in by_seed.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--octdl", required=True, metavar="STORE")
    parser.add_argument("--kermany", required=True, metavar="STORE")
    parser.add_argument("--workdir", required=True, type=Path, help="runs and features found here are reused")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--seeds", default=3, type=int)
    parser.add_argument("--side-seeds", default=1, type=int, help=f"of {NO_PAIRS!r} and {ON_KERMANY!r}")
    parser.add_argument("--encoders", nargs="+", default=[*DOWNLOADS, *RUNS], choices=[*DOWNLOADS, *RUNS])
    parser.add_argument("--full", action="store_true", help="adapt with the full recipe of main_job.py")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    cpu.set_up()
    args.workdir.mkdir(parents=True, exist_ok=True)
    stores = {name: octjax.open_store(getattr(args, name)) for name in ("octdl", "kermany")}

    draws = {name: measure(name, stores, args) for name in args.encoders}
    for one, other in DIFFERENCES:
        if one in draws and other in draws:
            seeds = min(len(by_seed) for name in (one, other) for by_seed in draws[name].values())
            draws[f"{one} - {other}"] = {
                key: by_seed[:seeds] - draws[other][key][:seeds] for key, by_seed in draws[one].items()
            }
    rows: list[dict[str, Any]] = [
        {"encoder": name, "question": key, **estimate(mean_over_repeats(by_seed, [0]))._asdict()}
        | {"by_seed": by_seed[:, 0].tolist()}
        for name, answers in draws.items()
        for key, by_seed in answers.items()
    ]
    for row in rows:
        print("{encoder:32} {question:24} {value:.3f} ({low:.3f} to {high:.3f})".format(**row))
    if args.json:
        args.json.write_text(json.dumps({"split": args.split, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
