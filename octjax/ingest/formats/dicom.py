"""Ophthalmic DICOM, through pydicom: OCT volumes (modality OPT) and photographs (OP)."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from octjax.common.extras import require
from octjax.errors import InputError
from octjax.ingest.formats.dicom_tags import read_tags, text
from octjax.ingest.formats.series import PixelRange, Series, to_uint8
from octjax.ingest.limits import check_image

# Words of the standard's names for classes.
_SCANS = ("Ophthalmic Tomography Image", "Ophthalmic Photography", "Photographic Image")
_PICTURES = ("Image", "B-scan Volume Analysis", "Thickness Map", "Topography Map")

# Raw data, registrations and segmentations. pydicom lacks the newer ones, such as height maps of the layers.
_DERIVED_FAMILY = "1.2.840.10008.5.1.4.1.1.66."

SOP_CLASS_TAG = 0x00080016
EXPORT_THE_SCAN = "Export the scan itself: from Cirrus, as an .img cube."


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


def describe(path: Path) -> list[Series]:
    header = _header(path)
    series, kind = read_tags(header, _frames(header)), _class_name(header)
    if not kind or any(words in kind for words in _SCANS):
        return [series]
    return [replace(series, other_kind=kind, protocol=", ".join(filter(None, (series.protocol, kind))))]


def read(path: Path, frames: Sequence[int], pixel_range: PixelRange) -> Iterator[np.ndarray]:
    header = _header(path)
    for pixels in _decode(path, header, frames):
        if header.PhotometricInterpretation == "PALETTE COLOR":
            yield _from_palette(pixels, header)
            continue
        native: PixelRange = None
        if pixels.dtype.kind in "iu":
            black = -(2 ** (header.BitsStored - 1)) if pixels.dtype.kind == "i" else 0
            native = (black, black + 2**header.BitsStored - 1)
        pixels = to_uint8(pixels, pixel_range, native)
        yield 255 - pixels if header.PhotometricInterpretation == "MONOCHROME1" else pixels


def _decode(path: Path, header: Any, frames: Sequence[int]) -> Iterator[np.ndarray]:
    pydicom, decoding = _pydicom(), _pydicom("pydicom.pixels")
    syntax = header.file_meta.TransferSyntaxUID
    decoder = decoding.get_decoder(syntax)
    if not decoder.is_available:
        plugins = "; ".join(decoder.missing_dependencies)
        raise InputError(
            f"is compressed as {syntax.name}. Install one of pydicom's decoders for it: {plugins}."
        )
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
            raise InputError(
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
        raise InputError(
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
        raise InputError("is not a DICOM file: it lacks the DICM prefix. Export it again.") from error
    kind = _class_name(header)
    if not (_has_pictures(kind) if kind is not None else header.get("Rows")):
        raise InputError(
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
