"""Diagnoses and forecasts from whole simulated volumes, against their central slices alone.

    python benchmarks/experiments/whole_volumes.py --workdir DIR --json FILE

Each scenario is simulated as volumes, pretrained on at the size `small`, and evaluated by visit with default
settings. Both rows of a task have the same encoder, labels and test patients, so their difference is paired.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd

import octjax
from octjax.common.spreadsheets import read_csv

SIZE, SLICES, SPLIT = (104, 128), 17, "50/15/35"
SCENARIOS = {
    "clinic": (
        300,
        "simclr_me",
        "label_efficiency",
        ["stage=early:healthy", "stage=late:early,intermediate"],
    ),
    "trial": (400, "tc", "conversion", ["conversion_date@time"]),
}
EVERY = 3
"""It keeps every third visit of an eye."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    report: dict[str, Any] = {"simulated": True, "slices": SLICES}
    for scenario in SCENARIOS:
        report[scenario] = compare(scenario, arguments.workdir / scenario)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def compare(scenario: str, folder: Path) -> dict[str, Any]:
    patients, method, config, labels = SCENARIOS[scenario]
    if not (manifest := folder / "scans" / "manifest.csv").exists():
        octjax.simulate(
            "oct", manifest.parent, patients=patients, size=SIZE, scenario=scenario, slices=SLICES
        )
    if not (store := folder / "store").exists():
        visits = pd.read_csv(manifest).drop(columns=["layers_path", "mask_path"])
        visits = visits[visits.groupby(["patient_id", "eye"]).cumcount() % EVERY == 0]
        octjax.prepare(visits, store, SIZE, root=manifest.parent, slices="all", split=SPLIT)
    run = octjax.pretrain(f"{method}:small", store, folder / method)
    changes = {"subsets.sizes": (), "subsets.seeds": 1}
    tested = octjax.evaluate(
        octjax.load_config(f"{config}:small", changes),
        store,
        folder / "tested",
        encoders={"volume": run},
        label=labels,
        unit="visit",
    )
    tables = {"results": tested.results, "differences": read_csv(tested.path / "differences.csv")}
    tables = {name: table.query("metric in ('auroc', 'c_index')") for name, table in tables.items()}
    for table in tables.values():
        print(table.dropna(axis="columns", how="all").to_string(index=False))
    return {name: json.loads(x.to_json(orient="records", double_precision=4)) for name, x in tables.items()}


if __name__ == "__main__":
    main()
