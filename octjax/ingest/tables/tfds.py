"""TFDS datasets on this machine, as a source and as an export. Neither needs TensorFlow or a download."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.extras import require
from octjax.common.progress import progress
from octjax.errors import InputError
from octjax.ingest.limits import check_table
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.columns import SPLIT_NAMES
from octjax.ingest.tables.files import from_frame
from octjax.storage.store import Store

PREFIX = "tfds:"
METADATA_KEY = "octjax"
"""The key in the metadata of a dataset that was exported from a store."""

EXAMPLES_PER_SHARD = 10_000
RESERVED = ("image", "mask", "layers", "store_row")


def import_tfds() -> Any:
    tfds = require("tensorflow_datasets", "tfds", "TFDS")
    # Some versions look every dataset up in a public bucket, even one that is local.
    require("tensorflow_datasets.core.utils.gcs_utils", "tfds", "TFDS")._is_gcs_disabled = True
    return tfds


def unpack_dataset(source: str, scratch: Path) -> tuple[Table, dict[str, Path], str]:
    """Writes a dataset's pictures to `scratch`. Returns its table, the files by cell, and its cohort."""
    tfds = import_tfds()
    builder = _find(source, tfds)
    features = builder.info.features
    pictures = [name for name in features if isinstance(features[name], tfds.features.Image)]
    image = "image" if "image" in pictures else pictures[0] if len(pictures) == 1 else None
    if image is None:
        raise InputError(
            f"{source} needs one image feature, or one named image, among {', '.join(features)}.", "no-scans"
        )
    arrays = {"path": image, "mask_path": "mask", "layers_path": "layers"}
    arrays = {role: name for role, name in arrays.items() if name in features and features[name].shape != ()}
    scalars = [name for name in features if features[name].shape == ()]
    exported = (builder.info.metadata or {}).get(METADATA_KEY)
    total = builder.info.splits.total_num_examples
    check_table(source, rows=total)

    scratch.mkdir(parents=True)
    rows: list[dict[str, Any]] = []
    files: dict[str, Path] = {}
    with progress("Unpacking", total) as advance:
        for split in builder.info.splits:
            examples = builder.as_data_source(split=split)
            for index in range(len(examples)):
                example = examples[index]
                row = {name: _cell(example[name], features[name], tfds) for name in scalars}
                row["split" if split in SPLIT_NAMES else "tfds_split"] = split
                for role, name in arrays.items():
                    if exported and role != "path" and not row[role]:
                        continue
                    # The dataset's file name is kept, unless an earlier picture has the same one.
                    cell = str(row.get(role) or "").replace("\\", "/").strip()
                    row[role] = cell if cell and cell not in files else f"{cell or name}#{split}-{index}"
                    stem = scratch / str(len(files))
                    files[row[role]] = _save(example[name], stem, picture=name != "layers")
                rows.append(row)
                advance()

    frame = pd.DataFrame(rows)
    if exported:
        derived = ["store_row", "pixel_hash", "source_hash", "frame", "source_slice"]
        frame = frame.sort_values("store_row").drop(columns=derived, errors="ignore")
        if exported["time"] == "date":
            frame["date"] = pd.to_datetime(frame.pop("day"), unit="D")
    return from_frame(source, frame), files, exported["cohort"] if exported else builder.name


def _find(source: str, tfds: Any) -> Any:
    name = source.removeprefix(PREFIX)
    try:
        if Path(name, "dataset_info.json").is_file():
            builder = tfds.builder_from_directory(name)
        else:
            builder = tfds.core.read_only_builder.builder_from_files(name)
    except (tfds.core.DatasetNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"{name!r} is neither the folder of a TFDS dataset nor a dataset in TFDS_DATA_DIR. "
            "Build it first with `tfds build NAME --file_format=array_record`.",
            "not-found",
        ) from error
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(
            f"{source} is not in the ArrayRecord format, the one that is read without TensorFlow. "
            "Build it again with `tfds build NAME --file_format=array_record`.",
            "wrong-source",
        )
    return builder


def _cell(value: Any, feature: Any, tfds: Any) -> Any:
    if isinstance(feature, tfds.features.ClassLabel):
        return None if value < 0 else feature.int2str(int(value))
    value = value[()] if isinstance(value, np.ndarray) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _save(array: np.ndarray, stem: Path, picture: bool) -> Path:
    if not picture:
        np.save(file := stem.with_suffix(".npy"), array)
        return file
    file = stem.with_suffix(".tif" if array.dtype.kind == "f" else ".png")
    Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array).save(file, compress_level=1)
    return file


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
