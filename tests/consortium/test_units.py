"""A model of an eye, trained across real sites and then tested at each."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import octjax
from octjax.inference.load import load_model

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")


def test_sites_train_a_model_of_a_unit_as_a_simulation_does_and_score_their_own_units(
    threads, hospitals, difference, tmp_path
):
    run = threads.run(octjax.load_config("supervised:smoke", {"unit": "eye"}), "sex")
    assert threads.state == "finished", threads.notes
    config = octjax.load_config("supervised:smoke", {"federation.min_patients": 2})
    simulated = octjax.federate(config, hospitals["pooled"], tmp_path / "one", label="sex", unit="eye")
    ours, theirs = (model := load_model(run)).head, load_model(simulated).head
    assert difference(run, simulated) == 0 and np.array_equal(ours.pooler.attention, theirs.pooler.attention)
    trained = hospitals["pooled"].scans.query("split == 'train'")
    assert ours.counts == theirs.counts and ours.labels == trained.groupby(["patient_id", "eye"]).ngroups
    assert ours.pooler.slices == theirs.pooler.slices and ours.pooler.slices[1] > 1

    results = threads.run(model=run.path).results.query("site == 'site0' and metric == 'auroc'").iloc[0]
    tested = (store := hospitals["site0"]).scans.query("split == 'test'")
    truth = tested.groupby(["patient_id", "eye"], sort=False)["sex"].first().eq(model.target.positive_class)
    expected = roc_auc_score(truth, model.outputs(store, tested.index.to_numpy())[:, 0])
    assert (results["value"], results["scans"]) == (pytest.approx(expected), len(tested))
