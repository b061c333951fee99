"""The poolings of a unit's slices, against loops that are written from their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from octjax.inference.labels import Probe
from octjax.inference.pooling import Pooler, initial_attention, usual_slices
from octjax.storage.task import Task
from octjax.targets.base import POOLINGS
from octjax.targets.kinds import target_class
from octjax.targets.units import group_scans, is_central, slice_positions

BINARY = Task("dx", "binary", positive=("AMD",), negative=("normal",))
TASKS = {
    "binary": (BINARY, 1),
    "healthy": (Task("dx", "binary", positive=("normal",), negative=("AMD",)), 1),
    "multiclass": (Task("dx", "multiclass", classes=("a", "b", "c")), 3),
    "regression": (Task("letters", "regression"), 1),
    "time": (Task("wet", "time"), 7),
}
INDEX = np.array([2, 0, 1, 0, 2, 2, 3, 2, 0])


def unit_model(method, name="binary"):
    (task, outputs), rng = TASKS[name], np.random.default_rng(0)
    probe = Probe(rng.normal(size=(12 if method == "features" else 4, outputs)), rng.normal(size=outputs))
    attention = rng.normal(size=initial_attention(outputs).shape) if method == "attention" else None
    slices = rng.normal(3, 1, (len(INDEX), 4)), rng.uniform(-1, 1, len(INDEX))
    return Pooler("eye", method, attention), probe, target_class(task.kind)(task), *slices


def padded(features, positions):
    """Padding holds a large number, which would show in any output that it reached."""
    mask = np.arange(4) < np.bincount(INDEX)[:, None]
    slices, places = np.full((4, 4, 4), 1e3), np.ones((4, 4))
    slices[mask], places[mask] = (x[INDEX.argsort(kind="stable")] for x in (features, positions))
    return slices, places, mask


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("method", ["mean", "max"])
def test_the_mean_and_the_maximum_are_those_of_the_scans_outputs(method, name):
    pooler, probe, target, features, positions = unit_model(method, name)
    expected = target.pooling(method).outputs(probe(features), INDEX)
    np.testing.assert_allclose(pooler.over(probe, target, features, positions, INDEX), expected)


def test_pooled_features_are_the_mean_the_maximum_and_the_spread():
    pooler, probe, target, features, positions = unit_model("features")
    own = [features[unit == INDEX] for unit in range(4)]
    expected = probe(np.array([np.r_[x.mean(axis=0), x.max(axis=0), x.std(axis=0)] for x in own]))
    np.testing.assert_allclose(pooler.over(probe, target, features, positions, INDEX), expected, atol=1e-8)


def test_attention_is_a_softmax_over_each_slices_score_and_position():
    pooler, probe, target, features, positions = unit_model("attention", "multiclass")
    scores, angle = probe(features), np.pi / 2 * positions
    waves = np.c_[np.sin(angle), np.cos(2 * angle), np.sin(3 * angle), np.cos(4 * angle)]
    logits = pooler.attention[0] * scores + waves @ pooler.attention[1:]
    expected = [
        (softmax(logits[own], axis=0) * scores[own]).sum(0) for own in np.eye(4, dtype=bool)[:, INDEX]
    ]
    np.testing.assert_allclose(pooler.over(probe, target, features, positions, INDEX), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["multiclass", "time"])
@pytest.mark.parametrize("method", POOLINGS)
def test_padded_slices_in_jax_give_the_same_outputs_and_shares_that_sum_to_them(method, name):
    pooler, probe, target, features, positions = unit_model(method, name)
    slices, places, mask = padded(features, positions)

    @jax.jit
    def pool(slices):
        gradient = jax.grad(lambda x: pooler(probe, target, x, places, mask).sum())(slices)
        return (
            pooler(probe, target, slices, places, mask),
            pooler.shares(probe, target, slices, places, mask),
            gradient,
        )

    outputs, shares, gradient = map(np.asarray, pool(jnp.asarray(slices)))
    np.testing.assert_allclose(outputs, pooler.over(probe, target, features, positions, INDEX), atol=1e-3)
    np.testing.assert_allclose(shares.sum(axis=1), outputs, atol=1e-3)
    assert not shares[~mask].any() and not gradient[~mask].any() and np.isfinite(gradient).all()


@pytest.mark.parametrize("method", POOLINGS)
def test_the_slice_with_a_lesion_has_the_largest_share(method):
    features = np.random.default_rng(0).normal(5, 0.1, (1, 6, 2)) + np.eye(6)[None, :, 4:5] * [3, 0]
    probe = Probe(np.tile([[1.0], [0.2]], (3 if method == "features" else 1, 1)), np.array([-7.0]))
    pooler = Pooler("eye", method, initial_attention(1) if method == "attention" else None)
    shares = pooler.shares(
        probe, target_class("binary")(BINARY), features, np.zeros((1, 6)), np.ones((1, 6), bool)
    )
    assert shares.argmax() == 4


def test_one_odd_volume_in_training_does_not_make_such_volumes_usual():
    pooler = Pooler("eye", "max", slices=usual_slices(np.repeat(np.arange(100), [1] + [49] * 98 + [61])))
    assert pooler.unusual(np.array([1, 25, 49, 61, 128])).tolist() == [True, True, False, False, True]


def test_volumes_without_an_eye_or_a_day_stay_apart_and_know_their_slices_places():
    scans = pd.DataFrame(
        {"path": list("aaabbbbc"), "frame": [0, 1, 2, 0, 1, 2, 3, np.nan], "patient_id": "p"}
    )
    scans = scans.assign(
        slice=scans["frame"], eye=None, day=np.nan, first_slice=["inferior"] * 3 + [None] * 5
    )
    assert group_scans(scans, np.arange(8), "visit").tolist() == [0, 0, 0, 1, 1, 1, 1, 2]
    assert not group_scans(scans, np.arange(8), "patient").any()
    np.testing.assert_allclose(slice_positions(scans), [1, 0, -1, -1, -1 / 3, 1 / 3, 1, 0], atol=1e-6)
    assert np.flatnonzero(is_central(scans)).tolist() == [1, 5, 7]
