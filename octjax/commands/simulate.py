"""Writes a simulated cohort as an ordinary manifest with its files."""

import csv
import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from octjax.common.threads import with_progress
from octjax.errors import BadOption, InputError
from octjax.ingest.staging import staged_folder
from octjax.simulation import cohort, rop_cohort, trial, volume
from octjax.simulation.scanner import spacing_um
from octjax.storage.volumes import MACULAR_RASTER

DEFAULT_PATIENTS = {"oct": 500, "rop": rop_cohort.STUDY_INFANTS}
DEFAULT_SIZE = {"oct": (208, 256), "rop": (240, 320)}
SCENARIOS = ("clinic", "trial")  # of the OCT scans
SIDE_LIMITS = (16, 2048)
SLICE_LIMITS = (2, 512)
PATIENTS_WITH_VOLUMES = 100
# Part of the work holds the GIL, so more threads would only wait for it.
MOST_THREADS = 4


def simulate(
    kind: str,
    out: str | Path,
    *,
    patients: int | None = None,
    seed: int = 0,
    size: tuple[int, int] | None = None,
    scenario: str | None = None,
    slices: int | None = None,
) -> Path:
    """Writes a simulated cohort: images, and their manifest.

    A patient of the OCT cohort depends only on the seed and their number, so a small cohort is the start of a
    larger one.

    Args:
        kind ({oct,rop}): `oct` gives B-scans of eyes followed for macular degeneration. `rop` gives vessel
            maps of preterm infants at seven sites, graded for plus disease.
        out (--out DIR): A new or empty folder.
        patients (--patients N): Each has about ten scans, twenty in the trial, or six maps. By default there
            are 500 for oct, 1,200 in the trial, 100 with volumes, and 867 for rop, whose sites all grow in
            proportion.
        seed (--seed S): Another seed gives other patients.
        size (--size HxW): In pixels; by default 208x256 for oct and 240x320 for rop. Every size shows the
            same eyes and the same field of view.
        scenario (--scenario {clinic,trial}): For oct. `clinic`, the default, has all stages, irregular visits
            and three sites. `trial` has intermediate AMD, scanned monthly for two years, for forecasts.
        slices (--slices N): For oct. Gives the same eyes as volumes of N B-scans, with lesions away from the
            centre, and errors of fixation and rotation. By default, there is one B-scan, through the fovea.

    Returns:
        The manifest's path.
    """
    if kind not in DEFAULT_SIZE:
        raise InputError(
            f"There is no simulator for {kind!r}. Choose from: {', '.join(DEFAULT_SIZE)}.", "unknown-name"
        )
    if scenario is not None and (kind != "oct" or scenario not in SCENARIOS):
        raise InputError(
            f"{kind} has no scenario {scenario!r}. Only oct has any: {', '.join(SCENARIOS)}.", "unknown-name"
        )
    in_trial = scenario == "trial"
    if slices is not None and (kind != "oct" or not _is_whole(slices, *SLICE_LIMITS)):
        raise BadOption(
            f"slices is {slices!r}. Only oct has volumes, of {SLICE_LIMITS[0]} to {SLICE_LIMITS[1]} slices."
        )
    if patients is None and slices:
        patients = PATIENTS_WITH_VOLUMES
    if patients is None:
        patients = trial.PATIENTS if in_trial else DEFAULT_PATIENTS[kind]
    size = DEFAULT_SIZE[kind] if size is None else size
    for name, value, lowest in (("patients", patients, 1), ("seed", seed, 0)):
        if not _is_whole(value, lowest):
            raise BadOption(f"{name} is {value!r}. Pass a whole number, {lowest} or more.")
    if not (
        isinstance(size, tuple | list) and len(size) == 2 and all(_is_whole(n, *SIDE_LIMITS) for n in size)
    ):
        raise BadOption(
            f"size is {size!r}. Pass rows and columns, each a whole number from {SIDE_LIMITS[0]} to "
            f"{SIDE_LIMITS[1]}, such as {DEFAULT_SIZE[kind]}."
        )
    write: Callable[..., list[dict[str, Any]]]
    if kind == "oct":
        write = partial(_write_patient, in_trial=in_trial, slices=slices)
        subfolders = ["images", "layers", *["masks"] * bool(slices)]
    else:
        # Counts and kappas belong to whole sites, so all infants are drawn before any is written.
        infants = rop_cohort.draw_infants(np.random.default_rng(seed), patients)
        write, subfolders = partial(_write_infant, infants=infants), ["images"]
    out = Path(out).expanduser()
    with staged_folder(out, "cohort") as folder:
        for name in subfolders:
            (folder / name).mkdir()
        write = partial(write, folder, seed=seed, size=size)
        written = with_progress("Simulating patients", write, range(patients), most_threads=MOST_THREADS)
        rows = [row for of_patient in written for row in of_patient]
        with (folder / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
            manifest = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            manifest.writeheader()
            manifest.writerows(rows)
    return out / "manifest.csv"


def _is_whole(value: Any, lowest: float, highest: float = math.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and lowest <= int(value) <= highest


def _write_patient(
    folder: Path, number: int, *, in_trial: bool, slices: int | None, seed: int, size: tuple[int, int]
) -> list[dict[str, Any]]:
    # Noise has its own stream, since how much of it is drawn depends on the size.
    streams = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[number])).spawn(5)
    scenario, prefix, (rng, noise) = (
        (trial, "trial", streams[2:4]) if in_trial else (cohort, "sim", streams[:2])
    )
    patient = scenario.draw_patient(rng)
    if slices:  # What only a volume has comes from a stream of its own, so the rest is drawn as without it.
        patient = volume.in_three_dimensions(streams[4], patient)
    # With the seed in the id, patients of two simulated cohorts are never taken for one person.
    patient_id = f"{prefix}{seed}-{number:04d}"
    spacing_y_um, spacing_x_um = spacing_um(size)
    rows = []
    scans = scenario.draw_scans(rng, patient)
    for scan in volume.with_fixation(streams[4], scans) if slices else scans:
        date = patient.iso_date(scan.day)
        name = f"{patient_id}_{scan.eye.side}_{date}" + ("_retake" if scan.take else "")
        row = {
            "path": f"images/{name}.{'tif' if slices else 'png'}",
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
        if slices:
            images, surfaces, masks, fluid_mm3 = volume.render(noise, patient, scan, size, slices)
            row |= {
                "true_fluid_mm3": round(fluid_mm3, 6),
                "mask_path": f"masks/{name}.tif",
                "volume_pattern": MACULAR_RASTER,
                "first_slice": "superior",
                "spacing_z_um": round(volume.FIELD_UM / slices, 6),
            }
            _save_stack(images, folder / row["path"])
            _save_stack(masks, folder / row["mask_path"], compression="packbits")
        else:
            image, surfaces = cohort.render(noise, patient, scan, size)
            # Noise hardly compresses, so a higher level only costs time.
            Image.fromarray(image).save(folder / row["path"], compress_level=1)
        np.save(folder / row["layers_path"], surfaces)
        rows.append(row)
    return rows


def _save_stack(pages: np.ndarray, path: Path, **how: Any) -> None:
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others, **how)


def _write_infant(
    folder: Path, number: int, *, infants: list[rop_cohort.Infant], seed: int, size: tuple[int, int]
) -> list[dict[str, Any]]:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[number]))
    infant = infants[number]
    patient_id = f"rop{seed}-{number:04d}"
    rows = []
    for photograph, image in zip(infant.photographs, rop_cohort.render(rng, infant, size), strict=True):
        path = f"images/{patient_id}_{photograph.side}_week{photograph.week:02d}.png"
        Image.fromarray(image).save(folder / path, compress_level=1)
        rows.append(
            {
                "path": path,
                "patient_id": patient_id,
                "eye": photograph.side,
                "week": photograph.week,
                "site": infant.site.name,
                "simulated": "true",
                "reference": photograph.reference,
                "clinical": photograph.clinical,
                "severity": math.floor(1000 * photograph.severity) / 1000,  # Never rounded up into a grade.
                "vessel_fraction": round(float(np.mean(image >= 128)), 6),
                "gestational_age_weeks": infant.gestation_weeks,
                "birth_weight_g": infant.birth_weight_g,
                "postmenstrual_age_weeks": round(infant.first_age_weeks + photograph.week, 1),
            }
        )
    return rows
