import hashlib

import numpy as np
import pytest
from PIL import Image

from octjax import InputError
from octjax.errors import OctjaxWarning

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


def test_twelve_bits_in_sixteen_get_a_warning_and_a_remedy(picture, pixels_of):
    picture("a.png", np.round(RAMP * (4095 / 255)).astype(np.uint16))
    with pytest.warns(OctjaxWarning, match="nearly black .* --pixel-range 0:4095"):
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
    with pytest.warns(OctjaxWarning, match=r"1 of 3 scans have colour \(2.png\)"):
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
    assert prepare(real_data / "octdl/originals", patient_per_image=True).images.shape[1:] == (8, 8, 1)


def test_a_range_that_most_pixels_lie_outside_is_refused(picture, pixels_of):
    picture("a.tif", np.linspace(3, 254, 64, dtype=np.float32).reshape(8, 8))
    with pytest.raises(InputError, match="from 3 to 254, most of them outside"):
        pixels_of("a.tif", pixel_range=(0, 1))
