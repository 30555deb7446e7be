"""The pieces that put Theorem 5 into someone's own code, and the sizing of a test set."""

import math

import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

from rpb_jax import RpbError, bounds


def test_counts_keep_leading_axes_and_skip_padding():
    posterior = np.array([[0, 1, 1, 0, np.nan], [1, 1, 1, 1, 1]])
    counts = bounds.excess_counts(posterior, [0, 0, 1, 1, 1], np.arange(5) < 4)
    assert counts.tolist() == [[1, 1, 1, 1], [0, 2, 0, 2]]
    assert bounds.excess_counts(posterior[1] > 0, False).tolist() == [0, 5, 0, 0]


@pytest.mark.parametrize("loss", [0.4, np.nan, 2.0])
def test_a_loss_that_is_not_0_or_1_cannot_be_counted_into_a_bound(loss):
    counts = bounds.excess_counts([[0.0, loss]], False)
    assert np.isnan(bounds.tightest_bound(counts, kl=0, n=2, delta=0.1, delta_mc=0.1)).all()


def bounds_from(counts, n):
    """Every bound that takes the four counts, for one stage."""
    counts = counts[..., None, :]
    n = np.asarray(n)[..., None]
    given = {"kl": 0, "n": n, "delta": 0.1, "delta_mc": 0.1}
    return [
        bounds.recursive_bound(counts, gamma=0.5, **given),
        bounds.tightest_bound(counts, **given),
        bounds.bernstein_excess_bound(counts, gamma=0.5, **given),
    ]


@pytest.mark.parametrize("spoilt", [np.s_[0, :], np.s_[:, 0], np.s_[0, 0]], ids=str)
def test_a_sum_over_draws_and_batches_does_not_hide_a_loss_that_is_not_0_or_1(spoilt):
    own, other = np.random.default_rng(0).integers(2, size=(2, 10, 40, 50))
    assert np.isfinite(bounds_from(bounds.excess_counts(own, other).sum((0, 1)), 2000)).all()
    own[*spoilt, 0] = 30
    counts = bounds.excess_counts(own, other).sum((0, 1))
    assert (counts < 0).any() and np.isnan(bounds_from(counts, 2000)).all()


@pytest.mark.parametrize(("x64", "exact_below"), [(False, 2**24), (True, 2**53)])
def test_counts_must_hold_the_same_number_of_draws_for_each_example(x64, exact_below):
    rng = np.random.default_rng(0)
    n, draws = np.int64(2 ** rng.uniform([3, 0], [28, 12], (5000, 2))).T
    counts = rng.multinomial(n * draws, rng.dirichlet(np.ones(4), 5000))
    is_exact = n * draws < exact_below
    with jax.enable_x64(x64):
        assert np.isfinite(bounds_from(counts, n)).all()  # Also where floats round the counts.
        assert np.isnan(bounds_from(counts + np.array([1, 0, 0, 0]), n))[:, is_exact].all()


def test_coins_keep_the_means_and_refuse_other_losses():
    losses = np.tile(np.float32([0, 0.2, 0.9, 1, 1.1, np.nan]), (20_000, 1))
    own, other = bounds.loss_coins(jax.random.key(0), losses, 0.5)
    np.testing.assert_allclose(own.mean(0), [0, 0.2, 0.9, 1, np.nan, np.nan], atol=0.01)
    assert not own[:, 0].any() and own[:, 3].all()
    assert (own[:, 1] <= other[:, 1]).all() and other.mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("change", [0, 1e-7, 1e-4, 0.3, 30])
def test_gaussian_kl_keeps_its_digits_in_float32(change):
    rng = np.random.default_rng(0)
    prior_mean = rng.normal(size=50).astype("f")
    prior_std = rng.uniform(0.01, 1, 50).astype("f")
    mean = prior_mean + np.float32(change / 9)
    std = prior_std * np.float32(1 + change)
    with mpmath.workdps(50):
        rows = (map(mpmath.mpf, row) for row in np.c_[mean, std, prior_mean, prior_std].tolist())
        exact = sum(
            mpmath.log(s0 / s) + (s**2 + (m - m0) ** 2) / (2 * s0**2) - 0.5 for m, s, m0, s0 in rows
        )
    trees = ({"a": x[:25], "b": [x[25:]]} for x in (mean, std, prior_mean, prior_std))
    assert exact <= float(bounds.gaussian_kl(*trees)) <= exact * (1 + 3e-5)


def test_gaussian_kl_has_a_gradient_at_the_prior_and_refuses_bad_scales():
    slopes = jax.jit(jax.grad(lambda mean, std: bounds.gaussian_kl(mean, std, 0.0, 2.0), (0, 1)))
    by_mean, by_std = slopes(np.float32([0, 1]), np.float32([2, 1]))
    np.testing.assert_allclose([by_mean, by_std], [[0, 0.25], [0, -0.75]], rtol=1e-4)
    assert np.isnan([bounds.gaussian_kl(0.0, s, 0.0, s0) for s, s0 in ((-1, 1), (-1, -1))]).all()
    with pytest.raises(ValueError, match="broadcast"):
        bounds.gaussian_kl(np.zeros(3), np.ones((3, 1)), 0.0, 1.0)


@pytest.mark.slow
def test_binomial_tails_on_both_sides_are_scipys():
    errors = np.array([0, 1, 30, 199, 200])
    n = 200
    with jax.enable_x64(True):
        low, high = np.asarray(bounds.binomial_tail_bound(errors, n=n, delta=0.1, side="both"))
    exact = np.array([stats.binomtest(k, n).proportion_ci(0.9) for k in errors.tolist()]).T
    np.testing.assert_allclose([low, high], exact, atol=1e-9)
    assert low[0] == 0 and (stats.binom.sf(errors[1:] - 1, n, low[1:]) <= 0.05).all()


@pytest.mark.parametrize(("target", "error"), [(0.01, 0), (0.05, 0.03), (0.99, 0)])
def test_the_examples_needed_suffice_and_one_fewer_do_not(target, error):
    def reached(n):
        errors = math.ceil(error * n)
        return n > errors and stats.beta.ppf(0.95, errors + 1, n - errors) <= target

    n = bounds.examples_needed(target, error=error, delta=0.05)
    assert reached(n) and not any(map(reached, range(n)))


@pytest.mark.parametrize("target", [0.03, "0.1", None])
def test_an_unreachable_target_is_refused(target):
    with pytest.raises(RpbError, match="error < target"):
        bounds.examples_needed(target, error=0.03, delta=0.05)
