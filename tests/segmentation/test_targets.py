"""Surfaces and masks against hand-worked values: views, losses, decoding, scores."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from sklearn.isotonic import isotonic_regression

from octjax.statistics import patient_weights
from octjax.targets.segmentation import Masks, Surfaces
from octjax.targets.segmentation.base import Scale, Segmented
from octjax.targets.segmentation.surfaces import in_order
from octjax.targets.segmentation.views import ColumnViews

TWO = Surfaces(("top", "bottom"), (True, True))
LESIONS = Masks(("cyst", "drusen"), (True, True), 255)
WILD = ColumnViews((48, 24), shift=0.15, tilt=0.25, bend=0.3, zoom=0.25, swell=0.5, flip_probability=0.5)
KEYS = jax.random.split(jax.random.key(0), 64)


def views(target, recipe, scan, truth, keys=KEYS):
    def view(key):
        warp = recipe.warp(key, scan.shape, target.anchor(key, truth))
        return recipe.apply(key, warp, scan), target.move(warp, truth)

    scan, truth = jax.device_put((scan, truth))
    return jax.device_get(jax.jit(jax.vmap(view))(keys))


def test_surfaces_move_with_the_scan_and_untraced_columns_stay_untraced():
    """A pixel's colour is its own row and column, so a view tells where each point came from."""
    rows, columns = np.mgrid[:64, :40]
    scan = np.stack([3 * rows, 5 * columns, 0 * rows], axis=-1).astype(np.uint8)
    truth = np.array([20 + 4 * np.sin(columns[0] / 5), 40.3 + 0.1 * columns[0]], np.float32)
    truth[0, 10:20] = np.nan
    checked = 0
    for image, moved in zip(*views(TWO, WILD, scan, truth), strict=True):
        for surface, column in np.argwhere(~np.isnan(moved)):
            row, source = (np.interp(moved[surface, column], range(48), image[:, column, n]) for n in (0, 1))
            assert 255 * row / 3 == pytest.approx(truth[surface, round(255 * source / 5)], abs=1e-3)
            checked += 1
    assert checked > 2_000


def test_masks_move_with_the_scan_and_a_tiny_lesion_is_found():
    mask = np.zeros((96, 200), np.uint8)
    mask[20:70, :120], mask[80:83, 180:183], mask[:8] = 1, 2, 255
    scan = np.choose(mask.clip(0, 3), [0, 60, 120, 180]).astype(np.uint8)[..., None]
    images, moved = views(LESIONS, WILD, scan, mask)
    inside = images[..., 0] < 1  # not the white margin
    wanted = np.choose(moved.clip(0, 3), [0, 60, 120, 180])
    assert (abs(255 * images[..., 0] - wanted) < 1)[inside].mean() > 0.95 and 255 in moved
    # A window anywhere would hold it about one time in twenty.
    assert (moved == 2).any(axis=(1, 2)).mean() > 0.2


def test_a_view_without_changes_is_the_scan():
    scan = np.random.default_rng(0).integers(256, size=(16, 12, 1), dtype=np.uint8)
    truth = np.array([[3.25] * 12, [9.5] * 12], np.float32)
    images, moved = views(TWO, ColumnViews((64, 64)), scan, truth, KEYS[:4])
    assert np.allclose(255 * images, scan, atol=1e-3) and np.allclose(moved, truth, atol=1e-5)


def test_what_was_not_outlined_costs_nothing():
    logits = np.log(np.array([0.1, 0.2, 0.3, 0.4], np.float32))[None, :, None, None] + np.zeros((1, 4, 2, 2))
    truth = np.array([[[1.25, np.nan], [np.nan, np.nan]]], np.float32)
    assert TWO.losses(logits, truth) == pytest.approx((-0.75 * np.log(0.2) - 0.25 * np.log(0.3), 0.75))
    moves = abs(jax.grad(lambda x: sum(TWO.losses(x, truth)))(logits)).sum(axis=(0, 1)) > 0
    assert moves.tolist() == [[True, False], [False, False]]

    logits, mask = np.log(np.array([[[[0.2, 0.5, 0.3]] * 3]], "f")), np.array([[[1, 0, 255]]], np.uint8)
    assert LESIONS.losses(logits, mask) == pytest.approx((-np.log(0.1) / 2, 1 - (2 * 0.5 / 3 + 0) / 2))
    assert not jax.grad(lambda x: sum(LESIONS.losses(x, mask)))(logits)[0, 0, 2].any()


def test_a_position_is_between_rows_and_ignores_a_less_likely_candidate():
    chances = np.full(20, 1e-9)
    chances[[4, 5, 17]] = 0.525, 0.175, 0.3
    row, confidence = TWO.decode(np.log(chances)[None, :, None, None])
    assert (row.item(), confidence.item()) == pytest.approx((4.25, 0.7))


def test_a_surface_does_not_leap_away_for_two_columns():
    chances = np.full((40, 12), 1e-6)
    chances[10], chances[10, 5:7], chances[35, 5:7] = 1, 0.1, 0.9
    rows, confidence = TWO.decode(np.log(chances)[None, ..., None])
    assert np.allclose(rows, 10, atol=0.01) and confidence[0, 5] == pytest.approx(0.1, abs=1e-3)


def test_surfaces_never_cross_and_move_as_little_as_they_can():
    rng = np.random.default_rng(0)
    rows, confidence = np.arange(6)[:, None] + rng.normal(0, 2, (6, 30)), rng.uniform(0.1, 1, (6, 30))
    wanted = [isotonic_regression(x, sample_weight=w) for x, w in zip(rows.T, confidence.T, strict=True)]
    assert pytest.approx(np.array(wanted)) == in_order(rows, confidence).T

    six = Surfaces(tuple("abcdef"), (True, True, False, True, True, True))
    found = six.finish(Segmented(rows, confidence), (10, 30), (30, 47))
    assert found.values.shape == found.confidence.shape == (6, 47) and np.isnan(found.values[2]).all()
    assert (np.diff(np.delete(found.values, 2, axis=0), axis=0) >= 0).all()


def figures(target, tallies):
    tally, patients = (
        {key: np.array([x[key] for x in tallies]) for key in tallies[0]},
        np.arange(len(tallies)),
    )
    results = target.results(tally, patients, patient_weights(patients, 10, 0), "")
    return tally, {(one.metric, one.name): one.draws[0] for one in results}


def test_errors_count_each_traced_point_once_beside_the_mean_shape():
    trained = np.array([[[2, 2, np.nan], [6, 6, 6]], [[4, 4, np.nan], [8, 8, 8]]])
    target = TWO.fitted(sum(TWO.survey_scan(x, 10) for x in trained))  # rows 3 and 7
    truths = np.array([[[3, 4, 5], [7, 7, 7]], [[np.nan] * 3, [9, np.nan, -1]]])
    found = np.array([[3.0] * 3, [8.0] * 3])
    tally, got = figures(target, [target.compare(x, found, (10, 3), Scale(4.0)) for x in truths])
    assert [got["mae", x] for x in ("", "top", "bottom")] == pytest.approx([4 * 7 / 7, 4, 4])
    assert [got["mean_shape_mae", x] for x in ("", "top", "bottom")] == pytest.approx([4 * 5 / 7, 4, 2], 1e-5)
    assert (tally["true"][0], tally["found"][0]) == (12, 20) and np.isnan(tally["true"][1])


def test_dice_is_of_the_scans_that_have_a_class_and_the_others_may_be_false_alarms():
    truths = np.array([[1, 1, 1, 0], [1, 0, 255, 0], [0, 0, 0, 2], [0, 0, 0, 0]], np.uint8)[:, None]
    found = np.array([[1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]], np.uint8)[:, None]
    pairs = zip(truths, found, strict=True)
    tally, got = figures(LESIONS, [LESIONS.compare(*pair, (1, 4), Scale(10, 20)) for pair in pairs])
    assert [got["dice", x] for x in ("", "cyst", "drusen")] == pytest.approx([0.375, 0.75, 0])
    assert (got["false_alarms", "cyst"], got["false_alarms", "drusen"]) == (0.5, 0)
    assert got["pooled_dice", "cyst"] == pytest.approx(4 / 7) == 2 * LESIONS.score(tally).value
    assert tally["true"][0, 0] == pytest.approx(3 * 10 * 20 / 1e6)


def test_a_class_that_was_never_learnt_is_never_drawn_or_measured():
    target = replace(LESIONS, learnt=(True, False))
    mask, _ = target.decode(np.array([[[[0.0, 1.0, 9.0]]]]))
    assert mask.item() == 1 and np.array_equal(target.measures(np.array(mask), Scale()), [1, np.nan], True)
