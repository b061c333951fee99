"""A study with a list of ε."""

import shutil

import jax
import numpy as np
import pytest
from causes import refused
from sklearn.metrics import roc_auc_score

import octjax
from octjax.common.spreadsheets import read_csv
from octjax.runtime.devices import DataMesh

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SITES = {"federation.partition": "iid", "federation.shares": "1,1,1"}
VIT = {"start_from": "random:vit_tiny", "trainable.blocks": 1, "study.seeds": 1, "rounds": 1}


@pytest.fixture(scope="module", autouse=True)
def _one_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
        yield


def run_study(config, changes, store, folder):
    return octjax.federate(octjax.load_config(config, SITES | changes), store, folder, label="sex=F")


@pytest.fixture(scope="module")
def study(store, tmp_path_factory):
    return run_study(
        "privacy_study:smoke", {"study.epsilons": "0.5"}, store, tmp_path_factory.mktemp("study")
    )


def test_each_seed_is_a_private_run_whose_mean_is_compared_with_no_privacy(study, store):
    tested, scores = store.scans["split"].eq("test"), {}
    for name in "epsilon-0.5-seed0", "epsilon-0.5-seed1", "01-federated-seed0":
        logits = np.load(study.path / "models" / name / "test_logits.npy")
        scores[name] = roc_auc_score(store.scans["sex"][tested] == "F", logits[:, 0])
    *private, plain = scores.values()
    costs = read_csv(study.path / "privacy.csv").query("scope == 'pooled' and metric == 'auroc'")
    assert costs["versus"].tolist() == ["federated", "A alone", "B alone", "C alone"]
    assert costs["difference"].iloc[0] == pytest.approx(np.mean(private) - plain)
    guarantee = type(study)(study.path / "models/epsilon-0.5-seed1").record["guarantee"]
    assert 0.49 < guarantee["epsilon"] <= 0.5 < guarantee["epsilon_without_trust"]
    assert not (study.path / "models/01-federated-seed1").exists()
    page = (study.path / "report.html").read_text()
    assert "What privacy costs" in page and "at ε = 0.5" in page and "report have no ε" in page


@pytest.mark.slow
def test_a_finished_study_takes_other_epsilons_and_keeps_its_models(study, store, tmp_path):
    shutil.copytree(study.path, folder := tmp_path / "study")
    longer = run_study("privacy_study:smoke", {"study.epsilons": "0.5,0.1"}, store, folder)
    before, after = (x.results.query("epsilon == 0.5")["value"].to_numpy() for x in (study, longer))
    np.testing.assert_array_equal(before, after)
    assert list(longer.results["epsilon"].unique()) == [np.inf, 0.1, 0.5]
    run_study("privacy_study:smoke", {"study.epsilons": ()}, store, folder)
    assert (
        not (folder / "privacy.csv").exists() and "privacy costs" not in (folder / "report.html").read_text()
    )


@pytest.mark.slow
def test_a_study_of_a_vit_trains_the_same_block_privately(store, tmp_path):
    run = run_study("rop_study:smoke", VIT | {"study.epsilons": 8}, store, tmp_path)
    record = type(run)(tmp_path / "models/epsilon-8-seed0").record
    assert record["trainable"]["blocks"] == 1 and record["guarantee"]["epsilon"] <= 8
    assert "30 noisy steps" in (tmp_path / "report.html").read_text()
    with refused("changed-run", "privacy.delta"):
        run_study("rop_study:smoke", VIT | {"study.epsilons": 8, "privacy.delta": 1e-6}, store, tmp_path)


@pytest.mark.parametrize(
    ("config", "changes", "code", "remedy"),
    [
        ("rop_study:smoke", {"study.epsilons": 1}, "not-private", "privacy_study"),
        ("privacy_study:smoke", {"privacy.epsilon": 1}, "not-private", "study.epsilons"),
        ("privacy_study:smoke", {"study.epsilons": "1,0"}, "bad-value", "0.01"),
    ],
)
def test_a_study_that_cannot_be_private_trains_nothing(config, changes, code, remedy, store, tmp_path):
    with refused(code, remedy):
        run_study(config, changes, store, tmp_path)
    assert not any(tmp_path.iterdir())
