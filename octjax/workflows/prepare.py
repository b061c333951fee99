"""From a manifest to a store."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from octjax.data.roles import ALWAYS
from octjax.data.splits import assign_splits, join_groups
from octjax.data.store import FORMAT_VERSION, Store, fingerprint, open_store
from octjax.progress import progress


def prepare(source: str | Path, out: str | Path, size: tuple[int, int] = (208, 256)) -> Store:
    source, out = Path(source), Path(out)
    text = ("path", "patient_id", "eye", "site", "group_id", "split")
    scans = pd.read_csv(source, dtype=dict.fromkeys(text, "str"))
    if "date" in scans:
        scans["day"] = (pd.to_datetime(scans.pop("date")) - pd.Timestamp(0)).dt.days
    for role in ALWAYS:
        column = scans[role] if role in scans else pd.Series(np.nan, scans.index)
        scans[role] = column.astype("str" if role in text else float)
    out.mkdir(parents=True)
    images = np.lib.format.open_memmap(out / "images.npy", "w+", np.uint8, (len(scans), *size, 1))
    with progress("Reading", len(scans)) as advance:
        for row, path in enumerate(scans["path"]):
            image = Image.open(source.parent / path).convert("L")
            images[row, ..., 0] = image.resize(size[::-1], Image.Resampling.BILINEAR)
            advance()
    images.flush()
    scans["pixel_hash"] = [hashlib.sha256(image.tobytes()).hexdigest()[:32] for image in images]
    scans["group_id"] = join_groups(scans)
    scans["split"] = scans["split"].fillna(assign_splits(scans))
    scans.to_parquet(out / "scans.parquet")
    record = {
        "format_version": FORMAT_VERSION,
        "fingerprint": fingerprint(scans),
        "cohort": source.resolve().parent.name,
        "spacing_um": None,
        "shapes": {"images": images.shape},
    }
    (out / "store.json").write_text(json.dumps(record))
    return open_store(out)
