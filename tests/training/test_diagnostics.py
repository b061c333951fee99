import numpy as np
import pytest
from causes import warned

from octjax.augment import Views
from octjax.training.diagnostics import CollapseWatch, contact_sheet, feature_health


def test_features_spread_evenly_over_three_axes_have_rank_3_and_spread_1():
    health = feature_health(np.concatenate([np.eye(3, 5), -np.eye(3, 5)]))
    assert health == pytest.approx({"feature_spread": 1, "effective_rank": 3}, rel=1e-6)


@pytest.mark.parametrize(
    "features",
    [np.ones((32, 4)), np.zeros((32, 4)), np.outer(np.arange(-16, 16), [1, 2, 3, 4])],
    ids=["point", "zero", "line"],
)
def test_collapse_is_warned_of_once(features, recwarn):
    watch = CollapseWatch()
    watch(10, np.random.default_rng(0).random((32, 4)))
    assert not recwarn
    with warned("collapse", "step 20"):
        watch(20, features)
    watch(30, features)
    assert not recwarn


@pytest.mark.parametrize(("spreads", "warns"), [((0.3, 0.012), True), ((0.012, 0.3), False)])
def test_a_run_that_ends_nearly_collapsed_is_warned_of(spreads, warns, recwarn):
    watch = CollapseWatch()
    for step, spread in enumerate(spreads):
        watch.check(step, {"feature_spread": spread, "effective_rank": 9.0}, examples=32)
    watch.finish()
    assert ["nearly collapsed (spread 0.012" in str(one.message) for one in recwarn] == [True] * warns


def test_the_sheet_has_a_row_per_view_in_the_scans_own_greys():
    views = Views((4, 4), mean=0.2, std=0.1)
    sheet = contact_sheet([np.zeros((20, 4, 4, 1)), np.full((20, 4, 4, 1), 2.0)], views)
    assert sheet.shape == (2 * 8, 8 * 8, 3) and (sheet[4, 4, 0], sheet[12, 4, 0]) == (51, 102)
