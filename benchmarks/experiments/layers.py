"""How well are layer surfaces found, from many tracings and from few? The scans are simulated.

    python benchmarks/experiments/layers.py --workdir DIR --json FILE

"many" learns from all training patients, with all eleven surfaces. "few" learns from 44 scans of four
patients of one site, with eight surfaces and the outer third of the columns untraced, and has no validation
patients. Both are scored on the same held-out patients: all, those of the other sites, and wet eyes. The
errors are computed here, from the files that `octjax predict` writes. Tune with `--split val` only.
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

import octjax
from octjax.statistics import estimate, patient_weights
from octjax.storage.store import Store, is_store

SIZE, PATIENTS, SITE = (248, 256), 160, "A"
FEW_PATIENTS, FEW_SCANS = 4, 44
EIGHT = [0, 1, 3, 4, 5, 7, 8, 10]
MOST_SCANS_OF_A_PATIENT = 6


def cohort(workdir: Path) -> Store:
    if is_store(out := workdir / "store"):
        return octjax.open_store(out)
    manifest = octjax.simulate("oct", workdir / "scans", patients=PATIENTS, size=SIZE)
    return octjax.prepare(manifest, out, size=SIZE, split="50/20/30", stratify="site")


def few_tracings(store: Store, workdir: Path) -> Store:
    """Takes the patients with the most scans of wet eyes, as a clinic traces the disease that it studies."""
    if is_store(out := workdir / "few-store"):
        return octjax.open_store(out)
    scans = store.scans.query("split == 'train' and site == @SITE")
    wet = scans["late_type"].eq("wet").groupby(scans["patient_id"]).agg(["sum", "size"])
    patients = wet[wet["size"] >= FEW_SCANS / FEW_PATIENTS].nlargest(FEW_PATIENTS, "sum").index
    scans = scans[scans["patient_id"].isin(patients)].groupby("patient_id").tail(FEW_SCANS // FEW_PATIENTS)
    (workdir / "scans" / "few").mkdir(exist_ok=True)
    for row in scans.index:
        rows = store.layers[row][EIGHT].copy()
        rows[:, : SIZE[1] // 6] = rows[:, -SIZE[1] // 6 :] = np.nan
        np.save(workdir / "scans" / "few" / f"{row}.npy", rows)
    table = scans[["path", "patient_id", "split", "simulated", "spacing_y_um", "spacing_x_um"]]
    table = table.assign(layers_path=[f"few/{row}.npy" for row in scans.index])
    return octjax.prepare(table, out, size=SIZE, root=workdir / "scans")


def train(store: Store, run: Path, flags: list[str]) -> dict[str, Any]:
    """The time is that of the whole command, with start-up, compilation, validation and the test."""
    fresh, started = not run.exists(), time.perf_counter()
    command = [sys.executable, "-m", "octjax", "train", "--data", store.path, "--workdir", run, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    learnt = store.scans.query("split == 'train'")
    seconds = round(time.perf_counter() - started) if fresh else None
    return {"train_seconds": seconds, "scans": len(learnt), "patients": learnt["patient_id"].nunique()}


def score(run: Path, store: Store, split: str, surfaces: list[int], workdir: Path) -> list[dict[str, Any]]:
    scans = store.scans[store.scans["split"] == split].groupby("patient_id").tail(MOST_SCANS_OF_A_PATIENT)
    out, source = Path(f"{run}-{split}"), scans[["path", "patient_id", "spacing_y_um", "spacing_x_um"]]
    manifest = octjax.predict(run, source, out, root=workdir / "scans", overwrite=True)
    found = np.array([np.load(out / path) for path in manifest["layers_path"]])
    errors, rows = np.nanmean(abs(found - store.layers[scans.index][:, surfaces]), axis=2), []
    groups = {"all": scans["site"].notna(), "other sites": scans["site"] != SITE}
    for name, among in (groups | {"wet eyes": scans["late_type"].eq("wet")}).items():
        patients = scans["patient_id"][among].to_numpy()
        weights, own = patient_weights(patients, 2_000, 0), errors[among.to_numpy(bool)]
        pixels = estimate(own.mean(axis=1) @ weights / weights.sum(axis=0))
        print(
            f"{run.name:6} {name:12} {len(own):4} scans  {pixels.value:.3f} pixels", own.mean(axis=0).round(2)
        )
        rows.append(
            {"scored_on": name, "scans": len(own), "patients": len(set(patients)), **pixels._asdict()}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", required=True, type=Path, help="runs found here are reused, untimed")
    parser.add_argument("--config", default="layer_surfaces:small", help="and any --config.KEY=VALUE")
    parser.add_argument("--tracings", nargs="+", default=["many", "few"], choices=["many", "few"])
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--json", type=Path)
    args, overrides = parser.parse_known_args()

    store, runs = cohort(args.workdir), {}
    for name in args.tracings:
        learnt = store if name == "many" else few_tracings(store, args.workdir)
        runs[name] = train(learnt, args.workdir / name, ["--config", args.config, *overrides])
        surfaces = list(range(store.surfaces)) if name == "many" else EIGHT
        runs[name]["error_in_pixels"] = score(args.workdir / name, store, args.split, surfaces, args.workdir)
    if args.json:
        setting = {
            "config": " ".join([args.config, *overrides]),
            "split": args.split,
            "simulated": True,
            "row_um": store.spacing_um[0],
            "device": jax.devices()[0].device_kind,
            "cores": os.cpu_count(),
            "jax": jax.__version__,
        }
        args.json.write_text(json.dumps({**setting, "runs": runs}, indent=2) + "\n")


if __name__ == "__main__":
    main()
