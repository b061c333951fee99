"""What `octjax predict` writes with a U-Net: a file for each scan, a manifest, and measurements.

manifest.csv       the scans with their new files and measurements, for `octjax prepare`
outlines/          a .npy file of surfaces, or a .png mask, for each scan, at the scan's own size
confidence/        for each point or pixel of those, from 0 to 1
scans/             copies of the B-scans that had no picture file of their own
measurements.csv   a row for each scan; volumes.csv and visits.csv have one for each volume and visit
maps/              each volume's thicknesses in µm, and their change: layers or classes × slices × columns
measurements.html  the first maps and courses, drawn

For vessels, it has only maps/, with each photograph's probabilities, a manifest of those maps, and
measurements.csv. A scan that the input check rejects has a row of blanks there, and no other file or row.
"""

import logging
import re
import shlex
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import tee
from operator import call
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from octjax.common.files import sync
from octjax.common.progress import progress
from octjax.common.spreadsheets import as_csv
from octjax.common.threads import in_order
from octjax.data.registration import en_face
from octjax.errors import BadOption, InputError, some, warn
from octjax.inference.input_check import Checked, InputCheck
from octjax.inference.model import Request
from octjax.ingest.decoding import scaled_uncropped
from octjax.ingest.new_scans import THREADS, NewScans
from octjax.ingest.options import Options
from octjax.ingest.resizing import Resizing
from octjax.ingest.staging import staged_folder
from octjax.storage.outputs import check_output_folder
from octjax.storage.roles import (
    SPACING_ROLES,
    TIME_ROLES,
    VOLUME_ROLES,
    given_roles,
    label_columns,
    source_slices,
)
from octjax.storage.volumes import is_plausible
from octjax.targets.segmentation import Segmentation, Vessels
from octjax.targets.segmentation.base import Segmented, measure_name, scales
from octjax.targets.segmentation.following import courses, describe, follow, is_unplaced
from octjax.targets.segmentation.maps import MOST_SHOWN, VISIT, Profile, Raster, given_foveas, volumes
from octjax.targets.segmentation.masks import VESSEL_FRACTION

logger = logging.getLogger(__name__)

MANIFEST, PAGE = "manifest.csv", "measurements.html"
SCANS_TABLE, VOLUMES_TABLE, VISITS_TABLE = "measurements.csv", "volumes.csv", "visits.csv"
CONFIDENCE, OUTLINES, COPIES, MAPS = "confidence", "outlines", "scans", "maps"
_KEPT = ("patient_id", "eye", "day", "slice", "protocol", "site", "group_id", "split", *SPACING_ROLES)
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
_DIGITS = 7
Segment = Callable[[Iterable[np.ndarray]], Iterator[Segmented]]


class _Written(NamedTuple):
    files: dict[str, str]
    measures: dict[str, float]
    profile: Profile | None = None


_Write = Callable[[Segmented], _Written]
_Begin = Callable[[int, str, np.ndarray], _Write | None]
"""Takes a scan's row, its files' name and its pixels, which need not then be kept. None leaves a scan out."""


def write_folder(
    target: Segmentation,
    preparation: dict[str, Any],
    segment: Segment,
    check: InputCheck | None,
    request: Request,
) -> pd.DataFrame:
    """Writes the folder `request.out`, whole or not at all. Returns its manifest, with rejected scans."""
    out, vessels = request.out, isinstance(target, Vessels)
    if out is None or out.suffix == ".csv":
        raise InputError("This model writes a file for each scan, so give a folder as --out.", "out-suffix")
    if vessels and request.raster != Raster():
        raise BadOption("A vessel U-Net measures no volumes. Leave out the flags that describe a raster.")
    what, source, is_ours = (
        ("maps", "photograph", _only_maps) if vessels else (OUTLINES, "source", _only_outlines)
    )
    with staged_folder(out, f"set of {what}", is_ours, request.overwrite) as folder:
        check_output_folder(out, [request.source, request.options.get("labels")])
        defaults = preparation if vessels else preparation | {"slices": "all"}
        new = NewScans.open(request.source, defaults, request.options, folder.parent / "scratch")
        check_output_folder(out, new.folders)
        given_foveas(new.scans)  # A wrong one stops it before any work.
        (folder / what).mkdir()
        begin = _map_writer(folder) if vessels else _outline_writer(target, new, folder)
        written, findings = _segment_each(
            target, segment, check, new, Options(**preparation | request.options), begin
        )
        rows = sorted(findings) if check else list(written)
        checked = Checked.of(np.array([findings[x] for x in rows])) if check else Checked.unknown(len(rows))
        checked.warn_of_rejected()

        scans, checks = new.scans.loc[rows], pd.DataFrame(checked.columns(), rows)
        files = pd.DataFrame([one.files for one in written.values()], list(written)).reindex(rows)
        measures = pd.DataFrame([one.measures for one in written.values()], list(written)).round(_DIGITS)
        carried = _carried_columns(scans, new.time, [source, *measures, *checks])
        table = pd.concat([files, carried, scans["path"].rename(source), measures, checks], axis=1)
        (folder / MANIFEST).write_bytes(
            as_csv(manifest := table[~checked.rejected].drop(columns=checks.columns))
        )
        roles = given_roles(
            scans.assign(slice=source_slices(new.scans)), ["path", *VISIT[:3], "slice"], new.time
        )
        (folder / SCANS_TABLE).write_bytes(as_csv(pd.DataFrame(roles).join([measures, checks])))
        if written and not vessels:
            profiles = {row: one.profile for row, one in written.items() if one.profile is not None}
            written.clear()
            _write_measurements(target, new, measures, profiles, request, folder)
        logger.info(f"The measurements of {len(manifest):,} scans are in {out / SCANS_TABLE}.")
    if len(manifest):
        _say_how_to_prepare(manifest, new.options, out, what)
    return table.reset_index(drop=True)


def _segment_each(
    target: Segmentation,
    segment: Segment,
    check: InputCheck | None,
    new: NewScans,
    settings: Options,
    begin: _Begin,
) -> tuple[dict[int, _Written], dict[int, int]]:
    """Writes the files of each scan that passes any `check`, and returns that check's findings too.

    Threads read and write while the network runs.
    """
    paths, blank, findings = new.usable["path"], [], {}
    # The files are numbered, as the sources' names may repeat.
    stems = (re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(path).stem)[-80:] for path in paths)
    names = {row: f"{n:06}_{stem}" for n, (row, stem) in enumerate(zip(paths.index, stems, strict=True), 1)}

    def read(row: int, pixels: np.ndarray, spacing_um: tuple[float, float]) -> tuple[int, Any, Any]:
        scaled, size = scaled_uncropped(pixels, spacing_um, settings), pixels.shape[:2]
        if check:
            findings[row] = _finding(check, scaled, settings.size)
        if findings.get(row, 0) > 1 or not (write := begin(row, names[row], pixels)):
            return row, None, None
        return row, scaled, lambda found: (row, write(target.finish(found, scaled.shape[:2], size)))

    def not_blank() -> Generator[tuple[np.ndarray, Any], None, None]:
        with progress("Segmenting scans", len(paths)) as advance:
            for row, scaled, finish in new.each(read):
                if finish:
                    yield scaled, finish
                elif findings.get(row, 0) < 2:
                    findings.pop(row, None)
                    blank.append(paths[row])
                advance()

    with closing(not_blank()) as scans:  # after an error, no thread may go on writing to the folder
        behind, ahead = tee(scans)
        pairs = zip(behind, segment(scaled for scaled, _ in ahead), strict=True)
        written = dict(in_order(call, (partial(finish, found) for (_, finish), found in pairs), THREADS))
    if not (written or findings):
        raise InputError(
            "Every scan is blank, so there is nothing to segment. Check --pixel-range.", "blank-scans"
        )
    if blank:
        warn(f"Left out {len(blank):,} blank scans: {some(list(dict.fromkeys(blank)))}.", "blank-scans")
    return written, findings


def _finding(check: InputCheck, scaled: np.ndarray, size: tuple[int, int]) -> int:
    """The check learnt from scans that were cropped to `size`, but the U-Net sees the whole scan.

    So a scan is cropped alike, and gets a second look if the crop may have missed its retina.
    """
    pixels, shape = scaled[..., 0] if scaled.shape[2] == 1 else scaled, (len(scaled), scaled.shape[1])
    found = check.one(Resizing(shape, shape, size).image(pixels))
    return 1 if found > 1 and check.one(scaled) < 2 else found


def _map_writer(folder: Path) -> _Begin:
    def write(path: str, found: Segmented) -> _Written:
        Image.fromarray(found.confidence).save(folder / path, compress_level=3)
        sync(folder / path)
        return _Written({"path": path}, {VESSEL_FRACTION: round(float(found.values.mean()), 6)})

    return lambda row, name, pixels: partial(write, f"{MAPS}/{name}.png")


def _outline_writer(target: Segmentation, new: NewScans, folder: Path) -> _Begin:
    listed = new.usable.reindex(columns=["_file", "frame", "slice", *SPACING_ROLES])
    cells, scale_of = listed.to_dict("index"), dict(zip(listed.index, scales(listed), strict=True))
    if any(target.unit(scale)[0] == "pixels" for scale in scale_of.values()):
        known = np.logical_and(*(is_plausible(role, listed[role].to_numpy(float)) for role in SPACING_ROLES))
        warn(
            f"The spacing of {(~known).sum():,} of {len(listed):,} scans is unknown or not in µm, so all "
            "measurements are in each scan's own pixels. Add the columns spacing_y_um and spacing_x_um, or "
            "pass --source-spacing-um.",
            "no-spacing",
        )
    (folder / CONFIDENCE).mkdir()

    def begin(row: int, name: str, pixels: np.ndarray) -> _Write | None:
        if pixels.min() == pixels.max():
            return None
        if not (path := _own_picture(cells[row], folder.parent)):
            (folder / COPIES).mkdir(exist_ok=True)
            picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
            picture.save(folder / (path := f"{COPIES}/{name}.png"))
        scanned, in_volume = _scanned_columns(pixels), pd.notna(cells[row]["slice"])
        views = np.where(scanned, en_face(pixels), np.nan) if in_volume else None
        return partial(write, row, name, path, scanned, views)

    def write(row: int, name: str, path: str, scanned: np.ndarray, views: Any, found: Segmented) -> _Written:
        target.write(found.values, folder / (outlines := f"{OUTLINES}/{name}{target.suffix}"))
        np.save(folder / CONFIDENCE / f"{name}.npy", found.confidence.astype(np.float16))
        seen, scale = target.within(found.values, scanned), scale_of[row]
        headers = (measure_name(target.measure, x, target.unit(scale)[0]) for x in target.measured)
        measures = dict(zip(headers, target.measures(seen, scale).tolist(), strict=True))
        profile = None if views is None else Profile(target.profiles(seen).astype(np.float32), views)
        return _Written({"path": path, target.role: outlines}, measures, profile)

    return begin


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


def _write_measurements(
    target: Segmentation,
    new: NewScans,
    measures: pd.DataFrame,
    profiles: dict[int, Profile],
    request: Request,
    folder: Path,
) -> None:
    """Writes the tables of volumes and visits, with the volumes' maps and their page."""

    def write(name: str, scans: pd.DataFrame, roles: list[str], values: pd.DataFrame) -> None:
        named = pd.DataFrame(given_roles(scans.loc[values.index], roles, new.time))
        (folder / name).write_bytes(as_csv(named.join(values.round(_DIGITS))))

    scans, measured, described, shown = new.scans, {}, {}, list[Any]()
    named = pd.DataFrame(given_roles(scans, ["path", *VISIT], new.time))
    found = []
    for volume in volumes(scans, profiles, request.raster) if target.measured else ():
        found.append(volume)
        for row in volume.rows:  # or all would be in memory twice
            del profiles[row]
    for number, volume in enumerate(found := follow(scans, found, target), 1):
        (folder / MAPS).mkdir(exist_ok=True)
        np.save(folder / (name := f"{MAPS}/{number:06}_map.npy"), volume.maps)
        measured[row := volume.rows[0]] = volume.measures(target)
        described[row] = {"map": name, "slices": len(volume.rows)}
        described[row] |= {"map_row_um": volume.slice_um, "map_column_um": volume.column_um} | describe(
            volume
        )
        if volume.change:
            described[row]["change_map"] = name = f"{MAPS}/{number:06}_change.npy"
            np.save(folder / name, volume.change.values.astype(np.float32))
        if number <= MOST_SHOWN or (volume.change and sum(bool(x.change) for _, x in shown) < MOST_SHOWN):
            shown.append((", ".join(map(str, named.loc[row].dropna())), volume))
    of_volumes = pd.DataFrame.from_dict(measured, "index")
    if measured:
        table = pd.DataFrame.from_dict(described, "index").join(of_volumes)
        # A volume of many pictures is not its first one's, and is joined by its visit.
        keys = ["path"] * bool(scans.reindex(columns=["frame"]).loc[table.index].notna().all(axis=None))
        keys = VISIT + keys if scans["patient_id"][table.index].notna().all() else ["path", *VISIT]
        write(VOLUMES_TABLE, scans, keys, table)
    unplaced = [row for volume in found if is_unplaced(volume) for row in volume.rows]
    if len(visits := courses(scans, measures, of_volumes, unplaced)):
        write(VISITS_TABLE, visits, VISIT, visits.drop(columns=VISIT))
    if measured or len(visits):
        request.draw_measurements(target, shown, len(measured), visits, folder / PAGE)
    for file in folder.glob("*/*"):
        sync(file)


def _carried_columns(scans: pd.DataFrame, time: str | None, taken: list[str]) -> pd.DataFrame:
    """Returns the scans' roles and labels, with headers that `prepare` reads back to the same values."""
    columns = given_roles(scans, [*_KEPT, *VOLUME_ROLES], time)
    for name in label_columns(scans):
        # Beside a date, a week is a label. Otherwise it would be taken for the time.
        clashes = name in taken or (name in TIME_ROLES and "date" not in columns)
        columns[f"{name}_original" if clashes or name in columns else name] = scans[name]
    return pd.DataFrame(columns)


def _say_how_to_prepare(manifest: pd.DataFrame, options: Mapping[str, Any], out: Path, what: str) -> None:
    """Logs the command that takes the manifest, with the scans' options that no column holds."""
    kept = {"patient_ids": "global", "similar_ids": "different", "slices": "all", "split": "given"}
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in kept.items() if options[name] == value]
    flags += ["--shifted-dates"] if options.get("shifted_dates") else []
    if options["pixel_range"] and what != MAPS:
        flags.append("--pixel-range {:g}:{:g}".format(*options["pixel_range"]))
    if "patient_id" not in manifest or manifest["patient_id"].isna().any():
        flags.append("--patient-per-image")
        warn(
            "Some scans have no patient_id, which `octjax prepare` needs to keep a patient in one split. Add "
            "the ids to the manifest, or pass it --patient-per-image.",
            "no-patient-id",
        )
    command = ["octjax prepare", shlex.quote(str(out / MANIFEST)), "--out STORE --size HxW", *flags]
    logger.info(f"To learn from the {len(manifest):,} {what}: {' '.join(command)}")


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.name != ".DS_Store"}


def _only_maps(folder: Path) -> bool:
    try:
        listed = pd.read_csv(folder / MANIFEST, dtype="str")
    except (OSError, ValueError):
        return False
    ours = {"photograph", *["path", VESSEL_FRACTION] * bool(len(listed))} <= set(listed)
    return ours and _contents(folder) <= {MANIFEST, SCANS_TABLE, MAPS, *listed.get("path", ())}


def _only_outlines(folder: Path) -> bool:
    files, present = {MANIFEST, SCANS_TABLE, VOLUMES_TABLE, VISITS_TABLE, PAGE}, _contents(folder)
    ours = re.compile(rf"({OUTLINES}|{CONFIDENCE}|{COPIES}|{MAPS})(/\d{{6,}}_[\w-]*\.(npy|png))?")
    return {SCANS_TABLE, OUTLINES} <= present and all(x in files or ours.fullmatch(x) for x in present)
