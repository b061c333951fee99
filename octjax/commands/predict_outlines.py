"""`octjax predict` with a model of surfaces or masks: a file for each scan, a manifest, and measurements.

manifest.csv       the scans with their new outlines and measurements, for `octjax prepare`
outlines/          a .npy file of surfaces, or a .png mask, for each scan, at the scan's own size
confidence/        for each point or pixel of those, from 0 to 1
scans/             copies of the B-scans that had no picture file of their own
measurements.csv   a row for each scan; volumes.csv and visits.csv have one for each volume and visit
maps/              each volume's thicknesses in µm: layers or classes × slices × columns
measurements.html  the first maps and courses, drawn
"""

import logging
import re
from collections.abc import Generator, Mapping
from contextlib import closing
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.files import sync
from octjax.common.progress import progress
from octjax.common.spreadsheets import as_csv
from octjax.common.threads import in_order
from octjax.errors import InputError, some, warn
from octjax.inference.outliner import Outliner, ScaledScan
from octjax.ingest.map_manifest import MANIFEST, carried_columns, say_how_to_prepare, stems, write_manifest
from octjax.ingest.new_scans import THREADS, NewScans
from octjax.ingest.staging import staged_folder
from octjax.ingest.tables.opening import Sources
from octjax.reporting.outline_pictures import MEASUREMENTS, MOST_SHOWN, write_measurements
from octjax.storage.outputs import check_output_folder
from octjax.storage.roles import SPACING_ROLES, given_roles, source_slices
from octjax.storage.store import Store
from octjax.storage.volumes import is_plausible
from octjax.targets.segmentation import Outlines
from octjax.targets.segmentation.base import Drawn
from octjax.targets.segmentation.maps import Raster, volumes
from octjax.targets.segmentation.measurements import VISIT, courses, scan_measures
from octjax.training.tasks.outlined_scans import scales

logger = logging.getLogger(__name__)

SCANS_TABLE, VOLUMES_TABLE, VISITS_TABLE = "measurements.csv", "volumes.csv", "visits.csv"
SOURCE, CONFIDENCE, OUTLINES, COPIES, MAPS = "source", "confidence", "outlines", "scans", "maps"
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
_DIGITS = 7


class _Read(NamedTuple):
    row: int
    path: str
    scan: ScaledScan
    scanned_columns: np.ndarray


def predict_outlines(
    outliner: Outliner,
    source: Sources | Store,
    out: Path | None,
    overwrite: bool,
    raster: Raster,
    options: dict[str, Any],
) -> pd.DataFrame:
    """Writes the folder `out`, whole or not at all, and returns its manifest."""
    if out is None or out.suffix == ".csv":
        raise InputError("This model writes a file for each scan, so give a folder as --out.")
    with staged_folder(out, "set of outlines", _holds_only_outlines, overwrite) as folder:
        check_output_folder(out, [source, options.get("labels")])
        new = NewScans.open(
            source, outliner.preparation | {"slices": "all"}, options, folder.parent / "scratch"
        )
        check_output_folder(out, new.folders)
        files, measures, profiles = _outline(outliner, new, folder)
        scans = new.scans.loc[files.index]
        carried = carried_columns(scans, new.time, [SOURCE, *measures])
        manifest = pd.concat([files, pd.DataFrame(carried), scans["path"].rename(SOURCE), measures], axis=1)
        write_manifest(manifest := manifest.reset_index(drop=True), folder)
        scans = scans.assign(slice=source_slices(scans))
        _write_table(
            scans, ["path", "patient_id", "eye", "day", "slice"], new.time, measures, folder / SCANS_TABLE
        )
        _write_volumes_and_visits(outliner.outlines, new, measures, profiles, raster, folder)
        for file in folder.glob("*/*"):
            sync(file)
    logger.info(f"The measurements of {len(manifest):,} scans are in {out / SCANS_TABLE}.")
    say_how_to_prepare(manifest, new.options, out, "outlines")
    return manifest


def _outline(
    outliner: Outliner, new: NewScans, folder: Path
) -> tuple[pd.DataFrame, pd.DataFrame, dict[int, np.ndarray]]:
    """Writes each scan's files. By row, it returns their paths, the measures, and the profiles of slices.

    Threads read and write while the network runs.
    """
    outlines, listed = outliner.outlines, new.usable
    names, spacings_um = stems(listed["path"]), listed.reindex(columns=SPACING_ROLES).to_numpy(float)
    scale_of = dict(zip(listed.index, scales(spacings_um), strict=True))
    cells = listed.reindex(columns=["_file", "frame", "slice"]).to_dict("index")
    if any(outlines.unit(scale)[0] == "pixels" for scale in scale_of.values()):
        known = np.logical_and(*map(is_plausible, SPACING_ROLES, spacings_um.T))
        warn(
            f"The spacing of {(~known).sum():,} of {len(listed):,} scans is unknown or not in µm, so all "
            "measurements are in each scan's own pixels. Add the columns spacing_y_um and spacing_x_um, or "
            "pass --source-spacing-um."
        )
    for name in (OUTLINES, CONFIDENCE, COPIES):
        (folder / name).mkdir()

    def read(row: int, pixels: np.ndarray, spacing_um: tuple[float, float]) -> tuple[int, _Read | None]:
        if pixels.min() == pixels.max():
            return row, None
        scan = outliner.scale(pixels, spacing_um)
        path = _own_picture(cells[row], folder.parent) or f"{COPIES}/{names[row]}.png"
        if path.startswith(COPIES):
            Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(folder / path)
        return row, _Read(row, path, scan, _scanned_columns(pixels))

    def not_blank() -> Generator[_Read, None, None]:
        with progress("Outlining scans", len(listed)) as advance:
            for row, one in new.each(read):
                if one:
                    yield one
                else:
                    blank.append(listed["path"][row])
                advance()

    def write(outlined: tuple[_Read, Drawn]) -> tuple[int, Any]:
        (row, path, _, scanned_columns), drawn = outlined
        files = {"path": path, outlines.role: f"{OUTLINES}/{names[row]}{outlines.suffix}"}
        outlines.write(drawn.outlines, folder / files[outlines.role])
        np.save(folder / CONFIDENCE / f"{names[row]}.npy", drawn.confidence.astype(np.float16))
        seen = outlines.within(drawn.outlines, scanned_columns)
        profile = outlines.profiles(seen).astype(np.float32) if pd.notna(cells[row]["slice"]) else None
        return row, (files, scan_measures(outlines, seen, scale_of[row]), profile)

    blank: list[str] = []
    with closing(not_blank()) as scans:  # after an error, no thread may go on writing to the folder
        behind, ahead = tee(scans)
        found = dict(in_order(write, zip(behind, outliner(one.scan for one in ahead), strict=True), THREADS))
    if not found:
        raise InputError("Every scan is blank, so there is nothing to outline. Check --pixel-range.")
    if blank:
        warn(f"Left out {len(blank):,} blank scans: {some(list(dict.fromkeys(blank)))}.")
    if not any((folder / COPIES).iterdir()):
        (folder / COPIES).rmdir()
    files, measures = (pd.DataFrame([made[n] for made in found.values()], list(found)) for n in (0, 1))
    return (
        files,
        measures.round(_DIGITS),
        {row: made[2] for row, made in found.items() if made[2] is not None},
    )


def _scanned_columns(pixels: np.ndarray) -> np.ndarray:
    """False for the margins of one flat colour that padding or registration leaves at the sides."""
    varies = np.ptp(np.atleast_3d(pixels), axis=0).any(axis=-1)
    return np.logical_or.accumulate(varies) & np.logical_or.accumulate(varies[::-1])[::-1]


def _own_picture(cell: Mapping[Any, Any], scratch: Path) -> str:
    """Returns the full path of a picture that holds just this scan, and will outlast the command."""
    if pd.isna(cell["_file"]) or pd.notna(cell["frame"]):
        return ""
    file = Path(cell["_file"]).absolute()
    return str(file) if file.suffix.lower() in _PICTURES and not file.is_relative_to(scratch) else ""


def _write_volumes_and_visits(
    outlines: Outlines,
    new: NewScans,
    measures: pd.DataFrame,
    profiles: dict[int, np.ndarray],
    raster: Raster,
    folder: Path,
) -> None:
    scans, measured, described, shown = new.scans, {}, {}, []
    named = pd.DataFrame(given_roles(scans, ["path", *VISIT], new.time))
    for number, volume in enumerate(volumes(scans, profiles, raster) if outlines.measured else (), 1):
        (folder / MAPS).mkdir(exist_ok=True)
        np.save(folder / (name := f"{MAPS}/{number:06}_map.npy"), volume.maps)
        measured[row := volume.rows[0]] = volume.measures(outlines)
        described[row] = {"map": name, "slices": len(volume.rows)}
        described[row] |= {"map_row_um": volume.slice_um, "map_column_um": volume.column_um}
        if number <= MOST_SHOWN:
            shown.append((", ".join(map(str, named.loc[row].dropna())), volume))
    of_volumes = pd.DataFrame.from_dict(measured, "index")
    if measured:
        table = pd.DataFrame.from_dict(described, "index").join(of_volumes)
        # A volume of many pictures is not its first one's, and is joined by its visit.
        keys = ["path"] * bool(scans.reindex(columns=["frame"]).loc[table.index].notna().all(axis=None))
        keys = VISIT + keys if scans["patient_id"][table.index].notna().all() else ["path", *VISIT]
        _write_table(scans.loc[table.index], keys, new.time, table, folder / VOLUMES_TABLE)
    if len(visits := courses(scans, measures, of_volumes)):
        _write_table(visits, VISIT, new.time, visits.drop(columns=VISIT), folder / VISITS_TABLE)
    if measured or len(visits):
        write_measurements(outlines, shown, len(measured), visits, folder)


def _write_table(
    scans: pd.DataFrame, roles: list[str], time: str | None, values: pd.DataFrame, path: Path
) -> None:
    path.write_bytes(as_csv(pd.DataFrame(given_roles(scans, roles, time)).join(values.round(_DIGITS))))


def _holds_only_outlines(folder: Path) -> bool:
    files = {MANIFEST, SCANS_TABLE, VOLUMES_TABLE, VISITS_TABLE, MEASUREMENTS}
    ours = re.compile(rf"({OUTLINES}|{CONFIDENCE}|{COPIES}|{MAPS})(/\d{{6,}}_[\w-]*\.(npy|png))?")
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.name != ".DS_Store"}
    return {SCANS_TABLE, OUTLINES} <= present and all(x in files or ours.fullmatch(x) for x in present)
