"""Which pretraining forecasts conversion best on the simulated trial, and does TC learn time?

    python benchmarks/experiments/forecasting.py --data STORE --workdir DIR --json FILE

STORE is the trial's, as in docs/how-to/forecast.md. Each method is pretrained at `:small` with each seed,
and is then probed for the time to conversion, which is taken as exact, as Emre et al. take it.
The ceiling is the same probe on the true hazard.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from time_features import forecasts

import octjax
from octjax.common.spreadsheets import read_csv

IMAGENET = "hf:timm/resnet18.a1_in1k"
METRICS = ["c_index", "auroc@183", "auroc@365", "brier@365"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, metavar="STORE")
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument("--methods", nargs="+", default=["vicreg", "tinc", "tc"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-imagenet", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    store = octjax.open_store(args.data)

    def pretrain(name: str, method: str, **changes: int) -> list[octjax.storage.run.Run]:
        configs = [
            octjax.load_config(f"{method}:small", {"seed": seed, **changes}) for seed in range(args.seeds)
        ]
        return [octjax.pretrain(config, store, args.workdir / f"{name}-{config.seed}") for config in configs]

    runs = {"untrained": pretrain("untrained", "vicreg", steps=0)} | {x: pretrain(x, x) for x in args.methods}
    hazard = np.log(store.scans["true_hazard"].fillna(1).to_numpy(float))  # converted eyes are not scored
    np.savez(
        ceiling := args.workdir / "hazard.npz",
        features=hazard[:, None],
        path=store.scans["path"].to_numpy(str),
    )
    encoders = runs | ({} if args.no_imagenet else {"imagenet": IMAGENET}) | {"ceiling": ceiling}
    run = octjax.evaluate(
        octjax.load_config("conversion:small", {"outcome.protocol": "emre"}),
        store,
        args.workdir / "comparison",
        encoders=encoders,
        label="conversion_date@time",
    )

    results = run.results[run.results["metric"].isin(METRICS)]
    repeats = read_csv(run.path / "repeats.csv").query("metric == 'c_index'")
    differences = read_csv(run.path / "differences.csv").query("versus in ['untrained', 'vicreg', 'tc']")
    tables = {
        "scores": results[["encoder", "metric", "value", "low", "high", "test_scans", "test_patients"]],
        "c_index_by_seed": repeats.groupby(["encoder", "run"], sort=False)["value"].mean().reset_index(),
        "c_index_differences": differences[["encoder", "versus", "difference", "low", "high"]],
    }
    tested = store.scans.query("split == 'test'")
    found = {
        "simulated": True,
        "converting_test_patients": tested.dropna(subset="conversion_date")["patient_id"].nunique(),
    }
    found |= {name: table.round(4).to_dict("records") for name, table in tables.items()}
    found["tc_by_seed"] = [forecasts(octjax.load_encoder(one), store, "test") for one in runs.get("tc", ())]
    print(
        *(table.round(3).to_string(index=False) for table in tables.values()), found["tc_by_seed"], sep="\n\n"
    )
    if args.json:
        args.json.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main()
