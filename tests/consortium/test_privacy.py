"""Ways to find one patient in what an honest site sends. Each test tries one, on the site's own log."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from causes import refused
from sklearn.metrics import roc_auc_score

import octjax
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.client import Client
from octjax.federation.core.fixed_point import decode
from octjax.federation.core.messages import Cohort, Refusal, ScatterIns, ScoreIns, SurveyIns
from octjax.federation.network import organiser
from octjax.federation.network.identity import make_key
from octjax.federation.network.rules import Rules
from octjax.federation.network.site_jobs import SiteJob
from octjax.storage.run import Run
from octjax.training.tasks.whitening import PairedStatistics

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
SEND_BEST = {"federation.send": "best"}


@pytest.fixture
def store(threads, hospitals):
    """A copy of site1's, which a test may change."""
    threads.allow("site1", store=str(shutil.copytree(hospitals["site1"].path, threads.folder / "store")))
    return octjax.open_store(threads.folder / "store")


def alone(threads, label, changes=None, **options):
    """Trains for one round at site1 only, which is all that most of these tests need."""
    threads.allow_unmasked()
    settings = {"rounds": 1, "federation.sites": ["site1"]} | (changes or {})
    return threads.run(octjax.load_config("supervised:smoke", settings), label, quorum=1, **options)


def sent(threads, *orders):
    lines = map(json.loads, (threads.folder / "site1" / "sent.jsonl").read_text("utf-8").splitlines())
    return [line["content"] for line in lines if line["answers"] in orders or not orders]


def patients(store, query):
    return list(store.scans.query(query)["patient_id"].unique())


def relabel(store, label, values):
    table = store.scans[["path"]].assign(**{label: values})
    table.to_csv(file := store.path.with_name("labels.csv"), index=False)
    return octjax.prepare(store, labels=file, overwrite=True)


@pytest.mark.parametrize("change", ["withdrawn", "relabelled"])
def test_two_jobs_sums_do_not_differ_by_one_patients_measurement(threads, store, change):
    threads.allow("site1", min_patients=5)
    alone(threads, "age")
    theirs = store.scans["patient_id"].eq(patient := patients(store, "split == 'train'")[3])
    if change == "withdrawn":
        octjax.prepare(store, withdraw=patient)
    else:
        relabel(store, "age", store.scans["age"] * ~theirs)
    for title in "second", "third":
        run = alone(threads, "age", title=title)
    first, second, third = (np.ravel(reply["summand"]["total"]) for reply in sent(threads, "sums"))
    assert first[1] - second[1] != pytest.approx(store.scans["age"][theirs].sum())
    assert first[0] - second[0] >= 4 * store.scans.groupby("patient_id").size().min()
    assert second.all() and np.array_equal(second, third)
    assert threads.state == "finished" and not run.metrics["site/site1/left_out"].any()
    assert "zqxmarker" not in (threads.folder / "site1" / "jobs" / "reported.json").read_text()


def test_two_tests_and_two_validations_do_not_differ_by_one_patients_class_and_logit(threads, store):
    threads.run(model=(model := alone(threads, "sex", SEND_BEST).path))
    gone = [patients(store, f"split == '{split}' and sex == 'F'")[0] for split in ("test", "val")]
    octjax.prepare(store, withdraw=gone)
    results = threads.run(model=model).results
    [before] = sent(threads, "test")
    assert before["bins"] and "refused" in sent(threads)[-1] and "site1" not in set(results["site"])
    assert "site1 is left out of the test: its patients differ from those of an earlier" in threads.notes

    assert sent(threads, "evaluate")[-1]["summand"]["cells"] and sent(threads, "fit")[-1]["metrics"]["score"]
    alone(threads, "sex", SEND_BEST, title="second")
    last = sent(threads, "evaluate")[-1]
    assert last["score"] is None and not any(np.any(x or 0) for x in last["summand"].values())
    assert sent(threads, "fit")[-1]["metrics"]["score"] is None
    assert threads.state == "finished" and "No validation score came from site1" in threads.notes

    octjax.prepare(store, withdraw=patients(store, "split == 'val' and sex == 'F'")[1])
    alone(threads, "sex", SEND_BEST, title="third")  # Two have now gone, which is this site's minimum.
    assert sent(threads, "evaluate")[-1]["summand"]["cells"]


def test_a_site_with_one_ill_validation_patient_sends_neither_their_rank_nor_their_scans(threads, store):
    validated = store.scans["split"].eq("val")
    ill = store.scans["patient_id"].eq(patients(store, "split == 'val'")[0])
    relabel(store, "sex", store.scans["sex"].mask(validated, np.where(ill, "M", "F")))
    alone(threads, "sex", SEND_BEST)
    replies = sent(threads, "evaluate")
    assert {x["score"] and x["score"]["metric"] for x in replies} == {None}
    assert {x["metrics"]["score"] for x in sent(threads, "fit")} == {None}
    part = replies[-1]["summand"]
    assert part["scans"] == sum(x for x, _ in part["cells"].values()) == (validated & ~ill).sum()
    assert not part["score"]
    assert threads.state == "finished"


def membership(members, cohort=None, directions=48, statistics=200):
    """Returns the AUROC with which one scatter tells a site's patients from 100 others, if it is sent."""
    rng = np.random.default_rng(0)
    scans = rng.normal(size=(members + 100, statistics)) / np.sqrt(np.arange(1, statistics + 1))
    own = PairedStatistics(scans[:members], scans[:0], members)
    site = Client(
        "", 0, SimpleNamespace(store=None), None, Aggregator(masked=bool(cohort)), *[None] * 5, _embedded=own
    )
    mean = own.scans.mean(axis=0)
    cohort = cohort or Cohort(sizes={"": members})
    try:
        reply = site.scatter(ScatterIns(rng.normal(size=(statistics, directions)), mean, cohort=cohort))
    except Refusal:
        return None
    total = decode(reply.summand)["total"]
    span, centred = np.linalg.svd(total, full_matrices=False)[0][:, : members - 1], scans - mean
    within = np.square(centred @ span).sum(axis=1) / np.square(centred).sum(axis=1)
    return roc_auc_score(np.arange(len(scans)) < members, within)


def test_a_readouts_sums_do_not_span_the_patients_of_a_small_site():
    assert membership(30) is None and membership(4 * 48) is None
    assert membership(4 * 48 + 1) < 0.9


def test_other_sites_patients_count_for_a_readout_only_if_none_of_them_can_be_left_out():
    cohort = Cohort("", ("", "a", "b", "c"), 4, {"": 30, "a": 60, "b": 60, "c": 43})
    assert membership(30, cohort) is not None
    assert membership(30, cohort._replace(fewest=3)) is None
    for sizes in {"c": 42}, {"": 31, "c": 42}, {"c": 42, "absent": 1}:
        assert membership(30, cohort._replace(sizes=cohort.sizes | sizes)) is None


@pytest.mark.parametrize("after_round", [1, 3])
def test_a_withdrawal_in_mid_run_stops_the_job_for_good(threads, store, monkeypatch, after_round):
    """After the last round of pretraining, the site would otherwise be asked nothing more."""
    fit = SiteJob.fit

    def withdrawing(self, request, on_step):
        reply = fit(self, request, on_step)
        if (self.name, request.config.round + 1) == ("site1", after_round):
            octjax.prepare(store, withdraw=patients(store, "split == 'train'")[0])
        return reply

    monkeypatch.setattr(SiteJob, "fit", withdrawing)
    threads.allow_unmasked()
    config = octjax.load_config("simclr_me:smoke", {"rounds": 3, "federation.sites": ["site0", "site1"]})
    for _ in range(2):
        run = threads.run(config, quorum=1)
        assert threads.state == "failed" and not (run.path / Run.ENCODER).exists()
        assert "site site1 have changed" in threads.notes and "a workdir of another name" in threads.notes
        threads.sites[1].stopped.set()


@pytest.mark.parametrize("rules", [{"labels": ["sex"]}, {"min_patients": 11}])
def test_nothing_leaves_any_site_for_a_job_that_one_refuses(threads, rules):
    threads.allow("site0", **rules)
    threads.run("supervised:smoke", "age")
    assert threads.state == "refused" and sent(threads) == [{}]


def test_a_site_accepts_a_job_before_it_answers_anything_whatever_it_is_asked_first(threads):
    job = organiser.training_job(threads.hub.kit.sites, threads.folder, "supervised:smoke", "age")

    def answer(request, **changes):
        rules = Rules.read((kit := threads.sites[1].kit).path, **changes)
        return SiteJob(kit, job, None, rules.open_store(kit.path), rules).answer(request, None)

    assert answer(SurveyIns()).size == (32, 40)
    for request, changes in (ScoreIns(), {}), (SurveyIns(), {"min_patients": 11}):
        with refused("refused"):
            answer(request, **changes)


def test_no_score_leaves_for_a_test_that_too_few_sites_accept(threads):
    model = alone(threads, "sex").path
    threads.allow("site0", jobs=["supervised"])
    threads.run(model=model, quorum=3)
    assert threads.state == "failed" and sent(threads, "test") == []


def test_a_card_says_which_sites_took_part_in_which_rounds(threads, monkeypatch, tmp_path):
    fit = SiteJob.fit

    def failing(self, request, on_step):
        return 1 / 0 if (self.name, request.config.round) == ("site2", 2) else fit(self, request, on_step)

    monkeypatch.setattr(SiteJob, "fit", failing)
    threads.allow_unmasked()
    config = octjax.load_config("supervised:smoke", {"rounds": 4, "federation.secure_aggregation": False})
    run = threads.run(config, "sex")
    card = (
        octjax.export(run, tmp_path / "model.safetensors", model=True).with_suffix(".md").read_text("utf-8")
    )
    assert "| site0 | 1 to 4 |\n| site1 | 1 to 4 |\n| site2 | 1 to 2, 4 |" in card
    assert "without secure aggregation" in card


def test_a_card_says_whose_keys_the_masks_rest_on(threads, tmp_path):
    fingerprints = {site.kit.name: make_key(site.kit) for site in threads.sites}
    for checking, words in (
        (["site1"], "organiser made the keys by which site0 and site2"),
        (fingerprints, "own key"),
    ):
        for site in checking:
            threads.allow(site, fingerprints=fingerprints)
        run = threads.run(octjax.load_config("supervised:smoke", {"rounds": 1}), "sex", title=words)
        card = octjax.export(run, tmp_path / f"{words}.safetensors", model=True).with_suffix(".md")
        assert "only sums over three or more sites." in (text := card.read_text("utf-8")) and words in text
    assert "organiser" not in text


def test_without_any_score_the_best_round_is_the_last(hospitals, difference, tmp_path):
    def run(result):
        config = octjax.load_config("supervised:smoke", {"federation.min_patients": 8})
        config.federation.result = result
        return octjax.federate(config, hospitals["pooled"], tmp_path / result, label="sex")

    with pytest.warns(octjax.errors.OctjaxWarning, match="No round can be chosen"):
        best = run("best")
    assert difference(best, run("last")) == 0 and pd.isna(best.metrics["validation_auroc"]).all()
