"""The private step of a ViT, and the configs and stores that it refuses."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from causes import refused, warned

import octjax
from octjax.networks.architectures import build_network
from octjax.training.clipping import group_by_patient
from octjax.training.config.reading import read_spec
from octjax.training.objectives.base import Batch, Weights
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.private_checks import check_patients
from octjax.training.tasks.supervised import SupervisedTask

PRIVATE = {"start_from": "random:vit_tiny", "trainable.blocks": 1, "privacy.epsilon": 1.0}
BOUND = 200.0  # among the patients' norms


def spec_of(changes, config="supervised:smoke", command="train"):
    return read_spec(octjax.load_config(config, PRIVATE | changes), command)


@pytest.fixture(scope="module")
def task(store):
    changes = {"privacy.clip_norm": BOUND, "privacy.scans_per_patient": 100, "input_size": (16, 16)}
    return SupervisedTask.plan(spec_of(changes), store, "stage")


@pytest.fixture(scope="module")
def weights(task):
    """A random head, as one of zeros would send no gradient into the block."""
    encoder = task.model.trainable.select(None, task.model.encoder, task.model.start)["params"]
    shape = task.model.encoder.layout.width, task.model.objective.outputs
    kernel = np.random.default_rng(0).standard_normal(shape, np.float32)
    head = {"kernel": kernel, "bias": np.zeros(shape[1], np.float32)}
    return jax.device_put(Weights({"encoder": encoder, "head": head}, {}, {}))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)


def clipped_sum(task, weights, rows, targets=None):
    targets = task.labels.targets if targets is None else targets
    return flat(task.clipped_gradients(weights, rows, targets[rows]))


def test_the_sum_is_of_each_patients_ordinary_gradient_clipped(task, weights):
    @jax.jit
    def gradient(fixed, scan, targets):
        batch = Batch(
            task.model.rule, {}, {"targets": targets[None, None]}, (task.clipping.preprocessing(scan)[None],)
        )
        return task.model.starting_from(fixed).gradients(weights, batch)[0]

    rows, means = task.rows("train"), []
    for patient in np.unique(task.patients[rows]):
        own = [(task.store.images[x], task.labels.targets[x]) for x in rows[task.patients[rows] == patient]]
        means.append(np.mean([flat(gradient(task.model.fixed, *scan)) for scan in own], axis=0))
    norms = np.linalg.norm(means, axis=1, keepdims=True)
    assert norms.min() < BOUND < norms.max()
    expected = (means / np.maximum(norms, BOUND)).sum(axis=0)
    np.testing.assert_allclose(clipped_sum(task, weights, rows), expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 1e6, np.inf])
def test_removing_any_patient_changes_the_sum_by_at_most_the_bound(task, weights, scale):
    rows, targets = task.rows("train"), task.labels.targets.copy()
    odd = task.patients == task.patients[rows[0]]
    targets[odd] = np.where(targets[odd], scale, 0)
    whole = clipped_sum(task, weights, rows, targets)
    changes = [
        np.linalg.norm(whole - clipped_sum(task, weights, rows[task.patients[rows] != patient], targets))
        for patient in np.unique(task.patients[rows])
    ]
    assert max(changes) == pytest.approx(1, abs=1e-5)


def test_an_empty_sample_sums_to_zero(task, weights):
    assert not clipped_sum(task, weights, task.rows("train")[:0]).any()


def test_tokens_that_do_not_fit_in_memory_give_the_same_sum(task, weights, monkeypatch):
    kept = clipped_sum(task, weights, rows := task.rows("train"))
    monkeypatch.setattr(task.clipping, "_kept", None)
    np.testing.assert_allclose(clipped_sum(task, weights, rows), kept, atol=1e-4)


def test_a_readout_gives_the_same_features_from_midway():
    network = build_network("vit_tiny").with_changes(blocks=4).clone(readout=3)
    images, rng = np.zeros((2, 16, 16, 1), np.float32), np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), images)
    variables, images = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 4, (shapes, images))

    @jax.jit
    def both(variables, images):
        midway = network.apply(variables, images, 3, method="midway")
        return network.apply(variables, midway), network.apply(variables, images)

    np.testing.assert_allclose(*both(variables, images), rtol=1e-5)


def test_a_patient_gives_random_scans_and_is_padded_with_their_own():
    patients = np.array([7, 3, 7, 7, 5, 5, 7])
    draws = [group_by_patient(patients, 2) for _ in range(200)]
    for places, is_scan in draws:
        assert patients[places].tolist() == [[3, 3], [5, 5], [7, 7]]
        assert is_scan.sum(axis=1).tolist() == [1, 2, 2] == [len(set(own)) for own in places]
    assert len({frozenset(places[2]) for places, _ in draws}) == 6


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("label_count", 20),
        ("validation_share", 0.2),
        ("federation.send", "best"),
        ("federation.result", "best"),
        ("federation.algorithm", "fedbn"),
        ("federation.fraction", 0.5),
    ],
)
def test_a_key_that_cannot_be_private_is_refused(key, value):
    with refused("not-private", f"--config.{key}="):
        spec_of({key: value}, command="federate")


@pytest.mark.parametrize(
    ("config", "command"),
    [("adapt:smoke", "pretrain"), ("adapt:smoke", "federate"), ("layer_surfaces:smoke", "train")],
)
def test_only_a_label_is_learnt_privately(config, command):
    with refused("not-private", "private_head"):
        spec_of({}, config, command)


def test_a_batch_norm_that_learns_is_refused(store):
    with refused("not-private", "BatchNorm", "private_head"):
        SupervisedTask.plan(spec_of({"start_from": None, "trainable.blocks": None}), store, "stage")


def test_a_whole_vit_is_refused(task, store):
    with refused("not-private", "trainable.blocks=1"):
        SupervisedTask.plan(spec_of({"trainable.blocks": None}), store, "stage", task.initial)


def test_a_start_that_learnt_from_these_patients_is_refused(task, supervised_run):
    with refused("not-private", "config.start_from"):
        check_patients(replace(task, initial=InitialWeights(task.initial.encoder, supervised_run)))


def test_a_store_without_patients_is_refused(task, monkeypatch):
    monkeypatch.setitem(
        vars(task.store), "scans", task.store.scans.assign(patient_id=task.store.scans["path"])
    )
    with refused("not-private", "patient_id"):
        check_patients(task)


def test_a_key_that_a_private_run_does_not_use_is_named():
    with warned("unused-key", "config.steps", "config.batch_size"):
        spec_of({"steps": 9, "batch_size": 4})
