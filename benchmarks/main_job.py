"""Times the README's job, from files to scores with cold caches, in octjax and in tuned PyTorch.

    python benchmarks/main_job.py --data MANIFEST --json FILE

The job reads the scans, adapts DINOv2-S to them, fits a readout, embeds every scan with the result and with
the download, and fits and scores probes of both. The download itself is fetched beforehand.

octjax        `prepare`, `pretrain --config adapt:small` and `evaluate`, as three commands
torch-tuned   the full recipe in one PyTorch process, with scikit-learn's probes
octjax-full   octjax with the full recipe, which shows the gain that is not the recipe's
torch-short   PyTorch with the recipe of `adapt:small`, which shows the same

The full recipe is the one in FULL. All have the same split of patients, and draw their own labelled scans.

The peer is Transformers' DINOv2, with the faster of MKL and oneDNN, fused attention and AdamW, and batched
views. Like octjax, it embeds each scan once, and computes the frozen blocks once for both encoders. It runs
the last block on all tokens, where octjax takes the class token alone. It is compiled only with --compile,
and writes no store, checkpoint, interval or report.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import throughput

# isort: split
import pandas as pd
from throughput.processes import KEEP_FREED_MEMORY, find_device
from throughput.records import hardware, save, versions

import octjax

SYSTEMS = ("octjax", "torch-tuned", "octjax-full", "torch-short")
FULL = {"batch_size": 24, "readout.viewed": 1.0, "readout.largest_size": None}
"""Larger batches, a view of every scan for the readout, and scans at the store's own size."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="MANIFEST", help="of grey pictures, with patients")
    add("--json", type=Path, metavar="FILE", help="written again after each system")
    add("--label", metavar="COLUMN", help="of classes (default: label, or else diagnosis)")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS[:2])
    add("--start", metavar="ENCODER", help="hf:REPO of a DINOv2, or random:dinov2_small")
    add("--size", choices=("small", "smoke"), default="small", help="of the configs (default: %(default)s)")
    add("--compile", action="store_true", help="compile the peer's blocks, which takes longer on few cores")
    return parser.parse_args()


def main() -> None:
    arguments, (backend, device) = parse_arguments(), find_device()
    report: dict[str, Any] = {"hardware": hardware(backend, device), "versions": versions(), "rows": []}
    save(report, arguments.json)  # a path that cannot be written fails now
    with tempfile.TemporaryDirectory() as scratch:
        store = octjax.prepare(arguments.data, Path(scratch) / "store")  # this also warms the disk's cache
        arguments.label = arguments.label or ("label" if "label" in store.scans else "diagnosis")
        if arguments.label not in store.scans:
            raise octjax.InputError(f"{arguments.data} has no column {arguments.label}. Pass --label.")
        report |= {"scans": len(store), "label": arguments.label}
        for system in arguments.systems:
            overrides = FULL if system in ("torch-tuned", "octjax-full") and arguments.size == "small" else {}
            overrides = overrides | ({"start_from": arguments.start} if arguments.start else {})
            config = octjax.load_config(f"adapt:{arguments.size}", overrides)
            if config.start_from.startswith("hf:"):
                from octjax.networks.pretrained.hub import download

                download(config.start_from.removeprefix("hf:"))
            (folder := Path(scratch) / system).mkdir()
            if system.startswith("octjax"):
                row = ours(arguments, overrides, folder)
            else:
                row = peer(arguments, config.to_dict(), store, backend, folder)
            report["rows"].append({"system": system, **row})
            print(describe(report["rows"][-1]), flush=True)
            seconds = {row["system"]: row["seconds"] for row in report["rows"]}
            if own := seconds.pop("octjax", None):
                report["ratios"] = {name: round(taken / own, 2) for name, taken in seconds.items()}
            save(report, arguments.json)
    for system, ratio in report.get("ratios", {}).items():
        print(f"octjax is {ratio:.2f} times as fast as {system}")


def ours(arguments: argparse.Namespace, overrides: dict[str, Any], folder: Path) -> dict[str, Any]:
    store, run, comparison, size = folder / "store", folder / "run", folder / "comparison", arguments.size
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    commands = {
        "prepare": [arguments.data, "--out", store],
        "pretrain": ["--config", f"adapt:{size}", "--data", store, "--workdir", run, *flags],
        "evaluate": ["--config", f"label_efficiency:{size}", "--data", store, "--workdir", comparison],
    }
    commands["evaluate"] += ["--label", arguments.label, "--encoder", f"adapted={run}"]
    stages = {name: timed(["octjax", name, *words], folder) for name, words in commands.items()}
    results = pd.read_csv(comparison / "results.csv").query("metric == 'auroc'")
    auroc = {
        "start" if name.endswith("-start") else name: dict(zip(rows["labels"], rows["value"], strict=True))
        for name, rows in results.groupby("encoder")
    }
    return {"seconds": round(sum(stages.values()), 1), "stages": stages, "auroc": auroc}


def peer(
    arguments: argparse.Namespace, config: dict[str, Any], store: Any, backend: str, folder: Path
) -> dict[str, Any]:
    from octjax.augment import Views

    scans = store.scans.assign(label=store.scans[arguments.label])
    scans["path"] = [str(arguments.data.resolve().parent / path) for path in scans["path"]]
    scans[["path", "patient_id", "split", "label"]].to_csv(folder / "scans.csv", index=False)
    job = config | {"views": asdict(Views(**config["views"])), "scan_size": store.images.shape[1:3]}
    job |= {"platform": backend, "compile": arguments.compile}
    (folder / "job.json").write_text(json.dumps(job))
    seconds = timed(["throughput.peers.main_job", folder], folder, JAX_PLATFORMS="cpu", **KEEP_FREED_MEMORY)
    return {"seconds": seconds, **json.loads((folder / "answer.json").read_text())}


def timed(command: list[Any], folder: Path, **variables: str) -> float:
    """Runs a module in a process of its own. Its caches are in `folder`, apart from the download."""
    from huggingface_hub.constants import HF_HOME

    paths = [throughput.CHECKOUT, Path(__file__).parent.resolve(), os.environ.get("PYTHONPATH")]
    variables |= {"XDG_CACHE_HOME": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    variables |= {"HF_HOME": HF_HOME, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    started = time.perf_counter()
    ended = subprocess.run([sys.executable, "-m", *command], env=environment | variables, capture_output=True)
    if ended.returncode:
        sys.exit(
            f"{' '.join(map(str, command[:2]))} failed:\n{ended.stderr.decode(errors='replace')[-3000:]}"
        )
    return round(time.perf_counter() - started, 1)


def describe(row: dict[str, Any]) -> str:
    stages = ", ".join(f"{name} {seconds:.0f}" for name, seconds in row["stages"].items())
    lines = [f"{row['system']:<12} {row['seconds']:6.1f} s ({stages})"]
    for name, by_labels in row["auroc"].items():
        lines.append(f"  AUROC, {name:<8}" + ", ".join(f"{x:.3f} with {n}" for n, x in by_labels.items()))
    return "\n".join(lines)


if __name__ == "__main__":
    try:
        main()
    except (octjax.InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
