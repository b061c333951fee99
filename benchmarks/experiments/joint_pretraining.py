"""Does a real site pretrain better with another? OCTDL and Kermany together, against each alone.

    python benchmarks/experiments/joint_pretraining.py --octdl FOLDER --kermany FOLDER \\
        --workdir DIR --json FILE

Each folder has a manifest.csv with `path`, `patient_id`, `group_id` and `label`; Kermany's also has `source`.
Every encoder sees each of its sites' training scans for equally many epochs. Probes are fitted and tested
within a site, so that none can score by recognising the scanner.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd

import octjax
from octjax.common.spreadsheets import read_csv
from octjax.storage.store import Store, is_store

TASKS = ("octdl_label=:NO", "kermany_label=CNV:NORMAL")
WORK = {"epochs": 40, "rounds": 10, "federation.keep_optimizer": True}  # alone, that is ordinary training


def two_site_store(octdl: Path, kermany: Path, out: Path) -> Store:
    sources = {"octdl": octdl / "manifest.csv", "kermany": kermany / "manifest.csv"}
    options = {"patient_ids": "per-site", "remove_white_borders": True}
    store = octjax.open_store(out) if is_store(out) else octjax.prepare(sources, out, **options)
    scans = store.scans
    # Elsewhere in this subset of Kermany, the way that a scan was cropped gives its class away.
    labels = {"octdl_label": scans["site"] == "octdl", "kermany_label": scans["source"] == "v3_test"}
    return replace(
        store, scans=scans.assign(**{name: scans["label"].where(own) for name, own in labels.items()})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("octdl", "kermany", "workdir"):
        parser.add_argument(f"--{name}", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--config", default="simclr:small")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    store = two_site_store(args.octdl, args.kermany, args.workdir / "store")
    untrained = octjax.load_config(args.config, {"steps": 0})
    encoders = {"untrained": octjax.pretrain(untrained, store, args.workdir / "untrained")}
    for name, sites in {"federated": (), "octdl": ("octdl",), "kermany": ("kermany",)}.items():
        config = octjax.load_config(args.config, WORK | {"federation.sites": sites})
        encoders[name] = octjax.federate(config, store, args.workdir / name)
    probes = octjax.load_config("label_efficiency:small", {"subsets.sizes": (20, 100)})
    run = octjax.evaluate(probes, store, args.workdir / "comparison", encoders=encoders, label=TASKS)

    columns = ["task", "encoder", "labels", "value", "low", "high", "test_scans", "test_patients"]
    tables: dict[str, pd.DataFrame] = {
        "auroc": run.results.query("metric == 'auroc'")[columns],
        "differences": read_csv(run.path / "differences.csv")
        .query("encoder == 'federated'")
        .drop(columns="cohort"),
    }
    print(*(table.round(3).to_string(index=False) for table in tables.values()), sep="\n\n")
    if args.json:
        found = {name: table.round(4).to_dict("records") for name, table in tables.items()}
        args.json.write_text(json.dumps({"config": args.config, **WORK, **found}, indent=2) + "\n")


if __name__ == "__main__":
    main()
