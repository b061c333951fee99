"""Decodes the files of a table of scans, in parallel and in constant memory."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.progress import progress
from octjax.common.threads import in_order
from octjax.errors import BadFile, InputError, some, warn
from octjax.ingest import formats
from octjax.ingest.annotations.colours import Colours, check_colours
from octjax.ingest.annotations.reading import COLUMNS, Annotations, Row, with_annotations
from octjax.ingest.checks.problems import Problems
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.limits import MAX_PIXELS
from octjax.ingest.options import SCANNER_LAYERS, Options
from octjax.ingest.resizing import Resizing, remove_white_borders
from octjax.storage.roles import FILE_ROLES, IGNORED, SPACING_ROLES

logger = logging.getLogger(__name__)

GREY_WITHIN = 2
"""A scan is grey if its channels differ by at most this on average. It allows for JPEG noise and a marker."""
DARK_BELOW = 17
"""A scan that spans fewer grey levels shows next to nothing."""

_NEEDED = ["_origin", "_file", "_mask_file", "_layers_file", "frame", *FILE_ROLES, *SPACING_ROLES]
_NEEDED += COLUMNS
_FACTS = dict.fromkeys(SPACING_ROLES, "float") | {"pixel_hash": "str", "source_hash": "str"}
_FACTS |= {"_colour": "bool", "_faint": "bool"}


class Decoded(NamedTuple):
    image: np.ndarray
    """uint8, height × width × 1 or 3."""
    mask: np.ndarray | None
    layers: np.ndarray | None
    facts: tuple[Any, ...]
    """Its values of `_FACTS`."""
    levels: tuple[int, int]
    """The darkest and the brightest value before resizing."""
    blank: bool
    """Whether it is all black or all white. Such scans would join their patients, as duplicates."""
    mask_colours: dict[int, str | None]
    left_out: dict[str, int]
    """How many of its mask's pixels are `ungraded`, and how many points of its surfaces were `coded`."""


def decode_scans(
    scans: pd.DataFrame,
    options: Options,
    problems: Problems | None = None,
    keep: Callable[[Decoded], None] = lambda scan: None,
    colours: Colours | None = None,
) -> pd.DataFrame:
    """Passes each valid scan to `keep`, in order, and records the errors of the others in `problems`.

    Returns the rows that were kept, with their two hashes and the spacing of the new pixels. The masks'
    colours are held against any `colours`, and added to them.
    """
    if scans.empty:
        return scans.assign(pixel_hash="", source_hash="")
    problems, colours = problems or Problems(), {} if colours is None else colours
    scans, repeated = with_annotations(scans)
    table = scans[~repeated].dropna(subset="_file")
    bad_rows = set(scans.index[problems.spoil(scans["_origin"])])

    facts, blank, surfaces, left_out = {}, [], None, Counter[str]()
    decode = partial(_decode_file, options=options, drawn=Annotations(options))
    with progress("Reading scans", len(table)) as advance:
        for row, scan in chain.from_iterable(in_order(decode, rows_by_file(table))):
            if isinstance(scan, str):
                problems.add(row["_origin"], scan)
            elif scan.layers is not None and len(scan.layers) != (surfaces := surfaces or len(scan.layers)):
                fault = f"{row['layers_path']!r} has {len(scan.layers)} surfaces, and earlier files have"
                problems.add(row["_origin"], f"{fault} {surfaces}. Give missing surfaces as NaN.")
            elif scan.blank:
                blank.append(row["path"])
            elif row["index"] not in bad_rows:
                keep(scan)
                left_out.update(scan.left_out)
                for pair in scan.mask_colours.items():
                    colours.setdefault(pair, row["mask_path"])
                facts[row["index"]] = scan.facts
            advance()

    check_colours(colours)
    kept = pd.DataFrame(facts.values(), pd.Index(facts, dtype=int), list(_FACTS)).astype(_FACTS)
    scans = scans.loc[kept.index].assign(**kept)
    _warn(scans, blank, left_out, options)
    return scans


def rows_by_file(scans: pd.DataFrame) -> Iterator[list[Row]]:
    """Yields the rows that follow each other with one file, so that a volume is decoded once for them all."""
    table = scans.reindex(columns=_NEEDED).itertuples(name=None)
    rows = (dict(zip(("index", *_NEEDED), cells, strict=True)) for cells in table)
    # A store's rows have no file, and go one by one.
    return (list(x) for _, x in groupby(rows, lambda row: row["_file" if "_file" in scans else "index"]))


def frames_of(rows: list[Row]) -> list[int]:
    return [0 if pd.isna(row["frame"]) else int(row["frame"]) for row in rows]


def _warn(kept: pd.DataFrame, blank: list[str], left_out: Counter[str], options: Options) -> None:
    if options.mask_ignore is None and left_out["ungraded"]:
        warn(
            f"{left_out['ungraded']:,} pixels of the masks are taken as ungraded, as they are NaN, or 255 "
            "beside class numbers. They are neither learnt nor scored. If 255 is a class, list it in "
            "--mask-colours.",
            "ungraded",
        )
    elif left_out["ungraded"]:
        logger.info(f"{left_out['ungraded']:,} pixels of the masks are ungraded.")
    elif options.mask_ignore is not None:
        warn(
            f"No mask has --mask-ignore {options.mask_ignore}. For a palette, give the index or the colour.",
            "ungraded",
        )
    if left_out["coded"]:
        warn(
            f"{left_out['coded']:,} points of the surfaces are taken as untraced, as they are 0, -1 or one "
            "value far off the scan.",
            "ungraded",
        )
    if blank:
        paths = some(list(dict.fromkeys(blank)))
        warn(
            f"Left out {len(blank):,} blank B-scans of volumes whose others are not blank: {paths}.",
            "blank-scans",
        )
    if options.channels is None and 0 < len(colour := list(kept["path"][kept["_colour"]])) < len(kept):
        warn(
            f"{len(colour):,} of {len(kept):,} scans have colour ({some(colour)}), so all get three "
            "channels. Pass --channels 1 to make all grey.",
            "colour-scans",
        )
    if faint := list(kept["path"][kept["_faint"]]):
        warn(
            f"{len(faint):,} of {len(kept):,} scans are nearly black or have almost no contrast "
            f"({some(faint)}). Check that they are scans, and any --pixel-range.",
            "blank-scans",
        )


def _decode_file(rows: list[Row], options: Options, drawn: Annotations) -> list[tuple[Row, Decoded | str]]:
    """Decodes the rows of one file. Returns each row with its scan, or with an error message."""
    drawn = Annotations(options, shared=drawn)
    frames = frames_of(rows)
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
            levels = [scan.levels for scan in scans if isinstance(scan, Decoded) and scan.blank]
            if len(levels) == len(scans) and "blank-scans" in options.accept:
                scans = [cast(Decoded, scan)._replace(blank=False) for scan in scans]
            elif len(levels) == len(scans):
                low, high = np.min(levels), np.max(levels)
                flags = "--pixel-range" + ", --spacing-um and --remove-white-borders" * bool(low < high)
                raise BadFile(
                    f"comes out blank: its pixels run from {low} to {high}, of 255. "
                    f"Check the file and {flags}."
                )
        return list(zip(rows, scans, strict=True))
    except BadFile as error:
        return [(row, f"{row['path']!r} {error}") for row in rows]


def _preprocess(pixels: np.ndarray, row: Row, options: Options, drawn: Annotations) -> Decoded | str:
    if pixels.shape[2:] not in ((), (3,)):
        raise BadFile(f"has pixels of the shape {pixels.shape}. Export it as grey or RGB.")
    shape = pixels.shape[0], pixels.shape[1]
    source_um = _known_spacing((row["spacing_y_um"], row["spacing_x_um"]), options)
    mask, layers, left_out, colours = None, None, {}, dict[int, str | None]()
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
    image = grey_if_nearly(image, always=options.channels == 1)
    spacing_um = options.spacing_um or (source_um[n] * shape[n] / image.shape[n] for n in (0, 1))
    # The first is taken before grey is widened, so that a scan has one hash in grey and in colour stores.
    # The second is of the pixels as the file has them, so that it is recognised in a store of any size.
    hashes = (
        hashlib.sha256(x).hexdigest()[:32] for x in (image.tobytes(), f"{shape}".encode() + pixels.tobytes())
    )
    low, high, brightest = int(pixels.min()), int(pixels.max()), image.max()
    facts = *spacing_um, *hashes, image.ndim == 3, brightest < DARK_BELOW or 0 < high - low < DARK_BELOW
    blank = brightest == 0 or image.min() == 255
    return Decoded(np.atleast_3d(image), mask, layers, facts, (low, high), blank, colours, left_out)


def _known_spacing(given_um: tuple[float, float], options: Options) -> tuple[float, float]:
    return options.source_spacing_um if options.source_spacing_um and np.isnan(given_um).any() else given_um


def resizing_for(shape: tuple[int, int], source_um: tuple[float, float], options: Options) -> Resizing:
    if options.spacing_um is None:
        return Resizing(shape, options.size, options.size)
    if np.isnan(source_um := _known_spacing(source_um, options)).any():
        raise BadFile(
            "has no known pixel spacing. Add the columns spacing_y_um and spacing_x_um, "
            "or pass --source-spacing-um."
        )
    height, width = (round(shape[axis] * source_um[axis] / options.spacing_um[axis]) for axis in (0, 1))
    if min(height, width) < 2 or height * width > MAX_PIXELS:
        raise BadFile(
            f"would have {height:,}×{width:,} pixels at that spacing; its own is {source_um[0]:g}×"
            f"{source_um[1]:g}. Check that both are in µm."
        )
    return Resizing(shape, (height, width), options.size)


def scaled_uncropped(pixels: np.ndarray, spacing_um: tuple[float, float], options: Options) -> np.ndarray:
    """Scales a scan as `prepare` would, but crops nothing. It returns height × width × channels."""
    size = pixels.shape[0], pixels.shape[1]
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    scaled = resizing_for(size, spacing_um, options).scaled
    pixels = remove_white_borders(pixels) if options.remove_white_borders else pixels
    return np.atleast_3d(Resizing(size, scaled, scaled).image(pixels))


def grey_if_nearly(image: np.ndarray, always: bool = False) -> np.ndarray:
    """Drops the channels of a scan that has next to no colour."""
    if image.ndim == 3 and (always or _is_grey(image)):
        return np.asarray(Image.fromarray(image).convert("L"))
    return image


def _is_grey(image: np.ndarray) -> bool:
    red, green, blue = np.moveaxis(image.astype(np.int16), -1, 0)
    return (abs(red - green) + abs(green - blue) + abs(blue - red)).mean() / 2 <= GREY_WITHIN
