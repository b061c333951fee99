"""Which pooling finds a lesion that only some of a unit's scans show? Real scans, in stacks and in real bags.

    python benchmarks/experiments/pooling.py --octdl STORE RUN --kermany STORE RUN --json FILE

Each STORE is as for `adapting.py`, and RUN is `adapt:small` on it. The patients whom that run never saw, the
store's `val` and `test`, are tested. Each draw deals the others into training and validation. With
`--split val`, which is for tuning, the tested patients are dealt from those others too.

A stack has twelve of OCTDL's scans, each of another patient. In half of the stacks, two scans at random
places show AMD, and the rest are normal. There are 80 stacks to train on, 40 to validate on and 200 to test.
They share the few scans of their split, so they get the range over the draws in place of an interval.
A bag is all the scans of a patient who has several. Its intervals resample the tested patients.

Heads are fitted, chosen and scored by the steps of `evaluate --config label_efficiency:small --unit patient`.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import octjax
from octjax.errors import OctjaxWarning
from octjax.evaluation.candidates import Candidates
from octjax.evaluation.probes.probe_training import Problem
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.probes.unit_probes import UnitProbes
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.test_sets import Fitted
from octjax.inference.feature_cache import FeatureCache
from octjax.runtime import cpu
from octjax.runtime.compilations import keep_compilations
from octjax.statistics import estimate
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE
from octjax.storage.task import Task
from octjax.targets.base import POOLINGS
from octjax.targets.kinds import resolve
from octjax.training.config.resuming import spec_for

SLICES, DISEASED, STACKS = 12, 2, {"train": 80, "val": 40, "test": 200}
NORMAL = {"octdl": "NO", "kermany": "NORMAL"}


def deal(scans: pd.DataFrame, split: str, rng: np.random.Generator) -> pd.DataFrame:
    """Returns the scans of one draw, with whole groups of patients in each split, and each scan's `row`."""
    groups = scans[scans["split"] == "train"].groupby("group_id")["label"].max()
    by_class = groups.sample(frac=1, random_state=rng).groupby(groups)
    place = (by_class.cumcount() + 0.5) / by_class.transform("size")
    ends = [0, 0.7, 1, 2] if split == "test" else [0, 0.4, 0.7, 1]
    splits = scans["group_id"].map(pd.cut(place, ends, labels=list(STACKS)).astype(str))
    splits = splits.fillna("test") if split == "test" else splits
    return scans.assign(split=splits, row=np.arange(len(scans))).dropna(subset="split")


def stacks(scans: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    rows = []
    for split, count in STACKS.items():
        own = scans[scans["split"] == split]
        pools = [own[own["label"] == name].groupby("group_id")["row"].agg(list) for name in ("NO", "AMD")]
        for number in range(count):
            lesions = pools[1].sample(DISEASED * (number % 2), random_state=rng)
            others = pools[0].drop(lesions.index, errors="ignore")
            eyes = [*lesions, *others.sample(SLICES - len(lesions), random_state=rng)]
            name, label = f"{split}-{number}", "AMD" if len(lesions) else "NO"
            stack = {"path": name, "patient_id": name, "group_id": name, "split": split, "label": label}
            chosen = rng.permutation([rng.choice(eye) for eye in eyes])
            rows += [stack | {"row": row, "frame": n, "slice": n} for n, row in enumerate(chosen)]
    return pd.DataFrame(rows).assign(eye=None, day=np.nan)


def bags(scans: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    return scans[scans["patient_id"].duplicated(keep=False)].reset_index(drop=True)


def scores(store: Store, label: str, features: dict[str, np.ndarray], spec: Any) -> Iterator[dict[str, Any]]:
    """Yields the draws of the tested units' AUROC for each encoder and pooling."""
    task, scoring = resolve(Task.parse(label), store), Scoring(spec.resamples, 0, "patient")
    protocol = Protocol.plan(label, task, {INSIDE: store}, spec.subsets, scoring, named=True)
    labels, subset, tested = protocol.labels, protocol.largest_subset, protocol.test_sets[INSIDE]
    problem = Problem(labels.targets[None], labels.target, subset.train, subset.validation)
    units, whole = UnitProbes(store, "patient"), tested.all_units
    for encoder, x in features.items():
        [options] = units.fit(x[None], [problem], POOLINGS, spec.probes[spec.probe], subset.train)
        for pooling in "auto", *POOLINGS:
            allowed = [option for option in options if pooling in ("auto", option[1].method)]
            head = units.best_head(allowed, labels, subset.validation, x.__getitem__, subset.labels, {})
            made = tested.predict([Fitted(head, lambda _, rows, x=x: x[rows])], tested.folds[0])[1]
            draws = labels.target.main_score(made.targets, made.outputs, whole.weights, made.patients)
            chosen = head.pooler and head.pooler.method
            yield {"encoder": encoder, "pooling": pooling, "chosen": chosen, "units": len(made.rows)} | {
                "draws": draws
            }


def summarise(table: pd.DataFrame, with_interval: bool) -> Iterator[dict[str, Any]]:
    """Yields each pooling's mean over the draws, and the default's lead over the better of mean and max."""
    draws = {name: np.stack(rows["draws"].tolist()) for name, rows in table.groupby("pooling", sort=False)}
    better = max("mean", "max", key=lambda name: draws[name][:, 0].mean())
    for name, values in (draws | {f"auto - {better}": draws["auto"] - draws[better]}).items():
        ends = {"value": values[:, 0].mean(), "low": values[:, 0].min(), "high": values[:, 0].max()}
        ends = estimate(values.mean(axis=0))._asdict() if with_interval else ends
        chosen = {"chosen": table["chosen"][table["pooling"] == name].tolist()} if name == "auto" else {}
        yield {"pooling": name, **ends, "by_draw": values[:, 0].round(4).tolist(), **chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in NORMAL:
        parser.add_argument(f"--{name}", required=True, nargs=2, metavar=("STORE", "RUN"))
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--draws", default=8, type=int)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    cpu.set_up()
    keep_compilations()
    warnings.simplefilter("ignore", OctjaxWarning)
    config = octjax.load_config("label_efficiency:small", {"subsets.sizes": (), "subsets.seeds": 1})
    spec, rows = spec_for(Path("no run"), config, "evaluate"), []

    for cohort, normal in NORMAL.items():
        store, run = octjax.open_store(getattr(args, cohort)[0]), getattr(args, cohort)[1]
        cache, encoders = FeatureCache(store, None), Candidates.load({"adapted": run}, {}, spec, False).frozen
        features = {one.name: cache.plain(one.encoder) for one in encoders if one.encoder}
        questions = {"stacks": (stacks, "label=AMD")} if cohort == "octdl" else {}
        questions |= {f"{cohort}, disease": (bags, f"label=:{normal}"), f"{cohort}, classes": (bags, "label")}
        for question, (build, label) in questions.items():
            found = []
            for draw in range(args.draws):
                rng = np.random.default_rng(draw)
                scans = build(deal(store.scans, args.split, rng), rng)
                drawn = {name: values[scans["row"]] for name, values in features.items()}
                found += scores(replace(store, scans=scans), label, drawn, spec)
            for encoder, table in pd.DataFrame(found).groupby("encoder", sort=False):
                about = {"question": question, "encoder": encoder, "units": int(table["units"].mean())}
                rows += [about | row for row in summarise(table, build is bags and args.split == "test")]
    for row in rows:
        print("{question:18} {encoder:14} {pooling:12} {value:.3f} ({low:.3f} to {high:.3f})".format(**row))
    if args.json:
        args.json.write_text(json.dumps({"split": args.split, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
