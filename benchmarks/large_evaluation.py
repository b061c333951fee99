"""Times `evaluate` on 200,000 scans, and measures its peak memory.

    python benchmarks/large_evaluation.py [--everything] --json FILE

The default config is run on generated features, so no time goes on embedding: seven sizes, five seeds and
2,000 resamples of the test patients, with compilation from an empty cache. To measure a release, put its
source on PYTHONPATH. `--everything` adds subgroups and covariates, which earlier releases lack.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import octjax
from octjax.storage.store import Store

SCANS_A_PATIENT = 10


def cohort(folder: Path, scans: int, features: int) -> tuple[Store, Path]:
    """Returns a store with blank pixels, which features from a file leave unread, and that file."""
    manifest = octjax.simulate("oct", folder / "scans", patients=10, size=(32, 40))
    small = octjax.prepare(manifest, folder / "store", size=(32, 40))
    rng, patient = np.random.default_rng(0), np.arange(scans) // SCANS_A_PATIENT
    patients, names = patient[-1] + 1, pd.Series(np.arange(scans)).astype("str")
    ill, ids = rng.random(patients) < 0.3, "p" + pd.Series(patient).astype("str")
    table = {
        "path": "scans/" + names + ".png",
        "patient_id": ids,
        "eye": rng.choice(["L", "R"], scans),
        "day": np.nan,
        "slice": np.nan,
        "site": "A",
        "group_id": ids,
        "split": rng.choice(["train", "val", "test"], patients, p=[0.7, 0.15, 0.15])[patient],
        "pixel_hash": names,
        "source_hash": names,
        "disease": ill[patient].astype(int),
        "age": rng.normal(70 + 3 * ill, 10)[patient],
        "sex": rng.choice(["F", "M"], patients)[patient],
    }
    values = rng.standard_normal((scans, features), np.float32)
    values[:, :8] += (0.5 * ill[:, None] + rng.standard_normal((patients, 8)))[patient]
    np.savez(file := folder / "features.npz", features=values, path=np.array(table["path"], str))
    images = np.broadcast_to(np.uint8(0), (scans, *small.images.shape[1:]))
    return replace(small, scans=pd.DataFrame(table), images=images, masks=None, layers=None), file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=200_000)
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--everything", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    asked = {"subgroup": ["sex", "age"], "covariate": ["sex", "age"]} if args.everything else {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        store, features = cohort(folder := Path(scratch), args.scans, args.features)
        start = time.perf_counter()
        run = octjax.evaluate(
            "label_efficiency", store, folder / "run", encoders={"x": features}, label="disease", **asked
        )
        seconds, rows = time.perf_counter() - start, run.results.query("metric == 'auroc' and encoder == 'x'")
        written = sum(file.stat().st_size for file in run.path.rglob("*") if file.is_file())
    result = {"scans": args.scans, "features": args.features, "everything": args.everything}
    result |= {"cores": len(os.sched_getaffinity(0)), "seconds": round(seconds, 1)}
    result |= {"peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)}
    result |= {"written_mb": round(written / 1e6), "auroc": rows[["value", "low", "high"]].iloc[-1].tolist()}
    print(json.dumps(result))
    if args.json:
        args.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
