"""The generic PAC-Bayes bound, for any convex comparator."""

import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    nan_unless,
)
from rpb_jax.bounds._binomial import log_peak
from rpb_jax.bounds._complexity import complexity
from rpb_jax.bounds._elementary import divide, logsumexp
from rpb_jax.bounds._inverse import bernoulli_kl, bisect, divergence, refuse_derivative
from rpb_jax.bounds._rounding import negligible, round_down, round_up, slack, spacing

Comparator: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


def _log_moment(comparator: Comparator, n: int, like: jax.Array) -> jax.Array:
    """At least ln sup_p Σ_k Binomial(k; n, p)·exp(n·D(k/n, p))."""
    k = jnp.arange(n + 1, dtype=like.dtype)
    rate = divide(k, n)
    peak = log_peak(k, jnp.full_like(k, n))
    if comparator is bernoulli_kl:
        # Here p cancels. The cells below would give infinity, since kl is infinite at 0 and 1.
        return logsumexp(round_up(peak, jnp.full_like(k, n)))

    def bound_at(edge: jax.Array, center: jax.Array) -> jax.Array:
        # ln Binomial is concave in p, so it lies below its tangent at the cell's center. With the
        # tangent in its place the sum is convex in p, and so is largest at an edge of the cell.
        drop = n * divergence(rate, jnp.full_like(rate, center))
        tangent = n * (rate - center) * divide(edge - center, center * (1 - center))
        reward = n * comparator(rate, jnp.full_like(rate, edge))
        scale = 2 * n + drop + jnp.abs(tangent) + jnp.abs(reward)
        return logsumexp(round_up(peak - drop + tangent + reward, scale))

    # Cells a tenth of the binomial's standard deviation wide, or less, overshoot by under 1%.
    cells = 32 * math.isqrt(n) + 32
    edges = jnp.asarray(np.sin(np.linspace(0, np.pi / 2, cells + 1)) ** 2, like.dtype)
    centers = jnp.clip((edges[:-1] + edges[1:]) / 2, negligible(like), 1 - spacing(like))
    ends = jnp.stack([edges[:-1], edges[1:]], -1)
    at_ends = jax.lax.map(lambda cell: jax.vmap(bound_at, (0, None))(*cell), (ends, centers))
    return at_ends.max()


def _invert(comparator: Comparator, risk: jax.Array, budget: jax.Array) -> jax.Array:
    """The largest q with D(risk, q) ≤ budget, rounded up, with its implicit derivatives."""

    def is_beyond(q: jax.Array) -> jax.Array:
        value = comparator(risk, q)
        return round_down(value, jnp.abs(value) + 1) > budget

    # q = risk is always within budget: by Jensen's inequality the log moment is ≥ n·D(p, p).
    start = jax.lax.stop_gradient(jnp.zeros_like(budget) + risk)
    root = bisect(is_beyond, start, jnp.ones_like(start), jnp.full_like(start, slack(start) / 8))
    is_free = root < 1

    def residual(q: jax.Array) -> jax.Array:
        # A bound of 1 does not move, and the comparator may be infinite there.
        return jnp.where(is_free, comparator(risk, jnp.where(is_free, q, 0.5)) - budget, q - 1)

    def divide_by_slope(linear: Callable[[jax.Array], jax.Array], change: jax.Array) -> jax.Array:
        return change / linear(jnp.ones_like(root))

    def keep_root(function: Callable[[jax.Array], jax.Array], found: jax.Array) -> jax.Array:
        return found + 0 * refuse_derivative(function(found))

    return jax.lax.custom_root(residual, root, keep_root, divide_by_slope)


def comparator_bound(
    comparator: Comparator, empirical_risk: Numbers, *, kl: Numbers, n: int, delta: Numbers
) -> jax.Array:
    """The largest L with D(L̂, L) ≤ (KL + ln(I/δ))/n, for a comparator D.

    I = sup_p Σ_k Binomial(k; n, p)·exp(n·D(k/n, p)) is bounded from above over all of [0, 1], not
    sampled on a grid, at the cost of about 64·n^1.5 values of D. `n` is a static integer. The
    conditions are those of `pac_bayes_kl_bound`, and `comparator(empirical, true)` must be:

    - jointly convex and fixed before the data are seen, neither of which is checked;
    - elementwise, differentiable by JAX and accurate to a few roundings of 1 + |D|;
    - finite on [0, 1]², or the bound is 1. The exception is `bernoulli_kl` itself, whose exact I
      is used, which is a little tighter than the 2√n of `pac_bayes_kl_bound`.

    Every eager call compiles; in a loop, call this inside a jitted function.

    Source: Germain, Lacasse, Laviolette and Marchand (2009).

    >>> def squared(empirical, true):
    ...     return 2 * (true - empirical) ** 2
    >>> print(f"{comparator_bound(squared, 0.1, kl=5.0, n=100, delta=0.05):.3f}")
    0.318
    """
    n = operator.index(n)
    if not 1 <= n <= 2**23:
        raise RpbError(f"n must be between 1 and 2**23, not {n}.")

    # Jitted anew at each call, since the comparator may read variables that have changed.
    @compiled
    def bound(risk: jax.Array, kl: jax.Array, delta: jax.Array) -> jax.Array:
        total = complexity(kl, delta)
        log_moment = _log_moment(comparator, n, risk)
        budget = divide(round_up(total + log_moment, total + jnp.abs(log_moment)), n)
        risk, budget = jnp.broadcast_arrays(risk, budget)
        valid = is_probability(risk) & ~jnp.isnan(budget)
        return nan_unless(valid, _invert(comparator, jnp.where(valid, risk, 1), budget))

    return bound(*as_floats(empirical_risk, kl, delta))
