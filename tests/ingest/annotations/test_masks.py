"""Masks as annotation tools save them. The classes that were drawn are the expected values."""

import base64
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image, ImageDraw

import octjax
from octjax.errors import InputError
from octjax.targets.segmentation import Masks

SIZE = (32, 48)
CLASSES = np.zeros(SIZE, np.uint8)
CLASSES[8:16, 8:16], CLASSES[16:24, 24:40] = 1, 2
DRAWN = CLASSES > 0
COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])


def save(name, values, palette=None, **how):
    if name.endswith(".npy"):
        np.save(name, values)
    elif name.endswith(".tif"):
        tifffile.imwrite(name, values, **how)
    else:
        picture = Image.fromarray(values)
        if palette is not None:
            picture.putpalette(np.uint8(palette).tobytes())
        picture.save(name, **how)
    return name


def rgba(colours, opacity):
    return np.dstack([colours, opacity]).astype(np.uint8)


@pytest.fixture
def manifest(picture):
    def write(*files, first=0):
        names = [f"{number}.png" for number in range(first, first + len(files))]
        for name in names:
            picture(name, np.random.default_rng(int(name[0])).integers(256, size=SIZE, dtype=np.uint8))
        return pd.DataFrame({"path": names, "patient_id": names, "mask_path": files})

    return write


@pytest.fixture
def masks(manifest, prepare):
    return lambda *files, **options: prepare(manifest(*files), size=SIZE, **options).masks


def test_class_numbers_are_the_same_in_any_container(masks):
    one_hot = np.eye(3, dtype=np.uint8)[CLASSES]
    files = [
        save("wide.tif", CLASSES.astype(np.int64)),
        save("double.tif", CLASSES.astype(float)),
        save("inverting.tif", CLASSES, photometric="miniswhite"),
        save("shown.tif", 255 - CLASSES, photometric="miniswhite"),
        save("deep.png", CLASSES.astype(np.uint16)),
        save("clear.png", rgba(np.dstack([CLASSES + 9 * ~DRAWN] * 3), 255 * DRAWN)),
        save("batch.npy", CLASSES[None, ..., None].astype(np.float32)),
        save("hot.npy", one_hot),
        save("softmax.npy", np.moveaxis(one_hot * 0.7 + 0.1, -1, 0)),
        save("four.npy", 255 * np.eye(4, dtype=np.uint8)[CLASSES]),
        save("lesions.npy", one_hot[..., 1:] > 0),
    ]
    for file, found in zip(files, masks(*files), strict=True):
        np.testing.assert_array_equal(found, CLASSES, file)


def test_one_class_is_class_1_in_any_colour_and_on_a_clear_sheet(masks):
    white = np.dstack([255 * ~DRAWN] * 3)
    Image.fromarray(DRAWN).save("fax.tiff", compression="group4", tiffinfo={262: 0})
    files = [
        "fax.tiff",
        save("bool.tif", DRAWN),
        save("grey.png", DRAWN * np.uint8(128)),
        save("ink.png", rgba(white, 255 * DRAWN)),
        save("wash.png", rgba(COLOURS[1 + 0 * CLASSES], 100 * DRAWN)),
        save("indexed.png", np.uint8(~DRAWN), [[0, 0, 0], [255, 255, 255]], transparency=1),
        save("chances.npy", np.where(DRAWN, 0.6, 0) + np.linspace(0, 0.4, 48)),
    ]
    for file in files:
        np.testing.assert_array_equal(masks(file)[0], DRAWN, file)


def test_a_stop_names_the_colours_that_settle_it(masks):
    large, in_corner = np.pad(np.ones((26, 40), bool), ((3, 3), (4, 4))), np.roll(DRAWN, (-8, -8), (0, 1))
    files = {
        save("steps.png", np.uint8([0, 128, 255])[CLASSES]): CLASSES,
        save("steps.jpg", np.uint8([0, 128, 255])[CLASSES]): CLASSES,
        save("tens.png", CLASSES * 10): CLASSES,
        save("deep.png", CLASSES.astype(np.uint16) * 1000): CLASSES,
        save("from_one.npy", CLASSES + 1): CLASSES,
        save("paper.png", ~DRAWN): DRAWN,
        save("large_on_paper.png", ~large): large,
        save("corner_of_paper.png", ~in_corner): in_corner,
        save("paper.jpg", ~DRAWN * np.uint8(255)): DRAWN,
        save("red_on_white.png", np.uint8([[255, 255, 255], [255, 0, 0]])[1 * DRAWN]): DRAWN,
        save("colours.jpg", COLOURS[[0, 2, 1]][CLASSES], quality=90): CLASSES,
        save("inks.png", rgba(COLOURS[[2, 0, 1]][CLASSES], 255 * DRAWN)): CLASSES,
    }
    for file, wanted in files.items():
        with pytest.raises(InputError) as stop:
            masks(file)
        colours = shlex.split(re.search(r"--mask-colours (\S+)\.", str(stop.value))[1])[0]
        np.testing.assert_array_equal(masks(file, mask_colours=colours)[0], wanted, file)


def test_a_soft_edge_is_cut_at_half(masks):
    large = Image.new("L", (48 * 4, 32 * 4))
    ImageDraw.Draw(large).ellipse([30, 25, 121, 90], 255)
    cover = np.asarray(large.reduce(4))
    red, clear = np.dstack([cover, 0 * cover, 0 * cover]), (cover < 110) | (cover > 145)
    shades, indices = np.unique(cover, return_inverse=True)
    files = [
        save("white.png", cover),
        save("dim.png", cover // 2),
        save("deep.png", cover.astype(np.uint16) * 257),
        save("red.png", red),
        save("opacity.png", rgba(0 * red, cover)),
        save("indexed.png", np.uint8(indices), np.outer(shades, [1, 0, 0])),
    ]
    for file in files:
        np.testing.assert_array_equal(masks(file)[0][clear], cover[clear] > 127, file)
    with pytest.raises(InputError, match=r"pass --mask-colours white,black\."):
        masks(save("paper.png", 255 - cover))
    # The edge's middle is as grey as class 1, which is not there.
    found = masks("white.png", mask_colours="black,gray,white")[0]
    np.testing.assert_array_equal(found[clear], 2 * (cover[clear] > 127))
    assert 1 not in found


def test_a_jpeg_keeps_a_dark_class_and_refuses_small_numbers(masks):
    dark = masks(save("dark.jpg", np.uint8([[0, 0, 0], [128, 0, 0]])[1 * DRAWN]))[0]
    assert (dark != DRAWN).sum() <= 4
    with pytest.raises(InputError, match="is a JPEG, which blurs small class numbers"):
        masks(save("numbers.jpg", CLASSES, quality=100))
    with pytest.raises(InputError, match="colours that --mask-colours lacks: #00ff00"):
        masks(save("colours.jpg", COLOURS[CLASSES]), mask_colours="black,red")


def test_greys_that_lie_in_different_files_are_not_one_class(masks, manifest, prepare):
    with pytest.raises(InputError, match=r"Class 1 is #808080 in 'a\.png', and also #ffffff"):
        masks(save("a.png", DRAWN * np.uint8(128)), save("b.png", DRAWN))
    store, more = prepare(manifest("a.png"), size=SIZE), manifest("b.png", first=1)
    with pytest.raises(InputError, match="Class 1 is #808080 in 'the store'"):
        octjax.prepare(store, add=more)
    store = octjax.prepare(store, add=more, mask_colours="0,128,255")
    np.testing.assert_array_equal(store.masks, [DRAWN, 2 * DRAWN])


def test_ungraded_pixels_stay_ungraded(masks):
    wanted, palette = CLASSES.copy(), np.zeros((256, 3))
    wanted[:4], palette[[1, 2, 255]] = 255, [[128, 0, 0], [0, 128, 0], [224, 224, 192]]
    healthy = 255 * (wanted == 255).astype(np.uint8)
    files = save("a.png", wanted, palette), save("b.npy", np.where(healthy, np.nan, wanted))
    np.testing.assert_array_equal(masks(*files, save("c.png", healthy, palette)), [wanted, wanted, healthy])
    with pytest.raises(InputError, match="pass --mask-ignore -1"):
        masks(save("d.npy", wanted.view(np.int8)))
    np.testing.assert_array_equal(masks("d.npy", mask_ignore=-1)[0], wanted)


def test_a_mask_of_another_shape_or_format_says_so(masks):
    for name in ("a.seg.nrrd", "coco.json"):
        Path(name).write_text('{"annotations": []}')
    messages = {
        save("a.png", CLASSES.T): "seems transposed",
        save("a.npy", CLASSES.T): "seems transposed",
        save("a.tif", np.stack([CLASSES == 1, CLASSES == 2])): "a page for each slice",
        save("pickled.npy", {"masks": CLASSES}): "never loaded",
        save("erased.png", rgba(COLOURS[CLASSES], 0 * CLASSES)): "wholly transparent",
        "a.seg.nrrd": "export the label map as NIfTI",
        "coco.json": "export the masks as PNG",
    }
    for file, message in messages.items():
        with pytest.raises(InputError, match=message):
            masks(file)


def test_a_file_for_each_class_makes_one_scan(manifest, prepare):
    files = save("0_cyst.png", CLASSES == 1), save("0_drusen.png", np.uint8(CLASSES == 2))
    table = manifest(files[0], save("1_drusen.png", CLASSES == 2), files[1])
    table.loc[2, ["path", "patient_id"]] = "0.png"
    table = table.assign(lesion=["cyst", "drusen", "drusen"], age=70)
    with pytest.raises(InputError, match=r"'0\.png' has several masks.*--mask-labels"):
        prepare(table, size=SIZE)
    store = prepare(table, size=SIZE, mask_labels="cyst,drusen")
    np.testing.assert_array_equal(store.masks, [CLASSES, 2 * (CLASSES == 2)])
    assert store.scans["lesion"].isna().tolist() == [True, False] and (store.scans["age"] == 70).all()


def labelme(name, *shapes):
    keys = ("label", "shape_type", "points", "mask")
    shapes = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    Path(name).write_text(json.dumps({"shapes": shapes, "imageHeight": 32, "imageWidth": 48}))
    return name


def test_labelmes_labels_have_one_number_in_all_files_and_later_ones(manifest, prepare):
    Image.new("L", (8, 8), 1).save(patch := io.BytesIO(), "PNG")
    cyst = ("cyst", "polygon", [[8, 8], [15, 8], [15, 15], [8, 15]])
    painted = ("cyst", "mask", [[8, 8], [15, 15]], base64.b64encode(patch.getvalue()).decode())
    drusen = ("drusen", "rectangle", [[39, 23], [24, 16]])
    files = labelme("a.json", drusen), labelme("b.json", drusen, cyst), labelme("c.json")
    store = prepare(manifest(*files), size=SIZE)
    store = octjax.prepare(store, add=manifest("a.json", labelme("d.json", painted, drusen), first=3))
    only_drusen = 2 * (CLASSES == 2)
    np.testing.assert_array_equal(store.masks, [only_drusen, CLASSES, 0 * CLASSES, only_drusen, CLASSES])
    with pytest.raises(InputError, match="--mask-labels cyst,drusen,Cyst"):
        octjax.prepare(store, add=manifest(labelme("e.json", ("Cyst", *cyst[1:])), first=5))


def test_labelmes_labels_keep_their_numbers_in_a_store_with_carried_splits(manifest, prepare):
    box = "rectangle", [[2, 2], [9, 9]]
    first = manifest(labelme("a.json", ("drusen", *box)), labelme("b.json", ("cyst", *box)))
    store = prepare(first, size=SIZE, splits_from=prepare(first, size=SIZE))
    store = octjax.prepare(store, add=manifest("a.json", first=2))
    assert [mask.max() for mask in store.masks[:]] == [2, 1, 2]


def test_a_model_whose_classes_have_other_numbers_than_the_stores_is_refused(manifest, prepare):
    store = prepare(manifest(labelme("a.json", ("drusen", "rectangle", [[2, 2], [9, 9]]))), size=SIZE)
    with pytest.raises(InputError, match="--mask-labels cyst,drusen"):
        Masks(("cyst", "drusen"), (True, True)).check(store, "the model")
