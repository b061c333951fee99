"""A coordinator and its sites as threads, with no network between them. `test_processes.py` adds FLARE."""

import json
import math
import threading
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from flax.serialization import msgpack_restore, msgpack_serialize

import octjax
from octjax.federation.network import coordinator, hub, organiser
from octjax.federation.network.agreement import agree, describe_store
from octjax.federation.network.bins import make_bins, pool_bins
from octjax.federation.network.kits import ORGANISER, Kit
from octjax.federation.network.rules import Rules
from octjax.federation.network.site import Site
from octjax.federation.network.site_jobs import SiteJob
from octjax.federation.network.testing import results_table
from octjax.federation.network.training import with_withheld_scans
from octjax.federation.network.wire import Link, Refusal
from octjax.inference.outliner_file import load_outliner
from octjax.runtime.devices import DataMesh
from octjax.storage.roles import label_columns
from octjax.storage.run import Run
from octjax.storage.task import Task
from octjax.targets.kinds import Labels
from octjax.targets.labels.classification import Binary, Multiclass
from octjax.training.tasks.predictor import read_predictors

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SITES = ("site0", "site1", "site2")
LABELS = ["sex", "stage", "age", "conversion_date", "follow_up_end"]


class Threads:
    def __init__(self, folder, hospitals):
        self.folder, self.hub = folder, hub.Hub(Kit(folder, "coordinator", None, SITES, {}), folder / "jobs")
        self.link, self.sites = Link(partial(self.hub.answer, ORGANISER)), []
        for name in SITES:
            (folder / name).mkdir()
            self.allow(name, store=str(hospitals[name].path), labels=LABELS, min_patients=2)
            self.sites.append(Site(Kit(folder / name, name, None, SITES, {}), partial(self.hub.answer, name)))
            threading.Thread(target=self.sites[-1].run, daemon=True).start()

    def allow(self, site, **rules):
        Rules.read(self.folder / site, **rules)

    def run(self, config=None, label="", model=None, **options):
        """Returns the coordinator's run. `state` and `notes` then have what the organiser would be told."""
        job = replace(organiser.make_job(SITES, self.folder, config, model, label), **{"quorum": 2} | options)
        self.link.upload("job", job.to_bytes())
        self.hub.finish(coordinator._run_job(self.hub, self.folder / "jobs" / job.name))
        now = self.link.ask("status")
        self.state, self.notes = now["state"], "\n".join(text for _, text in now["notes"])
        return Run(self.folder / "jobs" / job.name / "run")


@pytest.fixture
def threads(hospitals, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    yield (made := Threads(tmp_path, hospitals))
    for site in made.sites:
        site.stopped.set()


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
    [ours], [theirs] = read_predictors(run.path), read_predictors(simulated.path)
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
    config = octjax.load_config("adapt:smoke", {"start_from": str(tc_run.path), "rounds": 1})
    with config.unlocked():  # A readout's views depend on the scan's row, which is another in each store.
        del config.views
        config.views = {"size": (16, 16), "aspect": (1.25, 1.25)}
    run, simulated = threads.run(config), octjax.federate(config, hospitals["pooled"], tmp_path / "one")
    assert threads.state == "finished", threads.notes
    ours, theirs = (
        octjax.load_encoder(one).embed(hospitals["pooled"].images[:64]) for one in (run, simulated)
    )
    assert octjax.load_encoder(run).readout and ours @ ours.T == pytest.approx(theirs @ theirs.T, abs=0.01)


def test_each_site_tests_a_model_on_its_own_patients_and_refuses_those_trained_on(threads, hospitals):
    run = threads.run("supervised:smoke", "sex")
    assert "only fetched again" not in threads.notes
    assert threads.run("supervised:smoke", "sex") == run and "only fetched again" in threads.notes
    results = threads.run(model=run.path).results.query("metric == 'auroc'").set_index("site")
    predicted = octjax.predict(run, store := hospitals["site1"])[tested := store.scans["split"].eq("test")]
    risks, male = predicted["sex risk"].to_numpy(), store.scans["sex"][tested].eq("M").to_numpy()
    if read_predictors(run.path)[0].head.calibration.slope:
        assert results["value"]["site1"] == pytest.approx((risks[male, None] > risks[~male]).mean())
    assert results["scans"]["site1"] == tested.sum() and results["overlap"]["site1"] == "none found"
    assert len({organiser.make_job(SITES, threads.folder, None, run.path).name for _ in range(8)}) == 1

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


def test_layers_need_their_own_permission_whatever_the_label(threads):
    threads.run(octjax.load_config("supervised:smoke", {"task.kind": "layers", "task.label": "sex"}))
    assert threads.state == "refused" and "does not allow the label 'layers'" in threads.notes


def test_the_vessel_unet_needs_permission_for_masks(threads):
    threads.run("vessel_unet:smoke")
    assert threads.state == "refused" and "does not allow the label 'masks'" in threads.notes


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
        offer = describe_store(replace(store, scans=scans), task := Task.parse(label), 5)
        return offer, *agree({"north": offer}, task, allow_missing=False)

    offer, terms, notes = agreed("bmi=1")
    assert offer["classes"] == ["0", "1"] and terms["task"]["negative"] == ("0",)
    assert f"Site north has {(number < 2).sum()} scans in classes with too few patients" in notes[0][1]
    assert agreed("ill")[1]["task"]["positive"] == ("True",)


def test_a_rename_touches_one_column(hospitals, tmp_path, monkeypatch):
    store = hospitals["site0"]
    store = replace(store, scans=store.scans.assign(grade=store.scans["sex"]))
    monkeypatch.setattr("octjax.federation.network.rules.open_store", lambda _: store)
    with pytest.raises(octjax.InputError, match="as in --rename-class sex:F=woman"):
        Rules("store", ["sex", "grade"], rename_class={"F": "woman"}).open_store(tmp_path)
    scans = Rules("store", ["sex", "grade"], rename_class={"sex:F": "woman"}).open_store(tmp_path).scans
    assert set(scans["sex"]) == {"woman", "M"} and set(scans["grade"]) == {"F", "M"}


def test_the_final_calibration_waits_for_a_quorum_and_sites_see_a_changed_job(threads, monkeypatch):
    config = octjax.load_config("supervised:smoke", {"rounds": 1})
    with monkeypatch.context() as patch:
        patch.setattr(SiteJob, "evaluate", lambda *_, **__: 1 / 0)
        threads.run(config, "sex")
    assert threads.state == "failed" and "Only 0 of 3 sites took part in calibration" in threads.notes
    run = threads.run(config, "sex", timeout=77.0)
    assert threads.state == "finished" and read_predictors(run.path)[0].head.counts["validation_scans"]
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
    parts = msgpack_restore(organiser.make_job(SITES, threads.folder, "simclr_me:smoke").to_bytes())
    values = json.loads(parts["json"])
    values |= change | {"config": values["config"] | change.get("config", {})}
    with pytest.raises(Refusal, match=words):
        threads.link.upload("job", msgpack_serialize(parts | {"json": json.dumps(values)}))
    assert threads.link.ask("status")["state"] == "idle"


def test_only_the_organiser_hands_in_jobs_and_only_sites_get_orders(threads):
    for sender, verb in ("site0", "stop"), ("site0", "files"), (ORGANISER, "next"), ("stranger", "upload"):
        with pytest.raises(Refusal, match="does not allow"):
            Link(partial(threads.hub.answer, sender)).ask(verb)


def test_bad_updates_never_reach_the_model_and_a_run_below_its_quorum_resumes(
    threads, difference, monkeypatch
):
    """Each round, site2 sends another kind of bad update, so the run must equal one that it never joins."""
    spoilers = [
        lambda x: x[..., :1],
        lambda x: x * np.nan,
        lambda x: np.resize(x, 2**21),
        lambda x: x.astype(float),
    ]
    fit, failing = SiteJob.fit, {"site1": 2}

    def spoilt(self, message, rounds_used, on_step, spoil=None):
        if failing.get(self.client.name) == message.config.round:
            raise OSError("zqxmarker")
        reply = fit(self, message, rounds_used, on_step)
        if self.client.name == "site2":
            weights = jax.tree.map(spoil or spoilers[message.config.round], reply["result"].weights)
            reply["result"] = reply["result"]._replace(weights=weights)
        return reply

    monkeypatch.setattr(SiteJob, "fit", spoilt)
    config = octjax.load_config("supervised:smoke", {"rounds": 4, "federation.local_steps": 2})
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
    assert difference(run, threads.run(config, "sex")) == 0


def test_a_slow_site_is_left_out_and_takes_part_again(threads, monkeypatch):
    threads.run(config := octjax.load_config("supervised:smoke", {"rounds": 3}), "sex")  # which compiles
    fit, first = SiteJob.fit, organiser.make_job(SITES, threads.folder, config, None, "sex").name

    def slow(self, message, rounds_used, on_step):
        while (self.client.name, message.config.round) == ("site0", 1):
            threading.Event().wait(0.05)
            on_step()
        return fit(self, message, rounds_used, on_step)

    def exchange(self, orders, timeout, wait_for_all=False, plain=hub.Hub.exchange):
        late = orders["site0"].header["verb"] == "fit" and self.progress["round"] == 1
        plain(self, orders, 2 if late else timeout, wait_for_all)

    monkeypatch.setattr(SiteJob, "fit", slow)
    monkeypatch.setattr(hub.Hub, "exchange", exchange)
    run = threads.run(config, "sex", title=first, quorum=1)
    assert "Site site0 is left out of round 2: it did not answer within 2 s" in threads.notes
    assert list(run.metrics["site/site0/left_out"]) == [0, 1, 0]


@pytest.mark.parametrize(("target", "classes"), [(Binary, 2), (Multiclass, 3)])
def test_bins_hold_enough_patients_and_keep_the_auroc_and_the_calibration(target, classes):
    rng, patients = np.random.default_rng(0), np.arange(1_200) // 3
    truth = np.eye(classes, dtype=np.float32)[rng.integers(classes, size=400)[patients]][:, classes == 2 :]
    outputs, rows = 1.5 * truth + rng.normal(size=truth.shape), np.arange(1_200)
    labels = Labels(target(Task("x", classes=tuple("abc"))), truth, patients=patients)
    sites = [make_bins(labels, part, outputs[part], 5) for part in np.split(rows, 2)]
    assert (
        min(site["patients"].min() for site in sites) == 5 and sum(x["scans"].sum() for x in sites) == 1_200
    )
    pooled = pool_bins(sites)
    assert not set(pooled.outputs.ravel()) & set(outputs.ravel())
    binned = Labels(labels.target, pooled.targets).score(rows, pooled.outputs).value
    assert binned == pytest.approx(labels.score(rows, outputs).value, abs=0.002 if classes == 2 else 0.01)
    assert math.isclose(
        labels.target.calibrate(*pooled).slope, labels.target.calibrate(truth, outputs).slope, rel_tol=0.05
    )

    few = rows[(labels.codes(rows) == 0) | (patients < 6)]  # the other classes have under five patients
    assert set(labels.target.codes(make_bins(labels, few, outputs[few], 5)["targets"])) == {0}


def test_scans_too_rare_to_be_binned_still_count_in_the_calibration():
    """Half the sites have four positive patients of 100, and withhold them. In all, 6% are positive."""
    rng, sites = np.random.default_rng(0), np.split(np.arange(2_000), 20)
    truth = np.concatenate([np.arange(100) < 4 * (1 + n % 2) for n in range(20)]).astype(np.float32)[:, None]
    outputs = 1.5 * truth + rng.normal(size=truth.shape)
    labels = Labels(target := Binary(Task("x")), truth, patients=np.arange(2_000))
    replies = [{"bins": make_bins(labels, rows, outputs[rows], 5), "scans": 100} for rows in sites]
    pooled = with_withheld_scans(target, replies)
    assert (len(pooled.targets), pooled.targets.sum()) == (2_000, 120)
    risks = target.columns(outputs, target.calibrate(*pooled), (8, 8), 0)["risk"]
    assert risks.mean() == pytest.approx(0.06, rel=0.05)
    assert with_withheld_scans(target, replies[::2]) is None


def test_the_interval_of_all_sites_is_not_narrowed_by_a_patients_many_scans():
    """Hanley and McNeil's standard error for the 200 patients, whose ten scans each are nearly alike."""
    rng, patients = np.random.default_rng(0), np.arange(2_000) // 10
    truth = (patients % 2).astype(np.float32)[:, None]
    outputs = truth + rng.normal(size=(200, 1))[patients] + 0.2 * rng.normal(size=truth.shape)
    labels, replies = Labels(Binary(Task("x")), truth, patients=patients), {}
    for site, rows in enumerate(np.split(np.arange(2_000), 2)):
        replies[str(site)] = {
            "scans": 1_000,
            "patients": 100,
            "left_out": 0,
            "overlap": "",
            "preparation": "",
        }
        replies[str(site)] |= {"scores": {"auroc": {}}, "bins": make_bins(labels, rows, outputs[rows], 5)}
    area, low, high = results_table(labels.target, replies)[["value", "low", "high"]].iloc[-1]
    variance = area * (1 - area) + 99 * (area / (2 - area) + 2 * area**2 / (1 + area) - 2 * area**2)
    assert 0.85 < (high - low) / (2 * 1.96 * np.sqrt(variance) / 100) < 1.3


def test_surfaces_are_learnt_as_in_simulation_where_the_sites_allow_it(
    threads, hospitals, difference, tmp_path
):
    config = octjax.load_config("layer_surfaces:smoke", {"rounds": 1})
    threads.run(config)
    assert threads.state == "refused" and "does not allow the label 'layers'" in threads.notes
    for site in SITES:
        threads.allow(site, labels=["layers"])
    run, simulated = threads.run(config), octjax.federate(config, hospitals["pooled"], tmp_path / "one")
    assert threads.state == "finished" and difference(run, simulated) < 1e-5
    ours, theirs = load_outliner(run), load_outliner(simulated)
    assert ours.facts == theirs.facts
    assert np.array(ours.outlines.mean_shape) == pytest.approx(np.array(theirs.outlines.mean_shape), abs=2e-5)
