"""Two real hospitals in a consortium: each one's own model against the federated one, tested at both.

    python benchmarks/loopback.py python benchmarks/experiments/consortium_training.py \\
        --octdl FOLDER --kermany FOLDER --workdir DIR --json FILE

Each folder has a manifest.csv with `path`, `patient_id`, `group_id` and `label`; Kermany's also has `source`.
Every model sees each of its sites' training scans for equally many epochs.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import octjax
from octjax import consortium
from octjax.common.spreadsheets import read_csv
from octjax.federation.network.local import running
from octjax.storage.store import is_store

WORK = {"epochs": 40, "rounds": 20, "federation.keep_optimizer": True}  # alone, that is ordinary training


def prepare(source: Path, out: Path) -> Path:
    scans = read_csv(source / "manifest.csv")
    scans["path"] = [(source / path).resolve() for path in scans["path"]]
    scans["disease"] = scans["label"].isin(["NO", "NORMAL"]).map({True: "normal", False: "disease"})
    # Elsewhere in this subset of Kermany, the way that a scan was cropped gives its class away.
    fair = (
        scans["source"].eq("v3_test") & scans["label"].isin(["CNV", "NORMAL"]) if "source" in scans else True
    )
    scans["headline"] = scans["disease"].where(pd.Series(fair, scans.index))
    if not is_store(out):
        scans[["path", "patient_id", "group_id", "disease", "headline"]].to_csv(
            out.with_suffix(".csv"), index=False
        )
        options = {"split": "60/15/25", "stratify": "disease", "remove_white_borders": True}
        octjax.prepare(out.with_suffix(".csv"), out, size=(104, 128), **options)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("octdl", "kermany", "workdir"):
        parser.add_argument(f"--{name}", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    args.workdir.mkdir(parents=True, exist_ok=True)
    stores = {
        name: prepare(getattr(args, name), args.workdir / f"{name}-store") for name in ("octdl", "kermany")
    }

    flags, tables = (
        {name: ["--data", store, "--label", "disease", "headline"] for name, store in stores.items()},
        [],
    )
    with running(args.workdir, flags) as parties:
        for name, sites in {"federated": (), "octdl": ("octdl",), "kermany": ("kermany",)}.items():
            config = octjax.load_config("supervised:small", WORK | {"federation.sites": sites})
            run = consortium.submit(
                parties.kit(), args.workdir / name, config=config, label="disease=disease:normal"
            )
            for label in ("headline", "disease"):
                tested = consortium.submit(
                    parties.kit(), args.workdir / f"{name}-{label}", model=run, label=label
                )
                tables.append(tested.results.assign(model=name, label=label))
    table = pd.concat(tables).query("metric in ['auroc', 'sensitivity', 'specificity']").round(4)
    print(table.to_string(index=False))
    if args.json:
        rows = json.loads(table.to_json(orient="records"))
        args.json.write_text(
            json.dumps({"config": "supervised:small", **WORK, "scores": rows}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
