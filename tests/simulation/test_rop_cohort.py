from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

from octjax.simulation.rop_cohort import draw_infants

GRADES = ["no plus", "pre-plus", "plus"]
# Lu et al., table 1.
TABLE = pd.DataFrame(
    {
        "images": [911, 328, 61, 727, 248, 1344, 1626],
        "reference": [27, 0, 4, 35, 28, 22, 40],
        "clinical": [25, 0, 2, 26, 21, 20, 54],
        "kappa": [0.67, 0.66, 0.21, 0.51, 0.46, 0.19, 0.83],
    },
    index=list("ABCDEFG"),
)


def photographs(infants, seed=0):
    return pd.DataFrame(
        {"infant": number, "site": infant.site.name, "age": infant.first_age_weeks + photograph.week}
        | {"gestation": infant.gestation_weeks, "weight": infant.birth_weight_g, **asdict(photograph)}
        for number, infant in enumerate(draw_infants(np.random.default_rng(seed), infants))
        for photograph in infant.photographs
    )


@pytest.fixture(scope="module", params=[0, 1])
def cohort(request):
    return photographs(867, seed=request.param)


def test_the_default_cohort_has_the_counts_of_the_paper(cohort):
    assert cohort["infant"].nunique() == 867
    assert cohort.groupby("site").size().tolist() == TABLE["images"].tolist()
    for column in ("reference", "clinical"):
        assert set(cohort[column]) == set(GRADES)
        assert (cohort[column] == "plus").groupby(cohort["site"]).sum().tolist() == TABLE[column].tolist()
    assert (cohort["reference"] == "pre-plus").mean() == pytest.approx(0.15, abs=0.01)
    infants = cohort.groupby("infant").first()
    assert infants["gestation"].mean() == pytest.approx(27.3, abs=0.3)
    assert infants["weight"].mean() == pytest.approx(967, abs=45)


def test_each_site_has_the_kappa_of_the_paper(cohort):
    for site, rows in cohort.groupby("site"):
        kappa = cohen_kappa_score(rows["reference"], rows["clinical"], labels=GRADES, weights="linear")
        assert kappa == pytest.approx(TABLE["kappa"][site], abs=0.03)


def test_clinicians_err_mostly_near_a_boundary(cohort):
    assert cohort["reference"].tolist() == [GRADES[min(int(value), 2)] for value in cohort["severity"]]
    distance = np.minimum(abs(cohort["severity"] - 1), abs(cohort["severity"] - 2))
    wrong = cohort["reference"] != cohort["clinical"]
    assert wrong[distance < 0.1].mean() > 5 * wrong[distance > 0.5].mean()


def test_no_infant_has_most_of_a_sites_plus_disease(cohort):
    for _, rows in cohort[cohort["reference"] == "plus"].groupby("site"):
        assert rows["infant"].value_counts(normalize=True).max() <= 1 / 3


def test_fellow_eyes_are_alike_and_severity_peaks_near_term(cohort):
    exams = cohort.pivot(index=["infant", "week"], columns="side", values="severity")
    assert 0.8 < exams["L"].corr(exams["R"]) < 0.99
    early, peak, late = cohort.groupby(pd.cut(cohort["age"], [0, 34, 40, 99]))["severity"].mean()
    assert peak > early + 0.1 and peak > late + 0.1


@pytest.mark.parametrize("infants", [7, 8, 13, 40, 200])
def test_a_smaller_cohort_keeps_seven_sites_in_proportion(infants):
    rows = photographs(infants)
    assert rows["infant"].nunique() == infants and not rows.duplicated(["infant", "week", "side"]).any()
    expected = TABLE * infants / 867
    np.testing.assert_allclose(rows.groupby("site").size(), expected["images"], atol=2)
    plus = (rows["reference"] == "plus").groupby(rows["site"]).sum()
    np.testing.assert_allclose(plus, expected["reference"], atol=0.5)
