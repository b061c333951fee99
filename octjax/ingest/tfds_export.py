"""A store as a TFDS dataset of ArrayRecord files, written without TensorFlow."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.progress import progress
from octjax.ingest.tables.tfds import METADATA_KEY, import_tfds
from octjax.storage.store import Store

EXAMPLES_PER_SHARD = 10_000
RESERVED = ("image", "mask", "layers", "store_row")


def write_dataset(store: Store, folder: Path) -> None:
    """Writes an example per scan, with `image`, `store_row`, its columns, and any `mask` and `layers`.

    Missing text is "" and a missing number NaN.
    """
    tfds = import_tfds()
    scans = store.scans.drop(columns="split").rename(columns={name: f"{name}_original" for name in RESERVED})
    scans = scans.assign(store_row=np.arange(len(scans)))
    scans = scans.fillna({name: "" for name in scans if scans[name].dtype == "str"})

    features = {name: _feature(column, tfds) for name, column in scans.items()}
    features["image"] = tfds.features.Image(shape=store.images.shape[1:], encoding_format="png")
    if store.masks is not None:
        features["mask"] = tfds.features.Image(shape=(*store.masks.shape[1:], 1), encoding_format="png")
    if store.layers is not None:
        features["layers"] = tfds.features.Tensor(shape=store.layers.shape[1:], dtype=np.float32)

    name = re.sub("[^a-z0-9]+", "_", f"octjax {store.cohort}".lower()).strip("_")
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), module_name="")
    info = tfds.core.DatasetInfo(
        builder=identity,
        description="Retinal scans, exported from an octjax store.",
        features=tfds.features.FeaturesDict(features),
        metadata=tfds.core.MetadataDict(
            {METADATA_KEY: {"cohort": store.cohort, "time": store.recorded.time}}
        ),
    )
    writer = tfds.core.SequentialWriter(info, EXAMPLES_PER_SHARD, file_format="array_record")
    writer.initialize_splits(sorted(store.scans["split"].unique()))
    with progress("Writing", len(scans)) as advance:
        rows = zip(store.scans["split"], scans.itertuples(index=False), strict=True)
        for row, (split, cells) in enumerate(rows):
            example = dict(zip(scans, cells, strict=True), image=_png(store.images[row]))
            if store.masks is not None:
                example["mask"] = _png(store.masks[row][..., None])
            if store.layers is not None:
                example["layers"] = np.asarray(store.layers[row])
            writer.add_examples({split: [example]})
            advance()
    writer.close_all()


def _feature(column: pd.Series, tfds: Any) -> Any:
    if column.dtype == "str":
        return tfds.features.Text()
    if column.dtype.kind == "f":  # Examples hold floats in 32 bits, unless they are written as bytes.
        return tfds.features.Tensor(shape=(), dtype=np.float64, encoding="bytes")
    return tfds.features.Scalar(dtype=column.dtype.type)


def _png(pixels: np.ndarray) -> bytes:
    """Encodes pixels as PNG, because TFDS would need TensorFlow to do it."""
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()
