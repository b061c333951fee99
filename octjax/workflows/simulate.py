"""Writes a simulated cohort as an ordinary manifest with its files."""

import csv
from contextlib import closing
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from octjax.data.staging import staged_folder
from octjax.data.threads import in_order
from octjax.errors import InputError
from octjax.progress import progress
from octjax.simulation import DEFAULT_PATIENTS, DEFAULT_SIZE, KINDS
from octjax.simulation.cohort import draw_patient, draw_scans, render
from octjax.simulation.scanner import spacing_um

SIDE_LIMITS = (16, 2048)
# Part of the work holds Python's lock, so that many threads would only queue for it.
MOST_THREADS = 4


def simulate(
    kind: str,
    out: str | Path,
    *,
    patients: int = DEFAULT_PATIENTS,
    seed: int = 0,
    size: tuple[int, int] = DEFAULT_SIZE,
) -> Path:
    """Simulates a cohort in the new or empty folder `out`, and returns the path of its manifest.

    A patient depends only on the seed and their number, so a small cohort is the start of a larger one.
    Every `size` (rows, columns) shows the same eyes and the same field of view.
    """
    _check_arguments(kind, patients, seed, size)
    out = Path(out).expanduser()
    with staged_folder(out, "cohort") as folder:
        (folder / "images").mkdir()
        (folder / "layers").mkdir()
        write_patient = partial(_write_patient, folder, seed=seed, size=size)
        rows = []
        written = in_order(write_patient, range(patients), MOST_THREADS)
        with closing(written), progress("Simulating patients", patients) as advance:
            for patient_rows in written:
                rows += patient_rows
                advance()
        with (folder / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
            manifest = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            manifest.writeheader()
            manifest.writerows(rows)
    return out / "manifest.csv"


def _check_arguments(kind: str, patients: int, seed: int, size: tuple[int, int]) -> None:
    def whole(value: Any, lowest: float, highest: float = np.inf) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and lowest <= int(value) <= highest

    if kind not in KINDS:
        raise InputError(f"There is no simulator for {kind!r}. Choose from: {', '.join(KINDS)}.")
    if not whole(patients, 1):
        raise InputError(f"patients is {patients!r}. Pass a whole number, 1 or more.")
    if not whole(seed, 0):
        raise InputError(f"seed is {seed!r}. Pass a whole number, 0 or more.")
    if not (isinstance(size, tuple | list) and len(size) == 2 and all(whole(n, *SIDE_LIMITS) for n in size)):
        raise InputError(
            f"size is {size!r}. Pass rows and columns, each a whole number from {SIDE_LIMITS[0]} to "
            f"{SIDE_LIMITS[1]}, such as {DEFAULT_SIZE}."
        )


def _write_patient(folder: Path, number: int, *, seed: int, size: tuple[int, int]) -> list[dict[str, Any]]:
    # Noise has its own stream, since how much of it is drawn depends on the size.
    rng, noise = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[number])).spawn(2)
    patient = draw_patient(rng)
    # With the seed in the id, patients of two simulated cohorts are never taken for one person.
    patient_id = f"sim{seed}-{number:04d}"
    spacing_y_um, spacing_x_um = spacing_um(size)
    rows = []
    for scan in draw_scans(rng, patient):
        date = patient.iso_date(scan.day)
        name = f"{patient_id}_{scan.eye.side}_{date}" + ("_retake" if scan.take else "")
        row = {
            "path": f"images/{name}.png",
            "patient_id": patient_id,
            "eye": scan.eye.side,
            "date": date,
            "site": patient.site.name,
            "layers_path": f"layers/{name}.npy",
            "spacing_y_um": round(spacing_y_um, 6),
            "spacing_x_um": round(spacing_x_um, 6),
            "simulated": "true",
            **scan.labels,
        }
        image, surfaces = render(noise, patient, scan, size)
        # Noise hardly compresses, so a higher level only costs time.
        Image.fromarray(image).save(folder / row["path"], compress_level=1)
        np.save(folder / row["layers_path"], surfaces)
        rows.append(row)
    return rows
