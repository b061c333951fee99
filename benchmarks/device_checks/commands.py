"""Runs octjax's commands at smoke size and in float32, on one side: the device or the CPU."""

import io
import shlex
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Command(NamedTuple):
    line: str  # run in the side's own folder
    output: str
    reader: str  # the function of `outputs` that reads it
    tolerance: float


EXACT = 0.0  # for what is computed on the host, or copied
ONE_PASS = 1e-4  # float32 meets this, and TF32's or bfloat16's products do not
FITTED = 1e-2  # Adam's first steps follow a gradient's sign, so they magnify rounding
GREY_LEVEL = 1e-2  # of a map whose lightest pixel is at least 100
RANKS = 2e-2  # an AUROC on few scans jumps when two near-equal scores swap, and so does a pixel's class

# After `prepare`, both sides read the CPU's stores and runs, so a difference is the command's own.
_OCT, _VESSELS = "--data ../cpu/store", "--data ../cpu/vessel-store"
_LABEL, _FLOAT32 = "--label stage", "--config.precision=float32"
_TEST = "--precision float32 --config.resamples 100"
COMMANDS = {
    "simulate oct": Command("simulate oct --out oct --patients 60 --size 32x40", "oct", "pictures", EXACT),
    "prepare": Command(
        "prepare oct/manifest.csv --out store --size 32x40 --split 50/20/30", "store", "store", EXACT
    ),
    "inspect": Command("inspect store --json", "inspect.log", "text", EXACT),
    "simulate rop": Command("simulate rop --out rop --patients 30 --size 32x40", "rop", "pictures", EXACT),
    "prepare masks": Command(
        "prepare rop/masked.csv --out vessel-store --size 32x40", "vessel-store", "store", EXACT
    ),
    "pretrain": Command(
        f"pretrain --config byol_me:smoke {_OCT} --workdir pretrained {_FLOAT32}",
        "pretrained",
        "losses",
        FITTED,
    ),
    "train": Command(
        f"train --config supervised:smoke {_OCT} {_LABEL} --workdir trained {_FLOAT32}",
        "trained",
        "losses",
        FITTED,
    ),
    "train vessel_unet": Command(
        f"train --config vessel_unet:smoke {_VESSELS} --workdir unet {_FLOAT32}", "unet", "losses", FITTED
    ),
    "train layers": Command(
        f"train --config layer_surfaces:smoke {_OCT} --workdir layers {_FLOAT32}", "layers", "losses", FITTED
    ),
    "train masks": Command(
        f"train --config segmentation:smoke {_VESSELS} --workdir masks {_FLOAT32}", "masks", "losses", FITTED
    ),
    "federate": Command(
        f"federate --config supervised:smoke {_OCT} {_LABEL} --workdir federated {_FLOAT32}",
        "federated",
        "losses",
        FITTED,
    ),
    "evaluate": Command(
        f"evaluate --config label_efficiency:smoke {_OCT} {_LABEL} --encoder pretrained=../cpu/pretrained "
        f"--workdir evaluation {_FLOAT32}",
        "evaluation",
        "results",
        RANKS,
    ),
    "embed": Command(
        f"embed --encoder ../cpu/pretrained {_OCT} --out features.npz --precision float32",
        "features.npz",
        "features",
        ONE_PASS,
    ),
    "predict": Command(
        f"predict --model ../cpu/trained {_OCT} --out risks.csv --precision float32",
        "risks.csv",
        "risks",
        ONE_PASS,
    ),
    "predict maps": Command(
        f"predict --model ../cpu/unet {_VESSELS} --out maps --precision float32",
        "maps",
        "pictures",
        GREY_LEVEL,
    ),
    "explain": Command(f"explain --model ../cpu/trained {_OCT} --out heat", "heat", "heat_maps", ONE_PASS),
    "validate": Command(
        f"validate --model ../cpu/trained {_OCT} --workdir validation {_TEST} --config.allow_overlap True",
        "validation",
        "results",
        RANKS,
    ),
    "validate layers": Command(
        f"validate --model ../cpu/layers {_OCT} --workdir errors {_TEST}", "errors", "results", RANKS
    ),
    "validate masks": Command(
        f"validate --model ../cpu/masks {_VESSELS} --workdir dice {_TEST}", "dice", "results", RANKS
    ),
    "export": Command(
        "export ../cpu/pretrained --out encoder.safetensors", "encoder.safetensors", "weights", EXACT
    ),
    "report": Command(
        "report ../cpu/pretrained ../cpu/trained --out report.html", "report.html", "text", EXACT
    ),
}
STAGES = (
    (("simulate oct", "prepare", "inspect"), ("simulate rop", "prepare masks")),
    (("pretrain",), ("train",), ("train vessel_unet",), ("federate",), ("train layers", "train masks")),
    (
        ("evaluate",),
        ("embed", "predict", "predict maps"),
        ("explain", "validate"),
        ("validate layers", "validate masks", "export", "report"),
    ),
)
"""A stage needs those before it. Its chains can run side by side, and each chain runs in order."""


def results_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.results.npz"


def run_commands(folder: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each command, and keeps the results of each that succeeds in its `results_file`."""
    from device_checks import outputs  # here, as the process that only plans the parts needs none of it
    from octjax.__main__ import main

    for name in names:
        command, start, printed, notes = COMMANDS[name], time.perf_counter(), io.StringIO(), io.StringIO()
        print(f"octjax {command.line}")  # for the log of a part that hangs
        try:
            with chdir(folder):
                if name == "prepare masks":
                    _write_masks(Path("rop"))
                with redirect_stdout(printed), redirect_stderr(notes):
                    status = main(shlex.split(command.line))
                if status:
                    raise SystemExit(status)
                Path(f"{name}.log").write_text(printed.getvalue(), encoding="utf-8")
                np.savez(results_file(Path(), name), **getattr(outputs, command.reader)(Path(command.output)))
        except SystemExit as ended:
            yield {
                "command": name,
                "error": f"exited with {ended.code}",
                "log": notes.getvalue().splitlines(),
            }
        except Exception:
            yield {"command": name, "error": "failed", "log": traceback.format_exc().splitlines()}
        else:
            yield {"command": name, "seconds": round(time.perf_counter() - start, 1)}


def _write_masks(cohort: Path) -> None:
    """No simulator draws photographs, so the U-Net learns the lighter pixels of the simulated vessel maps."""
    import pandas as pd
    from PIL import Image

    manifest = pd.read_csv(cohort / "manifest.csv")[["path", "patient_id"]]
    manifest["mask_path"] = [f"mask-{number}.png" for number in range(len(manifest))]
    for path, mask_path in zip(manifest["path"], manifest["mask_path"], strict=True):
        pixels = np.asarray(Image.open(cohort / path).convert("L"))
        Image.fromarray(255 * (pixels > pixels.mean()).astype(np.uint8)).save(cohort / mask_path)
    manifest.to_csv(cohort / "masked.csv", index=False)
