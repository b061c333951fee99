"""Reads what each command wrote as named arrays, so that two runs of it can be compared."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from safetensors.numpy import load_file

from octjax.common.spreadsheets import read_csv
from octjax.storage.run import Run
from octjax.storage.store import open_store

Arrays = dict[str, np.ndarray]


def pictures(folder: Path) -> Arrays:
    return {"pixels": np.stack([np.asarray(Image.open(file)) for file in sorted(folder.rglob("*.png"))])}


def store(folder: Path) -> Arrays:
    opened = open_store(folder)
    return {"pixels": np.asarray(opened.images)} | _columns(opened.scans[["patient_id", "split"]])


def losses(folder: Path) -> Arrays:
    """A step that is not finite is skipped and training goes on, so it has to be looked for."""
    log = Run(folder).metrics
    if not np.isfinite(log["loss"].dropna()).all() or log.get("skipped", pd.Series([0])).any():
        raise FloatingPointError("Some steps were not finite.")
    return _columns(log.filter(regex=r"^step$|loss$|gradient_norm$"))


def results(folder: Path) -> Arrays:
    return _columns(Run(folder).results)


def features(file: Path) -> Arrays:
    with np.load(file) as archive:
        return {"features": archive["features"]}


def heat_maps(folder: Path) -> Arrays:
    with np.load(folder / "maps.npz") as archive:
        return {"maps": archive["maps"]}


def risks(file: Path) -> Arrays:
    """Not the predicted class, which rounding may change for a scan whose risk is at the threshold."""
    return _columns(read_csv(file).filter(like="risk"))


def weights(file: Path) -> Arrays:
    return load_file(file)


def text(file: Path) -> Arrays:
    """Without the pictures that a page embeds."""
    return {"text": np.array(re.sub(r"data:image/[^\"']+", "", file.read_text(encoding="utf-8")))}


def _columns(table: pd.DataFrame) -> Arrays:
    return {
        str(name): column.to_numpy(np.float64, na_value=np.nan)
        if pd.api.types.is_numeric_dtype(column)
        else column.to_numpy(str, na_value="")
        for name, column in table.items()
    }
