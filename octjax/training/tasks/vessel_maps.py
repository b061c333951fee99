"""`octjax predict` with a vessel U-Net: a map for each photograph, and a manifest of the maps."""

from collections.abc import Iterator
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.files import Location, sync
from octjax.common.progress import progress
from octjax.common.threads import in_order
from octjax.errors import InputError
from octjax.inference.segmenter import VESSEL_FROM, Segmenter, load_segmenter
from octjax.ingest.decoding import scaled_uncropped
from octjax.ingest.map_manifest import (
    MAPS,
    holds_only_maps,
    map_manifest,
    say_how_to_prepare,
    stems,
    write_manifest,
)
from octjax.ingest.new_scans import THREADS, NewScans
from octjax.ingest.options import Options
from octjax.ingest.staging import staged_folder
from octjax.ingest.tables.opening import Sources
from octjax.networks.precision import activation_dtype
from octjax.runtime.compilations import keep_compilations
from octjax.storage.outputs import check_output_folder
from octjax.storage.run import Run
from octjax.storage.store import Store


class Scaled(NamedTuple):
    """A photograph or its map, at the scale that the network learnt."""

    row: int
    pixels: np.ndarray
    source_size: tuple[int, int]


def predict_maps(
    run: Run,
    source: Sources | Store,
    out: Location | None,
    overwrite: bool,
    precision: str,
    options: dict[str, Any],
) -> pd.DataFrame:
    """Writes the folder `out`, whole or not at all, and returns its manifest."""
    if out is None or Path(out).suffix == ".csv":
        raise InputError("A vessel U-Net writes a picture for each photograph, so give a folder as --out.")
    keep_compilations()
    segmenter = load_segmenter(run.path / Run.ENCODER, activation_dtype(precision))

    with staged_folder(Path(out), "set of vessel maps", holds_only_maps, overwrite) as folder:
        check_output_folder(Path(out), [source, options.get("labels")])
        new = NewScans.open(source, segmenter.preparation, options, folder.parent / "scratch")
        check_output_folder(Path(out), new.folders)
        (folder / MAPS).mkdir()
        paths = f"{MAPS}/" + stems(new.usable["path"]) + ".png"
        settings = Options(**segmenter.preparation | options)
        fractions = _write_maps(segmenter, new.each(partial(_scale, settings=settings)), paths, folder)
        write_manifest(manifest := map_manifest(new.scans, new.time, paths, fractions), folder)
    say_how_to_prepare(manifest, new.options, Path(out), "maps")
    return manifest


def _scale(row: int, pixels: np.ndarray, spacing_um: tuple[float, float], settings: Options) -> Scaled:
    return Scaled(row, scaled_uncropped(pixels, spacing_um, settings), (pixels.shape[0], pixels.shape[1]))


def _write_maps(
    segmenter: Segmenter, photographs: Iterator[Scaled], paths: pd.Series, folder: Path
) -> pd.Series:
    """Returns each readable row's vessel fraction. Threads decode and encode while the network runs."""
    names = paths.to_dict()

    def segmented() -> Iterator[Scaled]:
        behind, ahead = tee(photographs)
        with progress("Mapping vessels", len(names)) as advance:
            for photograph, vessels in zip(behind, segmenter.each(one.pixels for one in ahead), strict=True):
                yield photograph._replace(pixels=vessels)
                advance()

    def write(vessels: Scaled) -> tuple[int, float]:
        picture = Image.fromarray(vessels.pixels).resize(vessels.source_size[::-1], Image.Resampling.BILINEAR)
        picture.save(file := folder / names[vessels.row], compress_level=3)
        sync(file)
        return vessels.row, round(float((np.asarray(picture) >= VESSEL_FROM).mean()), 6)

    return pd.Series(dict(in_order(write, segmented(), THREADS)), dtype=float)
