from types import SimpleNamespace

import jax
import numpy as np
import pytest

import octjax
from octjax import losses
from octjax.data.pairs import LaterVisit
from octjax.training.config.reading import read_spec
from octjax.training.objectives.base import Batch, Weights

rng = np.random.default_rng(0)
VIEWS = tuple(rng.normal(size=(4, 6, 3)))
DAYS = np.array([[5.0, 35], [0, 360], [10, 205], [0, 63], [0, 96], [0, 129]])
DT = np.array([0, 1, 0.5, 0.1, 0.2, 0.3])


def objective(name, **overrides):
    return read_spec(octjax.load_config(name, overrides), "pretrain").objective


def shapes(model, channels):
    columns = {name: np.zeros((2, 2), "int32") for name in ("scan", "patient", "eye", "slice", "day")}
    raw = {"images": np.zeros((2, 2, 32, 32, channels), np.uint8), "columns": columns}
    return jax.eval_shape(model.init, jax.random.key(0), raw)


def count(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("tc", 82_265_152, 82_265_152),
        ("vicreg", 65_475_648, 65_475_648),
        ("tinc", 65_475_648, 65_475_648),
        ("augself", 78_000_000, 78_100_000),
        ("essl", 78_000_000, 78_100_000),
        ("equimod", 124_150_000, 124_250_000),
    ],
)
def test_parameter_counts_are_those_of_emres_table(name, least, most, build_model):
    assert least <= count(shapes(build_model(octjax.load_config(name)), channels=3).params) <= most


def test_byol_has_hollands_encoder_and_a_target_that_is_not_trained(build_model):
    weights = shapes(build_model(octjax.load_config("byol_me")), channels=1)
    assert count(weights.params["encoder"]) == count(weights.frozen["target_encoder"]) == 23_501_760
    assert weights.params.keys() == {"encoder", "projector", "predictor"}
    assert {"target_encoder", "target_projector"} < weights.batch_stats.keys()


def test_byols_target_starts_as_a_copy_and_tau_rises_to_1():
    byol = objective("byol", **{"objective.tau": 0.9})
    weights = Weights(
        {"encoder": 1.0, "projector": 2.0}, {"target_encoder": 0.0, "target_projector": 0.0}, {}
    )
    assert byol.init(weights).frozen == {"target_encoder": 1.0, "target_projector": 2.0}
    followed = [
        float(byol.after_update(weights, progress).frozen["target_encoder"]) for progress in (0, 0.5, 1)
    ]
    assert followed == pytest.approx([0.1, 0.05, 0], abs=1e-7)


# Networks simple enough to write each method's formula out beside it.
def f(x):
    return 0.5 * x + 1


def g(r):
    return r * r


def vic(a, b, **options):
    return float(losses.vicreg(a, b, **options))


def mse(a, b):
    return np.mean((a - b) ** 2)


NET = SimpleNamespace(
    encoder=f,
    projector=g,
    time_projector=lambda r: r**3,
    forecaster=lambda r, days: r + days[:, None] / 300 * r[:, ::-1],
    gap_head=lambda x: x[:, :1] - x[:, 3:4],
    predictor=lambda x: x[:, :3] * x[:, 3:],
)
R1, R2, R3, R4 = map(f, VIEWS)
U = (30 + 330 * DT)[:, None] / 300 * R1[:, ::-1]
PENALTY = np.log1p(np.exp(-np.linalg.norm(U, axis=1))).mean()


@pytest.mark.parametrize(
    ("name", "overrides", "formula"),
    [
        ("vicreg", {}, lambda: vic(g(R1), g(R2))),
        ("tinc", {}, lambda: vic(g(R1), g(R2), margin=DT)),
        ("tc", {}, lambda: vic(g(R1), g(R2)) + mse(R1 + U, R2) + 0.5 * PENALTY),
        ("tc", {"objective.beta": 3}, lambda: vic(g(R1), g(R2)) + 3 * (mse(R1 + U, R2) + 0.5 * PENALTY)),
        ("tc", {"objective.upsilon": 0}, lambda: vic(g(R1), g(R2)) + mse(R1 + U, R2)),
        ("tc", {"objective.displace": False}, lambda: vic(g(R1), g(R2)) + mse(R1 + U, R2)),
        ("augself", {}, lambda: vic(g(R1), g(R2)) + mse(R1[:, 0] - R2[:, 0], DT)),
        ("essl", {}, lambda: vic(g(R3), g(R4)) + mse(R1[:, 0] - R2[:, 0], DT)),
        (
            "equimod",
            {},
            lambda: (
                vic(g(R1), g(R2))
                + 0.45 * (vic(R1**3, R2**3) + 15 * (mse(R1**3 * DT[:, None], R2**3) - mse(R1**3, R2**3)))
            ),
        ),
    ],
)
def test_time_aware_losses_follow_their_formulae_in_float64(name, overrides, formula):
    method = objective(name, **overrides)
    batch = Batch(LaterVisit(), {"day": DAYS}, {}, VIEWS[: len(method.view_rows)])
    with jax.enable_x64():
        assert float(method.loss(NET, batch)[0]) == pytest.approx(formula(), rel=1e-12)


def test_essls_extra_views_are_of_the_first_visit():
    scans = np.broadcast_to(np.uint8([10, 20])[None, :, None, None, None], (3, 2, 4, 4, 1))
    views = objective("essl").augment(
        jax.random.key(0), Batch(LaterVisit(), {}, {"images": scans}), lambda key, scan: scan
    )
    assert [np.unique(view).tolist() for view in views] == [[10], [20], [10], [10]]


@pytest.mark.parametrize("displace", [True, False])
def test_the_forecaster_reads_the_scaled_gap_and_adds_its_output_unless_ablated(displace, build_model):
    config = octjax.load_config("tc:smoke", {"objective.displace": displace, "objective.forecaster": (5,)})
    forecaster = build_model(config).networks()["forecaster"]
    first, second = rng.normal(size=(4, 5)), rng.normal(size=(5, 3))
    norm = {"scale": np.ones(5), "bias": np.zeros(5)}
    variables = {
        "params": {"rho": {"dense1": {"kernel": first}, "bn1": norm, "dense2": {"kernel": second}}},
        "batch_stats": {"rho": {"bn1": {"mean": np.zeros(5), "var": np.ones(5) - 1e-5}}},
    }
    rho = np.maximum(np.column_stack([R1, DT]) @ first, 0) @ second
    forecast = jax.jit(forecaster.apply)(variables, R1, DAYS[:, 1] - DAYS[:, 0])
    np.testing.assert_allclose(forecast, displace * R1 + rho, atol=1e-5)


@pytest.mark.parametrize("overrides", [{"pairs.rule": "same_patient"}, {"pairs.max_gap_days": "inf"}])
def test_time_aware_methods_need_a_bounded_range_of_gaps(overrides, store, tmp_path):
    with pytest.raises(octjax.InputError, match="later_visit with a finite max_gap_days"):
        octjax.pretrain(octjax.load_config("tc:smoke", overrides), store, tmp_path)
