"""Small cohorts, clinical columns and derived outcomes."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused
from scipy.stats import linregress
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.preprocessing import scale

from octjax.evaluation.probes import exact
from octjax.evaluation.probes.coefficients import regress
from octjax.evaluation.probes.exact import Folds, add_image, fit_exact
from octjax.inference.covariates import Covariate, read_table
from octjax.inference.files import PREDICTORS, read_models
from octjax.storage.derived import giving_away
from octjax.storage.task import Task, label_column
from octjax.targets.kinds import read_labels, resolve
from octjax.targets.labels.classification import Binary, Multiclass
from octjax.targets.labels.regression import Regression
from octjax.targets.survival.time_to_event import TimeToEvent

BINARY, REGRESSION = Binary(Task("y", positive="1", negative="0")), Regression(Task("y"))
ALL_LABELS, ROWS = {"subsets.sizes": (), "subsets.seeds": 1}, np.arange(120)
FOLDS = Folds.inner(ROWS % 10, ROWS)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_refit_is_scikit_learns_on_all_rows(classes, monkeypatch):
    monkeypatch.setattr(exact, "PENALTIES", np.array([0.1 / 8]))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 8)) @ rng.normal(size=(8, 8)) + 50
    codes = np.digitize(scale(x[:, 0]) + rng.normal(size=120), [0, 1][: classes - 1])
    targets, target = (codes[:, None], BINARY) if classes == 2 else (np.eye(3)[codes], Multiclass(Task("y")))
    found = fit_exact(x[None], targets[None].astype("f"), target, FOLDS).probe(x)
    peer = LogisticRegression(tol=1e-8).fit(scale(x), codes, sample_weight=np.full(120, 1 / (0.1 * 120)))
    found -= found.mean(axis=1, keepdims=True) * (classes > 2)
    np.testing.assert_allclose(found.squeeze(), peer.decision_function(scale(x)), atol=0.01)


def test_a_small_cohort_learns_from_validation_too_and_judges_no_patient_by_their_own_scans(
    make_clinic, evaluate_clinic
):
    """The features tell the patients apart, and say a little of thickness and nothing of age."""
    clinic, rng = make_clinic("small", 80), np.random.default_rng(0)
    scans = clinic.store.scans
    x = np.repeat(rng.normal(size=(80, 60)), 4, axis=0) + rng.normal(size=(320, 60)) / 10
    y = x[:, :20].sum(axis=1) + np.repeat(rng.normal(0, 3, 80), 4)
    clinic, tested = replace(clinic, features=x).changed(thickness=y), scans["split"] == "test"
    run, _ = evaluate_clinic(clinic, config=ALL_LABELS, label=["thickness", "age"])
    thickness, age = (model.head for model in read_models(run.path / PREDICTORS))
    assert thickness.counts["train_patients"] == 48
    assert age.validation > 0.9 * (scans["age"] - scans["age"].mean())[~tested].abs().mean()
    peer = RidgeCV(np.logspace(-2, 6, 17)).fit(x[~tested], y[~tested])
    assert r2_score(y[tested], thickness.probe(x[tested])) > peer.score(x[tested], y[tested])

    spoilt = clinic.changed(thickness=np.where(tested, -y, y))
    [same] = read_models(evaluate_clinic(spoilt, config=ALL_LABELS, label="thickness")[0].path / PREDICTORS)
    np.testing.assert_array_equal(same.head.probe.weights, thickness.probe.weights)


@pytest.mark.parametrize("strength", [0, 2])
def test_a_useless_image_costs_nothing_and_a_useful_one_adds(strength):
    rng = np.random.default_rng(0)
    columns, hidden = rng.normal(size=(2_000, 3)), rng.normal(size=2_000)
    image = rng.normal(size=(2_000, 200)) + np.outer(hidden, rng.normal(size=200)) * (strength > 0)
    y = (columns @ [1.5, 1, 0] + strength * hidden + rng.logistic(size=2_000) > 0).astype("f")
    given = y[None, :120, None], BINARY, FOLDS
    clinical = fit_exact(columns[None, :120], *given)
    both = add_image(clinical, columns[:120], image[None, :120], *given).probe(np.hstack([image, columns]))
    gain = roc_auc_score(y[120:], both[120:]) - roc_auc_score(y[120:], clinical.probe(columns[120:]))
    assert gain > 0.1 if strength else gain == pytest.approx(0, abs=1e-9)


def test_an_odds_ratio_is_that_of_the_table_and_more_scans_of_a_patient_do_not_narrow_it():
    """Woolf's standard error of a log odds ratio is the root of the sum of the cells' reciprocals."""
    x, y = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], cells := [40, 20, 25, 35], axis=0).T[..., None] * 1.0
    woolf = np.sqrt(np.reciprocal(np.array(cells, float)).sum())
    for rows in ROWS, np.repeat(ROWS, 4):
        value, error = regress(x[rows], y[rows], BINARY, rows)
        assert value.item() == pytest.approx(np.log(40 * 35 / (20 * 25)), abs=1e-3)
        assert woolf < error.item() < 1.03 * woolf
    value, error = regress(x, x, BINARY, ROWS)
    assert 2 * error > value > 5  # A term that separates the classes does not look certain.


def test_a_difference_and_a_hazard_ratio_are_in_their_own_units():
    rng = np.random.default_rng(0)
    x = (ROWS % 2)[:, None] * 1.0
    y = 300 + 40 * x + rng.normal(0, 30, x.shape)
    (value, error), peer = regress(x, y, REGRESSION, ROWS), linregress(x[:, 0], y[:, 0])
    assert (value.item(), error.item()) == (pytest.approx(peer.slope, 1e-3), pytest.approx(peer.stderr, 0.02))
    # Within the first interval the hazard is constant, so its ratio is that of the events over the days.
    days = rng.exponential(90 / (1 + 2 * x))
    days, event = days.clip(max=60), days < 60
    rates = [event[x == group].sum() / days[x == group].sum() for group in (0, 1)]
    value, _ = regress(x, np.hstack([days, event]), TimeToEvent(Task("y", "time")), ROWS)
    assert np.exp(value.item()) == pytest.approx(rates[1] / rates[0], 1e-3)


@pytest.fixture
def visits(clinic):
    """The left eye's first visit lacks a value, and the right eye's has two scans."""
    columns = {"patient_id": "a", "eye": list("LLLRRR"), "day": [0.0, 60, 30, 0, 0, 90], "site": "A"}
    columns |= {"va": [np.nan, 70, 50, 60, 62, 56], "before": [0.4] * 6, "after": [0.7, 0.6] * 3}
    return replace(clinic.store, scans=pd.DataFrame(columns))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("va>=62", [np.nan, 1, 0, 0, 1, 0]),
        ("va < 62", [np.nan, 0, 1, 1, 0, 1]),
        ("after-before", [0.3, 0.2] * 3),
        ("after-before>=0.3", [1, 0] * 3),
        ("change(va)", [np.nan, 20, np.nan, np.nan, np.nan, -5]),
        ("change(va)<=-5", [np.nan, 0, np.nan, np.nan, np.nan, 1]),
        ("baseline(va)", [np.nan, 50, 50, 61, 61, 61]),
    ],
)
def test_derived_outcomes_worked_by_hand(label, expected, visits):
    labels = read_labels(resolve(Task.parse(label), visits), visits)
    np.testing.assert_allclose(labels.targets[:, 0], expected, atol=1e-6)
    assert labels.target.positive_class == ("yes" if {"<", ">"} & set(label) else None)


def test_a_cut_off_takes_no_code_for_a_value(clinic):
    scans = clinic.store.scans
    store = clinic.changed(age=scans["age"].mask(scans.index < 8, 999)).store
    with refused("missing-codes", "--codes age=999"):
        resolve(Task.parse("age>=70"), store)
    task = resolve(replace(Task.parse("age>=70"), codes=("age=999",)), store)
    assert read_labels(task, store).excluded["no label"] == 8 and task.columns == ["age"]
    with refused("bad-label", '"sex"'):
        label_column(store, "sex>1")
    with refused("unknown-column", "Did you mean thickness"):
        label_column(store, "thicknes>1")


@pytest.mark.parametrize(
    ("label", "covariates", "leaking"),
    [
        ("va>=70", ["age", "va"], ["va"]),
        ("va", ["change(va)"], ["change(va)"]),
        ("change(va)", ["va"], ["va"]),
        ("change(va)>=15", ["baseline(va)"], []),
        ("va>=70", ["baseline(va)"], ["baseline(va)"]),
        ("after-before", ["before"], []),
        ("after-before", ["before", "after"], ["after"]),
        ("after-before>=15", ["after"], ["after"]),
    ],
)
def test_a_covariate_may_be_the_baseline_but_not_the_outcome(label, covariates, leaking):
    assert giving_away(covariates, label) == leaking


@pytest.mark.parametrize("telling", [False, True])
def test_a_blank_counts_only_if_it_tells_of_the_outcome(telling, clinic, evaluate_clinic):
    scans = clinic.store.scans
    blank = (scans["thickness"] > 280) if telling else scans.index // 4 % 7 == 0
    gappy = clinic.changed(age=scans["age"].mask(blank))
    run, _ = evaluate_clinic(gappy, config=ALL_LABELS, label="thickness", covariate="age")
    of_age, of_blank = read_models(run.path / PREDICTORS)[-1].head.probe.weights[:, 0]
    assert of_age > 1 and (of_blank > 30 if telling else of_blank == 0)


def test_no_formula_brings_a_forecasts_future_in_as_a_covariate(clinic, evaluate_clinic):
    rng = np.random.default_rng(0)
    days, end = (np.repeat(rng.uniform(30, 700, 500).round(), 2) for _ in range(2))
    followed = clinic.changed(event=np.where(days < end, days, np.nan), follow_up_end=end)
    with refused("bad-option", "follow_up_end>365 lies in the future"):
        evaluate_clinic(followed, label="event@365", covariate="follow_up_end>365")


def test_a_column_that_few_patients_have_gives_none_of_their_values_away(clinic, evaluate_clinic):
    scans = clinic.store.scans
    rare = clinic.changed(
        hba1c=np.where(scans.index < 8, 11.375, np.nan), sex=scans["sex"].mask(scans.index < 16, "X")
    )
    run, warned = evaluate_clinic(rare, label="thickness", covariate=["hba1c", "sex"])
    hba1c, sex = read_models(run.path / PREDICTORS)[-1].head.covariates
    assert (hba1c, sex) == (Covariate("hba1c", []), Covariate("sex", ["F", "M"]))
    assert "any value of hba1c, so none is used" in warned and "4 have a value of sex that under 5" in warned


@pytest.mark.parametrize("form", ["{} weeks", "20/{}", "<{}"])
def test_a_measurement_that_was_saved_as_text_is_not_taken_for_classes(form, clinic, evaluate_clinic):
    worded = clinic.changed(wait=(clinic.store.scans["age"].astype(int) // 2).map(form.format))
    with refused("bad-covariate", "only numbers", "--codes wait=classes"):
        evaluate_clinic(worded, label="ill", covariate="wait")


@pytest.mark.parametrize(
    ("learnt", "new", "is_refused"),
    [
        (np.arange(10.0, 90), [0.6], True),  # letters, and then logMAR
        (np.arange(10.0, 90), [0.0, -0.1, 1.0], True),
        (np.arange(10.0, 90), [2.0], False),
        (np.arange(10.0, 90), [0.5, 40, 60], False),
        (np.arange(100.0, 900, 10), [0.25, 0.4], True),  # µm, and then mm
        (np.geomspace(0.5, 200, 80), [0.1], False),  # A duration may be very short.
    ],
)
def test_a_number_in_a_far_smaller_unit_is_refused(learnt, new, is_refused, clinic):
    fitted = [Covariate.fit(pd.Series(learnt, name="x"), np.arange(80))]
    store = replace(clinic.store, scans=clinic.store.scans[: len(new)].assign(x=new))
    with refused("bad-covariate", "another unit") if is_refused else nullcontext():
        assert read_table(fitted, store, None)[:, 0].tolist() == new


def test_an_outside_cohorts_columns_are_checked_as_new_scans_are(clinic, make_clinic, evaluate_clinic):
    east = make_clinic("east", 10)
    for factor in 12, 0.01:
        with refused("bad-covariate", "east/", "another unit"):
            other = east.changed(age=east.store.scans["age"] * factor)
            evaluate_clinic(clinic, [other], label="ill", covariate="age", codes="age=numbers")


def test_a_cut_off_does_not_say_which_of_a_patients_eyes_is_the_worse(clinic, evaluate_clinic):
    with refused("grade-order", "--grades"):
        evaluate_clinic(clinic, label="thickness>=250", unit="patient")
    with refused("bad-classes", "another cut-off."):
        evaluate_clinic(clinic, label="thickness>=2500")
