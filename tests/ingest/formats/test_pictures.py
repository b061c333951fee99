import hashlib
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import warned
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from octjax import InputError

RAMP = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
@pytest.mark.parametrize("mode", ["L", "RGB", "P", "RGBA"])
def test_a_grey_picture_is_the_same_however_it_is_stored(mode, suffix, pixels_of):
    picture = Image.fromarray(RAMP).convert(mode)
    if mode == "P":  # Indices that are not the grey values.
        picture = Image.fromarray(255 - RAMP)
        picture.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    picture.save(f"a.{suffix}")
    np.testing.assert_array_equal(pixels_of(f"a.{suffix}"), RAMP[..., None])


def test_transparent_pixels_are_black(picture, pixels_of):
    picture("a.png", np.stack([np.full_like(RAMP, 255), RAMP], axis=-1))
    np.testing.assert_array_equal(pixels_of("a.png")[..., 0], RAMP)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled_not_clipped(name, picture, pixels_of):
    picture(name, RAMP.astype(np.uint16) * 257)
    np.testing.assert_array_equal(pixels_of(name)[..., 0], RAMP)


def test_twelve_bits_in_sixteen_stop_with_a_remedy(picture, pixels_of):
    picture("a.png", np.round(RAMP * (4095 / 255)).astype(np.uint16))
    with pytest.raises(InputError, match="--pixel-range 0:4095"):
        pixels_of("a.png")
    np.testing.assert_array_equal(pixels_of("a.png", pixel_range=(0, 4095))[..., 0], RAMP)


def test_float_pixels_need_a_declared_range(picture, pixels_of):
    picture("a.tif", (RAMP / 127.5 - 1).astype(np.float32))
    with pytest.raises(InputError, match=r"float32 pixels, here from -1 .* --pixel-range"):
        pixels_of("a.tif")
    np.testing.assert_array_equal(pixels_of("a.tif", pixel_range=(-1, 1))[..., 0], RAMP)
    picture("nan.tif", np.full((8, 8), np.nan, np.float32))
    with pytest.raises(InputError, match="NaN or infinite"):
        pixels_of("nan.tif", pixel_range=(0, 1))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_picture_is_turned_as_viewers_show_it(name, picture, pixels_of):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    picture(name, RAMP, exif=exif)
    np.testing.assert_array_equal(pixels_of(name)[..., 0], np.rot90(RAMP, -1))


def test_one_colour_scan_widens_the_grey_ones_before_and_after_it(picture, prepare):
    colour = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=-1)
    first, _, last = picture("d/1.png"), picture("d/2.png", colour), picture("d/3.png")
    with warned("colour-scans", "1 of 3", "(2.png)"):
        store = prepare("d", patient_per_image=True)
    np.testing.assert_array_equal(store.images, [np.dstack([first] * 3), colour, np.dstack([last] * 3)])
    assert store.scans["pixel_hash"][0] == hashlib.sha256(first.tobytes()).hexdigest()[:32]

    grey = prepare("d", patient_per_image=True, channels=1).images
    np.testing.assert_allclose(grey[1, ..., 0], colour @ [0.299, 0.587, 0.114], atol=0.51)


def test_a_small_coloured_marker_does_not_make_a_scan_colour(picture, pixels_of):
    marked = np.full((40, 40, 3), 90, np.uint8)
    marked[:2, :2] = (0, 255, 0)
    picture("a.png", marked)
    assert pixels_of("a.png", size=(40, 40)).shape == (40, 40, 1)


def test_pages_of_a_tiff_are_a_volume(prepare):
    pages = [Image.new("L", (8, 8), 50 * number) for number in range(1, 5)]
    pages[0].save("a.tif", save_all=True, append_images=pages[1:])
    assert prepare("a.tif", patient_per_image=True).images[:, 0, 0, 0].tolist() == [150]
    store = prepare("a.tif", patient_per_image=True, slices="all")
    assert store.images[:, 0, 0, 0].tolist() == [50, 100, 150, 200]
    assert store.scans["slice"].tolist() == store.scans["frame"].tolist() == [0, 1, 2, 3]

    pages[0].save("a.tif", save_all=True, append_images=[Image.new("L", (2, 2))])
    assert prepare("a.tif", patient_per_image=True).images[:, 0, 0, 0].tolist() == [50]


def test_real_grey_scans_stored_as_rgb_stay_grey(real_data, prepare):
    assert prepare(real_data / "octdl/originals", pattern="*_{patient_id}_*").images.shape[1:] == (8, 8, 1)


def test_a_range_that_most_pixels_lie_outside_is_refused(picture, pixels_of):
    picture("a.tif", np.linspace(3, 254, 64, dtype=np.float32).reshape(8, 8))
    with pytest.raises(InputError, match="from 3 to 254, most of them outside"):
        pixels_of("a.tif", pixel_range=(0, 1))


def tiff(path, pixels, first_page=None, order="<", **tags):
    """Writes pixels as one strip behind one page, which has the shape `first_page` if they are a stack."""
    height, width, samples = (*(first_page or pixels.shape), 1)[:3]
    data = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    size = height * width * samples * pixels.itemsize
    if tags.get("Compression") == 8:
        size = len(data := zlib.compress(data))
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM")
    tags |= {"ImageWidth": width, "ImageLength": height, "RowsPerStrip": height, "SamplesPerPixel": samples}
    tags |= {"BitsPerSample": (8 * pixels.itemsize,) * samples, "PhotometricInterpretation": min(samples, 2)}
    for name, value in {**tags, "StripOffsets": 0, "StripByteCounts": size}.items():
        directory[ExifTags.Base[name]] = value
    with Path(path).open("wb") as file:
        directory.save(file)
        file.write(data)
    return path


OBLONG = np.random.default_rng(0).integers(256, size=(7, 6, 8), dtype=np.uint8)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_an_uncompressed_oblong_tiff_is_turned_whole_and_so_is_its_mask(orientation, turns, prepare):
    upright = np.rot90(OBLONG[0], turns)
    tiff("a.tif", OBLONG[0], Orientation=orientation)
    tiff("mask.tif", OBLONG[0] % 3, Orientation=orientation)
    table = pd.DataFrame({"path": ["a.tif"], "mask_path": "mask.tif", "patient_id": "a"})
    store = prepare(table, size=upright.shape)
    np.testing.assert_array_equal(store.images[0, ..., 0], upright)
    np.testing.assert_array_equal(store.masks[0], upright % 3)


@pytest.mark.parametrize("saved", ["little", "big", "deflated", "turned", "png"])
def test_a_pixel_range_applies_to_sixteen_bit_colour(saved, pixels_of):
    colour = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=-1)
    deep = np.round(colour * (4095 / 255)).astype(np.uint16)
    if saved == "png":
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
        with Path(path := "a.png").open("wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">2I2B3x", 8, 8, 16, 2))
            PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
            PngImagePlugin.putchunk(file, b"IEND", b"")
    else:
        tags = {"big": {"order": ">"}, "deflated": {"Compression": 8}, "turned": {"Orientation": 6}}
        path = tiff("a.tif", np.rot90(deep) if saved == "turned" else deep, **tags.get(saved, {}))
    np.testing.assert_array_equal(pixels_of(path, pixel_range=(0, 4095)), colour)
    with pytest.raises(InputError, match="--pixel-range 0:4095"):
        pixels_of(path)


@pytest.mark.parametrize(
    ("description", "pixels"),
    [
        ("ImageJ=1.54f\nimages=7\nslices=7\n", OBLONG),
        ("ImageJ=1.54f\nimages=7\nframes=7\n", OBLONG.astype(np.uint16) * 257),
        ('{"shape": [7, 6, 8], "truncated": true}', OBLONG),
    ],
)
def test_a_stack_behind_one_page_gives_all_its_slices(description, pixels, prepare):
    tiff("a.tif", pixels, first_page=(6, 8), order=">", ImageDescription=description)
    store = prepare("a.tif", patient_per_image=True, slices="all", size=(6, 8))
    np.testing.assert_array_equal(store.images[..., 0], OBLONG)

    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-1])
    with pytest.raises(InputError, match="stack of 7 slices, but does not hold them"):
        prepare("a.tif", patient_per_image=True)


def test_frames_that_are_not_one_volume_are_refused(pixels_of):
    tiff(
        "a.tif", OBLONG[:6], first_page=(6, 8), ImageDescription="ImageJ=1\nimages=6\nchannels=2\nslices=3\n"
    )
    with pytest.raises(InputError, match="hyperstack of 2 channels × 3 slices"):
        pixels_of("a.tif")
    first, *others = map(Image.fromarray, OBLONG)
    first.save("a.png", save_all=True, append_images=others)
    with pytest.raises(InputError, match="holds 7 pictures"):
        pixels_of("a.png")


@pytest.mark.parametrize(
    ("pixels", "seen"),
    [
        (RAMP * 0, "0 to 0"),
        (RAMP.astype(np.uint16), "0 to 252"),
        (np.dstack([RAMP] * 3).astype("u2"), "0 to 252"),
    ],
)
def test_a_blank_picture_stops_the_command_or_is_skipped(pixels, seen, picture, prepare):
    picture("d/good.png")
    tiff("d/blank.tif", pixels)
    with pytest.raises(InputError, match=f"'blank.tif' comes out blank: its pixels run from {seen}"):
        prepare("d", patient_per_image=True)
    assert prepare("d", patient_per_image=True, skip_bad=True).scans["path"].tolist() == ["good.png"]
