"""Ophthalmic DICOM, through pydicom: OCT volumes (modality OPT) and photographs (OP).

Makers bend the standard, so a tag that is unclear spoils no file.
"""

import datetime
import hashlib
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from octjax.common.extras import require
from octjax.errors import BadFile
from octjax.ingest.formats.series import (
    PixelRange,
    Series,
    read_date,
    read_geometry,
    spacing_from_mm,
    to_uint8,
)
from octjax.ingest.limits import check_image
from octjax.ingest.options import Options

# Words of the standard's names for classes.
_SCANS = ("Ophthalmic Tomography Image", "Ophthalmic Photography", "Photographic Image")
_PICTURES = ("Image", "B-scan Volume Analysis", "Thickness Map", "Topography Map")

# Raw data, registrations and segmentations. pydicom lacks the newer ones, such as height maps of the layers.
_DERIVED_FAMILY = "1.2.840.10008.5.1.4.1.1.66."

SOP_CLASS_TAG = 0x00080016
EXPORT_THE_SCAN = "Export the scan itself: from Cirrus, as an .img cube."

# The content date comes last: some exports set it to the day of the export.
DATE_TAGS = ("AcquisitionDateTime", "AcquisitionDate", "SeriesDate", "StudyDate", "ContentDate")
EYES = {"L": "L", "OS": "L", "LEFT": "L", "R": "R", "OD": "R", "RIGHT": "R"}

_DATE = re.compile(r"(\d{4})(?:(\d\d)(\d\d)|[-./](\d\d?)[-./](\d\d?))")
_IN_ANY_ALPHABET = ("PatientID", "ProtocolName", "SeriesDescription", "CodeMeaning")
_WHOLE_EYE = ("", "eye", "retina")


def _pydicom(module: str = "pydicom") -> Any:
    return require(module, "dicom", "Reading DICOM")


def document_kind(path: Path) -> str | None:
    """Names the class of a file that holds no picture, such as an index, a PDF report or raw data."""
    pydicom = _pydicom()
    try:
        with path.open("rb") as file:
            kind = _class_name(
                pydicom.filereader.read_partial(file, lambda tag, *_, **__: tag > SOP_CLASS_TAG)
            )
    except Exception:  # A damaged file is kept, to be reported with the others.
        return None
    return "a maker's private class" if kind is None else None if _has_pictures(kind) else kind


def describe(path: Path, options: Options) -> list[Series]:
    kind = _class_name(header := _header(path))
    other_kind = kind if kind and not any(words in kind for words in _SCANS) else None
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
    series = Series(
        frames=_frames(header),
        patient_id=text(header, "PatientID") or None,
        eye=eye,
        date=date,
        spacing_um=spacing_um,
        modality=modality or None,
        uid=(text(header, "SeriesInstanceUID") or None) if modality == "OPT" else None,
        number=int(float(number)) if re.fullmatch(r"[-+]?\d{1,12}(\.0*)?", number) else None,
        protocol=", ".join(filter(None, (_protocol(header), other_kind))) or None,
        other_kind=other_kind,
        birth=hashlib.sha256(born.encode()).hexdigest() if born else None,
        doubts=doubts,
        **_geometry(header, spacing_um),
    )
    return [series]


def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
    header = _header(path)
    for pixels in _decode(path, header, frames):
        if header.PhotometricInterpretation == "PALETTE COLOR":
            yield _from_palette(pixels, header)
            continue
        native: PixelRange = None
        if pixels.dtype.kind in "iu":
            black = -(2 ** (header.BitsStored - 1)) if pixels.dtype.kind == "i" else 0
            native = (black, black + 2**header.BitsStored - 1)
        pixels = to_uint8(pixels, options.pixel_range, native)
        yield 255 - pixels if header.PhotometricInterpretation == "MONOCHROME1" else pixels


def _decode(path: Path, header: Any, frames: Sequence[int]) -> Iterator[np.ndarray]:
    pydicom, decoding = _pydicom(), _pydicom("pydicom.pixels")
    syntax = header.file_meta.TransferSyntaxUID
    decoder = decoding.get_decoder(syntax)
    if not decoder.is_available:
        plugins = "; ".join(decoder.missing_dependencies)
        raise BadFile(f"is compressed as {syntax.name}. Install one of pydicom's decoders for it: {plugins}.")
    lossy = syntax in (pydicom.uid.JPEGBaseline8Bit, pydicom.uid.JPEGExtended12Bit)
    colour_jpeg = lossy and (header.SamplesPerPixel, header.BitsStored) == (3, 8)
    # From a path, only the wanted frames are read; a deflated file must be read whole.
    source = pydicom.dcmread(path) if syntax.is_deflated or colour_jpeg else path
    if colour_jpeg and _needs_pillow(_jpeg(source, frames[0]), header.PhotometricInterpretation):
        yield from (np.asarray(_jpeg(source, frame).convert("RGB")) for frame in frames)
        return
    try:
        yield from decoding.iter_pixels(source, indices=frames)
    except (RuntimeError, ValueError) as error:
        if "zeiss" in text(header, "Manufacturer").lower() and syntax in pydicom.uid.JPEG2000TransferSyntaxes:
            raise BadFile(
                f"is Zeiss DICOM whose pixels cannot be decoded, as Cirrus scrambles them. {EXPORT_THE_SCAN}"
            ) from error
        raise


def _jpeg(dataset: Any, frame: int) -> Any:
    data = _pydicom("pydicom.encaps").get_frame(dataset.PixelData, frame, number_of_frames=_frames(dataset))
    picture = Image.open(io.BytesIO(data), formats=["JPEG"])
    check_image(picture.height, picture.width)
    return picture


def _needs_pillow(jpeg: Any, photometric: str) -> bool:
    """Whether pydicom would get a JPEG's colours wrong. It heeds only a JFIF header and the channels' ids."""
    if "adobe_transform" in jpeg.info:  # Pillow obeys this marker, and pydicom may then convert again.
        return True
    ids, across, down, tables = zip(*jpeg.layer, strict=True)
    if photometric != "RGB" or "jfif" in jpeg.info or bytes(ids).upper() == b"RGB":
        return False
    if len(set(zip(across, down, strict=True))) > 1:  # Only the chroma of YCbCr is ever subsampled.
        return True
    if len(set(tables)) > 1:
        raise BadFile(
            "is called RGB, but its JPEG is compressed as YCbCr usually is, so its colours are in doubt. "
            "Export it uncompressed or, if it is YCbCr, set its PhotometricInterpretation to YBR_FULL."
        )
    return False


def _from_palette(indices: np.ndarray, header: Any) -> np.ndarray:
    apply = _pydicom("pydicom.pixels").apply_color_lut
    entries, first, _ = header.RedPaletteColorLookupTableDescriptor
    # Eight-bit colours are often kept in sixteen-bit entries, whatever the descriptor says.
    brightest = apply(first + np.arange(entries or 2**16), header)[..., :3].max()
    return to_uint8(apply(indices, header)[..., :3], None, (0, 255 if brightest <= 255 else 65535))


def _header(path: Path) -> Any:
    pydicom = _pydicom()
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True)
    except pydicom.errors.InvalidDicomError as error:
        raise BadFile("is not a DICOM file: it lacks the DICM prefix. Export it again.") from error
    kind = _class_name(header)
    if not (_has_pictures(kind) if kind is not None else header.get("Rows")):
        raise BadFile(
            f"is DICOM of the class {kind or 'that its maker keeps private'}, which holds no scan that other "
            f"programs can read. {EXPORT_THE_SCAN}"
        )
    check_image(header.get("Rows") or 0, header.get("Columns") or 0, _frames(header))
    return header


def _class_name(header: Any) -> str | None:
    """Returns the standard's name for a file's class: "" if it names none, and None if that is private."""
    numbers = text(header, "SOPClassUID"), text(header.file_meta, "MediaStorageSOPClassUID")
    kinds = [_pydicom().uid.UID(number) for number in numbers if re.fullmatch(r"[\d.]+", number)]
    if names := [kind.name for kind in kinds if kind.type == "SOP Class"]:
        return names[0].removesuffix(" Storage")
    if any(kind.startswith(_DERIVED_FAMILY) for kind in kinds) or text(header, "Modality") == "SEG":
        return "Segmentation"
    # Another class that is newer than pydicom may well be a scan.
    return None if kinds and all(kind.is_private for kind in kinds) else ""


def _has_pictures(kind: str) -> bool:
    return not kind or any(words in kind for words in _PICTURES)


def _frames(header: Any) -> int:
    return int(text(header, "NumberOfFrames") or 1) or 1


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
