"""Reads roles from a DICOM header. Makers bend the standard, and a tag that is unclear spoils no file."""

import datetime
import hashlib
import math
import re
from typing import Any

from octjax.ingest.formats.series import Series, read_date, read_geometry, spacing_from_mm

# The content date comes last: some exports set it to the day of the export.
DATE_TAGS = ("AcquisitionDateTime", "AcquisitionDate", "SeriesDate", "StudyDate", "ContentDate")
EYES = {"L": "L", "OS": "L", "LEFT": "L", "R": "R", "OD": "R", "RIGHT": "R"}

_DATE = re.compile(r"(\d{4})(?:(\d\d)(\d\d)|[-./](\d\d?)[-./](\d\d?))")
_IN_ANY_ALPHABET = ("PatientID", "ProtocolName", "SeriesDescription", "CodeMeaning")
_WHOLE_EYE = ("", "eye", "retina")


def read_tags(header: Any, frames: int) -> Series:
    sides = [text(header, "ImageLaterality"), text(header, "Laterality")]
    sides.append(text(_in_groups(header, "FrameAnatomySequence"), "FrameLaterality"))
    eye = next((EYES[side.upper()] for side in sides if side.upper() in EYES), None)
    spacing = text(_in_groups(header, "PixelMeasuresSequence"), "PixelSpacing")
    spacing = spacing or text(header, "PixelSpacing")
    date, doubts = _date(header)
    if eye is None and set(sides) - {"", "B", "U"}:  # Those letters are both eyes, and an unpaired organ.
        doubts["eye"] = "the header's laterality is not L, R, OS or OD, so the eye is unknown"
    if (spacing_um := _spacing_um(spacing)) is None and spacing:
        doubts["spacing_y_um"] = "PixelSpacing is not two plausible sizes in mm, so the spacing is unknown"
    modality, number, born = (text(header, tag) for tag in ("Modality", "InstanceNumber", "PatientBirthDate"))
    return Series(
        frames=frames,
        patient_id=text(header, "PatientID") or None,
        eye=eye,
        date=date,
        spacing_um=spacing_um,
        modality=modality or None,
        uid=(text(header, "SeriesInstanceUID") or None) if modality == "OPT" else None,
        number=int(float(number)) if re.fullmatch(r"[-+]?\d{1,12}(\.0*)?", number) else None,
        protocol=_protocol(header),
        birth=hashlib.sha256(born.encode()).hexdigest() if born else None,
        doubts=doubts,
        **_geometry(header, spacing_um),
    )


def text(dataset: Any, tag: str) -> str:
    """Returns a tag as text, with backslashes between its values, or "" if the dataset lacks it."""
    if dataset is None or tag not in dataset:
        return ""
    # Codes, dates and numbers are taken as written, as pydicom objects to those that break the standard.
    value = (dataset[tag] if tag in _IN_ANY_ALPHABET else dataset.get_item(tag)).value
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    values = [value] if isinstance(value, str) or not hasattr(value, "__iter__") else value
    # Cirrus ends text as C does, and leaves other bytes after it.
    return "\\".join(str(each) for each in values if each is not None).partition("\0")[0].strip()


def _date(header: Any) -> tuple[datetime.date | None, dict[str, str]]:
    """Returns the first date that is no placeholder, and any doubt about it."""
    doubts: dict[str, str] = {}
    for tag in DATE_TAGS:
        if match := _DATE.match(written := text(header, tag)):
            date, doubt = read_date(*(int(part) for part in match.groups() if part))
        else:
            date, doubt = None, {"day": f"the header's {tag} is not a whole date, so the date is unknown"}
        if date and tag == "ContentDate":
            return date, {"day": "the only date is ContentDate, which may be the day of the export"}
        if date:
            return date, {}
        if written:
            doubts = doubts or doubt
    return None, doubts


def _spacing_um(written: str) -> tuple[float, float] | None:
    """Parses the distance between rows and that between columns, with any separator and decimal mark."""
    number = r"(\d*[.,]?\d+(?:[eE][-+]?\d+)?)"
    decimal = r"(\d*[.,]\d+(?:[eE][-+]?\d+)?)"  # 1,5 is one number, so only these are parted by a comma.
    match = re.fullmatch(rf"{number} *[\\; ] *{number}|{decimal}, *{decimal}", written)
    if match is None:
        return None
    return spacing_from_mm(*(float(size.replace(",", ".")) for size in match.groups() if size))


def _protocol(header: Any) -> str | None:
    """Joins the maker's name for the scan with what the standard's codes say of its pattern and place."""
    name = text(header, "ProtocolName") or _meaning(header, "PerformedProtocolCodeSequence")
    name = re.sub(r"(?<![^\W_])O[DS](?![^\W_])", "", name or text(header, "SeriesDescription"))
    region = _meaning(header, "AnatomicRegionSequence")
    course = text(_in_groups(header, "OphthalmicFrameLocationSequence"), "OphthalmicImageOrientation")
    parts = [
        " ".join(name.replace("()", "").replace("_", " ").split()).strip(" -,"),
        _meaning(header, "ScanPatternTypeCodeSequence") or ("circle" if course == "NONLINEAR" else ""),
        "" if region.lower() in _WHOLE_EYE else region,
    ]
    return ", ".join(filter(None, parts)) or None


def _geometry(header: Any, spacing_um: tuple[float, float] | None) -> dict[str, Any]:
    """Reads where the B-scans lie on their localiser, or else what the header's words and step say."""
    if text(header, "Modality") == "OP":
        return {}
    groups = header.get("PerFrameFunctionalGroupsSequence") or header.get("SharedFunctionalGroupsSequence")
    places = [_middle(group, "OphthalmicFrameLocationSequence") for group in groups or ()]
    points: list[Any] = [place.get("ReferenceCoordinates") if place else None for place in places]
    located = all(hasattr(each, "__len__") and len(each) == 4 for each in points)
    ends = [(left, top, right, bottom) for top, left, bottom, right in points] if located else []
    # The localiser is another file, but a B-scan's length gives the size of its pixels.
    length = math.dist(ends[0][:2], ends[0][2:]) if ends else 0
    unit_um = spacing_um[1] * (header.get("Columns") or 0) / length if spacing_um and length else None
    position = _meaning(header, "RelativeImagePositionCodeSequence")
    geometry = read_geometry(ends, unit_um, _protocol(header), position, text(header, "SeriesDescription"))
    step_mm = text(_in_groups(header, "PixelMeasuresSequence") or header, "SpacingBetweenSlices")
    if not geometry.get("slice_step_um") and re.fullmatch(r"\d*\.\d+", step_mm):
        geometry["slice_step_um"] = 1000 * float(step_mm) or None
    return geometry


def _meaning(header: Any, sequence: str) -> str:
    return text(_middle(header, sequence), "CodeMeaning")


def _in_groups(header: Any, sequence: str) -> Any:
    """Returns an item of a multi-frame file's functional groups: the shared one, or the central frame's."""
    groups = (_middle(header, f"{scope}FunctionalGroupsSequence") for scope in ("Shared", "PerFrame"))
    return next(filter(None, (_middle(group, sequence) for group in groups)), None)


def _middle(dataset: Any, sequence: str) -> Any:
    items = None if dataset is None else dataset.get(sequence)
    return items[len(items) // 2] if items else None
