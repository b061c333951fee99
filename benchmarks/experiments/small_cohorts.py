"""Sets small cohorts' models against scikit-learn's on the same folds, and adds noise to the clinical ones.

    python benchmarks/experiments/small_cohorts.py --grape STORE --workdir DIR --json FILE

One cohort is GRAPE, in a store of 112×112, and the other is the first visits of 120 simulated patients. The
image is DINOv2-S's features. `evaluate` deals five folds three times, and each score is a mean over the
deals: of R², or of the folds' AUROCs. `noise` is the clinical model with normal noise for an image, and
`split` is the fit with a validation split in place of inner folds. `noise on one split` is how far twenty
such images each move the clinical model's score on the store's own test patients.

scikit-learn's RidgeCV and LogisticRegressionCV take standardised inputs, and are fitted in two ways: with
their own inner folds and score, and with folds of patients and the likelihood. Settings were chosen on
`--seed 1`, except that a mark of blanks became optional after a first run on GRAPE.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import octjax
from octjax.storage.store import Store

ENCODER, FOLDS, DEALS, NOISES, PATIENTS = "112x112:hf:facebook/dinov2-small", 5, 3, 3, 120
GRAPE = (
    ["vf_mean_db", "change(vf_mean_db)", "vf_mean_db<20", "prog_plr2"],
    ["age", "sex", "iop", "cct", "rnfl_mean"],
)
SIMULATED = ["acuity_letters", "acuity_letters>=70", "stage=late", "stage"], ["age", "sex"]
ROWS = {"image": "image", "clinical": "covariates", "both": "image + covariates"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--grape", metavar="STORE")
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the simulated cohort")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cohorts = {"GRAPE": (octjax.open_store(arguments.grape), *GRAPE)} if arguments.grape else {}
    cohorts["simulated"] = simulated(arguments.workdir / "scans", arguments.seed), *SIMULATED
    rows = [
        {"cohort": name} | row
        for name, cohort in cohorts.items()
        for row in compare(*cohort, arguments.workdir / name)
    ]
    print((table := pd.DataFrame(rows).round(4)).T.to_string(header=False))
    if arguments.json:
        arguments.json.write_text(json.dumps(table.to_dict("records"), indent=2) + "\n")


def simulated(folder: Path, seed: int) -> Store:
    if not (folder / "store").exists():
        scans = pd.read_csv(octjax.simulate("oct", folder, patients=PATIENTS, seed=seed, size=(112, 128)))
        first = scans["date"] == scans.groupby("patient_id")["date"].transform("min")
        scans[first].to_csv(folder / "first.csv", index=False)
        octjax.prepare(folder / "first.csv", folder / "store", size=(112, 128))
    return octjax.open_store(folder / "store")


def compare(store: Store, labels: list[str], columns: list[str], folder: Path) -> Iterator[dict[str, Any]]:
    folder.mkdir(parents=True, exist_ok=True)
    image, scans = octjax.load_encoder(ENCODER).embed(store.images), store.scans.set_index("path")
    noises = {f"noise{n}": np.random.default_rng(n).normal(size=image.shape) for n in range(20)}
    for name, features in {"image": image, **noises}.items():
        np.savez(folder / f"{name}.npz", features=features, path=scans.index.to_numpy(str))

    def evaluate(name: str, encoders: list[str], changes: dict[str, Any], **more: Any) -> pd.DataFrame:
        config = octjax.load_config(
            "label_efficiency:small", {"subsets.sizes": (), "subsets.seeds": DEALS} | changes
        )
        files = {one: folder / f"{one}.npz" for one in encoders}
        run = octjax.evaluate(
            config, store, folder / name, encoders=files, label=labels, **{"cross_validate": FOLDS} | more
        )
        return pd.read_csv(run.path / "predictions.csv", low_memory=False, dtype={"truth": str})

    ours = evaluate("inner", ["image", *list(noises)[:NOISES]], {}, covariate=columns)
    once = evaluate("once", list(noises), {"subsets.seeds": 1}, covariate=columns, cross_validate=0)
    split = evaluate("split", ["image"], {"probes.standard.small_cohort": 0})
    clinical = pd.get_dummies(scans[columns], dtype=float)
    inputs = {"image": pd.DataFrame(image, scans.index), "clinical": clinical}
    inputs["both"] = inputs["image"].join(clinical)
    for label in labels:
        of_task = dict(list(ours[ours["task"] == label].groupby("encoder")))
        tested = of_task["image"]
        measured = tested.filter(like="logit").isna().all(axis=None)
        row = {
            "label": label,
            "metric": "r2" if measured else "auroc",
            "patients": tested["patient_id"].nunique(),
        }
        row["split"] = score(one := split[split["task"] == label], our_outputs(one, measured))
        for name, encoder in ROWS.items():
            row[name] = score(of_task[encoder], our_outputs(of_task[encoder], measured))
            for way in "own", "by patient":
                row[f"{name}, scikit-learn {way}"] = score(tested, peer(inputs[name], tested, measured, way))
        noisy = [of_task[f"{name} + covariates"] for name in list(noises)[:NOISES]]
        scores = {
            name: score(x, our_outputs(x, measured))
            for name, x in once[once["task"] == label].groupby("encoder")
        }
        row["noise on one split"] = [
            round(scores[f"{x} + covariates"] - scores["covariates"], 4) for x in noises
        ]
        yield row | {"noise": [round(score(one, our_outputs(one, measured)), 4) for one in noisy]}


def our_outputs(rows: pd.DataFrame, measured: bool) -> np.ndarray:
    if measured:
        return rows["predicted"].to_numpy(float)
    return rows.filter(like="logit").dropna(axis="columns").sort_index(axis="columns").to_numpy()


@threadpool_limits.wrap(1, "blas")
def peer(inputs: pd.DataFrame, rows: pd.DataFrame, measured: bool, way: str) -> np.ndarray:
    x, y = inputs.loc[rows["path"]].to_numpy(float), rows["truth"].to_numpy(float if measured else str)
    found = pd.DataFrame(
        index=range(len(rows)), columns=range(1 if measured or len(set(y)) == 2 else len(set(y)))
    )
    for deal, fold in rows[["repeat", "fold"]].drop_duplicates().to_numpy():
        dealt, inside = (rows["repeat"] == deal).to_numpy(), (rows["fold"] == fold).to_numpy()
        train, test = dealt & ~inside, dealt & inside
        scaled = np.nan_to_num(StandardScaler().fit(x[train]).transform(x))
        splitter = GroupKFold(5) if measured else StratifiedGroupKFold(5)
        folds = list(splitter.split(x[train], y[train], rows["patient_id"][train]))
        loss = "neg_mean_squared_error" if measured else "neg_log_loss"
        options = {} if way == "own" else {"cv": folds, "scoring": loss}
        model = (
            RidgeCV(np.logspace(-2, 6, 17), **options)
            if measured
            else LogisticRegressionCV(max_iter=500, **options)
        )
        model.fit(scaled[train], y[train])
        outputs = (model.predict if measured else model.decision_function)(scaled[test])
        found.loc[test] = outputs.reshape(test.sum(), -1)
    return found.to_numpy(float)[:, 0] if measured else found.to_numpy(float)


def score(rows: pd.DataFrame, outputs: np.ndarray) -> float:
    """Takes a measurement's predictions, or a column of logits for each class. Two classes have one."""
    truth, rows = rows["truth"].to_numpy(), rows.reset_index(drop=True)
    if outputs.ndim == 1:
        deals = rows.groupby("repeat").indices.values()
        return float(np.mean([r2_score(truth[x].astype(float), outputs[x]) for x in deals]))
    classes, folds = np.unique(truth)[-outputs.shape[1] :], rows.groupby(["repeat", "fold"]).indices.values()
    ranked = log_softmax(outputs, axis=1) if outputs.shape[1] > 1 else outputs
    return float(np.mean([roc_auc_score(truth[x, None] == classes, ranked[x]) for x in folds]))


if __name__ == "__main__":
    main()
