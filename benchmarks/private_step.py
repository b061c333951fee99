"""Times a private step of DINOv2-S's last block at 224×224, in octjax and in Opacus, with generated pixels.

    python benchmarks/private_step.py --json FILE

A step clips each patient's gradient, sums them, adds noise and takes a step of AdamW. Each patient has one
scan, as Opacus protects rows. Neither system's time includes the frozen blocks, whose outputs both keep.

octjax               a round of a private `train`, with secure noise, less the writing of its files
opacus               timm's block
opacus-class-token   that block rewritten to compute only the class token, as octjax's does

Opacus's noise is not secure. For each of its rows, the fastest of its modes, of float32 and bfloat16, and of
two sizes of piece is found first. The systems then take turns in one process.
"""

import argparse
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import throughput  # noqa: F401  (first: it finds octjax)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves PyTorch room on a GPU

# isort: split
from octjax.runtime import cpu

if __name__ == "__main__":
    cpu.set_up()  # before pyarrow is imported

# isort: split
import jax
import numpy as np
import pandas as pd
from backbones import take_turns
from PIL import Image
from throughput.peers import private_step as peer
from throughput.records import hardware, save, versions

import octjax
from octjax.federation.core.simulation import plan_simulation
from octjax.runtime.devices import DataMesh
from octjax.storage.store import Store
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task

SIZE = (224, 224)
HELD_OUT_PATIENTS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--patients", type=int, metavar="N", help="default: 128 on a CPU, else 2,048")
    parser.add_argument("--seconds", type=float, default=5, help="to time the slowest system for")
    arguments, device = parser.parse_args(), jax.devices()[0]
    patients = arguments.patients or (128 if device.platform == "cpu" else 2_048)
    report: dict[str, Any] = {"hardware": hardware(device.platform, device.device_kind), "patients": patients}
    report["versions"] = versions() | {name: version(name) for name in ("jax-privacy", "opacus")}
    save(report, arguments.json)  # a path that cannot be written fails now

    with tempfile.TemporaryDirectory() as folder:
        turn, precision = our_step(generated_store(Path(folder), patients))
        turns, settings = {"octjax": turn}, {"octjax": {"precision": precision}}
        tokens = peer.tokens_of(patients, device.platform)
        some = tokens[: max(peer.PIECES[device.platform])]
        tried = {one: trial(one, some) for one in peer.settings(device.platform)}
        for system, rewritten in ("opacus", False), ("opacus-class-token", True):
            best = max((one for one in tried if one.class_token_only == rewritten), key=tried.__getitem__)
            turns[system], settings[system] = peer.step(best, tokens), best._asdict()
        seconds = {system: np.array(taken) for system, taken in take_turns(turns, arguments.seconds).items()}

    report["rows"] = [
        {"system": system, **settings[system], "patients_per_second": round(patients / np.median(taken), 1)}
        | {"seconds": [round(x, 4) for x in np.quantile(taken, [0, 0.5, 1])], "turns": len(taken)}
        for system, taken in seconds.items()
    ]
    ours = seconds.pop("octjax")
    report["ratios"] = {system: round(statistics.median(x / ours), 2) for system, x in seconds.items()}
    report["tried"] = [one._asdict() | {"patients_per_second": round(rate, 1)} for one, rate in tried.items()]
    save(report, arguments.json)
    for row in report["rows"]:
        print(
            f"{row['system']:<19} {row['patients_per_second']:>10,.1f} patients/s  {settings[row['system']]}"
        )
    for system, ratio in report["ratios"].items():
        print(f"octjax ÷ {system} {ratio:.2f}")


def trial(setting: peer.Setting, tokens: Any) -> float:
    """Returns Opacus's patients a second, in the faster of two steps, or 0 if it cannot take them."""
    try:
        return len(tokens) / min(timeit.repeat(peer.step(setting, tokens), number=1, repeat=2))
    except RuntimeError as error:  # such as a lack of memory
        print(f"{setting} failed: {str(error).splitlines()[0]}")
        return 0.0


def generated_store(folder: Path, patients: int) -> Store:
    numbers, rng = np.arange(patients + HELD_OUT_PATIENTS), np.random.default_rng(0)
    scans = pd.DataFrame({"path": [f"{x}.png" for x in numbers], "patient_id": numbers, "ill": numbers % 2})
    for name in scans["path"]:
        Image.fromarray(rng.integers(256, size=SIZE, dtype=np.uint8)).save(folder / name, compress_level=0)
    held_out = np.where(numbers % 4 < 2, "val", "test")
    scans.assign(split=np.where(numbers < patients, "train", held_out)).to_csv(
        folder / "scans.csv", index=False
    )
    return octjax.prepare(folder / "scans.csv", folder / "store", size=SIZE)


def our_step(store: Store) -> tuple[Callable[[], object], str]:
    """Returns a turn, and the precision that a user gets."""
    changes = {"start_from": "random:dinov2_small", "input_size": SIZE, "trainable.blocks": 1}
    spec = read_spec(octjax.load_config("supervised", changes | {"privacy.epsilon": 8.0}), "train")
    run = plan_simulation(plan_task(spec, store, "ill"), DataMesh(), pooled=True)
    state = run.round(run.init())[0]  # The first round also counts the patients.
    return lambda: jax.block_until_ready(run.round(state)[0]), np.dtype(run.task.model.encoder.dtype).name


if __name__ == "__main__":
    main()
