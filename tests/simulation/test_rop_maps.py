from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from octjax.simulation.rop_camera import View, draw_view, vessel_map
from octjax.simulation.rop_cohort import CAMERAS
from octjax.simulation.rop_vessels import Segments, draw_fellow_trees

CLEAR = View(centre_mm=2, turn=1, mirrored=False, finest_mm=0.02, dropout=0, blur_mm=0.015, specks=0)
MID_GRADES = (0.5, 1.5, 2.5)


@pytest.fixture(scope="module")
def trees():
    rng = np.random.default_rng(0)
    return [tree for _ in range(10) for tree in draw_fellow_trees(rng)]


def photograph(vessels, view=CLEAR, size=(240, 320)):
    return vessel_map(np.random.default_rng(0), vessels, view, size)


def arc_over_chord(vessels):
    """The usual index of tortuosity, on the first 5 mm or so of the first artery."""
    return np.abs(vessels.end - vessels.start)[:50].sum() / abs(vessels.end[49] - vessels.start[0])


def width_pixels(image):
    """A long stroke's width is twice its area over its outline."""
    image = image / 255
    return 2 * image.sum() / np.hypot(*np.gradient(image)).sum()


def straightness(image):
    """The coherence of the structure tensor: 1 where all edges nearby are parallel."""
    down, right = np.gradient(image / 255)
    tensor = ndimage.gaussian_filter((right + 1j * down) ** 2, 2)
    return np.abs(tensor).sum() / (right**2 + down**2).sum()


def test_a_straight_vessel_is_drawn_where_it_lies_at_its_width():
    points = np.linspace(0, 4, 41) + 1j
    image = photograph(Segments(points[:-1], points[1:], np.full(40, 0.175)))
    # At 20 pixels a mm: 1 mm below the centre, 2 mm to each side, and 0.175 + 0.025 mm wide.
    np.testing.assert_allclose(ndimage.center_of_mass(image), (139.5, 159.5), atol=1)
    assert image[:, 125:195].sum(axis=0).mean() / 255 == pytest.approx(4, rel=0.1)
    assert image.max() > 245 and ((image > 20) & (image < 235)).any()


def test_tortuosity_follows_the_grade_with_overlap(trees):
    normal, pre_plus, plus = np.array([[arc_over_chord(tree.at(s)) for tree in trees] for s in MID_GRADES])
    assert np.median(normal) < 1.1 < np.median(pre_plus) < np.median(plus) - 0.1
    below, above = ([arc_over_chord(tree.at(s)) for tree in trees] for s in (1.75, 2.25))
    assert 0.6 < roc_auc_score([0] * len(below) + [1] * len(above), below + above) < 0.95


def test_small_maps_still_show_dilation_and_tortuosity(trees):
    for tree in trees[:6]:
        normal, plus = tree.at(0.5), tree.at(2.5)
        # Each sign on its own, with the other as in the normal eye.
        dilated, tortuous = replace(normal, width_mm=plus.width_mm), replace(plus, width_mm=normal.width_mm)
        assert width_pixels(photograph(dilated)) > 1.1 * width_pixels(photograph(normal))
        normal, dilated, tortuous = (photograph(eye, size=(72, 96)) for eye in (normal, dilated, tortuous))
        assert dilated.mean() > 1.1 * normal.mean()
        assert straightness(tortuous) < 0.9 * straightness(normal)


def test_an_eye_keeps_its_tree_and_its_fellow_has_another(trees):
    def likeness(*eyes):
        first, second = (photograph(eye, size=(36, 48)).ravel() for eye in eyes)
        return np.corrcoef(first, second)[0, 1]

    assert likeness(trees[0].at(0.5), trees[0].at(2.0)) > 0.85
    assert likeness(trees[0].at(0.5), trees[1].at(0.5)) < 0.6


def test_the_disc_is_on_the_right_in_a_right_eye(trees):
    for side, disc_column in (("L", 160 - 40), ("R", 160 + 40)):
        view = replace(CLEAR, mirrored=draw_view(np.random.default_rng(0), CAMERAS["A"], side).mirrored)
        image = photograph(trees[0].at(0.5), view)
        assert image[110:130, disc_column - 10 : disc_column + 10].mean() > 50
        assert image[110:130, 310 - disc_column : 330 - disc_column].mean() < 10


@pytest.mark.parametrize("size", [(24, 32), (90, 90), (480, 640)])
def test_every_size_shows_the_same_field(trees, size):
    vessels, view = trees[0].at(1.0), draw_view(np.random.default_rng(0), CAMERAS["E"], "L")
    usual, other = photograph(vessels, view), photograph(vessels, view, size)
    assert other.shape == size and other.mean() == pytest.approx(usual.mean(), rel=0.05)
    coarse = [
        np.ravel(Image.fromarray(image).resize((8, 6), Image.Resampling.BOX)) for image in (usual, other)
    ]
    assert np.corrcoef(coarse)[0, 1] > 0.98


def test_sites_find_different_amounts_of_the_same_vessels(trees):
    rng = np.random.default_rng(0)
    found = {
        site: np.mean([photograph(t.at(0.5), draw_view(rng, CAMERAS[site], "L")) >= 128 for t in trees[:8]])
        for site in "BG"
    }
    assert 0.03 < found["B"] < 0.8 * found["G"] < 0.1
