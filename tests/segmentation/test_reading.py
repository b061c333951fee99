"""Outlines as users have them: masks in colours or with a palette, and the scanner's own surfaces."""

import numpy as np
import pandas as pd
import pytest
from causes import warned
from PIL import Image

import octjax
from octjax.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
CLASSES = np.array([[0, 1, 2, 0]] * 4, np.uint8)
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [255, 255, 255]], np.uint8)


@pytest.fixture
def masks_of(tmp_path):
    def prepare(*pictures, **options):
        for number, picture in enumerate(pictures):
            Image.fromarray(CLASSES + 99 + number).save(tmp_path / f"{number}.png")
            picture.save(tmp_path / f"mask{number}.png")
        table = pd.DataFrame([(f"{n}.png", f"mask{n}.png") for n in range(len(pictures))])
        table = table.set_axis(["path", "mask_path"], axis=1).assign(patient_id="a")
        return octjax.prepare(
            table, tmp_path / "store", (4, 4), root=tmp_path, overwrite=True, **options
        ).masks

    return prepare


def with_palette(indices, colours):
    (picture := Image.fromarray(indices)).putpalette(colours.tobytes())
    return picture


def test_named_colours_give_the_same_classes_however_the_mask_was_saved(masks_of):
    clear = np.dstack([np.where(CLASSES[..., None], COLOURS[CLASSES], 77), 255 * (CLASSES > 0)]).astype("B")
    saved = (
        Image.fromarray(COLOURS[CLASSES]),
        Image.fromarray(clear),
        with_palette(2 - CLASSES, COLOURS[2::-1]),
    )
    assert (masks_of(*saved, mask_colours="black, red,#00FF00") == CLASSES).all()
    with pytest.raises(InputError, match=r"several colours: #00ff00, #ff0000.*--mask-colours"):
        masks_of(saved[0])
    with pytest.raises(InputError, match="colours that --mask-colours lacks: #00ff00"):
        masks_of(saved[0], mask_colours=["black", "red", "green"])
    with pytest.raises(InputError, match="takes colours such as red or '#ff8000', not 'cyst'"):
        masks_of(saved[0], mask_colours="black,cyst")


def test_a_colour_means_one_class_in_all_files(masks_of):
    usual, swapped = with_palette(CLASSES, COLOURS), with_palette(CLASSES, COLOURS[[0, 2, 1]])
    assert (masks_of(usual, usual) == CLASSES).all()
    with pytest.raises(InputError, match=r"#ff0000 is class 1 in 'mask0\.png', but class 2 in 'mask1\.png'"):
        masks_of(usual, swapped)
    each = [Image.fromarray(COLOURS[n * (n == CLASSES)]) for n in (1, 2)]
    with pytest.raises(InputError, match=r"Class 1 is #ff0000 in 'mask0\.png', and also #00ff00"):
        masks_of(*each)
    assert (masks_of(*each, mask_colours="black,red+lime") == [CLASSES == 1, CLASSES == 2]).all()


def test_an_ignored_value_is_never_taken_for_a_class(masks_of):
    ungraded = np.where(CLASSES == 1, 255, CLASSES).astype(np.uint8)
    with warned("ungraded", "4 pixels"):
        assert (masks_of(Image.fromarray(ungraded)) == ungraded).all()
    with pytest.raises(InputError, match=r"only #ffffff.*numbered classes.*--mask-ignore 255"):
        masks_of(Image.fromarray(CLASSES), Image.fromarray(CLASSES == 1))
    assert (masks_of(Image.fromarray(ungraded), mask_ignore="255") == ungraded).all()
    assert (masks_of(Image.fromarray(CLASSES), mask_ignore=1) == ungraded).all()
    assert (masks_of(Image.fromarray(COLOURS[CLASSES]), mask_ignore="red") == ungraded - (CLASSES == 2)).all()


def test_a_vols_own_surfaces_come_with_each_of_its_bscans(write_vol, tmp_path):
    top = np.random.default_rng(0).uniform(2, 5, (3, 6)).astype("f")
    bottom = np.where(top > 4, np.finfo("f").max, top + 2)
    write_vol(
        tmp_path / "a.vol", np.random.default_rng(0).random((3, 8, 6)) > 0.5, {"ILM": top, "BM": bottom}
    )
    store = octjax.prepare(
        tmp_path / "a.vol", tmp_path / "s", (8, 6), scanner_layers="ilm,RPE,BM", slices="all"
    )
    wanted = np.stack([top, np.nan * top, np.where(top > 4, np.nan, bottom)], axis=1)
    np.testing.assert_allclose(store.layers, wanted, rtol=1e-6)

    np.save(tmp_path / "masks.npy", masks := np.arange(3)[:, None, None] * np.eye(8, 6, dtype=int))
    table = pd.DataFrame({"path": ["a.vol"], "layers_path": ["a.vol"], "mask_path": "masks.npy"})
    central = octjax.prepare(table, tmp_path / "central", (8, 6), root=tmp_path)
    np.testing.assert_allclose(central.layers[0, [0, 9, 10]], wanted[1], rtol=1e-6)
    np.testing.assert_array_equal(central.masks, masks[1:2])
    for names, message in {"BM,ILM": "in that order", "ELM": "has none of the surfaces ELM"}.items():
        with pytest.raises(InputError, match=message):
            octjax.prepare(tmp_path / "a.vol", tmp_path / "no", (8, 6), scanner_layers=names)


def test_an_xml_exports_surfaces_are_eyepys(real_data, tmp_path):
    eyepy = pytest.importorskip("eyepy", reason="needs the heidelberg extra")
    volume = eyepy.import_heyex_xml(folder := real_data / "heyex_samples/heyex_xml/test_volume")
    store = octjax.prepare(folder, tmp_path / "s", volume.shape[1:], scanner_layers="all", slices="all")
    theirs = np.stack([volume.layers[name].data for name in store.record["options"]["scanner_layers"]], 1)
    assert store.layers.shape == (10, 11, 50) and np.isfinite(store.layers).mean() > 0.5
    np.testing.assert_allclose(store.layers, theirs, rtol=1e-6)
