"""The Bernoulli kl and its inverses against mpmath, and their gradients."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from rpb_jax import bounds

# Private: only a planted bad guess shows that the bound's validity does not rest on the guess.
from rpb_jax.bounds import _inverse

pytestmark = pytest.mark.slow  # Nearly all of its time is compiling.

INVERSES = {1: bounds.kl_inverse_upper, -1: bounds.kl_inverse_lower}
SIZE = 2048


def exact_kl(p, q):
    with mpmath.workprec(1200):
        p = mpmath.mpf(float(p))
        q = mpmath.mpf(float(q))
        pairs = [(a, b) for a, b in [(p, q), (1 - p, 1 - q)] if a > 0]
        return sum(a * mpmath.log(a / b) if b > 0 else mpmath.inf for a, b in pairs)


@functools.cache
def inputs():
    rng = np.random.default_rng(0)
    small = [5e-324, 1e-310, 1e-300, 1e-150, 1e-42, 1e-37, 1e-20, 1e-12]
    p_edges = [0, *small, 0.41421, 0.5, 1 - 1e-7, 1 - 1e-12, 1 - 1e-16, 1]
    epsilon_edges = [0, *small, 1e-6, 0.01, 1, 20, 100, 800, 1e30, np.inf]
    edges = np.array(list(itertools.product(p_edges, epsilon_edges)))
    count = SIZE - len(edges)
    near = 10 ** rng.uniform(-14, 0, count)
    p = np.choose(rng.integers(4, size=count), [near, 1 - near, *rng.random((2, count))])
    epsilon = 10 ** np.where(rng.random(count) < 0.5, *rng.uniform([-5, -18], 1.5, (count, 2)).T)
    return np.append(edges[:, 0], p), np.append(edges[:, 1], epsilon)


def invert(sign, p, epsilon, dtype):
    """Pads to one shape, so that all tests share four compiled programs."""
    p, epsilon = np.broadcast_arrays(np.asarray(p, dtype), np.asarray(epsilon, dtype))
    with jax.enable_x64(dtype == np.float64):
        result = INVERSES[sign](np.resize(p, SIZE), np.resize(epsilon, SIZE))
    assert result.dtype == dtype
    return np.asarray(result, float)[: p.size]


@pytest.mark.parametrize("sign", INVERSES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-12)])
def test_inverse_is_just_beyond_the_exact_root(sign, dtype, tolerance):
    p, epsilon = inputs()
    for p_hat, radius, q in zip(p, epsilon, invert(sign, p, epsilon, dtype), strict=True):
        # Safe for the float64 input, though float32 rounded it, and tight for the rounded input.
        assert sign * (q - p_hat) >= 0 and 0 <= q <= 1
        assert q == (sign > 0) or exact_kl(p_hat, q) >= radius, (p_hat, radius)
        p_hat = float(dtype(p_hat))
        radius = float(dtype(radius))
        inside = q - sign * tolerance
        assert sign * (inside - p_hat) <= 0 or exact_kl(p_hat, inside) <= radius, (p_hat, radius)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bernoulli_kl_has_a_small_relative_error(dtype):
    rng = np.random.default_rng(1)
    p = rng.random(600).astype(dtype)
    q = (p * (1 + rng.normal(size=600) * 10 ** rng.uniform(-7, 0, 600))).clip(1e-9, 0.999999)
    with jax.enable_x64(dtype == np.float64):
        kl = bounds.bernoulli_kl(
            np.append(p, [0, 1, 0, 1, 0.5]).astype(dtype),
            np.append(q, [0, 1, 1, 0, 2]).astype(dtype),
        )
    expected = [float(exact_kl(*pair)) for pair in zip(p, q.astype(dtype), strict=True)]
    expected += [0, 0, np.inf, np.inf, np.nan]
    np.testing.assert_allclose(kl, expected, rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("sign", INVERSES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nonsense_gives_nan_and_leaves_the_batch_alone(sign, dtype):
    p = [0.3, np.nan, 0.3, -1e-6, 1.001, 0.3, np.inf, 1, 0]
    epsilon = [0.1, 0.1, np.nan, 0.1, 0.1, -1e-9, 0.1, np.nan, np.nan]
    result = invert(sign, p, epsilon, dtype)
    assert np.isnan(result[1:]).all()
    assert result[0] == invert(sign, 0.3, 0.1, dtype)


@pytest.mark.parametrize("estimate", [np.nan, 0.0, 50.0])
def test_bisection_does_not_trust_its_starting_guess(monkeypatch, estimate):
    p, epsilon = (x[-64:].astype(np.float32) for x in inputs())
    expected = invert(1, p, epsilon, np.float32)
    monkeypatch.setattr(
        _inverse, "_estimate_exponent", lambda a, b, epsilon: jnp.full_like(a, estimate)
    )
    result = jax.jit(lambda *args: _inverse._solve_kl(*args, upper=True))(p, epsilon)
    np.testing.assert_allclose(result, expected, atol=3e-6)


def test_large_arrays_are_solved_in_blocks_with_the_same_result():
    p, epsilon = (x.astype(np.float32) for x in inputs())
    shape = 7, 20_001
    result = bounds.kl_inverse_upper(np.resize(p, shape), np.resize(epsilon, shape))
    expected = np.resize(invert(1, p, epsilon, np.float32), shape)
    np.testing.assert_allclose(result, expected, rtol=3e-6)


@pytest.mark.parametrize("sign", INVERSES)
def test_gradients_match_differences_and_are_finite_at_the_edges(sign):
    p, epsilon = inputs()
    with jax.enable_x64(True):
        by_p, by_epsilon = map(
            np.asarray, jax.jit(jax.vmap(jax.grad(INVERSES[sign], (0, 1))))(p, epsilon)
        )
    assert np.isfinite(by_p).all() and np.isfinite(by_epsilon).all()
    assert (by_p >= 0).all() and (sign * by_epsilon >= 0).all()
    assert (by_epsilon[epsilon == np.inf] == 0).all()
    assert (by_p[(p == (sign < 0)) & (epsilon == 0.01)] > 1).all()

    smooth = (p > 0.01) & (p < 0.99) & (epsilon > 1e-3) & (epsilon < 1)
    for gradient, (dp, de) in [(by_p, (1e-6, 0)), (by_epsilon, (0, 1e-6))]:
        above, below = (invert(sign, p + s * dp, epsilon + s * de, np.float64) for s in (1, -1))
        np.testing.assert_allclose(gradient[smooth], (above - below)[smooth] / 2e-6, 1e-4, 1e-7)


def test_float32_gradients_are_finite_at_the_edges_and_nan_for_nan():
    p, epsilon = (
        np.append(x, last).astype(np.float32)
        for x, last in zip(inputs(), [np.nan, 0.1], strict=True)
    )

    def total(p, epsilon):
        q = bounds.kl_inverse_upper(p, epsilon)
        return q + bounds.bernoulli_kl(p, jnp.clip(q, 0.1, 0.9))

    gradients = np.array(jax.jit(jax.vmap(jax.grad(total, (0, 1))))(p, epsilon))
    assert np.isfinite(gradients[:, :-1]).all() and np.isnan(gradients[:, -1]).all()
