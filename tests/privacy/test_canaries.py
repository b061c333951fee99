"""Private runs of a ViT's last block, audited with canary patients."""

import shutil
from dataclasses import replace

import canaries
import jax
import pytest
from causes import refused

import octjax
from octjax.commands.train import simulate_sites

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SIGNIFICANCE = 0.01
"""The audit's bound is loose, so a sound run fails far more rarely than this."""


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return canaries.canary_task(canaries.canary_store(tmp_path_factory.mktemp("canaries"), 120), "last block")


def test_the_audit_finds_no_more_than_the_claim_and_a_resumed_run_spends_no_more(task, tmp_path):
    found = canaries.audit(task, tmp_path, 1.0, noise=1, significance=SIGNIFICANCE)
    assert found["found"] <= found["claimed"] <= 1 and found["auroc"] < 0.85

    digest = octjax.load_encoder(tmp_path).digest
    for folder in (tmp_path / "checkpoints").iterdir():
        shutil.rmtree(folder)
    simulate_sites(task, canaries.one_device(), tmp_path, {})
    assert octjax.load_encoder(tmp_path).digest == digest != task.initial.encoder.digest
    with refused("changed-run", "guarantee"):
        simulate_sites(replace(task, spec=task.spec.updated(rounds=3)), canaries.one_device(), tmp_path, {})


def test_the_audit_catches_a_run_without_its_noise(task, tmp_path):
    found = canaries.audit(task, tmp_path, 1.0, noise=0, significance=SIGNIFICANCE)
    assert found["found"] > found["claimed"] and found["auroc"] > 0.99


@pytest.mark.slow
def test_train_changes_only_the_adapted_kernels_and_not_by_its_seed(store, tmp_path):
    changes = {"start_from": "random:vit_tiny", "trainable.lora_rank": 2, "privacy.epsilon": 3}
    config = octjax.load_config("supervised:smoke", changes | {"privacy.sampling_rate": 0.5})
    runs = [octjax.train(config, store, tmp_path / name, label="sex") for name in "ab"]
    assert 2.97 < runs[0].record["guarantee"]["epsilon"] <= 3
    first, second = (jax.tree.leaves_with_path(octjax.load_encoder(run).variables) for run in runs)
    differing = {path[-1].key for (path, x), (_, y) in zip(first, second, strict=True) if (x != y).any()}
    assert differing == {"kernel"}
