"""How long each command keeps its user waiting, from the command line and from Python.

    python benchmarks/commands.py --json FILE
    python benchmarks/commands.py --commands predict evaluate --sizes small --interfaces cli

The cohorts are simulated and the networks are of smoke size, so this shows what surrounds a network: imports,
compiling, reading, probes, the bootstrap and reports. `pretrain.py` times the steps of training, and
`consortium_round.py` times `consortium`.

The command line starts a process for each command. Python runs them all in one, as a notebook does, so the
first to need a library pays for its import. All share one compilation cache, which starts empty, and
`compile_cached` says whether the command had run before. What a chosen command needs is run first, untimed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from throughput import records
from throughput.processes import find_device

import octjax


class Size(NamedTuple):
    patients: int  # each has about ten scans
    predicted: int  # scans
    explained: int


class Command(NamedTuple):
    line: str
    python: str | None
    needs: str | None = None
    sizes: tuple[str, ...] = ("small", "large")


def training(command: str, config: str, workdir: str, label: str = "") -> Command:
    flag, keyword = (f" --label {label}", f", label='{label}'") if label else ("", "")
    return Command(
        f"{command} --config {config}:smoke --data store --workdir {workdir}{flag}",
        f"octjax.{command}('{config}:smoke', 'store', '{workdir}'{keyword})",
        "prepare",
    )


SCAN_SIZE = (64, 80)
SIZES = {"small": Size(40, 1, 1), "large": Size(200, 1_000, 100)}
INTERFACES = ("cli", "python")
COMMANDS = {
    "simulate": Command(
        "simulate oct --out simulated --patients {patients} --size {rows}x{columns}",
        "octjax.simulate('oct', 'simulated', patients={patients}, size=({rows}, {columns}))",
    ),
    "prepare": Command(
        "prepare ../cohort/manifest.csv --out store --size {rows}x{columns}",
        "octjax.prepare('../cohort/manifest.csv', 'store', ({rows}, {columns}))",
    ),
    "inspect": Command("inspect store", "print(octjax.inspect('store'))", "prepare"),
    "pretrain": training("pretrain", "simclr_me", "pretrained"),
    "train": training("train", "supervised", "trained", "stage"),
    "train-layers": training("train", "layer_surfaces", "unet"),
    "federate": training("federate", "supervised", "federated", "stage"),
    "embed": Command(
        "embed --encoder pretrained --data store --out features.npz",
        "octjax.load_encoder('pretrained').embed(octjax.open_store('store').images)",
        "pretrain",
    ),
    "evaluate": Command(
        "evaluate --config label_efficiency:small --data store --workdir evaluation --label stage "
        "--encoder mine=pretrained",
        "octjax.evaluate('label_efficiency:small', 'store', 'evaluation', label='stage', "
        "encoders=dict(mine='pretrained'))",
        "pretrain",
    ),
    "predict": Command(
        "predict --model trained --data ../cohort/predicted.csv --out risks.csv",
        "octjax.predict('trained', '../cohort/predicted.csv', 'risks.csv')",
        "train",
    ),
    "predict-layers": Command(
        "predict --model unet --data ../cohort/predicted.csv --out outlines",
        "octjax.predict('unet', '../cohort/predicted.csv', 'outlines')",
        "train-layers",
    ),
    "validate": Command(
        "validate --model trained --data store --workdir validation --config.allow_overlap True",
        "octjax.validate('trained', 'store', 'validation', allow_overlap=True)",
        "train",
    ),
    "explain": Command(
        "explain --model trained --data ../cohort/explained.csv --out explanations",
        "octjax.explain('trained', '../cohort/explained.csv', 'explanations')",
        "train",
    ),
    "export": Command(
        "export trained --model --out model.safetensors",
        "octjax.export('trained', 'model.safetensors', model=True)",
        "train",
        ("small",),
    ),
    "report": Command(
        "report evaluation --out report.html", "octjax.report('evaluation', 'report.html')", "evaluate"
    ),
    "demo": Command("demo --smoke", None, sizes=("small",)),
}
"""Each comes after the one that it needs."""

NOTEBOOK = """
import sys, time, octjax
for cell in sys.argv[1:]:
    start = time.perf_counter()
    exec(cell)
    print("\\nseconds", time.perf_counter() - start)
"""


def with_needs(names: Sequence[str]) -> list[str]:
    needed = set(names)
    for name, command in reversed(COMMANDS.items()):
        if name in needed and command.needs:
            needed.add(command.needs)
    return [name for name in COMMANDS if name in needed]


def write_cohort(folder: Path, size: Size) -> int:
    """Writes the scans, with the manifests of those to predict and to explain, and returns their number."""
    manifest = pd.read_csv(octjax.simulate("oct", folder, patients=size.patients, size=SCAN_SIZE))
    new = manifest[["path", "spacing_y_um", "spacing_x_um"]]
    new[: size.predicted].to_csv(folder / "predicted.csv", index=False)
    new[: size.explained].to_csv(folder / "explained.csv", index=False)
    return len(manifest)


def time_commands(
    names: Sequence[str], size: Size, interface: str, folder: Path, xla: Path
) -> Iterator[float]:
    """Runs the commands in `folder`, which has a cache of features of its own, and yields their seconds."""
    values = size._asdict() | {"rows": SCAN_SIZE[0], "columns": SCAN_SIZE[1]}
    paths = [str(Path(octjax.__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    (folder / "cache/octjax").mkdir(parents=True)
    (folder / "cache/octjax/xla").symlink_to(xla)

    def python(*arguments: str) -> str:
        words = [sys.executable, *arguments]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{shlex.join(words)} failed:\n{done.stderr}")
        return done.stdout

    if interface == "python":
        printed = python("-c", NOTEBOOK, *(str(COMMANDS[name].python).format(**values) for name in names))
        yield from (float(line.split()[1]) for line in printed.splitlines() if line.startswith("seconds "))
        return
    for name in names:
        start = time.perf_counter()
        python("-m", "octjax", *COMMANDS[name].line.format(**values).split())
        yield time.perf_counter() - start


def measure(
    commands: Sequence[str], sizes: Sequence[str], interfaces: Sequence[str], scratch: Path
) -> Iterator[dict[str, Any]]:
    (xla := scratch / "xla").mkdir()
    scans = {size: write_cohort(scratch / size / "cohort", SIZES[size]) for size in sizes}
    compiled = set()
    for size, interface in product(sizes, interfaces):
        chosen = [
            x for x in commands if size in COMMANDS[x].sizes and (interface == "cli" or COMMANDS[x].python)
        ]
        names = with_needs(chosen)
        timed = time_commands(names, SIZES[size], interface, scratch / size / interface, xla)
        for name, seconds in zip(names, timed, strict=True):
            if name in chosen:
                row = {"command": name, "size": size, "interface": interface, "seconds": round(seconds, 2)}
                yield row | {"cohort_scans": scans[size], "compile_cached": name in compiled}
            compiled.add(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, choices in ("--commands", COMMANDS), ("--sizes", SIZES), ("--interfaces", INTERFACES):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    report: dict[str, Any] = {"hardware": records.hardware(*find_device()), "versions": records.versions()}
    report |= {
        "scan_size": SCAN_SIZE,
        "sizes": {name: SIZES[name]._asdict() for name in args.sizes},
        "rows": [],
    }
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(args.commands, args.sizes, args.interfaces, Path(scratch)):
            print(json.dumps(row))
            report["rows"].append(row)
            records.save(report, args.json)


if __name__ == "__main__":
    main()
