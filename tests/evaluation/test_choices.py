"""Thresholds, units, folds and starts: what is chosen, what is counted, and what is refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax.errors import InputError
from octjax.evaluation import few_labels
from octjax.evaluation.probes.protocol import plan_folds
from octjax.inference.feature_cache import FeatureCache
from octjax.statistics import patient_weights
from octjax.storage.summary import Summary
from octjax.storage.task import Task
from octjax.targets.calibration import WEAK_SIGNAL, Calibration, Goal, calibrate
from octjax.targets.kinds import read_labels, resolve
from octjax.targets.labels import class_scores
from octjax.targets.units import Units
from octjax.training.config.evaluation_spec import Sampling


@pytest.mark.parametrize(
    ("goal", "called"),
    [
        (Goal("sensitivity", 0.5), [0, 0, 0, 0, 0, 0, 1, 1]),
        (Goal("sensitivity", 1), [0, 0, 1, 1, 1, 1, 1, 1]),
        (Goal("specificity", 0.75), [0, 0, 0, 0, 1, 1, 1, 1]),
        (Goal("specificity", 1), [0, 0, 0, 0, 0, 0, 1, 1]),
        (Goal("specificity", 0.25), [0, 1, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_a_threshold_reaches_its_goal_and_no_more_also_among_ties(goal, called):
    truth, logits = np.array([[0.0, 0, 1, 0, 1, 0, 1, 1]]).T, np.array([[0.0, 1, 2, 3, 4, 4, 5, 6]]).T
    assert calibrate(truth, logits, goal=goal).decide(logits).tolist() == called


def test_a_slope_of_zero_in_an_earlier_release_gives_one_decision():
    logits = np.array([[-3.0, 0, 1], [3, 0, 1]])
    assert Calibration(0.0, -1.0, 0.5).decide(logits[:, :1]).tolist() == [0, 0]
    assert Calibration(0.0, 0.0, 0.0).decide(logits).tolist() == [0, 0]
    assert Calibration(0.0, -1.0, 0.5).describe(binary=True)["no_signal"]


def test_a_risk_at_the_threshold_is_called_positive_even_if_the_goal_clears_every_scan():
    truth, logits = np.array([[0.0, 0, 0, 1, 0, 1, 1]]).T, np.array([[0.0, 0, 0, 0, 1, 1, 1]]).T
    fitted = calibrate(truth, logits, goal=Goal("specificity", 0.9))
    assert not fitted.decide(logits).any() and fitted.risks(logits).max() < fitted.describe(True)["threshold"]


def test_without_signal_the_commonest_of_several_classes_is_predicted():
    targets = np.eye(3)[[0] * 10 + [1] * 60 + [2] * 30]
    fitted = calibrate(targets, -targets)
    assert set(fitted.decide(-targets)) == {1}
    np.testing.assert_allclose(fitted.risks(-targets), [[0.1, 0.6, 0.3]] * 100, atol=0.01)


def test_a_nearly_perfect_models_intercept_has_at_least_walds_interval():
    truth = np.arange(100) < 50
    draws = class_scores.calibration(
        truth, np.where(truth, 0.99, 0.01), patient_weights(np.arange(100), 999, 0)
    )
    assert draws["calibration_intercept"][1:].std() == pytest.approx((100 * 0.99 * 0.01) ** -0.5, rel=0.1)


def test_many_scans_of_two_patients_are_no_evidence_of_signal():
    truth, logits = np.repeat([[0.0], [1.0]], 50, axis=0), np.linspace(-1, 1, 100)[:, None]
    assert calibrate(truth, logits, patients=truth[:, 0]).caution == WEAK_SIGNAL
    assert not calibrate(truth, logits, patients=np.arange(100) // 5).caution


def test_a_patient_has_the_worst_grade_or_is_left_out_if_classes_have_no_order(clinic):
    clinic = clinic.changed(stage=clinic.store.scans["stage"].replace("none", "slight"))
    scans, grades = clinic.store.scans, ("slight", "mild", "severe")
    task = resolve(Task("stage"), clinic.store)
    by_patient = scans["stage"].map(grades.index).groupby(scans["patient_id"], sort=False)
    differing = (by_patient.nunique() > 1).sum()
    unordered, ordered = (
        Units.gather(scans, read_labels(one, clinic.store), np.arange(len(scans)), "patient")
        for one in (task, replace(task, grades=grades))
    )
    assert unordered.excluded == {"differing classes within one patient": 4 * differing}
    assert len(unordered.targets) == 250 - differing and ordered.mixed == differing
    assert [grades.index(task.classes[code]) for code in ordered.targets.argmax(axis=1)] == list(
        by_patient.max()
    )


def test_folds_keep_groups_whole_and_share_their_sizes(clinic):
    scans = clinic.store.scans.assign(group_id=np.arange(1000) // 4 % 97)
    labels = read_labels(resolve(Task("ill"), clinic.store), clinic.store)
    [folds] = plan_folds(labels, scans, Sampling(None, 10_000, 1, 0, 0.0), few_labels.Testing(5), seed=0)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(1000))
    assert len({tuple((subset.labels, subset.repeat) for subset in fold.subsets) for fold in folds}) == 1
    for fold in folds:
        parts = fold.test, fold.subsets[-1].train, fold.subsets[-1].validation
        assert sum(map(len, parts)) == 1000 and sum(scans["group_id"][rows].nunique() for rows in parts) == 97


def test_cross_validation_refuses_an_encoder_that_learnt_from_any_patient(store, tc_run, tmp_path):
    with pytest.raises(InputError, match=r"tests every labelled patient.*tc learnt from"):
        octjax.evaluate(
            "label_efficiency:smoke", store, tmp_path, encoders={"tc": tc_run}, label="age", cross_validate=3
        )


def test_an_encoder_that_kept_the_labelled_patients_out_can_be_cross_validated(store, tmp_path):
    """Only a patient's first scan has the label, and yet all their scans stay out."""
    scans, config = store.scans, octjax.load_config("tc:smoke", {"steps": 1})
    operated = scans["patient_id"].factorize()[0] % 3 == 0
    store = replace(
        store, scans=scans.assign(va=scans["age"].where(operated & ~scans.duplicated("patient_id")))
    )
    run = octjax.pretrain(config, store, tmp_path / "run", exclude_labelled="va>=70")
    learnt = set(pd.read_parquet(run.path / run.TRAINED_ON)["patient_id"])
    assert learnt == set(scans["patient_id"][~operated & scans["split"].eq("train")])
    asked = {"encoders": {"tc": run}, "label": "va", "cross_validate": 2}
    evaluation = octjax.evaluate("label_efficiency:smoke", store, tmp_path / "evaluation", **asked)
    assert {check.status for check in Summary.read(evaluation).leakage} == {"checked"}
    with refused("changed-run", "exclude_labelled"):
        octjax.pretrain(config, store, run.path)
    with refused("all-labelled"):
        octjax.pretrain(config, store, tmp_path / "none", exclude_labelled="age")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cross_validate": 1}, "2 or more"),
        ({"cross_validate": 200}, "Use fewer folds"),
        ({"cross_validate": 2, "trained": {"a": "run"}}, "cannot be cross-validated"),
        ({"sensitivity": 90}, "such as 0.9"),
        ({"sensitivity": 0.9, "specificity": 0.9}, "Give one"),
        ({"specificity": 0.9, "label": "stage"}, "between two classes"),
        ({"unit": "volume"}, "one of scan, visit"),
        ({"pooling": "max"}, "nothing to pool"),
        ({"subgroup": "patient_id"}, "no label column"),
        ({"subgroup": "note"}, "those of one patient"),
        ({"subgroup": "sex=1"}, "holds text"),
        ({"subgroup": "age=old"}, "numbers follow"),
        ({"covariate": "ill"}, "what ill predicts"),
        ({"grades": "none,mild", "label": "stage"}, "stage has mild, none, severe"),
        ({"rename_class": "NORMAL=no"}, "--test-data"),
    ],
)
def test_bad_choices_are_refused_with_a_remedy(keywords, message, clinic, evaluate_clinic):
    with pytest.raises(InputError, match=message):
        evaluate_clinic(clinic, **{"label": "ill"} | keywords)


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ([], r"cannot be scored.*NORMAL \(\d+\).*--rename-class"),
        (["NORMAL=healthy"], "Choose from no, yes"),
        (["Normal=no"], "no outside scan is 'Normal'"),
        (["NORMAL"], "their class and then ours"),
    ],
)
def test_an_outside_store_that_cannot_be_scored_stops_the_run(
    renames, message, clinic, make_clinic, evaluate_clinic
):
    east = make_clinic("east", 10)
    east = east.changed(ill=east.store.scans["ill"].replace("no", "NORMAL"))
    with pytest.raises(InputError, match=message):
        evaluate_clinic(clinic, [east], label="ill", rename_class=renames)


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_an_adapted_encoder_is_paired_with_its_start_or_says_why_not(store, tc_run, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.evaluate.write_report", lambda run: None)
    for name in ("distance_by_gap", "displacements"):
        monkeypatch.setattr(f"octjax.evaluation.probes.evaluator.{name}", lambda *arguments: None)
    start, adapted = tmp_path / "start.safetensors", shutil.copytree(tc_run.path, tmp_path / "adapted")
    shutil.copy(adapted / "encoder.safetensors", start)
    # Any two encoders will do, and features that are made up need no compiling.
    rng = np.random.default_rng(0)
    monkeypatch.setattr(FeatureCache, "plain", lambda self, *encoders: rng.normal(size=(len(store), 4)))
    origin = {"start_path": str(start), "start_digest": octjax.load_encoder(start).digest}

    def evaluate(name, record, **others):
        (adapted / "config.json").write_text(json.dumps(tc_run.record | origin | record))
        encoders = {"mine": adapted, **others}
        run = octjax.evaluate(
            "label_efficiency:smoke", store, tmp_path / name, encoders=encoders, label="age"
        )
        notes = json.loads((run.path / "summary.json").read_text())["notes"]
        return run.results.query("labels == 100 and metric == 'mae'").set_index("encoder"), " ".join(notes)

    rows, notes = evaluate("unasked", readout := {"readout": tc_run.record["readout"] | {"features": 8}})
    assert list(rows.index) == ["mine", "mine-start"] and rows["versus"]["mine"] == "mine-start" and not notes
    gap = pytest.approx(rows["value"]["mine"] - rows["value"]["mine-start"])
    assert rows["versus_difference"]["mine"] == gap and rows["difference"]["mine"] == gap
    given, _ = evaluate("given", readout, first=start)
    assert given["versus"].to_dict() == {"mine": "first", "first": ""}
    assert list(evaluate("as released", {})[0].index) == ["mine"]
    start.unlink()
    rows, notes = evaluate("gone", readout)
    assert "mine is not compared with its start" in notes and pd.isna(rows["versus_difference"]).all()
