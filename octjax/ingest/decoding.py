"""Decodes the files of a table of scans, in parallel and in constant memory."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.progress import progress
from octjax.common.threads import in_order
from octjax.errors import InputError, some, warn
from octjax.ingest import formats
from octjax.ingest.annotations.reading import COLUMNS, Annotations, with_annotations
from octjax.ingest.checks.problems import Problems
from octjax.ingest.colours import IGNORED, ColourCheck
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.options import SCANNER_LAYERS, Options
from octjax.ingest.resizing import Resizing, remove_white_borders
from octjax.storage.roles import FILE_ROLES, SPACING_ROLES

logger = logging.getLogger(__name__)

GREY_WITHIN = 2
"""A scan is grey if its channels differ by at most this on average. It allows for JPEG noise and a marker."""
DARK_BELOW = 17
"""A scan that spans fewer grey levels shows next to nothing."""

_NEEDED = ["_origin", "_file", "_mask_file", "_layers_file", "frame", *FILE_ROLES, *SPACING_ROLES]
_NEEDED += COLUMNS


@dataclass(frozen=True)
class Decoded:
    image: np.ndarray
    """uint8, height × width × 1 or 3."""
    mask: np.ndarray | None
    layers: np.ndarray | None
    spacing_um: tuple[float, float]
    pixel_hash: str
    source_hash: str
    """Of the pixels as the file has them, so that a scan is recognised in a store of any size."""
    levels: tuple[int, int] = (0, 255)
    """The darkest and the brightest value before resizing."""
    mask_colours: dict[int, str | None] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    """How many of its mask's pixels are `ungraded`, and how many points of its surfaces were `coded`."""


def decode_scans(
    scans: pd.DataFrame,
    options: Options,
    problems: Problems,
    keep: Callable[[Decoded], None],
    colours: ColourCheck | None = None,
) -> pd.DataFrame:
    """Passes each valid scan to `keep`, in order, and records the errors of the others in `problems`.

    Returns the rows that were kept, with their two hashes and the spacing of the new pixels.
    """
    scans, repeated = with_annotations(scans)
    table = scans[~repeated].dropna(subset="_file").reindex(columns=_NEEDED)
    bad_rows = set(scans.index[problems.spoil(scans["_origin"])])
    rows = (
        {"index": index, **dict(zip(_NEEDED, cells, strict=True))}
        for index, *cells in table.itertuples(name=None)
    )
    by_file = (list(group) for _, group in groupby(rows, lambda row: row["_file"]))

    kept = np.zeros(len(scans), bool)
    hashes, spacings_um = np.zeros((len(scans), 2), "S32"), np.full((len(scans), 2), np.nan)
    colour, dark = np.zeros_like(kept), np.zeros_like(kept)
    blank = np.zeros_like(kept)
    surfaces, colours, left_out = None, colours or ColourCheck(), Counter[str]()
    decode = partial(_decode_file, options=options, drawn=Annotations(options))
    with progress("Reading scans", len(table)) as advance:
        for results in in_order(decode, by_file):
            for row, scan in results:
                if isinstance(scan, Decoded) and scan.layers is not None:
                    surfaces = surfaces or len(scan.layers)
                    if len(scan.layers) != surfaces:
                        scan = (
                            f"{row['layers_path']!r} has {len(scan.layers)} surfaces, and earlier files have "
                            f"{surfaces}. Give missing surfaces as NaN."
                        )
                if isinstance(scan, str):
                    problems.add(row["_origin"], scan)
                elif _is_blank(scan):
                    blank[row["index"]] = True
                elif (index := row["index"]) not in bad_rows:
                    keep(scan)
                    left_out.update(scan.left_out)
                    colours.add(row["mask_path"], scan.mask_colours)
                    kept[index], spacings_um[index] = True, scan.spacing_um
                    hashes[index] = scan.pixel_hash, scan.source_hash
                    colour[index], dark[index] = scan.image.shape[-1] == 3, _is_faint(scan)
            advance(len(results))

    colours.settle()
    _count_left_out(left_out, options)
    if blank.any():
        warn(
            f"Left out {blank.sum():,} blank B-scans of volumes whose others are not blank: "
            f"{some(list(scans['path'][blank].unique()))}."
        )
    _warn_of_colour_and_dark(scans["path"][kept], colour[kept] & (options.channels is None), dark[kept])
    columns = dict(zip(SPACING_ROLES, spacings_um.T, strict=True))
    columns |= dict(zip(("pixel_hash", "source_hash"), hashes.astype(str).T, strict=True))
    return scans.assign(**columns)[kept]


def _count_left_out(counts: Counter[str], options: Options) -> None:
    if options.mask_ignore is None and counts["ungraded"]:
        warn(
            f"{counts['ungraded']:,} pixels of the masks are taken as ungraded, as they are NaN, or 255 "
            "beside class numbers. They are neither learnt nor scored. If 255 is a class, list it in "
            "--mask-colours."
        )
    elif counts["ungraded"]:
        logger.info(f"{counts['ungraded']:,} pixels of the masks are ungraded.")
    elif options.mask_ignore is not None:
        warn(f"No mask has --mask-ignore {options.mask_ignore}. For a palette, give the index or the colour.")
    if counts["coded"]:
        warn(
            f"{counts['coded']:,} points of the surfaces are taken as untraced, as they are 0, -1 or one "
            "value far off the scan."
        )


def _warn_of_colour_and_dark(paths: pd.Series, colour: np.ndarray, dark: np.ndarray) -> None:
    if colour.any() and not colour.all():
        warn(
            f"{colour.sum():,} of {len(paths):,} scans have colour ({some(list(paths[colour]))}), so all get "
            "three channels. Pass --channels 1 to make all grey."
        )
    if dark.any():
        warn(
            f"{dark.sum():,} of {len(paths):,} scans are nearly black or have almost no contrast "
            f"({some(list(paths[dark]))}). Check that they are scans, and any --pixel-range."
        )


def _is_blank(scan: Decoded) -> bool:
    """Whether a scan is all black or all white. Such scans would join their patients, as duplicates."""
    return bool(scan.image.max() == 0 or scan.image.min() == 255)


def _is_faint(scan: Decoded) -> bool:
    return bool(scan.image.max() < DARK_BELOW or 0 < scan.levels[1] - scan.levels[0] < DARK_BELOW)


def _decode_file(
    rows: list[dict[str, Any]], options: Options, drawn: Annotations
) -> list[tuple[dict[str, Any], Decoded | str]]:
    """Decodes the rows of one file. Returns each row with its scan, or with an error message."""
    drawn = Annotations(options, shared=drawn)
    frames = [0 if pd.isna(row["frame"]) else int(row["frame"]) for row in rows]
    try:
        # Resizing is inside too, as a damaged file may decode to pixels of a shape that no picture has.
        with formats.reading(file := Path(rows[0]["_file"])):
            pictures = formats.read(file, frames, options)
            if any(row["_layers_file"] == row["_file"] for row in rows) and not kind_of(file):
                traced = formats.read_surfaces(file, options.scanner_layers or SCANNER_LAYERS)
                for row, frame in zip(rows, frames, strict=True):
                    row["_surfaces"] = traced[frame] if row["_layers_file"] == row["_file"] else None
            scans = [
                _preprocess(pixels, row, options, drawn) for row, pixels in zip(rows, pictures, strict=True)
            ]
            _refuse_blank(scans)
        return list(zip(rows, scans, strict=True))
    except formats.Unreadable as error:
        return [(row, f"{row['path']!r} {error}") for row in rows]


def _refuse_blank(scans: list[Decoded | str]) -> None:
    levels = [scan.levels for scan in scans if isinstance(scan, Decoded) and _is_blank(scan)]
    if len(levels) == len(scans):
        low, high = np.min(levels), np.max(levels)
        flags = "--pixel-range, --spacing-um and --remove-white-borders" if low < high else "--pixel-range"
        raise InputError(
            f"comes out blank: its pixels run from {low} to {high}, of 255. Check the file and {flags}."
        )


def _preprocess(
    pixels: np.ndarray, row: dict[str, Any], options: Options, drawn: Annotations
) -> Decoded | str:
    if pixels.shape[2:] not in ((), (3,)):
        raise InputError(f"has pixels of the shape {pixels.shape}. Export it as grey or RGB.")
    shape = pixels.shape[0], pixels.shape[1]
    source_um = _known_spacing((row["spacing_y_um"], row["spacing_x_um"]), options)
    mask, layers, left_out = None, None, {}
    colours: dict[int, str | None] = {}
    try:
        resizing = resizing_for(shape, source_um, options)
    except InputError as error:
        return f"{row['path']!r} {error}"
    try:
        if pd.notna(row["mask_path"]):
            classes, colours = drawn.mask(row, shape)
            mask, left_out["ungraded"] = resizing.mask(classes), int((classes == IGNORED).sum())
        if row.get("_surfaces") is not None:
            layers = resizing.layers(row["_surfaces"])
        elif pd.notna(row["layers_path"]):
            traced, left_out["coded"] = drawn.layers(row, shape)
            layers = resizing.layers(traced)
    except InputError as error:
        return str(error)

    image = resizing.image(remove_white_borders(pixels) if options.remove_white_borders else pixels)
    if image.ndim == 3 and (options.channels == 1 or _is_grey(image)):
        image = np.asarray(Image.fromarray(image).convert("L"))
    # Hashed before grey is widened, so that a scan has one hash in grey and in colour stores.
    pixel_hash = hashlib.sha256(image.tobytes()).hexdigest()[:32]
    spacing_um = options.spacing_um or (
        source_um[0] * shape[0] / image.shape[0],
        source_um[1] * shape[1] / image.shape[1],
    )
    source_hash = hashlib.sha256(f"{shape}".encode() + pixels.tobytes()).hexdigest()[:32]
    levels = int(pixels.min()), int(pixels.max())
    return Decoded(
        np.atleast_3d(image), mask, layers, spacing_um, pixel_hash, source_hash, levels, colours, left_out
    )


def _known_spacing(given_um: tuple[float, float], options: Options) -> tuple[float, float]:
    return options.source_spacing_um if options.source_spacing_um and np.isnan(given_um).any() else given_um


def resizing_for(shape: tuple[int, int], source_um: tuple[float, float], options: Options) -> Resizing:
    if options.spacing_um is None:
        return Resizing(shape, options.size, options.size)
    if np.isnan(source_um := _known_spacing(source_um, options)).any():
        raise InputError(
            "has no known pixel spacing. Add the columns spacing_y_um and spacing_x_um, "
            "or pass --source-spacing-um."
        )
    return Resizing.to_spacing(shape, options.size, source_um, options.spacing_um)


def scaled_uncropped(pixels: np.ndarray, spacing_um: tuple[float, float], options: Options) -> np.ndarray:
    """Scales a scan as `prepare` would, but crops nothing. It returns height × width × channels."""
    size = pixels.shape[0], pixels.shape[1]
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    scaled = resizing_for(size, spacing_um, options).scaled
    pixels = remove_white_borders(pixels) if options.remove_white_borders else pixels
    return np.atleast_3d(Resizing(size, scaled, scaled).image(pixels))


def _is_grey(image: np.ndarray) -> bool:
    red, green, blue = np.moveaxis(image.astype(np.int16), -1, 0)
    return (abs(red - green) + abs(green - blue) + abs(blue - red)).mean() / 2 <= GREY_WITHIN
