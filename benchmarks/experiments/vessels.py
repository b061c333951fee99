"""How well does the U-Net find vessels? Dice on CHASE_DB1 and on HVDROPDB.

    python benchmarks/experiments/vessels.py --chase FOLDER --hvdropdb FOLDER --workdir DIR --json FILE

Each folder has a manifest.csv with `path` and `mask_path`. CHASE_DB1's also has `patient_id` and
`mask2_path`, and is split by child. HVDROPDB's has `structure` and `camera`; it names no infant, so it is
split by photograph, and one infant may be on both sides. A U-Net is trained on each, and CHASE_DB1's is also
applied to HVDROPDB unchanged. Dice is the mean over photographs, of the maps that `octjax predict` writes,
at the masks' own size and over all pixels. Tune with `--split val` only.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import f1_score

import octjax
from octjax.storage.store import Store, is_store

CHASE = {"size": (640, 666), "split": "57/14/29"}  # 8, 2 and 4 children
HVDROPDB = {"size": (512, 640), "split": "60/15/25", "stratify": "camera", "patient_per_image": True}


def prepared(folder: Path, out: Path, options: dict[str, Any]) -> Store:
    if is_store(out):
        return octjax.open_store(out)
    table = pd.read_csv(folder / "manifest.csv", dtype="str")
    table = table[table["structure"] == "vessels"] if "structure" in table else table
    return octjax.prepare(table.reset_index(drop=True), out, root=folder, **options)


def train(store: Store, run: Path, flags: list[str]) -> dict[str, Any]:
    """The time is that of the whole command, with start-up, compilation and validation."""
    fresh, started = not run.exists(), time.perf_counter()
    command = [sys.executable, "-m", "octjax", "train", "--data", store.path, "--workdir", run, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    seconds = round(time.perf_counter() - started) if fresh else None
    validation = pd.read_json(run / "metrics.jsonl", lines=True).set_index("step")["validation_dice"]
    return {
        "train_seconds": seconds,
        "best_step": int(validation.idxmax()),
        "validation_dice": validation.max(),
        "scans": store.scans["split"].value_counts().to_dict(),
    }


def dice(found: Path, true: Path) -> float:
    """By scikit-learn, so that the result does not rest on octjax's own."""
    with Image.open(found) as one, Image.open(true) as other:
        return f1_score(*(np.asarray(picture.convert("L")).ravel() >= 128 for picture in (other, one)))


def score(run: Path, scans: pd.DataFrame, folder: Path, out: Path) -> pd.DataFrame:
    """The scans, with the Dice of the model, and of any second observer, against the first observer."""
    maps = octjax.predict(run, scans[["path"]], out, root=folder, patient_per_image=True, overwrite=True)
    found = {"dice": [out / path for path in maps["path"]]}
    if "mask2_path" in scans:
        found["second_observer_dice"] = [folder / path for path in scans["mask2_path"]]
    masks = [folder / path for path in scans["mask_path"]]
    return scans.assign(**{name: list(map(dice, files, masks)) for name, files in found.items()})


def summarise(model: str, data: str, scored: pd.DataFrame) -> dict[str, Any]:
    means = scored.filter(like="dice").mean().to_dict()
    print(f"{model:9} on {data:16} {len(scored):3} scans", *(f" {k} {v:.3f}" for k, v in means.items()))
    return {"trained_on": model, "data": data, "scans": len(scored), **means, "each": list(scored["dice"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chase", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--hvdropdb", type=Path, metavar="FOLDER")
    parser.add_argument("--workdir", required=True, type=Path, help="runs found here are reused, untimed")
    parser.add_argument("--config", default="vessel_unet:small", help="and any --config.KEY=VALUE")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--json", type=Path)
    args, overrides = parser.parse_known_args()

    runs, rows = {}, []
    for name, folder, options in (("chase_db1", args.chase, CHASE), ("hvdropdb", args.hvdropdb, HVDROPDB)):
        if folder is None:
            continue
        store = prepared(folder, args.workdir / f"{name}-store", options)
        runs[name] = train(store, args.workdir / name, ["--config", args.config, *overrides])
        held_out = store.scans[store.scans["split"] == args.split].reset_index(drop=True)
        for model in runs:
            out = args.workdir / f"{model}-maps-of-{name}-{args.split}"
            scored = score(args.workdir / model, held_out, folder, out)
            rows.append(summarise(model, name, scored))
            for camera, own in scored.groupby("camera") if "camera" in scored else ():
                rows.append(summarise(model, f"{name} {camera}", own))

    if args.json:
        setting = {
            "config": " ".join([args.config, *overrides]),
            "split": args.split,
            "device": jax.devices()[0].device_kind,
            "cores": os.cpu_count(),
            "jax": jax.__version__,
        }
        args.json.write_text(json.dumps({**setting, "runs": runs, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
