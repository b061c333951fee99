"""Private jobs at real sites: what they send, and what their ledgers and rules allow."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from causes import refused
from starts import small_start

import octjax
from octjax.federation.network import organiser
from octjax.inference.load import load_model
from octjax.privacy import randomness
from octjax.privacy.budget import Budget
from octjax.privacy.ledger import Ledger

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
LABEL = "sex=F:M"


def head(changes=None):
    return octjax.load_config(
        "private_head:smoke", {"rounds": 2, "start_from": small_start()} | (changes or {})
    )


def sent(threads):
    return list(map(json.loads, (threads.folder / "site1" / "sent.jsonl").read_text("utf-8").splitlines()))


def test_a_private_job_sends_only_noisy_sums_and_is_charged_once(threads, hospitals, tmp_path, monkeypatch):
    threads.run(
        head({"privacy.public_data": str(hospitals["site0"].path), "privacy.components": 4}), LABEL, quorum=3
    )
    assert threads.state == "refused" and "site0" in threads.notes and "public scans" in threads.notes

    manifest = octjax.simulate("oct", tmp_path / "scans", patients=3, size=(32, 40), seed=1)
    store = octjax.prepare(manifest, tmp_path / "public", (32, 40))
    threads.allow("site1", max_epsilon=1.2)
    config = head({"privacy.public_data": str(store.path), "privacy.components": 4})
    run = threads.run(config, LABEL, quorum=3)
    assert threads.state == "finished", threads.notes
    assert (
        str(store.path)
        not in (threads.folder / "site1" / "jobs" / run.path.parent.name / "job.json").read_text()
    )
    lines = {line["answers"]: line["content"] for line in sent(threads)}
    assert lines.keys() - {"keys", "shares", "confirm", "unmask", "accept"} == {
        "survey",
        "describe",
        "sums",
        "noisy",
    }
    assert not lines["survey"]["classes"] and not np.any(lines["sums"]["summand"]["total"])
    assert [lines["describe"][name] for name in ("train_scans", "train_patients", "epoch_size")] == [1, 0, 1]
    guarantee, before = load_model(run).head.privacy, load_model(run).fingerprint

    # A coordinator that has lost everything asks for every sum again, and gets the same ones.
    monkeypatch.setattr(randomness, "normal", None)
    shutil.rmtree(run.path)
    assert load_model(threads.run(config, LABEL, quorum=3)).fingerprint == before
    ledger = Ledger(threads.folder / "site1")
    assert ledger.epsilon(trusting=True) == pytest.approx(guarantee["epsilon"], rel=1e-3)
    assert ledger.epsilon(trusting=False) == pytest.approx(guarantee["epsilon_without_trust"], rel=1e-3)

    count = len(sent(threads))
    threads.run(config, LABEL, quorum=3, title="second")
    assert threads.state == "refused" and "ε = 1.47" in threads.notes
    threads.run("supervised:smoke", LABEL)
    assert threads.state == "refused" and "only private jobs" in threads.notes
    assert all("refused" in line["content"] for line in sent(threads)[count:])


def test_a_site_that_trusts_no_other_counts_only_its_own_noise(threads):
    threads.allow("site1", max_epsilon=1.2, other_sites="untrusted")
    threads.run(head(), LABEL, quorum=3)
    assert threads.state == "refused" and "ε = 1.84" in threads.notes


def test_the_ledger_charges_no_sum_twice_and_survives_a_restart(tmp_path):
    budget = Budget.divide(1, 1e-5, {}, 1.0, 4, 1)
    (ledger := Ledger(tmp_path)).begin("job", "title", budget)
    ledger.begin("other", "title", None)
    assert ledger.epsilon(True) == 0 and ledger.charge("job", budget, "gradient", 0)
    assert not Ledger(tmp_path).charge("job", budget, "gradient", 0)
    assert not ledger.charge("job", Budget.divide(2, 1e-5, {}, 1.0, 4, 1), "gradient", 1)
    assert str(Ledger(tmp_path)).startswith("ε = 0.469 in 1 private job") and "1 other job" in str(ledger)
    ledger.path.write_text("{")
    with refused("damaged-kit"):
        Ledger(tmp_path)


def test_a_job_that_could_not_keep_its_epsilon_is_refused_before_it_is_handed_in(tmp_path):
    job = replace(organiser.training_job(list("ABC"), tmp_path, head(), LABEL), quorum=3).check()
    for changes, remedy in [
        ({"label": "sex"}, "POSITIVE:NEGATIVE"),
        ({"quorum": 2}, "--quorum"),
        ({"lineage": {16 * "a": ["B"]}}, "public encoder"),
        ({"config": job.config | {"privacy": {"epsilon": None}}}, "epsilon"),
    ]:
        with refused("not-private", remedy):
            replace(job, **changes).check()
