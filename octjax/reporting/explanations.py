"""The folder that `explain` writes. Unlike a report, its pages show scans and name patients."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import UInt8
from PIL import Image

from octjax.common.progress import progress
from octjax.common.spreadsheets import as_csv
from octjax.evaluation.explain.activation_maps import ActivationMaps
from octjax.evaluation.explain.explanations import Explanations, worst_errors
from octjax.reporting.rendering import TEMPLATES

INDEX, TABLE, ARRAYS = "index.html", "explanations.csv", "maps.npz"
SCANS_PER_PAGE = 50
RAISES, LOWERS, UNSEEN = np.array([[255, 90, 0], [0, 140, 255], [255, 255, 255]])
OPACITY, SATURATED_PERCENTILE = 0.65, 99
_OURS = re.compile(rf"{INDEX}|{TABLE}|{ARRAYS}|page-\d+\.html|(maps|scans|similar)(/\d+\.png)?")


def write_explanations(found: Explanations, table: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Fills an empty folder, and returns the table, which has a row for each scan, with the maps' paths."""
    maps, scans = found.maps, range(len(found.store))
    # One scale for all scans, or each healthy one would get a hot spot too.
    limit = float(np.percentile(np.abs(maps.maps), SATURATED_PERCENTILE)) or 1.0
    with progress("Drawing", len(scans)) as advance:
        for row in scans:
            _save(scan := found.store.images[row], folder / _picture("scans", row))
            _save(overlay(scan, maps, row, limit), folder / _picture("maps", row))
            advance()
    if (similar := found.similar) and similar.among.store is not found.store:
        for row in np.unique(similar.rows[similar.rows >= 0]):
            _save(similar.among.store.images[row], folder / _picture("similar", row))
    table = table.assign(map_path=[_picture("maps", row) for row in scans])
    (folder / TABLE).write_bytes(as_csv(table))
    centres: dict[str, Any] = {"row_centres": maps.rows.centres, "column_centres": maps.columns.centres}
    np.savez(
        folder / ARRAYS, maps=maps.maps, constant=maps.constant, path=table["path"].to_numpy(str), **centres
    )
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
    colour = np.where(hatched[..., None], UNSEEN, np.where(heat > 0, RAISES, LOWERS))
    opacity = OPACITY * np.where(hatched[..., None], 0.5, np.abs(heat))
    return np.round((1 - opacity) * scan.mean(axis=2, keepdims=True) + opacity * colour).astype(np.uint8)


def _write_pages(found: Explanations, table: pd.DataFrame, limit: float, folder: Path) -> None:
    scans, template = range(len(table)), TEMPLATES.get_template("explanations.html")
    pages = [scans[start : start + SCANS_PER_PAGE] for start in scans[::SCANS_PER_PAGE]]
    errors = int(table["error_rank"].count()) if found.truth else 0
    shared = {"found": found, "limit": limit, "errors": errors, "pages": pages, "picture": _picture}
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
