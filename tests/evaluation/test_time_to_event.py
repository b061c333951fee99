"""`--label COLUMN@time`, from reading the times to the report."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import warned

import octjax
from octjax import survival
from octjax.storage.store_record import StoreRecord
from octjax.storage.task import Task
from octjax.targets.kinds import read_labels, resolve
from octjax.targets.survival import hazards

LABEL = "converted@time"
ALL_LABELS = {"subsets.sizes": (), "subsets.seeds": 1, "probes.standard.steps": 200}


def followed(clinic, rate=0.3):
    """Gives each eye a hazard that its features show, and up to three years of follow-up."""
    rng, eyes = np.random.default_rng(0), len(clinic.features) // 2
    signal = rng.normal(size=eyes)
    hazard, end = rate * np.exp(1.5 * signal), rng.integers(30, 1_100, eyes).astype(float)
    event = np.ceil(365.25 * rng.exponential(1 / hazard))
    columns = {"converted": np.where(event <= end, event, np.nan), "follow_up_end": end, "hazard": hazard}
    features = np.column_stack([signal.repeat(2), clinic.features[:, 1:]])
    return replace(clinic.changed(**{name: x.repeat(2) for name, x in columns.items()}), features=features)


@pytest.fixture(scope="module")
def evaluated(clinic, make_clinic, evaluate_clinic):
    outside = followed(make_clinic("south", 300), rate=1.5)
    return evaluate_clinic(followed(clinic), [outside], ALL_LABELS, label=LABEL, subgroup="sex")[0]


def test_time_is_counted_from_each_scan_and_every_scan_left_out_is_counted(clinic):
    rows = [  # day, converted, follow_up_end, stage
        (0, 100, 100, "mild"),
        (40, None, None, "mild"),
        (100, None, None, "severe"),
        (0, None, 70, "mild"),
        (70, None, None, "mild"),
        (20, None, None, "none"),
        (0, None, None, "mild"),
    ]
    scans = pd.DataFrame(rows, columns=["day", "converted", "follow_up_end", "stage"])
    scans = scans.assign(patient_id=list("aaabbbc"), eye="L", path=list("1234567"), site="A")
    store = replace(clinic.store, scans=scans)
    task = replace(Task.parse(LABEL), at_risk_label="stage", at_risk=("mild",))
    labels = read_labels(resolve(task, store), store)
    assert labels.targets[labels.known, :2].tolist() == [[100, 1], [60, 1], [70, 0]]
    assert {reason: n for reason, n in labels.excluded.items() if n} == {
        "at or after conversion": 1,
        "not at risk": 1,
        "neither conversion nor follow-up recorded": 1,
        "no follow-up after the scan": 1,
    }


def read(clinic, rows, time="day", **task):
    scans = pd.DataFrame(rows, columns=["patient_id", "eye", "day", "converted", "follow_up_end", "stage"])
    store = replace(clinic.store, scans=scans.assign(path="", site="A"), recorded=StoreRecord(time=time))
    return read_labels(resolve(replace(Task.parse(LABEL), **task), store), store)


def test_month_12_is_within_a_year_and_compact_dates_are_dates(clinic):
    assert read(clinic, [("a", "L", 0, 12, 12, "")], "month").targets[:, :2].tolist() == [[365, 1]]
    assert read(clinic, [("a", "L", 0, 19700201, 19700301, "")], "date").targets[:, :2].tolist() == [[31, 1]]


def test_an_event_is_never_lost_in_silence(clinic):
    eyeless = read(clinic, [("a", "R", 0, None, 500, ""), ("a", None, 50, 100, 500, "")])
    assert list(eyeless.known) == [False, True]


def test_a_horizon_that_rests_on_one_patient_says_so(clinic):
    rows = [(str(n), "R", 0, 100 if n < 20 else None, 370 if n == 39 else 350, "") for n in range(40)]
    labels = read(clinic, rows)
    doubt, exact = labels.target.doubts(labels.targets, np.arange(40))
    assert "taken as exact for 20 patients" in exact and "last_free_label" in exact
    assert "365 days rest on few patients (20 with an event by then, and 1 followed" in doubt


@pytest.mark.parametrize("label", ["x@time:", "x@time:0", "x@time:90,soon", "x@times", "x@time:-3"])
def test_a_bad_horizon_is_refused(label):
    with pytest.raises(octjax.InputError, match=r"horizons|Horizons"):
        Task.parse(label)


def test_the_loss_is_the_likelihood_of_a_hazard_that_is_constant_in_each_interval():
    outputs = np.zeros((2, hazards.OUTPUTS), np.float32)
    outputs[:, 0], outputs[:, 2] = np.log(2), np.log(3) / hazards.INTERVAL_SCALE  # 2 a year, then 6
    targets = np.array([[0.4 * 365.25, 1], [0.4 * 365.25, 0]], np.float32)
    cumulative = 0.25 * 2 + 0.15 * 6
    losses = hazards.negative_log_likelihood(outputs, targets)
    assert np.asarray(losses) == pytest.approx([cumulative - np.log(6), cumulative], abs=1e-5)


def test_calibration_undoes_a_shift_and_a_stretch_and_risks_never_fall_with_time():
    rng = np.random.default_rng(0)
    logs = rng.normal(-1, 1, 20_000)
    event, end = 365.25 * rng.exponential(np.exp(-logs)), rng.uniform(1, 700, len(logs))
    targets = np.column_stack([np.minimum(event, end), event <= end])
    calibration = hazards.calibrate_hazards(targets, 2 * logs[:, None] + 3, (365.25,), None)
    assert calibration.risks(2 * logs[:, None] + 3)[:, 0] == pytest.approx(-np.expm1(-np.exp(logs)), abs=0.02)
    risks = calibration.risks_by(rng.normal(0, 9, (500, hazards.OUTPUTS)), np.geomspace(0.1, 9_000, 200))
    assert (np.diff(risks) >= 0).all() and risks.min() >= 0 and risks.max() <= 1

    backwards = hazards.calibrate_hazards(targets, -logs[:, None], (365.25,), None)
    assert np.ptp(backwards.risks(-logs[:, None])) == 0 and backwards.describe(False)["no_signal"]


def test_a_probe_nears_the_true_hazard_and_its_scores_follow_from_its_predictions(evaluated, clinic):
    table = pd.read_csv(evaluated.path / "predictions.csv").query("cohort == 'test'")
    scores = evaluated.results.query("cohort == 'test'").set_index("metric")["value"]
    outcome, ones = (table["days"].to_numpy(float), table["truth"].eq("event").to_numpy()), np.ones((400, 1))
    patients, risks = table["patient_id"].factorize()[0], table["risk by 183 days"].to_numpy()
    assert scores["c_index"] == pytest.approx(
        survival.c_index(*outcome, table["risk"].values, patients, ones)
    )
    assert scores["auroc@183"] == pytest.approx(survival.time_dependent_auroc(*outcome, risks, 183, ones))
    assert scores["brier@183"] == pytest.approx(survival.brier(*outcome, risks, 183, ones))
    hazard = followed(clinic).store.scans.set_index("path")["hazard"][table["path"]].to_numpy()
    assert scores["c_index"] > survival.c_index(*outcome, hazard, patients, ones)[0] - 0.02
    assert abs(table["risk by 365 days"] + np.expm1(-hazard)).mean() < 0.07


def test_the_report_draws_the_curves_and_says_that_risks_are_too_low_where_events_come_sooner(evaluated):
    page = octjax.report(evaluated, evaluated.path / "page.html").read_text("utf-8")
    assert "has a C-index of" in page and "Kaplan-Meier curves for the thirds" in page
    assert "days are too low" in page and "calibration has not carried over" in page
    assert "positive" not in page.partition("<body>")[2].partition("Methods</h2>")[0]


def test_cross_validation_by_visit_and_a_horizon_beyond_follow_up(clinic, evaluate_clinic):
    options = {"label": f"{LABEL}:365,2000", "cross_validate": 2, "unit": "visit"}
    run, said = evaluate_clinic(followed(clinic), config=ALL_LABELS, **options)
    scores = run.results.query("encoder == 'x'").set_index("metric")["value"]
    assert scores["c_index"] > 0.75 and scores["auroc@365"] > 0.8 and np.isnan(scores["brier@2000"])
    assert "Scores at 2000 days are undefined, as no scan is followed so long" in said


def test_windows_whose_risks_cross_point_to_the_time_to_the_event(clinic, evaluate_clinic):
    run, said = evaluate_clinic(followed(clinic), label=["converted@300", "converted@310"])
    table = pd.read_csv(run.path / "predictions.csv").query("saved")
    risks = table.pivot(index="path", columns="task", values="risk").dropna()
    crossed = (risks["converted@300"] > risks["converted@310"]).sum()
    assert f"For {crossed} of {len(risks)} scans" in said and f"--label {LABEL}" in said


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_a_federated_model_is_exported_validated_and_gives_a_risk_at_any_horizon(store, tmp_path, cli):
    """The sooner an eye converts, the brighter its scans."""
    eyes = store.scans.groupby(["patient_id", "eye"])
    wait = np.random.default_rng(0).integers(1, 9, eyes.ngroups)[eyes.ngroup()]
    event = pd.to_datetime(eyes["day"].transform("max") + 500 * wait, unit="D").dt.strftime("%Y-%m-%d")
    scans = store.scans.assign(conversion_date=event, follow_up_end=event)
    images = store.images // 16 + (28 * (9 - wait)).astype(np.uint8)[:, None, None, None]
    bright = replace(store, scans=scans, images=images)
    config = octjax.load_config("supervised:smoke", {"steps": 120, "optimizer.learning_rate": 0.03})
    run = octjax.federate(config, bright, tmp_path / "run", label="conversion_date@time:1500,2500")
    octjax.export(run, model := tmp_path / "model.safetensors", model=True)

    with warned("extrapolated", "9000 days"):
        risks = octjax.predict(model, bright, horizon=[30, 9_000]).filter(like="risk by")
    assert (risks.iloc[:, [2, 0, 1, 3]].diff(axis=1).dropna(axis=1) > 0).all(axis=None)
    # The outside table gives the same events as a status, with weeks from each eye's first scan.
    weeks = (eyes["day"].transform("max") - eyes["day"].transform("min") + 500 * wait) / 7
    outside = replace(bright, scans=store.scans.assign(status=2, weeks=weeks))
    outcome = {"follow_up_label": "weeks", "time_unit": "weeks"}
    validated = octjax.validate(
        model, outside, tmp_path / "validated", label="status=2@time", outcome=outcome, resamples=50
    )
    assert validated.results.set_index("metric")["value"]["c_index"] > 0.8
