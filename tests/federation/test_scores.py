import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score, log_loss, roc_auc_score

from octjax import metrics
from octjax.federation.study.arms import plan_arms
from octjax.federation.study.scores import score_study, verdict
from octjax.federation.study.significance import correlations, seed_tests
from octjax.statistics import Estimate
from octjax.storage.task import Task
from octjax.targets.kinds import Labels
from octjax.targets.labels.classification import Multiclass

rng = np.random.default_rng(0)


@pytest.mark.parametrize("linear", [True, False])
def test_kappa_is_scikit_learns(linear):
    classes, weights = rng.choice([0, 1, 3], 200), rng.integers(3, size=(200, 4)).astype(np.float32)
    predicted = np.where(rng.random(200) < 0.5, classes, rng.choice([0, 3], 200))
    options = {"labels": range(4), "weights": "linear" if linear else None}
    expected = [cohen_kappa_score(classes, predicted, sample_weight=own, **options) for own in weights.T]
    np.testing.assert_allclose(metrics.kappa(classes, predicted, weights, linear), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("present", "metric"), [([0, 1, 2], "auroc"), ([0, 1], "abnormal_auroc"), ([1, 2], "loss"), ([0], "loss")]
)
def test_validation_falls_back_as_classes_go_missing(present, metric):
    codes, logits = rng.choice(present, 50), rng.normal(size=(50, 3))
    labels, chances = (
        Labels(Multiclass(Task("grade", "multiclass", classes=(*"abc",))), np.eye(3)[codes]),
        softmax(logits, 1),
    )
    expected = {
        "auroc": lambda: roc_auc_score(codes, chances, multi_class="ovr"),
        "abnormal_auroc": lambda: roc_auc_score(codes > 0, chances[:, 1:].sum(axis=1)),
        "loss": lambda: log_loss(codes, chances, labels=range(3)),
    }[metric]()
    score = labels.site_score(np.arange(50), logits)
    assert score[:2] == (metric, pytest.approx(expected)) and (score.signed < 0) == (metric == "loss")


@pytest.fixture(scope="module")
def study():
    """Site B has no plus scan. The local models are worse, and the central ones equal the federated ones."""
    tested = pd.DataFrame({"site": np.repeat([*"ABC"], 200), "patient_id": np.arange(600) // 2})
    tested["code"] = np.minimum(rng.integers(3, size=600), np.where(tested["site"] == "B", 1, 2))
    arms, noise = plan_arms(["reference", "clinical"], [*"ABC"]), rng.normal(size=(3, 600, 3))
    signal = {
        arm: 0.3 * number if arm.trained_at else 2 + (arm.trained_on == "reference")
        for number, arm in enumerate(arms, -4)
    }
    outputs = {arm: signal[arm] * np.eye(3)[tested["code"]] + noise for arm in arms}
    scores = score_study(tested, outputs, True, 200, 0, 0.05)
    return tested, {arm.model: softmax(own, axis=2) for arm, own in outputs.items()}, scores


def test_every_score_is_scikit_learns_and_the_sites_mean_leaves_out_one_without_plus(study):
    tested, chances, scores = study
    results = scores["results"].set_index(["model", "scope", "site", "metric"])["value"]
    for model in "central, clinical labels", "C alone":
        aurocs = {}
        for site in "", "A", "B", "C":
            held = (tested["site"] == site) | (not site)
            truth, own, where = (
                tested["code"][held],
                chances[model][:, held],
                ("site" if site else "pooled", site),
            )
            kappas = [
                cohen_kappa_score(truth, one.argmax(1), labels=range(3), weights="linear") for one in own
            ]
            assert results[model, *where, "kappa"] == pytest.approx(np.mean(kappas))
            aurocs[site] = (
                np.nan if site == "B" else np.mean([roc_auc_score(truth == 2, one[:, 2]) for one in own])
            )
            assert results[model, *where, "auroc"] == pytest.approx(aurocs[site], nan_ok=True)
        assert results[model, "mean of sites", "", "auroc"] == pytest.approx((aurocs["A"] + aurocs["C"]) / 2)


def test_differences_are_paired_and_set_each_site_against_its_own_model(study):
    tested, _, scores = study
    rows = scores["differences"].query("scope == 'site' and metric == 'auroc'").set_index(["site", "versus"])
    assert set(rows["model"]) == {"federated, clinical labels"}
    assert rows["verdict"].to_dict() == {
        ("A", "central, clinical labels"): "level",
        ("A", "A alone"): "better",
        ("B", "central, clinical labels"): "inconclusive",
        ("B", "B alone"): "inconclusive",
        ("C", "central, clinical labels"): "level",
        ("C", "C alone"): "better",
    }
    assert rows.loc[("A", "central, clinical labels"), ["low", "high"]].tolist() == [0, 0]
    infants = tested.query("site == 'A' and code == 2")["patient_id"].nunique()
    assert rows.loc[("A", "A alone"), "positive_patients"] == infants


@pytest.mark.parametrize(
    ("low", "high", "patients", "expected"),
    [
        (-0.04, 0.04, 5, "level"),
        (-0.04, 0.04, 4, "inconclusive"),
        (0.01, 0.2, 5, "better"),
        (-0.2, -0.01, 5, "worse"),
        (-0.04, 0.2, 5, "no worse"),
        (-0.2, 0.04, 5, "inconclusive"),
        (np.nan, np.nan, 5, "inconclusive"),
    ],
)
def test_an_interval_that_covers_zero_is_not_yet_level(low, high, patients, expected):
    assert verdict(Estimate(0.0, low, high), 0.05, patients) == expected


def test_the_tests_over_seeds_follow_their_formulae(study):
    repeats = study[2]["repeats"]
    values = repeats.query("scope == 'pooled' and metric == 'auroc'").groupby("model")["value"].agg(list)
    tests = seed_tests(repeats).set_index(["test", "model", "versus"])
    assert tests.groupby("test").size().to_dict() == {"anova": 1 + 4, "tukey": 3 * 2}

    pair = "federated, clinical labels", "central, reference labels"
    p = stats.ttest_ind(*values[list(pair)]).pvalue
    assert tests.loc[("anova", *pair), ["p", "corrected_p"]].tolist() == pytest.approx([p, 4 * p])

    family = np.array(values[~values.index.str.contains("reference")].tolist())
    q = (np.mean(values[pair[0]]) - np.mean(values["C alone"])) / np.sqrt(
        family.var(axis=1, ddof=1).mean() / 3
    )
    expected = stats.studentized_range.sf(q, 5, 5 * 2)
    assert tests.loc[("tukey", "C alone", pair[0]), "corrected_p"] == pytest.approx(expected, rel=1e-3, abs=0)
    assert seed_tests(repeats[repeats["seed"] == 0]).empty


def test_correlations_are_of_ranks_and_of_values_and_need_a_spread():
    sites = pd.DataFrame(
        {"train_scans": [1, 2, 9, 5], "label_agreement": 0.5, "local_kappa": [0, 1, 2, np.nan]}
    )
    found = correlations(sites).set_index(["with", "kind"])["r"]
    assert found["train_scans"].to_dict() == pytest.approx({"spearman": 1, "pearson": 8 / np.sqrt(38 * 2)})
    assert found["label_agreement"].isna().all()


def test_a_site_with_few_test_patients_has_neither_scores_nor_counts_of_classes():
    tested = pd.DataFrame({"site": ["A"] * 20 + ["B"] * 2, "patient_id": range(22), "code": [0, 1] * 11})
    arms = plan_arms(["reference"], ["A", "B"])
    outputs = {arm: [tested[["code"]].to_numpy(float)] for arm in arms}
    rows = score_study(tested, outputs, True, 20, 0, 0.05)["results"].set_index("site")
    shown = rows[["value", "low", "high", "positive_patients", "negative_patients"]].notna()
    assert shown.loc["A"].all(axis=None) and not shown.loc["B"].any(axis=None)
