"""How well are lesions outlined on real B-scans? Dice for each class, by start and by number of labels.

    python benchmarks/experiments/lesions.py --lesions FOLDER --workdir DIR --json FILE

The folder has a manifest.csv with `path`, `mask_path`, `patient_id` and `group_id`, and is split by group.
Its scans are Kermany et al.'s, so an encoder that was pretrained on those has seen the test patients. The
start here learnt from ImageNet alone. The figures are those that `octjax train` gives of its test patients.
Dice is the mean over the test scans that have the class. Subretinal fluid and hyperreflective material have
only three and four test patients.
"""

import argparse
import json
import os
from pathlib import Path

import jax

import octjax
from octjax.storage.store import is_store

CLASSES = ("cyst", "subretinal_fluid", "drusen", "shrm")
RESNET = "hf:timm/resnet18.a1_in1k"
STARTS = {
    "scratch": {},
    # A step with the backbone takes five times as long, so these runs are about as long as the others.
    "resnet18-frozen": {"start_from": RESNET, "trainable.blocks": 0, "steps": 1_500, "validate_every": 300},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lesions", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--workdir", required=True, type=Path, help="runs found here are reused")
    parser.add_argument("--config", default="segmentation:small")
    parser.add_argument("--starts", nargs="+", default=list(STARTS), choices=STARTS)
    parser.add_argument("--labels", nargs="+", type=int, default=[0, 30], help="0 is all")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    if not is_store(store := args.workdir / "store"):
        octjax.prepare(args.lesions, store, (160, 384), split="60/15/25", stratify="cyst,subretinal_fluid")
    setting = {"config": args.config, "device": jax.devices()[0].device_kind, "cores": os.cpu_count()}
    setting |= {"jax": jax.__version__, "runs": []}
    for start in args.starts:
        for labels in args.labels:
            changes = {"classes": CLASSES, "label_count": labels or None, **STARTS[start]}
            workdir = args.workdir / f"{start}-{labels or 'all'}"
            results = octjax.train(octjax.load_config(args.config, changes), store, workdir).results
            shown = results[results["metric"].isin(["dice", "pooled_dice", "false_alarms"])]
            shown = shown[["metric", "class", "value", "low", "high", "scans", "patients"]].round(4)
            print(start, labels or "all", shown.to_string(index=False), sep="\n")
            run = {"start": start, "labels": int(results["labels"][0])}
            setting["runs"].append(run | {"results": json.loads(shown.to_json(orient="records"))})
            if args.json:
                args.json.write_text(json.dumps(setting, indent=2) + "\n")


if __name__ == "__main__":
    main()
