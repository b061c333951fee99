import re
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from throughput import flops
from throughput.collectives import collectives

import octjax
from octjax.networks import resnet
from octjax.networks.precision import activation_dtype
from octjax.runtime.devices import DataMesh
from octjax.training.optimizer import Optimizer
from octjax.training.step import Trainer


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


# One of each loss. SimCLR and BYOL are these under another rule, VICReg is in TINC, and AugSelf in ESSL.
@pytest.mark.parametrize("method", ["simclr_me", "byol_me", "tc", "tinc", "essl", "equimod"])
def test_loss_gradients_and_statistics_are_the_same_on_1_and_4_devices(method, set_up, request):
    if method in ("byol_me", "tinc", "equimod"):  # Their views are made as SimCLR-ME's or TC's are.
        request.getfixturevalue("cropped_views")
    with jax.enable_x64():
        trainer, state, raw = set_up(f"{method}:smoke", "float64")

        def before_the_optimiser(state, raw):
            gradients, forward = trainer.model.gradients(state.weights, trainer.augment(state, raw))
            return forward.loss, gradients, forward.batch_stats

        one, four = (DataMesh(jax.devices()[:n]).jit(before_the_optimiser)(state, raw) for n in (1, 4))
    assert len(four[0].devices()) == 4
    for expected, found in zip(map(flat, one), map(flat, four), strict=True):
        assert found.dtype == np.float64
        assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 1e-9


@pytest.mark.parametrize("name", ["simclr_me", "tc"], ids=["joined views", "a pass a view"])
def test_devices_send_each_other_gradients_and_never_images(name, set_up):
    trainer, state, raw = set_up(f"{name}:smoke")
    sent = collectives(DataMesh().jit(trainer.step).lower(state, raw).compile(), state.weights.params)
    assert "all-reduce of gradients" in sent and not [what for what in sent if what.endswith("images")]


def test_images_that_move_between_devices_would_be_noticed():
    views = np.ones((8, 16, 16, 1), np.float32)
    joined = DataMesh().jit(lambda _, views: jnp.concatenate(views)[::-1]).lower(0, (views, views)).compile()
    assert [what for what in collectives(joined, {}) if what.endswith("images")]


def test_the_hand_count_of_resnets_flops_is_torchvisions():
    # Its tables give 4.09 and 1.81 billion multiplications, with the classifier's.
    for name, billions in ("resnet50", 4.09), ("resnet18", 1.81):
        forward, _, features = flops.resnet(name, (224, 224), channels=3)
        assert (forward / 2 + 1_000 * features) / 1e9 == pytest.approx(billions, abs=0.005)


def test_blank_scans_train_in_bfloat16_and_a_non_finite_step_changes_only_the_counters(method, set_up):
    # Most take an accelerator's path, which compiles faster. These two have the CPU's variants between them.
    variants = None if method in ("byol_me", "tc") else ()
    trainer, start, raw = set_up(f"{method}:smoke", "bfloat16", {"variants": variants})
    step = jax.jit(trainer.step)

    for grey in (0, 255):
        state, report = jax.device_get(step(start, raw | {"images": np.full_like(raw["images"], grey)}))
        assert np.isfinite(flat((report.metrics, state.weights, state.optimizer))).all()
        assert (state.step, state.skipped) == (1, 0)
        assert optax.tree.get(state.optimizer, "count") == 1
        if method not in ("vicreg", "tinc"):  # whose gradient is zero on equal views
            assert not np.array_equal(flat(state.weights.params), flat(start.weights.params))
    assert {leaf.dtype for leaf in jax.tree.leaves(state.weights)} == {np.dtype("float32")}

    overflowing = jax.tree.map(np.copy, state)
    overflowing.weights.params["encoder"]["conv1"]["kernel"][:] = 3e38
    after, _ = jax.device_get(step(overflowing, raw))
    counted = overflowing.replace(step=2, skipped=1, skipped_in_a_row=1)
    jax.tree.map(np.testing.assert_array_equal, after, counted)

    recovered, _ = jax.device_get(step(after.replace(weights=state.weights), raw))
    assert (recovered.step, recovered.skipped, recovered.skipped_in_a_row) == (3, 1, 0)
    assert not np.array_equal(flat(recovered.weights.params), flat(state.weights.params))


def test_two_steps_are_optaxs_adamw_and_draw_different_views(set_up):
    with jax.enable_x64():
        overrides = {"optimizer.weight_decay": 0.1, "optimizer.warmup": 0.2, "variants": ()}
        trainer, state, raw = set_up("simclr:smoke", "float64", overrides)
        peer = optax.adamw(lambda count: 5e-4 * (count + 1) / 2, weight_decay=0.1)

        @jax.jit
        def both(state, peer_state):
            batch = trainer.augment(state, raw)
            gradients, _ = trainer.model.gradients(state.weights, batch)
            updates, peer_state = peer.update(gradients, peer_state, state.weights.params)
            return trainer.update(state, batch)[0], updates, peer_state, batch.views

        peer_state, views = peer.init(state.weights.params), []
        for _ in range(2):
            before = flat(state.weights.params)
            state, updates, peer_state, made = jax.device_get(both(state, peer_state))
            np.testing.assert_allclose(flat(state.weights.params) - before, flat(updates), atol=1e-9)
            views += list(np.concatenate(made))
    assert len({view.tobytes() for view in views}) == 2 * 2 * 8


@pytest.mark.usefixtures("cropped_views")
def test_clipping_and_the_decay_mask_are_optaxs(set_up):
    overrides = {"optimizer.name": "sgd", "optimizer.weight_decay": 0.1, "optimizer.warmup": 0.0}
    overrides |= {"optimizer.learning_rate": 1.0, "optimizer.clip_norm": 0.01, "variants": ()}
    trainer, state, raw = set_up("simclr:smoke", overrides=overrides | {"optimizer.decay_kernels_only": True})
    params = state.weights.params
    decay = optax.add_decayed_weights(0.1, jax.tree.map(lambda leaf: leaf.ndim > 1, params))
    peer = optax.chain(optax.clip_by_global_norm(0.01), decay, optax.sgd(1.0))

    @jax.jit
    def both(state):
        gradients, _ = trainer.model.gradients(state.weights, batch := trainer.augment(state, raw))
        return *trainer.update(state, batch), peer.update(gradients, peer.init(params), params)[0]

    after, report, updates = both(state)
    assert report.metrics["gradient_norm"] > 0.1
    np.testing.assert_allclose(flat(after.weights.params) - flat(params), flat(updates), atol=3e-7)


@pytest.mark.usefixtures("cropped_views")
def test_an_objective_gets_a_new_key_and_the_progress_at_each_step(set_up):
    class Noisy(octjax.Objective):
        def heads(self, encoder, rule):
            return {"dropout": nn.Dropout(0.5, deterministic=False)}

        def loss(self, net, batch):
            logged = {"drawn": jax.random.uniform(batch.key), "kept": net.dropout(jnp.arange(99.0)).sum()}
            return net.encoder(batch.views[0]).mean(), logged | {"progress": batch.progress}

    trainer, state, raw = set_up("simclr:smoke", overrides={"variants": ()})
    step = jax.jit(replace(trainer, model=replace(trainer.model, objective=Noisy())).step)
    first, again, later = (step(state.replace(step=np.int32(n)), raw)[1].metrics for n in (0, 0, 5))
    assert (first["progress"], later["progress"]) == (0, 0.5)
    assert all(first[name] == again[name] != later[name] for name in ("drawn", "kept"))


def test_the_rate_warms_up_and_then_follows_a_cosine():
    optimizer = Optimizer(**octjax.load_config("byol_me").optimizer)
    rates = optimizer.rate(np.array([0, 599, 1_199, 1_200, 60_600, 120_000]), 120_000)
    np.testing.assert_allclose(rates, 5e-4 * np.array([1 / 1200, 0.5, 1, 1, 0.5, 0]), atol=1e-10)


@pytest.mark.parametrize(
    ("backend", "capability", "expected"),
    [("cpu", "", "float32"), ("gpu", "8.0", "bfloat16"), ("gpu", "7.5", "float32"), ("tpu", "", "bfloat16")],
)
def test_accelerators_that_have_bfloat16_get_it(backend, capability, expected, monkeypatch):
    monkeypatch.setattr("octjax.runtime.accelerators._architectures", lambda: {capability})
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert activation_dtype("auto") == expected


@pytest.mark.parametrize("name", ["byol_me", "simclr_me", "tc"])
@pytest.mark.slow
def test_the_papers_step_lowers_to_bfloat16_convolutions_with_no_host_callback(
    name, build_model, monkeypatch
):
    if name != "simclr_me":  # One method has the whole depth. Further blocks only repeat these.
        monkeypatch.setitem(resnet.LAYOUTS, "resnet50", resnet.Layout((2, 1, 1, 1), bottleneck=True))
    layers = 3 * sum(resnet.LAYOUTS["resnet50"].blocks) + 5  # with the stem and four shortcuts
    config = octjax.load_config(name, {"variants": ()})  # a ResNet's step has none on an accelerator
    trainer = Trainer(build_model(config, jnp.bfloat16), Optimizer(**config.optimizer), 120_000)
    rows = (config.batch_size, 2)
    columns = {name: jax.ShapeDtypeStruct(rows, "int32") for name in ("scan", "patient", "eye", "slice")}
    raw = {
        "images": jax.ShapeDtypeStruct((*rows, 208, 256, 1), "uint8"),
        "columns": columns | {"day": jax.ShapeDtypeStruct(rows, "float32")},
    }
    traced = DataMesh().jit(trainer.step, donate=True).trace(jax.eval_shape(trainer.init, 0, raw), raw)
    # XLA's count leaves out the products with a convolution's padding.
    assert 0.9 < traced.lower().cost_analysis()["flops"] / flops.step(config.to_dict()) <= 1.1
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) >= 3 * layers - 1  # forward, and two backward but for the stem
    assert {
        kind for line in convolutions for kind in re.findall(r"x([a-z]+\d+)>", line.split(" : ")[-1])
    } == {"bf16"}
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    assert re.search(r"tf\.aliasing_output|jax\.buffer_donor", text)
