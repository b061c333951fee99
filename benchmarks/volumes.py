"""Times a model of whole volumes against its bare encoder, and measures how memory grows with their number.

    python benchmarks/volumes.py --json FILE

bare     DINOv2-S embeds slices that are already in memory
store    `predict` gives each volume of a store its risk, from loading the model on
files    the same from a manifest of volume files

They take turns in one process. Memory is the peak of each command in a process of its own, with a tiny
encoder and a warm cache of compilations. All pixels are generated.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import throughput

# isort: split
from octjax.runtime import cpu

if __name__ == "__main__":
    cpu.set_up()  # before pyarrow is imported

# isort: split
import jax
import numpy as np
import pandas as pd
from backbones import take_turns
from throughput.records import hardware, save, versions

import octjax
from octjax.inference.files import save_encoder

SLICES = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--parts", nargs="+", choices=("rate", "memory"), default=("rate", "memory"))
    parser.add_argument("--seconds", type=float, default=30, help="to time the slowest way for")
    arguments, device = parser.parse_args(), jax.devices()[0]
    report: dict[str, Any] = {
        "hardware": hardware(device.platform, device.device_kind),
        "versions": versions(),
    }
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["XDG_CACHE_HOME"] = Path(name), name
        if "rate" in arguments.parts:
            report["rate"] = rates(
                folder / "rate", 24 if device.platform == "cpu" else 400, arguments.seconds
            )
        if "memory" in arguments.parts:
            peaks(folder / "warm", 40, seed=1)
            small, large = (peaks(folder / str(count), count) for count in (200, 2_000))
            report["peak_mb"] = {x: {"200": small[x], "2000": large[x]} for x in small}
            report["growth"] = {x: round(large[x] / small[x] - 1, 3) for x in small}
    print({name: report[name] for name in report if name not in ("hardware", "versions")})
    save(report, arguments.json)


def generate(folder: Path, count: int, size: tuple[int, int], seed: int = 0) -> Path:
    folder.mkdir()
    rng, numbers = np.random.default_rng(seed), np.arange(count)
    for number in numbers:
        np.save(folder / f"{number}.npy", rng.integers(256, size=(SLICES, *size), dtype=np.uint8))
    table = {"path": [f"{number}.npy" for number in numbers], "patient_id": numbers, "ill": numbers % 2}
    splits = np.array(["train", "train", "val", "test"])[numbers // 2 % 4]
    pd.DataFrame(table).assign(split=splits).to_csv(manifest := folder / "volumes.csv", index=False)
    return manifest


def rates(folder: Path, count: int, seconds: float) -> dict[str, Any]:
    manifest = generate(folder, count, (208, 256))
    store, encoder = octjax.prepare(manifest, folder / "store", slices="all"), "random:dinov2_small"
    choices: dict[str, Any] = {"label": "ill", "unit": "visit", "pooling": "attention"}
    model = octjax.evaluate(
        "label_efficiency:smoke", store, folder / "model", encoders={"x": encoder}, **choices
    )
    bare, pixels = octjax.load_encoder(encoder), np.array(store.images)
    turns = {"bare": lambda: bare.embed(pixels), "store": lambda: octjax.predict(model, store)}
    taken = take_turns(turns | {"files": lambda: octjax.predict(model, manifest)}, seconds)
    ratios = {name: round(float(np.median(np.divide(taken["bare"], x))), 3) for name, x in taken.items()}
    speeds = {name: round(len(store) / statistics.median(x), 1) for name, x in taken.items()}
    return {"volumes": count, "slices_per_second": speeds, "over_bare": ratios}


def peaks(folder: Path, count: int, seed: int = 0) -> dict[str, int]:
    manifest, store, model = generate(folder, count, (48, 64), seed), folder / "store", folder / "model"
    evaluating = "--config label_efficiency:smoke --label ill --unit visit --encoder"
    tiny = octjax.load_encoder("random:resnet_tiny").at_size((48, 64))
    save_encoder(tiny, encoder := folder / "tiny.safetensors", 1, 1)
    commands = {
        "prepare": [manifest, "--out", store, "--slices", "all", "--size", "48x64"],
        "embed": ["--encoder", encoder, "--data", store, "--out", folder / "features.npz"],
        "evaluate": [*evaluating.split(), f"x={encoder}", "--data", store, "--workdir", model],
        "predict": ["--model", model, "--data", store, "--out", folder / "stored.csv"],
        "predict, from files": ["--model", model, "--data", manifest, "--out", folder / "risks.csv"],
    }
    found = {name: peak_mb([name.partition(",")[0], *words]) for name, words in commands.items()}
    # The probes' shapes follow the number of volumes, so their first run compiles. Features are not reused.
    again = [*commands["evaluate"][:-1], folder / "again", f"--config.cache={folder / 'features'}"]
    return found | {"evaluate": peak_mb(["evaluate", *again])}


def peak_mb(words: list[Any]) -> int:
    """A child's `ru_maxrss` would start at this process's size, so it reads its own high-water mark."""
    code = (
        "import re, sys; from octjax.__main__ import main; assert not main(); "
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    ended = subprocess.run([sys.executable, "-c", code, *words], cwd=throughput.CHECKOUT, capture_output=True)
    if ended.returncode:
        sys.exit(f"{words[0]} failed:\n{ended.stderr.decode(errors='replace')[-3000:]}")
    return round(int(ended.stdout.split()[-1]) / 1024)


if __name__ == "__main__":
    main()
