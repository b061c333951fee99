"""Labels as clinics record them: codes for missing, lists of findings, and units whose scans differ."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax.common.spreadsheets import read_csv
from octjax.errors import InputError
from octjax.evaluation.choices import resolve_tasks
from octjax.evaluation.explain.explanations import LabelledScans
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels, target_class
from octjax.targets.units import Units
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import with_codes

LETTERS, THICKNESS = list(range(35, 86)), list(range(200, 400, 3))


def read(clinic, label, values, codes=(), grades=()):
    """The values go to the patients in turn, and the first ones come round again."""
    name = label.partition("=")[0]
    store = clinic.changed(**{name: pd.Series(values * 250)[:250].repeat(4).to_numpy()}).store
    return read_labels(resolve_tasks({label: Task.parse(label)}, store, grades, codes)[label], store)


@pytest.mark.parametrize(
    ("label", "true", "codes"),
    [
        ("letters", LETTERS, [999]),
        ("letters", LETTERS, [-9]),
        ("letters", LETTERS, [99]),
        ("letters", LETTERS, [-999, 888, 998, 999]),
        ("letters", list(map(str, LETTERS)), ["UNK"]),
        ("cst", THICKNESS, [0]),
        ("logmar", [x / 10 for x in range(-3, 14)], [9.99]),
        ("grade", [0, 1, 2, 3, 4], [9]),
        ("grade", [0, 1, 2, 3, 4], [-1]),
        ("grade", ["0", "1", "2"], ["U"]),
        ("grade=:0", [0, 1, 2], [8, 9]),
        ("smokes", [1, 2], [9]),
        ("fluid=1", [0, 1], [-1]),
        ("stage=:healthy", ["healthy", "early", "late"], ["ungradable"]),
    ],
)
def test_a_code_is_refused_with_the_flag_that_makes_it_blank(clinic, label, true, codes):
    flag = f"{label.partition('=')[0]}={','.join(map(str, codes))}"
    with pytest.raises(InputError, match=f"--codes {flag}\\."):
        read(clinic, label, codes + true)
    clean = [int(x) if str(x).isdecimal() else x for x in true]
    found, blank = read(clinic, label, codes + true, flag), read(clinic, label, [None] * len(codes) + clean)
    assert found.task.kind == blank.task.kind
    np.testing.assert_array_equal(found.targets, blank.targets)


@pytest.mark.parametrize(
    ("label", "values"),
    [
        ("age", list(range(50, 100))),
        ("iop", list(range(10, 25))),
        ("change", list(range(-9, 30))),
        ("area", [0] * 50 + list(np.random.default_rng(0).lognormal(size=200))),
        ("areds", list(range(1, 10))),
        ("drss", [10, 20, 35, 43, 47, 53, 61, 65, 71]),
        ("fluid=1", [0, 1] * 50 + [20.5, 21.5] + [0, 1] * 74),
        ("field", list(range(-20, 3))),
        ("injections", list(range(13))),
        ("stage", ["0", "1", "2a", "2b"]),
        ("grade=2:0,1", [0, 1, 2, 9]),
        ("grade=9", [0, 1, 2, 9]),
    ],
)
def test_true_values_and_named_classes_need_no_flag(clinic, label, values):
    assert read(clinic, label, values).known.any()


@pytest.mark.parametrize(("code", "true"), [(-9, np.arange(-30, 2, 0.13)), (999, np.arange(150, 980, 3))])
def test_a_heap_of_codes_on_the_scale_is_refused(clinic, code, true):
    with pytest.raises(InputError, match=f"--codes value={code}"):
        read(clinic, "value", [code] * 12 + list(true))


def test_a_far_value_may_be_declared_true(clinic):
    assert read(clinic, "letters", [999, *LETTERS], "letters=numbers").targets.max() == 999


@pytest.mark.parametrize(
    ("name", "values"), [("condition", range(1, 13)), ("icd9", np.arange(40) / 100 + 362)]
)
def test_codes_of_diagnoses_are_no_regression_and_have_no_order(clinic, name, values):
    with pytest.raises(InputError, match=f"--codes {name}=classes"):
        read(clinic, name, list(values))
    target = read(clinic, name, list(values), f"{name}=classes").target
    assert len(target.class_names) == len(values) and target.ranks is None
    assert read(clinic, name, list(values), f"{name}=numbers").task.kind == "regression"


def test_evaluate_leaves_codes_out_of_labels_covariates_and_outside_stores(
    clinic, make_clinic, evaluate_clinic
):
    def coded(one, name, code):
        return one.changed(**{name: one.store.scans[name].mask(one.store.scans.index % 28 < 4, code)})

    east = coded(make_clinic("east", 30), "thickness", 9999)
    asked = {"label": "thickness", "covariate": "age"}
    with pytest.raises(InputError, match=r"east.*--codes thickness=9999"):
        evaluate_clinic(clinic, [east], **asked)
    for other in ({}, {"covariate": (), "subgroup": "age"}):
        with pytest.raises(InputError, match="--codes age=-9"):
            evaluate_clinic(coded(clinic, "age", -9), **asked | other)
    run, warned = evaluate_clinic(
        coded(clinic, "age", -9), [east], codes=["thickness=9999", "age=-9"], **asked
    )
    outside = read_csv(run.path / "predictions.csv").query("cohort == 'outside' and saved and encoder == 'x'")
    assert len(outside) == 100 and outside["truth"].max() < 500 and "have no age" in warned


@pytest.mark.parametrize("command", [octjax.train, octjax.federate])
def test_training_refuses_codes_too(store, tmp_path, command):
    coded = replace(store, scans=store.scans.assign(letters=np.resize([999, *LETTERS], len(store))))
    with pytest.raises(InputError, match="--codes letters=999"):
        command("supervised:smoke", coded, tmp_path, label="letters")


def test_a_run_that_began_with_normal_as_positive_goes_on_so(clinic, tmp_path, monkeypatch):
    record = SimpleNamespace(task=Task("dx", positive=("normal",), negative=("disease",)))
    monkeypatch.setattr("octjax.storage.run.Run.begun", lambda run: record)
    task = replace(with_codes(read_spec("supervised:smoke", "train"), "dx", (), tmp_path).task, label="dx")
    store = clinic.changed(dx=np.resize(["disease", "normal"], 1000)).store
    assert resolve_tasks({"": task}, store, ())[""].positive == ("normal",)


def test_every_scan_that_lists_a_finding_has_it(clinic):
    values = ["IRF", "SRF", "IRF|SRF", "SRF|IRF", "none", "srf; irf", "no IRF", "PED+SRF"]
    for label, expected in (("IRF", [1, 0, 1, 1, 0, 1, 0, 0]), ("PED", [0] * 7 + [1])):
        assert read(clinic, f"findings={label}", values).targets[:32:4, 0].tolist() == expected
    with refused("bad-classes", "--label findings=CLASS"):
        read(clinic, "findings", values)
    task, outside = read(clinic, "findings=IRF", values).task, np.resize(["ERM|IRF", "SRF,PED"], 1000)
    found = LabelledScans.read(task, clinic.changed(findings=outside).store, {}).values
    assert [found[0], found[1]] == list(reversed(target_class(task.kind)(task).class_names))


@pytest.mark.parametrize(
    ("label", "ill", "well", "positive"),
    [
        ("dx", "disease", "normal", "disease"),
        ("dx", "AMD", "Control", "AMD"),
        ("dx", "fluid", "no fluid", "fluid"),
        ("dx", "wet", "healthy", "wet"),
        ("dx=normal", "disease", "normal", "normal"),
        ("healthy", "no", "yes", "yes"),
    ],
)
def test_an_eye_with_one_diseased_scan_is_diseased(clinic, label, ill, well, positive):
    name = label.partition("=")[0]
    store = clinic.changed(**{name: np.resize([ill, well, well, well], 1000)}).store
    labels = read_labels(resolve_tasks({"": Task.parse(label)}, store, ())[""], store)
    units, target = Units.gather(store.scans, labels, np.arange(1000), "eye"), labels.target
    assert target.positive_class == positive
    assert [target.class_names[code] for code in target.codes(units.targets)] == [ill, well] * 250
    np.testing.assert_array_equal(target.pooling("max").outputs(labels.targets, units.index), units.targets)


def test_a_normal_slice_gives_way_to_any_one_disease(clinic):
    store = clinic.changed(
        dx=np.resize(["AMD", "normal", "DME", "DME", "AMD", "DME", "normal", "normal"], 1000)
    ).store
    labels = read_labels(resolve_tasks({"": Task("dx")}, store, ())[""], store)
    units = Units.gather(store.scans, labels, np.arange(8), "eye")
    assert [labels.task.classes[code] for code in units.targets.argmax(axis=1)] == ["AMD", "DME", "normal"]


def test_which_class_wins_in_a_mixed_unit_is_never_guessed(clinic, evaluate_clinic):
    mixed = clinic.changed(dx=np.resize(["active", "quiet", "quiet", "quiet"], 1000))
    numbered = clinic.changed(dx=np.resize([1, 2, 3, 3], 1000))
    for one in (mixed, numbered):
        with pytest.raises(InputError, match=r"In 250 of 500 eyes.*--grades"):
            evaluate_clinic(one, label="dx", unit="eye")
    for asked in ({"label": "dx", "grades": "quiet,active"}, {"label": "dx=active"}):
        rows = read_csv(
            evaluate_clinic(mixed, unit="eye", pooling="max", **asked)[0].path / "predictions.csv"
        )
        assert rows["unit_truth"].eq("active").equals(rows["eye"].eq("L"))
