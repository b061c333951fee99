"""Writes a simulated cohort as an ordinary manifest with its files."""

import csv
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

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
    with _whole_folder(out) as folder:
        (folder / "images").mkdir()
        (folder / "layers").mkdir()
        write_patient = partial(_write_patient, folder, seed=seed, size=size)
        rows = []
        pool = ThreadPoolExecutor(min(_cores(), MOST_THREADS))
        try:
            with progress("Simulating patients", patients) as advance:
                for patient_rows in pool.map(write_patient, range(patients)):
                    rows += patient_rows
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _whole_folder(out: Path) -> Iterator[Path]:
    """Yields a hidden folder whose contents become those of `out` if the block ends without an error."""
    target = out.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose a new folder, or remove this one.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        home = target if target.exists() else target.parent
        scratch = tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=home)
    except OSError as error:
        raise InputError(
            f"Cannot create {out}: {error.strerror}. Choose a folder you can write to."
        ) from None
    with scratch:
        # The scratch folder is private to its owner; one made inside it has the usual permissions.
        folder = Path(scratch.name, "cohort")
        folder.mkdir()
        yield folder
        if home != target:
            folder.rename(target)
            return
        # An existing folder may be a mount point or someone's working directory, so it is filled, not
        # replaced. The manifest, which makes it a cohort, comes last.
        for entry in sorted(folder.iterdir(), key=Path.is_file):
            entry.rename(target / entry.name)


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
