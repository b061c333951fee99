"""Finds the fovea and registers visits in simulated volumes and in phantoms, whose truth is known.

    python benchmarks/experiments/fovea.py --json FILE

Each simulated eye gives its first and its last volume. The surfaces are the true ones with 2 µm of noise,
so no network's errors count. A registration's error is the mean over the fovea and four points 1.5 mm from
it. Each phantom has two surfaces, and is scanned again, unchanged, 700 µm off centre.
The settings were chosen with --seed 1.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from phantoms import RETINA, Phantom, measure

from octjax.data.registration import en_face
from octjax.errors import OctjaxWarning
from octjax.simulation import cohort, volume
from octjax.simulation.scanner import spacing_um
from octjax.targets.segmentation.following import follow
from octjax.targets.segmentation.maps import Raster, Volume

SIZE, SLICES = (128, 256), 49
POINTS_UM = 1_500 * np.array([0, 1, 1j, -1, -1j])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--eyes", type=int, default=150, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", OctjaxWarning)  # of the failures, which are counted here
    rows = pd.DataFrame(on_simulated_eyes(arguments.eyes, arguments.seed))
    eyes, later = rows.query("not stranger"), rows.query("visit == 1 and surfaces == 11")
    report = {
        "simulated": True,
        "fovea": summarise(eyes, ["slices", "surfaces", "fluid"], "fovea_um", 100),
        "registration": summarise(later, ["slices", "stranger"], "registration_um", 50),
        "phantoms": summarise(on_phantoms(arguments.eyes // 3, arguments.seed), ["slices"], "change_um", 5),
    }
    for name in ("fovea", "registration", "phantoms"):
        print(name, pd.DataFrame(report[name]).to_string(index=False), sep="\n")  # type: ignore[call-overload]
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def summarise(rows: pd.DataFrame, by: list[str], error: str, bound: float) -> list[dict[str, Any]]:
    """An error is NaN where there was no answer, which counts as beyond the bound."""
    errors = rows.groupby(by)[error]
    table = errors.agg(cases="size", answered="count", median_um="median", worst_um="max")
    table[f"within_{bound}_um"] = errors.agg(lambda x: (x < bound).mean())
    return json.loads(table.round(3).reset_index().to_json(orient="records"))


def on_simulated_eyes(count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Each eye's last volume is also registered to the eye before it, a `stranger`, which should fail."""
    scans, before = pd.DataFrame({"patient_id": "p", "eye": "R", "day": [0, 1]}), None
    for visits in simulated_eyes(count, seed):
        true = [complex(x["true_fovea_x_um"], x["true_fovea_z_um"]) for x, *_ in visits]
        turn = np.exp(-1j * np.radians(visits[1][0]["true_rotation_deg"]))
        cases = [(visits, 11), (visits, 2), *([([before[0], visits[1]], 11)] if before else [])]
        for every in 1, 2, 4:
            for pair, surfaces in cases:
                spacings_um = every * volume.FIELD_UM / SLICES, volume.FIELD_UM / SIZE[1]
                made = [
                    Volume(
                        pd.Index([n]),
                        maps[: surfaces - (surfaces == 2), ::every],
                        *spacings_um,
                        "R",
                        True,
                        True,
                        views[:, ::every],
                        False,
                    )
                    for n, (_, maps, views) in enumerate(pair)
                ]
                for n, one in enumerate(follow(scans, made, RETINA)):
                    row = {"slices": one.maps.shape[1], "surfaces": surfaces, "stranger": pair is not visits}
                    row |= {"visit": n, "fluid": pair[n][0]["fluid"]}
                    if one.fovea and one.fovea.found:
                        row["fovea_um"] = abs(one.centre_um - true[n])
                    if motion := one.registered and one.registered.motion:
                        row["registration_um"] = abs(
                            motion(true[1] + POINTS_UM) - true[0] - turn * POINTS_UM
                        ).mean()
                    yield row
        before = visits


def simulated_eyes(count: int, seed: int) -> Iterator[list[tuple[dict[str, Any], np.ndarray, np.ndarray]]]:
    """Yields the labels, the maps and the en-face views of two visits, for one eye of each patient."""
    rng = np.random.default_rng(seed)
    while count:
        patient = volume.in_three_dimensions(rng, cohort.draw_patient(rng))
        scans = [x for x in volume.with_fixation(rng, cohort.draw_scans(rng, patient)) if x.eye.side == "R"]
        if len(scans) < 2:
            continue
        visits, count = [], count - 1
        for scan in scans[0], scans[-1]:
            images, surfaces, _, fluid_mm3 = volume.render(rng, patient, scan, SIZE, SLICES)
            depths_um = surfaces.swapaxes(0, 1) * spacing_um(SIZE)[0]
            depths_um += rng.normal(0, 2, depths_um.shape)
            maps = np.concatenate([depths_um[-1:] - depths_um[:1], np.diff(depths_um, axis=0)])
            visits.append(
                (scan.labels | {"fluid": fluid_mm3 > 0}, maps, np.stack(list(map(en_face, images)), axis=1))
            )
        yield visits


def on_phantoms(count: int, seed: int) -> pd.DataFrame:
    rng, rows = np.random.default_rng(seed), []
    for slices in np.repeat([13, 25, 49], count):
        eye, aside = Phantom.draw(rng, slices=slices), 700 * np.exp(2j * np.pi * rng.random())
        with tempfile.TemporaryDirectory() as name:
            folder, scans = Path(name), [eye.scan(), eye.scan(aside, rng.normal(0, 2), seed=1)]
            table = pd.DataFrame([eye.saved(folder, day, scan) for day, scan in enumerate(scans)])
            measure(RETINA, table, folder / "out", Raster(), scans[0].shape[1:])
            change = pd.read_csv(folder / "out" / "visits.csv")["thickness_total_central_um_change"][1]
        rows.append({"slices": slices, "change_um": abs(change)})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    main()
