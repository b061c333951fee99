"""Private runs in one process: what their sums show of a patient, what they spend, and what they learn."""

import shutil
from dataclasses import replace

import dp_accounting
import jax
import numpy as np
import pytest
from causes import refused
from scipy.special import expit
from starts import small_start

import octjax
from octjax.errors import TrainingError
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.fixed_point import decode_noisy
from octjax.federation.core.messages import Cohort, NoisyIns
from octjax.federation.core.simulation import plan_simulation
from octjax.inference.load import load_model
from octjax.privacy import randomness
from octjax.privacy.budget import Budget, Portion
from octjax.runtime.devices import DataMesh
from octjax.training.config.reading import read_spec
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.input_fitting import fit_input_check
from octjax.training.tasks.private_head import PrivateHeadTask
from octjax.training.tasks.private_scaling import SCALING
from octjax.training.tasks.private_sums import PrivateSums

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
LATE = "stage=late:healthy,early,intermediate"
THREE_SITES = {"federation.partition": "iid", "federation.shares": (1.0, 1.0, 1.0)}


def config(changes=None):
    return octjax.load_config("private_head:smoke", {"start_from": small_start()} | (changes or {}))


@pytest.fixture(scope="module")
def initial():
    return InitialWeights.load(read_spec(config(), "train"))


def planned(store, initial, label, features, changes=None):
    """Returns a simulation of one site, whose encoder gives these features."""
    start = replace(initial, reduction={"mean": np.zeros(4), "matrix": np.eye(4)})
    task = PrivateHeadTask.plan(read_spec(config(changes), "train"), store, label, start)
    return plan_simulation(replace(task, _embedded=[features]), DataMesh(jax.devices()[:1]), pooled=True)


def fitted(simulation):
    state = simulation.init()
    for _ in range(simulation.spec.rounds):
        state, _ = simulation.round(state)
    return simulation.model(state)


def spent(guarantee, sites=1):
    accountant = dp_accounting.pld.PLDAccountant()
    for one in guarantee["mechanisms"].values():
        gaussian = dp_accounting.GaussianDpEvent(one["noise_multiplier"] / np.sqrt(sites))
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(one["sampling_rate"], gaussian), one["releases"]
        )
    return accountant.get_epsilon(guarantee["delta"])


@pytest.fixture(scope="module")
def run(store, tmp_path_factory):
    """A run at three sites, and the sums that they were asked for."""
    asked, noisy = [], Aggregator.noisy

    def recording(self, request, sum_over):
        asked.append((request.name, request.number))
        return noisy(self, request, sum_over)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Aggregator, "noisy", recording)
        return octjax.federate(config(THREE_SITES), store, tmp_path_factory.mktemp("head"), label=LATE), asked


@pytest.mark.parametrize(
    ("label", "unit"), [(LATE, "scan"), (LATE, "eye"), ("age", "scan"), ("conversion_date@time", "scan")]
)
def test_removing_any_one_patient_changes_each_sum_by_no_more_than_the_bound(store, initial, label, unit):
    rng = np.random.default_rng(0)
    features = rng.standard_cauchy((len(store), 4))
    features[store.scans["split"].eq("train").argmax()] = np.nan
    simulation = planned(store, initial, label, features, {"unit": unit})
    task, [client], weights = simulation.task, simulation.clients, simulation.init().server[0]
    weights = weights.replace(params=jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape), weights.params))
    both = client.train, client.validation
    for name in simulation.budget.mechanisms:
        whole, changes = PrivateSums(task, *both)(name, weights), []
        for patient in np.unique(task.patients[np.concatenate(both)]):
            others = PrivateSums(task, *(rows[task.patients[rows] != patient] for rows in both))
            changes.append(np.linalg.norm(whole - others(name, weights)))
        assert 0.5 < max(changes) <= 1 + 1e-5, name


def test_the_stated_epsilon_is_dp_accountings_for_the_sums_that_were_sent(run):
    run, asked = run
    guarantee = run.info.guarantee
    planned = [(name, n) for name, one in guarantee["mechanisms"].items() for n in range(one["releases"])]
    assert sorted(asked) == sorted(3 * planned)
    assert 0.999 < guarantee["epsilon"] <= 1 and guarantee["delta"] == 1e-5
    assert guarantee["epsilon"] == pytest.approx(spent(guarantee), rel=1e-3)
    assert guarantee["epsilon_without_trust"] == pytest.approx(spent(guarantee, sites=3), rel=1e-3)


def test_sampled_gradients_get_what_the_other_sums_leave():
    guarantee = Budget.divide(2, 1e-6, {"counts": Portion(0.2, 3)}, 0.25, 10, 1).guarantee()
    assert 1.99 < spent(guarantee) <= guarantee["epsilon"] * 1.0001 <= 2.0002


def test_the_sites_shares_make_up_the_noise_and_none_is_sent_to_fewer_sites():
    budget = Budget.divide(1, 1e-5, {}, 1.0, 1, 3)
    site, request = Aggregator(masked=True, budget=budget), NoisyIns(None, "gradient", 0)
    whole = replace(request, cohort=Cohort("", ("A", "B", "C"), 3))
    total = sum(site.noisy(whole, lambda _: np.full(20_000, 2.0)).summand["noisy"] for _ in range(3))
    noise = decode_noisy(total) - 3 * 2
    assert noise.std() == pytest.approx(dp_accounting.get_sigma_gaussian(1, 1e-5), rel=0.035)
    assert abs(noise.mean()) < 0.2
    for bad in request, replace(whole, number=1), replace(whole, name="classes"):
        with refused("refused"):
            site.noisy(bad, lambda _: np.zeros(1))


def test_each_patient_is_sampled_whole_at_the_rate_and_not_by_the_seed(store, initial, monkeypatch):
    simulation, drawn = planned(store, initial, LATE, None, {"privacy.sampling_rate": 0.3}), []
    task, [client], weights = simulation.task, simulation.clients, simulation.init().server[0]
    monkeypatch.setattr(
        PrivateHeadTask, "clipped_gradients", lambda _, w, rows, t: drawn.append(rows) or [0.0]
    )
    for _ in range(100):
        client.noisy(NoisyIns(weights, "gradient", 0))
    patients = [np.unique(task.patients[rows]) for rows in drawn]
    assert all(
        np.isin(task.patients[client.train], x).sum() == len(y) for x, y in zip(patients, drawn, strict=True)
    )
    assert np.mean(list(map(len, patients))) / len(set(task.patients[client.train])) == pytest.approx(
        0.3, abs=0.06
    )
    assert len(set(map(tuple, patients))) > 50


def test_the_model_holds_nothing_that_was_not_paid_for(run, store, tmp_path):
    run, _ = run
    octjax.export(run, tmp_path / "model.safetensors", model=True)
    model, card = load_model(tmp_path / "model.safetensors"), (tmp_path / "model.md").read_text("utf-8")
    assert model.statistics is None and model.internal is None and np.isnan(model.head.validation)
    assert not any(count for name, count in model.head.counts.items() if name != "train_patients")
    assert {scans for _, scans, _ in run.info.sites_scans_steps} == {0}
    assert not run.metrics.filter(regex="loss|validation|feature|rank").notna().any(axis=None)
    page = octjax.report(run, tmp_path / "report.html").read_text("utf-8")
    for text in card, page:
        assert (
            "ε = 1 and δ = 1e-05" in text and "Without that trust, ε = 1.84" in text and "2.72 times" in text
        )
    assert octjax.predict(tmp_path / "model.safetensors", store)[f"{LATE} risk"].between(0, 1).all()


def test_a_resumed_run_draws_no_sum_again(run, store, tmp_path, monkeypatch):
    before = load_model(run[0]).fingerprint
    shutil.copytree(run[0].path, copy := tmp_path / "run")
    monkeypatch.setattr(randomness, "normal", None)

    def resume(**changes):
        for folder in (copy / "checkpoints").iterdir():
            shutil.rmtree(folder)
        return octjax.federate(config(THREE_SITES | changes), store, copy, label=LATE)

    assert load_model(resume()).fingerprint == before
    with refused("changed-run", "guarantee"):
        resume(rounds=4)
    (copy / "noisy_sums" / "gradient-1.npz").write_bytes(b"")
    with refused("spent", kind=TrainingError):
        resume()


def test_the_same_seed_gives_other_noise(store, initial):
    simulation = planned(store, initial, LATE, np.ones((len(store), 4)))
    assert not np.allclose(*(fitted(simulation).params["head"]["kernel"] for _ in range(2)))


@pytest.fixture(scope="module")
def cohort(store):
    """3,000 patients with a scan each, whose labels follow known laws of features that lie far from 0."""
    rng, count = np.random.default_rng(0), 3_000
    features = rng.normal(size=(count, 4))
    score, names = features[:, 0] - features[:, 1], np.arange(count).astype(str)
    days = rng.exponential(365.25 / (0.3 * np.exp(score / 2))).clip(1)
    scans = store.scans.iloc[np.zeros(count, int)].reset_index(drop=True)
    scans = scans.assign(patient_id=names, group_id=names, split="train", day=0.0)
    scans = scans.assign(ill=(rng.random(count) < expit(1.5 * score - 2)).astype(int))
    scans = scans.assign(depth=540 + 20 * score + rng.normal(0, 10, count))
    scans = scans.assign(event=(days < 730).astype(int), followed=days.clip(max=730))
    images = np.broadcast_to(np.uint8(0), (count, *store.images.shape[1:]))
    return replace(store, scans=scans, images=images), 20 + 7 * features, score


@pytest.mark.parametrize("label", ["ill", "depth", "event=1:0@time"])
def test_it_learns_calibrated_risks_and_measurements_in_their_unit(cohort, initial, label, monkeypatch):
    (store, features, score), rng = cohort, np.random.default_rng(0)
    monkeypatch.setattr(randomness, "normal", rng.standard_normal)
    changes = {"rounds": 20, "privacy.epsilon": 3.0}
    if "@" in label:
        changes |= {"task.follow_up_label": "followed", "task.time_unit": "days"}
    simulation = planned(store, initial, label, features, changes)
    outputs = simulation.task.outputs(weights := fitted(simulation), np.arange(len(score)))
    assert not weights.frozen[SCALING]["doubtful"]
    if label == "depth":
        assert abs(outputs[:, 0] - 540 - 20 * score).mean() < 3
        return
    target = simulation.task.labels.target
    risks = target.calibrate(simulation.task.labels.targets[:0], outputs[:0]).risks(outputs)[:, -1]
    truth = expit(1.5 * score - 2) if label == "ill" else -np.expm1(-0.3 * np.exp(score / 2))
    assert abs(risks - truth).mean() < 0.06 and abs(risks.mean() - truth.mean()) < 0.025


def test_public_scans_give_the_reduction_unless_they_are_these_patients(store, tmp_path):
    changes = {"privacy.public_data": str(store.path), "privacy.components": 3}
    initial = InitialWeights.load(spec := read_spec(config(changes), "train"))
    reduced = (initial.encoder.embed(store.images) - initial.reduction["mean"]) @ initial.reduction["matrix"]
    assert reduced.shape[1] == 3 and abs(reduced.mean(axis=0)).max() < 1e-3
    assert (reduced**2).sum(axis=1).mean() == pytest.approx(1, rel=1e-3)
    with refused("not-private", "public_data"):
        PrivateHeadTask.plan(spec, store, LATE, initial)


def test_a_private_model_checks_its_inputs_by_public_scans_or_not_at_all(store, run, tmp_path):
    manifest = octjax.simulate("oct", tmp_path / "scans", patients=12, size=(32, 40), seed=5)
    public = octjax.prepare(manifest, tmp_path / "public", size=(32, 40))
    changes = {"privacy.public_data": str(public.path), "privacy.components": 3}
    check = load_model(octjax.train(config(changes), store, tmp_path / "run", label=LATE)).check
    expected = fit_input_check(public, np.arange(len(public)), np.arange(0), rank=0)
    np.testing.assert_array_equal(check.weights, expected.weights)
    assert load_model(run[0]).check is None


def test_a_rare_class_must_be_named_and_a_forecast_must_read_each_patient_alone(store, initial):
    rare = store.scans["stage"].mask(store.scans["patient_id"].eq(store.scans["patient_id"][0]), "odd")
    with refused("not-private", "odd", "POSITIVE:NEGATIVE"):
        planned(replace(store, scans=store.scans.assign(stage=rare)), initial, "stage=late", None)
    with refused("not-private", "event_times"):
        planned(store, initial, "conversion_date@time", None, {"task.event_times": "visits"})


def test_one_patients_fraction_of_a_month_moves_no_other_patients_event(store, initial):
    first = store.scans.groupby(["patient_id", "eye"])["day"].transform("min")
    last = store.scans.groupby(["patient_id", "eye"])["day"].transform("max")
    months, one = ((last - first) / 30.44).round(), store.scans["patient_id"].eq(store.scans["patient_id"][0])
    changes = {"task.time_unit": "months", "task.follow_up_label": "followed"}

    def targets(months):
        scans = store.scans.assign(followed=months + 12, months=months.where(store.scans["eye"] == "R"))
        task = planned(replace(store, scans=scans), initial, "months@time", None, changes).task
        return task.labels.targets[~one]

    np.testing.assert_array_equal(targets(months), targets(months + 0.5 * one))
