"""Times the loader alone on a cached store of generated pixels, and pair indexing at two sizes of cohort.

python benchmarks/loader.py [--json FILE]

The loader goes from 208×256 scans to arrays on the device, in batches of 384 pairs. The cohorts have as many
scans for each patient as Holland et al.'s.
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import throughput  # noqa: F401  (first: it finds octjax)

# isort: split
import jax
import numpy as np
import pandas as pd
from throughput.cohort import SCAN_SHAPE
from throughput.records import hardware, save, versions

from octjax.data.loader import Loader
from octjax.data.pairs import LaterVisit, SameEye
from octjax.data.sampling import PartnerSampler, PatientSampler, Sampler
from octjax.runtime.devices import DataMesh

PAPER_SCANS, PAPER_PATIENTS = 170_427, 7_912  # Holland et al.
STORED_SCANS, PAIRS, WINDOWS, WINDOW_BATCHES = 20_000, 384, 7, 20
SAMPLERS: dict[str, Callable[[pd.DataFrame], Sampler]] = {
    "same_eye": lambda scans: PartnerSampler(scans, SameEye(), PAIRS, drop_unpaired=False),
    "later_visit": lambda scans: PatientSampler(scans, LaterVisit(), 128, pairs_per_epoch=25),
}


def cohort(scans: int) -> pd.DataFrame:
    """As many scans a patient as in the paper on average, but some have many more. Rows are in no order."""
    rng, patients = np.random.default_rng(0), round(scans * PAPER_PATIENTS / PAPER_SCANS)
    chances = rng.exponential(size=patients)
    patient = pd.Series(rng.choice(patients, scans, p=chances / chances.sum())).astype("str")
    eye, day = (
        pd.Series(rng.choice(["L", "R"], scans), dtype="str"),
        rng.integers(7 * 365, size=scans).astype(float),
    )
    return pd.DataFrame({"patient_id": patient, "eye": eye, "day": day, "slice": np.nan})


def time_loader(folder: Path) -> dict[str, float]:
    """From a memory map to arrays on the device. A view is one scan of a pair."""
    np.save(
        folder / "images.npy",
        np.random.default_rng(0).integers(256, size=(STORED_SCANS, *SCAN_SHAPE), dtype=np.uint8),
    )
    arrays = {"images": np.load(folder / "images.npy", mmap_mode="r")}
    loader = Loader(
        arrays, np.arange(STORED_SCANS), SAMPLERS["same_eye"](cohort(STORED_SCANS)), 0, DataMesh().split
    )
    rates = []
    with loader.batches(0, (1 + WINDOWS) * WINDOW_BATCHES) as batches:
        for _ in range(1 + WINDOWS):
            start = time.perf_counter()
            for batch in islice(batches, WINDOW_BATCHES):
                jax.block_until_ready(batch)
            rates.append(round(2 * PAIRS * WINDOW_BATCHES / (time.perf_counter() - start)))
    del rates[0]  # the warm-up
    return {"views_per_second": statistics.median(rates), "slowest": min(rates), "fastest": max(rates)}


def time_indexing(rule: str) -> dict[str, Any]:
    """The two sizes take turns. Memory is the peak of what indexing allocates, beyond the table itself."""
    tables = {scans: cohort(scans) for scans in (PAPER_SCANS, 1_700_000)}
    seconds: dict[int, list[float]] = {scans: [] for scans in tables}
    for _ in range(WINDOWS):
        for scans, table in tables.items():
            start = time.perf_counter()
            SAMPLERS[rule](table)
            seconds[scans].append(time.perf_counter() - start)
    sizes = []
    for scans, table in tables.items():
        tracemalloc.start()
        SAMPLERS[rule](table)
        megabytes = round(tracemalloc.get_traced_memory()[1] / 1e6, 1)
        tracemalloc.stop()
        sizes.append(
            {"scans": scans, "seconds": round(statistics.median(seconds[scans]), 3), "megabytes": megabytes}
        )
    ratios = {f"{name}_ratio": round(sizes[1][name] / sizes[0][name], 2) for name in ("seconds", "megabytes")}
    return {"rule": rule, "sizes": sizes, **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    path, device = parser.parse_args().json, jax.devices()[0]
    with tempfile.TemporaryDirectory() as folder:
        found = {"loader": time_loader(Path(folder)), "indexing": list(map(time_indexing, SAMPLERS))}
    save(found | {"hardware": hardware(device.platform, device.device_kind), "versions": versions()}, path)
    print(found["loader"], *found["indexing"], sep="\n")


if __name__ == "__main__":
    main()
