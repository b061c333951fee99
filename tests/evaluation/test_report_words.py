"""What the report says of an evaluation, against counts made from its predictions and its cohort."""

import html
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, mean_absolute_error, roc_auc_score

import octjax
from octjax.inference.files import PREDICTORS, read_models
from octjax.reporting import patients, tables
from octjax.reporting.answers import answers
from octjax.reporting.methods import FOR_THE_AUTHORS, checklist, methods_paragraph
from octjax.reporting.results import RunResults
from octjax.reporting.text import text_answer
from octjax.storage.run import Run
from octjax.targets.calibration import WEAK_SIGNAL

ODD = "<i>$\\frac$</i>"
MAIN = "x + covariates"


def said(run):
    return answers(RunResults(run))


def predictions(run, task, cohort="test", name=MAIN):
    table = pd.read_csv(run.path / "predictions.csv", low_memory=False)
    return table[
        table["saved"] & table["task"].eq(task) & table["cohort"].eq(cohort) & table["encoder"].eq(name)
    ]


def sentences(text):
    return re.split(r"(?<=\.) ", text)


def numbers(text):
    return [int(word.replace(",", "")) for word in re.findall(r"\d[\d,]*", text)]


@pytest.fixture(scope="module")
def gappy(clinic):
    """Ten patients and three more scans lack a label."""
    scans = clinic.store.scans
    ill = scans["ill"].mask((scans.index < 40) | scans.index.isin([100, 200, 300]))
    return clinic.changed(ill=ill, sex=scans["sex"].replace("F", ODD))


@pytest.fixture(scope="module")
def run(gappy, make_clinic, evaluate_clinic):
    """The outside scans all look far worse than they are, which leaves their order as it was."""
    south = make_clinic("south", 100)
    keywords = {"subgroup": "sex", "covariate": "age", "grades": "none,mild,severe"}
    outside = [replace(south, features=south.features + 4)]
    return evaluate_clinic(gappy, outside, label=["ill", "stage", "thickness"], **keywords)[0]


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    return octjax.report(run, tmp_path_factory.mktemp("page") / "page.html").read_text("utf-8")


def test_each_answer_has_short_sentences_with_the_predictions_own_numbers(run):
    of_main_models = [answer.text for answer in said(run) if f"the model “{MAIN}” has" in answer.text]
    assert len(of_main_models) == 6
    assert all(len(sentence.split()) <= 32 for text in of_main_models for sentence in sentences(text))
    inside = {answer.task: answer.text for answer in said(run) if answer.text.startswith("In the test split")}
    ill, stage, thickness = (predictions(run, task) for task in ("ill", "stage", "thickness"))
    cleared, alarms, missed, found = confusion_matrix(ill["truth"], ill["predicted"]).ravel()
    assert f"({len(ill)} scans of {ill['patient_id'].nunique()} patients)" in inside["ill"]
    assert f"an AUROC of {roc_auc_score(ill['truth'] == 'yes', ill['risk']):.2f} " in inside["ill"]
    assert "“yes” (positive) from “no”." in inside["ill"]
    assert f"misses {missed} of {missed + found} positive scans" in inside["ill"]
    assert f"wrongly flags {alarms} of {alarms + cleared} negative scans" in inside["ill"]
    assert f"puts {(stage['truth'] == stage['predicted']).sum()} of {len(stage)} scans" in inside["stage"]
    error = mean_absolute_error(thickness["truth"].astype(float), thickness["predicted"].astype(float))
    assert f"a mean absolute error of {error:.2f} " in inside["thickness"]
    assert "Adding the image to age lowered the mean absolute error" in inside["thickness"]


def test_a_threshold_that_fails_outside_is_read_before_the_good_auroc(run):
    ill, first = predictions(run, "ill", "outside"), said(run)[0]
    well = ill[ill["truth"] == "no"]
    assert roc_auc_score(ill["truth"] == "yes", ill["risk"]) > 0.8
    assert first.alarm.startswith("The threshold and calibration have not carried over")
    assert first.text.startswith(
        f"The model wrongly flags {(well['predicted'] == 'yes').sum()} of {len(well)} "
    )


def test_the_flow_adds_up_to_the_store(run):
    flow = patients.flow(RunResults(run).tasks[0][0])
    assert numbers(flow.store) == [1_000, 250] and numbers(flow.included) == [957, 240]
    assert flow.left_out == ["no label, 43 scans", "10 patients had no scan left"]
    assert list(flow.ends) == ["Training", "Validation", "Test"]
    assert np.sum([numbers(end) for end in flow.ends.values()], axis=0).tolist() == [957, 240]


def test_the_flow_of_a_releases_run_adds_up(request):
    released = Run(request.config.rootpath / "tests" / "fixtures" / "release_v1" / "evaluation")
    for [results] in RunResults(released).tasks:
        flow = patients.flow(results)
        parts = [*flow.left_out, *flow.ends.values()]
        assert sum(int(re.search(r"(\d+) scan", part)[1]) for part in parts) == numbers(flow.store)[0] == 72


def test_the_table_of_patients_counts_patients_and_not_scans(run, gappy):
    table = patients.characteristics(RunResults(run).tasks[0])
    people = gappy.store.scans.dropna(subset="ill").query("split == 'val'").drop_duplicates("patient_id")
    men, (low, median, high) = people["sex"] == "M", people["age"].quantile([0.25, 0.5, 0.75])
    assert list(table) == ["training", "validation", "test", "outside cohort"]
    assert table["validation"]["sex: M"] == f"{men.sum()} ({men.mean():.0%})"
    assert table["validation"]["age: median (quartiles)"] == f"{median:g} ({low:g} to {high:g})"


def test_a_confusion_matrix_has_truth_in_rows_and_grades_in_order(run):
    matrix, stage = tables.confusion(RunResults(run).tasks[1][0]), predictions(run, "stage")
    assert list(matrix.index) == list(matrix) == ["none", "mild", "severe"]
    expected = confusion_matrix(stage["truth"], stage["predicted"], labels=list(matrix))
    assert matrix.to_numpy().tolist() == expected.tolist()


def test_the_page_has_every_part_as_text_and_names_nobody(page):
    for part in ("Each class against the rest", "Subgroups", "What the image adds", "What has carried over"):
        assert part in page
    assert "decision curve" in page and "Bland-Altman" in page
    assert "<i>" not in page and f"sex: {ODD}" in html.unescape(page)
    assert not re.search(r"(north|south)(\d|/)", re.sub('src="[^"]*"', "", page))


def test_the_checklist_places_each_item_of_tripod_ai_once(run):
    parts = {12: "abcdefg", 20: "abc", 23: "ab"}  # the items whose parts are placed one by one
    items = [f"{number}{part}" for number in range(1, 28) for part in parts.get(number, [""])]
    placed = []
    for row in [*checklist(RunResults(run)).index, *FOR_THE_AUTHORS]:
        for span in re.split(", | and ", row):
            first, _, last = span.partition(" to ")
            placed += items[items.index(first) : items.index(last or first) + 1]
    assert sorted(placed) == sorted(items)


def test_cross_validation_is_told_with_the_settings_that_were_used(clinic, evaluate_clinic):
    config = {"resamples": 70, "seed": 5, "subsets.seeds": 1}
    run, _ = evaluate_clinic(
        clinic, config=config, label="ill", cross_validate=3, unit="eye", pooling="mean", sensitivity=0.9
    )
    evaluation = RunResults(run)
    assert text_answer(run).startswith("In cross-validation (500 eyes of 250 patients)")
    assert patients.flow(evaluation.tasks[0][0]).ends == {
        "Tested once each, in 3 folds": "1,000 scans of 250 patients"
    }
    for setting in (
        "3 folds",
        "70 bootstrap",
        "seed 5",
        "1 seed",
        "60 steps",
        "sensitivity of at least 0.9",
        "eye's",
    ):
        assert setting in methods_paragraph(evaluation)
    assert "test sets" not in methods_paragraph(evaluation)


def test_no_signal_and_few_patients_are_in_the_answer(make_clinic, evaluate_clinic):
    few = make_clinic("few", 30)
    run, _ = evaluate_clinic(replace(few, features=0 * few.features), label="ill")
    [answer] = said(run)
    fewest = predictions(run, "ill", name="x").groupby("truth")["patient_id"].nunique()
    assert answer.alarm.startswith("Validation showed no signal")
    assert "not clearly above chance" in answer.text
    assert f"only {fewest.min()} patients in the class “{fewest.idxmin()}”" in answer.text


def test_unknown_patients_are_said_in_the_answer_and_no_check_is_claimed(clinic, evaluate_clinic):
    paths = clinic.store.scans["path"]
    run, _ = evaluate_clinic(clinic.changed(patient_id=paths, group_id=paths), label="thickness")
    evaluation = RunResults(run)
    assert "Patients are unknown for 1,000 scans" in said(run)[0].text
    assert "split by image" in methods_paragraph(evaluation) and "split by patient" not in methods_paragraph(
        evaluation
    )
    assert {check.status for check in evaluation.summary.leakage} == {"unchecked"}


def test_seeds_that_draw_the_same_labels_are_not_called_repeats(clinic, evaluate_clinic):
    run, _ = evaluate_clinic(clinic, config={"subsets.sizes": ()}, label="thickness", covariate="age")
    assert "Adding the image" in text_answer(run) and "repeats" not in text_answer(run)


@pytest.mark.parametrize(("moved", "words"), [(0, ""), (60, "worse than always giving the mean")])
def test_a_negative_r2_is_called_worse_than_the_mean(clinic, evaluate_clinic, moved, words):
    scans = clinic.store.scans
    shifted = clinic.changed(thickness=scans["thickness"] + moved * scans["split"].eq("test"))
    run, warned = evaluate_clinic(shifted, label="thickness")
    [answer] = said(run)
    assert words in answer.text and words in answer.alarm and words in warned
    assert bool(answer.alarm) == bool(words) and "not clearly better" not in answer.text


@pytest.mark.parametrize(("asked", "strength"), [({}, 0), ({"cross_validate": 2}, 1), ({"unit": "eye"}, 1)])
def test_a_saved_model_has_its_reports_verdict_on_chance(clinic, evaluate_clinic, asked, strength):
    """The strong model's validation is taken to have been too small to show that it beats chance."""
    noise = np.random.default_rng(0).normal(size=clinic.features.shape)
    features = clinic.features if strength else noise
    run, _ = evaluate_clinic(
        replace(clinic, features=features), config={"subsets.seeds": 1}, label="ill", **asked
    )
    [saved], reported = read_models(run.path / PREDICTORS), RunResults(run).tasks[0][0].model
    head = replace(saved.head, calibration=replace(saved.head.calibration, caution=WEAK_SIGNAL))
    model = replace(saved, head=head, internal=reported.inside)
    assert bool(model.caution) == bool(reported.caution) == (not strength)
    assert reported.caution.startswith(model.caution)


@pytest.fixture
def copied(run, tmp_path):
    return Run(shutil.copytree(run.path, tmp_path / "run"))


def test_leakage_comes_before_any_score(copied):
    summary = json.loads((copied.path / Run.SUMMARY).read_bytes())
    summary["leakage"][0] |= {"status": "found", "caution": "x learnt from 3 of them."}
    (copied.path / Run.SUMMARY).write_text(json.dumps(summary))
    assert text_answer(copied).startswith("Scores on this page may be too good. x learnt from 3 of them.\n")


@pytest.mark.parametrize(
    ("task", "gap", "words"),
    [
        ("ill", (0.02, 0.01, 0.03), "raised the AUROC by 0.02 with 100 labels (95% interval 0.01 to 0.03)."),
        ("ill", (0.02, -0.01, 0.03), "difference to the AUROC with 100 labels (+0.02, 95% interval -0.01 to"),
        ("ill", (0.02, 0.001, 0.03), "by 0.020 with 100 labels (95% interval 0.001 to 0.030)"),
        (
            "ill",
            (-0.02, -0.03, -0.01),
            "lowered the AUROC by 0.02 with 100 labels (95% interval 0.01 to 0.03)",
        ),
        ("thickness", (2, 1, 3), "raised the mean absolute error by 2.00"),
    ],
)
def test_an_adapted_encoder_is_set_against_its_start(copied, task, gap, words):
    results = copied.results
    adapted = results["encoder"].eq("x") & results["task"].eq(task)
    results.loc[adapted, ["versus", "versus_difference", "versus_low", "versus_high"]] = "x-start", *gap
    results.to_csv(copied.path / Run.RESULTS, index=False)
    [answer] = [one for one in said(copied) if "Adapting" in one.text]
    assert words in answer.text and ("worse than the start" in answer.alarm) == (
        "lowered" in words or "error" in words
    )


def test_a_main_model_that_is_the_baseline_is_set_against_another(copied):
    results = copied.results.query("training == 'frozen'")
    gap = {"difference": -0.2, "difference_low": -0.3, "difference_high": -0.1}
    worse = results.query("encoder == 'x'").assign(encoder="y", **gap)
    pd.concat([results, worse]).to_csv(copied.path / Run.RESULTS, index=False)
    assert "“x” in place of “y” raised the AUROC by 0.20 with 100 labels" in text_answer(copied)
    assert "(95% interval 0.10 to 0.30)" in text_answer(copied)
