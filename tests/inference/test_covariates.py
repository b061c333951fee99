"""Models that take clinical columns, from an evaluation to a file, a table of answers and a validation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned

import octjax
from octjax.inference.load import load_model
from octjax.reporting.text import text_answer

ENCODER = Path(__file__).parents[1] / "fixtures" / "release_v1" / "tc"
ALONE, CLINICAL, BOTH = NAMES = "ours", "covariates", "ours + covariates"
pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")


@pytest.fixture(scope="module")
def manifest(home):
    """Acuity follows age and the spot's glow. Pressure follows age and sex, which the image does not show."""
    rng, table = np.random.default_rng(0), pd.read_csv(home.path.parent / "manifest.csv")
    age, male = np.repeat(rng.normal(70, 8, 90).round(), 2), np.repeat(rng.random(90) < 0.4, 2)
    return table.assign(
        path=[str(home.path.parent / name) for name in table["path"]],
        age=np.where(table.index % 30 < 2, np.nan, age),
        sex=np.where(male, "M", "F"),
        acuity=(150 - age - table["glow"] / 5 + rng.normal(0, 2, 180)).round(),
        pressure=age / 4 + 3 * male + rng.normal(size=180),
    )


@pytest.fixture(scope="module")
def clinic(home, manifest):
    columns = manifest.set_index(manifest["path"].str.rpartition("/")[2]).loc[home.scans["path"]]
    added = columns[["age", "sex", "acuity", "pressure"]].set_axis(home.scans.index)
    return replace(home, scans=home.scans.join(added))


def evaluate(clinic, folder, label, **more):
    config = octjax.load_config("label_efficiency:smoke", {"subsets.sizes": (), "subsets.seeds": 1})
    asked = {"encoders": {ALONE: ENCODER}, "label": label, "covariate": ["age", "sex"]}
    return octjax.evaluate(config, clinic, folder, **asked, **more)


@pytest.fixture(scope="module")
def run(clinic, tmp_path_factory):
    return evaluate(clinic, tmp_path_factory.mktemp("covariates"), ["acuity>=70", "pressure"])


def predictions(run, name, task):
    rows = pd.read_csv(run.path / "predictions.csv")
    return rows[rows["encoder"].eq(name) & rows["task"].eq(task)].set_index("path")


def test_the_best_on_validation_leads_the_report_and_is_the_default(run):
    assert [load_model(run, task=task).name for task in ("acuity>=70", "pressure")] == [BOTH, CLINICAL]
    first, second = text_answer(run).split("\n")[-2:]
    assert f"“{BOTH}” has" in first and "takes the image with age and sex" in first
    assert f"“{CLINICAL}” has" in second and "got no weight" in second
    assert "sex: M, against F" in (run.path / run.REPORT).read_text()
    found = pd.read_csv(run.path / "coefficients.csv").query("task == 'pressure'").set_index("term")
    for term, true in ("age", 0.25), ("sex: M, against F", 3):
        assert 0 < found["low"][term] < true < found["high"][term]


@pytest.mark.parametrize("name", NAMES)
def test_each_model_predicts_and_validates_from_its_file_as_it_was_tested(
    name, run, clinic, manifest, tmp_path
):
    file = octjax.export(run, tmp_path / "model.safetensors", model=True, encoder=name, task="acuity>=70")
    assert b"SECRET" not in file.read_bytes()
    assert ("| Clinical column 2 | sex: F; M |" in file.with_suffix(".md").read_text()) == (name != ALONE)
    tested = predictions(run, name, "acuity>=70")["risk"]
    manifest[["path", "sex", "age"]][::-1].to_csv(tmp_path / "new.csv", index=False)
    found = octjax.predict(file, tmp_path / "new.csv")
    risks = found.set_index(found["path"].str.rpartition("/")[2])["acuity>=70 risk"]
    np.testing.assert_allclose(risks[tested.index], tested, atol=1e-4)
    validated = octjax.validate(file, clinic, tmp_path / "validation", resamples=20)
    np.testing.assert_allclose(
        predictions(validated, name, "acuity>=70")["risk"][tested.index], tested, atol=1e-4
    )


@pytest.mark.parametrize("name", [CLINICAL, BOTH])
def test_onnx_takes_the_columns_as_its_description_says(name, run, clinic, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it needs the extra `onnx`")
    file = octjax.export(run, tmp_path / "model.onnx", model=True, encoder=name, task="acuity>=70")
    session = onnxruntime.InferenceSession(file)
    assert session.get_modelmeta().custom_metadata_map["covariates"] == '{"age": null, "sex": ["F", "M"]}'
    given = {"covariates": np.column_stack([clinic.scans["age"], clinic.scans["sex"] == "M"]).astype("f")}
    given |= {"scans": np.asarray(clinic.images[:]).reshape(180, 16, 16, 1)} if name == BOTH else {}
    expected = octjax.predict(run, clinic, encoder=name)["acuity>=70 risk"]
    np.testing.assert_allclose(session.run(["risk"], given)[0], expected, atol=1e-3)


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_a_model_of_patients_takes_the_columns_too(pooling, clinic, tmp_path):
    run = evaluate(clinic, tmp_path / "run", "acuity>=70", unit="patient", pooling=pooling, grades="no,yes")
    tested = predictions(run, BOTH, "acuity>=70").groupby("patient_id")["unit_risk"].first()
    found = octjax.predict(run, clinic).set_index("patient_id")["acuity>=70 risk"]
    np.testing.assert_allclose(found[tested.index], tested, atol=1e-4)
    rows = run.results.query("metric == 'auroc'").set_index("encoder")["value"]
    assert rows[BOTH] > max(rows[ALONE], rows[CLINICAL])


def test_columns_that_the_model_cannot_read_are_refused(run, clinic, tmp_path):
    def predict(scans):
        return octjax.predict(run, replace(clinic, scans=scans), encoder=CLINICAL)

    scans, first = clinic.scans, clinic.scans.index == 5
    with refused("missing-covariate", '"sex"', "--encoder"):
        predict(scans.drop(columns="sex"))
    with refused("bad-covariate", "999"):
        predict(scans.assign(age=scans["age"].mask(first, 999)))
    with refused("bad-covariate", "'old'"):
        predict(scans.assign(age=scans["age"].astype("str").mask(first, "old")))
    with refused("bad-covariate", "F, M"):
        predict(scans.assign(sex=scans["sex"].map({"F": "female", "M": "male"})))
    pd.testing.assert_frame_equal(predict(scans.assign(sex=scans["sex"].str.lower())), predict(scans))
    with warned("new-level", "X"):
        predict(scans.assign(sex=scans["sex"].mask(first, "X")))
    with refused("no-map"):
        octjax.explain(run, clinic, tmp_path / "maps", encoder=BOTH, task="pressure")
    assert load_model(run, task="pressure", image_alone=True).name == ALONE
