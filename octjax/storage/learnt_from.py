"""Records whom a run learnt from, so that `overlap.py` can look for them among the test patients."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.errors import InputError
from octjax.storage.run import Run
from octjax.storage.store import Store

IDENTITY = ["cohort", "patient_id", "pixel_hash", "source_hash", "preparation"]
"""The first release wrote only the first three, so the others may be missing."""
_SHAPING_PIXELS = ("spacing_um", "source_spacing_um", "pixel_range", "remove_white_borders")


def identities(store: Store, rows: object) -> pd.DataFrame:
    """Identifies these scans: by patient id within their cohort, by their source's pixels anywhere, and by
    their stored pixels among the scans of one `preparation`."""
    options = store.recorded.options
    shaping = [store.images.shape[1:3], options.channels == 1]
    shaping += [getattr(options, name) for name in _SHAPING_PIXELS]
    return _as_identities(store.scans.iloc[rows].assign(cohort=store.cohort, preparation=json.dumps(shaping)))


def pixel_ranges(scans: pd.DataFrame) -> pd.Series:
    """Returns, as text, the --pixel-range by which each of these identities was scaled before its digests."""

    def pixel_range(preparation: str) -> str:
        span = json.loads(preparation)[_SHAPING_PIXELS.index("pixel_range") - len(_SHAPING_PIXELS)]
        return str(span and list(map(float, span)))

    return scans["preparation"].map({one: pixel_range(one) for one in scans["preparation"].dropna().unique()})


def seen_by(run: Run) -> pd.DataFrame:
    """Returns the scans that a run learnt from, itself or through the run that it started from."""
    try:
        return _as_identities(pd.read_parquet(run.path / Run.TRAINED_ON))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{run.path / Run.TRAINED_ON} is missing or damaged, so nobody can tell whom the run trained on. "
            "Restore it, or run the training command again.",
            "damaged-run",
        ) from error


def completed(seen: pd.DataFrame, store: Store) -> pd.DataFrame:
    """Fills in what an older run did not record of its scans, wherever the store has the same pixels."""
    known = identities(store, slice(None)).groupby("pixel_hash")[["source_hash", "preparation"]].first()
    seen = seen.reset_index(drop=True)
    return seen.fillna(known.reindex(seen["pixel_hash"]).reset_index(drop=True))


def _as_identities(scans: pd.DataFrame) -> pd.DataFrame:
    return scans.reindex(columns=IDENTITY).astype("str")


def run_behind(source: object) -> Run | None:
    """Returns the run that an encoder comes from, given the run or its weights file. Otherwise None."""
    if not isinstance(source, str | Path | Run):
        return None
    path = Path(source).expanduser()
    folder = path.parent if path.name == Run.ENCODER else path
    # timm's folders have a config.json too.
    return Run(folder) if (folder / Run.RECORD).is_file() and (folder / Run.ENCODER).is_file() else None


def has_no_patient(scans: pd.DataFrame) -> np.ndarray:
    """Which scans count as patients of their own, as after --patient-per-image."""
    pairs = zip(scans["patient_id"], scans["path"], strict=True)
    return np.array([f"/{patient}".endswith(f"/{path}") for patient, path in pairs], bool)
