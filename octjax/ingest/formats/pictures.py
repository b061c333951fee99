"""PNG, JPEG, TIFF and BMP, through Pillow. A TIFF with several pages of one size is a volume."""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag

from octjax.errors import BadFile, InputError
from octjax.ingest.formats.series import FAINT_LEVELS, PixelRange, Series, to_uint8
from octjax.ingest.limits import MAX_FRAMES, MAX_PIXELS, check_array, check_image
from octjax.ingest.options import Options

# Only these formats are opened, because Pillow starts external programs for some of the others.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "PPM")
PAGED_SUFFIXES = (".tif", ".tiff", ".gif")
WHITE_IS_ZERO = 0
SEPARATE_PLANES = 2

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

IMAGE_DEPTH = 32997
UNCOMPRESSED = 1


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is to be turned.
    with path.open("rb") as file:
        try:
            picture = Image.open(file, formats=FORMATS)
        except Image.DecompressionBombError as error:
            raise BadFile(f"has more than the limit of {MAX_PIXELS:,} pixels. Reduce it first.") from error
        except Image.UnidentifiedImageError as error:
            cause = "is not a picture in a format that octjax reads" if path.stat().st_size else "is empty"
            raise BadFile(f"{cause}. Copy or export it again.") from error
        with picture:
            check_image(picture.height, picture.width)
            yield picture


def describe(path: Path, options: Options) -> list[Series]:
    if shape := _wide_shape(path):
        return [Series(shape[0])]
    with open_picture(path) as picture:
        if frames := unlisted_frames(picture):
            check_image(picture.height, picture.width, frames)
            return [Series(frames)]
        sizes = [page.size for page in islice(ImageSequence.Iterator(picture), MAX_FRAMES + 1)]
    check_image(sizes[0][1], sizes[0][0], len(sizes))
    thumbnails = all(width < sizes[0][0] for width, _ in sizes[1:])
    if not thumbnails and len(set(sizes)) > 1:
        raise BadFile("has pages of different sizes. Save the B-scans alone, or a file for each.")
    return [Series(1 if thumbnails else len(sizes))]


def read(path: Path, frames: Sequence[int], options: Options) -> Iterator[np.ndarray]:
    pixel_range = options.pixel_range
    if shape := _wide_shape(path):
        import tifffile

        volume = tifffile.imread(path).reshape(shape)
        yield from (to_uint8(volume[frame], pixel_range) for frame in frames)
        return
    with open_picture(path) as picture:
        deep, unlisted = _is_deep_colour(picture), unlisted_frames(picture)
        # A JPEG's further pictures are previews.
        paged = picture.format != "MPO" and (unlisted or getattr(picture, "is_animated", False))
        misnamed = paged and path.suffix.lower() not in PAGED_SUFFIXES
        if misnamed and (count := describe(path, options)[0].frames) > 1:
            raise BadFile(f"holds {count:,} pictures. Save them as the pages of a .tif, or a file for each.")
        for frame in frames:
            if deep:
                yield _deep_colour(path, frame, pixel_range)
            elif unlisted:
                with _page(path, frame) as page:
                    yield _pixels(page, pixel_range)
            else:
                picture.seek(frame)
                yield _pixels(picture, pixel_range)


def _wide_shape(path: Path) -> tuple[int, int, int] | None:
    """Returns the shape of a grey TIFF in NumPy's default types, of 64 bits, which Pillow cannot open."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    with suppress(InputError), open_picture(path):
        return None
    import tifffile

    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as file:
        if len(file.series) == 1 and (found := file.series[0]).dtype.itemsize == 8:
            frames, height, width = (1, *found.shape)[-3:]
            check_image(height, width, frames)
            check_array(found.shape, 8)
            return (frames, height, width) if found.ndim < 4 and found.axes.endswith("YX") else None
    return None


@contextmanager
def _page(path: Path, frame: int) -> Iterator[Any]:
    """Opens a file at one frame, whose pixels are not yet decoded."""
    picture: Any
    with open_picture(path) as picture:
        if unlisted_frames(picture):
            shift = frame * page_bytes(picture)
            picture.tile = [tile._replace(offset=tile.offset + shift) for tile in picture.tile]
        else:
            picture.seek(frame)
        yield picture


def _pixels(picture: Image.Image, pixel_range: PixelRange) -> np.ndarray:
    tags = getattr(picture, "tag_v2", {})
    sixteen_bits = picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM")
    ImageOps.exif_transpose(picture, in_place=True)
    if sixteen_bits:
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        pixels = to_uint8(np.asarray(picture), pixel_range, native=(0, 2**bits - 1))
        # Pillow applies this tag to eight-bit pictures only.
        return 255 - pixels if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO else pixels
    if picture.mode in ("I", "F"):
        return to_uint8(np.asarray(picture), pixel_range)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture.convert("RGBA"))
    return np.asarray(picture.convert("L" if picture.mode in ("1", "L") else "RGB"))


def _is_deep_colour(picture: Any) -> bool:
    """Whether the file has several channels of over eight bits, of which Pillow keeps the highest eight."""
    if picture.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    if picture.format == "TIFF":
        return max(picture.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))) > 8
    if picture.format == "PPM":
        return picture.tile[0].codec_name != "raw" and picture.tile[0].args[-1] > 255
    return picture.format == "PNG" and ";16" in _raw_mode(picture.tile[0])


def _deep_colour(path: Path, frame: int, pixel_range: PixelRange) -> np.ndarray:
    with _page(path, frame) as page:
        planar = getattr(page, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == SEPARATE_PLANES
        if planar and page.tile[0].codec_name == "raw":
            raise BadFile("keeps its 16-bit colours in separate planes. Save it interleaved, or with 8 bits.")
        has_low_bytes = not planar and _raw_mode(page.tile[0])[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")
        shown = _pixels(page, None)
        high = np.asarray(page)
    if pixel_range is None and (shown.max() >= FAINT_LEVELS or not has_low_bytes):
        return shown
    if not has_low_bytes:
        raise BadFile("is a kind of 16-bit colour to which --pixel-range cannot apply. Save it with 8 bits.")

    with _page(path, frame) as page:
        # Told the opposite byte order, Pillow keeps each value's low byte instead.
        mode = _raw_mode(page.tile[0])
        mode = mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]]
        page.tile = [
            tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
            for tile in page.tile
        ]
        ImageOps.exif_transpose(page, in_place=True)
        values = high.astype(np.uint16) << 8 | np.asarray(page)
    colours = to_uint8(values[..., :3], pixel_range, native=(0, 65535))
    if values.shape[-1] == 3:
        return colours
    opacity = to_uint8(values[..., 3:].clip(*pixel_range) if pixel_range else high[..., 3:], pixel_range)
    return _pixels(Image.fromarray(np.dstack([colours, opacity])), None)


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def unlisted_frames(picture: Any) -> int:
    """Returns the number of slices behind a single page, or 0 if each slice has a page.

    ImageJ and tifffile write large stacks so: the pixels follow each other, and the description counts them.
    """
    tags = getattr(picture, "tag_v2", {})
    description = str(tags.get(Tag.ImageDescription, ""))
    frames = 1
    if description.startswith("ImageJ="):
        counts = {name: int(count) for name, count in re.findall(r"(?m)^(\w+)=(\d+)\s*$", description)}
        axes = [
            f"{counts[name]} {name}" for name in ("channels", "slices", "frames") if counts.get(name, 1) > 1
        ]
        if len(axes) > 1 or (counts.get("channels", 1) > 1 and "mode=composite" in description):
            raise BadFile(
                f"is an ImageJ hyperstack of {' × '.join(axes)}. Save it as a plain stack of slices."
            )
        frames = counts.get("images", 1)
    elif '"truncated": true' in description and (shape := re.search(r'"shape": \[(.*?)\]', description)):
        page = picture.width * picture.height * tags.get(Tag.SamplesPerPixel, 1)
        frames = math.prod(map(int, shape[1].split(","))) // page
    if tags.get(IMAGE_DEPTH, 1) > 1:
        raise BadFile(f"keeps {tags[IMAGE_DEPTH]} slices in one page. Save it with a page for each slice.")
    if frames <= 1 or picture.is_animated:
        return 0
    whole = picture.fp.seek(0, 2) >= min(tags.get(Tag.StripOffsets, (0,))) + frames * page_bytes(picture)
    if tags.get(Tag.Compression, UNCOMPRESSED) != UNCOMPRESSED or Tag.StripOffsets not in tags or not whole:
        raise BadFile(
            f"is described as a stack of {frames:,} slices, but does not hold them. Copy it again or, if it "
            "is a single slice, save it without that description."
        )
    return frames


def page_bytes(picture: Any) -> int:
    return sum(picture.tag_v2.get(Tag.StripByteCounts, ()))
