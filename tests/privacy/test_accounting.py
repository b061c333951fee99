import math

import dp_accounting
import numpy as np
import pytest
import scipy.stats

from octjax.privacy import randomness
from octjax.privacy.accounting import Mechanism, epsilon_of


def reference(*parts, delta=1e-5):
    """ε by dp-accounting's accountant with its own defaults, of (noise, sampling rate, releases)."""
    accountant = dp_accounting.pld.PLDAccountant()
    for noise, rate, releases in parts:
        gaussian = dp_accounting.GaussianDpEvent(noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), releases)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(("epsilon", "rate", "releases"), [(1, 1.0, 40), (3, 1.0, 30), (1, 0.2, 25)])
def test_epsilon_is_that_of_dp_accounting_and_the_budget_is_used(epsilon, rate, releases):
    mechanism = Mechanism.within(epsilon, 1e-5, rate, releases)
    spent = epsilon_of([mechanism], 1e-5)
    assert spent == pytest.approx(reference((mechanism.noise_multiplier, rate, releases)), rel=1e-4)
    assert 0.998 * epsilon < spent <= epsilon


def test_jobs_add_up_as_dp_accounting_composes_them():
    parts = [(20.0, 1.0, 30), (6.0, 0.25, 20)]
    assert epsilon_of([Mechanism(*x) for x in parts], 1e-5) == pytest.approx(reference(*parts), rel=1e-4)


def test_nothing_spends_nothing_and_no_noise_spends_all():
    assert epsilon_of([Mechanism(0.0, 1.0, 0)], 1e-5) == 0
    assert epsilon_of([Mechanism(5.0, 1.0, 1), Mechanism(0.0, 1.0, 1)], 1e-5) == math.inf


def test_noise_is_normal_and_no_seed_repeats_it():
    np.random.seed(0)  # noqa: NPY002
    first = randomness.normal(20_000)
    np.random.seed(0)  # noqa: NPY002
    assert abs(np.corrcoef(first, randomness.normal(20_000))[0, 1]) < 0.05
    assert scipy.stats.kstest(first, "norm").pvalue > 1e-9
