from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax.augment import Preprocessing
from octjax.errors import InputError
from octjax.evaluation.probes.inputs import targets_in_views
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels, resolve
from octjax.targets.labels.layers import Layers
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.tasks.subsets import draw_subsets, ladder

NAN = np.nan


def labels_of(task, time="day", **columns):
    scans = pd.DataFrame({"path": "a.png", "patient_id": "a", "eye": "L", "site": None, **columns})
    store = Store(Path("store"), scans, np.zeros(0), None, None, StoreRecord(time=time))
    return read_labels(resolve(Task.parse(task) if isinstance(task, str) else task, store), store)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stage=late", [0, 0, 1, NAN]),
        ("stage=:healthy", [0, 1, 1, NAN]),
        ("stage=late:early", [NAN, 0, 1, NAN]),
        ("stage", [[0, 1, 0], [1, 0, 0], [0, 0, 1], [NAN] * 3]),
        ("grade=2", [0, 1, NAN, 1]),
        ("grade", [0, 1, NAN, 1]),
    ],
)
def test_a_task_is_written_by_its_column_and_classes(text, expected):
    labels = labels_of(text, stage=["healthy", "early", "late", None], grade=[1, 2, NAN, 2])
    np.testing.assert_array_equal(labels.targets.squeeze(), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [("stag", "Did you mean stage"), ("stage=Late", "no scan is 'Late'"), ("stage=a,b", "its own classes")],
)
def test_a_wrong_task_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        labels_of(text, stage=["a", "b"])


CONVERSION = Task(
    "converts",
    window_days=180,
    follow_up_label="last",
    at_risk_label="stage",
    at_risk=("mid",),
    protocol="emre",
)
EYES = pd.DataFrame(
    [
        ("a", 0, 400, NAN, "mid", 0),  # converts, but later
        ("a", 220, NAN, NAN, "mid", 1),  # on the window's last day, known from the eye's other row
        ("a", 400, NAN, NAN, "mid", NAN),  # on the day of conversion
        ("b", 0, NAN, 180, "mid", 0),  # followed for just the window
        ("b", 1, NAN, 180, "mid", NAN),  # censored
        ("c", 0, NAN, NAN, "mid", NAN),  # nothing recorded
        ("d", 0, 90, NAN, "early", NAN),
    ],
    columns=["patient_id", "day", "converts", "last", "stage", "expected"],
)


def test_emres_protocol_follows_the_window_and_counts_every_exclusion():
    labels = labels_of(CONVERSION, **EYES)
    np.testing.assert_array_equal(labels.targets[:, 0], EYES["expected"])
    assert {reason: count for reason, count in labels.excluded.items() if count} == {
        "at or after conversion": 1,
        "followed for less than the window": 1,
        "neither conversion nor follow-up recorded": 1,
        "not at risk": 1,
    }
    assert labels_of(replace(CONVERSION, censored="negative"), **EYES).targets[4, 0] == 0


def test_a_conversion_after_the_end_of_follow_up_is_warned_of():
    with pytest.warns(
        octjax.errors.OctjaxWarning, match='In 1 of 2 eyes that convert, "converts" lies after'
    ):
        labels_of(CONVERSION, **EYES.assign(last=300))


def test_a_conversion_is_not_taken_for_absent_where_the_eye_is_unknown():
    labels = labels_of(CONVERSION, **EYES.assign(eye=None, last=999))
    np.testing.assert_array_equal(labels.targets[:4, 0], [0, NAN, NAN, 0])
    assert labels.excluded["unknown eye of a patient who converts"] == 2


def test_times_of_conversion_are_in_the_unit_of_the_scans_own():
    in_weeks = EYES.assign(converts=EYES["converts"] / 7, last=EYES["last"] / 7)[[True, *[False] * 5, True]]
    assert labels_of(replace(CONVERSION, at_risk=()), "week", **in_weeks).targets[:, 0].tolist() == [0, 1]
    with pytest.raises(InputError, match="is not a date"):
        labels_of(CONVERSION, "date", **EYES)
    with refused("several-values"):
        labels_of(CONVERSION, **EYES.assign(converts=np.arange(7)))


def test_the_ladder_is_hollands():
    assert ladder(10_000) == [20, 50, 100, 400, 1_200, 3_500, 10_000]
    assert ladder(12) == [12]


def subsets(store, **settings):
    labels = read_labels(resolve(Task.parse("stage=late"), store), store)
    sampling = Sampling(
        **{"sizes": (20, 100), "max_size": 0, "seeds": 2, "folds": 0, "validation_share": 0} | settings
    )
    return labels, draw_subsets(labels, store.scans, sampling, seed=0)


def test_subsets_are_nested_stratified_and_of_training_patients(store):
    labels, (small, large, other_seed, _) = subsets(store)
    assert set(small.train) < set(large.train) and set(small.train) != set(other_seed.train)
    pool = labels.known & (store.scans["split"] == "train")
    assert pool[large.train].all() and (store.scans["split"][large.validation] == "val").all()
    assert abs(labels.targets[large.train].sum() - 100 * labels.targets[pool].mean()) <= 1


def test_a_budget_can_include_validation(store):
    _, drawn = subsets(store, validation_share=0.25)
    assert [(len(own.train), len(own.validation)) for own in drawn[:2]] == [(15, 5), (75, 25)]


def test_folds_divide_the_patients_outside_the_test_split(store):
    labels, folds = subsets(store, sizes=(), seeds=1, folds=4)
    validated = np.sort(np.concatenate([fold.validation for fold in folds]))
    np.testing.assert_array_equal(validated, np.flatnonzero(labels.known & (store.scans["split"] != "test")))
    for fold in folds:
        assert not set(store.scans["patient_id"][fold.train]) & set(
            store.scans["patient_id"][fold.validation]
        )
        assert labels.targets[fold.validation].any()


def test_surfaces_move_with_the_image():
    rows, surface = np.arange(64.0)[:, None], 30 + 6 * np.sin(np.arange(80) / 12)
    scan = (255 * np.exp(-(((rows - surface[None]) / 2) ** 2))).astype(np.uint8)[..., None]
    recipe = {name: value for name, value in octjax.load_config("amd_tasks").views.items() if name != "count"}
    views = Preprocessing((64, 80)).weak_views(**recipe)
    moved = targets_in_views(Layers(Task("layers")), np.tile(surface, (4, 1, 1)), views, seed=5)
    for row in range(4):
        view = np.asarray(views(jax.random.fold_in(jax.random.key(5), row), scan))[:, 10:70, 0]
        line = np.maximum(view - 0.2, 0)
        np.testing.assert_allclose((rows * line).sum(axis=0) / line.sum(axis=0), moved[row], atol=0.2)
    assert abs(moved - surface[None, 10:70]).max() > 2
