"""What an evaluation makes of few labels: whom it tests, its threshold, and the unlabelled scans."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused
from sklearn.metrics import balanced_accuracy_score

from octjax.evaluation import few_labels
from octjax.evaluation.probes.unlabelled import Unlabelled
from octjax.inference.files import PREDICTORS, read_models
from octjax.inference.labels import Probe
from octjax.inference.sources import Source
from octjax.storage.task import Task
from octjax.targets.calibration import Calibration, calibrate
from octjax.training.config.resuming import spec_for

ONCE = {"subsets.sizes": (), "subsets.seeds": 1}


def thinned(clinic, patients, **columns):
    """Leaves a label on the first scan of each of the first so many patients."""
    scans = clinic.store.scans.assign(**columns)
    kept = (scans.index % 4 == 0) & (scans.index < 4 * patients)
    return clinic.changed(**columns).changed(ill=scans["ill"].where(kept))


def balanced(targets, logits):
    return calibrate(targets, logits).balanced(targets, logits, logits)


def saved_head(run):
    return read_models(run.path / PREDICTORS)[0].head


def test_a_rare_class_is_predicted_only_if_that_raises_the_balanced_accuracy():
    rng, shares = np.random.default_rng(0), np.array([0.9, 0.05, 0.05])
    codes = rng.choice(3, 4_000, p=shares)
    evidence = 1.5 * (1.5 * np.eye(3)[codes] + rng.normal(size=(4_000, 3)))  # the log-likelihoods
    logits = evidence + np.log(shares)
    fitted = balanced(np.eye(3)[codes[:2_000]], logits[:2_000])
    decisions = fitted.decide(logits), evidence.argmax(axis=1), logits.argmax(axis=1)
    ours, best, likeliest = (balanced_accuracy_score(codes[2_000:], x[2_000:]) for x in decisions)
    assert ours > best - 0.02 > likeliest + 0.1
    np.testing.assert_allclose(fitted.risks(logits).mean(axis=0), shares, atol=0.015)
    np.testing.assert_array_equal(jax.jit(fitted.decide)(logits[:50]), decisions[0][:50])  # as in an export
    assert not balanced(np.eye(3)[codes], np.eye(3)[codes]).usual_risks


def test_with_few_scans_of_a_class_the_threshold_lies_midway_between_the_means():
    truth, logits = np.array([[0.0], [0], [1], [1], [1]]), np.array([[-3.0], [1], [2], [4], [9]])
    assert balanced(truth, logits).threshold == (-1 + 5) / 2
    assert balanced(truth.repeat(15, 0), logits.repeat(15, 0)).threshold == (1 + 2) / 2


def test_held_out_patients_have_no_say_in_self_training(clinic):
    scans, rows, probe = clinic.store.scans, np.arange(400), Probe(np.ones((4, 1)), np.zeros(1))
    targets, learnt = (scans[["ill"]] == "yes").to_numpy(float), np.arange(0, 400, 4)
    unlabelled, as_it_is = Unlabelled.of(clinic.features, rows, scans), Calibration(1.0, 0.0, 0.0)

    def weights(targets, held_out):
        return unlabelled.retrain(probe, as_it_is, targets, learnt, held_out).weights

    swapped = targets.copy()  # Two eyes swap their labels, which leaves the classes' shares as they are.
    pair = learnt[[targets[learnt].argmin(), targets[learnt].argmax()]]
    swapped[pair] = targets[pair[::-1]]
    assert abs(weights(swapped, rows[:0]) - weights(targets, rows[:0])).max() > 1e-3
    np.testing.assert_allclose(weights(swapped, pair), weights(targets, pair), atol=1e-5)


def test_unlabelled_scans_are_used_only_where_they_help_and_are_then_on_record(clinic, evaluate_clinic):
    rng, scans = np.random.default_rng(0), clinic.store.scans
    ill, train = (scans["ill"] == "yes").to_numpy(), (scans["split"] == "train").to_numpy()
    features = 0.2 * np.where(ill, 1, -1)[:, None] + rng.normal(size=(len(scans), 60))
    kept = ~train | ((scans.index % 4 == 0) & (scans.index < 200))
    few = replace(clinic.changed(ill=scans["ill"].where(kept)), features=features)
    config = ONCE | {"probes.standard.small_cohort": 0}

    def evaluate(clinic, **more):
        run = evaluate_clinic(clinic, config=config | more, label="ill")[0]
        return run, pd.read_csv(run.path / "results.csv")["value"][0]

    (run, helped), (_, alone) = evaluate(few), evaluate(few, **{"probes.standard.self_training": False})
    assert helped > alone + 0.03 and saved_head(run).counts["unlabelled_scans"] == (~kept).sum()
    assert len(pd.read_parquet(run.path / "trained_on.parquet")) == (scans["split"] != "test").sum()
    # Here the unlabelled scans differ in one way only, which has nothing to do with the label.
    misleading = np.where(kept[:, None], features, rng.normal(size=(len(scans), 1)) * rng.normal(size=60))
    assert "unlabelled_scans" not in saved_head(evaluate(replace(few, features=misleading))[0]).counts


def test_chosen_labels_train_and_only_random_ones_set_the_threshold_and_are_tested(clinic, evaluate_clinic):
    scans = clinic.store.scans
    ill, train = (scans["ill"] == "yes").to_numpy(), (scans["split"] == "train").to_numpy()
    # The chosen scans of the ill are far plainer than the others, so their threshold would be too high.
    features = np.where(ill, np.where(train, 6.0, 2.0), 0)[:, None] + clinic.features[:, :1] / 10
    chosen = replace(thinned(clinic, 70, purpose=scans["split"]), features=features)
    run, said = evaluate_clinic(chosen, config=ONCE, label="ill")
    labelled = chosen.store.scans.dropna(subset="ill")
    tested = pd.read_csv(run.path / "predictions.csv")
    assert sorted(tested["path"]) == sorted(labelled["path"][labelled["split"] != "train"])
    assert "42 patients are tested, in 4 folds" in said and (tested["predicted"] == tested["truth"]).all()
    head = saved_head(run)
    assert head.counts["train_scans"] == 70
    assert head.calibration.decide(head.probe(np.array([[0.8], [1.2]]))).tolist() == [0, 1]
    with refused("no-labels", "--random"):
        evaluate_clinic(chosen.changed(ill=chosen.store.scans["ill"].where(train)), label="ill")


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_few_labels_are_tested_in_folds_as_far_as_no_encoder_saw_them(clinic, store, tc_run, tmp_path):
    spec = spec_for(tmp_path, "label_efficiency:smoke", "evaluate")

    def tested(store, source, label="ill"):
        return few_labels.testing_for(store, {"": Task.parse(label)}, [Source(source)], spec).splits

    few, everyone = thinned(clinic, 60).store, ("train", "val", "test")
    assert tested(few, "hf:timm/resnet18.a1_in1k") == tested(few, str(tc_run.path)) == everyone
    assert tested(few, "features.npz") == ("val", "test")
    assert tested(thinned(clinic, 100).store, "random:resnet18") == ("test",)  # which has 40 patients
    scans = store.scans
    kept = scans["patient_id"].isin(
        scans.drop_duplicates("patient_id").groupby("split").head(6)["patient_id"]
    )
    own = replace(store, scans=scans.assign(sex=scans["sex"].where(kept)))
    assert tested(own, str(tc_run.path), "sex") == ("val", "test")
    assert tested(store, "random:resnet18", "sex") == ("test",)  # A small store is not one of few labels.


def test_few_labels_need_not_have_both_classes_in_val(clinic, evaluate_clinic):
    scans = (few := thinned(clinic, 100)).store.scans
    few = few.changed(ill=scans["ill"].mask(scans["split"].eq("val") & scans["ill"].eq("no")))
    run, said = evaluate_clinic(few, config=ONCE, label="ill")
    assert "training patients validate too" in said and saved_head(run).calibration.slope > 0
    assert set(pd.read_csv(run.path / "predictions.csv")["path"]) <= set(
        scans["path"][scans["split"] == "test"]
    )


def test_a_saved_model_decides_as_it_was_tested_and_finds_more_of_a_rare_class(clinic, evaluate_clinic):
    scans, found = clinic.store.scans, {}
    for balance in False, True:
        run = evaluate_clinic(
            clinic, config=ONCE | {"probes.standard.balanced_decisions": balance}, label="stage"
        )[0]
        tested, head = pd.read_csv(run.path / "predictions.csv"), saved_head(run)
        outputs = head.probe(clinic.features[pd.Index(scans["path"]).get_indexer(tested["path"])])
        assert list(np.unique(scans["stage"])[head.leading_output(outputs)]) == list(tested["predicted"])
        found[balance] = (tested["predicted"][tested["truth"] == "mild"] == "mild").mean()
    assert found[True] > found[False] + 0.1


def test_a_sheets_marks_do_not_count_for_a_column_that_nearly_everyone_has(clinic):
    scans = clinic.store.scans.assign(purpose=clinic.store.scans["split"][:120:4])
    assert few_labels.was_chosen(scans, scans.index < 120)  # whole eyes, as with --unit
    assert not few_labels.was_chosen(scans, scans.index != 1)
    half = scans.assign(purpose=scans["split"][:500:4])
    assert not few_labels.was_chosen(half, scans.index != 1)


def test_a_cut_off_or_a_coded_column_is_tested_as_a_plain_one_is(clinic, tmp_path):
    spec, scans = spec_for(tmp_path, "label_efficiency:smoke", "evaluate"), clinic.store.scans
    kept = scans.index < 240
    store = clinic.changed(va=scans["age"].where(kept), coded=scans["age"].where(kept, 999)).store
    for task in Task("va"), Task("va>=70"), Task("coded", codes=("coded=999",)):
        assert few_labels.testing_for(store, {"": task}, [Source("random:resnet18")], spec).folds == 5


@pytest.mark.parametrize("more", [{}, {"cross_validate": 2}, {"unit": "eye", "sensitivity": 0.8}])
def test_a_tested_patients_scans_and_columns_move_no_risk_or_decision_in_their_fold(
    more, clinic, evaluate_clinic
):
    scans = clinic.store.scans
    few, theirs = clinic.changed(ill=scans["ill"].where(scans.index < 400)), scans["patient_id"] == "north3"
    other = few.changed(age=scans["age"].mask(theirs, 61), sex=scans["sex"].mask(theirs))
    other = replace(other, features=clinic.features + 3 * theirs.to_numpy()[:, None])
    asked = {"config": ONCE, "label": "ill", "covariate": ["age", "sex"]} | more
    before, after = (
        pd.read_csv(evaluate_clinic(x, **asked)[0].path / "predictions.csv") for x in (few, other)
    )
    own, fold = before["patient_id"] == "north3", before.reindex(columns=["fold"])["fold"].fillna(0)
    beside = ~own & fold.isin(fold[own])
    assert beside.sum() > 400 and (before["risk"] != after["risk"])[own].all()
    pd.testing.assert_frame_equal(before[beside], after[beside], atol=1e-6)
