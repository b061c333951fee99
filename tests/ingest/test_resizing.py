"""Size, spacing, borders, and the masks and layers that move with a scan."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from octjax import InputError
from octjax.ingest.resizing import remove_white_borders


def one_scan(**columns):
    return pd.DataFrame([{"path": "a.png", "patient_id": "1", **columns}])


def test_mixed_sizes_are_resized_and_fine_stripes_do_not_alias(picture, prepare):
    picture("d/stripes.png", np.tile(np.uint8([0, 254]), (90, 60)))
    picture("d/tiny.png", np.full((3, 5), 60, np.uint8))
    images = prepare("d", patient_per_image=True, size=(6, 7)).images
    assert images.shape == (2, 6, 7, 1)
    np.testing.assert_allclose(images[0], 127, atol=2)
    assert (images[1] == 60).all()


def test_two_devices_agree_once_resampled_to_one_spacing(picture, prepare):
    """Each shows a block 120 µm high and 400 µm wide, in the middle of another field."""
    rows = []
    for name, (height, width, axial, lateral) in {
        "fine": (240, 60, 2, 10),
        "coarse": (40, 50, 5, 20),
    }.items():
        y, x = (np.arange(height) + 0.5 - height / 2) * axial, (np.arange(width) + 0.5 - width / 2) * lateral
        picture(f"{name}.png", np.outer(abs(y) < 60, abs(x) < 200).astype(np.uint8) * 255)
        rows.append(
            {"path": f"{name}.png", "patient_id": name, "spacing_y_um": axial, "spacing_x_um": lateral}
        )
    store = prepare(pd.DataFrame(rows), size=(32, 40), spacing_um=(10, 20))
    expected = np.zeros((32, 40), bool)
    expected[10:22, 10:30] = True
    np.testing.assert_array_equal(store.images[..., 0] > 127, [expected, expected])
    assert store.spacing_um == (10, 20)

    stretched = prepare(pd.DataFrame(rows), size=(20, 10))
    assert stretched.scans[["spacing_y_um", "spacing_x_um"]].to_numpy().tolist() == [[24, 60], [10, 100]]
    assert stretched.spacing_um is None


def test_spacing_is_never_guessed(picture, prepare):
    picture("a.png", dpi=(300, 300))
    assert prepare(one_scan()).spacing_um is None
    with pytest.raises(InputError, match=r"no known pixel spacing.* --source-spacing-um"):
        prepare(one_scan(), spacing_um=(7, 20))
    assert prepare(one_scan(), size=(4, 2), source_spacing_um=(3.5, 5)).spacing_um == (7, 20)
    with pytest.raises(InputError, match="Check that both are in µm"):
        prepare(one_scan(spacing_y_um=3.9, spacing_x_um=11), spacing_um=(7000, 20000))


@pytest.mark.parametrize("options", [{"size": (20, 16)}, {"size": (24, 40), "spacing_um": (2, 2)}])
def test_masks_and_layers_stay_on_the_image(options, picture, prepare):
    surface = 15.5 + np.arange(64) // 2
    below = np.arange(64)[:, None] > surface
    picture("a.png", below.astype(np.uint8) * 255)
    picture("mask.png", below)
    np.save("layers.npy", surface[None])
    store = prepare(
        one_scan(mask_path="mask.png", layers_path="layers.npy"), source_spacing_um=(1, 1), **options
    )

    image, layer = store.images[0, ..., 0] / 255, store.layers[0, 0]
    inside = np.isfinite(layer)
    assert inside.sum() == min(32, options["size"][1])
    # The brightness below an edge sums to the number of rows below it.
    np.testing.assert_allclose(layer[inside], (len(image) - 0.5 - image.sum(axis=0))[inside], atol=0.15)
    clear = abs(image - 0.5) > 0.01
    np.testing.assert_array_equal(store.masks[0][clear], (image > 0.5)[clear])


def test_rows_without_annotations_keep_their_place(clinic, picture, prepare):
    classes = picture("mask.png", np.tile(np.uint8([0, 1, 2, 7]), (8, 2)))
    np.save("layers.npy", np.array([[2.0] * 7 + [np.nan], [5.0] * 8]))
    clinic.loc[2, ["mask_path", "layers_path"]] = "mask.png", "layers.npy"
    store = prepare(clinic)
    np.testing.assert_array_equal(store.masks[2], classes)
    np.testing.assert_array_equal(store.layers[2], np.load("layers.npy"))
    assert not np.delete(store.masks, 2, 0).any() and np.isnan(np.delete(store.layers, 2, 0)).all()
    assert (len(store.masks), len(store.layers), store.scans["mask_path"].count()) == (8, 8, 1)


def test_two_class_masks_are_zero_and_one_however_they_are_saved(picture, prepare):
    picture("a.png")
    vessel = np.tile(np.uint8([0, 0, 0, 1, 1, 1, 0, 0]), (8, 1))
    picture("white.jpg", vessel * 255)
    picture("red.png", np.dstack([vessel * 200, vessel * 0, vessel * 0]))
    picture("deep.png", vessel.astype(np.uint16) * 65535)
    Image.fromarray(vessel * 255).save("palette.gif")
    Image.fromarray(vessel * 255).convert("RGBA").save("alpha.png")
    for name in ("white.jpg", "red.png", "deep.png", "palette.gif", "alpha.png"):
        np.testing.assert_array_equal(prepare(one_scan(mask_path=name)).masks[0], vessel, name)


def test_annotations_that_do_not_fit_are_listed(clinic, picture, prepare):
    picture("small.png", np.zeros((4, 8), np.uint8))
    for name, shape in {"two": (2, 8), "three": (3, 8), "narrow": (2, 7)}.items():
        np.save(f"{name}.npy", np.zeros(shape))
    clinic["mask_path"] = ["small.png", "absent.png", *[None] * 6]
    clinic["layers_path"] = [None, None, "two.npy", "three.npy", "narrow.npy", None, None, None]
    with pytest.raises(InputError) as error:
        prepare(clinic)
    expected = [
        "is 4×8, but its scan is 8×8",
        "'absent.png' is missing",
        "has 3 surfaces",
        "(2, 7)",
        "4 of 8",
    ]
    assert all(part in line for part, line in zip(expected, str(error.value).splitlines(), strict=True))


class MakesAFolder:
    def __reduce__(self):
        return Path.mkdir, (Path("unpickled"),)


def test_no_pickle_is_loaded(picture, prepare):
    picture("a.png")
    np.save("objects.npy", np.array([[MakesAFolder()] * 8]))
    Path("pickle.npy").write_bytes(pickle.dumps(MakesAFolder()))
    for name in ("objects.npy", "pickle.npy"):
        with pytest.raises(InputError, match=r"not a whole .npy file of numbers"):
            prepare(one_scan(layers_path=name))
    assert not Path("unpickled").exists()


def test_white_borders_go_and_bright_tissue_stays(picture, pixels_of):
    scan = np.full((40, 60), 40, np.uint8)
    scan[20:23] = 255  # A saturated band from side to side.
    bordered = scan.copy()
    bordered[np.arange(40)[:, None] < np.arange(60) // 10] = 255
    cleaned = remove_white_borders(bordered)
    assert not cleaned[bordered != scan].any()
    np.testing.assert_array_equal(cleaned[8:], scan[8:])

    picture("a.png", bordered)
    np.testing.assert_array_equal(pixels_of("a.png", size=(40, 60))[..., 0], bordered)
    np.testing.assert_array_equal(
        pixels_of("a.png", size=(40, 60), remove_white_borders=True)[..., 0], cleaned
    )
