"""Every number that `evaluate` writes is computed again from `predictions.csv`, by other libraries."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, logit
from sklearn import metrics as peer
from sklearn.linear_model import LogisticRegression

from octjax.common.spreadsheets import read_csv
from octjax.errors import InputError
from octjax.inference.files import PREDICTORS, read_models
from octjax.reporting import tables
from octjax.reporting.results import RunResults

GRADES = ["none", "mild", "severe"]
MODEL = ["task", "encoder", "labels", "repeat"]


@pytest.fixture(scope="module")
def run(clinic, evaluate_clinic):
    asked = {"grades": ",".join(GRADES), "subgroup": ["sex", "age=60,75"], "covariate": ["age", "sex"]}
    return evaluate_clinic(clinic, label=["ill", "stage", "thickness"], **asked)[0]


def table(run, name, query="task == task"):
    return read_csv(run.path / f"{name}.csv").query(query)


def summary(run):
    return json.loads((run.path / "summary.json").read_text())


def of_a_class(truth, called, risk, score):
    slope = LogisticRegression(C=np.inf, tol=1e-9).fit(logit(risk.to_numpy())[:, None], truth).coef_.item()
    return {
        "auroc": peer.roc_auc_score(truth, score),
        "average_precision": peer.average_precision_score(truth, score),
        "sensitivity": peer.recall_score(truth, called),
        "specificity": peer.recall_score(~truth, ~called),
        "ppv": peer.precision_score(truth, called, zero_division=np.nan),
        "npv": peer.precision_score(~truth, ~called, zero_division=np.nan),
        "calibration_slope": slope,
    }


def two_classes(rows, prefix=""):
    truth, called = rows[f"{prefix}truth"] == "yes", rows[f"{prefix}predicted"] == "yes"
    return of_a_class(truth, called, rows[f"{prefix}risk"], rows[f"{prefix}logit"]) | {
        "balanced_accuracy": peer.balanced_accuracy_score(truth, called),
        "brier": peer.brier_score_loss(truth, rows[f"{prefix}risk"]),
    }


def assert_values(rows, expected, column="value"):
    found = rows.set_index("metric")[column]
    assert found[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)


def test_results_for_two_classes_are_means_over_the_models_in_predictions(run):
    predictions = table(run, "predictions", "task == 'ill'")
    assert predictions.groupby(MODEL)["path"].nunique().tolist() == [400] * 8
    assert (predictions["predicted"].eq("yes") == (predictions["risk"] >= predictions["threshold"])).all()
    for (encoder, labels), rows in predictions.groupby(["encoder", "labels"]):
        expected = pd.DataFrame([two_classes(one) for _, one in rows.groupby("repeat")]).mean().to_dict()
        assert_values(
            table(run, "results", f"task == 'ill' and encoder == '{encoder}' and labels == {labels}"),
            expected,
        )


def test_calibration_intercept_and_slope_are_statsmodels(run):
    sm = pytest.importorskip("statsmodels.api")
    rows = table(run, "predictions", "task == 'ill' and encoder == 'x' and saved")
    truth, logits = rows["truth"].eq("yes").to_numpy(float), logit(rows["risk"].to_numpy())
    intercept = sm.GLM(truth, np.ones(len(rows)), sm.families.Binomial(), offset=logits).fit()
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(rows["patient_id"])[0]}}
    line = sm.GLM(truth, sm.add_constant(logits), sm.families.Binomial()).fit(**clusters)
    scores = summary(run)["models"]["test"]["ill"]["x"]["scores"]
    assert scores["calibration_intercept"]["value"] == pytest.approx(intercept.params[0], abs=1e-6)
    slope = scores["calibration_slope"]
    assert slope["value"] == pytest.approx(line.params[1], abs=1e-6)
    assert slope["high"] - slope["low"] == pytest.approx(np.ptp(line.conf_int()[1]), rel=0.25)


def test_grades_have_kappas_a_confusion_matrix_and_a_row_for_each_class(run):
    rows = table(run, "predictions", "task == 'stage' and encoder == 'x' and saved")
    truth, predicted = rows["truth"], rows["predicted"]
    expected = {
        f"kappa_{x}": peer.cohen_kappa_score(truth, predicted, labels=GRADES, weights=x)
        for x in ("linear", "quadratic")
    }
    expected["accuracy"] = peer.accuracy_score(truth, predicted)
    assert_values(
        table(run, "repeats", "task == 'stage' and encoder == 'x' and labels == 100 and repeat == 0"),
        expected,
    )
    confusion = summary(run)["figures"]["confusion"]["test"]["stage"]["x"]
    assert (
        confusion["counts"] == peer.confusion_matrix(truth, predicted, labels=confusion["classes"]).tolist()
    )
    classes, scores = (
        table(run, "classes", "encoder == 'x'"),
        log_softmax(rows.filter(like="logit of"), axis=1),
    )
    for name, score in zip(sorted(GRADES), scores.T, strict=True):
        found = classes[classes["class"] == name]
        assert_values(found, of_a_class(truth == name, predicted == name, rows[f"risk of {name}"], score))
        assert set(found["patients"]) == {rows["patient_id"][truth == name].nunique()}


def test_the_decision_curve_is_the_net_benefit_at_each_risk(run):
    rows = table(run, "predictions", "task == 'ill' and encoder == 'x' and saved")
    curve = pd.DataFrame(summary(run)["figures"]["decision"]["test"]["ill"]["x"]).iloc[::14]
    for threshold, *found in curve.itertuples(index=False):
        for value, treated in zip(found, [rows["risk"] >= threshold, rows["risk"] >= 0], strict=True):
            _, false, _, true = peer.confusion_matrix(
                rows["truth"] == "yes", treated, normalize="all"
            ).ravel()
            assert value == pytest.approx(true - false * threshold / (1 - threshold), abs=1e-4)


def test_a_measurement_has_r2_and_limits_of_agreement(run):
    expected = []
    for _, rows in table(
        run, "predictions", "task == 'thickness' and encoder == 'x' and labels == 100"
    ).groupby("repeat"):
        truth, predicted = rows["truth"].astype(float), rows["predicted"].astype(float)
        bias, reach = (predicted - truth).mean(), 1.96 * (predicted - truth).std()
        limits = {"bias": bias, "lower_limit": bias - reach, "upper_limit": bias + reach}
        expected.append({"r2": peer.r2_score(truth, predicted), **limits})
    assert_values(
        table(run, "results", "task == 'thickness' and encoder == 'x' and labels == 100"),
        pd.DataFrame(expected).mean().to_dict(),
    )
    plot = summary(run)["figures"]["agreement"]["test"]["thickness"]["x"]
    assert np.sum(plot["counts"]) == 400 and plot["upper"] == pytest.approx(expected[0]["upper_limit"])


def test_a_subgroup_is_set_against_the_rest_and_marked_if_small(run, clinic):
    rows = table(run, "predictions", "task == 'ill' and encoder == 'x' and saved")
    groups = table(run, "subgroups", "task == 'ill' and encoder == 'x'")
    age = rows["path"].map(clinic.store.scans.set_index("path")["age"])
    middle = (age >= 60) & (age < 75)
    assert (middle == rows["subgroup age"].eq("60 to under 75")).all()
    inside, rest = two_classes(rows[middle]), two_classes(rows[~middle])
    found = groups[groups["group"] == "60 to under 75"]
    assert_values(found, inside)
    assert_values(found, {name: inside[name] - rest[name] for name in inside}, "difference")
    small = groups.groupby("group")["too_small"].all()
    assert small["under 60"] and not small[["F", "M", "60 to under 75"]].any()


def test_the_image_adds_to_the_covariates_what_they_lack(run, clinic):
    rows = table(run, "results", "task == 'ill' and metric == 'auroc' and labels == 100").set_index("encoder")
    tested = clinic.store.scans.query("split == 'test'")
    by_age, both = peer.roc_auc_score(tested["ill"] == "yes", tested["age"]), rows.loc["x + covariates"]
    assert rows["value"]["covariates"] == pytest.approx(by_age, abs=0.02)
    assert both["versus"] == "covariates" and both["versus_low"] > 0 and both["value"] > rows["value"]["x"]
    assert both["versus_difference"] == pytest.approx(both["value"] - rows["value"]["covariates"])
    assert {model.name for model in read_models(run.path / PREDICTORS)} == {
        "x",
        "covariates",
        "x + covariates",
    }


def test_results_keep_one_row_for_each_metric_of_a_point_and_a_measurements_agreement_is_among_them(run):
    assert not run.results.duplicated(["cohort", "task", "encoder", "labels", "metric"]).any()
    for name in ("results", "repeats"):
        metrics = table(run, name, "task == 'thickness'")["metric"].unique().tolist()
        assert metrics == ["mae", "r2", "bias", "lower_limit", "upper_limit"]
    assert not (run.path / "agreement.csv").exists()
    assert "north" not in (run.path / "summary.json").read_text()


def test_an_eye_is_scored_once_by_its_pooled_logits_at_the_sensitivity_asked_of_eyes(clinic, evaluate_clinic):
    scans = clinic.store.scans
    tested = scans.index[scans["split"] == "test"]
    clinic = clinic.changed(
        eye=scans["eye"].drop(tested[:2]), ill=scans["ill"].mask(scans.index == tested[4], "yes")
    )
    run, warned = evaluate_clinic(clinic, label="ill", unit="eye", pooling="max", sensitivity=0.9)
    rows = table(run, "predictions", "saved and encoder == 'x'")
    by_eye = rows.groupby(["patient_id", "eye"])
    assert "unknown eye, 2" in warned and len(rows) == 398
    assert rows["unit_logit"].equals(by_eye["logit"].transform("max"))
    assert rows["unit_truth"].equals(by_eye["truth"].transform("max"))
    assert_values(
        table(run, "repeats", "labels == 100 and repeat == 0 and encoder == 'x'"),
        two_classes(rows.drop_duplicates("unit_id"), "unit_"),
    )
    assert run.results[["per", "test_count", "test_scans"]].drop_duplicates().to_numpy().tolist() == [
        ["eye", 199, 398],
        ["eye", 199, 199],
    ]

    [model] = read_models(run.path / PREDICTORS)
    positive = scans.assign(logit=model.head.probe(clinic.features)[:, 0]).query(
        "split == 'val' and ill == 'yes'"
    )
    calibration = model.head.calibration
    pooled = positive.groupby(["patient_id", "eye"])["logit"].max()
    for logits, threshold in (
        (positive["logit"], calibration.for_pooled("scan").threshold),
        (pooled, calibration.threshold),
    ):
        assert 0.9 <= (logits >= threshold).mean() < 0.9 + 1 / len(logits)


def test_cross_validation_tests_each_patient_once_and_fits_nothing_to_the_fold(clinic, evaluate_clinic):
    asked = {"label": "ill", "cross_validate": 2, "config": {"subsets.sizes": (), "subsets.seeds": 1}}
    run, warned = evaluate_clinic(clinic, **asked)
    rows = table(run, "predictions")
    assert rows["path"].tolist() == clinic.store.scans["path"].tolist()
    assert rows.groupby("patient_id")["fold"].nunique().eq(1).all()
    assert rows.groupby("fold")["threshold"].first().nunique() == 2
    by_fold = pd.DataFrame([two_classes(fold) for _, fold in rows.groupby("fold")]).mean()
    pooled = two_classes(rows.assign(logit=rows["risk"]))
    assert_values(run.results, pooled | {"auroc": by_fold["auroc"]})
    assert "if x learnt from any scan of this store" in warned

    # If anything were fitted to fold 0, wild features in it would change the risks of its other scans.
    wild = rows.index[rows["fold"] == 0][::2]
    features = clinic.features.copy()
    features[wild] *= -30
    again = table(evaluate_clinic(type(clinic)(clinic.store, features), **asked)[0], "predictions")
    unchanged = (again[["risk", "threshold"]] == rows[["risk", "threshold"]]).all(axis=1).drop(wild)
    assert unchanged.equals(rows["fold"].drop(wild) == 0)


def test_outside_classes_are_renamed_or_counted_in_each_of_several_stores(
    clinic, make_clinic, evaluate_clinic
):
    east, west = make_clinic("east", 30), make_clinic("west", 40)
    theirs = west.store.scans["stage"].map({"none": "NORMAL", "mild": "=other", "severe": "yes"})
    west = west.changed(ill=theirs, patient_id="=" + west.store.scans["patient_id"])
    run, warned = evaluate_clinic(clinic, [east, west], label="ill", rename_class="NORMAL=no")
    rows = table(run, "predictions", "saved")
    assert rows.groupby("cohort").size().to_dict() == {
        "test": 400,
        "east": 120,
        "west": (theirs != "=other").sum(),
    }
    assert f"=other ({(theirs == '=other').sum()})" in warned
    rows = rows.query("cohort == 'west'")
    assert (
        rows["truth"].eq("no").sum() == (theirs == "NORMAL").sum()
        and rows["patient_id"].str.startswith("'=").all()
    )
    assert_values(
        table(run, "repeats", "cohort == 'west' and labels == 100 and repeat == 0"), two_classes(rows)
    )


def test_a_class_that_is_lost_outside_is_warned_of_though_another_is_absent(
    clinic, make_clinic, evaluate_clinic
):
    east = make_clinic("east", 100)
    swapped = east.store.scans["stage"].map({"none": "severe", "severe": "none"})
    _, warned = evaluate_clinic(clinic, [east.changed(stage=swapped)], label="stage")
    assert "The choice of class and calibration have not carried over to the outside cohort" in warned


def test_a_conversions_stages_at_risk_are_renamed_or_counted(clinic, make_clinic, evaluate_clinic):
    def followed(one, spelling):
        converts = one.store.scans["ill"] == "yes"
        stage = np.where(converts, spelling, "intermediate")
        return one.changed(converted=np.where(converts, 90, np.nan), follow_up_end=400.0, stage=stage)

    inside, east = followed(clinic, "intermediate"), followed(make_clinic("east", 30), "iAMD")
    task = {"kind": "conversion", "label": "converted", "window_days": 180}
    task |= {"at_risk_label": "stage", "at_risk": "intermediate"}
    asked = {"config": {"tasks": {"soon": task}}}
    with pytest.raises(InputError, match=r"iAMD \(\d+\).*--rename-class"):
        evaluate_clinic(inside, [east], **asked)
    run, _ = evaluate_clinic(inside, [east], rename_class="iAMD=intermediate", **asked)
    assert set(run.results.query("cohort == 'outside'")["test_scans"]) == {120}
    assert (
        "within 180 days. Only scans before conversion whose stage is"
        in summary(run)["tasks"][0]["definition"]
    )


def test_without_signal_every_scan_has_one_risk_and_one_decision(clinic, evaluate_clinic):
    scans = clinic.store.scans
    backwards = scans["ill"].mask(scans["split"] == "val", scans["ill"].map({"yes": "no", "no": "yes"}))
    run, warned = evaluate_clinic(clinic.changed(ill=backwards), label="ill")
    rows = table(run, "predictions", "saved")
    assert "Validation showed no signal" in warned and rows["logit"].nunique() > 100
    assert len(rows[["risk", "predicted"]].drop_duplicates()) == 1
    assert (rows["predicted"].eq("yes") == (rows["risk"] >= 0.5)).all()


def test_each_seed_deals_the_folds_anew_and_is_scored_on_its_own(clinic, evaluate_clinic):
    run, _ = evaluate_clinic(clinic, label="thickness", cross_validate=3, config={"subsets.sizes": ()})
    rows = table(run, "predictions")
    folds = rows.pivot(index="path", columns="repeat", values="fold")
    assert 0.5 < (folds[0] != folds[1]).mean() < 0.8
    errors = (rows["predicted"] - rows["truth"]).abs().groupby(rows["repeat"]).mean()
    assert table(run, "repeats", "metric == 'mae'")["value"].tolist() == pytest.approx(
        errors.tolist(), rel=1e-4
    )
    assert errors.nunique() == 2


def test_a_subgroup_of_one_patient_has_no_scores_nor_has_the_group_that_would_give_them(
    clinic, evaluate_clinic
):
    patient = np.arange(1000) // 4
    origin = np.select([patient == 3, patient < 100], ["rare", "near"], "far")
    run, _ = evaluate_clinic(clinic.changed(origin=origin), label="thickness", subgroup="origin")
    shown = table(run, "subgroups").set_index("group").filter(regex="value|low|high|difference").notna()
    assert shown.any(axis=1).groupby("group").any().to_dict() == {"far": True, "near": False, "rare": False}
    page = tables.subgroups(RunResults(run).tasks[0][0])
    assert page.loc["origin: rare"].tolist() == [1, "", "", "withheld"]
