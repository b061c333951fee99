"""How the time and peak memory of `octjax prepare` grow with the number of images.

    python benchmarks/prepare.py --json FILE

The images are generated JPEGs of 496×512, all different, prepared at 208×256. It needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image


def write_scans(folder: Path, count: int) -> pd.DataFrame:
    rng, number = np.random.default_rng(0), np.arange(count)
    for name in number:
        coarse = Image.fromarray(rng.integers(256, size=(62, 64), dtype=np.uint8))
        coarse.resize((512, 496)).save(folder / f"{name}.jpg")
    columns = {"patient_id": number // 10, "eye": np.where(number % 2, "L", "R"), "day": number % 10 * 30}
    return pd.DataFrame({"path": [f"{name}.jpg" for name in number], **columns})


def measure(manifest: Path, store: Path) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "octjax", "prepare", manifest, "--out", store]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit("prepare failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": round(time.perf_counter() - start, 1), "peak_megabytes": round(peak_bytes / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, nargs=2, default=[1_500, 15_000])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table = write_scans(folder, max(args.images))
        for number, count in enumerate(args.images):
            table[:count].to_csv(folder / "manifest.csv", index=False)
            rows.append({"images": count, **measure(folder / "manifest.csv", folder / f"store{number}")})
    ratios = {name: round(rows[1][name] / rows[0][name], 2) for name in rows[0]}
    print(text := json.dumps({"cores": os.cpu_count(), "rows": rows, "ratios": ratios}, indent=2))
    if args.json:
        args.json.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
