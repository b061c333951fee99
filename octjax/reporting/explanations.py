"""The folder that `explain` writes. Unlike a report, its pages show scans and name patients."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from octjax.common.progress import progress
from octjax.common.spreadsheets import as_csv
from octjax.evaluation.explain.activation_maps import ActivationMaps
from octjax.evaluation.explain.explanations import Explanations, worst_errors
from octjax.evaluation.explain.slices import Slices
from octjax.inference.input_check import REJECTED
from octjax.inference.scans import identifying_columns
from octjax.reporting.rendering import TEMPLATES
from octjax.storage.store import Store

INDEX, TABLE, SLICES, ARRAYS = "index.html", "explanations.csv", "slices.csv", "maps.npz"
SCANS_PER_PAGE = 50
RAISES, LOWERS, UNSEEN = np.array([[255, 90, 0], [0, 140, 255], [255, 255, 255]])
OPACITY, SATURATED_PERCENTILE = 0.65, 99
EN_FACE_WIDTH, BARS_WIDTH = 300, 80  # in pixels
_OURS = re.compile(
    rf"{INDEX}|{TABLE}|{SLICES}|{ARRAYS}|page-\d+\.html|(maps|scans|similar|en-face)(/\d+\.png)?"
)


def write_explanations(found: Explanations, table: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Fills an empty folder, and returns the table, which has a row for each scan or unit, with its map."""
    maps, slices, store = found.maps, found.slices, found.store
    scans = slices.deciding[slices.deciding >= 0] if slices else np.arange(len(store))
    # One scale for all scans, or each healthy one would get a hot spot too.
    limit = float(np.percentile(np.abs(maps.maps[scans]), SATURATED_PERCENTILE)) or 1.0
    with progress("Drawing", len(scans)) as advance:
        for row in scans.tolist():
            _save(scan := found.store.images[row], folder / _picture("scans", row))
            _save(overlay(scan, maps, row, limit), folder / _picture("maps", row))
            advance()
    if similar := found.similar:
        own = similar.among.store is store
        for row in np.setdiff1d(similar.rows[similar.rows >= 0], scans if own else []):
            _save(similar.among.store.images[row], folder / _picture("scans" if own else "similar", row))
    if slices:
        _write_slices(store, maps, slices, folder)
    table = table.assign(map_path=[_picture("en-face" if slices else "maps", row) for row in table.index])
    (folder / TABLE).write_bytes(as_csv(table))
    centres: dict[str, Any] = {"row_centres": maps.rows.centres, "column_centres": maps.columns.centres}
    paths = store.scans["path"].to_numpy(str)
    np.savez(folder / ARRAYS, maps=maps.maps, constant=maps.constant, path=paths, **centres)
    _write_pages(found, table, limit, folder)
    return table


def holds_only_explanations(folder: Path) -> bool:
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    return {INDEX, TABLE, ARRAYS} <= names and all(map(_OURS.fullmatch, names))


def overlay(
    scan: np.ndarray, maps: ActivationMaps, row: int, limit: float
) -> UInt8[np.ndarray, "height width 3"]:
    """Tints a scan in grey by its map, fully at ± `limit`, and hatches what the model does not see."""
    heat = np.clip(maps.on_scan(row) / limit, -1, 1)[..., None]
    down, across = np.indices(scan.shape[:2])
    seen = np.isin(down, maps.rows.seen) & np.isin(across, maps.columns.seen)
    hatched = ~seen & ((down + across) % 6 == 0)
    return _tinted(scan.mean(axis=2, keepdims=True), heat, hatched[..., None])


def en_face(store: Store, maps: ActivationMaps, slices: Slices, unit: int, limit: float) -> np.ndarray:
    """Draws a volume from the front, with a row for each slice, tinted by its map's sums over depth.

    Beside each slice is a bar of all that it adds, and the rank of one that decided.
    """
    rows, _, aspect = slices.volume(store, unit)
    size = EN_FACE_WIDTH, round(EN_FACE_WIDTH * np.clip(aspect, 0.3, 2))
    grey = store.images[rows].mean(axis=(1, 3), dtype=np.float32)
    low, high = np.percentile(grey, [1, 99])
    heat = maps.maps[rows].sum(axis=1) @ maps.columns.weights.T / limit
    grey, heat = (
        np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.NEAREST))[
            ..., None
        ]
        for values in (30 + 190 * np.clip((grey - low) / max(high - low, 1), 0, 1), heat.clip(-1, 1))
    )
    picture = Image.new("RGB", (size[0] + BARS_WIDTH, size[1]), "white")
    picture.paste(Image.fromarray(_tinted(grey, heat, np.zeros(1, bool))))
    draw, edges = ImageDraw.Draw(picture), np.linspace(0, size[1], len(rows) + 1)
    lengths = (BARS_WIDTH - 20) * np.abs(slices.adds[rows]) / (np.abs(slices.adds[rows]).max() or 1)
    for row, length, top, bottom in zip(rows, lengths, edges, edges[1:], strict=False):
        bar = size[0] + 3, top, size[0] + 3 + length, max(bottom - 2, top)
        draw.rectangle(bar, tuple(RAISES if slices.adds[row] > 0 else LOWERS))
        for rank in np.flatnonzero(slices.deciding[unit] == row):
            middle = np.clip((top + bottom) / 2, 6, size[1] - 6)
            draw.text((bar[2] + 3, middle - 7), str(rank + 1), "black", font_size=12)
    return np.asarray(picture)


def _tinted(grey: np.ndarray, heat: np.ndarray, hatched: np.ndarray) -> UInt8[np.ndarray, "height width 3"]:
    colour = np.where(hatched, UNSEEN, np.where(heat > 0, RAISES, LOWERS))
    opacity = OPACITY * np.where(hatched, 0.5, np.abs(heat))
    return np.round((1 - opacity) * grey + opacity * colour).astype(np.uint8)


def _write_slices(store: Store, maps: ActivationMaps, slices: Slices, folder: Path) -> None:
    columns = maps.maps[slices.deciding[:, 0]].sum(axis=1)
    limit = float(np.percentile(np.abs(columns), SATURATED_PERCENTILE)) or 1.0
    with progress("Drawing from the front", len(slices.outputs)) as advance:
        for unit in range(len(slices.outputs)):
            _save(en_face(store, maps, slices, unit, limit), folder / _picture("en-face", unit))
            advance()
    table = pd.DataFrame({"unit": slices.index + 1, **identifying_columns(store)})
    (folder / SLICES).write_bytes(as_csv(table.assign(position=slices.positions, adds=slices.adds)))


def _write_pages(found: Explanations, table: pd.DataFrame, limit: float, folder: Path) -> None:
    scans, template = range(len(table)), TEMPLATES.get_template("explanations.html")
    pages = [scans[start : start + SCANS_PER_PAGE] for start in scans[::SCANS_PER_PAGE]]
    errors = int(table["error_rank"].count()) if found.truth else 0
    shared = {"found": found, "limit": limit, "errors": errors, "pages": pages, "picture": _picture}
    shared["labelled"] = len(table.dropna(subset=["truth", "predicted"])) if found.truth else 0
    shared["rejected"] = int(table["input_check"].eq(REJECTED).sum())
    shown: list[Iterable[int]] = [worst_errors(table, bool(found.model.target.class_names)), *pages]
    for number, rows in enumerate(shown):
        cards = [(row, table.iloc[row].dropna().to_dict(), _similar(found, row)) for row in rows]
        page = template.render(shared, number=number, cards=cards)
        (folder / (f"page-{number}.html" if number else INDEX)).write_text(page, encoding="utf-8")


def _similar(found: Explanations, row: int) -> list[tuple[str, Any, float, str]]:
    """Returns the picture, label, similarity and path of each labelled scan that is shown beside this one."""
    if not (similar := found.similar):
        return []
    among, place = similar.among, "scans" if similar.among.store is found.store else "similar"
    return [
        (_picture(place, other), among.labels[other], similarity, among.store.scans["path"][other])
        for other, similarity in zip(similar.rows[row], similar.similarities[row], strict=True)
        if other >= 0
    ]


def _picture(place: str, row: int) -> str:
    return f"{place}/{row:06d}.png"


def _save(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(path, compress_level=3)
