"""Reads traced surfaces from an array or a table, whichever way round it was saved."""

import csv
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage

from octjax.errors import BadFile
from octjax.ingest.annotations.mask_files import Fit, beside_scan
from octjax.ingest.formats import array_files
from octjax.ingest.formats.array_files import MATLAB, NUMPY, Stored, arranged, fitting_axes
from octjax.ingest.options import Options
from octjax.ingest.tables.files import decode_text

MAX_SURFACES = 64
USUAL_SURFACES = 16
"""Beside a volume with more slices than this, an array of slices × columns is one surface."""
MAX_TEXT_BYTES = 20_000_000
LAYER_NAMES = r".*(?:layer|surf|bound|seg|trac).*"
CODES = (0, -1)
"""Tools write these where nothing was traced."""


class Traced(NamedTuple):
    rows: np.ndarray
    """surfaces × columns, in pixel rows of the scan, with NaN for an unknown surface."""
    coded: int
    """How many points were codes for that."""


def read_layers(path: Path, fit: Fit, options: Options) -> list[Traced]:
    """Returns the surfaces of one B-scan, or of each of the scan's slices."""
    if array_files.kind_of(path):
        found = beside_scan(array_files.open_arrays(path, "layers", options.variables), path, fit, options)
    else:
        table = _from_cells(_cells(path), fit.shape[1])
        found = [Stored(NUMPY, table.shape, lambda: table)]
    if not (fitting := [one for one in found if _axes(one, fit)]):
        slices = f", for one or each of its {fit.slices:,} slices" * (fit.slices > 1)
        raise BadFile(
            f"holds {array_files.listed(found)}. It needs up to {MAX_SURFACES} surfaces × the scan's "
            f"{fit.shape[1]} columns{slices}. If this is a picture of the layers, list it as mask_path."
        )
    stored = array_files.choose(fitting, LAYER_NAMES, "layers")
    array = np.array(stored.load(), float)
    # With as many slices as surfaces, the surfaces are those that lie further apart.
    rows = max((arranged(array, axes, "zkx") for axes in _axes(stored, fit)), key=_spread)
    coded = _is_code(rows, fit.shape[0])
    rows = np.where(coded | ~np.isfinite(rows), np.nan, rows)
    _check_unit(rows[~np.isnan(rows)], fit.shape[0])
    first_row = 1 if stored.kind == MATLAB else 0
    return [Traced(one - first_row, int(codes.sum())) for one, codes in zip(rows, coded, strict=True)]


def _axes(stored: Stored, fit: Fit) -> list[str]:
    """Returns the orders that fit, in which k counts surfaces. Only a doubt about z and k leaves several."""
    one_surface = fit.slices > USUAL_SURFACES or len(stored.shape) == 3
    orders = [*map("".join, permutations("zkx")), *("zx", "xz") * one_surface, "kx", "xk", "x"]
    found = [
        axes
        for axes in fitting_axes(stored.sides, orders, {"z": fit.slices, "x": fit.shape[1]})
        if "k" not in axes or stored.sides[axes.index("k")] <= MAX_SURFACES
    ]
    if found and len(found[0]) == 3:
        return [axes for axes in found if axes.index("x") == found[0].index("x")]
    return found[:1]


def _spread(rows: np.ndarray) -> float:
    steps = np.diff(rows, axis=1)
    return float(np.median(steps[np.isfinite(steps)])) if np.isfinite(steps).any() else 0.0


def _is_code(rows: np.ndarray, height: int) -> np.ndarray:
    """A run of 0 or -1 is a tracing only if its surface climbs to it. Other codes lie far off the scan."""
    coded = np.isin(rows, CODES)
    along = np.zeros((3, 3, 3), bool)
    along[1, 1] = True
    climbed = ndimage.binary_propagation(~coded & (abs(rows) <= 3), along, coded)
    climbed &= ~coded.all(axis=1, keepdims=True) | (rows.shape[1] == 1)
    far = np.isfinite(rows) & (abs(rows - height / 2) > 1.5 * height)
    return (coded & ~climbed) | (far & (len(np.unique(rows[far])) <= 2))


def _check_unit(rows: np.ndarray, height: int) -> None:
    if not rows.size:
        return
    if (abs(rows - height / 2) > height / 2 + 1).mean() > 0.5 or (rows.max() < 2 < height / 8 and rows.any()):
        raise BadFile(
            f"has surfaces from {rows.min():g} to {rows.max():g}, but its scan has {height:,} rows. Give "
            "them in pixels from the top, and not in µm, mm or fractions."
        )


def _cells(path: Path) -> pd.DataFrame:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise BadFile(f"has more than the limit of {MAX_TEXT_BYTES:,} bytes. Save it as .npy.")
    if path.suffix.lower() == ".xlsx":
        return pd.read_excel(path, header=None, dtype=str, keep_default_na=False)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".dat"):
        raise BadFile("is not a file of surfaces: give .npy, .npz, .mat, .csv, .tsv, .txt or .xlsx.")
    text = decode_text("cannot be read: it", path.read_bytes())[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(("# ", "sep="))]
    most = {mark: max((line.count(mark) for line in lines), default=0) for mark in "\t;|,"}
    mark = next((mark for mark in most if most[mark] and 2 * most[mark] >= most[","] - 1), None)
    cells = pd.DataFrame(csv.reader(lines, delimiter=mark) if mark else map(str.split, lines), dtype="str")
    return cells.fillna("")


def _from_cells(cells: pd.DataFrame, width: int) -> np.ndarray:
    """Returns the numbers, without the titles, names and counts that stand around them."""
    text = pd.Series(cells.to_numpy(str).ravel()).str.strip()
    numbers = pd.to_numeric(text.str.replace(",", ".").str.replace("−", "-"), errors="coerce")
    blank = text.str.fullmatch(r"(?i)[-–.?]*|#?n/?a|-?nan|none|null")
    values, words, empty = (
        np.array(x).reshape(cells.shape) for x in (numbers.astype(float), numbers.isna() & ~blank, text == "")
    )

    kept = [np.arange(side) for side in values.shape]
    for axis in (0, 1, 0, 1):  # A header may hide behind a column of names, and the other way round.
        numbers_left, words_left = (np.moveaxis(x[np.ix_(*kept)], axis, 0) for x in (values, words))
        unused = np.asarray(empty.all(axis=1 - axis))[kept[axis]]
        kept[axis] = kept[axis][_lines_of_data(numbers_left, words_left, unused, width)]
    if (places := np.argwhere(words[np.ix_(*kept)])).size:
        row, column = kept[0][places[0, 0]], kept[1][places[0, 1]]
        raise BadFile(f"has {cells.iat[row, column]!r} in column {column + 1}, which is not a number.")
    return values[np.ix_(*kept)]


def _lines_of_data(values: np.ndarray, words: np.ndarray, unused: np.ndarray, width: int) -> np.ndarray:
    """Says which lines to keep. A blank one stays if it may be a column of the scan, or a middle surface."""
    kept, begun = np.ones(len(values), bool), False
    if len(values) == width:
        return kept
    for number, line in enumerate(values):
        counts = len(line) > 2 and line[1] in (0, 1, 2) and (np.diff(line[1:]) == 1).all()
        counts |= len(values) == width + 1 and number == 0 and np.array_equal(line, range(len(line)))
        # Once the numbers have begun, a line with only a name is an untraced surface.
        heading = np.isnan(line).all() and words[number].sum() > begun
        kept[number] = not (heading or (counts and (len(line) >= width or not begun)))
        if not (kept[number] or begun):
            kept[:number] = False
        begun = begun or (kept[number] and not np.isnan(line).all())
    # Spreadsheets leave blank lines after the numbers, and under a title.
    filled = np.flatnonzero(kept & ~unused)
    for number in (
        [*range(len(kept) - 1, filled[-1], -1), *range(filled[0] * ~kept[0])] if filled.size else []
    ):
        kept[number] &= kept.sum() == width
    return kept
