"""A coordinator and its sites as threads, with no network between them. `test_processes.py` adds FLARE."""

import json
import threading
import warnings
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from flax.serialization import msgpack_restore, msgpack_serialize

import octjax
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.client import Client
from octjax.federation.core.messages import Refusal, to_bytes
from octjax.federation.network import coordinator, hub, organiser
from octjax.federation.network.agreement import agree
from octjax.federation.network.hub import Link
from octjax.federation.network.kits import ORGANISER
from octjax.federation.network.rules import Rules
from octjax.federation.network.site_jobs import SiteJob, survey
from octjax.inference.load import load_model
from octjax.storage.migrations.job import upgrade_agreement
from octjax.storage.roles import label_columns
from octjax.storage.run import Run
from octjax.storage.task import Task
from octjax.training.objectives.segmentation import Segmenting
from octjax.training.tasks.base import Terms

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SITES, PLAIN = ("site0", "site1", "site2"), {"federation.secure_aggregation": False}


@pytest.mark.parametrize(
    ("label", "fewest", "changes"),
    [
        ("sex", 2, {"federation.algorithm": "fedbn", "federation.send": "best", "federation.result": "best"}),
        ("stage=healthy,early", None, {}),
    ],
)
def test_a_simulation_and_a_consortium_give_the_same_weights_calibration_and_threshold(
    threads, hospitals, difference, tmp_path, label, fewest, changes
):
    """Without a minimum, both have their default."""
    for site in SITES:
        threads.allow(site, min_patients=fewest or Rules().min_patients)
    run = threads.run(octjax.load_config("supervised:smoke", changes), label, allow_missing_classes=True)
    assert threads.state == "finished", threads.notes
    config = octjax.load_config("supervised:smoke", changes | {"federation.min_patients": fewest})
    simulated = octjax.federate(config, hospitals["pooled"], tmp_path / "one", label=label)
    ours, theirs = load_model(run).head, load_model(simulated).head
    assert difference(run, simulated) == 0 and np.array_equal(ours.probe.weights, theirs.probe.weights)
    assert (
        asdict(ours.calibration) == asdict(theirs.calibration)
        and "not calibrated" not in ours.calibration.caution
    )
    checks = load_model(run).check, load_model(simulated).check
    if fewest:
        np.testing.assert_equal(*map(asdict, checks))
    else:  # A site's ten patients are too few to tell of.
        assert checks == (None, None)
    assert (ours.validation, ours.counts) == (theirs.validation, theirs.counts)
    own = list(run.metrics.filter(regex="^site/.*/(loss|validation_)"))  # which masks hide
    assert own and run.metrics[own].isna().all(axis=None) and run.metrics["loss"].iloc[-1] > 0
    logs = (one.metrics.drop(columns=["images_per_second", *own]) for one in (run, simulated))
    pd.testing.assert_frame_equal(*logs)


def test_nothing_reaches_a_transport_except_through_the_aggregator(threads, hospitals, tmp_path, monkeypatch):
    released, carried = {}, []

    def recording(name, method):
        def record(*arguments, **keywords):
            released[to_bytes(reply := method(*arguments, **keywords))] = name
            return reply

        return staticmethod(record) if name == "refusal" else record

    replying = {"acceptance", "survey", "description", "sums", "update", "validation", "scores", "refusal"}
    replying |= {"mask_step"}
    for name in replying:
        monkeypatch.setattr(Aggregator, name, recording(name, getattr(Aggregator, name)))

    def tapped(self, site, name, content, plain=hub.Hub._reply):
        carried.append(content)
        plain(self, site, name, content)

    monkeypatch.setattr(hub.Hub, "_reply", tapped)
    threads.run(model=threads.run("supervised:smoke", "sex").path)
    threads.run("supervised:smoke", "hour")
    assert {released.get(content) for content in carried} == replying

    def answering(method):
        return lambda *arguments: carried.append(to_bytes(reply := method(*arguments))) or reply

    carried.clear()
    for name in "answer", "fit":  # which are all that the transport in this process calls
        monkeypatch.setattr(Client, name, answering(getattr(Client, name)))
    octjax.federate("supervised:smoke", hospitals["pooled"], tmp_path / "one", label="sex")
    assert {released.get(content) for content in carried} == {
        "description",
        "update",
        "validation",
        "sums",
        "acceptance",
    }


def test_a_site_sends_the_spreads_of_its_bins_only_for_the_calibration(threads):
    threads.run(octjax.load_config("supervised:smoke", {"rounds": 3}), "sex")
    sent = map(json.loads, (threads.folder / "site0" / "sent.jsonl").read_text("utf-8").splitlines())
    parts = [line["content"]["summand"] for line in sent if line["answers"] == "evaluate"]
    assert [(bool(x["cells"]), bool(x["spreads"])) for x in parts] == [
        (True, False),
        (True, False),
        (True, True),
    ]


def test_simulated_sites_that_are_too_small_to_calibrate_say_so(hospitals, tmp_path):
    config = octjax.load_config("supervised:smoke", {"federation.min_patients": 8})
    with warned("not-calibrated", "config.federation.min_patients"):
        run = octjax.federate(config, hospitals["pooled"], tmp_path, label="sex")
    with warned("model-caution", "not calibrated"):
        octjax.predict(run, hospitals["site0"])


@pytest.mark.parametrize(("name", "label"), [("layer_surfaces", ""), ("supervised", "age")])
def test_simulated_sites_that_all_withhold_their_sums_name_the_rule(hospitals, tmp_path, name, label):
    config = octjax.load_config(f"{name}:smoke", {"federation.min_patients": 20})
    with pytest.raises(octjax.InputError, match=r"At no site.*lower config\.federation\.min_patients"):
        octjax.federate(config, hospitals["pooled"], tmp_path, label=label)


def test_a_measurement_is_learnt_as_in_simulation_and_evaluate_accepts_the_run(
    threads, hospitals, difference, tmp_path
):
    changes = {
        "federation.keep_optimizer": True,
        "federation.algorithm": "fedadam",
        "federation.result": "best",
    }
    config = octjax.load_config("supervised:smoke", changes)
    run, simulated = (
        threads.run(config, "age"),
        octjax.federate(config, hospitals["pooled"], tmp_path / "one", label="age"),
    )
    assert threads.state == "finished" and difference(run, simulated) < 1e-5
    ours, theirs = load_model(run), load_model(simulated)
    assert ours.head.probe.bias == pytest.approx(theirs.head.probe.bias, rel=1e-5)
    assert ours.head.validation == pytest.approx(theirs.head.validation, rel=1e-5)
    assert ours.head.counts == theirs.head.counts and pd.read_parquet(run.path / Run.TRAINED_ON).empty

    with pytest.warns(octjax.errors.OctjaxWarning, match="overlap can be checked only at the sites"):
        tested = octjax.evaluate(
            "label_efficiency:smoke",
            hospitals["site0"],
            tmp_path / "tested",
            trained={"ours": run},
            label="age",
        )
    assert "checked only at the sites" in (tested.path / Run.REPORT).read_text("utf-8")


def test_adapting_with_a_readout_equals_the_simulation(threads, tc_run, hospitals, difference, tmp_path):
    changes = {"start_from": str(tc_run.path), "rounds": 1, "readout.features": 2}
    run = threads.run(config := octjax.load_config("adapt:smoke", changes))
    config.federation.min_patients = 2
    simulated = octjax.federate(config, hospitals["pooled"], tmp_path / "one")
    assert threads.state == "finished", threads.notes
    assert octjax.load_encoder(run).readout and difference(run, simulated) == 0

    # Each site has 10 patients, and two features need 17.
    for site in SITES:
        threads.allow(site, min_patients=5, secure_aggregation="optional")
    config.federation.min_patients, config.readout.scans = None, 100  # It then embeds more.
    assert octjax.load_encoder(threads.run(config, title="together")).readout
    config.federation.secure_aggregation = False
    assert not octjax.load_encoder(threads.run(config)).readout
    assert "they must be of 17 patients at a site" in threads.notes


def test_each_site_tests_a_model_on_its_own_patients_and_refuses_those_trained_on(threads, hospitals):
    run = threads.run("supervised:smoke", "sex")
    assert "only fetched again" not in threads.notes
    assert threads.run("supervised:smoke", "sex") == run and "only fetched again" in threads.notes
    results = threads.run(model=run.path).results.query("metric == 'auroc'").set_index("site")
    predicted = octjax.predict(run, store := hospitals["site1"])[tested := store.scans["split"].eq("test")]
    risks, male = predicted["sex risk"].to_numpy(), store.scans["sex"][tested].eq("M").to_numpy()
    if load_model(run).head.calibration.slope:
        assert results["value"]["site1"] == pytest.approx((risks[male, None] > risks[~male]).mean())
    assert results["scans"]["site1"] == tested.sum() and results["overlap"]["site1"] == "none found"
    assert len({organiser.scoring_job(SITES, threads.folder, run.path).name for _ in range(8)}) == 1

    (threads.folder / "site2" / "jobs" / run.path.parent.name / Run.TRAINED_ON).unlink()
    overlaps = threads.run(model=run.path).results.groupby("site")["overlap"].first()
    assert list(overlaps[["site1", "site2"]]) == ["none found", "could not be checked"]

    threads.allow("site0", min_patients=3)
    threads.run(model=run.path)
    assert "site0 is left out of the test: one of the two classes has fewer than 3" in threads.notes
    threads.allow("site0", min_patients=2)

    # The site now calls all its patients test patients.
    manifest = pd.read_csv(store.path.with_suffix(".csv")).assign(split="test")
    manifest.to_csv(again := store.path.with_name("again.csv"), index=False)
    threads.allow("site1", store=str(octjax.prepare(again, threads.folder / "again", size=(32, 40)).path))
    assert "site1" not in set(threads.run(model=run.path).results["site"])
    assert "Site site1 is left out of the test: some of its test patients were trained on" in threads.notes
    assert "zqxmarker" not in (threads.folder / "site1" / "sent.jsonl").read_text("utf-8")


@pytest.mark.parametrize(
    ("rules", "label", "words"),
    [
        ({}, "hour", "Site site0 cannot take part: it does not allow the label 'hour'"),
        ({"labels": ["conversion_date"]}, "conversion_date@time", "does not allow the label 'follow_up_end'"),
        (
            {"jobs": ["test"]},
            "sex",
            "Site site1 cannot take part: it does not allow jobs of the kind supervised",
        ),
        (
            {"rename_class": {"late": "Late"}},
            "stage=late",
            "Site site1 lacks the class 'late', but has 'Late'",
        ),
        ({"rename_class": {"F": "woman"}}, "sex", "Site site0 lacks the class 'woman', and has F, M"),
        ({"min_patients": 11}, "age", "it has fewer than 11 patients to train on"),
    ],
)
def test_a_job_that_breaks_a_sites_rules_or_spelling_is_refused_by_name(threads, rules, label, words):
    threads.allow("site1", **rules)
    assert not threads.run("supervised:smoke", label).has_results()
    assert threads.state == "refused" and words in threads.notes


def test_the_organiser_is_warned_whatever_another_thread_does_to_the_filters(threads, monkeypatch):
    """Two libraries' `catch_warnings`, ended out of turn in two threads, leave such a filter behind."""

    def silencing(*_):
        warnings.simplefilter("ignore")
        raise Refusal("it is busy")

    monkeypatch.setattr(SiteJob, "answer", silencing)
    monkeypatch.setattr(organiser.Job, "model", lambda *_: None)
    job = organiser.Job("test", list(SITES))
    threads.link.ask("submit", content=job.to_bytes())
    assert coordinator.run_job(threads.hub, threads.hub.folder / job.name) == "failed"
    notes = [text for level, text, code in threads.hub.progress["notes"] if level == "warning" and code]
    assert "Site site1 is left out of the test: it is busy." in notes


def test_layers_need_their_own_permission_whatever_the_label(threads):
    threads.run(octjax.load_config("supervised:smoke", {"task.kind": "layers", "task.label": "sex"}))
    assert threads.state == "refused" and "does not allow the label 'layers'" in threads.notes


def test_the_vessel_unet_needs_permission_for_masks(threads):
    threads.run("vessel_unet:smoke")
    assert threads.state == "refused" and "does not allow the label 'masks'" in threads.notes


def test_a_released_agreement_on_vessels_has_the_batch_that_the_task_now_takes():
    terms = {"size": [32, 32], "channels": 1, "preparation": "{}", "surfaces": 0, "simulated": False}
    plan = {"description": {"fields": {}}, "gaps": [], "validates": True, "train_patients": 10}
    plan["batch"] = {"images": ["uint8", 8, 1, 32, 32, 1], "masks": ["uint8", 8, 1, 32, 32]}
    upgraded = upgrade_agreement({"terms": json.dumps(terms), "plans": {"A": plan}})
    assert set(upgraded["sites"]["A"]["batch"]) == set(Segmenting.arrays)


def test_a_job_sees_only_what_is_allowed(hospitals, tmp_path, monkeypatch):
    store = hospitals["site0"]
    store = replace(store, scans=store.scans.assign(mask_path="mask.png"), masks=store.images[..., 0])
    monkeypatch.setattr("octjax.federation.network.rules.open_store", lambda _: store)
    seen = Rules("store", ["sex"]).open_store(tmp_path)
    assert label_columns(seen.scans) == ["simulated", "sex"] and seen.masks is None and seen.layers is None
    assert not {"mask_path", "layers_path"} & set(seen.scans) and seen.fingerprint == store.fingerprint
    seen = Rules("store", ["masks"]).open_store(tmp_path)
    assert seen.masks is store.masks and "mask_path" in seen.scans and seen.layers is None


def test_a_site_names_no_value_that_few_patients_share(hospitals):
    store = hospitals["site0"]
    number = store.scans["patient_id"].factorize()[0]
    scans = store.scans.assign(bmi=np.where(number < 2, 20.5 + number, number % 2), ill=number % 2 == 0)

    def agreed(label):
        offer = survey(replace(store, scans=scans), Terms.of(store), task := Task.parse(label), Aggregator(5))
        return offer, agree({"north": offer}, task, allow_missing=False).label

    words = "Site north has scans in classes with too few patients"
    with pytest.warns(octjax.errors.OctjaxWarning, match=words):
        offer, task = agreed("bmi=1")
    assert offer.classes == ("0", "1") and task.negative == ("0",)
    assert agreed("ill")[1].positive == ("True",)


def test_a_rename_touches_one_column(hospitals, tmp_path, monkeypatch):
    store = hospitals["site0"]
    store = replace(store, scans=store.scans.assign(grade=store.scans["sex"]))
    monkeypatch.setattr("octjax.federation.network.rules.open_store", lambda _: store)
    with refused("bad-option", "--rename-class sex:F=woman"):
        Rules("store", ["sex", "grade"], rename_class={"F": "woman"}).open_store(tmp_path)
    scans = Rules("store", ["sex", "grade"], rename_class={"sex:F": "woman"}).open_store(tmp_path).scans
    assert set(scans["sex"]) == {"woman", "M"} and set(scans["grade"]) == {"F", "M"}


def test_the_final_calibration_waits_for_a_quorum_and_sites_see_a_changed_job(threads, monkeypatch):
    config = octjax.load_config("supervised:smoke", {"rounds": 1})
    with monkeypatch.context() as patch:
        patch.setattr(Client, "evaluate", lambda *_, **__: 1 / 0)
        threads.run(config, "sex")
    assert threads.state == "failed" and "Only 0 of 3 sites took part in calibration" in threads.notes
    run = threads.run(config, "sex", timeout=77.0)
    assert threads.state == "finished" and load_model(run).head.counts["validation_scans"]
    text = (threads.folder / "site0" / "jobs" / run.path.parent.name / "job.json").read_text()
    assert json.loads(text)["timeout"] == 77


def test_stores_of_different_sizes_are_named(threads, hospitals):
    other = octjax.prepare(
        hospitals["site2"].path.with_suffix(".csv"), threads.folder / "small", size=(16, 20)
    )
    threads.allow("site2", store=str(other.path))
    threads.run("simclr_me:smoke")
    assert "site1 has [32, 40]; site2 has [16, 20]" in threads.notes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"code": "print(1)"}, "and nothing else"),
        ({"config": {"start_from": "/etc/weights"}}, "cannot set start_from"),
        ({"config": {"start_from": "hf:owner/name"}}, "cannot set start_from"),
        ({"config": {"method": "os.system"}}, "os.system"),
        ({"config": {"executor": "my.Class"}}, "executor"),
        ({"lineage": {"../..": []}}, "lineage"),
    ],
)
def test_a_job_that_names_code_or_a_file_is_refused(threads, change, words):
    parts = msgpack_restore(organiser.training_job(SITES, threads.folder, "simclr_me:smoke").to_bytes())
    values = json.loads(parts["json"])
    values |= change | {"config": values["config"] | change.get("config", {})}
    with pytest.raises(Refusal, match=words):
        threads.link.ask("submit", content=msgpack_serialize(parts | {"json": json.dumps(values)}))
    assert threads.link.ask("status")["state"] == "idle"


def test_only_the_organiser_hands_in_jobs_and_only_sites_get_orders(threads):
    for sender, verb in ("site0", "stop"), ("site0", "results"), (ORGANISER, "next"), ("stranger", "reply"):
        with pytest.raises(Refusal, match="does not allow"):
            Link(partial(threads.hub.answer, sender)).ask(verb)


def test_bad_updates_never_reach_the_model_and_a_run_below_its_quorum_resumes(
    threads, difference, monkeypatch
):
    """Each round, site2 sends another kind of bad update, so the run must equal one that it never joins."""
    spoilers = [
        lambda x: {name: one[..., :1] for name, one in x.items()},
        lambda x: None,
        lambda x: x | {"more": np.zeros(2**23, np.uint32)},
        lambda x: {name: np.asarray(one, float) for name, one in x.items()},
    ]
    fit, failing = SiteJob.fit, {"site1": 2}

    def spoilt(self, message, on_step):
        if failing.get(self.client.name) == message.config.round:
            raise OSError("zqxmarker")
        reply = fit(self, message, on_step)
        if self.client.name == "site2":
            reply = reply._replace(summand=spoilers[message.config.round](reply.summand))
        return reply

    monkeypatch.setattr(SiteJob, "fit", spoilt)
    threads.allow_unmasked()
    config = octjax.load_config("supervised:smoke", {"rounds": 4, "federation.local_steps": 2} | PLAIN)
    run, notes = threads.run(config, "sex"), threads.notes
    assert (
        threads.state == "failed" and "Only 1 of 3 sites took part in round 3, and the quorum is 2" in notes
    )
    assert "site2 is left out of round 1: its update does not have the model's shape" in notes
    assert "site2 is left out of round 2: its training was not finite" in notes
    assert "site2 is left out of round 3: it sent" in notes and "bytes, and at most" in notes
    assert "site1 is left out of round 3: it failed to fit, and its own terminal says why" in notes
    failing.clear()
    assert threads.run(config, "sex") == run and list(run.metrics["site/site2/left_out"]) == [1] * 4
    config.federation.sites = SITES[:2]
    assert difference(run, threads.run(config, "sex")) < 1e-5  # Its shares are rounded otherwise.


def test_a_round_that_is_not_finite_at_one_of_three_masked_sites_changes_nothing(threads, monkeypatch):
    fit, seen = SiteJob.fit, {}

    def spoilt(self, message, on_step):
        seen[message.config.round] = message.weights.params["head"]["kernel"], message.config.rounds_used
        reply = fit(self, message, on_step)
        return reply._replace(summand=None) if (self.name, message.config.round) == ("site2", 1) else reply

    monkeypatch.setattr(SiteJob, "fit", spoilt)
    threads.run(octjax.load_config("supervised:smoke", {"rounds": 3}), "sex")
    assert threads.state == "finished" and "in round 2 to unmask it" in threads.notes
    np.testing.assert_equal(seen[2], seen[1])


def test_three_sites_unmask_nothing_without_one_and_begin_a_round_again_for_one_that_restarted(
    threads, difference, monkeypatch
):
    config = octjax.load_config("supervised:smoke", {"rounds": 2})
    fit, failures = SiteJob.fit, [1, 1, 1]

    def restarting(self, request, on_step):
        if (self.name, request.config.round) == ("site2", 1) and failures and failures.pop():
            self.aggregator.masks._secrets = None
        return fit(self, request, on_step)

    monkeypatch.setattr(SiteJob, "fit", restarting)
    threads.run(config, "sex")
    assert threads.state == "failed" and {"party-lost", "site-left-out"} <= threads.codes
    sent = map(json.loads, (threads.folder / "site0" / "sent.jsonl").read_text("utf-8").splitlines())
    assert [line["answers"] for line in sent][-7:] == ["unmask", *["keys", "shares", "fit"] * 2]
    run = threads.run(config, "sex")
    assert threads.state == "finished" and not failures and "site-left-out" not in threads.codes
    assert run.rounds_by_site()["site2"] == [1, 2]


@pytest.mark.parametrize("changes", [PLAIN, {"federation.sites": SITES[:2]}, {"federation.fraction": 0.5}])
def test_the_organiser_cannot_do_without_masks_unless_the_sites_allow_it(threads, changes):
    threads.run(octjax.load_config("supervised:smoke", changes), "sex")
    assert threads.state == "refused" and "--secure-aggregation optional" in threads.notes


def test_a_slow_site_is_left_out_and_takes_part_again(threads, monkeypatch):
    threads.allow_unmasked()
    threads.run(
        config := octjax.load_config("supervised:smoke", {"rounds": 3} | PLAIN), "sex"
    )  # which compiles
    fit, first = SiteJob.fit, organiser.training_job(SITES, threads.folder, config, "sex").name

    def slow(self, message, on_step):
        while (self.client.name, message.config.round) == ("site0", 1):
            threading.Event().wait(0.05)
            on_step()
        return fit(self, message, on_step)

    def exchange(self, orders, timeout, wait_for_all=False, plain=hub.Hub.exchange):
        late = orders["site0"].header["verb"] == "fit" and self.progress["round"] == 1
        plain(self, orders, 2 if late else timeout, wait_for_all)

    monkeypatch.setattr(SiteJob, "fit", slow)
    monkeypatch.setattr(hub.Hub, "exchange", exchange)
    run = threads.run(config, "sex", title=first, quorum=1)
    assert "Site site0 is left out of round 2: it did not answer within 2 s" in threads.notes
    assert list(run.metrics["site/site0/left_out"]) == [0, 1, 0]


def test_surfaces_are_learnt_as_in_simulation_where_the_sites_allow_it(
    threads, hospitals, difference, tmp_path
):
    config = octjax.load_config("layer_surfaces:smoke", {"rounds": 1})
    threads.run(config)
    assert threads.state == "refused" and "does not allow the label 'layers'" in threads.notes
    for site in SITES:
        threads.allow(site, labels=["layers"])
    alike = octjax.load_config("layer_surfaces:smoke", {"rounds": 1, "federation.min_patients": 2})
    run, simulated = threads.run(config), octjax.federate(alike, hospitals["pooled"], tmp_path / "one")
    assert threads.state == "finished" and difference(run, simulated) < 1e-5
    ours, theirs = load_model(run), load_model(simulated)
    assert (ours.counts, ours.target) == (theirs.counts, theirs.target)

    results = threads.run(model=run.path).results.query("site == 'site1' and metric == 'mae'")
    store = hospitals["site1"]
    tally = ours.tally(store, ours.target.rows(store, "test"))
    assert results["value"].iloc[0] == pytest.approx(tally["mae"].sum() / tally["points"].sum())
    assert list(results["class"].iloc[1:]) == list(ours.target.names) and set(results["overlap"]) == {
        "none found"
    }
