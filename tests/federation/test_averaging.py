import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octjax
from octjax.federation.core.averaging import RunningMean
from octjax.federation.core.in_process import reduction
from octjax.federation.core.strategy import Strategy
from octjax.runtime.devices import DataMesh
from octjax.training.objectives.base import Weights


def model(kernel, variance, target=0.0):
    kernel, variance, target = map(np.float32, (kernel, variance, target))
    return Weights({"net": {"kernel": kernel}}, {"target": {"kernel": target}}, {"net": {"var": variance}})


def test_the_mean_is_the_one_worked_by_hand():
    stacked = model([[1, 2], [3, 6], [9, -2]], [4, 2, 0], [0, 8, 16])
    mean = jax.jit(octjax.fedavg)(stacked, jnp.array([1, 2, 5]))
    jax.tree.map(np.testing.assert_array_equal, mean, model([6.5, 0.5], 1, 12))


def test_a_site_of_no_weight_may_hold_anything():
    assert octjax.fedavg(np.array([2.0, np.nan, 6.0]), [1, 0, 3]) == 5


def test_half_precision_is_averaged_in_single():
    mean = octjax.fedavg(jnp.array([256, 1, 1, 1], jnp.bfloat16), jnp.ones(4, jnp.bfloat16))
    assert mean.dtype == jnp.float32 and mean == 64.75


def test_weights_that_do_not_match_the_sites_are_refused():
    with pytest.raises(ValueError, match=r"shaped \(1,\) and a leaf \(3, 2\)"):
        octjax.fedavg(np.ones((3, 2)), [1.0])


def test_the_running_mean_is_the_mean():
    values, weights = np.random.default_rng(0).normal(size=(7, 5)), [911, 328, 61, 727, 248, 1344, 1626]
    running = RunningMean(np.full(5, np.nan))
    for value, weight in zip(values, weights, strict=True):
        running.add(value, weight)
    np.testing.assert_allclose(running.mean, np.average(values, axis=0, weights=weights), atol=1e-6)


def test_devices_average_by_a_reduction_and_gather_no_model():
    stacked = jax.device_put(np.ones((4, 999), np.uint32), (mesh := DataMesh()).split)
    text = reduction(tuple(mesh.devices)).lower({"kernel": stacked}).compile().as_text()
    assert "all-reduce" in text and "[4,999]" not in text.partition("\n")[2]


def two_rounds(server):
    """From a kernel of 1, the sites' mean is 3 and then 4. Their variances collapse meanwhile."""
    current, found = server.init(model(1, 100)), []
    for kernels, variances in ([2, 4], [0, 0.02]), ([4, 4], [0, 0]):
        current = server.step(current, octjax.fedavg(model(kernels, variances, [1, 3]), np.ones(2)))
        found.append(current[0])
    return found


def adam(moment, square, number):
    return moment / (1 - 0.9**number) / (np.sqrt(square / (1 - 0.99**number)) + 1e-3)


ADAM_FIRST = 1 + 0.5 * adam(0.1 * 2, 0.01 * 4, 1)
ADAM_SECOND = ADAM_FIRST + 0.5 * adam(0.18 + 0.1 * (4 - ADAM_FIRST), 0.0396 + 0.01 * (4 - ADAM_FIRST) ** 2, 2)


@pytest.mark.parametrize(
    ("algorithm", "rate", "expected"),
    [
        ("fedavg", None, [3, 4]),
        ("fedavg", 2 / 3, [(1 + 2 + 4) / 3, (7 / 3 + 4 + 4) / 3]),  # the old model counts as one more site
        ("fedavg", 3.0, [7, -2]),
        ("fedavgm", None, [3, 3 + 0.9 * 2 + 1]),
        ("fedadam", 0.5, [ADAM_FIRST, ADAM_SECOND]),
    ],
)
def test_a_server_optimiser_moves_parameters_and_no_statistic_or_target(algorithm, rate, expected):
    found = two_rounds(Strategy(algorithm, rate, 0.9))
    np.testing.assert_allclose([own.params["net"]["kernel"] for own in found], expected, rtol=1e-5)
    assert [own.batch_stats["net"]["var"] for own in found] == [np.float32(0.01), 0]
    assert [own.frozen["target"]["kernel"] for own in found] == [2, 2]
