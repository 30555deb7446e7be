"""The generic bound, for comparators whose moment is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from rpb_jax import bounds

pytestmark = pytest.mark.slow  # Nearly all of its time is compiling.

N = 50
KL = 2.0
DELTA = 0.05
RATES = np.arange(N + 1) / N


def catoni(empirical, true):
    return -jnp.log1p(true * np.expm1(-1.0)) - empirical


def test_catonis_comparator_gives_catonis_bound_and_its_gradient():
    def bound(risk, kl, delta):
        return bounds.comparator_bound(catoni, risk, kl=kl, n=N, delta=delta)

    risk = np.array([0, 0.1, 0.5, 1, 0.1, 0.1, np.nan, 1.1, 0.1])
    kl = np.array([KL] * 5 + [np.inf, KL, KL, -1])
    delta = np.where(np.arange(9) == 4, 0, DELTA)
    value, slope = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(bound)))(risk, kl, delta))
    survival = np.exp(-risk[:3] - (KL - np.log(DELTA)) / N)
    expected = (1 - survival) / -np.expm1(-1)
    assert (value[:3] >= expected).all() and (value[:3] < expected + 5e-4).all()
    np.testing.assert_allclose(slope[:3], survival / -np.expm1(-1), rtol=1e-3)
    assert (value[3:6] == 1).all() and (slope[3:6] == 0).all() and np.isnan(value[6:]).all()


def test_the_moment_is_never_underestimated():
    p = np.linspace(0, 1, 20_001)[:, None]
    terms = stats.binom.pmf(np.arange(N + 1), N, p) * np.exp(2 * N * (RATES - p) ** 2)
    with jax.enable_x64(True):
        bound = bounds.comparator_bound(lambda a, b: 2 * (a - b) ** 2, 0.0, kl=0, n=N, delta=DELTA)
    assert 1 <= np.exp(2 * N * float(bound) ** 2) * DELTA / terms.sum(1).max() < 1.01


def test_kl_as_the_comparator_uses_its_exact_moment():
    radius = (KL + np.log(stats.binom.pmf(np.arange(N + 1), N, RATES).sum() / DELTA)) / N
    root = optimize.brentq(
        lambda q: special.rel_entr([0.1, 0.9], [q, 1 - q]).sum() - radius, 0.1, 0.99
    )
    bound = bounds.comparator_bound(bounds.bernoulli_kl, 0.1, kl=KL, n=N, delta=DELTA)
    assert root <= float(bound) < root + 1e-4


def test_n_must_be_a_positive_integer():
    with pytest.raises(ValueError, match="n must"):
        bounds.comparator_bound(catoni, 0.1, kl=KL, n=0, delta=DELTA)
