"""Heidelberg's .vol, XML and .e2e exports, through eyepy.

Their headers give a raster's geometry, but seldom say whether it lies on the macula or on the disc.
"""

import datetime
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from octjax.common.extras import require
from octjax.errors import BadFile
from octjax.ingest.formats import pictures
from octjax.ingest.formats.series import Series, read_date, read_geometry, spacing_from_mm
from octjax.ingest.limits import check_image
from octjax.ingest.options import Options

EYES = {"OD": "R", "OS": "L"}
PATTERNS = {0: None, 1: "line", 2: "circle", 3: "volume", 4: "volume", 5: "radial"}


def _eyepy(module: str) -> Any:
    return require(f"eyepy.{module}", "heidelberg", "Reading Heidelberg files")


def _series(frames: int, patient_id: str | None, dates: Sequence[str | None], **facts: Any) -> Series:
    """Takes the first of the `dates` that is not an anonymised export's placeholder."""
    readings = [read_date(*datetime.datetime.fromisoformat(text).timetuple()[:3]) for text in dates if text]
    date, doubts = min(readings, key=lambda reading: reading[0] is None, default=(None, {}))
    name = (patient_id or "").strip()
    return Series(
        frames, None if name.lower() in ("", "unknown") else name, date=date, doubts=doubts, **facts
    )


def _protocol(pattern: int | str | None, structure: str | None = None) -> str | None:
    """Names a scan's pattern, and the structure unless it is the retina, which a .vol would not tell."""
    name = PATTERNS.get(pattern, f"pattern {pattern}") if isinstance(pattern, int) else pattern
    parts = [part.strip().lower() for part in (name, structure) if part]
    return ", ".join(part for part in parts if part not in ("", "retina")) or None


class Vol:
    """A raw export: one volume of linear intensities, shown on HEYEX's logarithmic scale."""

    @staticmethod
    def describe(path: Path, options: Options) -> list[Series]:
        parsed = Vol._parse(path)
        eye, protocol = EYES.get(parsed.scan_position.strip()), _protocol(parsed.scan_pattern)
        ends_mm = [(x.start_x, x.start_y, x.end_x, x.end_y) for x in parsed.bscans]
        facts = read_geometry(ends_mm, 1000, protocol) | {"eye": eye, "protocol": protocol}
        facts["spacing_um"] = spacing_from_mm(parsed.scale_y, parsed.scale_x)
        return [_series(parsed.n_bscans, parsed.patient_id, [parsed.visit_date, parsed.exam_time], **facts)]

    @staticmethod
    def surfaces(path: Path) -> list[dict[str, np.ndarray]]:
        places = _eyepy("io.he.vol_reader").SEG_MAPPING
        found = (bscan.layer_segmentations for bscan in Vol._parse(path).bscans)
        return [{name: rows[place] for name, place in places.items() if place < len(rows)} for rows in found]

    @staticmethod
    def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
        parsed = Vol._parse(path)
        for frame in frames:
            yield _eyepy("core.utils").from_vol_intensity(parsed.bscans[frame].data.copy())

    @staticmethod
    def _parse(path: Path) -> Any:
        reader = _eyepy("io.he").HeVolReader
        with path.open("rb") as file:  # eyepy reads the whole file, so its size is checked first.
            width, frames, height = struct.unpack("<12x3I", file.read(24))
        check_image(height, width, frames)
        return reader(path).parsed_file


class Xml:
    """An XML export: one series, with a picture beside it for each B-scan."""

    @staticmethod
    def describe(path: Path, options: Options) -> list[Series]:
        reader = _eyepy("io.he").HeXmlReader(path)
        # eyepy joins the B-scans of all series, and calls any eye that is not R a left one.
        series = reader.xml_root[0].findall("./Patient/Study/Series")
        if len(series) != 1:
            raise BadFile(f"holds {len(series)} series. Export each to its own folder, or export an .e2e.")
        eye = {"L": "L", "R": "R", **EYES}.get(series[0].findtext("Laterality"))
        protocol = _protocol(series[0].findtext("Type"), series[0].findtext("ExaminedStructure"))
        values = reader.parsed_values
        check_image(values["size_y"] or 0, values["size_x"] or 0, values["n_bscans"])
        ends_mm = [(*x["start_pos"], *x["end_pos"]) for x in reader.bscan_meta]
        facts = read_geometry(ends_mm, 1000, protocol) | {"eye": eye, "protocol": protocol}
        facts["spacing_um"] = spacing_from_mm(values["scale_y"], values["scale_x"])
        return [_series(values["n_bscans"], values["patient_id"], [values["visit_date"]], **facts)]

    @staticmethod
    def surfaces(path: Path) -> list[dict[str, np.ndarray]]:
        bscans = _eyepy("io.he").HeXmlReader(path).xml_root[0].findall(".//ImageType[Type='OCT']..")
        return [
            {x.findtext("Name"): np.array(x.findtext("Array").split(), float) for x in bscan.iter("SegLine")}
            for bscan in bscans
        ]

    @staticmethod
    def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
        bscans = _eyepy("io.he").HeXmlReader(path).bscan_meta
        for frame in frames:
            yield from pictures.read(path.parent / bscans[frame]["scan_name"], [0], options)


class E2e:
    """HEYEX's own container: any number of patients, visits and volumes. It holds no lateral spacing."""

    @staticmethod
    def describe(path: Path, options: Options) -> list[Series]:
        kinds = _eyepy("io.he.e2e_format").TypesEnum
        found = []
        with _eyepy("io.he").HeE2eReader(path) as reader:
            for patient, series, bscans in E2e._volumes(reader):
                meta = bscans[0].get_meta()
                check_image(meta["size_y"], meta["size_x"], len(bscans))
                if len(bscans) < meta["n_bscans"]:
                    raise BadFile(f"is truncated: it has {len(bscans)} of {meta['n_bscans']} B-scans.")
                person, side = patient.folders.get(kinds.patient), series.folders.get(kinds.laterality)
                patient_id = person[0].data.patient_id if person else None
                eye = EYES.get(side[0].data.laterality.name) if side else None
                structure = series.folders.get(kinds.examined_structure)
                protocol = _protocol(meta["scan_pattern"], *(structure[0].data.text[:1] if structure else ()))
                # The format is not published, and the ends' unit and upward side are unknown.
                ends = [(*x["start_pos"], *x["end_pos"]) for x in (each.get_meta() for each in bscans[:3])]
                facts = {
                    "eye": eye,
                    "protocol": protocol,
                    "pattern": read_geometry(ends, None, protocol)["pattern"],
                }
                found.append(_series(len(bscans), patient_id, [meta["acquisitionTime"]], **facts))
        if not found:
            raise BadFile("holds no B-scans, or is truncated. Export it again.")
        return found

    @staticmethod
    def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
        with _eyepy("io.he").HeE2eReader(path) as reader:
            bscans = [bscan for _, _, volume in E2e._volumes(reader) for bscan in volume]
            for frame in frames:
                yield _eyepy("core.utils").from_e2e_intensity(bscans[frame].get_bscan().copy())

    @staticmethod
    def _volumes(reader: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
        metadata_type = _eyepy("io.he.e2e_format").TypesEnum.bscanmeta
        for patient in reader.patients:
            for study in patient.studies.values():
                for series in study.series.values():
                    slices = sorted(series.slices.items())
                    if bscans := [bscan for _, bscan in slices if metadata_type in bscan.folders]:
                        yield patient, series, bscans
