import gc
import time
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import octjax
from octjax.data.loader import Loader
from octjax.errors import OctjaxWarning, TrainingError
from octjax.federation.core.client import Client
from octjax.federation.core.in_process import InProcess, copy_on, queues
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.loop import fit
from octjax.federation.core.messages import FitIns
from octjax.federation.core.server import Abandoned, Hooks
from octjax.federation.core.sharing import shared_part, without
from octjax.federation.core.simulation import Simulation, plan_simulation
from octjax.federation.study.arms import as_ordinary
from octjax.metrics import Score
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.training.config.reading import read_spec
from octjax.training.step import Trainer
from octjax.training.tasks.base import Validation
from octjax.training.tasks.planning import plan_task

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "optimizer.weight_decay": 0.0}
STEADY = {"optimizer.cosine": False, "optimizer.warmup": 0.0}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def plan(name, store, overrides, labels=()):
    config = octjax.load_config(name, overrides | {"federation.min_patients": 1})
    task = plan_task(read_spec(config, "federate"), store, *labels)
    return plan_simulation(task, DataMesh(jax.devices()[:1]))


def changed(simulation, clients=None, mesh=None, **fields):
    sites = InProcess(clients or simulation.clients, mesh or simulation.transport.mesh)
    return replace(simulation, transport=sites, **fields)


def configured(simulation, rounds=None, **changes):
    rules = replace(simulation.rules, **changes)
    return replace(
        simulation, spec=simulation.spec.updated(rounds=rounds or simulation.spec.rounds, federation=rules)
    )


def trainer_of(simulation):
    return simulation.training.trainer


def after_rounds(simulation, rounds=None):
    state = simulation.init()
    for _ in range(rounds or simulation.spec.rounds):
        state, _ = simulation.round(state)
    return state


def central(trainer, loader, steps):
    step, state = (
        jax.jit(replace(trainer, steps=steps).step),
        jax.jit(trainer.init)(loader.seed, loader.batch(0)),
    )
    first = state.weights
    for number in range(steps):
        state, _ = step(state, loader.batch(number))
    return flat(first), flat(state.weights)


@pytest.fixture
def float64(monkeypatch):
    """For every thread, which the context manager is not."""
    monkeypatch.setattr(
        "octjax.training.tasks.initial_weights.activation_dtype", lambda *_: np.dtype("float64")
    )
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="module")
def three(store):
    """Three sites of unequal work, whose step is compiled once for all tests."""
    return plan("supervised:smoke", store, SGD | STEADY | {"federation.local_epochs": 1}, ["sex"])


@pytest.fixture
def sent(monkeypatch):
    """The newest update of each site, and the device that made it."""
    updates, train = {}, Client.trained

    def spy(client, *arguments):
        reply = train(client, *arguments)
        updates[client.name] = jax.device_get(reply.weights), jax.tree.leaves(reply.weights)[0].device
        return reply

    monkeypatch.setattr(Client, "trained", spy)
    return updates


def test_one_site_is_central_training_with_its_schedules_and_moving_average(store, float64):
    overrides = SGD | {"rounds": 3, "federation.sites": "A", "optimizer.warmup": 0.4}
    simulation = plan("byol_me:smoke", store, overrides)
    simulation = changed(simulation, clients=[site := replace(simulation.clients[0], seed=0)])
    first, expected = central(trainer_of(simulation), site.loader(simulation.transport.mesh.whole), 6)
    assert np.abs(expected - first).max() > 0.01
    np.testing.assert_allclose(flat(simulation.model(after_rounds(simulation))), expected, atol=1e-10)


def test_a_studys_central_model_is_ordinary_training_with_one_adam(store, float64):
    simulation = plan(
        "supervised:smoke", store, {"federation.sites": "A", "federation.local_steps": 2}, ["sex"]
    )
    site, spec = replace(simulation.clients[0], seed=0), configured(simulation, local_epochs=2).spec
    simulation = changed(simulation, clients=[site], spec=as_ordinary(spec, sites=1))
    _, expected = central(trainer_of(simulation), site.loader(simulation.transport.mesh.whole), 8)
    np.testing.assert_allclose(flat(simulation.model(after_rounds(simulation))), expected, atol=1e-10)
    fresh = configured(simulation, keep_optimizer=False)
    assert np.abs(flat(fresh.model(after_rounds(fresh))) - expected).max() > 1e-5


def test_sites_that_take_one_full_batch_step_equal_pooled_training(store, float64):
    train = np.flatnonzero(store.scans["split"] == "train")
    scans = store.scans.assign(site="A", sex=store.scans["sex"].mask(store.scans.index.isin(train[24:])))
    scans.loc[train[:24], ["site", "sex"]] = np.column_stack([np.repeat([*"ABC"], [4, 8, 12]), [*"FMM"] * 8])
    still = {f"views.{name}": 0.0 for name in ("rotation_degrees", "shift", "brightness", "contrast")}
    overrides = {
        "encoder.architecture": "vit_tiny",
        "batch_size": 24,
        "rounds": 3,
        "federation.local_steps": 1,
    }
    simulation = plan("supervised:smoke", replace(store, scans=scans), SGD | still | overrides, ["sex"])
    task = simulation.task
    pooled = Loader(task.arrays, train[:24], task.sampler(train[:24]), 0, simulation.transport.mesh.whole)
    _, expected = central(trainer_of(simulation), pooled, 3)
    np.testing.assert_allclose(flat(simulation.model(after_rounds(simulation))), expected, atol=1e-10)
    equal = configured(simulation, weighting="equal")
    assert np.abs(flat(equal.model(after_rounds(equal))) - expected).max() > 1e-4


@pytest.mark.parametrize("devices", [1, 4])
def test_one_sites_scans_leave_the_others_updates_unchanged(three, sent, devices):
    simulation = changed(three, mesh=DataMesh(jax.devices()[:devices]))
    after_rounds(simulation, 1)
    before, images = dict(sent), np.array(three.clients[0].arrays["images"])
    images[three.clients[1].train] ^= 255
    after_rounds(
        changed(
            simulation, clients=[replace(s, arrays=s.arrays | {"images": images}) for s in three.clients]
        ),
        1,
    )
    same = {name: np.array_equal(flat(sent[name][0]), flat(update)) for name, (update, _) in before.items()}
    assert same == {"A": True, "B": False, "C": True}
    assert len({device for _, device in sent.values()}) == min(devices, 3)


def test_1_and_4_devices_give_the_same_model(three):
    one, four = (changed(three, mesh=DataMesh(jax.devices()[:count])) for count in (1, 4))
    np.testing.assert_allclose(flat(after_rounds(four).server), flat(after_rounds(one).server), atol=1e-5)


@pytest.mark.parametrize("weighting", ["size", "equal"])
def test_the_global_model_is_the_mean_of_the_updates_with_their_statistics(three, sent, weighting):
    found = after_rounds(configured(three, weighting=weighting), 1).server[0]
    sizes = [len(site.train) if weighting == "size" else 1 for site in three.clients]
    for part in ("params", "batch_stats"):
        updates = np.stack([flat(getattr(sent[name][0], part)) for name in "ABC"])
        assert np.ptp(updates, axis=0).max() > 1e-3
        np.testing.assert_allclose(flat(getattr(found, part)), np.average(updates, 0, sizes), atol=1e-6)


def test_the_step_is_traced_once_for_sites_of_any_size(three, monkeypatch):
    traces, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: traces.append(1) or step(*arguments))
    training = LocalTraining(three.task)
    after_rounds(changed(three, clients=[replace(site, training=training) for site in three.clients]))
    assert len(set(three.steps.values())) > 1 and len(traces) == 1


def test_sites_that_take_turns_do_not_pile_up_on_the_device(three):
    def peak_bytes(count):
        sites, held = [replace(three.clients[0], name=str(n)) for n in range(count)], []
        simulation = changed(three, clients=sites, steps={site.name: 1 for site in sites})
        gc.collect()
        simulation.round(
            simulation.init(), Hooks(lambda: held.append(sum(x.nbytes for x in jax.live_arrays())))
        )
        return max(held)

    assert peak_bytes(16) < peak_bytes(4) + flat(three.init().server).nbytes


def test_on_a_cpu_only_as_many_sites_step_at_once_as_fit_in_memory(three, monkeypatch):
    monkeypatch.setattr("octjax.runtime.cpu.memory_bytes", lambda: 1)
    training, inside, counts = LocalTraining(three.task), [], []
    step = three.clients[0].training._step

    def counted(*arguments):
        inside.append(1)
        time.sleep(0.01)
        counts.append(len(inside))
        inside.pop()
        return step(*arguments)

    counted.lower, training._step, training._begin = step.lower, counted, three.clients[0].training._begin
    clients = [replace(site, training=training) for site in three.clients]
    after_rounds(changed(three, clients=clients, mesh=DataMesh(jax.devices())), 1)
    assert set(counts) == {1} and len(counts) == sum(three.steps.values())


def test_fedprox_pulls_towards_the_rounds_first_weights(three):
    def params(steps, **changes):
        simulation = changed(configured(three, **changes), clients=three.clients[:1], steps={"A": steps})
        return flat(after_rounds(simulation, 1).server[0].params)

    # The pull is zero at the first step, and at the second is μ times the first's move.
    first_move = params(1) - flat(three.init().server[0].params)
    pulled = params(2, algorithm="fedprox", mu=3.0) - params(2, mu=3.0)
    assert np.abs(first_move).max() > 1e-3
    np.testing.assert_allclose(pulled, -0.1 * 3.0 * first_move, atol=1e-6)


def test_fedbn_keeps_norms_on_the_host_and_exports_their_mean(three):
    simulation = configured(three, algorithm="fedbn")
    state = after_rounds(simulation)
    shared, sizes = state.server[0], [len(site.train) for site in three.clients]
    assert not jax.tree.leaves(shared.batch_stats)
    for path, leaf in flatten_dict(shared.params).items():
        assert (leaf is None) == path[-2].startswith("bn")
    assert {type(leaf) for leaf in jax.tree.leaves(state.sites)} <= {np.ndarray, np.int32}
    for part, name in ("params", "scale"), ("batch_stats", "var"):
        kept = np.stack([getattr(site.weights, part)["encoder"]["bn1"][name] for site in state.sites])
        exported = getattr(simulation.model(state), part)["encoder"]["bn1"][name]
        assert np.ptp(kept, axis=0).max() > 0
        np.testing.assert_allclose(exported, np.average(kept, 0, sizes), rtol=1e-6)


def test_a_lone_site_goes_on_from_the_norms_that_it_kept(three):
    lone = changed(three, clients=three.clients[:1])
    fedbn = configured(lone, algorithm="fedbn")
    np.testing.assert_array_equal(flat(fedbn.model(after_rounds(fedbn))), flat(after_rounds(lone).server))


def test_an_objective_may_keep_a_network_at_its_site(three):
    class OwnHead(octjax.Objective):
        def shares(self, network):
            return network != "head"

    shared = shared_part(weights := three.init().server[0], OwnHead(), local_norms=False)
    kept = without(weights, shared)
    assert not jax.tree.leaves(shared.params["head"]) and len(jax.tree.leaves(kept)) == 2


def test_a_fraction_of_the_sites_is_drawn_anew_for_each_round(three, sent):
    simulation = configured(three, fraction=0.6, rounds=30)
    drawn = [tuple(simulation.chosen(number)) for number in range(30)]
    assert set(drawn) == {("A", "B"), ("A", "C"), ("B", "C")}
    after_rounds(simulation, 1)
    assert tuple(sorted(sent)) == drawn[0]


@pytest.mark.parametrize(("values", "epoch"), [([1, 3, 2], 2), ([3, 3, np.nan], 2), ([1, 2, 3], 3)])
def test_a_site_sends_its_best_epoch(three, values, epoch):
    state, scores = three.init(), iter(values)
    site = replace(three.clients[2], evaluate_fn=lambda _: Validation(Score("auroc", next(scores)), 1))
    epoch_steps = three.transport.sites["C"].epoch_steps

    def work(epochs, send_best):
        config = three.client_config("C", 0, 0)._replace(steps=epochs * epoch_steps, send_best=send_best)
        return replace(site, state=state.sites[0]).trained(
            FitIns(copy_on(jax.devices()[0], state.server[0]), config)
        )

    update, _, metrics, *_ = work(3, send_best=True)
    assert metrics.sent_step == epoch * epoch_steps
    np.testing.assert_array_equal(flat(update), flat(work(epoch, send_best=False).weights))


def test_the_result_may_be_the_best_round(three, tmp_path, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 1.0])
    validate = Simulation.validate
    monkeypatch.setattr(
        Simulation,
        "validate",
        lambda *given, **more: validate(*given, **more)._replace(score=Score("loss", next(losses), False)),
    )
    found = fit(configured(three, rounds=3, result="best"), Run(tmp_path), checkpoint_every=1_000)
    np.testing.assert_array_equal(flat(found), flat(after_rounds(three, 2).server))
    saved = octjax.load_encoder(tmp_path / Run.ENCODER).variables["encoder"]["params"]
    np.testing.assert_array_equal(flat(saved), flat(found.params["encoder"]))


def test_a_site_whose_training_is_not_finite_is_named_and_left_out(three, tmp_path):
    def spoilt(site):
        return replace(site, arrays=site.arrays | {"targets": np.full_like(site.arrays["targets"], np.inf)})

    a, b, c = three.clients
    with pytest.warns(OctjaxWarning, match="Site B's training was not finite in round [12]"):
        found = fit(changed(three, clients=[a, spoilt(b), c]), run := Run(tmp_path), checkpoint_every=1_000)
    # The two runs round their shares to other steps of the fixed point.
    np.testing.assert_allclose(
        flat(found), flat(after_rounds(changed(three, clients=[a, c])).server), atol=1e-6
    )
    assert run.metrics["site/B/left_out"].all() and run.metrics["loss"].notna().all()

    alone = changed(configured(three, rounds=5), clients=[spoilt(b)], steps={"B": 4})
    np.testing.assert_array_equal(flat(after_rounds(alone, 1).server), flat(three.init().server))
    (tmp_path / "alone").mkdir()
    with pytest.raises(TrainingError, match=r"round 3, no site.*\(B\)"), pytest.warns(OctjaxWarning):
        fit(alone, Run(tmp_path / "alone"), checkpoint_every=1_000)


def test_a_host_without_a_site_still_stops(three):
    with pytest.raises(Abandoned):
        InProcess([], three.transport.mesh)._side_by_side({}, lambda *_: None, Hooks(stopping=lambda: True))


def test_weights_that_overflow_in_a_sites_last_step_are_left_out_too(three, monkeypatch):
    step = (training := three.clients[0].training)._step

    def overflowing(state, batch, steps, *rest):
        state, report = step(state, batch, steps, *rest)
        if steps == three.spec.rounds:
            state.weights.params["head"]["bias"] += np.inf
        return state, report

    overflowing.lower = step.lower
    monkeypatch.setattr(training, "_step", overflowing)
    simulation = changed(three, clients=three.clients[:2], steps=three.steps | {"B": 1})
    state, counts = simulation.round(simulation.init())
    assert [site.finite for site in counts.sites.values()] == [True, False] and np.isfinite(
        flat(state.server)
    ).all()


def test_devices_get_even_loads():
    loads = dict(zip("ABCDEFG", (25, 9, 2, 20, 7, 37, 45), strict=True))
    assert [sum(map(loads.get, line)) for line in queues(loads, 4)] == [45, 37, 32, 31]
