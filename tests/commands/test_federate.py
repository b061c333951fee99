import json
import shutil
import signal
import time
from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import octjax
from octjax.common.spreadsheets import read_csv
from octjax.errors import InputError, OctjaxWarning
from octjax.federation.core.simulation import Simulation
from octjax.federation.study.plan import StudyPlan
from octjax.runtime.devices import DataMesh
from octjax.training.config.reading import read_spec

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
GRADES = ["no plus", "pre-plus", "plus"]
ODD_NAME = "=<b>007/"
ON_ONE_DEVICE = """
import gc, jax
gc.disable()  # its sweeps would only slow so short a process
from octjax.__main__ import main
from octjax.commands import federate

federate.DataMesh = lambda mesh=federate.DataMesh: mesh(jax.devices()[:1])
main(arguments)
"""


@pytest.fixture(scope="module", autouse=True)
def _one_device():
    """Each device compiles for itself, and the tests of rounds compare one with four."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
        yield


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Site B has no plus case, C fewer scans than a batch, and the fourth no validation scan."""
    path = octjax.simulate("rop", tmp_path_factory.mktemp("rop") / "maps", patients=60, size=(24, 32))
    rows = pd.read_csv(path)
    rows["site"] = rows["site"].replace({"D": ODD_NAME, "E": "A", "F": "A", "G": "A"})
    rows["split"] = np.array(["train", "test", "val"])[pd.factorize(rows["patient_id"])[0] % 3]
    rows.loc[rows["site"] == "C", "split"] = "train"
    rows.loc[(rows["site"] == ODD_NAME) & (rows["split"] == "val"), "split"] = "test"
    rows.drop(rows.index[rows["site"] == "C"][3:]).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def maps(manifest):
    return octjax.prepare(manifest, manifest.parent.parent / "store", size=(24, 32))


@pytest.fixture(scope="module")
def study(maps, tmp_path_factory):
    return octjax.federate("rop_study:smoke", maps, tmp_path_factory.mktemp("study"))


def tables(run):
    return {path.name: path.read_bytes() for path in run.path.glob("*.csv")}


@pytest.mark.slow
def test_a_study_runs_on_awkward_sites_and_counts_them(study, maps):
    sites, scans = read_csv(study.path / "sites.csv").set_index("site"), maps.scans
    assert sites["positive_reference"]["A"] == (scans["reference"][scans["site"] == "A"] == "plus").sum()
    assert sites["patients"]["B"] < 5 and np.isnan(sites["positive_reference"]["B"])
    assert sites["train_scans"]["C"] == 3
    assert sites["val_scans"][ODD_NAME] == 0 and sites["chooses_by"][ODD_NAME] == "last"
    assert sites["chooses_by"]["B"] in ("abnormal_auroc", "loss")
    own = scans[scans["site"] == "A"]
    agreement = cohen_kappa_score(own["reference"], own["clinical"], labels=GRADES, weights="linear")
    assert sites["label_agreement"]["A"] == pytest.approx(agreement)
    pooled = study.results.query("scope == 'pooled'")
    assert (
        pooled["model"].nunique() == 4 + 4 and pooled["value"].notna().all() and set(pooled["seeds"]) == {2}
    )


def test_each_model_is_a_run_that_gives_its_score_against_the_reference(study, maps):
    tested, repeats = maps.scans["split"] == "test", read_csv(study.path / "repeats.csv")
    risks = octjax.predict(study.path / "models/03-federated-clinical-labels-seed1", maps)
    found = repeats.query("model == 'federated, clinical labels' and seed == 1 and scope == 'pooled'")
    truth, predicted = maps.scans["reference"][tested], risks["clinical predicted"][tested]
    logits = np.load(study.path / "models/03-federated-clinical-labels-seed1/test_logits.npy").astype(float)
    assert (np.array(GRADES)[logits.argmax(axis=1)] == predicted).all()
    expected = [
        roc_auc_score(truth == "plus", np.exp(logits[:, 2]) / np.exp(logits).sum(axis=1)),
        cohen_kappa_score(truth, predicted, labels=GRADES, weights="linear"),
    ]
    assert found["value"].tolist() == pytest.approx(expected)


def test_every_model_has_equal_epochs_of_its_own_scans_and_labels(study, maps):
    learnt, digests = maps.scans[maps.scans["split"] != "test"], set()
    for run in map(type(study), study.path.glob("models/*-seed0")):
        sites, seen = run.record["sites_scans_steps"], pd.read_parquet(run.path / "trained_on.parquet")
        assert run.record["rounds"] * run.record["federation"]["local_epochs"] == 2
        assert run.step == sum(2 * -(-scans // 8) for _, scans, _ in sites)
        own = learnt[learnt["site"] == sites[0][0]] if "alone" in run.path.name else learnt
        assert set(seen["patient_id"]) == set(own["patient_id"])
        assert run.record["task"]["label"] == ("reference" if "reference" in run.path.name else "clinical")
        digests.add(run.record["labels_digest"])
    assert len(digests) >= 2 + 4


def test_the_report_has_every_part_and_names_no_patient(study, maps, tmp_path):
    page = octjax.report(study, tmp_path / "again.html").read_text()
    assert page == (study.path / "report.html").read_text()
    assert page.count("<figure>") == 6 and "scans are simulated" in page and "Tukey" in page
    assert "<image" in (study.path / "figures-with-scans" / "01-sample-maps.svg").read_text()
    assert "=&lt;b&gt;007/ alone" in page and ODD_NAME not in page and str(maps.path.parent) not in page
    assert not any(patient in page for patient in maps.scans["patient_id"].unique())
    assert f"\r\n'{ODD_NAME}," in (study.path / "sites.csv").read_bytes().decode()


@pytest.mark.slow
def test_a_study_killed_and_resumed_on_a_shuffled_manifest_has_the_same_results(
    study, manifest, tmp_path, start_process
):
    pd.read_csv(manifest).sample(frac=1, random_state=0).to_csv(manifest.with_name("b.csv"), index=False)
    store, run = octjax.prepare(manifest.with_name("b.csv"), tmp_path / "store", (24, 32)), tmp_path / "run"
    process = start_process(
        ON_ONE_DEVICE, ["federate", "--config=rop_study:smoke", "--data", store.path, "--workdir", run]
    )
    while process.is_alive() and not any(run.glob("models/02-*/checkpoints/*[0-9]")):
        time.sleep(0.005)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (run / "results.csv").exists()
    assert tables(octjax.federate("rop_study:smoke", store, run)) == tables(study)


def test_a_finished_study_takes_another_margin_but_no_other_training(study, maps, cli, tmp_path):
    shutil.copytree(study.path, tmp_path / "a")
    command = f"federate --config rop_study:smoke --data {maps.path} --workdir {tmp_path}/a"
    outcome = cli(f"{command} --config.study.margin=0.2")
    assert outcome.code == 0 and "(simulated scans)" in outcome.out and "seed 0" not in outcome.err
    assert "within ±0.2" in (tmp_path / "a/report.html").read_text()
    assert "config.rounds: 2 → 3" in cli(f"{command} --config.rounds=3").err
    relabelled = replace(maps, scans=maps.scans.assign(clinical=maps.scans["reference"]))
    with pytest.raises(InputError, match="clinical_digest"):
        octjax.federate("rop_study:smoke", relabelled, tmp_path / "a")


def test_a_study_runs_on_any_label_with_made_up_sites(store, tmp_path):
    overrides = {"federation.partition": "iid", "federation.shares": "2,1", "study.seeds": 1}
    with warned("no-order"):
        run = octjax.federate(
            octjax.load_config("rop_study:smoke", overrides), store, tmp_path, label="stage"
        )
    assert list(run.results["model"].unique()) == ["federated", "central", "A alone", "B alone"]
    page = (tmp_path / "report.html").read_text()
    assert "sites are made up" in page and "vessel" not in page and "need two seeds" in page


@pytest.mark.parametrize("method", ["byol_me", "tc"])
def test_a_pretraining_run_resumes_exactly_and_is_an_encoder(method, store, tmp_path, monkeypatch):
    algorithm = {"byol_me": "fedbn", "tc": "fedadam"}[method]
    overrides = {
        "federation.algorithm": algorithm,
        "federation.keep_optimizer": method == "tc",
        "batch_size": 2,
    }
    overrides |= {
        "rounds": 3,
        "checkpoint_every": 100,
        "federation.fraction": 0.7,
        "federation.local_steps": 2,
    }
    config, take_round = octjax.load_config(f"{method}:smoke", overrides), Simulation.round
    whole = octjax.federate(config, store, tmp_path / "whole")

    def interrupted(self, state, hooks):
        if state.round == 2:
            signal.raise_signal(signal.SIGTERM)
        return take_round(self, state, hooks)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Simulation, "round", interrupted)
        octjax.federate(config, store, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["8"]
    run = octjax.federate(config, store, tmp_path / "run")
    assert (run.path / run.ENCODER).read_bytes() == (whole.path / run.ENCODER).read_bytes()
    assert run.metrics["loss"].equals(whole.metrics["loss"]) and run.metrics["step"].tolist() == [4, 8, 12]
    encoder = octjax.load_encoder(run)
    assert np.isfinite(encoder.embed(store.images[:2])).all() and bool(encoder.forecaster) == (method == "tc")
    assert f"by {algorithm} over 3 sites" in octjax.report(run, tmp_path / "a.html").read_text()


def test_a_users_objective_federates_and_is_validated(store, tmp_path):
    class Agree(octjax.Objective):
        def heads(self, encoder, rule):
            return {"projector": nn.Dense(4)}

        def loss(self, net, batch):
            return octjax.losses.vicreg(*(net.projector(net.encoder(view)) for view in batch.views)), {}

    config = octjax.load_config("simclr:smoke", {"federation.send": "best", "federation.min_patients": 1})
    metrics = octjax.federate(config, store, tmp_path, objective=Agree()).metrics
    assert metrics[["validation_score", "site/A/validation_score"]].lt(0).all(axis=None)
    # The encoder, the head's 8 × 4 + 4, and the statistics, as float32: to three sites and back.
    numbers = sum(leaf.size for leaf in jax.tree.leaves(octjax.load_encoder(tmp_path).variables)) + 36
    assert metrics["bytes_sent"].tolist() == [numbers * 4 * 3 * 2 * rounds for rounds in (1, 2)]


def test_a_federated_regressor_is_a_row_of_a_comparison(store, tmp_path):
    config = octjax.load_config("supervised:smoke", {"federation.min_patients": 1})
    run = octjax.federate(config, store, tmp_path / "run", label="age")
    errors = abs(octjax.predict(run, store)["age predicted"] - store.scans["age"]).groupby(
        store.scans["split"]
    )
    assert run.metrics["validation_mae"].iloc[-1] == pytest.approx(errors.mean()["val"], rel=1e-5)
    compared = octjax.evaluate(
        "label_efficiency:smoke", store, tmp_path / "b", label="age", trained={"a": run}
    )
    assert compared.results["value"][0] == pytest.approx(errors.mean()["test"], rel=1e-5)
    assert json.loads((compared.path / "summary.json").read_text())["encoders"][0]["overlap"] == "checked"


def test_grades_order_two_classes_too_and_misspelt_ones_are_warned_of(store):
    def classes(grades):
        config = octjax.load_config("rop_study:smoke", {"study.grades": grades})
        plan = StudyPlan.make(read_spec(config, "federate"), store, ["sex"], DataMesh())
        return plan.reference.labels.target.class_names

    assert classes("M,F") == ("M", "F")
    with pytest.warns(OctjaxWarning, match="grades lacks F.*last class is M"):
        assert classes("M,f") == ("F", "M")


def test_sites_that_are_empty_or_cannot_validate_are_warned_of(store, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.train.fit", lambda *_, **__: None)
    flags = "partition=iid", "shares=1,1e-6,1", "result=best"
    command = f"federate --config tc:smoke --config.batch_size=6 --data {store.path} --workdir {tmp_path}"
    err = cli(" --config.federation.".join([command, *flags])).err
    assert "Only 2 of the 3 made-up sites" in err
    assert "Validation leaves out A, C" in err and "The result is the last round" in err


def test_tc_names_every_site_with_too_few_patients(store, tmp_path):
    scans = store.scans.assign(site=store.scans["site"].mask(store.scans["patient_id"].str[-1] > "1", "big"))
    with pytest.raises(InputError, match=r"(?s)Site A: .*Site B: .*federation\.sites=big\.") as error:
        octjax.federate(octjax.load_config("tc:smoke"), replace(store, scans=scans), tmp_path / "run")
    assert "Site big" not in str(error.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config simclr:smoke --config.federation.algorithm=fedsgd", "one of 'fedavg', 'fedprox'"),
        ("--config simclr:smoke --config.federation.fraction=0", "above 0 and up to 1"),
        ("--config simclr:smoke --config.federation.sites=A,Z", "names 'Z', but the sites are A, B, C"),
        ("--config simclr:smoke --config.federation.partition=dirichlet", "skew_label"),
        ("--config simclr:smoke --config.steps=0", "at least 1"),
        ("--config simclr:smoke --label sex", "takes no --label"),
        ("--config supervised:smoke", "--label COLUMN"),
        ("--config label_efficiency:smoke", "for `octjax evaluate`"),
        ("--config rop_study:smoke", "--label REFERENCE CLINICAL"),
        ("--config rop_study:smoke --label sex sex=F", "only a column's name"),
        ("--config rop_study:smoke --label sex --config.label_count=20", "all labels"),
        ("--config rop_study:smoke --label age", "is a measurement"),
        ("--config rop_study:smoke --label stage sex", "column \"sex\": no scan is 'early'"),
        ("--config rop_study:smoke --label sex --config.federation.local_steps=5", "equal epochs"),
    ],
)
def test_bad_input_is_explained_before_anything_is_written(arguments, message, store, cli, tmp_path):
    outcome = cli(f"federate --data {store.path} --workdir {tmp_path}/run {arguments}")
    assert outcome.code == 2 and message in outcome.err and not (tmp_path / "run").exists()


def test_scans_without_a_site_and_test_patients_in_training_are_refused(store, maps, tmp_path):
    with refused("no-site", "partition=iid"):
        octjax.federate("simclr:smoke", replace(store, scans=store.scans.assign(site=None)), tmp_path)
    with refused("leakage", "1 of the test patients"):
        octjax.federate("rop_study:smoke", replace(maps, scans=maps.scans.assign(patient_id="one")), tmp_path)
    with refused("wrong-command", "for `octjax federate`"):
        octjax.train("rop_study:smoke", maps, tmp_path)
