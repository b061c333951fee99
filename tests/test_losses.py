import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from octjax import losses, pair_masks

rng = np.random.default_rng(0)
Z, OTHER = rng.normal(size=(2, 12, 5)).astype(np.float32)
# Several positives for some anchors, none for others, and ignored pairs.
POSITIVE, NEGATIVE = map(
    np.asarray,
    pair_masks(
        patient=np.array([0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4]),
        eye=np.array([0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1, 0]),
        day=np.array([0, 30, 90, 0, 0, 100, 900, 0, 200, 0, 50, 0]),
    ),
)
TWO_VIEWS = tuple(
    map(np.asarray, pair_masks(*[np.arange(12) // 2] * 3, scan=np.arange(12) // 2, rule="same_scan"))
)


def unit(z):
    z = np.asarray(z, np.float64)
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def nt_xent_loop(z, positive, negative, temperature, q, prior):
    e = np.exp(unit(z) @ unit(z).T / temperature)
    terms = []
    for i, j in zip(*np.nonzero(positive), strict=True):
        if negative[i].any():
            g = max((e[i, negative[i]].mean() - prior * e[i, j]) / (1 - prior), np.exp(-1 / temperature))
            terms.append(-np.log(e[i, j] / (e[i, j] + (q or negative[i].sum()) * g)))
    return np.mean(terms)


def vicreg_loop(z1, z2, margin):
    z1, z2 = np.float64(z1), np.float64(z2)
    total = 15 * np.mean([max(0, np.mean((a - b) ** 2) - m) for a, b, m in zip(z1, z2, margin, strict=True)])
    for z in (z1, z2):
        cov, d = np.cov(z.T), z.shape[1]
        total += 25 * np.mean([max(0, 1 - np.sqrt(cov[j, j] + 1e-4)) for j in range(d)]) / 2
        total += 5 * sum(cov[j, k] ** 2 for j, k in itertools.permutations(range(d), 2)) / d
    return total


@pytest.mark.parametrize("temperature", [0.5, 0.1, 0.01])
@pytest.mark.parametrize(("q", "prior"), [(None, 0.0), (20.0, 0.0), (20.0, 0.1), (None, 0.6)])
def test_nt_xent_follows_its_formula(temperature, q, prior):
    z = Z + 2 * np.repeat(OTHER[:4], 3, axis=0)  # alike enough for the prior to reach the floor
    value, gradient = nt_xent_and_gradient(z, POSITIVE, NEGATIVE, temperature=temperature, q=q, prior=prior)
    assert value == pytest.approx(nt_xent_loop(z, POSITIVE, NEGATIVE, temperature, q, prior), rel=1e-5)
    assert np.isfinite(gradient).all()


nt_xent_and_gradient = jax.jit(jax.value_and_grad(losses.nt_xent))


def test_nt_xent_gradient_is_that_of_the_formula():
    direction = np.float64(OTHER) * 1e-6
    ahead, behind = (nt_xent_loop(Z + sign * direction, POSITIVE, NEGATIVE, 0.5, 20, 0.1) for sign in (1, -1))
    _, gradient = nt_xent_and_gradient(Z, POSITIVE, NEGATIVE, temperature=0.5, q=20.0, prior=0.1)
    assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2, rel=1e-4)


def test_nt_xent_on_two_views_is_optax():
    expected = float(jax.jit(optax.losses.ntxent)(Z, np.arange(12) // 2, 0.1))
    assert nt_xent_and_gradient(Z, *TWO_VIEWS)[0] == pytest.approx(expected, rel=1e-5)


def test_anchors_without_a_negative_are_left_out():
    negative = NEGATIVE & (np.arange(12) > 1)[:, None]
    value, gradient = nt_xent_and_gradient(Z, POSITIVE, negative)
    assert value == pytest.approx(nt_xent_loop(Z, POSITIVE, negative, 0.1, None, 0), rel=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("masks", [(POSITIVE, NEGATIVE & False), (POSITIVE & False, NEGATIVE)])
def test_no_valid_pair_gives_zero(masks):
    value, gradient = nt_xent_and_gradient(Z, *masks)
    assert value == 0 and not gradient.any()


def test_byol_follows_its_formula_and_spares_the_targets():
    cosines = unit(Z) @ unit(OTHER).T
    expected = 2 * np.mean([2 - 2 * cosines[i, j] for i, j in zip(*np.nonzero(POSITIVE), strict=True)])
    value, (to_predictions, to_targets) = jax.jit(jax.value_and_grad(losses.byol, (0, 1)))(Z, OTHER, POSITIVE)
    assert value == pytest.approx(expected, rel=1e-6)
    assert to_predictions.any() and not to_targets.any()


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)], ids=["more rows", "more features"])
def test_vicreg_and_tinc_follow_their_formula(shape):
    z1, z2, margin = Z.reshape(shape) * 0.9, OTHER.reshape(shape), np.linspace(0, 3, shape[0])
    vicreg = jax.jit(losses.vicreg)
    assert vicreg(z1, z2) == pytest.approx(vicreg_loop(z1, z2, 0 * margin), rel=1e-5)
    assert vicreg(z1, z2, margin=margin) == pytest.approx(vicreg_loop(z1, z2, margin), rel=1e-5)
    assert vicreg(z1, z2, margin=0 * margin) == pytest.approx(float(vicreg(z1, z2)), rel=1e-6)


def test_equivariance_averages_over_batch_and_features():
    assert losses.equivariance(np.array([[1.0, 2], [0, 0]]), np.array([[0.0, 0], [0, 3]])) == (1 + 4 + 9) / 4


def test_penalty_follows_its_formula_and_is_log_2_at_zero():
    penalty = jax.jit(jax.value_and_grad(losses.displacement_penalty))
    expected = np.log1p(np.exp(-np.linalg.norm(np.float64(Z), axis=1))).mean()
    assert penalty(Z)[0] == pytest.approx(expected, rel=1e-6)
    value, gradient = penalty(0 * Z)
    assert value == pytest.approx(np.log(2), rel=1e-7) and np.isfinite(gradient).all()


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: losses.nt_xent(a, POSITIVE, NEGATIVE),
        lambda a, b: losses.nt_xent(a, POSITIVE, NEGATIVE, temperature=0.01, q=20.0, prior=0.1),
        lambda a, b: losses.byol(a, b, POSITIVE),
        losses.vicreg,
        lambda a, b: losses.vicreg(a.T, b.T, margin=0.5),
        losses.equivariance,
        lambda a, b: losses.displacement_penalty(a),
    ],
    ids=["nt_xent", "debiased", "byol", "vicreg", "tinc", "equivariance", "penalty"],
)
def test_losses_and_gradients_are_finite_in_bfloat16(loss):
    evaluate = jax.jit(jax.value_and_grad(loss, (0, 1)))
    identical = np.tile(Z[:1], (12, 1))
    for a, b in [(identical, identical), (0 * Z, 0 * Z), (1e4 * Z, 1e4 * OTHER), (1e4 * identical, 0 * Z)]:
        value, gradients = evaluate(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
        assert value.dtype == jnp.float32 and np.isfinite(value)
        assert all(np.isfinite(np.float32(gradient)).all() for gradient in gradients)


class TestAgainstPyTorchPeers:
    @pytest.fixture
    def torch(self, monkeypatch):
        monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or it asks its makers' server
        return pytest.importorskip("torch", reason="PyTorch is not installed (the `peers` extra)")

    def test_simclr_is_lightly(self, torch):
        peer = pytest.importorskip("lightly.loss").NTXentLoss(temperature=0.1)
        expected = peer(torch.tensor(Z[::2]), torch.tensor(Z[1::2])).item()
        assert nt_xent_and_gradient(Z, *TWO_VIEWS)[0] == pytest.approx(expected, rel=1e-5)

    def test_byol_is_lightly(self, torch):
        cosine = pytest.importorskip("lightly.loss").NegativeCosineSimilarity()
        p, t = torch.tensor(Z), torch.tensor(OTHER)
        expected = (2 + 2 * cosine(p[::2], t[1::2])) + (2 + 2 * cosine(p[1::2], t[::2]))
        assert jax.jit(losses.byol)(Z, OTHER, TWO_VIEWS[0]) == pytest.approx(expected.item(), rel=1e-5)

    def test_vicreg_is_lightly(self, torch):
        peer = pytest.importorskip("lightly.loss").VICRegLoss(lambda_param=15, mu_param=25, nu_param=5)
        expected = peer(torch.tensor(Z), torch.tensor(OTHER)).item()
        assert jax.jit(losses.vicreg)(Z, OTHER) == pytest.approx(expected, rel=1e-5)

    def test_simclr_me_is_pytorch_metric_learning(self, torch):
        peer = pytest.importorskip("pytorch_metric_learning.losses").NTXentLoss(temperature=0.1)
        pairs = tuple(torch.tensor(index) for mask in (POSITIVE, NEGATIVE) for index in np.nonzero(mask))
        expected = peer(torch.tensor(Z), indices_tuple=pairs).item()
        assert nt_xent_and_gradient(Z, POSITIVE, NEGATIVE)[0] == pytest.approx(expected, rel=1e-5)
